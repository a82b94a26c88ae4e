"""Where a run of `minimize` starts, and when it stops."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

import torchbandit as tb
from torchbandit.tuning import stops

LINE = tb.Box([0], [1])
SPACE = tb.Space(rate=tb.Real(1e-5, 1, log=True), depth=tb.Int(1, 8))
RANDOM = {"policy": tb.Random()}


def giving(*values):
    values = iter(values)
    return lambda x: next(values)


def test_the_start_is_played_first_exactly_and_once(tmp_path):
    seen, start = [], [{"rate": 1e-3, "depth": 2}, {"rate": 0.3}, {"rate": 1e-3, "depth": 2}]

    def loss(**params):
        seen.append(params)
        return params["rate"]

    options = {"checkpoint": tmp_path / "run", "repeats": True, **RANDOM}
    for rounds in (2, 5):
        tb.minimize(loss, SPACE, rounds, start=start, **options)
    added = {"rate": 1e-4, "depth": 8}
    tb.minimize(loss, SPACE, 7, start=[*start, added], **options)
    assert [seen[0], seen[2], seen[5]] == [start[0], start[2], added]
    assert (seen[1]["rate"], seen[1]["depth"] in range(1, 9)) == (0.3, True)
    assert len({own["rate"] for own in seen}) == 6


def test_a_partial_start_is_completed_within_conditions_and_constraints():
    space = tb.Space(
        kernel=tb.Choice(["rbf", "linear", "poly"]),
        degree=tb.Int(2, 5, when={"kernel": ["poly"]}),
        a=tb.Real(0, 1),
        b=tb.Real(0, 1),
    ).subject_to(tb.Linear({"a": 1, "b": 1}, at_most=1))
    start = [{"degree": 3, "a": 0.9}, {"kernel": "poly"}, {"kernel": "rbf", "degree": 3}]
    history = tb.minimize(lambda **_: 0, space, 3, start=start).history()
    assert list(history.kernel) == ["poly", "poly", "rbf"]
    assert (history.degree[0], history.a[0], history.b[0] <= 0.1) == (3, 0.9, True)
    assert list(history.degree.isna()) == [False, False, True]


def test_a_start_may_be_rows_of_an_earlier_run():
    first = tb.minimize(lambda rate, depth: rate, SPACE, 3)
    assert tb.minimize(lambda rate, depth: 0, SPACE, 1, start=first.front()).params == first.params


def test_a_start_comes_before_a_design_and_may_be_empty():
    design = tb.designs.Given([0.5, 0.75])
    for start, expected in (([0.25], [0.25, 0.5]), ([], [0.5, 0.75])):
        assert list(tb.minimize(sum, LINE, 2, start=start, design=design).history().x0) == expected


@pytest.mark.parametrize(("tune", "sign"), [(tb.minimize, 1), (tb.maximize, -1)])
def test_a_target_ends_the_run_and_its_resumption(tune, sign, tmp_path):
    options = {"target": 2 * sign, "checkpoint": tmp_path / "run"}
    for values in ([5, -math.inf, 3, 2], []):
        result = tune(giving(*(sign * own for own in values)), LINE, None, **options)
        assert (result.stopped, result.trials, result.value) == ("target", 4, 2 * sign)


def test_patience_counts_from_the_last_improvement_also_across_a_checkpoint(tmp_path):
    loss = giving(*[math.nan] * 4, 5, 6, 6, 4, 4, math.nan, 7)
    options = {"patience": 3, "checkpoint": tmp_path / "run", **RANDOM}
    assert tb.minimize(loss, LINE, 9, **options).stopped == "rounds"
    result = tb.minimize(loss, LINE, 99, **options)
    assert (result.stopped, result.trials) == ("patience", 11)


def test_patience_counts_afresh_in_a_changed_space(tmp_path):
    options, wider = {"patience": 3, "checkpoint": tmp_path / "run", **RANDOM}, tb.Box([-9], [9])
    runs = [(LINE, 99), (wider, 5), (wider, 99), (wider, 99)]
    assert [tb.minimize(lambda x: 1, *own, **options).trials for own in runs] == [4, 5, 7, 7]


@pytest.mark.parametrize("repeats", [False, True])
def test_a_start_that_is_listed_twice_needs_repeats(repeats):
    result = tb.minimize(sum, LINE, 3, start=[[0.25], [0.25]], repeats=repeats, **RANDOM)
    assert (result.history().x0 == 0.25).sum() == 1 + repeats


@pytest.mark.parametrize(("seconds", "trials"), [(25, 3), (1e-9, 1)])
def test_no_trial_starts_after_the_time_is_up(seconds, trials, monkeypatch):
    ticks, taken = count(), []
    clock = SimpleNamespace(monotonic=lambda: sum(taken) + next(ticks) * 1e-6)
    monkeypatch.setattr(stops, "time", clock)
    result = tb.minimize(lambda x: taken.append(10) or 0, LINE, seconds=seconds)
    assert (result.stopped, result.trials) == ("seconds", trials)


def test_a_callback_sees_each_trial_after_it_is_saved_and_may_stop_the_run(tmp_path):
    seen = []

    def callback(result):
        assert len(tb.Bandit.load(tmp_path / "run").history()) == result.trials
        seen.append((result.last.id, result.last.value, result.value, result.params is None))
        return True if result.value < 2 else result.trials

    loss = giving(math.inf, 3, 4, 1)
    result = tb.minimize(loss, LINE, callback=callback, checkpoint=tmp_path / "run")
    expected = [(0, math.inf, math.nan, True), (1, 3.0, 3.0, False), (2, 4.0, 3.0, False)]
    assert repr(seen[:3]) == repr(expected)
    assert (result.stopped, result.trials) == ("callback", 4)


def test_a_callback_that_looks_changes_no_trial():
    plain = tb.minimize(sum, LINE, 9)
    looked = tb.minimize(sum, LINE, 9, callback=lambda result: result.predicted)
    assert looked.history().equals(plain.history())


@pytest.mark.parametrize("limit", [{"target": 1}, {"patience": 2}, {"callback": lambda _: True}])
def test_trials_that_are_running_at_a_stop_are_kept(limit):
    calls = []
    with ThreadPoolExecutor(3) as pool:
        result = tb.minimize(lambda x: calls.append(x) or 1, LINE, executor=pool, **limit, **RANDOM)
    assert [result.stopped] == list(limit)
    assert list(result.history().state) == ["done"] * len(calls)
    assert len(calls) <= 5
