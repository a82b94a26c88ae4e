"""Carries a bandit's records over to another space."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchbandit.designs import NONE, Design, Given
from torchbandit.live import readings
from torchbandit.live.fleet import Fleet
from torchbandit.live.ledger import Ledger, Records, opened
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Domain
from torchbandit.spaces.constraints import Forbid
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import Choice
from torchbandit.tensors import CPU


def translated(fleet: Fleet, space: Domain, fill: Mapping[str, Any], **parts: Any) -> Fleet:
    """`fill` has the value that each new parameter had in all past trials."""
    given = {name: part for name, part in parts.items() if part is not None}
    old, before = fleet.ledger.records, fleet.settings.space
    if isinstance(before, Space) and isinstance(space, Space):
        space = _with_retired_options(before, space, old)
    if "design" not in given and isinstance(design := fleet.settings.design, Given):
        given["design"] = _moved(design, before, space, fill, fleet.ledger.size)
    settings = replace(fleet.settings, space=space, space_since=fleet.ledger.size, **given)
    settings = settings.checked()[0]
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


def _moved(design: Given, old: Domain, new: Domain, fill: Mapping[str, Any], played: int) -> Design:
    """With the new parameters, and once it has been played, without the points that are outside."""
    points, actions = old.identify(design.points)
    if points.dim() != 2 or isinstance(new, Arms):
        return design
    arm = np.zeros(len(points), np.int64) if actions.arm is None else actions.arm.numpy()
    table = _points(old, new, {"x": points.numpy(), "arm": arm}, fill)
    if played >= len(table):
        table = table[new.contains(new.identify(table)[1].x).numpy()]
    return Given(table) if len(table) else NONE


def _with_retired_options(old: Space, new: Space, records: Records) -> Space:
    """An option that past trials used stays in the space, where it is forbidden."""
    kinds, forbidden = dict(new.parameters), []
    active = old.active(torch.tensor(records["x"], device=CPU)).numpy()
    for column, (name, was) in enumerate(old.parameters.items()):
        # A removed option has no known place among ordered ones.
        if (
            isinstance(was, Choice)
            and isinstance(now := kinds.get(name), Choice)
            and not now.ordered
        ):
            used = map(was.to_python, np.unique(records["x"][active[:, column], column]).tolist())
            if retired := [option for option in used if not _offers(now, option)]:
                kinds[name] = Choice([*now.options, *retired], when=now.when)
                forbidden.append(Forbid(**{name: retired}))
    return Space(**kinds).subject_to(*new.constraints, *forbidden) if forbidden else new


def _offers(choice: Choice, option: Any) -> bool:
    try:
        choice.position_of(option)
    except ValueError:
        return False
    return True


def _points(old: Domain, new: Domain, records: Records | dict, fill: Mapping[str, Any]) -> Any:
    import pandas as pd

    arm = records["arm"]
    columns = old.columns(records["x"], arm) or {"arm": arm}
    names = _parameters(new)
    if not set(names) & set(columns):
        raise ValueError(f"they have {list(columns)}, and it has {names}")
    if unknown := [name for name in fill if name in columns or name not in names]:
        raise ValueError(f"fill has {unknown[0]!r}, which is not a new parameter")
    if isinstance(new, Space):
        # A new option may bring parameters of its own, which were inactive in the past.
        conditional = [name for name, kind in new.parameters.items() if kind.when]
        fill = {name: None for name in conditional if name not in columns} | dict(fill)
    if missing := [name for name in names if name not in columns and name not in fill]:
        raise ValueError(f"say what they had for {missing}, as in fill={{{missing[0]!r}: value}}")
    for name in (name for name in columns if name not in names):
        # NaN marks a parameter that was inactive.
        if len(set(map(repr, columns[name])) - {"nan"}) > 1:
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
