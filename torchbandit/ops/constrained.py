"""Gradient ascent along nonlinear limits, by a quadratic programme at each step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vector_norm

from torchbandit.ops.climb import FIRST_MOVE, GROWTH, Region
from torchbandit.ops.projected import Projection, projected
from torchbandit.tensors import take

Points = Float[Tensor, "B m d"]
Values = Float[Tensor, "B m"]

# The largest multiplier, which is the slope that a penalty needs at a limit to outweigh any gain.
STEEPNESS = 1000.0
# A side that is at a bound counts this much, since a larger multiplier may free it.
HELD = 0.02
# In units of step_scale, as far as a linearised limit is trusted.
LONGEST_MOVE = 0.7
NEWTON_STEPS = 2
# The length of the move by which a projection is differentiated.
NUDGE = 1e-4

# From a wanted move and the normals: the nearest possible move, and what it follows of each normal.
Bounded = Callable[[Points, Tensor], tuple[Points, Tensor]]


class Slopes(NamedTuple):
    """An objective with its `gradient`, and c constraints that hold where `slack` is 0 or more."""

    value: Values
    gradient: Points
    slack: Float[Tensor, "B c m"]
    normals: Float[Tensor, "B c m d"]


def ascend_within(
    slopes: Callable[[Points], Slopes],
    merit: Callable[[Points], Values],
    penalty: Callable[[Tensor], Values],
    x: Points,
    region: Region,
    steps: int,
    inside: float,
    project: Projection | None = None,
) -> tuple[Points, Values]:
    """The point of highest `merit` that each start meets, and that merit.

    The merit is the objective less the `penalty` of the slack.

    Each move maximises gradient · move - |move|² / (2 · size) within the bounds, and `inside` the
    linearised limits. The size is Barzilai and Borwein's, for the Lagrangian. The last move only
    returns to the limits. With `project`, the space's linear limits take the place of the bounds.
    """
    scale = region.step_scale
    unit = scale.clamp_min(1e-100)
    points, values, slacks = [x], [], []
    size = multipliers = move = ascent = None
    for left in range(steps - 1, 0, -1):
        value, gradient, slack, normals = slopes(x)
        values.append(value)
        slacks.append(slack)
        gradient, normals = gradient * scale, (normals * scale.unsqueeze(1)).transpose(1, 2)
        if size is None or multipliers is None or ascent is None:
            size = FIRST_MOVE / vector_norm(gradient, 2, -1, True).clamp_min_(1e-6)
            multipliers = torch.zeros_like(slack.mT)
        else:
            change = vector_norm(_pushed(gradient, multipliers, normals) - ascent, 2, -1, True)
            size = torch.fmin(vector_norm(move, 2, -1, True).div_(change), GROWTH * size)
            size = size.clamp_(1e-9, 1e6)
        if left == 1:
            gradient, multipliers = gradient * 0, multipliers * 0
        least, most = (region.lower - x).div_(unit), (region.upper - x).div_(unit)
        bounded: Bounded = partial(_in_box, least, most)
        if project is not None:
            bounded = partial(_in_polytope, project, region, x)
        # In between, the last move's multipliers are nearly right.
        for _ in range(NEWTON_STEPS if left in (1, steps - 1) or slack.shape[1] > 1 else 1):
            multipliers = _improved(
                multipliers, gradient, slack.mT - inside, normals, size, bounded
            )
        ascent = _pushed(gradient, multipliers, normals)
        if project is None:
            move = (ascent * size).clamp_(least, most).nan_to_num_(0.0)
        else:
            move = (projected(project, region, x, (ascent * size).nan_to_num_(0.0)) - x) / unit
        move *= (LONGEST_MOVE / vector_norm(move, 2, -1, True)).clamp_max_(1)
        x = region.moved(x, move) if project is None else projected(project, region, x, move)
        points.append(x)
    earlier = torch.stack(values, 2) - penalty(torch.stack(slacks, 3))
    merits = torch.cat([earlier, merit(x).unsqueeze(2)], 2)
    best, when = merits.nan_to_num_(-torch.inf).view(-1, steps).max(1, True)
    return take(torch.stack(points, 2).flatten(0, 1), when).view(x.shape), best.view(x.shape[:2])


def _pushed(
    gradient: Points, multipliers: Float[Tensor, "B m c"], normals: Float[Tensor, "B m c d"]
) -> Points:
    return (multipliers.unsqueeze(-1) * normals).sum(2).add_(gradient)


def _in_box(least: Points, most: Points, wanted: Points, normals: Tensor) -> tuple[Points, Tensor]:
    move = wanted.clamp(least, most)
    return move, normals * (move == wanted).to(move.dtype).clamp_min_(HELD).unsqueeze(2)


def _in_polytope(
    project: Projection, region: Region, x: Points, wanted: Points, normals: Tensor
) -> tuple[Points, Tensor]:
    """A projection is piecewise linear, so a difference gives its derivative exactly."""
    nudge = NUDGE / vector_norm(normals, 2, -1, True).clamp_min_(1e-100)
    each = wanted.unsqueeze(2) + torch.nn.functional.pad(normals * nudge, (0, 0, 1, 0))
    own, x = region._replace(step_scale=region.step_scale.unsqueeze(2)), x.unsqueeze(2)
    moves = (projected(project, own, x.expand_as(each), each) - x) / own.step_scale.clamp_min(
        1e-100
    )
    return moves[:, :, 0], ((moves[:, :, 1:] - moves[:, :, :1]) / nudge).lerp_(normals, HELD)


def _improved(
    multipliers: Float[Tensor, "B m c"],
    gradient: Points,
    slack: Float[Tensor, "B m c"],
    normals: Float[Tensor, "B m c d"],
    size: Float[Tensor, "B m 1"],
    bounded: Bounded,
) -> Float[Tensor, "B m c"]:
    """After a semismooth Newton step on the programme's dual."""
    wanted = _pushed(gradient, multipliers, normals).mul_(size)
    move, followed = bounded(wanted, normals)
    residual = (normals * move.unsqueeze(2)).sum(-1).add_(slack)
    moving = followed * size.unsqueeze(2)
    own = (moving * normals).sum(-1).add_(1e-30)
    change = residual / own
    if slack.shape[-1] > 1:
        # A limit whose multiplier would fall to 0 on its own is let go, and the rest solved.
        active = multipliers > change
        curvature = (moving @ normals.mT) * active.unsqueeze(-1)
        curvature.diagonal(dim1=-2, dim2=-1).copy_(own * (1 + 1e-4))
        right = residual.where(active, multipliers * own * (1 + 1e-4))
        change = torch.linalg.solve_ex(curvature, right).result
    return (multipliers - change).nan_to_num_(0.0).clamp_(0, STEEPNESS)
