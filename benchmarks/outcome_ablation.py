"""What each mechanism for constraints, several objectives and safety earns.

    python -m benchmarks.outcome_ablation [--only interpolation lost]

Each is left out in turn, with the same seeds. The error is two standard errors of the difference.
"""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch
from scipy.special import ndtri

import torchbandit as tb
from benchmarks import safety
from benchmarks.outcome_problems import BY_NAME, PROBLEMS
from benchmarks.outcomes import measure
from torchbandit.gp import cautious
from torchbandit.gp.transforms import AroundLimit
from torchbandit.outcomes import posterior, recommend
from torchbandit.policies import turns
from torchbandit.search import reach

SEEDS = 32
SQUARE = safety.cube(2)
QUIET = {"progress": False, "device": "cpu"}


def gaps(*names: str, seeds: int = SEEDS) -> np.ndarray:
    """For each seed, the mean gap over these problems."""
    each = [measure(BY_NAME[name], tb.FindBest(), seeds, reference=False).gap for name in names]
    return np.mean(each, 0)


def never_feasible() -> np.ndarray:
    """A hill that falls short of the limit is in plain view, and one that passes it is not."""

    def f(x: torch.Tensor) -> dict[str, torch.Tensor]:
        near, far = ((-30 * (x - x.new_tensor(top)).square().sum(-1)).exp() for top in tops)
        return {"reward": -x[..., 0], "slack": 0.7 * near + 1.6 * far - 1}

    tops = (0.45, 0.55), (0.9, 0.1)
    run = tb.simulate(tb.Env(f, SQUARE, outcomes=safety.OUTCOMES), tb.UCB(), 64, 40, **QUIET)
    return ~run.feasible.any(1).numpy()


def infeasible_best() -> np.ndarray:
    def f(x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"reward": -x.sum(-1), "slack": (3 * x.sum(-1)).log1p() - 1}

    run = tb.simulate(tb.Env(f, SQUARE, 0.1, outcomes=safety.OUTCOMES), tb.UCB(), 512, 25, **QUIET)
    return (run.recommended_values["slack"] < 0).numpy()


def played_safely(case: safety.Case) -> tb.Run:
    return tb.simulate(case[0], tb.SafeUCB(), SEEDS, 60, design=case[1], **QUIET)


def violations() -> np.ndarray:
    run = played_safely(safety.PROBLEMS["reported"]["controller"]())
    return run.violations.double().mean(1).numpy()


def way_left_on_a_grid() -> np.ndarray:
    run = played_safely(safety.stated(safety.controller, safety.grid(11), 19, 0.02))
    return (run.simple_regret[:, -1] / run.regret[:, 0]).numpy()


def _limits_as_they_are(gp: tb.GP, limit: float, cautious: bool) -> tb.GP:
    return replace(gp, transform=AroundLimit(logarithm=False, limit=limit))


ONE, SEVERAL = (
    [problem.name for problem in PROBLEMS["reported"] if bool(problem.reference) == several]
    for several in (False, True)
)
one_objective, several_objectives = partial(gaps, *ONE), partial(gaps, *SEVERAL)
FIRST, SECOND, IMPROVEMENT = turns.ONE_OBJECTIVE
CASES: dict[str, tuple[Callable[[], np.ndarray], AbstractContextManager]] = {
    "logarithm": (
        partial(gaps, "welded_beam", seeds=128),
        patch.object(tb.GP, "for_limit", _limits_as_they_are),
    ),
    "improvement": (one_objective, patch.object(turns, "ONE_OBJECTIVE", (FIRST, SECOND))),
    "interpolation": (
        partial(gaps, "budget"),
        patch.object(
            turns, "ONE_OBJECTIVE", (turns.Turn(*FIRST[:2]), turns.Turn(*SECOND[:2]), IMPROVEMENT)
        ),
    ),
    "looking": (
        several_objectives,
        patch.multiple(turns, HOPEFUL=turns.EXTENDING, EXPLORING=turns.EXTENDING),
    ),
    "far-reference": (several_objectives, patch.object(posterior, "REFERENCE_MARGINS", (0.3,))),
    "lost": (never_feasible, patch.object(posterior.Posteriors, "lost", None)),
    "selection": (infeasible_best, patch.object(recommend, "SELECTION", 1.0)),
    "student": (violations, patch.object(tb.SafeUCB, "beta", lambda *_: ndtri(1 - safety.RISK))),
    "reach": (violations, patch.multiple(reach, SHORTEST=1.0, LONGEST=1.0)),
    "small-steps": (way_left_on_a_grid, patch.object(cautious, "STEPS", 0.0)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    by_default = cache(lambda judge: judge().astype(float))
    for name in parser.parse_args().only:
        judge, left_out = CASES[name]
        kept = by_default(judge)
        with left_out:
            without = judge().astype(float)
        error = 2 * np.std(without - kept, ddof=1) / len(kept) ** 0.5
        print(f"{name}: {kept.mean():.2%}, without {without.mean():.2%} ± {error:.2%}", flush=True)


if __name__ == "__main__":
    main()
