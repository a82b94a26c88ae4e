"""A round in which only some arms are on offer."""

from dataclasses import replace

import pytest
import torch

import torchbandit as tb
from torchbandit.data import Data
from torchbandit.engine import Engine

PROBLEMS, ARMS = 16, 12
SPACE = tb.Arms(torch.linspace(0, 1, ARMS))


def a_round(policy=None, design=None):
    """After arms 0 to 3 have been played, with three arms on offer in each problem."""
    engine = Engine.of(
        SPACE,
        policy or tb.UCB(),
        tb.GP(),
        design,
        problems=range(PROBLEMS),
        device=torch.device("cpu"),
        seed=0,
    )
    arm = torch.arange(4).expand(PROBLEMS, -1)
    played = Data.of(tb.Actions(SPACE.grid[arm], arm)).rewarded(arm.double().sin())
    lots = torch.rand(PROBLEMS, ARMS, generator=torch.Generator().manual_seed(0))
    round = engine.round(engine.observe(engine.initial(), played))
    return engine, replace(round, available=lots.argsort(1) < 3), played


def on_offer(round, actions):
    return round.available.gather(1, actions.arm[:, None])[:, 0]


@pytest.mark.parametrize(
    "policy",
    [tb.UCB(), tb.Thompson(), tb.Thompson(5), tb.FindBest(), tb.TopTwoThompson(), tb.Random()],
    ids=repr,
)
def test_every_policy_plays_an_arm_on_offer(policy):
    _, round, _ = a_round(policy)
    assert on_offer(round, policy.choose(round.posterior, round)).all()


@pytest.mark.parametrize(
    "design", [tb.designs.Sobol(), tb.designs.Central(), tb.designs.Uniform()], ids=repr
)
def test_a_design_repeats_an_arm_on_offer_only_when_it_must(design):
    engine, round, played = a_round(design=design)
    round.available[0] = (torch.arange(ARMS) == 2) | (torch.arange(ARMS) == 3)
    actions = engine.plan[0](replace(round, barred=played))
    assert on_offer(round, actions).all()
    assert ((actions.arm >= 4) == round.available[:, 4:].any(1)).all()


def test_a_given_arm_that_is_not_on_offer_gives_way_to_the_next():
    engine, round, _ = a_round(design=tb.designs.Given([5, 7, 9]))
    actions = engine.plan[1](round)
    assert on_offer(round, actions).all()
    for offered, arm in zip(round.available, actions.arm.tolist(), strict=True):
        assert arm == next((given for given in (7, 9, 5) if offered[given]), arm)


def test_candidates_without_arm_numbers_are_known_by_their_features():
    # After the design, so that no arm is barred for having been played.
    _, round, _ = a_round(design=tb.designs.Sobol(2))
    assert round.is_barred(tb.Actions(round.all_arms.x)).equal(~round.available)
