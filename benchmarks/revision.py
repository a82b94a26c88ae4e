"""This checkout beside another git revision: are the actions the same bits, and is it as quick?

python -m benchmarks.revision cd9b51e [--only actions speed launches]

A change that only moves code must leave every action as it was. The bits depend on the processor,
so both sides are played here, each in a process of its own.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from gpytorch.kernels import RBFKernel, RQKernel, ScaleKernel

import torchbandit as tb

ROOT = Path(__file__).parents[1]
BOX = tb.Box([0, 0, 0], [1, 2, 3])
ARMS = tb.Arms(torch.rand(40, 2, generator=torch.Generator().manual_seed(0)))
MIXED = tb.Space(rate=tb.Real(0.01, 1, log=True), depth=tb.Int(1, 6), kind=tb.Choice([7, 9]))
REPEATS = 5


def waves(x: torch.Tensor) -> torch.Tensor:
    return (2 * x).sin().sum(-1)


def failing(x: torch.Tensor) -> torch.Tensor:
    return waves(x).where(x[..., 0] < 0.7, torch.nan)


def live(space: object, rounds: int = 30, context: bool = False, **options: object) -> torch.Tensor:
    """With late, failed, cancelled and unasked trials."""
    bandit, played = tb.Bandit(space, problems=2, **options), []
    for t in range(rounds):
        given = {"context": [t % 3]} if context else {}
        first, second = bandit.ask(2, **given)
        bandit.tell(second, failing(second.x), where=[True, t % 5 > 0])
        if t % 3:
            bandit.tell(first, waves(first.x), noise=0.01 if t > 20 else None)
        else:
            bandit.cancel(first)
        if t == 12 and not context:
            bandit.observe(torch.stack(played, 1), waves(torch.stack(played, 1)))
        played += [first.x, second.x]
    return torch.stack([*played, bandit.best(**given).x])


def simulated(env: tb.Env, policy: tb.Policy, rounds: int = 40, **options: object) -> torch.Tensor:
    run = tb.simulate(env, policy, 4, rounds, **options)
    return torch.cat([run.actions, run.recommended_action.unsqueeze(1)], 1)


def actions() -> dict[str, str]:
    noisy, draws = tb.Env(waves, BOX, 0.1), tb.envs.GPSample(ARMS, RBFKernel(), 0.1)
    cliff = tb.Env(lambda x: waves(x).where(x[..., 0] < 0.6, -1e6), BOX)
    cases: dict[str, Callable[[], torch.Tensor]] = {
        "hartmann6": lambda: simulated(tb.envs.Hartmann6(), tb.UCB(), 100),
        "long": lambda: simulated(noisy, tb.UCB(), 150),
        "cliff": lambda: simulated(cliff, tb.UCB()),
        "thompson": lambda: simulated(noisy, tb.Thompson(), batch=3),
        "improvement": lambda: simulated(noisy, tb.ExpectedImprovement(), delay=2),
        "failures": lambda: simulated(tb.Env(failing, MIXED), tb.UCB(), repeats=False),
        "arms": lambda: simulated(tb.Env(waves, ARMS, 0.3), tb.TopTwoThompson()),
        "low rank": lambda: simulated(draws, tb.UCB(), model=draws.model, batch=2),
        "any kernel": lambda: simulated(noisy, tb.UCB(), 14, model=tb.GP(ScaleKernel(RQKernel()))),
        "drift": lambda: simulated(noisy, tb.UCB(), model=tb.GP(forgetting="learn")),
        "live box": lambda: live(BOX, minimize=True),
        "live arms": lambda: live(ARMS, policy=tb.Thompson()),
        "live mixed": lambda: live(MIXED, repeats=False),
        "live contexts": lambda: live(BOX, context=True),
    }
    return {name: hashlib.md5(run().numpy().tobytes()).hexdigest() for name, run in cases.items()}


def speed() -> dict[str, float]:
    """CPU seconds for 100 rounds of Hartmann-6, the least of a few tries."""
    env = tb.envs.Hartmann6()

    def alone() -> None:
        bandit = tb.Bandit(env.space)
        for _ in range(100):
            trial = bandit.ask()
            bandit.tell(trial, env.f(trial.x))

    def seconds(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    cases = {
        "128 problems": (lambda: tb.simulate(env, tb.UCB(), 128), 2),
        "128 problems, Thompson": (lambda: tb.simulate(env, tb.Thompson(), 128), 1),
        "one problem, simulated": (lambda: tb.simulate(env, tb.UCB(), 1), 5),
        "one problem, ask and tell": (alone, 5),
    }
    return {name: min(seconds(work) for _ in range(k)) for name, (work, k) in cases.items()}


def launches() -> dict[str, int]:
    from tests.simulated_cuda import simulated_cuda

    counts, draws = {}, tb.envs.GPSample(ARMS, RBFKernel(), 0.1)
    for name, env, policy in (
        ("UCB", tb.envs.Hartmann6(noise=0.1), tb.UCB()),
        ("Thompson", tb.envs.Hartmann6(noise=0.1), tb.Thompson()),
        ("arms", draws, tb.UCB()),
        ("own function", tb.Env(waves, BOX, 0.1), tb.UCB()),
    ):
        with simulated_cuda("counted") as gpu:
            for rounds in (7, 100):  # The short run puts the constants on the device.
                gpu.reset()
                tb.simulate(env, policy, 2, rounds, getattr(env, "model", None), "cuda")
            counts[f"{name}, launches"] = gpu.launches.total()
            counts[f"{name}, waits"] = gpu.syncs.total()
    return counts


MEASURES = {measure.__name__: measure for measure in (actions, speed, launches)}


def measured(name: str, tree: Path) -> dict:
    """By this file, with the package and the simulated device of `tree`."""
    command = [sys.executable, "-P", __file__, "--here", name]
    environment = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=tree))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--only", choices=MEASURES, nargs="+", default=list(MEASURES))
    parser.add_argument("--here", choices=MEASURES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(MEASURES[arguments.here]()))
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", arguments.revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for name in arguments.only:
            # Taking turns spreads a busy machine's noise over both sides.
            turns = range(REPEATS if name == "speed" else 1)
            pairs = [(measured(name, Path(folder)), measured(name, ROOT)) for _ in turns]
            for case in pairs[0][0]:
                old, new = (min(side[case] for side in sides) for sides in zip(*pairs, strict=True))
                if name == "actions":
                    print(f"{case}: {'the same bits' if old == new else 'DIFFERENT'}")
                else:
                    print(f"{case}: {old:.5g} then, {new:.5g} now, {new / old:.3f} times")


if __name__ == "__main__":
    main()
