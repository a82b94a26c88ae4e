import io
import math

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb

FIGURES = ("posterior", "slices", "progress", "relevance")


@pytest.fixture(autouse=True)
def _no_setting_changes_and_figures_close():
    plt.close(plt.figure())
    settings = dict(mpl.rcParams)
    yield
    plt.close("all")
    assert dict(mpl.rcParams) == settings


def observed(space, f, count=30, **settings):
    bandit = tb.Bandit(space, **settings)
    x = tb.Bandit(space, tb.Random(), problems=count, device="cpu").ask().x
    bandit.observe(x, f(x))
    return bandit


def median(prediction):
    return prediction.interval(1e-9).low


def drawn(axes, label):
    (artist,) = (child for child in axes.get_children() if child.get_label() == label)
    return artist


@pytest.mark.parametrize("minimize", [False, True])
def test_a_curve_shows_the_prediction_the_score_and_the_trials(minimize, device):
    model = tb.GP(warp=False)
    bandit = observed(
        tb.Box([2], [9]), lambda x: x.sin(), 6, model=model, minimize=minimize, device=device
    )
    failed, pending = bandit.ask(2)
    bandit.tell(failed, math.nan)
    top, bottom = tb.plot.posterior(bandit)
    x, y = drawn(top, "prediction").get_data()
    np.testing.assert_allclose(y, median(bandit.predict(x)).cpu())
    low, high = (part.numpy(force=True) for part in bandit.predict(x).interval())
    band = drawn(top, "95% interval").get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((low.min(), high.max()))
    np.testing.assert_allclose(bottom.lines[0].get_ydata(), bandit.score(x).cpu())
    assert len(drawn(top, "observed").get_offsets()) == 6
    assert drawn(top, "failed").get_offsets()[0, 0] == failed.x.item()
    assert drawn(top, "pending").get_offsets()[0, 0] == pending.x.item()


def test_a_surface_has_the_first_parameter_across_and_skips_fixed_sides():
    bandit = observed(tb.Box([0, 5, 10], [1, 5, 20]), lambda x: x[:, 0] + x[:, 2])
    mean, _, _ = tb.plot.posterior(bandit)
    assert (mean.get_xlabel(), mean.get_ylabel()) == ("x0", "x2")
    corners = mean.collections[0].get_array()[[0, 0, -1], [0, -1, 0]]
    np.testing.assert_allclose(corners, [10, 11, 20], atol=0.5)


def test_slices_pass_through_the_best_action_of_the_chosen_problem():
    space = tb.Space(a=tb.Real(1e-3, 1, log=True), n=tb.Int(2, 11, step=3), c=tb.Choice(["u", "v"]))
    bandit = observed(space, lambda x: torch.stack([x.sum(1), -x.sum(1)]), problems=2)
    a, n, c = tb.plot.posterior(bandit, problem=1)
    best = bandit.best()
    assert a.get_xscale() == "log"
    assert drawn(n, "prediction").get_xdata().tolist() == [2, 5, 8, 11]
    assert drawn(n, "prediction").get_ydata().max() == pytest.approx(median(best)[1].item())
    assert drawn(a, "best predicted").get_xdata()[0] == pytest.approx(best.x[1, 0].item())
    assert [label.get_text() for label in c.get_xticklabels()] == ["u", "v"]
    with pytest.raises(ValueError, match=r"no parameters \['b'\]"):
        tb.plot.slices(bandit, parameters=["b"])
    with pytest.raises(ValueError, match="problem must be from 0 to 1"):
        tb.plot.progress(bandit, 2)


def test_progress_follows_the_best_and_a_diverged_trial_does_not_set_the_scale():
    values = iter([3, 4, math.nan, 2, 1e9, 2.5, 1, 3.5])
    axes = tb.plot.progress(
        tb.minimize(lambda x: next(values), tb.Box([0], [1]), 8, progress=False)
    )
    assert drawn(axes, "best so far").get_ydata().tolist() == [3, 3, 2, 2, 2, 1, 1]
    assert drawn(axes, "failed").get_offsets()[:, 0].tolist() == [2]
    assert drawn(axes, "off the scale").get_offsets()[:, 0].tolist() == [4]
    assert axes.get_ylim()[1] < 5


def test_relevance_matches_the_sobol_indices_of_a_linear_function():
    space = tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1), idle=tb.Real(0, 1), c=tb.Choice([0, 1]))
    bandit = observed(space, lambda x: 3 * x[:, 0] + x[:, 1] + x[:, 3], 60, model=tb.GP(warp=False))
    axes = tb.plot.relevance(bandit)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["idle", "b", "c", "a"]
    shares = [bar.get_width() for bar in axes.patches]
    assert shares == pytest.approx(np.array([0, 1, 3, 9]) / 13, abs=0.04)


@pytest.mark.parametrize(
    ("space", "policy", "rounds"),
    [
        (tb.Box([0, 0], [1, 1]), tb.Thompson(), 0),
        (tb.Box([1], [1]), tb.Random(), 1),
        (tb.Space(**{r"$\bad$": tb.Choice([r"$\worse$", abs])}), tb.UCB(), 7),
        (tb.Arms(["A", "B", "C"]), tb.Thompson(), 7),
        (tb.Arms(pd.DataFrame({"dose": [1, 10, 100] * 2, "base": list("xxxyyy")})), tb.UCB(), 7),
    ],
    ids=["empty", "fixed", "dollars", "named arms", "table"],
)
def test_every_figure_renders_on_awkward_bandits(space, policy, rounds):
    bandit = tb.Bandit(space, policy)
    for t in range(rounds):
        bandit.tell(bandit.ask(), t % 3)
    for name in FIGURES:
        axes = np.atleast_1d(getattr(tb.plot, name)(bandit))[0]
        axes.figure.savefig(io.BytesIO(), dpi=30)
        assert np.isfinite([*axes.get_xlim(), *axes.get_ylim()]).all()


def test_a_converged_run_keeps_its_early_trials_on_the_scale():
    bandit = tb.Bandit(tb.Box([0], [1]), minimize=True)
    losses = [3, 1, 1e6, 2, 0.5, *np.linspace(1e-4, 0, 40)]
    bandit.observe(np.linspace(0, 1, len(losses)), losses)
    assert 3 < tb.plot.progress(bandit).get_ylim()[1] < 4


def test_one_parameter_may_be_named_alone_and_a_run_is_refused():
    bandit = observed(tb.Box([0, 0], [1, 1]), lambda x: x.sum(-1))
    (axes,) = tb.plot.slices(bandit, parameters="x1")
    assert axes.get_xlabel() == "x1"
    with pytest.raises(TypeError, match="a Bandit or a Result, not Run"):
        tb.plot.progress(tb.simulate(tb.envs.Branin(), tb.Random(), 2, 2, recommend=False))
