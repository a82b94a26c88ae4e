"""What a bandit is made of, from which it builds an engine for any of its problems."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from torchbandit.descriptions import Arrays
from torchbandit.designs import Design
from torchbandit.engine import Engine
from torchbandit.gp.model import GP
from torchbandit.live.contexts import Contexts
from torchbandit.live.ledger import Numbers, record_type
from torchbandit.live.options import stored_space
from torchbandit.outcomes.goals import Outcomes
from torchbandit.policies.base import Policy
from torchbandit.policies.memory import private_copy
from torchbandit.spaces.base import Domain
from torchbandit.streams import Batch, Stream

# Engines for up to this many problems are kept, and lend their model to others of their size.
MOST_KEPT = 64


@dataclass(frozen=True, eq=False)
class Settings:
    """`batch` holds the problems that `policy` is cut to. A lone one may be any of a study's."""

    space: Domain
    policy: Policy
    model: GP | Mapping[str, GP]
    design: Design | None
    outcomes: Outcomes | None
    contexts: Contexts
    device: torch.device
    seed: int
    minimize: bool
    repeats: bool
    batched: bool
    batch: Batch
    # The id of the first trial since the space was last changed.
    space_since: int = 0
    _kept: dict[int, Engine] = field(default_factory=dict, init=False)

    def checked(self, guess_contexts: bool = False) -> tuple["Settings", Engine]:
        """With a copy of the policy, and the engine for the whole `batch`.

        Before the first trial, a kernel's spare lengthscales may tell of a context.
        """
        engine = self._built(self.batch, None if guess_contexts else self.contexts.features)
        contexts = Contexts(engine.contexts) if guess_contexts else self.contexts
        taken = {*self.space.names, *self.outcome_names}
        if clashes := [name for name in contexts.names if name in taken]:
            raise ValueError(f"{clashes} cannot name both a context and a parameter or an outcome")
        settings = replace(self, policy=engine.policy, contexts=contexts)
        if len(self.batch.problems) <= MOST_KEPT:
            settings._kept[len(self.batch.problems)] = engine
        return settings, engine

    def engine(self, numbers: Numbers) -> Engine:
        """For these problems, which are in order."""
        size, last = len(numbers), int(numbers[-1])
        whole = size == len(self.batch.problems) == last + 1
        batch = self.batch if whole else Batch(numbers.tolist(), max(self.batch.total, last + 1))
        if size in self._kept:
            engine = self._moved(self._kept[size], batch)
        else:
            engine = self._built(batch, self.contexts.features)
            if size <= MOST_KEPT:
                self._kept[size] = engine
        return replace(engine, policy=self.policy) if whole else engine

    @property
    def outcome_names(self) -> list[str]:
        return [] if self.outcomes is None else list(self.outcomes.names)

    def place_of(self, outcome: str | None) -> int:
        """That of the outcome that a user names, which a lone one need not be."""
        names = self.outcome_names
        if outcome in names:
            return names.index(outcome)
        if outcome is None and len(names) < 2:
            return 0
        if not names:
            raise ValueError(f"this bandit has one reward and no outcome {outcome!r}")
        given = "" if outcome is None else f", not {outcome!r}"
        raise ValueError(f"say which outcome with outcome=, one of {names}{given}")

    @cached_property
    def models(self) -> list[GP]:
        """One for each outcome, or for the reward."""
        if not isinstance(self.model, Mapping):
            return [self.model] * (len(self.outcome_names) or 1)
        return [self.model.get(name, GP()) for name in self.outcome_names]

    @cached_property
    def record_type(self) -> np.dtype:
        return record_type(self.space.dimension, self.contexts.width, len(self.models))

    @cached_property
    def space_description(self) -> tuple[dict[str, object], Arrays]:
        return stored_space(self.space)

    def _moved(self, engine: Engine, batch: Batch) -> Engine:
        """Most of the time to build an engine goes into its model, which any problems can share."""
        space = engine.space
        stream = Stream.seeded(self.seed, batch.problems, self.device).child("policy")
        plan = engine.design.plan(space, stream.child("design"), batch)
        policy = private_copy(self.policy, batch, (space.size, space.encoding.features))
        return replace(engine, policy=policy, plan=plan, batch=batch, stream=stream)

    def _built(self, batch: Batch, contexts: int | None) -> Engine:
        return Engine.of(
            self.space,
            self.policy,
            self.model,
            self.design,
            problems=batch.problems,
            total=batch.total,
            device=self.device,
            seed=self.seed,
            minimize=self.minimize,
            repeats=self.repeats,
            contexts=contexts,
            outcomes=self.outcomes,
        )
