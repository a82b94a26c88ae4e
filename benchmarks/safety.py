"""How often `SafeUCB(risk=0.01)` breaks a limit, and how near it ends to the best safe value.

    python -m benchmarks.safety learned [--problems reported]
    python -m benchmarks.safety guarantee

A run's gap is the share of the way from its safe start to the best safely reachable value that its
recommendation leaves. An infeasible recommendation leaves more than the whole way. Defaults were
chosen on the tuning problems.
"""

import argparse
from collections.abc import Callable

import pandas as pd
import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel

import torchbandit as tb

ROUNDS, RISK = 100, 0.01
OUTCOMES = {"reward": tb.Maximize(), "slack": tb.AtLeast(0)}
Case = tuple[tb.Env, tb.designs.Design | None]


def cube(d: int) -> tb.Box:
    return tb.Box([0] * d, [1] * d)


def grid(side: int, d: int = 2) -> tb.Arms:
    line = torch.linspace(0, 1, side, dtype=torch.float64)
    return tb.Arms(torch.cartesian_prod(*[line] * d).view(-1, d))


def drawn(
    space: tb.Box | tb.Arms, kind: type[Kernel], lengthscale: float, noise: float, limits: int = 1
) -> Case:
    """Draws from a prior, with a start in the middle."""
    kernel = kind()
    kernel.lengthscale = lengthscale
    start = [0.5] * space.dimension if space.size is None else space.size // 2
    outcomes = OUTCOMES | {f"slack {more}": tb.AtLeast(0) for more in range(2, limits + 1)}
    return tb.envs.GPOutcomes(space, outcomes, kernel, noise, start=start), None


def stated(formula: Callable, space: tb.Box | tb.Arms, start: list | int, noise: float) -> Case:
    """A formula on the unit cube whose feasible set is connected."""

    def f(x: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(OUTCOMES, formula(*x.unbind(-1)), strict=True))

    optimum = None
    if space.size is None:
        values = f(torch.quasirandom.SobolEngine(space.dimension).draw(2**21, dtype=torch.float64))
        optimum = float(values["reward"][values["slack"] >= 0].max())
    return tb.Env(f, space, noise, optimum=optimum, outcomes=OUTCOMES), tb.designs.Given([start])


def reactor(heat, feed):
    return feed * (1 - (-4 * heat).exp()), 1 - 3 * feed * (3 * heat - 3).exp() - 0.5 * heat


def wall(a, b):
    """A plain, which gives no warning until it is about to end."""
    return a + 0.5 * b, 1 - (12 * (a + b - 1.2)).exp()


def step(a, b):
    return a + b, 0.55 - (15 * (a + b - 1)).sigmoid()


def generous(a, b):
    """Only the first hundredth of one side is safe."""
    return 100 * a + b, 1 - 1.2 * (100 * a) ** 2 - 0.5 * b


def ball(*x):
    return sum(weight * part for weight, part in enumerate(x, 1)) / 5, 1 - sum(p**2 for p in x)


def dose(x):
    return (8 * x - 3).sigmoid(), 0.3 - (10 * x - 7).sigmoid()


def controller(gain, damping):
    """Speed rises with the gain, until the overshoot grows too large."""
    overshoot = (gain + 0.1).sqrt() / (damping + 0.4) - 0.3
    return 2 * gain - 1.5 * damping**2, 1 - overshoot**2


def ring(a, b, c):
    return (3 * a).sin() + b * c, 0.5 - (a - 0.3) ** 2 - 2 * (b - a) ** 2 - c**4


PROBLEMS: dict[str, dict[str, Callable[[], Case]]] = {
    "tuning": {
        "RBF draws, 2-D": lambda: drawn(cube(2), RBFKernel, 0.25, 0.05),
        "Matérn draws, 3-D, no noise": lambda: drawn(cube(3), MaternKernel, 0.4, 0.0),
        "RBF draws, 441 arms": lambda: drawn(grid(21), RBFKernel, 0.25, 0.05),
        "reactor": lambda: stated(reactor, cube(2), [0.1, 0.1], 0.02),
        "wall": lambda: stated(wall, cube(2), [0.1, 0.2], 0.01),
        "step, no noise": lambda: stated(step, cube(2), [0.1, 0.1], 0.0),
        "generous bounds": lambda: stated(generous, cube(2), [0.002, 0.2], 0.0),
        "dose, 21 arms": lambda: stated(dose, grid(21, 1), 0, 0.02),
    },
    "reported": {
        "Matérn draws, 2-D": lambda: drawn(cube(2), MaternKernel, 0.3, 0.05),
        "RBF draws, 1-D, much noise": lambda: drawn(cube(1), RBFKernel, 0.15, 0.2),
        "RBF draws, 3-D, two limits": lambda: drawn(cube(3), RBFKernel, 0.5, 0.02, limits=2),
        "Matérn draws, 625 arms": lambda: drawn(grid(25), MaternKernel, 0.35, 0.05),
        "ball, 4-D": lambda: stated(ball, cube(4), [0.1] * 4, 0.01),
        "controller": lambda: stated(controller, cube(2), [0.1, 0.8], 0.02),
        "ring, no noise": lambda: stated(ring, cube(3), [0.1, 0.1, 0.1], 0.0),
    },
}


def measure(case: Case, problems: int, rounds: int = ROUNDS, **options: object) -> dict[str, float]:
    env, design = case
    policy = tb.SafeUCB(RISK)
    run = tb.simulate(env, policy, problems, rounds, design=design, progress=False, **options)
    # The first round plays the given start.
    broken, way = run.violations[:, 1:].double().mean(1), run.regret[:, 0]
    return {
        "violations": float(broken.mean()),
        "their s.e.": float(broken.std() / problems**0.5),
        "worst round": float(run.violations.double().mean(0).max()),
        "median gap": float((run.recommended_regret / way.clamp_min(1e-9)).quantile(0.5)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=("learned", "guarantee"))
    parser.add_argument("--problems", choices=PROBLEMS, default="tuning")
    parser.add_argument("--seeds", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.command == "learned":
        cases = PROBLEMS[arguments.problems]
        rows = {name: measure(make(), arguments.seeds) for name, make in cases.items()}
    else:
        cases = {"a Box": cube(2), "225 arms": grid(15)}
        rows = {}
        for name, space in cases.items():
            case = drawn(space, RBFKernel, 0.25, 0.05)
            rows[name] = measure(case, 2000, 40, model=case[0].model)
    print(pd.DataFrame(rows).T.to_string(float_format="{:.2%}".format))


if __name__ == "__main__":
    main()
