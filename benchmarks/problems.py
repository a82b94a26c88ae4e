"""The regret suite, in two halves that share no function.

Defaults may be fitted to `tuning`. `reported` is for published figures only.

    python -m benchmarks.problems

stores the maximisers that must be searched for, as is needed after a change to such a family.
"""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float64
from torch import Tensor

from benchmarks import functions as f
from benchmarks import grids
from benchmarks.instances import MAXIMISERS, Family

SUITE_ROUNDS = 60
STORED_RUNS = 48

TUNING = (
    Family("two-hills-2", f.gaussian_hills(2, width=0.12), 2, multimodal=True),
    Family("five-hills-4", f.gaussian_hills(5, width=0.2), 4, multimodal=True),
    Family("rastrigin-3", f.rastrigin, 3, multimodal=True),
    Family("styblinski-tang-4", f.styblinski_tang, 4, multimodal=True, noise=0.1),
    Family("levy-5", f.levy, 5, multimodal=True),
    Family("hartmann-6", f.hartmann, 6, multimodal=True),
    Family("camel-2-of-12", f.camel, 12, multimodal=True, irrelevant=10),
    Family("matern-draw-2", f.matern_draw(0.15), 2, multimodal=True),
    Family("matern-draw-4", f.matern_draw(0.35), 4, multimodal=True, noise=0.15),
    Family("barrel-4", grids.barrel, 4, multimodal=True, noise=0.1, needs=grids.BARREL),
    Family("sphere-3", f.sphere, 3, noise=0.3),
    Family("ellipsoid-7", f.ellipsoid, 7),
    Family("bell-5-of-16", f.bell, 16, noise=0.05, irrelevant=11),
    Family("rosenbrock-3", f.rosenbrock, 3),
    Family("cliff-4", f.cliff, 4),
    Family("steps-3", f.steps, 3),
    Family("borehole-8", f.borehole, 8),
    Family("circuit-6", f.circuit, 6, noise=0.15),
    Family("svr-3", grids.svr, 3),
    Family("boosting-4", grids.boosting, 4, noise=0.05),
)

REPORTED = (
    Family("two-spires-3", f.cauchy_hills(2, width=0.18), 3, multimodal=True),
    Family("six-spires-2", f.cauchy_hills(6, width=0.1), 2, multimodal=True, noise=0.1),
    Family("ackley-4", f.ackley, 4, multimodal=True),
    Family("griewank-5", f.griewank, 5, multimodal=True),
    Family("damped-waves-3", f.damped_waves, 3, multimodal=True, noise=0.1),
    Family("goldstein-price-2", f.goldstein_price, 2, multimodal=True),
    Family("michalewicz-2-of-10", f.michalewicz, 10, multimodal=True, irrelevant=8),
    Family("rbf-draw-3", f.rbf_draw(0.22), 3, multimodal=True),
    Family("rbf-draw-6", f.rbf_draw(0.5), 6, multimodal=True, noise=0.15),
    Family("log-cosh-5", f.log_cosh, 5, noise=0.3),
    Family("different-powers-8", f.different_powers, 8),
    Family("trid-4-of-20", f.trid, 20, noise=0.05, irrelevant=16),
    Family("zakharov-4", f.zakharov, 4),
    Family("divergence-5", f.divergence, 5),
    Family("terraces-3", f.terraces, 3),
    Family("wing-10", f.wing, 10),
    Family("network-4", grids.network, 4, noise=0.05),
    Family("lda-3", grids.lda, 3, needs=grids.LDA),
)

HALVES = {"tuning": TUNING, "reported": REPORTED}


def families(half: str) -> list[Family]:
    """The families of one half, less those whose table of measurements is absent."""
    absent = [one for one in HALVES[half] if one.needs and not one.needs.exists()]
    for one in absent:
        message = f"{one.name} is left out: set TORCHBANDIT_DATA to a folder with {one.needs.name}"
        warnings.warn(message, stacklevel=2)
    return [one for one in HALVES[half] if one not in absent]


@dataclass(frozen=True)
class Problem:
    """One function, as a peer plays it. A reward is `mean(u) + noise * N(0, 1)`."""

    name: str
    dimension: int
    noise: float
    mean: Callable[[Float64[Tensor, "*batch d"]], Float64[Tensor, "*batch"]]
    optimum: float


_summit = float(f.hartmann6(torch.tensor(f.HARTMANN_MAXIMISER, dtype=torch.float64)))
# What the speed benchmarks play.
CLASSIC = {"hartmann6": Problem("hartmann6", 6, 0.0, f.hartmann6, _summit)}


def main() -> None:
    found = {
        one.name: [one.search(run).round(decimals=7).tolist() for run in range(STORED_RUNS)]
        for half in HALVES
        for one in families(half)
        if one.functions([0])[1] is None
    }
    MAXIMISERS.write_text(json.dumps(found, separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
