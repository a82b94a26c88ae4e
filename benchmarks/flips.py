"""Flips each bit of small saved files in turn, and counts the flips that go unnoticed."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torchbandit as tb
from torchbandit.identify import ab_file
from torchbandit.live.saving import Snapshot
from torchbandit.study import parquet
from torchbandit.study.checkpoint import Checkpoint
from torchbandit.study.store import Store

# A file, and what reads it: that raises a `ValueError` or gives None if it notices damage.
Readable = tuple[Path, Callable[[], Any]]


def _study(folder: Path, pattern: str) -> Path:
    tb.simulate(tb.envs.Bernoulli([0.2, 0.5]), tb.Random(), problems=2, rounds=3, out=folder)
    return next(folder.rglob(pattern))


def shard(folder: Path) -> Readable:
    path, store = _study(folder, "0*.parquet"), Store(folder)
    return path, partial(parquet.read_shard, path, range(2), store.settings(store.keys[0], 3), 0)


def arms(folder: Path) -> Readable:
    return (path := _study(folder, "_arms.parquet")), partial(parquet.read_features, path)


def state(folder: Path) -> Readable:
    return (path := _study(folder, "_0*.safetensors")), partial(Checkpoint.read, path)


def space(folder: Path) -> Readable:
    env = tb.Env(lambda x: x[..., 0], tb.Arms([[0.0, 1], [0.5, 2], [1, 4]]))
    tb.simulate(env, tb.Random(), problems=2, rounds=3, out=folder)
    store = Store(folder)
    return next(folder.rglob("_space.safetensors")), store.makers(store.keys[0])["space"]


def manifest(folder: Path) -> Readable:
    return _study(folder, "manifest.json"), partial(Store, folder)


def bandit(folder: Path) -> Readable:
    own = tb.Bandit(tb.Box([0], [1]))
    own.tell(own.ask(), 1.0)
    own.save(path := folder / "bandit")
    return path, partial(Snapshot.read, path)


def ab_test(folder: Path) -> Readable:
    own = tb.ABTest()
    own.observe("A", 3, 40)
    own.save(path := folder / "test.json")
    return path, partial(ab_file.read, path)


FILES = {own.__name__: own for own in (shard, arms, state, space, manifest, bandit, ab_test)}


class Report(NamedTuple):
    flips: int
    silent: int


def run(name: str, folder: Path, bits_a_byte: int = 8) -> Report:
    path, read = FILES[name](folder)
    content, silent = path.read_bytes(), 0
    if read() is None:
        raise RuntimeError(f"{path} does not open even when it is whole")
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(content):
            for bit in range(place, place + bits_a_byte):
                file.seek(place)
                file.write(bytes([byte ^ (1 << bit % 8)]))
                try:
                    silent += read() is not None
                except ValueError:
                    continue
            file.seek(place)
            file.write(bytes([byte]))
    return Report(len(content) * bits_a_byte, silent)


def main() -> None:
    for name in FILES:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {run(name, Path(folder))}")


if __name__ == "__main__":
    main()
