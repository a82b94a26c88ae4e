"""Points that come by name: as `trial.params`, a list of those, a DataFrame or one of its rows."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from torchbandit.spaces.columns import require_distinct

# A NaN that is told from a blank cell by its identity.
ABSENT = float("nan")


def by_name(
    x: Any, names: Sequence[Hashable], optional: Collection[Hashable] = ()
) -> dict[Hashable, Any] | None:
    """A column of values for each name, or None if `x` is plain numbers.

    An `optional` name is `ABSENT` where it is left out.
    """
    if hasattr(x, "columns"):
        require_distinct(list(x.columns))
        keys = _keys(x, names, optional).items()
        return {name: x[key] if key in x else [ABSENT] * len(x) for name, key in keys}
    is_row = hasattr(x, "keys") and all(
        isinstance(name, str) and (name in x or name in optional) for name in names
    )
    rows = [x] if is_row or isinstance(x, Mapping) else x
    if not (is_row or _are_dicts(rows)):
        return None
    keyed = [(row, _keys(row, names, optional)) for row in rows]
    return {name: [row.get(own[name], ABSENT) for row, own in keyed] for name in names}


def _are_dicts(rows: Any) -> bool:
    listed = isinstance(rows, list | tuple) and len(rows) > 0
    return listed and all(isinstance(row, Mapping) for row in rows)


def _keys(
    table: Any, names: Sequence[Hashable], optional: Collection[Hashable]
) -> dict[Hashable, Hashable]:
    if missing := [name for name in names if name not in table and name not in optional]:
        raise ValueError(f"the parameters {missing} are missing; x has {list(table.keys())}")
    # `history` has columns of its own, and renames a parameter that is called like one of them.
    renamed = "trial" in table and "state" in table
    return {
        name: key if renamed and (key := f"{name}_value") in table and key not in names else name
        for name in names
    }
