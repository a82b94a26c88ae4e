import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import torchbandit as tb
from torchbandit.gp.low_rank import LowRankPosterior
from torchbandit.streams import Stream

LINE = np.linspace(-1, 3, 200)
NOISE = 0.04


def known(form):
    """A model and, by NumPy, its covariance on LINE."""
    distance = np.abs(LINE[:, None] - LINE) / 0.75
    kernel = (RBFKernel() if form == "low rank" else MaternKernel(0.5)).double()
    kernel.lengthscale = 0.75
    matrix = np.exp(-(distance**2) / 2 if form == "low rank" else -distance)
    return tb.GP(kernel, noise=NOISE, learn=False), matrix


def dense(matrix, arms, rewards, noise=NOISE):
    gain = np.linalg.solve(matrix[np.ix_(arms, arms)] + noise * np.eye(len(arms)), matrix[arms]).T
    return gain @ rewards, matrix - gain @ matrix[arms]


def play(bandit, reward, rounds):
    arms = []
    for _ in range(rounds):
        trial = bandit.ask()
        arms.append(trial.arm if bandit.problems is None else trial.arm.cpu().numpy())
        bandit.tell(trial, reward(arms[-1]))
    return np.array(arms)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_arms_from_features(convert):
    rows = [[0.0, 5.0], [1.0, 5.0], [4.0, 5.0]]
    trial = tb.Bandit(tb.Arms(convert(rows))).ask()
    assert trial.x.tolist() == rows[trial.arm]
    assert tb.Arms(convert([0.5, 1.5])).features.tolist() == [[0.5], [1.5]]


def test_arms_from_a_frame():
    frame = pd.DataFrame({"base": ["KOAc", "CsF", "CsF"], "heat": [90, 105, 120]}, index=[7, 8, 9])
    bandit = tb.Bandit(tb.Arms(frame))
    trial = bandit.ask()
    assert trial.params == frame.iloc[trial.arm].to_dict()
    bandit.observe(frame.iloc[[2, 0, 1], ::-1], [3.0, 1.0, 2.0])
    assert bandit.history()["arm"].tolist()[1:] == [2, 0, 1]
    assert bandit.best().params == {"base": "CsF", "heat": 120}


def test_named_arms_are_unrelated():
    bandit = tb.Bandit(tb.Arms(["A", "B", "C"]), model=tb.GP(noise=1.0, learn=False))
    bandit.observe(["B", "B", "B"], [1.0, 2.0, 5.0])
    mean, std = bandit.predict()
    np.testing.assert_allclose(mean, [0, 2, 0], atol=1e-12)
    np.testing.assert_allclose(std, [1, 0.5, 1])
    assert (bandit.best().arm, bandit.best().name) == (1, "B")
    assert len(tb.Arms(7)) == 7


@pytest.mark.parametrize("rank", [2, 6])
def test_arms_from_a_covariance(rank):
    root = np.random.default_rng(0).normal(size=(6, rank))
    bandit = tb.Bandit(tb.Arms(covariance=root @ root.T), model=tb.GP(noise=NOISE, learn=False))
    bandit.observe([0, 3, 3], [1.0, -1.0, 0.0])
    mean, covariance = dense(root @ root.T, [0, 3, 3], [1, -1, 0])
    np.testing.assert_allclose(bandit.predict().mean, mean, atol=1e-9)
    np.testing.assert_allclose(bandit.predict().std ** 2, covariance.diagonal(), atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs features"),
        ({"features": []}, "1 to"),
        ({"features": "AB"}, "as a list"),
        ({"features": ["A", "A"]}, "different names"),
        ({"features": [[0.0], [np.nan]]}, "finite"),
        ({"features": np.zeros((2, 2, 2))}, "shape"),
        ({"covariance": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "positive"),
        ({"features": ["A"], "covariance": np.eye(2)}, "as many names"),
    ],
)
def test_bad_arms_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tb.Arms(**arguments)


@pytest.mark.parametrize("form", ["low rank", "factor"])
def test_both_forms_match_dense_algebra_through_merges(form, device):
    model, matrix = known(form)
    bandit = tb.Bandit(tb.Arms(LINE), model=model, problems=2, device=device)
    random = np.random.default_rng(0)
    for rounds in (1, 30, 520):
        play(bandit, lambda arm: np.sin(3 * LINE[arm]) + 0.2 * random.normal(size=2), rounds)
        prediction = bandit.predict()
        for problem, own in bandit.history().groupby("problem"):
            mean, covariance = dense(matrix, own["arm"].to_numpy(), own["reward"].to_numpy())
            np.testing.assert_allclose(prediction.mean[problem].cpu(), mean, atol=1e-8)
            variance = prediction.std[problem].cpu() ** 2
            np.testing.assert_allclose(variance, covariance.diagonal(), atol=1e-8)
    assert isinstance(bandit.posterior(), LowRankPosterior) == (form == "low rank")
    assert bandit.posterior().rows.n < 250


@pytest.mark.parametrize("form", ["low rank", "factor"])
def test_draws_on_arms_have_the_posteriors_moments(form, device):
    model, matrix = known(form)
    arms, rewards = [5, 5, 60, 61, 150], np.array([1, 1.4, -1, -0.8, 0.3])
    bandit = tb.Bandit(tb.Arms(LINE), model=model, device=device)
    bandit.observe(arms, rewards)
    stream, count = Stream.seeded(0, range(1), torch.device(device)), 10_000
    draws = bandit.posterior().sample_arms(stream, count)[0].cpu().numpy()
    mean, covariance = dense(matrix, arms, rewards)
    std = covariance.diagonal() ** 0.5
    assert np.abs((draws.mean(0) - mean) / std).max() < 5 / count**0.5
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(std, std)).max() < 7 / count**0.5


def test_thompson_plays_each_arm_as_often_as_it_is_best():
    matrix = np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    model = tb.GP(noise=NOISE, learn=False)
    bandit = tb.Bandit(tb.Arms(covariance=matrix), tb.Thompson(), model, 8000, "cpu")
    # Both differences from the third arm have correlation 0.95, so this is an orthant probability.
    third = 1 / 4 + np.arcsin(0.95) / (2 * np.pi)
    played = bandit.ask().arm.bincount() / 8000
    np.testing.assert_allclose(played, [(1 - third) / 2, (1 - third) / 2, third], atol=0.02)


POLICIES = [
    tb.UCB(),
    tb.Thompson(),
    tb.Thompson(candidates=3),
    tb.TopTwoThompson(),
    tb.Random(),
    tb.ExpectedImprovement(),
    tb.ProbabilityOfImprovement(),
    tb.MeanOnly(),
    tb.VarianceOnly(),
]


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("learn", [True, False])
def test_without_repeats_every_arm_is_played_once(policy, learn, device):
    env = tb.Env(lambda x: -x[..., 0].square(), tb.Arms(np.linspace(-1, 1, 12)), noise=0.1)
    model = tb.GP(learn=learn)
    run = tb.simulate(env, policy, 3, 12, model=model, repeats=False, device=device)
    assert run.arms.sort(1).values.tolist() == [list(range(12))] * 3


@pytest.mark.parametrize(
    "space", [tb.Arms([[0, 0], [0, 1], [1, 0], [1, 1]]), tb.Space(a=tb.Int(0, 1), b=tb.Int(0, 1))]
)
@pytest.mark.parametrize("repeats", [True, False])
def test_five_asks_on_a_grid_of_four(space, repeats):
    bandit, seen = tb.Bandit(space, repeats=repeats), set()
    for _ in range(4):
        trial = bandit.ask()
        bandit.tell(trial, trial.x.sum())
        seen.add(tuple(trial.x.tolist()))
    assert len(seen) == 4
    if repeats:
        assert bandit.ask().x.tolist() == [1, 1]
    else:
        with pytest.raises(ValueError, match="all 4 actions have been played"):
            bandit.ask()


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()], ids=repr)
def test_a_rare_disaster_counts_at_its_expected_cost(policy):
    random, problems = np.random.default_rng(0), 32
    bandit = tb.Bandit(tb.Arms(["A", "B"]), policy, problems=problems, device="cpu")

    def reward(arm):
        return np.where(arm, 0.5, np.where(random.random(problems) < 0.95, 1, -100))

    arms = play(bandit, reward, 400)
    assert bandit.best().name == ["B"] * problems
    assert arms[200:].mean() > 0.8


@pytest.mark.parametrize("learn", [True, False])
def test_the_posterior_does_not_grow_over_5000_rounds_on_20_arms(learn):
    random, x = np.random.default_rng(0), np.linspace(0, 1, 20)
    bandit = tb.Bandit(tb.Arms(x), model=tb.GP(noise=None if learn else 0.01, learn=learn))
    sizes = []
    for _ in range(10):
        play(bandit, lambda arm: random.normal(-abs(x[arm] - x[6]), 0.1), 500)
        sizes.append(bandit.posterior().rows.n)
    assert max(sizes) <= 20 + (20 if learn else 512)
    assert bandit.posterior().rows.weight.sum() == 5000
    assert bandit.best().arm == 6


def test_the_papers_regret_is_reproduced_and_within_its_bound(device):
    kernel = RBFKernel().double()
    kernel.lengthscale = 0.2
    env = tb.envs.GPSample(tb.Arms(np.linspace(0, 1, 1000)), kernel, noise=0.025**0.5)
    schedules = {"scaled": tb.schedules.srinivas(0.1, 0.2), "plain": tb.schedules.srinivas(0.1)}
    policies = {name: tb.UCB(schedule) for name, schedule in schedules.items()}
    study = tb.compare(env, policies, 200, 100, model=env.model, device=device)
    assert study["scaled"].average_regret[:, -1].mean() == pytest.approx(0.067, abs=0.008)
    bound = tb.schedules.regret_bound(env.space, env.model, 100)
    assert (study["plain"].cumulative_regret <= bound).all(1).double().mean() >= 0.9


@pytest.mark.parametrize("features", [{"a": [1, 2]}, {"a", "b"}, 3.0, iter("ab")])
def test_what_is_no_kind_of_arms_is_refused_with_the_kinds(features):
    with pytest.raises(TypeError, match="an array of features, a DataFrame, a list of names"):
        tb.Arms(features)
