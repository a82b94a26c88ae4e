"""BoTorch's test problems with constraints or several objectives, as outcomes."""

from typing import Any

from jaxtyping import Float
from torch import Tensor

from torchbandit.outcomes.goals import AtLeast, Goal, Maximize, Minimize

# By class and tabulated optimum, the better one that `benchmarks.outcome_problems` finds.
BETTER_OPTIMA = {
    ("ConstrainedGramacy", 0.5998): 0.59978805,
    ("PressureVessel", 6059.946341): 5799.9411,
    ("TensionCompressionString", 0.012681): 0.012665232,
    ("WeldedBeamSO", 1.728226): 1.5870775,
    ("BraninCurrin", 59.36011874867746): 59.405688,
    ("C2DTLZ2", 0.3996406303723544): 0.40002754,
    ("VehicleSafety", 246.81607081187002): 247.27135,
}


def goals_of(function: Any) -> dict[str, Goal]:
    """The objectives "f" or "f1", "f2", ..., and then the slacks "c1", "c2", ... ."""
    goal = Minimize if function._is_minimization_by_default else Maximize
    goals: dict[str, Goal] = {"f": goal()}
    if function.num_objectives > 1:
        # Some have zeros for a reference, which no action beats.
        corner = [own if any(function._ref_point) else None for own in function._ref_point]
        goals = {f"f{place}": goal(own) for place, own in enumerate(corner, 1)}
    return goals | {f"c{place + 1}": AtLeast(0) for place in range(_constraints(function))}


def noise_of(function: Any) -> dict[str, float]:
    def each(given: Any, count: int) -> list[float]:
        return given if isinstance(given, list) else [given or 0.0] * count

    noise = each(function.noise_std, function.num_objectives)
    noise += each(getattr(function, "constraint_noise_std", None), _constraints(function))
    return dict(zip(goals_of(function), noise, strict=True))


def optimum_of(function: Any) -> float | None:
    """The best feasible value or the largest hypervolume, in the function's own sign."""
    stated = function._max_hv if function.num_objectives > 1 else function._optimal_value
    return BETTER_OPTIMA.get((type(function).__name__, stated), stated)


def values_of(function: Any, x: Float[Tensor, "m d"]) -> list[Float[Tensor, " m"]]:
    """In the order of `goals_of`. The public methods check the bounds, which makes a GPU wait."""
    values = list(function._evaluate_true(x).reshape(len(x), -1).T)
    return values + list(function._evaluate_slack_true(x).T) if _constraints(function) else values


def _constraints(function: Any) -> int:
    return getattr(function, "num_constraints", 0)
