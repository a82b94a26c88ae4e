"""The action to settle on."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool
from torch import Tensor

from torchbandit.data import Data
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
    actions = with_rows([top.as_row()], rows)
    allowed = may_recommend(round, actions)
    if (wild := posterior.near_wild(actions.x)) is not None:
        allowed &= wild[0] == 0
    best = round.pick(actions, expected(actions.x).where(allowed, -torch.inf), cautious=False)
    if round.failures is None or allowed.any(1).all():
        return best
    # Nothing in the space has succeeded, so keep as clear of the failures as the search would.
    cautious, found = round.maximize(mean), allowed.any(1)
    arm = None if best.arm is None or cautious.arm is None else best.arm.where(found, cautious.arm)
    return Actions(best.x.where(found.unsqueeze(1), cautious.x), arm)


def with_rows(untried: Sequence[Actions], rows: Data) -> Actions:
    """These actions `[B, m]`, and then the observed ones."""
    x, arms = torch.cat([*(own.x for own in untried), rows.x], 1), [own.arm for own in untried]
    return Actions(x, None if arms[0] is None else torch.cat([*arms, rows.arm], 1))  # type: ignore[list-item]


def in_space(round: Round, actions: Actions, rows: Data) -> Bool[Tensor, "B m"]:
    """For the result of `with_rows`. A row may be empty, or lie outside the space."""
    allowed = round.space.contains(actions.x)
    allowed[:, -rows.n :] &= rows.present
    return allowed


def may_recommend(round: Round, actions: Actions) -> Bool[Tensor, "B m"]:
    """Those in the space that have succeeded, or are all but sure to."""
    rows = round.posterior.rows
    allowed, untried = in_space(round, actions, rows), actions.x.shape[1] - rows.n
    if round.failures is not None and untried:
        risk = round.risk_with(optimism=0)(actions.x[:, :untried])
        allowed[:, :untried] &= risk < NEGLIGIBLE_RISK
    return allowed
