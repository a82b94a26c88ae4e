"""A study's measures where the environment has outcomes. All follow from the true values."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import is_reward
from torchbandit.envs.landmarks import objective_signs, scoring
from torchbandit.outcomes.goals import Outcomes
from torchbandit.tensors import kept


def by_outcome(column: str, values: Tensor, outcomes: Outcomes | None) -> dict[str, Tensor]:
    """Values `[..., k]` as the columns `column.NAME`. Without outcomes they are one column."""
    if outcomes is None:
        return {column: values}
    names = (f"{column}.{name}" for name in outcomes.names)
    return dict(zip(names, values.unbind(-1), strict=True))


def stacked(column: str, columns: Mapping[str, Tensor], outcomes: Outcomes | None) -> Tensor:
    """The reverse of `by_outcome`."""
    if outcomes is None:
        return columns[column]
    return torch.stack([columns[f"{column}.{name}"] for name in outcomes.names], -1)


def feasible_value(
    outcomes: Outcomes, values: Float[Tensor, "B k"], penalty: Float[Tensor, " #B"]
) -> Float[Tensor, " B"]:
    """The one objective or, in a round that is not feasible, the worse of it and the `penalty`."""
    (place,) = outcomes.objectives
    own, worse = values[:, place], torch.minimum if outcomes.signs[place] > 0 else torch.maximum
    return own.where(scoring(outcomes, values), worse(own.where(is_reward(own), penalty), penalty))


def violations(outcomes: Outcomes, values: Float[Tensor, "... k"]) -> Float[Tensor, "..."]:
    """1 where a limit is broken, and otherwise 0."""
    return (outcomes.violation(values) > 0).double()


def hypervolumes(
    outcomes: Outcomes,
    values: Float[Tensor, "B n k"],
    reference: Float[Tensor, "B p"],
    before: Float[Tensor, "B f p"] | None = None,
) -> tuple[Float[Tensor, "B n"], Float[Tensor, "B f p"]]:
    """That of the feasible points up to each one, and the fronts that a later call goes on from.

    A front is measured from the reference, with higher better, and is padded with zeros.
    """
    import moocore

    heights = outcomes.gains(values) - (reference * objective_signs(outcomes)).unsqueeze(1)
    heights = kept(heights, scoring(outcomes, values).unsqueeze(-1), 0.0)
    points = (heights if before is None else torch.cat([before, heights], 1)).numpy()
    volumes, fronts = np.zeros(points.shape[:2]), []
    volume = moocore.Hypervolume(ref=np.zeros(points.shape[2]), maximise=True)
    for own, row in zip(points, volumes, strict=True):
        # Only a point that no earlier one dominates changes the volume.
        waiting, front = np.flatnonzero((own > 0).all(1)), own[:0]
        while len(waiting):
            point = own[waiting[0]]
            front = np.concatenate([front[(front > point).any(1)], point[None]])
            row[waiting[0]] = volume(front)
            waiting = waiting[(own[waiting] > point).any(1)]
        fronts.append(torch.from_numpy(front))
    curves = np.maximum.accumulate(volumes, 1)[:, points.shape[1] - values.shape[1] :]
    return torch.from_numpy(curves), torch.nn.utils.rnn.pad_sequence(fronts, batch_first=True)
