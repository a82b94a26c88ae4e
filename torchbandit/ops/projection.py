"""The nearest point of a box within linear limits, for many small problems at once."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from torchbandit.ops.solve import solve_positive

# A limit's own slack counts this many times less than a move of the same length.
SLACK_SCALE = 4.0
# Keeps Newton's system regular where limits repeat each other, or all their sides are at bounds.
DAMPING = 1e-9
FAR = 1e30


def project(
    wanted: Float[Tensor, "... k"],
    box: tuple[Float[Tensor, "... k"], Float[Tensor, "... k"]],
    rows: Float[Tensor, "... c k"],
    limits: tuple[Float[Tensor, "... c"], Float[Tensor, "... c"]],
    tolerance: Float[Tensor, " c"],
) -> Float[Tensor, "... k"]:
    """The z in `box`, with `rows @ z` in `limits`, that minimises |z - wanted|² + |slack|².

    The slack is `rows @ z` for rows of length 1 / SLACK_SCALE. As a variable of its own it turns
    every limit into an equality, and Newton's method on the dual, with exact line searches, then
    ends in a few steps. The result is in the box, but the caller must check the limits: they may
    not be met by any point. A row of zeros is ignored.
    """
    c, k = rows.shape[-2:]
    length = vector_norm(rows, 2, -1)
    scale = length.reciprocal().where(length > 0, 0)
    lower, upper = (
        torch.cat([side, (limit * scale / SLACK_SCALE).nan_to_num_(0, FAR, -FAR)], -1)
        for side, limit in zip(box, limits, strict=True)
    )
    identity = torch.eye(c, dtype=rows.dtype, device=rows.device)
    slack = (-SLACK_SCALE * identity).expand(*rows.shape[:-1], c)
    rows, tolerance = torch.cat([rows * scale.unsqueeze(-1), slack], -1), tolerance * scale
    point = pad(wanted, (0, c))
    for _ in range(2 if c == 1 else min(6 + 2 * c, 40)):
        nearest = point.clamp(lower, upper)
        residual = -(rows * nearest.unsqueeze(-2)).sum(-1)
        unmet = (residual.abs() > tolerance).any(-1, keepdim=True)
        if is_settled(unmet):
            break
        direction = residual
        if c > 1:
            hessian = (rows * (nearest == point).unsqueeze(-2)) @ rows.mT + DAMPING * identity
            direction = solve_positive(hessian.view(-1, c, c), residual.view(-1, c))
            direction = direction.view_as(residual)
        along = (direction.unsqueeze(-1) * rows).sum(-2)
        rise = (direction * residual).sum(-1, keepdim=True)
        slop = (direction.abs() * tolerance).sum(-1, keepdim=True) / (2 * c)
        step = _line_search(point, along, lower, upper, rise, slop)
        point = torch.addcmul(point, step, along).where(unmet, point)
    return point[..., :k].clamp(*box)


def is_settled(unmet: Bool[Tensor, "..."]) -> bool:
    """Whether a loop that leaves finished points alone may end. To ask a GPU would stall it."""
    return unmet.is_cpu and not unmet.any()


def _line_search(
    point: Tensor, along: Tensor, lower: Tensor, upper: Tensor, rise: Tensor, slop: Tensor
) -> Float[Tensor, "... 1"]:
    """The step by which `along · clamp(point + step · along)` rises so much, or as far as it can.

    That is piecewise linear: each side adds along² to its slope while it is between its bounds.
    """
    weight = along.square()
    moves = (weight > 1e-22 * weight.amax(-1, keepdim=True)) & (upper > lower)
    first, second = (((side - point) / along).where(moves, 0) for side in (lower, upper))
    kinks = torch.cat([first.minimum(second), first.maximum(second)], -1).clamp_(0, FAR)
    kinks, order = kinks.sort(dim=-1, stable=True)
    slope = torch.cat([weight * moves, -weight * moves], -1).gather(-1, order).cumsum(-1)[..., :-1]
    gains = slope.clamp_min_(0) * kinks.diff()
    risen = gains.cumsum(-1)
    # Without the slop, a rounding error could carry the step along a flat piece to the next kink.
    piece = (risen[..., :-1] < rise - slop).sum(-1, keepdim=True)
    left = rise - pad(risen, (1, 0)).gather(-1, piece)
    start, end = kinks.gather(-1, piece), kinks.gather(-1, piece + 1)
    return (start + (left / slope.gather(-1, piece)).nan_to_num_(0)).clamp_(start, end)
