"""`SafeUCB` keeps within its limits, and still widens the safe set."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

import torchbandit as tb
from tests.dense import kernel_pair, posterior

GOALS = {"gain": tb.Maximize(), "load": tb.AtMost(1)}
SQUARE = tb.Box([0, 0], [1, 1])
QUIET = {"progress": False, "device": "cpu"}


def test_under_the_true_prior_every_new_action_is_as_safe_as_promised():
    module, kernel = kernel_pair("rbf", [0.3, 0.3], 1)
    goals = {"gain": tb.Maximize(), "a": tb.AtLeast(0), "b": tb.AtMost(0)}
    env = tb.envs.GPOutcomes(SQUARE, goals, module, 0.05, start=[0.5, 0.5])
    run = tb.simulate(env, tb.SafeUCB(0.02), 4, 25, model=env.model, **QUIET)
    risks = []
    for problem, x in enumerate(run.actions.numpy()):
        for t in range(1, 25):
            risk = 0
            for name, sign in (("a", 1), ("b", -1)):
                told = sign * run.rewards[name][problem, :t].numpy()
                mean, covariance = posterior(kernel, x[:t], told, 0.05**2, x[t : t + 1])
                risk += norm.cdf(0, mean[0], covariance[0, 0] ** 0.5)
            risks.append(risk)
    # It does go to the edge of what it may risk.
    assert 0.005 < max(risks) <= 0.02


@pytest.mark.parametrize(
    "space",
    [
        SQUARE,
        tb.Space(a=tb.Real(0, 1, step=0.1), b=tb.Real(0, 1)),
        tb.Space(a=tb.Real(0, 1, step=0.1), b=tb.Real(0, 1, step=0.05)),
    ],
    ids=["box", "mixed", "grid"],
)
def test_a_learned_model_widens_to_the_best_safe_action(space):
    def f(x):
        return {"gain": x.sum(-1), "load": x[..., 0] + x[..., 1] ** 2}

    env = tb.Env(f, space, 0.01, outcomes=GOALS)
    run = tb.simulate(env, tb.SafeUCB(), 8, 50, design=tb.designs.Given([[0.1, 0.1]]), **QUIET)
    assert run.violations.double().mean() <= 0.01
    assert run.recommended_values["gain"].min() > 1.14


def test_an_untried_category_is_never_presumed_safe():
    space = tb.Space(drug=tb.Choice(["a", "b"]), dose=tb.Real(0, 1))
    start = tb.designs.Given([{"drug": "a", "dose": 0.1}])
    bandit = tb.Bandit(space, tb.SafeUCB(), outcomes=GOALS, design=start)
    for _ in range(20):
        dose = (trial := bandit.ask()).params["dose"]
        bandit.tell(trial, {"gain": dose, "load": 2 * dose})
    assert set(bandit.history().drug) == {"a"}
    assert 0.45 < bandit.history().dose.max() <= 0.5


def test_a_plate_that_is_asked_for_at_once_does_not_lean_on_its_own_pending_trials():
    bandit = tb.Bandit(SQUARE, tb.SafeUCB(), outcomes=GOALS)
    bandit.observe([[0.5, 0.5]], {"gain": [0.0], "load": [0.5]})
    x = torch.stack([trial.x for trial in bandit.ask(12)])
    assert np.linalg.norm(x - 0.5, axis=1).max() < 0.06


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcomes": None}, "needs outcomes with a constraint"),
        ({"design": tb.designs.Sobol(5)}, "starts from points known to be safe"),
        ({"repeats": False}, "repeats=True"),
        ({}, "no action that can be played is known to be safe"),
    ],
)
def test_it_refuses_to_play_blind(options, message):
    with pytest.raises(ValueError, match=message):
        tb.Bandit(SQUARE, tb.SafeUCB(), **{"outcomes": GOALS} | options).ask()


def test_a_history_without_a_safe_action_is_refused():
    bandit = tb.Bandit(SQUARE, tb.SafeUCB(), outcomes=GOALS)
    bandit.observe([[0.5, 0.5], [0.1, 0.9]], {"gain": [0.0, 1.0], "load": [1.5, 1.2]})
    with pytest.raises(ValueError, match="known to be safe"):
        bandit.ask()


@pytest.mark.parametrize("risk", [0, 0.5, "1%", float("nan")])
def test_a_risk_is_a_small_probability(risk):
    with pytest.raises(ValueError, match="risk is a probability"):
        tb.SafeUCB(risk)


def test_a_start_that_is_not_on_offer_is_not_replaced_by_any_arm():
    arms = tb.Arms(np.linspace(0, 1, 21))
    bandit = tb.Bandit(arms, tb.SafeUCB(), outcomes=GOALS, design=tb.designs.Given([2]))
    with pytest.raises(ValueError, match="known to be safe"):
        bandit.ask(available=[19, 20])
    assert bandit.ask(available=[2, 20]).arm == 2


def test_a_start_that_breaks_the_limit_is_not_repeated():
    bandit = tb.Bandit(SQUARE, tb.SafeUCB(), outcomes=GOALS, design=tb.designs.Given([[0.5, 0.5]]))
    bandit.tell(bandit.ask(), {"gain": 0.0, "load": 3.0})
    with pytest.raises(ValueError, match="have not broken a limit"):
        bandit.ask()


def test_generous_bounds_do_not_make_the_first_steps_long():
    def f(x):
        return {"gain": x.sum(-1), "load": x[..., 0] ** 2 + x[..., 1] / 2}

    env = tb.Env(f, tb.Box([0, 0], [100, 1]), outcomes=GOALS)
    run = tb.simulate(env, tb.SafeUCB(), 4, 35, design=tb.designs.Given([[0.2, 0.2]]), **QUIET)
    assert run.values["load"].max() < 1.5
    assert run.values["gain"].amax(1).min() > 0.9


def test_nothing_draws_a_part_of_a_start_at_random():
    from torchbandit.integrations.optuna import Sampler

    space = tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1))
    with pytest.raises(ValueError, match=r"\['b'\] are missing"):
        tb.optimize(
            lambda a, b: {"gain": a, "load": b},
            space,
            GOALS,
            policy=tb.SafeUCB(),
            start=[{"a": 0.1}],
        )
    with pytest.raises(ValueError, match="cannot be safe"):
        Sampler(policy=tb.SafeUCB())


def test_a_start_moves_to_another_space_with_its_bandit(tmp_path):
    unit, start = tb.Real(0, 1), tb.designs.Given([{"a": 0.2}])
    bandit = tb.Bandit(tb.Space(a=unit), tb.SafeUCB(), outcomes=GOALS, design=start)
    assert bandit.with_space(tb.Space(a=unit, b=unit), fill={"b": 0.5}).ask().params == {
        "a": 0.2,
        "b": 0.5,
    }
    bandit.tell(bandit.ask(), {"gain": 0.0, "load": 0.2})
    bandit.observe([{"a": 0.4}], {"gain": [1.0], "load": [0.4]})
    bandit.with_space(tb.Space(a=tb.Real(0.3, 1))).save(tmp_path / "narrow")
    assert tb.Bandit.load(tmp_path / "narrow").ask().params["a"] == pytest.approx(0.4, abs=0.06)
