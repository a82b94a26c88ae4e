"""Records as a table, and observations or such a table as records."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from torchbandit.live import readings
from torchbandit.live.fleet import Fleet
from torchbandit.live.ledger import CANCELLED, PENDING, Records, Status, opened, ranks
from torchbandit.live.settings import Settings
from torchbandit.live.shapes import Shapes
from torchbandit.spaces.arms import Arms
from torchbandit.tensors import as_double

if TYPE_CHECKING:
    import pandas as pd

STATES = [status.name.lower() for status in Status]
# A parameter, a context or an outcome that has one of these names gains a suffix in a table.
OWN_COLUMNS = ("problem", "trial", "arm", "state", "message")


def to_frame(settings: Settings, records: Records, messages: dict[int, str]) -> "pd.DataFrame":
    """A row for each record, in the order of their problems."""
    records = records[records["problem"].argsort(kind="stable")]
    after = _renamed(settings.contexts.shown(records["context"]), OWN_COLUMNS)
    for field in ("reward", "noise", "count"):
        for name, values in zip(column_names(settings, field), records[field].T, strict=True):
            if field == "reward" or not np.isnan(values).all():
                after[name] = values
    after["state"] = np.array(STATES)[records["status"]]
    if messages:
        after["message"] = np.array([messages.get(n) for n in records["trial"].tolist()], object)
    return with_actions(settings, records, after)


def with_actions(settings: Settings, records: Records, after: dict[str, Any]) -> "pd.DataFrame":
    """A table of the records' problems, trials and actions, and `after` those more columns."""
    import pandas as pd

    names = ["problem"] * settings.batched + ["trial"] + ["arm"] * isinstance(settings.space, Arms)
    first = {name: records[name] for name in names}
    action = settings.space.columns(records["x"], first.get("arm"))
    return pd.DataFrame(first | _renamed(action, first.keys() | after.keys()) | after)


def column_names(settings: Settings, field: str) -> list[str]:
    """Those of each outcome's `reward`, `noise` or `count`."""
    if settings.outcomes is None:
        return [field]
    if field == "reward":
        return list(_renamed(dict.fromkeys(settings.outcome_names), OWN_COLUMNS))
    return [f"{name}_{field}" for name in settings.outcome_names]


def observations(
    fleet: Fleet, x: Any, rewards: Any, noise: Any, count: Any, context: Any, problems: Any
) -> tuple[Fleet, Records]:
    """What `Bandit.observe` was given, and a fleet that can take it, with its messages."""
    table, settings = _Table(fleet.settings, x), fleet.settings
    own = table.readings("reward")
    if rewards is None and (rewards := own) is None:
        raise ValueError(
            f"give the rewards, or a table with the columns {column_names(settings, 'reward')}"
        )
    shape = readings.reward_shape(settings, rewards)
    # Each row of such a table is for the problem that it names.
    by_row = settings.batched and problems is None and len(shape) == 1 and table.has("problem")
    numbers = fleet.numbers[:1] if by_row else fleet.chosen(problems)
    shapes = Shapes(None, settings.device) if by_row else fleet.shapes(numbers)
    points, actions = shapes.played(settings.space, x, shape == (shapes.problems, 1))
    n = points.shape[1]
    values = None
    if n:
        context = table.contexts(fleet.ledger.size > 0) if context is None else context
        fleet, values = fleet.given(context, shapes, n, grows=True)
        settings = fleet.settings
    records = opened(settings.record_type, n * shapes.size)
    grid = records.reshape(n, shapes.size).T
    grid["trial"], grid["problem"] = np.arange(n), numbers[:, None]
    readings.write_actions(settings.space, grid, points, actions.arm)
    if values is not None:
        grid["context"] = values
    readings.write_readings(settings, shapes, grid, n, reward=rewards)
    if shapes.size == 1:
        table.add_readings(records)
    elif count is None and not settings.models[0].likelihood_part.is_additive:
        count = table.readings("count")
    readings.write_readings(settings, shapes, grid, n, noise=noise, count=count)
    readings.finish(settings, records)
    if (states := table.states()) is not None:
        # A trial that was pending and now has a reward is done.
        silent = np.isnan(grid["reward"]).all(-1) & (states == PENDING)
        grid["status"] = np.where(silent | (states == CANCELLED), states, grid["status"])
    if by_row and n:
        records["problem"], records["trial"] = table.places(fleet)
    records["trial"] += fleet.ledger.size
    ledger = fleet.ledger
    if states is not None and table.has("message"):
        pairs = zip(grid["trial"][0].tolist(), x["message"], strict=True)
        messages = {trial: text for trial, text in pairs if isinstance(text, str)}
        ledger = ledger._replace(messages=ledger.messages | messages)
    return fleet._replace(ledger=ledger), records[records["trial"].argsort(kind="stable")]


class _Table:
    """The columns of `history` that come along with the points, if those are a DataFrame."""

    def __init__(self, settings: Settings, x: Any) -> None:
        self.settings, self.x = settings, x
        labels, space = set(getattr(x, "columns", ())), settings.space
        frame = getattr(space, "frame", None)
        theirs = {*space.names, *settings.outcome_names, *settings.contexts.names}
        theirs |= set(() if frame is None else frame.columns)
        own = labels - {name for name in theirs if f"{name}_value" not in labels}
        self.own = own | (labels & set(settings.outcome_names))

    def has(self, name: str) -> bool:
        return name in self.own and (
            name not in self.settings.outcome_names or f"{name}_value" in self.own
        )

    def readings(self, field: str) -> Any:
        """As `observe` takes them, or None."""
        names = self.settings.outcome_names or [field]
        found = {
            name: as_double(self.x[column].to_numpy(object, na_value=np.nan), column).numpy()
            for name, column in zip(names, column_names(self.settings, field), strict=True)
            if column in self.own
        }
        if field == "count":
            found = {name: np.nan_to_num(own, nan=1.0) for name, own in found.items()}
        return (found or None) if self.settings.outcomes else found.get(field)

    def add_readings(self, records: Records) -> None:
        """Noise and counts go with the table's own rewards, and counts also with a model's need."""
        settings = self.settings
        columns = zip(
            *(column_names(settings, f) for f in ("reward", "noise", "count")), strict=True
        )
        for place, (reward, noise, count) in enumerate(columns if self.own else ()):
            told = records["reward"][:, place]
            same = self.has("state") and reward in self.own
            same = same and np.array_equal(self._numbers(reward), told, equal_nan=True)
            additive = settings.models[place].likelihood_part.is_additive
            shapes = Shapes(None, settings.device)
            if noise in self.own and same and additive:
                shapes.noise(values := self._numbers(noise), len(records))
                records["noise"][:, place] = values
            if count in self.own and (same or not additive):
                shapes.count(np.nan_to_num(values := self._numbers(count), nan=1.0), len(records))
                records["count"][:, place] = values

    def contexts(self, settled: bool) -> Any:
        known = self.settings.contexts
        if not hasattr(self.x, "columns"):
            return None
        labels = list(self.x.columns)
        if known.names:
            columns = [f"{n}_value" if f"{n}_value" in labels else n for n in known.names]
            if not set(columns) <= set(labels):
                return None
            return self.x[columns].set_axis(known.names, axis=1)
        numbered = [f"context{place}" for place in range(len(labels))]
        if numbered := [name for name in numbered if name in self.own]:
            return self.x[numbered].to_numpy()
        if settled or self.states() is None or not self.has("trial"):
            return None
        # In a history, contexts stand between the action and the first outcome.
        first = column_names(self.settings, "reward")[0]
        action = self.settings.space.columns(*_no_action(self.settings))
        places = [labels.index(n) for key in action for n in (key, f"{key}_value") if n in labels]
        between = (
            labels[max(places) + 1 : labels.index(first)] if places and first in labels else []
        )
        if between:
            raise ValueError(
                f"the columns {between} may be contexts or not: pass context=table[{between}], "
                "or leave them out of the table"
            )
        return None

    def states(self) -> np.ndarray | None:
        """None unless the column `state` is a history's, and not, say, one of a country."""
        if not self.has("state"):
            return None
        states = [str(state).strip().lower() for state in self.x["state"]]
        if unknown := [state for state in states if state not in STATES]:
            if self.has("trial") and len(unknown) < len(states):
                raise ValueError(f"a trial's state must be one of {STATES}, not {unknown[0]!r}")
            return None
        return np.array([STATES.index(state) for state in states], dtype=np.int64)

    def places(self, fleet: Fleet) -> tuple[np.ndarray, np.ndarray]:
        """Each row's problem, and its trial counted from 0."""
        fleet.require_problems(problem := self._numbers("problem"))
        problem = problem.astype(np.int64)
        if self.has("trial"):
            trial = np.unique(self.x["trial"].to_numpy(), return_inverse=True)[1]
            if not ranks(trial * len(fleet.home) + problem).any():
                return problem, trial
        return problem, ranks(problem)

    def _numbers(self, column: str) -> np.ndarray:
        return as_double(self.x[column].to_numpy(object, na_value=np.nan), column).numpy()


def _no_action(settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    records = opened(settings.record_type, 0)
    return records["x"], records["arm"]


def _renamed(columns: Mapping[Any, Any], taken: Any) -> dict[Any, Any]:
    return {f"{name}_value" if name in taken else name: own for name, own in columns.items()}
