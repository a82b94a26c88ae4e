"""Statements such as "kernel is poly and degree is 2 or 3", which conditions and `Forbid` make."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from torchbandit.spaces.parameters import Parameter
from torchbandit.tensors import CPU, DOUBLE

# For some parameters, by their column, the numbers of the levels of which each must have one.
Clause = dict[int, frozenset[int]]

MOST_VALUES = 4096


class Clauses(NamedTuple):
    """K clauses, over the T values that any of them names."""

    column: Int[Tensor, " T"]
    value: Float[Tensor, " T"]
    member: Float[Tensor, "T K"]
    needed: Float[Tensor, " K"]

    @staticmethod
    def of(clauses: Sequence[Clause], kinds: Sequence[Parameter]) -> "Clauses":
        named = [[(column, n) for column in own for n in own[column]] for own in clauses]
        rows = {pair: row for row, pair in enumerate(sorted(set().union(*named)))}
        _require_few(len(rows))
        member = torch.zeros(len(rows), len(clauses), dtype=torch.float32, device=CPU)
        for place, pairs in enumerate(named):
            member[[rows[pair] for pair in pairs], place] = 1
        return Clauses(
            torch.tensor([column for column, _ in rows], dtype=torch.int64, device=CPU),
            torch.tensor([kinds[own].level(n) for own, n in rows], dtype=DOUBLE, device=CPU),
            member,
            member.new_tensor(list(map(len, clauses))),
        )

    def hold(self, values: Float[Tensor, "... dimension"]) -> Bool[Tensor, "... K"]:
        return (values[..., self.column] == self.value).float() @ self.member == self.needed


def conditions_of(parameters: Mapping[str, Parameter]) -> dict[int, Clause]:
    """When each parameter is active, its ancestors' conditions included. Ancestors come first."""
    names, conditions = list(parameters), {}  # type: ignore[var-annotated]
    parents = {name: list(kind.when or ()) for name, kind in parameters.items()}
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        raise ValueError(f"the conditions form a circle: {' -> '.join(error.args[1])}") from None
    for name in filter(parameters.__contains__, order):
        when, owner = parameters[name].when or {}, f"the condition of {name}"
        conditions[names.index(name)] = clause_of(when, parameters, conditions, owner)
    return conditions


def clause_of(
    values: Mapping[str, list[Any]],
    parameters: Mapping[str, Parameter],
    conditions: Mapping[int, Clause],
    owner: str,
) -> Clause:
    """That these parameters are active and have these values. `owner` is named in errors."""
    clause: Clause = {}
    for name, own in values.items():
        column, kind = column_of(name, parameters, owner), parameters[name]
        if kind.size is None:
            raise ValueError(f"{owner} names {name}, which must be a Choice, an Int or have a step")
        _require_few(len(own))
        try:
            levels = frozenset(level for value in own for level in _levels(kind, value))
        except ValueError as error:
            raise ValueError(f"in {owner}, {name} = {error}") from None
        for other, allowed in (conditions[column] | {column: levels}).items():
            clause[other] = clause.get(other, allowed) & allowed
            if not clause[other]:
                raise ValueError(f"{owner} never holds: it leaves {[*parameters][other]} no value")
    return clause


def column_of(name: Any, parameters: Mapping[str, Parameter], owner: str) -> int:
    if name not in parameters:
        raise ValueError(f"{owner} names {name!r}, but the parameters are {list(parameters)}")
    return list(parameters).index(name)


def _levels(kind: Parameter, value: Any) -> list[int]:
    """A tuple that is no option lists several."""
    try:
        return [kind.position_of(value)]
    except ValueError:
        if not isinstance(value, tuple):
            raise
    return list(map(kind.position_of, value))


def _require_few(count: int) -> None:
    if count > MOST_VALUES:
        raise ValueError(
            f"conditions and Forbid may each name {MOST_VALUES:,} different values, not {count:,}"
        )
