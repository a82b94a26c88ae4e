"""What `record=` keeps of each decision."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.data import Data
from torchbandit.engine import Engine, State
from torchbandit.policies.base import Policy
from torchbandit.predictions import Prediction
from torchbandit.protocols import Context, Posterior
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions
from torchbandit.tensors import DOUBLE, as_double

NAMES = ("mean", "std", "truth", "alpha", "hyperparameters")
# Among a run's columns, a record is `record.NAME`, and the entries of a dict `record.NAME.KEY`.
PREFIX = "record."

# One of `NAMES`, or a user's function.
Record = str | Callable[[Posterior, Round, Actions], Any]
# Of the reward, or of each outcome.
Values = Float[Tensor, " B"] | dict[str, Float[Tensor, " B"]]


def as_records(record: Any) -> dict[str, Record]:
    """From a name, a dict by name, or a list of those."""
    several = isinstance(record, Iterable) and not isinstance(record, str | Mapping)
    records: dict[str, Record] = {}
    for entry in record if several else [] if record is None else [record]:
        if not isinstance(entry, str | Mapping):
            raise TypeError(f"record takes names or a dict {{name: function}}, not {entry!r}")
        records.update({entry: entry} if isinstance(entry, str) else entry)
    for name, own in records.items():
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a record's name must be text without a full stop, not {name!r}")
        if not callable(own) and own not in NAMES:
            raise ValueError(
                f"record takes {list(NAMES)} or functions (posterior, round, actions), not {own!r}"
            )
    return records


def nested(columns: Mapping[str, Tensor]) -> dict[str, Any]:
    """The records among a run's columns, as `run.records` gives them."""
    records: dict[str, Any] = {}
    for column in (column for column in columns if column.startswith(PREFIX)):
        name, _, key = column.removeprefix(PREFIX).partition(".")
        if key:
            records.setdefault(name, {})[key] = columns[column]
        else:
            records[name] = columns[column]
    return records


def listen_to_alpha(policy: Policy) -> list[Tensor | float]:
    """A list that gains each alpha that this private copy of a policy uses.

    Asking a schedule a second time could move it on, and so change the actions.
    """
    used: list[Tensor | float] = []
    if (alpha_at := getattr(policy, "alpha_at", None)) is not None:

        def listening(round: Round) -> Tensor | float:
            used.append(alpha_at(round))
            return used[-1]

        vars(policy)["alpha_at"] = listening
    return used


class Decision:
    """The moment after an action was chosen and before its reward. Nothing is worked out unasked.

    `state` is the one that `ask` gave, and `alpha` the one that the policy used, if any.
    """

    def __init__(
        self,
        engine: Engine,
        state: State,
        pending: Sequence[Data],
        context: Context,
        actions: Actions,
        truth: Float[Tensor, "B *k"],
        alpha: Tensor | float,
    ) -> None:
        self._engine, self._pending, self._context = engine, pending, context
        self._state = replace(state, asked=state.asked - 1, rounds=state.rounds - 1)
        self._actions, self._alpha, self._truth = actions, alpha, truth

    def records(self, wanted: Mapping[str, Record]) -> dict[str, Tensor]:
        columns = {}
        for name, own in wanted.items():
            if isinstance(own, str):
                value = getattr(self, own)
            else:
                # Copies, since the function may work in place.
                x, arm = self._actions
                actions = Actions(x.clone(), None if arm is None else arm.clone())
                value = own(self._posterior, self._round, actions)
            entries = value.items() if isinstance(value, Mapping) else [(None, value)]
            for key, values in entries:
                label = name if key is None else f"{name}.{key}"
                columns[PREFIX + label] = self._for_each_problem(values, label)
        return columns

    @property
    def mean(self) -> Values:
        return self._named([own.mean[:, 0] for own in self._predictions])

    @property
    def std(self) -> Values:
        return self._named([own.std[:, 0] for own in self._predictions])

    @property
    def truth(self) -> Values:
        return self._named(self._truth.view(len(self._truth), -1).unbind(1))

    @property
    def alpha(self) -> Float[Tensor, " B"]:
        return self._for_each_problem(self._alpha, "alpha").flatten()

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        return self._posterior.hyperparameters

    @cached_property
    def _posterior(self) -> Posterior:
        return self._engine.posterior(self._state, self._context)

    @cached_property
    def _round(self) -> Round:
        round = self._engine.round(self._state, self._pending, self._context)
        return replace(round, posterior=self._posterior, lagging=False) if round.lagging else round

    @cached_property
    def _predictions(self) -> list[Prediction]:
        outcomes, x = self._engine.outcomes, self._actions.x.unsqueeze(1)
        whole: Any = self._posterior
        each = [whole] if outcomes is None else [whole[name] for name in outcomes.names]
        return [own.in_reward_units(own(x)) for own in each]

    def _named(self, each: Sequence[Tensor]) -> Values:
        outcomes = self._engine.outcomes
        return each[0] if outcomes is None else dict(zip(outcomes.names, each, strict=True))

    def _for_each_problem(self, values: Any, name: str) -> Tensor:
        problems, device = len(self._truth), self._truth.device
        if isinstance(values, int | float):
            return torch.full((problems,), values, dtype=DOUBLE, device=device)
        if values is None:
            raise ValueError(f"the record {name!r} gave None; give NaN where it has no value")
        if not isinstance(values, Tensor) or values.is_floating_point():
            values = as_double(values, f"the record {name!r}")
        if values.dim() and len(values) != problems:
            raise ValueError(
                f"the record {name!r} needs a leading axis of {problems} problems, but has shape "
                f"{list(values.shape)}"
            )
        return values.detach().to(device).expand(problems, *values.shape[1:])
