"""Time, peak memory and the best peer's time along each axis of the product.

    python -m benchmarks.matrix [--device cuda] [--only policy horizon] [--peers optuna]

Each cell changes one thing in the main one: default UCB on a 6-dimensional Box, through `simulate`,
for 100 rounds. The peers run on one CPU thread, on a Box of the same dimension with their default
models. They are timed at half the horizon, which understates their mean, as cost is convex in n.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache
from io import StringIO
from typing import Any

import gpytorch
import numpy as np
import torch
from threadpoolctl import threadpool_limits

import torchbandit as tb
from benchmarks.peers import PEERS
from benchmarks.timing import ask_and_tell, decisions, timed
from torchbandit.cli import app
from torchbandit.search.candidates import GROUPS


@dataclass(frozen=True)
class Cell:
    axis: str
    name: str
    problems: int
    rounds: int = 100
    d: int = 6
    policy: tb.Policy = field(default_factory=tb.UCB)
    model: tb.GP = field(default_factory=tb.GP)
    space: str = "box"
    interface: str = "simulate"
    # Observations given beforehand, outside the timing.
    given: int = 0


def cells(device: str) -> Iterator[Cell]:
    many, few = (128, 16) if device == "cpu" else (4096, 256)
    kernels = gpytorch.kernels
    for problems in (1, 16, 128, 1024) if device == "cpu" else (1, 64, 1024, 4096, 16384):
        yield Cell("problems", f"{problems:,}", problems)
    for rounds, problems in ((30, many), (500, few), (2000, few // 16)):
        yield Cell("horizon", f"{rounds:,}", problems, rounds)
    yield Cell("horizon", "ask and tell at 2,000", 1, 128, interface="ask and tell", given=2000)
    for d in (2, 20, 100):
        yield Cell("dimension", str(d), many // 4, d=d)
    for name, policy, problems in (
        ("Thompson", tb.Thompson(), many),
        ("Thompson, 256 candidates", tb.Thompson(256), few),
        ("top-two Thompson", tb.TopTwoThompson(), few),
        ("expected improvement", tb.ExpectedImprovement(), many),
        ("probability of improvement", tb.ProbabilityOfImprovement(), many),
        ("mean only", tb.MeanOnly(), many),
        ("variance only", tb.VarianceOnly(), many),
    ):
        yield Cell("policy", name, problems, policy=policy)
    yield Cell("space", "1,000 arms", many, space="arms")
    yield Cell("space", "1,000 arms, Thompson", few // 4, space="arms", policy=tb.Thompson())
    yield Cell("space", "mixed", many, space="mixed")
    for name, model, problems in (
        ("RBF", tb.GP(kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=6))), many),
        ("fixed Matérn", tb.GP(learn=False), many),
        ("rational quadratic", tb.GP(kernels.ScaleKernel(kernels.RQKernel(ard_num_dims=6))), few),
    ):
        yield Cell("kernel", name, problems, model=model)
    for interface in ("ask and tell", "minimize", "Optuna sampler"):
        yield Cell("interface", interface, 1, interface=interface)
    yield Cell("interface", "ask and tell, batch", many, interface="ask and tell")
    yield Cell("interface", "command line", many, interface="command line")


def reward(x: torch.Tensor) -> torch.Tensor:
    """Rippled, of any dimension, and too cheap to show in a timing."""
    return (9 * x).sin().sum(-1) / 4 - (x - 0.3).square().sum(-1)


def environment(cell: Cell) -> tb.Env:
    if cell.space == "arms":
        features = np.random.default_rng(0).random((1000, cell.d))
        return tb.Env(reward, tb.Arms(features), noise=0.05)
    if cell.space == "mixed":
        reals = {name: tb.Real(0, 1) for name in "abcd"}
        space = tb.Space(**reals, e=tb.Int(0, 9), f=tb.Choice(["x", "y", "z"]))
        return tb.Env(
            lambda x: reward(x[..., :4]) - (x[..., 4:] - 2).square().sum(-1) / 20, space, 0.05
        )
    return tb.Env(reward, tb.Box([0] * cell.d, [1] * cell.d), noise=0.05)


def past_trials(n: int, d: int) -> tuple[torch.Tensor, torch.Tensor]:
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.random((n, d)))
    return x, reward(x) + 0.05 * torch.from_numpy(random.normal(size=n))


def seconds_for(cell: Cell, device: str) -> float:
    env, problems, rounds = environment(cell), cell.problems, cell.rounds
    if cell.interface == "simulate":
        options: dict[str, Any] = {"model": cell.model, "device": device}
        return timed(lambda: tb.simulate(env, cell.policy, problems, rounds, **options))[0]
    if cell.interface == "ask and tell":
        bandit = tb.Bandit(env.space, problems=problems if problems > 1 else None, device=device)
        if cell.given:
            bandit.observe(*past_trials(cell.given, cell.d))
            bandit.cancel(bandit.ask())
        return ask_and_tell(bandit, env, rounds)[0]
    if cell.interface == "minimize":
        options = {"progress": False, "device": device}
        return timed(lambda: tb.minimize(lambda x: -reward(x), env.space, rounds, **options))[0]
    if cell.interface == "Optuna sampler":
        import optuna

        def objective(trial: optuna.Trial) -> float:
            return reward(
                torch.tensor([trial.suggest_float(x, 0, 1) for x in env.space.names])
            ).item()

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            direction="maximize", sampler=tb.integrations.optuna.Sampler(seed=0)
        )
        return timed(lambda: study.optimize(objective, rounds))[0]
    with (
        tempfile.TemporaryDirectory() as out,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        words = f"compare hartmann6 --policies ucb --problems {problems} --rounds {rounds}".split()
        return timed(
            lambda: app([*words, "--device", device, "--out", out], standalone_mode=False)
        )[0]


def measure(cell: Cell, device: str) -> tuple[float, float]:
    """Seconds a decision, and the growth in MiB of the peak of the device's memory."""

    def peak() -> float:
        if device == "cuda":
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    # Loads modules and compiles kernels.
    seconds_for(replace(cell, problems=min(cell.problems, 2), rounds=18, given=0), device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = peak()
    count = cell.rounds if cell.given else decisions(cell.problems, cell.rounds)
    return seconds_for(cell, device) / count, peak() - before


@cache
def peer_seconds(peer: str, n: int, d: int) -> float:
    """A decision after the first, which starts its fit cold."""
    moments = []

    def observe(point: list[float]) -> float:
        moments.append(time.perf_counter())
        return reward(torch.tensor(point)).item()

    with warnings.catch_warnings(action="ignore"):
        PEERS[peer](observe, d, 8 if n <= 50 and d <= 20 else 2, 0, initial=past_trials(n, d))
    return float(np.diff(moments).mean())


@cache
def ceilings(device: str) -> tuple[float, float]:
    """Float64 operations a second in a large product, and bytes a second in a large copy."""
    size = 768 if device == "cpu" else 4096
    matrix = torch.rand(size, size, dtype=torch.float64, device=device)
    source = torch.rand(2**24 if device == "cpu" else 2**28, dtype=torch.float64, device=device)
    target = source.clone()
    product = min(timed(lambda: (matrix @ matrix)[0, 0].item())[0] for _ in range(4))
    copy = min(timed(lambda: target.copy_(source)[0].item())[0] for _ in range(4))
    return 2 * size**3 / product, 16 * len(source) / copy


def floor(cell: Cell, device: str) -> float:
    """The least seconds a decision for this algorithm's products, or for reading its factor.

    A float32 operation counts as half. Exponentials and square roots are left out.
    """
    n, d = np.arange(5, cell.rounds), cell.d
    screened, climbed = GROUPS * (20 if d <= 12 else 48), GROUPS * min(7 + d // 4, 30)
    refits = 1 / 2 ** np.floor(np.log2(np.maximum(n // 6, 1)))
    operations = (
        screened * (n**2 + 2 * n * d) / 2 + climbed * (2 * n**2 + 4 * n * d) + refits * n**3
    )
    # The triangle is read to extend it, to screen and to climb, and written at a refit.
    traffic = 4 * n**2 * (3 + refits)
    rate, bandwidth = ceilings(device)
    return max(operations.mean() / rate, traffic.mean() / bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", help="axes to run")
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=list(PEERS)[:3])
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(1)
    threadpool_limits(1)
    measured = []
    for cell in cells(device):
        if arguments.only and cell.axis not in arguments.only:
            continue
        if device == "cuda":
            measured.append((cell, *measure(cell, device)))
        else:
            # A process's peak only rises, so each cell gets a new one, before any peer has run.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                measured.append((cell, *pool.submit(measure, cell, device).result()))
        print(cell.axis, cell.name, *measured[-1][1:], file=sys.stderr)
    print("| Axis | Cell | Problems | ms a decision | Floor | Peak MiB | Best peer, ms | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for cell, seconds, memory in measured:
        n = cell.given or cell.rounds // 2
        peer = min((peer_seconds(name, n, cell.d) for name in arguments.peers), default=np.nan)
        plain = cell.axis in ("problems", "horizon", "dimension") and not cell.given
        least = f"{1e3 * floor(cell, device):.2g}" if plain else ""
        print(
            f"| {cell.axis} | {cell.name} | {cell.problems:,} | {1e3 * seconds:.3g} | {least} "
            f"| {memory:,.0f} | {1e3 * peer:,.0f} | {peer / seconds:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
