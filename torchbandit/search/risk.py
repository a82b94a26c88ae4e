"""Keeps the search away from where trials have failed."""

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.ops.median import nanmedian
from torchbandit.ops.profiles import expanded_square
from torchbandit.score import Points, Score, Values


class Risk:
    """-log(1 - p), where p is the failed share of past trials weighted by distance⁻⁴.

    That is p while p is small. Where all has failed, it still falls with the distance.

    Failures stay out of the GP, where a made-up reward would bend the fit around it. Here a failure
    by chance bars less and less as successes close in, and a failing region stays barred.

    Args:
        unit: The width of each action feature that counts as far.
        optimism: The share is lowered by √(optimism / trials nearby), as in a confidence bound.
            Nothing can close in on an arm, so this is what gives it another try.
    """

    def __init__(
        self,
        successes: Data,
        failures: Data,
        unit: float,
        optimism: float,
    ) -> None:
        counts, features = successes.count, failures.x.shape[-1]
        failed = torch.cat([counts * 0, failures.count], 1)
        self._counts = torch.stack([failed, torch.cat([counts, failures.count], 1)], -1)
        self._optimism = optimism
        tried = torch.cat([successes.x, failures.x], 1) - 0.5
        # Distance counts most in the features that are to blame, so that a rate which diverges
        # is avoided whatever the other parameters are.
        separation = _separation(tried, self._counts)
        blame = separation + 0.1
        self._scale = (blame / blame.mean(-1, keepdim=True)).sqrt() / unit
        # Failures that no feature explains may be chance, and then avoiding them only does harm.
        self._severity = (50 * separation.amax(-1)).clamp(2, 16)
        self._points = tried * self._scale
        # One imagined success at a typical distance leaves unexplored regions open.
        self._doubt = (features / 6) ** -2

    def __call__(self, x: Points) -> Values:
        squared = expanded_square((x - 0.5) * self._scale, self._points)
        weights = (squared.clamp_min(0) + 1e-12) ** -2
        failed, tried = torch.bmm(weights, self._counts).unbind(-1)
        success = ((tried - failed).clamp_min(0) + self._doubt) / (tried + self._doubt)
        if not self._optimism:
            return -success.log()
        nearest = (weights * (self._counts[:, None, :, 1] > 0)).amax(-1)
        bonus = (self._optimism * nearest / tried.clamp_min(1e-300)).sqrt()
        return -(success + bonus).clamp_max(1).log()

    def price(self, values: Values) -> Float[Tensor, "B 1"]:
        """Enough, in this score's units, to drop the best candidate below most of the others."""
        values = values.double().where(values.isfinite(), torch.nan)
        best = values.nan_to_num(-torch.inf).amax(1, keepdim=True)
        spread = (best - nanmedian(values)).nan_to_num(0, 0, 0)
        return self._severity * spread.where(spread > 0, 1)


def _separation(
    x: Float[Tensor, "B n d"], counts: Float[Tensor, "B n 2"]
) -> Float[Tensor, "B 1 d"]:
    """Fisher's ratio for each feature: how well it tells failures from successes."""
    failed, tried = counts.unbind(-1)
    each = torch.stack([failed, tried - failed], 1)
    shares = each / each.sum(2, keepdim=True).clamp_min(1)
    means = torch.bmm(shares, x)
    spread = (torch.bmm(shares, x.square()) - means.square()).sum(1, keepdim=True)
    return means.diff(dim=1).square() / (spread + 0.05) * each.any(2).all(1)[:, None, None]


class Cautious(Score):
    """A score less the expected price of failure."""

    def __init__(self, score: Score, risk: Risk, price: Float[Tensor, "B 1"]) -> None:
        self._score = score
        self._penalty = Score(lambda x: risk(x) * price)

    def __call__(self, x: Points) -> Values:
        return self._score(x) - self._penalty(x)

    def with_gradient(self, x: Points) -> tuple[Values, Points]:
        value, gradient = self._score.with_gradient(x)
        penalty, push = self._penalty.with_gradient(x)
        return value - penalty, gradient - push
