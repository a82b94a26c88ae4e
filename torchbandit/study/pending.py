"""The trials that are running in a simulation, and its clock."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.study.settings import Settings
from torchbandit.tensors import DOUBLE, kept, take

Column = Float[Tensor, "B 1"]


def arrived(t: int, batch: int, delay: int, workers: int) -> int:
    """How many rewards have come by the time that the action after round `t` is chosen."""
    return max(t - delay - (workers - 1), 0) // batch * batch


def arrivals(settings: Settings, times: Float[Tensor, " rounds"]) -> list[int]:
    """For each of one problem's trials, how many had begun when its reward came."""
    timing = settings.batch, settings.delay, settings.workers
    counts = [arrived(t, *timing) for t in range(1, settings.rounds)]
    turns = np.arange(settings.rounds)
    if settings.workers > 1:
        turns = times.numpy().argsort(kind="stable").argsort()
    return (np.searchsorted(counts, turns, side="right") + 1).tolist()


def fixed_times(settings: Settings, duration: float) -> Float[Tensor, " rounds"]:
    """When each trial finishes, if all take equally long."""
    steps = [0]
    for t in range(settings.rounds):
        steps.append(steps[arrived(t, settings.batch, settings.delay, settings.workers)] + 1)
    return duration * torch.tensor(steps[1:], dtype=DOUBLE, device="cpu")


class Pending:
    """Oldest first. The clock runs only where durations vary, since it takes a few launches."""

    def __init__(self) -> None:
        self.rows: deque[Data] = deque()
        self._rewards: deque[Column] = deque()
        self._ends: deque[Column] = deque()
        # When the next trial starts, and when all trials so far will have finished.
        self._now: Column | None = None
        self.latest: Column | None = None

    def add(self, rows: Data, reward: Column, duration: Column | None) -> Column | None:
        """Start a trial, and give the time at which it finishes."""
        self.rows.append(rows)
        self._rewards.append(reward)
        if duration is None:
            return None
        if self._now is None or self.latest is None:
            self._now = self.latest = torch.zeros_like(duration)
        end = self._now + kept(duration, duration >= 0, torch.nan)
        self._ends.append(end)
        self.latest = self.latest.maximum(end)
        return end

    def pop(self, soonest: bool) -> tuple[Data, Column]:
        """Wait for the oldest trial, or for each problem's `soonest` to finish."""
        if soonest and len(self._ends) > 1:
            self._bring_soonest_forward()
        if self._now is not None:
            self._now = self._now.maximum(self._ends.popleft())
        return self.rows.popleft(), self._rewards.popleft()

    def to_arrays(self) -> dict[str, np.ndarray]:
        clock = [] if self._now is None or self.latest is None else [self._now, self.latest]
        columns = {"rewards": self._rewards, "ends": self._ends, "clock": clock}
        named = {name: torch.cat(list(own), 1) for name, own in columns.items() if own}
        if self.rows:
            named["rows"] = Data.joined(list(self.rows)).table
        return {name: values.numpy(force=True) for name, values in named.items()}

    def restore(
        self, arrays: Mapping[str, np.ndarray], contexts: int, device: torch.device
    ) -> None:
        columns = {
            name: torch.tensor(own, device=device).split(1, 1) for name, own in arrays.items()
        }
        self.rows = deque(Data(row.contiguous(), contexts) for row in columns.get("rows", ()))
        self._rewards, self._ends = (deque(columns.get(name, ())) for name in ("rewards", "ends"))
        self._now, self.latest = columns.get("clock", (None, None))

    def _bring_soonest_forward(self) -> None:
        """The others keep their order, and a tie goes to the oldest."""
        rows, ends = Data.joined(list(self.rows)), torch.cat(list(self._ends), 1)
        first, place = ends.argmin(1, keepdim=True), torch.arange(1, rows.n, device=ends.device)
        order = torch.cat([first, place - (place <= first).long()], 1)
        self.rows = deque(Data(take(rows.table, order), rows.contexts).each())
        rewards = torch.cat(list(self._rewards), 1)
        rewards = rewards.gather(1, order) if rewards.dim() == 2 else take(rewards, order)
        self._rewards = deque(rewards.split(1, 1))
        self._ends = deque(ends.gather(1, order).split(1, 1))
