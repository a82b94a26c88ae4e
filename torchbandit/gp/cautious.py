"""The prior of a constraint that a safe policy must keep."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from torchbandit.gp.priors import Priors
from torchbandit.spaces.base import Domain
from torchbandit.spaces.steps import steps_of

# Over this many steps' lengthscale, a safe action can vouch for its neighbour.
STEPS = 12.0
# Of fewer than five levels, the next is not presumed to be alike.
WIDEST_STEP = 0.25


@dataclass(frozen=True)
class SmallSteps(Priors):
    """Presumes that a step to the next level or arm is small, since no smaller one can be tried."""

    def least_lengthscales(self, space: Domain) -> Float[Tensor, " d"]:
        steps = steps_of(space)
        return STEPS * steps * (steps <= WIDEST_STEP + 1e-9)
