"""Reads what a campaign varies and what it wants. docs/campaigns.md lists the keys."""

import codecs
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Real as Number
from pathlib import Path
from typing import Any

from torchbandit.configs import check_keys, check_known, read_toml
from torchbandit.files import FilePath
from torchbandit.outcomes.goals import AtLeast, AtMost, Goal, Maximize, Minimize, Outcomes
from torchbandit.policies.base import Policy
from torchbandit.policies.find_best import FindBest
from torchbandit.policies.safe import SafeUCB
from torchbandit.spaces.columns import tidy
from torchbandit.spaces.constraints import Forbid, Linear
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import Choice, Int, Parameter, Real
from torchbandit.tables.sheet import plain_name

_NUMBER = int | float
CAMPAIGN_KEYS: dict[str, Any] = {
    **dict.fromkeys(("parameters", "outcomes", "contexts", "safety", "table"), dict),
    **dict.fromkeys(("linear", "forbid"), list | dict),
    "seed": int,
    "repeats": bool,
}
RANGE_KEYS: dict[str, Any] = {
    **dict.fromkeys(("low", "high", "step"), _NUMBER),
    **dict.fromkeys(("log", "integer"), bool),
    "when": dict,
}
OPTION_KEYS: dict[str, Any] = {"options": list, "ordered": bool, "when": dict}
OUTCOME_KEYS = {"goal": str, **dict.fromkeys(("reference", "at_least", "at_most"), _NUMBER)}
LINEAR_KEYS: dict[str, Any] = {
    "sum": dict | list,
    **dict.fromkeys(("equals", "at_least", "at_most"), _NUMBER),
}
TABLE_KEYS = dict.fromkeys(("decimal", "encoding", "sheet"), str)
OBJECTIVES = {"maximize": Maximize, "minimize": Minimize}
LIMITS = {"at_least": AtLeast, "at_most": AtMost}


@dataclass(frozen=True, eq=False)
class Campaign:
    """`column_of` gives each outcome's column, since one column may have a goal and two limits."""

    space: Space
    contexts: Space | None
    outcomes: Outcomes
    column_of: dict[str, str]
    policy: Policy
    seed: int
    repeats: bool
    table_options: dict[str, str]

    @property
    def settings(self) -> dict[str, Parameter]:
        """The parameters, and then the contexts."""
        return self.space.parameters | (self.contexts.parameters if self.contexts else {})

    @property
    def labels(self) -> list[Any]:
        """The options of every parameter and context."""
        return [own for kind in self.settings.values() for own in getattr(kind, "options", ())]

    @cached_property
    def whole(self) -> set[str]:
        """The parameters whose every value is a whole number."""
        ranges = {name: own for name, own in self.settings.items() if isinstance(own, Real)}
        return {name for name, own in ranges.items() if {type(own.low), type(own.step)} == {int}}

    @property
    def measured(self) -> list[str]:
        """The columns of outcomes."""
        return list(dict.fromkeys(self.column_of.values()))


def read_campaign(source: FilePath | Mapping[str, Any]) -> Campaign:
    """From a TOML file, or a dict of the same shape."""
    if isinstance(source, Mapping):
        return _campaign(dict(source))
    entries = read_toml(path := Path(source).expanduser())
    with errors_in(path):
        return _campaign(entries)


@contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Starts the message of a mistake with where it is."""
    try:
        yield
    except (ValueError, TypeError) as error:
        named = str(error).startswith(str(place))
        raise ValueError(str(error) if named else f"{place}: {error}") from None


def is_number(value: object) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _campaign(entries: dict[str, Any]) -> Campaign:
    check_keys(entries, CAMPAIGN_KEYS, "the campaign")
    for section, example in (
        ("parameters", "heat = { low = 20, high = 120 }"),
        ("outcomes", 'yield = "maximize"'),
    ):
        if not entries.get(section):
            raise ValueError(f"the campaign needs [{section}], with a line such as {example}")
    _refuse_late_keys(entries)
    seen: dict[str, str] = {}
    for section in ("parameters", "contexts", "outcomes"):
        for name in entries.get(section, {}):
            place = f"{name!r} in [{section}]"
            if (first := seen.setdefault(plain_name(name), place)) != place:
                raise ValueError(f"{first} and {place} would be the same column")

    space = _space(entries["parameters"], "parameters")
    constraints: list[Linear | Forbid] = [
        *(_linear(entry, space) for entry in _listed(entries, "linear")),
        *(_forbid(entry, space) for entry in _listed(entries, "forbid")),
    ]
    goals, column_of = {}, {}
    for column, entry in entries["outcomes"].items():
        for later, goal in enumerate(goals_of(entry, f"the outcome {column!r}")):
            name = f"{column} ({type(goal).__name__})" if later else column
            goals[name], column_of[name] = goal, column
    outcomes = Outcomes(goals)
    return Campaign(
        space.subject_to(*constraints) if constraints else space,
        _space(entries["contexts"], "contexts") if entries.get("contexts") else None,
        outcomes,
        column_of,
        _safe_policy(entries["safety"], outcomes) if "safety" in entries else FindBest(),
        entries.get("seed", 0),
        entries.get("repeats", False),
        _table_options(entries.get("table", {})),
    )


def _refuse_late_keys(entries: dict[str, Any]) -> None:
    """In TOML, a line at the end of the file belongs to the last heading."""
    for section, own in entries.items():
        last = own[-1] if isinstance(own, list) and own else own
        for key in ("seed", "repeats") if isinstance(last, dict) else ():
            is_parameter = isinstance(entries["parameters"].get(key), dict | list)
            if isinstance(last.get(key), int) and not is_parameter:
                raise ValueError(
                    f"{key} stands under [{section}]. Move it to the top, above the first heading."
                )


def _space(entries: dict[str, Any], section: str) -> Space:
    parameters = {}
    for name, entry in entries.items():
        with errors_in(f"{name!r} in [{section}]"):
            parameters[name] = _parameter({"options": entry} if isinstance(entry, list) else entry)
    with errors_in(f"[{section}]"):
        return Space(**parameters)


def _parameter(entry: Any) -> Parameter:
    if isinstance(entry, dict):
        check_known(entry, RANGE_KEYS | OPTION_KEYS, "key")
    if not (isinstance(entry, dict) and ("options" in entry or {"low", "high"} <= set(entry))):
        raise ValueError(
            f'write {{ low = 20, high = 120 }} or {{ options = ["DMF", "THF"] }}, not {entry!r}'
        )
    if "options" in entry:
        check_keys(entry, OPTION_KEYS, "a parameter with options")
        return _choice(**entry)
    check_keys(entry, RANGE_KEYS, "a range")
    fields = {key: value for key, value in entry.items() if key != "integer"}
    if not entry.get("integer"):
        return Real(**fields)
    whole: dict[str, Any] = {
        key: int(own) for key, own in fields.items() if is_number(own) and own % 1 == 0
    }
    checked = Int(**{**fields, **whole})
    # Unlike an Int, this can learn from a row with a fraction.
    return Real(**vars(checked))


def _choice(options: list[Any], ordered: bool | None = None, **condition: Any) -> Choice:
    """Numbers are quantities, unless the user says that they have no order."""
    seen: dict[str, Any] = {}
    for option in options:
        if (first := seen.setdefault(tidy(option), option)) != option:
            raise ValueError(f"the options {first!r} and {option!r} would look alike in a table")
        if not isinstance(option, str | Number) or option != option:
            raise ValueError(f"an option must be text, a number, true or false, not {option!r}")
    if ordered is None and (ordered := all(map(is_number, options))):
        options = sorted(options)
    return Choice(options, ordered=bool(ordered), **condition)


def goals_of(entry: Any, where: str) -> list[Goal]:
    entry = {"goal": entry} if isinstance(entry, str) else entry
    if not (isinstance(entry, dict) and entry):
        raise ValueError(
            f'{where} must be "maximize", "minimize" or such as {{ at_most = 0.5 }}, not {entry!r}'
        )
    check_keys(entry, OUTCOME_KEYS, where)
    goals: list[Goal] = []
    with errors_in(where):
        if "goal" in entry:
            word = entry["goal"].strip().lower().replace("ise", "ize")
            check_known([word], OBJECTIVES, "goal")
            goals.append(OBJECTIVES[word](entry.get("reference")))
        elif "reference" in entry:
            raise ValueError('a reference needs goal = "maximize" or "minimize"')
        goals += [make(entry[key]) for key, make in LIMITS.items() if key in entry]
        if set(LIMITS) <= set(entry) and entry["at_least"] >= entry["at_most"]:
            raise ValueError("at_least must be below at_most")
    return goals


def _listed(entries: dict[str, Any], key: str) -> list[dict[str, Any]]:
    listed = [own] if isinstance(own := entries.get(key, []), dict) else own
    if not all(isinstance(entry, dict) for entry in listed):
        raise ValueError(f"{key} must be one or more [[{key}]] tables, not {own!r}")
    return listed


def _linear(entry: dict[str, Any], space: Space) -> Linear:
    check_keys(entry, LINEAR_KEYS, "[[linear]]")
    if not (terms := entry.get("sum")):
        raise ValueError('[[linear]] needs a sum, such as ["a", "b"] or { a = 1, b = 2.5 }')
    check_known(terms, space.names, "parameter", " in [[linear]]")
    weights = terms if isinstance(terms, dict) else {name: terms.count(name) for name in terms}
    with errors_in("[[linear]]"):
        return Linear(weights, **{key: own for key, own in entry.items() if key != "sum"})


def _forbid(entry: dict[str, Any], space: Space) -> Forbid:
    check_known(entry, space.names, "parameter", " in [[forbid]]")
    with errors_in("[[forbid]]"):
        return Forbid(**entry)


def _safe_policy(entry: dict[str, Any], outcomes: Outcomes) -> SafeUCB:
    check_keys(entry, {"risk": _NUMBER}, "[safety]")
    if not outcomes.constraints:
        raise ValueError("[safety] needs an outcome with a limit, such as heat = { at_most = 80 }")
    with errors_in("[safety]"):
        return SafeUCB(**entry)


def _table_options(entry: dict[str, Any]) -> dict[str, str]:
    check_keys(entry, TABLE_KEYS, "[table]")
    check_known([entry.get("decimal", ".")], [".", ","], "decimal mark", " in [table]")
    try:
        codecs.lookup(entry.get("encoding", "utf-8"))
    except LookupError as error:
        raise ValueError(f"[table]: {error}") from None
    return entry
