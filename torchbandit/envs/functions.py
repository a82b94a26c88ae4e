"""Calls a user's function of points, in whatever way it was written."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.outcomes.goals import Outcomes
from torchbandit.tensors import as_double

# What a user's function may want. Each is a copy, since it may work in place.
FORMS: tuple[Callable[[Tensor], Any], ...] = (
    Tensor.clone,
    Tensor.float,
    lambda x: x.cpu().clone(),
    lambda x: x.cpu().float(),
    lambda x: x.cpu().numpy().copy(),
)
# A function is first tried on this many points, together and in two groups of unlike sizes.
PROBES, FIRST_GROUP = 5, 2
# Two samples of this size from one distribution lie wholly apart by a chance of 3e-9.
REPEATS = 16
REMEDY = "Write x[..., 0] for x[0] and sum over axis -1, or pass vectorized=False"


class Adapted:
    """Calls a function with the first of `FORMS` that it accepts, and keeps to that one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._forms: Sequence[int] = range(len(FORMS))

    def __call__(self, *inputs: Tensor) -> Any:
        errors: list[Exception] = []
        for form in self._forms:
            try:
                values = self.function(*map(FORMS[form], inputs))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, AttributeError, ValueError) as error:
                errors.append(error)
            else:
                self._forms = (form,)
                # Their tracebacks form a cycle with this frame, which would hold the whole shard.
                errors.clear()
                return values
        raise errors[0]


class Pointwise:
    """A function of one point, as a function `[..., d] -> [...]`. It runs on the CPU.

    With `outcomes`, both give a dict.
    """

    def __init__(self, function: Callable[..., Any], outcomes: Outcomes | None = None) -> None:
        self.function, self._outcomes = function, outcomes

    def __call__(self, *inputs: Any) -> Any:
        parts, call = [as_double(part, "x") for part in inputs], Adapted(self.function)
        rows = zip(*(part.cpu().reshape(-1, part.shape[-1]) for part in parts), strict=True)
        shape, device, outcomes = parts[0].shape[:-1], parts[0].device, self._outcomes
        if outcomes is None:
            return as_double([_one_number(call(*row)) for row in rows], "f(x)", device).view(shape)
        each = [list(map(_one_number, outcomes.ordered(call(*row), "f(x)"))) for row in rows]
        values = as_double(each, "f(x)", device).view(*shape, len(outcomes))
        return dict(zip(outcomes.names, values.unbind(-1), strict=True))


def _one_number(value: Any) -> float:
    _refuse_dict(value)
    if value is None or (values := as_double(value, "the value of a point")).numel() != 1:
        raise ValueError(f"with vectorized=False a point must give one number, not {value!r}")
    return values.item()


def _refuse_dict(value: Any) -> None:
    if isinstance(value, dict):
        raise TypeError(
            f"f gave a dict of {list(value)}, so the environment needs outcomes= with a goal for "
            "each, such as tb.Maximize() or tb.AtMost(80)"
        )


class Batched:
    """A function `[m, d], ... -> [m]`, once `probes` have shown that it keeps rows apart."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        column: bool = True,
        constant: bool = False,
        outcomes: Outcomes | None = None,
    ) -> None:
        """It may give a `column` `[m, 1]`, or one `constant` for all points.

        With `outcomes` it gives a dict of those, which becomes `[m, k]`.
        """
        self.name, self._column, self._outcomes = name, column, outcomes
        self._constant = constant or outcomes is not None
        self._checked = isinstance(function, Pointwise)
        self._call = function if self._checked else Adapted(function)
        self._precision = 1e-5

    def __call__(self, inputs: Sequence[Tensor], probes: Callable[[], Sequence[Tensor]]) -> Tensor:
        if not self._checked:
            try:
                self._check(probes())
            except IndexError as error:
                raise ValueError(f"{self.name} gets many points at once. {REMEDY}") from error
            self._checked = True
        return self._values(inputs)

    def _values(self, inputs: Sequence[Tensor]) -> Float[Tensor, "m *k"]:
        x, given = inputs[0], self._call(*inputs)
        if self._outcomes is None:
            return self._one_each(given, x, self.name)
        each = zip(self._outcomes.ordered(given, "f(x)"), self._outcomes.names, strict=True)
        return torch.stack([self._one_each(own, x, f"f, for {name!r},") for own, name in each], 1)

    def _one_each(self, given: Any, x: Tensor, name: str) -> Float[Tensor, " m"]:
        _refuse_dict(given)
        if self._constant and isinstance(given, int | float):
            return x.new_full((len(x),), given, dtype=torch.float64)
        if isinstance(given, Tensor) and given.is_floating_point():
            self._precision = max(self._precision, 8 * torch.finfo(given.dtype).eps)
        values = as_double(given, f"{self.name}(x)", x.device)
        if not values.dim() and (len(x) == 1 or self._constant):
            return values.expand(len(x))
        if values.shape != (len(x),) and not (self._column and values.shape == (len(x), 1)):
            raise ValueError(
                f"{name} must map points of shape {list(x.shape)} to values of shape "
                f"{[len(x)]}, but it gave {list(values.shape)}. {REMEDY}"
            )
        return values.reshape(len(x))

    def _check(self, probes: Sequence[Tensor]) -> None:
        """A random function's values differ too, so only a gap that never closes is a fault."""
        groups = [[part[:FIRST_GROUP] for part in probes], [part[FIRST_GROUP:] for part in probes]]
        samples, overlap = [], np.zeros((PROBES, len(self._outcomes or "1")), bool)
        for _ in range(REPEATS):
            pair = torch.cat([self._values(inputs) for inputs in (probes, *groups)])
            samples.append(pair.numpy(force=True).reshape(2, PROBES, -1))
            values = np.array(samples)
            valid = np.abs(values) < 1e150
            rounding = [self._rounding(own[np.abs(own) < 1e150]) for own in values.T]
            values = np.where(valid, values, 1e200)
            overlap |= values.min(0).max(0) - values.max(0).min(0) <= rounding
            if overlap.all():
                return
        raise ValueError(
            f"{self.name} gets many points at once, and its value at one changed with the "
            f"others, as by a sum or len(x) over all of them. {REMEDY}"
        )

    def _rounding(self, values: np.ndarray) -> float:
        return 1e-3 * np.ptp(values) + self._precision * np.abs(values).max() if values.size else 0
