"""The failures with which a call begins, which may be the settings' fault or the function's."""

from collections.abc import Iterable

from torchbandit.tuning.objective import ProgramError, Value

# After this many, the function itself comes under suspicion.
SUSPICIOUS = 10


class Streak:
    def __init__(self) -> None:
        # For each trial, whether its error was of a kind that only bad code causes.
        self.trials: dict[int, bool] = {}
        self._examined = False
        self._last: Exception | Value | None = None

    def add(self, trial: int, cause: Exception | Value) -> None:
        self.trials[trial], self._last = isinstance(cause, ProgramError), cause

    def becomes_suspicious(self, running: Iterable[int]) -> bool:
        """It is true only once."""
        if self._examined or len(self.trials) < SUSPICIOUS:
            return False
        # Failures are often quick, so an earlier trial that is still at work may be a success.
        latest = sorted(self.trials)[SUSPICIOUS - 1]
        self._examined = all(trial > latest for trial in running)
        return self._examined

    @property
    def blames_the_code(self) -> bool:
        return all(self.trials.values())

    def error(self, besides: str = "") -> RuntimeError:
        last = self._last
        cause = last if isinstance(last, Exception) else f"the function returned {last}"
        error = RuntimeError(
            f"all {len(self.trials)} trials so far have failed{besides}, the last with: {cause}"
        )
        error.__cause__ = (last.__cause__ or last) if isinstance(last, Exception) else None
        return error
