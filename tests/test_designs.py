"""The first points."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torchbandit as tb
from torchbandit.designs import Central, Given, Sobol, Uniform

BOX = tb.Box([0, 10], [1, 30])
MIXED = tb.Space(rate=tb.Real(1e-5, 1, log=True), depth=tb.Int(1, 8), act=tb.Choice(list("abc")))
SETTINGS = [{"rate": 3e-3, "depth": 2, "act": "c"}, {"rate": 0.07, "depth": 8, "act": "a"}]


def first(space, design, count, **options):
    trials = tb.Bandit(space, design=design, **options).ask(count)
    return torch.stack([trial.x.cpu() for trial in trials], -2)


def test_sobol_covers_the_whole_box_more_evenly_than_uniform(device):
    sobol, uniform = (
        BOX.encode(first(BOX, design, 16, problems=200, device=device))
        for design in (Sobol(16), Uniform(16))
    )
    for unit in (sobol, uniform):
        assert stats.kstest(unit[:, 3].flatten(), "uniform").pvalue > 1e-3
    even, uneven = (np.mean([stats.qmc.discrepancy(own) for own in x]) for x in (sobol, uniform))
    assert even < uneven / 3
    assert (BOX.encode(first(BOX, Central(16), 16, problems=50)) - 0.5).abs().max() <= 0.3


def test_on_arms_sobol_spreads_out_and_neither_repeats():
    arms = tb.Arms(np.linspace(0, 1, 200))
    assert first(arms, Sobol(8), 8, problems=50)[..., 0].sort().values.diff().max() < 0.26
    for design in (Sobol(9), Uniform(9)):
        played = first(tb.Arms(6), design, 6, problems=20)[..., 0]
        assert played.sort().values.eq(torch.arange(6)).all()


def test_each_level_of_a_category_comes_before_any_comes_twice():
    levels = first(MIXED, Sobol(6), 6, problems=20)[..., 2].view(20, 2, 3)
    assert levels.sort().values.eq(torch.arange(3)).all()


@pytest.mark.parametrize("points", [SETTINGS, pd.DataFrame(SETTINGS)], ids=["dicts", "table"])
def test_given_points_are_played_exactly_whatever_came_before(points, tmp_path, device):
    bandit = tb.Bandit(MIXED, design=Given(points), device=device)
    bandit.observe([SETTINGS[1]] * 3, [1, 2, 3])
    assert bandit.ask().params == SETTINGS[0]
    bandit.save(tmp_path / "bandit")
    for model in (None, tb.GP(noise=1)):
        loaded = tb.Bandit.load(tmp_path / "bandit", model=model)
        assert loaded.ask().params == SETTINGS[1]
        assert loaded.ask().params not in SETTINGS


def test_given_arms_and_points_for_each_problem():
    bandit = tb.Bandit(tb.Arms(list("ABC")), design=Given(["C", "C", "A"]))
    assert [trial.name for trial in bandit.ask(3)] == ["C", "C", "A"]
    points = BOX.lower + torch.rand(5, 3, 2, generator=torch.Generator().manual_seed(0))
    env = tb.Env(lambda x: x.sum(-1), BOX)
    run = tb.simulate(env, tb.UCB(), 5, 4, design=Given(points), shard_size=2)
    assert torch.equal(run.actions[:, :3], points)


def test_observations_take_the_place_of_a_sized_designs_points():
    bandit = tb.Bandit(BOX, design=Sobol(4))
    bandit.observe([[0, 10], [1, 30]], [0, 1])
    assert torch.equal(bandit.ask().x, first(BOX, Sobol(4), 3)[2])


def test_minimize_takes_a_design_and_a_known_prior_can_have_one():
    result = tb.minimize(lambda **_: 1.0, MIXED, 3, design=Given(SETTINGS), progress=False)
    assert result.history()[MIXED.names][:2].to_dict("records") == SETTINGS
    known = first(BOX, Sobol(3), 3, model=tb.GP(learn=False))
    assert torch.equal(known, first(BOX, Sobol(3), 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Given([[0.5, 31]]), r"\[0.5, 31.0\] is outside"),
        (lambda: Given([[0.5, 20, 1]]), "shape"),
        (lambda: Given(np.ones((3, 1, 2))), r"\[1, n, 2\]"),
        (lambda: Sobol(-1), "whole number"),
        (lambda: Sobol(10**9), "at most"),
        (lambda: Sobol, "one of tb.designs"),
        (lambda: 10, "one of tb.designs"),
        (lambda: 0, "one of tb.designs"),
        (lambda: np.ones((3, 2)), "one of tb.designs"),
    ],
)
def test_a_bad_design_is_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tb.Bandit(BOX, design=make())
