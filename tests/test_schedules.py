import math
from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import torchbandit as tb
from torchbandit import schedules

X = np.linspace(0, 2, 200)
SEEN = [3, 3, 50, 120]


def prior(kernel):
    return tb.GP(kernel.double(), noise=0.1, learn=False)


def gain_of(kernel, x):
    matrix = kernel(torch.tensor(x)).to_dense().detach().numpy()
    return np.linalg.slogdet(np.eye(len(x)) + matrix / 0.1)[1] / 2


def alpha_in_round_five(schedule, space, kernel=None):
    """Read back from the score that UCB maximises."""
    bandit = tb.Bandit(space, tb.UCB(schedule), prior(kernel or RBFKernel()))
    x = np.repeat(X[:, None], space.dimension, 1)
    bandit.observe(x[SEEN], [0.1, 0.3, 1.0, 0.0])
    mean, std = bandit.predict(x[-1:])
    return ((bandit.score(x[-1:]) - mean) / std).item()


ARMS, BOX = tb.Arms(X), tb.Box([0, 0, 0], [2, 4, 2])
THEOREM_2 = 2 * math.log(2 * 25 * math.pi**2 / 0.3) + 6 * math.log(
    25 * 3 * 5 * 4 * math.sqrt(math.log(4 * 3 * 2 / 0.1))
)


@pytest.mark.parametrize(
    ("schedule", "space", "beta"),
    [
        (schedules.srinivas(0.05, 0.2), ARMS, 0.4 * math.log(200 * 25 * math.pi**2 / 0.3)),
        (schedules.srinivas(a=2, b=5), BOX, THEOREM_2),
        (schedules.srinivas_rkhs(3, math.sqrt), ARMS, 18 + 300 * 5**0.5 * math.log(50) ** 3),
        (schedules.kandasamy(), BOX, 0.6 * math.log(10)),
        (
            schedules.igp_ucb(2, 0.5, gain=np.arange(1.0, 9)),
            BOX,
            (2 + 0.5 * math.sqrt(2 * (4 + 1 + math.log(10)))) ** 2,
        ),
    ],
)
def test_each_schedule_follows_its_formula(schedule, space, beta):
    assert alpha_in_round_five(schedule, space) ** 2 == pytest.approx(beta)


@pytest.mark.parametrize("kernel", [RBFKernel(), MaternKernel(0.5)], ids=["low rank", "factor"])
def test_igp_ucb_uses_the_gain_of_its_own_observations(kernel):
    expected = 2 + 0.5 * math.sqrt(2 * (gain_of(kernel.double(), X[SEEN]) + 1 + math.log(10)))
    assert alpha_in_round_five(schedules.igp_ucb(2, 0.5), ARMS, kernel) == pytest.approx(expected)


def test_information_gain_bounds_the_best_design_within_the_greedy_factor():
    x, kernel = np.array([0, 0.3, 0.4, 1, 1.1, 2]), MaternKernel(1.5).double()
    bound = schedules.information_gain(tb.Arms(x), prior(kernel), 4)
    for t in range(1, 5):
        best = max(gain_of(kernel, design) for design in combinations_with_replacement(x, t))
        assert best <= bound[t - 1] <= best / (1 - 1 / math.e) + 1e-12


def test_information_gain_on_a_box_is_that_of_a_fine_grid():
    box, arms = (
        schedules.information_gain(space, prior(RBFKernel()), 30) for space in (tb.Box(0, 2), ARMS)
    )
    assert box[-1].item() == pytest.approx(arms[-1].item(), rel=0.03)


def test_the_bound_on_unrelated_arms_has_a_closed_form():
    bound = schedules.regret_bound(tb.Arms(4), tb.GP(noise=0.1, learn=False), 12)
    gain = 2 * math.log(1 + 3 / 0.1) / (1 - 1 / math.e)
    beta = 2 * math.log(4 * 144 * math.pi**2 / 0.6)
    assert bound[-1].item() == pytest.approx(math.sqrt(8 / math.log(11) * 12 * beta * gain))


def test_the_bound_scales_with_the_rewards():
    kernel = ScaleKernel(RBFKernel()).double()
    kernel.outputscale = 9.0
    arms = tb.Arms([0.0, 0.7])
    tripled = schedules.regret_bound(arms, tb.GP(kernel, noise=0.9, learn=False), 5)
    np.testing.assert_allclose(tripled, 3 * schedules.regret_bound(arms, prior(RBFKernel()), 5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.srinivas(delta=1), "delta"),
        (lambda: schedules.kandasamy(-1), "scale"),
        (lambda: schedules.information_gain(ARMS, tb.GP(), 5), "known prior"),
        (lambda: alpha_in_round_five(schedules.srinivas_rkhs(1, np.ones(4)), ARMS), "4 rounds"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_one_number_bounds_the_gain_in_every_round():
    beta = schedules.srinivas_rkhs(norm=1, gain=5).beta(7, ARMS)
    assert beta == pytest.approx(2 + 1500 * math.log(70) ** 3)


def test_a_schedule_without_a_theorem_has_no_bound():
    with pytest.raises(TypeError, match="proved for"):
        schedules.regret_bound(ARMS, prior(RBFKernel()), 3, schedules.kandasamy())


def test_a_gain_is_any_kind_of_number_but_never_negative():
    space = tb.Arms(3)
    gains = (3, np.int64(3), torch.tensor(3.0), [1, 3], lambda t: t + 1)
    assert len({tb.schedules.srinivas_rkhs(1, gain).beta(2, space) for gain in gains}) == 1
    with pytest.raises(ValueError, match="not negative"):
        tb.schedules.srinivas_rkhs(1, -3).beta(2, space)
