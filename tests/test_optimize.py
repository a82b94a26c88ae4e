import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import torchbandit as tb

LINE = tb.Box([0], [1])
SPACE = tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1))
LIMITED = {"gain": tb.Maximize(), "heat": tb.AtMost(1)}
PAIR = {"gain": tb.Maximize(), "cost": tb.Minimize(), "heat": tb.AtMost(1)}
RANDOM = {"policy": tb.Random()}


def reactor(a, b):
    return {"gain": a + b, "heat": 2 * (a**2 + b**2)}


def giving(goals, *rows):
    rows = iter(rows)
    return lambda x: dict(zip(goals, next(rows), strict=True))


def test_it_finds_an_optimum_on_a_constraint_and_resumes_exactly(tmp_path):
    result = tb.optimize(reactor, SPACE, LIMITED, rounds=20, seed=0)
    assert result.value == reactor(**result.params)
    assert (result.feasible, result.value["heat"] <= 1, result.value["gain"] > 0.97) == (True,) * 3
    assert result.predicted.params == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.1)
    assert result.bandit.policy == tb.FindBest()
    for rounds in (7, 10):
        resumed = tb.optimize(reactor, SPACE, LIMITED, rounds, checkpoint=tmp_path / "run")
    pd.testing.assert_frame_equal(resumed.history(), result.history()[:10], check_exact=True)
    assert pickle.loads(pickle.dumps(result)).value == result.value


def test_the_front_has_the_measured_trials_that_are_feasible_and_unbeaten():
    rows = [(9, 0, 2), (9, 0, None), (1, 1, 0), (3, 2, 1), (4, 5, 0), (2, 3, 0), (3, 2, 0)]
    result = tb.optimize(giving(PAIR, *rows, (9, None, 0)), LINE, PAIR, 8, **RANDOM)
    assert list(result.front().trial) == [4, 3, 2]
    assert result.value == {"gain": 3, "cost": 2, "heat": 1}
    assert result.hypervolume({"gain": 0, "cost": 6}) == pytest.approx(1 * 5 + 2 * 4 + 1 * 1)
    assert result.hypervolume() == pytest.approx(result.hypervolume([0.7, 5.4]))


@pytest.mark.parametrize(("heat", "verdict"), [(2, "feasible,"), (None, r"measured ['heat']")])
def test_it_says_when_nothing_is_feasible(heat, verdict):
    result = tb.optimize(lambda x: {"gain": x, "heat": heat}, LINE, LIMITED, 7, patience=2)
    assert (result.feasible, result.params, result.x, result.trials) == (False, None, None, 7)
    assert math.isnan(result.value["gain"])
    assert (result.front().empty, result.hypervolume()) == (True, 0)
    assert verdict in repr(result)


@pytest.mark.parametrize(
    ("limit", "trials"),
    [({"target": {"gain": 3}}, 4), ({"target": {"gain": 3, "cost": 1}}, 8), ({"patience": 3}, 7)],
)
def test_targets_and_patience_count_only_feasible_trials(limit, trials):
    rows = [(9, 0, 2), (1, 1, 0), (0, 1, 0), (3, 2, 0), (3, 2, 1), (9, 0, 2), (2, 2, 0), (3, 1, 0)]
    result = tb.optimize(giving(PAIR, *rows), LINE, PAIR, **limit, **RANDOM)
    assert ([result.stopped], result.trials) == (list(limit), trials)


def test_workers_record_failures():
    def f(a, b):
        return math.nan if a > 0.7 else reactor(a, b) | {"cost": 1 / (a > 0.3)}

    with ThreadPoolExecutor(3) as pool:
        history = tb.optimize(f, SPACE, PAIR, 12, executor=pool, **RANDOM).history()
    assert list(history.state == "done") == list(history.a.between(0.3, 0.7))


def test_safe_exploration_begins_at_the_start():
    start = {"a": 0.1, "b": 0.1}
    history = tb.optimize(reactor, SPACE, LIMITED, 8, policy=tb.SafeUCB(), start=start).history()
    assert history.loc[0, ["a", "b"]].to_dict() == start
    assert history.heat.max() <= 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0.5, "must return a dict"),
        ((1, 2), "must return a dict"),
        ({"gain": 1, "haet": 2}, "has 'haet'"),
        ({"gain": [1, 2]}, "'gain' must be one number"),
    ],
)
def test_a_wrong_result_is_an_error_at_the_first_trial(value, message):
    values = iter([value])
    with pytest.raises(TypeError, match=message):
        tb.optimize(lambda x: next(values), LINE, LIMITED)


def test_a_checkpoint_with_other_outcomes_is_refused(tmp_path):
    tb.optimize(reactor, SPACE, LIMITED, 2, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match=r"outcomes=.*limit=1.*limit=2"):
        tb.optimize(reactor, SPACE, LIMITED | {"heat": tb.AtMost(2)}, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="not None"):
        tb.maximize(reactor, SPACE, checkpoint=tmp_path / "run")


def test_a_start_that_names_one_part_of_a_mixture_is_completed():
    space = tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1)).subject_to(
        tb.Linear({"a": 1, "b": 1}, equals=1)
    )
    found = tb.minimize(lambda a, b: a, space, rounds=1, start=[{"a": 0.3}])
    assert found.params == pytest.approx({"a": 0.3, "b": 0.7})
