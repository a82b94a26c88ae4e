"""A round on arms whose posterior is linear in a few shared features."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.ops.dispatch import fusable
from torchbandit.tensors import row_times


@fusable
def absorb(
    root: Float[Tensor, "B r r"],
    weights: Float[Tensor, "B r"],
    features: Float[Tensor, "B r"],
    reward: Float[Tensor, "B 1"],
    noise: Float[Tensor, "B 1"],
) -> tuple[Float[Tensor, "B r r"], Float[Tensor, "B r"], Float[Tensor, "B r"]]:
    """Potter's square-root update of normal weights, which keeps their covariance positive.

    Returns the new root and weights, and the direction whose square left the covariance.
    """
    whitened = row_times(features, root)
    deviation = (whitened * whitened).sum(1, keepdim=True).add_(noise).sqrt_()
    direction = row_times(whitened, root.mT).div_(deviation)
    surprise = (reward - (features * weights).sum(1, keepdim=True)).div_(deviation)
    whitened /= noise.sqrt().add_(deviation)
    root = torch.addcmul(root, direction.unsqueeze(2), whitened.unsqueeze(1), value=-1)
    return root, torch.addcmul(weights, direction, surprise), direction


@fusable
def scan(
    variance: Float[Tensor, "B M"],
    direction: Float[Tensor, "B r"],
    weights: Float[Tensor, "B r"],
    basis: Float[Tensor, "r M"],
    offset: Float[Tensor, " M"],
    alpha: float | None,
) -> tuple[Float[Tensor, "B M"], Int[Tensor, " B"] | None]:
    """variance - (direction · basis)², and unless `alpha` is None, the first arm with the highest
    offset + weights · basis + alpha √(that variance).
    """
    change = direction @ basis
    variance = torch.addcmul(variance, change, change, value=-1, out=change).clamp_min_(0)
    if alpha is None:
        return variance, None
    bound = variance.sqrt()
    return variance, torch.add(offset, bound, alpha=alpha, out=bound).addmm_(weights, basis).argmax(
        1
    )
