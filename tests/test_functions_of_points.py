import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import rosen

import torchbandit as tb

CUBE = tb.Box([-2] * 3, [2] * 3)
SPACES = {
    "box": CUBE,
    "square probes": tb.Box([-2] * 5, [2] * 5),
    "arms": tb.Arms([[0.0, 1, 2], [1, 0, 3], [2, 2, 1]]),
    "mixed": tb.Space(a=tb.Real(0, 1), b=tb.Int(1, 3), c=tb.Real(1, 9, log=True)),
}
NOISE = np.random.default_rng(0)
OF_ONE_POINT = {
    "rosenbrock": rosen,
    "indexed": lambda x: x[0] - x[1] * x[2],
    "summed": lambda x: np.sum(np.asarray(x) ** 2),
    "length": lambda x: 10 * len(x) + (x**2).sum(-1),
    "part summed": lambda x: x[..., 0] + (x**2).sum(),
    "centred": lambda x: ((x - x.mean()) ** 2).sum(-1),
    "reversed": lambda x: (x * x[::-1]).sum(-1),
}


def played(env, problems=3):
    return tb.simulate(env, tb.Random(), problems, 3, recommend=False)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
@pytest.mark.parametrize("f", OF_ONE_POINT.values(), ids=OF_ONE_POINT)
def test_a_function_of_one_point_is_refused_or_called_point_by_point(f, space):
    for problems in (1, 3, 5):
        with pytest.raises(ValueError, match="vectorized=False"):
            played(tb.Env(f, space), problems)
    run = played(tb.Env(f, space, vectorized=False))
    np.testing.assert_allclose(run.rewards, np.apply_along_axis(f, 2, run.actions.numpy()))


def test_noise_does_not_hide_a_sum_over_the_batch():
    def f(x):
        return np.asarray(x[:, 0] + (x**2).sum()) + 0.1 * NOISE.normal(size=len(x))

    with pytest.raises(ValueError, match="changed with the others"):
        played(tb.Env(f, CUBE))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.asarray(x).sum(-1) + NOISE.standard_cauchy(len(x)),
        lambda x: NOISE.random(len(x)) < 0.05,
        lambda x: np.where(NOISE.random(len(x)) < 0.5, np.nan, 1.0),
        lambda x: (x.float() @ torch.linspace(1, 2, 300).view(3, 100)).sum(-1) + 1e4,
        lambda x: x.bfloat16().sum(-1) * (1 + len(x) % 2 / 128),
        lambda x, calls=itertools.count(): x[:, 0] * 0 + next(calls),  # noqa: B008
        lambda x: x[:, :1].squeeze(),
    ],
    ids=["noisy", "coin", "failing", "float32", "bfloat16", "drifting", "squeezed"],
)
def test_random_and_rounded_functions_are_not_refused(f):
    for problems in range(1, 11):
        assert played(tb.Env(f, CUBE), problems).rewards.shape == (problems, 3)


def test_contexts_optima_and_durations_are_read_along_the_right_axis():
    square = tb.Box([0, 0], [1, 1])
    right = {"f": lambda x, c: (x * c).sum(-1), "optimum": lambda c: c.sum(-1)}
    wrong = {"f": lambda x, c: x[0] * c[0] + x[1] * c[1], "optimum": lambda c: c.sum()}
    for name in right:
        options = right | {name: wrong[name]}
        with pytest.raises(ValueError, match=f"{name} .*vectorized=False"):
            played(tb.envs.Contextual(space=square, contexts=square, **options), 2)
    run = played(tb.envs.Contextual(space=square, contexts=square, vectorized=False, **wrong), 2)
    torch.testing.assert_close(run.regret, ((1 - run.actions) * run.contexts).sum(-1))


def test_one_point_gives_one_number_or_a_failure(device):
    env = tb.Env(lambda x: math.nan if x[0] < 0 else math.sqrt(x[0]), CUBE, vectorized=False)
    run = tb.simulate(env, tb.UCB(), 2, 8, device=device)
    torch.testing.assert_close(run.rewards, run.actions[..., 0].sqrt(), equal_nan=True)
    assert env.f([4, 0, 0]) == 2
    for f in (lambda x: x, lambda x: None):
        with pytest.raises(ValueError, match="one number"):
            played(tb.Env(f, CUBE, vectorized=False))
