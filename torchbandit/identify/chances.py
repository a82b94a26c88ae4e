"""Each variant's chance of being best and its expected loss, from independent posteriors."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor

from torchbandit.identify.tally import Tally

# Posteriors are integrated over at least this many standard deviations on either side of each,
# with at least this many points to a standard deviation.
SPAN, DENSITY = 12, 20

PerArm = Float[Tensor, " M"]


def of_rates(conversions: PerArm, visitors: PerArm) -> tuple[PerArm, PerArm]:
    """From Beta posteriors with uniform priors."""
    ones, zeros = conversions[:, None] + 1, (visitors - conversions)[:, None] + 1
    mean = ones / (ones + zeros)

    def below(grid: Tensor) -> Tensor:
        # Far tails underflow to 0, which is right.
        with special.errstate(all="ignore"), np.errstate(all="ignore"):
            return torch.from_numpy(special.betainc(ones.numpy(), zeros.numpy(), grid.numpy()))

    std = (mean * (1 - mean) / (ones + zeros + 1)).sqrt()
    return _integrate(below, _grid(mean, std).clamp(0, 1))


def of_means(tally: Tally, conversions: PerArm) -> tuple[PerArm, PerArm]:
    """From a normal approximation to each mean of bounded values."""
    assert tally.bounds is not None
    (low, high), seen = tally.bounds, tally.count > 0
    mean, scatter = (tally.mean - low) / (high - low), tally.scatter / (high - low) ** 2
    # One more typical conversion keeps a variant that has had none from looking certain.
    typical = scatter.sum() / conversions.sum().clamp_min(1) if scatter.any() else 1.0
    std = ((scatter + typical).sqrt() / tally.count).where(seen, 0.5).clamp_min(1e-12)[:, None]
    mean = mean.where(seen, 0.5)[:, None]
    chances, losses = _integrate(lambda at: torch.special.ndtr((at - mean) / std), _grid(mean, std))
    return chances, losses * (high - low)


def _grid(mean: Float[Tensor, "M 1"], std: Float[Tensor, "M 1"]) -> Float[Tensor, " points"]:
    # Steps that are powers of two let variants share their points.
    step, reach = 2 ** (std / DENSITY).log2().floor(), 2 * SPAN * DENSITY
    offsets = torch.arange(-reach, reach, device=mean.device)
    return (step * ((mean / step).round() + offsets)).unique()


def _integrate(distribution: Callable[[Tensor], Tensor], grid: Tensor) -> tuple[PerArm, PerArm]:
    """With G = Π F the distribution of the best mean: ∫ G / Fₐ dFₐ, and ∫ (Fₐ - G) dx."""
    below = distribution(grid).clamp_min(1e-300)
    all_below = below.prod(0)
    chances = torch.trapezoid(all_below / below, below)
    return chances / chances.sum(), torch.trapezoid(below - all_below, grid)
