from dataclasses import replace

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, RQKernel, ScaleKernel

import torchbandit as tb
from torchbandit.envs import Contextual, Drifting, Play
from torchbandit.streams import Stream

LINE = tb.Box([0], [1])
GRID = tb.Arms(np.linspace(0, 1, 21))


def kernel(kind=RBFKernel, lengthscale=0.3):
    result = kind().double()
    result.lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return result


def dense(x, rewards, query, noise, rate=0.0, profile=lambda squared: np.exp(-squared / 2)):
    """The posterior for the next round, from observations in rounds 1 to n."""
    n, both = len(x), np.concatenate([x, query])
    time = np.minimum(np.arange(len(both)), n)
    full = profile(((both[:, None] - both) ** 2).sum(-1) / 0.3**2)
    full = full * (1 - rate) ** (np.abs(time[:, None] - time) / 2)
    gain = np.linalg.solve(full[:n, :n] + noise * np.eye(n), full[:n, n:]).T
    return gain @ rewards, full[n:, n:] - gain @ full[:n, n:]


def peak(x, context):
    return -(x - context).square().sum(-1)


@pytest.mark.parametrize("space", [LINE, GRID])
@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.parametrize(("contexts", "rate"), [(2, None), (0, 0.05), (2, 0.05)])
def test_a_live_run_matches_dense_algebra(space, generic, contexts, rate, device):
    own = kernel(RQKernel if generic else RBFKernel)
    alpha = own.alpha.item() if generic else None
    profile = {"profile": lambda squared: (1 + squared / 2 / alpha) ** -alpha} if generic else {}
    model = tb.GP(own, noise=0.02, learn=False, forgetting=rate)
    bandit = tb.Bandit(space, model=model, problems=2, device=device)
    rng = np.random.default_rng(0)
    shown, rewards = rng.normal(size=(41, 2, contexts)), rng.normal(size=(40, 2))
    played = []
    for context, reward in zip(shown, rewards, strict=False):
        trial = bandit.ask(context=context if contexts else None)
        bandit.tell(trial, reward)
        played.append(np.concatenate([trial.x.cpu(), context], 1))
    context = shown[-1] if contexts else None
    mean, std = bandit.predict(None if space is GRID else GRID.features, context=context)
    for problem in range(2):
        query = np.concatenate([GRID.features, np.tile(shown[-1, problem], (21, 1))], 1)
        x = np.array(played)[:, problem]
        expected = dense(x, rewards[:, problem], query, 0.02, rate or 0, **profile)
        np.testing.assert_allclose(mean[problem].cpu(), expected[0], atol=1e-8)
        np.testing.assert_allclose(std[problem].cpu() ** 2, np.diag(expected[1]), atol=1e-8)


@pytest.mark.parametrize("space", [LINE, GRID])
def test_thompson_draws_under_drift_have_the_posteriors_moments(space):
    rng, draws = np.random.default_rng(0), 8000
    x, rewards = GRID.features.numpy()[rng.integers(21, size=10)], rng.normal(size=10)
    bandit = tb.Bandit(
        space, model=tb.GP(kernel(), noise=0.02, learn=False, forgetting=0.1), problems=draws
    )
    bandit.observe(x, np.tile(rewards, (draws, 1)))
    query = GRID.features[::5]
    if space is GRID:
        values = bandit.posterior().sample_arms(Stream.seeded(0, range(draws), bandit.device))
        values = values[:, 0, ::5].cpu().numpy()
    else:
        gp = tb.condition(space, x, np.tile(rewards, (draws, 1)), bandit.gp)
        values = gp.path(query).numpy(force=True)
    mean, covariance = dense(x, rewards, query.numpy(), 0.02, 0.1)
    deviation = np.sqrt(np.diag(covariance))
    assert np.abs((values.mean(0) - mean) / deviation).max() < 0.05
    assert np.abs((np.cov(values.T) - covariance) / np.outer(deviation, deviation)).max() < 0.08


@pytest.mark.parametrize("rate", [0.01, 0.1])
def test_a_learned_rate_is_near_the_true_one(rate):
    env = Drifting(GRID, kernel(MaternKernel), noise=0.1, rate=rate)
    run = tb.simulate(env, tb.Random(), problems=9, rounds=150)
    fitted = tb.condition(GRID, run.actions, run.rewards, tb.GP(forgetting="learn", warp=False))
    learned = -(-2 * fitted.hyperparameters["rate"]).expm1()
    assert rate / 2 < learned.median() < rate * 2


@pytest.mark.parametrize("space", [LINE, GRID])
@pytest.mark.parametrize("learn", [False, True])
def test_an_endless_run_keeps_a_bounded_number_of_rows(space, learn):
    bandit = tb.Bandit(space, model=tb.GP(kernel(), noise=0.02, learn=learn, forgetting=0.2))
    sizes = []
    for t in range(300):
        trial = bandit.ask()
        bandit.tell(trial, np.sin(t / 10 + 4 * trial.x.item()))
        sizes.append(bandit.posterior().rows.n)
    assert max(sizes) < 160
    if not learn:
        history = bandit.history()
        x, rewards = history[["x0"]].to_numpy(), history["reward"].to_numpy()
        mean, _ = dense(x, rewards, GRID.features.numpy(), 0.02, 0.2)
        np.testing.assert_allclose(bandit.predict(GRID.features).mean, mean, atol=0.1)


@pytest.mark.parametrize("space", [LINE, GRID])
def test_a_drifting_function_has_the_stated_covariance(space, device):
    scaled = ScaleKernel(kernel())
    scaled.outputscale = 4.0
    problems = Drifting(space, scaled, rate=0.2).draw(Stream.seeded(0, range(2000), device))
    points, values = [(1, 0), (1, 6), (2, 0), (5, 6), (2, 20)], []
    for t, arm in points:
        arms = torch.full((2000,), arm, device=device)
        values.append(problems.mean(Play(GRID.features.to(device)[arms], arms, t)).cpu().numpy())
    t, x = np.array(points).T
    expected = np.exp(-((x[:, None] - x) ** 2) / 20**2 / 0.18) * 0.8 ** (abs(t[:, None] - t) / 2)
    np.testing.assert_allclose(np.cov(values) / 4, expected, atol=0.1)


@pytest.mark.parametrize("space", [LINE, GRID])
def test_a_drifting_optimum_is_each_rounds_best(space):
    env = Drifting(space, kernel(MaternKernel), rate=0.1)
    problems = env.draw(Stream.seeded(0, range(20)))
    grid = GRID.features if space is GRID else torch.linspace(0, 1, 500).double()[:, None]
    for t in (1, 2, 40):
        plays = [Play(x.expand(20, 1), torch.full((20,), arm), t) for arm, x in enumerate(grid)]
        best = torch.stack([problems.mean(play) for play in plays]).amax(0)
        assert (problems.optimum(t, None) - best).abs().max() <= (space is LINE) * 0.01
    assert env.optimum_is_estimate == (space is LINE)


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("space", [tb.Box([0, -1], [1, 0.5]), tb.Arms(np.eye(2))])
def test_regret_is_against_each_contexts_best_action(space, minimize, device):
    def f(x, context):
        """Closed to autograd."""
        value = np.sum((x.cpu().numpy() - context.cpu().numpy()) ** 2, -1)
        return value if minimize else -value

    env = Contextual(f, space, tb.Box([0, 0], [1, 1]), minimize=minimize)
    run = tb.simulate(env, tb.Random(), problems=3, rounds=40, device=device)
    if isinstance(space, tb.Box):
        best = peak(run.contexts.clamp(space.lower, space.upper), run.contexts)
    else:
        best = peak(space.features, run.contexts.unsqueeze(2)).amax(2)
    torch.testing.assert_close(
        run.regret, best - peak(run.actions, run.contexts), atol=1e-7, rtol=0
    )
    assert env.optimum_is_estimate == isinstance(space, tb.Box)


def test_listed_contexts_and_a_given_optimum():
    env = Contextual(
        lambda x, c: (x * c)[:, 0], LINE, [[-1.0], [2.0]], optimum=lambda c: c[:, 0].relu()
    )
    run = tb.simulate(env, tb.Random(), problems=20, rounds=50)
    assert (run.contexts == 2).double().mean() == pytest.approx(0.5, abs=0.06)
    torch.testing.assert_close(
        run.regret, (run.contexts.relu() - run.actions * run.contexts)[..., 0]
    )
    assert not env.optimum_is_estimate


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()])
def test_using_the_context_halves_regret(policy):
    used, ignored = (
        tb.simulate(
            Contextual(peak, LINE, LINE, 0.02, 0.0, shown=shown), policy, 6, 50
        ).regret.sum()
        for shown in (True, False)
    )
    assert used < ignored / 2


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()])
def test_forgetting_lowers_regret_under_drift(policy):
    env = Drifting(GRID, kernel(), noise=0.1, rate=0.02)
    forgetting, stationary = (
        tb.simulate(env, policy, problems=8, rounds=250, model=model).regret.sum()
        for model in (env.model, replace(env.model, forgetting=None))
    )
    assert forgetting < 0.7 * stationary


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Drifting(LINE, rate=1), "rate must be"),
        (lambda: Drifting(tb.Arms(5000)), "at most 4096 arms"),
        (lambda: Drifting(LINE, RQKernel()), "needs an RBF or Matérn"),
        (lambda: Contextual(peak, tb.Space(a=tb.Real(0, 1)), LINE), "give the optimum"),
        (lambda: Contextual(peak, LINE, LINE, optimum=lambda c: c), "optimum must map"),
        (lambda: Contextual(lambda x, c: x.sum(), LINE, LINE), "f must map"),
    ],
)
def test_bad_environments(make, message):
    with pytest.raises(ValueError, match=message):
        tb.simulate(make(), tb.Random(), problems=2, rounds=2)


def test_arms_under_drift_with_late_rewards_match_the_same_points():
    model = tb.GP(kernel(), noise=0.02, learn=False, forgetting=0.1)
    bandit = tb.Bandit(GRID, tb.Thompson(), model)
    for _ in range(20):
        trials = bandit.ask(4)
        bandit.cancel(trials[3])
        for place in (2, 0, 1):
            bandit.tell(trials[place], trials[place].x.sum().sin())
            torch.testing.assert_close(bandit.predict(), bandit.predict(GRID.features))
