"""Pending trials, partial feedback, known noise, and calls that must be refused."""

import math
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb

SQUARE = tb.Box([0, 0], [1, 1])
GRID = torch.cartesian_prod(*[torch.linspace(0, 1, 9, dtype=torch.float64)] * 2)
SPACES = {
    "box": SQUARE,
    "arms": tb.Arms(GRID),
    "mixed": tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1), c=tb.Int(1, 4), d=tb.Choice(["x", "y"])),
}
LENGTHSCALE, NOISE, ALPHA = 0.5, 0.0625, 2.0


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., 1] - 0.7) ** 2


def play(bandit, rounds):
    for _ in range(rounds):
        trial = bandit.ask()
        bandit.tell(trial, bowl(trial.x))
    return bandit


def known_prior():
    kernel = gpytorch.kernels.RBFKernel().double()
    kernel.lengthscale = torch.tensor(LENGTHSCALE, dtype=torch.float64)
    return tb.GP(kernel, noise=NOISE, learn=False)


def dense(x, rewards, noise, query):
    def kernel(a, b):
        return np.exp(-((a[:, None] - b) ** 2).sum(-1) / (2 * LENGTHSCALE**2))

    x, query = np.asarray(x), np.asarray(query)
    weights = np.linalg.solve(kernel(x, x) + np.eye(len(x)) * noise, kernel(x, query))
    return np.asarray(rewards) @ weights, np.sqrt(1 - (weights * kernel(x, query)).sum(0))


@pytest.mark.parametrize("space", ["box", "arms"])
def test_pending_trials_shrink_the_variance_and_keep_the_mean(space, device):
    bandit = tb.Bandit(SPACES[space], tb.UCB(ALPHA), known_prior(), device=device)
    told = GRID[[3, 20, 44, 70]]
    bandit.observe(told, bowl(told))
    mean, std = dense(told, bowl(told), NOISE, GRID)
    for step in range(6):
        played = torch.cat([told, *(trial.x.cpu()[None] for trial in bandit.pending)])
        bound = mean + ALPHA * dense(played, np.zeros(len(played)), NOISE, GRID)[1]
        for query in [GRID] + [None] * (space == "arms"):
            np.testing.assert_allclose(bandit.score(query).cpu(), bound, atol=1e-8)
        assert bandit.score(bandit.ask().x) < bound.max()
        if space == "arms":
            assert bandit.pending[-1].arm == bound.argmax()
        if step == 3:
            bandit.cancel(bandit.pending[1])
    np.testing.assert_allclose(bandit.predict(GRID).std.cpu(), std, atol=1e-8)


def test_thompson_draws_ignore_pending_trials():
    waiting, cancelled = (play(tb.Bandit(SQUARE, tb.Thompson()), 8) for _ in range(2))
    first = waiting.ask()
    cancelled.cancel(cancelled.ask())
    second = waiting.ask()
    assert torch.equal(second.x, cancelled.ask().x)
    assert not torch.equal(second.x, first.x)


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()], ids=["ucb", "thompson"])
@pytest.mark.parametrize("space", ["box", "mixed"])
@pytest.mark.parametrize("told", [0, 1, 6, 25])
def test_asks_without_a_tell_are_distinct(policy, space, told):
    for seed in range(3):
        trials = play(tb.Bandit(SPACES[space], policy, seed=seed), told).ask(8 if told < 2 else 4)
        assert torch.pdist(torch.stack([trial.x for trial in trials])).min() > 0


def test_asks_without_a_tell_are_distinct_on_arms_and_at_a_corner():
    for seed in range(3):
        assert len({trial.arm for trial in tb.Bandit(SPACES["arms"], seed=seed).ask(8)}) == 8
        bandit = tb.Bandit(SQUARE, seed=seed)
        for _ in range(5):
            trials = bandit.ask(4)
            assert torch.pdist(torch.stack([trial.x for trial in trials])).min() > 0
            for trial in trials:
                bandit.tell(trial, trial.x.sum())
        assert bandit.history().reward.max() == 2


@pytest.mark.parametrize("space", SPACES)
def test_the_order_of_tells_does_not_matter(space):
    predictions = []
    for order in ([0, 1, 2, 3], [2, 0, 3, 1]):
        bandit = play(tb.Bandit(SPACES[space]), 7)
        trials = bandit.ask(4)
        for place in order:
            bandit.tell(trials[place].id, bowl(trials[place].x))
        assert not bandit.pending
        predictions.append(bandit.predict(torch.stack([trial.x for trial in trials]).flip(0)))
    torch.testing.assert_close(*predictions, atol=1e-6, rtol=1e-5)


class Interrupting:
    def __str__(self):
        raise KeyboardInterrupt


REFUSED = {
    "told twice": (lambda b: b.tell(0, [1, 1, 1]), "not pending in problem 0: it is already done"),
    "cancelled": (lambda b: b.tell(8, [1, 1, 1]), "already cancelled"),
    "cancel a told": (lambda b: b.cancel(0), "already done"),
    "unknown id": (lambda b: b.tell(99, [1, 1, 1]), "no trial 99"),
    "negative id": (lambda b: b.tell(-1, [1, 1, 1]), "no trial -1"),
    "swapped": (lambda b: b.tell(7.5, 7), "no trial 7.5"),
    "one reward": (lambda b: b.tell(7, 1.0), r"shape \[3\], but has \[\]"),
    "one in a list": (lambda b: b.tell(7, [1.0]), r"shape \[3\], but has \[1\]"),
    "a square": (lambda b: b.tell(7, np.ones((3, 3))), r"shape \[3\], but has \[3, 3\]"),
    "text": (lambda b: b.tell(7, "good"), "must be numbers"),
    "negative noise": (lambda b: b.tell(7, [1, 1, 1], noise=-1), "variance"),
    "short noise": (lambda b: b.tell(7, [1, 1, 1], noise=[1, 1]), r"\[3\], but has \[2\]"),
    "numbers as a mask": (lambda b: b.tell(7, [1, 1, 1], where=[0, 1, 2]), "True or False"),
    "short mask": (lambda b: b.tell(7, [1, 1, 1], where=[True]), r"\[3\], but has \[1\]"),
    "wrong d": (lambda b: b.observe(np.ones((2, 5)), np.ones((3, 2))), r"has \[2, 5\]"),
    "wrong d asked": (lambda b: b.predict(np.ones((2, 1))), r"has \[2, 1\]"),
    "NaN in x": (lambda b: b.observe(b.pending[0].x * math.nan, np.ones((3, 3))), "finite"),
    "NaN asked": (lambda b: b.predict(b.pending[0].x * math.nan), "finite"),
    "wrong B": (lambda b: b.predict(b.pending[0].x[:2, None]), r"has \[2, 1, \d\]"),
    "transposed": (lambda b: b.observe(b.pending[0].x[:2], np.ones((2, 3))), r"\[3, 2\].*\[2, 3\]"),
    "shared rewards": (lambda b: b.observe(b.pending[0].x, np.ones(3)), r"\[3, 3\].*\[3\]"),
    "late context": (lambda b: b.ask(context=[1.0]), "contexts have 0 numbers, not 1"),
    "negative count": (lambda b: b.ask(-1), "count must be"),
    "two begun": (lambda b: b.begin(b.pending[0].x[:2]), "one point, not 2"),
    "no reward": (lambda b: b.tell(7, None), "tell NaN"),
}


@pytest.mark.parametrize("space", SPACES)
def test_a_refusal_changes_nothing(space):
    bandit, twin = (play(tb.Bandit(SPACES[space], problems=3), 7) for _ in range(2))
    for each in (bandit, twin):
        each.cancel(each.ask(2)[1])
    for call, message in REFUSED.values():
        with pytest.raises(ValueError, match=message):
            call(bandit)
    with pytest.raises(KeyboardInterrupt):
        bandit.tell(7, [1, math.nan, 1], message=Interrupting())
    for each in (bandit, twin):
        each.tell(7, [-1, -2, -3])
    pd.testing.assert_frame_equal(play(bandit, 3).history(), play(twin, 3).history())


def test_asking_for_more_than_is_left_gives_none():
    bandit = tb.Bandit(tb.Arms(GRID[:4]), repeats=False)
    with pytest.raises(ValueError, match="all 4 actions"):
        bandit.ask(5)
    assert not bandit.pending
    assert sorted(trial.arm for trial in bandit.ask(4)) == [0, 1, 2, 3]
    assert bandit.exhausted
    freed = bandit.pending[2]
    bandit.cancel(freed)
    assert not bandit.exhausted
    assert bandit.ask().arm == freed.arm


@pytest.mark.parametrize(
    "rewards", [[1, 2, 3], [[1], [2], [3]], torch.tensor([[1.0, 2, 3]]), list(torch.arange(1, 4))]
)
def test_rewards_with_one_obvious_reading(rewards):
    bandit = tb.Bandit(SQUARE, problems=3)
    bandit.tell(bandit.ask(), rewards)
    assert bandit.history().reward.tolist() == [1, 2, 3]


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("model", [tb.GP, known_prior])
def test_a_problems_actions_do_not_depend_on_what_the_others_were_told(space, model, device):
    """Problem 0 hears at once. Problem 1 hears late, never, of failures and of known noise."""

    def actions(eventful):
        bandit = tb.Bandit(SPACES[space], model=model(), problems=2, device=device)
        for t in range(20):
            trial = bandit.ask()
            rewards = bowl(trial.x) + 0.02 * math.sin(5 * t)
            if not eventful:
                bandit.tell(trial, rewards)
            elif t % 5 == 0:
                rewards[1] = math.nan if t % 10 else -1e6
                bandit.tell(trial, rewards)
            else:
                bandit.tell(trial, rewards, where=[True, False])
                if t % 5 == 2:
                    bandit.tell(t - 1, [99, -t], where=[False, True])
                    bandit.cancel(t, where=[False, True])
                elif t % 5 == 3:
                    bandit.tell(t, [99, -t], where=[False, True], noise=[math.nan, 0.5])
        return bandit.history().query("problem == 0").reward

    np.testing.assert_allclose(actions(True), actions(False), atol=1e-5)


def test_partial_feedback_leaves_the_rest_pending():
    bandit = tb.Bandit(SQUARE, tb.UCB(ALPHA), known_prior(), problems=2)
    trial = bandit.ask()
    bandit.tell(trial, [1.0, 99.0], where=[True, False])
    assert list(bandit.history().state) == ["done", "pending"]
    for problem, reward in enumerate([1.0, 0.0]):
        mean, std = dense(trial.x[problem, None], [reward], NOISE, GRID)
        np.testing.assert_allclose(bandit.score(GRID)[problem], mean + ALPHA * std, atol=1e-8)
    assert bandit.predict(GRID).std[1].min() == pytest.approx(1)
    bandit.tell(trial, [99.0, 2.0], where=np.array([False, True]))
    assert bandit.history().reward.tolist() == [1, 2]
    assert not bandit.pending


@pytest.mark.parametrize("space", ["box", "arms"])
def test_known_noise_matches_dense_algebra(space, device):
    random = np.random.default_rng(0)
    bandit = tb.Bandit(SPACES[space], model=known_prior(), device=device)
    x = GRID[random.integers(0, 12, 40) * 7]
    rewards, noise = random.normal(size=40), random.uniform(0.001, 2, 40)
    noise[::3] = math.nan
    bandit.observe(x[:10], rewards[:10])
    bandit.observe(x[10:30], rewards[10:30], noise=noise[10:30])
    for point, reward, variance in zip(x[30:], rewards[30:], noise[30:], strict=True):
        bandit.cancel(bandit.ask())
        bandit.tell(bandit.begin(point), reward, noise=variance)
    noise[:10] = math.nan
    expected = dense(x, rewards, np.nan_to_num(noise, nan=NOISE), GRID)
    np.testing.assert_allclose(torch.stack(bandit.predict(GRID)).cpu(), expected, atol=1e-8)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_a_learning_model_trusts_each_reward_as_its_noise_says(unit):
    bandit = tb.Bandit(SQUARE)
    bandit.observe(GRID[::2], unit * bowl(GRID[::2]), noise=0.0)
    bandit.observe(GRID[[11, 71]], [0.5 * unit, -unit], noise=100 * unit**2)
    mean, std = bandit.predict(GRID)
    assert (mean / unit - bowl(GRID))[[11, 71]].abs().max() < 0.05
    assert (mean / unit - bowl(GRID))[::2].abs().max() < 1e-3
    assert std[::2].max() / unit < 1e-3
    assert bandit.best().x.tolist() == pytest.approx([0.3, 0.7], abs=0.05)


@pytest.mark.parametrize("space", SPACES)
def test_looking_changes_no_action(space, tmp_path):
    watched = tb.Bandit(SPACES[space])
    for _ in range(40):
        trial = watched.ask()
        watched.score(trial.x)
        watched.tell(trial, bowl(trial.x))
        watched.best(), watched.predict(trial.x)
    expected = play(tb.Bandit(SPACES[space]), 40).history()
    pd.testing.assert_frame_equal(watched.history(), expected, check_exact=True)


def test_threads_share_a_bandit():
    bandit = tb.Bandit(SQUARE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(play, [bandit] * 4, [8] * 4))
    history = bandit.history()
    assert history.reward.tolist() == bowl(history[["x0", "x1"]].to_numpy()).tolist()
    assert bandit.posterior().rows.weight.sum() == 32


def test_another_bandits_trial_is_refused_and_an_altered_one_is_not():
    bandit = tb.Bandit(SQUARE)
    own, foreign = bandit.ask(), tb.Bandit(SQUARE, seed=1).ask()
    with pytest.raises(ValueError, match="from another bandit"):
        bandit.tell(foreign, 1.0)
    asked = own.x.tolist()
    own.x.zero_()
    bandit.tell(own, 2.0)
    assert bandit.history()[["x0", "x1", "reward"]].to_numpy().tolist() == [[*asked, 2.0]]


def test_an_id_may_come_out_of_an_array_or_a_tensor():
    bandit = tb.Bandit(SQUARE)
    trials = bandit.ask(3)
    with pytest.raises(ValueError, match="give a trial, or its id"):
        bandit.tell(trials[0].params, 1)
    bandit.tell(np.arange(3)[0], 1)
    bandit.tell(torch.arange(3)[2], 3)
    assert bandit.history()["state"].tolist() == ["done", "pending", "done"]
    assert "3 trials, 1 pending" in repr(bandit)


TABLE = pd.DataFrame({"state": ["OH", "TX", "TX"], "heat": [90, 90, 120]}, index=[7, 5, 5])
NAMED = SPACES | {
    "table": tb.Arms(TABLE),
    "names": tb.Arms(["a", "b", "c"]),
    "clashes": tb.Space(trial=tb.Int(10, 30), depth=tb.Choice([None, 3, 5])),
}


@pytest.mark.parametrize("space", NAMED.values(), ids=NAMED)
def test_whatever_a_bandit_shows_of_an_action_is_taken_back(space):
    source = tb.Bandit(space, tb.Random())
    trials = source.ask(8)
    for trial in trials:
        source.tell(trial, trial.id)
    history = source.history()
    for x in (history, [trial.params for trial in trials], [trial.x for trial in trials]):
        bandit = tb.Bandit(space)
        bandit.observe(x, history.reward)
        pd.testing.assert_frame_equal(bandit.history(), history)
    for x in (trials[3].params, history.iloc[3]):
        assert torch.equal(bandit.begin(x).x, trials[3].x)


@pytest.mark.parametrize("space", NAMED.values(), ids=NAMED)
def test_each_problem_of_a_batch_takes_its_own_action(space):
    bandit = tb.Bandit(space, tb.Random(), problems=4)
    trial = bandit.ask()
    for x in (trial.x, trial.params, trial.x if trial.arm is None else trial.arm):
        assert torch.equal(bandit.begin(x).x, trial.x)
    bandit.observe(trial.params, [[1], [2], [3], [4]])
    bandit.tell(trial, [1, 2, 3, 4], where=pd.Series([True] * 4, index=list("wxyz")))
    first, last = (bandit.history().query(f"trial == {n}").drop(columns="trial") for n in (0, 4))
    pd.testing.assert_frame_equal(first.reset_index(drop=True), last.reset_index(drop=True))


def test_names_for_each_problem_of_a_batch():
    bandit = tb.Bandit(NAMED["names"], problems=2)
    bandit.observe([["a", "b", "c"], ["c", "c", "a"]], np.ones((2, 3)))
    assert bandit.history().arm.tolist() == [0, 1, 2, 2, 2, 0]
    assert "params={'name': 'b'}" in repr(tb.Bandit(NAMED["names"]).begin("b"))


def test_a_bandit_with_no_action_left_can_still_be_scored():
    bandit = tb.Bandit(tb.Arms(3), repeats=False)
    bandit.observe([0, 1, 2], [0.0, 2.0, 1.0])
    assert bandit.score().argmax() == 1
    with pytest.raises(ValueError, match="all 3 actions"):
        bandit.ask()
