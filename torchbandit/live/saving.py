"""The file that holds a bandit. docs/saving.md gives its format, which later releases must open."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from torchbandit.descriptions import Arrays, NotStoredError, build, build_space, is_space
from torchbandit.files import FilePath, located, write_atomically
from torchbandit.spaces.base import Domain

FORMAT, VERSION = "torchbandit.Bandit", 2


@dataclass(frozen=True)
class Snapshot:
    """`settings`, `space` and `trials` are the record. `engine` only makes resuming exact."""

    settings: dict[str, Any]
    space: Arrays
    trials: Arrays
    engine: Arrays

    def write(self, path: FilePath) -> None:
        arrays = {
            f"{group}.{name}": np.asarray(array, order="C")
            for group in ("space", "trials", "engine")
            for name, array in getattr(self, group).items()
        }
        text = json.dumps(self.settings, allow_nan=False)
        metadata = {"format": FORMAT, "version": str(VERSION), "settings": text}
        write_atomically(path, save(arrays, metadata | {"crc32": _checksum(text, arrays)}))

    @staticmethod
    def read(path: FilePath) -> "Snapshot":
        if (path := located(path)).is_dir():
            raise IsADirectoryError(f"{path} is a folder, and a saved bandit is one file")
        try:
            with safe_open(path, framework="np") as file:
                metadata = file.metadata() or {}
                _check_format(path, metadata)
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is not a saved bandit ({error})") from None
        if metadata.get("crc32") != _checksum(metadata.get("settings", ""), arrays):
            raise ValueError(f"{path} is damaged: its content does not match its checksum")
        groups: dict[str, Arrays] = {"space": {}, "trials": {}, "engine": {}}
        for name, array in arrays.items():
            group, _, rest = name.partition(".")
            groups[group][rest] = array
        return Snapshot(json.loads(metadata["settings"]), **groups)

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


def _check_format(path: FilePath, metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError(f"{path} is not a saved bandit")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, from a newer torchbandit; this one reads "
            f"versions up to {VERSION}, so upgrade it"
        )


def _checksum(text: str, arrays: Arrays) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), total))
    return str(total)
