"""Trials that fail, and trials that diverge."""

import math
from itertools import count

import pytest
import torch

import torchbandit as tb

SQUARE = tb.Box([0, 0], [1, 1])
SPACES = {
    "box": SQUARE,
    "arms": tb.Arms(torch.cartesian_prod(*[torch.linspace(0, 1, 11, dtype=torch.float64)] * 2)),
    "mixed": tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1), c=tb.Int(1, 4), d=tb.Choice(["x", "y"])),
}
POLICIES = pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()], ids=["ucb", "thompson"])
SEEDS = 16


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., 1] - 0.7) ** 2


def slope(x):
    return x[..., 0] - (x[..., 1] - 0.5) ** 2


def run(bandit, rounds, f):
    """The rewards, `[problems, rounds]`."""
    rewards = []
    for t in range(rounds):
        trial = bandit.ask()
        rewards.append(f(trial.x, t))
        bandit.tell(trial, rewards[-1])
    return torch.stack(rewards, 1)


@POLICIES
@pytest.mark.parametrize("space", SPACES)
def test_it_steers_away_from_a_cliff_that_the_reward_rises_toward(policy, space, device):
    bandit = tb.Bandit(SPACES[space], policy, problems=8, device=device)
    rewards = run(bandit, 35, lambda x, _: slope(x).where(x[:, 0] <= 0.8, math.nan))
    assert rewards[:, -20:].isnan().sum(1).max() < 20 / 3
    # On the grid, the last safe column pays up to 0.8 and the one before it 0.7.
    assert rewards.nan_to_num(0).amax(1).median() > 0.75
    assert (bandit.best().x[:, 0] <= 0.8 + 1e-9).all()


@pytest.mark.parametrize(
    ("space", "f", "fails", "good"),
    [
        ("box", lambda x: x.sum(-1), lambda x: x.sum(-1) > 1.5, 1.4),
        ("box", bowl, lambda x: bowl(x) > -0.04, -0.06),
        ("box", bowl, lambda x: x[:, 1] < 0.6, -0.001),
        ("mixed", lambda x: bowl(x) + x[:, 3], lambda x: x[:, 3] == 1, -0.003),
        ("mixed", lambda x: bowl(x) + x[:, 2] / 4, lambda x: x[:, 2] == 4, 0.745),
    ],
    ids=["corner", "hole", "most of the space", "option", "whole number"],
)
def test_failing_regions_of_other_shapes(space, f, fails, good):
    bandit = tb.Bandit(SPACES[space], problems=SEEDS)
    rewards = run(bandit, 40, lambda x, _: f(x).where(~fails(x), math.nan))
    assert rewards[:, -20:].isnan().double().mean() < 1 / 3
    assert rewards.nan_to_num(-9).amax(1).median() > good


def test_failures_by_chance_seldom_hide_the_optimum():
    lost = torch.rand(50, 64, generator=torch.Generator().manual_seed(0)) < 0.25
    bandit = tb.Bandit(SQUARE, problems=64, device="cpu")
    run(bandit, 50, lambda x, t: bowl(x).where(~lost[t], math.nan))
    assert (bowl(bandit.best().x) < -(0.05**2)).double().mean() < 0.1


@POLICIES
def test_an_arm_that_always_fails_is_left_and_one_that_failed_once_is_not(policy):
    def f(x, t):
        arm = x[:, 0]
        return (arm + 0.1 * math.sin(t)).where((arm != 3) & ((arm != 2) | (t >= 4)), math.nan)

    bandit = tb.Bandit(tb.Arms(list("ABCD")), policy, problems=SEEDS)
    assert run(bandit, 80, f)[:, -20:].isnan().sum(1).max() < 20 / 3
    assert (bandit.best().arm == 2).double().mean() > 0.8


def test_while_everything_fails_no_action_is_repeated():
    bandit = tb.Bandit(SQUARE, problems=4)
    run(bandit, 20, lambda x, _: x[:, 0] * math.nan)
    assert not bandit.history().duplicated(["problem", "x0", "x1"]).any()


def test_while_everything_fails_the_search_covers_more_than_random_points_would():
    bandit = tb.Bandit(SQUARE, problems=4)
    run(bandit, 50, lambda x, _: x[:, 0] * math.nan)
    x = bandit.history()[["x0", "x1"]].to_numpy().reshape(50, 4, 2)
    centres = torch.cartesian_prod(*[torch.linspace(0.1, 0.9, 9)] * 2).numpy()[:, None, None]
    # A square of 4% holds one of 50 uniform points with probability 0.87.
    assert (abs(x - centres) < 0.1).all(-1).any(1).mean() > 0.87


@pytest.mark.parametrize("diverged", range(8))
def test_maximize_finds_it_after_a_diverged_trial(diverged):
    calls = count()
    result = tb.maximize(
        lambda x: -1e6 if next(calls) == diverged else bowl(x), SQUARE, 30, diverged, progress=False
    )
    assert min(bowl(result.x), bowl(result.predicted.x)) > -(0.05**2)


@pytest.mark.parametrize("space", ["box", "mixed"])
@pytest.mark.parametrize("values", [[-1e3], [-1e6], [-1e30], [-1e6, -1e6], [-1e4, -1e9]], ids=str)
def test_diverged_trials_of_any_size_and_number(space, values):
    def f(x, t):
        rewards = bowl(x)
        for place, value in enumerate(values):
            rewards[(torch.arange(SEEDS) + 3 * place) % 8 == t] = value
        return rewards

    bandit = tb.Bandit(SPACES[space], problems=SEEDS, device="cpu")
    assert (run(bandit, 30, f).amax(1) > -(0.05**2)).double().mean() > 0.9
    assert (bowl(bandit.best().x) > -(0.05**2)).double().mean() > 0.9


@pytest.mark.parametrize("space", ["box", "mixed"])
def test_a_region_that_diverges(space):
    bandit = tb.Bandit(SPACES[space], problems=SEEDS)
    rewards = run(bandit, 30, lambda x, _: bowl(x).where(x[:, 0] < 0.7, -1e6))
    assert (rewards.amax(1) > -(0.05**2)).double().mean() > 0.9
    assert (bowl(bandit.best().x) > -(0.05**2)).double().mean() > 0.9
