"""A delimited text file or a workbook as rows of text, numbered as a spreadsheet numbers them."""

import csv
import io
import re
from contextlib import closing
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd

from torchbandit.configs import check_known

WORKBOOKS = (".xlsx", ".xlsm")
DELIMITED = (".csv", ".tsv", ".txt")
# With the cell's address, this stands for a formula that no spreadsheet has calculated.
UNSAVED = "#UNSAVED!"


class Dialect(NamedTuple):
    separator: str = ","
    encoding: str = "utf-8"
    newline: str = "\n"


def read_workbook(path: Path, only: str | None) -> dict[str, pd.DataFrame]:
    """Each sheet by its name, or `only` one."""
    try:
        sheets = _cells(path, data_only=False)
    except (BadZipFile, KeyError, ValueError):
        raise ValueError(f"{path} is not a workbook, or has a password.") from None
    check_known(names := list(sheets) if only is None else [only], sheets, "sheet")
    texts = {name: [list(map(_text, row)) for row in sheets[name]] for name in names}
    formulas = [
        (name, cell) for name in names for row in sheets[name] for cell in row
        if cell.data_type == "f"
    ]  # fmt: skip
    if formulas:
        saved = _cells(path, data_only=True)
        with ZipFile(path) as archive:
            # XlsxWriter saves 0 for every formula, and asks the spreadsheet to calculate them.
            is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        for name, cell in formulas:
            own = saved[name][row := cell.row - 1][column := cell.column - 1]
            # A formula that gave empty text has no value either, but has the type of text.
            unsaved = own.data_type == "n" and (own.value is None or (is_stale and not own.value))
            texts[name][row][column] = UNSAVED + cell.coordinate if unsaved else _text(own)
    return {name: _numbered(_trimmed(rows)) for name, rows in texts.items()}


def read_delimited(path: Path, encoding: str) -> tuple[pd.DataFrame, Dialect]:
    """The rows, with NaN past the end of each, and how they are written."""
    try:
        with path.open(encoding=encoding) as file:
            content, newline = file.read(), "\r\n" if "\r\n" in (file.newlines or "") else "\n"
        # Files that were joined have a byte-order mark in the middle.
        lines = content.replace("\ufeff", "").rstrip("\n").split("\n")
        separator = _separator([line for line in lines[:1000] if line.strip()])
        lines = [line.strip() for line in lines] if separator == " " else lines
        form: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
        # pandas cannot tell a short row from one that ends in empty cells.
        widths = np.fromiter(map(len, csv.reader(lines, strict=True, **form)), int)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding.upper()} text. Save it as 'CSV UTF-8' or .xlsx. A campaign "
            'can instead name its encoding under [table], as in encoding = "cp1252".'
        ) from None
    except csv.Error as error:
        odd = [f" on line {n}" for n, line in enumerate(lines, 1) if line.count('"') % 2]
        raise ValueError(f"{path}: {error}. Check the quotes{''.join(odd[:1])}.") from None
    text, names = io.StringIO("\n".join([*lines, ""])), np.arange(max(widths.max(), 1))
    form |= {"dtype": str, "na_filter": False, "skip_blank_lines": False}
    rows = pd.read_csv(text, names=names, **form)
    dialect = Dialect(separator, "utf-8-sig" if content[:1] == "\ufeff" else encoding, newline)
    return _numbered(rows.where(names < widths[:, None])), dialect


def _separator(lines: list[str]) -> str:
    """The separator that splits the most rows into one same number of cells."""

    def agreement(separator: str) -> int:
        widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        split = [width for width in widths if width > 1]
        return split.count(mode(split)) if 2 * len(split) >= len(widths) > 0 else 0

    # A comma loses ties, since it may be a decimal mark.
    best = max("\t;|,", key=agreement)
    return best if agreement(best) else " "


def _cells(path: Path, data_only: bool) -> dict[str, list[tuple[Any, ...]]]:
    """pandas would drop what tells a formula, an error or a percentage from other cells."""
    from openpyxl import load_workbook

    options = {"read_only": True, "keep_links": False, "data_only": data_only}
    with closing(load_workbook(path, **options)) as book:
        for sheet in book.worksheets:
            # Some programs state a wrong size.
            sheet.reset_dimensions()
        return {sheet.title: list(sheet.rows) for sheet in book.worksheets}


def _text(cell: Any) -> str:
    if type(value := cell.value) not in (int, float):
        return "" if value is None else str(value)
    # A quoted or escaped percent sign is only a label, and does not scale the number.
    if "%" in (form := cell.number_format) and "%" in re.sub(r'".*?"|[\\_*].', "", form):
        return f"{100 * value:.15g}%"
    if value % 1 == 0:
        return str(int(value))
    # A fourth decimal keeps 1.234 from meaning 1234.
    return f"{value:.4f}" if f"{value:.3f}" == str(value) else str(value)


def _trimmed(rows: list[list[str]]) -> pd.DataFrame:
    """Without the empty columns at the right, which may have formats."""
    width = max((n for row in rows for n, text in enumerate(row, 1) if text), default=0)
    return pd.DataFrame([row[:width] + [""] * (width - len(row)) for row in rows], dtype=object)


def _numbered(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype("string[pyarrow]").apply(lambda column: column.str.strip())
    return rows.set_axis(rows.index + 1)[rows.fillna("").ne("").any(axis=1).to_numpy()]
