"""The part of a posterior that depends on the rewards, in O(n²) from the factor."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.factor import Factor
from torchbandit.gp.mean import PriorMean
from torchbandit.gp.prior import Hyperparameters, Prior
from torchbandit.gp.scaling import Targets
from torchbandit.tensors import row_times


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
    """Unless `mean` is given, its trend is found from the `settled` rows, by default all.

    That is by generalised least squares, so a cluster of points counts about once.
    """
    whitener = factor.whitener
    if prior.trend is None or mean is not None:
        mean = mean or PriorMean(prior, hyper)
        whitened = row_times(targets.values - mean(rows.x), whitener.mT)
        return Solution(targets, whitened, row_times(whitened, whitener), mean)

    ones = torch.ones_like(targets.values)
    dome = ones * 0 if prior.dome is None else prior.dome.dome(rows.x)
    columns = torch.bmm(torch.stack([ones, dome, targets.values], 1), whitener.mT)
    basis, whitened = columns.chunk(2, 1)
    # W is triangular, so the first whitened rows depend on no later ones.
    early = basis if settled is None else basis * settled.unsqueeze(1)
    matrix, projection = torch.baddbmm(prior.trend.system, early, columns.mT).chunk(2, 2)
    trend = torch.linalg.solve_ex(matrix, projection).result.squeeze(2)
    whitened = torch.baddbmm(whitened, trend.unsqueeze(1), basis, alpha=-1).squeeze(1)
    return Solution(
        targets, whitened, row_times(whitened, whitener), PriorMean(prior, hyper, trend)
    )
