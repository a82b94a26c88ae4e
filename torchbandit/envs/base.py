"""What an environment is."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from torchbandit.spaces.base import Actions, Domain
from torchbandit.spaces.mixed import Space
from torchbandit.streams import Stream
from torchbandit.tensors import as_double

# The most combinations of a `Space` that are tried in search of its optimum.
MOST_TRIED = 2**20
TRIED_AT_ONCE = 2**14
# What a user's function may want. Each is a copy, since it may work in place.
FORMS: tuple[Callable[[Tensor], Any], ...] = (
    Tensor.clone,
    Tensor.float,
    lambda x: x.cpu().clone(),
    lambda x: x.cpu().float(),
    lambda x: x.cpu().numpy().copy(),
)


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
    """

    # How many numbers of context each round shows.
    contexts = 0
    # A NaN reward is a failed trial. Promising none spares a GPU a wait in every round.
    can_fail = True
    # An optimum found by search may be too low, and regret with it.
    optimum_is_estimate = False

    def __init__(
        self,
        f: Callable[[Tensor], Tensor],
        space: Domain,
        noise: float = 0.0,
        optimum: float | None = None,
        minimize: bool = False,
    ) -> None:
        if not 0 <= noise < math.inf:
            raise ValueError(f"noise is a standard deviation, finite and not negative, not {noise}")
        if not isinstance(space, Domain):
            raise TypeError(f"space must be a tb.Box, tb.Arms or tb.Space, not {space!r}")
        if not callable(f):
            raise TypeError(f"f must be a function of the actions, not {f!r}")
        if not (optimum is None or callable(optimum) or as_double(optimum, "optimum").numel() == 1):
            raise ValueError(f"optimum is the best value of f, one number, not {optimum!r}")
        self.f, self.space, self.noise = f, space, noise
        self.optimum, self.minimize = optimum, minimize

    def draw(self, stream: Stream) -> "Problems":
        """One problem for each key of the stream. Here they differ in their noise alone."""
        return Problems(self, stream)

    def working_numbers(self) -> int:
        """How many float64 numbers a problem holds at its peak, besides a few for each arm."""
        return 0


class Adapted:
    """Calls a user's function with the first of `FORMS` that it accepts, and keeps to that one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.forms = function, FORMS

    def __call__(self, *inputs: Tensor) -> Any:
        errors: list[Exception] = []
        for form in self.forms:
            try:
                values = self.function(*map(form, inputs))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, AttributeError) as error:
                errors.append(error)
            else:
                self.forms = (form,)
                # Their tracebacks form a cycle with this frame, which would hold the whole shard.
                errors.clear()
                return values
        raise errors[0]


class Problems:
    """A batch drawn from an environment. Its randomness is keyed, so all policies face the same."""

    def __init__(self, env: Env, stream: Stream) -> None:
        self.env, self.stream = env, stream
        self._call = Adapted(env.f)

    def context(self, t: int) -> Float[Tensor, "B c"] | None:
        return None

    def mean(self, play: Play) -> Float[Tensor, " B"]:
        return self._evaluate(play.x)

    def optimum(self, t: int, context: Tensor | None) -> Float[Tensor, " B"] | float:
        """NaN where it is not known."""
        return self._found if self.env.optimum is None else self.env.optimum

    def reward(self, play: Play, mean: Float[Tensor, " B"]) -> Float[Tensor, " B"]:
        if not self.env.noise:
            return mean
        return torch.add(mean, self.stream.child("noise", play.t).normal(), alpha=self.env.noise)

    def _evaluate(self, x: Float[Tensor, "m d"], *more: Tensor) -> Float[Tensor, " m"]:
        if self._call.forms is FORMS and len(x) == x.shape[-1] > 1:
            # With as many points as coordinates, an `f` of one point would pass the check below.
            try:
                self._call(x[:1], *(part[:1] for part in more))
            except IndexError as error:
                raise ValueError("f gets many points at once: write x[..., 0], not x[0]") from error
        values = as_double(self._call(x, *more), "f(x)", x.device)
        if values.shape not in (x.shape[:-1], (*x.shape[:-1], 1)):
            raise ValueError(
                f"f must map points of shape {list(x.shape)} to values of shape "
                f"{list(x.shape[:-1])}, but it gave {list(values.shape)}"
            )
        return values.reshape(x.shape[:-1])

    @cached_property
    def _found(self) -> float:
        """The best value among the actions that do not fail."""
        if (actions := _every_action(self.env.space)) is None:
            return math.nan
        parts = actions.to(self.stream.device).split(TRIED_AT_ONCE)
        values = torch.cat([self._evaluate(part) for part in parts])
        values = values[values.isfinite()]
        if not len(values):
            return math.nan
        return float(values.min() if self.env.minimize else values.max())


def _every_action(space: Domain) -> Float[Tensor, "M d"] | None:
    if space.grid is not None:
        rows = torch.arange(len(space.grid), device=space.grid.device)
        return space.decode(Actions(space.grid, rows))
    if not isinstance(space, Space) or space.size is None or space.size > MOST_TRIED:
        return None
    levels = [as_double(kind.levels(), name) for name, kind in space.parameters.items()]
    return torch.cartesian_prod(*levels).view(space.size, -1)
