import mpmath
import numpy as np
import pytest
import torch
from scipy.stats import norm

import torchbandit as tb
from torchbandit.improvement import LogChanceAbove, LogImprovement, log_unit_improvement

KNOWN = tb.GP(noise=0.01, learn=False)
RULES = {
    tb.ExpectedImprovement(0.1): lambda mean, std, z: np.log(std * (norm.pdf(z) + z * norm.cdf(z))),
    tb.ProbabilityOfImprovement(0.1): lambda mean, std, z: norm.logcdf(z),
    tb.MeanOnly(): lambda mean, std, z: mean,
    tb.VarianceOnly(): lambda mean, std, z: std,
}


@pytest.mark.parametrize("z", [30, 1, 0, -0.999, -1, -1.001, -8, -40, -99.9, -100.1, -1e4, -1e9])
def test_log_improvement_and_its_slope_match_high_precision(z):
    x = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    value = log_unit_improvement(x)
    with mpmath.workdps(80):
        improvement = mpmath.npdf(z) + z * mpmath.ncdf(z)
        assert value.item() == pytest.approx(float(mpmath.log(improvement)), rel=1e-12)
        slope = float(mpmath.ncdf(z) / improvement)
    assert torch.autograd.grad(value, x)[0].item() == pytest.approx(slope, rel=1e-8)


@pytest.mark.parametrize("policy", RULES, ids=repr)
@pytest.mark.parametrize("space", [tb.Box(0, 1), tb.Arms(np.linspace(0, 1, 501))], ids=repr)
def test_each_baseline_plays_the_maximum_of_its_formula(policy, space, device):
    bandit = tb.Bandit(space, policy, KNOWN, device=device)
    seen, grid = [[0.1], [0.3], [0.5], [0.9]], np.linspace(0, 1, 501)[:, None]
    bandit.observe(seen, [0.2, 1.0, 0.7, -0.5])
    target = bandit.predict(seen).mean.max().item() + 0.1

    def formula(x):
        mean, std = (part.detach().cpu().numpy() for part in bandit.predict(x))
        return RULES[policy](mean, std, (mean - target) / std)

    expected = formula(grid)
    np.testing.assert_allclose(bandit.score(grid).detach().cpu(), expected, rtol=1e-7, atol=1e-9)
    assert formula(bandit.ask().x[None])[0] >= expected.max() - 1e-4


@pytest.mark.parametrize("policy", [*RULES, tb.TopTwoThompson()], ids=repr)
def test_baselines_run_on_a_mixed_space(policy):
    space = tb.Space(a=tb.Real(0, 1), b=tb.Int(1, 5), c=tb.Choice(["x", "y"]))
    env = tb.Env(lambda x: x[:, 2] - (x[:, 0] - 0.3) ** 2 - (x[:, 1] - 2) ** 2, space, optimum=1)
    run = tb.simulate(env, policy, 4, 20)
    assert torch.equal(run.actions[..., 1:], run.actions[..., 1:].round())
    assert run.recommended_regret.median() < 0.5


@pytest.mark.parametrize("space", [tb.Box(0, 1), tb.Arms(np.linspace(0, 1, 300))], ids=repr)
def test_expected_improvement_does_not_repeat_a_pending_trial(space):
    bandit = tb.Bandit(space, tb.ExpectedImprovement())
    x = np.linspace(0, 1, 300)[[0, 60, 140, 220, 299], None]
    bandit.observe(x, -((x[:, 0] - 0.33) ** 2))
    asked = torch.cat([trial.x for trial in bandit.ask(4)])
    assert asked.sort().values.diff().min() > 3e-3


def test_top_two_matches_the_exact_chance_of_each_arm():
    model = tb.GP(noise=1.0, learn=False)
    bandit = tb.Bandit(tb.Arms(3), tb.TopTwoThompson(0.3), model, 8000, "cpu")
    bandit.observe([0, 1, 2], np.tile([1.6, 0.6, 0.0], (8000, 1)))
    draws = np.random.default_rng(0).normal([0.8, 0.3, 0], 0.5**0.5, (400_000, 3))
    best = np.bincount(draws.argmax(1)) / len(draws)
    odds = best / (1 - best)
    expected = best * (0.3 + 0.7 * (odds.sum() - odds))
    np.testing.assert_allclose(bandit.ask().arm.bincount() / 8000, expected, atol=0.02)


def test_top_two_still_challenges_once_the_leader_is_certain(device):
    bandit = tb.Bandit(tb.Arms(4), tb.TopTwoThompson(), KNOWN, 400, device)
    bandit.observe([0, 1, 2, 3] * 10, np.tile([0.0, 3.0, 2.0, 1.0], (400, 10)))
    counts = bandit.ask().arm.bincount(minlength=4).tolist()
    assert counts[0] == counts[3] == 0
    assert 160 < counts[2] < 240


def test_top_two_with_a_tolerance_moves_on_from_a_tie():
    played = {}
    for tolerance in (0, 0.3):
        bandit = tb.Bandit(tb.Arms(3), tb.TopTwoThompson(0.01, tolerance), KNOWN, 50, "cpu")
        bandit.observe([0, 1] * 50 + [2], np.tile([1.0] * 100 + [0.5], (50, 1)))
        played[tolerance] = (bandit.ask().arm == 2).double().mean()
    assert played[0] < 0.1
    assert played[0.3] > 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda: tb.TopTwoThompson(beta=0),
        lambda: tb.TopTwoThompson(tolerance=-1),
        lambda: tb.ExpectedImprovement(margin=float("nan")),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ValueError, match=r"beta|tolerance|margin"):
        make()


@pytest.mark.parametrize("kind", [LogImprovement, LogChanceAbove])
def test_a_rules_own_slopes_are_autograds(kind):
    mean = torch.tensor([-1e5, -3e3, -90, -2, 0, 0.7, 9, 200], dtype=torch.float64)
    mean, std = mean.requires_grad_(), torch.full_like(mean, 1.5, requires_grad=True)
    rule = kind(torch.tensor(0.2, dtype=torch.float64))
    expected = torch.autograd.grad(rule(mean, std).sum(), (mean, std))
    torch.testing.assert_close(rule.slopes(mean, std), expected, rtol=1e-5, atol=1e-14)
