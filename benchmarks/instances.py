"""Families of problems on the unit cube, to be maximised. Run i of a family is its own instance.

An instance depends on the family's name and the run's number alone, and never on torchbandit, so
every library and every version faces the same one.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float64
from scipy.optimize import minimize
from torch import Tensor

Mean = Callable[[Float64[Tensor, "B m d"]], Float64[Tensor, "B m"]]
# A function for each run, and its maximiser, or None if that must be searched for.
Functions = tuple[Mean, Float64[Tensor, "B d"] | None]

RESULTS = Path(__file__).parent / "results"
MAXIMISERS = RESULTS / "maximisers.json"
# Successive runs cycle through these, so that even two runs of a family differ.
PLACES = ("inside", "face", "inside", "corner", "inside", "face", "inside", "face")
MEDIAN_POINTS, SCREENED_POINTS, STARTS = 2048, 2**13, 16


class Draws:
    """Random numbers with a leading axis of runs. Each run has a generator of its own."""

    def __init__(self, name: str, runs: Sequence[int]) -> None:
        self.key, self.runs = zlib.crc32(name.encode()), runs
        # Unlike Generator's, RandomState's streams are frozen across NumPy versions.
        self.generators = [np.random.RandomState([self.key, run]) for run in runs]

    def each(self, draw: Callable[[np.random.RandomState], np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack([draw(generator) for generator in self.generators]))

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self.each(lambda generator: generator.uniform(low, high, shape))

    def normal(self, *shape: int) -> Tensor:
        return self.each(lambda generator: generator.standard_normal(shape))

    def place(self, d: int) -> Float64[Tensor, "B d"]:
        """A point that is uniform inside the cube, on a face or an edge, or in a corner."""
        point, chance = self.uniform(d), self.uniform(1)
        for row, run in enumerate(self.runs):
            # `Family.draw` shuffles the sides, so it does not matter that these are the first.
            some = 1 + int(chance[row, 0] * (d // 2))
            bound = {"inside": 0, "face": some, "corner": d}[PLACES[(self.key + run) % len(PLACES)]]
            point[row, :bound] = point[row, :bound].round()
        return point


@dataclass(frozen=True)
class Instances:
    """A batch of problems. The gap runs from the median value of a random point to the optimum."""

    mean: Mean
    maximiser: Float64[Tensor, "B d"]
    optimum: Float64[Tensor, " B"]
    gap: Float64[Tensor, " B"]

    def at(self, x: Float64[Tensor, "B d"]) -> Float64[Tensor, " B"]:
        return self.mean(x.unsqueeze(1)).squeeze(1)


@dataclass(frozen=True)
class Family:
    """Problems that differ in where the optimum lies, and in the order and direction of sides.

    Args:
        build: Makes the functions from random numbers and the count of relevant sides.
        noise: The standard deviation of a reward, as a share of the gap.
        irrelevant: How many of the `dimension` sides have no effect.
        needs: A file without which the family is left out.
    """

    name: str
    build: Callable[[Draws, int], Functions]
    dimension: int
    multimodal: bool = False
    noise: float = 0.0
    irrelevant: int = 0
    needs: Path | None = None

    @property
    def relevant(self) -> int:
        return self.dimension - self.irrelevant

    @property
    def seed(self) -> int:
        """For whatever plays the family, so that no two families share their initial designs."""
        return zlib.crc32(self.name.encode()) // 2

    def functions(self, runs: Sequence[int]) -> Functions:
        return self.build(Draws(self.name, runs), self.relevant)

    def draw(self, runs: Sequence[int]) -> Instances:
        """The instances with these numbers."""
        function, maximiser = self.functions(runs)
        if maximiser is None:
            maximiser = torch.stack([self._searched(run) for run in runs])
        optimum = function(maximiser.unsqueeze(1)).squeeze(1)
        points = sobol(MEDIAN_POINTS, self.relevant).expand(len(runs), -1, -1)
        values = torch.cat([function(part) for part in points.split(128, dim=1)], dim=1)

        draws = Draws(f"{self.name} sides", runs)
        sides = draws.uniform(self.dimension).argsort(-1)[:, None, : self.relevant]
        flipped = draws.uniform(1, self.relevant) < 0.5

        def flip(u: Tensor) -> Tensor:
            return torch.where(flipped, 1 - u, u)

        def mean(x: Tensor) -> Tensor:
            return function(flip(x.take_along_dim(sides, dim=-1)))

        placed = draws.uniform(1, self.dimension).scatter(-1, sides, flip(maximiser.unsqueeze(1)))
        return Instances(mean, placed.squeeze(1), optimum, optimum - values.quantile(0.5, dim=1))

    def search(self, run: int) -> Float64[Tensor, " relevant"]:
        """The best end of L-BFGS-B from the best screened points."""
        function, _ = self.functions([run])

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            u = torch.tensor(point, requires_grad=True)
            value = -function(u.view(1, 1, -1)).sum()
            return value.item(), torch.autograd.grad(value, u)[0].numpy()

        # Stretched and clamped, so that the faces, where maxima often lie, are screened too.
        points = (1.2 * sobol(SCREENED_POINTS, self.relevant) - 0.1).clamp(0, 1)
        values = torch.cat([function(part[None])[0] for part in points.split(512)])
        options = {"jac": True, "bounds": [(0, 1)] * self.relevant, "tol": 1e-11}
        starts = points[values.topk(STARTS).indices].numpy()
        ends = [minimize(loss, start, method="L-BFGS-B", **options) for start in starts]
        return torch.from_numpy(min(ends, key=lambda end: end.fun).x)

    def _searched(self, run: int) -> Float64[Tensor, " relevant"]:
        stored = _stored_maximisers().get(self.name, [])
        if run < len(stored):
            return torch.tensor(stored[run], dtype=torch.float64)
        return self.search(run)


@cache
def _stored_maximisers() -> dict[str, list[list[float]]]:
    return json.loads(MAXIMISERS.read_text(encoding="utf-8")) if MAXIMISERS.exists() else {}


def sobol(count: int, d: int) -> Float64[Tensor, "count d"]:
    """Unscrambled, so that the points are the same in every version of torch."""
    return torch.quasirandom.SobolEngine(d).draw(count, dtype=torch.float64) + 0.5 / count
