import copy
import math
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import torchbandit as tb
from torchbandit.spaces.base import Actions

SPACE = tb.Space(
    a=tb.Real(0, 1), b=tb.Real(0.01, 1, log=True), n=tb.Int(1, 8), c=tb.Choice(["x", "y", "z"])
)
BEST = [0.3, 0.1, 6, 1]


def reward(x):
    a, b, n, c = x.unbind(-1)
    return -((a - 0.3) ** 2) - (b.log10() + 1) ** 2 / 4 - (n - 6) ** 2 / 49 - 0.2 * (c != 1)


def play(bandit, rounds, f=reward):
    for _ in range(rounds):
        trial = bandit.ask()
        bandit.tell(trial, f(trial.x))
    return bandit


def draws(space, count):
    return tb.Bandit(space, tb.Random(), problems=count, device="cpu").ask().x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tb.Real(2, 1), r"low=2, high=1.*low <= high"),
        (lambda: tb.Real(0, math.inf), "finite"),
        (lambda: tb.Real(math.nan, 1), "finite"),
        (lambda: tb.Real(0, 1, log=True), "positive"),
        (lambda: tb.Int(3, 1), "low <= high"),
        (lambda: tb.Int(0, 9, log=True), "positive"),
        (lambda: tb.Int(0.5, 9), "whole"),
        (lambda: tb.Int(0, 9, step=0), "positive whole step"),
        (lambda: tb.Choice([]), "1 to 256 options"),
        (lambda: tb.Choice("relu"), "as a list"),
        (lambda: tb.Choice({"a", "b"}), "as a list"),
        (lambda: tb.Choice(["a", "a"]), "twice"),
        (lambda: tb.Space(), "at least one"),
        (lambda: tb.Space(lr=(0, 1)), "lr must be a Real"),
    ],
)
def test_a_bad_parameter_is_refused_at_construction(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_random_actions_are_uniform_on_each_scale():
    space = tb.Space(**SPACE.parameters, even=tb.Int(-4, 5, step=2), wide=tb.Int(1, 9, log=True))
    a, b, n, c, even, wide = draws(space, 6000).T.numpy()
    assert stats.kstest(a, "uniform").pvalue > 1e-3
    assert stats.kstest(np.log10(b), "uniform", (-2, 2)).pvalue > 1e-3
    for values, levels in ((n, range(1, 9)), (c, range(3)), (even, range(-4, 5, 2))):
        found, counts = np.unique(values, return_counts=True)
        assert found.tolist() == list(levels)
        assert stats.chisquare(counts).pvalue > 1e-3
    shares = np.diff(np.log(np.arange(0.5, 10)))
    counts = np.unique(wide, return_counts=True)[1]
    assert stats.chisquare(counts, 6000 * shares / shares.sum()).pvalue > 1e-3


@given(st.floats(1e-30, 1e30), st.floats(1, 1e12), st.booleans())
def test_a_real_decodes_within_its_bounds_exactly(low, ratio, log):
    space = tb.Space(a=tb.Real(low, low * ratio, log))
    unit = torch.tensor([0, 1e-17, 1e-16, 0.5, 1 - 1e-16, 1], dtype=torch.float64)
    values = space.decode(Actions(unit[:, None])).flatten().tolist()
    assert values == sorted(values)
    assert (values[0], values[-1]) == (low, low * ratio)


@given(st.integers(1, 10**9), st.integers(0, 10**6), st.integers(1, 1000), st.booleans())
def test_an_int_survives_encoding(low, span, step, log):
    space, levels = tb.Space(n=tb.Int(low, low + span, log, step)), range(low, low + span + 1, step)
    x = torch.tensor([[levels[0]], [levels[len(levels) // 2]], [levels[-1]]], dtype=torch.float64)
    assert torch.equal(space.decode(Actions(space.encode(x))), x)
    ends = space.decode(Actions(torch.tensor([[0.0], [1.0]], dtype=torch.float64)))
    assert torch.equal(ends, x[[0, 2]])


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()], ids=["ucb", "thompson"])
def test_an_optimum_on_the_edges_is_played_exactly_and_never_passed(policy, minimize, device):
    mixed = tb.Space(a=tb.Real(0.1, 0.3), b=tb.Real(1e-5, 0.3, log=True), n=tb.Int(3, 30, True, 4))
    for space, low, high, f in (
        (mixed, [0.1, 1e-5, 3], [0.3, 0.3, 27], lambda x: x.log().sum(-1)),
        (tb.Box([0.1, -0.7], [0.3, -0.1]), [0.1, -0.7], [0.3, -0.1], lambda x: x.sum(-1)),
    ):
        bandit = tb.Bandit(space, policy, problems=4, minimize=minimize, device=device)
        x = play(bandit, 25, f).history()[space.names].to_numpy().reshape(4, 25, -1)
        assert ((x >= low) & (x <= high)).all()
        assert (x == (low if minimize else high)).all(-1).any(1).all()


def test_points_by_name_and_options_of_any_kind():
    options = [None, True, 1, (64, 64), torch.nn.ReLU, np.zeros(2)]
    bandit = tb.Bandit(tb.Space(reward=tb.Real(0, 1), option=tb.Choice(options)))
    bandit.observe([{"option": option, "reward": 0.5} for option in options], range(6))
    assert all(a is b for a, b in zip(bandit.history().option, options, strict=True))
    assert bandit.history().reward_value.tolist() == [0.5] * 6
    assert bandit.best().params["option"] is options[-1]
    frame = pd.DataFrame({"option": [True, 1], "reward": 0.5})
    assert bandit.predict(frame).mean.tolist() == bandit.predict([[0.5, 1], [0.5, 2]]).mean.tolist()


@pytest.mark.parametrize(
    ("point", "message"),
    [
        ({"a": 0, "b": 1, "n": 1}, r"\['c'\] are missing"),
        ({"a": 0, "b": 1, "n": 1, "c": "w"}, "'w' is not a value"),
        ({"a": 0, "b": 0, "n": 1, "c": "x"}, "0 is not a value"),
        ({"a": "0", "b": 1, "n": 1, "c": "x"}, "'0' is not a value"),
        ([0, 1, 1, 3], "c = 3.0 is not a value"),
        ([0, 1, 2.5, 0], "n = 2.5 is not a value"),
        ([0, 1, 1], r"shape \[points, 4\], but has \[3\]"),
    ],
)
def test_a_point_that_is_not_of_the_space_is_refused(point, message):
    with pytest.raises(ValueError, match=message):
        tb.Bandit(SPACE).observe(point, [1.0])


@pytest.mark.parametrize(
    "parameters",
    [
        {"a": tb.Real(0, 1), "n": tb.Int(1, 8), "c": tb.Choice(range(3)), "d": tb.Choice(range(4))},
        {"a": tb.Int(1, 200, log=True), "n": tb.Int(0, 60, step=5), "c": tb.Choice(range(3))},
        {name: tb.Choice(range(5)) for name in "abcde"},
        {"a": tb.Int(1, 20), "n": tb.Int(1, 8), "c": tb.Choice(range(3))},
    ],
    ids=["mixed", "whole numbers", "choices", "small grid"],
)
def test_the_search_matches_brute_force(parameters, device):
    space = tb.Space(**parameters)
    levels = [own.levels() if own.size else np.linspace(0, 1, 101) for own in parameters.values()]
    everything = torch.tensor(list(product(*levels)), dtype=torch.float64)
    random = torch.Generator().manual_seed(0)
    x = everything[torch.randint(len(everything), (40, 25), generator=random)]
    waves = torch.randn(40, space.encoding.features, 3, generator=random, dtype=torch.float64)
    bandit = tb.Bandit(space, problems=40, device=device)
    bandit.observe(x, (2 * space.encode(x) @ waves).sin().sum(-1))

    scores = bandit.score(everything)
    trial = copy.deepcopy(bandit).ask()
    gap = (scores.amax(1) - bandit.score(trial.x[:, None])[:, 0]) / scores.std(1)
    assert (gap < 0.02).double().mean() >= 0.85
    assert gap.median() < 1e-4


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()], ids=["ucb", "thompson"])
def test_a_batch_finds_a_mixed_optimum(policy, device):
    best = play(tb.Bandit(SPACE, policy, problems=8, device=device), 50).best()
    assert reward(best.x).median() > -0.003
    assert sum((params["n"], params["c"]) == (6, "y") for params in best.params) >= 6


@pytest.mark.parametrize("count", [0, 1])
def test_no_observation_or_one(count):
    bandit = tb.Bandit(SPACE)
    bandit.observe([BEST] * count, [0.5] * count)
    assert torch.stack(bandit.predict(draws(SPACE, 9))).isfinite().all()
    for action in (bandit.best(), *bandit.ask(7)):
        assert SPACE.read(action.params).flatten().tolist() == action.x.tolist()


@pytest.mark.parametrize("noise", [0, 0.3])
def test_one_point_observed_sixty_times(noise):
    bandit = tb.Bandit(SPACE)
    bandit.observe([BEST] * 60, 2 + noise * np.random.default_rng(0).normal(size=60))
    mean, std = bandit.predict([BEST, bandit.ask().x.tolist()])
    assert mean[0] == pytest.approx(2, abs=0.1)
    assert 0 <= std[0] < (0.1 if noise else std[1] / 4)
    assert std[1].isfinite()


def test_equal_rewards_keep_spreading_out():
    history = play(tb.Bandit(SPACE, problems=4), 16, lambda x: x[:, 0] * 0 + 0.1).history()
    assert not history.duplicated(["problem", *SPACE.names]).any()


@pytest.mark.parametrize(("times", "plus"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_units_of_the_reward_do_not_matter(times, plus):
    bandit = play(tb.Bandit(SPACE, problems=6), 40, lambda x: reward(x) * times + plus)
    assert reward(bandit.best().x).median() > -0.003


def test_sides_of_very_different_widths_and_fixed_ones():
    fixed = {"r": tb.Real(0.3, 0.3), "l": tb.Real(0.3, 0.3, log=True), "i": tb.Int(7, 7)}
    space = tb.Space(a=tb.Real(0, 1e-9), b=tb.Int(0, 10**6), c=tb.Choice(["only"]), **fixed)
    bandit = tb.Bandit(space, problems=4)
    play(bandit, 30, lambda x: -((x[:, 0] * 1e9 - 0.3) ** 2) - (x[:, 1] / 1e6 - 0.7) ** 2)
    for params in bandit.best().params:
        assert math.hypot(params["a"] * 1e9 - 0.3, params["b"] / 1e6 - 0.7) < 0.05
    held = bandit.history()[["c", *fixed]].drop_duplicates()
    assert held.to_numpy().tolist() == [["only", 0.3, 0.3, 7]]


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_failure_is_recorded_and_spares_the_other_problems(bad):
    plain, bandit = (play(tb.Bandit(SPACE, problems=2), 7) for _ in range(2))
    trial = bandit.ask()
    bandit.tell(trial, [reward(trial.x)[0], bad])
    expected, history = play(plain, 9).history(), play(bandit, 8).history()
    assert history.query("state == 'failed'")[["problem", "trial"]].to_numpy().tolist() == [[1, 7]]
    pd.testing.assert_frame_equal(history[:16], expected[:16])


def test_a_space_too_large_to_list_repeats_nothing():
    space = tb.Space(a=tb.Int(0, 99), b=tb.Int(0, 99))
    assert space.grid is None
    bandit = play(tb.Bandit(space, problems=3, repeats=False), 50, lambda x: x.sum(-1))
    assert not bandit.history().duplicated(["problem", "a", "b"]).any()


def test_the_first_trials_cover_the_options():
    trials = tb.Bandit(SPACE, problems=50).ask(3)
    assert (torch.stack([trial.x[:, 3] for trial in trials]).sum(0) == 0 + 1 + 2).all()
    assert (trials[0].x[:, 3] != trials[1].x[:, 3]).all()
    assert len(trials[0].x[:, 3].unique()) == 3


def test_numpy_bounds_do_not_overflow():
    assert tb.Int(np.int8(-100), np.int8(100)).size == 201
    space = tb.Space(**{f"n{place}": tb.Int(np.int64(1), np.int64(16)) for place in range(20)})
    assert space.size == 16**20


def test_neighbours_change_one_whole_number_or_one_choice():
    x = SPACE.encode(torch.tensor([[[0.5, 0.1, 8, 1]]], dtype=torch.float64))
    moves = SPACE.neighbours(x)
    assert (moves[..., :2] == x[..., :2]).all()
    expected = [[8, 1], [7, 1], [8, 1], [8, 0], [8, 1], [8, 2]]
    assert SPACE.decode(Actions(moves))[0, 0, :, 2:].tolist() == expected
