"""How `FindBest` takes turns where there are constraints or several objectives."""

import math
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
# Two rounds in three fill the front. The third extends its ends, or looks for pieces of it beyond
# the limits as they now seem, or ever more seldom goes where the least is known, for another front.
FILLING = (Turn(0.3, -1.0), Turn(0.7, -0.7))
EXTENDING, HOPEFUL, EXPLORING = Turn(1.2, -0.5), Turn(1.2, 1.5), Turn(30.0, 1.5)


def search_with_outcomes(posterior: Posteriors, round: Round) -> Score:
    if len(posterior.outcomes.objectives) > 1:
        return posterior.bound(*_turn_on_a_front(round.t))
    if isinstance(turn := ONE_OBJECTIVE[round.t % len(ONE_OBJECTIVE)], Turn):
        return posterior.bound(*turn)
    return turn.score(round.posterior, round)


def _turn_on_a_front(t: int) -> Turn:
    if t % 3 < len(FILLING):
        return FILLING[t % 3]
    cycle, place = divmod(t, 9)
    # True in the cycles 1, 2, 4, 7, 11, ...
    explores = cycle > 0 and math.sqrt(8 * cycle - 7).is_integer()
    return {2: EXPLORING if explores else EXTENDING, 5: HOPEFUL}.get(place, EXTENDING)
