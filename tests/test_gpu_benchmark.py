"""`python -m benchmarks.gpu`, on the simulated device."""

import os
import re
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch

from benchmarks import gpu

pytestmark = pytest.mark.skipif(os.name != "posix", reason="stops steps by signal")


def command(*words, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *map(str, words)],
        cwd=gpu.ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.cuda.is_built(),
    reason="needs a CUDA build of torch and no GPU",
)
def test_every_step_runs_without_the_optional_packages(tmp_path):
    pytest.importorskip("triton")
    for package in ("ioh", "bayes_opt", "optuna", "distributed"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(__name__)")
    simulated = partial(command, "--simulated", PYTHONPATH=str(tmp_path))
    done = simulated("--only", "tests", "cold", "--out", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert (done.returncode, done.stdout) == (0, report), report + done.stderr
    # The others share a process, since imports take most of a tiny step's time.
    others = [step.__name__ for step in gpu.STEPS if step not in (gpu.tests, gpu.cold)]
    done = simulated("--here", *others)
    report += done.stdout + done.stderr
    assert done.returncode == 0, report
    assert "FusedPathWarning" not in report
    for result in (
        r"\d+ passed",
        r"UCB, 3 on cuda: .*decisions a second [\d.]+",
        r"botorch-batched, 2 on cuda.*\nUCB at its quickest is \d+ times",
        r"Thompson, 3 on cuda: .*decisions a second",
        r"20 arms, 3 problems, 20 rounds: .*regret [\d.]+",
        r"UCB, 2 on cuda: .*\nUCB, 2 on cpu",
        r"no compiled kernels: [\d.]+ s",
        r"ask and tell at 8: [\d.]+ ms.*\n.* of 8 rounds: [\d.]+ ms",
        r"8 GiB: 2 problems .* 0 times out of memory",
    ):
        assert re.search(result, report), result


def test_without_a_gpu_it_says_so(tmp_path):
    done = command("--out", tmp_path / "report", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout[:6]) == (0, "No GPU")
    assert not (tmp_path / "report").exists()


def test_even_if_every_step_hangs_it_ends_in_nine_minutes():
    assert sum(seconds + gpu.GRACE + 1 for seconds in gpu.STEPS.values()) < 9 * 60 - 10


def test_a_failure_a_crash_or_a_hang_stops_no_other_step(monkeypatch):
    monkeypatch.setattr(gpu, "GRACE", 0.1)
    steps = [
        gpu.Step(name, ["sh", "-c", script], seconds)
        for name, script, seconds in (
            ("hangs", "trap '' INT; sleep 600 & echo child $!; wait", 1),
            ("fails", "echo half; echo why >&2; exit 3", 60),
            ("crashes", "kill -KILL $$", 60),
            ("works", "echo result", 60),
        )
    ]
    lines = []
    endings = gpu.run_steps(steps, lines.append)
    assert [ending.split()[0] for ending in endings.values()] == ["OUT", "FAILED", "CRASHED", "ok"]
    assert {"half", "why", "result"} <= set(lines)
    (child,) = (int(line.split()[1]) for line in lines if line.startswith("child"))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
