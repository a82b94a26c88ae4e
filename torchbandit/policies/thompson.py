"""Thompson sampling."""

import math
from dataclasses import dataclass

from torchbandit.policies.base import Maximizing
from torchbandit.protocols import MOST_JOINT_POINTS, Posterior
from torchbandit.score import Score
from torchbandit.search.round import Round
from torchbandit.spaces.base import Actions
from torchbandit.tensors import as_count

DEFAULT_CANDIDATES = 512


@dataclass(frozen=True)
class Thompson(Maximizing):
    """Play the maximum of one draw from the posterior. Draws ignore pending trials.

    With `candidates`, the draw is joint on that many points. Otherwise it is exact on all arms
    where it can be, a differentiable path for an RBF or Matérn kernel, and joint on 512 candidates
    for any other.
    """

    candidates: int | None = None
    anticipates = False

    def __post_init__(self) -> None:
        if (
            self.candidates is not None
            and as_count(self.candidates, "candidates") > MOST_JOINT_POINTS
        ):
            raise ValueError(
                f"candidates can be {MOST_JOINT_POINTS} at most, not {self.candidates}"
            )

    def score(self, posterior: Posterior, round: Round) -> Score:
        return posterior.sample_path(round.stream.child("draw"))

    def joint_points(self, posterior: Posterior) -> int:
        arms = math.inf if posterior.arms is None else posterior.arms.shape[1]
        if posterior.can_sample_arms and (self.candidates or arms) >= arms:
            return int(arms)
        return self.candidates or (0 if posterior.can_sample_paths else DEFAULT_CANDIDATES)

    def choose(self, posterior: Posterior, round: Round) -> Actions:
        stream = round.stream.child("draw")
        whole = self.candidates is None
        if posterior.can_sample_arms and (
            whole or (self.candidates or 0) >= (round.space.size or 0)
        ):
            return round.pick(round.all_arms, posterior.sample_arms(stream).squeeze(1))
        if whole and posterior.can_sample_paths:
            return super().choose(posterior, round)
        candidates = round.candidates(self.candidates or DEFAULT_CANDIDATES)
        return round.pick(candidates, posterior.sample(candidates.x, stream).squeeze(1))
