import math

import matplotlib.pyplot as plt
import pytest

import torchbandit as tb

GOALS = {"gain": tb.Maximize(), "cost in $": tb.Minimize(), "heat": tb.AtMost(80)}
ROWS = [(1, 1, 10), (3, 2, 20), (2, 3, 30), (4, 0, 500), (5, 5, math.nan), (math.nan, 1, 10)]
ARMS, MODEL = tb.Arms(len(ROWS)), tb.GP(noise=1e-8, learn=False)
KINDS = {
    "front": [[1, 1], [3, 2]],
    "dominated": [[2, 3]],
    "infeasible": [[4, 0]],
    "limit not measured": [[5, 5]],
}


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def measure(arm):
    return dict(zip(GOALS, ROWS[int(arm)], strict=True))


def drawn(axes):
    return {
        own.get_label(): sorted(own.get_offsets().round(3).tolist()) for own in axes.collections
    }


def test_a_run_shows_its_true_values(tmp_path):
    env = tb.Env(lambda x: measure(x[0]), ARMS, 1.0, vectorized=False, outcomes=GOALS)
    run = tb.simulate(env, tb.Random(), 2, 6, repeats=False, recommend=False)
    axes = tb.plot.front(run, 1, path=tmp_path / "front.pdf")
    assert drawn(axes) == KINDS
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("gain (max)", r"cost in \$ (min)")
    assert (tmp_path / "front.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(ValueError, match="no problem 2"):
        tb.plot.front(run, 2)


def test_a_result_shows_what_was_measured():
    result = tb.optimize(measure, ARMS, GOALS, rounds=6, model=MODEL)
    assert drawn(tb.plot.front(result)) == KINDS


def test_a_bandit_shows_its_own_front():
    bandit = tb.Bandit(ARMS, model=MODEL, outcomes=GOALS)
    assert drawn(tb.plot.front(bandit)) == {}
    for arm in range(4):
        bandit.tell(bandit.begin(arm), measure(arm))
    # This reading keeps the limit, but too narrowly for the model to be sure.
    bandit.tell(bandit.begin(4), {"gain": 5, "cost in $": 5, "heat": 80})
    expected = {kind: own for kind, own in KINDS.items() if kind != "limit not measured"}
    assert drawn(tb.plot.front(bandit)) == expected | {"doubtful": [[5, 5]]}


def test_four_objectives_have_a_panel_for_each_pair_and_a_wild_trial_sits_on_the_edge():
    def f(x):
        wild = 1e9 * (x[..., 0] == 0)
        return {name: place + x[..., 0] / 10 + wild for place, name in enumerate("abcd")}

    env = tb.Env(f, tb.Arms(8), outcomes=dict.fromkeys("abcd", tb.Minimize()))
    panels = tb.plot.front(tb.simulate(env, tb.Random(), None, 8, repeats=False, recommend=False))
    fronts = [drawn(axes)["front"][0] for axes in panels]
    assert fronts == [[0.1, 1.1], [0.1, 2.1], [0.1, 3.1], [1.1, 2.1], [1.1, 3.1], [2.1, 3.1]]
    assert panels[-1].get_xlim()[1] < 20
    assert "cut at" in panels[-1].get_xlabel()


def test_one_objective_has_no_front():
    with pytest.raises(ValueError, match="two to four objectives"):
        tb.plot.front(tb.Bandit(ARMS))
