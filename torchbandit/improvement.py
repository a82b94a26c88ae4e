"""Rules of a normal's mean and std that compare it with a target, as logarithms."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbandit.score import Rule, Values

# Keeps the square of an improvement in standard deviations finite.
LEAST_STD = 1e-100
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Further out, the slope of log_ndtr is lost to rounding.
LEAST_Z = -1e6


@dataclass(frozen=True, eq=False)
class LogChanceAbove(Rule):
    """log Φ(z), with z = (mean - target) / std."""

    target: Tensor

    def __call__(self, mean: Values, std: Values) -> Values:
        return torch.special.log_ndtr(_standardized(mean, std, self.target)[0].clamp_min(LEAST_Z))

    def slopes(self, mean: Values, std: Values) -> tuple[Values, Values]:
        z, std = _standardized(mean, std, self.target)
        by_mean = _hazard(z) * (z > LEAST_Z) / std
        return by_mean, -z * by_mean


@dataclass(frozen=True, eq=False)
class LogImprovement(Rule):
    """log E[max(f - target, 0)] = log(std · (φ(z) + z Φ(z)))"""

    target: Tensor

    def __call__(self, mean: Values, std: Values) -> Values:
        z, std = _standardized(mean, std, self.target)
        return log_unit_improvement(z) + std.log()

    def slopes(self, mean: Values, std: Values) -> tuple[Values, Values]:
        z, std = _standardized(mean, std, self.target)
        hazard = _hazard(z)
        # Far below the target the sum would cancel.
        by_mean = (hazard + z).reciprocal().where(z > -1e4, -z) / std
        return by_mean, hazard * by_mean


def _standardized(mean: Values, std: Values, target: Tensor) -> tuple[Values, Values]:
    std = std.clamp_min(LEAST_STD)
    return (mean - target) / std, std


def _hazard(z: Tensor) -> Tensor:
    """φ(z) / Φ(z)"""
    return math.sqrt(2 / math.pi) / torch.special.erfcx(z / -math.sqrt(2))


def log_unit_improvement(z: Tensor) -> Tensor:
    """log(φ(z) + z Φ(z)). Each branch sees only inputs at which its gradient is finite."""
    is_near, is_far = z > -1, z < -100
    near, middle, far = z.where(is_near, 0), z.where(~(is_near | is_far), -1), z.where(is_far, -100)
    direct = ((-near.square() / 2 - LOG_ROOT_TWO_PI).exp() + near * torch.special.ndtr(near)).log()
    # Below -1, φ(z) is factored out, and past -100 a series replaces what would then cancel.
    mills = math.sqrt(math.pi / 2) * torch.special.erfcx(middle / -math.sqrt(2))
    inverse = far.reciprocal().square()
    series = (inverse * (15 * inverse - 3)).log1p() - 2 * (-far).log()
    tail = torch.where(is_far, series, (middle * mills).log1p())
    return torch.where(is_near, direct, tail - z.square() / 2 - LOG_ROOT_TWO_PI)
