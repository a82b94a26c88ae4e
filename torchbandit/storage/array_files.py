"""Arrays and texts in one safetensors file, under one checksum."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

Arrays = dict[str, np.ndarray]
Texts = dict[str, str]

# The format limits its header to 100 MB, so a longer text than this becomes an array.
LONGEST_IN_HEADER = 2**20
SPILLED = "metadata."


def encode(arrays: Arrays, texts: Texts) -> tuple[bytes, str]:
    """The file's content, and its checksum."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {name: text for name, text in texts.items() if len(text) <= LONGEST_IN_HEADER}
    for name in texts.keys() - header.keys():
        arrays[SPILLED + name] = np.frombuffer(texts[name].encode(), np.uint8)
    crc = _checksum(arrays, header)
    return save(arrays, header | {"crc32": crc}), crc


def read(path: Path) -> tuple[Arrays, Texts]:
    """What `encode` was given. A file that differs from it by one bit raises a `ValueError`."""
    return checked(path, *read_unchecked(path))


def read_header(path: Path) -> Texts:
    with _opened(path) as file:
        return file.metadata() or {}


def read_unchecked(path: Path) -> tuple[Arrays, Texts]:
    """The arrays and the header, as they are stored."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}


def checked(path: Path, arrays: Arrays, header: Texts) -> tuple[Arrays, Texts]:
    texts = {name: text for name, text in header.items() if name != "crc32"}
    if header.get("crc32") != _checksum(arrays, texts):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    spilled = {name for name in arrays if name.startswith(SPILLED)}
    texts |= {name.removeprefix(SPILLED): arrays[name].tobytes().decode() for name in spilled}
    return {name: array for name, array in arrays.items() if name not in spilled}, texts


class UnreadableError(ValueError):
    """The file is no safetensors file that NumPy can read."""


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="np") as file:
            yield file
    except (SafetensorError, TypeError, AttributeError) as error:
        # The last two are from types that NumPy lacks, such as a network's bfloat16.
        raise UnreadableError(str(error)) from None


def _checksum(arrays: Arrays, header: Texts) -> str:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    total = zlib.crc32(json.dumps([header, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return str(total)
