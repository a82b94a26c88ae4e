"""Plates, settings that were really used, corrections, histories and changes of space."""

import copy
import io
import math

import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb
from tests.test_live import GRID, NOISE, SQUARE, bowl, dense, known_prior

RECIPE = tb.Space(heat=tb.Real(20, 120), turns=tb.Int(1, 9), solvent=tb.Choice(["DMF", "THF"]))


def assert_has_learned(bandit, x, rewards, noise=NOISE):
    for found, expected in zip(bandit.predict(GRID), dense(x, rewards, noise, GRID), strict=True):
        np.testing.assert_allclose(found.cpu(), expected, atol=1e-8)


def with_every_state(space=RECIPE):
    bandit = tb.Bandit(space)
    done, noisy, failed, cancelled, _ = bandit.ask(5)
    bandit.tell([done, noisy], [1.0, 2.0], noise=[math.nan, 0.5])
    bandit.tell(failed, math.nan, message="boiled over")
    bandit.cancel(cancelled)
    return bandit


def test_a_plate_is_told_as_its_trials_would_be_one_by_one():
    plate = tb.Bandit(SQUARE)
    trials = plate.ask(6)
    single = copy.deepcopy(plate)
    table = (
        plate.history()
        .assign(result=[bowl(own.x).item() for own in trials])
        .astype({"trial": float})[::-1]
    )
    plate.tell(table.trial, table.result)
    for row in table.itertuples():
        single.tell(row.trial, row.result)
    assert plate.history().reward.tolist() == [bowl(own.x).item() for own in trials]
    assert torch.equal(plate.ask().x, single.ask().x)


@pytest.mark.parametrize(
    ("trials", "rewards", "message"),
    [
        ([1, 2, 0], [1, 2, 3], "nothing was changed, because of trial 0.*already done"),
        ([1, 2, 1], [1, 2, 3], "trial 1 is given 2 times"),
        ([1, 2, 3], [1, 2], "2 entries for 3 trials"),
        ([1, 2], 1.0, "an entry for each of the 2 trials"),
        ([1, 2], [1, "n/a"], "because of trial 2"),
        ([1, math.nan], [1, 2], "no trial nan"),
    ],
)
def test_a_plate_with_one_mistake_is_not_told_at_all(trials, rewards, message):
    bandit = tb.Bandit(SQUARE, model=known_prior())
    first, *others = bandit.ask(4)
    bandit.tell(first, 5.0)
    with pytest.raises(ValueError, match=message):
        bandit.tell(trials, rewards)
    assert bandit.history().state.tolist() == ["done"] + ["pending"] * 3
    bandit.tell(others, [6, 7, 8])
    assert_has_learned(bandit, [own.x.tolist() for own in (first, *others)], [5, 6, 7, 8])


def test_the_model_learns_from_the_setting_that_was_really_used(device):
    bandit = tb.Bandit(SQUARE, model=known_prior(), device=device)
    first, second, third = bandit.ask(3)
    bandit.tell(first, 1.0, x=[0.25, 1.5])
    bandit.tell([second, third], [2.0, 3.0], x=[{"x1": 0.125}, None])
    used = [[0.25, 1.5], [second.x[0].item(), 0.125], third.x.tolist()]
    assert bandit.history()[["x0", "x1"]].to_numpy().tolist() == used
    assert_has_learned(bandit, used, [1, 2, 3])
    with pytest.raises(ValueError, match="x has 'x2', but the parameters are"):
        bandit.tell(bandit.ask(), 1.0, x={"x2": 0.5})


def test_a_correction_leaves_no_trace_of_the_mistake(device):
    bandit, x = tb.Bandit(SQUARE, model=known_prior(), device=device), GRID[[3, 20, 44, 70]]
    bandit.observe(x, [1, 71, math.nan, 4])
    waiting = bandit.ask()
    bandit.correct(1, reward=7.1)
    bandit.correct(np.float64(2), 3, noise=0.5, message="found later")
    bandit.correct([0, 3], [math.nan, 4], x=[None, [0.5, 0.5]])
    assert bandit.history().state.tolist() == ["failed", "done", "done", "done", "pending"]
    assert_has_learned(bandit, [*x[1:3].tolist(), [0.5, 0.5]], [7.1, 3, 4], [NOISE, 0.5, NOISE])
    with pytest.raises(ValueError, match="still pending"):
        bandit.correct(waiting, 1.0)
    with pytest.raises(ValueError, match="say what to correct"):
        bandit.correct(1)
    bandit.tell(waiting, 1.0)


def test_a_corrected_bandit_fits_as_one_that_was_told_the_truth():
    x = GRID[::9]
    wrong, right = tb.Bandit(SQUARE), tb.Bandit(SQUARE)
    wrong.observe(x, bowl(x) * torch.tensor([1e6] + [1] * 8))
    wrong.best()
    wrong.correct(0, bowl(x[0]))
    right.observe(x, bowl(x))
    assert torch.equal(wrong.ask().x, right.ask().x)


def test_a_history_keeps_its_states_also_through_a_csv_file():
    first, second = with_every_state(), tb.Bandit(RECIPE)
    second.observe(pd.read_csv(io.StringIO(first.history().to_csv(index=False))))
    pd.testing.assert_frame_equal(second.history(), first.history())
    second.tell(second.pending[0], 3.0)
    assert second.history().state.tolist() == ["done", "done", "failed", "cancelled", "done"]


def test_a_pending_row_whose_reward_was_filled_in_is_done():
    table = with_every_state().history()
    table.loc[4, "reward"] = 9.0
    (bandit := tb.Bandit(RECIPE)).observe(table)
    assert (bandit.pending, bandit.history().state[4]) == ([], "done")
    table.loc[0, "state"] = "dome"
    with pytest.raises(ValueError, match="not 'dome'"):
        bandit.observe(table)


def test_a_narrower_box_learns_from_the_trials_outside_it():
    bandit, x = tb.Bandit(SQUARE, model=known_prior()), GRID[[3, 20, 44, 70]]
    bandit.observe(x, bowl(x))
    narrow = bandit.with_space(tb.Box([0.4, 0.4], [0.5, 0.5]))
    assert_has_learned(narrow, x, bowl(x))
    assert all(((own.x >= 0.4) & (own.x <= 0.5)).all() for own in narrow.ask(3))
    assert (len(bandit.history()), bandit.space) == (4, SQUARE)


def test_a_wider_space_matches_parameters_and_options_by_name(tmp_path):
    bandit = with_every_state()
    bandit.save(path := tmp_path / "bandit")
    wider = tb.Space(
        solvent=tb.Choice(["MeCN", "THF", "DMF"]),
        hours=tb.Real(1, 24),
        turns=tb.Int(3, 20),
        heat=tb.Real(0, 200),
    )
    with pytest.raises(ValueError, match=r"fill=\{'hours': value\}"):
        bandit.with_space(wider)
    with pytest.raises(ValueError, match="they differ in 'turns'"):
        bandit.with_space(tb.Space(heat=tb.Real(0, 200), solvent=tb.Choice(["DMF", "THF"])))
    moved, before = bandit.with_space(wider, fill={"hours": 2}), bandit.history()
    pd.testing.assert_frame_equal(moved.history()[before.columns], before)
    moved.tell(bandit.pending[0], 3.0)
    moved.save(path)
    assert tb.Bandit.load(path).ask().params == moved.ask().params


def test_arms_keep_their_rewards_by_name_when_others_are_added():
    bandit = tb.Bandit(tb.Arms(["A", "B"]))
    bandit.observe(["A", "B"] * 4, [1, 5, 1.1, 5.1] * 2)
    wider = bandit.with_space(tb.Arms(["B", "C", "A"]))
    assert wider.predict().mean[[2, 0]].tolist() == pytest.approx([1.05, 5.05], abs=0.2)
    with pytest.raises(ValueError, match=r"no arm named 'A'.*available="):
        bandit.with_space(tb.Arms(["B", "C"]))


def test_an_option_that_is_left_out_is_learned_from_and_never_suggested():
    heat = tb.Real(0, 1)
    bandit = tb.Bandit(tb.Space(heat=heat, solvent=tb.Choice(["DMF", "THF"])))
    past = pd.DataFrame({"heat": np.linspace(0, 1, 8), "solvent": ["DMF", "THF"] * 4})
    bandit.observe(past, past.heat + (past.solvent == "DMF"))
    water = tb.Real(0, 9, when={"solvent": ["MeCN"]})
    moved = bandit.with_space(tb.Space(heat=heat, solvent=tb.Choice(["THF", "MeCN"]), water=water))
    assert moved.history().solvent.tolist() == past.solvent.tolist()
    assert moved.predict({"heat": 0.5, "solvent": "DMF"}).mean.item() == pytest.approx(1.5, abs=0.2)
    assert "DMF" not in [own.params["solvent"] for own in (*moved.ask(3), moved.best())]


def test_a_setting_off_the_grid_is_learned_where_it_is_and_uses_up_no_action():
    told = tb.Bandit(tb.Space(dose=tb.Real(0, 1, step=0.5)), tb.Thompson(), known_prior())
    observed = copy.deepcopy(told)
    told.tell(told.ask(), 30.0, x=[0.25])
    observed.observe([0.25], [30.0])
    assert torch.equal(told.score(), observed.score())
    told.repeats = False
    told.ask(2)
    assert not told.exhausted
    told.ask()
    assert told.exhausted


SHUFFLED = pd.DataFrame({"trial": [2, 0, 1], "y": [20.0, 0, 10], "heat": [42.0, 40, 41]})


@pytest.mark.parametrize("outcomes", [None, {"y": tb.Maximize()}])
@pytest.mark.parametrize(
    "form",
    [
        lambda name: SHUFFLED[["trial", name]],
        lambda name: SHUFFLED[["trial", name]].rename(columns={"trial": "id"}),
        lambda name: SHUFFLED.set_index("trial")[[name]],
        lambda name: (
            SHUFFLED.set_index("trial")[name] if name == "y" else SHUFFLED[["trial", name]]
        ),
        lambda name: {n: y if name == "y" else {name: 40 + n} for n, y in SHUFFLED.values[:, :2]},
    ],
)
def test_entries_that_have_ids_are_matched_by_them(form, outcomes):
    bandit = tb.Bandit(RECIPE, outcomes=outcomes)
    plate = bandit.ask(3)
    with pytest.raises(ValueError, match="trials"):
        bandit.tell(plate[:2], form("y"))
    bandit.tell(plate, form("y"), noise=form("y"))
    bandit.correct(plate[::-1], x=form("heat"))
    history = bandit.history()
    assert history.iloc[:, -3:-1].values.tolist() == [[0, 0], [10, 10], [20, 20]]
    assert history.heat.tolist() == [40, 41, 42]
    assert history.turns.tolist() == [trial.params["turns"] for trial in plate]


def test_entries_that_may_be_another_trials_are_refused():
    bandit, rows = tb.Bandit(RECIPE), SHUFFLED.sort_values("y")
    plate = bandit.ask(3)
    for trials, rewards in ((plate, rows.y), (rows.trial, SHUFFLED.y)):
        with pytest.raises(ValueError, match="may be in the order of the trials or not"):
            bandit.tell(trials, rewards)
    with pytest.raises(ValueError, match=r"for trial \[2\], not \[0\]"):
        bandit.tell(plate[0], SHUFFLED[["trial", "y"]][:1])
    with pytest.raises(ValueError, match="x has 'Turns'"):
        bandit.tell(plate, [1, 2, 3], x=pd.DataFrame({"heat": [30] * 3, "Turns": 2}))
    bandit.tell(rows.trial, rows.y)
    assert bandit.history().reward.tolist() == [0, 10, 20]
    fleet = tb.Bandit(SQUARE, problems=2)
    with pytest.raises(ValueError, match=r"for problem \[1, 0\]"):
        fleet.tell(fleet.ask(), pd.Series([1.0, 0], pd.Index([1, 0], name="problem")))


@pytest.mark.parametrize(
    "options",
    [
        ["sqrt", "log2", None],
        ["None", "LiCl"],
        ["1", "02"],
        ["true", "false"],
        [(64,), (64, 64)],
        [0.1, 3, True, "auto"],
    ],
)
def test_options_come_back_from_a_csv_file(options):
    first, second = (tb.Bandit(tb.Space(m=tb.Choice(options))) for _ in range(2))
    first.observe([{"m": own} for own in options], range(len(options)))
    second.observe(pd.read_csv(io.StringIO(first.history().to_csv())))
    pd.testing.assert_frame_equal(second.history(), first.history())


def test_a_cell_that_fits_no_one_option_is_named():
    size = tb.Choice([None, 2], when={"m": "07"})
    bandit = tb.Bandit(tb.Space(m=tb.Choice(["7", "07", "a"]), size=size))
    for cell, problem in ((7, "could be any of"), (math.nan, "is not a value")):
        with pytest.raises(ValueError, match=f"m = {cell} {problem} .* in row 9"):
            bandit.observe(pd.DataFrame({"m": ["a", cell]}, [8, 9]), [1, 2])
    with pytest.raises(ValueError, match="size needs a value"):
        bandit.observe([{"m": "07"}], [1])
