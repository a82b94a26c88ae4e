"""Writes suggestions as rows that can be pasted into the table."""

import csv
import io
import re
from pathlib import Path

import pandas as pd

from torchbandit.campaigns.campaign import Campaign, is_number
from torchbandit.campaigns.results import Results, plain_text
from torchbandit.files import FilePath, located, require_replaceable, write_atomically
from torchbandit.spaces.columns import as_text
from torchbandit.study.text import inert
from torchbandit.tables.files import WORKBOOKS, Dialect
from torchbandit.tables.sheet import read_sheet

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")


def require_expendable(out: FilePath, campaign: Campaign, results: Results) -> None:
    """Only a file of earlier suggestions, in which nothing has been entered, may be replaced."""
    if Path(out).suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot write {out}: its name must end in {', '.join(SUFFIXES)}")
    require_replaceable(path := located(out))
    if not (path.exists() and path.stat().st_size):
        return
    if results.source and results.source.exists() and path.samefile(results.source):
        raise FileExistsError(f"{out} is the table of results. Write to another file.")
    try:
        sheet = read_sheet(
            path, list(campaign.settings), encoding=_dialect(campaign, results).encoding
        )
        entered = sheet.cells.drop(columns=list(map(sheet.find, campaign.settings)))
        # Notes tell of other sheets or skipped text, or else that there is no header.
        skipped = len(sheet.notes) > (not sheet.header)
        untouched = not (skipped or entered.apply(as_text).ne("").any(axis=None))
    except ValueError:
        untouched = False
    if not untouched:
        raise FileExistsError(
            f"{out} holds more than suggestions, so it was left as it is. Write to another file."
        )


def write_rows(out: FilePath, settings: pd.DataFrame, campaign: Campaign, results: Results) -> None:
    """The table's other columns stay blank, which makes each row a pending trial."""
    require_expendable(out, campaign, results)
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
