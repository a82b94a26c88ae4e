"""Cuts a run into shards, and joins them again."""

from collections.abc import Sequence

import torch

from torchbandit.study.bandits import Makers
from torchbandit.study.run import Columns, EnvInfo, Run
from torchbandit.study.settings import Settings
from torchbandit.study.shard import Shard
from torchbandit.tensors import CPU


def extended_edges(edges: list[int], size: int, problems: int) -> list[int]:
    """Shards end at multiples of `size` and at `problems`. Those already laid out stay."""
    if problems <= edges[-1]:
        return edges
    return [*edges, *range((edges[-1] // size + 1) * size, problems, size), problems]


class Gatherer:
    """Takes the shards of `layout` in any order, keeping those problems that are below `stop`.

    Each is copied to its place as it comes, so that results are never held twice.
    """

    def __init__(self, layout: Sequence[range], stop: int) -> None:
        self.parts = {part.start: range(part.start, min(part.stop, stop)) for part in layout}
        self.rows: dict[int, slice] = {}
        self.count = 0
        for start, part in self.parts.items():
            self.rows[start] = slice(self.count, self.count + len(part))
            self.count += len(part)
        self.data: Columns = {}
        self.seconds = 0.0

    def add(self, shard: Shard) -> None:
        start = shard.problems.start
        used = len(self.parts[start])
        self.seconds += shard.seconds * used / len(shard.problems)
        for name, values in shard.data.items():
            if used == self.count:
                self.data[name] = values[:used]
                continue
            if name not in self.data:
                self.data[name] = values.new_empty(self.count, *values.shape[1:])
            self.data[name][self.rows[start]] = values[:used]

    def run(self, settings: Settings, env_info: EnvInfo, makers: Makers, total: int) -> Run:
        numbers = [torch.arange(part.start, part.stop, device=CPU) for part in self.parts.values()]
        return Run(self.data, settings, torch.cat(numbers), self.seconds, env_info, makers, total)
