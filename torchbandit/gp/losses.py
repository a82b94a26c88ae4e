"""The other explanation of large losses: that they come by chance, and may come anywhere.

The warp blames them on their places, which is right for a region that diverges. Reports weigh the
two by whether a reading's neighbours foretell a loss better than the overall rate does.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchbandit.data import Data
from torchbandit.gp.posterior import ExactPosterior
from torchbandit.ops.chunks import in_chunks
from torchbandit.ops.profiles import expanded_square
from torchbandit.predictions import Prediction
from torchbandit.protocols import Context
from torchbandit.score import Points, Values
from torchbandit.spaces.arms import Arms
from torchbandit.tensors import kept

Column = Float[Tensor, "B 1"]
Flags = Bool[Tensor, "B n"]

# Losses lie this many times as far from the best reward as the rest, and are at most this share.
GAP, MOST_LOST = 2.0, 0.4
# If losses have places, the odds of one are (distance to a good reading / to a loss) to a power.
POWERS = (2, 4, 8, 16)
# The prior odds are even. But a far deeper gap speaks of a divergence or a penalty, so between
# these ratios the odds of chance fall in proportion.
DEEP = 20.0, 1e6
# Chance is left out of reports while it is less likely than this.
LEAST_WEIGHT = 0.2
# The rate of losses is as likely to be that of this nearest share of the rows as that of all.
LOCAL_SHARE = 1 / 3


class ChanceLosses(NamedTuple):
    # The probability of this explanation.
    weight: Column
    lost: Flags
    rows: Data
    # Of the other readings, and how far below it the losses lie: the mean and mean square.
    good: ExactPosterior
    depth: Column
    square: Column

    @staticmethod
    def of(posterior: ExactPosterior) -> "ChanceLosses | None":
        """None where no problem needs this explanation."""
        prior, hyper, targets = posterior.prior, posterior.hyper, posterior.solution.targets
        unrelated = isinstance(prior.space, Arms) and not prior.space.has_features
        if unrelated or targets.scaling is None or targets.scaling.compression is None:
            return None
        rows = posterior.rows[: targets.values.shape[1]]
        lost, gap = _losses(rows)
        if not lost.any():
            return None
        inputs = hyper.input_map(rows.inputs).detach()
        stretched = inputs / hyper.kernel.step_scale.detach()
        log_odds = _evidence([inputs, stretched], rows.present, lost)
        weight = (log_odds - (gap.clamp(*DEEP) / DEEP[0]).log()).sigmoid()
        if not (weight := kept(weight, weight > LEAST_WEIGHT, 0)).any():
            return None
        others = rows.keeping(~lost)
        good = ExactPosterior.of(prior, hyper, others, targets._replace(wild=None).of(others))
        usual = _without_cliffs(good, good.at_rows(rows)).mean * prior.sign
        depths, losses = kept(usual - rows.reward, lost, 0), lost.sum(1, True).clamp_min(1)
        depth, square = (own.sum(1, True) / losses for own in (depths, depths.square()))
        return ChanceLosses(weight, lost, rows, good, depth, square)

    def __call__(self, x: Points, context: Context, now: int) -> Prediction:
        """The expected reward, if losses come by chance."""
        good, rows = self.good.at(context, now), self.rows
        mean, std = _without_cliffs(good, good(x))
        inputs = good.hyper.input_map(good.inputs(x)).detach(), good.hyper.input_map(rows.inputs)
        each = self.lost.to(mean.dtype), rows.count
        near = in_chunks(_nearby, inputs[:1], (inputs[1].detach(), *each), rows.n)
        losses, count = (
            torch.stack([part, own.sum(1, True).expand_as(part)])
            for part, own in zip(near, each, strict=True)
        )
        # Under Jeffreys' prior.
        rate = (losses + 0.5) / (count + 1)
        doubt = rate * (self.square - rate * self.depth.square()) / (count + 2)
        variance = doubt.mean(0) + rate.var(0, correction=0) * self.depth.square()
        cost = rate.mean(0) * self.depth * good.sign
        return Prediction(mean - cost, (std.square() + variance).sqrt())


def _without_cliffs(posterior: ExactPosterior, function: Prediction) -> Prediction:
    return posterior.rewards._replace(most_stretch=torch.ones_like(function.mean)).moments(function)


def _losses(rows: Data) -> tuple[Flags, Column]:
    """The rows below the widest gap that has two or more below and most above, and its ratio."""
    reward, count = rows.reward.detach(), rows.present.sum(1, True)
    distances = kept(reward, rows.present, -torch.inf).amax(1, True) - reward
    ordered = kept(distances, rows.present, 0).sort(1, descending=True).values
    below = torch.arange(1, rows.n + 1, device=count.device)
    following = ordered.roll(-1, 1)
    ratios = kept(ordered / following, (below >= 2) & (below <= MOST_LOST * count), 0)
    ratio, place = ratios.nan_to_num(0).max(1, keepdim=True)
    return rows.present & (distances >= ordered.gather(1, place)) & (ratio > GAP), ratio


def _evidence(layouts: list[Points], present: Flags, lost: Flags) -> Column:
    """The log odds of chance, by how well each explanation foretells a row from the rest."""
    count, losses = (own.sum(1, True).double() for own in (present, lost))
    rate = (losses - lost.double() + 0.5) / count.clamp_min(1)
    by_chance = kept(rate.where(lost, 1 - rate).log(), present, 0).sum(1, True)
    rows = torch.arange(lost.shape[1], device=lost.device).expand_as(lost)
    by_place = []
    for inputs in layouts:
        (log_ratio,) = in_chunks(_sides, (inputs, rows), (inputs, present, lost), lost.shape[1])
        agreement = log_ratio.where(lost, -log_ratio)
        by_place += [kept(logsigmoid(power * agreement), present, 0).sum(1) for power in POWERS]
    either = torch.stack(by_place, 1).logsumexp(1, True) - math.log(len(by_place))
    return kept(by_chance - either, losses > 0, -torch.inf)


def _sides(x: Tensor, row: Tensor, inputs: Tensor, present: Tensor, lost: Tensor) -> list[Tensor]:
    """The log of the distance to the nearest other good reading, over that to a loss."""
    others = row.unsqueeze(2) != torch.arange(inputs.shape[1], device=row.device)
    squared = expanded_square(x, inputs).clamp_min(1e-14)
    good, bad = (
        kept(squared, others & kind.unsqueeze(1), 1e30).amin(2) for kind in (present & ~lost, lost)
    )
    return [(good / bad).log() / 2]


def _nearby(x: Tensor, inputs: Tensor, lost: Tensor, count: Tensor) -> list[Values]:
    """The losses and the readings among the rows nearest to each point."""
    present = count.unsqueeze(1) > 0
    squared = kept(expanded_square(x, inputs), present, torch.inf)
    last = (LOCAL_SHARE * present.sum(2, True)).long().expand(-1, x.shape[1], 1)
    near = squared <= squared.sort(2).values.gather(2, last)
    return [(near * own.unsqueeze(1)).sum(2) for own in (lost, count)]
