import math
import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch import nn

import torchbandit as tb
from torchbandit.learning import AlphaSchedule, DeepMean, expected_regret, learn_prior

SQUARE = tb.Box([0, 0], [1, 1])


def uniform(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).random(shape))


def network(inputs=2, outputs=2):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), nn.Dropout(), nn.Linear(12, outputs))


def ridge(x):
    return (12 * (x[..., 0] + x[..., 1] - 1)).tanh()


def test_a_deep_kernel_and_mean_match_dense_algebra_with_each_problems_weights(device):
    model = tb.GP(tb.DeepKernel(network(), RBFKernel()), DeepMean(network(2, 1)), 0.01, learn=False)
    x, query, weights = uniform(2, 9, 2), uniform(4, 2, seed=1), 3 * uniform(2, 12, 2, seed=2)
    given = {"covar_module.network.0.weight": weights, "lengthscale": 0.5}
    gp = tb.condition(SQUARE, x, ridge(x), model, hyperparameters=given, device=device)
    assert gp.posterior.prior.parameters.batchable
    mean = network(2, 1).double().eval().requires_grad_(False)
    for problem in range(2):
        features = network().double().eval().requires_grad_(False)
        features[0].weight.data = weights[problem]
        both = features(torch.cat([x[problem], query])).numpy()
        full = np.exp(-((both[:, None] - both) ** 2).sum(-1) / 0.5)
        gain = full[9:, :9] @ np.linalg.inv(full[:9, :9] + 0.01 * np.eye(9))
        residual = (ridge(x[problem]) - mean(x[problem])[:, 0]).numpy()
        found = [part[problem].numpy(force=True) for part in gp.predict(query)]
        np.testing.assert_allclose(found[0], mean(query)[:, 0].numpy() + gain @ residual, atol=1e-8)
        np.testing.assert_allclose(found[1] ** 2, np.diag(full[9:, 9:] - gain @ full[:9, 9:]))


def test_a_fitted_deep_kernel_beats_the_default_on_a_slanted_step():
    x, query, own = uniform(3, 40, 2), uniform(300, 2, seed=1), network()
    before = [weight.clone() for weight in own.parameters()]
    errors = [
        (tb.condition(SQUARE, x, ridge(x), model).predict(query).mean - ridge(query)).abs().mean()
        for model in (tb.GP(warp=False), tb.GP(tb.DeepKernel(own), warp=False))
    ]
    assert errors[1] < errors[0] / 2
    torch.testing.assert_close(list(own.parameters()), before)


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson(64)])
@pytest.mark.parametrize("context", [None, [0.5]])
def test_a_deep_kernel_in_a_live_batch(policy, context, device):
    inputs = 2 + bool(context)
    features = ScaleKernel(RBFKernel(ard_num_dims=5))
    kernel = tb.DeepKernel(network(inputs, 5), features, ard_num_dims=3 if context else None)
    bandit = tb.Bandit(SQUARE, policy, tb.GP(pickle.loads(pickle.dumps(kernel))), 2, device)
    for _ in range(7):
        trial = bandit.ask(context=context)
        bandit.tell(trial, ridge(trial.x) * trial.x.new_tensor([1, -1]))
    weights = bandit.model.covar_module.network[0].weight
    assert weights.shape == (2, 12, inputs)
    assert not torch.allclose(weights[0], weights[1])
    if context is None:
        query = uniform(3, 2).to(device)
        exported = bandit.to_botorch(1).posterior(query).mean[:, 0]
        torch.testing.assert_close(exported, bandit.predict(query).mean[1])


def test_a_learned_prior_recovers_the_one_behind_its_problems():
    rng, x = np.random.default_rng(0), 50 * uniform(60, 12, 1)
    covariance = 4e4 * np.exp(-((x - x.mT).numpy() ** 2) / (2 * 8.0**2)) + 400 * np.eye(12)
    rewards = 3 + (np.linalg.cholesky(covariance) @ rng.normal(size=(60, 12, 1)))[..., 0]
    rewards[::2, -3:] = np.nan
    kernel = ScaleKernel(RBFKernel())
    kernel.base_kernel.lengthscale, kernel.outputscale = 1.0, 1.0
    options = {"kernel": kernel, "mean": ConstantMean(), "steps": 100}
    prior = learn_prior(tb.Box([0], [5]), x / 10, rewards / 100, **options)
    assert prior.kernel.base_kernel.lengthscale.item() == pytest.approx(0.8, rel=0.15)
    assert prior.noise == pytest.approx(0.04, rel=0.35)
    assert kernel.outputscale.item() == pytest.approx(1)


def test_a_learned_prior_beats_the_default_on_new_problems(device):
    env = tb.envs.Hartmann3(noise=0.05, shift=0.15)
    past = tb.simulate(env, tb.Random(), problems=32, rounds=20, seed=1)
    state = torch.get_rng_state()
    with torch.inference_mode():
        prior = learn_prior(env.space, past.actions, past.rewards, steps=80, device=device)
    assert torch.equal(state, torch.get_rng_state())
    default, learned = (
        tb.simulate(env, tb.UCB(), problems=96, rounds=20, model=model, device=device).regret.sum()
        for model in (tb.GP(), prior)
    )
    assert learned < 0.7 * default


@pytest.mark.parametrize(
    ("rewards", "message"),
    [(uniform(5), "two problems"), (uniform(1, 5), "two problems"), (np.ones((2, 5)), "every")],
)
def test_a_prior_needs_several_problems(rewards, message):
    with pytest.raises(ValueError, match=message):
        learn_prior(SQUARE, uniform(5, 2), rewards)


MEANS = np.array([0.2, 1.0, 0.6])


def exact_regret(alphas, temperature, counts=(0, 0, 0)):
    """Over every sequence of three noiseless arms, under N(0, 1) priors and a noise of 0.5."""
    if not len(alphas):
        return 0.0
    counts = np.array(counts)
    scores = MEANS * counts / (counts + 0.5) + alphas[0] * np.sqrt(0.5 / (counts + 0.5))
    chances = np.exp(scores / temperature) / np.exp(scores / temperature).sum()
    later = [exact_regret(alphas[1:], temperature, counts + step) for step in np.eye(3)]
    return chances @ (1 - MEANS + later)


def test_the_regret_gradient_matches_finite_differences_of_the_exact_regret(device):
    env = tb.Env(lambda x: x.new_tensor(MEANS)[x[..., 0].long()], tb.Arms(3))
    alphas = np.array([1.0, 0.8, 1.5, 1.0, 0.6])
    parameters = torch.tensor(alphas, requires_grad=True)
    loss = expected_regret(
        env,
        tb.UCB(lambda t: parameters[t - 1]),
        problems=60_000,
        rounds=5,
        seed=0,
        model=tb.GP(noise=0.5, learn=False),
        temperature=0.2,
        device=device,
    )
    (gradient,) = torch.autograd.grad(loss, parameters, create_graph=True)
    differences = [
        (exact_regret(alphas + step, 0.2) - exact_regret(alphas - step, 0.2)) / 2e-5
        for step in 1e-5 * np.eye(5)
    ]
    assert loss.item() == pytest.approx(exact_regret(alphas, 0.2), abs=0.01)
    assert np.abs(differences).max() > 0.05
    np.testing.assert_allclose(gradient.detach(), differences, atol=0.006)
    with pytest.raises(RuntimeError, match="refused"):
        torch.autograd.grad(gradient.sum(), parameters)


def test_training_a_schedule_lowers_regret_on_unseen_problems():
    env = tb.envs.GPSample(tb.Arms(uniform(40, 2)), noise=0.1)
    schedule = AlphaSchedule(20, alpha=5.0, knots=2)
    options = {"rounds": 20, "model": env.model}

    def unseen():
        return tb.simulate(env, tb.UCB(schedule), problems=512, seed=999, **options).regret.sum()

    before, optimizer = unseen(), torch.optim.Adam(schedule.parameters(), 0.1)
    for step in range(15):
        optimizer.zero_grad()
        expected_regret(env, tb.UCB(schedule), problems=128, seed=step, **options).backward()
        optimizer.step()
    assert unseen() < 0.75 * before


def test_the_regret_of_a_learning_model_on_a_box_has_a_gradient():
    schedule = AlphaSchedule(12, alpha=20.0, knots=2)
    env = tb.Env(lambda x: -(x - 0.4).square().sum(-1), SQUARE, optimum=0.0)
    options = {"problems": 128, "rounds": 12, "seed": 0, "candidates": 32, "temperature": 0.3}
    expected_regret(env, tb.UCB(schedule), **options).backward()
    assert schedule.log_alpha.grad.sum() > 0
    with pytest.raises(ValueError, match="needs an optimum"):
        expected_regret(tb.Env(ridge, SQUARE), tb.UCB(schedule), problems=2, rounds=2, seed=0)
    with pytest.raises(ValueError, match="initial design"):
        expected_regret(env, tb.UCB(schedule), problems=2, rounds=2, seed=0)


def test_a_schedule_goes_through_its_knots():
    schedule = AlphaSchedule(25, knots=3)
    schedule.log_alpha.data = schedule.log_alpha.new_tensor([4.0, 1.0, 0.5]).log()
    found = [schedule(t).item() for t in (1, 4, 9, 16, 25, 1000)]
    assert found == pytest.approx([4, 2, 1, math.sqrt(0.5), 0.5, 0.5])
