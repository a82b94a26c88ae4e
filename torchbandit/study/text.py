"""Writes tables of text in formats where users' names must stay text."""

import math
import re
import textwrap
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

LABELS = ("Environment", "Measure", "Policy")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # In braces, so that the end of the row before cannot take them for its own options.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def number(value: float, margin: float = math.nan) -> str:
    """To three significant figures, or as many as it takes to show `margin`."""
    if not math.isfinite(value) or value == 0:
        return "" if math.isnan(value) else f"{value:g}"
    power = math.floor(math.log10(abs(value)))
    digits = 3 if not margin > 0 else min(max(power - math.floor(math.log10(margin)) + 1, 3), 9)
    if -4 < power < 6:
        return f"{value:.{max(digits - 1 - power, 0)}f}"
    return f"{value:.{digits - 1}e}"


def estimate(row: pd.Series, name: str) -> str:
    mean, low, high = row[name], row[f"{name}_low"], row[f"{name}_high"]
    if math.isnan(low):
        return number(mean)
    return "{} [{}, {}]".format(*(number(value, high - mean) for value in (mean, low, high)))


def plain(cells: pd.DataFrame, note: str) -> str:
    rows = ["  ".join(row).rstrip() for row in _padded(cells, one_line)]
    rows.insert(1, "-" * max(map(len, rows)))
    return "\n".join([*rows, "", *textwrap.wrap(one_line(note), 96)])


def markdown(cells: pd.DataFrame, note: str) -> str:
    rows = _padded(cells, _markdown_text)
    rules = [
        "-" * (len(title) - 1) + ("-" if name in LABELS else ":")
        for name, title in zip(cells, rows[0], strict=True)
    ]
    lines = [f"| {' | '.join(row)} |" for row in (rows[0], rules, *rows[1:])]
    return "\n".join([*lines, "", _markdown_text(note), ""])


def latex(cells: pd.DataFrame, note: str) -> str:
    figures = {name: cells[name].map(_latex_figure) for name in cells if name not in LABELS}
    header, *rows = (
        " & ".join(row) + r" \\" for row in _padded(cells.assign(**figures), _latex_text)
    )
    alignment = "".join("l" if name in LABELS else "r" for name in cells)
    lines = [f"% {one_line(note)}", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header]
    return "\n".join([*lines, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def html(cells: pd.DataFrame, note: str) -> str:
    return f"{cells.to_html(index=False)}<p>{escape(note)}</p>"


def inert(frame: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def guard(value: Any) -> Any:
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    names = frame.select_dtypes(exclude="number")
    return frame.assign(**{name: names[name].map(guard) for name in names}).rename(index=guard)


def deliver(text: str, target: Any) -> str | None:
    if target is None:
        return text
    if hasattr(target, "write"):
        target.write(text)
    else:
        Path(target).expanduser().write_text(text, encoding="utf-8")
    return None


def _padded(cells: pd.DataFrame, quote: Any) -> list[tuple[str, ...]]:
    """The header and the rows, with labels quoted, in columns of even width."""
    columns = []
    for name in cells:
        texts = [name, *(map(quote, cells[name]) if name in LABELS else cells[name])]
        width = max(map(len, texts))
        columns.append(
            [text.ljust(width) if name in LABELS else text.rjust(width) for text in texts]
        )
    return list(zip(*columns, strict=True))


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", one_line(text))


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in one_line(text))


def _latex_figure(text: str) -> str:
    text = re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", text)
    text = text.replace("%", r"\%").replace(" [", r"\;[")
    return f"${re.sub(r',(?=[0-9])', '{,}', text)}$" if text else ""
