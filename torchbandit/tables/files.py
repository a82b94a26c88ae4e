"""A delimited text file or a workbook as rows of text, numbered as a spreadsheet numbers them."""

import csv
import io
from pathlib import Path
from statistics import mode
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

WORKBOOKS = (".xlsx", ".xlsm")


def read_workbook(path: Path) -> dict[str, pd.DataFrame]:
    """Each sheet by its name."""
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    except (BadZipFile, KeyError, ValueError):
        raise ValueError(f"{path} is not a workbook, or has a password.") from None
    return {name: _numbered(sheet.map(_text)) for name, sheet in sheets.items()}


def read_delimited(path: Path) -> tuple[pd.DataFrame, str]:
    """The rows, with NaN past the end of each, and the separator."""
    try:
        # Files that were joined have a byte-order mark in the middle.
        lines = path.read_text(encoding="utf-8").replace("\ufeff", "").rstrip("\n").split("\n")
        separator = _separator([line for line in lines[:1000] if line.strip()])
        lines = [line.strip() for line in lines] if separator == " " else lines
        form: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True}
        # pandas cannot tell a short row from one that ends in empty cells.
        widths = np.fromiter(map(len, csv.reader(lines, strict=True, **form)), int)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or .xlsx.") from None
    except csv.Error as error:
        odd = [f" on line {n}" for n, line in enumerate(lines, 1) if line.count('"') % 2]
        raise ValueError(f"{path}: {error}. Check the quotes{''.join(odd[:1])}.") from None
    text, names = io.StringIO("\n".join([*lines, ""])), np.arange(max(widths.max(), 1))
    form |= {"dtype": str, "na_filter": False, "skip_blank_lines": False}
    rows = pd.read_csv(text, names=names, **form)
    return _numbered(rows.where(names < widths[:, None])), separator


def _separator(lines: list[str]) -> str:
    """The separator that splits the most rows into one same number of cells."""

    def agreement(separator: str) -> int:
        widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        split = [width for width in widths if width > 1]
        return split.count(mode(split)) if 2 * len(split) >= len(widths) > 0 else 0

    # A comma loses ties, since it may be a decimal mark.
    best = max("\t;|,", key=agreement)
    return best if agreement(best) else " "


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    # pandas gives NaN for a formula's error. A fourth decimal keeps 1.234 from meaning 1234.
    return "#ERROR!" if cell != cell else f"{cell:.4f}" if f"{cell:.3f}" == str(cell) else str(cell)


def _numbered(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype("string[pyarrow]").apply(lambda column: column.str.strip())
    return rows.set_axis(rows.index + 1)[rows.fillna("").ne("").any(axis=1).to_numpy()]
