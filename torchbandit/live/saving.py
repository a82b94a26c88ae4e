"""The file that holds a bandit. docs/saving.md gives its format, which later releases must open."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchbandit.descriptions import Arrays, NotStoredError, build, build_space, is_space
from torchbandit.files import FilePath, located, write_atomically
from torchbandit.live.ledger import Status
from torchbandit.spaces.base import Domain
from torchbandit.storage import array_files

FORMAT, VERSION = "torchbandit.Bandit", 3
GROUPS = ("space", "trials", "engine")
# The arrays of a trial that are settled only when it is told.
TOLD = ("state", "reward", "noise", "count")


@dataclass(frozen=True)
class Snapshot:
    """`settings`, `space` and `trials` are the record. `engine` only makes resuming exact."""

    settings: dict[str, Any]
    space: Arrays
    trials: Arrays
    engine: Arrays
    # The checksum of the file that it was read from.
    revision: str = ""
    kind = "Bandit"

    def encoded(self) -> tuple[bytes, str]:
        arrays = {
            f"{group}.{name}": array
            for group in GROUPS
            for name, array in getattr(self, group).items()
        }
        text = json.dumps(self.settings, allow_nan=False)
        header = {"format": FORMAT, "version": str(VERSION), "settings": text}
        return array_files.encode(arrays, header)

    def write(self, path: FilePath) -> None:
        """Whatever the file holds now."""
        write_atomically(path, self.encoded()[0])

    @staticmethod
    def read(path: FilePath) -> "Snapshot":
        if (path := located(path)).is_dir():
            raise IsADirectoryError(f"{path} is a folder, and a saved bandit is one file")
        # Another kind of file may be far too large to read.
        Snapshot.revision_of(path)
        with _as_bandit(path):
            arrays, header = array_files.read_unchecked(path)
        revision = header.get("crc32", "")
        if _version(path, header) >= 3:
            arrays, header = array_files.checked(path, arrays, header)
        elif revision != _early_checksum(header.get("settings", ""), arrays):
            raise ValueError(f"{path} is damaged: its content does not match its checksum")
        groups: dict[str, Arrays] = {group: {} for group in GROUPS}
        for name, array in arrays.items():
            group, _, rest = name.partition(".")
            groups[group][rest] = array
        return Snapshot(json.loads(header["settings"]), **groups, revision=revision)

    @staticmethod
    def revision_of(path: Path) -> str:
        with _as_bandit(path):
            header = array_files.read_header(path)
        _version(path, header)
        return header.get("crc32", "")

    def covers(self, path: Path) -> bool:
        """Whether the file's trials are the first of these, with the same results where told."""
        stored = Snapshot.read(path).trials
        if not (count := len(stored["state"])):
            return True
        told = stored["state"] != Status.PENDING
        for name in stored.keys() - {"stamp"}:
            if name not in self.trials or self.trials[name][:count].shape != stored[name].shape:
                return False
            where = told if name in TOLD else ...
            own = self.trials[name][:count]
            if not np.array_equal(own[where], stored[name][where], equal_nan=True):
                return False
        return True

    def parts(self, **supplied: Any) -> dict[str, Any]:
        """The `space`, `policy`, `model` and `design`: as supplied or, for None, as stored."""
        space: Domain | None = supplied["space"]
        if space is not None and not is_space(space, self.settings["space"], self.space):
            raise ValueError(
                f"the saved bandit has a different space from {space}: "
                f"{json.dumps(self.settings['space']):.2000}"
            )
        builders: dict[str, Callable[[Any], Any]] = {
            "space": partial(build_space, arrays=self.space),
            "policy": build,
            "model": build,
            "design": build,
        }
        for name in (name for name in builders if supplied[name] is None):
            try:
                supplied[name] = builders[name](self.settings.get(name))
            except NotStoredError as error:
                raise ValueError(
                    f"the saved bandit's {name} needs {error!s:.200}, and a file holds no code: "
                    f"supply it again with Bandit.load(path, {name}=...)"
                ) from None
        return supplied


@contextmanager
def _as_bandit(path: Path) -> Iterator[None]:
    try:
        yield
    except array_files.UnreadableError as error:
        raise ValueError(f"{path} is truncated, or is not a saved bandit ({error})") from None


def _version(path: Path, header: dict[str, str]) -> int:
    version = header.get("version", "")
    if header.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is not a saved bandit")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer torchbandit; this one reads "
            f"versions up to {VERSION}, so upgrade it"
        )
    return int(version)


def _early_checksum(text: str, arrays: Arrays) -> str:
    """That of versions 1 and 2."""
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), total))
    return str(total)
