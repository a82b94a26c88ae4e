"""Scores of the posterior's mean and std, which take the fused operations where they can."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from torchbandit.ops.climb import Region
from torchbandit.ops.moments import Expansion, ascend_bound, moments
from torchbandit.score import Points, Rule, Score, Together, Values

if TYPE_CHECKING:
    from torchbandit.gp.posterior import ExactPosterior

# Factors with more numbers than this in all are not worth a copy.
MOST_JOINED = 2**15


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
        value, by_mean, alpha = self._linearized(*posterior.moments(x))
        gradient = posterior.expanded(x, posterior.expansion, alpha, True)[2]
        return value, gradient * by_mean.unsqueeze(-1)

    def with_gradients(self, others: Sequence[Score]) -> Together:
        """In a small batch the operations are the cost, so like posteriors share them."""
        scores = [own for own in (self, *others) if type(own) is type(self)]
        posteriors = [cast(MomentScore, own).posterior for own in scores]
        if not others or len(scores) <= len(others) or not _can_join(posteriors):
            return super().with_gradients(others)
        sizes = [len(own.rows.table) for own in posteriors]
        each = [
            [part.expand(size, *part.shape[1:]) for part in own.expansion]
            for own, size in zip(posteriors, sizes, strict=True)
        ]
        expansion = Expansion(*map(torch.cat, zip(*each, strict=True)))
        fused = partial(_fused, expansion, self.posterior.prior.profile, sizes)
        return self._joined(scores, fused)

    @staticmethod
    def _joined(scores: Sequence[Any], fused: Callable[..., Any]) -> Together:
        def together(xs: Sequence[Points]) -> list[tuple[Values, Points]]:
            each = zip(scores, fused(x := torch.cat([*xs]), 0.0, False), strict=True)
            values, by_means, alphas = zip(*(s._linearized(*own) for s, own in each), strict=True)
            ends = zip(values, by_means, fused(x, torch.cat(alphas), True), strict=True)
            return [(value, own[2] * by_mean.unsqueeze(-1)) for value, by_mean, own in ends]

        return together

    def _linearized(self, mean: Values, std: Values) -> tuple[Values, Values, Values]:
        """The value, c and alpha, where the gradient is c times that of mean + alpha · std."""
        if isinstance(self.rule, Rule):
            value, (by_mean, by_std) = self.rule(mean, std), self.rule.slopes(mean, std)
        else:
            with torch.enable_grad():
                leaves = [own.detach().requires_grad_() for own in (mean, std)]
                value = self.rule(*leaves)
                by_mean, by_std = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
        # A rule may ignore the mean.
        by_mean = torch.where(by_mean == 0, 1e-30 * by_std, by_mean)
        return value.detach(), by_mean, (by_std / by_mean).nan_to_num_(0)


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

    @staticmethod
    def _joined(scores: Sequence[Any], fused: Callable[..., Any]) -> Together:
        columns = [torch.ones_like(own.posterior.rows.weight[:, :1]) * own.alpha for own in scores]
        alpha = torch.cat(columns)

        def together(xs: Sequence[Points]) -> list[tuple[Values, Points]]:
            x = torch.cat([*xs])
            each = zip(scores, fused(x, alpha.expand(x.shape[:2]), True), strict=True)
            return [(own.rule(mean, std), gradient) for own, (mean, std, gradient) in each]

        return together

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


def _can_join(posteriors: Sequence["ExactPosterior"]) -> bool:
    first = posteriors[0]
    return sum(len(own.rows.table) * own.rows.n**2 for own in posteriors) <= MOST_JOINED and all(
        own.is_fused
        and own.prior.profile == first.prior.profile
        and not (own.prior.has_mean_module or own.prior.contexts)
        and own.expansion.points.shape[1:] == first.expansion.points.shape[1:]
        for own in posteriors
    )


def _fused(
    expansion: Expansion, profile: Any, sizes: list[int], x: Points, alpha: Any, gradient: bool
) -> Iterator[tuple[Tensor, ...]]:
    """For each posterior, its part of the joined `moments`."""
    results = moments(x, expansion, profile, alpha, gradient)
    return zip(*(own.split_with_sizes(sizes) for own in results), strict=True)
