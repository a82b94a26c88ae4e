"""A study's measures where the environment has outcomes. All follow from the true values."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchbandit.data import is_reward
from torchbandit.envs.landmarks import objective_signs, scoring
from torchbandit.outcomes.goals import Outcomes
from torchbandit.tensors import kept

# Up to this many corners, a volume is quicker than weeding them out.
FEW_CORNERS = 32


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
    before: Mapping[str, Tensor] | None = None,
) -> tuple[Float[Tensor, "B n"], dict[str, Tensor]]:
    """That of the feasible points up to each one, and the `before` of the points that follow.

    Its fronts are measured from the reference, with higher better, and padded with zeros.
    """
    import moocore

    heights = outcomes.gains(values) - (reference * objective_signs(outcomes)).unsqueeze(1)
    heights = kept(heights, scoring(outcomes, values).unsqueeze(-1), 0.0)
    before = before or {"front": heights[:, :0], "volume": heights.new_zeros(len(heights), 1)}
    added, fronts = np.zeros(heights.shape[:2]), []
    volume = moocore.Hypervolume(ref=np.zeros(heights.shape[2]), maximise=True)
    for points, front, row in zip(heights.numpy(), before["front"].numpy(), added, strict=True):
        front, waiting = front[(front > 0).all(1)], np.flatnonzero((points > 0).all(1))
        for point in front:
            waiting = waiting[(points[waiting] > point).any(1)]
        # Only a point that no earlier one dominates adds anything: its box, less what is covered.
        while len(waiting):
            point = points[waiting[0]]
            covered = _outermost(np.minimum(front, point), point)
            row[waiting[0]] = max(point.prod() - (volume(covered) if len(covered) else 0), 0)
            front = np.concatenate([front[(front > point).any(1)], point[None]])
            waiting = waiting[(points[waiting] > point).any(1)]
        fronts.append(torch.from_numpy(front))
    curves = torch.from_numpy(np.hstack([before["volume"].numpy(), added]).cumsum(1)[:, 1:])
    return curves, {"front": pad_sequence(fronts, True), "volume": curves[:, -1:].clone()}


def _outermost(corners: Float[np.ndarray, "f p"], point: Float[np.ndarray, " p"]) -> np.ndarray:
    """Of many corners within a point's box, few matter, and a volume costs their number squared."""
    if len(corners) <= FEW_CORNERS:
        return corners
    # A corner that reaches the point in all objectives but one hides those lower in that one.
    short = corners < point
    floor = np.where(short & (short.sum(1, keepdims=True) == 1), corners, 0).max(0)
    return corners[(corners >= floor).all(1)]
