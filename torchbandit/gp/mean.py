"""The prior mean of each problem, as one fit left it."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.gp.kernels import Stationary
from torchbandit.gp.prior import Hyperparameters, Prior
from torchbandit.score import Points


class PriorMean:
    """`trend` is the constant and the bend, where the prior has those."""

    def __init__(
        self, prior: Prior, hyper: Hyperparameters, trend: Float[Tensor, "B 2"] | None = None
    ) -> None:
        self._prior, self._hyper, self.trend = prior, hyper, trend
        if trend is not None:
            self._constant, self._bend = trend.chunk(2, 1)

    def __call__(self, x: Points) -> Float[Tensor, "B #m"]:
        prior = self._prior
        if prior.has_mean_module:
            return prior.module_mean(self._hyper, x)
        if self.trend is None:
            return x.new_zeros(len(x), 1)
        if prior.dome is None:
            return self._constant
        dome = prior.dome.dome(x[:1] if x is prior.arms else x)
        return torch.addcmul(self._constant, self._bend, dome)

    @cached_property
    def quadratic(self) -> tuple[Float[Tensor, "B 1"], Float[Tensor, "B 1 d"]]:
        """The level and curvature of an `Expansion`. They leave out a mean of the user's own."""
        kernel, dome = self._hyper.kernel, self._prior.dome
        assert isinstance(kernel, Stationary)
        if self.trend is None or dome is None:
            level = torch.zeros_like(kernel.outputscale) if self.trend is None else self._constant
            return level, torch.zeros_like(kernel.scale)
        curvature = (self._bend * dome.steepness).unsqueeze(1).div_(kernel.scale.square()).neg_()
        return torch.add(self._constant, self._bend, alpha=dome.summit), curvature
