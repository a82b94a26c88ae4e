"""Steps, order, conditions, linear constraints and forbidden combinations."""

import math
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, stats

import torchbandit as tb
from tests.test_without_a_gpu import waits_by_round
from torchbandit.streams import Stream


def mixture(kind, names="abcd"):
    return tb.Space(**dict.fromkeys(names, kind)).subject_to(
        tb.Linear(dict.fromkeys(names, 1), equals=100)
    )


SVM = tb.Space(
    coef=tb.Real(0, 1, when={"degree": [3, 4]}),
    kernel=tb.Choice(["linear", "rbf", "poly"]),
    degree=tb.Int(2, 5, when={"kernel": ["poly"]}),
    gamma=tb.Choice(["scale", "auto"], when={"kernel": ("rbf", "poly")}),
    c=tb.Real(0.01, 100, log=True),
)
LAB = tb.Space(
    solvent=tb.Choice(["DMF", "THF", "water"]),
    base=tb.Choice(["KOH", "NaH"]),
    stir=tb.Choice(["low", "mid", "high"], ordered=True),
    a=tb.Real(0, 1, step=0.05),
    b=tb.Real(0.001, 1, log=True),
    salt=tb.Real(0.2, 0.5, when={"solvent": "water"}),
).subject_to(
    tb.Forbid(solvent="THF", base="KOH"),
    tb.Forbid(stir=["mid", "high"], base="NaH"),
    tb.Linear({"a": 1, "b": 1, "salt": 1}, equals=1),
)
LEVELS = [n / 20 for n in range(21)]
# Each space with its rules, written out independently.
CASES = {
    "mixture": (
        mixture(tb.Real(0, 100)).subject_to(tb.Linear({"a": 1, "b": -2}, at_most=0)),
        lambda p: abs(sum(p.values()) - 100) < 1e-9 and p["a"] <= 2 * p["b"] + 1e-9,
    ),
    "uneven steps": (
        tb.Space(
            **{name: tb.Int(0, 1000, step=n) for name, n in zip("abcd", (5, 2, 3, 7), strict=True)}
        ).subject_to(tb.Linear([1, 1, 1, 1], equals=1000)),
        lambda p: sum(p.values()) == 1000 and p["a"] % 5 == p["b"] % 2 == p["d"] % 7 == 0,
    ),
    "grid": (
        mixture(tb.Real(0, 100, step=5), "abc").subject_to(tb.Forbid(a=0, b=[0, 5])),
        lambda p: sum(p.values()) == 100 and p["a"] % 5 == 0 and (p["a"] > 0 or p["b"] > 5),
    ),
    "box": (
        tb.Box([0, 0, -1], [1, 2, 1]).subject_to(tb.Linear([1, 1, 0], at_least=0.5, at_most=1)),
        lambda p: 0.5 - 1e-12 <= p["x0"] + p["x1"] <= 1 + 1e-12,
    ),
    "conditions": (
        SVM,
        lambda p: (
            ("degree" in p) == (p["kernel"] == "poly")
            and ("coef" in p) == (p.get("degree") in (3, 4))
            and ("gamma" in p) == (p["kernel"] != "linear")
        ),
    ),
    "everything": (
        LAB,
        lambda p: (
            (p["solvent"], p["base"]) != ("THF", "KOH")
            and (p["stir"] == "low" or p["base"] != "NaH")
            and p["a"] in LEVELS
            and ("salt" in p) == (p["solvent"] == "water")
            and abs(p["a"] + p["b"] + p.get("salt", 0) - 1) < 1e-9
        ),
    ),
}


def wavy(space, x):
    return (3 * space.encode(x) + torch.arange(space.encoding.features)).sin().sum(-1)


def draws(space, count):
    return tb.Bandit(space, tb.Random(), problems=count, device="cpu").ask()


@pytest.mark.parametrize("case", CASES)
def test_every_suggestion_obeys_the_space(case):
    space, obeys = CASES[case]
    shown = draws(space, 200).params
    for policy, design in (
        (tb.UCB(), None),
        (tb.FindBest(wide=5), tb.designs.Sobol(3)),
        (tb.Thompson(), tb.designs.Uniform(4)),
        (tb.TopTwoThompson(), None),
    ):
        bandit = tb.Bandit(space, policy, design=design, problems=2, device="cpu")
        for count in (5, 2):
            for trial in bandit.ask(count):
                bandit.tell(trial, wavy(space, trial.x))
                shown += trial.params
        shown += bandit.best().params
    assert [params for params in shown if not obeys(params)] == []
    assert len({repr(params) for params in shown}) > 100


@pytest.mark.parametrize("case", ["mixture", "everything"])
def test_modelled_constraints_keep_to_the_space_too(case):
    space, obeys = CASES[case]
    bandit = tb.Bandit(space, outcomes={"y": tb.Maximize(), "z": tb.AtMost(0.5)})
    for _ in range(8):
        trial = bandit.ask()
        assert obeys(trial.params)
        bandit.tell(trial, {"y": wavy(space, trial.x), "z": space.encode(trial.x)[-2]})
    assert obeys(bandit.best().likeliest.params)


def test_a_stepped_real_gives_the_decimals_that_one_would_write():
    space = tb.Space(a=tb.Real(0, 1, step=0.05), b=tb.Real(-0.3, 0.35, step=0.1), c=tb.Real(0, 1))
    a, b, _ = draws(space, 2000).x.T.numpy()
    assert np.unique(a).tolist() == LEVELS
    assert np.unique(b).tolist() == [-0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3]
    assert stats.chisquare(np.unique(a, return_counts=True)[1]).pvalue > 1e-3
    assert tb.Real(0, 1, step=1 / 3).levels() == [0, 1 / 3, 2 / 3, 1]


def test_neighbours_of_an_ordered_choice_are_alike():
    sizes = ["xs", "s", "m", "l", "xl", "xxl"]
    bandit = tb.Bandit(tb.Space(size=tb.Choice(sizes, ordered=True)))
    bandit.observe([{"size": size} for size in ("xs", "m", "xxl")] * 3, [0, 2, 5] * 3)
    assert (bandit.predict([{"size": size} for size in sizes]).mean.diff() > 0).all()


def test_a_mixture_is_drawn_uniformly_and_a_design_more_evenly():
    space = mixture(tb.Real(0, 100))
    for share in draws(space, 500).x.T / 100:
        assert stats.kstest(share, stats.beta(1, 3).cdf).pvalue > 1e-3

    def closest(design):
        trials = tb.Bandit(space, design=design, problems=30, device="cpu").ask(8)
        return np.mean(
            [own.min() for own in map(torch.pdist, torch.stack([t.x for t in trials], 1))]
        )

    assert closest(tb.designs.Sobol(8)) > 1.5 * closest(tb.designs.Uniform(8))


def test_allowed_combinations_are_drawn_equally_often():
    space = tb.Space(a=tb.Int(0, 2), b=tb.Choice([0, 1]), x=tb.Real(0, 1))
    x = draws(space.subject_to(tb.Forbid(a=[0, 1], b=1)), 2000).x
    found, counts = x[:, :2].unique(dim=0, return_counts=True)
    assert found.tolist() == [[0, 0], [1, 0], [2, 0], [2, 1]]
    assert stats.chisquare(counts).pvalue > 1e-3


class Towards(tb.Policy):
    def __init__(self, targets):
        self.targets = targets

    def choose(self, posterior, round):
        return round.maximize(lambda x: -(x - self.targets.unsqueeze(1)).square().sum(-1))


@pytest.mark.parametrize(("sides", "rows"), [(4, 1), (5, 3), (10, 8)])
def test_the_climb_finds_optima_on_faces_and_vertices(sides, rows):
    random = np.random.default_rng(sides)
    matrix, targets = random.normal(size=(rows, sides)), random.normal(0.4, 0.8, (10, sides))
    most = matrix.sum(1) * 0.4 + 0.2
    least = np.where(np.arange(rows) == 0, most, -np.inf)
    box = tb.Box([0] * sides, [1] * sides).subject_to(
        tb.Linear(matrix[0], equals=most[0]),
        *(tb.Linear(row, at_most=limit) for row, limit in zip(matrix[1:], most[1:], strict=True)),
    )
    policy, design = Towards(torch.tensor(targets)), tb.designs.Uniform(0)
    found = tb.Bandit(box, policy, design=design, problems=10, device="cpu").ask().x
    limits = [optimize.LinearConstraint(*own) for own in zip(matrix, least, most, strict=True)]
    for x, target in zip(found.numpy(), targets, strict=True):
        expected = optimize.minimize(
            lambda x, target=target: np.square(x - target).sum(),
            np.full(sides, 0.4),
            bounds=[(0, 1)] * sides,
            constraints=limits,
            tol=1e-13,
        ).x
        assert x == pytest.approx(expected, abs=1e-4)


def test_an_optimum_where_a_modelled_limit_meets_a_mixture_is_found():
    bandit = tb.Bandit(
        mixture(tb.Real(0, 100)), outcomes={"y": tb.Maximize(), "cost": tb.AtMost(250)}
    )
    gains, costs = np.array([1.0, 2, 4, 5]), np.array([1.0, 2.5, 3, 6])
    points = draws(bandit.space, 40).x.numpy()
    bandit.observe(points, {"y": points @ gains, "cost": points @ costs})
    for _ in range(6):
        x = (trial := bandit.ask()).x.numpy()
        bandit.tell(trial, {"y": x @ gains, "cost": x @ costs})
    expected = optimize.linprog(-gains, [costs], [250], [np.ones(4)], [100]).x
    assert bandit.best().x.numpy() == pytest.approx(expected, abs=0.5)


def test_a_finite_space_lists_exactly_what_is_allowed():
    space = tb.Space(
        extra=tb.Int(2, 4, when={"kind": "b"}),
        kind=tb.Choice(["a", "b"]),
        n=tb.Int(0, 10**7),
        m=tb.Real(0, 9, step=0.5),
    ).subject_to(tb.Linear({"n": 2, "m": 1, "extra": 1}, at_most=5), tb.Forbid(extra=3, n=0))
    expected = {
        (extra, n, m / 2)
        for extra, n, m in product([0, 2, 3, 4], range(4), range(19))
        if 2 * n + m / 2 + extra <= 5 and (extra, n) != (3, 0)
    }
    bandit = tb.Bandit(space, tb.Random(), repeats=False)
    played = [trial.params for trial in bandit.ask(space.size)]
    assert {(own.get("extra", 0), own["n"], own["m"]) for own in played} == expected
    assert space.size == len(expected)
    env = tb.Env(lambda x: x[..., 2] + x[..., 3] / 4, space)
    run = tb.simulate(env, tb.Random(), 1, 2)
    assert (run.regret + run.rewards).tolist() == [[2.25, 2.25]]


@pytest.mark.parametrize("policy", [tb.UCB(), tb.Thompson()], ids=["ucb", "thompson"])
@pytest.mark.parametrize("step", [0.25, 1e-4], ids=["grid", "search"])
def test_what_may_not_be_played_is_learned_from_and_never_recommended(step, policy):
    space = tb.Space(a=tb.Real(0, 1, step=step), c=tb.Choice(["x", "y"]), n=tb.Int(0, 4, step=2))
    space = space.subject_to(tb.Forbid(c="y", n=4), tb.Linear({"a": 4, "n": 1}, at_most=6))
    past = [(0.33333, "x", 0), (1.5, "x", 0), (0, "y", 4), (1, "x", 4), (0, "x", 1), (0, "x", 0)]
    past = [dict(zip(space.names, point, strict=True)) for point in past]
    bandit, rewards = tb.Bandit(space, policy), [5.0, 6, 7, 8, 9, 0]
    bandit.observe(past * 20, rewards * 20)
    assert bandit.predict(past).mean.tolist() == pytest.approx(rewards, abs=0.2)
    reasons = ["between", "outside", "Forbid", "Linear", "between"]
    assert all(word in space.why_not(own) for word, own in zip(reasons, past, strict=False))
    for action in (bandit.best(), *bandit.ask(3)):
        assert space.why_not(action.params) is None
    with pytest.raises(ValueError, match="breaks Forbid"):
        tb.Bandit(space, design=tb.designs.Given(past[2:3]))


@pytest.mark.parametrize("learn", [True, False])
def test_draws_on_a_grid_are_exact_after_rows_off_it(learn):
    bandit = tb.Bandit(tb.Space(a=tb.Real(0, 1, step=0.25)), model=tb.GP(learn=learn, noise=1e-3))
    bandit.observe([0.1, 0.15, 0.62, 1.0], [0.0, 0.5, 1.0, 0.3])
    posterior = bandit.posterior()
    samples = posterior.sample_arms(Stream.seeded(0, range(1)), 4000)[0]
    mean, std = posterior(posterior.arms.clone())
    assert samples.std(0).tolist() == pytest.approx(std[0].tolist(), rel=0.06)
    assert ((samples.mean(0) - mean[0]).abs() < 0.08 * std[0]).all()


def test_numbers_that_a_spreadsheet_rounded_are_recognised():
    space = tb.Space(
        c=tb.Choice(np.arange(-0.3, 0.8, 0.1)),
        third=tb.Real(0, 1, step=1 / 3),
        n=tb.Choice([10**6, 5]),
    )
    point = space.read([{"c": c, "third": 0.333333, "n": 5.0} for c in (0.3, 0)])
    assert point.tolist() == [[6, 1 / 3, 1], [3, 1 / 3, 1]]
    assert "0.31 is not a value" in space.why_not({"c": 0.31, "third": 0, "n": 5})
    assert "is not a value" in space.why_not({"c": 0.3, "third": 0, "n": 10**6 + 1})


def test_a_number_between_ordered_options_is_learned_from():
    bandit = tb.Bandit(tb.Space(heat=tb.Choice([90, 105, 150], ordered=True)))
    bandit.observe([{"heat": heat} for heat in (110, 80, 150)], [3.0, 1.0, 0.0])
    assert bandit.history().heat.tolist() == [110, 80, 150]
    assert bandit.best().params == {"heat": 105}


def test_a_history_with_inactive_parameters_reads_back(tmp_path):
    bandit = tb.Bandit(SVM, tb.Random())
    for trial in (trials := bandit.ask(20)):
        bandit.tell(trial, 1.0)
    history = bandit.history()
    assert history.degree.isna().tolist() == ["degree" not in trial.params for trial in trials]
    history.to_csv(tmp_path / "history.csv")
    expected = torch.stack([trial.x for trial in trials])
    for form in (history, pd.read_csv(tmp_path / "history.csv"), [own.params for own in trials]):
        torch.testing.assert_close(SVM.read(form), expected)
    linear = {"kernel": "linear", "c": 1}
    assert torch.equal(SVM.read(linear), SVM.read(linear | {"degree": 3, "gamma": None}))
    with pytest.raises(ValueError, match="gamma needs a value, since it is active when"):
        SVM.read({"kernel": "rbf", "c": 1})


def test_a_needle_of_allowed_actions_is_found():
    space = tb.Space(**{name: tb.Int(0, 999) for name in "abc"}, x=tb.Real(0, 1))
    space = space.subject_to(tb.Linear({"a": 1, "b": 1009, "c": 1018081}, equals=123456789))
    assert draws(space, 5).x[:, :3].unique(dim=0).tolist() == [[594, 266, 121]]


TWO = tb.Space(a=tb.Real(0, 1), b=tb.Real(0, 1), n=tb.Int(0, 8, step=2), c=tb.Choice(["x", "y"]))
HARMLESS = tb.Linear({"b": 1}, at_most=0.9)


@pytest.mark.parametrize(
    "conflict",
    [
        [tb.Linear({"a": 1, "b": 1}, equals=3)],
        [tb.Linear({"n": 1}, equals=3)],
        [tb.Linear({"a": 1}, at_least=0.6), tb.Linear({"a": 2, "b": 1}, at_most=1)],
        [tb.Forbid(c="x"), tb.Forbid(c="y")],
        [tb.Linear({"n": 1, "a": 1}, at_least=7.5), tb.Forbid(n=8)],
    ],
)
def test_a_space_that_nothing_satisfies_is_refused_with_the_conflict(conflict):
    with pytest.raises(ValueError, match="no action satisfies") as error:
        TWO.subject_to(HARMLESS, *conflict, tb.Forbid(c="x", n=2))
    assert " together with ".join(map(repr, conflict)) + ", where" in str(error.value)
    assert repr(HARMLESS) not in str(error.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tb.Real(0, 1, step=0), "step above"),
        (lambda: tb.Real(0, 1, when=["a"]), "must be a dict"),
        (lambda: tb.Space(a=tb.Int(0, 1, when={"b": 1})), "names 'b'"),
        (lambda: tb.Space(a=tb.Int(0, 1, when={"a": 1})), "circle"),
        (lambda: tb.Space(a=tb.Int(0, 1), b=tb.Int(0, 1, when={"a": 2})), "a = 2 is not a value"),
        (lambda: tb.Space(a=tb.Real(0, 1), b=tb.Int(0, 1, when={"a": 1})), "have a step"),
        (lambda: SVM.subject_to(tb.Forbid(kernel="rbf", degree=2)), "never holds"),
        (lambda: tb.Linear({"a": 1}), "needs either"),
        (lambda: tb.Linear({"a": 0}, equals=1), "not 0"),
        (lambda: tb.Linear({"a": math.nan}, equals=1), "finite"),
        (lambda: tb.Linear({"a": 1}, at_least=2, at_most=1), "at_least is above"),
        (lambda: tb.Forbid(), "needs a combination"),
        (lambda: TWO.subject_to(tb.Linear({"z": 1}, equals=1)), "names 'z'"),
        (lambda: TWO.subject_to(tb.Linear({"c": 1}, equals=1)), "names the Choice c"),
        (lambda: TWO.subject_to(tb.Forbid(c="z")), "'z' is not a value"),
        (lambda: TWO.subject_to(lambda params: True), "takes tb.Linear and tb.Forbid"),
    ],
)
def test_a_bad_rule_is_refused_at_once(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("case", ["box", "grid", "everything"])
def test_a_saved_bandit_goes_on_in_the_same_space(case, tmp_path):
    space = CASES[case][0]
    bandit = tb.Bandit(space)
    for trial in bandit.ask(6):
        bandit.tell(trial, wavy(space, trial.x))
    bandit.save(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit")
    assert repr(loaded.space) == repr(space)
    assert loaded.ask().params == bandit.ask().params


def test_a_problem_plays_the_same_in_any_batch():
    env = tb.Env(lambda x: wavy(LAB, x), LAB, noise=0.1)
    few, more = (tb.simulate(env, tb.UCB(), problems=count, rounds=7) for count in (1, 3))
    torch.testing.assert_close(few.actions, more.actions[:1])


def test_a_random_function_has_its_optimum_within_the_constraints():
    box = tb.Box([0, 0], [1, 1]).subject_to(tb.Linear([1, 1], equals=0.5))
    problems = tb.envs.GPSample(box).draw(Stream.seeded(0, range(4)))
    along = torch.linspace(0, 0.5, 201, dtype=torch.float64)
    values = problems.survey(tb.envs.Play(torch.stack([along, 0.5 - along], 1), None, 1))
    torch.testing.assert_close(problems.optimum(1, None), values.amax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_repair_never_reads_its_values(case):
    """Tensors on the meta device have none, so whatever would wait for a GPU raises an error."""
    space = CASES[case][0]
    x = torch.empty(2, 8, space.encoding.features, dtype=torch.float64, device="meta")
    moves = space.neighbours(x) if isinstance(space, tb.Space) else space.snap(x).unsqueeze(2)
    assert space.contains(moves).shape[:2] == (2, 8)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
@pytest.mark.parametrize("case", ["mixture", "everything"])
def test_no_simulated_round_waits_for_the_device(case):
    env = tb.Env(lambda x: x.sin().sum(-1), CASES[case][0], noise=0.1)
    env.can_fail = False
    assert not set(waits_by_round(env, tb.UCB(), 8)) - {1}
