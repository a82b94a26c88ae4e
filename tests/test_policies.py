"""UCB, Thompson sampling and the search behind them."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchbandit as tb
from tests import dense
from torchbandit.gp.draws import Path, joint_draw
from torchbandit.policies.ucb import DefaultAlpha
from torchbandit.streams import Stream

SQUARE = tb.Box([0, 0], [1, 1])


def known_bandit(seed, d, policy, name="matern52", **options):
    random = np.random.default_rng(seed)
    n = random.integers(8, 60)
    lengthscale = random.uniform(0.15, 0.5, d) * (d / 3) ** 0.5
    module, kernel = dense.kernel_pair(name, lengthscale.tolist(), 1.0)
    x = random.random((n, d))
    if seed % 2:
        x[n // 2 :] = (x[0] + 0.1 * random.normal(size=x[n // 2 :].shape)).clip(0, 1)
    y = np.linalg.cholesky(kernel(x, x) + 1e-3 * np.eye(n)) @ random.normal(size=n)
    model = tb.GP(module, noise=1e-3, learn=False)
    bandit = tb.Bandit(tb.Box([0] * d, [1] * d), policy, model, seed=seed, **options)
    bandit.observe(x, np.tile(y, (options.get("problems", 1), 1)))
    return bandit, lambda points: dense.posterior(kernel, x, y, 1e-3, points)


@pytest.mark.filterwarnings("ignore")
def test_the_search_is_as_good_as_optimize_acqf():
    from botorch.acquisition import UpperConfidenceBound
    from botorch.optim import optimize_acqf

    gaps = []
    for seed in range(40):
        d = (2, 3, 4, 6, 8)[seed % 5]
        bandit, _ = known_bandit(seed, d, tb.UCB(2.0))
        bound = UpperConfidenceBound(bandit.to_botorch(), beta=4.0)
        limits = torch.stack([bandit.space.lower, bandit.space.upper])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            _, best = optimize_acqf(bound, limits, q=1, num_restarts=10, raw_samples=512)
        gaps.append((best - bound(bandit.ask().x.view(1, 1, d))).item())
    # A hundredth of the prior's standard deviation.
    assert np.mean(np.array(gaps) < 0.01) >= 0.95, np.round(gaps, 3)


@pytest.mark.parametrize("name", ["matern52", "rq"])
@pytest.mark.parametrize("alpha", [0.0, 3, lambda t: math.log(t), torch.tensor(1.5)])
def test_ucb_plays_the_top_of_its_bound(alpha, name, device):
    bandit, truth = known_bandit(2, 1, tb.UCB(alpha), name, device=device)
    weight = alpha(len(bandit.history()) + 1) if callable(alpha) else float(alpha)
    mean, covariance = truth(np.append(np.linspace(0, 1, 500), bandit.ask().x.item())[:, None])
    bound = mean + weight * covariance.diagonal() ** 0.5
    assert bound[-1] > bound.max() - 1e-5


def test_a_policy_of_ones_own_needs_only_a_score(device):
    class Near(tb.Policy):
        def score(self, posterior, round):
            return lambda x: -(x - 0.25).square().sum(-1) + 0 * posterior(x).mean

    bandit, _ = known_bandit(0, 3, Near(), device=device)
    np.testing.assert_allclose(bandit.ask().x.cpu(), 0.25, atol=1e-6)


@pytest.mark.parametrize("bad", [-1, math.nan, "2"])
def test_a_bad_alpha_is_named(bad):
    with pytest.raises(ValueError, match="alpha"):
        tb.UCB(bad)
    with pytest.raises(ValueError, match="alpha in round"):
        known_bandit(0, 1, tb.UCB(lambda t: bad))[0].ask()


def test_the_default_explores_for_ever_but_ever_more_rarely():
    rounds = np.arange(90_000, 100_000)
    alphas = np.array([DefaultAlpha().at(t, learns=True) for t in rounds])
    assert (
        alphas.min() > DefaultAlpha().at(1000, learns=False) > DefaultAlpha().at(10, learns=False)
    )
    assert 0 < (alphas > 100).mean() < 0.01


@pytest.mark.parametrize(("policy", "rounds"), [(tb.FindBest(), 70), (tb.UCB(), 200)])
def test_the_defaults_rarely_stay_on_a_local_optimum(policy, rounds):
    kernel, _ = dense.kernel_pair("rbf", [0.15, 0.15], 1.0)
    run = tb.simulate(tb.envs.GPSample(SQUARE, kernel), policy, 32, rounds, seed=7)
    assert (run.simple_regret[:, -1] < 0.01).double().mean() > 0.8


def test_the_default_finds_a_peak_that_its_model_rules_out():
    def f(x):
        return -((x[..., 0] - 0.3) ** 2) + (-(((x[..., 0] - 0.85) / 0.04) ** 2)).exp()

    # Long settled on the lower peak, by a model that takes f for a parabola.
    bandit = tb.Bandit(tb.Box([0], [1]), problems=4, device="cpu")
    x = torch.tensor([0, 0.1, 0.2, 0.25, 0.4, 0.5, 0.7, 1] + [0.3] * 500).double().unsqueeze(1)
    bandit.observe(x, f(x).expand(4, -1))
    mean, std = bandit.predict([0.85])
    assert (f(torch.tensor([0.85])) > mean + 15 * std).all()
    for _ in range(60):
        trial = bandit.ask()
        bandit.tell(trial, f(trial.x))
    assert (f(bandit.best().x) > 0.69).all()
    # The surprise has not left the model clinging to its parabola.
    assert bandit.model.covar_module.base_kernel.lengthscale.max() < 0.3


@pytest.mark.parametrize("name", dense.PROFILES)
def test_draws_have_the_posteriors_mean_and_covariance(name, device):
    draws = 3000
    bandit, truth = known_bandit(4, 2, tb.Thompson(), name, problems=draws, device=device)
    points = np.array([[0.1, 0.1], [0.12, 0.13], [0.5, 0.9], [1.0, 1.0], [0.95, 1.0]])
    x = torch.tensor(points, device=device).expand(draws, -1, -1)
    posterior, stream = bandit.posterior(), Stream.seeded(0, range(draws), torch.device(device))
    samples = [joint_draw(posterior, x, stream)[:, 0]]
    samples += [] if name == "rq" else [Path(posterior, stream)(x)]
    mean, covariance = truth(points)
    std = covariance.diagonal() ** 0.5
    for sample in samples:
        standard = (sample.cpu().numpy() - mean) / std
        np.testing.assert_allclose(standard.mean(0), 0, atol=0.08)
        np.testing.assert_allclose(np.cov(standard.T), covariance / np.outer(std, std), atol=0.13)


def test_a_paths_fused_gradient_matches_autograd(device):
    bandit, _ = known_bandit(1, 3, tb.Thompson(), device=device)
    stream = Stream.seeded(0, range(1), torch.device(device))
    path, x = Path(bandit.posterior(), stream), stream.uniform(7, 3)
    values = path(free := x.clone().requires_grad_())
    torch.testing.assert_close(
        path.with_gradient(x), (values, *torch.autograd.grad(values.sum(), free))
    )


@pytest.mark.parametrize("policy", [tb.Thompson(), tb.Thompson(candidates=96)])
def test_thompson_plays_where_the_maximum_may_be(policy, device):
    bandit, truth = known_bandit(10, 1, policy, "matern32", problems=600, device=device)
    grid = np.linspace(0, 1, 300)
    best = grid[np.random.default_rng(0).multivariate_normal(*truth(grid[:, None]), 4000).argmax(1)]
    assert best.std() > 0.01
    assert stats.wasserstein_distance(bandit.ask().x.cpu()[:, 0], best) < 0.25 * best.std()


def test_random_is_uniform(device):
    x = tb.Bandit(tb.Box([-1, 5], [1, 9]), tb.Random(), problems=4000, device=device).ask().x.cpu()
    assert stats.kstest(x[:, 0], stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(x[:, 1], stats.uniform(5, 4).cdf).pvalue > 1e-3


def test_each_problem_gets_its_own_even_spread():
    points = Stream.seeded(0, range(3000)).child("a").spread(16, 3)
    assert ((points[0] * 16).long().sort(0).values - torch.arange(16)[:, None]).abs().max() <= 1
    cells = (points[:, 0] * 4).long() @ torch.tensor([1, 4, 16])
    assert stats.chisquare(cells.bincount(minlength=64)).pvalue > 1e-3


def test_streams_are_normal_unrelated_and_the_same_in_any_shard():
    whole = Stream.seeded(3, range(2000)).child("a", 1)
    numbers = whole.normal(50)
    assert stats.kstest(numbers.flatten(), "norm").pvalue > 1e-3
    assert torch.equal(Stream.seeded(3, range(700, 720)).child("a", 1).normal(50), numbers[700:720])
    others = [whole.child(2).normal(50), Stream.seeded(4, range(2000)).child("a", 1).normal(50)]
    for other in (*others, numbers.roll(1, 0), numbers.roll(1, 1)):
        assert abs((numbers * other).mean()) < 0.015


def test_a_policy_without_a_model_cannot_read_a_posterior():
    class Forgetful(tb.Policy):
        uses_model = False

        def score(self, posterior, round):
            return posterior.bound(2.0)

    with pytest.raises(ValueError, match="uses_model"):
        tb.Bandit(SQUARE, Forgetful()).ask()


@pytest.mark.parametrize("made", [lambda x: x, tb.Actions])
def test_a_choice_that_is_no_action_of_the_space_is_named(made):
    class Own(tb.Policy):
        uses_model = False

        def choose(self, posterior, round):
            return made(round.random().x)

    with pytest.raises(ValueError, match=r"choose must return tb\.Actions"):
        tb.Bandit(tb.Arms(3), Own()).ask()
