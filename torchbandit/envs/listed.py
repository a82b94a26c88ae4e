"""What environments share whose arms have listed mean rewards."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from torchbandit.envs.base import Duration, Env, Play, Problems
from torchbandit.spaces.arms import Arms
from torchbandit.streams import Stream


class Listed(Env):
    """Arm i pays `means[i]` on average."""

    can_fail = False
    space: Arms

    def __init__(
        self,
        space: Arms,
        means: Float[Tensor, " M"],
        noise: float = 0.0,
        minimize: bool = False,
        duration: Duration = 1.0,
    ) -> None:
        self.means = means
        optimum = float(means.min() if minimize else means.max())
        super().__init__(self._look_up, space, noise, optimum, minimize, duration=duration)

    def draw(self, stream: Stream) -> Problems:
        return ListedProblems(self, stream)

    def _look_up(self, x: Any) -> Float[Tensor, "..."]:
        means = self.means[self.space.identify(x)[1].arm]
        return means.to(x.device).reshape(x.shape[:-1]) if isinstance(x, Tensor) else means


class ListedProblems(Problems):
    def __init__(self, env: Listed, stream: Stream) -> None:
        super().__init__(env, stream)
        self.means = env.means.to(stream.device)

    def mean(self, play: Play) -> Float[Tensor, " B"]:
        return self.means[play.arm]
