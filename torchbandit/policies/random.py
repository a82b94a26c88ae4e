"""Random search."""

from dataclasses import dataclass

from torchbandit.policies.base import Policy
from torchbandit.protocols import Posterior
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions


@dataclass(frozen=True)
class Random(Policy):
    """Play uniformly at random."""

    anticipates = False
    uses_model = False

    def choose(self, posterior: Posterior, round: Round) -> Actions:
        return round.random()
