"""A shard as a Parquet file, with a row for each problem and kept round."""

import json
import math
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


def write_shard(path: Path, shard: Shard, settings: Settings, labels: dict[str, str]) -> None:
    """What a problem has only once, such as its recommendation, is in its last row alone."""
    count, kept = len(shard.problems), settings.kept(shard.after)
    first = pa.array(np.zeros(count * kept, dtype=np.int8))
    columns = {
        name: pa.DictionaryArray.from_arrays(first, pa.array([text]))
        for name, text in labels.items()
    }
    problem = np.arange(count).repeat(kept)
    columns["problem"] = pa.array(problem + shard.problems.start)
    rounds = np.tile(kept_rounds(settings, shard.after).numpy(), count)
    columns["round"] = pa.array(rounds)
    last = pa.array(problem, mask=rounds != settings.rounds)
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
        return json.loads(pq.read_schema(path).metadata[b"torchbandit"]).get("rounds")


def read_shard(path: Path, problems: range, settings: Settings, after: int) -> Shard:
    with _reading(path):
        table = _read(path)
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
    except (pa.ArrowException, OSError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged ({error}); delete it, and running the study again will replace it"
        ) from error


def write_features(path: Path, features: Float[Tensor, "M d"]) -> None:
    names = _column_names("x", [features.shape[1]])
    _write(path, pa.table(list(features.numpy().T), names=names), [])


def read_features(path: Path) -> Float[Tensor, "M d"]:
    return _stacked(_read(path))


def _column_names(name: str, shape: list[int]) -> list[str]:
    # The full stop keeps a record "a" of several numbers apart from a record "a0".
    stem = f"{name}." if name.startswith(PREFIX) else name
    return [f"{stem}{place}" for place in range(math.prod(shape))] if shape else [name]


def _stacked(table: pa.Table) -> Tensor:
    return torch.from_numpy(np.stack([column.to_numpy() for column in table.columns], 1))


def _read(path: Path) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read()


def _write(path: Path, table: pa.Table, repetitive: list[str]) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table, sink, use_dictionary=repetitive, write_statistics=False, write_page_checksum=True
    )
    write_atomically(path, sink.getvalue())
