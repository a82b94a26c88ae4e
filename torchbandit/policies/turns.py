"""How `FindBest` takes turns where there are constraints or several objectives."""

from typing import NamedTuple

from torchbandit.outcomes.posterior import Posteriors
from torchbandit.policies.baselines import ExpectedImprovement
from torchbandit.score import Score
from torchbandit.search.round import Round


class Turn(NamedTuple):
    """In standard deviations, the benefit of doubt that objectives and constraints get."""

    alpha: float
    limit_alpha: float
    # On a limit, the objective differs by little beside its range, and a fit takes that for noise.
    interpolate: bool = False


# A bound is climbed precisely along the limits. Expected improvement by a margin looks elsewhere
# once the best feasible action has less than that left to give.
ONE_OBJECTIVE = (Turn(2.0, -1.0, True), Turn(1.0, -1.0, True), ExpectedImprovement(margin=0.01))
# Two rounds in three fill the front. The third looks for another front where the least is known,
# or for pieces of this one beyond the limits as they now seem, or extends its ends.
FILLING = (Turn(0.3, -1.0), Turn(0.7, -0.7))
LOOKING = (Turn(30.0, 1.5), Turn(1.2, 1.5), Turn(1.2, -0.5))
SEVERAL_OBJECTIVES = tuple(turn for third in LOOKING for turn in (*FILLING, third))


def search_with_outcomes(posterior: Posteriors, round: Round) -> Score:
    turns = ONE_OBJECTIVE if len(posterior.outcomes.objectives) == 1 else SEVERAL_OBJECTIVES
    if isinstance(turn := turns[round.t % len(turns)], Turn):
        return posterior.bound(*turn)
    return turn.score(round.posterior, round)
