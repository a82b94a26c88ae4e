"""When a run has done enough."""

import math
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np

from torchbandit.outcomes.goals import Outcomes
from torchbandit.tensors import as_count, as_scalar
from torchbandit.tuning.standings import Standings

Reason = Literal["rounds", "seconds", "target", "patience", "callback", "exhausted", "interrupted"]


class Stops:
    """The user's limits, any of which may be None. The clock starts here."""

    def __init__(
        self, goals: Outcomes, rounds: Any, seconds: Any, target: Any, patience: Any
    ) -> None:
        self.rounds = None if rounds is None else as_count(rounds, "rounds")
        self.patience = None if patience is None else as_count(patience, "patience")
        self.target = None if target is None else _least_gains(goals, target)
        if seconds is not None and _number(seconds, "seconds") <= 0:
            raise ValueError(f"seconds must be positive, not {seconds!r}")
        self.deadline = time.monotonic() + (math.inf if seconds is None else float(seconds))
        self._front: np.ndarray | None = None
        self._told_at_last_gain = 0

    def reason(self, standings: Standings, running: int) -> Reason | None:
        """Why no further trial should start, if so."""
        started = standings.told + running
        if self.target is not None and (
            (standings.gains[standings.front] >= self.target).all(1).any()
        ):
            return "target"
        if self.rounds is not None and started >= self.rounds:
            return "rounds"
        if self.patience is not None and self._without_gain(standings) >= self.patience:
            return "patience"
        return "seconds" if started and time.monotonic() >= self.deadline else None

    def _without_gain(self, standings: Standings) -> int:
        """Trials count in the order in which they finish, and those of a checkpoint by their id."""
        front = standings.gains[standings.front]
        if not len(front):
            self._told_at_last_gain = standings.told
        elif self._front is None:
            # What did not help in an earlier space says nothing of this one.
            last = max(standings.front.max(), standings.space_since - 1)
            self._told_at_last_gain = standings.told - standings.count_after(last)
        elif not np.array_equal(front, self._front):
            self._told_at_last_gain = standings.told
        self._front = front
        return standings.told - self._told_at_last_gain


def _least_gains(goals: Outcomes, target: Any) -> np.ndarray:
    signs = {goals.names[place]: goals.signs[place] for place in goals.objectives}
    if not isinstance(target, Mapping) and len(signs) == 1:
        target = dict.fromkeys(signs, target)
    if not (isinstance(target, Mapping) and target and target.keys() <= signs.keys()):
        due = "a number" if len(signs) == 1 else f"a dict of some of the objectives {list(signs)}"
        raise ValueError(f"target must be {due}, not {target!r}")
    return np.array(
        [
            sign * _number(target[name], "target") if name in target else -math.inf
            for name, sign in signs.items()
        ]
    )


def _number(value: Any, name: str) -> float:
    number = as_scalar(value)
    if isinstance(number, bool) or not isinstance(number, Real) or math.isnan(number):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(number)
