"""The rules that papers compare against."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbandit.outcomes.posterior import Posteriors
from torchbandit.policies.base import Maximizing
from torchbandit.protocols import Posterior
from torchbandit.score import Score, Values
from torchbandit.search.round import Round

# Keeps the square of an improvement in standard deviations finite.
LEAST_STD = 1e-100
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class _Improvement(Maximizing):
    margin: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.margin < math.inf:
            raise ValueError(f"margin must be finite and not negative, not {self.margin!r}")

    def score(self, posterior: Posterior, round: Round) -> Score:
        target = posterior.incumbent + self.margin

        def rule(mean: Values, std: Values) -> Values:
            std = std.clamp_min(LEAST_STD)
            return self._logarithm((mean - target) / std, std)

        return (posterior.weighted if isinstance(posterior, Posteriors) else posterior.score)(rule)

    def _logarithm(self, z: Values, std: Values) -> Values:
        raise NotImplementedError


@dataclass(frozen=True)
class ExpectedImprovement(_Improvement):
    """Play the maximum of log E[max(f - target, 0)] = log(std · (φ(z) + z Φ(z))).

    z = (mean - target) / std. The target is the best posterior mean of an observed action, plus
    `margin` in the model's units. The logarithm keeps a slope where the improvement underflows.
    With constraints, the improvement is multiplied by the probability that they hold.
    """

    def _logarithm(self, z: Values, std: Values) -> Values:
        return log_unit_improvement(z) + std.log()


@dataclass(frozen=True)
class ProbabilityOfImprovement(_Improvement):
    """Play the maximum of log Φ(z), with z and `margin` as in `ExpectedImprovement`."""

    def _logarithm(self, z: Values, std: Values) -> Values:
        # Further out, the slope of log_ndtr is lost to rounding.
        return torch.special.log_ndtr(z.clamp_min(-1e6))


@dataclass(frozen=True)
class MeanOnly(Maximizing):
    """Play the highest posterior mean: exploit, and never explore."""

    anticipates = False

    def score(self, posterior: Posterior, round: Round) -> Score:
        return posterior.bound(0.0)


@dataclass(frozen=True)
class VarianceOnly(Maximizing):
    """Play the highest posterior variance: explore, and never exploit."""

    def score(self, posterior: Posterior, round: Round) -> Score:
        return posterior.score(lambda mean, std: std)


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
