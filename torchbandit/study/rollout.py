"""Plays one batch of problems against an environment."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.designs import Design
from torchbandit.engine import Engine
from torchbandit.envs.base import Env, Play, Problems
from torchbandit.gp.model import GP
from torchbandit.policies.base import Policy
from torchbandit.spaces.base import Actions
from torchbandit.streams import Stream


class Outcome(NamedTuple):
    play: Play
    reward: Float[Tensor, " B"]
    regret: Float[Tensor, " B"]
    mean: Float[Tensor, " B"]


class Rollout:
    """Use it inside `own_mode`."""

    def __init__(
        self,
        env: Env,
        policy: Policy,
        model: GP,
        problems: range,
        device: torch.device,
        seed: int,
        repeats: bool = True,
        design: Design | None = None,
    ) -> None:
        self.env = env
        self._stream = Stream.seeded(seed, problems, device).child("environment")
        self.engine = Engine.of(
            env.space,
            policy,
            model,
            design,
            problems=problems,
            device=device,
            seed=seed,
            minimize=env.minimize,
            repeats=repeats,
            contexts=env.contexts,
        )
        self.state = self.engine.initial()

    @cached_property
    def problems(self) -> Problems:
        """Drawn on first use, since sizing a shard needs only the engine."""
        return self.env.draw(self._stream)

    def rounds(self, count: int, batch: int = 1, delay: int = 0) -> Iterator[Outcome]:
        """Rewards arrive together, `delay` rounds after the last of each `batch` of actions."""
        engine = self.engine
        pending: deque[Data] = deque()
        rewards: deque[Tensor] = deque()
        for t in range(1, count + 1):
            context = self.problems.context(t)
            self.state, actions = engine.ask(self.state, pending, context)
            outcome = self._outcome(actions, t, context)
            pending.append(
                engine.rows(
                    self.state, actions.as_row(), None if context is None else context.unsqueeze(1)
                )
            )
            rewards.append(outcome.reward.unsqueeze(1))
            arrived = count if t == count else max(t - delay, 0) // batch * batch
            while len(pending) > t - arrived:
                rows = engine.rewarded(pending.popleft(), rewards.popleft())
                self.state = engine.tell(self.state, rows, complete=not self.env.can_fail)
            yield outcome

    def recommendation(self) -> Outcome:
        """What the action of highest posterior mean would bring in the coming round."""
        t = self.state.rounds + 1
        context = self.problems.context(t)
        return self._outcome(
            self.engine.recommend(self.state, self.engine.posterior(self.state, context)),
            t,
            context,
        )

    def _outcome(self, actions: Actions, t: int, context: Tensor | None) -> Outcome:
        play = Play(self.engine.decode(actions), actions.arm, t, context)
        mean = self.problems.mean(play)
        optimum = self.problems.optimum(t, context)
        regret = mean - optimum if self.env.minimize else optimum - mean
        return Outcome(play, self.problems.reward(play, mean), regret, mean)
