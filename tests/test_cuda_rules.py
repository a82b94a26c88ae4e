"""Operations that CUDA refuses or waits for, on the simulated device or a real one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from torch.testing import assert_close

import torchbandit as tb
from tests.simulated_cuda import simulated_cuda
from torchbandit.ops.median import nanmedian
from torchbandit.ops.solve import solve_positive

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
simulated_only = pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the simulator")
BOX = tb.Box([0, 0], [1, 2])


@pytest.fixture
def cuda():
    with nullcontext() if torch.cuda.is_available() else simulated_cuda() as gpu:
        yield gpu


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.median(0),
        lambda x: x.nanmedian(0),
        lambda x: x.histc(),
        lambda x: x.long().bincount(x),
        lambda x: x.put_(x.long(), x.clone()),
    ],
)
def test_the_device_refuses_nondeterministic_operations(operation, cuda, deterministic):
    with pytest.raises(RuntimeError, match="deterministic implementation"):
        operation(torch.tensor([0.5, 1.5]).cuda())


def test_the_deterministic_median_is_torchs(cuda, deterministic):
    values = torch.tensor(np.random.default_rng(0).integers(0, 9, (8, 7)), dtype=torch.float64)
    values[torch.ones(8, 7).triu().bool()] = torch.nan
    expected = values.nanmedian(1, keepdim=True).values
    assert_close(nanmedian(values.cuda()).cpu(), expected, atol=0, rtol=0, equal_nan=True)


def failing(x):
    return (2 * x).sin().sum(-1).where(x[..., 0] < 0.5, torch.nan)


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        (tb.Env(failing, BOX, 0.1), tb.UCB()),
        (tb.envs.GPSample(BOX, noise=0.1), tb.Thompson()),
        (tb.envs.Bernoulli([0.2, 0.5, 0.6]), tb.TopTwoThompson()),
    ],
    ids=["failures", "paths", "arms"],
)
def test_a_study_runs_under_deterministic_algorithms(env, policy, cuda, request):
    """That mode also fills new memory with NaN, which shows up any read of it."""
    expected = tb.simulate(env, policy, 3, 9, device="cuda")
    request.getfixturevalue("deterministic")
    run = tb.simulate(env, policy, 3, 9, device="cuda")
    assert_close(run.data, expected.data, atol=1e-6, rtol=0, equal_nan=True)


def systems(rows):
    generator = np.random.default_rng(rows)
    root, rhs = generator.normal(size=(20, rows, rows + 2)), generator.normal(size=(20, rows))
    return torch.tensor(root @ root.mT), torch.tensor(rhs)


@pytest.mark.parametrize("rows", [1, 16, 17, 20, 102])
def test_positive_systems_match_numpy_and_a_singular_one_harms_no_other(rows, cuda):
    matrix, rhs = systems(rows)
    expected = torch.tensor(np.linalg.solve(matrix.numpy(), rhs.numpy()[..., None])[..., 0])
    matrix[0] = 0
    for device in ("cpu", "cuda"):
        x = solve_positive(matrix.to(device), rhs.to(device)).cpu()
        assert_close(x[1:], expected[1:], atol=1e-9, rtol=1e-8)
        assert not x[0].isfinite().any()
    assert torch.equal(solve_positive(matrix, rhs)[1:], torch.linalg.solve_ex(matrix, rhs)[0][1:])


@simulated_only
@pytest.mark.parametrize("rows", [16, 17])
def test_positive_systems_never_wait(rows, cuda):
    matrix, rhs = (part.cuda() for part in systems(rows))
    cuda.reset()
    theirs = torch.linalg.solve_ex(matrix, rhs).result
    assert cuda.syncs.total() == (rows > 16)
    launches = cuda.launches.total()
    cuda.reset()
    ours = solve_positive(matrix, rhs)
    assert not cuda.syncs
    if rows <= 16:
        assert cuda.launches.total() == launches
        assert torch.equal(ours, theirs)


def at_once(work):
    barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: (barrier.wait(), work())[1], range(2)))


@simulated_only
def test_the_device_refuses_a_second_thread_while_its_solvers_load(cuda):
    cuda.seconds_to_load = 0.5
    with pytest.raises(RuntimeError, match="at most once"):
        at_once(lambda: torch.linalg.cholesky_ex(torch.eye(2).cuda()))


@simulated_only
@pytest.mark.parametrize("use", ["bandits", "draws", "arms"])
def test_threads_may_start_on_the_device_at_once(use, cuda):
    def work():
        if use != "bandits":
            space = BOX if use == "draws" else tb.Arms(torch.linspace(0, 1, 30))
            env = tb.envs.GPSample(space, RBFKernel(), 0.1)
            return tb.simulate(env, tb.Thompson(), 2, 6, env.model, "cuda").actions
        bandit = tb.Bandit(BOX, device="cuda")
        bandit.observe([[0.1, 0.2], [0.5, 1.5]], [1.0, 2.0])
        return bandit.predict([0.3, 0.3]).mean

    cuda.seconds_to_load = 0.5
    assert torch.equal(*at_once(work))
    assert cuda.solvers == "loaded"
