"""The file that holds an A/B test. docs/ab-tests.md gives its format, which must stay readable."""

import json
import zlib
from collections.abc import Hashable
from typing import Any

from torchbandit.files import FilePath, located, write_atomically
from torchbandit.tensors import as_scalar

FORMAT, VERSION = "torchbandit.ABTest", 1


def write(path: FilePath, test: dict[str, Any]) -> None:
    test = test | {"names": [_stored(name) for name in test["names"]]}
    content = {"format": FORMAT, "version": VERSION, "crc32": _checksum(test), "test": test}
    write_atomically(path, json.dumps(content, allow_nan=False).encode() + b"\n")


def read(path: FilePath) -> dict[str, Any]:
    path = located(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is truncated or damaged, or is not a saved A/B test") from None
    header = content if isinstance(content, dict) else {}
    if header.get("format") != FORMAT or not isinstance(header.get("version"), int):
        raise ValueError(f"{path} is not a saved A/B test")
    if content["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {content['version']}, from a newer torchbandit; this one "
            f"reads versions up to {VERSION}, so upgrade it"
        )
    test = content.get("test")
    if not isinstance(test, dict) or content.get("crc32") != _checksum(test):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return test | {"names": [_restored(name) for name in test["names"]]}


def _checksum(test: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(test, sort_keys=True).encode())


def _stored(name: Hashable) -> Any:
    if isinstance(name, tuple):
        return [_stored(part) for part in name]
    plain = as_scalar(name)
    if not isinstance(plain, str | int | float | None) or plain != name:
        raise ValueError(f"only texts, numbers and tuples of them are saved as names, not {name!r}")
    return plain


def _restored(name: Any) -> Hashable:
    return tuple(map(_restored, name)) if isinstance(name, list) else name
