"""Finds a table's arms and their rewards."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from torchbandit.files import FilePath
from torchbandit.spaces.columns import (
    describe_column,
    levels_of,
    read_column,
    read_numbers,
    require_complete,
    require_distinct,
)
from torchbandit.tables.features import choose_features, plain_name
from torchbandit.tables.files import Sheet, read_sheet


@dataclass(frozen=True, eq=False)
class Measurements:
    """Row i measured `rewards[i]` on the arm `arms.iloc[arm_of_row[i]]`.

    `arms` has one row a distinct combination of features, in order of first appearance.
    `skipped` counts the rows that had no reward, and `left_out` gives each unused column's reason.
    """

    arms: pd.DataFrame
    arm_of_row: Int[np.ndarray, " n"]
    rewards: Float[np.ndarray, " n"]
    reward: str
    left_out: dict[str, str]
    skipped: int
    notes: list[str]

    def describe(self) -> str:
        """Which columns were used and how, which were not and why, and the rows skipped."""
        lines = [
            f"{len(self.rewards):,} measurements of {len(self.arms):,} arms; "
            f"rows skipped for having no reward: {self.skipped:,}.",
            f"Reward: {self.reward}, from {self.rewards.min():g} to {self.rewards.max():g}",
            "Features:",
        ]
        for name, column in self.arms.items():
            lines.append("  " + describe_column(name, levels_of(column) or column.to_numpy()))
        if self.left_out:
            lines += ["Left out:", *(f"  {name}: {why}" for name, why in self.left_out.items())]
        return "\n".join(lines + self.notes)


def read_measurements(
    frame_or_path: pd.DataFrame | FilePath,
    reward: str | int,
    features: Sequence[str | int] | str | int | None = None,
) -> Measurements:
    """Read one measurement a row; rows with equal features are replicates of one arm.

    Names match without regard to letter case and spaces. The columns of a file with no header
    are named by position, from 1. Without `features`, every column is one except the reward,
    row ids and evident outcomes; a column that could be read either way is an error.
    """
    if isinstance(frame_or_path, pd.DataFrame):
        sheet = Sheet(frame_or_path, ".", [])
    else:
        path = Path(frame_or_path).expanduser()
        sheet = read_sheet(path, lambda cell: plain_name(cell) == plain_name(reward))
    names = [str(name).strip() or f"Unnamed: {place}" for place, name in enumerate(sheet.cells)]
    require_distinct(names)
    cells = sheet.cells.set_axis(names, axis="columns").dropna(how="all")
    reward = _find(reward, names, sheet.notes)
    rewards = read_numbers(cells[reward], sheet.decimal).astype("float64")
    measured = rewards.notna().to_numpy()
    if not measured.any():
        raise ValueError(f"The table has no measurements: column {reward!r} holds no values.")
    require_complete(rewards[measured])

    after_reward = names[names.index(reward) + 1 :]
    used = others = [name for name in names if name != reward]
    if features is not None:
        asked = [features] if isinstance(features, str | int | np.integer) else features
        used = list(dict.fromkeys(_find(name, names, sheet.notes) for name in asked))
        if reward in used:
            raise ValueError(f"Column {reward!r} cannot be both the reward and a feature.")
    elif isinstance(frame_or_path, pd.DataFrame):
        # As in a file, where a time is text.
        cells = cells.astype({name: object for name in used if cells[name].dtype.kind == "M"})
    table = pd.DataFrame({name: read_column(cells[name], sheet.decimal) for name in used})
    if features is None:
        left_out = choose_features(table, after_reward)
        used = [name for name in used if name not in left_out]
    else:
        left_out = {name: "not among the features given" for name in others if name not in used}
    if not used:
        reasons = "".join(f" Column {name!r} is {why}." for name, why in left_out.items())
        raise ValueError(f"The table has no features beside the reward {reward!r}.{reasons}")

    table = table.loc[measured, used]
    for name in used:
        require_complete(table[name])
        levels_of(table[name])
    arm_of_row = table.groupby(used, sort=False, observed=True).ngroup().to_numpy(copy=True)
    arms = table.iloc[np.unique(arm_of_row, return_index=True)[1]].reset_index(drop=True)
    notes = list(sheet.notes)
    if features is None and len(used) > 1:
        late = after_reward if used[0] not in after_reward else []
        if odd := [name for name in used if name in late or 2 * arms[name].nunique() > len(table)]:
            notes.append(
                f"Taken as features although they follow the reward or differ in most rows: "
                f"{', '.join(odd)}. If one was measured rather than set, name the features."
            )
    skipped = len(sheet.cells) - len(table)
    return Measurements(
        arms, arm_of_row, rewards.to_numpy()[measured], reward, left_out, skipped, notes
    )


def _find(wanted: str | int, names: list[str], notes: list[str]) -> str:
    if str(wanted) in names:
        return str(wanted)
    matches = [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"{wanted!r} could mean any of the columns {matches}. Spell it exactly.")
    close = difflib.get_close_matches(str(wanted), names, n=1)
    hint = [f"Did you mean {name!r}?" for name in close]
    raise ValueError(" ".join([f"No column {wanted!r}. The columns are {names}.", *hint, *notes]))
