"""The Pareto front of a bandit's played actions, as a table and as a volume."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.engine import Engine
from torchbandit.live import history
from torchbandit.live.ledger import DONE, Records, table_of
from torchbandit.live.looks import Look, checked_confidence
from torchbandit.live.progress import actions_of
from torchbandit.outcomes.goals import Outcomes
from torchbandit.spaces.arms import Arms
from torchbandit.spaces.base import Actions
from torchbandit.tensors import CPU, DOUBLE, as_double

if TYPE_CHECKING:
    import pandas as pd

# In encoded units: an action that was asked for and its record differ only by rounding.
SAME_ACTION = 1e-6


class Front(NamedTuple):
    """For each action on it, the record of its first trial and what is known of its outcomes."""

    records: Records
    expected: Float[np.ndarray, "m k"]
    observed: Float[np.ndarray, "m k"]
    feasibility: Float[np.ndarray, " m"]


def to_frame(look: Look, confidence: float) -> "pd.DataFrame":
    outcomes, front = _outcomes(look, "front"), _front(look, confidence)
    first = outcomes.objectives[0]
    order = np.lexsort(
        (-front.expected[:, first] * outcomes.signs[first], front.records["problem"])
    )
    records, expected, observed, feasibility = (own[order] for own in front)
    after = dict(zip(history.column_names(look.settings, "reward"), expected.T, strict=True))
    if outcomes.constraints:
        after["probability_feasible"] = feasibility
    after |= {f"{name}_observed": own for name, own in zip(outcomes.names, observed.T, strict=True)}
    return history.with_actions(look.settings, records, after)


def hypervolume(look: Look, reference: Any, confidence: float) -> Any:
    outcomes, front = _outcomes(look, "hypervolume"), _front(look, confidence)
    volumes = [
        volume(outcomes, front.expected[front.records["problem"] == number], reference)
        for number in look.numbers.tolist()
    ]
    if not look.settings.batched:
        return volumes[0]
    return torch.tensor(volumes, dtype=DOUBLE, device=look.settings.device)


def volume(outcomes: Outcomes, front: Float[np.ndarray, "m k"], reference: Any) -> float:
    """Under points that are known to be feasible, from the `reference` that a user gives."""
    names = [outcomes.names[place] for place in outcomes.objectives]
    objectives = Outcomes({name: outcomes.goals[name] for name in names})
    given = _reference(names, reference)
    if not len(values := torch.from_numpy(front[:, outcomes.objectives])):
        return 0.0
    point = given.where(given.isfinite(), objectives.reference(values))
    return objectives.hypervolume(values, point)


def _front(look: Look, confidence: float) -> Front:
    records, confidence = look.fleet.records, checked_confidence(confidence)
    records = records[records["status"] == DONE]
    parts = [Front(records[:0], records["reward"][:0], records["reward"][:0], np.empty(0))]
    for group, engine, state, context in look:
        if not len(own := records[np.isin(records["problem"], group.cohort.members)]):
            continue
        actions, on_front = engine.front(state, context, confidence)
        estimates: Any = engine.predict(state, actions.x, context)
        means = torch.stack([estimates[name].mean for name in look.settings.outcome_names], -1)
        chances = engine.feasibility(state, actions.x, context)
        row = on_front.nonzero()[:, 0].numpy(force=True)
        table = table_of(own, group.cohort.numbers)
        same = _same_action(engine, table, actions, on_front)
        table = table[row]
        same &= table["status"] == DONE
        front = Front(
            table[np.arange(len(row)), same.argmax(1)],
            means[on_front].numpy(force=True),
            _mean_readings(table, same),
            chances[on_front].numpy(force=True),
        )
        # A problem that has left the cohort has no records here.
        parts.append(Front(*(values[same.any(1)] for values in front)))
    return Front(*map(np.concatenate, zip(*parts, strict=True)))


def _same_action(
    engine: Engine, table: Records, actions: Actions, chosen: Bool[Tensor, "B rows"]
) -> Bool[np.ndarray, "m n"]:
    """For each chosen action, which of its problem's records have it."""
    played, row = actions_of(engine, table), chosen.nonzero()[:, 0]
    if isinstance(engine.space, Arms) and played.arm is not None and actions.arm is not None:
        same = played.arm[row] == actions.arm[chosen].unsqueeze(1)
    else:
        same = (played.x[row] - actions.x[chosen].unsqueeze(1)).abs().amax(-1) < SAME_ACTION
    return same.numpy(force=True)


def _mean_readings(table: Records, chosen: Bool[np.ndarray, "m n"]) -> Float[np.ndarray, "m k"]:
    measured = chosen[..., None] & ~np.isnan(table["reward"])
    count = np.nan_to_num(table["count"], nan=1.0).sum(1, where=measured)
    return table["reward"].sum(1, where=measured) / np.where(count > 0, count, np.nan)


def _reference(names: list[str], reference: Any) -> Float[Tensor, " objectives"]:
    """NaN for an objective whose part is not given."""
    if reference is None or isinstance(reference, Mapping):
        if unknown := [name for name in reference or () if name not in names]:
            raise ValueError(f"reference has {unknown[0]!r}, but the objectives are {names}")
        reference = [(reference or {}).get(name) for name in names]
    values = as_double(reference, "reference", CPU).reshape(-1)
    if len(values) != len(names) or values.isinf().any():
        raise ValueError(f"reference must have a finite value for each of the objectives {names}")
    return values


def _outcomes(look: Look, what: str) -> Outcomes:
    if look.settings.outcomes is None:
        raise ValueError(
            f"{what} needs named outcomes, as in Bandit(space, outcomes=...); for one reward, "
            "use best"
        )
    return look.settings.outcomes
