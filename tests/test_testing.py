"""The checks pass what ships, and catch each fault that they name."""

import itertools

import numpy as np
import pytest
import torch

import torchbandit as tb
from torchbandit.envs import Problems
from torchbandit.spaces.base import Actions
from torchbandit.testing import check_env, check_policy

BOX = tb.Box([0, 0], [1, 1])


def total(x):
    return x.sum(-1)


class Scored(tb.Policy):
    def __init__(self, rule):
        self.rule = rule

    def score(self, posterior, round):
        return lambda x: self.rule(*posterior(x))


class Fixed(tb.Policy):
    def __init__(self, value):
        self.value = value

    def choose(self, posterior, round):
        return Actions(torch.full_like(round.random().x, self.value))


@pytest.mark.parametrize(
    "policy", [tb.UCB(), tb.Thompson(), tb.Thompson(50), tb.Random(), Scored(torch.add)]
)
def test_sound_policies_pass(policy, device):
    check_policy(policy, device=device)


COUNTER = itertools.count()


class Forgetful(tb.Policy):
    """Its count would not survive saving."""

    turns = 0

    def score(self, posterior, round):
        self.turns += 1
        return posterior.bound(3.0 * (self.turns % 2))


class Pooling(tb.Policy):
    def choose(self, posterior, round):
        last = round.memory.get("x", round.random().x)
        round.memory["x"] = round.random().x.mean(0).expand_as(last)
        return Actions(last)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Scored(lambda mean, std: mean + torch.rand(()) * std), "global random generator"),
        (Scored(lambda mean, std: mean + np.random.rand() * std), "global random"),  # noqa: NPY002
        (tb.UCB(lambda t: next(COUNTER)), "keep no state"),
        (Scored(lambda mean, std: mean.mean(0) + std), "rest of its batch|finite difference"),
        (Scored(lambda mean, std: mean + std * len(std) ** 3), "rest of its batch"),
        (Scored(lambda mean, std: mean.softmax(1)), "other points"),
        (Scored(lambda mean, std: mean + std.detach()), "finite difference"),
        (Scored(lambda mean, std: mean * torch.nan), "NaN"),
        (Forgetful(), "outside round.memory"),
        (Pooling(), "rest of its batch"),
        (Fixed(2.0), "not in the encoded space"),
    ],
)
def test_faulty_policies_fail(policy, message):
    with pytest.raises(AssertionError, match=message):
        check_policy(policy, rounds=8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tb.Env(total, BOX, noise=0.3, optimum=2.0),
        lambda: tb.envs.Branin(noise=1.0, shift=0.2),
        lambda: tb.envs.Contextual(lambda x, c: (x * c).sin().sum(-1), BOX, BOX, noise=0.1),
        lambda: tb.envs.Drifting(tb.Box([0], [1]), noise=0.1),
        lambda: tb.envs.Drifting(tb.Arms(5), noise=0.1),
    ],
)
def test_sound_environments_pass(make, device):
    check_env(make(), device=device)


def altered(can_fail=True, **methods):
    problems = type("Altered", (Problems,), methods)
    members = {"draw": lambda env, stream: problems(env, stream), "can_fail": can_fail}
    return type("Faulty", (tb.Env,), members)(total, BOX, noise=0.1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (tb.Env(total, BOX, optimum=1.5), "beat the optimum"),
        (tb.Env(total, BOX, optimum=2.0, minimize=True), "beat the optimum"),
        (tb.Env(lambda x: total(x) + torch.rand(()), BOX), "global random generator"),
        (tb.Env(lambda x: total(x) + next(COUNTER), BOX), "same seed"),
        (tb.Env(lambda x: total(x - x.mean(0)), BOX), "changed with the others"),
        (altered(mean=lambda self, play: total(play.x - play.x.mean(0))), "rest of its batch"),
        (altered(reward=lambda self, play, mean: mean + 0.1), "above their means"),
        (altered(False, reward=lambda self, play, mean: (mean - 0.5).log()), "can_fail"),
        (altered(context=lambda self, t: self.stream.uniform(2)), "context"),
    ],
)
def test_faulty_environments_fail(env, message):
    with pytest.raises(AssertionError, match=message):
        check_env(env, rounds=8)
