"""The textbook model, and kernels with any constraints and priors."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval, LessThan
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel, ScaleKernel
from gpytorch.priors import GammaPrior, HalfCauchyPrior, UniformPrior

import torchbandit as tb
from benchmarks.textbook import fit_gap
from tests import dense

SQUARE = tb.Box([0, 0], [1, 1])
X = np.random.default_rng(0).random((30, 2))
# Short in the first side, and endless in the second.
Y = np.sin(9 * X[:, 0])


def test_its_fit_is_as_good_as_botorchs():
    gaps = np.array([fit_gap(seed) for seed in range(20)])
    assert (gaps < 0.1).mean() >= 0.95, gaps.round(2)


@pytest.mark.parametrize("noise", [None, 0.3])
def test_it_is_a_plain_gp_on_standardised_rewards_even_with_outliers_and_replicates(noise, device):
    x, y = np.concatenate([X, X[:9]]), np.concatenate([Y, Y[:9] + 0.2])
    y[20] = -500
    bandit = tb.Bandit(tb.Arms(X * [1, 100]), model=tb.GP.textbook(noise=noise), device=device)
    bandit.observe(x * [1, 100], y)
    found = {name: value.cpu().numpy() for name, value in bandit.hyperparameters.items()}
    assert set(found) == {"noise", "constant", "lengthscale", "converged"}
    assert found["converged"]
    _, kernel = dense.kernel_pair("rbf", (found["lengthscale"] * np.ptp(X, axis=0)).tolist(), 1.0)
    centre, scale = y.mean(), y.std(ddof=1)
    assert noise is None or found["noise"] * scale**2 == pytest.approx(noise)
    mean, covariance = dense.posterior(
        kernel, x, (y - centre) / scale, found["noise"], X, found["constant"]
    )
    expected = centre + scale * mean, scale * covariance.diagonal() ** 0.5
    np.testing.assert_allclose(torch.stack(bandit.predict()[:2]).cpu(), expected, atol=1e-5)


def test_its_fit_depends_on_the_data_alone():
    stepwise, at_once = (tb.Bandit(SQUARE, tb.UCB(2.0), tb.GP.textbook()) for _ in range(2))
    for x, y in zip(X[:27], Y, strict=False):
        stepwise.observe(x, [y])
        stepwise.cancel(stepwise.ask())
    at_once.observe(X[:27], Y[:27])
    torch.testing.assert_close(stepwise.hyperparameters, at_once.hyperparameters)
    mean, std = stepwise.posterior()(torch.tensor(X[None]))
    torch.testing.assert_close(stepwise.score(X), (mean + 2 * std)[0])


def test_a_fit_says_whether_it_converged():
    bandit = tb.Bandit(SQUARE, problems=2)
    assert not bandit.hyperparameters["converged"].any()
    bandit.observe(X, np.stack([Y, Y * 0]))
    assert bandit.hyperparameters["converged"].tolist() == [True, False]
    bandit.ask()
    bandit.observe(X[:2] + 0.001, [[9, -9], [0, 0]])
    assert not bandit.hyperparameters["converged"].any()


def custom_prior():
    kernel = RBFKernel(ard_num_dims=2)
    kernel.register_prior("width", UniformPrior(0.8, 2.0), lambda module: 2 * module.lengthscale)
    return kernel


def limited(kind, **options):
    return lambda: ScaleKernel(kind(ard_num_dims=2, **options))


LIMITED = {
    "above": (limited(RBFKernel, lengthscale_constraint=GreaterThan(0.4, None)), 0.4, np.inf),
    "between": (limited(MaternKernel, lengthscale_constraint=Interval(0.4, 1, None)), 0.4, 1),
    "any kernel": (limited(RQKernel, lengthscale_constraint=Interval(0.4, 1, None)), 0.4, 1),
    "below": (
        limited(RBFKernel, lengthscale_constraint=LessThan(1, None, initial_value=0.5)),
        -np.inf,
        1,
    ),
    "uniform": (limited(RBFKernel, lengthscale_prior=UniformPrior(0.4, 1.0)), 0.4, 1),
    "starts outside": (limited(RQKernel, lengthscale_prior=UniformPrior(0.8, 1.0)), 0.8, 1),
    "both": (
        limited(
            RBFKernel,
            lengthscale_prior=UniformPrior(0.1, 1.0),
            lengthscale_constraint=Interval(0.4, 3),
        ),
        0.4,
        1,
    ),
    "gamma": (
        limited(
            RBFKernel,
            lengthscale_prior=GammaPrior(1, 9),
            lengthscale_constraint=GreaterThan(0, None),
        ),
        0,
        np.inf,
    ),
    "half Cauchy": (limited(RBFKernel, lengthscale_prior=HalfCauchyPrior(1.0)), 0, np.inf),
    "own closure": (custom_prior, 0.4, 1),
}


@pytest.mark.parametrize("make", [tb.GP, tb.GP.textbook], ids=["default", "textbook"])
@pytest.mark.parametrize("name", LIMITED)
def test_a_fit_stays_within_constraints_and_supports(name, make):
    kernel, least, most = LIMITED[name]
    bandit = tb.Bandit(SQUARE, model=make(kernel()))
    bandit.observe(X[:27], Y[:27])
    for x, y in zip(X[27:], Y[27:], strict=True):
        bandit.tell(bandit.begin(x), y)
        assert bandit.ask().x.isfinite().all()
    short, long = bandit.hyperparameters["lengthscale"].abs().tolist()
    assert least - 1e-6 <= short < long <= most + 1e-6
    assert most == np.inf or name == "own closure" or long == pytest.approx(most, rel=0.02)


def test_a_prior_that_its_constraint_rules_out_is_refused():
    kernel = RBFKernel(
        lengthscale_prior=UniformPrior(3.0, 4.0), lengthscale_constraint=Interval(1, 2)
    )
    with pytest.raises(ValueError, match="allows no value"):
        tb.Bandit(SQUARE, model=tb.GP(kernel))


def test_a_bounded_prior_on_the_mean():
    mean = gpytorch.means.ConstantMean(constant_prior=UniformPrior(1.0, 2.0))
    bandit = tb.Bandit(SQUARE, model=tb.GP(mean=mean))
    bandit.observe(X, Y)
    assert 1 <= bandit.hyperparameters["constant"] <= 2


@pytest.mark.parametrize("outer", [True, False])
def test_active_dims_count_on_either_kernel(outer):
    dims = {"active_dims": [0]}
    kernel = ScaleKernel(RBFKernel(), **dims) if outer else ScaleKernel(RBFKernel(**dims))
    bandit = tb.Bandit(SQUARE, model=tb.GP(kernel, noise=0.01, learn=False))
    bandit.observe(X, Y)
    assert torch.equal(*bandit.predict([[0.3, 0.0], [0.3, 1.0]]).mean.round(decimals=10))


def test_known_noise_in_any_units_keeps_pending_trials_apart():
    played = []
    for unit in (1, 1e4):
        bandit = tb.Bandit(SQUARE, model=tb.GP(noise=(0.01 * unit) ** 2))
        bandit.observe(X[:8], unit * Y[:8])
        played.append(torch.stack([trial.x for trial in bandit.ask(3)]))
    torch.testing.assert_close(*played, atol=1e-4, rtol=0)
