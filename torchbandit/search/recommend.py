"""The action to settle on."""

from dataclasses import replace

import torch

from torchbandit.predictions import Prediction
from torchbandit.score import Values
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions

# A recommendation that has not been tried must be about this sure to succeed.
NEGLIGIBLE_RISK = 1e-3


def recommend(round: Round) -> Actions:
    """The highest expected reward or, if that action might fail, the best that has succeeded."""
    posterior, rows = round.posterior, round.posterior.rows

    def gain(mean: Values, std: Values) -> Values:
        return posterior.in_reward_units(Prediction(mean, std)).mean * posterior.sign

    # The function's own peak is quick to find, and the expected reward's is seldom far from it.
    mean = posterior.bound(0.0)
    # The mean of an unknown rate comes from its long tail, and would favour what was never tried.
    expected = mean if posterior.models_counts else posterior.score(gain)
    # No later round will finish this climb.
    mean.patience = 3
    carefree = replace(round, failures=None)
    top = carefree.maximize(mean if posterior.arms is None else expected)
    x = torch.cat([top.x.unsqueeze(1), rows.x], 1)
    arm = None if top.arm is None else torch.cat([top.arm.unsqueeze(1), rows.arm], 1)
    # Observed points may lie outside the space.
    lower, upper = round.layout.bounds
    allowed = ((x >= lower - 1e-12) & (x <= upper + 1e-12)).all(-1)
    allowed[:, 1:] &= rows.present
    if (wild := posterior.near_wild(x)) is not None:
        allowed &= wild[0] == 0
    if round.failures is not None:
        allowed[:, :1] &= round.risk_with(optimism=0)(x[:, :1]) < NEGLIGIBLE_RISK
    best = round.pick(Actions(x, arm), expected(x).where(allowed, -torch.inf), cautious=False)
    if round.failures is None or allowed.any(1).all():
        return best
    # Nothing in the space has succeeded, so keep as clear of the failures as the search would.
    cautious, found = round.maximize(mean), allowed.any(1)
    arm = None if best.arm is None or cautious.arm is None else best.arm.where(found, cautious.arm)
    return Actions(best.x.where(found.unsqueeze(1), cautious.x), arm)
