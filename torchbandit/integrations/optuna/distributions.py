"""Optuna's distributions as parameters. Values are in Optuna's internal form, which is ours."""

import math
from collections.abc import Sequence
from typing import Any

from optuna.distributions import CategoricalDistribution, IntDistribution

from torchbandit.spaces.parameters import MOST_OPTIONS, Choice, Int, Parameter, Real, When

Distribution = Any


def is_category(kind: Distribution) -> bool:
    return isinstance(kind, CategoricalDistribution)


def is_modelled(kind: Distribution) -> bool:
    if is_category(kind):
        return 1 < len(kind.choices) <= MOST_OPTIONS
    size = max(abs(kind.low), abs(kind.high))
    if isinstance(kind, IntDistribution):
        return not kind.single() and size <= 2**53
    return not kind.single() and math.isfinite(kind.high - kind.low)


def to_parameter(kind: Distribution, when: When = None) -> Parameter:
    if is_category(kind):
        return Choice(range(len(kind.choices)), when=when)
    if isinstance(kind, IntDistribution):
        return Int(kind.low, kind.high, kind.log, kind.step, when)
    # A step too fine to tell apart is left to `nearest`.
    is_coarse = (kind.step or 0) > 1e-9 * max(abs(kind.low), abs(kind.high))
    return Real(kind.low, kind.high, kind.log, kind.step if is_coarse else None, when)


def hull(kinds: Sequence[Distribution]) -> Distribution:
    """The last one, widened to cover them all."""
    last = kinds[-1]
    if is_category(last):
        return last
    low, high = min(kind.low for kind in kinds), max(kind.high for kind in kinds)
    if len({kind.step for kind in kinds}) > 1 or (last.step and (high - low) % last.step):
        return type(last)(low, high, log=last.log)
    return type(last)(low, high, log=last.log, step=last.step)


def middle(kind: Distribution) -> float:
    if is_category(kind):
        return 0
    value = math.sqrt(kind.low) * math.sqrt(kind.high) if kind.log else kind.low / 2 + kind.high / 2
    return nearest(kind, value)


def nearest(kind: Distribution, value: float) -> float:
    """The value itself, if the distribution has it."""
    if is_category(kind) or kind._contains(value):
        return value
    if kind.step:
        value = kind.low + round((value - kind.low) / kind.step) * kind.step
    return min(max(value, kind.low), kind.high)
