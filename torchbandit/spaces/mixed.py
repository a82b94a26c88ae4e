"""Named parameters of mixed kinds."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from jaxtyping import Int as Integer
from torch import Tensor

from torchbandit.spaces.base import Actions, Domain, Encoding
from torchbandit.spaces.named import by_name
from torchbandit.spaces.parameters import Choice, Int, Parameter, Real
from torchbandit.spaces.scales import Scales
from torchbandit.tensors import CPU, DOUBLE

# Scoring this many actions costs about as much as one gradient search.
LARGEST_GRID = 2048


class Space(Domain):
    """`Space(lr=Real(1e-5, 1, log=True), depth=Int(1, 8), act=Choice(["relu", "gelu"]))`

    As a tensor, an action lists its values in this order, with a position for each `Choice`.
    """

    def __init__(self, /, **parameters: Parameter) -> None:
        if not parameters:
            raise ValueError("a Space needs at least one parameter")
        for name, parameter in parameters.items():
            if not isinstance(parameter, Real | Choice):
                raise TypeError(f"{name} must be a Real, an Int or a Choice, not {parameter!r}")
        self.parameters = parameters
        self.names = list(parameters)
        self._widths = [parameter.features for parameter in parameters.values()]
        owners = [parameter for parameter in parameters.values() for _ in range(parameter.features)]
        upper = _vector([type(owner) is not Real or owner.size is None for owner in owners])
        self.encoding = Encoding(
            upper * 0,
            upper * 0 + 1,
            upper,
            groups=[group for group, width in enumerate(self._widths) for _ in range(width)],
            categorical=[isinstance(owner, Choice) for owner in owners],
        )
        # Gradients may steer ordered features, but only continuous ones can stay where they land.
        self.ordered = _vector([isinstance(owner, Real) for owner in owners])
        self.continuous = _vector([owner.size is None for owner in owners])
        sizes = [parameter.size for parameter in parameters.values()]
        self.size = math.prod(size or 0 for size in sizes) or None
        if self.size is not None and self.size <= LARGEST_GRID:
            levels = [_vector(parameter.levels()) for parameter in parameters.values()]
            self.grid = self.encode(torch.cartesian_prod(*levels).view(self.size, -1))

    def encode(self, x: Float[Tensor, "... dimension"]) -> Float[Tensor, "... d"]:
        unit = self._scales(x.device).unit(x)
        if not self.encoding.categories:
            return unit
        owner, option, _ = self.cached("features", x.device, self._features)
        unit = unit[..., owner]
        return unit.where(option < 0, unit == option)

    def decode(self, actions: Actions) -> Float[Tensor, "... dimension"]:
        x, scales = actions.x, self._scales(actions.x.device)
        if not self.encoding.categories:
            return scales.value(x)
        value = scales.value(x[..., self.cached("features", x.device, self._features)[2]])
        for own in self.encoding.categories:
            value[..., self.encoding.groups[own.start]] = x[..., own].argmax(-1)
        return value

    def snap(self, x: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        """The features of the action that would really be played."""
        if not any(parameter.size for parameter in self.parameters.values()):
            return x
        continuous = self.cached("is continuous", x.device, self.continuous.bool)
        return x.where(continuous, self.encode(self.decode(Actions(x))))

    def neighbours(self, x: Float[Tensor, "B m d"]) -> Float[Tensor, "B m moves d"]:
        """Each point, then the point with one `Int` a step away or one `Choice` changed."""
        scales = self._scales(x.device)
        value = self.decode(Actions(x))
        near = torch.stack([value - scales.step, value + scales.step], 2)
        near = self.encode(near.clamp(scales.low, scales.high)).flatten(2)
        sources = [x, near, torch.zeros_like(x[..., :1]), torch.ones_like(x[..., :1])]
        return torch.cat(sources, 2)[..., self.cached("moves", x.device, self._moves)]

    def read(self, x: Any) -> Float[Tensor, "... m dimension"]:
        if (columns := by_name(x, self.names)) is not None:
            x = np.transpose([self._numbers(name, columns[name]) for name in self.names])
        points = super().read(x)
        values, scales = points.detach(), self._scales(points.device)
        inside = (values == values.clamp(scales.low, scales.high)) | torch.tensor(
            [isinstance(kind, Real) for kind in self.parameters.values()], device=points.device
        )
        valid = inside & scales.unit(values).isfinite() & ~(scales.whole & (values.frac() != 0))
        for *place, column in (~valid).nonzero()[:1].tolist():
            name, value = self.names[column], values[*place, column].item()
            raise ValueError(f"{name} = {value} is not a value of {self.parameters[name]}")
        return points

    def identify(self, x: Any) -> tuple[Float[Tensor, "... m dimension"], Actions]:
        points, actions = super().identify(x)
        if self.grid is None:
            return points, actions
        return points, Actions(actions.x, self._rows(points))

    def params(self, x: list[float], arm: int | None) -> dict[str, Any]:
        named = zip(self.parameters.items(), x, strict=True)
        return {name: parameter.to_python(value) for (name, parameter), value in named}

    def columns(self, x: np.ndarray, arm: np.ndarray | None) -> dict[str, Any]:
        import pandas as pd

        columns = {}
        for (name, kind), values in zip(self.parameters.items(), x.T.tolist(), strict=True):
            # Among other options, pandas would make NaN of None, and floats of whole numbers.
            mixed = isinstance(kind, Choice) and len(set(map(type, kind.options))) > 1
            columns[name] = pd.Series(map(kind.to_python, values), dtype=object if mixed else None)
        return columns

    def _numbers(self, name: str, values: Any) -> list[float]:
        try:
            return list(map(self.parameters[name].from_python, values))
        except ValueError as error:
            raise ValueError(f"{name} = {error}") from None

    def _scales(self, device: torch.device) -> Scales:
        return self.cached("scales", device, partial(Scales.of, self.parameters.values()))

    def _features(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each feature's parameter and its option, or else -1; each parameter's first feature."""
        owner = _vector(self.encoding.groups).long()
        first = torch.searchsorted(owner, owner.unique())
        option = torch.arange(len(owner), device=CPU) - first[owner]
        return owner, option.where(_vector(self.encoding.categorical) > 0, -1), first

    def _moves(self) -> Integer[Tensor, "moves d"]:
        """Where each neighbour's features are among those of x, a step down, a step up, 0 and 1."""
        d, start = self.encoding.features, 0
        moves = [torch.arange(d, device=CPU)[None]]
        for kind, width in zip(self.parameters.values(), self._widths, strict=True):
            if isinstance(kind, Choice):
                moves.append(moves[0].repeat(width, 1))
                moves[-1][:, start : start + width] = 3 * d + torch.eye(width, device=CPU).long()
            elif isinstance(kind, Int):
                moves.append(moves[0].repeat(2, 1))
                moves[-1][:, start] = _vector([d + start, 2 * d + start])
            start += width
        return torch.cat(moves)

    def _rows(self, points: Float[Tensor, "... dimension"]) -> Integer[Tensor, "..."]:
        row = torch.zeros_like(points[..., 0], dtype=torch.int64)
        for (name, parameter), value in zip(
            self.parameters.items(), points.unbind(-1), strict=True
        ):
            levels = _vector(parameter.levels()).to(value.device)
            if not (known := torch.isin(value, levels)).all():
                raise ValueError(f"{name} = {value[~known][0]} is not a value of {parameter}")
            row = row * len(levels) + torch.searchsorted(levels, value.contiguous())
        return row

    def __repr__(self) -> str:
        return f"Space({', '.join(f'{name}={kind}' for name, kind in self.parameters.items())})"


def _vector(values: list[Any]) -> Float[Tensor, " n"]:
    return torch.tensor(values, dtype=DOUBLE, device=CPU)
