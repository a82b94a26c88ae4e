"""Climbs that keep to a space's steps, conditions and constraints."""

from collections.abc import Callable

from torchbandit.ops.climb import Region
from torchbandit.score import Points, Score, Values
from torchbandit.spaces.base import Actions, Domain
from torchbandit.spaces.mixed import Space
from torchbandit.tensors import take

DISCRETE_MOVES = 2
# A climb within linear limits spends steps on finding its face, so it gets this many more.
POLYTOPE_STEPS = 4


def ascend_in(
    space: Domain, score: Score, x: Points, region: Region, steps: int
) -> tuple[Points, Values]:
    """Within the bounds and the linear constraints, which the starts must obey."""
    if (restriction := space.restriction) is None or not restriction.linear:
        return score.ascend(x, region, steps)
    return score.ascend_projected(x, region, restriction.moved, steps + POLYTOPE_STEPS)


def ascend_mixed(
    space: Space,
    score: Score,
    x: Points,
    region: Region,
    steps: int,
    allowed: Callable[[Actions, Values], Values],
) -> tuple[Points, Values]:
    """Climb with steps relaxed, round them, try discrete moves, and climb the reals."""

    def climb(x: Points, kind: str, steps: int) -> tuple[Points, Values]:
        moving = space.cached(kind, x.device, lambda: getattr(space, kind))
        if space.is_conditional:
            moving = moving * space.active_features(x)
        own = region._replace(step_scale=region.step_scale * moving)
        return ascend_in(space, score, x, own, steps)

    if not space.any_discrete:
        return climb(x, "continuous", steps)
    # Where there are reals, the two climbs share the steps.
    share = steps if space.size else steps // 2 + 1
    if space.ordered.any():
        starts, x = x, space.snap(climb(x, "ordered", share)[0])
        if space.restriction is not None:
            # Where rounding breaks a constraint, the repair may land far from the climb's end.
            x = x.where((score(x) >= score(starts)).unsqueeze(-1), starts)
    for _ in range(DISCRETE_MOVES):
        moves = space.neighbours(x)
        flat = moves.flatten(1, 2)
        values, best = allowed(Actions(flat), score(flat)).view(moves.shape[:3]).max(2)
        x = take(moves.flatten(0, 1), best.view(-1, 1)).view(x.shape)
    return (x, values) if space.size else climb(x, "continuous", share)
