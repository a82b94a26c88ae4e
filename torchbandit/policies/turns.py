"""How `FindBest` takes turns where there are constraints or several objectives."""

from typing import NamedTuple

from torchbandit.outcomes.posterior import Posteriors
from torchbandit.score import Score
from torchbandit.search.round import Round


class Turn(NamedTuple):
    """In standard deviations, the benefit of doubt that objectives and constraints get."""

    alpha: float
    limit_alpha: float


ONE_OBJECTIVE = (Turn(1.0, -1.0), Turn(2.0, 0.5), Turn(3.0, 1.5))
SEVERAL_OBJECTIVES = (Turn(0.3, -1.0), Turn(0.7, -0.5), Turn(1.5, 0.5))


def search_with_outcomes(posterior: Posteriors, round: Round) -> Score:
    turns = ONE_OBJECTIVE if len(posterior.outcomes.objectives) == 1 else SEVERAL_OBJECTIVES
    return posterior.bound(*turns[round.t % len(turns)])
