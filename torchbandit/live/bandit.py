"""Ask and tell, for one problem or a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from torchbandit.descriptions import Arrays, describe, describe_space
from torchbandit.engine import Engine, choose_device
from torchbandit.files import FilePath
from torchbandit.gp.model import GP
from torchbandit.gp.posterior import Posterior, Prediction
from torchbandit.live import resume
from torchbandit.live.ledger import ARM, POINT, Ledger
from torchbandit.live.saving import Snapshot
from torchbandit.live.shapes import Shapes
from torchbandit.live.tracker import Tracker
from torchbandit.live.trial import Best, Trial
from torchbandit.policies.base import Policy
from torchbandit.policies.ucb import UCB
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.tensors import as_count, as_double

if TYPE_CHECKING:
    import pandas as pd
    from gpytorch.models import ExactGP

SETTINGS = ("problems", "seed", "minimize", "repeats")


class Bandit:
    """A live bandit. Threads may share it, and a call that raises changes nothing.

    Args:
        space: A `Box`, `Arms` or `Space`.
        policy: `UCB()` by default.
        model: `GP()` by default.
        problems: How many independent problems to run at once. Every tensor then gains a leading
            axis of that length.
        device: By default CUDA where there is one and the batch is large enough to gain from it.
        seed: The same seed and the same rewards give the same actions.
        minimize: Whether low rewards are good.
        repeats: Whether an action may be played twice.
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
    ) -> None:
        self.space = space
        self.policy = UCB() if policy is None else policy
        self.gp = GP() if model is None else model
        self.problems = None if problems is None else as_count(problems, "problems")
        self.device = choose_device(device, self.problems or 1)
        self.seed = as_count(seed, "seed", least=0)
        self.minimize, self.repeats = bool(minimize), bool(repeats)
        self._shapes = Shapes(self.problems, self.device)
        engine = partial(
            Engine,
            space,
            self.policy,
            self.gp,
            problems=range(self._shapes.size),
            device=self.device,
            seed=self.seed,
            minimize=self.minimize,
            repeats=self.repeats,
        )
        self._tracker = Tracker(engine, batched=problems is not None)

    @overload
    def ask(self, count: None = None, *, context: Any = None) -> Trial: ...
    @overload
    def ask(self, count: int, *, context: Any = None) -> list[Trial]: ...
    def ask(self, count: int | None = None, *, context: Any = None) -> Trial | list[Trial]:
        """The next action, or a list of `count`. Each takes the pending ones into account."""
        with self._tracker.all_or_nothing():
            contexts = self._context(context)
            if count is None:
                return self._ask(contexts)
            return [self._ask(contexts) for _ in range(as_count(count, "count", least=0))]

    def tell(
        self,
        trial: Trial | int,
        reward: Any,
        *,
        noise: Any = None,
        where: Any = None,
        message: str | None = None,
    ) -> None:
        """Report a pending trial, in any order. A reward that is not finite means that it failed.

        Args:
            noise: The reward's own known noise *variance*.
            where: In a batch, a mask of the problems whose rewards have come. The others' entries
                are ignored, and stay pending.
            message: A note for `history`, such as why the trial failed.
        """
        if reward is None:
            raise ValueError("reward is None; for a trial that failed, tell NaN")
        tracker, shapes = self._tracker, self._shapes
        with tracker.all_or_nothing():
            number = tracker.ledger.number_of(trial)
            rewards = shapes.each(reward, "reward")
            variance = None if noise is None else shapes.noise(noise)
            tracker.tell(number, rewards, variance, None if where is None else shapes.mask(where))
            if message is not None:
                # An error about a file's name may hold surrogates, which no table can.
                tracker.ledger.messages[number] = str(message).encode(errors="replace").decode()

    def cancel(self, trial: Trial | int, *, where: Any = None) -> None:
        """Withdraw a pending trial, which then counts as never played."""
        with self._tracker.all_or_nothing():
            mask = None if where is None else self._shapes.mask(where)
            self._tracker.cancel(self._tracker.ledger.number_of(trial), mask)

    def begin(self, x: Any, *, context: Any = None) -> Trial:
        """Make one action that was chosen elsewhere a pending trial, to `tell` like any other.

        `x` is one point as `observe` takes it or, in a batch, one for each problem.
        """
        with self._tracker.all_or_nothing():
            points, actions = self._shapes.played(self._engine.space, x, one_each=True)
            if points.shape[1] != 1:
                raise ValueError(f"begin takes one point, not {points.shape[1]}")
            return self._trial(self._tracker.begin(points, actions, self._context(context)))

    def observe(self, x: Any, rewards: Any, *, noise: Any = None, context: Any = None) -> None:
        """Add data that was never asked for: `x` is `[n, d]` and `rewards` is `[n]`.

        Points may also be dicts such as `trial.params`, or a DataFrame, and arms numbers or names.
        In a batch `rewards` is `[B, n]`, and `x` may be shared.
        """
        shapes = self._shapes
        with self._tracker.all_or_nothing():
            rewards = as_double(rewards, "rewards")
            one_each = rewards.shape == (self.problems, 1)
            points, actions = shapes.played(self._engine.space, x, one_each)
            n = points.shape[1]
            values = shapes.each(rewards, "rewards", n)
            variance = None if noise is None else shapes.noise(noise, n)
            if n:
                self._tracker.observe(points, actions, self._context(context, n), values, variance)

    def predict(self, x: Any = None, *, context: Any = None) -> Prediction:
        """The posterior `mean` and `std` of the noiseless reward at `x` `[m, d]`, or on all arms.

        They are in the user's units, and differentiable in `x`.
        """
        posterior = self.posterior(context)
        with self._callers_gradients():
            prediction = posterior.in_reward_units(posterior(self._queries(x)))
            return Prediction(*map(self._shapes.for_user, prediction))

    def score(self, x: Any = None, *, context: Any = None) -> Tensor:
        """What the next `ask` will maximise, before it steers clear of failures: `[m]`.

        It is in the model's units, where higher is better, and differentiable in `x`.
        """
        with self._tracker.all_or_nothing():
            present = self._present(context)
            self._engine.policy, self._engine.repeats = self.policy, self.repeats or self.exhausted
            round = self._engine.round(list(self._tracker.pending.values()), present)
            if round.t <= self._engine.design_size:
                round = replace(round, posterior=self._engine.posterior(present))
            score = self.policy.score(round.posterior, round)
        with self._callers_gradients():
            return self._shapes.for_user(score(self._queries(x)))

    def best(self, *, context: Any = None) -> Best:
        """The action with the best posterior mean, which need not have been played."""
        with self._tracker.all_or_nothing():
            posterior = self.posterior(context)
            actions = self._engine.recommend(posterior)
            prediction = posterior.in_reward_units(posterior(actions.x.unsqueeze(1)))
            mean, std = (self._shapes.for_user(values[:, 0]) for values in prediction)
            x = self._engine.space.decode(actions)
            return Best(**self._shown(x, actions.arm), mean=mean, std=std)

    def posterior(self, context: Any = None) -> Posterior:
        """What policies see: encoded actions, the model's units, and always an axis of problems."""
        with self._tracker.all_or_nothing():
            present = self._present(context)
            return self._engine.posterior(present)

    def history(self) -> "pd.DataFrame":
        """One row for each trial (and problem): its action, reward and state."""
        with self._tracker.lock:
            return self._ledger.to_frame(self.space, self.problems is not None)

    def save(self, path: FilePath) -> None:
        """Write one file, atomically, from which `load` goes on with the same actions."""
        with self._tracker.lock:
            self._snapshot().write(path)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        space: Domain | None = None,
        policy: Policy | None = None,
        model: GP | None = None,
        device: str | torch.device | None = None,
    ) -> "Bandit":
        """Open a saved bandit, on any device.

        A file holds no code, so supply again a `policy`, `model` or `space` that has your own
        classes or functions in it. The policy and the model may differ from those saved.
        """
        snapshot = Snapshot.read(path)
        return cls._from(snapshot, snapshot.parts(space=space, policy=policy, model=model), device)

    @property
    def pending(self) -> list[Trial]:
        """The trials that were asked for and have been neither told nor cancelled."""
        with self._tracker.all_or_nothing():
            return [self._trial(number) for number in self._tracker.pending]

    @property
    def exhausted(self) -> bool:
        """Whether every action has been played or is pending, in any problem of a batch."""
        size = self.space.size
        with self._tracker.lock:
            if size is None or self._ledger.size < size:
                return False
            return self._ledger.most_distinct(self.space) >= size

    @property
    def model(self) -> "ExactGP":
        """A copy of the fitted model in GPyTorch, batched if the bandit is."""
        from torchbandit.gp.export import to_gpytorch

        with self._tracker.all_or_nothing():
            return to_gpytorch(self._engine.posterior(), 0 if self.problems is None else None)

    def to_botorch(self, problem: int = 0) -> Any:
        """One problem's posterior as a BoTorch model, in the user's units."""
        from torchbandit.integrations.botorch import to_botorch

        return to_botorch(self, problem)

    def __repr__(self) -> str:
        batch = "" if self.problems is None else f", {self.problems:,} problems"
        trials = f"{self._ledger.size:,} trials, {len(self._tracker.pending):,} pending"
        return f"Bandit({self.space!r}, {self.policy!r}{batch}, {trials})"

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {"space": self.space, "policy": self.policy, "model": self.gp}
        return self._from, (self._snapshot(), parts, self.device)

    def _snapshot(self) -> Snapshot:
        space, arrays = self._space_description
        with self._tracker.all_or_nothing():
            settings = {
                "space": space,
                "policy": describe(self.policy),
                "model": describe(self.gp),
                "messages": {str(trial): text for trial, text in self._ledger.messages.items()},
            } | {name: getattr(self, name) for name in SETTINGS}
            state = resume.capture(self._engine, self._ledger, self._tracker.pending)
            return Snapshot(settings, arrays, self._ledger.to_arrays(self.space), state)

    @cached_property
    def _space_description(self) -> tuple[dict[str, Any], Arrays]:
        return describe_space(self.space)

    @classmethod
    def _from(
        cls, snapshot: Snapshot, parts: dict[str, Any], device: str | torch.device | None
    ) -> "Bandit":
        settings = snapshot.settings
        bandit = cls(**parts, device=device, **{name: settings[name] for name in SETTINGS})
        ledger = Ledger.from_arrays(snapshot.trials)
        ledger.messages = {int(trial): text for trial, text in settings["messages"].items()}
        same_model = describe(bandit.gp) == settings["model"]
        with bandit._tracker.all_or_nothing():
            bandit._tracker.restore(ledger, snapshot.engine if same_model else {})
        return bandit

    @property
    def _engine(self) -> Engine:
        return self._tracker.engine

    @property
    def _ledger(self) -> Ledger:
        return self._tracker.ledger

    def _context(self, context: Any, n: int | None = None) -> Tensor | None:
        """The first trial settles how many numbers a context has."""
        contexts = None if context is None else self._shapes.context(context, n).detach()
        given = 0 if contexts is None else contexts.shape[-1]
        if given != (expected := self._engine.prior.contexts):
            if self._ledger.size:
                raise ValueError(f"this bandit's contexts have {expected} numbers, not {given}")
            self._tracker.start(given)
        return contexts

    def _present(self, context: Any) -> Tensor | None:
        contexts = self._context(context)
        return None if contexts is None else contexts[:, 0]

    @contextmanager
    def _callers_gradients(self) -> Iterator[None]:
        differentiable = torch.is_grad_enabled()
        with (
            self._tracker.lock,
            torch.inference_mode(False),
            torch.set_grad_enabled(differentiable),
        ):
            yield

    def _queries(self, x: Any) -> Tensor:
        if x is not None:
            return self._shapes.queries(self._engine.space, x)
        if self._engine.prior.arms is None:
            raise ValueError("points x are needed, except on a finite set of arms")
        return self._engine.prior.arms

    def _ask(self, contexts: Tensor | None) -> Trial:
        tracker = self._tracker
        tracker.engine.policy, tracker.engine.repeats = self.policy, self.repeats
        number, x, arm = tracker.ask(contexts)
        return Trial(**self._shown(x, arm), id=number, stamp=tracker.ledger.stamp(number))

    def _trial(self, number: int) -> Trial:
        row = torch.tensor(self._ledger.table[number], device=self.device)
        x = row[:, POINT : POINT + self.space.dimension]
        return Trial(
            **self._shown(x, row[:, ARM].long()), id=number, stamp=self._ledger.stamp(number)
        )

    def _shown(self, x: Tensor, arms: Tensor | None) -> dict[str, Any]:
        arm: Tensor | int | None = None
        if arms is not None and isinstance(self.space, Arms):
            arm = int(arms) if self.problems is None else arms.clone()
        return {"x": self._shapes.for_user(x), "arm": arm, "space": self.space}
