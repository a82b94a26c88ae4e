"""A live bandit with named outcomes."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import torchbandit as tb
from tests.test_live import GRID, NOISE, SQUARE, dense, known_prior

LINE = tb.Box([0], [1])
LIMITED = {"yield": tb.Maximize(), "heat": tb.AtMost(0.5)}
TRADED = {"yield": tb.Maximize(), "cost": tb.Minimize(), "heat": tb.AtMost(80)}
# Arm 2 is dominated, and arm 4 too hot.
RESULTS = pd.DataFrame(
    {"yield": [1, 3, 2, 4, 9], "cost": [1, 2, 3, 5, 1], "heat": [60, 70, 65, 50, 95]}, dtype=float
)


def measured(problems=None):
    bandit = tb.Bandit(tb.Arms(5), outcomes=TRADED, problems=problems)
    rewards = {name: np.tile(own, (problems or 1, 1)) for name, own in RESULTS.items()}
    bandit.observe(range(5), rewards, noise=dict.fromkeys(TRADED, 1e-8))
    return bandit


def test_each_outcome_learns_from_its_own_readings_and_noise(device):
    bandit = tb.Bandit(SQUARE, model=known_prior(), outcomes=TRADED, device=device)
    trials = bandit.ask(3)
    bandit.tell(trials[0], {"yield": 1, "cost": 2, "heat": 3}, noise={"cost": 0.5})
    bandit.tell(trials[1:], pd.DataFrame({"yield": [4, None], "cost": [None, 5], "by": "Ann"}))
    bandit.observe([[0.5, 0.5]], [{"heat": 6, "cost": 7}])
    bandit.correct(1, {"heat": 8})
    x = np.array([own.x.tolist() for own in trials] + [[0.5, 0.5]])
    expected = {
        "yield": dense(x[[0, 1]], [1, 4], NOISE, GRID),
        "cost": dense(x[[0, 2, 3]], [2, 5, 7], [0.5, NOISE, NOISE], GRID),
        "heat": dense(x[[0, 1, 3]], [3, 8, 6], NOISE, GRID),
    }
    for name, found in bandit.predict(GRID).items():
        np.testing.assert_allclose(torch.stack([*found]).cpu(), expected[name], atol=1e-8)
    history = bandit.history()
    assert [*history] == ["trial", "x0", "x1", "yield", "cost", "heat", "cost_noise", "state"]
    (other := tb.Bandit(SQUARE, outcomes=TRADED)).observe(history)
    assert other.history().equals(history)


@pytest.mark.parametrize("confidence", [0.6, 0.99])
def test_best_is_the_best_arm_that_is_feasible_with_the_stated_probability(confidence):
    bandit, x = tb.Bandit(tb.Arms(GRID), model=known_prior(), outcomes=LIMITED), GRID[::4]
    values = x.sum(1) - 0.5
    bandit.observe(x, {"yield": values + 0.1 * x[:, 0], "heat": values})
    chance = norm.cdf(0.5, *dense(x, values, NOISE, GRID))
    worth = dense(x, values + 0.1 * x[:, 0], NOISE, GRID)[0]
    best = bandit.best(confidence=confidence)
    assert best.feasible
    assert best.probability.item() == pytest.approx(chance[best.arm])
    assert best["yield"].mean.item() == pytest.approx(worth[chance >= confidence].max())


def test_best_says_that_nothing_is_feasible():
    bandit = tb.Bandit(LINE, outcomes=LIMITED, problems=2)
    x = torch.linspace(0, 1, 6, dtype=torch.float64)
    bandit.observe(x[:, None], {"yield": x.expand(2, -1), "heat": torch.stack([x + 2, x])})
    assert bandit.best().feasible.tolist() == [False, True]
    assert bandit.best().x.isnan().tolist() == [[True], [False]]
    best = bandit.problem(0).best()
    assert not best
    assert "nothing is feasible with probability 0.95" in repr(best)
    with pytest.raises(ValueError, match="nothing is feasible"):
        _ = best.params
    assert bandit.front().problem.unique().tolist() == [1]


def test_the_front_and_its_volume_match_those_worked_out_on_paper():
    bandit = measured()
    front = bandit.front()
    assert front.arm.tolist() == [3, 1, 0]
    for name in TRADED:
        assert front[f"{name}_observed"].tolist() == RESULTS[name][[3, 1, 0]].tolist()
        assert front[name].tolist() == pytest.approx(front[f"{name}_observed"].tolist(), abs=0.05)
    volume = 1 * (2 - 1) + 3 * (5 - 2) + 4 * (6 - 5)
    assert bandit.hypervolume({"yield": 0, "cost": 6}) == pytest.approx(volume, rel=0.02)
    assert measured(problems=2).hypervolume([0, 6]).tolist() == pytest.approx(
        [volume] * 2, rel=0.02
    )


def test_outcomes_with_models_of_their_own_are_saved_and_exported(tmp_path):
    goals = {"clicks": tb.Maximize(), "delay": tb.AtMost(2)}
    bandit = tb.Bandit(LINE, model={"clicks": tb.GP(likelihood="bernoulli")}, outcomes=goals)
    for trial in bandit.ask(6):
        x = trial.x.item()
        bandit.tell(trial, {"clicks": int(20 * x), "delay": 3 * x}, count={"clicks": 20})
    with pytest.raises(ValueError, match="clicks: with the Bernoulli likelihood"):
        bandit.tell(bandit.ask(), {"clicks": 3})
    bandit.save(tmp_path / "bandit")
    loaded, x = tb.Bandit.load(tmp_path / "bandit"), torch.tensor([[0.4]], dtype=torch.float64)
    assert loaded.history().equals(bandit.history())
    assert torch.equal(loaded.score(x), bandit.score(x))
    assert torch.equal(loaded.ask().x, bandit.ask().x)
    assert loaded.predict(x)["clicks"].mean.item() == pytest.approx(0.4, abs=0.12)
    assert loaded.model.keys() == loaded.hyperparameters.keys() == goals.keys()
    exported = loaded.to_botorch(outcome="delay").posterior(x).mean
    assert exported.item() == pytest.approx(loaded.predict(x)["delay"].mean.item())


def test_a_safe_policy_cannot_take_over(tmp_path):
    bandit = tb.Bandit(LINE, outcomes=LIMITED)
    bandit.save(tmp_path / "bandit")
    with pytest.raises(ValueError, match="cannot take over"):
        bandit.policy = tb.SafeUCB()
    with pytest.raises(ValueError, match="cannot take over"):
        tb.Bandit.load(tmp_path / "bandit", policy=tb.SafeUCB())
    assert bandit.policy == tb.UCB()
    safe = tb.Bandit(LINE, tb.SafeUCB(), outcomes=LIMITED, design=tb.designs.Given([[0.1]]))
    safe.policy = tb.SafeUCB(risk=0.001)
    safe.save(tmp_path / "safe")
    assert tb.Bandit.load(tmp_path / "safe").ask().x.tolist() == [0.1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.tell(0, 3.0), "by name"),
        (lambda b: b.tell(0, {"yeld": 3}), "has 'yeld', but the outcomes are"),
        (lambda b: b.tell(0, {"yield": 3}, noise=0.1), "give noise by name"),
        (lambda b: b.observe([0.1, 0.2], {"yield": [1, 2], "heat": [1]}), r"heat must have shape"),
        (lambda b: b.best(confidence=95), "between 0 and 1"),
        (lambda b: b.hypervolume({"heat": 1}), "the objectives are"),
        (lambda b: tb.Bandit(LINE).front(), "needs named outcomes"),
    ],
)
def test_a_mistake_about_outcomes_is_named(call, message):
    bandit = tb.Bandit(LINE, outcomes=LIMITED)
    bandit.ask()
    with pytest.raises(ValueError, match=message):
        call(bandit)
    assert bandit.history().state.tolist() == ["pending"]


def test_a_figure_shows_the_outcome_that_is_chosen():
    bandit = tb.Bandit(LINE, model=known_prior(), outcomes=LIMITED)
    bandit.observe([0.1, 0.9, 0.3, 0.5], {"yield": [1, 9, 3, 2], "heat": [0, 1, 0.2, math.nan]})
    progress = tb.plot.progress(bandit)
    (leader,) = (line for line in progress.lines if line.get_label() == "best so far")
    assert (progress.get_ylabel(), leader.get_ydata().tolist()) == ("yield", [1, 1, 3, 3])
    heat = tb.plot.posterior(bandit, outcome="heat")[0]
    lines = {line.get_label(): line for line in heat.lines}
    assert [*lines["limit"].get_ydata()] == [0.5, 0.5]
    x, y = lines["prediction"].get_data()
    np.testing.assert_allclose(y, bandit.predict(x)["heat"].mean, atol=1e-6)
    with pytest.raises(ValueError, match="say which outcome"):
        tb.plot.progress(measured())


def test_pandas_own_missing_value_is_missing():
    bandit = tb.Bandit(tb.Box([0], [1]), outcomes={"a": tb.Maximize(), "b": tb.AtMost(1)})
    bandit.tell(bandit.ask(), {"a": 1.0, "b": pd.NA})
    bandit.observe([0.1, 0.2], pd.DataFrame({"a": [1, 2], "b": [None, 0]}, dtype="Int64"))
    assert bandit.history().b.isna().tolist() == [True, True, False]
