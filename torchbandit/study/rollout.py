"""Plays one batch of problems against an environment."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import is_reward
from torchbandit.designs import Design
from torchbandit.engine import Engine
from torchbandit.envs.base import Env, Play, Problems
from torchbandit.gp.model import GP
from torchbandit.outcomes.goals import Outcomes
from torchbandit.policies.base import Policy
from torchbandit.spaces.base import Actions
from torchbandit.streams import Stream
from torchbandit.study.outcomes import feasible_value
from torchbandit.study.pending import Pending, arrived
from torchbandit.study.records import Decision, Record, listen_to_alpha
from torchbandit.tensors import as_double, constant, kept

# On a GPU, rewards are checked against the likelihood in the first rounds only, since that waits.
CHECKED_ROUNDS = 8


class Turn(NamedTuple):
    play: Play
    reward: Float[Tensor, "B *k"]
    regret: Float[Tensor, " B"]
    mean: Float[Tensor, "B *k"]
    # What regret is measured on. It is NaN for several objectives, where one round has none.
    value: Float[Tensor, " B"]
    # None where no trial can fail or lack an outcome, and where all take equally long.
    succeeded: Bool[Tensor, " B"] | None
    duration: Float[Tensor, " B"] | None
    # What `Rollout.rounds` adds: the choice, when its trial finishes, and what can be recorded.
    actions: Actions | None = None
    time: Float[Tensor, "B 1"] | None = None
    decision: Decision | None = None


def draw(env: Env, problems: range, device: torch.device, seed: int) -> Problems:
    return env.draw(Stream.seeded(seed, problems, device).child("environment"))


def turn_of(env: Env, problems: Problems, play: Play) -> Turn:
    mean = problems.mean(play)
    optimum = problems.optimum(play.t, play.context)
    value = mean if env.outcomes is None else _value(env.outcomes, problems, mean)
    regret = value - optimum if env.minimize else optimum - value
    reward = problems.reward(play, mean)
    duration = None
    if problems.fixed_duration is None:
        duration = as_double(problems.duration(play), "duration", mean.device)
        if duration.shape not in ((), value.shape):
            raise ValueError(f"durations must have shape [B], not {list(duration.shape)}")
        duration = duration.expand_as(value)
    return Turn(
        play, reward, regret, mean, value, whole(reward) if env.can_fail else None, duration
    )


def whole(reward: Float[Tensor, "B *k"]) -> Bool[Tensor, " B"]:
    """Whether the trial gave its reward, or every outcome."""
    return is_reward(reward) if reward.dim() == 1 else is_reward(reward).all(1)


def _value(outcomes: Outcomes, problems: Problems, mean: Float[Tensor, "B k"]) -> Tensor:
    if mean.shape != (due := (problems.stream.problems, len(outcomes))):
        raise ValueError(f"with outcomes, means must have shape {[*due]}, not {[*mean.shape]}")
    if len(outcomes.objectives) > 1:
        return constant(math.nan, mean.device).expand(len(mean))
    return feasible_value(outcomes, mean, problems.landmarks.penalty)


class Rollout:
    """Use it inside `own_mode`. Without a `design`, a policy that uses no model gets none."""

    def __init__(
        self,
        env: Env,
        policy: Policy,
        model: GP | Mapping[str, GP],
        problems: range,
        device: torch.device,
        seed: int,
        repeats: bool = True,
        design: Design | None = None,
        *,
        total: int | None = None,
        rounds: int | None = None,
        record: Mapping[str, Record] | None = None,
    ) -> None:
        self.env = env
        self._draw: Callable[[], Problems] = lambda: draw(env, problems, device, seed)
        self.engine = Engine.of(
            env.space,
            policy,
            model,
            design,
            problems=problems,
            device=device,
            seed=seed,
            minimize=env.minimize and env.outcomes is None,
            repeats=repeats,
            contexts=env.contexts,
            total=total,
            rounds=rounds,
            outcomes=env.outcomes,
        )
        self.state = self.engine.initial(keep_data=any(map(callable, (record or {}).values())))
        self.pending = Pending()
        # Whether to tell each failure as a reward of 0, which needs no wait for the device. Whoever
        # sets this must discard the run if one happens.
        self.assumes_success = False
        self._alphas: list[Tensor | float] | None = None
        self._asynchronous = False
        models = model.values() if isinstance(model, Mapping) else [model]
        self._checks_rewards = not all(own.likelihood_part.is_additive for own in models)

    @cached_property
    def problems(self) -> Problems:
        """Drawn on first use, since sizing a shard needs only the engine."""
        return self._draw()

    def keep_decisions(self) -> None:
        """Give each turn its `decision`."""
        self._alphas = listen_to_alpha(self.engine.policy)

    def rounds(self, last: int, batch: int = 1, delay: int = 0, workers: int = 1) -> Iterator[Turn]:
        """Play on to round `last`.

        Rewards arrive together, `delay` rounds after the last of each `batch` of actions. With
        several `workers`, the soonest arrives whenever all of them are busy.
        """
        engine, pending, self._asynchronous = self.engine, self.pending, workers > 1
        for t in range(self.state.rounds + 1, last + 1):
            context = self.problems.context(t)
            self.state, actions = engine.ask(self.state, pending.rows, context)
            turn, decision = self.turn(actions, t, context), None
            if self._alphas is not None:
                alpha = self._alphas[-1] if self._alphas else math.nan
                seen = self.state, tuple(pending.rows), context, turn.actions or actions
                decision = Decision(engine, *seen, turn.mean, alpha)
                self._alphas.clear()
            time = self._start(turn, turn.actions or actions)
            self._wait_until(t - arrived(t, batch, delay, workers))
            yield turn._replace(actions=actions, time=time, decision=decision)

    def recommendation(self) -> Turn:
        """What the action of highest posterior mean would bring, once every trial has finished."""
        self._wait_until(0)
        engine, t = self.engine, self.state.rounds + 1
        context = self.problems.context(t)
        actions = engine.recommend(self.state, context)
        return Rollout.turn(self, actions, t, context)

    def front(self) -> Float[Tensor, "B f k"]:
        """The true values of the model's Pareto front, padded with NaN, after `recommendation`."""
        t = self.state.rounds + 1
        context = self.problems.context(t)
        (x, arm), chosen = self.engine.front(self.state, context)
        order = chosen.byte().argsort(dim=1, descending=True, stable=True)
        rows, values = torch.arange(len(x), device=x.device), []
        for place in order[:, : max(int(chosen.sum(1).max()), 1)].T:
            actions = Actions(x[rows, place], None if arm is None else arm[rows, place])
            mean = self.problems.mean(Play(self.engine.decode(actions), actions.arm, t, context))
            values.append(kept(mean, chosen[rows, place, None], math.nan))
        return torch.stack(values, 1)

    def turn(self, actions: Actions, t: int, context: Tensor | None) -> Turn:
        """A subclass may play other actions instead, and give them as the turn's `actions`."""
        play = Play(self.engine.decode(actions), actions.arm, t, context)
        return turn_of(self.env, self.problems, play)

    def _start(self, turn: Turn, actions: Actions) -> Tensor | None:
        context, reward, duration = turn.play.context, turn.reward, turn.duration
        contexts = None if context is None else context.unsqueeze(1)
        if self._checks_rewards and (reward.is_cpu or turn.play.t <= CHECKED_ROUNDS):
            self.engine.model.check(reward.numpy(force=True), None)
        if self.assumes_success and turn.succeeded is not None:
            reward = kept(reward, turn.succeeded if reward.dim() == 1 else is_reward(reward), 0.0)
        return self.pending.add(
            self.engine.rows(self.state, actions.as_row(), contexts),
            reward.unsqueeze(1),
            None if duration is None else duration.unsqueeze(1),
        )

    def _wait_until(self, running: int) -> None:
        complete = self.assumes_success or not self.env.can_fail
        while len(self.pending.rows) > running:
            rows = self.engine.rewarded(*self.pending.pop(self._asynchronous))
            self.state = self.engine.tell(self.state, rows, complete)
