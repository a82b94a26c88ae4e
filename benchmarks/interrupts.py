"""Ctrl-C at random moments of every call that changes a bandit. Nothing may be lost.

python -m benchmarks.interrupts [--count 10000]

After each interrupt the bandit must be exactly as before the call or as after it: its whole saved
form is compared, and then its next trial, with those of a copy that was never interrupted.
"""

import argparse
import copy
import math
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from gpytorch.kernels import RBFKernel, RQKernel

import torchbandit as tb

Call = Callable[[tb.Bandit], object]
GRID = torch.linspace(0, 1, 12, dtype=torch.float64)


class Counting(tb.UCB):
    """Writes into its memory, and its actions depend on that and on the data."""

    def score(self, posterior, round):
        round.memory.setdefault("turns", torch.zeros_like(posterior.noise)).add_(1)
        return posterior.bound(round.memory["turns"] % 3 + round.data.present.sum(1, True) % 2)


def bandits() -> list[tb.Bandit]:
    """Each has told trials, and the pending trials 7 and 8."""
    box, arms = tb.Box([0], [1]), tb.Arms(GRID)
    made = [
        tb.Bandit(box, Counting(), problems=2),
        tb.Bandit(arms, tb.Thompson(), problems=2),
        tb.Bandit(arms, model=tb.GP(RBFKernel(), noise=0.1, learn=False), problems=2),
        tb.Bandit(arms, model=tb.GP(RQKernel(), noise=0.1, learn=False), problems=2),
    ]
    for bandit in made:
        for _ in range(7):
            trial = bandit.ask()
            bandit.tell(trial, (5 * trial.x[:, 0]).sin())
        bandit.ask(2)
    return made


def calls(path: Path) -> dict[str, Call]:
    return {
        "ask": lambda bandit: bandit.ask(),
        "ask(2)": lambda bandit: bandit.ask(2),
        "tell": lambda bandit: bandit.tell(7, [0.5, 0.2], message="fine"),
        "tell a failure": lambda bandit: bandit.tell(8, [math.nan, 0.2], noise=0.1),
        "tell some": lambda bandit: bandit.tell(7, [0.5, 0.2], where=[True, False]),
        "cancel": lambda bandit: bandit.cancel(8),
        "begin": lambda bandit: bandit.begin(GRID[3:4, None]),
        "observe": lambda bandit: bandit.observe(GRID[:3, None], [[1, 2, 3], [3, 2, 1]]),
        "tell a plate": lambda bandit: bandit.tell([7, 8], [[0.5, 0.2], [0.1, 0.3]]),
        "tell elsewhere": lambda bandit: bandit.tell(7, [0.5, 0.2], x=GRID[3:4, None]),
        "correct": lambda bandit: bandit.correct(2, [0.5, 0.2], where=[True, False]),
        "ask one": lambda bandit: bandit.ask(problems=[1]),
        "best": lambda bandit: bandit.best(),
        "save": lambda bandit: bandit.save(path, overwrite=True),
    }


def contents(bandit: tb.Bandit) -> tuple:
    snapshot = bandit._snapshot()
    arrays = snapshot.trials | snapshot.engine
    return snapshot.settings, {name: array.tobytes() for name, array in arrays.items()}


def carried_on(bandit: tb.Bandit) -> tuple:
    bandit.observe(GRID[5:6, None], [[0.3], [0.1]])
    bandit.ask()
    return contents(bandit)


def is_free(bandit: tb.Bandit) -> bool:
    thread = threading.Thread(target=lambda: bandit.exhausted, daemon=True)
    thread.start()
    thread.join(30)
    return not thread.is_alive()


def interrupt(call: Call, bandit: tb.Bandit, seconds: float) -> KeyboardInterrupt | None:
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        call(bandit)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as error:
        return error
    return None


def run(count: int, folder: Path, seed: int = 0) -> Counter[tuple[str, str]]:
    """How many interrupts of each call left it "undone" or "done", or "broken"."""
    chance, path, cases = random.Random(seed), folder / "bandit", []
    for bandit in bandits():
        for name, call in calls(path).items():
            before, after, seconds = copy.deepcopy(bandit), copy.deepcopy(bandit), math.inf
            for each in (copy.deepcopy(bandit), after):
                start = time.perf_counter()
                call(each)
                seconds = min(seconds, time.perf_counter() - start)
            ends = {"undone": before, "done": after}
            ends = {end: (contents(each), carried_on(each)) for end, each in ends.items()}
            cases.append((bandit, name, call, seconds, ends))

    tally: Counter[tuple[str, str]] = Counter()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while tally.total() < count:
            original, name, call, seconds, ends = chance.choice(cases)
            # A state never changes, so a shallow copy needs only a table of its own.
            bandit, ledger = object.__new__(tb.Bandit), original._ledger
            ledger = ledger._replace(buffer=ledger.buffer.copy())
            vars(bandit).update(vars(original), _fleet=original._fleet._replace(ledger=ledger))
            if (error := interrupt(call, bandit, 1e-6 + seconds * chance.random())) is None:
                continue
            # A notebook keeps its last error, with every frame, until some later moment.
            sound = is_free(bandit) and torch.is_grad_enabled()
            found = contents(bandit), carried_on(bandit)
            del error
            sound &= contents(bandit) == found[1] and torch.is_grad_enabled()
            sound &= not torch.is_inference_mode_enabled()
            sound &= (
                name != "save" or tb.Bandit.load(path, policy=tb.UCB(), model=tb.GP()).problems == 2
            )
            tally[name, next((end for end in ends if sound and ends[end] == found), "broken")] += 1
    finally:
        signal.signal(signal.SIGALRM, previous)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        tally = run(parser.parse_args().count, Path(folder))
    for (name, end), times in sorted(tally.items()):
        print(f"{name}: {times:,} {end}")
    broken = sum(times for (_, end), times in tally.items() if end == "broken")
    print(f"{broken} of {tally.total():,} interrupts lost or changed anything")


if __name__ == "__main__":
    main()
