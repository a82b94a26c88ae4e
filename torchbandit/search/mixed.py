"""Search on a `Space`, which ends on actions that can really be played."""

from collections.abc import Callable

from torchbandit.ops.climb import Region
from torchbandit.score import Points, Score, Values
from torchbandit.spaces.mixed import Space
from torchbandit.tensors import take

DISCRETE_MOVES = 2


def ascend_mixed(
    space: Space,
    score: Score,
    x: Points,
    region: Region,
    steps: int,
    allowed: Callable[[Points, Values], Values],
) -> tuple[Points, Values]:
    """Climb with whole numbers relaxed, round them, try discrete moves, and climb the reals again.

    `allowed` lowers the values of points that may not be played.
    """

    def climb(x: Points, kind: str, steps: int) -> tuple[Points, Values]:
        moving = space.cached(kind, x.device, lambda: getattr(space, kind))
        return score.ascend(x, region._replace(step_scale=region.step_scale * moving), steps)

    if all(parameter.size is None for parameter in space.parameters.values()):
        return climb(x, "continuous", steps)
    # Where there are reals, the two climbs share the steps.
    share = steps if space.size else steps // 2 + 1
    if space.ordered.any():
        x = space.snap(climb(x, "ordered", share)[0])
    for _ in range(DISCRETE_MOVES):
        moves = space.neighbours(x)
        flat = moves.flatten(1, 2)
        values, best = allowed(flat, score(flat)).view(moves.shape[:3]).max(2)
        x = take(moves.flatten(0, 1), best.view(-1, 1)).view(x.shape)
    return (x, values) if space.size else climb(x, "continuous", share)
