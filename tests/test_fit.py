"""The fit finds the mode of GPyTorch's own log posterior."""

import gpytorch
import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import torchbandit as tb
from tests import dense

# In nats: a model this much less probable predicts all but the same.
TOLERANCE = 0.1


def gap_to_scipy(bandit, start):
    """How much higher L-BFGS-B gets, from the untrained model's values or from ours."""
    model = bandit.model.train()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    parameters, y = list(model.parameters()), model.train_targets

    def loss(vector):
        vector_to_parameters(torch.tensor(vector), parameters)
        value = -likelihood(model(*model.train_inputs), y) * len(y)
        return value.item(), parameters_to_vector(torch.autograd.grad(value, parameters)).numpy()

    ours = parameters_to_vector(parameters).detach().numpy().copy()
    first = parameters_to_vector(start.parameters()).detach().numpy()
    bounds = [(-20, 9)] * len(ours)
    with gpytorch.settings.min_variance(double_value=0):
        best = minimize(loss, first, jac=True, method="L-BFGS-B", bounds=bounds).fun
        return loss(ours)[0] - best


def random_case(seed, name):
    random = np.random.default_rng(seed)
    d, n = random.integers(1, 7), random.integers(8, 60)
    x = random.random((n, d))
    _, kernel = dense.kernel_pair("matern52", random.uniform(0.2, 1, d).tolist(), 1.0)
    y = np.linalg.cholesky(
        kernel(x, x) + 10 ** random.uniform(-4, -0.5) * np.eye(n)
    ) @ random.normal(size=n)
    module = name and dense.kernel_pair(name, [0.4] * d, 1.0)[0]
    bandit = tb.Bandit(tb.Box([0] * d, [1] * d), model=tb.GP(module))
    start = bandit.model
    bandit.observe(x, y)
    return bandit, start


@pytest.mark.parametrize(("name", "cases"), [(None, 40), ("rbf", 20), ("matern12", 20), ("rq", 20)])
def test_it_is_as_good_as_lbfgsb(name, cases):
    gaps = np.array([gap_to_scipy(*random_case(seed, name)) for seed in range(cases)])
    assert (gaps < TOLERANCE).mean() >= 0.95, gaps.round(2)


def test_each_problem_recovers_its_own_lengthscale_and_noise(device):
    random = np.random.default_rng(0)
    x, truth = random.random((250, 2)), [(0.1, 0.3), (0.6, 0.03)]
    rewards = []
    for lengthscale, noise in truth:
        kernel = dense.kernel_pair("matern52", [lengthscale] * 2, 1.0)[1]
        rewards.append(
            np.linalg.cholesky(kernel(x, x) + noise**2 * np.eye(250)) @ random.normal(size=250)
        )
    bandit = tb.Bandit(tb.Box([0, 0], [1, 1]), model=tb.GP(warp=False), problems=2, device=device)
    bandit.observe(x, np.stack(rewards))
    model = bandit.model.cpu()
    found = model.covar_module.base_kernel.lengthscale.detach().mean((1, 2))
    np.testing.assert_allclose(found, [0.1, 0.6], rtol=0.4)
    noise = model.likelihood.noise.detach().sqrt()[:, 0].numpy() * np.std(rewards, axis=1)
    np.testing.assert_allclose(noise, [0.3, 0.03], rtol=0.25)


def test_one_step_a_refit_keeps_up_with_the_mode():
    env, gaps = tb.envs.Hartmann3(), []
    for seed in range(5):
        bandit, random = tb.Bandit(env.space, seed=seed), np.random.default_rng(seed)
        start = bandit.model
        for _ in range(48):
            trial = bandit.ask()
            bandit.tell(trial, env.f(trial.x) + 0.1 * random.normal())
        gaps.append(gap_to_scipy(bandit, start))
    assert np.median(gaps) < 1


def test_two_replicates_are_enough_to_show_noise():
    bandit = tb.Bandit(tb.Arms(["A", "B"]))
    bandit.observe(["A", "B", "A"], [1, 0, 2])
    # The standard error of A's mean is 0.5.
    assert 0.2 < bandit.predict().std[0] < 1


def test_the_lengthscale_prior_is_the_documented_normal():
    kernel = tb.Bandit(tb.Box([0] * 3, [1] * 3)).model.covar_module.base_kernel
    x = np.array([0.3, -2.0, -1.0])
    expected = multivariate_normal([np.log(0.45 * 0.5**0.5)] * 3, 0.65**2 * np.eye(3))
    assert kernel.raw_lengthscale_prior.log_prob(torch.tensor(x)).sum() == pytest.approx(
        expected.logpdf(x)
    )


def test_a_users_prior_and_frozen_parameters_are_respected():
    prior = gpytorch.priors.LogNormalPrior(np.log(3.0), 0.01)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(lengthscale_prior=prior))
    kernel.outputscale = 0.25
    kernel.raw_outputscale.requires_grad_(False)
    bandit = tb.Bandit(tb.Box([0], [1]), model=tb.GP(kernel))
    x = np.linspace(0, 1, 30)
    bandit.observe(x, np.sin(9 * x))
    assert bandit.model.covar_module.base_kernel.lengthscale.item() == pytest.approx(3, rel=0.02)
    assert bandit.model.covar_module.outputscale.item() == pytest.approx(0.25)


def test_kernels_that_share_a_parameter_keep_sharing_it():
    first, second = gpytorch.kernels.RQKernel(), gpytorch.kernels.RQKernel()
    second.raw_lengthscale = first.raw_lengthscale
    x = np.linspace(0, 1, 20)
    bandit = tb.Bandit(tb.Box([0], [1]), model=tb.GP(first + second, warp=False))
    bandit.observe(x, np.sin(9 * x) + 0.1 * np.cos(90 * x))
    model, between = bandit.model, torch.tensor(x[:-1, None] + 0.02)
    first, second = model.covar_module.kernels
    assert first.lengthscale.item() == second.lengthscale.item() != pytest.approx(0.693, abs=0.01)
    np.testing.assert_allclose(
        bandit.posterior()(between[None]).mean[0], model(between).mean.detach(), atol=1e-8
    )
