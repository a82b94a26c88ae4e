import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.active_learning import qNegIntegratedPosteriorVariance
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.optim import optimize_acqf
from botorch.test_functions import DropWave
from gpytorch.kernels import MaternKernel, RQKernel, ScaleKernel
from gpytorch.means import ConstantMean

import torchbandit as tb
from torchbandit.integrations.botorch import Acquisition

BOX = tb.Box([10, -1], [30, 3])
UNIT = tb.Box([0, 0], [1, 1])


def points(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform([10, -1], [30, 3], (*shape, 2)))


def reward(x):
    return 7 - (((x[..., 0] - 16) / 5) ** 2 + (x[..., 1] - 2) ** 2) ** 2


def bowl(x):
    return -(x - x.new_tensor([0.3, 0.7])).square().sum(-1)


def assert_matches(model, x, prediction, scale=1.0):
    posterior = model.posterior(x)
    found = posterior.mean.squeeze(-1), posterior.variance.squeeze(-1).sqrt()
    torch.testing.assert_close(found, tuple(prediction), atol=1e-8 * scale, rtol=1e-8)


def shifted_mean():
    mean = ConstantMean()
    mean.constant = 3.0
    return mean


MODELS = {
    "default": tb.GP,
    "unwarped": lambda: tb.GP(warp=False),
    "known noise": lambda: tb.GP(noise=0.01),
    "fixed": lambda: tb.GP(mean=shifted_mean(), noise=0.01, learn=False),
    "rough": lambda: tb.GP(ScaleKernel(MaternKernel(0.5))),
    "generic": lambda: tb.GP(ScaleKernel(RQKernel())),
    "forgetting": lambda: tb.GP(forgetting=0.05),
}


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_the_export_matches_predict(model, minimize):
    bandit = tb.Bandit(BOX, model=MODELS[model](), minimize=minimize)
    x = points(25)
    bandit.observe(x, -reward(x) if minimize else reward(x))
    query = torch.cat([points(30, seed=1), x[:3]])
    assert_matches(bandit.to_botorch(), query, bandit.predict(query))
    if model == "default":
        assert bandit.posterior().solution.targets.scaling.compression.rate.all()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_any_units(scale):
    bandit = tb.Bandit(BOX)
    bandit.observe(points(20), scale * reward(points(20)))
    assert_matches(bandit.to_botorch(), points(9, seed=1), bandit.predict(points(9, seed=1)), scale)


def test_each_problem_of_a_ragged_batch_with_contexts(device):
    bandit = tb.Bandit(BOX, problems=2, device=device)
    x, contexts = points(2, 15), points(2, 15, seed=2)[..., :1]
    rewards = reward(x) + contexts[..., 0]
    rewards[1, 3], rewards[0, 5] = torch.nan, -1e9
    bandit.observe(x, rewards, context=contexts)
    query = points(6, seed=1).to(device)
    mean, std = bandit.predict(query, context=[21.0])
    for problem in range(2):
        joined = torch.nn.functional.pad(query, (0, 1), value=21.0)
        assert_matches(bandit.to_botorch(problem), joined, (mean[problem], std[problem]))
    with pytest.raises(ValueError, match="must have 3 columns"):
        bandit.to_botorch().posterior(query)
    with pytest.raises(ValueError, match="must be under 2"):
        bandit.to_botorch(2)


@pytest.mark.parametrize("rounds", [0, 1, 14])
@pytest.mark.parametrize("kind", ["arms", "space"])
def test_other_spaces(kind, rounds):
    space = tb.Arms(points(6))
    query = points(6)
    if kind == "space":
        space = tb.Space(a=tb.Real(1e-3, 1, log=True), b=tb.Choice(["x", "y", "z"]))
        query = torch.tensor([[0.01, 0], [0.5, 2]], dtype=torch.float64)
    bandit = tb.Bandit(space)
    for t in range(rounds):
        trial = bandit.ask()
        bandit.tell(trial, trial.x.sum().sin() + 0.1 * np.sin(t))
    assert_matches(bandit.to_botorch(), query, bandit.predict(query))


def test_optimize_acqf_finds_the_best_bound():
    bandit = tb.Bandit(BOX, model=tb.GP(warp=False))
    bandit.observe(points(12), reward(points(12)))
    function = acquisition.UpperConfidenceBound(bandit.to_botorch(), beta=4.0)
    bounds = torch.stack([BOX.lower, BOX.upper])
    best, value = optimize_acqf(function, bounds, 1, 8, 256, options={"seed": 0})
    mean, std = bandit.predict(torch.cat([best, points(2000, seed=1)]))
    assert value.item() == pytest.approx((mean + 2 * std)[0].item())
    assert (mean + 2 * std).argmax() == 0


def test_the_export_has_first_derivatives_only():
    bandit = tb.Bandit(BOX, model=tb.GP(noise=1.0))
    bandit.observe(points(12), reward(points(12)))
    model, x = bandit.to_botorch(), points(12)[:2].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: model.posterior(x).mean, x)
    with pytest.raises(RuntimeError, match="refused"):
        torch.autograd.functional.hessian(lambda x: model.posterior(x).mean.sum(), x)


def test_conditioning_the_export_is_observing():
    bandit = tb.Bandit(BOX, model=tb.GP(noise=0.01, learn=False), minimize=True)
    x, query = points(12), points(5, seed=1)
    bandit.observe(x[:9], reward(x[:9]))
    model = bandit.to_botorch().condition_on_observations(x[9:], reward(x[9:])[:, None])
    bandit.observe(x[9:], reward(x[9:]))
    assert_matches(model, query, bandit.predict(query))


def test_a_reward_at_the_predicted_mean_leaves_a_warped_mean_alone():
    bandit = tb.Bandit(BOX, minimize=True)
    bandit.observe(points(20), -reward(points(20)))
    new, query = points(6, seed=3), points(5, seed=1)
    model = bandit.to_botorch().condition_on_observations(new, bandit.predict(new).mean[:, None])
    torch.testing.assert_close(model.posterior(query).mean[:, 0], bandit.predict(query).mean)


@pytest.mark.parametrize("learn", [False, True])
def test_botorchs_bound_is_ours_with_pending_trials_contexts_and_drift(learn, device):
    model = tb.GP(noise=0.01, learn=learn, forgetting=0.02)
    chosen = []
    for policy in (tb.UCB(2.0), Acquisition(acquisition.UpperConfidenceBound, beta=4.0)):
        bandit = tb.Bandit(tb.Arms(points(60)), policy, model, 2, device, minimize=True)
        x = points(60)[:8]
        bandit.observe(x, torch.stack([reward(x), -reward(x)]) / 100, context=x[:, :1] / 20)
        chosen.append(torch.stack([trial.arm for trial in bandit.ask(3, context=[0.8])]))
    assert torch.equal(*chosen)


@pytest.mark.parametrize(
    "policy",
    [
        Acquisition(acquisition.qLogNoisyExpectedImprovement),
        Acquisition(acquisition.qLowerBoundMaxValueEntropy),
        Acquisition(acquisition.qKnowledgeGradient, num_fantasies=2),
        Acquisition(qNegIntegratedPosteriorVariance, mc_points=BOX.encode(points(8))),
        Acquisition(PathwiseThompsonSampling),
        Acquisition(lambda model, t: acquisition.qUpperConfidenceBound(model, beta=t / 4)),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore")
def test_random_acquisitions_repeat_and_leave_the_global_generator_alone(policy):
    actions = []
    for _ in range(2):
        bandit = tb.Bandit(UNIT, policy)
        x = BOX.encode(points(8))
        bandit.observe(x, bowl(x))
        torch.rand(1)
        state = torch.get_rng_state()
        actions.append(bandit.ask().x)
        assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(*actions)
    assert ((actions[0] >= 0) & (actions[0] <= 1)).all()


def global_state():
    kinds = [getattr(gpytorch.settings, name) for name in gpytorch.settings.__all__]
    settings = [(vars(kind).get("_global_value"), vars(kind).get("_state")) for kind in kinds]
    return torch.get_rng_state().tolist(), settings


def test_threads_give_the_same_actions_and_leave_global_state_alone():
    def jittered(model):
        def function(x):
            time.sleep(0.002)  # Another thread gets its turn between the seeding and the draw.
            return model.posterior(x).mean[:, 0, 0] + torch.rand(len(x))

        return function

    def ask(seed):
        bandit, x = tb.Bandit(tb.Arms(points(40)), Acquisition(jittered), seed=seed), points(40)[:8]
        bandit.observe(x, reward(x) / 1000)
        return [int(trial.arm) for trial in bandit.ask(4)]

    expected, before = list(map(ask, range(4))), global_state()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == expected
    assert global_state() == before


def test_exported_models_on_threads_leave_gpytorchs_settings_alone():
    bandit = tb.Bandit(BOX)
    bandit.observe(points(8), reward(points(8)))
    models, before = [bandit.to_botorch() for _ in range(2)], global_state()

    def predict(place):
        # Left to themselves, the first to come in would be the first to leave.
        time.sleep(0.02 * place)
        models[place].input_transform.register_forward_hook(lambda *_: time.sleep(0.06))
        models[place].posterior(points(3))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(predict, range(2)))
    assert global_state() == before


def test_log_expected_improvement_finds_the_optimum():
    bandit = tb.Bandit(UNIT, Acquisition(acquisition.LogExpectedImprovement))
    for _ in range(16):
        trial = bandit.ask()
        bandit.tell(trial, bowl(trial.x))
    assert bowl(bandit.best().x) > -(0.05**2)


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="give the class PosteriorMean"):
        Acquisition(acquisition.PosteriorMean(tb.Bandit(UNIT).to_botorch()))


def test_a_test_function_as_an_environment():
    function = DropWave()
    run = tb.simulate(tb.envs.BoTorchFunction(function), tb.Random(), problems=3, rounds=4)
    expected = function.evaluate_true(run.actions) - function.optimal_value
    torch.testing.assert_close(run.regret, expected)


def test_nothing_imports_botorch_or_optuna_before_use():
    code = (
        "import sys, torchbandit as tb; tb.integrations, tb.learning, tb.testing;"
        "assert not {'botorch', 'optuna'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
