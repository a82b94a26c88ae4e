import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchbandit as tb
from torchbandit.engine import Engine
from torchbandit.study import checkpoint, store

SQUARE, ARMS = tb.Box([0, 0], [1, 1]), tb.Arms(torch.linspace(0, 1, 12))


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., 1] - 0.7) ** 2


def bowl_env(f=bowl, **options):
    return tb.Env(f, SQUARE, noise=0.1, optimum=0, **options)


class Remembering(tb.Policy):
    def score(self, posterior, round):
        round.memory["alpha"] = round.memory.get("alpha", 1) + round.stream.uniform(1)
        return posterior.bound(round.memory["alpha"] * round.data.present.sum(1, keepdim=True) / 9)


class Counting(tb.Policy):
    alpha = 0

    def score(self, posterior, round):
        self.alpha += 1
        return posterior.bound(self.alpha)


class Tiring(tb.Env):
    def draw(self, stream):
        return TiringProblems(self, stream)


class TiringProblems(tb.envs.Problems):
    worn = 0

    def mean(self, play):
        self.worn = self.worn + play.x[:, 0] / 10
        return self.evaluate(play.x) - self.worn


RANDOM_TIME = torch.distributions.Exponential(1.0)
FAILING = bowl_env(lambda x: bowl(x).where(x[..., 0] < 0.55, torch.nan))
CASES = {
    "plain": {},
    "batch and delay": {"batch": 3, "delay": 2, "env": bowl_env(duration=RANDOM_TIME)},
    "workers": {"workers": 4, "env": bowl_env(duration=RANDOM_TIME), "every": 2},
    "thinned failures": {"every": 3, "actions": False, "env": FAILING},
    "values": {"every": 20, "env": tb.Env(bowl, SQUARE), "policy": tb.Random()},
    "records": {"record": ["std", "hyperparameters", {"n": lambda p, r, a: r.data.n}], "every": 2},
    "contexts": {
        "env": tb.envs.Contextual(lambda x, c: x[:, 0] * c[:, 0], ARMS, tb.Box(-1, 1)),
        "delay": 1,
    },
    "drift": {"env": tb.envs.Drifting(ARMS, noise=0.1), "model": tb.GP(forgetting=0.05)},
    "known prior": {"env": (draws := tb.envs.GPSample(ARMS, noise=0.1)), "model": draws.model},
    "no repeats": {"env": draws, "repeats": False, "policy": tb.Thompson(), "batch": 2},
    "textbook": {"model": tb.GP.textbook(), "problems": 1},
    "memory": {"policy": Remembering()},
    "state on the policy": {"policy": Counting(), "every": 2},
    "state on the problems": {"env": Tiring(bowl, SQUARE)},
}


def simulate(rounds, out=None, **changes):
    usual = {"env": bowl_env(), "policy": tb.UCB(), "problems": 3, "shard_size": 2, "device": "cpu"}
    return tb.simulate(**usual | changes, rounds=rounds, out=out)


def assert_identical(run, expected):
    assert_close(run.data, expected.data, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def asked(monkeypatch):
    """The round of every decision that is made."""
    rounds, ask = [], Engine.ask

    def counted(engine, state, *more):
        rounds.append(state.rounds + 1)
        return ask(engine, state, *more)

    monkeypatch.setattr(Engine, "ask", counted)
    return rounds


@pytest.mark.parametrize("name", CASES)
def test_more_rounds_give_the_bits_of_one_long_run(name, tmp_path, asked, device):
    options = CASES[name] | {"device": device}
    expected = simulate(12, **options)
    simulate(4, tmp_path, **options)
    middle = simulate(7, tmp_path, **options)
    asked.clear()
    assert_identical(simulate(12, tmp_path, **options), expected)
    # A user's policy or record is also replayed once, to check its code.
    replays = name in ("records", "memory", "state on the policy")
    assert asked.count(1) == replays + 2 * name.startswith("state")
    assert_identical(tb.load_study(tmp_path)["policy"], expected)
    assert_identical(tb.load_study(tmp_path, rounds=7)["policy"], middle)
    assert len(list(tmp_path.rglob("_0*.safetensors"))) <= 2


def test_old_horizons_stay_and_pandas_sees_each_round_once(tmp_path):
    short, long = simulate(6, tmp_path), simulate(9, tmp_path)
    assert_identical(simulate(6, tmp_path), short)
    with pytest.raises(ValueError, match="rounds=9, not 8"):
        simulate(8, tmp_path)
    with pytest.raises(ValueError, match=r"after \[6, 9\] rounds"):
        tb.load_study(tmp_path, 8)
    next(tmp_path.rglob("*2.parquet")).unlink()
    assert_identical(simulate(9, tmp_path), long)
    frame = pd.read_parquet(tmp_path / "shards").sort_values(["problem", "round"])
    assert frame.reward.tolist() == long.rewards.flatten().tolist()


@pytest.mark.parametrize("writes", range(6))
def test_a_kill_while_extending_loses_nothing(writes, tmp_path, monkeypatch):
    short, allowed = simulate(6, tmp_path), iter(range(writes))

    def dying(path, content, write=store.write_atomically):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch:
        for module in (store, checkpoint, store.parquet):
            patch.setattr(module, "write_atomically", dying)
        with pytest.raises(KeyboardInterrupt):
            simulate(9, tmp_path)
    assert_identical(tb.load_study(tmp_path)["policy"], short)
    assert_identical(simulate(10, tmp_path), simulate(10))


@pytest.mark.parametrize("lost", ["damaged", "too large"])
def test_without_a_state_the_old_rounds_are_played_again(lost, tmp_path, monkeypatch, asked):
    options = {"env": tb.envs.Bernoulli([0.2, 0.5]), "every": 5, "actions": False}
    if lost == "too large":
        monkeypatch.setattr(checkpoint, "SMALL_BYTES", 0)
        monkeypatch.setattr(checkpoint, "MOST_TIMES_RESULTS", 1)
    simulate(7, tmp_path, **options)
    states = list(tmp_path.rglob("_0*"))
    assert bool(states) == (lost == "damaged")
    for path in states:
        path.write_bytes(path.read_bytes()[:-4] + b"....")
    asked.clear()
    run = simulate(12, tmp_path, **options)
    assert asked.count(1) == 2
    assert_identical(run, simulate(12, **options))


def test_a_shard_that_would_outgrow_memory_is_refused_before_any_work(tmp_path, monkeypatch):
    options = {"problems": 64, "shard_size": None}
    short = simulate(2, tmp_path, **options)
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(available=2**30))
    with pytest.raises(MemoryError, match="saved shard of 64 problems"):
        simulate(2000, tmp_path, **options)
    assert_identical(simulate(2, tmp_path, **options), short)


def test_old_rounds_that_come_out_differently_are_refused(tmp_path):
    short = simulate(6, tmp_path, policy=tb.UCB(lambda t: 1))
    for path in tmp_path.rglob("_0*"):
        path.unlink()
    with pytest.warns(UserWarning, match="trace"), pytest.raises(ValueError, match="differently"):
        simulate(9, tmp_path, policy=tb.UCB(lambda t: 9))
    assert_identical(tb.load_study(tmp_path)["policy"], short)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:This process")
def test_other_processes_extend_and_check_a_study(tmp_path):
    options = CASES["workers"] | CASES["records"] | {"policy": tb.UCB(lambda t: t / 4)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        simulate(7, tmp_path, executor=pool, **options)
        assert_identical(simulate(9, tmp_path, executor=pool, **options), simulate(9, **options))
        with pytest.raises(ValueError, match="another alpha in round 6"):
            simulate(9, tmp_path, executor=pool, **options | {"policy": tb.UCB(lambda t: t)})
