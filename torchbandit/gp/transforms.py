"""From rewards to the standardised targets that a learning model sees, and back."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchbandit.data import Data
from torchbandit.tensors import kept

# A gap this many times the range of the rewards above it is a cliff, as when a run diverges.
# Up to three readings below it are accidents, and are left out. Any more are a pattern, and count.
LONE_GAP, CLIFF_GAP, MOST_ACCIDENTS = 1e2, 5e3, 3
# The warp starts to act this many times (best - median) below the median. As a run converges that
# distance shrinks, which magnifies the summit, down to a share of the whole range. Magnifying hides
# other summits, so without a heavy tail to tame, that share is far larger.
WIDTH, LEAST_WIDTH, EVEN_WIDTH = 2.0, 3e-3, 0.6
# The warp is on while the noise variance of a standardised reward is under this.
QUIET = 0.1


class Scaling(NamedTuple):
    """target = (warp(reward - median) - shift) / scale, with each field `[B, 1]`.

    warp(u) = u above 0, and -width · log(1 - u / width) below it in problems that are `warped`,
    with u raised to `bottom` first.
    Single readings below `floor` are left out. Rewards that have not `varied` teach nothing.
    """

    median: Tensor
    width: Tensor
    warped: Tensor
    # -1 / width where warped, and otherwise 0.
    rate: Tensor
    bottom: Tensor
    shift: Tensor
    scale: Tensor
    floor: Tensor
    varied: Tensor
    # The third worst reward's distance from the best, as a share of the worst one's. It is near 1
    # where bad actions are all about as bad, and near 0 under a heavy tail.
    evenness: Tensor

    def apply(self, reward: Float[Tensor, "B m"]) -> Float[Tensor, "B m"]:
        return (
            _warp(reward - self.median, self.width, self.rate, self.bottom) - self.shift
        ) / self.scale

    def invert(self, target: Float[Tensor, "B m"], lowest: Tensor) -> tuple[Tensor, Tensor]:
        """The reward, and its derivative by the target.

        Below the `lowest` target the exponential would turn mild doubt into absurd rewards, so
        there it gives way smoothly to a logarithm.
        """
        linear = target * self.scale + self.shift
        depth, seen = (
            (value * self.rate).relu() for value in (linear, lowest * self.scale + self.shift)
        )
        beyond, growth = (depth - seen).clamp_min(0), depth.minimum(seen).exp()
        reward = linear.where(depth == 0, self.width * (1 - growth * (1 + beyond.log1p())))
        return reward + self.median, self.scale * growth / (1 + beyond)


class Targets(NamedTuple):
    """Values are 0 in rows that are not `counted`. A model that does not learn has no scaling."""

    values: Float[Tensor, "B n"]
    counted: Bool[Tensor, "B n"]
    scaling: Scaling | None

    @property
    def lowest(self) -> Float[Tensor, "B 1"]:
        return self.values.amin(1, keepdim=True)


def targets_of(rows: Data, scaling: Scaling | None) -> Targets:
    if scaling is None:
        return Targets(rows.reward, rows.present, None)
    counted = _counted(rows, scaling.floor)
    return Targets(kept(scaling.apply(rows.reward), counted, 0), counted, scaling)


@dataclass(frozen=True)
class Standardize:
    """Subtract the mean of all readings, and divide by their sample standard deviation."""

    can_warp: ClassVar[bool] = False

    def __call__(self, rows: Data, warped: Bool[Tensor, "B 1"]) -> Targets:
        # Measuring from one of the readings keeps equal ones equal.
        origin = rows.reward.gather(1, rows.count.argmax(1, keepdim=True))
        offset, count = rows.reward - origin, rows.count.sum(1, keepdim=True)
        shift = (rows.count * offset).sum(1, keepdim=True) / count.clamp_min(1)
        within = rows.squares * rows.count / rows.weight.clamp_min(1e-300)
        squares = (within + rows.count * (offset - shift).square()).sum(1, keepdim=True)
        varied = squares > 0
        scale = kept(squares / (count - 1).clamp_min(1), varied, 1).sqrt()
        zero, one = torch.zeros_like(scale), torch.ones_like(scale)
        never = zero - torch.inf
        scaling = Scaling(origin, one, zero > 0, zero, never, shift, scale, never, varied, one)
        return Targets((offset - shift) / scale * rows.present, rows.present, scaling)


@dataclass(frozen=True)
class Warp(Standardize):
    """Compress the rewards below the median while noise is small, then centre and scale them.

    Args:
        outliers: Whether up to three readings that lie hugely below all others are left out.
        cliffs: Whether any more such readings count as one range below the worst of the rest.
    """

    outliers: bool = True
    cliffs: bool = True
    can_warp = True

    def __call__(self, rows: Data, warped: Bool[Tensor, "B 1"]) -> Targets:
        return _warped(rows, warped, self)


def _warped(rows: Data, warped: Bool[Tensor, "B 1"], options: Warp) -> Targets:
    last = rows.present.sum(1, keepdim=True).sub_(1).clamp_min_(0)
    ranked = kept(rows.reward, rows.present, torch.inf).sort(1).values.nan_to_num(posinf=0.0)
    middle = last >> 1
    median, best = ranked.gather(1, middle), ranked.gather(1, last)
    ranges, lead = best - ranked, best - median
    floor, span = _cliffs(ranked, ranges, middle)
    floor = floor if options.outliers else torch.full_like(floor, -torch.inf)
    span = span if options.cliffs else ranges[:, :1]
    counted = _counted(rows, floor)

    evenness = (ranges.gather(1, middle.clamp_max(2)) / span.clamp_min(1e-300)).clamp_max(1)
    least = (evenness**4 * EVEN_WIDTH).clamp_min(LEAST_WIDTH)
    width = torch.maximum(lead * WIDTH, span * least)
    warped = warped & (width > 0)
    width = kept(width, warped, 1)
    rate = warped / -width
    # A smooth function cannot fall off a cliff, so the warp stops one range below its edge.
    bottom = kept(torch.add(lead, span, alpha=-2), warped & (ranges[:, :1] > span), -torch.inf)
    values = _warp((rows.reward - median) * counted, width, rate, bottom)
    count = counted.sum(1, keepdim=True).clamp_min_(1)
    shift = values.sum(1, keepdim=True) / count
    values = (values - shift) * counted
    variance = (values * values).sum(1, keepdim=True) / count
    if rows.any_merged:
        repeats, squares = rows.replicates
        variance = variance + squares / repeats.clamp_min(1)
    varied = variance > 0
    scale = kept(variance, varied, 1).sqrt()
    scaling = Scaling(median, width, warped, rate, bottom, shift, scale, floor, varied, evenness)
    return Targets(values / scale, counted, scaling)


def _cliffs(
    ranked: Float[Tensor, "B n"], ranges: Float[Tensor, "B n"], middle: Int[Tensor, "B 1"]
) -> tuple[Float[Tensor, "B 1"], Float[Tensor, "B 1"]]:
    """The level below which readings are accidents, and the range of those above every cliff."""
    n = ranked.shape[1]
    place, gaps, few = (part[:n] for part in _gaps(1 << n.bit_length(), ranked.device))
    # Below each reading of the lower half, the level at which a cliff would start. The lowest
    # reading counts as being above one, whose level awaits later accidents.
    levels = torch.addcmul(ranked, ranges, gaps, value=-1)
    below = torch.nn.functional.pad(ranked, (1, -1), value=-torch.inf)
    cliff = (below < levels) & (place <= middle) & (ranges > 0)
    floor = kept(levels, cliff & few, -torch.inf).amax(1, keepdim=True).detach()
    return floor, kept(ranges, cliff, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0.0)


def _counted(rows: Data, floor: Tensor) -> Bool[Tensor, "B n"]:
    # A reading below the floor needs a replicate; any other needs only to be there.
    return rows.count > (rows.reward < floor)


def _warp(centred: Tensor, width: Tensor, rate: Tensor, bottom: Tensor) -> Tensor:
    centred = centred.maximum(bottom)
    depth = (centred * rate).relu()
    return torch.addcmul(centred, width, depth - depth.log1p())


@cache
def _gaps(n: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each place from the lowest up: itself, its cliff's gap, and whether few lie below it."""
    with torch.inference_mode(False):
        place = torch.arange(n, device=device)
        gaps = torch.full_like(place, CLIFF_GAP, dtype=torch.float64).masked_fill(
            place < 2, LONE_GAP
        )
        return place, gaps, place <= MOST_ACCIDENTS
