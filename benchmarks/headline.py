"""Hartmann-6 over 100 rounds: the measurements of `benchmarks` and `benchmarks.gpu`."""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial

import pandas as pd
import torch

import torchbandit as tb
from benchmarks.peers import PEERS, ROUNDS, play, time_batched_botorch
from benchmarks.problems import CLASSIC
from benchmarks.timing import ask_and_tell, decisions, timed

Row = dict[str, object]

BATCHES = {"cpu": [256], "cuda": [64, 4096, 16384]}
COLD = """
import torchbandit as tb
tb.simulate(tb.envs.Hartmann6(), tb.UCB(), problems={}, rounds={}, device="{}").regret
"""


def row(tool: str, seconds: float, simple: list[float], cumulative: list[float]) -> Row:
    return {
        "tool": tool,
        "ms a decision": 1e3 * seconds,
        "decisions a second": 1 / seconds,
        "median simple regret": pd.Series(simple, dtype=float).median(),
        "mean cumulative regret": pd.Series(cumulative, dtype=float).mean(),
    }


def peer_rows(peers: list[str], seeds: int, device: str) -> Iterator[Row]:
    problem = CLASSIC["hartmann6"]
    for peer in peers:
        if peer not in PEERS:
            yield batched_botorch_row(16 if device == "cpu" else 256, device)
            continue
        play(peer, problem, 0, rounds=12)
        runs = pd.DataFrame([play(peer, problem, seed) for seed in range(seeds)])
        seconds = runs.cpu_seconds_per_decision.mean()
        yield row(peer, seconds, runs.simple_regret.tolist(), runs.cumulative_regret.tolist())


def batched_botorch_row(problems: int, device: str, observations: int = 55) -> Row:
    """One round at the run's mean size, since a whole run would take hours."""
    x = torch.rand(problems, observations, 6, generator=torch.Generator().manual_seed(0)).double()
    x, rewards = x.to(device), CLASSIC["hartmann6"].mean(x).to(device)
    with warnings.catch_warnings(action="ignore"):
        time_batched_botorch(x[:2], rewards[:2])
        seconds = time_batched_botorch(x, rewards)
    return row(f"botorch-batched, {problems} on {device}, one round", seconds / problems, [], [])


def our_rows(device: str) -> Iterator[Row]:
    env = tb.envs.Hartmann6()
    for name, policy in (("UCB", tb.UCB()), ("Thompson", tb.Thompson())):
        bandits = [tb.Bandit(env.space, policy, seed=seed) for seed in range(9)]
        seconds, rewards = zip(
            *[ask_and_tell(one, env, ROUNDS) for one in bandits][1:], strict=True
        )
        regret = env.optimum - torch.stack(rewards)
        each = sum(seconds) / decisions(len(seconds), ROUNDS)
        yield row(f"{name}, ask and tell", each, regret.amin(1).tolist(), regret.sum(1).tolist())
        yield from batch_rows(policy, BATCHES[device], device)


def batch_rows(
    policy: tb.Policy, batches: list[int], device: str, rounds: int = ROUNDS
) -> Iterator[Row]:
    simulate = partial(tb.simulate, tb.envs.Hartmann6(), policy, rounds=rounds, device=device)
    simulate(problems=min(16, *batches))
    for problems in batches:
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        # The quicker of two, since the first at a new size also grows the allocator's pool.
        tries = [timed(partial(simulate, problems=problems)) for _ in range(2)]
        total, run = min(tries, key=lambda one: one[0])
        regrets = run.simple_regret[:, -1].tolist(), run.cumulative_regret[:, -1].tolist()
        tool = f"{type(policy).__name__}, {problems:,} on {device}"
        peak = {"GiB": torch.cuda.max_memory_allocated() / 2**30} if device == "cuda" else {}
        yield row(tool, total / decisions(problems, rounds), *regrets) | {"seconds": total} | peak


def cold_start(device: str, problems: int = 64, rounds: int = ROUNDS, prelude: str = "") -> float:
    """From a new process with an empty kernel cache to a whole study."""
    with tempfile.TemporaryDirectory() as cache:
        caches = {"TRITON_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        command = [sys.executable, "-c", prelude + COLD.format(problems, rounds, device)]
        return timed(lambda: subprocess.run(command, env=os.environ | caches, check=True))[0]
