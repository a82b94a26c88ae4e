"""The synthetic functions of the suite. Each makes one function a run, and gives its maximiser."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float64
from torch import Tensor

from benchmarks.instances import Draws, Functions

Build = Callable[[Draws, int], Functions]
Loss = Callable[[Float64[Tensor, "*batch d"]], Float64[Tensor, "*batch"]]

RANDOM_FEATURES = 256
HARTMANN_HEIGHTS = (1.0, 1.2, 3.0, 3.2)
HARTMANN_CURVATURES = (
    (10, 3, 17, 3.5, 1.7, 8),
    (0.05, 10, 17, 0.1, 8, 14),
    (3, 3.5, 1.7, 10, 17, 8),
    (17, 8, 0.05, 10, 0.1, 14),
)
HARTMANN_CENTRES = (
    (0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886),
    (0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991),
    (0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650),
    (0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381),
)
HARTMANN_MAXIMISER = (0.20168951, 0.15001069, 0.47687397, 0.27533243, 0.31165162, 0.65730053)


def moved(
    width: float, minimiser: float | tuple[float, ...] = 0.0, rotate: bool = False
) -> Callable[[Loss], Build]:
    """Negate a loss, and move its minimiser over all of R^d to anywhere in a cube of `width`."""

    def decorate(loss: Loss) -> Build:
        def build(draws: Draws, d: int) -> Functions:
            place = draws.place(d)
            axes = torch.linalg.qr(draws.normal(d, d)).Q if rotate else torch.eye(d).to(place)
            origin = place.new_tensor(minimiser)
            return lambda u: -loss(origin + width * (u - place.unsqueeze(1)) @ axes), place

        return build

    return decorate


def ranged(*ranges: tuple[float, float]) -> Callable[[Callable[..., Tensor]], Build]:
    """A reward of named inputs. Each instance trims up to a fifth from each end of each range."""

    def decorate(reward: Callable[..., Tensor]) -> Build:
        def build(draws: Draws, d: int) -> Functions:
            start, end = torch.tensor(ranges, dtype=torch.float64).T
            low = start.lerp(end, draws.uniform(1, d, high=0.2))
            high = start.lerp(end, draws.uniform(1, d, low=0.8))
            return lambda u: reward(*(low + (high - low) * u).unbind(-1)), None

        return build

    return decorate


def _ramp(z: Tensor, first: float, last: float) -> Tensor:
    return torch.linspace(first, last, z.shape[-1], dtype=z.dtype)


# One peak


@moved(2)
def sphere(z: Tensor) -> Tensor:
    return z.square().sum(-1)


@moved(2, rotate=True)
def ellipsoid(z: Tensor) -> Tensor:
    return 5 + (30 ** _ramp(z, 0, 1) * z.square()).sum(-1)


@moved(1.5)
def bell(z: Tensor) -> Tensor:
    return -(-z.square().sum(-1)).exp()


@moved(2)
def different_powers(z: Tensor) -> Tensor:
    return (z.abs() ** _ramp(z, 2, 5)).sum(-1).sqrt()


@moved(5, rotate=True)
def log_cosh(z: Tensor) -> Tensor:
    return (_ramp(z, 0.4, 1.6) * z).cosh().log().sum(-1) - 20


@moved(10)
def trid(z: Tensor) -> Tensor:
    return z.square().sum(-1) - (z[..., 1:] * z[..., :-1]).sum(-1)


# Heavy tails, cliffs and plateaus


@moved(4, minimiser=1)
def rosenbrock(z: Tensor) -> Tensor:
    return (100 * (z[..., 1:] - z[..., :-1] ** 2) ** 2 + (1 - z[..., :-1]) ** 2).sum(-1)


@moved(1.2)
def zakharov(z: Tensor) -> Tensor:
    tilt = (_ramp(z, 1, z.shape[-1]) * z / 2).sum(-1)
    return z.square().sum(-1) + tilt**2 + tilt**4


@moved(3, minimiser=(0, -1))
def goldstein_price(z: Tensor) -> Tensor:
    """Its cube root. Otherwise a random point is so bad that all peaks seem equally high."""
    x, y = z.unbind(-1)
    s, t = x + y, 2 * x - 3 * y
    first = 1 + (s + 1) ** 2 * (3 * s**2 - 14 * s + 19)
    return (first * (30 + t**2 * (3 * t**2 - 16 * t + 18))) ** (1 / 3)


@moved(1)
def cliff(z: Tensor) -> Tensor:
    """Like a validation loss: it falls with the learning rate, then jumps to that of guessing."""
    trained = 0.2 + 0.8 * z[..., 0].abs() ** 1.5 + 0.4 * z[..., 1:].square().sum(-1)
    return trained.where(z[..., 0] + 0.2 * z[..., 1] < 0.08, 2.3)


@moved(1)
def divergence(z: Tensor) -> Tensor:
    """A loss that grows twentyfold soon after the best step size."""
    beyond = (z[..., 0] - 0.3 * z[..., 1] - 0.1).clamp(0, 0.25)
    return (1 + (4 * z.square()).log1p().sum(-1)) * 20 ** (4 * beyond)


@moved(8)
def steps(z: Tensor) -> Tensor:
    return z.round().abs().sum(-1)


@moved(1, rotate=True)
def terraces(z: Tensor) -> Tensor:
    """Like an accuracy on few examples: flat levels, and chance far from the best."""
    return (12 * (_ramp(z, 1, 2) * z).norm(dim=-1)).floor().clamp_max(9) / 10 - 1


# Engineering models, monotone in most inputs


@ranged(
    (0.05, 0.15),
    (100, 50000),
    (63070, 115600),
    (990, 1110),
    (63.1, 116),
    (700, 820),
    (1120, 1680),
    (9855, 12045),
)
def borehole(*inputs: Tensor) -> Tensor:
    """The flow of water through a borehole between two aquifers."""
    radius, influence, upper, upper_head, lower, lower_head, length, conductivity = inputs
    ratio = (influence / radius).log()
    resistance = 1 + 2 * length * upper / (ratio * radius**2 * conductivity) + upper / lower
    return 2 * math.pi * upper * (upper_head - lower_head) / (ratio * resistance)


@ranged((50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300))
def circuit(b1: Tensor, b2: Tensor, f: Tensor, c1: Tensor, c2: Tensor, gain: Tensor) -> Tensor:
    """The midpoint voltage of a push-pull circuit, from five resistances and a gain."""
    base, load = 12 * b2 / (b1 + b2), gain * (c2 + 9)
    return ((base + 0.74) * load + 11.35 * f + 0.74 * f * load / c1) / (load + f)


@ranged(
    (150, 200),
    (220, 300),
    (6, 10),
    (-10, 10),
    (16, 45),
    (0.5, 1),
    (0.08, 0.18),
    (2.5, 6),
    (1700, 2500),
    (0.025, 0.08),
)
def wing(*inputs: Tensor) -> Tensor:
    """Minus the weight of a light aircraft's wing."""
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = inputs
    cosine = sweep.deg2rad().cos()
    shape = (aspect / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    loading = fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return -(0.036 * area**0.758 * shape * loading + area * paint)


# Several peaks


@moved(4)
def rastrigin(z: Tensor) -> Tensor:
    return (z.square() + 3 * (1 - (2 * math.pi * z).cos())).sum(-1)


@moved(7, minimiser=-2.90353403)
def styblinski_tang(z: Tensor) -> Tensor:
    """Wrapped around at its walls, which are equally high, so that any window has many basins."""
    z = (z + 4.15).remainder(8.01) - 4.15
    return (z**4 - 16 * z**2 + 5 * z).sum(-1) / 2


@moved(12, minimiser=1)
def levy(z: Tensor) -> Tensor:
    w = 1 + (z - 1) / 4
    body = (w[..., :-1] - 1) ** 2 * (1 + 10 * (math.pi * w[..., :-1] + 1).sin() ** 2)
    last = (w[..., -1] - 1) ** 2 * (1 + (2 * math.pi * w[..., -1]).sin() ** 2)
    return (math.pi * w[..., 0]).sin() ** 2 + body.sum(-1) + last


@moved(2, minimiser=(0.08984201, -0.71265640))
def camel(z: Tensor) -> Tensor:
    x, y = z.unbind(-1)
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


def hartmann6(u: Float64[Tensor, "*batch 6"]) -> Float64[Tensor, "*batch"]:
    squares = (u.unsqueeze(-2) - u.new_tensor(HARTMANN_CENTRES)).square()
    distances = (u.new_tensor(HARTMANN_CURVATURES) * squares).sum(-1)
    return (-distances).exp() @ u.new_tensor(HARTMANN_HEIGHTS)


@ranged(*[(0, 1)] * 6)
def hartmann(*inputs: Tensor) -> Tensor:
    return hartmann6(torch.stack(inputs, dim=-1))


@moved(8)
def ackley(z: Tensor) -> Tensor:
    funnel = 20 * (-0.2 * z.square().mean(-1).sqrt()).exp()
    return 20 + math.e - funnel - (2 * math.pi * z).cos().mean(-1).exp()


@moved(16)
def griewank(z: Tensor) -> Tensor:
    """With a steeper bowl than usual, which shows on so small a box."""
    return 1 + z.square().sum(-1) / 100 - (z / _ramp(z, 1, z.shape[-1]).sqrt()).cos().prod(-1)


@moved(12)
def damped_waves(z: Tensor) -> Tensor:
    return -(z.cos() * (-z.square() / 60).exp()).sum(-1)


@moved(2.6, minimiser=(2.16320740, math.pi / 2))
def michalewicz(z: Tensor) -> Tensor:
    """With wider valleys than usual, and repeated beyond [0, pi], at whose ends it is zero."""
    z = z.remainder(math.pi)
    return -(z.sin() * (_ramp(z, 1, 2) * z**2 / math.pi).sin() ** 6).sum(-1)


def _hills(profile: Callable[[Tensor], Tensor], count: int, width: float) -> Build:
    """The upper envelope of hills. The highest is the narrowest, and the others reach 50 to 85%."""

    def build(draws: Draws, d: int) -> Functions:
        place = draws.place(d)
        # Of several points, the other hills take the farthest, so that each has its own summit.
        points = draws.uniform(count + 4, d, low=0.1, high=0.9)
        far = (points - place.unsqueeze(1)).norm(dim=-1).topk(count - 1).indices
        centres = torch.cat([place.unsqueeze(1), points.take_along_dim(far[..., None], dim=1)], 1)
        heights = draws.uniform(1, count, low=0.5, high=0.85)
        widths = width * draws.uniform(1, count, d, low=1.0, high=1.8)
        heights[..., 0], widths[:, :, 0] = 1.0, 0.75 * widths[:, :, 0]

        def mean(u: Tensor) -> Tensor:
            squares = ((u.unsqueeze(2) - centres.unsqueeze(1)) / widths).square().sum(-1)
            return (heights * profile(squares)).amax(-1)

        return mean, place

    return build


def gaussian_hills(count: int, width: float) -> Build:
    return _hills(lambda squares: (-squares / 2).exp(), count, width)


def cauchy_hills(count: int, width: float) -> Build:
    return _hills(lambda squares: 1 / (1 + squares), count, width)


def _gp_draw(spectrum: Callable[[Draws, int], Tensor], lengthscale: float) -> Build:
    """A sum of random cosines, whose sides' lengthscales differ by up to a factor of two."""

    def build(draws: Draws, d: int) -> Functions:
        lengthscales = lengthscale * 2 ** draws.uniform(d, 1, low=-0.5, high=0.5)
        frequencies = spectrum(draws, d) / lengthscales
        phases = draws.uniform(1, RANDOM_FEATURES, high=2 * math.pi)
        weights = draws.normal(RANDOM_FEATURES, 1) * math.sqrt(2 / RANDOM_FEATURES)
        return lambda u: ((u @ frequencies + phases).cos() @ weights).squeeze(-1), None

    return build


def rbf_draw(lengthscale: float) -> Build:
    return _gp_draw(lambda draws, d: draws.normal(d, RANDOM_FEATURES), lengthscale)


def matern_draw(lengthscale: float) -> Build:
    """Smoothness 5/2, whose spectrum is Student's t with five degrees of freedom."""

    def spectrum(draws: Draws, d: int) -> Tensor:
        chi_square = draws.normal(5, RANDOM_FEATURES).square().mean(1, keepdim=True)
        return draws.normal(d, RANDOM_FEATURES) / chi_square.sqrt()

    return _gp_draw(spectrum, lengthscale)
