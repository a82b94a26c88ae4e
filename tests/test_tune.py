import math
import multiprocessing
import os
import pickle
import random
import threading
import weakref
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from decimal import Decimal
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb

SQUARE = tb.Box([0, 0], [1, 1])
SPACE = tb.Space(rate=tb.Real(1e-5, 1, log=True), depth=tb.Int(1, 8), act=tb.Choice(["a", "b"]))
QUIET = {"progress": False}
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def bowl(x):
    return (x[0] - 0.3) ** 2 + (x[1] - 0.7) ** 2


def loss(rate, depth, act):
    return (math.log10(rate) + 3) ** 2 + (depth - 6) ** 2 / 4 + (act == "a")


def raising(error, when, function=bowl):
    """The function, but for the calls, counted from 0, at which it raises."""
    calls = count()

    def objective(*args, **params):
        if when(next(calls)):
            raise error
        return function(*args, **params)

    return objective


def test_minimize_and_maximize_mirror_each_other(device):
    low = tb.minimize(bowl, SQUARE, rounds=25, seed=1, device=device, **QUIET)
    high = tb.maximize(lambda x: -bowl(x), SQUARE, rounds=25, seed=1, device=device, **QUIET)
    assert torch.equal(low.x, high.x)
    assert low.value == -high.value == low.history().reward.min() == bowl(low.x)
    for found in (low, low.predicted):
        assert found.x.tolist() == pytest.approx([0.3, 0.7], abs=0.03)
    assert len(low.history()) == 25
    assert (low.stopped, low.interrupted, low.trials) == ("rounds", False, 25)


def test_a_space_gives_keywords():
    result = tb.minimize(loss, SPACE, rounds=35, **QUIET)
    assert result.params == {"rate": pytest.approx(1e-3, rel=0.3), "depth": 6, "act": "b"}
    assert result.value == loss(**result.params)
    assert type(result.params["depth"]) is int
    assert "'depth': 6" in repr(result)


@pytest.mark.parametrize(
    ("arms", "reward"),
    [
        (tb.Arms([[0.0], [0.5], [1.0]]), lambda x: -((x - 0.5) ** 2)),
        (tb.Arms(["A", "B", "C"]), {"A": 1, "B": 3, "C": 2}.get),
        (tb.Arms(3), [1, 3, 2].__getitem__),
        (
            tb.Arms(pd.DataFrame({"a b": [1, 2, 2], 0: list("xxy")})),
            lambda **p: p["a b"] - (p["0"] == "y"),
        ),
    ],
)
def test_each_kind_of_arms(arms, reward):
    assert tb.maximize(reward, arms, rounds=3, **QUIET).arm == 1
    assert tb.maximize(reward, arms, rounds=1, start=[2], **QUIET).arm == 2


def test_no_action_is_run_twice_unless_repeats_are_allowed():
    space = tb.Space(a=tb.Int(1, 4), b=tb.Choice(["x", "y", "z"]))
    with ThreadPoolExecutor(5) as pool:
        for executor in (None, pool):
            result = tb.minimize(lambda a, b: a, space, 20, executor=executor, **QUIET)
            assert (result.stopped, result.trials) == ("exhausted", 12)
            assert not result.history().duplicated(["a", "b"]).any()
    assert tb.minimize(lambda a, b: a, space, 14, repeats=True, **QUIET).trials == 14
    corner = tb.minimize(lambda x: x.sum(), SQUARE, rounds=25, **QUIET)
    assert corner.value == 0
    assert not corner.history().duplicated(["x0", "x1"]).any()
    repeated = tb.minimize(lambda x: x.sum(), SQUARE, rounds=25, repeats=True, **QUIET)
    assert repeated.history().duplicated(["x0", "x1"]).any()


def test_the_objective_may_train_and_overwrite_its_argument():
    def objective(x):
        value = bowl(x)
        (gradient,) = torch.autograd.grad(bowl(x.zero_().requires_grad_()), x)
        return value + 0 * gradient[:1]

    result = tb.minimize(objective, SQUARE, rounds=8, **QUIET)
    assert result.value == bowl(result.x)


def test_the_bar_shows_the_best_so_far(capsys):
    result = tb.minimize(
        raising(ValueError(), lambda call: call == 2), SQUARE, rounds=6, progress=True
    )
    assert f"best {result.value:.6g}, 1 failed" in capsys.readouterr().err.split("\r")[-1]
    tb.minimize(bowl, SQUARE, rounds=2)
    assert not capsys.readouterr().err


def test_an_error_is_recorded_and_its_frames_are_freed():
    held = []

    def objective(x):
        assert all(reference() is None for reference in held)
        if len(held) < 3:
            memory = torch.zeros(1)
            held.append(weakref.ref(memory))
            raise MemoryError("out of memory")
        return bowl(x)

    history = tb.minimize(objective, SQUARE, rounds=8, **QUIET).history()
    assert list(history.state) == ["failed"] * 3 + ["done"] * 5
    assert set(history.message[:3]) == {"MemoryError: out of memory"}


@pytest.mark.parametrize(
    ("objective", "error", "calls"),
    [
        (lambda x: undefined, NameError, 10),
        (lambda x: __import__("not_installed"), ModuleNotFoundError, 10),
        (lambda x, y: 0, TypeError, 10),
        (lambda x: {}["typo"], KeyError, 14),
        (lambda x: None + 1, TypeError, 14),
    ],
)
def test_only_an_error_that_no_setting_causes_ends_a_failing_run_early(objective, error, calls):
    with pytest.raises(RuntimeError, match=f"all {calls} trials.*{error.__name__}") as caught:
        tb.minimize(objective, SQUARE, 14, **QUIET)
    assert isinstance(caught.value.__cause__, error)
    assert caught.value.__cause__.__traceback__ is not None


def test_a_run_in_which_all_fail_leaves_its_rounds_to_the_mended_script(tmp_path):
    with pytest.raises(RuntimeError, match=r"all 4 trials.*returned nan"):
        tb.minimize(lambda x: math.nan, SQUARE, 4, checkpoint=tmp_path / "run", **QUIET)
    result = tb.minimize(bowl, SQUARE, 4, checkpoint=tmp_path / "run", **QUIET)
    assert list(result.history().state) == ["cancelled"] * 4 + ["done"] * 4


def test_a_mostly_failing_space_is_searched_to_the_end(capsys):
    def objective(x):
        if not (0.05 < x[0] < 0.25 and 0.62 < x[1] < 0.82):
            raise MemoryError("too large")
        return bowl(x)

    failing = [[0.5 + step / 30, 0.1] for step in range(12)]
    result = tb.minimize(objective, SQUARE, 60, start=failing, **QUIET)
    assert (result.trials, result.feasible) == (60, True)
    assert "all 10 trials so far have failed" in capsys.readouterr().err


def test_a_resumed_run_goes_on_through_failures_if_an_old_trial_still_works(tmp_path):
    options = {"checkpoint": tmp_path / "run", **QUIET}
    known = tb.minimize(bowl, SQUARE, 1, **options).x
    result = tb.minimize(lambda x: 0 if x.equal(known) else math.nan, SQUARE, 14, **options)
    assert list(result.history().state) == ["done"] + ["failed"] * 13


@pytest.mark.parametrize(
    "value",
    [None, [1, 2], "0.5", {"loss": 1}, torch.ones(2), np.ones((2, 1)), 1j, torch.tensor(1j)],
)
def test_a_value_of_the_wrong_type_is_an_error_at_the_first_trial(value, tmp_path):
    with pytest.raises(TypeError, match="must return one number"):
        tb.minimize(lambda x: value, SQUARE, checkpoint=tmp_path / "run", **QUIET)
    assert list(tb.Bandit.load(tmp_path / "run").history().state) == ["pending"]


@pytest.mark.parametrize("objective", [lambda kind, degree: 0, lambda kind: 0])
def test_a_conditional_parameter_needs_a_default(objective):
    space = tb.Space(kind=tb.Choice(["a", "b"]), degree=tb.Int(1, 3, when={"kind": ["b"]}))
    with pytest.raises(TypeError, match="degree=None"):
        tb.minimize(objective, space)


def test_after_a_success_a_wrong_type_costs_only_its_trial():
    values = iter([np.float32(3), None, torch.ones(1, 1), [2], Decimal(4), np.ma.masked])
    history = tb.minimize(lambda x: next(values), SQUARE, 6, **QUIET).history()
    assert history.reward.fillna(0).tolist() == [3, 0, 1, 2, 4, 0]
    assert "not None" in history.message[1]


def test_a_broken_restart_spends_none_of_the_budget(tmp_path):
    options = {"checkpoint": tmp_path / "run", **QUIET}
    tb.minimize(bowl, SQUARE, 8, **options)
    with pytest.raises(RuntimeError, match="no data"):
        tb.minimize(raising(OSError("no data"), lambda _: True), SQUARE, 25, **options)
    result = tb.minimize(bowl, SQUARE, 25, **options)
    assert result.history().state.value_counts().to_dict() == {"done": 25, "cancelled": 10}
    assert result.value < 1e-3


def test_ctrl_c_keeps_what_is_done_and_the_run_resumes_exactly(tmp_path, capsys):
    options = {"rounds": 16, "checkpoint": tmp_path / "new" / "run", **QUIET}
    stopped = tb.minimize(
        raising(KeyboardInterrupt, lambda call: call == 9, loss), SPACE, **options
    )
    assert stopped.interrupted
    assert "9 of 16 trials kept" in capsys.readouterr().err
    resumed = tb.minimize(raising(SystemExit, lambda call: call >= 7, loss), SPACE, **options)
    unbroken = tb.minimize(loss, SPACE, 16, **QUIET)
    pd.testing.assert_frame_equal(resumed.history(), unbroken.history(), check_exact=True)
    finished = tb.minimize(raising(SystemExit, lambda _: True), SPACE, **options)
    assert finished.params == unbroken.params


def test_ctrl_c_before_any_result_is_raised():
    with pytest.raises(KeyboardInterrupt):
        tb.minimize(raising(KeyboardInterrupt, lambda _: True), SQUARE, **QUIET)


@pytest.mark.parametrize(
    ("tune", "space", "seed", "message"),
    [
        (tb.maximize, SQUARE, 0, "minimize=True, not False"),
        (tb.minimize, tb.Box([0, 0], [1, 0.01]), 0, "different space.*outside"),
        (tb.minimize, tb.Box([0, 0, 0], [1, 1, 1]), 0, "different space"),
        (tb.minimize, SPACE, 0, "different space"),
        (tb.minimize, SQUARE, 1, "seed=0, not 1"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(tune, space, seed, message, tmp_path):
    tb.minimize(bowl, SQUARE, 3, checkpoint=tmp_path / "run", **QUIET)
    content = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=message):
        tune(bowl, space, 6, seed, checkpoint=tmp_path / "run", **QUIET)
    assert (tmp_path / "run").read_bytes() == content


def test_a_checkpoint_goes_on_in_a_wider_space(tmp_path):
    def powers(*exponents):
        return tb.Choice([lambda v, k=k: v**k for k in exponents])

    def objective(a, b, g):
        return (g(a) - 9) ** 2 + len(b)

    options = {"checkpoint": tmp_path / "run", **QUIET}
    narrow = tb.Space(a=tb.Real(1, 1.5), b=tb.Choice(["xx", "yyy"]), g=powers(1, 2))
    wide = tb.Space(g=powers(3, 2, 1), b=tb.Choice(["z", "yyy", "xx"]), a=tb.Real(0, 4))
    before = tb.minimize(objective, narrow, 6, **options).history()
    for rounds in (12, 20):
        result = tb.minimize(objective, wide, rounds, **options)
    after = result.history()
    assert after[["a", "b", "reward"]][:6].equals(before[["a", "b", "reward"]])
    assert [objective(row.a, row.b, row.g) for row in after.itertuples()] == list(after.reward)
    assert (len(after), result.params["a"] > 1.5) == (20, True)


def test_a_checkpoint_gains_an_option_with_a_parameter_of_its_own(tmp_path):
    def objective(f, a, scale=1, power=1):
        return scale * f(a) ** power

    options = {"checkpoint": tmp_path / "run", **QUIET}
    common = {"a": tb.Int(0, 1), "scale": tb.Int(1, 2, when={"f": [math.sin]})}
    rule = tb.Forbid(f=math.cos, a=0)
    narrow = tb.Space(f=tb.Choice([math.sin, math.cos]), **common).subject_to(rule)
    power = tb.Int(1, 2, when={"f": [math.exp]})
    wide = tb.Space(f=tb.Choice([math.exp, math.cos, math.sin]), power=power, **common)
    for space, size in ((narrow, 5), (wide, 10)):
        result = tb.maximize(objective, space, **options)
        assert (result.stopped, result.trials) == ("exhausted", size)
    assert result.params == {"f": math.exp, "a": 1, "power": 2}
    with pytest.raises(ValueError, match=r"is outside it.*Forbid"):
        tb.maximize(objective, wide.subject_to(rule), **options)


def test_a_file_that_is_no_checkpoint_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes, of some length")
    with pytest.raises(ValueError, match="not a saved bandit"):
        tb.minimize(bowl, SQUARE, checkpoint=tmp_path / "notes", **QUIET)
    assert (tmp_path / "notes").read_text() == "my notes, of some length"
    with pytest.raises(OSError, match="notes"):
        tb.minimize(pytest.fail, SQUARE, checkpoint=tmp_path / "notes" / "run", **QUIET)


def test_a_second_run_on_one_checkpoint_is_refused(tmp_path):
    def objective(x):
        with pytest.raises(RuntimeError, match="another run is using"):
            tb.minimize(bowl, SQUARE, checkpoint=tmp_path / "run", **QUIET)
        return bowl(x)

    tb.minimize(objective, SQUARE, 3, checkpoint=tmp_path / "run", **QUIET)
    assert list(tb.Bandit.load(tmp_path / "run").history().state) == ["done"] * 3


def test_every_worker_gets_a_different_action():
    together = threading.Barrier(4, timeout=60)

    def objective(x):
        together.wait()
        return bowl(x)

    with ThreadPoolExecutor(4) as pool:
        result = tb.minimize(objective, SQUARE, 32, executor=pool, **QUIET)
    assert list(result.history().state) == ["done"] * 32
    assert not result.history().duplicated(["x0", "x1"]).any()
    assert result.value < 1e-3


def test_quick_failures_do_not_stop_a_run_whose_first_trial_is_slow():
    calls, released = count(), threading.Event()

    def objective(x):
        if (call := next(calls)) == 0:
            released.wait(60)
        elif call < 15:
            raise ValueError("quick")
        released.set()
        return bowl(x)

    with ThreadPoolExecutor(2) as pool:
        history = tb.minimize(objective, SQUARE, 20, executor=pool, **QUIET).history()
    assert history.state.value_counts().to_dict() == {"failed": 14, "done": 6}


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class InWorker:
    def __init__(self, fatal):
        self.fatal = fatal

    def __call__(self, rate, depth, act):
        if act == "a" and self.fatal:
            os._exit(1)
        if act == "a":
            raise UnpicklableError("no", "memory")
        return loss(rate, depth, act)


@forks
def test_processes_report_errors_and_a_dead_pool_loses_nothing(tmp_path):
    options = {"checkpoint": tmp_path / "run", **QUIET}
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(2, fork) as pool, pytest.raises(BrokenExecutor):
        tb.minimize(InWorker(fatal=True), SPACE, 12, executor=pool, **options)
    before = tb.Bandit.load(tmp_path / "run").history()
    assert "pending" in set(before.state) <= {"pending", "done"}
    with ProcessPoolExecutor(2, fork) as pool:
        after = tb.minimize(InWorker(fatal=False), SPACE, 12, executor=pool, **options).history()
    assert len(after) == 12
    assert after.rate[: len(before)].equals(before.rate)
    assert set(after.message[after.act == "a"]) == {"UnpicklableError: no memory"}


def test_a_dask_client():
    distributed = pytest.importorskip("distributed")
    local = {"processes": False, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.Client(n_workers=1, threads_per_worker=2, protocol="tcp", **local) as client:
        result = tb.minimize(lambda x: x.sum(), SQUARE, 8, executor=client, **QUIET)
    assert list(result.history().state) == ["done"] * 8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rounds": 0}, ValueError, "rounds must be"),
        ({"rounds": None}, ValueError, "needs another limit"),
        ({"seconds": 0}, ValueError, "seconds must be positive"),
        ({"target": math.nan}, ValueError, "target must be a number"),
        ({"patience": 0.5}, ValueError, "patience must be"),
        ({"callback": []}, TypeError, "callback must be"),
        ({"timeout": 3}, TypeError, "no option 'timeout'.*seconds"),
        ({"start": [[0.5, 2]]}, ValueError, "start.*outside"),
        ({"space": SPACE, "start": {"lr": 0.1}}, ValueError, "start.*'lr'"),
        ({"space": SPACE, "start": {"depth": 9}}, ValueError, "start.*9"),
        ({"workers": 4}, ValueError, "needs an executor"),
        ({"executor": 4}, TypeError, "executor must be"),
        ({"space": {"a": (0, 1)}}, TypeError, "space must be"),
        ({"loss": SQUARE}, TypeError, "function to optimise"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tb.minimize(**{"loss": bowl, "space": SQUARE} | arguments)


def test_the_callers_modes_and_generators_play_no_part(tmp_path):
    def generators():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()  # noqa: NPY002

    before = generators()
    expected = tb.minimize(loss, SPACE, 12, **QUIET)
    with torch.inference_mode():
        for rounds in (8, 12):
            result = tb.minimize(loss, SPACE, rounds, checkpoint=tmp_path / "run", **QUIET)
    assert result.history().equals(expected.history())
    assert pickle.loads(pickle.dumps(result)).params == expected.params
    assert result.bandit.predict(expected.x.clone().requires_grad_()).mean.requires_grad
    assert generators() == before
