"""Lets a save replace a file only if no result is lost by it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Protocol, TypeVar

from torchbandit.files import FilePath, located, require_replaceable, write_atomically
from torchbandit.storage.locks import is_held, locked

WAIT_SECONDS = 60.0


class Record(Protocol):
    """What is about to be saved."""

    @property
    def kind(self) -> str:
        """The class that users know it by."""

    def encoded(self) -> tuple[bytes, str]:
        """The file's content, and its revision: a checksum that changes whenever that does."""

    def revision_of(self, path: Path) -> str:
        """That of a file of this kind. Any other file raises a `ValueError`."""

    def covers(self, path: Path) -> bool:
        """Whether this has every result that the file has."""


class Revisions:
    """For each file that one bandit or test has read or written, the revision that it left."""

    def __init__(self) -> None:
        self._seen: dict[Path, tuple[str, ...]] = {}
        self._loaded: str | None = None

    def note(self, path: FilePath, revision: str) -> None:
        """That it was loaded from this file."""
        self._seen[located(path)], self._loaded = (revision,), revision

    def __copy__(self) -> "Revisions":
        """A copy of a bandit is a writer of its own."""
        other = Revisions()
        other._seen, other._loaded = dict(self._seen), self._loaded
        return other

    def save(self, record: Record, path: FilePath, overwrite: bool) -> None:
        require_replaceable(path := located(path))
        content, revision = record.encoded()
        with nullcontext() if is_held(path) else locked(path, WAIT_SECONDS):
            # An empty file is what `tempfile` makes.
            if not overwrite and path.exists() and path.stat().st_size:
                self._require_no_loss(record, path)
            # Ctrl-C may come on either side of the renaming.
            seen = self._seen.get(path)
            if seen is not None:
                self._seen[path] = (*seen, revision)
            write_atomically(path, content)
            self._seen[path] = (revision,)

    def _require_no_loss(self, record: Record, path: Path) -> None:
        try:
            # A copy of the file that it came from, such as a backup, has nothing new either.
            if record.revision_of(path) in self._seen.get(path, (self._loaded,)):
                return
            # After a common start, even equal results are two results.
            if path not in self._seen and record.covers(path):
                return
        except ValueError as error:
            raise FileExistsError(
                f"{error}. It was left as it is: name another file, or pass overwrite=True"
            ) from None
        if path in self._seen:
            raise FileExistsError(
                f"another writer has changed {path} since this {record.kind} read or wrote it, and "
                "saving would erase that. Nothing was saved. Writers that share a file make each "
                f"change in a block `with tb.{record.kind}.edit(path) as ...:`"
            )
        raise FileExistsError(
            f"{path} holds results that this {record.kind} lacks, and saving would erase them. Go "
            f"on from tb.{record.kind}.load(path), name another file, or pass overwrite=True"
        )


class _Saves(Protocol):
    def save(self, path: FilePath) -> None: ...


Saved = TypeVar("Saved", bound=_Saves)


@contextmanager
def edited(
    path: FilePath,
    load: Callable[[Path], Saved],
    timeout: float | None,
    latest: Callable[[Saved], Saved] = lambda saved: saved,
) -> Iterator[Saved]:
    """Lock, load, hand over and, unless the block raises, save the `latest` form of it."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not (path := located(path)).exists():
        raise FileNotFoundError(f"there is no {path} to edit; save it first")
    require_replaceable(path)
    with locked(path, timeout):
        yield (saved := load(path))
        latest(saved).save(path)
