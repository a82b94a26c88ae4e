import logging
import math
import pickle

import pytest

optuna = pytest.importorskip("optuna")

from optuna.testing import pytest_samplers  # noqa: E402

from torchbandit.integrations.optuna import Sampler  # noqa: E402


class TestOptunasOwnCases(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: Sampler(seed=0)


def loss(trial):
    rate = trial.suggest_float("rate", 1e-5, 1, log=True)
    drop = trial.suggest_float("drop", 0.1, 0.7, step=0.1)
    depth = trial.suggest_int("depth", 2, 16, step=2)
    act = trial.suggest_categorical("act", ["relu", None, 2.5])
    return (math.log10(rate) + 3) ** 2 + 9 * (drop - 0.7) ** 2 + (depth - 6) ** 2 / 16 + bool(act)


def bowl(trial):
    return (trial.suggest_float("x", 0, 1) - 0.3) ** 2 + (trial.suggest_float("y", 0, 1) - 0.7) ** 2


def run(objective, trials, seed=0, sampler=None, **options):
    study = optuna.create_study(sampler=sampler or Sampler(seed=seed), **options)
    study.optimize(objective, trials, catch=ArithmeticError)
    return study


def bandit_of(study):
    return study.sampler._memory.mirror.bandit


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_it_finds_a_mixed_optimum(direction, sign):
    study = run(lambda trial: sign * loss(trial), 45, direction=direction)
    best = {"rate": pytest.approx(1e-3, rel=0.3), "drop": 0.7, "depth": 6, "act": None}
    assert study.best_params == best


def test_a_seed_repeats_and_a_sampler_can_serve_another_study():
    sampler = Sampler(seed=1)
    first, second = run(bowl, 9, sampler=sampler), run(bowl, 9, seed=1)
    assert [trial.params for trial in first.trials] == [trial.params for trial in second.trials]
    assert len(bandit_of(run(bowl, 4, sampler=sampler)).history()) == 4


def test_one_bandit_serves_every_trial_and_holds_what_was_really_run():
    study = run(bowl, 4)
    bandit = bandit_of(study)
    study.enqueue_trial({"x": 0.5})
    study.enqueue_trial({"x": 0.25, "y": 0.75})
    study.optimize(bowl, 4)
    assert bandit_of(study) is bandit
    done = bandit.history().query("state == 'done'")
    expected = [[*trial.params.values(), trial.value] for trial in study.trials[:-1]]
    assert done[["x", "y", "reward"]].to_numpy().tolist() == expected


@pytest.mark.parametrize("how", ["raise", "nan", "infinite", "prune"])
def test_it_steers_away_from_trials_without_a_usable_value(how):
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        if x > 0.8 and how in ("raise", "prune"):
            raise ArithmeticError if how == "raise" else optuna.TrialPruned
        if x > 0.8:
            return math.nan if how == "nan" else math.inf
        return (y - 0.5) ** 2 - x

    study = run(objective, 40)
    assert sum(trial.params["x"] > 0.8 for trial in study.trials[-20:]) < 20 / 3
    assert study.best_value < -0.7


def test_workers_on_one_storage_see_each_others_running_trials():
    storage = optuna.storages.InMemoryStorage()
    first = run(bowl, 7, storage=storage, study_name="shared")
    second = optuna.load_study(study_name="shared", storage=storage, sampler=Sampler(seed=0))
    running = first.ask()
    value = bowl(running)
    bowl(second.ask())
    assert bandit_of(second).pending[0].params == running.params
    first.tell(running, value)
    bowl(second.ask())
    assert value in bandit_of(second).history().reward.tolist()
    assert len(bandit_of(second).pending) == 2


def test_threads_share_one_sampler():
    study = optuna.create_study(sampler=Sampler(seed=0))
    study.optimize(bowl, 30, n_jobs=4)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 30
    assert study.best_value < 2e-3


def test_a_pickled_study_goes_on():
    study = pickle.loads(pickle.dumps(run(bowl, 12)))
    study.optimize(bowl, 12)
    assert len(bandit_of(study).history()) == 24
    assert study.best_value < 1e-3


def test_nested_conditions_are_inferred_and_searched():
    def objective(trial):
        if trial.suggest_categorical("family", ["plain", "layers"]) == "plain":
            return 1 + trial.suggest_float("x", 0, 1)
        count = trial.suggest_int("count", 1, 3)
        sizes = [trial.suggest_float(f"size{layer}", 0, 1) for layer in range(count)]
        return sum((size - 0.3) ** 2 for size in sizes) + (3 - count) / 4

    study = run(objective, 45)
    conditions = {name: own.when for name, own in bandit_of(study).space.parameters.items()}
    assert conditions == {
        "family": None,
        "x": {"family": [0]},
        "count": {"family": [1]},
        "size0": {"family": [1]},
        "size1": {"count": [2, 3]},
        "size2": {"count": [3]},
    }
    assert study.best_value < 0.01


def test_a_parameter_that_is_no_longer_used_is_dropped_and_a_new_one_taken_up():
    study = run(bowl, 4)
    study.optimize(
        lambda t: t.suggest_float("x", 0, 1) + (t.suggest_float("z", 0, 1) - 0.4) ** 2, 18
    )
    assert bandit_of(study).space.names == ["x", "z"]
    assert study.trials[-1].params.keys() == {"x", "z"}
    assert min(trial.value for trial in study.trials[4:]) < 0.01


@pytest.mark.parametrize(("low", "high", "best"), [(0, 4, 1.6), (0, 0.5, 0.5), (2, 3, 2)])
def test_it_follows_a_range_that_changes(low, high, best):
    study = run(lambda trial: (trial.suggest_float("x", 0, 1) - 1.6) ** 2, 6)
    study.optimize(lambda trial: (trial.suggest_float("x", low, high) - 1.6) ** 2, 12)
    assert min(abs(trial.params["x"] - best) for trial in study.trials[6:]) < 0.02
    assert (bandit_of(study).history().state == "done").sum() == 17


def test_a_range_that_depends_on_another_parameter():
    def objective(trial):
        low = trial.suggest_float("low", 0, 1)
        return (low - 0.4) ** 2 + (trial.suggest_float("high", low, 1) - 0.7) ** 2

    assert run(objective, 30).best_value < 1e-3


@pytest.mark.parametrize("how", ["set_constraint", "constraints_func", "prune"])
def test_it_finds_an_optimum_on_a_constraint(how):
    def excess(trial):
        return [trial.params["x"] + trial.params["y"] - 0.6]

    def objective(trial):
        value = bowl(trial)
        if how != "constraints_func":
            trial.set_constraint("budget", *excess(trial))
        if how == "prune" and excess(trial)[0] > 0:
            raise optuna.TrialPruned
        return value

    sampler = Sampler(seed=0, constraints_func=excess if how == "constraints_func" else None)
    assert run(objective, 28, sampler=sampler).best_value == pytest.approx(0.08, abs=0.004)


def test_two_objectives_spread_along_their_front():
    def objective(trial):
        x, y = trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1)
        return x**2 + (y - 0.3) ** 2, -((x - 1) ** 2) - (y - 0.3) ** 2

    front = run(objective, 28, directions=["minimize", "maximize"]).best_trials
    on_it = [trial.params["x"] for trial in front if abs(trial.params["y"] - 0.3) < 0.05]
    assert len(on_it) >= 10
    assert max(on_it) - min(on_it) > 0.6
    with pytest.raises(ValueError, match="up to 4 objectives, not 5"):
        run(lambda trial: [bowl(trial)] * 5, 1, directions=["minimize"] * 5)


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_pruned_trial_counts_with_a_forecast_in_the_objectives_units(direction, sign):
    study = optuna.create_study(sampler=Sampler(seed=0), direction=direction)
    kinds = {"x": optuna.distributions.FloatDistribution(0, 1)}
    for x, early, final in [
        (0.1, 10, 1),
        (0.2, 20, 3),
        (0.3, 15, None),
        (0.4, 40, None),
        (0.5, 5, None),
    ]:
        state = (
            optuna.trial.TrialState.PRUNED if final is None else optuna.trial.TrialState.COMPLETE
        )
        given = {
            "params": {"x": x},
            "distributions": kinds,
            "intermediate_values": {0: sign * early},
        }
        study.add_trial(optuna.create_trial(state=state, value=final and sign * final, **given))
    study.ask(kinds)
    assert (sign * bandit_of(study).history().reward[:5]).tolist() == [1, 3, 2, 7, 1]


def test_workers_with_one_seed_differ_even_when_they_choose_at_once(monkeypatch):
    storage = optuna.storages.InMemoryStorage()
    optuna.create_study(storage=storage, study_name="shared")
    workers = [
        optuna.load_study(study_name="shared", storage=storage, sampler=Sampler(seed=3))
        for _ in range(3)
    ]
    for _ in range(5):
        trials = [worker.ask() for worker in workers]
        # The last to start is the first to choose, and none sees what the others chose.
        with monkeypatch.context() as patch:
            patch.setattr(storage, "set_trial_system_attr", lambda *arguments: None)
            offers = [tuple(trial.relative_params.values()) for trial in trials[::-1]]
        assert len(set(offers)) == (3 if offers[0] else 1)
        for worker, trial in zip(workers, trials, strict=True):
            worker.tell(trial, bowl(trial))
    assert len({trial.params["x"] for trial in workers[0].trials[:3]}) == 3


def test_a_small_space_is_covered_before_any_repeat():
    def objective(trial):
        return trial.suggest_int("a", 0, 2) + trial.suggest_categorical("b", [0, 1])

    assert len({tuple(trial.params.values()) for trial in run(objective, 9).trials[:6]}) == 6


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_what_the_gp_cannot_take_does_not_stop_the_study(monkeypatch):
    warnings = []
    logger = logging.getLogger("optuna.samplers.torchbandit")
    monkeypatch.setattr(logger, "warning", warnings.append)

    def objective(trial):
        many = trial.suggest_categorical("many", list(range(300)))
        huge = trial.suggest_int("huge", 0, 2**62)
        return trial.suggest_int("a", 0, 9) + many / 300 + huge / 2**62

    study = run(objective, 3)
    study.enqueue_trial({"a": 50})
    study.optimize(objective, 5)
    assert bandit_of(study).space.names == ["a"]
    assert len(bandit_of(study).history().query("state == 'done'")) == 7
    assert sorted(message.split("`")[1] for message in warnings) == ["huge", "many"]


def test_hyperband_which_shows_a_sampler_one_bracket_at_a_time():
    def objective(trial):
        value = bowl(trial)
        for step in range(9):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    pruner = optuna.pruners.HyperbandPruner(max_resource=9)
    study = run(objective, 30, pruner=pruner, study_name="brackets")
    assert study.best_value < 2e-3
    assert len(bandit_of(study).pending) == 1


def test_an_interrupt_while_reading_the_study_loses_no_trial(monkeypatch):
    study = run(bowl, 6)
    study.add_trials(run(bowl, 3, seed=5).trials)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(type(bandit_of(study)), "observe", interrupt)
        with pytest.raises(KeyboardInterrupt):
            study.optimize(bowl, 1)
    study.optimize(bowl, 1)
    assert (bandit_of(study).history().state == "done").sum() == 9
