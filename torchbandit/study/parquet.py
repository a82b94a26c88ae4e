"""A shard as a Parquet file, with a row for each problem and kept round."""

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.files import write_atomically
from torchbandit.study.records import PREFIX
from torchbandit.study.run import is_final, kept_rounds
from torchbandit.study.settings import Settings
from torchbandit.study.shard import Shard

# Parquet has checksums for pages, but none for their headers or for the footer. So the metadata has
# one for the whole file, taken while its own eight digits were zeros.
CHECKSUM_KEY, MARK, BLANK = b"torchbandit.checksum", b"crc32:", b"0" * 8


def write_shard(path: Path, shard: Shard, settings: Settings, labels: dict[str, str]) -> None:
    """What a problem has only once, such as its recommendation, is in its last row alone."""
    count, kept = len(shard.problems), settings.kept(shard.after)
    first = pa.array(np.zeros(count * kept, dtype=np.int8))
    columns = {
        name: pa.DictionaryArray.from_arrays(first, pa.array([text]))
        for name, text in labels.items()
    }
    index = _index(shard.problems, settings, shard.after)
    columns |= {name: pa.array(values) for name, values in index.items()}
    last = pa.array(np.arange(count).repeat(kept), mask=index["round"] != settings.rounds)
    shapes = {}
    for name, values in shard.data.items():
        final = is_final(name)
        shapes[name] = shape = list(values.shape[1 if final else 2 :])
        flat = values.numpy().reshape(count if final else count * kept, -1)
        for label, column in zip(_column_names(name, shape), flat.T, strict=True):
            columns[label] = pa.array(column).take(last) if final else pa.array(column)
    notes = {"seconds": shard.seconds, "shapes": shapes, "rounds": settings.rounds}
    table = pa.table(columns, metadata={"torchbandit": json.dumps(notes)})
    _write(path, table, list(labels))


def last_round(path: Path) -> int | None:
    """None in format 1, where all files end at the manifest's."""
    with _reading(path):
        return json.loads(_opened(path).schema_arrow.metadata[b"torchbandit"]).get("rounds")


def read_shard(path: Path, problems: range, settings: Settings, after: int) -> Shard:
    with _reading(path):
        table = _opened(path).read()
        # Files from 0.2.0 have no checksum of the whole, and a file may have been renamed.
        for name, due in _index(problems, settings, after).items():
            if not np.array_equal(table[name].to_numpy(), due):
                raise ValueError(f"its column {name!r} does not fit its name and the manifest")
        notes = json.loads(table.schema.metadata[b"torchbandit"])
        data = {}
        for name, shape in notes["shapes"].items():
            part, lead = (
                table.select(_column_names(name, shape)),
                [len(problems), settings.kept(after)],
            )
            if is_final(name):
                part, lead = part.drop_null(), lead[:1]
            data[name] = _stacked(part).view(*lead, *shape)
        return Shard(problems, data, notes["seconds"], after)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged ({error}); delete it, and running the study again will replace it"
        ) from error


def write_features(path: Path, features: Float[Tensor, "M d"]) -> None:
    names = _column_names("x", [features.shape[1]])
    _write(path, pa.table(list(features.numpy().T), names=names), [])


def read_features(path: Path) -> Float[Tensor, "M d"]:
    with _reading(path):
        return _stacked(_opened(path).read())


def _index(problems: range, settings: Settings, after: int) -> dict[str, np.ndarray]:
    rounds = kept_rounds(settings, after).numpy()
    return {
        "problem": np.array(problems).repeat(len(rounds)),
        "round": np.tile(rounds, len(problems)),
    }


def _column_names(name: str, shape: list[int]) -> list[str]:
    # The full stop keeps a record "a" of several numbers apart from a record "a0".
    stem = f"{name}." if name.startswith(PREFIX) else name
    return [f"{stem}{place}" for place in range(math.prod(shape))] if shape else [name]


def _stacked(table: pa.Table) -> Tensor:
    return torch.from_numpy(np.stack([column.to_numpy() for column in table.columns], 1))


def _opened(path: Path) -> pq.ParquetFile:
    content = path.read_bytes()
    digits = _digits(content)
    if digits is not None and content[digits] != _checksum(content, digits):
        raise ValueError("its content does not match its checksum")
    file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    if digits is None and CHECKSUM_KEY in (file.metadata.metadata or {}):
        raise ValueError("its checksum is unreadable")
    return file


def _write(path: Path, table: pa.Table, repetitive: list[str]) -> None:
    sink = pa.BufferOutputStream()
    metadata = (table.schema.metadata or {}) | {CHECKSUM_KEY: MARK + BLANK}
    pq.write_table(
        table.replace_schema_metadata(metadata),
        sink,
        use_dictionary=repetitive,
        write_statistics=False,
        write_page_checksum=True,
    )
    content = sink.getvalue().to_pybytes()
    digits = _digits(content)
    assert digits is not None
    crc = _checksum(content, digits)
    write_atomically(path, b"".join([content[: digits.start], crc, content[digits.stop :]]))


def _digits(content: bytes) -> slice | None:
    """Where in the footer the checksum stands. A file ends with the footer's length and "PAR1"."""
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    place = content.rfind(MARK, max(footer, 0))
    return None if place < 0 else slice(place + len(MARK), place + len(MARK + BLANK))


def _checksum(content: bytes, digits: slice) -> bytes:
    view, total = memoryview(content), 0
    for part in (view[: digits.start], BLANK, view[digits.stop :]):
        total = zlib.crc32(part, total)
    return b"%08x" % total
