"""Runs an objective's trials, here or on an executor."""

import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from torchbandit.data import is_reward
from torchbandit.executors import as_executor, count_workers
from torchbandit.files import FilePath
from torchbandit.live.bandit import Bandit
from torchbandit.live.ledger import Status
from torchbandit.live.trial import Trial
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.mixed import Space
from torchbandit.tensors import as_count, as_double

# When a call's first trials all fail, this many of them show that the objective is at fault.
PATIENCE = 10
LONGEST_MESSAGE = 1000


def pool(executor: Any, workers: int | None) -> tuple[Callable[..., Future] | None, int]:
    if executor is None:
        if workers not in (None, 1):
            raise ValueError(f"workers={workers} needs an executor, such as a ProcessPoolExecutor")
        return None, 1
    submit, size = as_executor(executor).submit, count_workers(executor)
    if workers is None and size is None:
        raise ValueError("this executor does not say how many workers it has, so give workers=")
    return submit, as_count(size if workers is None else workers, "workers")


class TrialError(Exception):
    """Carries an objective's error, which may itself not survive the trip between processes."""


def _evaluate(call: Callable[[], Any]) -> float:
    try:
        returned = call()
        if returned is None or (value := as_double(returned, "the objective's value")).numel() != 1:
            raise TypeError(f"the objective must return one number, not {returned!r}")
        return value.item()
    except Exception as error:
        raise TrialError(f"{type(error).__name__}: {error}"[:LONGEST_MESSAGE]) from error


def _bound(objective: Callable[..., Any], trial: Trial) -> Callable[[], Any]:
    space = trial.space
    if isinstance(space, Space) or (isinstance(space, Arms) and space.frame is not None):
        return partial(objective, **{str(name): value for name, value in trial.params.items()})
    if isinstance(space, Arms) and not space.has_features:
        return partial(objective, trial.name if space.labels else trial.arm)
    return partial(objective, trial.x)


class Trials:
    """Keeps the workers busy. The ledger is its only count, so Ctrl-C can come at any point."""

    def __init__(
        self, objective: Callable[..., Any], bandit: Bandit, checkpoint: FilePath | None
    ) -> None:
        self.objective, self.bandit, self.checkpoint = objective, bandit, checkpoint
        self.running: dict[Future, Trial] = {}
        # This call's failures, until its first success.
        self.streak: list[int] | None = []

    @property
    def table(self) -> np.ndarray:
        return self.bandit._ledger.records

    @property
    def told(self) -> int:
        counts = np.bincount(self.table["status"], minlength=len(Status)).tolist()
        return counts[Status.DONE] + counts[Status.FAILED]

    @property
    def leader(self) -> int | None:
        done = np.flatnonzero(self.table["status"] == Status.DONE.value)
        values = self.table["reward"][done, 0] * (1 if self.bandit.minimize else -1)
        return int(done[values.argmin()]) if len(done) else None

    def play(
        self, rounds: int, submit: Callable[..., Future] | None, workers: int, bar: tqdm
    ) -> None:
        unfinished = self.bandit.pending
        try:
            while (left := rounds - self.told) > 0:
                while len(self.running) < min(workers, left):
                    self._start(unfinished.pop(0) if unfinished else self._ask(), submit)
                    if any(future.done() for future in self.running):
                        break
                if submit is not None:
                    wait(self.running, return_when=FIRST_COMPLETED)
                self._collect(rounds)
                self._show(bar)
        except BaseException:
            for future in self.running:
                future.cancel()
            self._collect(None)
            raise

    def _ask(self) -> Trial:
        self.bandit.repeats = self.bandit.repeats or self.bandit.exhausted
        return self.bandit.ask()

    def _start(self, trial: Trial, submit: Callable[..., Future] | None) -> None:
        call = _bound(self.objective, trial)
        future = Future() if submit is None else submit(_evaluate, call)
        self.running[future] = trial
        if submit is None:
            try:
                future.set_result(_evaluate(call))
            except TrialError as error:
                future.set_exception(error)

    def _collect(self, rounds: int | None) -> None:
        """Tell what has finished, and save. `rounds` is None on the way out of a broken run."""
        fatal: BaseException | None = None
        for future in [future for future in self.running if future.done()]:
            trial = self.running[future]
            error = CancelledError() if future.cancelled() else future.exception()
            if isinstance(error, BrokenExecutor | CancelledError) or not isinstance(
                error, Exception | None
            ):
                # No fault of this action's, so it stays pending and a resumed run tries it again.
                fatal = error
            elif trial.id in self.bandit._ledger.pending:
                self._tell(trial, np.nan if error else future.result(), error)
                if rounds is not None and self._is_hopeless(rounds):
                    fatal = self._give_up(error)
            del self.running[future]
        if self.checkpoint is not None:
            self.bandit.save(self.checkpoint)
        if fatal is not None and rounds is not None:
            raise fatal

    def _tell(self, trial: Trial, value: float, error: Exception | None) -> None:
        message = None
        if error is not None:
            message = str(error) if isinstance(error, TrialError) else repr(error)
            # Its frames may hold the memory that the next trial needs, above all on a GPU.
            traceback.clear_frames((error.__cause__ or error).__traceback__)
        self.bandit.tell(trial, value, message=message)
        if is_reward(value):
            self.streak = None
        elif self.streak is not None:
            self.streak.append(trial.id)

    def _is_hopeless(self, rounds: int) -> bool:
        if not self.streak:
            return False
        # Failures are often quick, so an earlier trial that is still at work may be a success.
        first = sorted(self.streak)[:PATIENCE]
        earlier = any(trial.id < first[-1] for trial in self.bandit.pending)
        return (len(first) == PATIENCE and not earlier) or (
            self.told >= rounds and self.leader is None
        )

    def _give_up(self, error: Exception | None) -> Exception:
        """These failures say nothing of their actions, so a mended script must not inherit any."""
        assert self.streak is not None
        streak, self.streak = self.streak, None
        cause = error or f"the objective returned {self.table['reward'][streak[-1], 0]}"
        self.bandit._withdraw(streak)
        failure = RuntimeError(
            f"all {len(streak)} trials so far have failed, the last with: {cause}"
        )
        failure.__cause__ = error and (error.__cause__ or error)
        return failure

    def _show(self, bar: tqdm) -> None:
        if bar.disable:
            return
        leader, failed = self.leader, np.count_nonzero(self.table["status"] == Status.FAILED.value)
        notes = [] if leader is None else [f"best {self.table['reward'][leader, 0]:.6g}"]
        bar.set_postfix_str(", ".join(notes + [f"{failed} failed"] * bool(failed)), refresh=False)
        bar.update(self.told - bar.n)
