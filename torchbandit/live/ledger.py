"""The record of every trial, in the user's own units."""

import zlib
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from torchbandit.engine import is_reward
from torchbandit.live.trial import Trial
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.tensors import as_scalar

if TYPE_CHECKING:
    import pandas as pd

STATE, REWARD, NOISE, ARM, POINT = range(5)
_STORED = {"state": STATE, "reward": REWARD, "noise": NOISE, "arm": ARM}


class State(IntEnum):
    """Files hold these numbers."""

    PENDING = 0
    DONE = 1
    FAILED = 2
    CANCELLED = 3


_OPENED = np.array([State.PENDING, np.nan, np.nan, np.nan])


class Ledger:
    """A `[trials, B, columns]` table on the host; a trial's id is its place in it.

    The columns are the state, the reward, its known noise variance, the arm (each NaN where there
    is none), then the action and its context.
    """

    def __init__(self, table: Float[np.ndarray, "trials B columns"]) -> None:
        self._buffer = table
        self.size = len(table)
        self.messages: dict[int, str] = {}

    @property
    def table(self) -> Float[np.ndarray, "trials B columns"]:
        return self._buffer[: self.size]

    @property
    def pending(self) -> list[int]:
        """The trials that some problem still waits for."""
        return np.flatnonzero((self.table[..., STATE] == State.PENDING).any(1)).tolist()

    def most_distinct(self, space: Domain) -> int:
        """How many different actions the problem with the most of them has played or pending."""
        action = [ARM] if isinstance(space, Arms) else slice(POINT, POINT + space.dimension)
        return max(
            len(np.unique(own[own[:, STATE] != State.CANCELLED][:, action], axis=0))
            for own in self.table.swapaxes(0, 1)
        )

    def to_arrays(self, space: Domain) -> dict[str, np.ndarray]:
        """A copy, as a file stores it."""
        table, end = self.table, POINT + space.dimension
        arrays = {name: table[..., column].copy() for name, column in _STORED.items()}
        return arrays | {"x": table[..., POINT:end].copy(), "context": table[..., end:].copy()}

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray]) -> "Ledger":
        columns = [arrays[name][..., None] for name in _STORED]
        return Ledger(np.concatenate([*columns, arrays["x"], arrays["context"]], -1))

    def open(self, points: Float[np.ndarray, "B n columns"], arm: np.ndarray | None) -> int:
        """Add n pending trials, and return the first one's id."""
        first, self.size = self.size, self.size + points.shape[1]
        if self.size > len(self._buffer):
            grown = np.empty((self.size + self.size // 2, *self._buffer.shape[1:]))
            grown[:first] = self._buffer[:first]
            self._buffer = grown
        rows = self._buffer[first : self.size]
        rows[..., :POINT] = _OPENED
        rows[..., POINT:] = points.swapaxes(0, 1)
        if arm is not None:
            rows[..., ARM] = arm.T
        return first

    def close(
        self,
        first: int,
        rewards: Float[np.ndarray, "B n"],
        noise: Float[np.ndarray, "B n"] | None,
        problems: np.ndarray | slice,
    ) -> bool:
        """Give these problems' rewards to n trials from `first`. True if none is a failure."""
        rows = self._buffer[first : first + rewards.shape[1]]
        rows[:, problems, REWARD] = values = rewards[problems].T
        if noise is not None:
            rows[:, problems, NOISE] = noise[problems].T
        usable = is_reward(values)
        complete = np.count_nonzero(usable) == usable.size
        states = State.DONE.value if complete else np.where(usable, State.DONE, State.FAILED)
        rows[:, problems, STATE] = states
        return bool(complete)

    def reopen(self, number: int, problems: np.ndarray | slice) -> None:
        self._buffer[number, problems, :ARM] = _OPENED[:ARM]

    def stamp(self, number: int) -> int:
        return zlib.crc32(self._buffer[number, :, POINT:].tobytes())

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

    def require_pending(self, number: int, problems: np.ndarray | slice, batched: bool) -> None:
        states = self._buffer[number, :, STATE]
        if np.count_nonzero(settled := states[problems]):  # PENDING is 0.
            problem = np.arange(len(states))[problems][settled.nonzero()[0][0]]
            place = f" in problem {problem}" if batched else ""
            state = State(int(states[problem])).name.lower()
            raise ValueError(f"trial {number} is not pending{place}: it is already {state}")

    def to_frame(self, space: Domain, batched: bool) -> "pd.DataFrame":
        import pandas as pd

        trials, problems, width = self.table.shape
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
        if not np.isnan(table[:, NOISE]).all():
            outcome["noise"] = table[:, NOISE]
        names = np.array([state.name.lower() for state in State])
        outcome["state"] = names[table[:, STATE].astype(np.int64)]
        if self.messages:
            messages = np.full(trials, None)
            messages[list(self.messages)] = list(self.messages.values())
            outcome["message"] = np.tile(messages, problems)
        # A parameter may have the name of one of our own columns.
        clashes = own.keys() | outcome.keys()
        action = {f"{key}_value" if key in clashes else key: value for key, value in action.items()}
        return pd.DataFrame(own | action | outcome)
