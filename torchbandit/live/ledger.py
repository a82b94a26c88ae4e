"""The record of every trial, in the user's own units."""

import math
import zlib
from bisect import bisect_left
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from torchbandit.live.trial import Trial
from torchbandit.tensors import as_scalar

# A structured array with the fields of `record_type`: one record for a trial in one problem.
Records = np.ndarray
Numbers = Int[np.ndarray, " B"]

READINGS = ("reward", "noise", "count")


class Status(IntEnum):
    """Files hold these numbers."""

    PENDING = 0
    DONE = 1
    FAILED = 2
    CANCELLED = 3


# NumPy takes several times as long to compare with a member of an enum.
PENDING, DONE, FAILED, CANCELLED = map(int, Status)


@cache
def record_type(dimension: int, contexts: int, outcomes: int) -> np.dtype:
    """`arm` is -1 except on `Arms`. Each of the `READINGS` is NaN where there is none."""
    whole = [(name, np.int64) for name in ("trial", "problem", "stamp", "status", "arm")]
    sizes = {"x": dimension, "context": contexts} | dict.fromkeys(READINGS, outcomes)
    return np.dtype([*whole, *((name, np.float64, (size,)) for name, size in sizes.items())])


def opened(kind: np.dtype, count: int) -> Records:
    """Pending records, whose trial, problem and action are still to be filled in."""
    return np.frombuffer(bytearray(_blank(kind)) * count, kind)


@cache
def _blank(kind: np.dtype) -> bytes:
    record = np.zeros(1, kind)
    record["arm"] = -1
    for name in READINGS:
        record[name] = np.nan
    return record.tobytes()


def copied(records: Records) -> Records:
    """As bytes, which for a few records is ten times as quick as NumPy's copy of each field."""
    return np.frombuffer(bytearray(records.tobytes()), records.dtype)


def any_given(readings: np.ndarray) -> bool:
    return not (math.isnan(readings.item()) if readings.size == 1 else np.isnan(readings).all())


def stamp_of(records: Records) -> int:
    """A checksum of one trial's actions, which tells it from another bandit's with the same id."""
    return zlib.crc32(records["context"].tobytes(), zlib.crc32(records["x"].tobytes()))


class Pending(NamedTuple):
    """A trial for which some problem still waits, and where its records belong."""

    start: int
    problems: Numbers
    records: Records


class Ledger(NamedTuple):
    """Records in the order of their trials' ids, of which `size` have been given out.

    A ledger never changes. The next one shares its buffer, but writes only where this one does not
    read: past `used`, and in the places of the trials that are `pending`, where only the ids count.
    """

    buffer: Records
    used: int
    size: int
    pending: dict[int, Pending]
    messages: dict[int, str]

    @staticmethod
    def of(records: Records, size: int, messages: dict[int, str]) -> "Ledger":
        return Ledger(records[:0], 0, 0, {}, messages).extended(records)._replace(size=size)

    @property
    def records(self) -> Records:
        """Never write to them."""
        if not self.pending:
            return self.buffer[: self.used]
        records = self.buffer[: self.used].copy()
        for start, _, own in self.pending.values():
            records[start : start + len(own)] = own
        return records

    def trial(self, number: int) -> Records:
        if number in self.pending:
            return self.pending[number].records
        return self.buffer[self._place(number)]

    def begun(self, records: Records, problems: Numbers) -> "Ledger":
        """With one more trial, which is pending. Its id and stamp are filled in."""
        records["trial"], records["problem"] = self.size, problems
        records["stamp"] = stamp_of(records)
        pending = self.pending | {self.size: Pending(self.used, problems, records)}
        buffer = self._with_room(used := self.used + len(records))
        buffer["trial"][self.used : used] = self.size
        return Ledger(buffer, used, self.size + 1, pending, self.messages)

    def extended(self, records: Records) -> "Ledger":
        """With more trials in any state, whose ids are new and in order."""
        if not len(records):
            return self
        pending, ids = self.pending.copy(), np.ascontiguousarray(records["trial"])
        for number in np.unique(ids[records["status"] == PENDING]).tolist():
            start, stop = ids.searchsorted([number, number + 1]).tolist()
            own = records[start:stop].copy()
            own["stamp"] = own["stamp"][0] or stamp_of(own)
            pending[number] = Pending(self.used + start, own["problem"].copy(), own)
        buffer = self._with_room(used := self.used + len(records))
        buffer[self.used : used] = records
        return Ledger(buffer, used, int(ids[-1]) + 1, pending, self.messages)

    def settled(self, number: int, records: Records) -> "Ledger":
        """With new records for a pending trial, in which some problems may still wait."""
        pending = self.pending.copy()
        if np.count_nonzero(records["status"]) == len(records):
            start = pending.pop(number).start
            self.buffer[start : start + len(records)] = records
        else:
            pending[number] = pending[number]._replace(records=records)
        return Ledger(self.buffer, self.used, self.size, pending, self.messages)

    def corrected(self, number: int, records: Records) -> "Ledger":
        if number in self.pending:
            return self.settled(number, records)
        buffer = self.buffer.copy()
        buffer[self._place(number)] = records
        return self._replace(buffer=buffer)

    def noted(self, number: int, message: object) -> "Ledger":
        if message is None:
            return self
        # An error about a file's name may hold surrogates, which no table can.
        text = str(message).encode(errors="replace").decode()
        return self._replace(messages=self.messages | {number: text})

    def keeping(self, problems: Numbers) -> "Ledger":
        """Without the others' records. A trial that is still pending keeps its shape."""
        records = self.records.copy()
        others = ~np.isin(records["problem"], problems)
        records["status"][others] = CANCELLED
        waiting = records["trial"][records["status"] == PENDING]
        records = records[~others | np.isin(records["trial"], waiting)]
        left = set(np.intersect1d(records["trial"], list(self.messages)).tolist())
        return Ledger.of(records, self.size, {n: self.messages[n] for n in sorted(left)})

    def number_of(self, trial: Any) -> int:
        """The id of a trial. It may come out of an array, or as 14.0 out of a table."""
        given = as_scalar(trial.id if isinstance(trial, Trial) else trial)
        if isinstance(given, float) and given.is_integer():
            given = int(given)
        if isinstance(given, bool) or not isinstance(given, int):
            raise ValueError(f"there is no trial {given!r:.80}: give a trial, or its id")
        if not 0 <= given < self.size:
            raise ValueError(f"there is no trial {given}: ids so far are under {self.size}")
        if not len(records := self.trial(given)):
            raise ValueError(f"trial {given} is of problems that this bandit no longer has")
        if isinstance(trial, Trial) and trial.stamp != records["stamp"][0]:
            raise ValueError(
                f"this bandit's trial {given} has another action, so the one given is from "
                "another bandit; add its reward with observe"
            )
        return given

    def _place(self, number: int) -> slice:
        ids = self.buffer["trial"][: self.used]
        return slice(bisect_left(ids, number), bisect_left(ids, number + 1))

    def _with_room(self, size: int) -> Records:
        if size <= len(self.buffer):
            return self.buffer
        buffer = np.empty(size + size // 2, self.buffer.dtype)
        buffer[: self.used] = self.buffer[: self.used]
        return buffer


def ranks(keys: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """For each key, how many equal ones come before it."""
    order = keys.argsort(kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return rank


def table_of(records: Records, problems: Numbers) -> Records:
    """`[B, n]`: the records of these problems, which are in order, padded with cancelled ones."""
    row = problems.searchsorted(records["problem"])
    column = ranks(row)
    table = np.tile(records[:1], (len(problems), column.max(initial=-1) + 1))
    table["status"] = CANCELLED
    table[row, column] = records
    return table
