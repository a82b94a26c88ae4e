"""Results are the same whatever NumPy and SciPy are told to do on an underflow or a NaN."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import special

import torchbandit as tb

LINE = tb.Box([0], [1])
# Its square underflows.
TINY = 1e-170


def ab_test(folder):
    test = tb.ABTest(["a", "b"])
    test.observe("a", 300, 20_000)
    test.observe("b", 900, 20_000)
    return str(test)


def study(folder):
    env = tb.Env(lambda x: TINY * x[..., 0], LINE, optimum=TINY, noise=TINY)
    for _ in range(2):
        own = tb.compare(env, {"a": tb.Random(), "b": tb.UCB()}, problems=3, rounds=6, out=folder)
    return str(own), own.summary().drop(columns="seconds").to_dict()


def saved_arms(folder):
    arms = tb.Arms([[1e-300, 1e-310], [2e-300, 1], [3e-300, 1e20]])
    bandit = tb.Bandit(arms)
    bandit.observe([0, 1, 2], [1e-310, 1, 0])
    bandit.save(folder / "bandit")
    return tb.Bandit.load(folder / "bandit", space=arms).predict().mean.tolist()


def counts(folder):
    bandit = tb.Bandit(LINE, model=tb.GP(likelihood="bernoulli"))
    bandit.observe([0.1, 0.9], [0, 10**6], count=10**6)
    return [float(end) for end in bandit.best().interval()]


def front(folder):
    goals = {"a": tb.Maximize(), "b": tb.Minimize(), "c": tb.AtMost(1)}
    result = tb.optimize(lambda x: dict.fromkeys(goals, TINY * x**200), LINE, goals, 6)
    return result.value, result.hypervolume(), result.bandit.front().to_dict()


def relevance(folder):
    axes = tb.plot.relevance(tb.minimize(lambda x: TINY * x[0], tb.Box([0, 0], [1, 1]), 6))
    plt.close(axes.figure)
    return [bar.get_width() for bar in axes.patches]


@pytest.mark.parametrize("work", [ab_test, study, saved_arms, counts, front, relevance])
def test_results_do_not_depend_on_the_error_state(work, tmp_path):
    with np.errstate(all="raise"), special.errstate(all="raise"):
        strict = work(tmp_path / "strict")
    assert repr(strict) == repr(work(tmp_path / "usual"))
