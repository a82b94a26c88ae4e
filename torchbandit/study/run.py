"""The results of one policy on one environment."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from torchbandit.envs.base import Env
from torchbandit.spaces.base import Actions, Domain
from torchbandit.study.bandits import Makers, made
from torchbandit.study.host import FRAME_REMEDY, check_fits
from torchbandit.study.measures import Running, measure_name
from torchbandit.study.pending import arrivals, fixed_times
from torchbandit.study.records import PREFIX, nested
from torchbandit.study.settings import Settings
from torchbandit.tensors import CPU, as_count, as_double, as_scalar

if TYPE_CHECKING:
    import pandas as pd

    from torchbandit.designs import Design
    from torchbandit.gp.model import GP
    from torchbandit.live.bandit import Bandit
    from torchbandit.policies.base import Policy

# Host tensors whose first axis is the problem. Those of a recommendation have no axis of rounds.
Columns = dict[str, Tensor]


class EnvInfo(NamedTuple):
    """What reading results needs to know of their environment."""

    names: list[str]
    minimize: bool
    optimum_is_estimate: bool
    # Every action of a finite space, so that a round need only keep its row number.
    features: Float[Tensor, "M d"] | None
    # What every trial takes, where no times are stored.
    duration: float = 1.0

    @staticmethod
    def of(env: Env) -> "EnvInfo":
        grid, features = env.space.grid, None
        if grid is not None:
            features = env.space.decode(Actions(grid, torch.arange(len(grid), device=CPU)))
        facts = list(env.space.names), bool(env.minimize), env.optimum_is_estimate, features
        return EnvInfo(*facts, float(env.duration) if isinstance(env.duration, Real) else 1.0)


def is_final(name: str) -> bool:
    """Whether a column has no axis of rounds."""
    return name == "failures" or name.startswith("recommended")


def kept_rounds(settings: Settings, after: int = 0) -> Int[Tensor, " T"]:
    turns = torch.arange(after // settings.every + 1, settings.kept() + 1, device=CPU)
    return (turns * settings.every).clamp_max(settings.rounds)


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
    makers: Makers
    # How many problems the study has, finished or not.
    total: int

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

    @cached_property
    def times(self) -> Float[Tensor, "B T"]:
        """When each round's trial finished. Trials that run at once may finish out of order."""
        if "time" in self.data:
            return self.data["time"]
        times = fixed_times(self.settings, self.env_info.duration)
        return times[self.rounds - 1].expand_as(self.rewards)

    @property
    def records(self) -> dict[str, Any]:
        """What `record=` asked for, by name: `[B, T, ...]`, or a dict of those."""
        return nested(self.data)

    def bandit(
        self,
        problem: int = 0,
        *,
        space: Domain | None = None,
        policy: "Policy | None" = None,
        model: "GP | None" = None,
        design: "Design | None" = None,
    ) -> "Bandit":
        """The problem with this number as a live bandit on the CPU, with all its trials told.

        A folder holds no code, so after `load_study` supply any part that has your own in it.

        Raises:
            ValueError: If there is no such problem, a part is missing, or the run did not keep
                every round's action.
        """
        from torchbandit.live.bandit import Bandit

        settings, numbers = self.settings, self.problems.tolist()
        if settings.every > 1 or not settings.actions:
            raise ValueError("a bandit needs every action, so run with every=1 and actions=True")
        if (problem := as_count(as_scalar(problem), "problem", least=0)) not in numbers:
            raise ValueError(f"this run of {len(numbers):,} problems has no problem {problem}")
        parts = made(
            self.makers, {"space": space, "policy": policy, "model": model, "design": design}
        )
        row = numbers.index(problem) if self.rewards.dim() > 1 else slice(None)
        trials = {
            "x": self.actions,
            "reward": self.rewards,
            "arm": self.arms,
            "context": self.contexts,
        }
        return Bandit.replayed(
            **parts,
            trials={name: own[row].numpy() for name, own in trials.items() if own is not None},
            arrivals=arrivals(settings, self.times[row]),
            problem=problem,
            total=self.total,
            seed=settings.seed,
            minimize=self.env_info.minimize,
            repeats=settings.repeats,
        )

    def measure_name(self, kind: str) -> str:
        """The name of a kind of measure: instant, cumulative, average, simple or recommended."""
        return measure_name(kind, self.knows_optimum)

    def measure(self, kind: str) -> Tensor:
        """Regret of this kind or, if the optimum is unknown, the noiseless value."""
        name = self.measure_name(kind)
        if kind == "average":
            return self.measure("cumulative") / self.rounds
        if kind in ("cumulative", "simple") and name not in self.data:
            self.data[name] = getattr(Running(self.measure("instant"), self.lower_is_better), kind)
        return self._kept(name)

    def measure_by_time(self, kind: str, times: Any) -> Float[Tensor, "B times"]:
        """A kind of measure over the trials that have finished by each of these times.

        Before the first has, it is NaN, and a total is 0. With `every=k` it moves on to a kept
        round once all trials up to that one have finished.
        """
        if self.measure_name(kind) == self.measure_name("recommended"):
            raise ValueError("a recommendation is made only once, so it has no curve")
        clock, order = self.clock.sort(dim=-1, stable=True)
        if self.settings.every > 1:
            values = self.measure(kind)
        else:
            data = {self.measure_name("instant"): self.measure("instant").gather(-1, order)}
            values = replace(self, data=data).measure(kind)
        times = as_double(times, "times", CPU).flatten().repeat(*clock.shape[:-1], 1)
        finished = torch.searchsorted(clock.contiguous(), times, right=True)
        return pad(values, (1, 0), value=0 if kind == "cumulative" else torch.nan).gather(
            -1, finished
        )

    @property
    def clock(self) -> Float[Tensor, "B T"]:
        """The times at which `measure_by_time` changes."""
        return self.data.get("latest_time", self.times)

    @property
    def lower_is_better(self) -> bool:
        return self.knows_optimum or self.env_info.minimize

    @property
    def times_are_rounds(self) -> bool:
        own = self.settings
        one_at_a_time = (own.batch, own.delay, own.workers) == (1, 0, 1)
        return one_at_a_time and "time" not in self.data and self.env_info.duration == 1

    def to_frame(self) -> "pd.DataFrame":
        """A row for each problem and kept round, with the records that are single numbers."""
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
        if not self.times_are_rounds:
            columns["time"] = self.times.flatten()
        for name in (name for name in self.data if name.startswith(PREFIX)):
            if self.data[name].numel() == self.rewards.numel():
                short = name.removeprefix(PREFIX)
                taken = short in (*columns, *self.env_info.names, "arm", "environment", "policy")
                columns[name if taken else short] = self.data[name].flatten()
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
