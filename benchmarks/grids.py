"""Problems made from real measurements on a grid, interpolated between its nodes."""

import os
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from benchmarks.instances import RESULTS, Draws, Functions

TABULATED = RESULTS / "tabulated.npz"
DATA = Path(os.environ.get("TORCHBANDIT_DATA", Path(__file__).parents[2] / "shared" / "data"))
LDA, BARREL = DATA / "lda.csv", DATA / "Crossed barrel_dataset.csv"
# An instance leaves out up to this share of the nodes at each end of each side.
TRIMMED = 0.3


def windows(load: Callable[[], np.ndarray]) -> Callable[[Draws, int], Functions]:
    """Each instance searches its own ranges. A multilinear interpolant is highest at a node."""

    def build(draws: Draws, d: int) -> Functions:
        table = torch.from_numpy(load()).double()
        shape = torch.tensor(table.shape)
        low = (draws.uniform(1, d) * TRIMMED * shape).floor()
        high = shape - 1 - (draws.uniform(1, d) * TRIMMED * shape).floor()
        corners = torch.tensor(list(product((0, 1), repeat=d)))

        def mean(u: Tensor) -> Tensor:
            position = (low + (high - low) * u).unsqueeze(-2)
            nodes = position.floor().long().minimum(shape - 2) + corners
            weights = (1 - (position - nodes).abs()).prod(-1)
            return (weights * table[nodes.unbind(-1)]).sum(-1)

        every = torch.cartesian_prod(*map(torch.arange, table.shape))
        inside = ((low <= every) & (every <= high)).all(-1)
        best = every[table.flatten().where(inside, -torch.inf).argmax(-1)]
        return mean, ((best.unsqueeze(1) - low) / (high - low)).squeeze(1)

    return build


def _on_grid(settings: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replicates are averaged, and a node that was not measured copies the nearest that was."""
    nodes = tuple(np.unique(column, return_inverse=True)[1] for column in settings.T)
    total, count = np.zeros((2, *(side.max() + 1 for side in nodes)))
    np.add.at(total, nodes, values)
    np.add.at(count, nodes, 1)
    nearest = tuple(distance_transform_edt(count == 0, return_indices=True)[1])
    return total[nearest] / count[nearest]


@cache
def _tabulated(name: str) -> np.ndarray:
    with np.load(TABULATED) as losses:
        return -losses[name]


@cache
def _lda() -> np.ndarray:
    """The perplexity of online LDA, from Snoek, Larochelle and Adams (2012)."""
    table = np.loadtxt(LDA, delimiter=",")
    return _on_grid(table[:, :3], -table[:, 3])


@cache
def _barrel() -> np.ndarray:
    """The toughness of printed crossed barrels, from Gongora et al. (2020)."""
    table = np.loadtxt(BARREL, delimiter=",", skiprows=1)
    return _on_grid(table[:, :4], table[:, 4])


svr = windows(lambda: _tabulated("svr"))
boosting = windows(lambda: _tabulated("boosting"))
network = windows(lambda: _tabulated("network"))
lda = windows(_lda)
barrel = windows(_barrel)
