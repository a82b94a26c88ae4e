"""What a saved shard keeps beside its results: a state to go on from, and a trace to replay."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from torchbandit.descriptions import Arrays
from torchbandit.files import write_atomically
from torchbandit.policies.memory import is_ours
from torchbandit.storage import array_files
from torchbandit.study.rollout import Rollout

# How many of a shard's problems have a trace.
TRACED = 8
# A state is kept if it takes at most this many times the bytes of the results, or this few bytes.
MOST_TIMES_RESULTS, SMALL_BYTES = 6, 2**20


class Checkpoint(NamedTuple):
    """After so many `rounds`. Either part may be empty."""

    rounds: int
    state: Arrays
    # Every round of the first few problems, each field `[rounds, TRACED, ...]`.
    trace: Arrays

    def write(self, path: Path) -> None:
        arrays = _prefixed("state", self.state) | _prefixed("trace", self.trace)
        write_atomically(path, array_files.encode(arrays, {"rounds": str(self.rounds)})[0])

    @staticmethod
    def read(path: Path) -> "Checkpoint | None":
        """None if it is missing or damaged, which costs only time."""
        try:
            arrays, notes = array_files.read(path)
        except (ValueError, OSError):
            return None
        return Checkpoint(int(notes["rounds"]), _under("state", arrays), _under("trace", arrays))


def watch_policy(rollout: Rollout) -> Callable[[], bool]:
    """A test of whether the policy has since kept nothing on itself or in a closure."""

    def pickled() -> object:
        try:
            return cloudpickle.dumps(rollout.engine.policy)
        except Exception:
            return object()  # What cannot be read is unlike anything.

    first = pickled()
    return lambda: pickled() == first


def capture(rollout: Rollout, result_bytes: int) -> Arrays:
    """Nothing if a user's `Problems` may hold state, or if it would dwarf the results."""
    state = rollout.state
    tables = (state.model.posterior.rows, *state.waiting, state.data)
    size = sum(rows.table.nbytes for rows in tables if rows is not None)
    if not is_ours(rollout.problems) or size > max(MOST_TIMES_RESULTS * result_bytes, SMALL_BYTES):
        return {}
    engine = _prefixed("engine", rollout.engine.to_arrays(state))
    return engine | _prefixed("pending", rollout.pending.to_arrays())


def restore(rollout: Rollout, arrays: Arrays) -> bool:
    """False, with the rollout as it was, if there is no state that it can go on from."""
    engine = rollout.engine
    if not arrays or not is_ours(rollout.problems):
        return False
    if (state := engine.from_arrays(_under("engine", arrays))) is None:
        return False
    rollout.state = state
    rollout.pending.restore(_under("pending", arrays), engine.contexts, engine.device)
    return True


def _prefixed(group: str, arrays: Arrays) -> Arrays:
    return {f"{group}.{name}": array for name, array in arrays.items()}


def _under(group: str, arrays: Arrays) -> Arrays:
    prefix = f"{group}."
    return {name[len(prefix) :]: own for name, own in arrays.items() if name.startswith(prefix)}
