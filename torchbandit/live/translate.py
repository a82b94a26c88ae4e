"""Carries a bandit's records over to another space."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from torchbandit.live import readings
from torchbandit.live.fleet import Fleet
from torchbandit.live.ledger import Ledger, Records, opened
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain


def translated(fleet: Fleet, space: Domain, fill: Mapping[str, Any], **parts: Any) -> Fleet:
    """`fill` has the value that each new parameter had in all past trials."""
    given = {name: part for name, part in parts.items() if part is not None}
    settings = replace(fleet.settings, space=space, **given).checked()[0]
    old, before = fleet.ledger.records, fleet.settings.space
    records = opened(settings.record_type, len(old))
    for name in set(old.dtype.names or ()) - {"x", "arm"}:
        records[name] = old[name]
    if isinstance(space, Arms) and not fill and _keeps_numbers(before, space, old["arm"]):
        records["arm"], records["x"] = old["arm"], space.features.numpy()[old["arm"]]
    elif len(old):
        try:
            points, actions = space.identify(_points(before, space, old, fill))
        except ValueError as error:
            advice = ". To retire an arm, keep it and use available=" * isinstance(space, Arms)
            raise ValueError(
                f"the new space cannot hold the past trials: {error}{advice}"
            ) from None
        readings.write_actions(space, records, points, actions.arm)
    ledger = Ledger.of(records, fleet.ledger.size, fleet.ledger.messages)
    # A policy's memory speaks of the old space's arms and features.
    return fleet.rebuilt(settings, ledger, memory=False)


def _points(old: Domain, new: Domain, records: Records, fill: Mapping[str, Any]) -> Any:
    import pandas as pd

    arm = records["arm"]
    columns = old.columns(records["x"], arm) or {"arm": arm}
    names = _parameters(new)
    if not set(names) & set(columns):
        raise ValueError(f"they have {list(columns)}, and it has {names}")
    if unknown := [name for name in fill if name in columns or name not in names]:
        raise ValueError(f"fill has {unknown[0]!r}, which is not a new parameter")
    if missing := [name for name in names if name not in columns and name not in fill]:
        raise ValueError(f"say what they had for {missing}, as in fill={{{missing[0]!r}: value}}")
    for name in (name for name in columns if name not in names):
        if len(set(map(repr, columns[name]))) > 1:
            raise ValueError(f"they differ in {name!r}, which it lacks")
    filled = {name: pd.Series([value] * len(arm), dtype=object) for name, value in fill.items()}
    return pd.DataFrame(columns | filled)[names]


def _keeps_numbers(old: Domain, new: Arms, played: np.ndarray) -> bool:
    """Whether each played arm is where it was. Only its number tells it from one just like it."""
    if not isinstance(old, Arms) or played.max(initial=0) >= new.size:
        return False
    before, after = (own.columns(own.features.numpy()[played], played) for own in (old, new))
    return before.keys() == after.keys() and all(
        list(before[name]) == list(after[name]) for name in before
    )


def _parameters(space: Domain) -> list[Any]:
    """The names under which a history shows an action."""
    nothing = np.empty((0, space.dimension)), np.empty(0, dtype=np.int64)
    return list(space.columns(*nothing)) or ["arm"]
