"""Tells from their descriptions whether two environments, policies or models are the same."""

import math
import re
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

# Format 1 cut its descriptions to this many characters.
OLD_LENGTH = 300


def has_code(description: Any) -> bool:
    return _has(description, {"code"})


def is_plain(description: Any) -> bool:
    """Whether it has only torchbandit's parts and numbers, all of which a `repr` shows."""
    return not _has(description, {"code", "object", "tensor"})


def differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    """In words. Code may have any name, and a field that only one side has is no difference."""
    if _kind(old) != _kind(new) or not (isinstance(old, dict) or _same_value(old, new)):
        yield f"{place} was {_shown(old)}, not {_shown(new)}"
    elif not isinstance(old, dict):
        return
    elif "fields" in old:
        for name in (name for name in old["fields"] if name in new["fields"]):
            yield from differences(old["fields"][name], new["fields"][name], f"{place}.{name}")
    elif (items := _items(old)) is not None:
        others = _items(new) or {}
        if items.keys() != others.keys():
            sides = (list(own) if "dict" in old else f"{len(own)} long" for own in (items, others))
            yield "{} was {}, not {}".format(place, *sides)
        for key in (key for key in items if key in others):
            yield from differences(items[key], others[key], f"{place}[{key}]")
    elif "tensor" in old:
        yield from differences(old["tensor"], new["tensor"], place)
    elif old != new:
        yield f"{place} has other values"


def old_difference(stored: str, value: object, place: str) -> str | None:
    """Format 1 stored a `repr`, which lacks the newer fields. Those must have their defaults."""

    def text(value: Any) -> str:
        if not is_dataclass(value):
            return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
        shown = (
            f"{own.name}={text(getattr(value, own.name))}"
            for own in fields(value)
            if f"{own.name}=" in stored or not _is_default(getattr(value, own.name), own.default)
        )
        return f"{type(value).__qualname__}({', '.join(shown)})"

    given = " ".join(text(value).split())
    # A refactoring may rename a function or a class.
    old, new = (re.sub(r"<function \S+>|<\S+ object>", "code", own) for own in (stored, given))
    cut = len(stored) == OLD_LENGTH and new.startswith(old.rpartition(" ")[0])
    return None if old in (new, "code") or cut else f"{place} was {stored}, not {given}"


def _is_default(value: Any, default: Any) -> bool:
    return default is not MISSING and type(value) is type(default) and value == default


def _has(description: Any, keys: set[str]) -> bool:
    if isinstance(description, list):
        return any(_has(item, keys) for item in description)
    if not isinstance(description, dict):
        return False
    inner = description.get("fields", description)
    return bool(keys & description.keys()) or _has(list(inner.values()), keys)


def _kind(description: Any) -> Any:
    if not isinstance(description, dict):
        return None
    key, value = next(iter(description.items()))
    if key in ("class", "object"):
        return value, "fields" in description
    return "list" if key == "tuple" else key


def _items(description: dict[str, Any]) -> dict[Any, Any] | None:
    if "dict" in description:
        return {repr(key): item for key, item in description["dict"]}
    items = description.get("list", description.get("tuple"))
    return None if items is None else dict(enumerate(items))


def _same_value(old: Any, new: Any) -> bool:
    """Another machine may round a computed setting, such as an optimum, in its own way."""
    numbers = isinstance(old, float) and isinstance(new, float)
    return math.isclose(old, new, rel_tol=1e-14) if numbers else old == new


def _shown(description: Any) -> str:
    if not isinstance(description, dict):
        return repr(description)
    key, value = next(iter(description.items()))
    return value if isinstance(value, str) else f"a {key}"
