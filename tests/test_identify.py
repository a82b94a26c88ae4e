import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.integrate import quad

import torchbandit as tb
from benchmarks.stopping import CASES, bandit_tests, conversion_tests, posterior_threshold
from torchbandit.identify import (
    StoppingRule,
    Tally,
    evidence,
    expected_loss,
    probability_best,
    shares,
)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("minimise", [False, True])
@pytest.mark.parametrize("learn", [False, True])
def test_beliefs_about_two_arms_match_the_closed_form(minimise, learn, device):
    model = tb.GP(noise=None if learn else 1.0, learn=learn, warp=False, average=False)
    bandit = tb.Bandit(tb.Arms(["A", "B"]), model=model, minimize=minimise, device=device)
    scale = 100 if learn else 1
    bandit.observe(["A", "B"] * 3, scale * np.array([0.0, 1.2, 1.0, 0.1, -0.4, 0.8]))
    mean, std = (part.cpu() for part in bandit.predict())
    lead, spread = float(mean[1] - mean[0]) * (-1 if minimise else 1), float(std.norm())
    chance, z = probability_best(bandit, 40_000), lead / spread
    assert chance.sum().item() == pytest.approx(1)
    assert chance[1].item() == pytest.approx(stats.norm.cdf(z), abs=0.01)
    loss = spread * stats.norm.pdf(z) + lead * stats.norm.cdf(z)
    np.testing.assert_allclose(expected_loss(bandit, 40_000).cpu(), [loss, loss - lead], rtol=0.04)


def test_beliefs_count_the_doubt_about_the_noise():
    def chance(average):
        bandit = tb.Bandit(tb.Arms(["A", "B"]), model=tb.GP(average=average))
        bandit.observe(["A", "B"] * 2, [0.0, 1.0, 0.6, 1.5])
        return probability_best(bandit, 40_000)[1]

    assert 0.5 < chance(average=True) < chance(average=False) - 0.01


def test_beliefs_in_a_batch_leave_later_actions_alone():
    first, second = (tb.Bandit(tb.Arms(3), tb.Thompson(), problems=2) for _ in range(2))
    for bandit in (first, second):
        bandit.observe([0, 1, 2] * 2, [[5, 0, 0, 5.1, 0.1, 0], [0, 0, 5, 0.1, 0, 5.1]])
    assert probability_best(first).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert torch.equal(first.ask().arm, second.ask().arm)


def test_a_tally_counts_only_the_rewards_that_came(device):
    bandit = tb.Bandit(tb.Arms(3), problems=2, device=device)
    bandit.observe([0, 0, 2, 0], [[1e9 + 1, 1e9 + 3, 7, np.nan], [1, 0, 1, 1]])
    bandit.ask()
    tally = Tally.of(bandit)
    assert tally.count.tolist() == [[2, 0, 1], [3, 0, 1]]
    np.testing.assert_allclose(tally.mean.cpu(), [[1e9 + 2, 0, 7], [2 / 3, 0, 1]], rtol=1e-15)
    np.testing.assert_allclose(tally.scatter.cpu(), [[2, 0, 0], [2 / 3, 0, 0]])
    assert (tally.binary, tally.bounds) == (False, None)


def test_the_mixture_has_expectation_one_at_the_true_rates():
    ones = torch.cartesian_prod(torch.arange(31.0), torch.arange(21.0)).double()
    count = doubles(30, 20)[:, None].expand(2, len(ones))
    mixture = evidence.bounded(count, evidence.log_payoff_of_ones(ones.T), binary=True)
    wealth = mixture.log(doubles(0.1)[None], doubles(0.15)[None]).exp()[:, 0]
    chance = stats.binom.pmf(ones, [30, 20], [0.1, 0.15]).prod(1)
    assert wealth.numpy() @ chance == pytest.approx(1)


def test_the_mixture_has_expectation_one_for_skewed_rewards():
    values, chances = doubles(0, 0.03, 1), doubles([0.9, 0.09, 0.01], [0.5, 0.2, 0.3])
    outcomes = torch.cartesian_prod(*[torch.arange(3)] * 6)
    arm = torch.tensor([0, 0, 0, 0, 1, 1])
    cells = (arm * len(outcomes) + torch.arange(len(outcomes))[:, None]).flatten()
    payoff = evidence.log_payoff(values[outcomes].flatten(), cells, 2 * len(outcomes))
    count = doubles(4, 2)[:, None].expand(2, len(outcomes))
    mixture = evidence.bounded(count, payoff.unflatten(0, (2, -1)), binary=False)
    wealth = mixture.log(*(chances @ values).view(2, 1, 1)).exp()[:, 0]
    assert wealth @ chances[arm, outcomes].prod(1) == pytest.approx(1)


@pytest.mark.parametrize("direction", [1, -1, None])
def test_each_gaussian_tilt_has_expectation_one(direction):
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    means, count = torch.tensor(5 + 3 * nodes / 2**0.5), torch.full((120,), 2.0).double()
    values = evidence.gaussian(count, means, 1.5 * count, direction)(2.5 * count[:, None]).exp()
    np.testing.assert_allclose(weights @ values[:, 0].numpy() / weights.sum(), 1)


def test_the_bound_on_the_noise_holds_at_all_times_and_closes_in():
    scatter = torch.tensor(np.random.default_rng(0).normal(0, 3, (500, 400)) ** 2).cumsum(1)
    bound = evidence.largest_std(torch.arange(2.0, 402).double().expand(500, -1), scatter, 0.1)
    assert 0 < (bound < 3).any(1).double().mean() < 0.1
    assert bound[:, -1].median() < 3.6


@pytest.mark.parametrize(("first", "visitors"), [(200, (10_000, 10_000)), (3, (40, 100_000))])
def test_the_rule_stops_just_where_a_fine_grid_of_null_rates_says(first, visitors):
    def least(second):
        payoff = evidence.log_payoff_of_ones(doubles(second, first)[:, None])
        mixture = evidence.bounded(doubles(*visitors[::-1])[:, None], payoff, binary=True)
        grid = torch.linspace(0, 0.5, 20_001, dtype=torch.float64)[None]
        return mixture.log(grid, grid + 0.001).min()

    seconds = np.arange(first * visitors[1] // visitors[0], visitors[1] // 2, visitors[1] // 2000)
    tally = Tally.of_counts(np.c_[0 * seconds + first, seconds], [visitors] * len(seconds))
    stop = StoppingRule(0.05, 0.001).check(tally).stop
    edge = int(stop.long().argmax())
    assert stop[edge:].all()
    assert least(seconds[edge - 1]) < math.log(20) <= least(seconds[edge])


@pytest.mark.parametrize("name", ["50% twice, to 1M pulls", "2% and 2.201%, tolerance 0.2"])
@pytest.mark.parametrize("adaptive", [True, False])
def test_the_error_holds_under_constant_checking_in_the_hardest_cases(name, adaptive):
    result = conversion_tests(CASES[name], 2000, adaptive, growth=0.1)
    assert 0 < result.wrong.mean() <= 0.05
    assert result.stopped.all() or not CASES[name].tolerance


def test_the_same_simulation_catches_a_posterior_threshold():
    case = CASES["2% and 2.02%, to 1M pulls"]
    assert conversion_tests(case, 500, False, 0.1, posterior_threshold).wrong.mean() > 0.15


def test_top_two_shares_need_fewer_pulls_on_ten_arms():
    top_two, even = (conversion_tests(CASES["10 from 5% to 14%"], 100, way, 0.1) for way in (1, 0))
    assert top_two.stopped.all()
    assert top_two.wrong.mean() <= 0.05
    assert top_two.pulls.mean() < 0.6 * even.pulls.mean()


def test_top_two_thompson_needs_fewer_pulls_on_ten_arms():
    means, rule = np.linspace(0, 4.5, 10).tolist(), StoppingRule(noise=1.0)
    top_two, even = (
        bandit_tests(means, policy, rule, 12, 25) for policy in (tb.TopTwoThompson(), tb.Random())
    )
    assert top_two.stopped.all()
    assert not top_two.wrong.any()
    assert top_two.pulls.mean() < 0.7 * even.pulls.mean()


def ever_stops(rule, rewards):
    """On which arm each test of rewards [tests, n, arms] first stops, or -1."""
    count = torch.arange(1.0, rewards.shape[1] + 1).double()[:, None].expand(rewards.shape)
    mean = torch.tensor(rewards).cumsum(1) / count
    scatter = torch.tensor(rewards**2).cumsum(1) - count * mean**2
    parts = [part[:, 1::5].flatten(0, 1) for part in (count, mean, scatter)]
    tally = Tally(*parts)
    if rule.bounds:
        unit = torch.tensor((rewards - rule.bounds[0]) / np.ptp(rule.bounds)).flatten()
        each = evidence.log_payoff(unit, torch.arange(len(unit)), len(unit))
        payoff = each.unflatten(0, rewards.shape).cumsum(1)[:, 1::5].flatten(0, 1)
        tally = tally._replace(bounds=rule.bounds, log_payoff=payoff)
    verdict = rule.check(tally)
    stop, arm = (part.view(len(rewards), -1) for part in verdict)
    stopped, when = stop.max(1, keepdim=True)
    return arm.gather(1, when).where(stopped, -1).squeeze(1).numpy()


@pytest.mark.parametrize("noise", [None, 5.0])
def test_gaussian_arms_of_unequal_noise(noise):
    rewards = np.random.default_rng(0).normal(0, [5, 1], (200, 500, 2))
    rule = StoppingRule(0.1, noise=noise, rewards="gaussian")
    assert (ever_stops(rule, rewards) >= 0).mean() <= 0.1
    assert (ever_stops(rule, rewards[:20] + np.array([0, 3])) == 1).all()


def test_bounds_keep_the_error_under_a_rare_disaster():
    risky = np.where(np.random.default_rng(0).random((50, 1500)) < 0.95, 1.0, -100.0)
    rewards = np.stack([risky, np.full_like(risky, 0.5)], -1)
    assert (ever_stops(StoppingRule(bounds=(-100, 1)), rewards) == 1).all()
    assert not (ever_stops(StoppingRule(rewards="gaussian"), rewards) == 0).any()


@pytest.mark.parametrize(
    "rule", [StoppingRule(rewards="gaussian"), StoppingRule(noise=1), StoppingRule(bounds=(0, 1))]
)
def test_a_bandit_stops_in_its_own_direction_once_every_arm_is_known(rule, device):
    bandit = tb.Bandit(tb.Space(a=tb.Int(1, 3)), minimize=True, device=device)
    assert not rule.check(bandit).stop
    jitter = np.random.default_rng(0).uniform(0, 0.1, 200)
    bandit.observe([[1], [2]] * 100, [0.9, 0.0] * 100 + jitter)
    assert rule.check(bandit) == (False, 1)
    bandit.observe([[3]] * 100, 0.9 + jitter[:100])
    assert rule.check(bandit) == (True, 1)


def test_each_problem_of_a_batch_gets_its_own_verdict(device):
    bandit = tb.Bandit(tb.Arms(2), problems=3, device=device)
    noise = np.random.default_rng(0).normal(size=80)
    bandit.observe([0, 1] * 40, noise + np.tile([[9, 0], [0, 0], [0, 9]], 40))
    stop, arm = StoppingRule(rewards="gaussian").check(bandit)
    assert stop.tolist() == [True, False, True]
    assert arm[[0, 2]].tolist() == [0, 1]


def test_noiseless_arms_need_one_pull_each():
    bandit = tb.Bandit(tb.Arms(3))
    bandit.observe([0, 1, 2], [0.3, 0.31, 0.2])
    assert StoppingRule(noise=0).check(bandit) == (True, 1)
    assert not StoppingRule(rewards="gaussian").check(bandit).stop


def test_an_ab_test_in_bulk():
    test = tb.ABTest(["old", "new"])
    test.observe("old", conversions=120, visitors=6000)
    test.observe("new", conversions=150, visitors=6000)
    assert (test.done, test.winner) == (False, None)
    assert str(test).startswith("Keep going: there is no winner yet. new looks best")
    test.observe("old", 240, 12_000)
    test.observe("new", np.int64(330), 12_000.0)
    assert pickle.loads(pickle.dumps(test)).winner == "new"
    assert str(test).startswith("Stop and choose new.")
    assert "new: 480 of 18,000 converted (2.67%)" in str(test)


@pytest.mark.parametrize(
    "counts", [[(120, 6000), (150, 6000), (1, 30)], [(0, 0), (0, 5), (20_000, 10**6)]]
)
def test_an_ab_tests_beliefs_match_quadrature(counts):
    test = tb.ABTest(list("ABC"))
    for name, own in zip("ABC", counts, strict=True):
        test.observe(name, *own)
    betas = [stats.beta(1 + ones, 1 + seen - ones) for ones, seen in counts]
    draws = np.stack([beta.rvs(400_000, random_state=seed) for seed, beta in enumerate(betas)])
    chance = quad(lambda u: np.prod([beta.cdf(betas[2].ppf(u)) for beta in betas[:2]]), 0, 1)[0]
    assert test.probability_best["C"] == pytest.approx(chance, abs=2e-4)
    losses = (draws.max(0) - draws).mean(1)
    np.testing.assert_allclose(list(test.expected_loss.values()), losses, rtol=0.02)


def test_an_ab_test_visitor_by_visitor():
    rates, random = {"A": 0.1, "B": 0.5, "C": 0.7}, np.random.default_rng(0)
    test = tb.ABTest(list(rates))
    while not test.done:
        name = test.ask()
        test.tell(name, random.random() < rates[name])
    assert test.winner == "C"
    assert test.visitors["A"] < min(test.visitors["B"], test.visitors["C"])


def test_equal_variants_end_only_with_a_tolerance():
    for tolerance in (0, 0.002):
        test = tb.ABTest(tolerance=tolerance)
        for name in "AB":
            test.observe(name, 20_000, 1_000_000)
        assert test.done == bool(tolerance)
    assert "more than 0.2 percentage points" in str(test)
    np.testing.assert_allclose(shares(Tally.of_counts([10, 10], [500, 500])), 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("C", 1, 2), "no variant named"),
        (("A", 3, 2), "3 conversions of 2"),
        (("A", 0.02, 100), "whole numbers"),
        (("A", -1, 2), "whole numbers"),
        (("A", 1, math.inf), "whole numbers"),
        (("A", math.nan, 1), "whole numbers"),
    ],
)
def test_bad_counts_are_refused_and_change_nothing(arguments, message):
    test = tb.ABTest()
    with pytest.raises(ValueError, match=message):
        test.observe(*arguments)
    assert test.visitors == test.conversions == {"A": 0, "B": 0}


def told(*rewards):
    bandit = tb.Bandit(tb.Arms(2))
    bandit.observe([0] * len(rewards), rewards)
    return bandit


@pytest.mark.parametrize("rewards", [(0.0, 0.0), (0.0, 1.0), (0.3, 2.5)])
def test_the_kind_of_rewards_is_asked_for_and_never_guessed(rewards):
    for data in (told(*rewards), Tally.of(told(*rewards)), tb.Bandit(tb.Arms(2))):
        with pytest.raises(ValueError, match=r'(?s)"binary".*bounds=.*noise=.*"gaussian"'):
            StoppingRule(tolerance=0.1).check(data)


def test_rewards_declared_binary_are_judged_as_their_counts(device):
    ones = np.arange(20, 60, 4)
    bandit = tb.Bandit(tb.Arms(2), problems=len(ones), device=device)
    rewards = np.arange(100) < np.stack([0 * ones + 20, ones], 1)[..., None]
    bandit.observe([0] * 100 + [1] * 100, rewards.reshape(-1, 200).astype(float))
    expected = StoppingRule().check(Tally.of_counts(rewards.sum(2), [[100, 100]] * len(ones))).stop
    assert 0 < expected.sum() < len(ones)
    assert StoppingRule(rewards="binary").check(bandit).stop.tolist() == expected.tolist()


@pytest.mark.parametrize("minimise", [False, True])
def test_bounds_gain_from_a_small_variance(minimise, device):
    steady = np.random.default_rng(0).normal([0.48, 0.52], 0.01, (200, 2))
    coins = np.arange(200)[:, None] < [96, 104]
    bandit = tb.Bandit(tb.Arms(2), problems=2, minimize=minimise, device=device)
    bandit.observe([0, 1] * 200, 10 * np.stack([steady.ravel(), coins.ravel()]) - 3)
    stop, arm = StoppingRule(bounds=(-3, 7)).check(bandit)
    assert stop.tolist() == [True, False]
    assert arm.tolist() == [1 - minimise] * 2


def test_zeros_end_a_test_only_once_they_rule_out_a_rare_reward():
    rule = StoppingRule(tolerance=0.1, bounds=(0, 100))
    for pulls, stops in ((2900, False), (6000, True)):
        # With 2,900 pulls, an arm of mean 0.1 pays nothing 5.5% of the time.
        test = tb.ABTest(tolerance=0.1, bounds=(0, 100))
        test.tell(["A", "B"] * pulls, np.zeros(2 * pulls))
        assert test.done == stops
    assert not rule.check(told(*[0.0] * 50)).stop


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tb.ABTest(["A"]), "2 to"),
        (lambda: tb.ABTest(["A", "A"]), "different"),
        (lambda: tb.ABTest(error=5), "probability"),
        (lambda: tb.ABTest(tolerance=2), "below 1"),
        (lambda: StoppingRule(noise=1, bounds=(0, 1)), "not both"),
        (lambda: StoppingRule().check(tb.Bandit(tb.Box(0, 1))), "finite set"),
        (lambda: probability_best(tb.Bandit(tb.Box(0, 1))), "finite set"),
        (lambda: StoppingRule().check(tb.Bandit(tb.Arms(2), model=tb.GP(forgetting=0.1))), "drift"),
        (lambda: StoppingRule(bounds=(1, 5)).check(told(7.0)), "outside the bounds"),
        (lambda: StoppingRule(bounds=500), "two finite numbers"),
        (lambda: StoppingRule(bounds=(0, math.inf)), "two finite numbers"),
        (lambda: StoppingRule(rewards="revenue"), '"binary" or "gaussian"'),
        (lambda: StoppingRule(rewards="binary", noise=1), "not both"),
        (lambda: StoppingRule(rewards="gaussian", bounds=(0, 1)), "not both"),
        (lambda: StoppingRule(rewards="binary").check(told(0, 1, 0.5)), "0 or 1, but one is 0.5"),
        (lambda: StoppingRule(rewards="binary").check(told(0, 2)), "0 or 1, but one is 2"),
        (lambda: StoppingRule(rewards="gaussian").check(Tally.of_counts([1], [2])), "0 or 1"),
        (lambda: StoppingRule(bounds=(1, 5)).check(Tally.of_counts([1], [2])), "0 or 1"),
        (lambda: StoppingRule(bounds=(0, 5)).check(Tally.of(told(1), (0, 9))), "not made for"),
        (lambda: StoppingRule(noise=0.1).check(told(0.5, 0.4, 100)), "contradicts noise=0.1"),
        (lambda: StoppingRule(noise=0).check(told(0.5, 0.501)), "contradicts noise=0"),
        (lambda: shares(Tally.of(told(0, 1))), "of_counts"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_ab_test_takes_columns_and_group_numbers():
    test = tb.ABTest(np.array([0, 1]))
    test.observe(1, conversions=[20, 30], visitors=np.array([1000, 1000]))
    assert "no visitors yet for 0" in test.summary()
    assert "best" not in test.summary()
    test.tell(0, np.arange(2000) < 200)
    test.tell(0, [])
    assert (test.conversions, test.visitors) == ({0: 200, 1: 50}, {0: 2000, 1: 2000})
    assert (test.done, test.winner) == (True, 0)
    with pytest.raises(ValueError, match="equal length"):
        test.observe(0, [1, 2], 100)


@pytest.mark.parametrize("ask", [StoppingRule().check, tb.identify.probability_best])
def test_an_ab_test_is_not_a_bandit(ask):
    with pytest.raises(TypeError, match="not ABTest"):
        ask(tb.ABTest())


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.cuda.is_built(),
    reason="needs a CUDA build of torch and no GPU",
)
@pytest.mark.parametrize(
    "kind", [{"rewards": "binary"}, {"rewards": "gaussian"}, {"bounds": (0, 1)}, {"noise": 0.5}]
)
def test_each_kind_of_rewards_on_a_simulated_gpu(kind):
    pytest.importorskip("triton")
    from tests.simulated_cuda import CUDA, simulated_cuda

    rewards = np.random.default_rng(0).random((2, 160)) < np.tile([[0.1, 0.9], [0.5, 0.5]], 80)
    with simulated_cuda():
        bandit = tb.Bandit(tb.Arms(2), problems=2, device=CUDA)
        bandit.observe([0, 1] * 80, rewards.astype(float))
        stop = StoppingRule(**kind).check(bandit).stop
        assert stop.is_cuda
        assert stop.tolist() == [True, False]
