"""A delimited text file or a workbook as rows of text, numbered as a spreadsheet numbers them."""

import csv
import io
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from torchbandit.configs import check_known

WORKBOOKS = (".xlsx", ".xlsm")


class Dialect(NamedTuple):
    separator: str = ","
    encoding: str = "utf-8"
    newline: str = "\n"


def read_workbook(path: Path, only: str | None) -> dict[str, pd.DataFrame]:
    """Each sheet by its name, or `only` one."""
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False)
    except (BadZipFile, KeyError, ValueError):
        raise ValueError(f"{path} is not a workbook, or has a password.") from None
    check_known(names := list(sheets) if only is None else [only], sheets, "sheet")
    return {name: _numbered(sheets[name].map(_text)) for name in names}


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
        problem = f"{path} is not {encoding.upper()} text. Save it as 'CSV UTF-8' or .xlsx."
        raise ValueError(problem) from None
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


def _text(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    # pandas gives NaN for a formula's error. A fourth decimal keeps 1.234 from meaning 1234.
    return "#ERROR!" if cell != cell else f"{cell:.4f}" if f"{cell:.3f}" == str(cell) else str(cell)


def _numbered(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype("string[pyarrow]").apply(lambda column: column.str.strip())
    return rows.set_axis(rows.index + 1)[rows.fillna("").ne("").any(axis=1).to_numpy()]
