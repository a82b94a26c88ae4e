"""Points that come by name: as `trial.params`, a list of those, a DataFrame or one of its rows."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torchbandit.spaces.columns import require_distinct


def by_name(x: Any, names: Sequence[Hashable]) -> dict[Hashable, Any] | None:
    """A column of values for each name, or None if `x` is plain numbers."""
    if hasattr(x, "columns"):
        require_distinct(list(x.columns))
        return {name: x[key] for name, key in _keys(x, names).items()}
    is_row = hasattr(x, "keys") and all(isinstance(name, str) and name in x for name in names)
    rows = [x] if is_row or isinstance(x, Mapping) else x
    if not (is_row or _are_dicts(rows)):
        return None
    keys = [_keys(row, names) for row in rows]
    return {name: [row[own[name]] for row, own in zip(rows, keys, strict=True)] for name in names}


def _are_dicts(rows: Any) -> bool:
    listed = isinstance(rows, list | tuple) and len(rows) > 0
    return listed and all(isinstance(row, Mapping) for row in rows)


def _keys(table: Any, names: Sequence[Hashable]) -> dict[Hashable, Hashable]:
    if missing := [name for name in names if name not in table]:
        raise ValueError(f"the parameters {missing} are missing; x has {list(table.keys())}")
    # `history` has columns of its own, and renames a parameter that is called like one of them.
    renamed = "trial" in table and "state" in table
    return {
        name: key if renamed and (key := f"{name}_value") in table and key not in names else name
        for name in names
    }
