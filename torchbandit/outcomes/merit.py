"""One number for an action, from a score of each of its outcomes."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.ops.climb import Region
from torchbandit.ops.constrained import STEEPNESS, Slopes, ascend_within
from torchbandit.ops.projected import Projection
from torchbandit.outcomes.groups import Group
from torchbandit.outcomes.pareto import free_box
from torchbandit.score import Points, Score, Values

Each = Float[Tensor, "B k m"]

# Further from the limit the penalty is this many times a logarithm.
HEIGHT = 5.0
# Climbs aim this far inside, so that curvature does not leave them outside; and if strict, further.
INSIDE = (1e-6, 5e-3)


class Stacked(NamedTuple):
    """(score - origin) / scale for each of k outcomes. Each group has its score and its arms."""

    scores: Sequence[tuple[Group, Score, Tensor | None]]
    arms: Tensor | None
    origin: Float[Tensor, "B k 1"] | float
    scale: Float[Tensor, "B k 1"] | float

    def __call__(self, x: Points) -> Each:
        return self._values(lambda score: score, x)

    def screen(self, x: Points) -> Each:
        return self._values(lambda score: score.screen, x)

    def gathered(
        self, found: Sequence[tuple[Values, Points]]
    ) -> tuple[Each, Float[Tensor, "B k m d"]]:
        """From the values and the gradients of each group's score."""
        pairs = zip(self.scores, found, strict=True)
        parts = [tuple(map(group.unfolded, own)) for (group, *_), own in pairs]
        values, gradients = map(_joined, zip(*parts, strict=True))
        if isinstance(self.scale, Tensor):
            gradients = gradients / self.scale.unsqueeze(-1)
        return self._scaled(values), gradients

    def _values(self, method: Callable[[Score], Callable[[Points], Values]], x: Points) -> Each:
        parts = [
            group.unfolded(
                method(score)(arms if x is self.arms and arms is not None else group.folded(x))
            )
            for group, score, arms in self.scores
        ]
        return self._scaled(_joined(parts))

    def _scaled(self, values: Each) -> Each:
        values = values - self.origin if isinstance(self.origin, Tensor) else values
        return values / self.scale if isinstance(self.scale, Tensor) else values


class Gain:
    """What several scores are worth together: here, their sum."""

    def __call__(self, values: Each) -> Values:
        return values.sum(1)

    def with_weights(self, values: Each) -> tuple[Values, Each | None]:
        """With its derivative by each score, or None where each is 1."""
        return self(values), None


class Improvement(Gain):
    """The geometric mean of the sides of `free_box` or, behind the front, its shortest side."""

    def __init__(self, front: Float[Tensor, "B p n"], reference: Float[Tensor, "B p 1"]) -> None:
        self.front, self.reference = front, reference

    def __call__(self, values: Each) -> Values:
        return self._of(free_box(values, self.front, self.reference))

    def with_weights(self, values: Each) -> tuple[Values, Each]:
        sides = free_box(values, self.front, self.reference)
        gain = self._of(sides).unsqueeze(1)
        return gain.squeeze(1), (gain / (sides.shape[1] * sides)).where(gain > 0, sides == gain)

    @staticmethod
    def _of(sides: Each) -> Values:
        shortest = sides.amin(1)
        return sides.clamp_min(1e-30).log().mean(1).exp().where(shortest > 0, shortest)


class Constrained(Score):
    """gain(objectives) - penalty(how far `slack` is below 0), climbed along the limits.

    If `strict`, no gain makes up for any violation.
    """

    costs: tuple[Score, ...] = ()

    def __init__(
        self, objectives: Stacked, gain: Gain, slack: Stacked | None, strict: bool = False
    ) -> None:
        self.objectives, self.gain, self.slack, self.strict = objectives, gain, slack, strict
        self.patience = max(score.patience for _, score, _ in objectives.scores)

    def __call__(self, x: Points) -> Values:
        return self._merit(x, Stacked.__call__)

    def screen(self, x: Points) -> Values:
        return self._merit(x, Stacked.screen)

    def less(self, cost: Score) -> Score:
        """Still climbed along the limits."""
        own = copy(self)
        own.costs = (*self.costs, cost)
        return own

    def with_gradient(self, x: Points) -> tuple[Values, Points]:
        if self.slack is None:
            return self._gain(x, self._with_gradients(x))
        gain, gradient, slack, normals = self._slopes(x)
        violation = -slack.clamp_max(0).sum(1, keepdim=True)
        weights = (slack < 0) * STEEPNESS / (1 + violation * STEEPNESS / HEIGHT)
        return gain - self._penalty(slack), gradient + (weights.unsqueeze(-1) * normals).sum(1)

    def ascend(self, x: Points, region: Region, steps: int) -> tuple[Points, Values]:
        if self.slack is None:
            return super().ascend(x, region, steps)
        return self._ascend_within(x, region, steps, None)

    def ascend_projected(
        self, x: Points, region: Region, project: Projection, steps: int
    ) -> tuple[Points, Values]:
        if self.slack is None:
            return super().ascend_projected(x, region, project, steps)
        return self._ascend_within(x, region, steps, project)

    def _ascend_within(
        self, x: Points, region: Region, steps: int, project: Projection | None
    ) -> tuple[Points, Values]:
        inside = INSIDE[self.strict]
        return ascend_within(self._slopes, self, self._penalty, x, region, steps, inside, project)

    def _merit(self, x: Points, each: Callable[[Stacked, Points], Each]) -> Values:
        gain = self.gain(each(self.objectives, x))
        for cost in self.costs:
            gain = gain - cost.screen(x)
        return gain if self.slack is None else gain - self._penalty(each(self.slack, x))

    def _penalty(self, slack: Each) -> Values:
        violation = -slack.clamp_max(0).sum(1)
        penalty = HEIGHT * (violation * (STEEPNESS / HEIGHT)).log1p()
        return penalty + STEEPNESS * (violation > 0) if self.strict else penalty

    @cached_property
    def _with_gradients(self) -> Callable[[Points], list[tuple[Values, Points]]]:
        limits = [] if self.slack is None else self.slack.scores
        groups, (first, *others), _ = zip(*self.objectives.scores, *limits, strict=True)
        together = first.with_gradients(others)
        return lambda x: together([group.folded(x) for group in groups])

    def _gain(self, x: Points, found: Sequence[tuple[Values, Points]]) -> tuple[Values, Points]:
        values, gradients = self.objectives.gathered(found)
        gain, weights = self.gain.with_weights(values)
        gradient = (gradients if weights is None else weights.unsqueeze(-1) * gradients).sum(1)
        for cost, slope in (own.with_gradient(x) for own in self.costs):
            gain, gradient = gain - cost, gradient - slope
        return gain, gradient

    def _slopes(self, x: Points) -> Slopes:
        assert self.slack is not None
        found, count = self._with_gradients(x), len(self.objectives.scores)
        return Slopes(*self._gain(x, found[:count]), *self.slack.gathered(found[count:]))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
