"""What an environment with outcomes is measured against, from its values at many actions."""

from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.data import is_reward
from torchbandit.outcomes.goals import Objective, Outcomes
from torchbandit.outcomes.pareto import beyond_nadir, hypervolume
from torchbandit.tensors import kept

# The penalty and an inferred reference lie beyond the worst value by this share of the range.
MARGIN = 0.1
# A sample misses the corners. There a plane in d dimensions is up to √(3d) standard deviations from
# its mean, and a bowl √(5d). The penalty lies at least this many times √d from it.
DEVIATIONS = 3.0


class Landmarks(NamedTuple):
    """In the user's units, with one row where all problems are alike."""

    # The best feasible value, or with several objectives the hypervolume of the feasible front.
    optimum: Float[Tensor, " #B"]
    # What the first objective counts as in a round that is not feasible.
    penalty: Float[Tensor, " #B"]
    reference: Float[Tensor, "#B p"]


def find_landmarks(
    outcomes: Outcomes,
    values: Float[Tensor, "#B m k"],
    sampled: int,
    optimum: float | None = None,
    reachable: Tensor | bool = True,
) -> Landmarks:
    """On the CPU. Only `reachable` actions count towards the optimum that is found.

    The values are of a sample in so many dimensions or, if `sampled` is 0, of every action.
    """
    gains, signs = outcomes.gains(values), objective_signs(outcomes)
    gains = kept(gains, is_reward(gains), torch.nan)
    counts = scoring(outcomes, values) & reachable
    beyond = _beyond(gains, sampled, None if optimum is None or len(signs) > 1 else optimum * signs)
    if len(signs) == 1:
        best = kept(gains[..., 0], counts, -torch.inf).amax(1)
        return Landmarks(kept(best, counts.any(1), torch.nan) * signs, beyond[:, 0] * signs, beyond)
    front = _fronts(gains, counts)
    inferred, stated = beyond_nadir(gains, front, MARGIN), stated_reference(outcomes) * signs
    corner = stated.where(stated.isfinite(), inferred.where(front.any(1, keepdim=True), beyond))
    volumes = [hypervolume(gains[row, front[row]], corner[row]) for row in range(len(gains))]
    return Landmarks(gains.new_tensor(volumes), beyond[:, 0] * signs[0], corner * signs)


def scoring(outcomes: Outcomes, values: Float[Tensor, "... k"]) -> Bool[Tensor, "..."]:
    """Whether every outcome has a value and every limit holds."""
    return is_reward(values).all(-1) & (outcomes.violation(values) == 0)


def objective_signs(outcomes: Outcomes) -> Float[Tensor, " p"]:
    return _row([outcomes.signs[place] for place in outcomes.objectives])


def stated_reference(outcomes: Outcomes) -> Float[Tensor, " p"]:
    """NaN where an objective has none."""
    goals = [goal for goal in outcomes.goals.values() if isinstance(goal, Objective)]
    return _row([torch.nan if goal.reference is None else goal.reference for goal in goals])


def _beyond(
    gains: Float[Tensor, "B m p"], sampled: int, best: Float[Tensor, " p"] | None
) -> Float[Tensor, "B p"]:
    """Worse than any action, also than one that the sample lacks. NaN if every action failed."""
    lowest, highest = gains.nan_to_num(torch.inf).amin(1), gains.nan_to_num(-torch.inf).amax(1)
    lowest = lowest if best is None else lowest.minimum(best)
    beyond = lowest - kept(MARGIN * (highest - lowest), highest > lowest, 1.0)
    mean = gains.nanmean(1)
    deviation = (gains - mean.unsqueeze(1)).square().nanmean(1).sqrt()
    return beyond.minimum(mean - DEVIATIONS * sampled**0.5 * deviation)


def _row(numbers: list[float] | list[int]) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.float64))


def _fronts(gains: Float[Tensor, "B m p"], valid: Bool[Tensor, "B m"]) -> Bool[Tensor, "B m"]:
    """By sorting, since comparing all pairs of a million actions would never end."""
    import moocore

    front = valid.numpy().copy()
    for row, points in zip(front, gains.numpy(), strict=True):
        if row.any():
            row[row.copy()] = moocore.is_nondominated(points[row], maximise=True)
    return torch.from_numpy(front)
