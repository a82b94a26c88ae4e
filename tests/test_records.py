import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchbandit as tb

SQUARE = tb.Box([0, 0], [1, 2])
NAMES = ["mean", "std", "truth", "alpha", "hyperparameters"]
OWN = {
    "seen": lambda posterior, round, actions: round.data.present.sum(1),
    "where": lambda posterior, round, actions: actions.x.mul_(2),
    "t": lambda posterior, round, actions: round.t,
}


def cost(x):
    return 100 + 30 * ((x[..., 0] - 0.3) ** 2 + (x[..., 1] - 0.7) ** 2)


ENV = tb.Env(cost, SQUARE, noise=0.5, optimum=100, minimize=True)


def test_records_match_a_dense_posterior_at_the_action_before_its_reward(device):
    kernel = gpytorch.kernels.RBFKernel().double()
    model, policy = tb.GP(kernel, noise=0.25, learn=False), tb.UCB(lambda t: 1 + t)
    run = tb.simulate(ENV, policy, 2, 6, model, device, record=NAMES, delay=1)
    assert_close(run.records["truth"], cost(run.actions))
    assert run.records["alpha"].tolist() == [[2, 3, 4, 5, 6, 7]] * 2
    for problem, t in itertools.product(range(2), range(6)):
        told = slice(max(t - 1, 0))
        full = kernel(run.actions[problem]).to_dense().detach().numpy()
        weights = np.linalg.solve(full[told, told] + 0.25 * np.eye(told.stop), full[told, t])
        mean = weights @ run.rewards[problem, told].numpy()
        assert run.records["mean"][problem, t] == pytest.approx(mean)
        assert run.records["std"][problem, t] ** 2 == pytest.approx(1 - weights @ full[told, t])


def test_a_learned_model_records_what_a_live_bandits_policy_sees():
    run = tb.simulate(ENV, tb.UCB(), 1, 10, record=NAMES)
    bandit, fitted = tb.Bandit(SQUARE, minimize=True), run.records["hyperparameters"]
    for t in range(10):
        trial = bandit.ask()
        posterior, encoded = bandit.posterior(), (trial.x / SQUARE.upper)[None, None]
        seen = [own.item() for own in posterior.in_reward_units(posterior(encoded))]
        assert [run.records[name][0, t] for name in ("mean", "std")] == pytest.approx(seen)
        assert_close(
            {name: own[:, t] for name, own in fitted.items()}, bandit.posterior().hyperparameters
        )
        bandit.tell(trial, run.rewards[0, t])
    assert fitted["converged"].dtype == torch.bool
    assert run.records["alpha"][0].isnan().tolist() == [True] * 5 + [False] * 5


def counting():
    calls = itertools.count()
    return tb.UCB(lambda t: 1 + next(calls))


@pytest.mark.parametrize("make", [tb.UCB, tb.Thompson, tb.Random, counting])
@pytest.mark.parametrize("options", [{}, {"batch": 3}])
def test_recording_changes_no_action(make, options, device):
    plain = tb.simulate(ENV, make(), 2, 10, device=device, **options)
    run = tb.simulate(ENV, make(), 2, 10, device=device, record=[*NAMES, OWN], **options)
    assert torch.equal(run.actions, plain.actions)
    assert torch.equal(run.recommended_action, plain.recommended_action)
    size = options.get("batch", 1)
    assert run.records["seen"].tolist() == [[t // size * size for t in range(10)]] * 2
    assert run.records["t"].tolist() == [list(range(1, 11))] * 2
    assert_close(run.records["where"], 2 * run.actions / SQUARE.upper)
    assert (run.records["mean"][:, -1] - run.records["truth"][:, -1]).abs().max() < 30


def test_records_survive_shards_workers_thinning_and_folders(tmp_path):
    options = {"record": [*NAMES, OWN], "shard_size": 2, "device": "cpu"}
    whole = tb.simulate(ENV, tb.UCB(), 3, 8, **options)
    with ThreadPoolExecutor(2) as pool:
        thin = tb.simulate(ENV, tb.UCB(), 3, 8, every=3, executor=pool, out=tmp_path, **options)
    expected = torch.utils._pytree.tree_map(lambda values: values[:, [2, 5, 7]], whole.records)
    for run in (thin, tb.load_study(tmp_path)["policy"]):
        assert_close(run.records, expected, rtol=0, atol=0, equal_nan=True)
    frame = whole.to_frame()
    np.testing.assert_array_equal(frame["std"], whole.records["std"].flatten())
    assert {"seen", "hyperparameters.converged"} <= set(frame.columns)
    assert "where" not in frame


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (["variance"], "record takes"),
        ([len], "names or a dict"),
        ({"a.b": len}, "full stop"),
        ({"a": lambda *given: torch.zeros(3)}, "leading axis of 2"),
        ({"a": lambda *given: None}, "gave None"),
        ({"a": lambda posterior, round, actions: round.data.reward}, "alike in every round"),
    ],
)
def test_bad_records_are_named(record, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tb.simulate(ENV, tb.UCB(), 2, 3, record=record)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (ENV, {}),
        (tb.Env(cost, SQUARE, duration=lambda x: x[:, 0]), {"workers": 3}),
        (tb.Env(lambda x: cost(x).where(x[:, 0] < 0.6, torch.nan), SQUARE), {"batch": 2}),
        (tb.envs.Bernoulli({"a": 0.2, "b": 0.7}), {}),
        (tb.envs.Contextual(lambda x, c: cost(x) * c[:, 0], SQUARE, tb.Box(1, 2), optimum=0), {}),
    ],
    ids=["box", "workers", "failures", "arms", "contexts"],
)
def test_a_problem_becomes_a_live_bandit(env, options, tmp_path):
    policy, contexts = tb.UCB(torch.tensor([1.0, 2.0, 3.0])), env.contexts
    longer = tb.simulate(env, policy, 3, 10, device="cpu", **options)
    run = tb.simulate(env, policy, 3, 9, device="cpu", out=tmp_path, **options)
    given = {"context": longer.contexts[2, 9]} if contexts else {}
    for source in (run, tb.load_study(tmp_path)["policy"], pickle.loads(pickle.dumps(run))):
        bandit = source.bandit(2)
        np.testing.assert_array_equal(bandit.history().reward, run.rewards[2])
        assert_close(bandit.best(**given).x, run.recommended_action[2], atol=1e-4, rtol=0)
        if not options:
            assert_close(bandit.ask(**given).x, longer.actions[2, 9], atol=1e-4, rtol=0)


def test_a_bandit_asks_for_what_a_folder_cannot_hold(tmp_path):
    policy = tb.UCB(lambda t: 2)
    run = tb.simulate(ENV, policy, None, 7, out=tmp_path)
    saved = tb.load_study(tmp_path)["policy"]
    with pytest.raises(ValueError, match=r"run.bandit\(problem, policy=...\)"):
        saved.bandit(0)
    assert torch.equal(saved.bandit(0, policy=policy).ask().x, run.bandit().ask().x)
    with pytest.raises(ValueError, match="no problem 1"):
        run.bandit(1)
    with pytest.raises(ValueError, match="every=1"):
        tb.simulate(ENV, policy, 1, 2, every=2).bandit(0)
