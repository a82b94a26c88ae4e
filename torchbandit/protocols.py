"""What the engine, the policies and the search know of a model. `gp/` implements it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.data import Data
from torchbandit.score import Points, Score, Values
from torchbandit.spaces.base import Domain
from torchbandit.streams import Stream

if TYPE_CHECKING:
    from torchbandit.designs import Design

Context = Float[Tensor, "B c"] | None
# Tensors or arrays by name, as a file stores them.
Named = Mapping[str, Tensor | np.ndarray]

# The most points in a joint draw, whose covariance then takes 128 MiB a problem.
MOST_JOINT_POINTS = 4096


class Prediction(NamedTuple):
    """The mean and standard deviation of the noiseless reward."""

    mean: Tensor
    std: Tensor


class Posterior(Protocol):
    """A model after its observations, for B problems. It never changes.

    Points are encoded actions. Values are in the model's units, where higher is better.
    """

    # The observations, in which replicates may have merged and forgotten ones are gone.
    rows: Data

    def __call__(self, x: Points) -> Prediction:
        """The mean and std, each `[B, m]`, open to autograd."""

    def joint(self, x: Points) -> tuple[Values, Float[Tensor, "B m m"]]:
        """The mean and the covariance matrix."""

    def in_reward_units(self, prediction: Prediction) -> Prediction:
        """The same prediction in the user's units, with the user's sign."""

    def score(self, rule: Callable[[Values, Values], Values]) -> Score:
        """`rule(mean, std)`, by the quickest route that the model has."""

    def bound(self, alpha: float | Float[Tensor, "B 1"]) -> Score:
        """mean + alpha · std, by the quickest route that the model has."""

    def sample(self, x: Points, stream: Stream, draws: int = 1) -> Float[Tensor, "B draws m"]:
        """Exact joint draws at no more than `MOST_JOINT_POINTS` points."""

    def sample_arms(self, stream: Stream, draws: int = 1) -> Float[Tensor, "B draws M"]:
        """Exact joint draws on all arms, where `can_sample_arms`."""

    def sample_path(self, stream: Stream) -> Score:
        """One differentiable function for each problem, where `can_sample_paths`."""

    def fantasize(self, pending: Data) -> "Posterior":
        """With the variance that one pending action will leave, and the same mean (GP-BUCB)."""

    def at(self, context: Context, now: int) -> "Posterior":
        """For this context, and for round `now` where the model forgets."""

    def stall(self, count: int, tolerance: float) -> Float[Tensor, "B 1"]:
        """0 unless the `count` best observed actions lie within so many prior deviations.

        Then it is near 1 where bad rewards are all about as bad, and near 0 under a heavy tail.
        """

    @property
    def can_sample_arms(self) -> bool: ...

    @property
    def can_sample_paths(self) -> bool: ...

    @property
    def learns(self) -> bool:
        """Whether the hyperparameters are fitted, rather than known."""

    @property
    def arms(self) -> Float[Tensor, "B M d"] | None:
        """Every action of a finite space. Predictions at this very tensor are the quickest."""

    @property
    def incumbent(self) -> Float[Tensor, "B 1"]:
        """The highest posterior mean of an observed or pending action, or 0 before there is one."""

    @property
    def leader(self) -> Float[Tensor, "B 1 d"]:
        """The observed action with the highest posterior mean."""

    @property
    def step_scale(self) -> Float[Tensor, "B 1 d"]:
        """How far a search may move in each feature before the function changes."""

    @property
    def noise(self) -> Float[Tensor, "B 1"]:
        """The variance of one reading."""

    @property
    def information_gain(self) -> Float[Tensor, " B"]:
        """½ log det(I + K / noise): what the observations say about the function, in nats."""

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        """By name, each with a leading axis of problems, and whether the last fit `converged`."""


class ModelState(Protocol):
    """All that a model has made of its data. It never changes."""

    @property
    def posterior(self) -> Posterior: ...

    @property
    def contexts(self) -> int:
        """How many numbers a context has."""

    def update(
        self, new: Data, told: Int[np.ndarray, " B"], succeeded: Int[np.ndarray, " B"]
    ) -> "ModelState":
        """After `new`. The counts of its trials are on the host, so reading them costs no wait."""

    def require_room(self, new: list[Data]) -> None:
        """Raise a ValueError if these would pass the model's limit."""

    def working_numbers(self, rounds: int, joint_points: int) -> int:
        """The most float64 numbers that a problem holds, with joint draws on so many points."""

    def to_arrays(self) -> Named: ...

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> "ModelState | None":
        """None unless the arrays mean to this model what they meant when they were stored."""


@runtime_checkable
class Model(Protocol):
    """A user's description of a model, such as `tb.GP()`."""

    @property
    def forgetting(self) -> object:
        """True-ish if observations fade, so that each needs its round."""

    @property
    def design(self) -> "Design":
        """The first points, where the user names none."""

    def encoded(self, space: Domain) -> Domain:
        """The same actions, with the features that this model wants."""

    def init(
        self, space: Domain, problems: int, device: torch.device, sign: int, contexts: int | None
    ) -> ModelState:
        """Before any data. `sign` is -1 where low rewards are good; `contexts` may be unknown."""
