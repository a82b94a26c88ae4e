"""Policies that remember, read the data, or hold a setting for each problem."""

import math
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import torchbandit as tb

GRID = torch.linspace(0, 1, 25, dtype=torch.float64)
ARMS, LINE = tb.Arms(GRID), tb.Box([0], [1])
MANUAL = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")


def source_of(name):
    return re.search(rf"^class {name}\(.*?(?=\n\n\n)", MANUAL, re.M | re.S)[0]


def from_the_manual(name):
    namespace = {"tb": tb, "torch": torch, "math": math, "__name__": "manual"}
    exec(source_of(name), namespace)
    return namespace[name]()


def wave(x):
    return (7 * x[..., 0]).sin() + x[..., 0]


def play(bandit, rounds):
    played = []
    for _ in range(rounds):
        played.append((trial := bandit.ask()).x.cpu())
        bandit.tell(trial, wave(trial.x) + 0.1 * math.sin(5 * trial.id))
    return torch.stack(played)


STATEFUL = pytest.mark.parametrize("name", ["Hedge", "PhasedElimination", "UCB1"])


@STATEFUL
def test_a_short_policy_gives_the_same_run_in_any_shards(name, device):
    assert len(source_of(name).splitlines()) < 25
    env, policy = tb.Env(wave, ARMS, noise=0.1), from_the_manual(name)
    whole, sharded = (
        tb.simulate(env, policy, 5, 34, device=device, shard_size=size) for size in (5, 2)
    )
    assert torch.equal(whole.arms, sharded.arms)


@STATEFUL
def test_it_is_saved_and_resumed_in_any_round(name, tmp_path, device):
    policy = from_the_manual(name)
    unbroken, bandit = (tb.Bandit(ARMS, policy, problems=2, device=device) for _ in range(2))
    for expected in play(unbroken, 30):
        bandit.save(tmp_path / "bandit")
        bandit = tb.Bandit.load(tmp_path / "bandit", policy=policy, device=device)
        assert torch.equal(play(bandit, 1)[0], expected)


def test_ucb1_matches_numpy():
    rewards = np.random.default_rng(0).random((60, 4)) * [0.5, 1, 0.7, 0.9]
    bandit = tb.Bandit(tb.Arms(4), from_the_manual("UCB1"), minimize=True)
    pulls, totals = np.zeros(4), np.zeros(4)
    for t, row in enumerate(rewards, 1):
        trial = bandit.ask()
        arm = t - 1 if t <= 4 else (totals / pulls + np.sqrt(2 * np.log(t) / pulls)).argmax()
        assert trial.arm == arm
        bandit.tell(trial, -row[arm])
        pulls[arm], totals[arm] = pulls[arm] + 1, totals[arm] + row[arm]


def spy(seen, uses_model=True):
    def choose(self, posterior, round):
        seen.append((round.data, dict(round.memory)))
        round.memory.setdefault("turns", round.data.x.new_zeros(len(round.data.x), 1)).add_(1)
        round.memory["last"] = round.t
        if round.t == 99:
            raise ZeroDivisionError
        return round.random()

    return type("Spy", (tb.Policy,), {"choose": choose, "uses_model": uses_model})()


@pytest.mark.parametrize("uses_model", [True, False])
def test_the_data_are_every_reading_in_order_of_arrival(uses_model):
    seen = []
    bandit = tb.Bandit(ARMS, spy(seen, uses_model), problems=2, design=tb.designs.Sobol(0))
    bandit.observe([3, 3], [[1, 2], [3, math.nan]], context=[[0.5], [0.7]])
    first, second, cancelled = (bandit.begin(arm, context=[arm]) for arm in (7, 8, 9))
    bandit.tell(second, [5, 6], noise=0.1)
    bandit.tell(first, [7, 8], where=[False, True])
    bandit.cancel(cancelled)
    bandit.ask(context=[0])
    data = seen[-1][0]
    assert data.arm.tolist() == [[3, 3, 8, 7]] * 2
    assert data.reward.tolist() == [[1, 2, 5, 0], [3, 0, 6, 8]]
    assert data.present.tolist() == [[True, True, True, False], [True, False, True, True]]
    assert torch.equal(data.x[0, :, 0], GRID[[3, 3, 8, 7]])
    assert data.context[0, :, 0].tolist() == [0.5, 0.7, 8, 7]


def test_a_failed_ask_leaves_the_memory_as_it_was():
    seen = []
    bandit = tb.Bandit(LINE, spy(seen, uses_model=False))
    bandit.ask(97)
    with pytest.raises(ZeroDivisionError):
        bandit.ask(2)
    bandit.ask()
    assert bandit._look(None).progress[0].state.memory == {
        "turns": torch.tensor([[98.0]]),
        "last": 98,
    }


def test_memory_outlives_a_change_of_model_but_not_of_policy(tmp_path):
    seen = []
    bandit = tb.Bandit(LINE, policy := spy(seen))
    play(bandit, 9)
    bandit.save(tmp_path / "bandit")
    tb.Bandit.load(tmp_path / "bandit", policy=policy, model=tb.GP(noise=0.1)).ask()
    assert (seen[-1][0].n, seen[-1][1]["last"]) == (9, 9)
    tb.Bandit.load(tmp_path / "bandit", policy=tb.UCB()).save(tmp_path / "bandit")
    tb.Bandit.load(tmp_path / "bandit", policy=policy).ask()
    assert seen[-1][1] == {}


def test_a_policy_that_takes_over_sees_the_earlier_data():
    seen, bandit = [], tb.Bandit(LINE)
    played = play(bandit, 7)
    bandit.policy = spy(seen)
    bandit.ask()
    assert torch.equal(seen[0][0].x[0], played)


@pytest.mark.parametrize(
    ("value", "message"), [([1, 2], "not list"), (torch.zeros(5), "leading axis of 2")]
)
def test_what_memory_cannot_hold_is_named(value, message):
    class Hoarding(tb.Random):
        def choose(self, posterior, round):
            round.memory["kept"] = value
            return round.random()

    bandit = tb.Bandit(LINE, Hoarding(), problems=2)
    with pytest.raises((TypeError, ValueError), match=f"'kept'.*{message}"):
        bandit.ask()
    assert not bandit.pending


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, t):
        self.calls += 1
        return self.calls % 4


class Hoarder(tb.Policy):
    """State in a class attribute, in a nested container and in a network, beside a lock."""

    shared = torch.zeros(())

    def __init__(self):
        self.nested, self.lock = {"log": []}, threading.Lock()
        self.network = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        self.network.weight.zero_()

    def score(self, posterior, round):
        self.shared += 1
        self.nested["log"].append(round.t)
        self.network.weight += 1
        total = self.shared + 2 * len(self.nested["log"]) + 4 * self.network.weight.sum()
        return posterior.bound(total.item() % 5)


@pytest.mark.parametrize("policy", [Hoarder(), tb.UCB(Counter())], ids=["policy", "schedule"])
def test_state_on_the_object_reaches_no_other_run(policy):
    env = tb.Env(wave, ARMS, noise=0.1)
    whole, sharded = (tb.simulate(env, policy, 4, 12, shard_size=size) for size in (4, 1))
    assert torch.equal(whole.arms, sharded.arms)
    assert torch.equal(*(play(tb.Bandit(ARMS, policy), 12) for _ in range(2)))


ALPHAS = torch.tensor([0.0, 9, 0, 9, 9, 0], dtype=torch.float64)


class Weighted(tb.Policy):
    def __init__(self, weights):
        self.settings = {"weights": weights}

    def score(self, posterior, round):
        return posterior.bound(torch.as_tensor(self.settings["weights"]).reshape(-1, 1))


class Global(tb.schedules.Schedule):
    def alpha(self, round):
        return ALPHAS


@pytest.mark.parametrize(
    "policy",
    [
        tb.UCB(ALPHAS),
        tb.UCB(ALPHAS[:, None]),
        tb.UCB(lambda t: ALPHAS.numpy()),
        tb.UCB(Global()),
        Weighted(ALPHAS),
        Weighted(ALPHAS[:, None].numpy()),
    ],
)
def test_each_problem_keeps_its_own_setting_in_any_shard(policy):
    env = tb.Env(wave, ARMS, noise=0.1)
    timid, bold = (tb.simulate(env, tb.UCB(alpha), 6, 12).arms for alpha in (0.0, 9.0))
    assert (timid != bold).any(1).all()
    run = tb.simulate(env, policy, 6, 12, shard_size=4)
    assert torch.equal(run.arms, torch.where(ALPHAS[:, None] > 0, bold, timid))


def test_a_value_for_each_arm_is_not_taken_for_one_for_each_problem():
    class Favouring(tb.Random):
        bonus = torch.tensor([0.0, 0, 1])

        def choose(self, posterior, round):
            return round.pick(round.all_arms, self.bonus.expand(round.stream.problems, 3))

    run = tb.simulate(tb.envs.Bernoulli([0.1, 0.2, 0.3]), Favouring(), 3, 9, shard_size=2)
    assert (run.arms[:, -3:] == 2).all()


def test_alphas_of_the_wrong_length_are_refused():
    with pytest.raises(ValueError, match="need 5 rows"):
        tb.simulate(tb.Env(wave, LINE), tb.UCB(ALPHAS), 5, 8)
