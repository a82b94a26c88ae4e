"""What an environment is."""

import math
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.envs.counts import DRAWS
from torchbandit.envs.functions import PROBES, Adapted, Batched, Pointwise
from torchbandit.spaces.base import Actions, Domain
from torchbandit.spaces.mixed import Space
from torchbandit.streams import Stream
from torchbandit.tensors import DOUBLE, as_double, as_scalar

# The most combinations of a `Space` that are tried in search of its optimum.
MOST_TRIED = 2**20
TRIED_AT_ONCE = 2**14

# A number, a function of the action, or a distribution of torch or SciPy.
Duration = Any


class Play(NamedTuple):
    """Each problem's action in round `t`, in the user's units."""

    x: Float[Tensor, "B d"]
    arm: Int[Tensor, " B"] | None
    t: int
    context: Float[Tensor, "B c"] | None = None


class Env:
    """A reward function to simulate against.

    Args:
        f: The noiseless mean reward, `[..., d] -> [...]`, on float64 tensors on the device of the
            run. If it raises an error for those, it gets float32, CPU tensors or NumPy arrays.
        space: The actions.
        noise: The *standard deviation* of the Gaussian noise on a reward.
        optimum: The best value of `f`, from which regret is measured. On arms, or a finite `Space`
            of up to 2²⁰ actions, it is found by trying every action. Otherwise regret needs it.
        minimize: Whether low values are good.
        vectorized: If false, `f` and `duration` take one point `[d]` and give one number, as in
            SciPy. If true, a run raises `ValueError` for a function that mixes its points up.
        pays: "bernoulli" if a reward is 1 with the probability `f` and otherwise 0, as for clicks;
            "poisson" if it is a count whose mean is `f`. By default it is `f` plus the `noise`.
        duration: How long a trial takes, which gives `run.times`: a number, a function of the
            action, or a distribution such as `torch.distributions.Exponential(1.0)`.
    """

    # How many numbers of context each round shows.
    contexts = 0
    # A NaN reward is a failed trial. Promising none spares the checks for one.
    can_fail = True
    # An optimum found by search may be too low, and regret with it.
    optimum_is_estimate = False
    vectorized = True
    pays = "gaussian"
    duration: Duration = 1.0

    def __init__(
        self,
        f: Callable[[Tensor], Tensor],
        space: Domain,
        noise: float = 0.0,
        optimum: float | None = None,
        minimize: bool = False,
        *,
        vectorized: bool = True,
        pays: str = "gaussian",
        duration: Duration = 1.0,
    ) -> None:
        if pays not in ("gaussian", *DRAWS):
            raise ValueError(f'pays must be "gaussian", "bernoulli" or "poisson", not {pays!r}')
        if noise and pays in DRAWS:
            raise ValueError(f"an environment that pays {pays!r} rewards takes no further noise")
        self.pays = pays
        if not 0 <= noise < math.inf:
            raise ValueError(f"noise is a standard deviation, finite and not negative, not {noise}")
        if not isinstance(space, Domain):
            raise TypeError(f"space must be a tb.Box, tb.Arms or tb.Space, not {space!r}")
        if not callable(f):
            raise TypeError(f"f must be a function of the actions, not {f!r}")
        if not (optimum is None or callable(optimum) or as_double(optimum, "optimum").numel() == 1):
            raise ValueError(f"optimum is the best value of f, one number, not {optimum!r}")
        duration = 1.0 if duration is None else as_scalar(duration)
        is_number = isinstance(duration, Real) and 0 < float(duration) < math.inf
        if not (is_number or callable(duration) or _quantiles(duration)):
            raise ValueError(
                "duration must be a positive number, a function of the action or a distribution, "
                f"not {duration!r}"
            )
        if getattr(type(duration), "icdf", None) is torch.distributions.Distribution.icdf:
            raise ValueError(
                f"duration needs quantiles, which torch lacks for {duration!r}; give the "
                "distribution from scipy.stats"
            )
        self.vectorized, self.duration = bool(vectorized), duration
        self.f, self.space, self.noise = self.batched(f), space, noise
        self.optimum, self.minimize = optimum, minimize

    def draw(self, stream: Stream) -> "Problems":
        """One problem for each key of the stream. Here they differ in their noise alone."""
        return Problems(self, stream)

    def working_numbers(self) -> int:
        """How many float64 numbers a problem holds at its peak, besides a few for each arm."""
        return 0

    def batched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One of the user's functions as a function of many points."""
        return function if self.vectorized else Pointwise(function)


class Problems:
    """A batch drawn from an environment. Its randomness is keyed, so all policies face the same."""

    def __init__(self, env: Env, stream: Stream) -> None:
        self.env, self.stream = env, stream

    def context(self, t: int) -> Float[Tensor, "B c"] | None:
        return None

    def mean(self, play: Play) -> Float[Tensor, " B"]:
        return self.evaluate(play.x)

    def optimum(self, t: int, context: Tensor | None) -> Float[Tensor, " B"] | float:
        """NaN where it is not known."""
        return self._found if self.env.optimum is None else self.env.optimum

    def reward(self, play: Play, mean: Float[Tensor, " B"]) -> Float[Tensor, " B"]:
        if self.env.pays in DRAWS:
            return DRAWS[self.env.pays](mean, self.stream.child("noise", play.t).uniform())
        if not self.env.noise:
            return mean
        return torch.add(mean, self.stream.child("noise", play.t).normal(), alpha=self.env.noise)

    def duration(self, play: Play) -> Float[Tensor, " B"]:
        """How long each problem's trial takes."""
        duration, device = self.env.duration, self.stream.device
        if _quantiles(duration):
            chances = self.stream.child("duration", play.t).uniform()
            return as_double(self._duration_at_quantile(chances), "duration", device)
        if callable(duration):
            return self._duration_of((play.x,), lambda: (self._probes(self.env.space),))
        return torch.full((self.stream.problems,), duration, dtype=DOUBLE, device=device)

    @cached_property
    def fixed_duration(self) -> float | None:
        """What every trial takes, or None if that varies."""
        duration = self.env.duration
        fixed = isinstance(duration, Real) and type(self).duration is Problems.duration
        return float(duration) if fixed else None

    def evaluate(self, x: Float[Tensor, "m d"]) -> Float[Tensor, " m"]:
        """`env.f` at `x`, in the form that it accepts, once it is known to keep points apart."""
        return self._f((x,), lambda: (self._probes(self.env.space),))

    @cached_property
    def _f(self) -> Batched:
        return Batched(self.env.f, "f")

    @cached_property
    def _duration_of(self) -> Batched:
        return Batched(self.env.batched(self.env.duration), "duration", constant=True)

    @cached_property
    def _duration_at_quantile(self) -> Adapted:
        return Adapted(_quantiles(self.env.duration))

    def _probes(self, space: Domain) -> Float[Tensor, "PROBES d"]:
        return spread_over(space, PROBES, self.stream.device).x

    @cached_property
    def _found(self) -> float:
        """The best value among the actions that do not fail."""
        if (actions := _every_action(self.env.space)) is None:
            return math.nan
        parts = actions.to(self.stream.device).split(TRIED_AT_ONCE)
        values = torch.cat([self.evaluate(part) for part in parts])
        values = values[values.isfinite()]
        if not len(values):
            return math.nan
        return float(values.min() if self.env.minimize else values.max())


def spread_over(space: Domain, count: int, device: torch.device) -> Play:
    """Always the same points, evenly spread, as the first actions of `count` problems."""
    with torch.device("cpu"):
        if space.grid is not None:
            arm = torch.linspace(0, len(space.grid) - 1, count, dtype=DOUBLE).round().long()
            return Play(space.decode(Actions(space.grid[arm], arm)).to(device), arm.to(device), 1)
        unit = Stream.seeded(0, range(1)).spread(count, space.encoding.features)[0]
        x = unit * space.encoding.upper
        x = space.snap(x) if isinstance(space, Space) else x
        return Play(space.decode(Actions(x)).to(device), None, 1)


def _quantiles(distribution: Any) -> Any:
    """Its inverse distribution function, or None for what is no distribution."""
    return getattr(distribution, "icdf", None) or getattr(distribution, "ppf", None)


def _every_action(space: Domain) -> Float[Tensor, "M d"] | None:
    if space.grid is not None:
        rows = torch.arange(len(space.grid), device=space.grid.device)
        return space.decode(Actions(space.grid, rows))
    if not isinstance(space, Space) or space.size is None or space.size > MOST_TRIED:
        return None
    levels = [as_double(kind.levels(), name) for name, kind in space.parameters.items()]
    return torch.cartesian_prod(*levels).view(space.size, -1)
