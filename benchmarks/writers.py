"""Two processes tell and save on one file. Counts the acknowledged results that it keeps.

Needs fork.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torchbandit as tb


class Kind(NamedTuple):
    type: Any
    new: Callable[[], Any]
    # Adds one result. All are equal by default, which is the hardest case to keep apart.
    add: Callable[..., None]
    count: Callable[[Any], int]


def _new_bandit() -> tb.Bandit:
    return tb.Bandit(tb.Arms(3))


def _tell_bandit(bandit: tb.Bandit, reward: int = 1) -> None:
    bandit.tell(bandit.begin(0), reward)


def _told(bandit: tb.Bandit) -> int:
    return int((bandit.history().state == "done").sum())


def _tell_test(test: tb.ABTest, converted: int = 1) -> None:
    test.tell("A", converted)


def _visitors(test: tb.ABTest) -> int:
    return test.visitors["A"]


KINDS = {
    "bandit": Kind(tb.Bandit, _new_bandit, _tell_bandit, _told),
    "A/B test": Kind(tb.ABTest, tb.ABTest, _tell_test, _visitors),
}
STYLES = ("edit", "load and save")


class Report(NamedTuple):
    acknowledged: int
    kept: int
    refused: int
    cpu_ms_a_result: float


def write(kind: Kind, style: str, path: Path, times: int) -> tuple[int, float]:
    """How many saves were refused on the way to `times` that were not, and the CPU seconds."""
    saved, refused, start = 0, 0, time.process_time()
    while saved < times:
        if style == "edit":
            with kind.type.edit(path) as own:
                kind.add(own)
        else:
            kind.add(own := kind.type.load(path))
            try:
                own.save(path)
            except FileExistsError:
                refused += 1
                continue
        saved += 1
    return refused, time.process_time() - start


def run(kind: Kind, style: str, path: Path, times: int) -> Report:
    kind.new().save(path)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        jobs = [pool.submit(write, kind, style, path, times) for _ in range(2)]
        refused, seconds = map(sum, zip(*(job.result() for job in jobs), strict=True))
    kept = kind.count(kind.type.load(path))
    return Report(2 * times, kept, refused, round(1e3 * seconds / (2 * times), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=1000, help="saves by each process")
    times = parser.parse_args().times
    # A child that is forked after OpenMP has started its threads can hang.
    torch.set_num_threads(1)
    for name, kind in KINDS.items():
        for style in STYLES:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}, {style}: {run(kind, style, Path(folder) / 'saved', times)}")


if __name__ == "__main__":
    main()
