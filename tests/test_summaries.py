import csv
import io
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy import stats

import torchbandit as tb
from torchbandit.study.text import number

LINE = tb.Box(0, 1)
AWKWARD = ["=1+1", "_a|b*", r"$\bad$ 5% & #1", "[x]<b>\n\x1b"]


def hill(x):
    return -((x[..., 0] - 0.3) ** 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def study():
    policies = {"random": tb.Random(), "ucb": tb.UCB(), "again": tb.Random()}
    return tb.compare(tb.Env(hill, LINE, noise=0.01, optimum=0), policies, 12, 15)


@pytest.fixture(scope="module")
def awkward():
    envs = {"@home": tb.Env(hill, LINE, optimum=0), "$^$": tb.Env(hill, LINE)}
    return tb.compare(envs, dict.fromkeys(AWKWARD, tb.Random()), 3, 4, recommend=False)


@pytest.mark.parametrize("measure", ["cumulative_regret", "simple_regret", "recommended_regret"])
def test_the_summary_agrees_with_scipy(study, measure):
    summary = study.summary(confidence=0.9)
    ours, theirs = (
        getattr(study[name], measure).reshape(12, -1)[:, -1] for name in study.policies[1::-1]
    )
    row = summary.loc["ucb"].rename(lambda name: name.removeprefix(measure))
    np.testing.assert_allclose(
        row[["", "_median", "_low", "_high"]],
        [ours.mean(), np.median(ours), *stats.ttest_1samp(ours, 0).confidence_interval(0.9)],
    )
    np.testing.assert_allclose(
        row[["_difference_low", "_difference_high"]],
        stats.ttest_rel(ours, theirs).confidence_interval(0.9),
    )
    # The best action may be one of the first points, which both policies play.
    assert row["_win_rate"] == pytest.approx(
        (ours < theirs).double().add((ours == theirs) / 2).mean()
    )
    assert summary.loc["again", f"{measure}_win_rate"] == 0.5
    assert summary.loc["again", f"{measure}_difference_high"] == 0
    turned = study.summary("ucb").loc["random", f"{measure}_difference"]
    assert turned == pytest.approx(-row["_difference"])
    assert row["seconds"] > 0


def test_frames_hold_the_runs(study):
    frame = study.to_frame().set_index(["policy", "problem", "round"])
    assert len(frame) == 3 * 12 * 15
    row = frame.loc["ucb", 7, 9]
    assert row["x0"] == study["ucb"].actions[7, 8, 0]
    assert row["cumulative_regret"] == study["ucb"].cumulative_regret[7, 8]
    means = frame.groupby(["policy", "round"]).simple_regret.mean()
    np.testing.assert_allclose(study.curves().simple_regret, means)


def test_a_parameter_cannot_hide_a_column_of_results():
    space = tb.Space(reward=tb.Real(2, 3), policy=tb.Real(4, 5))
    study = tb.compare(tb.Env(hill, space), {"random": tb.Random()}, 2, 3, recommend=False)
    frame = study.to_frame()
    assert (frame.reward < 0).all()
    assert frame.action_reward.between(2, 3).all()
    assert frame.action_policy.between(4, 5).all()


def test_failing_does_not_flatter_a_policy():
    class Rightmost(tb.Policy):
        uses_model = False

        def choose(self, posterior, round):
            return round.first_allowed(torch.ones_like(round.stream.uniform(1)))

    env = tb.Env(lambda x: hill(x).where(x[..., 0] < 1, torch.nan), LINE, optimum=0)
    policies = {"random": tb.Random(), "doomed": Rightmost()}
    summary = tb.compare(env, policies, 4, 6, design=tb.designs.Sobol(0)).summary()
    assert summary.failure_rate.tolist() == [0, 1]
    assert summary.loc["doomed", "cumulative_regret_difference"] > 0
    assert "100.0%" in str(summary)


def test_without_an_optimum_high_values_win():
    study = tb.compare(tb.Env(hill, LINE), {"random": tb.Random(), "ucb": tb.UCB()}, 4, 20)
    assert study.summary().loc["ucb", "cumulative_value_win_rate"] == 1
    assert "optimum of Env is unknown" in study.summary().to_markdown()
    assert study.plot("simple").get_ylabel() == "Best value"


def test_one_problem_and_one_round_have_no_interval():
    study = tb.compare(tb.Env(hill, LINE, optimum=0), {"a": tb.UCB(), "b": tb.Random()}, 1, 1)
    assert study.summary().cumulative_regret_low.isna().all()
    assert "[" not in str(study.summary())
    assert len(study.plot().lines) == 2


def test_names_stay_text_in_every_format(awkward, tmp_path):
    summary = awkward.summary()
    rows = list(csv.reader(io.StringIO(summary.to_csv())))
    assert rows[1][:2] == ["'@home", "'=1+1"]

    table = [line for line in summary.to_markdown().splitlines() if line.startswith("|")]
    assert len(table) == 2 + 2 * 2 * len(AWKWARD)
    assert len({len(re.split(r"(?<!\\)\|", line)) for line in table}) == 1
    assert r"\_a\|b\*" in table[3]

    summary.to_latex(tmp_path / "table.tex")
    latex = (tmp_path / "table.tex").read_text()
    assert r"\$\textbackslash{}bad\$ 5\% \& \#1" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    columns = len(re.search(r"tabular\}\{(\w+)", latex)[1])
    assert {len(re.split(r"(?<!\\)&", row)) for row in rows} == {columns}

    assert "<b>" not in summary._repr_html_()
    assert "\x1b" not in str(summary)
    axes = awkward.plot(path=tmp_path / "figure.png")
    assert len(axes[0].figure.legends[0].texts) == len(AWKWARD)


@pytest.mark.parametrize(
    ("value", "margin", "text"),
    [(46.23, 3, "46.2"), (1000.26, 0.4, "1000.3"), (2.5e-7, 1e-7, "2.50e-07"), (0.0, 0, "0")],
)
def test_numbers_show_enough_figures(value, margin, text):
    assert number(value, margin) == text


def test_figures_draw_the_means_and_their_bands(study, tmp_path):
    settings = dict(plt.rcParams)
    axes = study.plot(["cumulative", "average", "simple"], tmp_path / "regret.pdf")
    assert dict(plt.rcParams) == settings
    content = (tmp_path / "regret.pdf").read_bytes()
    assert content.startswith(b"%PDF")
    assert b"/Type3" not in content
    assert [axes[0].get_yscale(), axes[2].get_yscale()] == ["linear", "log"]
    np.testing.assert_allclose(axes[1].lines[1].get_ydata(), study["ucb"].average_regret.mean(0))
    band = axes[0].collections[1].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(study.summary().loc["ucb", "cumulative_regret_high"])
    own = plt.subplots()[1]
    assert study.plot("simple", ax=own, log=False) is own
    assert own.get_yscale() == "linear"
    with pytest.raises(ValueError, match="kind must be"):
        study.plot("total")


def test_runs_are_found_by_name(study, awkward):
    assert list(study) == ["random", "ucb", "again"]
    assert study["Env", "ucb"] is study["ucb"]
    assert awkward["@home", "=1+1"].regret.shape == (3, 4)
    with pytest.raises(KeyError, match="there are"):
        awkward["=1+1"]
    with pytest.raises(ValueError, match="baseline must be one of"):
        study.summary("ts")


def test_a_sweep_names_each_combination():
    assert tb.sweep(tb.UCB, alpha=np.array([0.5, 2])) == {
        "UCB(alpha=0.5)": tb.UCB(0.5),
        "UCB(alpha=2)": tb.UCB(2),
    }
    assert tb.sweep(tb.UCB, alpha={"root": np.sqrt}) == {"UCB(alpha=root)": tb.UCB(np.sqrt)}
    with pytest.raises(ValueError, match="share a label"):
        tb.sweep(tb.UCB, alpha=[lambda t: 1, lambda t: 2])


def test_policies_and_environments_can_have_their_own_models():
    env = tb.Env(hill, LINE, optimum=0)
    fixed = tb.GP(noise=0.01, learn=False)
    study = tb.compare(
        {"a": env, "b": env},
        {"shared": tb.UCB(), "own": (tb.UCB(), fixed)},
        2,
        6,
        model={"a": tb.GP(), "b": fixed},
    )
    assert torch.equal(study["a", "own"].actions, study["b", "shared"].actions)
    assert not torch.equal(study["a", "own"].actions, study["a", "shared"].actions)
