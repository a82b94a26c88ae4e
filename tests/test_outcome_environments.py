"""GP draws with outcomes, and BoTorch's constrained and multi-objective problems."""

import numpy as np
import pytest
import torch
from botorch.test_functions import multi_objective, synthetic
from gpytorch.kernels import RBFKernel, ScaleKernel
from scipy import stats
from torch.testing import assert_close

import torchbandit as tb
from benchmarks.outcome_problems import PROBLEMS
from tests.simulated_cuda import simulated_cuda
from torchbandit.envs import Play
from torchbandit.streams import Stream

GOALS = {"heat": tb.AtMost(0.5), "loss": tb.Minimize()}
LINE = torch.linspace(0, 4, 41, dtype=torch.float64).unsqueeze(1)


def kernel():
    scaled = ScaleKernel(RBFKernel()).double()
    scaled.outputscale, scaled.base_kernel.lengthscale = 4.0, 0.5
    return scaled


def on_the_line(env, problems, x=LINE):
    drawn = env.draw(Stream.seeded(0, range(problems)))
    arm = None if env.space.grid is None else torch.arange(len(x))
    return drawn, *drawn.survey(Play(x, arm, 1)).unbind(-1)


def test_draws_are_the_prior_given_a_safe_start():
    env = tb.envs.GPOutcomes(tb.Arms(LINE), GOALS, kernel(), start=20, margin=0.5)
    _, heat, loss = on_the_line(env, 2000)
    assert stats.kstest(heat[:, 20], stats.truncnorm(-np.inf, -0.25, scale=2).cdf).pvalue > 0.01
    covariance = 4 * (-2 * (LINE - LINE.T) ** 2).exp()
    slope = covariance[20] / 4
    rest = heat - heat[:, 20:21] * slope
    assert rest.mean(0).abs().max() < 0.15
    assert_close(rest.T.cov(), covariance - 4 * slope.outer(slope), atol=0.4, rtol=0)
    assert_close(loss.T.cov(), covariance, atol=0.4, rtol=0)
    assert (loss.T @ rest / 2000).abs().max() < 0.4


@pytest.mark.parametrize("space", [tb.Arms(LINE), tb.Box([0], [4])], ids=["arms", "box"])
def test_the_optimum_is_the_best_that_the_start_can_reach(space):
    env = tb.envs.GPOutcomes(space, GOALS, kernel(), start=[2.0])
    x = LINE if space.grid is not None else torch.linspace(0, 4, 201).double().unsqueeze(1)
    drawn, heat, loss = on_the_line(env, 8, x)
    walls = (heat > 0.5).cumsum(1)
    reached = (walls == walls[:, len(x) // 2, None]) & (heat <= 0.5)
    best = loss.where(reached, torch.inf).amin(1)
    assert (loss.where(heat <= 0.5, torch.inf).amin(1) < best - 0.2).any()
    assert (drawn.optimum(1, None) <= best + 1e-6).all()
    assert_close(drawn.optimum(1, None), best, atol=0.12 if space.grid is None else 1e-12, rtol=0)


def test_safe_ucb_needs_no_design_there_and_shards_do_not_matter(tmp_path):
    env = tb.envs.GPOutcomes(tb.Arms(LINE), GOALS, kernel(), {"heat": 0.1, "loss": 0.2}, start=20)
    policies = {"safe": tb.SafeUCB(0.01), "bold": tb.Random()}
    study = tb.compare(env, policies, 200, 12, model=env.model, out=tmp_path)
    assert (study["bold"].arms[:, 0] == 20).all()
    assert study["safe"].violations.mean() < 0.01 < study["bold"].violations.mean()
    assert study["safe"].simple_regret[:, -1].median() < 0.1
    few = tb.simulate(env, tb.Random(), 5, 12, env.model, shard_size=2)
    assert_close(few.regret, study["bold"].regret[:5])
    again = tb.compare(env, policies, 200, 12, model=env.model, out=tmp_path)
    assert torch.equal(again["safe"].regret, study["safe"].regret)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
@pytest.mark.parametrize("space", [tb.Arms(LINE), tb.Box([0], [4])], ids=["arms", "box"])
def test_a_device_draws_the_same(space):
    env = tb.envs.GPOutcomes(space, GOALS, kernel(), 0.1, start=[2.0])
    expected = tb.simulate(env, tb.Random(), 2, 3, device="cpu", recommend=False)
    with torch.device("cpu") if torch.cuda.is_available() else simulated_cuda():
        run = tb.simulate(env, tb.Random(), 2, 3, device="cuda", recommend=False)
    assert_close(run.data, expected.data)


@pytest.mark.parametrize("start", [[5.0], [[1.0], [2.0]]])
def test_a_start_is_one_action_of_the_space(start):
    with pytest.raises(ValueError, match=r"outside|must have shape|one action"):
        tb.envs.GPOutcomes(tb.Box([0], [4]), GOALS, start=start)


@pytest.mark.parametrize("name", list(tb.envs.NAMED_WITH_OUTCOMES))
def test_a_problem_has_botorchs_values(name):
    env = tb.envs.NAMED_WITH_OUTCOMES[name]()
    run, function = tb.simulate(env, tb.Random(), 2, 8, recommend=False), env.f.function
    x = run.actions.flatten(0, 1)
    parts = [function(x).view(16, -1)]
    if hasattr(function, "num_constraints"):
        parts.append(function.evaluate_slack(x))
        assert torch.equal(run.feasible.flatten(), function.is_feasible(x))
    assert_close(torch.stack([*run.values.values()], -1).flatten(0, 1), torch.cat(parts, 1))
    if function.num_objectives > 1:
        assert [own[0] for own in run.reference.values()] == pytest.approx(function.ref_point)
    assert not (run.regret < 0).any()


def test_optima_are_the_best_that_the_benchmark_has_found():
    names = {"hartmann6": "constrainedhartmann6"}
    for problem in (own for own in PROBLEMS["reported"] if own.name != "gmm4"):
        env = tb.envs.NAMED_WITH_OUTCOMES[names.get(problem.name, problem.name.replace("_", ""))]()
        assert env.optimum == pytest.approx(problem.optimum, rel=1e-6)


def test_a_problem_keeps_its_signs_and_its_noise():
    function = synthetic.ConstrainedGramacy(0.1, [0.2, 0.3], negate=True)
    env = tb.envs.BoTorchFunction(function)
    assert env.noise == {"f": 0.1, "c1": 0.2, "c2": 0.3}
    assert env.outcomes.goals == {"f": tb.Minimize(), "c1": tb.AtLeast(0), "c2": tb.AtLeast(0)}
    assert env.f(torch.tensor([0.25, 0.5]))["f"] == 0.75


def test_a_reference_of_zeros_is_replaced():
    env = tb.envs.BoTorchFunction(multi_objective.BNH())
    assert tb.simulate(env, tb.Random(), 2, 5, recommend=False).hypervolume[:, -1].min() > 0
