"""Which columns of a table are features, when the user names none."""

import math
import re

import pandas as pd

from torchbandit.spaces.columns import as_text
from torchbandit.tables.sheet import plain_name

# Such a column counts rows or repeats, even when its values recur, as in two files joined.
_COUNTER = re.compile(
    r"unnamed: \d+|#|(row|run|trial|entry|rep|replicate|repeat|seed)( ?(id|no\.?|number|#))?"
    r"|id|idx|index|level 0"
)
_ID = re.compile(r".+ (id|no\.?|nr\.?|#)|(sample|experiment|exp|well|) ?(id|number|no\.?|nr\.?|)")
_OUTCOME = re.compile(
    r"time\b|duration|elapsed|seconds|cost|loss|error|std|score|accuracy|yield|purity|conversion"
)


def choose_features(table: pd.DataFrame, after_reward: list[str]) -> dict[str, str]:
    """The columns to leave out, each with its reason. Where there are two readings, an error."""
    left_out, doubts, levels, varied = {}, {}, {}, []
    for name, column in table.items():
        distinct, word = as_text(column.drop_duplicates()).drop_duplicates(), plain_name(name)
        numbers = pd.to_numeric(distinct.head(1000).str.replace(",", "."), errors="coerce")
        whole = (numbers.astype(float) % 1 == 0).all()
        levels[name], label = len(distinct), whole or numbers.isna().mean() > 0.5
        unique = label and len(distinct) >= 0.9 * len(table)
        if len(distinct) == 1:
            left_out[name] = "the same in every row" if distinct.iloc[0] else "empty"
        elif (whole or unique) if _COUNTER.fullmatch(word) else (unique and _ID.fullmatch(word)):
            left_out[name] = "a row id or counter, by its name"
        elif re.fullmatch("(note|comment|remark)s?", word):
            left_out[name] = "notes, by its name"
        elif column.dtype.kind in "mM" or re.search(r"\b(date|datetime|timestamp)\b", word):
            doubts[name] = "a record of when or how long"
        elif unique or (whole and _ID.fullmatch(word)):
            doubts[name] = "an id"
        elif not label and 2 * len(distinct) > len(table):
            varied.append(name)

    candidates = [name for name in table if name not in left_out]
    if len(candidates) == 1:  # a 1-D grid, or a list of named arms
        return left_out
    late = [n for n in candidates if n in after_reward and candidates[0] not in after_reward]
    settings = [name for name in candidates if name not in [*doubts, *varied, *late]]
    counts = table[settings].value_counts(dropna=False) if settings and varied else []
    even = len(set(counts)) == 1 and 1 < len(counts) < len(table)
    grid = len(settings) > 1 and len(counts) == math.prod(levels[n] for n in settings) == len(table)
    for name in dict.fromkeys(varied + late):
        if grid and name in varied and name in late:
            left_out[name] = "another outcome: it follows the reward, beside a full grid"
        elif name in late or even or grid or _OUTCOME.search(plain_name(name)):
            doubts.setdefault(name, "another outcome")
    if doubts:
        doubts |= {name: "another outcome" for name in varied if name not in left_out | doubts}
        readings = "; ".join(f"column {n!r} may be a setting or {why}" for n, why in doubts.items())
        raise ValueError(
            f"Cannot tell which columns are features: {readings}. Give as `features` the columns "
            "that were set before measuring" + (f", such as {settings}." if settings else ".")
        )
    return left_out
