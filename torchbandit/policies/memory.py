"""What a policy carries from round to round, and what keeps that from reaching any other run."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchbandit.streams import Batch
from torchbandit.tensors import as_scalar

Memory = dict[str, Any]
Value = TypeVar("Value")

MUTABLE = (Tensor, np.ndarray, list, dict, set)


def copied(memory: Memory) -> Memory:
    """A policy may write into its tensors, and the last state must stay as it was."""
    return {name: own.clone() if isinstance(own, Tensor) else own for name, own in memory.items()}


def checked(memory: Memory, problems: int) -> Memory:
    kept: Memory = {}
    for name, value in memory.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in round.memory must be text, but one is {name!r}")
        if isinstance(value, Tensor):
            if value.dim() and len(value) != problems:
                raise ValueError(
                    f"round.memory[{name!r}] needs a leading axis of {problems} problems, but has "
                    f"shape {list(value.shape)}"
                )
            kept[name] = value.detach()
        elif isinstance(number := as_scalar(value), int | float):
            kept[name] = number
        else:
            raise TypeError(
                f"round.memory[{name!r}] must be a tensor with a leading axis of problems, or a "
                f"number that they share, not {type(value).__name__}"
            )
    return kept


def to_arrays(memory: Memory) -> dict[str, Tensor | np.ndarray]:
    return {
        f"memory.{'tensor' if isinstance(value, Tensor) else 'number'}.{name}": (
            value if isinstance(value, Tensor) else np.array(value)
        )
        for name, value in memory.items()
    }


def from_arrays(arrays: Mapping[str, np.ndarray], device: torch.device) -> Memory:
    memory = {}
    for key, value in arrays.items():
        if key.startswith("memory."):
            _, kind, name = key.split(".", 2)
            memory[name] = torch.tensor(value, device=device) if kind == "tensor" else value.item()
    return memory


def is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "torchbandit"


def private_copy(policy: Value, batch: Batch, other_sizes: Collection[int | None]) -> Value:
    """A deep copy, in which each tensor or array with a row for every problem is cut to the batch.

    Where the number of problems is among the `other_sizes`, only columns `[total, 1, ...]` are cut.
    Our own policies and schedules hold no state, and cut their tensors as they use them.
    """
    copies: dict[int, Any] = {}

    def of(value: Any, cuts: bool) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, Tensor | np.ndarray):
            per_problem = value.shape[:1] == (batch.total,) and (
                batch.total not in other_sizes or value.shape[1:2] == (1,)
            )
            rows = value[batch.rows] if cuts and per_problem else value
            return rows.detach().clone() if isinstance(rows, Tensor) else rows.copy()
        if type(value) in (list, tuple):
            return type(value)(of(item, cuts) for item in value)
        if type(value) is dict:
            return {key: of(item, cuts) for key, item in value.items()}
        try:
            if not _is_plain_object(value):
                return copy.deepcopy(value, copies)
            made = copies[id(value)] = copy.copy(value)
        except (TypeError, RuntimeError):
            return value  # A resource, such as a lock or an open file.
        members = _class_state(type(value)) | vars(value)
        vars(made).update({name: of(own, not is_ours(value)) for name, own in members.items()})
        return made

    return of(policy, True)


def _is_plain_object(value: object) -> bool:
    """Whether its attributes are all that there is to it."""
    bases = type(value).__mro__[:-1]
    built_in = any(base.__module__ in ("builtins", "collections", "functools") for base in bases)
    network = isinstance(value, torch.nn.Module) and not hasattr(value, "choose")
    return hasattr(value, "__dict__") and not (built_in or network)


def _class_state(kind: type) -> dict[str, Any]:
    """An instance can write into these too, and every other instance would see it."""
    members = {name: own for base in reversed(kind.__mro__) for name, own in vars(base).items()}
    return {
        name: own for name, own in members.items() if isinstance(own, MUTABLE) and name[:2] != "__"
    }
