"""Each likelihood against importance sampling, and through every policy."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from scipy import special, stats

import torchbandit as tb
from tests import dense

LINE = tb.Box([0], [1])
X = np.array([[0.05], [0.3], [0.3], [0.45], [0.7], [0.95]])
QUERY = np.array([[0.0], [0.3], [0.6], [0.95]])
CASES = {
    "bernoulli": ([0, 1, 3, 1, 0, 9], [4, 1, 20, 1, 1, 12]),
    "poisson": ([0, 2, 7, 1, 0, 12], [1.5, 1, 4, 0.5, 1, 3]),
    "student": ([0.1, 0.5, 0.7, 6.0, -0.2, -0.6], None),
}
LOG_DENSITY = {
    "bernoulli": lambda f, y, count: stats.binom.logpmf(y, count, special.expit(f)),
    "poisson": lambda f, y, count: stats.poisson.logpmf(y, count * np.exp(f)),
    "student": lambda f, y, count: stats.t.logpdf(y, 4, f, 0.3),
}
LINK = {"bernoulli": special.expit, "poisson": np.exp, "student": lambda f: f}


def sampled(name, kernel, level):
    """Prior draws at the queries, and their weights."""
    points, (y, count) = np.concatenate([X, QUERY]), CASES[name]
    covariance = kernel(points, points)
    f = np.random.default_rng(0).multivariate_normal(
        np.full(len(points), level), covariance, 400_000
    )
    weights = special.softmax(
        LOG_DENSITY[name](f[:, : len(X)], y, count and np.array(count)).sum(1)
    )
    assert 1 / (weights**2).sum() > 3000
    return f[:, len(X) :], weights


def moments(values, weights):
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_posterior_matches_importance_sampling(name, minimize, device):
    (module, kernel), mean = (
        dense.kernel_pair("matern52", [0.4], 1.3),
        gpytorch.means.ConstantMean(),
    )
    mean.constant = -0.5
    model = tb.GP(module, mean, 0.09 if name == "student" else None, learn=False, likelihood=name)
    bandit = tb.Bandit(LINE, model=model, minimize=minimize, device=device)
    bandit.observe(X, CASES[name][0], count=CASES[name][1])
    f, weights = sampled(name, kernel, -0.5)
    shift, stretch = (0.3, 0.35) if name == "student" else (0.05, 0.05)

    found = bandit.posterior()(torch.tensor(QUERY[None], device=device))
    prediction = bandit.predict(QUERY)
    latent = found.mean[0] * (-1 if minimize else 1), found.std[0]
    for ours, values, slack in ((latent, f, 1), (prediction, LINK[name](f), 2.5)):
        mean, std = moments(values, weights)
        np.testing.assert_allclose((ours[0].cpu().numpy() - mean) / std, 0, atol=shift)
        np.testing.assert_allclose(ours[1].cpu().numpy() / std, 1, atol=slack * stretch)
    low, high = (end.cpu().numpy() for end in prediction.interval(0.9))
    inside = weights @ ((low <= LINK[name](f)) & (LINK[name](f) <= high))
    np.testing.assert_allclose(inside, 0.9, atol=0.15 if name == "student" else 0.02)


@pytest.mark.parametrize("name", ["bernoulli", "poisson"])
def test_one_reading_at_a_time_ends_where_their_totals_do(name):
    random, arms = np.random.default_rng(0), tb.Arms(np.linspace(0, 1, 6))
    running, totalled = (tb.Bandit(arms, model=tb.GP(likelihood=name)) for _ in range(2))
    arm = np.tile(np.arange(6), 64)
    clicks = 1.0 * (random.random(len(arm)) < 0.05 + 0.1 * arm)
    for one, click in zip(arm.tolist(), clicks, strict=True):
        running.observe(arms.features[[one]], [click])
        running.posterior()
        running.cancel(running.ask())
    totalled.observe(arms.features, np.bincount(arm, clicks), count=64)
    ours, theirs = running.predict(), totalled.predict()
    assert ((ours.mean - theirs.mean).abs() < 0.15 * theirs.std).all()
    np.testing.assert_allclose(ours.std, theirs.std, rtol=0.15)
    assert running.posterior().rows.n < 20


@pytest.mark.parametrize(
    ("name", "total", "count"),
    [
        ("bernoulli", [0, 0, 0], 1e7),
        ("bernoulli", [1e7, 1e7, 1e7], 1e7),
        ("bernoulli", [30, 9_000_000, 5000], 1e7),
        ("poisson", [4e9, 1e9, 2e9], 1),
        ("poisson", [30, 900, 70], 1e9),
        ("poisson", [400, 100, 2000], 1e-4),
    ],
)
def test_extreme_counts_give_their_rates(name, total, count):
    bandit = tb.Bandit(tb.Arms(3), model=tb.GP(likelihood=name))
    bandit.observe([0, 1, 2], total, count=count)
    total = np.array(total)
    assert (abs(bandit.predict().mean.numpy() * count - total) <= 2 * total**0.5 + 3).all()
    assert bandit.ask().arm == total.argmax() or not np.ptp(total)


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_poisson_rates_do_not_depend_on_the_unit_of_exposure(at_once, minimize):
    units, events = np.array([[1], [1e-4], [1e-9], [1e9]]), np.array([0, 3, 9, 5])
    model = tb.GP(likelihood="poisson")
    bandit = tb.Bandit(tb.Arms(4), model=model, problems=4, minimize=minimize)
    for arms in [[0, 1, 2, 3]] if at_once else [[0], [1], [2], [3]]:
        every = np.ones((4, len(arms)), dtype=int)
        bandit.observe(every * arms, every * events[arms], count=every * units)
        bandit.posterior()
    mean, std = (own.numpy() * units for own in bandit.predict())
    np.testing.assert_allclose(mean / mean[0], 1, rtol=1e-3)
    np.testing.assert_allclose(std / std[0], 1, rtol=1e-3)
    assert (abs(mean - events) < 2 * std).all()
    assert (bandit.best().arm == (0 if minimize else 2)).all()


@pytest.mark.parametrize("exposure", [1e-6, 1e-3, 1e6])
def test_a_few_events_can_show_rates_that_are_far_apart(exposure):
    bandit = tb.Bandit(tb.Arms(2), model=tb.GP(likelihood="poisson"))
    bandit.observe([0, 1], [12, 9], count=[1, exposure])
    np.testing.assert_allclose(bandit.predict().mean.numpy() * [1, exposure], [12, 9], rtol=0.3)


def test_a_few_successes_can_show_chances_that_are_far_apart():
    bandit = tb.Bandit(tb.Arms(2), model=tb.GP(likelihood="bernoulli"))
    bandit.observe([0, 1], [3, 5], count=[1e7, 10])
    low, high = bandit.predict().interval()
    assert 0.1 < low[1] < 0.5 < high[1] < 0.9


POLICIES = [tb.UCB(), tb.FindBest(), tb.Thompson(), tb.TopTwoThompson(), tb.ExpectedImprovement()]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
@pytest.mark.parametrize("name", CASES)
def test_every_policy_finds_the_peak_in_batches(name, policy, device):
    def rate(x):
        return 0.05 + 0.9 * (-((x[..., 0] - 0.8) ** 2) / 0.08).exp()

    scale = 6 if name == "poisson" else 1
    options = {"noise": 0.2} if name == "student" else {"pays": name}
    env = tb.Env(lambda x: scale * rate(x), LINE, optimum=0.95 * scale, **options)
    run = tb.simulate(env, policy, 8, 40, tb.GP(likelihood=name), device, batch=2)
    assert run.recommended_regret.mean() < 0.2 * scale


def test_students_t_discounts_wild_readings_on_either_side():
    random, x = np.random.default_rng(0), np.linspace(0, 1, 60)
    y = np.sin(5 * x) + 0.05 * random.normal(size=60)
    y[[7, 20, 33, 51]] += [30, -200, 8, 1000]
    bandit = tb.Bandit(LINE, model=tb.GP(likelihood="student"))
    bandit.observe(x, y)
    assert abs(bandit.predict(x).mean.numpy() - np.sin(5 * x)).max() < 0.15


@pytest.mark.parametrize("name", CASES)
def test_a_reloaded_bandit_plays_the_same_actions(name, tmp_path):
    def step(bandit, t):
        first, second = bandit.ask(2)
        count = None if name == "student" else [3, 0 if t == 4 else 5]
        bandit.tell(second, [t % 3, 0 if t == 4 else math.nan if t == 7 else t % 4], count=count)
        bandit.tell(first, [t % 2, 1], where=[True, t % 3 > 0])
        return first.x

    unbroken, bandit = (tb.Bandit(LINE, model=tb.GP(likelihood=name), problems=2) for _ in range(2))
    for t in range(14):
        bandit.save(tmp_path / "bandit")
        bandit = tb.Bandit.load(tmp_path / "bandit")
        assert torch.equal(step(bandit, t), step(unbroken, t))
    assert bandit.history().equals(unbroken.history())


@pytest.mark.parametrize(
    ("name", "reward", "options", "message"),
    [
        ("bernoulli", 2, {}, "not 2 in 1"),
        ("bernoulli", 0.15, {"count": 20}, "whole number of successes"),
        ("bernoulli", 1, {"count": 2.5}, "not 1 in 2.5"),
        ("bernoulli", 1, {"noise": 0.1}, "no noise="),
        ("poisson", -1, {}, "whole number of events"),
        ("poisson", 1, {"count": 0}, "not 1 in 0"),
        ("poisson", 1, {"count": -1}, "not negative"),
        ("gaussian", 3, {"count": 20}, "count= is for"),
    ],
)
def test_a_reward_that_cannot_be_is_refused_and_nothing_changes(name, reward, options, message):
    bandit = tb.Bandit(LINE, model=tb.GP(likelihood=name))
    trial = bandit.ask()
    with pytest.raises(ValueError, match=message):
        bandit.tell(trial, reward, **options)
    with pytest.raises(ValueError, match=message):
        bandit.observe([0.5], [reward], **options)
    assert bandit.history().state.tolist() == ["pending"]


def test_a_study_refuses_rewards_that_do_not_suit_its_model():
    with pytest.raises(ValueError, match="whole number of successes"):
        tb.simulate(tb.envs.Branin(), tb.UCB(), 2, 8, tb.GP(likelihood="bernoulli"))
    with pytest.raises(ValueError, match="from 0 to 1, but gave"):
        tb.simulate(tb.Env(lambda x: 1 + x[..., 0], LINE, pays="bernoulli"), tb.UCB(), 2, 8)
    with pytest.raises(ValueError, match="likelihood must be one of"):
        tb.GP(likelihood="binomial")


@pytest.mark.parametrize("rate", [0, 0.02, 3.5, 800, 1e9])
def test_an_environment_pays_poisson_counts(rate, device):
    env = tb.Env(lambda x: 0 * x[..., 0] + rate, LINE, pays="poisson")
    rewards = tb.simulate(
        env, tb.Random(), 500, 8, device=device, recommend=False
    ).rewards.flatten()
    lots = np.random.default_rng(0).random(len(rewards))
    uniform = stats.poisson.cdf(rewards - 1, rate) + lots * stats.poisson.pmf(rewards, rate)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3


def test_the_stopping_rule_reads_counts_of_a_bernoulli_bandit():
    bandit = tb.Bandit(tb.Arms(["A", "B"]), model=tb.GP(likelihood="bernoulli"))
    bandit.observe(["A", "B"], [3, 6], count=100)
    assert not tb.identify.StoppingRule().check(bandit).stop
    bandit.observe(["A", "B"], [300, 600], count=10_000)
    assert tb.identify.StoppingRule().check(bandit) == (True, 1)


def test_each_arm_has_its_own_noise():
    spreads, random = np.array([0.01, 0.1, 3.0]), np.random.default_rng(0)
    arm = np.repeat([0, 1, 2], 200)
    bandit = tb.Bandit(tb.Arms(3))
    bandit.observe(arm.tolist(), random.normal(arm, spreads[arm]))
    np.testing.assert_allclose(bandit.predict().std, spreads / 200**0.5, rtol=0.35)


@pytest.mark.parametrize("name", ["bernoulli", "poisson"])
def test_an_arm_that_was_never_played_is_not_recommended_for_its_long_tail(name):
    bandit = tb.Bandit(tb.Arms(4), model=tb.GP(likelihood=name))
    bandit.observe([0, 1, 2], [50, 40, 45], count=2000)
    assert bandit.best().arm == 0


def test_a_history_is_observed_and_drawn_with_its_counts():
    bandit, other = (tb.Bandit(LINE, model=tb.GP(likelihood="poisson")) for _ in range(2))
    bandit.observe([0.2, 0.8], [100, 20], count=[100, 10])
    other.observe(history := bandit.history(), history.reward)
    torch.testing.assert_close(other.predict(QUERY), bandit.predict(QUERY))
    assert tb.plot.progress(other).collections[0].get_offsets()[:, 1].tolist() == [1, 2]
