"""The Optuna sampler beside TPE, on conditional tasks and under successive halving.

python -m benchmarks.sampler [--seeds 20] [--tasks NAME ...] [--samplers Sampler TPESampler]
"""

import argparse
import time
import warnings
from itertools import product

import optuna
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.sampler_tasks import DEVELOPMENT, REPORTED
from torchbandit.integrations.optuna import Sampler

TASKS = REPORTED | DEVELOPMENT
SAMPLERS = {
    "Sampler": Sampler,
    "TPESampler": optuna.samplers.TPESampler,
    "RandomSampler": optuna.samplers.RandomSampler,
}
TRIALS = 50


def play(task: str, sampler: str, seed: int) -> dict[str, float]:
    """One study's best loss, the epochs that it trained for, and its CPU time."""
    objective, prunes = TASKS[task]
    pruner = optuna.pruners.SuccessiveHalvingPruner() if prunes else None
    study = optuna.create_study(sampler=SAMPLERS[sampler](seed=seed), pruner=pruner)
    start = time.process_time()
    study.optimize(objective, TRIALS)
    epochs = sum(len(trial.intermediate_values) for trial in study.trials)
    return {"loss": study.best_value, "epochs": epochs, "seconds": time.process_time() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=list(REPORTED))
    parser.add_argument("--samplers", choices=SAMPLERS, nargs="+", default=list(SAMPLERS)[:2])
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{'task':20} {'sampler':14} mean ± standard error, median, epochs, CPU seconds a study")
    for task, sampler in product(arguments.tasks, arguments.samplers):
        with threadpool_limits(1):
            runs = pd.DataFrame(play(task, sampler, seed) for seed in range(arguments.seeds))
        loss = f"{runs.loss.mean():.5g} ± {runs.loss.sem():.2g}, {runs.loss.median():.5g}"
        cost = f"{runs.epochs.mean():.0f}, {runs.seconds.mean():.2f}"
        print(f"{task:20} {sampler:14} {loss}, {cost}", flush=True)


if __name__ == "__main__":
    main()
