"""Ask and tell, for one problem or a batch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor

from torchbandit.descriptions import Arrays, describe, describe_space
from torchbandit.designs import Design
from torchbandit.devices import choose_device
from torchbandit.engine import Engine, State
from torchbandit.files import FilePath
from torchbandit.gp.model import GP
from torchbandit.live import resume
from torchbandit.live.ledger import (
    ARM,
    CANCELLED,
    COUNT,
    POINT,
    REWARD,
    STATUS,
    Ledger,
    Status,
    outcomes_of,
)
from torchbandit.live.resume import Progress
from torchbandit.live.saving import Snapshot
from torchbandit.live.shapes import Shapes
from torchbandit.live.trial import Best, Trial
from torchbandit.policies.base import Policy
from torchbandit.policies.ucb import UCB
from torchbandit.predictions import Prediction
from torchbandit.protocols import Context, Posterior
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Actions, Domain
from torchbandit.storage.revisions import WAIT_SECONDS, Revisions, edited
from torchbandit.streams import Batch
from torchbandit.tensors import as_count, as_double, saved_modes, set_modes

if TYPE_CHECKING:
    import pandas as pd
    from gpytorch.models import ExactGP

Method = TypeVar("Method", bound=Callable[..., Any])

SETTINGS = ("problems", "seed", "minimize", "repeats")


def _exclusive(method: Method) -> Method:
    """One thread at a time, in our own mode. Ctrl-C could strand a context manager in Python."""

    @wraps(method)
    def run(bandit: "Bandit", *arguments: Any, **options: Any) -> Any:
        with bandit._lock, saved_modes():
            set_modes(gradients=False)
            return method(bandit, *arguments, **options)

    return cast(Method, run)


class Bandit:
    """A live bandit. Threads may share it, and a call that raises changes nothing.

    Args:
        space: A `Box`, `Arms` or `Space`.
        policy: `UCB()` by default. The bandit plays a copy of it.
        model: `GP()` by default.
        problems: How many independent problems to run at once. Every tensor then gains a leading
            axis of that length.
        device: By default CUDA where there is one and the batch is large enough to gain from it.
        seed: The same seed and the same rewards give the same actions.
        minimize: Whether low rewards are good.
        repeats: Whether an action may be played twice.
        design: The first points, from `tb.designs`. By default five that suit the model.
    """

    def __init__(
        self,
        space: Domain,
        policy: Policy | None = None,
        model: GP | None = None,
        problems: int | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
        minimize: bool = False,
        repeats: bool = True,
        *,
        design: Design | None = None,
        _batch: Batch | None = None,
    ) -> None:
        self.space, self.design = space, design
        self.gp = GP() if model is None else model
        self.problems = None if problems is None else as_count(problems, "problems")
        self.device = choose_device(device, self.problems or 1)
        self.seed, self.minimize = as_count(seed, "seed", least=0), bool(minimize)
        self._shapes, self._lock = Shapes(self.problems, self.device), threading.RLock()
        self._revisions = Revisions()
        self._batch = _batch or Batch(range(self._shapes.size), self._shapes.size)
        self._progress = self._started(UCB() if policy is None else policy, bool(repeats), None)

    @overload
    def ask(self, count: None = None, *, context: Any = None) -> Trial: ...
    @overload
    def ask(self, count: int, *, context: Any = None) -> list[Trial]: ...
    @_exclusive
    def ask(self, count: int | None = None, *, context: Any = None) -> Trial | list[Trial]:
        """The next action, or a list of `count`. Each takes the pending ones into account."""
        (engine, state, ledger), contexts = self._given(context)
        trials = []
        for _ in range(1 if count is None else as_count(count, "count", least=0)):
            state, actions = engine.ask(state, ledger.pending_rows, _only(contexts))
            x, number = engine.decode(actions), ledger.size
            ledger = self._begun(
                Progress(engine, state, ledger), x.unsqueeze(1), actions.as_row(), contexts
            )
            trials.append(
                Trial(**self._shown(x, actions.arm), id=number, stamp=ledger.stamp(number))
            )
        self._progress = Progress(engine, state, ledger)
        return trials[0] if count is None else trials

    @_exclusive
    def tell(
        self,
        trial: Trial | int,
        reward: Any,
        *,
        noise: Any = None,
        count: Any = None,
        where: Any = None,
        message: str | None = None,
    ) -> None:
        """Report a pending trial, in any order. A reward that is not finite means that it failed.

        Args:
            noise: The reward's own known noise *variance*.
            count: With the Bernoulli likelihood, how many tries gave `reward` successes. With the
                Poisson, the exposure in which `reward` events came.
            where: In a batch, a mask of the problems whose rewards have come. The others' entries
                are ignored, and stay pending.
            message: A note for `history`, such as why the trial failed.
        """
        if reward is None:
            raise ValueError("reward is None; for a trial that failed, tell NaN")
        (engine, state, ledger), shapes = self._progress, self._shapes
        number, rewards = ledger.number_of(trial), shapes.each(reward, "reward")
        variance, count = self._noise_and_count(noise, count)
        mask = None if where is None else shapes.mask(where)
        told = None if mask is None else mask.numpy(force=True)[:, 0]
        ledger.require_pending(number, told, self.problems is not None)
        outcomes = self._checked(rewards, variance, count, told)[:, 0]
        rows = engine.rewarded(ledger.pending[number].rows, rewards, variance, count)
        complete = mask is None and count is None and outcomes[:, STATUS].max() == Status.DONE.value
        state = engine.tell(state, rows if mask is None else rows.keeping(mask), complete)
        ledger = ledger.settled(number, told, outcomes)
        if message is not None:
            # An error about a file's name may hold surrogates, which no table can.
            text = str(message).encode(errors="replace").decode()
            ledger = ledger._replace(messages=ledger.messages | {number: text})
        self._progress = Progress(engine, state, ledger)

    @_exclusive
    def cancel(self, trial: Trial | int, *, where: Any = None) -> None:
        """Withdraw a pending trial, which then counts as never played."""
        ledger = self._ledger
        told = None if where is None else self._shapes.mask(where).numpy(force=True)[:, 0]
        ledger.require_pending(number := ledger.number_of(trial), told, self.problems is not None)
        self._progress = self._progress._replace(ledger=ledger.settled(number, told, CANCELLED))

    @_exclusive
    def begin(self, x: Any, *, context: Any = None) -> Trial:
        """Make one action that was chosen elsewhere a pending trial, to `tell` like any other.

        `x` is one point as `observe` takes it or, in a batch, one for each problem.
        """
        (engine, state, ledger), contexts = self._given(context)
        points, actions = self._shapes.played(engine.space, x, one_each=True)
        if points.shape[1] != 1:
            raise ValueError(f"begin takes one point, not {points.shape[1]}")
        progress = Progress(engine, replace(state, rounds=state.rounds + 1), ledger)
        ledger = self._begun(progress, points, actions, contexts)
        trial = self._trial(ledger, ledger.size - 1)
        self._progress = progress._replace(ledger=ledger)
        return trial

    @_exclusive
    def observe(
        self, x: Any, rewards: Any, *, noise: Any = None, count: Any = None, context: Any = None
    ) -> None:
        """Add data that was never asked for: `x` is `[n, d]` and `rewards` is `[n]`.

        Points may also be dicts such as `trial.params`, or a DataFrame, and arms numbers or names.
        In a batch `rewards` is `[B, n]`, and `x` may be shared. `noise` and `count` are as in
        `tell`. A DataFrame's own column `count` is used, unless a parameter has that name.
        """
        shapes, rewards = self._shapes, as_double(rewards, "rewards")
        if count is None and "count" in set(getattr(x, "columns", ())) - set(self.space.names):
            count = None if self.gp.likelihood_part.is_additive else x["count"].fillna(1)
        points, actions = shapes.played(self._engine.space, x, rewards.shape == (self.problems, 1))
        rewards = shapes.each(rewards, "rewards", n := points.shape[1])
        variance, count = self._noise_and_count(noise, count, n)
        outcomes = self._checked(rewards, variance, count)
        if not n:
            return
        (engine, state, ledger), contexts = self._given(context, n)
        rows = engine.rows(state, actions, contexts, unasked=True)
        state = engine.observe(state, engine.rewarded(rows, rewards, variance, count))
        ledger = ledger.observed(*self._recorded(points, actions, contexts), outcomes)
        self._progress = Progress(engine, state, ledger)

    def predict(self, x: Any = None, *, context: Any = None) -> Prediction:
        """The expected reward at `x` `[m, d]`, or on all arms, in the user's units.

        The result has a `mean` and a `std`, each `[m]` and differentiable in `x`, and an
        `interval(level)`.
        """
        (engine, state, _), contexts = self._predicting(context)
        points = partial(self._queries, engine.start.posterior, x)
        estimate = self._with_gradients(lambda: engine.predict(state, points(), _only(contexts)))
        return estimate.picked(self._shapes.problem_index)

    def score(self, x: Any = None, *, context: Any = None) -> Tensor:
        """What the next `ask` will maximise, before it steers clear of failures: `[m]`.

        It is in the model's units, where higher is better, and differentiable in `x`.
        """
        posterior, score = self._score(context)
        return self._shapes.for_user(
            self._with_gradients(lambda: score(self._queries(posterior, x)))
        )

    @_exclusive
    def best(self, *, context: Any = None) -> Best:
        """The action with the best expected reward, which need not have been played."""
        (engine, state, _), contexts = self._given(context)
        actions = engine.recommend(state, _only(contexts))
        estimate = engine.predict(state, actions.x.unsqueeze(1), _only(contexts))
        estimate = estimate.picked(self._shapes.problem_index, 0)
        shown = self._shown(engine.decode(actions), actions.arm)
        return Best(**shown, mean=estimate.mean, std=estimate.std, prediction=estimate)

    @_exclusive
    def posterior(self, context: Any = None) -> Posterior:
        """What policies see: encoded actions, the model's units, and always an axis of problems."""
        (engine, state, _), contexts = self._given(context)
        return engine.posterior(state, _only(contexts))

    @_exclusive
    def history(self) -> "pd.DataFrame":
        """One row for each trial (and problem): its action, reward and state."""
        return self._ledger.to_frame(self.space, self.problems is not None)

    @_exclusive
    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write one file, atomically, from which `load` goes on with the same actions.

        Raises:
            FileExistsError: Unless `overwrite`, the file is not a bandit, has results that this one
                lacks, or was changed by another writer since this one read it. See `edit`.
            PermissionError: The file is read-only.
        """
        self._revisions.save(self._snapshot(), path, overwrite)

    @classmethod
    def edit(
        cls, path: FilePath, *, timeout: float | None = WAIT_SECONDS, **options: Any
    ) -> AbstractContextManager["Bandit"]:
        """`with Bandit.edit(path) as bandit:` locks the file, loads it, and saves it at the end.

        Any number of processes can share a file in this way. A block that raises saves nothing.
        `options` are those of `load`. After `timeout` seconds, a wait raises `TimeoutError`.
        """
        return edited(path, partial(cls.load, **options), timeout)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        space: Domain | None = None,
        policy: Policy | None = None,
        model: GP | None = None,
        design: Design | None = None,
        device: str | torch.device | None = None,
    ) -> "Bandit":
        """Open a saved bandit, on any device.

        A file holds no code, so supply again a `policy`, `model`, `design` or `space` that has your
        own classes or functions in it. All but the space may differ from those saved.
        """
        snapshot = Snapshot.read(path)
        parts = snapshot.parts(space=space, policy=policy, model=model, design=design)
        bandit = cls._from(snapshot, parts, device)
        bandit._revisions.note(path, snapshot.revision)
        return bandit

    @classmethod
    def replayed(
        cls,
        space: Domain,
        policy: Policy,
        model: GP,
        design: Design | None,
        trials: Arrays,
        arrivals: Sequence[int],
        *,
        problem: int,
        total: int,
        **settings: Any,
    ) -> "Bandit":
        """One `problem` out of a study's `total`, as it stood after its last round.

        Args:
            trials: In the user's units: `x` `[n, d]`, `reward` `[n]` and, where there are any,
                `arm` `[n]` and `context` `[n, c]`.
            arrivals: For each trial, how many had begun when its reward came.
            settings: `seed`, `minimize` and `repeats`.
        """
        batch = Batch(range(problem, problem + 1), total)
        bandit = cls(space, policy, model, design=design, _batch=batch, **settings)
        points = np.concatenate([trials["x"], trials.get("context", trials["x"][:, :0])], 1)
        arm = trials["arm"][None] if isinstance(space, Arms) else None
        ledger = Ledger.empty(1, POINT + points.shape[1])
        bandit._replay(
            ledger.observed(points[None], arm, outcomes_of(trials["reward"][None])), arrivals
        )
        return bandit

    @property
    def policy(self) -> Policy:
        """The bandit's own copy. Another that is assigned takes over, with an empty memory."""
        return self._engine.policy

    @policy.setter
    @_exclusive
    def policy(self, policy: Policy) -> None:
        engine, state, ledger = self._progress
        engine = replace(engine, policy=self._started(policy, True, engine.contexts).engine.policy)
        self._progress = resume.with_history(
            Progress(engine, replace(state, memory={}, fantasy=None), ledger)
        )

    @property
    def repeats(self) -> bool:
        return self._engine.repeats

    @repeats.setter
    @_exclusive
    def repeats(self, repeats: bool) -> None:
        if repeats != self.repeats:
            self._progress = self._progress._replace(engine=replace(self._engine, repeats=repeats))

    @property
    @_exclusive
    def pending(self) -> list[Trial]:
        """The trials that were asked for and have been neither told nor cancelled."""
        return [self._trial(self._ledger, number) for number in self._ledger.pending]

    @property
    @_exclusive
    def exhausted(self) -> bool:
        """Whether every action has been played or is pending, in any problem of a batch."""
        size, ledger = self.space.size, self._ledger
        return size is not None and ledger.size >= size and ledger.most_distinct(self.space) >= size

    @property
    @_exclusive
    def hyperparameters(self) -> dict[str, Tensor]:
        """The fitted values by name, in the modules' units, and whether the fit `converged`."""
        named = self._latest.hyperparameters
        return {name: self._shapes.for_user(values).clone() for name, values in named.items()}

    @property
    @_exclusive
    def model(self) -> "ExactGP":
        """A copy of the fitted model in GPyTorch, batched if the bandit is."""
        from torchbandit.gp.export import to_gpytorch

        return to_gpytorch(self._latest, 0 if self.problems is None else None)

    def to_botorch(self, problem: int = 0) -> Any:
        """One problem's posterior as a BoTorch model, in the user's units."""
        from torchbandit.integrations.botorch import to_botorch

        return to_botorch(self, problem)

    def __repr__(self) -> str:
        batch = "" if self.problems is None else f", {self.problems:,} problems"
        trials = f"{self._ledger.size:,} trials, {len(self._ledger.pending):,} pending"
        return f"Bandit({self.space!r}, {self.policy!r}{batch}, {trials})"

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {
            "space": self.space,
            "policy": self.policy,
            "model": self.gp,
            "design": self.design,
        }
        writer = {"_revisions": copy(self._revisions)}
        return self._from, (self._snapshot(), parts, self.device), writer

    @_exclusive
    def _snapshot(self) -> Snapshot:
        (space, arrays), ledger = self._space_description, self._ledger
        settings = {
            "space": space,
            "policy": describe(self.policy),
            "policy_class": type(self.policy).__qualname__,
            "model": describe(self.gp),
            "design": describe(self.design),
            "batch": [self._batch.problems.start, self._batch.total],
            "messages": {str(trial): text for trial, text in ledger.messages.items()},
        } | {name: getattr(self, name) for name in SETTINGS}
        return Snapshot(
            settings, arrays, ledger.to_arrays(self.space), resume.capture(self._progress)
        )

    @cached_property
    def _space_description(self) -> tuple[dict[str, Any], Arrays]:
        return describe_space(self.space)

    @classmethod
    def _from(
        cls, snapshot: Snapshot, parts: dict[str, Any], device: str | torch.device | None
    ) -> "Bandit":
        settings, size = snapshot.settings, snapshot.settings["problems"] or 1
        first, total = settings.get("batch", (0, size))
        options = {name: settings[name] for name in SETTINGS}
        bandit = cls(
            **parts, device=device, _batch=Batch(range(first, first + size), total), **options
        )
        stale = {
            "model.": describe(bandit.gp) != settings["model"],
            "memory.": type(bandit.policy).__qualname__ != settings.get("policy_class"),
        }
        arrays = {
            name: array
            for name, array in snapshot.engine.items()
            if not stale.get(name.partition(".")[0] + ".")
        }
        messages = {int(trial): text for trial, text in settings["messages"].items()}
        bandit._restore(Ledger.from_arrays(snapshot.trials, messages), arrays)
        return bandit

    @_exclusive
    def _restore(self, ledger: Ledger, arrays: Arrays) -> None:
        table = ledger.table
        if not self.gp.likelihood_part.is_additive:
            self.gp.check(table[..., REWARD], np.nan_to_num(table[..., COUNT], nan=1.0))
        self._progress = resume.restore(self._engine_for(ledger), ledger, arrays)

    @_exclusive
    def _replay(self, ledger: Ledger, arrivals: Sequence[int]) -> None:
        self._progress = resume.replayed(self._engine_for(ledger), ledger, arrivals)

    @_exclusive
    def _withdraw(self, told: list[int]) -> None:
        """Cancel trials that have been told already."""
        table = self._ledger.table.copy()
        table[told, :, STATUS] = Status.CANCELLED
        # A `Given` design then offers their points again.
        asked = np.array(max(self._state.asked - len(told), 0))
        self._restore(Ledger(table, len(table), {}, self._ledger.messages), {"asked": asked})

    @_exclusive
    def _started(self, policy: Policy, repeats: bool, contexts: int | None) -> Progress:
        engine = Engine.of(
            self.space,
            policy,
            self.gp,
            self.design,
            problems=self._batch.problems,
            total=self._batch.total,
            device=self.device,
            seed=self.seed,
            minimize=self.minimize,
            repeats=repeats,
            contexts=contexts,
        )
        return Progress.initial(engine)

    def _engine_for(self, ledger: Ledger) -> Engine:
        contexts = ledger.buffer.shape[-1] - POINT - self.space.dimension
        if contexts == self._engine.contexts:
            return self._engine
        return self._started(self.policy, self.repeats, contexts).engine

    @property
    def _engine(self) -> Engine:
        return self._progress.engine

    @property
    def _state(self) -> State:
        return self._progress.state

    @property
    def _ledger(self) -> Ledger:
        return self._progress.ledger

    @property
    @_exclusive
    def _latest(self) -> Any:
        """The posterior, for no context in particular."""
        return self._engine.posterior(self._state)

    def _noise_and_count(self, noise: Any, count: Any, *shape: int) -> tuple[Tensor | None, ...]:
        if noise is not None and not self.gp.likelihood_part.is_additive:
            raise ValueError(f"the likelihood {self.gp.likelihood!r} takes count=, and no noise=")
        variance = None if noise is None else self._shapes.noise(noise, *shape)
        return variance, None if count is None else self._shapes.count(count, *shape)

    def _checked(
        self,
        rewards: Tensor,
        noise: Tensor | None,
        count: Tensor | None,
        told: np.ndarray | None = None,
    ) -> np.ndarray:
        """Their columns of the ledger, once the model has accepted those that are `told`."""
        values, counts, own = (
            rewards.numpy(force=True),
            _host(count),
            slice(None) if told is None else told,
        )
        self.gp.check(values[own], None if counts is None else counts[own])
        return outcomes_of(values, _host(noise), counts)

    def _given(self, context: Any, n: int | None = None) -> tuple[Progress, Tensor | None]:
        """The first trial settles how many numbers a context has."""
        contexts = None if context is None else self._shapes.context(context, n).detach()
        given = 0 if contexts is None else contexts.shape[-1]
        if given == (expected := self._engine.contexts):
            return self._progress, contexts
        if self._ledger.size:
            advice = "" if given else "; pass context="
            raise ValueError(f"this bandit's contexts have {expected} numbers, not {given}{advice}")
        return self._started(self.policy, self.repeats, given), contexts

    @_exclusive
    def _predicting(self, context: Any) -> tuple[Progress, Tensor | None]:
        """As `_given`, with the fit that predictions need made outside the caller's gradients."""
        progress, contexts = self._given(context)
        _ = progress.state.predictor
        return progress, contexts

    @_exclusive
    def _posteriors(self, context: Any) -> Iterator[Posterior]:
        (_, state, _), contexts = self._given(context)
        return (own.at(_only(contexts), state.rounds + 1) for own in state.predictor.posteriors())

    @_exclusive
    def _score(self, context: Any) -> tuple[Posterior, Callable[[Tensor], Tensor]]:
        (engine, state, ledger), contexts = self._given(context)
        engine = replace(engine, repeats=self.repeats or self.exhausted)
        round = engine.round(state, ledger.pending_rows, _only(contexts))
        return round.posterior, engine.policy.score(round.posterior, round)

    def _with_gradients(self, work: Callable[[], Any]) -> Any:
        """If the caller has them on."""
        differentiable = torch.is_grad_enabled()
        with self._lock, saved_modes():
            set_modes(differentiable)
            return work()

    def _queries(self, posterior: Posterior, x: Any) -> Tensor:
        if x is not None:
            return self._shapes.queries(self._engine.space, x)
        if posterior.arms is None:
            raise ValueError("points x are needed, except on a finite set of arms")
        return posterior.arms

    def _begun(
        self, progress: Progress, points: Tensor, actions: Actions, contexts: Tensor | None
    ) -> Ledger:
        rows = progress.engine.rows(progress.state, actions, contexts)
        return progress.ledger.begun(*self._recorded(points, actions, contexts), rows)

    def _recorded(
        self, points: Tensor, actions: Actions, contexts: Tensor | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        points = points if contexts is None else torch.cat([points, contexts], -1)
        return points.numpy(force=True), _host(actions.arm) if isinstance(
            self.space, Arms
        ) else None

    def _trial(self, ledger: Ledger, number: int) -> Trial:
        row = torch.tensor(ledger.buffer[number], device=self.device)
        x = row[:, POINT : POINT + self.space.dimension]
        return Trial(**self._shown(x, row[:, ARM].long()), id=number, stamp=ledger.stamp(number))

    def _shown(self, x: Tensor, arms: Tensor | None) -> dict[str, Any]:
        arm: Tensor | int | None = None
        if arms is not None and isinstance(self.space, Arms):
            arm = int(arms) if self.problems is None else arms.clone()
        return {"x": self._shapes.for_user(x), "arm": arm, "space": self.space}


def _only(contexts: Tensor | None) -> Context:
    return None if contexts is None else contexts[:, 0]


def _host(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else values.numpy(force=True)
