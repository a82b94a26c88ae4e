"""What a policy is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from torchbandit.policies.memory import is_ours
from torchbandit.protocols import Posterior
from torchbandit.score import Points, Values
from torchbandit.search.maximizer import Maximizer
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions


class Policy:
    """Subclass it and define `score`, or else `choose`.

    Each run plays a copy of the object. Keep what must last between rounds in `round.memory`, which
    the library saves, and rolls back when a call fails.
    """

    # Whether the posterior's variance shrinks at pending actions, as in GP-BUCB.
    anticipates: ClassVar[bool] = True
    # Whether it shrinks as if their rewards will have no noise, and no pending arm is played again
    # while there are others.
    avoids_pending: ClassVar[bool] = False
    # Without a model there is no fit, and the posterior is the prior.
    uses_model: ClassVar[bool] = True
    # Whether it must keep within the constraints from the first round, and so has no design but
    # the safe points that the user gives.
    is_safe: ClassVar[bool] = False
    # What `round.maximize` calls.
    maximizer: Maximizer = Maximizer()

    def score(self, posterior: Posterior, round: Round) -> Callable[[Points], Values]:
        """A differentiable function `[B, m, d] -> [B, m]` of encoded actions, to be maximised."""
        raise NotImplementedError(f"{type(self).__name__} must define score(posterior, round)")

    def choose(self, posterior: Posterior, round: Round) -> Actions:
        """Override this instead for a policy that is not the maximum of one score."""
        return round.maximize(self.score(posterior, round))

    def joint_points(self, posterior: Posterior) -> int:
        """On how many points it draws jointly, which sizes a study's shards."""
        return 0

    @property
    def needs_history(self) -> bool:
        """Whether it may use `round.data` or `round.memory`. A long run is lighter if not."""
        return not is_ours(self)


@dataclass(frozen=True)
class Maximizing(Policy):
    """Gives our own policies the argument `maximizer`."""

    maximizer: Maximizer = field(default=Maximizer(), kw_only=True, repr=False)
