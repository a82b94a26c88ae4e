"""Brings a new engine to where an old one was: exactly from its state, or else from the ledger."""

import numpy as np
import torch
from torch import Tensor

from torchbandit.data import Data
from torchbandit.descriptions import Arrays
from torchbandit.engine import Engine
from torchbandit.gp.counts import Counts
from torchbandit.gp.kernels import Frame
from torchbandit.gp.prior import Hyperparameters
from torchbandit.live.ledger import ARM, NOISE, POINT, REWARD, STATE, Ledger, State
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Actions

Pending = dict[int, Data]

WITNESSES = 8


def capture(engine: Engine, ledger: Ledger, pending: Pending) -> Arrays:
    belief, hyper = engine.belief, engine.belief.posterior.hyper
    state = _fixed_size_state(engine) | {"witness": _witness(engine, hyper, ledger)}
    tables = {
        "rows": [belief.posterior.rows],
        "waiting": engine.waiting,
        "failures": [] if engine.failures is None else [engine.failures],
        "pending": list(pending.values()),
    }
    for name, parts in tables.items():
        if parts:
            rows = Data.joined(parts)
            state |= {f"table.{name}": rows.table, f"known.{name}": np.array(rows.any_known)}
    return {
        name: value.numpy(force=True) if isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def restore(engine: Engine, ledger: Ledger, state: Arrays) -> Pending | None:
    """None, with the engine untouched, unless the state means here what it meant when captured."""
    prior, own = engine.prior, _fixed_size_state(engine)
    stored = {name for name in state if not name.startswith(("table.", "known.", "witness"))}
    if stored != own.keys() or any(state[name].shape != own[name].shape for name in own):
        return None

    def tensor(name: str) -> Tensor:
        return torch.tensor(state[name], device=prior.device)

    def table(name: str) -> Data | None:
        if f"table.{name}" not in state:
            return None
        return Data(tensor(f"table.{name}"), bool(state[f"known.{name}"]), True)

    parameters = prior.parameters
    names = parameters.named(parameters.initial)
    vector = torch.cat([tensor(f"parameter.{name}").view(prior.problems, -1) for name in names], 1)
    # What is not learned is the model's own, as it was supplied this time.
    vector = vector.where(parameters.free > 0, parameters.initial)
    frame = Frame(*(tensor(f"frame.{name}") for name in Frame._fields))
    hyper = prior.bind(vector, frame, tensor("warped").to(engine.belief.posterior.hyper.warped))
    witness = _witness(engine, hyper, ledger).numpy(force=True)
    if witness.shape != state["witness"].shape or not np.allclose(
        witness, state["witness"], rtol=1e-9, atol=1e-12, equal_nan=True
    ):
        return None

    rows, waiting, pending = table("rows"), table("waiting"), table("pending")
    assert rows is not None
    counts = Counts(*(state[f"counts.{name}"] for name in Counts._fields))
    engine.waiting_counts = state["counts.waiting"]
    engine.belief = engine.belief.restored(hyper, rows, counts, int(state["factored"]))
    engine.waiting = [] if waiting is None else [waiting]
    engine.failures, engine.rounds, engine._current = table("failures"), ledger.size, None
    return dict(zip(ledger.pending, [] if pending is None else pending.each(), strict=True))


def replay(engine: Engine, ledger: Ledger) -> Pending:
    """Give a new engine every told trial at once, so that it fits its own model to them."""
    if not ledger.size:
        return {}
    table = _on_device(engine, ledger.table)
    states, pending = table[..., STATE], {}
    told = (states == State.DONE) | (states == State.FAILED)
    engine.observe(_rewarded(engine, table, _rows(engine, table)).keeping(told))
    for number in ledger.pending:
        engine.rounds, own = number + 1, slice(number, number + 1)
        pending[number] = _rows(engine, table[:, own]).keeping(states[:, own] == State.PENDING)
    engine.rounds = ledger.size
    return pending


def _fixed_size_state(engine: Engine) -> dict[str, Tensor | np.ndarray]:
    belief, hyper = engine.belief, engine.belief.posterior.hyper
    groups = {
        "parameter": engine.prior.parameters.named(hyper.vector),
        "frame": {
            name: part.expand_as(hyper.frame.centre) for name, part in hyper.frame._asdict().items()
        },
        "counts": belief.counts._asdict() | {"waiting": engine.waiting_counts},
    }
    state = {f"{group}.{key}": value for group in groups for key, value in groups[group].items()}
    return state | {"warped": hyper.warped, "factored": np.array(belief.factored)}


def _witness(engine: Engine, hyper: Hyperparameters, ledger: Ledger) -> Tensor:
    """The first trials as the model sees them.

    These numbers move with the encoding, the layout of rows, the kernel and the meaning of its
    parameters, so any release or model that differs in those shows itself.
    """
    if not ledger.size:
        return hyper.noise
    table = _on_device(engine, ledger.table[:WITNESSES])
    rows = _rewarded(engine, table, _rows(engine, table))
    rows.time.zero_()
    parts = [rows.table, hyper.kernel(rows.x, rows.x[:, :2]), hyper.noise]
    return torch.cat([part.flatten(1) for part in parts], 1)


def _on_device(engine: Engine, table: np.ndarray) -> Tensor:
    return torch.tensor(table.swapaxes(0, 1), device=engine.prior.device)


def _rows(engine: Engine, table: Tensor) -> Data:
    space, end = engine.space, POINT + engine.space.dimension
    if isinstance(space, Arms):
        arm = table[..., ARM].long()
        actions = Actions(space.grid[arm.cpu()].to(arm.device), arm)
    else:
        actions = space.identify(table[..., POINT:end])[1]
    return engine.rows(actions, table[..., end:] if engine.prior.contexts else None)


def _rewarded(engine: Engine, table: Tensor, rows: Data) -> Data:
    noise = table[..., NOISE]
    return engine.rewarded(rows, table[..., REWARD], None if noise.isnan().all() else noise)
