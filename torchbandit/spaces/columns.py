"""A DataFrame of arm features as model inputs: numbers as they are, text one-hot."""

from __future__ import annotations

import re
import reprlib
import unicodedata
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Shaped

if TYPE_CHECKING:
    import pandas as pd

MAX_LEVELS = 256

NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)"
# A number in a form that we do not read: "12 mg", "<0.5", "(3)", "1,200.5", "$4", "20%".
_DRESSED_NUMBER = re.compile(r"[-+\u2212<>~=$€£(\s]*\d[\d.,'\s]*(?:[-)]|[%°]\w*|\s\S+)?")
_NUMBER_AND_SUFFIX = re.compile(r"[-+]?\d[\d.,]*([^\W\d]+)")
_PLACEHOLDER = re.compile(r"n/?a|n\.?d\.?|none|null|[-?.]*|#.+[!?]|#n/a", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Columns:
    """Encoded features. `values` and `groups` go by encoded column, the rest by source column."""

    values: Float[np.ndarray, "M d"]
    names: list[Hashable]
    groups: list[int]
    categorical: list[bool]
    levels: list[list[Any]]  # in one-hot order; empty for a numeric column

    def encode(self, cells: Mapping[Hashable, Any]) -> Float[np.ndarray, "m d"]:
        """New rows, as a column for each of `names`, encoded as `values` is."""
        import pandas as pd

        frame = pd.DataFrame(cells)
        columns = [
            _categories(frame[name]) if categorical else read_numbers(frame[name])
            for name, categorical in zip(self.names, self.categorical, strict=True)
        ]
        return _stack(columns, self.levels)


def encode_columns(frame: pd.DataFrame) -> Columns:
    """Encode M arms. Text, bool and categorical columns may have up to `MAX_LEVELS` levels."""
    if frame.empty:
        raise ValueError(f"The features need a row and a column, but have shape {frame.shape}.")
    require_distinct(list(frame.columns))
    columns = [read_column(column) for _, column in frame.items()]
    levels = [levels_of(column) for column in columns]
    return Columns(
        values=_stack(columns, levels),
        names=list(frame.columns),
        groups=[source for source, own in enumerate(levels) for _ in range(len(own) or 1)],
        categorical=[bool(own) for own in levels],
        levels=levels,
    )


def is_log_spaced(values: Shaped[np.ndarray, " M"]) -> bool:
    """Whether the distinct values are clearly spaced by ratios rather than by differences.

    That takes three or more positive levels that span a factor of 8, and logarithms that lie
    at most a third as far from even spacing as the levels themselves do.
    """
    levels = np.unique(np.asarray(values, dtype=np.float64))
    if len(levels) < 3 or not 0 < 8 * levels[0] <= levels[-1] < np.inf:
        return False

    def unevenness(x: np.ndarray) -> float:
        return np.abs((x - x[0]) / (x[-1] - x[0]) - np.linspace(0, 1, len(x))).mean()

    return bool(3 * unevenness(np.log(levels)) <= unevenness(levels))


def read_column(column: pd.Series, decimal: str = ".") -> pd.Series:
    """The column as numbers or as a pandas categorical, in which a blank cell is the label "".

    Text that is mostly numbers must be all numbers, so that one bad cell cannot turn a quantity
    into categories. A column that is categorical already stays so.
    """
    if column.dtype.kind in "mMc":
        raise ValueError(f"Column {column.name!r} has type {column.dtype}: make it real or text.")
    if column.dtype.kind in "iuf":
        return read_numbers(column)
    if is_text(column) or column.dtype.kind == "b" or not _mostly_numbers(column):
        return _categories(column)
    advice = " If these are labels, start them with a letter, or use the dtype 'category'."
    numbers = read_numbers(column, decimal, advice)
    # 20 is 20.0, but as versions 3.1 and 3.10 differ, and as codes 7 and 07.
    spelt = as_text(column[first := ~column.duplicated()]).str.replace(r"[.,]0*$", "", regex=True)
    plain = (~spelt.duplicated() & spelt.str.fullmatch(r"\d[\d.,]*")).to_numpy(bool)
    spelt, values = spelt[plain], numbers[first].to_numpy()[plain]
    if (again := numbers[first][plain].duplicated().to_numpy()).any():
        problem = f"may be the number {spelt[values == values[again][0]].iloc[0]} or another label."
        raise cell_error(spelt, again, f"{problem} Write equal numbers alike.{advice}")
    return numbers


def read_numbers(column: pd.Series, decimal: str = ".", advice: str = "") -> pd.Series:
    """The column as int64 or float64: NaN if empty, 1 or 0 if all are true or false."""
    if column.dtype.kind in "biuf":
        whole = column.dtype.kind == "i" and not column.hasnans
        return column.astype("int64" if whole else "float64")
    text = as_text(column).str.replace("\u2212", "-")
    if text.str.fullmatch(r"-?[0-9]{1,18}").all():
        return text.astype("int64[pyarrow]").astype("int64")
    if text.str.fullmatch("(?:true|false)?", case=False).all():
        return (text.str.lower() == "true").astype("float64").mask(text == "")
    readable = text.str.fullmatch(f"(?:{NUMBER})?".replace(r"\.", f"[{decimal}]"), case=False)
    if not readable.all():
        example = f"1200{decimal}5"
        if text[~readable].iloc[0].endswith("%"):
            advice = " 5% may mean 5 or 0.05, so take away the sign or the cells' percent format."
        raise cell_error(column, ~readable, f"is not a plain number such as {example}.{advice}")
    text = text.str.replace(decimal, ".").mask(text == "", "nan")
    return text.astype("float64[pyarrow]").astype("float64")


def as_text(column: pd.Series) -> pd.Series:
    """Each cell as text without spaces around it, and "" if it is missing."""
    return column.astype("string[pyarrow]").fillna("").str.strip()


def is_text(column: pd.Series) -> bool:
    """Whether `read_column` made categories of this column."""
    return column.dtype.name == "category"


def levels_of(column: pd.Series) -> list[Any]:
    """The categories that occur in a column from `read_column`; none if it is numeric."""
    levels = column.cat.remove_unused_categories().cat.categories if is_text(column) else []
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {column.name!r} has {len(levels):,} different labels, and the limit is "
            f"{MAX_LEVELS}. Leave it out, or replace it with numbers that describe each label."
        )
    return list(levels)


def require_complete(column: pd.Series) -> None:
    """Refuse a missing or infinite number in a column from `read_column`."""
    if not is_text(column) and (bad := ~np.isfinite(column)).any():
        raise cell_error(column, bad, "is missing or infinite. Correct it, or leave out the row.")


def require_distinct(names: list[Any]) -> None:
    """Refuse two columns of one name."""
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"More than one column is named {repeated!r}. Rename one.")


def describe_column(name: Hashable, content: list[Any] | np.ndarray) -> str:
    """One line on a column, from its list of categories or its array of numbers."""
    if isinstance(content, np.ndarray):
        scale = ", log-spaced" if is_log_spaced(content) else ""
        span = f"from {content.min():g} to {content.max():g}"
        return f"{name}: number, {len(np.unique(content)):,} levels {span}{scale}"
    line = f"{name}: category, {len(content)} levels {reprlib.repr(list(map(str, content)))}"
    pairs = lookalikes(content)[:1]
    return line + "".join(f"; {a!r} and {b!r} look alike but count as different" for a, b in pairs)


def lookalikes(labels: list[Any]) -> list[tuple[Any, Any]]:
    """Pairs that may be two spellings of one label. They are not merged: CO is not Co."""
    firsts = {loose(label): label for label in reversed(labels)}
    return [(first, label) for label in labels if (first := firsts[loose(label)]) is not label]


def tidy(label: object) -> str:
    """Without regard to spaces, and to how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", str(label)).split())


def loose(label: object) -> str:
    """Without regard to letter case, the width of letters and a full stop."""
    return tidy(unicodedata.normalize("NFKC", str(label))).casefold().rstrip(".")


def _mostly_numbers(column: pd.Series) -> bool:
    """Whether half or more of the distinct cells are numbers, dressed up or not."""
    distinct = column.dropna().drop_duplicates()
    sample = distinct.iloc[:: len(distinct) // 1000 + 1]
    cells = [cell for raw in sample if not _PLACEHOLDER.fullmatch(cell := str(raw).strip())]
    numbers = sum(
        bool(re.fullmatch(NUMBER, cell.replace(",", "."), re.I) or _DRESSED_NUMBER.fullmatch(cell))
        for cell in cells
    )
    # "5mg" and "10mg" share a unit, whereas "4a" and "4b" are labels.
    suffixes = [found[1] for cell in cells if (found := _NUMBER_AND_SUFFIX.fullmatch(cell))]
    if len(suffixes) > 1 and len(set(suffixes)) == 1:
        numbers += len(suffixes)
    return 2 * numbers >= len(cells) > 0


def _categories(column: pd.Series) -> pd.Series:
    """Labels in order of first appearance, equal when they differ only in their spaces."""
    import pandas as pd

    if is_text(column) and not column.hasnans:
        return column
    try:
        codes, raw = column.factorize()
    except TypeError as error:
        raise ValueError(f"Column {column.name!r} must hold one value a cell ({error}).") from None
    labels = [tidy(x) if isinstance(x, str) else x for x in raw.tolist()]
    merged, levels = pd.Series(labels + [""] * column.hasnans, dtype=object).factorize()
    return pd.Series(
        pd.Categorical.from_codes(merged[codes], levels), column.index, name=column.name
    )


def _stack(columns: list[pd.Series], levels: list[list[Any]]) -> Float[np.ndarray, "m d"]:
    blocks = []
    for column, own in zip(columns, levels, strict=True):
        if not own:
            require_complete(column)
            blocks.append(column.to_numpy()[:, None])
            continue
        place = {level: position for position, level in enumerate(own)}
        known = np.array([place.get(level, -1) for level in column.cat.categories], dtype=int)
        codes = known[column.cat.codes.to_numpy()]
        if (codes < 0).any():
            raise cell_error(column, codes < 0, f"is not one of the known categories {own}.")
        blocks.append(codes[:, None] == np.arange(len(own)))
    return np.concatenate(blocks, axis=1, dtype=np.float64)


def cell_error(column: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> ValueError:
    """An error on the first bad cell."""
    first = int(np.argmax(np.asarray(bad, dtype=bool)))
    value = column.iloc[first]
    shown = repr(value) if isinstance(value, str) else "the value"
    return ValueError(f"Column {column.name!r}, row {column.index[first]}: {shown} {problem}")
