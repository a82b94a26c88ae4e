"""The posteriors of all outcomes, and the scores that weigh them together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.improvement import LogChanceAbove
from torchbandit.outcomes.goals import Constraint, Objective, Outcomes
from torchbandit.outcomes.groups import Group, locate
from torchbandit.outcomes.merit import Constrained, Gain, Improvement, Stacked
from torchbandit.outcomes.pareto import beyond_nadir, non_dominated
from torchbandit.protocols import Context, Posterior
from torchbandit.score import Score, Values
from torchbandit.spaces.base import Actions
from torchbandit.streams import Stream
from torchbandit.tensors import kept, take

Alpha = float | Float[Tensor, "B 1"]
# From a group and its posterior, a score of its folded problems.
Scorer = Callable[[Group, Posterior], Score]

# An inferred reference lies beyond the front by this share of its range, and by a margin in
# standard deviations. Rounds that fill the front's gaps take turns with rounds that extend it.
REFERENCE_SHARE, REFERENCE_MARGINS = 0.1, (0.3, 0.3, 3.0)
# In standard deviations, the benefit of doubt that constraints get in most rounds, and in the
# OPTIMISTIC_ROUNDS · √t of the first t that look for new feasible actions.
CAUTION, OPTIMISM, OPTIMISTIC_ROUNDS = -1.5, 2.0, 1.0
# Its multiples cover the unit interval evenly.
GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Posteriors:
    """What a policy gets where there are outcomes. `posteriors[name]` is one outcome's posterior.

    Its scores are the objective's, or with several the hypervolume that they would add, less a
    steep penalty where a constraint's score is past its limit. Objectives' groups come first.
    """

    outcomes: Outcomes
    groups: list[Group]
    parts: tuple[Posterior, ...]
    has_gaps: bool
    cautious: bool
    # The parts as they were before any pending action was counted.
    told: tuple[Posterior, ...] | None = None
    now: int = 1

    def of(self, parts: tuple[Posterior, ...]) -> "Posteriors":
        return replace(self, parts=parts)

    @property
    def settled(self) -> "Posteriors":
        """Without the pending actions."""
        return self if self.told is None else replace(self, parts=self.told, told=None)

    def __getitem__(self, name: str) -> Posterior:
        number, problems = locate(self.outcomes, self.groups, name)
        return self.parts[number].of_problems(problems)

    def __call__(self, *arguments: object) -> NoReturn:
        raise ValueError(
            "this policy reads a single posterior, but there are the outcomes "
            f"{self.outcomes.names}: use tb.UCB, tb.Thompson or tb.FindBest, or in a policy of "
            "your own, posterior[name]"
        )

    mean = joint = sample = sample_arms = sample_path = in_reward_units = reward_at = __call__
    interpolating = __call__
    noise = information_gain = property(__call__)

    def constrained(self, objective: Scorer, constraint: Scorer) -> Constrained:
        """The merit of these scores of the objectives, subject to those of the constraints."""
        return Constrained(self.stacked(objective, False), self.gain, self.slack(constraint))

    def bound(
        self, alpha: Alpha, limit_alpha: float | None = None, interpolate: bool = False
    ) -> Constrained:
        """mean + alpha · std, where each constraint gets `limit_alpha` stds' benefit of doubt.

        That is mostly negative by default. Both give way in a problem that is `lost`.
        With `interpolate`, the objectives' posteriors are `interpolating` while nothing is pending.
        """
        bound, exact = bound_of(self._if_lost(self.now, alpha)), interpolate and self.told is None
        return self.constrained(
            lambda group, part: bound(group, part.interpolating() if exact else part),
            self._limits(limit_alpha),
        )

    def score(self, rule: Callable[[Values, Values], Values]) -> Score:
        """`rule` of the one objective, within the constraints as in `bound`."""
        self._require_one_objective()
        return self.constrained(lambda _, part: part.score(rule), self._limits(None))

    def weighted(self, rule: Callable[[Values, Values], Values]) -> Score:
        """A logarithmic `rule` of the one objective, plus each constraint's log chance to hold."""
        self._require_one_objective()
        rules: list[Callable] = [rule, *map(LogChanceAbove, self.thresholds)]
        each = zip(self.groups, self.parts, rules, strict=True)
        scores = [(group, part.score(own), part.arms) for group, part, own in each]
        return Constrained(Stacked(scores, self.arms, 0.0, 1.0), Gain(), None)

    @cached_property
    def lost(self) -> Bool[Tensor, "B 1"] | None:
        """The problems with no feasible action yet, in every third round and while any is pending.

        Those then look far and wide, so that no belief that the limits are out of reach can last.
        """
        if not self.outcomes.constraints or (self.now % 3 != 2 and self.told is None):
            return None
        return ~((self._violation == 0) & self.rows.present).any(1, keepdim=True)

    def drawn(self, draw: Callable[[Posterior, Stream], Score], stream: Stream) -> Constrained:
        """The merit of an independent random function for each outcome.

        A drawn limit is broken half of the time, so only the optimistic rounds use one.
        """

        def own(group: Group, part: Posterior) -> Score:
            return draw(part, stream.child(group.label).folded(group.size))

        hopeful = is_among_few(self.now, OPTIMISTIC_ROUNDS)
        return self.constrained(own, own if hopeful else self._limits(CAUTION))

    def stacked(self, scorer: Scorer, limits: bool, settled: bool = False) -> Stacked:
        """Of the objectives or the `limits`. If `settled`, pending actions have shown nothing."""
        parts = (self.told or self.parts) if settled else self.parts
        own = [pair for pair in zip(self.groups, parts, strict=True) if pair[0].limits == limits]
        scores = [(group, scorer(group, part), part.arms) for group, part in own]
        return Stacked(scores, self.arms, 0.0, self._scales(limits))

    def slack(self, scorer: Scorer, settled: bool = False) -> Stacked | None:
        """How far each constraint's score is within its limit, in units of its variation."""
        if not self.outcomes.constraints:
            return None
        groups = [group for group in self.groups if group.limits]
        origin = torch.cat(list(map(Group.unfolded, groups, self.thresholds)), 1)
        return self.stacked(scorer, True, settled)._replace(origin=origin)

    @cached_property
    def thresholds(self) -> list[Float[Tensor, "Bg 1"]]:
        """For each group of constraints, its limits in the model's units."""
        goals = list(self.outcomes.goals.values())
        return [
            _threshold(part, self._column(group, [_limit(goals[own]) for own in group.places]))
            for group, part in zip(self.groups, self.told or self.parts, strict=True)
            if group.limits
        ]

    @cached_property
    def gain(self) -> Gain:
        if len(self.outcomes.objectives) == 1:
            return Gain()
        front = kept(self._means, self.front.unsqueeze(1), -torch.inf)
        margin = REFERENCE_MARGINS[self.now % len(REFERENCE_MARGINS)]
        return Improvement(front, self.reference(margin))

    @cached_property
    def front(self) -> Bool[Tensor, "B n"]:
        """The rows whose means are feasible, and that no other such row dominates."""
        return non_dominated(self._means.mT, (self._violation == 0) & self.rows.present)

    def reference(self, margin: float) -> Float[Tensor, "B p 1"]:
        """In the units of `stacked`. Before anything is feasible, every row counts towards it."""
        shown = self.front.where(self.front.any(1, keepdim=True), self.rows.present)
        inferred = beyond_nadir(self._means.mT, shown, REFERENCE_SHARE).nan_to_num(0.0)
        goals, given = list(self.outcomes.goals.values()), []
        for group, part in zip(self.groups, self.parts, strict=True):
            if not group.limits:
                values = self._column(group, [_limit(goals[own]) for own in group.places])
                own = kept(part.value_of(values.nan_to_num(0.5)), values.isfinite(), torch.nan)
                given.append(group.unfolded(own))
        stated = torch.cat(given, 1) / self._scales(False)
        return stated.where(stated.isfinite(), inferred.unsqueeze(-1) - margin)

    @cached_property
    def rows(self) -> Data:
        """Every action at which some outcome was measured."""
        if not self.has_gaps:
            size, rows = self.groups[0].size, self.parts[0].rows
            return rows if size == 1 else rows.mapped(lambda table: table[::size])
        each = [
            part.rows.mapped(lambda table, g=group: g.unfolded(table).flatten(1, 2))  # type: ignore[misc]
            for group, part in zip(self.groups, self.parts, strict=True)
        ]
        rows = Data.joined(each)
        count = rows.count * rows.present / len(self.outcomes)
        return Data.of(Actions(rows.x, rows.arm), rows.context, count).merged()

    @property
    def incumbent(self) -> Float[Tensor, "B 1"]:
        """The first objective's highest mean at a feasible row, or its lowest if there is none."""
        means, present = self._means[:, 0], self.rows.present
        best = kept(means, (self._violation == 0) & present, -torch.inf).amax(1, keepdim=True)
        worst = kept(means, present, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0.0)
        return best.maximum(worst) * self.reward_scale

    @cached_property
    def leader(self) -> Float[Tensor, "B 1 d"]:
        """The best feasible row or, of several objectives, each of the front's in turn."""
        if len(self.outcomes.objectives) == 1:
            preference = self._means[:, 0].atan()
        else:
            place = self.front.cumsum(1) - (self.now * GOLDEN % 1) * self.front.sum(1, keepdim=True)
            preference = kept(-place.abs().double().atan(), self.front, -2.0)
        preference = preference.where(self._violation == 0, -3 - self._violation)
        best = kept(preference, self.rows.present, -torch.inf).argmax(1, keepdim=True)
        return take(self.rows.x, best)

    @cached_property
    def step_scale(self) -> Float[Tensor, "B 1 d"]:
        pairs = zip(self.groups, self.parts, strict=True)
        each = [
            group.unfolded(part.step_scale.expand(len(part.rows.table), -1, -1))
            for group, part in pairs
        ]
        return torch.cat(each, 1).amin(1)

    @cached_property
    def arms(self) -> Float[Tensor, "B M d"] | None:
        arms = self.parts[0].arms
        return None if arms is None else arms[:: self.groups[0].size]

    @property
    def reward_scale(self) -> Float[Tensor, "B 1"] | float:
        scales = self._scales(False)
        return scales[:, 0] if isinstance(scales, Tensor) else scales

    @property
    def can_sample_arms(self) -> bool:
        return all(part.can_sample_arms for part in self.parts)

    @property
    def can_sample_paths(self) -> bool:
        return all(part.can_sample_paths for part in self.parts)

    @property
    def learns(self) -> bool:
        return any(part.learns for part in self.parts)

    @property
    def takes_short_steps(self) -> bool:
        """Whether limits that must not be broken are known only to a learned model."""
        pairs = zip(self.groups, self.parts, strict=True)
        return self.cautious and any(part.learns for group, part in pairs if group.limits)

    @property
    def models_counts(self) -> bool:
        return all(part.models_counts for part in self.parts)

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        """Named as "outcome.hyperparameter"."""
        return {
            f"{outcome}.{name}": values
            for outcome in self.outcomes.names
            for name, values in self[outcome].hyperparameters.items()
        }

    def fantasize(self, pending: Data, noiseless: bool = False) -> "Posteriors":
        parts = tuple(
            part.fantasize(pending.mapped(group.folded), noiseless)
            for group, part in zip(self.groups, self.parts, strict=True)
        )
        return replace(self, parts=parts, told=self.told or self.parts)

    def at(self, context: Context, now: int) -> "Posteriors":
        def moved(parts: Sequence[Posterior]) -> tuple[Posterior, ...]:
            pairs = zip(self.groups, parts, strict=True)
            return tuple(part.at(group.folded(context), now) for group, part in pairs)

        return replace(self, parts=moved(self.parts), told=self.told and moved(self.told), now=now)

    @cached_property
    def _means(self) -> Float[Tensor, "B p n"]:
        return self.stacked(self._mean_of, False)(self.rows.x)

    @cached_property
    def _violation(self) -> Float[Tensor, "B n"]:
        if (slack := self.slack(self._mean_of)) is None:
            return torch.zeros_like(self.rows.weight)
        return (-slack(self.rows.x)).relu().sum(1)

    def _limits(self, alpha: float | None) -> Scorer:
        if alpha is None:
            alpha = OPTIMISM if is_among_few(self.now, OPTIMISTIC_ROUNDS) else CAUTION
        return bound_of(self._if_lost(math.sqrt(self.now), alpha))

    def _if_lost(self, bold: float, usual: Alpha) -> Alpha:
        if self.lost is None:
            return usual
        return torch.full_like(self._violation[:, :1], bold).where(self.lost, usual)

    def _require_one_objective(self) -> None:
        if len(self.outcomes.objectives) > 1:
            self()

    @staticmethod
    def _mean_of(group: Group, part: Posterior) -> Score:
        return Score(part.mean)

    def _scales(self, limits: bool) -> Float[Tensor, "B k 1"] | float:
        pairs = zip(self.groups, self.parts, strict=True)
        own = [(group, part, part.reward_scale) for group, part in pairs if group.limits == limits]
        if not any(isinstance(scale, Tensor) for *_, scale in own):
            return 1.0
        return torch.cat(
            [
                group.unfolded(torch.ones_like(part.rows.weight[:, :1]) * scale)
                for group, part, scale in own
            ],
            1,
        )

    def _column(self, group: Group, values: Sequence[float]) -> Float[Tensor, "Bg 1"]:
        like = self.parts[0].rows.table[:: self.groups[0].size, 0, 0]
        if len(set(values)) == 1:
            return like.new_full((len(like) * group.size, 1), values[0])
        return torch.stack([torch.full_like(like, value) for value in values], 1).view(-1, 1)


def bound_of(alpha: Alpha) -> Scorer:
    return lambda group, part: part.bound(
        group.folded(alpha) if isinstance(alpha, Tensor) else alpha
    )


def is_among_few(t: int, rate: float) -> bool:
    """True in about rate · √t of the first t rounds, and never in more than half."""
    now, before = (int(min(own / 2, rate * math.sqrt(own))) for own in (t, t - 1))
    return now > before


def _limit(goal: Objective | Constraint) -> float:
    if isinstance(goal, Constraint):
        return goal.limit
    return torch.nan if goal.reference is None else goal.reference


def _threshold(part: Posterior, limit: Float[Tensor, "B 1"]) -> Float[Tensor, "B 1"]:
    """Some outcomes can meet their limit and never beat it, such as a number of faults of at most
    0. The model is then asked to tell those readings from the nearest that broke it."""
    if part.models_counts:
        return part.value_of(limit)
    rows, threshold = part.rows, part.value_of(limit)
    slack = kept(rows.reward - limit * part.sign, rows.present, -torch.inf)
    ceiling = (slack.amax(1, keepdim=True) == 0) & ((rows.count * (slack == 0)).sum(1, True) > 1)
    nearest = kept(slack, slack < 0, -1e100).amax(1, keepdim=True)
    midway = (threshold + part.value_of(limit + nearest * part.sign)) / 2
    return midway.maximum(threshold - 3 * part.reward_scale).where(ceiling, threshold)
