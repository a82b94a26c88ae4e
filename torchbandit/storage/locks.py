"""One writer at a time for each file, among threads, processes and machines."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from torchbandit.files import UNSUPPORTED, drafts_of

POLL_SECONDS = 0.005
# A lock reads as held only in the thread, and the process, that took it.
_TAKEN: WeakValueDictionary[Path, BaseFileLock] = WeakValueDictionary()


class BusyError(TimeoutError):
    """Another writer has the lock."""


def is_held(path: Path) -> bool:
    """Whether this thread has the lock of `path`."""
    return (lock := _TAKEN.get(path)) is not None and lock.is_locked


@contextmanager
def locked(path: Path, timeout: float | None) -> Iterator[None]:
    """Hold the lock of `path`, which need not exist. A process that dies frees it.

    Raises:
        BusyError: It was not free within `timeout` seconds. None waits for ever.
    """
    if is_held(path):
        raise BusyError(f"another run is using {path}, further out in this same code")
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.with_name(f".{path.name}.lock")
    was_left = name.exists()
    opened: list[os.stat_result] = []
    lock: BaseFileLock = FileLock(name, on_acquired=lambda file: opened.append(os.fstat(file)))
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    try:
        try:
            _acquire(lock, path, deadline)
            # The last holder removes the file, so the one that was locked may have lost its name.
            while not _is_named(name, opened[-1]):
                lock.release()
                _acquire(lock, path, deadline)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            # On a mount without locks, the lock is a file that only one process can create.
            lock = SoftFileLock(name.with_suffix(".held"))
            _acquire(lock, path, deadline)
        _TAKEN[path] = lock
        for draft in drafts_of(path) if was_left else ():
            with suppress(OSError):
                draft.unlink()
        yield
    finally:
        if lock.is_locked and opened and _is_named(name, opened[-1]):
            with suppress(OSError):
                name.unlink()
        lock.release(force=True)


def _acquire(lock: BaseFileLock, path: Path, deadline: float) -> None:
    seconds = -1 if deadline == math.inf else max(deadline - time.monotonic(), 0)
    try:
        lock.acquire(timeout=seconds, poll_interval=POLL_SECONDS)
    except Timeout:
        advice = ""
        if isinstance(lock, SoftFileLock):
            advice = f". If that writer died on another machine, delete {lock.lock_file}"
        raise BusyError(
            f"another run is using {path}; wait for it, or name another file{advice}"
        ) from None


def _is_named(name: Path, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(name.stat(), opened)
    except FileNotFoundError:
        return False
