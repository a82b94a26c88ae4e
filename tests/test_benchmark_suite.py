"""The suites are what they claim to be."""

import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb
from benchmarks import coverage, instances, problems, regret
from benchmarks.peers import SUITE_PEERS, play_instance, read_runs

RUNS = range(8)
FAMILIES = [*problems.TUNING, *problems.REPORTED]


def each(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: family.name)


def drawn(family, runs=RUNS):
    if family.needs and not family.needs.exists():
        pytest.skip(f"there is no {family.needs.name}")
    return family.draw(runs)


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def shortfall(batch, x):
    return (batch.optimum[:, None] - batch.mean(x)) / batch.gap[:, None]


@each(FAMILIES)
def test_no_point_beats_the_optimum_and_half_fall_short_by_the_gap(family):
    batch = drawn(family)
    x = uniform(len(RUNS), 1000, family.dimension)
    near = batch.maximiser[:, None] + 0.02 * (x - 0.5)
    assert shortfall(batch, torch.cat([1.6 * x - 0.3, near], dim=1).clamp(0, 1)).min() > -1e-6
    assert torch.allclose(batch.at(batch.maximiser), batch.optimum)
    assert 0 <= batch.maximiser.min() <= batch.maximiser.max() <= 1
    # On a plateau, many points have the median value.
    assert (shortfall(batch, x) < 1 - 1e-9).double().mean() < 0.53
    assert (shortfall(batch, x) > 1 + 1e-9).double().mean() < 0.53


@each(FAMILIES)
def test_an_instance_depends_on_its_number_alone(family):
    batch, alone = drawn(family), drawn(family, [5])
    x = uniform(1, 20, family.dimension)
    assert torch.allclose(batch.mean(x.expand(len(RUNS), -1, -1))[5], alone.mean(x)[0])
    assert len(batch.maximiser.unique(dim=0)) > len(RUNS) // 2


def share_with_a_lesser_peak(family):
    """The instances in which an ascent stalls short of the optimum, with a valley between."""
    batch = drawn(family)
    x = uniform(len(RUNS), 16, family.dimension)
    step, losses = torch.full((len(RUNS), 16, 1), 0.02), []
    for _ in range(120):
        losses.append(shortfall(batch, x.requires_grad_()))
        slope = torch.autograd.grad(losses[-1].sum(), x)[0]
        x = x.detach()
        slope = slope.where((x - slope).clamp(0, 1) != x, 0)  # Slide along the faces.
        moved = (x - step * torch.nn.functional.normalize(slope, dim=-1, eps=1e-300)).clamp(0, 1)
        better = (shortfall(batch, moved) < losses[-1]).unsqueeze(-1)
        x, step = moved.where(better, x), step * torch.where(better, 1.2, 0.5)
    way = [shortfall(batch, x.lerp(batch.maximiser[:, None], k / 10)) for k in range(1, 10)]
    stalled = (losses[-30] < 1.02 * losses[-1]) & (losses[-1] > 0.01)
    return (stalled & (torch.stack(way).amax(0) > losses[-1] + 1e-3)).any(dim=1).double().mean()


@each([family for family in FAMILIES if family.multimodal])
def test_most_multimodal_instances_have_a_lesser_peak(family):
    assert share_with_a_lesser_peak(family) > 0.5


@each([family for family in FAMILIES if family.name in ("ellipsoid-7", "zakharov-4", "wing-10")])
def test_single_peaks_are_not_taken_for_several(family):
    assert share_with_a_lesser_peak(family) == 0


@pytest.mark.parametrize("half", problems.HALVES)
def test_half_are_multimodal_a_third_noisy_and_optima_lie_anywhere(half):
    families = problems.HALVES[half]
    assert sum(family.multimodal for family in families) == len(families) / 2
    assert sum(family.noise > 0 for family in families) == round(len(families) / 3)
    present = [family for family in families if not family.needs]
    bound = [(family.draw(RUNS).maximiser % 1 == 0).sum(1) / family.relevant for family in present]
    share = torch.cat(bound)
    for place in (share == 0, (share > 0) & (share < 1), share == 1):  # inside, face, corner
        assert place.double().mean() > 0.08


def test_the_halves_share_no_function():
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)
    assert len({family.build for family in FAMILIES}) == len(FAMILIES)


@each(FAMILIES)
def test_stored_runs_were_played_on_these_instances(family):
    paths = instances.RESULTS.glob("regret-*.jsonl")
    runs = [run for path in paths for run in read_runs(path) if run["problem"] == family.name]
    gaps = drawn(family).gap.tolist()
    stored = [run for run in runs if run["run"] in RUNS]
    assert stored
    assert [run["gap"] for run in stored] == pytest.approx([gaps[run["run"]] for run in stored])


def test_we_and_a_peer_get_the_same_figures_for_the_same_points(monkeypatch):
    name = "sphere-3"
    family = next(family for family in FAMILIES if family.name == name)
    ours = regret.measure("tuning", tb.Random(), runs=3, only=[name]).iloc[2]
    played = tb.simulate(regret.SuiteEnv(family, 3), tb.Random(), 3, 60, None, "cpu", family.seed)

    def replay(observe, dimension, rounds, seed):
        for point in played.actions[2].tolist():
            observe(point)

    monkeypatch.setitem(SUITE_PEERS, "optuna", replay)
    theirs = play_instance("optuna", family, 2)
    for measure in ("gap", "shortfall", "cumulative"):
        assert ours[measure] == pytest.approx(theirs[measure])


def test_means_weigh_problems_equally_and_ratios_use_shared_instances():
    def runs(**problems):
        rows = [(name, *run) for name, values in problems.items() for run in enumerate(values)]
        return pd.DataFrame(rows, columns=["problem", "run", "shortfall"])

    ours, theirs = runs(a=[0.1, 0.3, 0.8, 0.0], b=[0.2, 0.4]), runs(a=[0.2, 0.6], b=[0.4, 0.8])
    assert regret.summary(ours).value.tolist() == pytest.approx([0.3, 0.125])
    assert regret.ratios(ours, theirs).loc["shortfall"].tolist() == pytest.approx([0.5] * 3)


def test_the_interval_score_charges_for_width_and_for_misses():
    covered, score = coverage.judged(np.array([0, 0, 0, np.nan]), 2, np.array([1, 3, -0.5, 1]))
    assert covered.tolist() == [True, False, False, False]
    assert score.tolist() == pytest.approx([2, 42, 22, np.inf])


@pytest.mark.parametrize("kind", coverage.REWARDS)
def test_rewards_average_to_what_the_intervals_must_cover(kind):
    rewards = coverage.REWARDS[kind]
    for setting in rewards.settings:
        mean = rewards.link(np.full(100_000, 0.7), setting)
        paid = rewards.pay(np.random.RandomState(0), mean, setting)
        assert paid.mean() == pytest.approx(mean[0], rel=0.02)
