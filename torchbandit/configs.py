"""Reads TOML files, and checks the words that users write in them."""

import tomllib
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{file} is not valid TOML: {error}") from None


def check_known(
    names: Iterable[object], valid: Collection[str], kind: str, where: str = ""
) -> None:
    for name in names:
        if not isinstance(name, str) or name not in valid:
            nearest = get_close_matches(str(name).lower(), list(valid), 1, cutoff=0)
            hint = f"; did you mean {nearest[0]!r}? Valid: {', '.join(valid)}" if valid else ""
            raise ValueError(f"unknown {kind} {name!r}{where}{hint or ', which takes none'}")


def check_keys(entry: Mapping[str, Any], kinds: Mapping[str, Any], where: str) -> None:
    """`kinds` gives the type of each valid key."""
    check_known(entry, kinds, "key", f" in {where}")
    for key, value in entry.items():
        # To Python, true is a number.
        if not isinstance(value, kinds[key]) or (type(value) is bool and kinds[key] is not bool):
            kind = getattr(kinds[key], "__name__", kinds[key])
            raise ValueError(f"{key} in {where} must be of type {kind}, not {value!r}")
