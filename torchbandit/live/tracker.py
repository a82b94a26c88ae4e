"""What changes as a bandit runs, kept in step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.descriptions import Arrays
from torchbandit.engine import Engine
from torchbandit.live import resume
from torchbandit.live.ledger import POINT, STATE, Ledger, State
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Actions
from torchbandit.tensors import own_mode

Contexts = Float[Tensor, "B n c"] | None
Mask = Bool[Tensor, "B 1"] | None


class Tracker:
    """An engine, the ledger of its trials, and the rows of those that are pending.

    Its methods take checked tensors with an axis of problems, and run inside `all_or_nothing`.
    """

    def __init__(self, make_engine: Callable[..., Engine], batched: bool) -> None:
        self._make_engine, self._batched = make_engine, batched
        self.lock = threading.RLock()
        # The trial and the problems that the current call is settling.
        self._settled: tuple[int, np.ndarray | slice] | None = None
        with own_mode():
            self.start(contexts=None)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error or Ctrl-C part of the way leaves everything as it was."""
        with self.lock, own_mode():
            self._settled = None
            own, engine, size = vars(self).copy(), vars(self.engine).copy(), self.ledger.size
            pending = self.pending.copy()
            try:
                yield
            except BaseException:
                if self._settled is not None:
                    self.ledger.reopen(*self._settled)
                vars(self).update(own, pending=pending)
                vars(self.engine).update(engine)
                self.ledger.size = size
                raise

    def start(self, contexts: int | None) -> None:
        """With no trials, and this many numbers in a context."""
        self.engine = engine = self._make_engine(contexts=contexts)
        width = POINT + engine.space.dimension + engine.prior.contexts
        self.ledger = Ledger(np.empty((0, engine.prior.problems, width)))
        self.pending: resume.Pending = {}

    def restore(self, ledger: Ledger, state: Arrays) -> None:
        self.start(ledger.table.shape[-1] - POINT - self.engine.space.dimension)
        pending = resume.restore(self.engine, ledger, state)
        self.pending = resume.replay(self.engine, ledger) if pending is None else pending
        self.ledger = ledger

    def ask(self, contexts: Contexts) -> tuple[int, Float[Tensor, "B d"], Tensor | None]:
        """The new trial's id, its decoded action and its arm."""
        context = None if contexts is None else contexts[:, 0]
        chosen = self.engine.choose(list(self.pending.values()), context)
        x = self.engine.space.decode(chosen)
        return self._hold(x.unsqueeze(1), chosen.as_row(), contexts), x, chosen.arm

    def begin(self, points: Float[Tensor, "B 1 d"], actions: Actions, contexts: Contexts) -> int:
        self.engine.rounds += 1
        return self._hold(points, actions, contexts)

    def observe(
        self,
        points: Float[Tensor, "B n d"],
        actions: Actions,
        contexts: Contexts,
        rewards: Float[Tensor, "B n"],
        noise: Float[Tensor, "B n"] | None,
    ) -> None:
        engine = self.engine
        engine.observe(engine.rewarded(engine.rows(actions, contexts), rewards, noise))
        first = self._open(points, actions.arm, contexts)
        self.ledger.close(first, rewards.numpy(force=True), _host(noise), slice(None))

    def tell(
        self, number: int, rewards: Float[Tensor, "B 1"], noise: Tensor | None, where: Mask
    ) -> None:
        told = self._settling(number, where)
        rows = self.engine.rewarded(self.pending[number], rewards, noise)
        usable = self.ledger.close(number, rewards.numpy(force=True), _host(noise), told)
        self.engine.record(
            rows if where is None else rows.keeping(where), complete=usable and where is None
        )
        self._release(number, where)

    def cancel(self, number: int, where: Mask) -> None:
        self.ledger.table[number, self._settling(number, where), STATE] = State.CANCELLED
        self._release(number, where)

    def withdraw(self, told: list[int]) -> None:
        """Cancel trials that have been told already."""
        ledger = Ledger(self.ledger.table.copy())
        ledger.table[told, :, STATE], ledger.messages = State.CANCELLED, self.ledger.messages
        self.restore(ledger, {})

    def _hold(self, points: Tensor, actions: Actions, contexts: Contexts) -> int:
        number = self._open(points, actions.arm, contexts)
        self.pending[number] = self.engine.rows(actions, contexts)
        return number

    def _open(self, points: Tensor, arm: Tensor | None, contexts: Contexts) -> int:
        points = points if contexts is None else torch.cat([points, contexts], -1)
        numbered = arm is not None and isinstance(self.engine.space, Arms)
        return self.ledger.open(points.numpy(force=True), _host(arm) if numbered else None)

    def _settling(self, number: int, where: Mask) -> np.ndarray | slice:
        """The problems to settle, in each of which the trial must be pending."""
        chosen = slice(None) if where is None else where.numpy(force=True)[:, 0]
        self.ledger.require_pending(number, chosen, self._batched)
        if number not in self.pending:
            raise ValueError(f"trial {number} is no longer pending in any problem")
        self._settled = number, chosen
        return chosen

    def _release(self, number: int, where: Mask) -> None:
        if where is not None:
            waiting = self.ledger.table[number, :, STATE, None] == State.PENDING
            if waiting.any():
                keep = torch.from_numpy(waiting).to(where.device)
                self.pending[number] = self.pending[number].keeping(keep)
                return
        del self.pending[number]


def _host(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else values.numpy(force=True)
