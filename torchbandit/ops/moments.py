"""Posterior mean and standard deviation for a stationary kernel, and gradients of their sums."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.ops.chunks import in_chunks
from torchbandit.ops.climb import Region, ascend
from torchbandit.ops.dispatch import fusable
from torchbandit.ops.profiles import Profile, evaluate, quick_distance
from torchbandit.ops.triangle import Triangle

# Variances below this share of the prior's are rounding error.
LEAST_VARIANCE = 1e-16


class Expansion(NamedTuple):
    """With q = offset + scale · x, and c the correlations between q and `points`:

    mean(x) = level + c · coefficients
    std(x) = √(outputscale - outputscale² · |whitener c|²)
    """

    offset: Float[Tensor, "B 1 d"]
    scale: Float[Tensor, "B 1 d"]
    points: Float[Tensor, "B n d"]
    level: Float[Tensor, "B 1"]
    coefficients: Float[Tensor, "B 1 n"]
    outputscale: Float[Tensor, "B 1"]
    whitener: Float[Tensor, "B n n"]


@fusable
def moments(
    x: Float[Tensor, "B m d"],
    expansion: Expansion,
    profile: Profile,
    alpha: float | Float[Tensor, "B m"] | None,
    gradient: bool,
) -> Sequence[Tensor]:
    """The mean; the std, unless `alpha` is None; and if asked, the gradient of mean + alpha · std.

    Arithmetic is in the dtype of `x`.
    """
    state: Sequence[Tensor] = expansion
    if x.dtype != torch.float64:
        state = [*(part.float() for part in expansion[:-1]), expansion.whitener]

    def run(x: Tensor, *own: Tensor) -> list[Tensor]:
        weight = own[0].unsqueeze(-1) if isinstance(alpha, Tensor) else alpha
        chunk = Expansion(*own[isinstance(alpha, Tensor) :])
        mean, spread, slopes = _Evaluator(chunk, profile, weight, x)(x, gradient)
        results = [mean.squeeze(-1).add_(chunk.level)]
        if spread is not None:
            results.append(spread.squeeze(-1).mul_(chunk.outputscale))
        return results if slopes is None else [*results, slopes]

    queries = (x, alpha) if isinstance(alpha, Tensor) else (x,)
    return in_chunks(run, queries, state, expansion.points.shape[1])


@fusable
def ascend_bound(
    x: Float[Tensor, "B m d"],
    expansion: Expansion,
    profile: Profile,
    alpha: float | Float[Tensor, "B 1"],
    region: Region,
    steps: int,
) -> Sequence[Tensor]:
    """`ascend` on mean + alpha · std."""

    def run(x: Tensor, step_scale: Tensor, *own: Tensor) -> list[Tensor]:
        weight = own[0].unsqueeze(-1) if isinstance(alpha, Tensor) else alpha
        offset, scale, *rest = own[isinstance(alpha, Tensor) :]
        # Even without gradients, autograd's bookkeeping costs a tenth of each small operation.
        # The public class runs Python, where Ctrl-C could leave the mode on.
        with torch._C._InferenceMode(True):
            by_moves = Expansion(torch.addcmul(offset, x, scale), scale * step_scale, *rest)
            bound = _Evaluator(by_moves, profile, weight, x).bound
            reached, values = ascend(bound, x, region._replace(step_scale=step_scale), steps)
        return [reached.clone(), values + by_moves.level]

    weights = [alpha] if isinstance(alpha, Tensor) else []
    return in_chunks(
        run, (x,), (region.step_scale, *weights, *expansion), expansion.points.shape[1]
    )


class _Evaluator:
    """Does once whatever the points do not change: for one problem, operations are the cost."""

    def __init__(
        self, expansion: Expansion, profile: Profile, alpha: float | Tensor | None, like: Tensor
    ) -> None:
        self.expansion, self.profile, self.alpha = expansion, profile, alpha
        self.unit = profile.slope_unit
        self.column = expansion.coefficients.mT
        if alpha is not None:
            self.outputscale = expansion.outputscale.unsqueeze(-1)
            self.inverse_scale = self.outputscale.reciprocal()
            self.least = self.inverse_scale * LEAST_VARIANCE
            self.triangle = Triangle(expansion.whitener, like)

    @cached_property
    def weight(self) -> Float[Tensor, "B #m 1"]:
        assert self.alpha is not None
        return self.outputscale * self.alpha

    def bound(self, x: Tensor, gradient: bool) -> tuple[Tensor, Any]:
        """mean + alpha · std less the level, and if asked, its gradient."""
        mean, spread, slopes = self(x, gradient)
        return mean.addcmul_(spread, self.weight), slopes

    def __call__(self, x: Tensor, gradient: bool) -> tuple[Tensor, Any, Any]:
        """The mean less its level and std / outputscale, each `[B, m, 1]`, and the gradient."""
        offset, scale, points, _, coefficients, _, _ = self.expansion
        query = torch.addcmul(offset, x, scale)
        correlation, slope = evaluate(self.profile, quick_distance(query, points, self.profile))
        mean = torch.bmm(correlation, self.column)
        spread = None
        if self.alpha is not None:
            if gradient:
                whitened = self.triangle.whiten(correlation)
                norm = torch.linalg.vector_norm(whitened, 2, -1, True)
            else:
                norm = self.triangle.norm(correlation)
            slack = torch.addcmul(self.inverse_scale, norm, norm, value=-1)
            spread = slack.clamp_min_(self.least).sqrt_()
        if not gradient:
            return mean, spread, None

        # How much each correlation adds to the sum, then the chain rule through |q - point|².
        if spread is None:
            weights = slope * coefficients
        else:
            whitened *= self.weight / spread
            weights = self.triangle.subtracted(coefficients, whitened).mul_(slope)
        pulled = query.mul_(weights.sum(-1, True))
        slopes = pulled.baddbmm_(weights, points, beta=2 * self.unit, alpha=-2 * self.unit).mul_(
            scale
        )
        return mean, spread, slopes
