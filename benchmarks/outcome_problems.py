"""Problems with constraints or several objectives, and a command that finds their optima.

    python -m benchmarks.outcome_problems

Defaults are chosen on the "tuning" problems and published on the "reported" ones, which were fixed
first. No problem has noise. A run's score is the best feasible value that it saw, or the
hypervolume of its feasible points. A run that saw nothing feasible scores the worst feasible value.

Several of BoTorch's stated optima are off, so the command searches for each one, prints it beside
the stated one, and stores it with the mean score of random search.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import moocore
import numpy as np
import torch
from botorch.test_functions import multi_objective, synthetic
from jaxtyping import Float64
from scipy.optimize import NonlinearConstraint, differential_evolution
from torch import Tensor

import torchbandit as tb
from benchmarks.instances import RESULTS

ROUNDS = 50
RANDOM_RUNS = 4000
LANDMARKS = RESULTS / "outcome-optima.json"


@dataclass(frozen=True)
class Problem:
    """Objectives to minimise, followed by slacks that must be at least 0.

    Args:
        formula: From points `[m, d]` to their values `[m, objectives + constraints]`.
        reference: The hypervolume's reference point, if there are several objectives.
        stated: The optimum or the largest hypervolume as BoTorch states it.
    """

    name: str
    formula: Callable[[Tensor], Tensor]
    bounds: Sequence[tuple[float, float]]
    constraints: int = 0
    reference: Sequence[float] | None = None
    stated: float | None = None

    @property
    def objectives(self) -> int:
        return len(self.reference) if self.reference else 1

    @property
    def names(self) -> list[str]:
        objectives = [f"f{i + 1}" for i in range(self.objectives)]
        return objectives + [f"c{i + 1}" for i in range(self.constraints)]

    @property
    def box(self) -> tb.Box:
        return tb.Box(*zip(*self.bounds, strict=True))

    @property
    def optimum(self) -> float:
        """The best score there is."""
        return _landmarks()[self.name]["optimum"]

    @property
    def worst(self) -> float:
        """The score of a run that sees nothing feasible."""
        return _landmarks()[self.name]["worst"]

    @property
    def random(self) -> float:
        """The mean score of random search."""
        return _landmarks()[self.name]["random"]

    def outcomes(self, reference: bool = True) -> dict[str, Any]:
        """The goals, with the reference point or without it."""
        point = self.reference if reference and self.reference else [None] * self.objectives
        goals = [tb.Minimize(part) for part in point] + [tb.AtLeast(0)] * self.constraints
        return dict(zip(self.names, goals, strict=True))

    def values(self, x: Any) -> Float64[Tensor, "... k"]:
        x = torch.as_tensor(x, dtype=torch.float64)
        return self.formula(x.reshape(-1, len(self.bounds))).view(*x.shape[:-1], -1)

    def f(self, x: Float64[Tensor, "... d"]) -> dict[str, Float64[Tensor, "..."]]:
        return dict(zip(self.names, self.values(x).unbind(-1), strict=True))

    def feasible_objectives(self, x: Any) -> np.ndarray:
        values = self.values(x).numpy()
        return values[(values[:, self.objectives :] >= 0).all(1), : self.objectives]

    def score(self, x: Float64[Tensor, "n d"], worst: float | None = None) -> float:
        """The score of one run's points."""
        values = self.feasible_objectives(x)
        if self.reference:
            return float(moocore.hypervolume(values, ref=self.reference)) if len(values) else 0.0
        if len(values):
            return float(values.min())
        return self.worst if worst is None else worst

    def gap(self, score: Any) -> Any:
        """The share of the way from random search to the optimum that a score leaves."""
        return (self.optimum - score) / (self.optimum - self.random)


@cache
def _landmarks() -> dict[str, dict[str, float]]:
    return json.loads(LANDMARKS.read_text(encoding="utf-8"))


def _botorch(name: str, function: Any) -> Problem:
    constraints = getattr(function, "num_constraints", 0)

    def formula(x: Tensor) -> Tensor:
        x = x.clamp(*function.bounds)  # BoTorch refuses a point that rounding puts outside.
        parts = [function.evaluate_true(x).view(len(x), -1)]
        return torch.cat([*parts, function.evaluate_slack_true(x)] if constraints else parts, 1)

    several = function.num_objectives > 1
    stated = function._max_hv if several else function._optimal_value
    reference = function.ref_point.tolist() if several else None
    return Problem(name, formula, function.bounds.T.tolist(), constraints, reference, stated)


def _own(formula: Callable[..., list[Tensor]], bounds: list, **options: Any) -> Problem:
    def stacked(x: Tensor) -> Tensor:
        return torch.stack(formula(*x.unbind(1)), 1)

    return Problem(formula.__name__, stacked, bounds, **options)


def budget(*x: Tensor) -> list[Tensor]:
    """Diminishing returns under a budget. The optimum is on the limit."""
    return [-sum(weight * part.sqrt() for weight, part in enumerate(x, 1)), 1 - sum(x)]


def islands(x: Tensor, y: Tensor) -> list[Tensor]:
    """Two small feasible islands, which a first design usually misses."""
    return [x.sin() + y, -0.95 - x.sin() * y.sin()]


def lobes(x: Tensor, y: Tensor) -> list[Tensor]:
    """Two lobes that barely touch, with the optimum where two limits meet."""
    first = 2 * x**4 - 8 * x**3 + 8 * x**2 + 2 - y
    second = 4 * x**4 - 32 * x**3 + 88 * x**2 - 96 * x + 36 - y
    return [-x - y, first, second]


def three_bar_truss(a: Tensor, b: Tensor) -> list[Tensor]:
    """Stresses that grow without bound towards one edge."""
    root, section = math.sqrt(2), math.sqrt(2) * a**2 + 2 * a * b
    stresses = [(root * a + b) / section, b / section, 1 / (root * b + a)]
    return [100 * (2 * root * a + b), *(2 - 2 * stress for stress in stresses)]


def ackley_in_a_ball(*x: Tensor) -> list[Tensor]:
    """A rippled funnel, of which little is feasible."""
    point = torch.stack(x, 1)
    funnel = 20 * (-0.2 * point.square().mean(1).sqrt()).exp()
    ripples = (2 * math.pi * point).cos().mean(1).exp()
    return [20 + math.e - funnel - ripples, -point.sum(1), 5 - point.norm(dim=1)]


def four_bar_truss(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """Volume against displacement, on scales 100,000 times apart."""
    root = math.sqrt(2)
    volume = 200 * (2 * a + root * b + c.sqrt() + d)
    return [volume, 0.02 * (1 / a + root / b - root / c + 1 / d)]


def kursawe(*x: Tensor) -> list[Tensor]:
    """A front in several pieces, with a rough second objective."""
    first = sum(-10 * (-0.2 * a.hypot(b)).exp() for a, b in pairwise(x))
    return [first, sum(part.abs() ** 0.8 + 5 * (part**3).sin() for part in x)]


def fonseca(*x: Tensor) -> list[Tensor]:
    """A concave front between two wells in a plain."""
    centres = (len(x) ** -0.5, -(len(x) ** -0.5))
    return [1 - (-sum((part - centre) ** 2 for part in x)).exp() for centre in centres]


PROBLEMS = {
    "reported": [
        _botorch("gramacy", synthetic.ConstrainedGramacy()),
        _botorch("hartmann6", synthetic.ConstrainedHartmann()),
        _botorch("pressure_vessel", synthetic.PressureVessel()),
        _botorch("spring", synthetic.TensionCompressionString()),
        _botorch("welded_beam", synthetic.WeldedBeamSO()),
        _botorch("branin_currin", multi_objective.BraninCurrin()),
        _botorch("zdt1", multi_objective.ZDT1(dim=5)),
        _botorch("c2dtlz2", multi_objective.C2DTLZ2(dim=5)),
        _botorch("vehicle_safety", multi_objective.VehicleSafety()),
        _botorch("gmm4", multi_objective.GMM(num_objectives=4)),
    ],
    "tuning": [
        _botorch("speed_reducer", synthetic.SpeedReducer()),
        _botorch("keane2", synthetic.KeaneBumpFunction(dim=2)),
        _own(budget, [(0, 1)] * 4, constraints=1),
        _own(islands, [(0, 6)] * 2, constraints=1),
        _own(lobes, [(0, 3), (0, 4)], constraints=2),
        _own(three_bar_truss, [(0.01, 1)] * 2, constraints=3),
        _own(ackley_in_a_ball, [(-5, 7)] * 4, constraints=2),
        _botorch("dtlz7", multi_objective.DTLZ7(dim=5, num_objectives=3)),
        _botorch("disc_brake", multi_objective.DiscBrake()),
        _botorch("osy", multi_objective.OSY()),
        _botorch("car_side_impact", multi_objective.CarSideImpact()),
        _own(four_bar_truss, [(1, 3), *[(2**0.5, 3)] * 2, (1, 3)], reference=[3050, 0.044]),
        _own(kursawe, [(-2, 2)] * 3, reference=[-13.5, 1.5]),
        _own(fonseca, [(-2, 2)] * 3, reference=[1.1, 1.1]),
    ],
}
BY_NAME = {problem.name: problem for problems in PROBLEMS.values() for problem in problems}


def _extreme(problem: Problem, sign: int) -> float:
    """The least feasible value or, with a sign of -1, the greatest."""
    slack = NonlinearConstraint(lambda x: problem.values(x.T).numpy().T[1:], 0, np.inf)
    options = {"popsize": 40, "maxiter": 400, "tol": 0, "polish": False, "updating": "deferred"}
    ends = [
        differential_evolution(
            lambda x: sign * problem.values(x.T)[:, 0].numpy() if x.size else np.empty(0),
            problem.bounds,
            constraints=slack,
            vectorized=True,
            seed=seed,
            **options,
        )
        for seed in range(2)
    ]
    return sign * min(float(end.fun) for end in ends if end.constr_violation == 0)


def _largest_hypervolume(problem: Problem, generations: int = 60) -> float:
    """Mutate and cross the feasible front, keeping every point that nothing dominates."""
    # In four dimensions, a front takes time that grows with the square of its size.
    random, children = np.random.default_rng(0), 10_000 if problem.objectives < 4 else 1000
    low, high = np.transpose(problem.bounds)
    front = random.uniform(low, high, (20 * children, len(low)))
    for _ in range(generations):
        values = problem.values(front).numpy()
        objectives, slacks = np.split(values, [problem.objectives], 1)
        counts = (slacks >= 0).all(1) & (objectives < problem.reference).all(1)
        front = front[counts][moocore.is_nondominated(objectives[counts])]
        first, second = front[random.integers(len(front), size=(2, children))]
        child = np.where(random.random(first.shape) < 0.1, second, first)
        step = 10 ** random.uniform(-4, 0, (children, 1)) * random.normal(size=first.shape)
        child += (random.random(first.shape) < 0.5) * step * (high - low)
        front = np.vstack([front, child.clip(low, high)])
    return problem.score(front)


def find_landmarks(problem: Problem) -> dict[str, float]:
    if problem.reference:
        # Any front that was found gives a lower bound, BoTorch's too.
        found = {"optimum": max(_largest_hypervolume(problem), problem.stated or 0), "worst": 0.0}
    else:
        found = {"optimum": _extreme(problem, 1), "worst": _extreme(problem, -1)}
    shape = (RANDOM_RUNS, ROUNDS, len(problem.bounds))
    runs = np.random.default_rng(0).uniform(*np.transpose(problem.bounds), shape)
    return found | {"random": float(np.mean([problem.score(x, found["worst"]) for x in runs]))}


def main() -> None:
    landmarks = {}
    for name, problem in BY_NAME.items():
        landmarks[name] = find_landmarks(problem)
        print(name, landmarks[name], "stated:", problem.stated, flush=True)
    LANDMARKS.write_text(json.dumps(landmarks, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
