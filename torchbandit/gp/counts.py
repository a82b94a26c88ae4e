"""When each problem refits. The counts are its own, and stay on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

Numbers = Int[np.ndarray, " B"]
Flags = Bool[np.ndarray, " B"]

# Refits are 1, 2, 4, ... trials apart, which doubles at this many rows and at each doubling after.
FIRST_PAUSE = 12


class Counts(NamedTuple):
    # The trials told so far, failed ones too, and those told at the last fit.
    seen: Numbers
    fitted: Numbers
    # The rows after merging, and how many of those came since that fit.
    distinct: Numbers
    fresh: Numbers
    # Whether the last full fit found the rewards far smoother without the warp.
    plain: Flags

    @staticmethod
    def initial(problems: int) -> "Counts":
        none = np.zeros(problems, dtype=np.int64)
        return Counts(none, none, none, none, none > 0)

    def after(self, told: Numbers, succeeded: Numbers) -> "Counts":
        """Failed trials advance the schedule too, so a failure changes nothing for the others."""
        seen, fitted, distinct, fresh, plain = self
        return Counts(seen + told, fitted, distinct + told, fresh + succeeded, plain)

    def after_fit(self, due: Flags, plain: Flags) -> "Counts":
        fitted = np.where(due, self.seen, self.fitted)
        return Counts(self.seen, fitted, self.distinct, self.fresh * ~due, plain)

    @property
    def pause(self) -> Numbers:
        """The logarithm of a power of two, so that problems of all sizes mostly refit together."""
        # Replicates add no rows, yet they too make each further reading matter less.
        size = np.maximum(self.distinct, np.minimum(self.seen >> 3, 64))
        return np.frexp(size // FIRST_PAUSE)[1]

    @property
    def due(self) -> Flags:
        return ((self.seen ^ self.fitted) >> self.pause) > 0

    @property
    def doubled(self) -> Flags:
        """Whether the trials have passed a power of two, from 16, since the last fit."""
        return np.frexp(self.seen)[1] > np.frexp(np.maximum(self.fitted, 8))[1]

    @property
    def jumped(self) -> Flags:
        """Whether so much has come that one step from the last fit will not do."""
        usual = np.maximum(self.distinct >> 2, 1 << np.minimum(self.pause, 3)) + 4
        return (self.seen - self.fitted > usual) | (self.plain & self.doubled)
