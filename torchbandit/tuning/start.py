"""The settings that a user wants tried first."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor

from torchbandit.designs import Given
from torchbandit.live.bandit import Bandit
from torchbandit.live.ledger import Status
from torchbandit.live.trial import Trial
from torchbandit.policies.random import Random
from torchbandit.spaces.base import Domain
from torchbandit.spaces.constraints import Linear
from torchbandit.spaces.mixed import Space
from torchbandit.spaces.parameters import Choice
from torchbandit.streams import Batch, Stream
from torchbandit.tensors import CPU

# How many random points are tried as the rest of a setting that names only some parameters.
MOST_DRAWS = 200


def start_design(space: Domain, start: Any, seed: int, is_safe: bool) -> Given:
    """Its points are complete. For a safe policy they must be so already."""
    points = Given(start).points
    points = [points] if isinstance(points, Mapping) else points
    # The rows of a history are complete, and have other columns too.
    is_history = {"trial", "state"} <= set(getattr(start, "columns", ()))
    if isinstance(space, Space) and isinstance(points, list) and not (is_history or is_safe):
        draws = Bandit(space, Random(), device=CPU, seed=seed)
        points = [_completed(own, draws) if isinstance(own, Mapping) else own for own in points]
    return Given(points)


def checked(space: Domain, design: Given) -> list[Trial]:
    """Raises a ValueError for a point that is not in the space."""
    size = len(design.plan(space, Stream.seeded(0, range(1), CPU), Batch(range(1), 1)))
    return Bandit(space, Random(), device=CPU, design=design).ask(size)


def unplayed(bandit: Bandit, start: list[Trial]) -> list[Tensor]:
    """Those that are not in its checkpoint. One listed twice is played twice only with repeats."""
    records = bandit._ledger.records
    played = records["x"][records["status"] != Status.CANCELLED.value]
    left, points = Counter(map(tuple, played.tolist())), []
    if not bandit.repeats:
        start = list({tuple(trial.x.tolist()): trial for trial in start}.values())
    for trial in start:
        left[key := tuple(trial.x.tolist())] -= 1
        points += [trial.x[None]] * (left[key] < 0)
    return points


def _completed(given: Mapping[str, Any], draws: Bandit) -> Mapping[str, Any]:
    space = cast(Space, draws.space)
    if unknown := [name for name in given if name not in space.names]:
        raise ValueError(f"it has {unknown[0]!r}, but the parameters are {space.names}")
    if space.why_not(given) is None:
        return given
    numbers = [name for name in given if not isinstance(space.parameters[name], Choice)]
    if any(getattr(own, "equals", None) is not None for own in space.constraints):
        # No draw from the whole space would meet an equality once these are put in.
        pins = [Linear({name: 1}, equals=given[name]) for name in numbers]
        draws = Bandit(space.subject_to(*pins), Random(), device=CPU, seed=draws.seed)
    allowed = []
    for _ in range(MOST_DRAWS):
        draws.cancel(trial := draws.ask())
        if (fault := space.why_not(point := trial.params | dict(given))) is None:
            allowed.append(point)
            # To name a conditional parameter is to ask for a setting in which it is active.
            if given.keys() <= space.params(space.read(point)[0].tolist(), None).keys():
                return point
    if not allowed:
        raise ValueError(f"no setting was found with {dict(given)}: {fault}")
    return allowed[0]
