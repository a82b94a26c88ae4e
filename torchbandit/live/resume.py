"""Brings a new engine to where an old one was: exactly from its state, or else from the ledger."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbandit.data import Data, is_reward
from torchbandit.descriptions import Arrays
from torchbandit.engine import Engine, State
from torchbandit.live.ledger import (
    ARM,
    COUNT,
    NOISE,
    POINT,
    REWARD,
    STATUS,
    Ledger,
    Pending,
    Status,
)
from torchbandit.policies import memory
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Actions

PROBED_TRIALS = 8


class Progress(NamedTuple):
    """All that changes as a bandit runs. A call ends by replacing it, or changes nothing."""

    engine: Engine
    state: State
    ledger: Ledger

    @staticmethod
    def initial(engine: Engine) -> "Progress":
        width = POINT + engine.space.dimension + engine.contexts
        return Progress(engine, engine.initial(), Ledger.empty(engine.stream.problems, width))


def capture(progress: Progress) -> Arrays:
    engine, state, ledger = progress
    named: dict[str, Tensor | np.ndarray] = {"probe": _probe(engine, ledger.table)}
    if ledger.pending:
        named |= Data.joined(ledger.pending_rows).to_arrays("pending")
    return engine.to_arrays(state) | {
        name: value.numpy(force=True) if isinstance(value, Tensor) else value
        for name, value in named.items()
    }


def restore(engine: Engine, ledger: Ledger, arrays: Arrays) -> Progress:
    """`ledger` lacks its pending trials, and `arrays` are those of `capture` that still hold."""
    table, probe = ledger.table, _probe(engine, ledger.table)
    waiting = table[..., STATUS] == Status.PENDING
    numbers = np.flatnonzero(waiting.any(1)).tolist()
    stored = arrays.get("probe", np.empty(0))
    same = stored.shape == probe.shape and np.allclose(probe, stored, 1e-9, 1e-12, equal_nan=True)
    if same and (state := engine.from_arrays(arrays)) is not None:
        pending = Data.from_arrays(arrays, "pending", engine.device)
        rows = [] if pending is None else pending.each()
    else:
        # The model fits itself to every told trial at once.
        state, trials = engine.initial(), _trials(engine, table)
        if ledger.size:
            state = engine.observe(
                state, trials.keeping(_has(engine, table, Status.DONE, Status.FAILED))
            )
        asked = int(arrays.get("asked", ledger.size))
        state = replace(state, asked=asked, memory=memory.from_arrays(arrays, engine.device))
        trials = _trials(engine, table, rewarded=False).keeping(_has(engine, table, Status.PENDING))
        rows = [trials[number : number + 1] for number in numbers]
    held = {n: Pending(own, waiting[n]) for n, own in zip(numbers, rows, strict=True)}
    return with_history(Progress(engine, state, ledger._replace(pending=held)))


def with_history(progress: Progress) -> Progress:
    """A policy that takes over may read observations that the last one had no need of."""
    engine, state, ledger = progress
    if state.data is not None or not engine.policy.needs_history:
        return progress
    trials = _trials(engine, ledger.table)
    data = trials.keeping(is_reward(trials.reward) & _has(engine, ledger.table, Status.DONE))
    return progress._replace(state=replace(state, data=data))


def replayed(engine: Engine, trials: Ledger, arrivals: Sequence[int]) -> Progress:
    """Round by round, so that the fits and the policy's memory come out as they did.

    A trial's reward is told once `arrivals[trial]` trials have begun.
    """
    state, rows = engine.initial(), _trials(engine, trials.table).each()
    order = sorted(range(trials.size), key=lambda trial: arrivals[trial], reverse=True)
    pending: dict[int, Data] = {}
    for number, row in enumerate(rows):
        if engine.policy.needs_history:
            context = None if row.context is None else row.context[:, 0]
            state, _ = engine.ask(state, list(pending.values()), context)
        else:
            fits = engine.policy.uses_model and not engine.in_design(state)
            state = replace(
                state.absorbed() if fits else state, asked=number + 1, rounds=number + 1
            )
        pending[number] = row.rewarded(row.weight * 0)
        while order and (arrivals[order[-1]] <= number + 1 or number + 1 == trials.size):
            del pending[order[-1]]
            state = engine.tell(state, rows[order.pop()])
    return Progress(engine, state, trials)


def _probe(engine: Engine, table: np.ndarray) -> np.ndarray:
    """The first trials as the model sees them, which shows a release that encodes differently."""
    return _trials(engine, table[:PROBED_TRIALS]).table.numpy(force=True)


def _has(engine: Engine, table: np.ndarray, *statuses: Status) -> Tensor:
    return torch.tensor(np.isin(table[..., STATUS], statuses).T, device=engine.device)


def _trials(engine: Engine, table: np.ndarray, rewarded: bool = True) -> Data:
    """A row for every trial, whatever its status."""
    own = torch.tensor(table.swapaxes(0, 1), device=engine.device)
    space, end = engine.space, POINT + engine.space.dimension
    if not len(table):
        return engine.start.posterior.rows[:0]
    if isinstance(space, Arms):
        arm = own[..., ARM].long()
        actions = Actions(space.grid[arm.cpu()].to(arm.device), arm)
    else:
        actions = space.identify(own[..., POINT:end])[1]
    contexts = own[..., end:] if engine.contexts else None
    rows = engine.rows(engine.initial(), actions, contexts, unasked=True)
    if not rewarded:
        return rows
    noise, count = (
        None if own[..., column].isnan().all() else own[..., column] for column in (NOISE, COUNT)
    )
    return engine.rewarded(
        rows, own[..., REWARD], noise, None if count is None else count.nan_to_num(1.0)
    )
