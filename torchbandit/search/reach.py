"""A search that stays near the actions played so far, whatever the model believes."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.ops.chunks import in_chunks
from torchbandit.score import Points, Score
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions
from torchbandit.spaces.steps import steps_of
from torchbandit.tensors import kept, take

# As shares of each side. Between these, a step may be as long as the data reach along that side.
SHORTEST, LONGEST = 0.002, 0.07
# A space's steps are not all equal.
SPARE = 1.5


def within_reach(score: Score, round: Round, rows: Data) -> Actions:
    """The best action that is a short step from one of the `rows`.

    So the region played at most doubles its width in a round, however generous the bounds are.
    """
    space, present = round.space, rows.present.unsqueeze(2)
    width = kept(rows.x, present, 0).amax(1, True) - kept(rows.x, present, 1).amin(1, True)
    least = space.cached("steps", rows.x.device, lambda: steps_of(space)) * SPARE
    reach = width.clamp(SHORTEST, LONGEST).maximum(least)
    if (arms := round.posterior.arms) is not None:
        far = _nearest(arms / reach, rows.x / reach, rows.present)[0] > 1
        return round.pick(round.all_arms, score(arms).masked_fill(far, -torch.inf))
    x = round.maximize(score).x.unsqueeze(1)
    distance, row = _nearest(x / reach, rows.x / reach, rows.present)
    x = x.lerp(take(rows.x, row), (1 - 1 / distance).relu().unsqueeze(2))
    return Actions(round.snap(x).squeeze(1))


def _nearest(
    x: Points, others: Float[Tensor, "B n d"], present: Bool[Tensor, "B n"]
) -> list[Tensor]:
    """For each point, the nearest of the others by their largest difference, and its place."""

    def run(x: Tensor, others: Tensor, present: Tensor) -> list[Tensor]:
        return [*kept(torch.cdist(x, others, torch.inf), present.unsqueeze(1), torch.inf).min(2)]

    return [*in_chunks(run, (x,), (others, present), others.shape[1])]
