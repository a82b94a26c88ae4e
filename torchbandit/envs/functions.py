"""Calls a user's function of points, in whatever way it was written."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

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
    """A function of one point, as a function `[..., d] -> [...]`. It runs on the CPU."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *inputs: Any) -> Float[Tensor, "..."]:
        parts, call = [as_double(part, "x") for part in inputs], Adapted(self.function)
        rows = zip(*(part.cpu().reshape(-1, part.shape[-1]) for part in parts), strict=True)
        values = [_one_number(call(*row)) for row in rows]
        return as_double(values, "f(x)", parts[0].device).view(parts[0].shape[:-1])


def _one_number(value: Any) -> float:
    if value is None or (values := as_double(value, "the value of a point")).numel() != 1:
        raise ValueError(f"with vectorized=False a point must give one number, not {value!r}")
    return values.item()


class Batched:
    """A function `[m, d], ... -> [m]`, once `probes` have shown that it keeps rows apart."""

    def __init__(
        self, function: Callable[..., Any], name: str, column: bool = True, constant: bool = False
    ) -> None:
        """It may give a `column` `[m, 1]`, or one `constant` for all points."""
        self.name, self._column, self._constant = name, column, constant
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

    def _values(self, inputs: Sequence[Tensor]) -> Float[Tensor, " m"]:
        x, given = inputs[0], self._call(*inputs)
        if isinstance(given, Tensor) and given.is_floating_point():
            self._precision = max(self._precision, 8 * torch.finfo(given.dtype).eps)
        values = as_double(given, f"{self.name}(x)", x.device)
        if not values.dim() and (len(x) == 1 or self._constant):
            return values.expand(len(x))
        if values.shape != (len(x),) and not (self._column and values.shape == (len(x), 1)):
            raise ValueError(
                f"{self.name} must map points of shape {list(x.shape)} to values of shape "
                f"{[len(x)]}, but it gave {list(values.shape)}. {REMEDY}"
            )
        return values.reshape(len(x))

    def _check(self, probes: Sequence[Tensor]) -> None:
        """A random function's values differ too, so only a gap that never closes is a fault."""
        groups = [[part[:FIRST_GROUP] for part in probes], [part[FIRST_GROUP:] for part in probes]]
        samples, overlap = [], np.zeros(PROBES, bool)
        for _ in range(REPEATS):
            pair = torch.cat([self._values(inputs) for inputs in (probes, *groups)])
            samples.append(pair.numpy(force=True).reshape(2, PROBES))
            values = np.array(samples)
            valid = np.abs(values) < 1e150
            finite = values[valid] if valid.any() else np.zeros(1)
            rounding = 1e-3 * np.ptp(finite) + self._precision * np.abs(finite).max()
            values = np.where(valid, values, 1e200)
            overlap |= values.min(0).max(0) - values.max(0).min(0) <= rounding
            if overlap.all():
                return
        raise ValueError(
            f"{self.name} gets many points at once, and its value at one changed with the "
            f"others, as by a sum or len(x) over all of them. {REMEDY}"
        )
