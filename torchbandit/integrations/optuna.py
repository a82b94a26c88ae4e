"""A sampler for existing Optuna studies."""

import logging
import math
import secrets
import threading
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from torchbandit.designs import Design, Given
from torchbandit.gp.model import GP
from torchbandit.live.bandit import Bandit
from torchbandit.policies.base import Policy
from torchbandit.policies.find_best import FindBest
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import MOST_OPTIONS, Choice, Int, Parameter, Real

Distributions = dict[str, Any]

# Under Optuna's own logger, so that `optuna.logging.set_verbosity` governs it.
_logger = logging.getLogger("optuna.samplers.torchbandit")


class Sampler(BaseSampler):
    """`optuna.create_study(sampler=Sampler())`, for one objective.

    The GP covers the parameters that all complete trials share. Running trials count as pending.
    Trials that fail, are pruned or break a constraint steer the search away.

    Args:
        seed: By default a different one each time.
        policy: `FindBest()` by default.
        model: As in `Bandit`. It sees the parameters in the order of their names.
        design: As in `Bandit`. To start from given points, use `study.enqueue_trial`.
        repeats: As in `minimize`.
        independent_sampler: For the first trial and for conditional parameters; random by default.
        warn_independent_sampling: Whether to log each parameter that falls back on it, once.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        policy: Policy | None = None,
        model: GP | None = None,
        design: Design | None = None,
        repeats: bool = False,
        independent_sampler: BaseSampler | None = None,
        warn_independent_sampling: bool = True,
    ) -> None:
        self._seed, self._policy, self._model, self._repeats = seed, policy, model, repeats
        if isinstance(design, Given):
            raise ValueError("to start an Optuna study from given points, use study.enqueue_trial")
        self._design = design
        self._independent = independent_sampler or RandomSampler(seed=seed)
        self._warns = warn_independent_sampling
        self._memory = _Memory()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        with self._memory.lock:
            return self._memory.of(study).shared(study)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        if not search_space:
            return {}
        with self._memory.lock:
            memory = self._memory.of(study)
            # A mirror that an error or Ctrl-C leaves half updated is dropped, and made anew.
            mirror, memory.mirror = memory.mirror, None
            if mirror is None or mirror.distributions != search_space:
                mirror = _Mirror(search_space, self._bandit(study, search_space))
            # Under Hyperband, `get_trials` would show only this trial's bracket.
            mirror.follow(study._get_trials(deepcopy=False), trial.number)
            params, memory.mirror = mirror.suggest(trial.number), mirror
            return params

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        with self._memory.lock:
            memory = self._memory.of(study)
            if self._warns and param_name not in memory.warned and _follows_a_result(study, trial):
                memory.warned.add(param_name)
                _logger.warning(
                    f"The parameter `{param_name}` in Trial#{trial.number} is sampled "
                    f"independently by {type(self._independent).__name__}: the GP covers only "
                    "parameters with the same range in every complete trial and at most "
                    f"{MOST_OPTIONS} choices. warn_independent_sampling=False silences this."
                )
        return self._independent.sample_independent(study, trial, param_name, param_distribution)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._independent.before_trial(study, trial)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Any) -> None:
        self._independent.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        """Threads share one bandit, whose every round has its own random numbers already."""
        self._independent.reseed_rng()

    def _bandit(self, study: Study, distributions: Distributions) -> Bandit:
        return Bandit(
            Space(**{name: _parameter(kind) for name, kind in distributions.items()}),
            FindBest() if self._policy is None else self._policy,
            self._model,
            seed=secrets.randbits(63) if self._seed is None else self._seed,
            minimize=study.direction == StudyDirection.MINIMIZE,
            repeats=self._repeats or bool(self._model and self._model.forgetting),
            design=self._design,
        )


class _Memory:
    """What a sampler keeps of its latest study. A copy starts empty, and reads the study again."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._study: tuple[Any, str] | None = None

    def of(self, study: Study) -> "_Memory":
        if self._study != (study._storage, study.study_name):
            self._study = study._storage, study.study_name
            self._shared: Distributions | None = None
            self._counted: set[int] = set()
            self.mirror: _Mirror | None = None
            self.warned: set[str] = set()
        return self

    def shared(self, study: Study) -> Distributions:
        """As `IntersectionSearchSpace`, whose deep copy would take a tenth of a suggestion."""
        for trial in study._get_trials(deepcopy=False):
            if trial.number not in self._counted and trial.state == TrialState.COMPLETE:
                self._counted.add(trial.number)
                own = trial.distributions
                if self._shared is None:
                    self._shared = {
                        name: own[name] for name in sorted(own) if _is_modelled(own[name])
                    }
                self._shared = {
                    name: kind for name, kind in self._shared.items() if own.get(name) == kind
                }
        return dict(self._shared or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, ()


class _Mirror:
    """A bandit that follows a study's trials, whichever sampler or process made them."""

    def __init__(self, distributions: Distributions, bandit: Bandit) -> None:
        self.distributions, self.bandit = dict(distributions), bandit
        self.finished: set[int] = set()
        # By Optuna's trial number: our trial's id, and the parameters that it stands for.
        self.pending: dict[int, tuple[int, dict[str, Any]]] = {}

    def follow(self, trials: list[FrozenTrial], current: int) -> None:
        points, rewards = [], []
        for trial in [trial for trial in trials if trial.number not in self.finished]:
            finished, number = trial.state.is_finished(), trial.number
            if number in self.pending and (number == current or not self._agrees(trial)):
                self.bandit.cancel(self.pending.pop(number)[0])
            if number in self.pending:
                if finished:
                    self.bandit.tell(self.pending.pop(number)[0], _reward(trial))
            elif number != current and (point := self._point(trial)) is not None:
                if finished:
                    points.append(point)
                    rewards.append(_reward(trial))
                else:
                    self.pending[number] = self.bandit.begin(point).id, trial.params
            if finished:
                self.finished.add(number)
        if points:
            self.bandit.observe(points, rewards)

    def suggest(self, number: int) -> dict[str, Any]:
        self.bandit.repeats = self.bandit.repeats or self.bandit.exhausted
        trial = self.bandit.ask()
        values = zip(self.distributions.items(), trial.x.tolist(), strict=True)
        params = {name: _to_optuna(kind, value) for (name, kind), value in values}
        self.pending[number] = trial.id, params
        return dict(params)

    def _agrees(self, trial: FrozenTrial) -> bool:
        """A trial may not take what it was offered, as when some of its parameters are fixed."""
        offered = self.pending[trial.number][1]
        return all(
            trial.params[name] is offered[name] or trial.params[name] == offered[name]
            for name in self.distributions
            if name in trial.params
        )

    def _point(self, trial: FrozenTrial) -> list[float] | None:
        point = []
        for name, kind in self.distributions.items():
            if trial.distributions.get(name) != kind:
                return None
            value = kind.to_internal_repr(trial.params[name])
            if not kind._contains(value):
                return None
            point.append(round((value - kind.low) / kind.step) if _is_stepped(kind) else value)
        return point


def _reward(trial: FrozenTrial) -> float:
    """Left out, a pruned or failed trial would be suggested again, and again."""
    feasible = all(value <= 0 for value in trial.constraints.values())
    usable = feasible and trial.state == TrialState.COMPLETE
    return trial.value if usable and trial.value is not None else math.nan


def _follows_a_result(study: Study, trial: FrozenTrial) -> bool:
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    ends = [other.datetime_complete for other in complete if other.datetime_complete]
    return bool(ends and trial.datetime_start and min(ends) < trial.datetime_start)


def _is_modelled(kind: Any) -> bool:
    if isinstance(kind, CategoricalDistribution):
        return 1 < len(kind.choices) <= MOST_OPTIONS
    steps = (kind.high - kind.low) / kind.step if _is_stepped(kind) else kind.step and kind.high
    return not kind.single() and (steps or 0) <= 2**53


def _is_stepped(kind: Any) -> bool:
    """Such a parameter is an `Int` that counts its steps."""
    return getattr(kind, "step", None) is not None and not kind.log


def _parameter(kind: Any) -> Parameter:
    if isinstance(kind, CategoricalDistribution):
        return Choice(range(len(kind.choices)))
    if _is_stepped(kind):
        return Int(0, round((kind.high - kind.low) / kind.step))
    return (Int if isinstance(kind, IntDistribution) else Real)(kind.low, kind.high, kind.log)


def _to_optuna(kind: Any, value: float) -> Any:
    if _is_stepped(kind):
        return min(kind.low + round(value) * kind.step, kind.high)
    return kind.to_external_repr(value)
