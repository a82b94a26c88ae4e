"""One more observation in the inverse W of a Cholesky factor."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.ops.dispatch import fusable
from torchbandit.tensors import row_times

# The least noise, as a share of the prior variance, at which float64 still factorises replicates.
LEAST_NOISE = 1e-11


@fusable
def next_row(
    covariances: Float[Tensor, "B n+1"],
    noise: Float[Tensor, "B 1"],
    whitener: Float[Tensor, "B n n"],
) -> tuple[Float[Tensor, "B n+1"], Float[Tensor, "B 1"], Float[Tensor, "B n"]]:
    """From a point's covariances k with the others, and last with itself.

    Returns W's new row, the noise that it has, and W k.
    """
    cross, variance = covariances.split_with_sizes([whitener.shape[1], 1], 1)
    noise = torch.maximum(noise, LEAST_NOISE * variance)
    whitened = row_times(cross, whitener.mT)
    explained = (whitened * whitened).sum(1, keepdim=True)
    inverse_pivot = (variance - explained).clamp_min_(0).add_(noise).rsqrt_()
    row = torch.cat([row_times(whitened, whitener).neg_().mul_(inverse_pivot), inverse_pivot], 1)
    return row, noise, whitened
