"""Where to look while every trial has failed, so that the model has nothing to go on."""

import torch
from jaxtyping import Bool
from torch import Tensor

from torchbandit.ops.profiles import expanded_square
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions

# The very farthest point from all failures is on a face of the space, as is the next.
DRAWS = 8


def spread_out(round: Round, chosen: Actions, blind: Bool[Tensor, " B"]) -> Actions:
    """For the `blind` problems, the farthest from any failure of a few uniform points."""
    assert round.failures is not None
    unit = round.stream.child("blind").uniform(DRAWS, round.space.encoding.features)
    x = round.snap(unit * round.layout.bounds[1])
    squared = expanded_square(x, round.failures.x)
    gaps = squared.where(round.failures.present.unsqueeze(1), torch.inf).amin(2)
    # In a small finite space, all the draws may have been played.
    found = round.pick(Actions(x), gaps, cautious=False)
    if round.bars_any:
        blind = blind & ~round.is_barred(found.as_row()).squeeze(1)
    return Actions(found.x.where(blind.unsqueeze(1), chosen.x))
