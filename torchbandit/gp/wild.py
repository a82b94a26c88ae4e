"""Whether the worst readings belong to their places, as their nearest neighbours tell."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchbandit.data import Data
from torchbandit.ops.chunks import in_chunks
from torchbandit.ops.profiles import expanded_square
from torchbandit.score import Points, Values
from torchbandit.tensors import kept, take

# How many of the worst readings are looked at, and how many of those can be flukes.
WORST, MOST_FLUKES = 16, 3
# Actions count as one place within this share of the cube's diagonal.
NEAR = 0.05
# Losses come by chance if good readings in the same place account for this share of their squares,
# and there are about this many of them.
CHANCE_SHARE, LEAST_LOSSES = 0.5, 3.5
# The noise variance of a reading that may be a fluke, beside a variance of 1 for all the targets.
WILD_NOISE = 2.0
# The chance that such a reading would come again at its own action.
RECURRENCE = 0.9


class Neighbours(NamedTuple):
    """For the worst readings, from the very worst up."""

    # Each one's rank from the best, and its row.
    rank: Int[Tensor, "B k"]
    row: Int[Tensor, "B k"]
    # The row of its nearest neighbour, then of the nearest on the other side, and their mean
    # squared differences from it.
    nearest: Int[Tensor, "B k 2"]
    squared: Float[Tensor, "B k 2"]

    @staticmethod
    def of(
        rows: Data, inputs: Points, order: Int[Tensor, "B n"], count: Int[Tensor, "B 1"]
    ) -> "Neighbours":
        """`order` lists the rows from the best reading down."""
        inputs, places = inputs.detach(), torch.arange(rows.n, device=count.device)
        rank = (count - 1 - places[:WORST]).clamp_min(0)
        row = order.gather(1, rank)
        x = take(inputs, row)
        others = rows.present.unsqueeze(1) & (places != row.unsqueeze(2))
        squared = kept(expanded_square(x, inputs), others, torch.inf)
        first = squared.min(2)
        direction = take(inputs, first.indices) - x
        opposite = direction @ inputs.mT <= (direction * x).sum(2, keepdim=True) + 1e-12
        second = kept(squared, opposite, torch.inf).min(2)
        distances, nearest = (torch.stack(pair, 2) for pair in zip(first, second, strict=True))
        return Neighbours(rank, row, nearest, distances / inputs.shape[2])

    def by_chance(
        self, rows: Data, median: Float[Tensor, "B 1"]
    ) -> tuple[Bool[Tensor, "B 1"], Float[Tensor, "B 1"]]:
        """Whether losses come by chance, and the sum of squares of those that neighbours show.

        At a cliff's edge good readings lie on one side only, so both neighbours must be good.
        """
        reward = rows.reward.detach()
        own, around = reward.gather(1, self.row), reward.gather(1, self.nearest.flatten(1))
        losses = (median - own).relu().square()
        contrast = (around.view_as(self.nearest).amin(2).minimum(median) - own).relu().square()
        contrast = contrast * (self.squared.amax(2) < NEAR**2)
        unexplained, total = contrast.sum(1, keepdim=True), losses.sum(1, keepdim=True)
        unexplained = unexplained * (unexplained > LEAST_LOSSES * contrast.amax(1, keepdim=True))
        within = rows.unknown_squares.sum(1, keepdim=True) if rows.any_merged else 0
        chance = unexplained + within > CHANCE_SHARE * (total + within)
        return chance, unexplained * chance

    def lone(
        self, rows: Data, factors: Float[Tensor, "B n"], count: Int[Tensor, "B 1"]
    ) -> Bool[Tensor, "B n"]:
        """The few single readings below a cliff whose nearest neighbour is above it.

        `factors` says, by rank, how far cliffs have been shortened.
        """
        rank, row, nearest = (
            part[:, :MOST_FLUKES] for part in (self.rank, self.row, self.nearest[..., 0])
        )
        usual = factors.gather(1, (count - 1 - MOST_FLUKES).maximum((count - 1) >> 1))
        below = factors.gather(1, rank) < usual / 2
        places = torch.arange(rows.n, device=row.device)
        confirmed = ((nearest.unsqueeze(2) == row.unsqueeze(1)) & below.unsqueeze(1)).any(2)
        lone = (row.unsqueeze(2) == places) & (below & ~confirmed).unsqueeze(2)
        return lone.any(1) & (rows.count == 1)


def beside_cliffs(
    x: Points,
    inputs: Float[Tensor, "B n d"],
    present: Bool[Tensor, "B n"],
    stretch: Float[Tensor, "B n"],
    wild: Bool[Tensor, "B n"],
) -> tuple[Values, Values, Int[Tensor, "B m"]]:
    """Where points stand, if a cliff lies anywhere in the middle third between two readings.

    Returns the most `stretch` among the rows whose side each may be on, which are at most twice as
    far as the nearest; the chance that it is on a wild reading's side; and that reading's row.
    """

    def run(x: Tensor, inputs: Tensor, *of_rows: Tensor) -> list[Tensor]:
        present, stretch, wild = (own.unsqueeze(1) for own in of_rows)
        distances = kept(expanded_square(x, inputs).clamp_min(1e-30).sqrt(), present, 1e10)
        most = kept(stretch, present & (distances <= 2 * distances.amin(2, True)), 1).amax(2)
        to_wild, row = kept(distances, wild, 1e30).min(2)
        to_other = kept(distances, ~wild, 1e10).amin(2)
        return [most, RECURRENCE * (3 * to_other / (to_other + to_wild) - 1).clamp(0, 1), row]

    most, chance, row = in_chunks(run, (x,), (inputs, present, stretch, wild), inputs.shape[1])
    return most, chance, row
