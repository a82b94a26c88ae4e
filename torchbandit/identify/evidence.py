"""Evidence that one arm's mean is above another's, which stays valid however often it is read.

For rewards u from 0 to 1 with true mean μ, and a tilt λ with t = e^λ - 1, the wealth of a bet
Π (1 + t u) / (1 + t μ) is a martingale. For sub-Gaussian rewards, Π exp(λ (u - μ) - (λ σ)² / 2) is
a supermartingale. So is a product over two arms, however they are sampled, and so is a mixture over
pairs of tilts. By Ville's inequality, the mixture at the true means ever reaches 1/δ with
probability at most δ.

The evidence against a set of means is the least log mixture in it. That is convex, falls with the
higher arm's mean and grows with the lower arm's, so it is enough to search the set's boundary.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.tensors import DOUBLE

# The tilts are 4, 2, 1, ...: in standard deviations, or in log-odds for bounded rewards.
# Saved A/B tests hold sums for exactly these.
TILTS = 18
# Each step of the search narrows a bracket four times.
SEARCH_POINTS, SEARCH_STEPS = 9, 14
REWARDS_AT_ONCE = 2**14

# The log supermartingale of each tilt, for p comparisons at k candidate means.
Side = Callable[[Float[Tensor, "p k"]], Float[Tensor, "p k tilts"]]


def tilts(device: torch.device) -> Float[Tensor, " tilts"]:
    return 2 ** (2 - torch.arange(TILTS, dtype=DOUBLE, device=device))


@lru_cache(maxsize=16)
def like_tilts(device: torch.device, typical: float = 0.1) -> Float[Tensor, "tilts tilts"]:
    """Any weights are valid. These favour two like tilts near `typical`, and neglect none."""
    octave = tilts(device).log2()
    size, ratio = (octave + octave[:, None]) / 2 - math.log2(typical), octave - octave[:, None]
    weight = ((1 + (size / 3.5).square()) * (1 + (ratio / 2).square())) ** -2
    return weight / weight.sum()


@lru_cache(maxsize=16)
def _loose_bound_tilts(device: torch.device) -> Float[Tensor, "tilts tilts"]:
    """Weights for rewards that may lie far from one of their bounds.

    Far below the upper bound, the best bet against the lower arm is the largest there is, and the
    bet that matches it on the higher arm has a tilt near log 2. Near that bound the two swap.
    """
    largest = torch.zeros(TILTS, TILTS, dtype=DOUBLE, device=device)
    largest[1:5, 0] = largest.new_tensor([0.15, 0.35, 0.35, 0.15])
    return 0.6 * like_tilts(device, 0.25) + 0.3 * largest + 0.1 * largest.T


class Mixture(NamedTuple):
    """Bets that one arm's mean is `higher` than supposed and another's `lower`."""

    higher: Side
    lower: Side
    weights: Float[Tensor, "tilts tilts"]

    def log(self, higher: Float[Tensor, "p k"], lower: Float[Tensor, "p k"]) -> Tensor:
        """The log mixture where the two arms have these means."""
        first, second = self.higher(higher), self.lower(lower)
        tops = first.amax(-1, keepdim=True), second.amax(-1, keepdim=True)
        mixed = (first - tops[0]).exp() @ self.weights * (second - tops[1]).exp()
        return mixed.sum(-1).log() + (tops[0] + tops[1]).squeeze(-1)


def log_payoff_of_ones(ones: Float[Tensor, "*M"]) -> Float[Tensor, "*M 2 tilts"]:
    """`log_payoff` for rewards of 0 and 1, from the number of ones."""
    tilt = tilts(ones.device)
    return ones[..., None, None] * torch.stack([tilt, -tilt])


def log_payoff(
    rewards: Float[Tensor, " n"], arm: Int[Tensor, " n"], arms: int
) -> Float[Tensor, "M 2 tilts"]:
    """Each arm's Σ log(1 + t u), for the tilts and then their negatives.

    It is all that the bets need of rewards from 0 to 1, and is where their variance comes in.
    """
    stake = log_payoff_of_ones(rewards.new_ones(())).expm1()
    total, paid = rewards.new_zeros(arms, 2, TILTS), rewards != 0
    for rows in paid.nonzero().flatten().split(REWARDS_AT_ONCE):
        total.index_add_(0, arm[rows], (rewards[rows, None, None] * stake).log1p())
    return total


def bounded(
    count: Float[Tensor, "2 p"], payoff: Float[Tensor, "2 p 2 tilts"], binary: bool
) -> Mixture:
    """For rewards from 0 to 1, of a higher arm and then a lower one."""
    device = count.device

    def side(arm: int) -> Side:
        stake = ((1 - 2 * arm) * tilts(device)).expm1()
        own, pulls = payoff[arm, :, None, arm], count[arm, :, None, None]
        return lambda means: own - pulls * (means[..., None] * stake).log1p()

    return Mixture(side(0), side(1), like_tilts(device) if binary else _loose_bound_tilts(device))


def gaussian(
    count: Float[Tensor, " p"], mean: Float[Tensor, " p"], std: Tensor, direction: int | None
) -> Side:
    """ψ = λ μ + (λ std)² / 2. With no direction both are mixed, and `std` may be too large."""
    tilt = tilts(count.device)
    cost = count[:, None, None] * tilt.square() / 2

    def side(means: Tensor) -> Tensor:
        gain = ((mean[:, None] - means) * (count / std)[:, None])[..., None] * tilt
        if direction is None:
            return torch.logaddexp(gain, -gain) - math.log(2) - cost
        return direction * gain - cost

    return side


def largest_std(count: Tensor, scatter: Tensor, error: float) -> Tensor:
    """A Gaussian arm's standard deviation ever exceeds this with probability at most `error`.

    scatter / variance is a growing sum Q of n - 1 squared normals, so for each θ of twelve,
    exp(-θ Q / 2) (1 + θ)^((n - 1) / 2) is a martingale. Equal rewards bound nothing.
    """
    rate = 3 ** torch.arange(-6, 6, dtype=DOUBLE, device=count.device)
    least = (((count[..., None] - 1) * rate.log1p() - 2 * math.log(12 / error)) / rate).amax(-1)
    return (scatter / least).sqrt().where((least > 0) & (scatter > 0), torch.inf)


def minimum(
    convex: Callable[[Tensor], Tensor], low: Float[Tensor, " p"], high: Float[Tensor, " p"]
) -> Float[Tensor, " p"]:
    steps = torch.linspace(0, 1, SEARCH_POINTS, dtype=DOUBLE, device=low.device)
    low, high = low[:, None], high[:, None]
    for _ in range(SEARCH_STEPS):
        points = low.lerp(high, steps)
        least, place = convex(points).min(1, keepdim=True)
        low = points.gather(1, (place - 1).clamp_min(0))
        high = points.gather(1, (place + 1).clamp_max(SEARCH_POINTS - 1))
    return least.squeeze(1)
