"""The part of a posterior that depends on the rewards, in O(n²) from the factor."""

from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.gp.factor import Factor
from torchbandit.gp.kernels import Stationary
from torchbandit.gp.process import Hyperparameters, Prior
from torchbandit.gp.transforms import Targets
from torchbandit.score import Points
from torchbandit.tensors import row_times


class PriorMean:
    """`trend` is the constant and the curvature, where the prior has those."""

    def __init__(
        self, prior: Prior, hyper: Hyperparameters, trend: Float[Tensor, "B 2"] | None = None
    ) -> None:
        self._prior, self._hyper, self.trend = prior, hyper, trend
        if trend is not None:
            self._constant, self._curvature = trend.chunk(2, 1)

    def __call__(self, x: Points) -> Float[Tensor, "B #m"]:
        prior = self._prior
        if prior.has_mean_module:
            return prior.module_mean(self._hyper, x)
        if self.trend is None:
            return x.new_zeros(len(x), 1)
        if prior.quadratic is None:
            return self._constant
        basis = prior.quadratic.basis(x[:1] if x is prior.arms else x)
        return torch.addcmul(self._constant, self._curvature, basis)

    @cached_property
    def quadratic(self) -> tuple[Float[Tensor, "B 1"], Float[Tensor, "B 1 d"]]:
        """The level and curvature of an `Expansion`. They leave out a mean of the user's own."""
        kernel, quadratic = self._hyper.kernel, self._prior.quadratic
        assert isinstance(kernel, Stationary)
        if self.trend is None or quadratic is None:
            level = torch.zeros_like(kernel.outputscale) if self.trend is None else self._constant
            return level, torch.zeros_like(kernel.scale)
        curvature = (
            (self._curvature * quadratic.steepness).unsqueeze(1).div_(kernel.scale.square()).neg_()
        )
        return torch.add(self._constant, self._curvature, alpha=quadratic.peak), curvature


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
        whitened = row_times(targets.values - mean(rows.inputs), whitener.mT)
        return Solution(targets, whitened, row_times(whitened, whitener), mean)

    ones = torch.ones_like(targets.values)
    second = ones * 0 if prior.quadratic is None else prior.quadratic.basis(rows.inputs)
    columns = torch.bmm(torch.stack([ones, second, targets.values], 1), whitener.mT)
    basis, whitened = columns.chunk(2, 1)
    # W is triangular, so the first whitened rows depend on no later ones.
    early = basis if settled is None else basis * settled.unsqueeze(1)
    matrix, projection = torch.baddbmm(prior.trend.system, early, columns.mT).chunk(2, 2)
    trend = torch.linalg.solve_ex(matrix, projection).result.squeeze(2)
    whitened = torch.baddbmm(whitened, trend.unsqueeze(1), basis, alpha=-1).squeeze(1)
    return Solution(
        targets, whitened, row_times(whitened, whitener), PriorMean(prior, hyper, trend)
    )
