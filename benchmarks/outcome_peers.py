"""Other libraries on problems with constraints or several objectives, at their defaults.

    python -m benchmarks.outcome_peers --peer optuna --seeds 20
    python -m benchmarks.outcome_peers --peer qlognehvi --seeds 5

Each run is stored as it ends, and stored runs are skipped, so a stopped command can be run again.
A peer is `peer(problem, seed)`, which yields one point each time that it has made a decision.
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch

from benchmarks.instances import RESULTS
from benchmarks.outcome_problems import BY_NAME, PROBLEMS, ROUNDS, Problem
from benchmarks.peers import INITIAL_POINTS, RAW_SAMPLES, RESTARTS, read_runs


def optuna_gp(problem: Problem, seed: int) -> Iterator[list[float]]:
    """Optuna's `GPSampler`, which takes no reference point."""
    import greenlet  # noqa: F401  Without it, Optuna runs its restarts one by one, more slowly.
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler, split = optuna.samplers.GPSampler(seed=seed), problem.objectives
    study = optuna.create_study(directions=["minimize"] * split, sampler=sampler)
    while True:
        trial = study.ask()
        x = [trial.suggest_float(f"x{i}", *side) for i, side in enumerate(problem.bounds)]
        values = problem.values(x).tolist()
        for name, slack in zip(problem.names[split:], values[split:], strict=True):
            trial.set_constraint(name, -slack)
        study.tell(trial, values[:split])
        yield x


def qlognehvi(problem: Problem, seed: int) -> Iterator[list[float]]:
    """BoTorch's `qLogNEHVI`, given the reference point, on a problem without constraints."""
    from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from botorch.optim import optimize_acqf
    from botorch.utils.sampling import draw_sobol_samples, manual_seed
    from gpytorch.mlls import ExactMarginalLogLikelihood

    bounds = torch.tensor(problem.bounds, dtype=torch.float64).T
    reference = [-part for part in problem.reference]
    x = draw_sobol_samples(bounds, INITIAL_POINTS, 1, seed=seed).squeeze(1)
    yield from x.tolist()
    while True:
        with manual_seed(1000 * seed + len(x)):
            scale = Normalize(x.shape[1], bounds=bounds)
            model = SingleTaskGP(x, -problem.values(x), input_transform=scale)
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            gain = qLogNoisyExpectedHypervolumeImprovement(model, reference, x, prune_baseline=True)
            point, _ = optimize_acqf(gain, bounds, 1, RESTARTS, RAW_SAMPLES)
        x = torch.cat([x, point.detach()])
        yield x[-1].tolist()


# Each peer's function, its package, and the problems that it plays.
PEERS = {
    "optuna": (optuna_gp, "optuna", [problem.name for problem in PROBLEMS["reported"]]),
    "qlognehvi": (qlognehvi, "botorch", ["branin_currin", "zdt1"]),
}


def results_file(peer: str) -> Path:
    return RESULTS / f"outcomes-{peer}.jsonl"


def play(peer: str, problem: Problem, seed: int) -> dict[str, Any]:
    """One run. Its score is None if it saw nothing feasible, so no stored optimum enters it."""
    function, package, _ = PEERS[peer]
    with warnings.catch_warnings(action="ignore"):
        points = function(problem, seed)
        x = list(islice(points, INITIAL_POINTS))
        start = time.process_time()
        x += islice(points, ROUNDS - INITIAL_POINTS)
        seconds = (time.process_time() - start) / (ROUNDS - INITIAL_POINTS)
    feasible = len(problem.feasible_objectives(x))
    return {
        "tool": peer,
        "version": version(package),
        "problem": problem.name,
        "seed": seed,
        "score": problem.score(x) if feasible else None,
        "violations": ROUNDS - feasible,
        "cpu_seconds_a_decision": round(seconds, 4),
    }


def main() -> None:
    from threadpoolctl import threadpool_limits

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", choices=PEERS, default="optuna")
    parser.add_argument("--seeds", type=int, default=20, help="play seeds 0 to SEEDS - 1")
    arguments = parser.parse_args()
    path = results_file(arguments.peer)
    path.touch()
    done = {(run["seed"], run["problem"]) for run in read_runs(path)}
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for seed, name in product(range(arguments.seeds), PEERS[arguments.peer][2]):
            if (seed, name) not in done:
                line = json.dumps(play(arguments.peer, BY_NAME[name], seed))
                with path.open("a", encoding="utf-8") as file:
                    print(line, file=file)


if __name__ == "__main__":
    main()
