"""Studies on environments with outcomes, against measures worked out by hand from the actions."""

import itertools
import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.utils.multi_objective import Hypervolume
from torch.testing import assert_close

import torchbandit as tb
from tests.simulated_cuda import simulated_cuda

SQUARE = tb.Box([0, 0], [1, 1])
LIMITED = {"heat": tb.AtMost(80), "gain": tb.Maximize(), "cost": tb.AtLeast(-1)}
TRADED = {"heat": tb.AtMost(80), "gain": tb.Maximize(0), "cost": tb.Minimize(1.5)}
INFERRED = TRADED | {"gain": tb.Maximize(), "cost": tb.Minimize()}
QUICK = {"model": tb.GP(noise=1e-4, learn=False), "design": tb.designs.Uniform(4)}
EXACTLY = {"atol": 0, "rtol": 0, "equal_nan": True}


def plant(x):
    """Heat is within its limit in a quarter disc of radius √0.8, where gain reaches √1.6."""
    return {"gain": x.sum(-1), "heat": 100 * x.square().sum(-1), "cost": x[..., 0] + x[..., 1] ** 2}


def patchy(x):
    values = plant(x)
    values["cost"] = values["cost"].where(x[..., 0] < 0.6, math.nan)
    return {name: own.where(x[..., 1] > 0.2, math.nan) for name, own in values.items()}


def volumes(actions, reference=(0, 1.5)):
    """BoTorch's hypervolume of the feasible actions so far."""
    measure = Hypervolume(torch.tensor([reference[0], -reference[1]], dtype=torch.float64))
    values = plant(actions)
    gains = torch.stack([values["gain"], -values["cost"]], -1)
    gains[values["heat"] > 80] = -10
    return torch.tensor(
        [[measure.compute(own[: t + 1]) for t in range(len(own))] for own in gains],
        dtype=torch.float64,
    )


def randomly(env, problems=3, rounds=12, **options):
    return tb.simulate(env, tb.Random(), problems, rounds, **QUICK | options)


def test_violations_and_regret_come_from_the_true_values():
    env = tb.Env(plant, SQUARE, {"heat": 30.0}, math.sqrt(1.6), outcomes=LIMITED)
    run = randomly(env, 8, 40)
    truth = plant(run.actions)
    broken = truth["heat"] > 80
    assert_close(run.values, truth)
    assert torch.equal(run.violations, broken.double())
    assert torch.equal(run.feasible, ~broken)
    assert torch.equal(run.cumulative_violations, broken.cumsum(1).double())
    assert ((run.rewards["heat"] > 80) != broken).any()
    assert (run.rewards["heat"] - truth["heat"]).std() == pytest.approx(30, rel=0.15)
    assert torch.equal(run.rewards["gain"], truth["gain"])
    assert_close(run.regret[~broken], math.sqrt(1.6) - truth["gain"][~broken])
    # The worst action, at the origin, has the regret √1.6.
    assert run.regret[broken].min() > math.sqrt(1.6)
    assert_close(run.simple_regret, run.regret.cummin(1).values)
    assert_close(run.cumulative_regret, run.regret.cumsum(1))
    assert_close(run.recommended_values, plant(run.recommended_action))


@pytest.mark.parametrize("goal", [tb.Maximize(), tb.Minimize()], ids=repr)
def test_an_infeasible_arm_is_worse_than_the_worst_feasible_one(goal):
    def f(x):
        return {"gain": goal.sign * x[..., 0], "heat": x[..., 0]}

    arms = tb.Arms([[1.0], [2.0], [5.0]])
    env = tb.Env(f, arms, outcomes={"gain": goal, "heat": tb.AtMost(3)})
    run = randomly(env, 1, 3, design=tb.designs.Given([2, 0, 1]))
    assert run.regret.tolist() == [[pytest.approx(1.4), 1, 0]]
    assert run.recommended_arm.tolist() == [1]


def test_breaking_the_limit_never_wins_where_the_optimum_is_unknown():
    goals = LIMITED | {"gain": tb.Minimize(), "heat": tb.AtLeast(80)}
    setups = {
        name: tb.Setup(tb.Random(), design=tb.designs.Given([point] * 3))
        for name, point in {"poor": [1.0, 1.0], "cheat": [0.0, 0.0]}.items()
    }
    study = tb.compare(tb.Env(plant, SQUARE, outcomes=goals), setups, 2, 3, recommend=False)
    summary = study.summary()
    assert summary.loc["poor", "best_value"] == 2 < summary.loc["cheat", "best_value"]
    assert summary.violation_rate.tolist() == [0, 1]
    for measure in ("cumulative_value", "best_value", "cumulative_violations"):
        assert summary.loc["cheat", f"{measure}_win_rate"] == 0


@pytest.mark.parametrize(("power", "optimum"), [(1, None), (60, 19.0**60)])
def test_that_holds_where_only_a_far_corner_is_feasible(power, optimum):
    def f(x):
        return {"cost": x.sum(-1) ** power, "strength": x.sum(-1)}

    goals = {"cost": tb.Minimize(), "strength": tb.AtLeast(19)}
    env = tb.Env(f, tb.Box([0] * 20, [1] * 20), optimum=optimum, outcomes=goals)
    design = tb.designs.Given([[0.0] * 20, [0.95 + 1e-9] * 20])
    cheat, honest = randomly(env, None, 2, design=design, recommend=False).measure("instant")
    assert cheat > honest > 0


def test_hypervolume_is_botorchs_and_regret_is_what_it_lacks():
    run = randomly(tb.Env(plant, SQUARE, 0.01, optimum=2, outcomes=TRADED))
    assert_close(run.hypervolume, expected := volumes(run.actions))
    assert_close(run.simple_regret, 2 - expected)
    assert_close(run.cumulative_regret, (2 - expected).cumsum(1))
    assert_close(run.recommended_regret, 2 - run.recommended_hypervolume)
    front = torch.tensor(run.bandit(1).front()[["x0", "x1"]].to_numpy())
    assert_close(run.recommended_hypervolume[1], volumes(front[None])[0, -1])


def test_the_optimum_of_four_objectives_is_found_on_a_finite_space():
    goals = {name: tb.Maximize(-1) for name in "abcd"}
    space = tb.Space(row=tb.Int(0, 5))
    table = torch.rand(6, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    env = tb.Env(
        lambda x: dict(zip(goals, table[x[:, 0].long()].T, strict=True)), space, outcomes=goals
    )
    run = randomly(env, 2, 6, repeats=False, recommend=False)
    whole = Hypervolume(-torch.ones(4, dtype=torch.float64)).compute(table)
    assert_close(run.hypervolume + run.regret, torch.full_like(run.regret, whole))
    assert run.regret[:, -1].abs().max() < 1e-12 < run.regret[:, 0].min()


def test_a_large_front_has_botorchs_hypervolume():
    goals = {name: tb.Maximize(0) for name in "abc"}

    def sphere(x):
        return dict(zip(goals, (x / x.norm(dim=-1, keepdim=True)).unbind(-1), strict=True))

    run = randomly(
        tb.Env(sphere, tb.Box([0] * 3, [1] * 3), outcomes=goals), None, 80, recommend=False
    )
    points, measure = torch.stack([*run.values.values()], 1), Hypervolume(torch.zeros(3).double())
    for count in (50, 80):
        assert run.hypervolume[count - 1] == pytest.approx(measure.compute(points[:count]))


def test_an_inferred_reference_is_the_same_whatever_was_played():
    env = tb.Env(plant, SQUARE, outcomes=INFERRED)
    run, other = randomly(env), randomly(env, 1, 4, seed=5)
    assert_close(other.reference, {name: own[:1] for name, own in run.reference.items()})
    corner = [own[0].item() for own in run.reference.values()]
    assert corner == [pytest.approx(-0.1, abs=0.15), pytest.approx(1.1, abs=0.15)]
    assert_close(run.hypervolume, volumes(run.actions, corner))


def test_a_function_of_one_point_may_leave_outcomes_out():
    def one(x):
        return {name: own.item() for name, own in patchy(x).items() if not own.isnan()}

    run = randomly(tb.Env(one, SQUARE, 0.1, 2, vectorized=False, outcomes=LIMITED))
    assert_close(
        run.data, randomly(tb.Env(patchy, SQUARE, 0.1, 2, outcomes=LIMITED)).data, **EXACTLY
    )
    failed, unsure = run.actions[..., 1] <= 0.2, run.actions[..., 0] >= 0.6
    assert torch.equal(run.failures, failed.sum(1))
    assert torch.equal(run.rewards["cost"].isnan(), failed | unsure)
    assert (unsure & ~failed).any()
    assert not run.feasible[failed | unsure].any()
    assert run.regret[failed | unsure].min() > run.regret[run.feasible].max()


def test_each_outcome_has_its_own_kind_of_reward_and_its_own_model():
    def f(x):
        return {"click": x[..., 0], "load": x[..., 1]}

    goals = {"click": tb.Maximize(), "load": tb.AtMost(0.5)}
    env = tb.Env(f, SQUARE, {"load": 0.1}, pays={"click": "bernoulli"}, outcomes=goals)
    models = {"click": tb.GP(likelihood="bernoulli")}
    run = tb.simulate(env, tb.Thompson(), 2, 8, models, record=["mean", "truth"])
    assert run.rewards["click"].unique().tolist() == [0, 1]
    assert_close(run.records["truth"], f(run.actions))
    assert ((run.records["mean"]["click"] - 0.5).abs() < 0.5).all()
    with pytest.raises(ValueError, match="load: "):
        tb.simulate(env, tb.Thompson(), 2, 8, tb.GP(likelihood="bernoulli"))


@pytest.mark.parametrize("timing", [{}, {"batch": 3, "delay": 1}, {"workers": 3}], ids=str)
def test_a_problem_goes_on_as_a_live_bandit(timing):
    env = tb.Env(patchy, SQUARE, 0.01, outcomes=LIMITED, duration=lambda x: 0.1 + x[..., 0])
    run = tb.simulate(env, tb.UCB(), 3, 9, **QUICK, **timing, shard_size=2)
    bandit = run.bandit(2)
    history = bandit.history()
    for name, own in run.rewards.items():
        np.testing.assert_array_equal(history[name], own[2])
    assert_close(bandit.best().likeliest.x, run.recommended_action[2], atol=1e-5, rtol=0)


def test_by_time_only_finished_trials_count():
    env = tb.Env(plant, SQUARE, 0, 2, outcomes=TRADED, duration=lambda x: 0.1 + 5 * x[..., 0])
    run = randomly(env, workers=4, recommend=False)
    for row, time in itertools.product(range(3), (0.05, 2.0, 5.0)):
        done = run.actions[row, run.times[row] <= time]
        volume = volumes(done[None])[0, -1] if len(done) else 0
        assert run.measure_by_time("hypervolume", time)[row, 0] == pytest.approx(volume)
        assert run.measure_by_time("violations", time)[row, 0] == (plant(done)["heat"] > 80).sum()
        if len(done):
            assert run.measure_by_time("simple", time)[row, 0] == pytest.approx(2 - volume)


@pytest.mark.parametrize("goals", [LIMITED, INFERRED], ids=["limit", "front"])
def test_a_folder_gains_rounds_and_counts_those_that_it_does_not_keep(goals, tmp_path):
    calls = []

    def counted(x):
        calls.append(len(x))
        return patchy(x)

    def play(rounds, f=counted, outcomes=goals, **options):
        env = tb.Env(f, SQUARE, 0.01, outcomes=outcomes)
        return tb.simulate(env, tb.UCB(), 10, rounds, **QUICK, delay=1, **options)

    whole = play(11)
    play(7, every=3, out=tmp_path)
    calls.clear()
    longer = play(11, every=3, out=tmp_path, recommend=True)
    assert calls.count(10) < 11 + 4 * whole.has_front
    for run in (longer, tb.load_study(tmp_path)["policy"]):
        for kind in whole.kinds("instant", "cumulative", "simple"):
            assert_close(run.measure(kind), whole.measure(kind)[:, [2, 5, 8, 10]])
        assert_close(run.measure("recommended"), whole.measure("recommended"))
        assert torch.equal(run.failures, whole.failures)
    assert {"reward.heat", "value.gain", "violations"} < {*pd.read_parquet(tmp_path / "shards")}
    with pytest.raises(ValueError, match=r"limit was 80\.0, not 70\.0"):
        play(11, outcomes=goals | {"heat": tb.AtMost(70)}, every=3, out=tmp_path)
    with pytest.raises(ValueError, match=r"another reward\.cost"):
        play(11, lambda x: patchy(x) | {"cost": patchy(x)["cost"] + 1e-5}, every=3, out=tmp_path)


def test_a_folder_replays_a_policy_of_ones_own_and_does_without_traces(tmp_path):
    def play(alpha, rounds=6):
        env, policy = tb.Env(patchy, SQUARE, 0.01, outcomes=INFERRED), tb.UCB(lambda t: alpha)
        return tb.simulate(env, policy, 2, rounds, **QUICK, out=tmp_path)

    first = play(1.0)
    assert_close(play(1.0).data, first.data, **EXACTLY)
    with pytest.raises(ValueError, match="changed, since it gives another"):
        play(3.0)
    for path in tmp_path.rglob("_0*.safetensors"):
        path.unlink()
    with pytest.warns(UserWarning, match="trace are gone"):
        assert torch.equal(play(1.0, 7).hypervolume[:, :6], first.hypervolume)


def test_safe_ucb_starts_each_problem_from_its_own_point():
    env = tb.Env(plant, SQUARE, outcomes=LIMITED)
    starts = torch.tensor([[[0.1, 0.1]], [[0.5, 0.1]], [[0.1, 0.6]]], dtype=torch.float64)
    run = tb.simulate(env, tb.SafeUCB(), 3, 5, design=tb.designs.Given(starts), shard_size=2)
    assert torch.equal(run.actions[:, :1], starts)
    assert not run.violations.any()
    assert len(run.bandit(2).history()) == 5
    with pytest.raises(ValueError, match="known to be safe"):
        tb.simulate(env, tb.SafeUCB())


def test_tables_and_figures_show_what_each_environment_has():
    goals = {"limit": LIMITED, "front": TRADED}
    envs = {name: tb.Env(plant, SQUARE, outcomes=own) for name, own in goals.items()}
    envs["plain"] = tb.Env(lambda x: x.sum(-1), SQUARE)
    study = tb.compare(envs, {"ucb": tb.UCB(), "random": tb.Random()}, 3, 7, **QUICK)
    ours, theirs = (study["front", name].hypervolume[:, -1] for name in ("random", "ucb"))
    row = study.summary().loc["front", "random"]
    assert row.hypervolume == pytest.approx(ours.mean())
    assert row.hypervolume_win_rate == pytest.approx(((ours - theirs).sign().mean() + 1) / 2)
    assert "cumulative violations" in study.summary().to_markdown()
    last = study.curves().query("environment == 'front' and policy == 'random'").iloc[-1]
    assert last.hypervolume == pytest.approx(ours.mean())
    assert study.to_frame().groupby("environment").violations.count().tolist() == [42, 42, 0]
    axes = study.plot(["violations", "hypervolume"])
    assert [own.get_title() for own in axes] == ["limit", "front", "front"]
    assert axes[2].lines[1].get_ydata()[-1] == pytest.approx(ours.mean())
    plt.close(axes[0].figure)
    with pytest.raises(ValueError, match="several objectives"):
        _ = study["limit", "ucb"].hypervolume


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (plant, {"outcomes": None}, "needs outcomes="),
        (plant, {"outcomes": None, "vectorized": False}, "needs outcomes="),
        (plant, {"outcomes": None, "noise": {"heat": 1}}, "only where there are outcomes"),
        (plant, {"noise": {"hate": 1}}, "noise has 'hate'"),
        (plant, {"noise": {"heat": -1}}, "not negative"),
        (plant, {"minimize": True}, r"tb\.Minimize\(\)"),
        (plant, {"outcomes": INFERRED, "optimum": 1}, "needs the reference"),
        (lambda x: x.sum(-1), {}, "must be a dict of the outcomes"),
        (lambda x: {"gian": x.sum(-1)}, {}, "has 'gian'"),
        (lambda x: plant(x) | {"heat": x}, {}, "for 'heat', must map"),
        (lambda x: plant(x) | {"cost": 1e-9 * x.sum()}, {}, "changed with the others"),
    ],
)
def test_a_mistake_is_named(f, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        randomly(tb.Env(f, SQUARE, **{"outcomes": LIMITED} | options))


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.cuda.is_built(), reason="needs the simulator"
)
class TestOnADevice:
    @pytest.mark.parametrize(
        ("goals", "policy"), [(LIMITED, tb.Random()), (INFERRED, tb.UCB())], ids=["limit", "front"]
    )
    def test_no_round_waits(self, goals, policy):
        env, waits = tb.Env(plant, SQUARE, 0.01, outcomes=goals, duration=lambda x: x[..., 0]), []
        options = {"device": "cuda", "workers": 2, "record": "truth", "recommend": False}
        with simulated_cuda() as gpu:
            for rounds in (5, 5, 7):
                gpu.reset()
                tb.simulate(env, policy, 2, rounds, design=QUICK["design"], **options)
                waits.append(dict(gpu.syncs))
        assert waits[2] == waits[1]

    def test_missing_outcomes_give_the_cpus_results(self):
        env = tb.Env(patchy, SQUARE, 0.01, outcomes=INFERRED)
        expected = tb.simulate(env, tb.Random(), 2, 6, **QUICK, device="cpu")
        with simulated_cuda():
            run = tb.simulate(env, tb.Random(), 2, 6, **QUICK, device="cuda")
        assert run.rewards["cost"].isnan().any()
        assert_close(run.data, expected.data, atol=1e-5, rtol=0, equal_nan=True)
