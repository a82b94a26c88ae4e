"""A table of measurements as a bandit."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.envs.base import Duration, Play, Problems
from torchbandit.envs.listed import Listed, ListedProblems
from torchbandit.outcomes.goals import Goal, Outcomes
from torchbandit.spaces.arms import Arms
from torchbandit.streams import Stream
from torchbandit.tables import read_measurements
from torchbandit.tensors import as_double


class Table(Listed):
    """Each distinct combination of features is an arm, and rows that share one are replicates.

    Args:
        frame_or_path: A DataFrame, a delimited text file or a workbook, with one measurement a row.
        reward: The column that holds the reward.
        features: The columns that describe an arm. By default all but ids and notes.
        minimize: Whether low rewards are good.
        resample: Whether a pull pays one of the arm's replicates at random, or else their mean.
        noise: The *standard deviation* of Gaussian noise to add.
        duration: How long a trial takes, as in `tb.Env`.
        decimal: The decimal mark, "." or ",", for a file whose numbers do not show it.
        outcomes: In place of `reward`, a goal for each of several columns, as in `tb.Env`.
    """

    def __init__(
        self,
        frame_or_path: pd.DataFrame | str | os.PathLike[str],
        reward: str | int | None = None,
        features: Sequence[str | int] | str | int | None = None,
        minimize: bool = False,
        resample: bool = False,
        noise: float | Mapping[str, float] = 0.0,
        *,
        duration: Duration = 1.0,
        decimal: str | None = None,
        outcomes: Mapping[str, Goal] | None = None,
    ) -> None:
        if (reward is None) == (outcomes is None):
            raise ValueError("a table needs either a reward or outcomes, which name its columns")
        paid = Outcomes(outcomes or {}).names if reward is None else reward
        self.measurements = table = read_measurements(frame_or_path, paid, features, decimal)
        self.resample = resample
        means = as_double(pd.DataFrame(table.rewards).groupby(table.arm_of_row).mean(), "rewards")
        means = means.reshape(-1, *table.rewards.shape[1:])
        super().__init__(Arms(table.arms), means, noise, minimize, duration, outcomes)

    def describe(self) -> str:
        """Which columns were used and how, which were not and why, and the rows skipped."""
        return self.measurements.describe()

    def draw(self, stream: Stream) -> Problems:
        return _Resampled(self, stream) if self.resample else super().draw(stream)

    def __repr__(self) -> str:
        return f"Table({self.space.size:,} arms, reward={self.measurements.reward!r})"


class _Resampled(ListedProblems):
    def __init__(self, env: Table, stream: Stream) -> None:
        super().__init__(env, stream)
        arm, rewards = env.measurements.arm_of_row, env.measurements.rewards
        self.readings = as_double(rewards[arm.argsort(kind="stable")], "rewards", stream.device)
        self.count = torch.from_numpy(np.bincount(arm)).to(stream.device)
        self.first = self.count.cumsum(0) - self.count

    def reward(self, play: Play, mean: Float[Tensor, "B *k"]) -> Float[Tensor, "B *k"]:
        place = (self.stream.child("replicate", play.t).uniform() * self.count[play.arm]).long()
        return super().reward(play, self.readings[self.first[play.arm] + place])
