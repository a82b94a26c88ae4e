"""The loop that runs a function's trials, here or on an executor."""

import math
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from torchbandit.executors import as_executor, count_workers
from torchbandit.files import FilePath
from torchbandit.live.bandit import Bandit
from torchbandit.live.trial import Trial
from torchbandit.tensors import CPU, as_count, as_double, as_scalar
from torchbandit.tuning.objective import ReturnError, TrialError, Value, bound, evaluate
from torchbandit.tuning.result import Result
from torchbandit.tuning.standings import Standings, goals_of
from torchbandit.tuning.stops import Reason, Stops
from torchbandit.tuning.streak import Streak

Submit = Callable[..., Future] | None


def pool(executor: Any, workers: int | None) -> tuple[Submit, int]:
    if executor is None:
        if workers not in (None, 1):
            raise ValueError(f"workers={workers} needs an executor, such as a ProcessPoolExecutor")
        return None, 1
    submit, size = as_executor(executor).submit, count_workers(executor)
    if workers is None and size is None:
        raise ValueError("this executor does not say how many workers it has, so give workers=")
    return submit, as_count(size if workers is None else workers, "workers")


@dataclass
class Trials:
    """Keeps the workers busy. The ledger is its only count, so Ctrl-C can come at any point."""

    function: Callable[..., Any]
    bandit: Bandit
    # Points to play before any is asked for.
    start: list[Any]
    stops: Stops
    callback: Callable[[Result], Any] | None
    checkpoint: FilePath | None
    submit: Submit
    workers: int
    running: dict[Future, Trial] = field(default_factory=dict)
    # The trial that finished last.
    last: int | None = None
    # None from this call's first success on.
    streak: Streak | None = field(default_factory=Streak)
    # A trial that has succeeded before, and is run again to see whether the function still works.
    control: Trial | None = None
    called_off: bool = False

    def play(self, progress: bool | None) -> Result:
        hidden, told = None if progress is None else not progress, Standings(self.bandit).told
        total = self.stops.rounds and max(self.stops.rounds, told)
        with tqdm(total=total, initial=told, disable=hidden) as bar:
            try:
                reason = self._loop(bar)
            except BaseException as error:
                for future in self.running:
                    future.cancel()
                self._collect()
                if not (standings := Standings(self.bandit)).done.any():
                    self._withdraw()
                    raise
                if not isinstance(error, KeyboardInterrupt):
                    raise
                reason, planned = "interrupted", "" if total is None else f" of {total}"
                bar.write(f"Interrupted, with {standings.told}{planned} trials kept.", sys.stderr)
        if not (standings := Standings(self.bandit)).done.any():
            if self.streak is not None and self.streak.trials:
                raise self._give_up(self.streak)
            raise RuntimeError(
                f"all {standings.told} trials in the checkpoint failed; raise rounds to go on"
            )
        result = Result(self.bandit, reason, self.last)
        # Its owner may go on with the bandit.
        _ = result.predicted
        return result

    def _loop(self, bar: tqdm) -> Reason:
        unfinished = self.bandit.pending
        while True:
            standings = Standings(self.bandit)
            _show(bar, standings)
            reason = self._reason(standings, bool(unfinished))
            if reason is not None and not self.running:
                return reason
            if reason is None and len(self.running) < self.workers:
                self._start(unfinished.pop(0) if unfinished else self._next())
            elif self.submit is not None:
                wait(self.running, return_when=FIRST_COMPLETED)
            told, fatal = self._collect()
            if fatal is not None:
                raise fatal
            for number in told:
                self._call_back(number)
            if self.streak is not None:
                self._examine(self.streak, bar)

    def _reason(self, standings: Standings, unfinished: bool) -> Reason | None:
        if self.called_off:
            return "callback"
        if reason := self.stops.reason(standings, len(self.running)):
            return reason
        is_free = unfinished or self.start or self.bandit.repeats
        return None if is_free or not self.bandit.exhausted else "exhausted"

    def _next(self) -> Trial:
        return self.bandit.begin(self.start.pop(0)) if self.start else self.bandit.ask()

    def _start(self, trial: Trial) -> None:
        job = bound(self.function, trial), self.bandit.outcomes
        future = Future() if self.submit is None else self.submit(evaluate, *job)
        self.running[future] = trial
        if self.submit is None:
            try:
                future.set_result(evaluate(*job))
            except TrialError as error:
                future.set_exception(error)

    def _collect(self) -> tuple[list[int], BaseException | None]:
        """Tell what has finished, and save. Gives those trials, and any error that ends the run."""
        told: list[int] = []
        fatal: BaseException | None = None
        for future in (finished := [future for future in self.running if future.done()]):
            trial = self.running[future]
            error = CancelledError() if future.cancelled() else future.exception()
            # What is no fault of the action's leaves it pending, for a resumed run to try again.
            if isinstance(error, BrokenExecutor | CancelledError) or not isinstance(
                error, Exception | None
            ):
                fatal = error
            elif isinstance(error, ReturnError) and self.streak is not None:
                fatal = TypeError(f"{error}. For a trial that failed, raise an error or return NaN")
            elif trial is self.control:
                if self.streak is not None and (error or self._is_failure(future.result())):
                    besides = f", as has trial {trial.id}, which had succeeded before"
                    fatal = self._give_up(self.streak, besides)
                self.streak = None
            elif trial.id in self.bandit._ledger.pending:
                self._tell(trial, math.nan if error else future.result(), error)
                told.append(trial.id)
            del self.running[future]
        if finished:
            self._save()
        return told, fatal

    def _tell(self, trial: Trial, value: Value, error: Exception | None) -> None:
        message = None
        if error is not None:
            message = str(error) if isinstance(error, TrialError) else repr(error)
            # Its frames may hold the memory that the next trial needs, above all on a GPU.
            traceback.clear_frames((error.__cause__ or error).__traceback__)
        self.bandit.tell(trial, value, message=message)
        self.last = trial.id
        if self.streak is not None and self._is_failure(value):
            self.streak.add(trial.id, error or value)
        else:
            self.streak = None

    def _is_failure(self, value: Value) -> bool:
        goals = goals_of(self.bandit)
        values = list(value.values()) if isinstance(value, dict) else [value] * len(goals)
        return bool(goals.failed(as_double(values, "values", CPU)))

    def _call_back(self, number: int) -> None:
        if self.callback is not None:
            # Not just any true value, such as the count that a file's `write` gives.
            self.called_off |= as_scalar(self.callback(Result(self.bandit, None, number))) is True

    def _examine(self, streak: Streak, bar: tqdm) -> None:
        """Most of a space may fail, so only a sign that the function is broken ends the run."""
        if not streak.becomes_suspicious(trial.id for trial in self.running.values()):
            return
        if streak.blames_the_code:
            raise self._give_up(streak)
        if len(succeeded := np.flatnonzero(Standings(self.bandit).done)):
            self.control = self.bandit._trial(int(succeeded[-1]))
            self._start(self.control)
        else:
            bar.write(f"Warning: {streak.error()}", sys.stderr)

    def _give_up(self, streak: Streak, besides: str = "") -> Exception:
        self._withdraw()
        return streak.error(besides)

    def _withdraw(self) -> None:
        """These failures may say nothing of their actions, so a mended script inherits none."""
        streak, self.streak = self.streak, None
        if streak is not None and streak.trials:
            self.bandit._withdraw(list(streak.trials))
            self._save()

    def _save(self) -> None:
        if self.checkpoint is not None:
            self.bandit.save(self.checkpoint)


def _show(bar: tqdm, standings: Standings) -> None:
    if bar.disable:
        return
    goals, front, notes = standings.goals, standings.front, []
    if len(front) and len(goals.objectives) == 1:
        notes.append(f"best {standings.values[front[0], goals.objectives[0]]:.6g}")
    elif standings.done.any():
        notes.append(f"{len(front)} on the front" if len(front) else "none feasible")
    if failed := np.count_nonzero(standings.failed):
        notes.append(f"{failed} failed")
    bar.set_postfix_str(", ".join(notes), refresh=False)
    bar.update(standings.told - bar.n)
