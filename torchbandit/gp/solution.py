"""The part of a posterior that depends on the rewards, in O(n²) from the factor."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.factor import Factor
from torchbandit.gp.process import Hyperparameters, Prior
from torchbandit.gp.transforms import Targets
from torchbandit.score import Points
from torchbandit.tensors import row_times


class PriorMean(NamedTuple):
    """The user's mean function, or else the `level`."""

    prior: Prior
    hyper: Hyperparameters
    level: Float[Tensor, "B 1"]

    def __call__(self, x: Points) -> Float[Tensor, "B #m"]:
        return self.prior.module_mean(self.hyper, x) if self.prior.has_mean_module else self.level


class Solution(NamedTuple):
    """With r the targets less the prior mean, `whitened` is W r and `coefficients` is K⁻¹ r."""

    targets: Targets
    whitened: Float[Tensor, "B n"]
    coefficients: Float[Tensor, "B n"]
    mean: PriorMean

    def padded(self) -> "Solution":
        """For one more row, whose reward is just what was predicted."""
        whitened, coefficients = (
            torch.nn.functional.pad(part, (0, 1)) for part in (self.whitened, self.coefficients)
        )
        return Solution(self.targets, whitened, coefficients, self.mean)


def solve(
    prior: Prior,
    hyper: Hyperparameters,
    rows: Data,
    factor: Factor,
    targets: Targets,
    mean: PriorMean | None = None,
    settled: Bool[Tensor, "B n"] | None = None,
) -> Solution:
    """Unless `mean` is given, a constant one is found from the `settled` rows, by default all.

    That is by generalised least squares, so a cluster of points counts about once.
    """
    whitener = factor.whitener
    if prior.constant is None or mean is not None:
        mean = mean or PriorMean(prior, hyper, torch.zeros_like(hyper.noise))
        whitened = row_times(targets.values - mean(rows.inputs), whitener.mT)
        return Solution(targets, whitened, row_times(whitened, whitener), mean)

    ones, values = whitener.sum(2), row_times(targets.values, whitener.mT)
    # W is triangular, so the first whitened rows depend on no later ones.
    early = ones if settled is None else ones * settled
    centre, precision = prior.centre(rows, settled), prior.constant.precision
    level = ((early * values).sum(1, True) + precision * centre) / (
        (early * ones).sum(1, True) + precision
    )
    whitened = values - level * ones
    return Solution(
        targets, whitened, row_times(whitened, whitener), PriorMean(prior, hyper, level)
    )
