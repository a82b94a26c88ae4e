"""Writes files so that a crash at any moment leaves the old content or the new."""

import errno
import glob
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

FilePath = str | os.PathLike[str]

# How a file system, above all a network mount, says that it lacks an operation.
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


def located(path: FilePath) -> Path:
    """Absolute, with links followed and `~` as the home folder."""
    return Path(path).expanduser().resolve()


def require_replaceable(path: Path) -> None:
    """Renaming asks only the folder for permission, so the file's own is checked here."""
    if not path.exists():
        return
    if not path.is_file():
        raise FileExistsError(f"{path} is a folder or a device, which a file must not replace")
    # The system lets an administrator write to anything.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only; make it writable, or name another file")


def write_atomically(path: FilePath, content: bytes) -> None:
    """The content is on the disk when this returns. An existing file keeps its permissions."""
    require_replaceable(path := located(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.draft")
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode or 0o666)) as file:
            if mode is not None:
                # This only restores what the umask took, and some mounts refuse it.
                with suppress(OSError):
                    draft.chmod(mode)
            file.write(content)
            file.flush()
            _flush(file.fileno(), UNSUPPORTED)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    # Windows opens no folder, and elsewhere a folder may be writable without being readable.
    with suppress(PermissionError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            _flush(folder, UNSUPPORTED | {errno.EBADF, errno.EISDIR, errno.EROFS})
        finally:
            os.close(folder)


def drafts_of(path: Path) -> Iterator[Path]:
    """What writers that were killed, or are still at work, have left beside `path`."""
    path = located(path)
    return path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.draft")


def _flush(descriptor: int, refusals: set[int]) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in refusals:
            raise
