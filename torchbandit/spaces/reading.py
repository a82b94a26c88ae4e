"""Between the points of a `Space` as users write them and as numbers."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.spaces.base import Actions
from torchbandit.spaces.named import ABSENT, by_name
from torchbandit.spaces.parameters import ROUNDING, SHARE_OF_GAP, Choice, Int, Parameter
from torchbandit.tensors import as_double

if TYPE_CHECKING:
    from torchbandit.spaces.mixed import Space

Points = Float[Tensor, "... m dimension"]


def numbers_by_name(space: "Space", x: Any) -> Any:
    """Points as numbers, with its fixed value wherever a parameter is inactive."""
    kinds = space.parameters
    optional = [name for name in kinds if kinds[name].when]
    if (columns := by_name(x, space.names, optional)) is not None:
        x = np.transpose([_numbers(name, kinds[name], columns[name]) for name in kinds])
    if not optional or (x := as_double(x, "x")).shape[-1:] != (space.dimension,):
        return x
    active = space.active(_on_levels(space, x))
    for *_, column in (active & x.isnan()).nonzero()[:1].tolist():
        name = space.names[column]
        since = f", since it is active when {kinds[name].when}" if kinds[name].when else ""
        raise ValueError(f"{name} needs a value{since}")
    return x.where(active, space.decode(Actions(space.resting(x.device))))


def checked(space: "Space", points: Points) -> Points:
    """Numbers may be off their grid or out of bounds, but must be of the parameter's kind."""
    kinds, scales = space.parameters.values(), space.scales(points.device)
    points = _on_levels(space, points)
    values = points.detach()
    listed = [isinstance(kind, Choice) and not kind.interpolates for kind in kinds]
    whole = [own or isinstance(kind, Int) for own, kind in zip(listed, kinds, strict=True)]
    is_listed, is_whole = torch.tensor([listed, whole], device=points.device)
    wrong = is_listed & (values != values.clamp(scales.low, scales.high))
    wrong |= is_whole & (values.frac() != 0) | ~scales.unit(values).isfinite()
    for *place, column in wrong.nonzero()[:1].tolist():
        name, value = space.names[column], values[*place, column].item()
        raise ValueError(f"{name} = {value} is not a value of {space.parameters[name]}")
    return points


def why_not(space: "Space", point: Any) -> str | None:
    try:
        values = space.read(point).detach().cpu().reshape(-1, space.dimension)
    except ValueError as error:
        return str(error)
    scales = space.scales(values.device)
    slop = 1e-12 * (scales.high - scales.low)
    outside = (values < scales.low - slop) | (values > scales.high + slop)
    for row, column in (outside | (values != scales.rounded(values))).nonzero()[:1].tolist():
        kind = space.parameters[name := space.names[column]]
        where = "outside" if outside[row, column] else "between the values of"
        return f"{name} = {kind.to_python(values[row, column].item())!r} is {where} {kind}"
    if (restriction := space.restriction) is not None:
        for _, place in restriction.broken(values).nonzero()[:1].tolist():
            return f"it breaks {[*restriction.linear, *restriction.forbids][place]}"
    return None


def as_columns(space: "Space", x: Float[np.ndarray, "n dimension"]) -> dict[str, Any]:
    """With NaN wherever a parameter is inactive."""
    import pandas as pd

    columns, active = {}, space.active(torch.tensor(x, device="cpu")).T.tolist()
    for (name, kind), values, is_on in zip(
        space.parameters.items(), x.T.tolist(), active, strict=True
    ):
        # Among other options, pandas would make NaN of None, and floats of whole numbers.
        types = set(map(type, kind.options)) if isinstance(kind, Choice) else set()
        mixed = len(types) > 1 or (kind.when and types - {str, float})
        cells = [
            kind.to_python(own) if on else math.nan for own, on in zip(values, is_on, strict=True)
        ]
        columns[name] = pd.Series(cells, dtype=object if mixed else None)
    return columns


def _numbers(name: str, kind: Parameter, values: Any) -> list[float]:
    def number(row: Any, value: Any) -> float:
        try:
            return math.nan if value is ABSENT else kind.from_python(value)
        except ValueError as error:
            if kind.when and _is_blank(value):
                return math.nan
            place = f", in row {row}" if len(values) > 1 else ""
            raise ValueError(f"{name} = {error}{place}") from None

    rows = values.index if hasattr(values, "iloc") else range(len(values))
    return list(map(number, rows, values))


def _is_blank(value: Any) -> bool:
    import pandas as pd

    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def _on_levels(space: "Space", points: Points) -> Points:
    """A value that only rounding parts from a level becomes that level."""
    if not space.any_discrete:
        return points
    scales, values = space.scales(points.device), points.detach()
    levels = scales.rounded(values)
    near = (ROUNDING * values.abs().maximum(scales.step)).minimum(SHARE_OF_GAP * scales.step)
    # Whole numbers are never rounded in writing.
    is_rounded = ((levels - values).abs() <= near) & (values.frac() != 0)
    return levels.where(is_rounded, points)
