"""Upper confidence bounds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
from jaxtyping import Float
from torch import Tensor

from torchbandit.policies.base import Maximizing
from torchbandit.policies.memory import is_ours
from torchbandit.protocols import Posterior
from torchbandit.score import Score
from torchbandit.search.round import Round
from torchbandit.tensors import as_double


class Schedule(ABC):
    """An alpha that needs more than the round number, such as the space or the posterior."""

    @abstractmethod
    def alpha(self, round: Round) -> float | Float[Tensor, "B 1"]: ...


@dataclass(frozen=True)
class DefaultAlpha(Schedule):
    """√(1.9² + 2 log(1 + t/200)), which is modest at first and √(2 log t) in the long run.

    A learned model can be confidently wrong about a region that it has not seen, and no logarithm
    outgrows that. So under such a model some rounds are bolder.

    Args:
        bold_rounds: Whether 2√t of the first t rounds are bolder, and in the end explore purely.
    """

    bold_rounds: bool = True

    def at(self, t: int, learns: bool) -> float:
        alpha = math.sqrt(1.9**2 + 2 * math.log1p(t / 200))
        bold = learns and self.bold_rounds and math.isqrt(4 * t) > math.isqrt(4 * (t - 1))
        return alpha * math.exp(min((t / 150) ** 2, 15)) if bold else alpha

    def alpha(self, round: Round) -> float | Float[Tensor, "B 1"]:
        return self.at(round.t, round.posterior.learns)


@dataclass(frozen=True)
class UCB(Maximizing):
    """GP-UCB: play the maximum of mean + alpha · std.

    `alpha` is a number, a function of the round t = 1, 2, ... or one of `torchbandit.schedules`.
    A tensor `[problems]` gives each problem its own.
    It is √β in Srinivas et al. (2010) and in BoTorch.
    """

    alpha: float | Tensor | Callable[[int], float | Tensor] | Schedule | None = None

    def __post_init__(self) -> None:
        if not (self.alpha is None or callable(self.alpha) or isinstance(self.alpha, Schedule)):
            _checked(self.alpha, "alpha")

    @property
    def needs_history(self) -> bool:
        foreign = isinstance(self.alpha, Schedule) and not is_ours(self.alpha)
        return foreign or super().needs_history

    def alpha_at(self, round: Round) -> float | Float[Tensor, "B 1"]:
        """A number, or a column for the round's problems."""
        alpha = DefaultAlpha() if self.alpha is None else self.alpha
        if isinstance(alpha, Schedule):
            alpha = alpha.alpha(round)
        elif callable(alpha):
            alpha = _checked(alpha(round.t), f"alpha in round {round.t}")
        return float(alpha) if isinstance(alpha, Real) else round.for_problems(alpha)

    def score(self, posterior: Posterior, round: Round) -> Score:
        return posterior.bound(self.alpha_at(round))


def _checked(alpha: object, name: str) -> float | Tensor:
    if isinstance(alpha, Tensor | np.ndarray | list | tuple):
        values = as_double(alpha, name)
        if values.shape[1:] in ((), (1,)) and values.isfinite().all() and (values >= 0).all():
            return values
    if not (isinstance(alpha, Real) and 0 <= float(alpha) < math.inf):
        raise ValueError(f"{name} must be a finite number and not negative, but is {alpha!r}")
    return float(alpha)
