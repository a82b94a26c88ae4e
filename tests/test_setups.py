import heapq
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
from matplotlib import pyplot

import torchbandit as tb

SQUARE = tb.Box([0, 0], [1, 1])


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., 1] - 0.7) ** 2


def slow_to_the_right(x):
    return 0.1 + 3 * x[..., 0] ** 2


def timed(duration=slow_to_the_right, **options):
    return tb.Env(bowl, SQUARE, noise=0.05, optimum=0, duration=duration, **options)


def test_each_setup_gives_what_its_options_give_alone(device):
    model, design = tb.GP(noise=0.01), tb.designs.Uniform(3)
    alone = {
        "plain": {"batch": 2},
        "model": {"batch": 2, "model": model},
        "design": {"batch": 2, "design": design},
        "delay": {"batch": 2, "delay": 1},
        "workers": {"workers": 3},
    }
    entries = {
        name: tb.Setup(tb.UCB(), **{name: own[name]}) for name, own in list(alone.items())[1:]
    }
    study = tb.compare(timed(), {"plain": tb.UCB()} | entries, 2, 9, batch=2, device=device)
    for name, options in alone.items():
        run = tb.simulate(timed(), tb.UCB(), 2, 9, device=device, **options)
        assert torch.equal(study[name].actions, run.actions)
        assert torch.equal(study[name].times, run.times)
    assert len({run.actions.sum().item() for run in study.values()}) == len(alone)
    assert torch.equal(
        tb.simulate(timed(), entries["workers"], 2, 9, device=device).times, run.times
    )


@pytest.mark.parametrize(
    "env", [timed(), tb.envs.Bernoulli(np.linspace(0, 1, 9))], ids=["box", "arms"]
)
def test_policies_share_their_first_points_whatever_else_is_in_the_study(env):
    study = tb.compare(env, {"ts": tb.Thompson(), "random": tb.Random()}, 3, 8)
    assert torch.equal(study["ts"].actions[:, :5], study["random"].actions[:, :5])
    assert not torch.equal(study["ts"].actions, study["random"].actions)
    assert torch.equal(tb.simulate(env, tb.Random(), 3, 8).actions, study["random"].actions)


def test_a_given_design_is_played_exactly_in_every_shard():
    points = torch.rand(5, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    run = tb.simulate(timed(), tb.Random(), 5, 3, design=tb.designs.Given(points), shard_size=2)
    assert torch.equal(run.actions[:, :2], points)


def test_workers_match_a_live_bandit_with_a_queue_of_events(device):
    run = tb.simulate(timed(), tb.UCB(), 1, 16, workers=3, device=device)
    bandit, running, now = tb.Bandit(SQUARE, device=device), [], 0
    for t in range(16):
        if len(running) == 3:
            now, finished = heapq.heappop(running)
            bandit.tell(finished, run.rewards[0, finished])
        x = bandit.ask().x.cpu()
        torch.testing.assert_close(x, run.actions[0, t], atol=1e-6, rtol=0)
        heapq.heappush(running, (end := now + slow_to_the_right(x).item(), t))
        assert run.times[0, t] == pytest.approx(end, abs=1e-4)
    assert (run.times.diff() < 0).any()


def test_each_problem_has_workers_of_its_own():
    env = timed(torch.distributions.Exponential(1.0))
    whole, apart = (tb.simulate(env, tb.UCB(), 3, 11, workers=4, shard_size=n) for n in (3, 1))
    assert torch.equal(whole.times, apart.times)
    torch.testing.assert_close(whole.actions, apart.actions, atol=1e-5, rtol=0)


@pytest.mark.parametrize("duration", [2, lambda x: 2 + 0 * x[:, 0]], ids=["number", "function"])
def test_equal_durations(duration):
    options = [{}, {"batch": 3}, {"delay": 2}, {"workers": 3}, {"batch": 2, "delay": 1}]
    runs = [tb.simulate(timed(duration), tb.UCB(), 2, 9, **own) for own in options]
    threes = [2, 2, 2, 4, 4, 4, 6, 6, 6]
    expected = [list(range(2, 20, 2)), threes, threes, threes, [2, 2, 2, 4, 4, 6, 6, 8, 8]]
    assert [run.times.tolist() for run in runs] == [[times] * 2 for times in expected]
    assert torch.equal(runs[2].actions, runs[3].actions)


def test_a_batch_waits_for_its_slowest():
    run = tb.simulate(timed(), tb.Random(), 3, 12, batch=4, recommend=False)
    durations = slow_to_the_right(run.actions).view(3, 3, 4)
    slowest = durations.amax(2, keepdim=True)
    torch.testing.assert_close(run.times, (slowest.cumsum(1) - slowest + durations).flatten(1))
    np.testing.assert_array_equal(run.to_frame().time, run.times.flatten())


@pytest.mark.parametrize("duration", [torch.distributions.Exponential(0.5), scipy.stats.gamma(3)])
def test_random_durations_follow_their_distribution_and_are_shared(duration, device):
    policies = {"one": tb.Random(), "other": tb.Setup(tb.Random(), design=tb.designs.Sobol(0))}
    study = tb.compare(timed(duration), policies, 200, 5, recommend=False, device=device)
    assert torch.equal(study["one"].times, study["other"].times)
    taken = np.diff(study["one"].times.numpy(), prepend=0).ravel()
    reference = duration if hasattr(duration, "ppf") else scipy.stats.expon(scale=2)
    assert scipy.stats.kstest(taken, reference.cdf).pvalue > 0.01


def test_problems_may_give_their_own_durations():
    class Slowing(tb.envs.Problems):
        def duration(self, play):
            return play.t

    env = timed(1)
    env.draw = lambda stream: Slowing(env, stream)
    assert tb.simulate(env, tb.Random(), None, 4).times.tolist() == [1, 3, 6, 10]


def test_regret_by_time_counts_only_what_has_finished():
    env = timed(torch.distributions.Exponential(1.0))
    setups = {"async": tb.Setup(tb.Random(), workers=4), "sync": tb.Setup(tb.Random(), batch=4)}
    study = tb.compare(env, setups, 30, 12, recommend=False)
    thin = tb.compare(env, setups, 30, 12, recommend=False, every=5)
    curves = study.curves(x="time")
    for name, run in study.items():
        curve = curves[curves.policy == name]
        finished = run.times.numpy()[..., None] <= curve.time.to_numpy()
        regret = np.where(finished, run.regret.numpy()[..., None], np.nan)
        np.testing.assert_allclose(curve.simple_regret, np.nanmin(regret, 1).mean(0))
        np.testing.assert_allclose(curve.cumulative_regret, np.nansum(regret, 1).mean(0))
        np.testing.assert_allclose(curve.average_regret, np.nanmean(regret, 1).mean(0))
        assert finished[..., -1].all()
        assert torch.equal(thin[name].times, run.times[:, [4, 9, 11]])
        lagging = thin[name].measure_by_time("cumulative", curve.time).numpy()
        assert (lagging <= np.nansum(regret, 1) + 1e-12).all()
        np.testing.assert_allclose(lagging[:, -1], run.cumulative_regret[:, -1])
    axes = study.plot("simple", x="time")
    np.testing.assert_array_equal(axes.lines[1].get_xydata(), curve[["time", "simple_regret"]])
    assert axes.get_xlabel() == "Time"
    pyplot.close(axes.figure)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tb.Setup(tb.UCB(), workers=2, batch=2), "no batch or delay"),
        (lambda: tb.Setup(tb.UCB(), workers=0), "workers must be"),
        (lambda: timed(-1), "positive number"),
        (lambda: tb.simulate(timed(lambda x: x[:, 0] - 0.5), tb.Random()), "not negative"),
        (lambda: tb.simulate(timed(lambda x: x[0]), tb.Random(), 2), "vectorized=False"),
        (lambda: tb.simulate(timed(), tb.UCB(), design=5), "design must be"),
        (lambda: tb.compare(timed(), {"a": tb.Random()}, 1, 1).curves(x="cost"), "x must be"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


class Counting(tb.Policy):
    """Plays a point that shows its own count of rounds, and its problem's entry of a tensor."""

    uses_model = False

    def __init__(self, places):
        self.places, self.count = places, 0

    def choose(self, posterior, round):
        self.count += 1
        x = torch.stack([self.places, torch.full_like(self.places, self.count / 10)], 1)
        return round.first_allowed(x)


@pytest.mark.parametrize("way", ["here", "threads", "resumed"])
def test_state_and_tensors_on_a_policy_stay_with_their_problems(way, tmp_path):
    places = torch.linspace(0, 1, 7, dtype=torch.float64)
    policies = {"own": Counting(places), "ucb": tb.UCB(10 * places)}
    options = {"design": tb.designs.Sobol(0), "shard_size": 3, "record": "alpha", "device": "cpu"}
    if way == "resumed":
        options["out"] = tmp_path
        tb.compare(timed(), policies, 7, 2, **options)
        for path in tmp_path.rglob("*3-*6.parquet"):
            path.unlink()
    with ThreadPoolExecutor(2) as pool:
        executor = pool if way == "threads" else None
        study = tb.compare(timed(), policies, 7, 4, executor=executor, **options)
    assert torch.equal(study["own"].actions[..., 0], places.unsqueeze(1).expand(7, 4))
    assert study["own"].actions[..., 1].tolist() == [[0.1, 0.2, 0.3, 0.4]] * 7
    assert torch.equal(study["ucb"].records["alpha"], 10 * places.unsqueeze(1).expand(7, 4))
    assert policies["own"].count == 0


def test_mistakes_in_a_setup_are_named():
    with pytest.raises(ValueError, match=r"scipy\.stats"):
        tb.envs.Branin(duration=torch.distributions.Gamma(2.0, 2.0))
    with pytest.raises((TypeError, ValueError), match=r"tb\.designs\.Given"):
        tb.simulate(tb.envs.Branin(), tb.UCB(), 2, 3, design=torch.zeros(3, 2))
    for minimize in (False, True):
        env = tb.Env(lambda x: x.square().sum(-1), tb.Box([0], [1]), optimum=0, minimize=minimize)
        summary = tb.compare(env, {"random": tb.Random()}, problems=3, rounds=4).summary()
        assert ("beat the stated optimum" in " ".join(str(summary).split())) != minimize
