"""Calls for only some problems of a batch, against lone bandits that get the same calls."""

import copy
import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel

import torchbandit as tb

LINE = tb.Box([0], [1])
ARMS = tb.Arms(np.random.default_rng(0).random((14, 2)))
GOALS = {"gain": tb.Maximize(), "heat": tb.AtMost(1.0)}


class Counting(tb.UCB):
    def score(self, posterior, round):
        round.memory.setdefault("turns", torch.zeros_like(posterior.noise)).add_(1)
        return posterior.bound(round.memory["turns"] % 3)


CASES = {
    "memory": {"policy": Counting()},
    "fixed": {"policy": tb.Thompson(), "model": tb.GP(RBFKernel(), noise=0.1, learn=False)},
    "outcomes": {"outcomes": GOALS},
}


class Twins:
    """A fleet, and a lone bandit for each of its problems. `waiting` pairs their trials' ids."""

    def __init__(self, seed, **options):
        self.fleet, self.chance = (
            tb.Bandit(ARMS, problems=6, **options),
            np.random.default_rng(seed),
        )
        self.lone = {number: self.fleet.problem(number) for number in range(6)}
        self.waiting, self.told = [], []

    def some(self):
        numbers = self.chance.permutation(list(self.lone)).tolist()
        return numbers[: self.chance.choice([1, 2, len(numbers)])]

    def rewards(self, *shape):
        values = np.where(self.chance.random(shape) < 0.1, np.nan, self.chance.normal(size=shape))
        if self.fleet.outcomes is None:
            return values, list(values)
        heat = np.where(self.chance.random(shape) < 0.2, np.nan, self.chance.normal(size=shape))
        rows = [{"gain": gain, "heat": own} for gain, own in zip(values, heat, strict=True)]
        return {"gain": values, "heat": heat}, rows

    def ask(self):
        trial = self.fleet.ask(problems=(numbers := self.some()))
        own = [self.lone[number].ask() for number in numbers]
        assert trial.problems == numbers
        assert trial.arm.tolist() == [each.arm for each in own]
        self.waiting.append((trial, own))

    def settle(self, name, trial, own):
        together, each = self.rewards(len(own))
        if not set(trial.problems) & set(self.lone):
            return
        getattr(self.fleet, name)(trial.id, *[together][: name != "cancel"])
        for number, alone, reward in zip(trial.problems, own, each, strict=True):
            if number in self.lone:
                getattr(self.lone[number], name)(alone, *[reward][: name != "cancel"])

    def tell(self):
        if self.waiting:
            self.told.append(self.waiting.pop(self.chance.integers(len(self.waiting))))
            self.settle("tell", *self.told[-1])

    def cancel(self):
        if self.waiting:
            self.settle("cancel", *self.waiting.pop())

    def correct(self):
        if self.told and set(self.told[-1][0].problems) <= set(self.lone):
            self.settle("correct", *self.told[-1])

    def observe(self):
        numbers = self.some()
        arms = self.chance.integers(ARMS.size, size=(len(numbers), 3))
        together, each = self.rewards(*arms.shape)
        self.fleet.observe(ARMS.features[arms], together, problems=numbers)
        for number, played, rewards in zip(numbers, arms, each, strict=True):
            self.lone[number].observe(played.tolist(), rewards)

    def replace(self):
        (new,) = self.fleet.add_problems(1)
        self.lone[new] = self.fleet.problem(new)
        del self.lone[old := self.some()[0]]
        self.fleet.drop_problems([old])

    def reload(self):
        self.fleet = copy.deepcopy(self.fleet)

    def play(self, steps):
        calls = [self.ask, self.tell] * 4 + [self.cancel, self.correct, self.observe]
        calls += [self.replace, self.reload]
        for turn in np.concatenate([self.chance.permutation(13) for _ in range(steps // 13)]):
            calls[turn]()
        return self

    def check(self):
        assert self.fleet.problem_numbers == sorted(self.lone)
        history, predicted = self.fleet.history(), self.fleet.predict()
        for row, (number, lone) in enumerate(sorted(self.lone.items())):
            own, expected = history[history.problem == number], lone.history()
            columns = expected.columns.drop("trial")
            assert own[columns].to_csv(index=False) == expected[columns].to_csv(index=False)
            ours, theirs = predicted, lone.predict()
            if lone.outcomes:
                ours, theirs = ours["heat"], theirs["heat"]
            torch.testing.assert_close(ours.mean[row], theirs.mean, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_each_problem_of_a_fleet_plays_as_it_would_alone(case):
    Twins(0, **CASES[case]).play(52).check()


def served(problems, requests, **options):
    fleet, chance = tb.Bandit(LINE, problems=problems, **options), np.random.default_rng(0)
    x = chance.random((problems, 6, 1))
    fleet.observe(x, np.sin(5 * x[..., 0]))
    for problem in chance.choice(problems, requests):
        trial = fleet.ask(problems=[problem])
        fleet.tell(trial, [math.sin(5 * trial.x.item())])
    return fleet


def test_a_fleet_that_was_saved_or_looked_at_goes_on_with_the_same_bits(tmp_path, device):
    fleet = served(20, 12, device=device)
    waiting = fleet.ask(problems=[7, 2])
    fleet.drop_problems([2, 11])
    fleet.add_problems(2)
    fleet.save(tmp_path / "fleet")
    loaded = tb.Bandit.load(tmp_path / "fleet", device=device)
    assert loaded.history().equals(fleet.history())
    assert loaded.best(problems=[3, 21]).x.shape == (2, 1)
    for each in (fleet, loaded):
        each.tell(waiting, [0.3, math.nan])
    for problems in ([7], [5], None):
        assert torch.equal(loaded.ask(problems=problems).x, fleet.ask(problems=problems).x)
    assert loaded.add_problems() == [22]


def test_storage_follows_the_trials_that_exist(tmp_path):
    def growth(problems):
        for requests in (1, 21):
            fleet = served(problems, requests, policy=tb.Random())
            fleet.save(tmp_path / f"{problems}-{requests}")
        assert len(fleet.history()) == 6 * problems + 21
        few, many = ((tmp_path / f"{problems}-{n}").stat().st_size for n in (1, 21))
        return many - few

    assert growth(2000) < 1.2 * growth(200)


def test_rewards_that_come_one_by_one_take_no_more_room_than_their_number(tmp_path):
    fleet = tb.Bandit(LINE, model=tb.GP(RBFKernel(), noise=0.1, learn=False), problems=100)
    trial, rewards = fleet.ask(), torch.linspace(-1, 1, 100, dtype=torch.float64)
    for problem in range(100):
        fleet.tell(trial, rewards, where=np.arange(100) == problem)
    fleet.save(tmp_path / "fleet")
    assert (tmp_path / "fleet").stat().st_size < 100 * 1000
    torch.testing.assert_close(fleet.predict(trial.x[:, None]).mean[:, 0], rewards / 1.1)


def test_a_history_gives_each_problem_its_own_rows_back():
    fleet = served(5, 4, policy=tb.Random())
    waiting = fleet.ask(problems=[4, 1])
    other = tb.Bandit(LINE, problems=5)
    other.observe(fleet.history())
    assert other.history().equals(fleet.history())
    other.tell(other.pending[0], waiting.x[:, 0].flip(0))
    told = other.history().query("trial == @waiting.id")
    assert told.reward.tolist() == told.x0.tolist()


REFUSED = {
    "unknown": (lambda f: f.ask(problems=[9]), "no problem 9"),
    "negative": (lambda f: f.ask(problems=[-1]), "no problem -1"),
    "a fraction": (lambda f: f.ask(problems=[1.5]), "no problem 1.5"),
    "twice": (lambda f: f.ask(problems=[1, 1]), "names a problem twice"),
    "none": (lambda f: f.ask(problems=[]), "one or more numbers"),
    "dropped": (lambda f: f.predict([[0.5]], problems=[2]), "problem 2 was dropped"),
    "all rewards": (lambda f: f.tell(0, [1, 2, 3]), r"shape \[2\], but has \[3\]"),
    "drop all": (lambda f: f.drop_problems([0, 1, 3]), "needs a problem"),
    "one model": (lambda f: f.model, r"bandit.problem\(number\)"),
    "lone": (lambda f: f.problem(0).ask(problems=[0]), "has one problem"),
}


@pytest.mark.parametrize(("call", "message"), REFUSED.values(), ids=REFUSED)
def test_a_mistake_about_problems_is_named_and_changes_nothing(call, message):
    fleet = tb.Bandit(LINE, problems=4)
    fleet.ask(problems=[3, 0])
    fleet.drop_problems([2])
    before = fleet.history()
    with pytest.raises(ValueError, match=message):
        call(fleet)
    assert fleet.history().equals(before)
    assert fleet.problem_numbers == [0, 1, 3]
