"""Reads the rows of a campaign's table as trials."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchbandit.campaigns.campaign import Campaign, errors_in, is_number
from torchbandit.files import FilePath, located
from torchbandit.spaces.columns import (
    as_text,
    cell_error,
    loose,
    read_numbers,
    require_complete,
)
from torchbandit.spaces.parameters import Choice, Parameter
from torchbandit.tables.files import DELIMITED, WORKBOOKS
from torchbandit.tables.measurements import read_outcome, refuse_totals
from torchbandit.tables.sheet import DONE, Sheet, nearest, read_sheet, status

Setting = dict[str, Any]
# By difflib's ratio. One slip in a name of four letters reaches it.
LEAST_LIKENESS = 0.75


@dataclass(frozen=True, eq=False)
class Results:
    """One row a trial, under the campaign's names and the table's row numbers.

    `settings` has NaN where a parameter is inactive, and `values` where an outcome was not
    measured. `states` says which: done, pending or failed. `source` is None for a DataFrame.
    """

    source: Path | None
    sheet: Sheet
    decimal: str
    settings: pd.DataFrame
    values: pd.DataFrame
    states: pd.DataFrame
    notes: list[str]


def read_results(campaign: Campaign, table: pd.DataFrame | FilePath | None) -> Results:
    """A table that does not exist yet has no rows."""
    names, options = [*campaign.settings, *campaign.measured], dict(campaign.table_options)
    path = None if table is None or isinstance(table, pd.DataFrame) else Path(table).expanduser()
    options.pop("decimal", None)
    notes: list[str] = []
    if not (path.exists() and path.stat().st_size if path else len(getattr(table, "columns", ()))):
        table, notes = pd.DataFrame(columns=names), ["The file is missing or empty."] * bool(path)
    with errors_in(path or "The table"):
        known = [*campaign.measured, *campaign.settings]
        sheet = read_sheet(table, known, campaign.labels, **options)
        sheet.require_calculated(found := list(map(sheet.find, names)))
        cells = sheet.cells[found].set_axis(names, axis=1)
        used = cells.apply(as_text).ne("").any(axis=1).to_numpy()
        notes += [f"Rows without settings or results: {(~used).sum()}."] * (not used.all())
        decimal, cells = decimal_of(sheet, campaign, names), cells[used]
        states = pd.DataFrame({name: status(cells[name]) for name in campaign.measured})
        values = pd.DataFrame(
            {n: read_outcome(cells[n], states[n] == DONE, decimal) for n in states}
        )
        if sheet.cells.columns[0] not in found:
            _refuse_totals(sheet.cells.iloc[used, 0], values.iloc[:, 0])
        settings = read_settings(campaign.settings, cells, decimal, notes)
    return Results(path, sheet, decimal, settings, values, states, sheet.notes + notes)


def refuse_mistyped(table: FilePath, out: FilePath | None) -> None:
    """A missing table starts a campaign, unless one with nearly its name is there."""
    if (path := Path(table).expanduser()).exists():
        return
    missing = next(own for own in (path, *path.parents) if own.parent.exists())

    def likeness(other: Path) -> float:
        return SequenceMatcher(None, missing.stem.casefold(), other.stem.casefold()).ratio()

    for other in sorted(missing.parent.glob("*"), key=likeness, reverse=True):
        meant = other / path.relative_to(missing)
        if likeness(other) < LEAST_LIKENESS:
            return
        is_table = meant.suffix.lower() in DELIMITED + WORKBOOKS and meant.is_file()
        if is_table and meant.stat().st_size and not (out and located(out) == located(meant)):
            raise FileNotFoundError(
                f"there is no {path}; did you mean {meant}? To start a new campaign, leave out "
                "the table, or create it as an empty file."
            )


def decimal_of(sheet: Sheet, campaign: Campaign, names: list[str]) -> str:
    """The mark that the campaign gives, or else that the numbers in these columns show."""
    options = {name: getattr(campaign.settings.get(name), "options", ()) for name in names}
    numeric = [sheet.find(name) for name in names if all(map(is_number, options[name]))]
    return sheet.decimal(numeric, [], campaign.table_options.get("decimal"))


def read_settings(
    parameters: Mapping[str, Parameter], cells: pd.DataFrame, decimal: str, notes: list[str]
) -> pd.DataFrame:
    """The cell of an inactive parameter is not read. What the user should know joins `notes`."""
    columns: dict[str, pd.Series] = {}

    def read(name: str) -> pd.Series:
        if name not in columns:
            kind, active = parameters[name], np.ones(len(cells), bool)
            for parent, values in (kind.when or {}).items():
                active &= read(parent).isin(values).to_numpy()
            column = cells[name].reset_index(drop=True)[active]
            values = _setting(kind, column.set_axis(cells.index[active]), decimal, notes)
            everywhere = np.full(len(cells), math.nan, object)
            everywhere[active] = values
            columns[name] = pd.Series(everywhere, dtype=object)
        return columns[name]

    return pd.DataFrame({name: read(name) for name in parameters}).set_axis(cells.index)


def records(settings: pd.DataFrame) -> list[Setting]:
    """Each row without its inactive parameters."""
    rows = settings.to_dict("records")
    return [{name: value for name, value in row.items() if value == value} for row in rows]


def key(setting: Setting) -> frozenset[tuple[str, str]]:
    """Equal for settings that a table would show alike."""
    return frozenset((name, plain_text(value)) for name, value in setting.items())


def plain_text(value: object) -> str:
    """A number without the noise of binary fractions, and nothing for a missing value."""
    if pd.isna(value):
        return ""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _refuse_totals(first_column: pd.Series, values: pd.Series) -> None:
    # Pasted suggestions have no id, so a blank says nothing here.
    labels = as_text(first_column)
    if values.notna().any():
        refuse_totals(labels[labels != ""].to_frame(), values.dropna())


def _setting(kind: Parameter, column: pd.Series, decimal: str, notes: list[str]) -> list[Any]:
    options = kind.options if isinstance(kind, Choice) else []
    text = as_text(column)
    if "" not in options and (text == "").any():
        raise cell_error(text, text == "", "is blank. Fill it in, or delete the row.")
    if isinstance(kind, Choice):
        firsts = text.drop_duplicates()
        levels = {
            cell: _option(kind, firsts.iloc[[place]], decimal, notes)
            for place, cell in enumerate(firsts)
        }
        return [levels[cell] for cell in text]
    require_complete(numbers := read_numbers(column, decimal))
    if kind.log and (numbers <= 0).any():
        raise cell_error(column, numbers <= 0, "must be positive, since its scale is logarithmic.")
    return numbers.tolist()


def _option(choice: Choice, cell: pd.Series, decimal: str, notes: list[str]) -> Any:
    """The option that one cell means: as it is written, as a number, or in another letter case."""
    text, labels = cell.iloc[0], [own for own in choice.options if not is_number(own)]
    # An apostrophe keeps a spreadsheet from running a label as a formula.
    for written in (text, text.removeprefix("'")):
        for place in choice.written_as(written):
            if not is_number(choice.options[place]):
                return choice.options[place]
    if len(labels) < len(choice.options) and (not labels or any(map(str.isdigit, text))):
        require_complete(numbers := read_numbers(cell, decimal))
        number = numbers.tolist()[0]
        for option in filter(is_number, choice.options):
            if math.isclose(option, number, rel_tol=1e-9):
                return option
        if choice.interpolates:
            return number
    alike = [label for label in labels if loose(label) == loose(text)]
    if len(alike) == 1:
        if isinstance(alike[0], str):
            notes.append(f"In column {cell.name!r}, {text!r} was read as {alike[0]!r}.")
        return alike[0]
    raise cell_error(
        cell,
        [True],
        f"is not one of the options {choice.options}.{nearest(text, choice.options)} "
        "To learn from a level that is no longer on offer, list it and forbid it.",
    )
