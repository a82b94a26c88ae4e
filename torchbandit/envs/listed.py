"""What environments share whose arms have listed mean rewards."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Float
from torch import Tensor

from torchbandit.data import is_reward
from torchbandit.envs.base import Duration, Env, Play, Problems
from torchbandit.outcomes.goals import Goal
from torchbandit.spaces.arms import Arms
from torchbandit.streams import Stream


class Listed(Env):
    """Arm i pays `means[i]` on average. With `outcomes` that is a row, NaN where one is missing."""

    can_fail = False
    space: Arms

    def __init__(
        self,
        space: Arms,
        means: Float[Tensor, "M *k"],
        noise: float | Mapping[str, float] = 0.0,
        minimize: bool = False,
        duration: Duration = 1.0,
        outcomes: Mapping[str, Goal] | None = None,
    ) -> None:
        self.means, optimum = means, None
        if outcomes is None:
            optimum = float(means.min() if minimize else means.max())
        else:
            self.can_fail = not is_reward(means).all()
        options = {"duration": duration, "outcomes": outcomes}
        super().__init__(self._look_up, space, noise, optimum, minimize, **options)

    def draw(self, stream: Stream) -> Problems:
        return ListedProblems(self, stream)

    def _look_up(self, x: Any) -> Any:
        means = self.means[self.space.identify(x)[1].arm]
        if isinstance(x, Tensor):
            means = means.to(x.device).reshape((*x.shape[:-1], *self.means.shape[1:]))
        if self.outcomes is None:
            return means
        return dict(zip(self.outcomes.names, means.unbind(-1), strict=True))


class ListedProblems(Problems):
    def __init__(self, env: Listed, stream: Stream) -> None:
        super().__init__(env, stream)
        self.means = env.means.to(stream.device)

    def mean(self, play: Play) -> Float[Tensor, "B *k"]:
        return self.means[play.arm]

    def survey(self, points: Play) -> Float[Tensor, "1 m *k"]:
        return self.means[points.arm].unsqueeze(0)
