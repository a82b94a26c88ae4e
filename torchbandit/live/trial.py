"""What a bandit hands to its user."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from torch import Tensor

from torchbandit.predictions import Interval, Prediction
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.spaces.mixed import Space


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Action:
    """`x` is `[d]` and `arm` a row number. In a batch both gain a leading axis of problems."""

    x: Tensor
    arm: int | Tensor | None = None
    space: Domain = field(repr=False)

    def __repr__(self) -> str:
        shown = {own.name: getattr(self, own.name) for own in fields(self) if own.repr}
        if self.arm is None:
            del shown["arm"]
        if self.x.dim() == 1 and _has_own_names(self.space):
            del shown["x"]
            shown = {"params": self.params} | shown
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    @cached_property
    def params(self) -> Any:
        """The values by name, as a dict; in a batch, a list of them."""
        if self.x.dim() == 1:
            return self.space.params(self.x.tolist(), None if self.arm is None else int(self.arm))
        arms = self.arm.tolist() if isinstance(self.arm, Tensor) else [None] * len(self.x)
        return [self.space.params(x, arm) for x, arm in zip(self.x.tolist(), arms, strict=True)]

    @property
    def name(self) -> Any:
        """The name of a named arm; in a batch, a list of them."""
        if getattr(self.space, "labels", None) is None:
            return None
        return self.params["name"] if self.x.dim() == 1 else [own["name"] for own in self.params]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trial(Action):
    """An action to play, and to `tell` the reward of."""

    id: int
    # A checksum of the action, which tells this trial from another bandit's with the same id.
    stamp: int = field(repr=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Best(Action):
    """The action with the best expected reward, and the `mean` and `std` of that reward."""

    mean: Tensor
    std: Tensor
    prediction: Prediction = field(repr=False)

    def interval(self, level: float = 0.95) -> Interval:
        """`(low, high)`, which hold this action's expected reward with probability `level`."""
        return self.prediction.interval(level)


def _has_own_names(space: Domain) -> bool:
    if isinstance(space, Arms):
        return space.frame is not None or space.labels is not None
    return isinstance(space, Space)
