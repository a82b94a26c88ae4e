"""How fine a space is."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.spaces.base import Domain
from torchbandit.spaces.mixed import Space

SAMPLED_ARMS = 128


def steps_of(space: Domain) -> Float[Tensor, " d"]:
    """For each feature, the usual distance to the next level or arm. It is 0 for a real one."""
    if isinstance(space, Space):
        sizes = [parameter.size for parameter in space.parameters.values()]
        each = space.encoding.upper.new_tensor(
            [1 / max(size - 1, 1) if size else 0 for size in sizes]
        )
        return each[space.encoding.groups]
    if (arms := space.grid) is None or len(arms) < 2:
        return torch.zeros_like(space.encoding.upper)
    sample = arms[:: -(-len(arms) // SAMPLED_ARMS)]
    distances = torch.cdist(sample, arms, compute_mode="donot_use_mm_for_euclid_dist")
    nearest = distances.masked_fill(distances == 0, torch.inf).amin(1).median()
    gaps = arms.sort(0).values.diff(dim=0)
    # On a grid, some sides may be coarser than the nearest arm shows.
    return gaps.masked_fill(gaps == 0, torch.nan).nanmedian(0).values.fmax(nearest).clamp_max(1)
