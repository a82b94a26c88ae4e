"""Which device a pool's workers take, on a machine with a simulated GPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import torchbandit as tb
from tests.simulated_cuda import simulated_cuda
from torchbandit.cli import app
from torchbandit.study import workers

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.cuda.is_built(),
    reason="needs a CUDA build of torch and no GPU",
)


@pytest.fixture
def gpu(monkeypatch):
    """Processes would not see the device, so threads stand in for those of `local_workers`."""

    class Threads(ThreadPoolExecutor):
        def __init__(self, count, *_):
            super().__init__(count)

    monkeypatch.setattr(workers, "_LocalWorkers", Threads)
    with simulated_cuda() as gpu:
        yield gpu


def plays_on_the_gpu(gpu, executor, device=None):
    env = tb.Env(lambda x: x[..., 0], tb.Box(0, 1), optimum=1)
    tb.simulate(env, tb.Random(), 32, 2, device=device, executor=executor, recommend=False)
    return bool(gpu.launches)


@pytest.mark.parametrize(
    ("make", "device", "expected"),
    [
        (lambda: ThreadPoolExecutor(1), None, True),
        (lambda: ThreadPoolExecutor(8), None, False),
        (lambda: ThreadPoolExecutor(8), "cuda", True),
        (lambda: tb.local_workers(), None, False),
        (lambda: tb.local_workers(1), None, False),
        (lambda: tb.local_workers(1), "cuda", True),
        (lambda: tb.local_workers(device="cuda"), None, True),
        (lambda: tb.local_workers(2, "cuda"), None, True),
    ],
)
def test_workers_share_a_gpu_only_when_told_to(make, device, expected, gpu):
    with make() as pool:
        assert plays_on_the_gpu(gpu, pool, device) == expected


@pytest.mark.parametrize(("count", "expected"), [(1, True), (4, False)])
def test_the_command_lines_workers(count, expected, gpu, tmp_path):
    file = tmp_path / "grid.toml"
    file.write_text('problems = 16\nrounds = 2\nenvironments = ["branin"]\npolicies = ["random"]')
    result = CliRunner().invoke(app, ["run", str(file), "--workers", str(count)])
    assert result.exit_code == 0, result.output
    assert bool(gpu.launches) == expected


@pytest.mark.parametrize(
    ("cards", "threads", "expected"),
    [("ab", 1, True), ("aa", 1, False), ("ab", 2, False), (["a", None], 1, False)],
)
def test_dasks_workers_take_gpus_if_each_has_its_own(cards, threads, expected, gpu):
    with ThreadPoolExecutor(1) as pool:
        client = SimpleNamespace(
            get_executor=lambda pure: pool,
            nthreads=lambda: dict.fromkeys(range(2), threads),
            run=lambda identify: {n: card and identify() + card for n, card in enumerate(cards)},
        )
        assert plays_on_the_gpu(gpu, client) == expected
