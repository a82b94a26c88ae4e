import itertools
import json
import shutil
import threading
from functools import partial
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.priors import GammaPrior

import torchbandit as tb
from torchbandit.descriptions import NotStoredError, build, describe
from torchbandit.study.identity import differences, has_code

SQUARE = tb.Box([0, 0], [1, 1])
RELEASED = Path(__file__).parent / "data" / "study-0.2.0"


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., 1] - 0.7) ** 2


def env_of(f=bowl, **options):
    return tb.Env(f, SQUARE, **{"noise": 0.1, "optimum": 0} | options)


def table(rewards=(1.0, 3.0, 2.0), kinds="aab"):
    frame = pd.DataFrame({"x": [0.5, 2.0, 1.0], "kind": list(kinds), "y": rewards})
    return tb.envs.Table(frame, "y")


def kernel(lengthscale, kind=RBFKernel):
    return kind().initialize(lengthscale=lengthscale)


class Own(tb.Policy):
    def __init__(self, width, log=None):
        self.width, self.log, self.lock = width, log, threading.Lock()


DATA = [
    lambda: tb.UCB(2),
    lambda: tb.UCB(torch.ones(3)),
    lambda: tb.UCB(torch.ones(4)),
    lambda: tb.UCB(torch.arange(2000.0)),
    lambda: tb.UCB(torch.arange(2000.0).clamp_max(1998)),
    lambda: tb.UCB(tb.schedules.srinivas()),
    lambda: tb.UCB(tb.schedules.srinivas(scale=0.2)),
    tb.GP,
    tb.GP.textbook,
    lambda: tb.GP(kernel(0.2)),
    lambda: tb.GP(kernel(0.3)),
    lambda: tb.GP(kernel(0.2).requires_grad_(False)),
    lambda: tb.GP(kernel(0.2, MaternKernel)),
    lambda: tb.GP(kernel(0.2, partial(MaternKernel, 1.5))),
    lambda: tb.GP(kernel(0.2, partial(RBFKernel, active_dims=[0]))),
    lambda: tb.GP(RBFKernel(lengthscale_prior=GammaPrior(2, 1))),
    lambda: tb.GP(RBFKernel(lengthscale_prior=GammaPrior(3, 1))),
    lambda: tb.GP(RBFKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(0, 1))),
    lambda: tb.GP(RBFKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(0, 2))),
    lambda: tb.GP(RBFKernel(lengthscale_prior=gpytorch.priors.UniformPrior(0.0, 2.0))),
    lambda: tb.GP(RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.1, 2))),
    lambda: tb.designs.Given([[0.1, 0.2]]),
    lambda: tb.designs.Given([[0.1, 0.3]]),
    table,
    lambda: table(rewards=(1.0, 3.0, 2.5)),
    lambda: table(kinds="abb"),
    tb.envs.Branin,
    lambda: tb.envs.Branin(shift=0.1),
    lambda: tb.envs.Branin(duration=torch.distributions.HalfNormal(1.0)),
    lambda: tb.envs.Branin(duration=torch.distributions.HalfNormal(2.0)),
    lambda: tb.envs.GPSample(SQUARE),
    lambda: tb.envs.GPSample(tb.Box([0, 0], [1, 2])),
    lambda: tb.envs.Drifting(tb.Arms(3), kernel(0.2)),
]
CODE = [lambda: tb.UCB(np.log), lambda: Own(1), lambda: Own(2), env_of, partial(env_of, noise=1)]


def stored(value):
    return json.loads(json.dumps(describe(value, whole=True), allow_nan=False))


def test_descriptions_tell_settings_apart_and_know_them_again():
    old, new = ([stored(make()) for make in DATA + CODE] for _ in range(2))
    same = [[not any(differences(one, other)) for other in new] for one in old]
    np.testing.assert_array_equal(same, np.eye(len(old), dtype=bool))
    assert list(map(has_code, old)) == [False] * len(DATA) + [True] * len(CODE)
    assert not any(differences(stored(tb.UCB(2)), stored(tb.UCB(2.0))))
    assert not any(differences(stored(Own(1, [])), stored(Own(1, ["a round"]))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (tb.envs.Branin(shift=0.1), tb.Thompson(), tb.GP()),
        lambda: (table(), tb.UCB(tb.schedules.srinivas()), tb.GP(kernel(0.2))),
        lambda: (
            tb.envs.GPSample(SQUARE, kernel(0.2)),
            tb.UCB(),
            tb.GP(gpytorch.kernels.RQKernel()),
        ),
        lambda: (tb.envs.Drifting(tb.Arms(3)), tb.TopTwoThompson(), tb.GP(forgetting=0.1)),
    ],
)
def test_playing_leaves_a_description_as_it_was(make, device):
    env, policy, model = made = make()
    before = stored(made)
    tb.simulate(env, policy, 1, 6, model=model, device=device)
    assert stored(made) == before


def test_only_our_own_parts_are_built():
    for part in (tb.designs.Given([{"a": 1}]), tb.designs.Sobol(3), tb.GP.textbook(noise=0.1)):
        assert build(json.loads(json.dumps(describe(part)))) == part
    assert build({"class": "GP", "fields": {"noise": 0.5}}) == tb.GP(noise=0.5)
    for name in ("Bandit", "Run", "load_study", "envs", "math", "Tensor"):
        with pytest.raises(NotStoredError):
            build({"class": name, "fields": {}})


def late_policy(last):
    class Late(tb.Policy):
        def score(self, posterior, round):
            return posterior.bound(last if round.t == 11 else 2.0)

    return Late()


def late_env(last):
    class Late(tb.envs.Problems):
        def mean(self, play):
            return self.evaluate(play.x) + last * (play.t == 11)

    return type("Late", (tb.Env,), {"draw": lambda env, stream: Late(env, stream)})(bowl, SQUARE)


def own_kernel(power):
    class Cauchy(gpytorch.kernels.Kernel):
        def forward(self, x1, x2, diag=False, **options):
            return (1 + self.covar_dist(x1, x2, diag=diag, square_dist=True)) ** -power

    return tb.GP(Cauchy(), noise=0.01, learn=False)


CHANGES = {
    "function": lambda n: {"env": env_of(lambda x: bowl(x) * (1 + n / 1000))},
    "corner": lambda n: {"env": env_of(lambda x: bowl(x) - n * (x[:, 0] > 0.8))},
    "late environment": lambda n: {"env": late_env(n)},
    "duration": lambda n: {"env": env_of(duration=lambda x: n + x[:, 0])},
    "late schedule": lambda n: {"policy": tb.UCB(lambda t: 2 + (t == 11) * n / 1000)},
    "late policy": lambda n: {"policy": late_policy(n)},
    "kernel": lambda n: {"model": own_kernel(n)},
    "record": lambda n: {"record": {"t": lambda posterior, round, actions: n * round.t}},
}


def simulate(out, **changes):
    usual = {"env": env_of(), "policy": tb.UCB(), "problems": 10, "rounds": 12, "device": "cpu"}
    return tb.simulate(**usual | {"every": 6, "actions": False} | changes, out=out)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_code_is_refused_and_the_same_code_is_not(change, tmp_path):
    first = simulate(tmp_path, **change(1))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    for more in ({}, {"problems": 11}):
        with pytest.raises(ValueError, match="changed, since it gives another"):
            simulate(tmp_path, **change(2), **more)
    assert {path: path.read_bytes() for path in before} == before
    assert torch.equal(simulate(tmp_path, **change(1), problems=11).rewards[:10], first.rewards)


@pytest.mark.filterwarnings("error")
def test_a_refactoring_is_accepted(tmp_path):
    def distance(points):
        return np.square(np.asarray(points) - [0.3, 0.7]).sum(-1)

    class Renamed(tb.Policy):
        def choose(self, posterior, round):
            return round.maximize(posterior.bound(2.0))

    first = simulate(tmp_path, policy=late_policy(2.0))
    again = simulate(tmp_path, env=env_of(lambda x: -distance(x)), policy=Renamed())
    assert torch.equal(again.rewards, first.rewards)


def test_a_record_that_never_repeats_does_not_block_a_study(tmp_path):
    ticks = itertools.count()
    record = {"clock": lambda *given: next(ticks)}
    first = simulate(tmp_path, record=record)
    longer = simulate(tmp_path, record=record, rounds=14)
    assert torch.equal(longer.records["clock"][:, :2], first.records["clock"])


def test_a_function_with_noise_of_its_own_is_compared_on_average(tmp_path):
    noise = np.random.default_rng(0)

    def noisy(shift, scale):
        return env_of(lambda x: bowl(x).numpy() + noise.normal(shift, scale, len(x)))

    simulate(tmp_path, env=noisy(0, 0.1), policy=late_policy(1))
    with pytest.warns(UserWarning, match="only averages"):
        simulate(tmp_path, env=noisy(0, 0.1), policy=late_policy(1), problems=11)
    for changed in (noisy(0.2, 0.1), noisy(0, 0.01), noisy(0, 0)):
        with pytest.raises(ValueError, match="has changed"):
            simulate(tmp_path, env=changed, policy=late_policy(1))


def test_the_script_of_a_folder_from_0_2_0_returns_its_results(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")

    def script(f=bowl, policies={"ucb": tb.UCB()}, rounds=8, batch=2, **more):  # noqa: B006, B008
        envs = {"box": env_of(f), "coins": tb.envs.Bernoulli([0.2, 0.5, 0.6])}
        return tb.compare(envs, policies, 2, rounds, batch=batch, out=folder, **more)

    saved = tb.load_study(folder)
    torch.testing.assert_close(saved["box", "ucb"].regret, -bowl(saved["box", "ucb"].actions))
    assert saved["coins", "own"].times[0].tolist() == [1, 1, 2, 2, 3, 3, 4, 4]
    with pytest.warns(UserWarning, match="functions and modules of 'own'") as warned:
        study = script(policies={"ucb": tb.UCB(), "own": tb.UCB(lambda t: 2)})
    assert len(warned) == 2
    assert study.to_frame().equals(saved.to_frame())
    assert (
        len(saved["box", "ucb"].bandit(1, space=SQUARE, policy=tb.UCB(), model=tb.GP()).history())
        == 8
    )
    for changes, reason in (
        ({"f": lambda x: 2 * bowl(x)}, "'box' has changed"),
        ({"policies": {"ucb": tb.UCB(2)}}, r"was UCB\(alpha=None\)"),
        ({"model": tb.GP.textbook()}, "model was"),
        ({"design": tb.designs.Sobol(3)}, "no design="),
        ({"batch": 1}, "batch=2, not 1"),
        ({"rounds": 9}, "begun with torchbandit 0.2.0"),
        ({"policies": {"new": tb.Random()}}, "begun with torchbandit 0.2.0"),
    ):
        with pytest.raises(ValueError, match=reason):
            script(**changes)
    assert (folder / "manifest.json").read_bytes() == (RELEASED / "manifest.json").read_bytes()
