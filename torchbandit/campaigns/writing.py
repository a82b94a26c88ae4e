"""Writes suggestions as rows that can be pasted into the table."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import pandas as pd

from torchbandit.campaigns.campaign import Campaign, is_number
from torchbandit.campaigns.results import (
    Results,
    decimal_of,
    key,
    plain_text,
    read_settings,
    records,
)
from torchbandit.files import FilePath, located, require_replaceable, write_atomically
from torchbandit.spaces.columns import as_text
from torchbandit.study.text import inert
from torchbandit.tables.files import DELIMITED, WORKBOOKS, Dialect
from torchbandit.tables.sheet import Sheet, plain_name, read_sheet

SUFFIXES = (*DELIMITED, ".xlsx")


def earlier_plate(out: FilePath, campaign: Campaign, results: Results) -> Sheet | None:
    """What `out` holds now. A file with anything but settings in it is never replaced."""
    if Path(out).suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot write {out}: its name must end in {', '.join(SUFFIXES)}")
    require_replaceable(path := located(out))
    if not (path.exists() and path.stat().st_size):
        return None
    if results.source and results.source.exists() and path.samefile(results.source):
        raise FileExistsError(f"{out} is the table of results. Write to another file.")
    try:
        encoding = _dialect(campaign, results).encoding
        sheet = read_sheet(path, list(campaign.settings), campaign.labels, encoding)
        entered = sheet.cells.drop(columns=list(map(sheet.find, campaign.settings)))
        # Notes tell of other sheets or skipped text, or else that there is no header.
        skipped = len(sheet.notes) > (not sheet.header)
        touched = skipped or entered.apply(as_text).ne("").any(axis=None)
        if not (touched or (sheet.dialect is None and _has_more_than_values(path))):
            return sheet
    except ValueError:
        pass
    raise FileExistsError(
        f"{out} holds more than suggestions, so it was left as it is. Write to another file."
    )


def write_rows(
    out: FilePath, settings: pd.DataFrame, campaign: Campaign, results: Results, overwrite: bool
) -> None:
    """The table's other columns stay blank, which makes each row a pending trial."""
    earlier = earlier_plate(out, campaign, results)
    if earlier and not overwrite and (lost := _lost(earlier, settings, campaign, results)):
        raise FileExistsError(
            f"{out} was left as it is, because its {lost} is not in the table. Add its rows to "
            "the table, write to another file, or replace it with --overwrite (overwrite=True)."
        )
    sheet = results.sheet
    name_of = {sheet.find(name): name for name in settings}
    rows = [
        [row[name_of[column]] if column in name_of else None for column in sheet.cells]
        for row in settings.to_dict("records")
    ]
    cells = pd.DataFrame([sheet.header] * bool(sheet.header) + rows, dtype=object)
    if Path(out).suffix.lower() in WORKBOOKS:
        write_atomically(out, _workbook(cells))
        return
    dialect = _dialect(campaign, results)
    if sheet.dialect is None:
        tabs = Path(out).suffix.lower() == ".tsv"
        dialect = dialect._replace(separator="\t" if tabs else dialect.separator)
    cells = inert(cells.rename(columns=str))
    text = cells.map(lambda cell: _text(cell, results.decimal, dialect.separator))
    content = text.to_csv(
        header=False,
        index=False,
        sep=dialect.separator,
        lineterminator=dialect.newline,
        # Between spaces, a blank cell would otherwise vanish.
        quoting=csv.QUOTE_ALL if dialect.separator == " " else csv.QUOTE_MINIMAL,
    )
    write_atomically(out, content.encode(dialect.encoding))


def _lost(earlier: Sheet, plate: pd.DataFrame, campaign: Campaign, results: Results) -> str | None:
    """A column or a row that neither the table nor the new plate has."""
    columns, names = set(map(plain_name, results.sheet.header)), list(campaign.settings)
    for name in (name for name in earlier.header if name and plain_name(name) not in columns):
        return f"column {name!r}"
    cells = earlier.cells[list(map(earlier.find, names))].set_axis(names, axis=1)
    try:
        settings = read_settings(campaign.settings, cells, decimal_of(earlier, campaign, names), [])
    except ValueError:
        return "content"
    kept = Counter(map(key, records(results.settings) + records(plate)))
    for row, own in zip(cells.index, map(key, records(settings)), strict=True):
        kept[own] -= 1
        if kept[own] < 0:
            return f"row {row}"
    return None


def _has_more_than_values(path: Path) -> bool:
    """Comments do not show in a workbook's cells, and nor do formulas that give empty text."""
    from openpyxl import load_workbook

    cells = (cell for sheet in load_workbook(path).worksheets for row in sheet for cell in row)
    return any(cell.comment or cell.data_type == "f" for cell in cells)


def _dialect(campaign: Campaign, results: Results) -> Dialect:
    encoding = campaign.table_options.get("encoding", "utf-8")
    return results.sheet.dialect or Dialect(";" if results.decimal == "," else ",", encoding)


def _text(cell: object, decimal: str, separator: str) -> str:
    text = plain_text(cell)
    if not is_number(cell):
        return text
    # A fourth decimal keeps 1,234 from meaning 1234.
    doubtful = (decimal, separator) != (".", ",") and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text)
    return text.replace(".", decimal) + "0" * bool(doubtful)


def _workbook(cells: pd.DataFrame) -> bytes:
    from openpyxl import Workbook
    from openpyxl.utils.exceptions import IllegalCharacterError

    book, content = Workbook(), io.BytesIO()
    for (row, column), value in cells.stack().dropna().items():
        try:
            cell = book.active.cell(row + 1, column + 1, value)
        except IllegalCharacterError:
            raise ValueError(f"a workbook cannot hold the text {value!r}") from None
        if isinstance(value, str):
            # Otherwise "=A1" is a formula, "#N/A" an error, and "007" a number once it is edited.
            cell.data_type, cell.number_format = "s", "@"
    book.save(content)
    return content.getvalue()
