"""The prior of a constraint that a safe policy must keep."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.gp.priors import Priors
from torchbandit.ops.profiles import exact_distance
from torchbandit.spaces.base import Domain
from torchbandit.spaces.mixed import Space
from torchbandit.tensors import DOUBLE

# Over this many steps' lengthscale, a safe action can vouch for its neighbour.
STEPS = 12.0
# Of fewer than five levels, the next is not presumed to be alike.
WIDEST_STEP = 0.25
SAMPLED_ARMS = 128


@dataclass(frozen=True)
class SmallSteps(Priors):
    """Presumes that a step to the next level or arm is small, since no smaller one can be tried."""

    def least_lengthscales(self, space: Domain) -> Float[Tensor, " d"]:
        steps = _steps(space)
        return STEPS * steps * (steps <= WIDEST_STEP + 1e-9)


def _steps(space: Domain) -> Float[Tensor, " d"]:
    if isinstance(space, Space):
        sizes = [parameter.size for parameter in space.parameters.values()]
        each = torch.tensor([1 / max(size - 1, 1) if size else 0 for size in sizes], dtype=DOUBLE)
        return each[space.encoding.groups]
    if (arms := space.grid) is None or len(arms) < 2:
        return torch.zeros_like(space.encoding.upper)
    sample = arms[:: -(-len(arms) // SAMPLED_ARMS)]
    distances = exact_distance(sample[None], arms[None])[0]
    nearest = distances.masked_fill(distances == 0, torch.inf).amin(1).median()
    gaps = arms.sort(0).values.diff(dim=0)
    # On a grid, some sides may be coarser than the nearest arm shows.
    return gaps.masked_fill(gaps == 0, torch.nan).nanmedian(0).values.fmax(nearest).clamp_max(1)
