"""Every action of a finite `Space`, without going through the combinations that it rules out."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.spaces.base import Actions
from torchbandit.spaces.polytope import TOLERANCE
from torchbandit.tensors import CPU, DOUBLE

if TYPE_CHECKING:
    from torchbandit.spaces.mixed import Space


def every_action(space: "Space", most: int) -> Float[Tensor, "M dimension"] | None:
    """Their values, or None if they are infinite or more than `most` would have to be listed.

    Parameters are added one at a time, each with the levels that the rest could still make up for.
    """
    sizes = [kind.size for kind in space.parameters.values()]
    if not all(sizes):
        return None
    scales, restriction = space.scales(CPU), space.restriction
    values = torch.full((1, space.dimension), torch.nan, dtype=DOUBLE, device=CPU)
    for column in space.conditions if space.is_conditional else range(space.dimension):
        first, last = _levels_left(space, values, column)
        active = space.active(values)[:, column]
        counts = (last - first + 1).clamp_min(0).where(active, 1)
        if counts.sum() > most:
            return None
        parent = torch.repeat_interleave(counts.long())
        level = torch.arange(len(parent), device=CPU) + (first - counts.cumsum(0) + counts)[parent]
        values = values[parent]
        level = scales.low[column] + level * scales.step[column]
        values[:, column] = level.where(active[parent], torch.nan)
        values = scales.rounded(values)
        if restriction is not None and restriction.forbids:
            values = values[~restriction.forbidden(values).any(1)]
    if space.is_conditional:
        values = values.where(space.active(values), space.decode(Actions(space.resting(CPU))))
    return values if restriction is None else values[~restriction.broken(values).any(1)]


def _levels_left(space: "Space", values: Tensor, column: int) -> tuple[Tensor, Tensor]:
    """The first and last level for each row. NaN stands for what is inactive or still to come."""
    scales, restriction = space.scales(CPU), space.restriction
    kinds, step = list(space.parameters.values()), scales.step[column]
    first = torch.zeros_like(values[:, 0])
    last = first + ((kinds[column].size or 1) - 1)
    if restriction is None:
        return first, last
    optional = torch.tensor([kind.when is not None for kind in kinds], device=CPU)
    for row, linear in zip(torch.from_numpy(restriction.matrix), restriction.linear, strict=True):
        if not row[column]:
            continue
        ends = torch.stack([row * scales.low, row * scales.high, row * scales.low * ~optional])
        slop = TOLERANCE * ends.abs().amax(0).sum()
        ends[:, column] = ends[0, column].item()
        terms = values * row
        least, most = (terms.where(~terms.isnan(), end).sum(1) for end in ends.aminmax(dim=0))
        changes = torch.stack([linear.bounds[0] - slop - most, linear.bounds[1] + slop - least])
        lowest, highest = (changes / (row[column] * step if step else 1e-300)).aminmax(dim=0)
        first, last = first.maximum(lowest.ceil()), last.minimum(highest.floor())
    return first.minimum(last + 1), last
