"""Calls the user's function for one trial, perhaps in another process, and reads its value."""

import math
import reprlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter, signature
from typing import Any

import numpy as np
from torch import Tensor

from torchbandit.live.trial import Trial
from torchbandit.outcomes.goals import Outcomes
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.spaces.mixed import Space

LONGEST_MESSAGE = 1000

Value = float | dict[str, float]


class TrialError(Exception):
    """Carries the function's error, which may itself not survive the trip between processes."""


class ProgramError(TrialError):
    """An error of a kind that bad code causes, and bad settings do not."""


class ReturnError(TrialError):
    """The function returned something of the wrong type."""


def require_defaults(function: Callable[..., Any], space: Domain) -> None:
    """A call that fits only some trials would pass the others off as bad settings."""
    if not (isinstance(space, Space) and space.is_conditional):
        return
    arguments = signature(function, follow_wrapped=False).parameters
    takes_any = any(own.kind is Parameter.VAR_KEYWORD for own in arguments.values())
    for name in (name for name, kind in space.parameters.items() if kind.when):
        if arguments[name].default is Parameter.empty if name in arguments else not takes_any:
            raise TypeError(
                f"{name} is passed only while it is active, so the function needs an argument "
                f"with a default, such as {name}=None"
            )


def bound(function: Callable[..., Any], trial: Trial) -> Callable[[], Any]:
    space = trial.space
    if isinstance(space, Space) or (isinstance(space, Arms) and space.frame is not None):
        return partial(function, **{str(name): value for name, value in trial.params.items()})
    if isinstance(space, Arms) and not space.has_features:
        return partial(function, trial.name if space.labels else trial.arm)
    return partial(function, trial.x)


def evaluate(call: Callable[[], Any], outcomes: Outcomes | None) -> Value:
    """Raises a `TrialError` in place of any other."""
    try:
        returned = call()
    except Exception as error:
        kind = ProgramError if _is_in_the_code(error) else TrialError
        raise kind(f"{type(error).__name__}: {error}"[:LONGEST_MESSAGE]) from error
    if outcomes is not None:
        return _by_name(returned, outcomes)
    if (number := _number(returned)) is None:
        advice = ". For several values by name, use tb.optimize" * hasattr(returned, "keys")
        raise ReturnError(f"the function must return one number, not {_shown(returned)}{advice}")
    return number


def _is_in_the_code(error: Exception) -> bool:
    if isinstance(error, TypeError):
        # With no frame of the function's own, it was the call that did not fit its signature.
        return error.__traceback__ is not None and error.__traceback__.tb_next is None
    return type(error) is NameError or isinstance(error, ImportError | SyntaxError)


def _by_name(returned: Any, outcomes: Outcomes) -> dict[str, float]:
    number = None if hasattr(returned, "keys") else _number(returned)
    if number is not None and (math.isnan(number) or len(outcomes) == 1):
        return dict.fromkeys(outcomes.names, number)
    if not hasattr(returned, "keys"):
        raise ReturnError(
            f"the function must return a dict of the outcomes {outcomes.names}, "
            f"not {_shown(returned)}"
        )
    try:
        ordered = outcomes.ordered(returned, "the function's result")
    except ValueError as error:
        raise ReturnError(str(error)) from None
    values = {}
    for name, own in zip(outcomes.names, ordered, strict=True):
        if (number := _number(own)) is None:
            raise ReturnError(f"the outcome {name!r} must be one number, not {_shown(own)}")
        values[name] = number
    return values


def _number(value: Any) -> float | None:
    """Out of any container that holds just one."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, list | tuple):
            return _number(value[0]) if len(value) == 1 else None
        if np.ma.is_masked(value) and value.size == 1:
            return math.nan
        if isinstance(value, Tensor):
            item = value.item() if value.numel() == 1 else None
        else:
            item = np.asarray(value).item()
        if not isinstance(item, str | bytes | None):
            return float(item)
    return None


def _shown(value: Any) -> str:
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
