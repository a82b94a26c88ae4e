"""A bandit that follows a study's trials, whichever sampler or process made them."""

import math
from collections.abc import Sequence
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from torchbandit.integrations.optuna.pruned import Forecast
from torchbandit.integrations.optuna.structure import Structure, values_of
from torchbandit.live.bandit import Bandit
from torchbandit.outcomes.goals import MOST_OUTCOMES, AtMost, Goal, Maximize, Minimize

# Under this key a trial holds what it was offered, so that other workers know it at once.
OFFER = "torchbandit:offer"
# Of the trials just before one's own, so many may be choosing at the same moment.
MOST_RACING = 16


class Readings:
    """What a finished trial tells the bandit.

    Args:
        signs: For each objective, 1 where low values are good and -1 otherwise.
        limits: The names of the constraints.
    """

    def __init__(self, signs: Sequence[int], limits: Sequence[str], forecast: Forecast) -> None:
        self.limits, self.forecast = limits, forecast
        self.minimize = signs[0] > 0
        self._objectives = [f"objective {place}" for place in range(len(signs))]
        # Constraints past the limit of outcomes share the last one, which is their largest.
        last = MOST_OUTCOMES - len(signs) - 1
        self._slots = {own: f"constraint {min(place, last)}" for place, own in enumerate(limits)}
        goals = zip(self._objectives, signs, strict=True)
        outcomes: dict[str, Goal] = {
            name: Minimize() if own > 0 else Maximize() for name, own in goals
        }
        outcomes |= dict.fromkeys(self._slots.values(), AtMost(0))
        self.outcomes = outcomes if len(outcomes) > 1 else None

    def __call__(self, trial: FrozenTrial) -> Any:
        """With no value and no broken constraint, the bandit counts the trial as a failure."""
        values = trial.values if trial.state == TrialState.COMPLETE else [math.nan]
        if trial.state == TrialState.PRUNED:
            values = [self.forecast(trial)]
        if self.outcomes is None:
            return values[0]
        if any(value > 0 for value in trial.constraints.values()):
            # An infinite value that only marks a broken constraint is no failure.
            values = [value if math.isfinite(value) else math.nan for value in values]
        reading = dict(zip(self._objectives, values, strict=False))
        for name, value in trial.constraints.items():
            reading[self._slots[name]] = max(value, reading.get(self._slots[name], value))
        return reading


class Mirror:
    def __init__(self, structure: Structure, readings: Readings, bandit: Bandit) -> None:
        self.structure, self.readings, self.bandit = structure, readings, bandit
        self.finished: set[int] = set()
        # By Optuna's trial number: our trial's id, and the point that it stands for.
        self.pending: dict[int, tuple[int, list[float]]] = {}

    def follow(self, trials: list[FrozenTrial], current: int) -> None:
        points, rewards, racing = [], [], []
        for trial in [trial for trial in trials if trial.number not in self.finished]:
            finished, number = trial.state.is_finished(), trial.number
            point = None if number == current else self._point(trial)
            is_racing = trial.state == TrialState.RUNNING and point is None and number < current
            if number in self.pending and not is_racing and point != self.pending[number][1]:
                self.bandit.cancel(self.pending.pop(number)[0])
            if number in self.pending:
                if finished:
                    self.bandit.tell(self.pending.pop(number)[0], self.readings(trial))
            elif point is not None and finished:
                points.append(point)
                rewards.append(self.readings(trial))
            elif point is not None:
                self.pending[number] = self.bandit.begin(point).id, point
            elif is_racing and number >= current - MOST_RACING:
                racing.append(number)
            if finished:
                self.finished.add(number)
        if points:
            self.bandit.observe(points, rewards)
        # A worker with the same seed and the same data is about to make the same choice.
        for number in racing:
            self.suggest(number)

    def suggest(self, number: int) -> dict[str, float]:
        """A value for every parameter that is active."""
        self.bandit.repeats = self.bandit.repeats or self.bandit.exhausted
        trial = self.bandit.ask()
        values = zip(self.structure.distributions, trial.x.tolist(), strict=True)
        active = trial.params
        offer = {name: value for name, value in values if name in active}
        self.pending[number] = trial.id, self.structure.point({}, offer)
        return offer

    def _point(self, trial: FrozenTrial) -> list[float] | None:
        """None for a trial that has no values yet, or has none that the GP covers."""
        used, fixed = values_of(trial), trial.system_attrs.get("fixed_params", {})
        offered = trial.system_attrs.get(OFFER, {})
        offered = {name: value for name, value in offered.items() if name not in fixed}
        if not any(name in used or name in offered for name in self.structure.distributions):
            return None
        return self.structure.point(used, offered)
