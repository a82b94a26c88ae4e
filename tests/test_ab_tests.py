"""Revenue tests, the interval for the lift, its plot, and saved tests."""

import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import torchbandit as tb
from benchmarks.stopping import LIFTS, NULLS, Shop, fixed_horizon, revenue_tests
from torchbandit.identify import StoppingRule, evidence

FIXTURE = Path(__file__).parent / "data" / "ab-test-1.json"


def visits(count, rates=(0.04, 0.048), seed=0):
    random = np.random.default_rng(seed)
    arm = random.integers(len(rates), size=count)
    orders = (50 * random.lognormal(0, 0.8, count)).clip(max=1000)
    revenue = orders * (random.random(count) < np.array(rates)[arm])
    return pd.DataFrame({"variant": np.array(list("ABC"))[arm], "revenue": revenue})


def revenue_test(count=20_000, rates=(0.04, 0.048), **settings):
    test, log = (
        tb.ABTest(list("ABC"[: len(rates)]), bounds=(0, 1000), **settings),
        visits(count, rates),
    )
    test.tell(log.variant, log.revenue)
    return test


def conversion_test():
    test = tb.ABTest()
    test.observe("A", 300, 20_000)
    test.observe("B", 900, 20_000)
    return test


@pytest.mark.parametrize("cap", ["1,000", "5,000"])
@pytest.mark.parametrize("through", ["rate", "orders"])
def test_a_lift_in_revenue_needs_under_four_times_the_visitors_of_a_z_test(cap, through):
    case = LIFTS[f"4% buy, σ 0.8, cap {cap}, lift in {through}"]
    result = revenue_tests(case, 40, adaptive=False, growth=0.1)
    assert not result.wrong.any()
    assert result.pulls.mean() < 4 * fixed_horizon(case)


def test_the_benchmarks_z_test_has_the_power_that_it_claims():
    case, random = LIFTS["5% buy, σ 0.5, cap 1,000, lift in orders"], np.random.default_rng(0)
    size, found = round(fixed_horizon(case) / 2), 0
    for _ in range(400):
        orders = [
            shop.orders(case.cap, random.random(random.binomial(size, shop.rate)))
            for shop in case.shops
        ]
        mean, square = (np.array([(own**k).sum() / size for own in orders]) for k in (1, 2))
        found += mean[1] - mean[0] > 1.96 * np.sqrt((square - mean**2).sum() / size)
    assert found / 400 == pytest.approx(0.8, abs=0.06)
    rare = Shop(rare=0.01)
    orders = rare.orders(200, (np.arange(10**5) + 0.5) / 10**5)
    assert 0.05 * orders.mean() == pytest.approx(rare.moment(200, 1), rel=1e-4)


@pytest.mark.parametrize("name", list(NULLS)[2:])
@pytest.mark.parametrize("adaptive", [True, False])
def test_the_error_holds_under_rare_large_orders(name, adaptive):
    result = revenue_tests(NULLS[name]._replace(most_pulls=60_000), 200, adaptive, growth=0.2)
    assert result.wrong.mean() <= 0.05


def test_every_way_to_give_revenue_agrees():
    log = visits(600, (0.2, 0.4))
    single, lists, batches, columns = (tb.ABTest(bounds=(-50, 1000)) for _ in range(4))
    for name, value in log.itertuples(index=False):
        single.tell(name, value)
    for name, rows in log.groupby("variant"):
        lists.tell(name, torch.tensor(rows.revenue.to_numpy(), requires_grad=True))
        for day in np.array_split(rows.revenue.to_numpy(), 7):
            batches.observe(name, day[day > 0], visitors=len(day))
    columns.tell(log.variant, log.revenue)
    by_variant = log.groupby("variant").revenue
    for test in (single, lists, batches, columns):
        assert test.visitors == by_variant.size().to_dict()
        assert test.conversions == by_variant.agg(np.count_nonzero).to_dict()
        assert test.means == pytest.approx(by_variant.mean().to_dict())
        assert test.lift() == pytest.approx(single.lift())


def test_a_revenue_test_and_a_bandit_stop_together():
    log, rule = visits(1200, (0.3, 0.8)), StoppingRule(bounds=(0, 1000))
    test, bandit, stops = tb.ABTest(bounds=(0, 1000)), tb.Bandit(tb.Arms(["A", "B"])), []
    for _, day in log.groupby(log.index // 100):
        test.tell(day.variant, day.revenue)
        bandit.observe(day.variant.tolist(), day.revenue.to_numpy())
        stops.append(test.done)
        assert rule.check(bandit).stop == test.done == (test.lift().low > 0)
    assert (stops[0], stops[-1]) == (False, True)


def test_a_revenue_test_visitor_by_visitor():
    means, random = {"A": 2, "B": 7, "C": 9}, np.random.default_rng(0)
    test = tb.ABTest(list(means), bounds=(0, 20))
    while not test.done:
        name = test.ask()
        test.tell(name, random.binomial(20, means[name] / 20))
    assert test.winner == "C"
    assert test.visitors["A"] < min(test.visitors["B"], test.visitors["C"])
    assert str(test).startswith("Stop and choose C. It has the highest value per visitor.")


def test_a_revenue_test_starts_even_and_calm():
    test = tb.ABTest(bounds=(0, 500), tolerance=0.1)
    assert test.shares == test.probability_best == pytest.approx({"A": 0.5, "B": 0.5})
    assert test.lift()[1:] == (-500, 500)
    for name in "AB":
        test.observe(name, [], 100)
    assert str(test).startswith("Keep going: there is no winner yet, and no visitor has converted")
    assert test.shares == {"A": 0.5, "B": 0.5}
    assert test.lift(relative=True)[1:] == (-1, math.inf)


def test_beliefs_about_revenue_match_the_normal_approximation():
    test, by_variant = revenue_test(), visits(20_000).groupby("variant").revenue
    lead, spread = by_variant.mean().diff().iloc[1], np.hypot(*by_variant.sem())
    assert test.probability_best["B"] == pytest.approx(stats.norm.cdf(lead / spread), abs=2e-3)
    loss = spread * stats.norm.pdf(lead / spread) + lead * stats.norm.cdf(lead / spread)
    assert test.expected_loss["A"] == pytest.approx(loss, rel=5e-3)


@pytest.mark.parametrize("bounds", [None, (0, 8), (1, 5)])
def test_the_lifts_interval_spans_the_means_that_a_plain_sum_of_bets_keeps(bounds):
    low, high = bounds or (0, 1)
    random, test = np.random.default_rng(0), tb.ABTest(error=0.1, bounds=bounds)
    units = [random.beta(2, 3, 150), random.beta(3, 3, 90)]
    units = units if bounds else [own.round() for own in units]
    for name, own in zip("AB", units, strict=True):
        test.tell(name, low + (high - low) * own)
    grid, tilts = np.linspace(0.01, 0.99, 1500), 2.0 ** np.arange(2, -16, -1)
    weights = evidence.bounded(torch.ones(2, 1), torch.zeros(2, 1, 2, 18), not bounds).weights

    def wealth(own, sign):
        stake = np.expm1(sign * tilts) / (1 + np.expm1(sign * tilts) * grid[:, None])
        return (1 + stake[..., None] * (own - grid[:, None, None])).prod(2)

    kept = wealth(units[0], -1) @ weights.numpy().T @ wealth(units[1], 1).T < 20
    kept &= wealth(units[0], 1) @ weights.numpy() @ wealth(units[1], -1).T < 20
    base, own = (low + (high - low) * grid[index] for index in kept.nonzero())
    for relative, lifts in ((False, own - base), (True, own / base - 1)):
        _, least, most = test.lift(relative=relative)
        assert least <= lifts.min() < least + 0.005 * (most - least)
        assert most >= lifts.max() > most - 0.005 * (most - least)


def test_the_interval_holds_the_true_lift_at_all_times():
    missed = 0
    for seed in range(12):
        test, log = tb.ABTest(bounds=(0, 1000)), visits(30_000, (0.2, 0.24), seed)
        for _, day in log.groupby(log.index // 3000):
            for name, rows in day.groupby("variant"):
                test.tell(name, rows.revenue)
        history = test.lift_history(relative=True)
        missed += not ((history.low < 0.2) & (history.high > 0.2)).all()
        assert history.high.iloc[-1] - history.low.iloc[-1] < 0.4
    assert missed <= 1


def test_lifts_turn_round_and_widen_with_more_variants():
    test = conversion_test()
    lift, ratio = test.lift(), test.lift(relative=True)
    assert (lift.estimate, ratio.estimate) == pytest.approx((0.03, 2))
    assert test.lift("A", "B") == pytest.approx((-0.03, -lift.high, -lift.low))
    assert 1 + test.lift(baseline="B", relative=True).high == pytest.approx(1 / (1 + ratio.low))
    assert f"Lift of B over A: +200.0% (95% interval {ratio.low:+.1%} to" in str(test)
    three = tb.ABTest(list("ABC"))
    three.observe("A", 300, 20_000)
    three.observe("B", 900, 20_000)
    assert three.lift("B").low < lift.low < lift.high < three.lift("B").high
    assert math.isnan(three.lift("C").estimate)


def test_the_history_stays_small_and_is_the_test_as_it_stood():
    test, log = revenue_test(), visits(20_000)
    history = test.lift_history()
    assert 64 <= len(history) <= 128
    assert np.diff(history.visitors).max() <= 20_000 / 32
    assert tuple(history.iloc[-1]) == pytest.approx(("B", 20_000, *test.lift()))
    row, earlier = history.iloc[30], tb.ABTest(bounds=(0, 1000))
    earlier.tell(log.variant[: row.visitors], log.revenue[: row.visitors])
    assert earlier.lift() == pytest.approx((row.estimate, row.low, row.high))
    single = tb.ABTest()
    for visitor in range(1000):
        single.tell("AB"[visitor % 2], 0)
    assert single.lift_history().visitors.tolist() == [*range(7, 1000, 8), 1000]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda test: test.tell("A", [5, 1000.5]), r"1000.5 is outside the bounds.*np.clip"),
        (lambda test: test.tell(["A"] * 999 + ["B"], [5] * 999 + [-1]), "outside the bounds"),
        (lambda test: test.tell("A", [5, math.nan]), "NaN"),
        (lambda test: test.tell(["A", "Z"], [5, 5]), "no variant named 'Z'"),
        (lambda test: test.tell(["A", "B"], [5]), "2 names for 1 visitors"),
        (lambda test: test.observe("A", 40, 1000), "each buyer's own value"),
        (lambda test: test.observe("A", [400, 500], [100, 100]), "each buyer's own value"),
        (lambda test: test.observe("A", [4, 5], 1), "at least the 2"),
        (lambda test: test.observe("A", [4], math.inf), "whole number"),
        (lambda test: test.lift(), "which variant"),
        (lambda test: test.lift("A"), "is the baseline"),
        (lambda _: tb.ABTest().tell("A", 59.9), "declare bounds="),
        (lambda _: tb.ABTest(bounds=(1, 5)).observe("A", [4], 2), "count as 0, which is outside"),
        (lambda _: tb.ABTest(bounds=(-1, 5)).lift(relative=True), "at least 0"),
        (lambda _: tb.ABTest(bounds=(0, 5), tolerance=5), "below 5"),
        (lambda _: tb.plot.lift(tb.ABTest()), "no visitors"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(act, message):
    test = revenue_test(300, (0.1, 0.1, 0.1))
    before = test.visitors, test.means
    with pytest.raises(ValueError, match=message):
        act(test)
    assert (test.visitors, test.means) == before


@pytest.mark.parametrize("make", [conversion_test, lambda: revenue_test(4000, (0.01, 0.9))])
def test_a_test_reads_the_same_under_any_numerical_settings(make):
    def readings():
        test = make()
        return str(test), test.expected_loss, test.shares, test.lift(), test.ask()

    expected = readings()
    with np.errstate(all="raise"), special.errstate(all="raise"), torch.device("meta"):
        assert readings() == expected
    assert "choose B" in expected[0]


def test_a_tally_of_tiny_rewards_when_numpy_raises_on_underflow():
    bandit = tb.Bandit(tb.Arms(2))
    bandit.observe([0, 0, 1], [1e-200, 3e-200, 1.0])
    with np.errstate(all="raise"):
        assert StoppingRule(bounds=(0, 1)).check(bandit) == (False, 1)


@pytest.mark.parametrize("relative", [False, True])
def test_the_plot_draws_each_lift_and_its_band(relative, tmp_path):
    test = revenue_test(2000, (0.2, 0.3, 0.4))
    with np.errstate(all="raise"):
        axes = tb.plot.lift(test, relative=relative, path=tmp_path / "lift.png")
    for name, line, band in zip("BC", axes.lines, axes.collections[::2], strict=False):
        lift, corners = test.lift(name, relative=relative), band.get_paths()[0].vertices
        assert line.get_xydata()[-1] == pytest.approx([2000, lift.estimate])
        assert np.unique(corners[corners[:, 0] == 2000, 1]) == pytest.approx(lift[1:])
        assert axes.get_ylim()[0] < lift.low < lift.high < axes.get_ylim()[1]
    assert [text.get_text() for text in axes.get_legend().texts] == ["B", "C"]
    assert (tmp_path / "lift.png").read_bytes().startswith(b"\x89PNG")
    plt.close("all")


@pytest.mark.parametrize("bounds", [None, (0, 3.3)])
def test_a_saved_test_goes_on_exactly(bounds, tmp_path):
    def play(test, seed):
        for value in np.random.default_rng(seed).random(150):
            test.tell(test.ask(), 3.3 * value if bounds else value < 0.3)

    test = tb.ABTest(["é", np.int64(2), ("x", 1.5)], np.float32(0.1), 0.01, 7, bounds=bounds)
    play(test, 0)
    test.save(tmp_path / "test.json")
    loaded = tb.ABTest.load(tmp_path / "test.json")
    for name, each in (("first", test), ("second", loaded)):
        play(each, 1)
        each.save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert (loaded.means, loaded.lift(2), loaded.rule) == (test.means, test.lift(2), test.rule)


def test_a_file_of_version_1_opens():
    test, fresh = (
        tb.ABTest.load(FIXTURE),
        tb.ABTest(["old", ("new", 2)], 0.1, 0.25, 3, bounds=(0, 200)),
    )
    fresh.observe("old", [20, 35.5, 200], 400)
    fresh.observe(("new", 2), [15, 60, 60, 80, 120.25], 500)
    fresh.ask()
    assert test.visitors == {"old": 400, ("new", 2): 500}
    assert test.means == pytest.approx({"old": 255.5 / 400, ("new", 2): 335.25 / 500})
    assert test.rule == fresh.rule
    assert test.lift() == pytest.approx(fresh.lift())
    assert [test.ask() for _ in range(20)] == [fresh.ask() for _ in range(20)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace("400.0", "401.0"), "checksum"),
        (lambda text: text.replace('"test"', '"best"'), "checksum"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer torchbandit"),
        (lambda text: json.dumps([1]), "not a saved A/B test"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    (tmp_path / "test.json").write_text(change(FIXTURE.read_text()))
    with pytest.raises(ValueError, match=message):
        tb.ABTest.load(tmp_path / "test.json")


def test_a_refused_save_leaves_the_old_file(tmp_path):
    conversion_test().save(tmp_path / "test.json")
    with pytest.raises(ValueError, match="saved as names"):
        tb.ABTest([int, float]).save(tmp_path / "test.json")
    assert tb.ABTest.load(tmp_path / "test.json").winner == "B"


def test_bounds_without_0_explain_that_the_other_visitors_count_as_0():
    test = tb.ABTest(["a", "b"], bounds=(1, 5))
    with pytest.raises(ValueError, match=r"other 8 of the 10 visitors count as 0.*visitors=2"):
        test.observe("a", [3, 4], visitors=10)
    test.observe("a", [3, 4], visitors=2)
