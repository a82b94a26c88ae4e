"""Hyperparameters by name, after their constraints, to and from the engine's raw vector."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import Interval
from torch import Tensor

from torchbandit.gp.modules import constraint_of
from torchbandit.gp.parameters import Vector
from torchbandit.gp.process import Prior
from torchbandit.tensors import as_double


class _Entry(NamedTuple):
    path: str
    raw: Tensor
    constraint: Interval | None


def _entry(root: torch.nn.Module, path: str) -> _Entry:
    return _Entry(path, root.get_parameter(path), constraint_of(root, path))


def _constrained(entry: _Entry, raw: Tensor) -> Tensor:
    return raw if entry.constraint is None else entry.constraint.transform(raw)


def _entries(prior: Prior) -> dict[str, _Entry]:
    """Without a constant mean, which each posterior solves for exactly."""
    return {
        name: _entry(prior.modules, path)
        for name, path in prior.parameters.paths.items()
        if prior.constant is None or not path.startswith("mean_module.")
    }


def values_of(prior: Prior, vector: Vector) -> dict[str, Tensor]:
    values = prior.parameters.values(vector)
    return {name: values[name] for name in _entries(prior)}


def vector_of(prior: Prior, given: Mapping[str, Any]) -> Vector:
    """From the `given` values and otherwise from the user's own modules, with gradients to both."""
    entries = _entries(prior)
    if unknown := set(given) - set(entries):
        raise ValueError(f"there is no hyperparameter {min(unknown)!r}; there are {list(entries)}")
    own = {"covar_module": prior.model.kernel, "mean_module": prior.model.mean}
    vector = prior.parameters.initial.repeat(prior.problems, 1)
    for name, entry in entries.items():
        part, _, path = entry.path.partition(".")
        if name in given:
            value = _given(name, given[name], entry, prior)
        elif (module := own.get(part)) is not None:
            users = _entry(module, path)
            value = _constrained(users, users.raw.double()).to(prior.device)
        else:
            continue
        raw = value if entry.constraint is None else entry.constraint.inverse_transform(value)
        if not raw.isfinite().all():
            limits = "" if entry.constraint is None else f" and {entry.constraint}"
            raise ValueError(f"{name} must be finite{limits}, but is {value.squeeze().tolist()}")
        vector[:, prior.parameters.slot(entry.raw)] = raw.reshape(-1, entry.raw.numel())
    return vector


def _given(name: str, value: Any, entry: _Entry, prior: Prior) -> Tensor:
    value, shape = as_double(value, name, prior.device), list(entry.raw.squeeze().shape)
    if not value.dim():
        return value.expand(entry.raw.shape)
    if [n for n in value.shape if n != 1] not in (shape, [prior.problems, *shape]):
        each = f" or {[prior.problems, *shape]}" if prior.problems > 1 else ""
        raise ValueError(f"{name} must have shape {shape}{each}, but has {list(value.shape)}")
    return value.reshape(-1, *entry.raw.shape)
