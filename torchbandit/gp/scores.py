"""Scores of the posterior's mean and std, which take the fused operations where they can."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from torchbandit.ops.climb import Region
from torchbandit.ops.moments import ascend_bound
from torchbandit.score import Points, Rule, Score, Values

if TYPE_CHECKING:
    from torchbandit.gp.posterior import ExactPosterior


class MomentScore(Score):
    """`rule(mean, std)`, point by point, on the fused path where the kernel has one."""

    patience = 1

    def __init__(
        self, posterior: "ExactPosterior", rule: Callable[[Values, Values], Values]
    ) -> None:
        super().__init__(lambda x: rule(*posterior(x)))
        self.posterior, self.rule = posterior, rule

    def screen(self, x: Points) -> Values:
        mean, std = self.posterior.moments(x)
        return self.rule(mean.double(), std.double())

    def with_gradient(self, x: Points) -> tuple[Values, Points]:
        posterior = self.posterior
        if not posterior.is_fused:
            return super().with_gradient(x)
        moments = posterior.moments(x)
        if isinstance(self.rule, Rule):
            value, (by_mean, by_std) = self.rule(*moments), self.rule.slopes(*moments)
        else:
            with torch.enable_grad():
                value = self.rule(*(values.requires_grad_() for values in moments))
                by_mean, by_std = torch.autograd.grad(value.sum(), moments, materialize_grads=True)
        # The gradient is by_mean times that of mean + alpha · std; a rule may ignore the mean.
        by_mean = torch.where(by_mean == 0, 1e-30 * by_std, by_mean)
        alpha = (by_std / by_mean).nan_to_num_(0)
        gradient = posterior.expanded(x, posterior.expansion, alpha, True)[2]
        return value.detach(), gradient * by_mean.unsqueeze(-1)


class Bound(MomentScore):
    """mean + alpha · std, whose gradient needs no autograd."""

    def __init__(self, posterior: "ExactPosterior", alpha: float | Float[Tensor, "B 1"]) -> None:
        super().__init__(posterior, partial(_bound, alpha))
        self.alpha = alpha

    def screen(self, x: Points) -> Values:
        return self.rule(*self.posterior.moments(x))

    def with_gradient(self, x: Points) -> tuple[Values, Points]:
        posterior, alpha = self.posterior, self.alpha
        if not posterior.is_fused:
            return super().with_gradient(x)
        each = alpha.expand(x.shape[:2]) if isinstance(alpha, Tensor) else alpha
        mean, std, gradient = posterior.expanded(x, posterior.expansion, each, True)
        return self.rule(mean, std), gradient

    def ascend(self, x: Points, region: Region, steps: int) -> tuple[Points, Values]:
        posterior, prior = self.posterior, self.posterior.prior
        # The fused climb takes one step scale for all of a problem's starts.
        if prior.profile is None or prior.has_mean_module or region.step_scale.shape[1] > 1:
            return super().ascend(x, region, steps)
        if prior.contexts:
            # A context is more features, which stay where they are.
            sides = zip(region, (-torch.inf, torch.inf, 0), strict=True)
            region = Region(*(pad(side, (0, prior.contexts), value=fill) for side, fill in sides))
        reached, values = ascend_bound(
            posterior.inputs(x), posterior.expansion, prior.profile, self.alpha, region, steps
        )
        return reached[..., : x.shape[-1]] if prior.contexts else reached, values

    def best_arm(self, arms: Float[Tensor, "B M d"]) -> Int[Tensor, " B"]:
        if isinstance(self.alpha, Tensor):
            return super().best_arm(arms)
        return self.posterior.highest_bound(self.alpha)


def _bound(alpha: float | Tensor, mean: Values, std: Values) -> Values:
    return (
        torch.addcmul(mean, alpha, std) if isinstance(alpha, Tensor) else mean.add(std, alpha=alpha)
    )
