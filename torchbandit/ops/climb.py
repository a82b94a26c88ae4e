"""Projected gradient ascent from many starts, each with its own step size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vector_norm

from torchbandit.tensors import take

# The first move has a set length, in units of step_scale, so that the score's units do not matter.
FIRST_MOVE = 0.3
# The most that a step size grows at once. Where the score is nearly linear it would be unbounded.
GROWTH = 4
# Moves may pass a bound by this share, so that rounding leaves no point just short of it.
OVERSHOOT = 1e-14

# The values at some moves from the starts and, if asked for, their gradient by the moves.
Surface = Callable[[Float[Tensor, "B m d"], bool], tuple[Float[Tensor, "B m *one"], Any]]


class Region(NamedTuple):
    """Bounds, and the length that counts as one unit of a move in each direction (0 holds it)."""

    lower: Float[Tensor, " d"]
    upper: Float[Tensor, " d"]
    step_scale: Float[Tensor, "B 1 d"]

    @staticmethod
    def of(upper: Float[Tensor, " d"], step_scale: Float[Tensor, "B 1 d"]) -> "Region":
        return Region(torch.zeros_like(upper), upper, step_scale)

    def moved(self, x: Float[Tensor, "B m d"], move: Tensor) -> Float[Tensor, "B m d"]:
        return torch.addcmul(x, move, self.step_scale).clamp_(self.lower, self.upper)


def ascend(
    surface: Surface, x: Float[Tensor, "B m d"], region: Region, steps: int
) -> tuple[Float[Tensor, "B m d"], Float[Tensor, "B m"]]:
    """The best point that each start meets in `steps` calls of `surface`, and its value.

    A step size is the last move's length over the change that it made in the gradient, which is the
    geometric mean of Barzilai and Borwein's two. A step may go downhill, and that is what lets this
    method cross narrow ridges quickly.
    """
    unit = region.step_scale.clamp_min(1e-100).mul_(1 - OVERSHOOT)
    least, most = (region.lower - x).div_(unit), (region.upper - x).div_(unit)
    moves = [torch.zeros_like(x)]
    value, gradient = surface(moves[0], True)
    values = [value]
    step = FIRST_MOVE / vector_norm(gradient, 2, -1, True).clamp_min_(1e-100)
    for left in range(steps - 2, -1, -1):
        moves.append(torch.addcmul(moves[-1], gradient, step).clamp_(least, most))
        last_gradient = gradient
        value, gradient = surface(moves[-1], left > 0)
        values.append(value)
        if left:
            length = vector_norm(moves[-1] - moves[-2], 2, -1, True)
            change = vector_norm(gradient - last_gradient, 2, -1, True)
            # fmin passes over the 0/0 of a start that has stopped.
            step = torch.fmin(length.div_(change), torch.add(step, step, alpha=GROWTH - 1))
    best, when = torch.stack(values, 2).nan_to_num_(-torch.inf).view(-1, steps).max(1, True)
    move = take(torch.stack(moves, 2).flatten(0, 1), when)
    return region.moved(x, move.view(x.shape)), best.view(x.shape[:2])
