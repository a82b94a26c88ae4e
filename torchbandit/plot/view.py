"""What figures need to know of one bandit."""

from typing import Any

import numpy as np
import torch

from torchbandit.designs import DEFAULT_SIZE
from torchbandit.live.bandit import Bandit
from torchbandit.live.ledger import COUNT, POINT, REWARD, STATUS, Status
from torchbandit.live.tune import Result
from torchbandit.plot.sides import sides_of
from torchbandit.policies.thompson import Thompson


class View:
    """One problem of a bandit, in NumPy and the user's units."""

    def __init__(self, bandit: Bandit | Result, problem: int, context: Any = None) -> None:
        if not isinstance(bandit, Bandit | Result):
            raise TypeError(f"this figure is of a Bandit or a Result, not {bandit!r}")
        self.bandit = bandit.bandit if isinstance(bandit, Result) else bandit
        if not 0 <= problem < (count := self.bandit.problems or 1):
            raise ValueError(f"problem must be from 0 to {count - 1}, not {problem}")
        self.problem, self.context = problem, context
        self.table = self.bandit._ledger.table[:, problem].copy()
        # Predictions are for one visitor or one unit of exposure.
        self.table[:, REWARD] /= np.where(self.table[:, COUNT] > 0, self.table[:, COUNT], 1)
        self.quantity = "loss" if self.bandit.minimize else "reward"
        self.sign = -1 if self.bandit.minimize else 1
        self.sides, self.origin = sides_of(self.bandit.space)

    def trials(self, state: Status) -> tuple[np.ndarray, np.ndarray]:
        rows = self.table[self.table[:, STATUS] == state]
        return rows[:, POINT : POINT + self.bandit.space.dimension], rows[:, REWARD]

    def best(self) -> np.ndarray:
        return self._own(self.bandit.best(context=self.context).x)

    def predict(self, x: np.ndarray) -> list[np.ndarray]:
        with torch.no_grad():
            return [self._own(part) for part in self.bandit.predict(x, context=self.context)]

    @torch.no_grad()
    def band(self, x: np.ndarray) -> np.ndarray:
        """The median of the expected reward, and the ends of its 95% interval."""
        prediction = self.bandit.predict(x, context=self.context)
        # Beside a cliff the mean can lie outside the interval.
        ends = prediction.interval(1e-9).low, *prediction.interval(0.95)
        return np.stack([self._own(values) for values in ends])

    @torch.no_grad()
    def modelled_mean(self, x: np.ndarray) -> np.ndarray:
        fitted = self.bandit.posterior(self.context)
        mean = fitted(self.bandit._queries(fitted, x)).mean
        return mean[self.problem].numpy(force=True)

    def scale(self) -> tuple[float, float]:
        """The range worth drawing, which a few diverged trials or a warp's tail must not set."""
        gains = self.sign * self.trials(Status.DONE)[1]
        edge = -np.inf
        if len(gains) > 3:
            # A run that has converged is nearly all at its best, so its first trials count too.
            poor = min(np.quantile(gains, 0.25), np.median(gains[:DEFAULT_SIZE]))
            edge = poor - 10 * (gains.max() - poor) if gains.max() > poor else edge
        return (edge, np.inf) if self.sign > 0 else (-np.inf, -edge)

    def score(self, x: np.ndarray) -> np.ndarray | None:
        """None for a policy that has no score, or that draws on points rather than a path."""
        policy, posterior = self.bandit.policy, self.bandit.posterior(self.context)
        if isinstance(policy, Thompson) and not posterior.can_sample_paths:
            return None
        try:
            with torch.no_grad():
                return self._own(self.bandit.score(x, context=self.context))
        except NotImplementedError:
            return None

    def _own(self, values: torch.Tensor) -> np.ndarray:
        return (values if self.bandit.problems is None else values[self.problem]).numpy(force=True)
