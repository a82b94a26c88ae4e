"""What environments share whose best action changes from round to round."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float
from torch import Tensor

from torchbandit.envs.base import Env, Problems
from torchbandit.ops.climb import Region
from torchbandit.score import Score
from torchbandit.search.ascent import ascend_in
from torchbandit.streams import Stream
from torchbandit.tensors import take

# A small batch finds the optima of many rounds at once, which costs little more than one round's.
OPTIMA_AT_ONCE, MOST_ROUNDS_AHEAD = 256, 32
STARTS, POINTS_A_FEATURE, STEPS = 4, 96, 12


def spread_to_faces(stream: Stream, m: int, upper: Float[Tensor, " d"]) -> Float[Tensor, "B m d"]:
    """Even points, stretched and clamped so that the faces, where maxima often lie, get some."""
    return (1.1 * stream.spread(m, len(upper)) - 0.05).clamp(0, 1) * upper


class Moving(Problems, ABC):
    """Rounds are prepared a block at a time."""

    def __init__(self, env: Env, stream: Stream) -> None:
        super().__init__(env, stream)
        self.ahead = min(max(OPTIMA_AT_ONCE // stream.problems, 1), MOST_ROUNDS_AHEAD)
        self._rounds, self._optima = range(0), torch.empty(0, device=stream.device)

    @abstractmethod
    def prepare(self, rounds: range) -> Float[Tensor, " rounds*B"]:
        """Get ready for these rounds, and give their optima, round after round."""

    def place(self, t: int) -> slice:
        """Where round `t` lies in what `prepare` made."""
        if t not in self._rounds:
            first = t - (t - 1) % self.ahead
            self._rounds = range(first, first + self.ahead)
            self._optima = self.prepare(self._rounds)
        start = self._rounds.index(t) * self.stream.problems
        return slice(start, start + self.stream.problems)

    def optimum(self, t: int, context: Tensor | None) -> Float[Tensor, " B"]:
        place = self.place(t)
        return self._optima[place]

    def search(
        self, score: Score, count: int, step_scale: Tensor | float
    ) -> Float[Tensor, " count"]:
        """Estimates the maxima of `count` functions on a Box, in encoded actions."""
        device, space = self.stream.device, self.env.space
        upper = space.cached("limits", device, lambda: space.encoding.upper)
        features = len(upper)
        x = spread_to_faces(Stream.seeded(0, range(1), device), POINTS_A_FEATURE * features, upper)
        x = space.snap(x)
        # Slabs along the first side keep the starts from all climbing one peak.
        x = x[:, x[0, :, 0].argsort(stable=True)].expand(count, -1, -1)
        values = score.screen(x.float()).nan_to_num(-torch.inf).view(count, STARTS, -1)
        first = torch.arange(0, x.shape[1], values.shape[2], device=device)
        region = Region.of(upper, step_scale * torch.ones_like(x[:, :1]))
        starts = take(x, values.argmax(2) + first)
        return ascend_in(space, score, starts, region, STEPS + features)[1].amax(1)
