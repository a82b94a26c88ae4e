"""A/B tests on conversions."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import betainc

from torchbandit.identify.allocation import shares
from torchbandit.identify.stopping import StoppingRule
from torchbandit.identify.tally import Tally
from torchbandit.streams import Stream
from torchbandit.tensors import CPU, as_double

MOST_ARMS = 200
# Posteriors are integrated over at least this many standard deviations on either side of each,
# with at least this many points to a standard deviation.
SPAN, DENSITY = 12, 20


class ABTest:
    """Which of some named variants converts best. Look at it as often as you like.

    Args:
        names: Two or more, such as texts or group numbers.
        error: The most that the chance may be of ever naming a wrong winner.
        tolerance: A difference in conversion rate that is too small to matter, such as 0.002 for
            0.2 percentage points. Without one, a test of equal variants goes on for ever.
        seed: For `ask`.
    """

    def __init__(
        self,
        names: Iterable[Hashable] = ("A", "B"),
        error: float = 0.05,
        tolerance: float = 0.0,
        seed: int = 0,
    ) -> None:
        labels = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
        if not 2 <= len(set(labels)) == len(labels) <= MOST_ARMS:
            raise ValueError(
                f"a test needs 2 to {MOST_ARMS} different names, such as ['A', 'B'], not {names!r}"
            )
        if tolerance >= 1:
            raise ValueError(f"tolerance is a difference of rates, below 1, not {tolerance!r}")
        self.names, self.rule = labels, StoppingRule(error, tolerance)
        self.conversions, self.visitors = dict.fromkeys(labels, 0), dict.fromkeys(labels, 0)
        # NumPy's generator would repeat the numbers of a user's simulation that has the same seed.
        self._stream = Stream.seeded(seed, range(1)).child("variants")

    def observe(self, name: Hashable, conversions: Any, visitors: Any) -> None:
        """Add new visitors, and how many of them converted, to a variant's totals.

        Both are numbers, or both are lists of equal length, such as one entry for each day.
        """
        if name not in self.visitors:
            raise ValueError(f"there is no variant named {name!r}; the names are {self.names}")
        converted = as_double(conversions, "conversions", CPU).flatten()
        seen = Tally.of_counts(converted, as_double(visitors, "visitors", CPU).flatten()).count
        self.conversions[name] += int(converted.sum())
        self.visitors[name] += int(seen.sum())

    def tell(self, name: Hashable, converted: Any) -> None:
        """Add one visitor who converted (1) or did not (0), or a list of them."""
        outcomes = as_double(converted, "converted", CPU)
        self.observe(name, outcomes, outcomes.new_ones(outcomes.shape))

    def ask(self) -> Hashable:
        """The variant to show the next visitor, drawn from `shares`."""
        self._stream = self._stream.child("next")
        edges = np.cumsum(list(self.shares.values()))[:-1]
        return self.names[edges.searchsorted(self._stream.uniform().item())]

    @property
    def shares(self) -> dict[Hashable, float]:
        """The split of the next visitors that ends the test soonest. Any other is as valid."""
        return self._named(shares(self._tally(), self.rule.tolerance).numpy())

    @property
    def winner(self) -> Hashable | None:
        """None until the evidence is enough."""
        stop, arm = self.rule.check(self._tally())
        return self.names[arm] if stop else None

    @property
    def done(self) -> bool:
        return self.winner is not None

    @property
    def probability_best(self) -> dict[Hashable, float]:
        """Under uniform priors on the rates. A threshold on it is no stopping rule: see `done`."""
        return self._named(self._beliefs()[0])

    @property
    def expected_loss(self) -> dict[Hashable, float]:
        """The conversion rate that settling on each variant now gives up, on average."""
        return self._named(self._beliefs()[1])

    def summary(self) -> str:
        """The state of the test in plain words."""
        chances, losses = self._beliefs()
        winner, tolerance, likeliest = self.winner, self.rule.tolerance, int(chances.argmax())
        if winner is not None:
            claim = "It converts best"
            if tolerance:
                claim = f"No other variant beats it by more than {_points(tolerance)}"
            verdict = (
                f"Stop and choose {winner}. {claim}. However often you have looked, this test "
                f"names a wrong winner at most {100 * self.rule.error:g}% of the time."
            )
        elif unseen := [str(name) for name, seen in self.visitors.items() if not seen]:
            verdict = f"Keep going: there are no visitors yet for {', '.join(unseen)}."
        else:
            verdict = (
                f"Keep going: there is no winner yet. {self.names[likeliest]} looks best, and "
                f"choosing it now would give up {_points(losses[likeliest])} on average."
            )
        lines = [verdict]
        for name, chance in zip(self.names, chances, strict=True):
            converted, seen = self.conversions[name], self.visitors[name]
            line = f"  {name}: {converted:,} of {seen:,} converted"
            if all(self.visitors.values()):
                line += f" ({converted / seen:.2%}); chance of being the best {_chance(chance)}"
            lines.append(line)
        return "\n".join(lines)

    __repr__ = summary

    def _tally(self) -> Tally:
        return Tally.of_counts(self._listed(self.conversions), self._listed(self.visitors))

    def _beliefs(self) -> tuple[Float[np.ndarray, " M"], Float[np.ndarray, " M"]]:
        """With G = Π F the distribution of the best rate: ∫ G / Fₐ dFₐ, and ∫ (Fₐ - G) dx."""
        ones = self._listed(self.conversions)[:, None] + 1
        zeros = self._listed(self.visitors)[:, None] + 2 - ones
        mean = ones / (ones + zeros)
        std = np.sqrt(mean * (1 - mean) / (ones + zeros + 1))
        # Steps that are powers of two let variants share their points.
        step, reach = 2 ** np.floor(np.log2(std / DENSITY)), 2 * SPAN * DENSITY
        grid = np.unique((step * (np.round(mean / step) + np.arange(-reach, reach))).clip(0, 1))
        below = betainc(ones, zeros, grid).clip(1e-300)
        all_below = below.prod(0)
        chances = np.trapezoid(all_below / below, below)
        return chances / chances.sum(), np.trapezoid(below - all_below, grid)

    def _listed(self, counts: Mapping[Hashable, int]) -> Float[np.ndarray, " M"]:
        return np.array([counts[name] for name in self.names], dtype=float)

    def _named(self, values: Float[np.ndarray, " M"]) -> dict[Hashable, float]:
        return dict(zip(self.names, values.tolist(), strict=True))


def _points(difference: float) -> str:
    return f"{100 * difference:.3g} percentage points"


def _chance(probability: float) -> str:
    if probability > 0.999:
        return "over 99.9%"
    return "under 0.1%" if probability < 0.001 else f"{probability:.1%}"
