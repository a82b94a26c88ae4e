"""Everything that needs a GPU, in under nine minutes: the CUDA tests, and then the timings.

    python -m benchmarks.gpu [--only headline thompson] [--out gpu.txt] [--simulated]

Each step has a process and a time limit of its own, so one that fails, crashes or hangs does not
stop the rest. Each line is added to the report as it comes. The exit status is 1 if a step failed.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

import torchbandit as tb

ROOT = Path(__file__).parents[1]
# Seconds for a step that is interrupted to say where it was, before it is killed.
GRACE = 3
SIMULATOR = """
import atexit, contextlib
from tests.simulated_cuda import simulated_cuda
stack = contextlib.ExitStack()
stack.enter_context(simulated_cuda("counted"))
atexit.register(stack.close)
"""


class Sizes(NamedTuple):
    """The defaults are for a real GPU."""

    tests: Sequence[str] = ("tests", "-k", "cuda or test_fused or test_fallback")
    rounds: int = 100
    batches: Sequence[int] = (4096, 16_384)
    few: int = 64
    peers_problems: int = 256
    arms: int = 1000
    arms_problems: int = 65_536
    observations: int = 2000
    long_problems: int = 16
    # Several times what fits under the cap at once.
    capped: int = 131_072


TINY = Sizes(
    tests=("tests/test_live.py", "-k", "cuda and known_noise"),
    rounds=7,
    batches=(3,),
    few=2,
    peers_problems=2,
    arms=20,
    arms_problems=3,
    observations=8,
    long_problems=2,
    capped=2,
)

# Each step imports what it needs, so that a failed import is that step's failure alone.


def tests(sizes: Sizes) -> None:
    import pytest

    # Most of their time is Python's and the compiler's, so several processes share the card.
    workers = min((os.cpu_count() or 1) // 2, 8) if find_spec("xdist") and sizes != TINY else 0
    options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*sizes.tests, *options, *([f"-n{workers}"] if workers > 1 else [])]))


def headline(sizes: Sizes) -> None:
    from benchmarks.headline import batch_rows, batched_botorch_row, peer_rows

    rate = "decisions a second"
    ours = max(show(row)[rate] for row in batch_rows(tb.UCB(), sizes.batches, "cuda", sizes.rounds))

    def beside(peer: dict) -> None:
        print(f"UCB at its quickest is {ours / show(peer)[rate]:,.0f} times as quick")

    beside(batched_botorch_row(sizes.peers_problems, "cuda", (sizes.rounds + 10) // 2))
    if sizes != TINY and find_spec("optuna") and find_spec("greenlet"):
        beside(*peer_rows(["optuna"], 1, "cpu"))


def thompson(sizes: Sizes) -> None:
    from benchmarks.headline import batch_rows

    show(*batch_rows(tb.Thompson(), sizes.batches[-1:], "cuda", sizes.rounds))


def arms(sizes: Sizes) -> None:
    from benchmarks.arms import PAPER, on_a_line, timed

    run, speed = timed(on_a_line(sizes.arms), PAPER, sizes.arms_problems, sizes.arms, "cuda")
    print(f"{speed}, mean average regret {run.regret.mean():.3g}")


def few(sizes: Sizes) -> None:
    from benchmarks.headline import batch_rows

    for device in ("cuda", "cpu"):
        show(*batch_rows(tb.UCB(), [sizes.few], device, sizes.rounds))


def cold(sizes: Sizes) -> None:
    from benchmarks.headline import cold_start

    seconds = cold_start("cuda", sizes.few, sizes.rounds, SIMULATOR if sizes == TINY else "")
    print(f"{sizes.few} problems in a new process, with no compiled kernels: {seconds:.1f} s")


def observations(sizes: Sizes) -> None:
    from benchmarks.matrix import Cell, measure

    n = sizes.observations
    for cell in (
        Cell("", f"ask and tell at {n:,}", 1, sizes.rounds, interface="ask and tell", given=n),
        Cell("", f"{sizes.long_problems} problems of {n:,} rounds", sizes.long_problems, n),
    ):
        seconds, memory = measure(cell, "cuda")
        print(f"{cell.name}: {1e3 * seconds:.3g} ms a decision, peak {memory:,.0f} MiB")


def capped(sizes: Sizes) -> None:
    from benchmarks.studies import million

    print("Under a cap of 8 GiB:", end=" ")
    million(argparse.Namespace(problems=sizes.capped))


def show(row: dict) -> dict:
    known = {name: x for name, x in row.items() if name != "tool" and not math.isnan(x)}
    figures = (f"{name} {x:{',.0f' if x >= 1000 else '.3g'}}" for name, x in known.items())
    print(f"{row['tool']}: {', '.join(figures)}")
    return row


# The seconds that each is sure of. It also gets what the steps before it left unused.
STEPS = {
    tests: 165,
    headline: 70,
    thompson: 40,
    arms: 40,
    few: 30,
    cold: 45,
    observations: 55,
    capped: 50,
}


class Step(NamedTuple):
    name: str
    command: list[str]
    seconds: float


def run_steps(steps: Sequence[Step], say: Callable[[str], None]) -> dict[str, str]:
    """How each ended: "ok", or else why not."""
    deadline, endings = time.monotonic(), {}
    for step in steps:
        start, deadline = time.monotonic(), deadline + step.seconds
        say(f"\n== {step.name}")
        # The step before may have taken its grace out of this one's time.
        endings[step.name] = _run(step.command, max(deadline - start, step.seconds), say)
        say(f"-- {step.name}: {endings[step.name]}, {time.monotonic() - start:.0f} s")
    return endings


def _run(command: list[str], seconds: float, say: Callable[[str], None]) -> str:
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )
    copying = threading.Thread(
        target=lambda: [say(line.rstrip()) for line in process.stdout], daemon=True
    )
    copying.start()
    try:
        status = process.wait(seconds)
        if status < 0:
            return f"CRASHED ({signal.strsignal(-status)})"
        return f"FAILED (status {status})" if status else "ok"
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(GRACE)
        return "OUT OF TIME"
    finally:
        # Whatever the step started goes with it, or it would share the card with the next.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        copying.join(1)


def play(step: Callable[[Sizes], None], simulated: bool) -> None:
    """One step, in this process."""
    device = nullcontext()
    if simulated and step is tests:
        os.environ["SIMULATED_CUDA"] = "counted"
    elif simulated and step is not cold:
        from tests.simulated_cuda import simulated_cuda

        device = simulated_cuda("counted")
    with device:
        step(TINY if simulated else Sizes())


def describe(simulated: bool) -> str:
    card = "A simulated device, whose timings mean nothing"
    if not simulated:
        gpu = torch.cuda.get_device_properties(0)
        card = f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GiB"
    triton = "no Triton"
    with suppress(ImportError):
        triton = f"Triton {version('triton')}"
    fused = os.environ.get("TORCHBANDIT_FUSED", "1")
    return (
        f"{card}; torchbandit {tb.__version__}, torch {torch.__version__}, {triton}, "
        f"TORCHBANDIT_FUSED={fused}"
    )


def main() -> None:
    named = {step.__name__: step for step in STEPS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=named, default=list(named))
    parser.add_argument("--out", type=Path, default=Path("torchbandit-results/gpu.txt"))
    parser.add_argument("--simulated", action="store_true", help="tiny sizes, and no GPU needed")
    parser.add_argument("--here", nargs="+", choices=named, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        for name in options.here:
            play(named[name], options.simulated)
        return
    if not (options.simulated or torch.cuda.is_available()):
        print(
            f"No GPU: torch {torch.__version__} sees no CUDA device, so nothing was tested or "
            "measured. --simulated runs the same steps at a tiny size on a simulated one."
        )
        return

    command = [sys.executable, "-m", "benchmarks.gpu", *["--simulated"] * options.simulated]
    steps = [Step(name, [*command, "--here", name], STEPS[named[name]]) for name in options.only]
    # Steps that are left out give their time to the others.
    spare = sum(STEPS.values()) - sum(step.seconds for step in steps)
    steps[0] = steps[0]._replace(seconds=steps[0].seconds + max(spare, 0))
    # So that being terminated also ends the step that is running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("a", buffering=1, encoding="utf-8") as report:

        def say(line: str) -> None:
            print(line, file=report)
            print(line, flush=True)

        say(f"\n# {time.strftime('%Y-%m-%d %H:%M')} {describe(options.simulated)}")
        failed = [name for name, ending in run_steps(steps, say).items() if ending != "ok"]
        say(f"\n{len(steps) - len(failed)} of {len(steps)} steps ok. Saved in {options.out}")
        if failed:
            say(f"Not ok: {', '.join(failed)}")
            sys.exit(1)


if __name__ == "__main__":
    main()
