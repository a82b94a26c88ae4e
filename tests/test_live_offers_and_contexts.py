"""What a live request may say: the arms on offer, and a context by name."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb

LINE = tb.Box([0], [1])
NAMES = ["A", "B", "C", "D"]
DAYS = tb.Space(day=tb.Choice(["mon", "sat", "sun"]), heat=tb.Real(0, 40))


def ranked(problems=None):
    bandit = tb.Bandit(tb.Arms(NAMES), tb.MeanOnly(), problems=problems)
    bandit.observe(NAMES * 2, np.tile([1, 2, 3, 4], (problems or 1, 2)))
    return bandit


@pytest.mark.parametrize(
    "available",
    [[0, 1], {"A", "B"}, [True, True, False, False], torch.tensor([1, 0]), pd.Series([1.0]), "B"],
    ids=["numbers", "names", "mask", "tensor", "column", "name"],
)
def test_the_best_arm_on_offer_is_played_however_the_offer_is_given(available):
    assert ranked().ask(available=available).name == ranked().best(available=available).name == "B"


def test_each_problem_may_have_its_own_offer():
    bandit = ranked(3)
    assert bandit.ask(available=[["A"], [0, 2], ["B", "C", "D"]]).name == ["A", "C", "D"]
    assert bandit.ask(available=torch.eye(2, 4).bool(), problems=[2, 0]).name == ["A", "B"]
    assert bandit.ask(available=[0, 1, 2]).name == ["C"] * 3


@pytest.mark.parametrize(
    ("available", "message"),
    [
        ([], "has no arm"),
        ([4], "from 0 to 3, not 4"),
        (["E"], "no arm named 'E'"),
        ([True, False], "has 4 entries"),
        ([0, 1, 1, 0], "could be a mask or arms' numbers"),
    ],
)
def test_an_offer_with_no_single_reading_is_refused(available, message):
    with pytest.raises(ValueError, match=message):
        tb.Bandit(tb.Arms(NAMES)).ask(available=available)


@pytest.mark.parametrize("declared", [None, DAYS], ids=["met", "declared"])
def test_the_best_action_follows_a_category(declared, tmp_path):
    chance, peaks = np.random.default_rng(0), {"sun": 0.8, "mon": 0.2}
    table = pd.DataFrame({"x0": chance.random(24), "day": [*peaks] * 12, "heat": 20.0})
    rewards = -((table.x0 - table.day.map(peaks)) ** 2)
    bandit = tb.Bandit(LINE, contexts=declared)
    bandit.observe(table[["x0"]], rewards, context=table[["day", "heat"]])
    bandit.tell(bandit.ask(context=pd.Series({"heat": 25, "day": "sat"})), -0.1)
    bandit.save(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit")
    assert loaded.history().day.tolist() == [*table.day, "sat"]
    for day, peak in peaks.items():
        context = {"heat": 20, "day": day}
        assert loaded.best(context=context).x.item() == pytest.approx(peak, abs=0.08)
        assert torch.equal(loaded.ask(context=context).x, bandit.ask(context=context).x)
    with pytest.raises(ValueError, match="'Sun'"):
        bandit.best(context={"day": "Sun", "heat": 20})
    with pytest.raises(ValueError, match=r"have \['day', 'heat'\], not \['day'\]"):
        bandit.ask(context={"day": "sun"})


def test_named_numbers_are_the_same_context_as_a_list_in_any_order():
    named, listed = tb.Bandit(LINE), tb.Bandit(LINE)
    for turn in range(7):
        context = {"a": turn % 3, "b": turn / 7}
        ours = named.ask(context=dict(reversed(context.items())) if turn else context)
        assert torch.equal(ours.x, listed.ask(context=[*context.values()]).x)
        for bandit in (named, listed):
            bandit.tell(turn, ours.x.sin() * turn)


def test_one_problems_new_category_cannot_change_the_others():
    bandit = tb.Bandit(LINE, problems=2)
    for day in ("mon", "sat", ["sat", "mon"]):
        bandit.ask(context={"day": day})
    assert bandit.history().day.tolist() == ["mon", "sat", "sat", "mon", "sat", "mon"]
    for options in (
        {"context": {"day": ["mon", "sun"]}},
        {"context": {"day": "sun"}, "problems": 0},
    ):
        with pytest.raises(ValueError, match=r"only some problems.*contexts="):
            bandit.ask(**options)


def test_a_declared_context_may_be_conditional():
    contexts = tb.Space(sky=tb.Choice(["clear", "rain"]), mm=tb.Real(0, 9, when={"sky": ["rain"]}))
    bandit = tb.Bandit(LINE, contexts=contexts)
    bandit.ask(context={"sky": "clear"})
    bandit.ask(context={"sky": "rain", "mm": 2})
    assert bandit.history().mm.fillna(-1).tolist() == [-1, 2]
    with pytest.raises(ValueError, match="mm needs a value"):
        bandit.ask(context={"sky": "rain"})
