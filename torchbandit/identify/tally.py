"""What each arm has paid so far."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchbandit.live.bandit import Bandit
from torchbandit.live.ledger import ARM, POINT, REWARD, STATUS, Status
from torchbandit.spaces.arms import Arms
from torchbandit.tensors import as_double


class Tally(NamedTuple):
    """Each arm's number of rewards, their mean, and their sum of squares about that mean.

    `binary` marks the problems in which every reward was 0 or 1.
    """

    count: Float[Tensor, "*B M"]  # type: ignore[assignment]
    mean: Float[Tensor, "*B M"]
    scatter: Float[Tensor, "*B M"]
    binary: Bool[Tensor, "*B"]

    @staticmethod
    def of_counts(conversions: Any, visitors: Any) -> "Tally":
        """For rewards of 0 and 1: how many were 1, out of how many."""
        count = as_double(visitors, "visitors")
        total = as_double(conversions, "conversions", count.device)
        if total.shape != count.shape or not count.dim():
            raise ValueError(
                "conversions and visitors must be lists of equal length, but have shapes "
                f"{list(total.shape)} and {list(count.shape)}"
            )
        whole = (total.frac() == 0) & (count.frac() == 0)
        if not (valid := whole & (total >= 0) & (total <= count)).all():
            raise ValueError(
                "counts must be whole numbers with 0 <= conversions <= visitors, not "
                f"{total[~valid][0]:g} conversions of {count[~valid][0]:g} visitors"
            )
        mean = total / count.clamp_min(1)
        return Tally(count, mean, total * (1 - mean), valid.all(-1))

    @staticmethod
    def of(bandit: Bandit, bounds: tuple[float, float] | None = None) -> "Tally":
        """From the rewards as they were told, each of which must lie within any `bounds`."""
        arms, table = count_arms(bandit), bandit._ledger.table
        if bandit.gp.forgetting or bandit._engine.contexts:
            raise ValueError("with a context or drift, an arm has no one mean reward to identify")
        done = table[..., STATUS] == Status.DONE
        problems, problem = done.shape[1], done.nonzero()[1]
        rows, space = table[done], bandit.space
        arm = rows[:, ARM] if isinstance(space, Arms) else space.identify(rows[:, POINT:])[1].arm
        reward, cell = rows[:, REWARD], problem * arms + np.asarray(arm).astype(int)
        if bounds is not None and (outside := (reward < bounds[0]) | (reward > bounds[1])).any():
            raise ValueError(f"the reward {reward[outside][0]} is outside the bounds {bounds}")

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(cell, values, problems * arms).astype(float)

        # Sums about one of an arm's own rewards leave equal rewards with no scatter at all.
        mean, count = np.zeros(problems * arms), total(np.ones_like(reward))
        mean[cell] = reward
        mean += total(reward - mean[cell]) / count.clip(1)
        parts = [
            part.reshape(-1, arms) for part in (count, mean, total((reward - mean[cell]) ** 2))
        ]
        binary = np.bincount(problem, (reward != 0) & (reward != 1), problems) == 0
        tensors = (torch.from_numpy(part).to(bandit.device) for part in (*parts, binary))
        return Tally(*map(bandit._shapes.for_user, tensors))


def count_arms(bandit: Bandit) -> int:
    if not isinstance(bandit, Bandit):
        raise TypeError(f"expected a tb.Bandit, not {type(bandit).__name__}")
    if bandit.space.grid is None:
        raise ValueError(f"identification needs a finite set of arms, not {bandit.space}")
    return len(bandit.space.grid)
