"""The results of one policy on one environment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.envs.base import Env
from torchbandit.spaces.base import Actions
from torchbandit.study.host import FRAME_REMEDY, check_fits
from torchbandit.study.measures import accumulated, measure_name
from torchbandit.study.settings import Settings
from torchbandit.tensors import CPU

if TYPE_CHECKING:
    import pandas as pd

# Host tensors whose first axis is the problem. Those of a recommendation have no axis of rounds.
Columns = dict[str, Tensor]


class EnvInfo(NamedTuple):
    """What reading results needs to know of their environment."""

    names: list[str]
    minimize: bool
    optimum_is_estimate: bool
    # Every action of a finite space, so that a round need only keep its row number.
    features: Float[Tensor, "M d"] | None

    @staticmethod
    def of(env: Env) -> "EnvInfo":
        grid, features = env.space.grid, None
        if grid is not None:
            features = env.space.decode(Actions(grid, torch.arange(len(grid), device=CPU)))
        return EnvInfo(list(env.space.names), bool(env.minimize), env.optimum_is_estimate, features)


def kept_rounds(settings: Settings) -> Int[Tensor, " T"]:
    return (torch.arange(1, settings.kept + 1, device=CPU) * settings.every).clamp_max(
        settings.rounds
    )


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """Float64 tensors on the CPU, with a row for each problem and a column for each kept round.

    Regret is measured on the noiseless mean. It is NaN in a failed round, and everywhere if the
    optimum is unknown; `measure` then gives noiseless values in its place.
    """

    data: Columns
    settings: Settings
    # Each row's problem number. Only an unfinished study leaves gaps.
    problems: Int[Tensor, " B"]
    # Time spent on the rounds, summed over shards. The recommendation is not counted.
    seconds: float
    env_info: EnvInfo

    @property
    def knows_optimum(self) -> bool:
        return "regret" in self.data

    @property
    def rounds(self) -> Int[Tensor, " T"]:
        """Each column's round, counted from 1."""
        return kept_rounds(self.settings)

    @property
    def rewards(self) -> Float[Tensor, "B T"]:
        return self.data["reward"]

    @property
    def regret(self) -> Float[Tensor, "B T"]:
        return self._regret("instant")

    @property
    def cumulative_regret(self) -> Float[Tensor, "B T"]:
        return self._regret("cumulative")

    @property
    def average_regret(self) -> Float[Tensor, "B T"]:
        return self._regret("average")

    @property
    def simple_regret(self) -> Float[Tensor, "B T"]:
        """The regret of the best action played so far."""
        return self._regret("simple")

    @property
    def recommended_regret(self) -> Float[Tensor, " B"]:
        """The regret of the action with the highest posterior mean after the last round."""
        return self._regret("recommended")

    @property
    def failures(self) -> Int[Tensor, " B"]:
        """How many rounds failed."""
        return self.data["failures"]

    @cached_property
    def actions(self) -> Float[Tensor, "B T d"]:
        return self._actions("")

    @property
    def recommended_action(self) -> Float[Tensor, "B d"]:
        return self._actions("recommended_")

    @property
    def arms(self) -> Int[Tensor, "B T"] | None:
        """The row numbers of the actions, on a finite space."""
        return None if self.env_info.features is None else self._kept("arm").long()

    @property
    def recommended_arm(self) -> Int[Tensor, " B"] | None:
        return None if self.env_info.features is None else self._kept("recommended_arm").long()

    @property
    def contexts(self) -> Float[Tensor, "B T c"] | None:
        return self.data.get("context") if self.settings.actions else self._kept("context")

    def measure_name(self, kind: str) -> str:
        """The name of a kind of measure: instant, cumulative, average, simple or recommended."""
        return measure_name(kind, self.knows_optimum)

    def measure(self, kind: str) -> Tensor:
        """Regret of this kind or, if the optimum is unknown, the noiseless value."""
        name = self.measure_name(kind)
        if kind == "average":
            return self.measure("cumulative") / self.rounds
        if kind in ("cumulative", "simple") and name not in self.data:
            self.data[name] = accumulated(self.measure("instant"), kind, self.lower_is_better)
        return self._kept(name)

    @property
    def lower_is_better(self) -> bool:
        return self.knows_optimum or self.env_info.minimize

    def to_frame(self) -> "pd.DataFrame":
        """A row for each problem and kept round."""
        import pandas as pd

        # Six columns, up to six more in temporaries and running totals, and the actions.
        actions = len(self.env_info.names) if self.settings.actions else 0
        copies = 1 if self.env_info.features is None else 2
        check_fits(self.rewards.nbytes * (12 + copies * actions), "the frame", FRAME_REMEDY)
        columns: dict[str, Any] = {
            "problem": self.problems.repeat_interleave(len(self.rounds)),
            "round": self.rounds.repeat(len(self.problems)),
            "reward": self.rewards.flatten(),
        }
        for kind in ("instant", "cumulative", "simple"):
            columns[self.measure_name(kind)] = self.measure(kind).flatten()
        if self.settings.actions:
            if self.arms is not None:
                columns["arm"] = self.arms.flatten()
            if self.contexts is not None:
                for place, values in enumerate(self.contexts.flatten(0, -2).T):
                    columns[f"context{place}"] = values
            for name, values in zip(
                self.env_info.names, self.actions.flatten(0, -2).T, strict=True
            ):
                taken = name in columns or name in ("environment", "policy")
                columns[f"action_{name}" if taken else name] = values
        return pd.DataFrame({name: values.numpy() for name, values in columns.items()})

    def unbatched(self) -> "Run":
        """A run of one problem, without the axis of problems."""
        return replace(self, data={name: values.squeeze(0) for name, values in self.data.items()})

    def __repr__(self) -> str:
        return f"Run({len(self.problems):,} problems, {self.settings.rounds:,} rounds)"

    def _regret(self, kind: str) -> Tensor:
        values = self.measure(kind)
        return values if self.knows_optimum else torch.full_like(values, torch.nan)

    def _actions(self, prefix: str) -> Tensor:
        if self.env_info.features is None:
            return self._kept(f"{prefix}x")
        return self.env_info.features[self._kept(f"{prefix}arm")]

    def _kept(self, name: str) -> Tensor:
        if name not in self.data:
            option = "recommend" if name.startswith("recommended") else "actions"
            raise ValueError(f"this run was made with {option}=False, so that was not kept")
        return self.data[name]
