"""What a file knows of learned modules, and of options that are code."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import constraints, kernels, means
from gpytorch.priors import GammaPrior
from torch import nn

import torchbandit as tb
from torchbandit.live.saving import Snapshot

SQUARE = tb.Box([0, 0], [1, 1])
X = torch.rand(4, 6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def learned(**modules):
    return tb.learning.learn_prior(SQUARE, X, (4 * X[..., 0]).sin() + X[..., 1], steps=3, **modules)


def network(outputs, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, outputs, bias=False))


def compound():
    bounded = kernels.RBFKernel(
        active_dims=[1], lengthscale_constraint=constraints.Interval(0.1, 3)
    )
    periodic = kernels.PeriodicKernel().requires_grad_(False)
    return kernels.ScaleKernel(bounded) * periodic + kernels.LinearKernel()


STARTS = {
    "default": lambda: {},
    "compound": lambda: {"kernel": compound(), "mean": means.LinearMean(2)},
    "rational": lambda: {"kernel": kernels.RQKernel(ard_num_dims=2), "mean": means.ConstantMean()},
    "deep": lambda: {
        "kernel": tb.DeepKernel(network(2), spread=0.7),
        "mean": tb.learning.DeepMean(network(1)),
    },
}


@pytest.mark.parametrize("start", STARTS.values(), ids=list(STARTS))
def test_a_learned_prior_comes_back_from_the_file_alone(start, tmp_path):
    bandit = tb.Bandit(SQUARE, model=learned(**start()))
    bandit.observe(X[0], X[0].sum(1))
    generator = torch.get_rng_state()
    bandit.save(tmp_path / "first")
    with torch.inference_mode():
        tb.Bandit.load(tmp_path / "first").save(tmp_path / "second")
    loaded = tb.Bandit.load(tmp_path / "second")
    assert torch.equal(torch.get_rng_state(), generator)
    for name in ("mean", "std"):
        assert torch.equal(*(getattr(own.predict(X[1]), name) for own in (loaded, bandit)))


@pytest.mark.parametrize(
    "start",
    [
        lambda: {"kernel": kernels.RBFKernel(lengthscale_prior=GammaPrior(2.0, 3.0))},
        lambda: {"mean": tb.learning.DeepMean(network(1, partial(nn.ELU, alpha=3)))},
        lambda: {"mean": tb.learning.DeepMean(network(1, type("ReLU", (nn.ReLU,), {})))},
    ],
)
def test_a_prior_that_would_come_back_changed_is_asked_for(start, tmp_path):
    tb.Bandit(SQUARE, model=learned(**start())).save(tmp_path / "bandit")
    with pytest.raises(ValueError, match=r"model=\.\.\."):
        tb.Bandit.load(tmp_path / "bandit")


def test_a_learned_schedule_comes_back(tmp_path):
    schedule = tb.learning.AlphaSchedule(30, knots=3)
    schedule.log_alpha.data += torch.tensor([0.5, 0, -1])
    tb.Bandit(SQUARE, tb.UCB(schedule)).save(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit").policy.alpha
    assert [loaded(t) for t in (1, 7, 50)] == [schedule(t) for t in (1, 7, 50)]


def power(exponent):
    return lambda v: v**exponent


class Scaler:
    def __init__(self, factor):
        self.factor, self.calls = factor, random.random()

    def apply(self, v):
        return self.factor * v


class Stack:
    def __init__(self, widths):
        self._widths = widths


NAMESAKES = {
    "lambdas": lambda: [lambda v: v + 1, lambda v: v - 1],
    "constants": lambda: [lambda v: v**2, lambda v: v**3],
    "closures": lambda: [power(2), power(3)],
    "defaults": lambda: [lambda v, k=k: v**k for k in (2, 3)],
    "partials": lambda: [partial(power(2)), partial(power(3))],
    "objects with changing state": lambda: [Scaler(2), Scaler(3)],
    "methods": lambda: [Scaler(2).apply, Scaler(3).apply],
    "private attributes": lambda: [Stack([8, 8]), Stack([8, 16])],
    "inside tuples": lambda: [(1, power(2)), (1, power(3))],
    "long arrays": lambda: [np.eye(1, 2000, 900), np.eye(1, 2000, 901)],
}


def saved_with(options, path):
    bandit = tb.Bandit(tb.Space(g=tb.Choice(options)))
    bandit.observe([[0], [1]], [1.0, 0.0])
    bandit.save(path)
    return path


@pytest.mark.parametrize("make", NAMESAKES.values(), ids=list(NAMESAKES))
def test_options_with_one_name_never_swap_rewards(make, tmp_path):
    path, again = saved_with(make(), tmp_path / "bandit"), make()
    assert tb.Bandit.load(path, space=tb.Space(g=tb.Choice(again))).best().params["g"] is again[0]
    with pytest.raises(ValueError, match=r"swap their rewards.*\[1, 0\]"):
        tb.Bandit.load(path, space=tb.Space(g=tb.Choice(again[::-1])))


@pytest.mark.parametrize(
    ("part", "make"),
    [
        ("space", lambda options: tb.Arms(pd.DataFrame({"g": options}))),
        ("space", lambda options: tb.Arms(pd.DataFrame({"g": pd.Categorical(options, options)}))),
        ("contexts", lambda options: tb.Space(g=tb.Choice(options))),
    ],
)
def test_namesakes_stay_apart_in_tables_of_arms_and_in_contexts(part, make, tmp_path):
    tb.Bandit(**{"space": SQUARE, part: make([power(2), power(3)])}).save(tmp_path / "bandit")
    tb.Bandit.load(tmp_path / "bandit", **{part: make([power(2), power(3)])})
    with pytest.raises(ValueError, match="swap their rewards"):
        tb.Bandit.load(tmp_path / "bandit", **{part: make([power(3), power(2)])})


@pytest.mark.parametrize(
    ("saved", "given", "fault"),
    [
        ([object(), object()], [object(), object()], "cannot be told from another"),
        ([power(2), power(3)], [power(4), power(2)], "has changed or is gone"),
    ],
)
def test_options_in_doubt_need_the_users_word(saved, given, fault, tmp_path):
    path, space = saved_with(saved, tmp_path / "bandit"), tb.Space(g=tb.Choice(given))
    with pytest.raises(ValueError, match=f"{fault}.*same_order=True"):
        tb.Bandit.load(path, space=space)
    assert tb.Bandit.load(path, space=space, same_order=True).best().params["g"] is given[0]


def test_an_older_file_with_namesakes_still_opens(tmp_path):
    options = [power(2), power(3)]
    snapshot = Snapshot.read(path := saved_with(options, tmp_path / "bandit"))
    space = {key: own for key, own in snapshot.settings["space"].items() if key != "marks"}
    replace(snapshot, settings=snapshot.settings | {"space": space}).write(path)
    with pytest.warns(UserWarning, match="in the order in which they were saved"):
        assert len(tb.Bandit.load(path, space=tb.Space(g=tb.Choice(options))).history()) == 2
