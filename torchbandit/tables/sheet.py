"""Finds the table in a file's rows: its header, its columns by name, and its decimal mark."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode

import pandas as pd

from torchbandit.files import FilePath
from torchbandit.spaces.columns import NUMBER, as_text, cell_error
from torchbandit.tables.files import UNSAVED, WORKBOOKS, Dialect, read_delimited, read_workbook

DONE, PENDING, FAILED = "done", "pending", "failed"


@dataclass(frozen=True, eq=False)
class Sheet:
    """The `cells` under their names, any `header` as it is written, and how they were found."""

    cells: pd.DataFrame
    header: list[str]
    dialect: Dialect | None = None
    notes: list[str] = field(default_factory=list)

    def find(self, wanted: object) -> str:
        """The column of this name, without regard to letter case, spaces and underscores."""
        names = list(self.cells)
        matches = [name for name in names if name == str(wanted)]
        matches = matches or [name for name in names if plain_name(name) == plain_name(wanted)]
        if len(matches) > 1:
            raise ValueError(f"{wanted!r} could mean any of the columns {matches}. Rename one.")
        if not matches:
            problem = f"No column {wanted!r}. The columns are {names}.{nearest(wanted, names)}"
            raise ValueError(" ".join([problem, *self.notes]))
        return matches[0]

    def require_calculated(self, names: list[str]) -> None:
        """Refuse a workbook's formula that has no saved value, in these columns."""
        for name, column in self.cells[names].select_dtypes("string").items():
            for row, text in column[column.str.startswith(UNSAVED, na=False)].items():
                raise ValueError(
                    f"Column {name!r}, row {row}: the formula in cell {text.removeprefix(UNSAVED)} "
                    "has no saved value. Open the workbook in a spreadsheet program, and save it."
                )

    def decimal(self, numeric: list[str], others: list[str], given: str | None) -> str:
        """The mark that the `numeric` columns show or, as "64,32" may be a list, any column."""
        if given not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {given!r}")
        if given:
            return given
        separator = self.dialect.separator if self.dialect else "\t"
        is_text = [dtype.kind in "OU" for dtype in self.cells.dtypes]
        texts = self.cells.loc[:, is_text]
        grouped = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
        for names, comma, point in (
            (texts.columns.isin(numeric), r"\d+", r"\d*"),
            (slice(None), r"\d+" if separator == ";" else "0", "0"),
        ):
            cells = as_text(
                pd.Series(texts.loc[:, names].head(1000).to_numpy().ravel(), dtype=object)
            )
            cells = cells[~cells.str.fullmatch(grouped)]
            commas, points = (
                cells.str.fullmatch(rf"[-+]?{start}\d+([eE][-+]?\d+)?").sum()
                for start in (f"{comma},", rf"{point}\.")
            )
            if commas or points:
                return "," if commas > points else "."
        for text in (as_text(texts[name]) for name in numeric + others if name in texts):
            doubtful = text.str.fullmatch(grouped)
            if separator not in (";", "\t"):
                doubtful &= text.str.contains(",")
            if doubtful.any() and text.str.fullmatch(rf"(?:[-+]?\d+|\D*|{grouped})").all():
                raise cell_error(
                    text, doubtful, "may have a decimal mark or a mark between thousands. "
                    "Take such marks out of whole numbers, or set `decimal` to '.' or ','.",
                )  # fmt: skip
        return "," if separator == ";" else "."


def read_sheet(
    source: pd.DataFrame | FilePath,
    known: Sequence[object] = (),
    labels: Sequence[object] = (),
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Sheet:
    """`known` are names that the header should hold, which find it among titles and sheets.

    A row that holds one of the `labels` is data, and never a row of units.
    """
    if isinstance(source, pd.DataFrame):
        header = [str(name).strip() for name in source.columns]
        return Sheet(source.set_axis(_names(header), axis=1).dropna(how="all"), header)
    path, dialect = Path(source).expanduser(), None
    if path.suffix.lower() in WORKBOOKS:
        sheets = read_workbook(path, sheet)
    else:
        rows, dialect = read_delimited(path, encoding)
        sheets = {"": rows}
    found = {name: _first_row(rows, known) for name, rows in sheets.items() if len(rows)}
    if not found:
        raise ValueError(f"{path} is empty.")
    name = max(found, key=lambda name: (found[name][0], sheets[name].size))
    rows, (hits, start, named) = sheets[name], found[name]
    if hits and len(alike := [name for name in found if found[name][0] == hits]) > 1:
        raise ValueError(
            f"The sheets {alike} all have these columns. Join them, or keep one. A campaign can "
            f'instead name one under [table], as in sheet = "{alike[0]}".'
        )
    first = rows.iloc[start].dropna().tolist()
    header = first if named else [str(place + 1) for place in range(len(first))]
    cells = _aligned(rows.iloc[start + named :], len(first)).set_axis(_names(header), axis=1)
    # A header comes again where rows were pasted below with theirs.
    cells = cells[(cells != header).any(axis=1)] if named else cells
    units = named and _starts_with_units(cells, known, labels)
    notes = {
        f"The table is on the sheet {name!r}.": len(sheets) > 1,
        f"The table starts at row {rows.index[start]}; the text above it was skipped.": start > 0,
        "There is no header, so columns are named by position, from 1.": not named,
        f"Skipped as units or types: {cells.head(1).to_numpy().ravel().tolist()}": units,
    }
    return Sheet(cells.iloc[int(units) :], header * named, dialect, [n for n in notes if notes[n]])


def status(results: pd.Series) -> pd.Series:
    """For each cell of a column of results, `PENDING` if it is blank, `FAILED` or `DONE`."""
    words = results if results.dtype.kind in "biuf" else as_text(results).str.lower()
    pending = words.isna() | words.isin(["", "nan", PENDING])
    return pd.Series(DONE, results.index).mask(pending, PENDING).mask(words.isin([FAILED]), FAILED)


def plain_name(name: object) -> str:
    """Without regard to letter case, spaces, underscores, and an apostrophe that marks text."""
    text = unicodedata.normalize("NFKC", str(name)).removeprefix("'")
    return " ".join(text.replace("_", " ").casefold().split())


def nearest(wanted: object, names: Sequence[object]) -> str:
    """A sentence that offers the closest of `names`, if one is close."""
    plain = {plain_name(name): name for name in names}
    close = difflib.get_close_matches(plain_name(wanted), plain, n=1)
    return f" Did you mean {plain[close[0]]!r}?" if close else ""


def _names(header: list[str]) -> list[str]:
    return [name or f"Unnamed: {place}" for place, name in enumerate(header)]


def _first_row(rows: pd.DataFrame, known: Sequence[object]) -> tuple[int, int, bool]:
    """How many known names the table's first row holds, its position, and if it is a header."""
    sample = rows.head(1000).fillna("").to_numpy().tolist()
    filled = [list(filter(None, row)) for row in sample]
    usual, names = mode(map(len, reversed(filled))), {plain_name(name) for name in known}
    hits = {
        place: len(names & {plain_name(cell) for cell in cells if not _is_number(cell)})
        for place, cells in enumerate(filled)
        if 2 * len(cells) > usual
    }
    if hits[start := max(hits, key=hits.__getitem__)]:
        return hits[start], start, True
    if len(filled[start]) > 2 and filled[start] == [str(n) for n in range(len(filled[start]))]:
        raise ValueError(f"{filled[start]} may be a header or a measurement. Name the columns.")
    # A header has text above at least half of the numbers; less is a bad cell in a measurement.
    pairs = zip(sample[start], sample[max(hits)], strict=True)
    tops = [top for top, bottom in pairs if top and _is_number(bottom)]
    return 0, start, 2 * sum(map(_is_number, tops)) <= len(tops)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, re.sub(r"[.,\s]", "", cell), re.IGNORECASE))


def _aligned(rows: pd.DataFrame, width: int) -> pd.DataFrame:
    """Extra empty cells are harmless only in all rows alike: in one, its cells may have shifted."""
    widths, spilt = rows.notna().sum(axis=1), rows.iloc[:, width:].fillna("").ne("").any(axis=1)
    for row in rows.index[spilt | (widths != max(width, widths.min()))][:1]:
        raise ValueError(
            f"Row {row} has {widths[row]} cells, not {width}: {rows.loc[row].dropna().tolist()}. "
            "Give every row one cell a column, and quote cells that hold the separator."
        )
    return rows.iloc[:, :width]


def _starts_with_units(
    cells: pd.DataFrame, known: Sequence[object], labels: Sequence[object]
) -> bool:
    """Whether the first row has no number and no label that recurs, but text above numbers."""
    above_numbers = False
    for name, column in cells.head(1000).items():
        top, *below = column.tolist() or [""]
        if re.search(r"(?<![\w^-])\d(?!/)", top) or top.lower() in (PENDING, FAILED, "nan"):
            return False
        if top and (top in below or top in labels):
            return False
        is_reward = plain_name(name) in map(plain_name, known[:1])
        above_numbers |= bool(top) and (is_reward or any(map(_is_number, below)))
    return above_numbers
