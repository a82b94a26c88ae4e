"""An A/B test's running sums, now and at earlier times, in memory that does not grow."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.identify import evidence
from torchbandit.identify.tally import Bounds, Tally, check_counts, in_unit_range
from torchbandit.tensors import CPU, DOUBLE

# A variant's sums. Those from TOTAL on are of values scaled to [0, 1], and need bounds.
VISITORS, CONVERSIONS, TOTAL, SQUARES, PAYOFF = range(5)
# The most earlier times that are kept.
HISTORY = 128

Sums = Float[Tensor, "M sums"]


@dataclass(frozen=True)
class Totals:
    """`history` ends with the sums now. Without `bounds`, each value is 0 or 1."""

    bounds: Bounds | None
    history: tuple[Sums, ...]

    @staticmethod
    def empty(variants: int, bounds: Bounds | None) -> "Totals":
        sums = TOTAL if bounds is None else PAYOFF + 2 * evidence.TILTS
        return Totals(bounds, (torch.zeros(variants, sums, dtype=DOUBLE, device=CPU),))

    @property
    def now(self) -> Sums:
        return self.history[-1]

    def of_values(self, variant: Int[Tensor, " n"], values: Float[Tensor, " n"]) -> Sums:
        """The sums of visitors who each saw a variant and had a value."""
        ones, new = torch.ones_like(values), torch.zeros_like(self.now)
        if self.bounds is None:
            check_counts(values, ones)
            return new.index_add(0, variant, torch.stack([ones, values], 1))
        unit = in_unit_range(values, self.bounds)
        moments = torch.stack([ones, (values != 0).double(), unit, unit.square()], 1)
        payoff = evidence.log_payoff(unit, variant, len(new)).flatten(1)
        return torch.cat([new[:, :PAYOFF].index_add(0, variant, moments), payoff], 1)

    def plus(self, new: Sums) -> "Totals":
        """The history keeps the last sums in each of up to `HISTORY` equal spans of visitors."""
        history, before, added = self.history, _visitors(self.now), _visitors(new)
        width = span(before + added)
        if width != span(before):
            history = tuple({_visitors(sums) // width: sums for sums in history}.values())
        if (before + added) // width == before // width:
            history = history[:-1]
        return Totals(self.bounds, (*history, self.now + new))

    def tally(self, sums: Float[Tensor, "*B M sums"]) -> Tally:
        count = sums[..., VISITORS]
        if self.bounds is None:
            return Tally.of_counts(sums[..., CONVERSIONS], count)
        (low, high), unit = self.bounds, sums[..., TOTAL] / count.clamp_min(1)
        scatter = (sums[..., SQUARES] - unit * sums[..., TOTAL]).clamp_min(0) * (high - low) ** 2
        payoff = sums[..., PAYOFF:].unflatten(-1, (2, -1))
        return Tally(count, low + (high - low) * unit, scatter, False, self.bounds, payoff)


def span(visitors: int) -> int:
    """A power of two, so that wider spans are unions of narrower ones."""
    return 2 ** (visitors // HISTORY).bit_length()


def _visitors(sums: Sums) -> int:
    return int(sums[:, VISITORS].sum())
