"""The record of every trial, in the user's own units."""

import zlib
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float

from torchbandit.data import Data, is_reward
from torchbandit.live.trial import Trial
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.tensors import as_scalar

if TYPE_CHECKING:
    import pandas as pd

STATUS, REWARD, NOISE, COUNT, ARM, POINT = range(6)
_STORED = {"state": STATUS, "reward": REWARD, "noise": NOISE, "count": COUNT, "arm": ARM}


class Status(IntEnum):
    """Files hold these numbers."""

    PENDING = 0
    DONE = 1
    FAILED = 2
    CANCELLED = 3


_OPENED = np.array([Status.PENDING, np.nan, np.nan, np.nan, np.nan])
CANCELLED = np.array([[Status.CANCELLED, np.nan, np.nan, np.nan]])


def outcomes_of(
    rewards: Float[np.ndarray, "*shape"],
    noise: np.ndarray | None = None,
    count: np.ndarray | None = None,
) -> Float[np.ndarray, "*shape 4"]:
    """The first columns of trials that were told these."""
    outcomes = np.empty((*rewards.shape, ARM))
    outcomes[..., STATUS] = Status.FAILED.value - is_reward(rewards)
    outcomes[..., REWARD], outcomes[..., NOISE] = rewards, np.nan if noise is None else noise
    outcomes[..., COUNT] = np.nan if count is None else count
    return outcomes


class Pending(NamedTuple):
    """A trial as the engine sees it, and the problems that still wait for its reward."""

    rows: Data
    waiting: Bool[np.ndarray, " B"]


class Ledger(NamedTuple):
    """A `[trials, B, columns]` table on the host; a trial's id is its place in it.

    The columns are the status, the reward, its known noise variance, its count, the arm (each NaN
    where there is none), then the action and its context.

    A ledger never changes. The next one shares its buffer, but writes only where this one does not
    read: past `size`, and in the trials that are `pending`.
    """

    buffer: Float[np.ndarray, "capacity B columns"]
    size: int
    pending: dict[int, Pending]
    messages: dict[int, str]

    @staticmethod
    def empty(problems: int, columns: int) -> "Ledger":
        return Ledger(np.empty((0, problems, columns)), 0, {}, {})

    @property
    def table(self) -> Float[np.ndarray, "trials B columns"]:
        table = self.buffer[: self.size].copy() if self.pending else self.buffer[: self.size]
        for number, (_, waiting) in self.pending.items():
            table[number, waiting, :ARM] = _OPENED[:ARM]
        return table

    @property
    def pending_rows(self) -> list[Data]:
        return [trial.rows for trial in self.pending.values()]

    def most_distinct(self, space: Domain) -> int:
        """How many different actions the problem with the most of them has played or pending."""
        action = [ARM] if isinstance(space, Arms) else slice(POINT, POINT + space.dimension)
        return max(
            len(np.unique(own[own[:, STATUS] != Status.CANCELLED][:, action], axis=0))
            for own in self.table.swapaxes(0, 1)
        )

    def to_arrays(self, space: Domain) -> dict[str, np.ndarray]:
        """A copy, as a file stores it."""
        table, end = self.table, POINT + space.dimension
        arrays = {name: table[..., column].copy() for name, column in _STORED.items()}
        return arrays | {"x": table[..., POINT:end].copy(), "context": table[..., end:].copy()}

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray], messages: dict[int, str]) -> "Ledger":
        """Without `pending`, which only an engine can fill in."""
        # Format 1 has no counts.
        arrays = {"count": np.full_like(arrays["reward"], np.nan)} | arrays
        columns = [arrays[name][..., None] for name in _STORED]
        table = np.concatenate([*columns, arrays["x"], arrays["context"]], -1)
        return Ledger(table, len(table), {}, messages)

    def begun(
        self, points: Float[np.ndarray, "B 1 columns"], arm: np.ndarray | None, rows: Data
    ) -> "Ledger":
        """With one more trial, which is pending."""
        pending = self.pending | {self.size: Pending(rows, np.ones(len(points), dtype=bool))}
        return Ledger(self._extended(points, arm), self.size + 1, pending, self.messages)

    def observed(
        self,
        points: Float[np.ndarray, "B n columns"],
        arm: np.ndarray | None,
        outcomes: Float[np.ndarray, "B n 4"],
    ) -> "Ledger":
        """With n more trials, which are finished."""
        buffer, size = self._extended(points, arm), self.size + points.shape[1]
        buffer[self.size : size, :, :ARM] = outcomes.swapaxes(0, 1)
        return self._replace(buffer=buffer, size=size)

    def settled(
        self, number: int, where: Bool[np.ndarray, " B"] | None, outcomes: Float[np.ndarray, "#B 4"]
    ) -> "Ledger":
        """With a trial told or cancelled in the problems `where` says, by default all."""
        pending = self.pending.copy()
        rows, waiting = pending[number]
        if where is None:
            self.buffer[number, :, :ARM] = outcomes
        else:
            np.copyto(self.buffer[number, :, :ARM], outcomes, where=where[:, None])
        if where is None or not (left := waiting & ~where).any():
            del pending[number]
        else:
            keep = torch.from_numpy(left).to(rows.table.device).unsqueeze(1)
            pending[number] = Pending(rows.keeping(keep), left)
        return self._replace(pending=pending)

    def _extended(self, points: np.ndarray, arm: np.ndarray | None) -> np.ndarray:
        buffer, size = self.buffer, self.size + points.shape[1]
        if size > len(buffer):
            buffer = np.empty((size + size // 2, *buffer.shape[1:]))
            buffer[: self.size] = self.buffer[: self.size]
        rows = buffer[self.size : size]
        rows[..., :POINT] = _OPENED
        rows[..., POINT:] = points.swapaxes(0, 1)
        if arm is not None:
            rows[..., ARM] = arm.T
        return buffer

    def stamp(self, number: int) -> int:
        return zlib.crc32(self.buffer[number, :, POINT:].tobytes())

    def number_of(self, trial: Any) -> int:
        """The place of a trial, or of its id, which may come out of an array or a tensor."""
        given = as_scalar(trial.id if isinstance(trial, Trial) else trial)
        if isinstance(given, bool) or not isinstance(given, int):
            raise ValueError(f"there is no trial {given!r:.80}: give one trial, or its id")
        if not 0 <= (number := int(given)) < self.size:
            raise ValueError(f"there is no trial {number}: ids so far are under {self.size}")
        if isinstance(trial, Trial) and trial.stamp != self.stamp(number):
            raise ValueError(
                f"this bandit's trial {number} has another action, so the one given is from "
                "another bandit; add its reward with observe"
            )
        return number

    def require_pending(self, number: int, where: np.ndarray | None, batched: bool) -> None:
        trial = self.pending.get(number)
        settled = np.ones(self.buffer.shape[1], dtype=bool) if trial is None else ~trial.waiting
        for problem in (settled if where is None else settled & where).nonzero()[0][:1]:
            place = f" in problem {problem}" if batched else ""
            status = Status(int(self.buffer[number, problem, STATUS])).name.lower()
            raise ValueError(f"trial {number} is not pending{place}: it is already {status}")
        if trial is None:
            raise ValueError(f"trial {number} is no longer pending in any problem")

    def to_frame(self, space: Domain, batched: bool) -> "pd.DataFrame":
        import pandas as pd

        trials, (_, problems, width) = self.size, self.buffer.shape
        table = self.table.swapaxes(0, 1).reshape(-1, width)
        own: dict[str, Any] = {"problem": np.arange(problems).repeat(trials)} if batched else {}
        own["trial"] = np.tile(np.arange(trials), problems)
        if isinstance(space, Arms):
            own["arm"] = table[:, ARM].astype(np.int64)
        action = space.columns(table[:, POINT : POINT + space.dimension], own.get("arm"))
        outcome = {
            f"context{place}": column
            for place, column in enumerate(table[:, POINT + space.dimension :].T)
        }
        outcome["reward"] = table[:, REWARD]
        for name, column in (("noise", NOISE), ("count", COUNT)):
            if not np.isnan(table[:, column]).all():
                outcome[name] = table[:, column]
        names = np.array([state.name.lower() for state in Status])
        outcome["state"] = names[table[:, STATUS].astype(np.int64)]
        if self.messages:
            messages = np.full(trials, None)
            messages[list(self.messages)] = list(self.messages.values())
            outcome["message"] = np.tile(messages, problems)
        # A parameter may have the name of one of our own columns.
        clashes = own.keys() | outcome.keys()
        action = {f"{key}_value" if key in clashes else key: value for key, value in action.items()}
        return pd.DataFrame(own | action | outcome)
