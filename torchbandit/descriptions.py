"""Spaces, policies and models as JSON and arrays. Code is only named, so none is ever loaded."""

import math
import re
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

import torchbandit
from torchbandit.gp.model import GP
from torchbandit.policies.base import Policy
from torchbandit.policies.ucb import Schedule
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.spaces.box import Box
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import Choice, Real

Arrays = dict[str, np.ndarray]

# The only classes that a file can have built, and only where torchbandit defines them.
BUILDABLE = (GP, Policy, Schedule, Real)


class NotStoredError(ValueError):
    """A description names an object that its owner must supply."""


def describe(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return {kind.__name__: [describe(item) for item in value]}
    if kind is dict:
        return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
    if kind is Choice:
        return {"choice": [describe(option) for option in value.options]}
    ours = isinstance(value, BUILDABLE) and kind.__module__.startswith("torchbandit.")
    if ours and is_dataclass(value) and _class(kind.__name__) is kind:
        given = {field.name: describe(getattr(value, field.name)) for field in fields(value)}
        return {"class": kind.__name__, "fields": given}
    # Addresses and the order of a set change from one process to the next.
    text = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
    name = getattr(value, "__qualname__", None) or repr(text)
    return {"object": re.sub(r" at 0x[0-9a-fA-F]+", "", name)}


def build(description: Any) -> Any:
    match description:
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return [build(item) for item in items]
        case {"tuple": items}:
            return tuple(build(item) for item in items)
        case {"dict": pairs}:
            return {build(key): build(item) for key, item in pairs}
        case {"choice": options}:
            return Choice(build(option) for option in options)
        case {"class": name, "fields": given} if kind := _class(name):
            return kind(**{field: build(value) for field, value in given.items()})
        case {"object": name} | {"class": name}:
            raise NotStoredError(name)
    return description


def describe_space(space: Domain) -> tuple[dict[str, Any], Arrays]:
    if isinstance(space, Box):
        return {"kind": "Box", "lower": space.lower.tolist(), "upper": space.upper.tolist()}, {}
    if isinstance(space, Space):
        parameters = [[name, describe(kind)] for name, kind in space.parameters.items()]
        return {"kind": "Space", "parameters": parameters}, {}
    if not isinstance(space, Arms):
        return {"kind": type(space).__name__, "names": space.names}, {}
    description = {"kind": "Arms", "size": space.size, "names": space.labels}
    if space.frame is not None:
        columns, arrays = _describe_frame(space.frame)
        return description | {"columns": columns}, arrays
    if space.covariance is not None:
        return description, {"covariance": space.covariance.numpy()}
    return description, {"features": space.features.numpy()} if space.has_features else {}


def build_space(description: dict[str, Any], arrays: Arrays) -> Domain:
    match description:
        case {"kind": "Box", "lower": lower, "upper": upper}:
            return Box(lower, upper)
        case {"kind": "Space", "parameters": parameters}:
            return Space(**{name: build(kind) for name, kind in parameters})
        case {"kind": "Arms", "columns": columns}:
            return Arms(_build_frame(columns, arrays))
        case {"kind": "Arms", "names": names, "size": size}:
            arms = Arms(arrays.get("features", names or size))
            if "covariance" in arrays:
                # It was checked and repaired once; a second repair would move its last bits.
                arms.covariance = torch.from_numpy(arrays["covariance"])
            return arms
    raise NotStoredError(description["kind"])


def is_space(space: Domain, description: dict[str, Any], arrays: Arrays) -> bool:
    """Whether this is the space described, give or take another machine's rounding of arms."""
    own, own_arrays = describe_space(space)
    if own != description or own_arrays.keys() != arrays.keys():
        return False
    return all(
        array.shape == arrays[name].shape
        and np.allclose(array, arrays[name], rtol=0, atol=1e-13 * np.abs(array).max(0))
        for name, array in own_arrays.items()
    )


def _class(name: str) -> type | None:
    home = torchbandit if name in torchbandit.__all__ else torchbandit.schedules
    kind = getattr(home, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, BUILDABLE) else None


def _describe_frame(frame: Any) -> tuple[list[dict[str, Any]], Arrays]:
    columns, arrays = [], {}
    for place, (name, column) in enumerate(frame.items()):
        values, own = np.asarray(column), {"name": describe(name)}
        if column.dtype.name == "category":
            values = column.cat.codes.to_numpy()
            own["categories"] = describe(column.cat.categories.tolist())
        elif values.dtype.kind not in "biuf":
            values, labels = column.factorize()
            own["labels"] = describe(labels.tolist())
        columns.append(own)
        arrays[f"column.{place}"] = values
    return columns, arrays


def _build_frame(columns: list[dict[str, Any]], arrays: Arrays) -> Any:
    import pandas as pd

    data = {}
    for place, column in enumerate(columns):
        values = arrays[f"column.{place}"]
        if "categories" in column:
            values = pd.Categorical.from_codes(values, build(column["categories"]))
        elif "labels" in column:
            values = pd.Series(build(column["labels"]), dtype=object).to_numpy()[values]
        data[build(column["name"])] = values
    return pd.DataFrame(data)
