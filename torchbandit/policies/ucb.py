"""Upper confidence bounds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

from jaxtyping import Float
from torch import Tensor

from torchbandit.gp.posterior import Posterior
from torchbandit.policies.base import Bound, Policy
from torchbandit.score import Score
from torchbandit.search.round import Round

STALLED_ALPHA, STALLED_WITHIN = 4.0, 5e-3
# The evenness of rewards at which the raise starts, and at which it is whole.
HEAVY_TAIL, NO_TAIL = 0.35, 0.58


class Schedule(ABC):
    """An alpha that needs more than the round number, such as the space or the posterior."""

    @abstractmethod
    def alpha(self, round: Round) -> float | Float[Tensor, "B 1"]: ...


def default_alpha(t: int, learns: bool) -> float:
    """Modest at first, and √(2 log t) in the long run.

    A learned model can be confidently wrong about a region that it has not seen, and no logarithm
    outgrows that. So 2√t of its first t rounds are bolder, and in the end explore purely.
    """
    alpha = math.sqrt(1.7**2 + 2 * math.log1p(t / 200))
    bold = learns and math.isqrt(4 * t) > math.isqrt(4 * (t - 1))
    return alpha * math.exp(min((t / 150) ** 2, 15)) if bold else alpha


class _Default(Schedule):
    """`default_alpha`, raised in every second round of a run that has stalled on one summit.

    Under a heavy tail it is not raised, since one look at a far corner can cost more than the
    whole run so far.
    """

    def alpha(self, round: Round) -> float | Float[Tensor, "B 1"]:
        posterior = round.posterior
        alpha = default_alpha(round.t, posterior.prior.learns)
        if round.t % 2 or alpha >= STALLED_ALPHA or round.space.grid is not None:
            return alpha
        if (scaling := posterior.solution.targets.scaling) is None:
            return alpha
        stalled = posterior.is_level(4, STALLED_WITHIN)
        slope = (STALLED_ALPHA - alpha) / (NO_TAIL - HEAVY_TAIL)
        raised = (scaling.evenness * stalled).mul_(slope).add_(alpha - slope * HEAVY_TAIL)
        return raised.clamp_(alpha, STALLED_ALPHA)


@dataclass(frozen=True)
class UCB(Policy):
    """GP-UCB: play the maximum of mean + alpha · std.

    `alpha` is a number, a function of the round t = 1, 2, ... or one of `torchbandit.schedules`.
    It is √β in Srinivas et al. (2010) and in BoTorch.
    """

    alpha: float | Tensor | Callable[[int], float | Tensor] | Schedule | None = None

    def __post_init__(self) -> None:
        if not (self.alpha is None or callable(self.alpha) or isinstance(self.alpha, Schedule)):
            _checked(self.alpha, "alpha")

    def alpha_at(self, round: Round) -> float | Tensor:
        if (alpha := self.alpha) is None:
            return _Default().alpha(round)
        if isinstance(alpha, Schedule):
            return alpha.alpha(round)
        return _checked(alpha(round.t) if callable(alpha) else alpha, f"alpha in round {round.t}")

    def score(self, posterior: Posterior, round: Round) -> Score:
        alpha = self.alpha_at(round)
        if isinstance(alpha, Tensor):
            alpha = (
                alpha.to(posterior.hyper.noise).reshape(-1, 1).expand(posterior.prior.problems, 1)
            )
        return Bound(posterior, alpha)


def _checked(alpha: object, name: str) -> float | Tensor:
    if isinstance(alpha, Tensor) and alpha.isfinite().all() and (alpha >= 0).all():
        return alpha
    if not (isinstance(alpha, Real) and 0 <= float(alpha) < math.inf):
        raise ValueError(f"{name} must be a finite number and not negative, but is {alpha!r}")
    return float(alpha)
