"""The models, scores and searches behind constraints and several objectives."""

import moocore
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import norm

import torchbandit as tb
from tests.dense import kernel_pair, posterior
from torchbandit.ops.climb import Region
from torchbandit.outcomes.pareto import free_box, non_dominated
from torchbandit.score import Score

SQUARE = tb.Box([0, 0], [1, 1])
LIMITED = {"gain": tb.Maximize(), "load": tb.AtMost(0.3), "grade": tb.AtLeast(-0.5)}
QUIET = {"progress": False, "device": "cpu"}


def known(policy=None, goals=LIMITED, seed=0):
    """A bandit whose model is fixed, and each outcome's mean and std in NumPy."""
    random, (module, kernel) = np.random.default_rng(seed), kernel_pair("matern52", [0.5, 0.7], 1)
    x = random.random((12, 2))
    waves = {name: np.sin(x @ random.normal(0, 2, 2) + random.normal()) for name in goals}
    waves = {name: wave - wave.mean() for name, wave in waves.items()}
    bandit = tb.Bandit(SQUARE, policy, tb.GP(module, noise=1e-3, learn=False), outcomes=goals)
    bandit.observe(x, waves)

    def moments(name, points):
        mean, covariance = posterior(kernel, x, waves[name], 1e-3, np.atleast_2d(points))
        return mean, covariance.diagonal() ** 0.5

    return bandit, moments, x


def test_a_learned_objective_is_modelled_as_it_would_be_alone():
    random = np.random.default_rng(0)
    x, points = random.random((15, 2)), random.random((5, 2))
    values = {"gain": np.sin(4 * x[:, 0]), "cost": 100 * x.sum(1) ** 2, "load": x[:, 1]}
    goals = {"gain": tb.Maximize(), "load": tb.AtMost(0.5), "cost": tb.Minimize()}
    together = tb.Bandit(SQUARE, outcomes=goals)
    together.observe(x, values)
    for name, lower in (("gain", False), ("cost", True)):
        alone = tb.Bandit(SQUARE, minimize=lower)
        alone.observe(x, values[name])
        for ours, theirs in zip(together.predict(points)[name], alone.predict(points), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_expected_improvement_is_multiplied_by_the_chance_of_feasibility():
    bandit, moments, x = known(tb.ExpectedImprovement())
    points = np.random.default_rng(1).random((20, 2))
    feasible = (moments("load", x)[0] <= 0.3) & (moments("grade", x)[0] >= -0.5)
    (mean, std), load, grade = (moments(name, points) for name in LIMITED)
    z = (mean - moments("gain", x)[0][feasible].max()) / std
    chance = norm.cdf(0.3, *load) * norm.sf(-0.5, *grade)
    expected = std * (norm.pdf(z) + z * norm.cdf(z)) * chance
    np.testing.assert_allclose(bandit.score(points).exp(), expected, rtol=1e-6, atol=1e-14)


@pytest.mark.parametrize("seed", range(4))
def test_the_climb_along_limits_ends_where_slsqp_does(seed):
    bandit, moments, x = known(seed=seed)
    starts = torch.tensor(x[None, :6])
    ours = bandit.posterior()
    region = Region.of(torch.ones(2, dtype=torch.float64), ours.step_scale)
    ends, values = ours.bound(1.0, -1.0).ascend(starts, region, 15)
    end = ends[0, values.argmax()].numpy()

    def slack(point):
        load, grade = moments("load", point), moments("grade", point)
        return np.r_[0.3 - load[0] - load[1], grade[0] - grade[1] + 0.5]

    def loss(point):
        return -sum(moments("gain", point))[0]

    limits = {"type": "ineq", "fun": slack}
    polished = minimize(loss, end, method="SLSQP", bounds=[(0, 1)] * 2, constraints=limits)
    assert slack(end).min() > -1e-6
    assert loss(end) < polished.fun + 1e-3


@pytest.mark.parametrize("goals", [LIMITED, LIMITED | {"cost": tb.Minimize()}], ids=["one", "two"])
def test_a_merit_has_the_gradient_that_autograd_finds(goals):
    score = known(goals=goals)[0].posterior().bound(1.5, -0.5)
    points = torch.rand(1, 40, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for ours, theirs in zip(
        score.with_gradient(points), Score(score).with_gradient(points), strict=True
    ):
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-8)


@given(st.integers(0, 1000), st.integers(2, 4))
def test_fronts_and_free_boxes_agree_with_moocore(seed, objectives):
    random = np.random.default_rng(seed)
    gains, new = random.integers(1, 7, (9, objectives)) / 1, 7 * random.random((8, objectives))
    front = non_dominated(torch.tensor(gains), torch.ones(9, dtype=torch.bool)).numpy()
    assert (front == moocore.is_nondominated(gains, maximise=True, keep_weakly=True)).all()

    def volume(points):
        return moocore.hypervolume(points, ref=np.zeros(objectives), maximise=True)

    added = np.array([volume(np.vstack([gains, point])) - volume(gains) for point in new])
    origin = torch.zeros(1, objectives, 1, dtype=torch.float64)
    sides = free_box(torch.tensor(new.T[None]), torch.tensor(gains[front].T[None]), origin)[0]
    assert ((sides.amin(0) > 0).numpy() == (added > 1e-9)).all()
    assert (sides.relu().prod(0).numpy() <= added + 1e-9).all()


def disc(x):
    """A fiftieth of the square is feasible, far from the middle and from the highest gain."""
    return {"gain": x.sum(-1), "load": (x - torch.tensor([0.15, 0.2])).norm(dim=-1).square()}


@pytest.mark.parametrize(
    "policy", [tb.UCB(), tb.Thompson(), tb.FindBest(), tb.ExpectedImprovement()], ids=repr
)
def test_a_policy_finds_a_small_feasible_region_and_its_best_point(policy):
    goals = {"gain": tb.Maximize(), "load": tb.AtMost(0.08**2)}
    env = tb.Env(disc, SQUARE, optimum=0.35 + 0.08 * 2**0.5, outcomes=goals)
    run = tb.simulate(env, policy, 6, 30, **QUIET)
    assert run.violations[:, :5].all()
    assert run.recommended_regret.abs().max() < 0.01


@pytest.mark.parametrize("policy", [tb.UCB(), tb.FindBest()], ids=repr)
def test_a_constraint_that_nearly_holds_in_the_middle_does_not_keep_the_search_there(policy):
    def f(x):
        hills = (-30 * (x - 0.5).square().sum(-1)).exp(), (-30 * (x - 0.95).square().sum(-1)).exp()
        return {"gain": -(x - 0.5).square().sum(-1), "grade": 0.8 * hills[0] + 1.5 * hills[1]}

    env = tb.Env(f, SQUARE, outcomes={"gain": tb.Maximize(), "grade": tb.AtLeast(1)})
    assert tb.simulate(env, policy, 6, 45, **QUIET).feasible.any(1).all()


def test_pending_trials_spread_out_while_nothing_is_feasible():
    bandit = tb.Bandit(SQUARE, outcomes={"gain": tb.Maximize(), "load": tb.AtMost(0.08**2)})
    x = 0.4 + 0.4 * torch.rand(
        6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    bandit.observe(x, disc(x))
    assert torch.pdist(torch.stack([trial.x for trial in bandit.ask(4)])).min() > 0.05


@pytest.mark.parametrize("heat", [None, 0.0, 75.0])
def test_a_constraint_that_is_barely_known_is_not_taken_to_hold_far_away(heat):
    goals = {"yield": tb.Maximize(), "heat": tb.AtMost(80)}
    bandit = tb.Bandit(tb.Arms([[0.0], [0.5], [1.0]]), outcomes=goals)
    bandit.observe([0, 2], {"yield": [1.0, 5.0], "heat": [heat, None]})
    assert bandit.best(available=[2]).probability < 0.8


def test_under_noise_the_best_is_feasible_as_often_as_it_says():
    goals = {"gain": tb.Maximize(), "load": tb.AtMost(1)}
    env = tb.Env(lambda x: {"gain": x.sum(-1), "load": x[..., 0] + x[..., 1] ** 2}, SQUARE, 0.1,
                 optimum=1.25, outcomes=goals)  # fmt: skip
    run = tb.simulate(env, tb.UCB(), 64, 25, **QUIET)
    assert (run.recommended_values["load"] <= 1).double().mean() >= 0.9
    assert run.recommended_regret.median() < 0.15


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson(), tb.FindBest()], ids=repr)
def test_a_policy_fills_a_front_that_a_limit_cuts_short(policy):
    def f(x):
        a, b = x.unbind(-1)
        return {"one": a, "two": 1 - a**2 - (b - 0.8) ** 2, "load": a + b}

    goals = {"one": tb.Maximize(0), "two": tb.Maximize(0), "load": tb.AtMost(1.6)}
    a = np.linspace(0, 1, 10_001)
    most = np.trapezoid((1 - a**2 - np.maximum(a - 0.8, 0) ** 2).clip(0), a)
    run = tb.simulate(tb.Env(f, SQUARE, outcomes=goals), policy, 4, 35, **QUIET)
    assert 0.95 * most < run.hypervolume[:, -1].min() < most


@pytest.mark.parametrize("policy", [tb.FindBest(), tb.Thompson()], ids=repr)
@pytest.mark.parametrize("goals", [LIMITED, LIMITED | {"cost": tb.Minimize()}], ids=["one", "two"])
def test_a_problem_plays_the_same_in_any_batch(policy, goals):
    env = tb.envs.GPOutcomes(SQUARE, goals, noise=0.1)
    few, more = (tb.simulate(env, policy, count, 12, **QUIET).actions for count in (2, 3))
    torch.testing.assert_close(few, more[:2], rtol=0, atol=1e-6)


def test_a_failure_elsewhere_does_not_spoil_the_climb_along_a_limit():
    bandit = tb.Bandit(SQUARE, outcomes={"gain": tb.Maximize(), "load": tb.AtMost(1)})
    bandit.observe([[0.0, 0.0]], {"gain": [np.nan], "load": [np.nan]})
    for _ in range(25):
        a, b = (trial := bandit.ask()).x.tolist()
        bandit.tell(trial, {"gain": a + b, "load": a + b**2})
    assert bandit.history().query("load <= 1").gain.max() > 1.249


def test_a_slight_noise_is_interpolated_and_a_real_one_is_not():
    random = np.random.default_rng(0)
    x = random.random((2, 40, 1))
    bandit = tb.Bandit(tb.Box([0], [1]), problems=2)
    bandit.observe(x, np.sin(3 * x[..., 0]) + random.normal(0, [[0.002], [0.1]], (2, 40)))
    fitted = bandit.posterior()
    exact, at = fitted.interpolating(), fitted.rows.x
    left = exact(at).std.mean(1) / fitted(at).std.mean(1)
    assert left[0] < 0.2
    assert left[1] == pytest.approx(1)


def test_a_front_in_plain_view_does_not_hide_a_better_one():
    def f(x):
        well = (-15 * (x - torch.tensor([0.95, 0.05])).square().sum(-1)).exp()
        a, b = x.unbind(-1)
        return {"one": b + 2 * a**2 - 3 * well, "two": (1 - b) ** 2 + a - 3 * well}

    env = tb.Env(f, SQUARE, outcomes={"one": tb.Minimize(), "two": tb.Minimize()})
    run = tb.simulate(env, tb.FindBest(), 12, 35, **QUIET)
    # Without the rounds that look elsewhere, half of the runs find it.
    assert (run.values["one"].amin(1) < -0.5).all()


def test_a_trial_with_no_objective_is_done_and_such_a_place_is_left():
    bandit = tb.Bandit(tb.Box([0], [1]), outcomes={"gain": tb.Maximize(), "load": tb.AtMost(2)})
    for _ in range(40):
        x = float((trial := bandit.ask()).x)
        bandit.tell(trial, {"load": x} | ({"gain": x} if x < 0.7 else {}))
    history = bandit.history()
    assert set(history.state) == {"done"}
    assert history.gain[20:].notna().mean() > 0.5
    assert float(bandit.predict([0.95])["load"].mean) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("kind", ["flags", "amounts", "multiplied"])
def test_skewed_readings_of_a_constraint_do_not_flatter_it(kind):
    random = np.random.default_rng(0)
    x = random.random((16, 80, 1))
    mean = 0.02 + 0.4 * x[..., 0]
    happened = random.random(mean.shape) < mean
    told = {
        "flags": 1.0 * happened,
        "amounts": happened * random.gamma(4, 1 / 4, mean.shape),
        "multiplied": mean * random.lognormal(-0.32, 0.8, mean.shape),
    }
    goals = {"gain": tb.Maximize(), "load": tb.AtMost(0.25)}
    bandit = tb.Bandit(tb.Box([0], [1]), problems=16, outcomes=goals)
    bandit.observe(x, {"gain": x[..., 0], "load": told[kind]})
    best = bandit.best()
    assert best.feasible.sum() >= 6
    assert (0.02 + 0.4 * best.x[best.feasible] > 0.25).sum() <= 1
