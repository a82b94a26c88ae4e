"""Rounds suggestions to digits that can be set by hand."""

import math
from collections.abc import Iterator

import numpy as np

from torchbandit.campaigns.results import Setting
from torchbandit.spaces.constraints import Linear
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import Real

# The last digit is at most this share of the range and, on a log scale, the third of the value.
RESOLUTION = 1 / 200
MOST_EXTRA_DIGITS = 8
# By how many last digits a value may move to keep a sum.
MOST_MOVES = 10


def roundings(setting: Setting, space: Space) -> Iterator[Setting]:
    """Points of the space near `setting`, with ever more digits."""
    free = {
        name: kind
        for name, kind in space.parameters.items()
        if name in setting and isinstance(kind, Real) and kind.size is None
    }
    digits = {name: _decimals(kind, setting[name]) for name, kind in free.items()}
    sums = [own for own in space.constraints if isinstance(own, Linear)]
    for extra in range(MOST_EXTRA_DIGITS + 1):
        places = {name: own + extra for name, own in digits.items()}
        rounded = setting | {
            name: min(max(round(setting[name], places[name]), kind.low), kind.high) + 0.0
            for name, kind in free.items()
        }
        if sums and free and space.why_not(rounded):
            rounded = _balanced(rounded, free, places, sums)
        if not space.why_not(rounded):
            yield rounded


def _decimals(kind: Real, value: float) -> int:
    unit = min((kind.high - kind.low) * RESOLUTION, value / 100 if kind.log else math.inf)
    return -math.floor(math.log10(unit))


def _balanced(
    setting: Setting, free: dict[str, Real], places: dict[str, int], sums: list[Linear]
) -> Setting:
    """With the fewest changes of last digits that restore the sums, if any do."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    unit = np.array([10.0 ** -places[name] for name in free])
    room = np.array(
        [[kind.high - setting[name], setting[name] - kind.low] for name, kind in free.items()]
    )
    room = np.floor(room.T / unit + 1e-6).clip(0, MOST_MOVES)
    # A part at its bound, such as an ingredient that is left out, moves last.
    cost = np.where(room.min(0) == 0, MOST_MOVES, 1)
    constraints = []
    for own in sums:
        total = sum(weight * setting.get(name, 0) for name, weight in own.coefficients.items())
        moves = unit * [own.coefficients.get(name, 0) for name in free]
        if scale := np.abs(moves).max():
            low, high = ((limit - total) / scale for limit in own.bounds)
            constraints.append(LinearConstraint(np.r_[moves, -moves] / scale, low, high))
    found = milp(
        np.tile(cost, 2),
        constraints=constraints,
        integrality=1,
        bounds=Bounds(0, room.ravel()),
        options={"node_limit": 1000},
    )
    if found.x is None:
        return setting
    up, down = found.x.round().reshape(2, -1)
    return setting | {
        name: round(setting[name] + float(move), places[name]) + 0.0
        for name, move in zip(free, (up - down) * unit, strict=True)
        if move
    }
