"""Linear constraints as tensors, over the k parameters that they name and in the user's units."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from torchbandit.ops.projection import is_settled, project
from torchbandit.spaces.scales import Scales

Point = Float[Tensor, "... k"]
Active = Bool[Tensor, "... k"]

# As shares of a sum's largest terms: how far inside an inequality a projection aims, so that the
# user's own arithmetic agrees; when a projection is done; and by how much a sum may be off.
MARGIN, CONVERGED, TOLERANCE = 4e-15, 1e-14, 1e-12
# Within this share of its range from a bound, a value is put on it.
AT_BOUND = 1e-13


class Polytope(NamedTuple):
    """least <= matrix @ value <= most, with an inactive parameter as 0."""

    # Where the parameters are among all, and among the features.
    columns: Int[Tensor, " k"]
    features: Int[Tensor, " k"]
    scales: Scales
    matrix: Float[Tensor, "c k"]
    least: Float[Tensor, " c"]
    most: Float[Tensor, " c"]
    magnitude: Float[Tensor, " c"]
    any_stepped: bool
    any_continuous: bool

    @staticmethod
    def of(
        matrix: Float[Tensor, "c dimension"],
        bounds: Sequence[tuple[float, float]],
        scales: Scales,
        first_features: Int[Tensor, " dimension"],
    ) -> "Polytope":
        columns = matrix.any(0).nonzero().flatten()
        scales = Scales(*(None if part is None else part[columns] for part in scales))  # type: ignore[arg-type]
        matrix, (least, most) = matrix[:, columns], matrix.new_tensor(bounds).T
        magnitude = matrix.abs() @ scales.low.abs().maximum(scales.high.abs())
        kinds = bool(scales.stepped.any()), not scales.stepped.all()
        features = first_features[columns]
        return Polytope(columns, features, scales, matrix, least, most, magnitude, *kinds)

    def slack(self, value: Point, active: Active) -> tuple[Tensor, Tensor]:
        """The least and the most `[..., c]` by which each sum may change."""
        sums = (value * active) @ self.matrix.T
        void = active.to(value.dtype) @ self.matrix.abs().T == 0
        return (self.least - sums).masked_fill_(void, -torch.inf), (self.most - sums).masked_fill_(
            void, torch.inf
        )

    def holds(self, value: Point, active: Active) -> Bool[Tensor, "... c"]:
        below, above = self.slack(value, active)
        return below.maximum(-above) <= TOLERANCE * self.magnitude

    def moved(self, value: Point, active: Active, move: Point, unit: Point) -> Point:
        """The nearest to `value + move · unit`, measured in units. A unit of 0 holds a side."""
        scales, unit = self.scales, unit * active
        below, above = self.slack(value, active)
        margin = (MARGIN * self.magnitude).minimum((self.most - self.least) / 2)
        box = [((side - value) / unit).where(unit > 0, 0) for side in (scales.low, scales.high)]
        rows, limits = self.matrix * unit.unsqueeze(-2), (below + margin, above - margin)
        move = project(move, (box[0], box[1]), rows, limits, CONVERGED * self.magnitude)
        value = torch.addcmul(value, move, unit)
        near = AT_BOUND * (scales.high - scales.low).minimum(scales.slope(value))
        value = scales.high.where(value >= scales.high - near, value)
        return scales.low.where(value <= scales.low + near, value)

    def repaired(self, value: Point, active: Active) -> Point:
        """A playable point near one that is within the bounds. The caller must check it."""
        scales, still = self.scales, torch.zeros_like(value)
        unit = scales.slope(value)
        value = self.moved(value, active, still, unit)
        if not self.any_stepped:
            return value
        value = self._rounded(value, active)
        return (
            self.moved(value, active, still, unit * ~scales.stepped)
            if self.any_continuous
            else value
        )

    def _rounded(self, relaxed: Point, active: Active) -> Point:
        """Round, then take single steps until the continuous sides can make up for the rest.

        Each is the step that leaves the least violation, and of equals the one nearest `relaxed`.
        No step is ever taken back, which is what finds 5 - 2 - 2 where a sum is off by 1.
        """
        scales, k = self.scales, relaxed.shape[-1]
        value, stepped = scales.rounded(relaxed), scales.stepped & active
        below, above = self.slack(value, active)
        if self.any_continuous:
            free, rising, falling = active & ~stepped, self.matrix.relu().T, (-self.matrix).relu().T
            down, up = (value - scales.low) * free, (scales.high - value) * free
            below, above = (
                below - up @ rising - down @ falling,
                above + down @ rising + up @ falling,
            )
        effects = (self.matrix * scales.step).T
        size = effects.abs().amax(0).maximum(TOLERANCE * self.magnitude).clamp_min(1e-300)
        tolerance = TOLERANCE * self.magnitude / 2
        below, above = (
            ((below - tolerance) / size).unsqueeze(-2),
            ((above + tolerance) / size).unsqueeze(-2),
        )
        effects = torch.cat([effects, -effects]) / size
        # For each step up and then each step down: how many fit, and how far it strays.
        step = scales.step.where(scales.stepped, 1)
        room = torch.cat([(scales.high - value) / step, (value - scales.low) / step], -1).round()
        room *= torch.cat([stepped, stepped], -1)
        offset = (value - relaxed) / step
        offset, taken = torch.cat([offset, -offset], -1), torch.zeros_like(room)
        change = torch.zeros_like(below)
        for _ in range(k // 2 + 8):
            unmet = ((change < below) | (change > above)).any(-1)
            if is_settled(unmet):
                break
            after = change + effects
            cost = (below - after).maximum(after - above).relu_().sum(-1) + 1e-3 * (offset + taken)
            barred = (taken >= room) | (taken.roll(k, -1) > 0)
            cost, best = cost.masked_fill_(barred, torch.inf).min(-1, keepdim=True)
            taken = taken + torch.zeros_like(taken).scatter_(-1, best, 1) * (
                unmet & cost.isfinite()
            )
            change = (taken @ effects).unsqueeze(-2)
        return scales.rounded(value + (taken[..., :k] - taken[..., k:]) * scales.step)

    def walked(self, value: Point, direction: Point, share: Float[Tensor, "... 1"]) -> Point:
        """A step of hit-and-run: this share of the way along the chord through `value`.

        Stepped sides reach half a step past their bounds, so that rounding favours no level.
        """
        scales = self.scales
        slop = 1e-9 * torch.cat([scales.high - scales.low, self.magnitude])
        reach = slop + pad(scales.step / 2, (0, len(self.matrix)))
        place, speed = (torch.cat([own, own @ self.matrix.T], -1) for own in (value, direction))
        first = (torch.cat([scales.low, self.least]) - reach - place) / speed
        second = (torch.cat([scales.high, self.most]) + reach - place) / speed
        back = first.minimum(second).nan_to_num_(-torch.inf).amax(-1, keepdim=True)
        forth = first.maximum(second).nan_to_num_(torch.inf).amin(-1, keepdim=True)
        # Only rounding errors make a direction so short that the chord has no end.
        return torch.addcmul(value, back.clamp(-1e3, 0).lerp(forth.clamp(0, 1e3), share), direction)
