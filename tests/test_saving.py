import copy
import json
import math
import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import torchbandit as tb
from torchbandit.live.saving import Snapshot

STORED = Path(__file__).parent / "data"
SQUARE = tb.Box([0, 0], [1, 1])
GRID = torch.cartesian_prod(*[torch.linspace(0, 1, 7, dtype=torch.float64)] * 2)
MIXED = tb.Space(
    rate=tb.Real(0.01, 1, log=True),
    share=tb.Real(0, 1),
    depth=tb.Int(1, 9, step=2),
    kind=tb.Choice(["a", None, (1, 2.5), True]),
)
FRAME = pd.DataFrame(
    {
        "dose": [0.001, 0.01, 0.1, 1.0] * 4,
        "base": list("xxxxyyyy") * 2,
        7: pd.Categorical([3] * 8 + [1] * 8, [3, 1]),
    }
)


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., -1] - 0.7) ** 2


def play(bandit, first, last, *, noise=None, contextual=False, unusual=True):
    """Rounds with late, failed, cancelled and unasked trials. Returns the actions."""
    actions = []
    for t in range(first, last):
        context = {"context": [t % 3, 1.5]} if contextual else {}
        actions.append(bandit.ask(**context).x.cpu())
        if unusual and t % 4 == 1:
            continue
        for trial in reversed(bandit.pending[-2:] if t % 4 == 3 else bandit.pending[-1:]):
            reward = bowl(trial.x) + 0.01 * math.sin(7 * trial.id)
            if unusual and trial.id == 6:
                bandit.cancel(trial)
            else:
                failed = unusual and trial.id == 7
                bandit.tell(trial, reward * math.nan if failed else reward, noise=noise)
    return torch.stack(actions)


def fixed(kernel):
    return tb.GP(kernel, noise=0.01, learn=False)


CASES = {
    "box": (SQUARE, {}, {}),
    "batch": (SQUARE, {"problems": 3, "minimize": True}, {}),
    "schedule": (SQUARE, {"policy": tb.UCB(tb.schedules.kandasamy())}, {}),
    "thompson": (SQUARE, {"policy": tb.Thompson()}, {}),
    "random": (SQUARE, {"policy": tb.Random()}, {}),
    "mixed": (MIXED, {"repeats": False}, {}),
    "grid": (tb.Space(a=tb.Int(0, 9), b=tb.Choice([1, 2, 3])), {"repeats": False}, {}),
    "arms": (tb.Arms(GRID), {"policy": tb.UCB(alpha=1.5)}, {}),
    "named": (tb.Arms(list("ABC")), {"policy": tb.Thompson()}, {}),
    "frame": (tb.Arms(FRAME), {}, {}),
    "covariance": (tb.Arms(covariance=(GRID @ GRID.T).float()), {}, {}),
    "known noise": (SQUARE, {}, {"noise": 1e-4}),
    "stated noise": (SQUARE, {"model": tb.GP(noise=1e-4)}, {}),
    "contexts": (SQUARE, {}, {"contextual": True}),
    "forgetting": (SQUARE, {"model": tb.GP(forgetting=0.1)}, {}),
    "fixed": (SQUARE, {"model": fixed(gpytorch.kernels.MaternKernel())}, {}),
    "low rank": (tb.Arms(GRID[:7, 1:]), {"model": fixed(gpytorch.kernels.RBFKernel())}, {}),
    "any kernel": (SQUARE, {"model": tb.GP(gpytorch.kernels.RQKernel())}, {}),
}


def supplied(settings):
    model = settings.get("model")
    return {"model": model} if model and model.kernel is not None else {}


@pytest.mark.parametrize("case", CASES)
def test_a_run_reloaded_at_any_round_plays_the_same_actions(case, tmp_path, device):
    space, settings, style = CASES[case]
    rounds = 10 if case == "any kernel" else 22
    unbroken = tb.Bandit(space, seed=3, device=device, **settings)
    expected = play(unbroken, 0, rounds, **style)
    bandit = tb.Bandit(space, seed=3, device=device, **settings)
    for t in range(rounds):
        bandit.save(tmp_path / "bandit")
        bandit = tb.Bandit.load(tmp_path / "bandit", device=device, **supplied(settings))
        assert torch.equal(play(bandit, t, t + 1, **style)[0], expected[t]), t
    pd.testing.assert_frame_equal(bandit.history(), unbroken.history())


@pytest.mark.parametrize("seed", range(3))
def test_resuming_stays_exact_between_refits_and_after_merges(seed, tmp_path):
    bandit = tb.Bandit(tb.Box([0] * 4, [1] * 4), seed=seed)
    x = np.random.default_rng(seed).random((125, 4))
    bandit.observe(x, bowl(x))
    for first in range(0, 24, 6):
        bandit.save(tmp_path / "bandit")
        loaded = tb.Bandit.load(tmp_path / "bandit")
        assert torch.equal(play(loaded, first, first + 6), play(bandit, first, first + 6))


def test_partial_feedback_and_messages_survive(tmp_path):
    bandit = tb.Bandit(SQUARE, problems=2)
    play(bandit, 0, 7, unusual=False)
    trial = bandit.ask()
    bandit.tell(trial, [math.nan, 0], where=[True, False], message='é\n"\ud800')
    bandit.save(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit")
    with pytest.raises(ValueError, match="not pending in problem 0"):
        loaded.tell(trial.id, [0, 0])
    for each in (bandit, loaded):
        each.tell(trial, [0, -0.5], where=[False, True])
    assert torch.equal(loaded.ask().x, bandit.ask().x)
    pd.testing.assert_frame_equal(loaded.history(), bandit.history())


@pytest.mark.parametrize("case", [case for case in CASES if case != "any kernel"])
def test_the_ledger_alone_gives_the_same_observations(case, tmp_path):
    space, settings, style = CASES[case]
    bandit = tb.Bandit(space, **settings)
    play(bandit, 0, 14, **style)
    bandit.save(tmp_path / "bandit")
    replace(Snapshot.read(tmp_path / "bandit"), engine={}).write(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit", **supplied(settings))
    pd.testing.assert_frame_equal(loaded.history(), bandit.history())

    def tables(bandit):
        rows = bandit.posterior([0, 1.5] if style.get("contextual") else None).rows
        _, state, pending = bandit._look(None, needed=False).progress[0]
        parts = [rows.merged(), state.failures, *pending.values()]
        return torch.cat([part.table[part.present] for part in parts])

    torch.testing.assert_close(tables(loaded), tables(bandit), rtol=1e-9, atol=1e-12)
    assert play(loaded, 14, 16, **style).isfinite().all()


@pytest.mark.parametrize("change", ["encoding", "renamed", "shape", "meaning"])
def test_state_from_a_release_with_another_model_is_not_trusted(change, tmp_path, monkeypatch):
    bandit = tb.Bandit(MIXED)
    play(bandit, 0, 20, unusual=False)
    bandit.save(tmp_path / "bandit")
    snapshot = Snapshot.read(tmp_path / "bandit")
    state = snapshot.engine
    name = next(name for name in state if name.endswith("raw_lengthscale"))
    if change == "encoding":
        monkeypatch.setattr(tb.Int, "_ends", property(lambda self: (self.low, self.high)))
    elif change == "renamed":
        state["model.parameter.other"] = state.pop(name)
    else:
        state[name] = state[name][..., 1:] if change == "shape" else state[name] + 3
    snapshot.write(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit")

    refitted, history = tb.Bandit(loaded.space), bandit.history()
    x = snapshot.trials["x"][:, 0]
    refitted.observe(x, history.reward)
    torch.testing.assert_close(loaded.predict(x), refitted.predict(x))


def stored(version):
    expected = json.loads((STORED / f"bandit-{version}.json").read_text(encoding="utf-8"))
    bandit = tb.Bandit.load(STORED / f"bandit-{version}.safetensors")
    history = bandit.history()
    assert list(history) == list(expected)
    for name, values in expected.items():
        assert list(map(str, history[name].astype(object).fillna("nan"))) == values
    return bandit, history


def test_the_file_of_format_1_opens_whole():
    bandit, history = stored(1)
    assert (repr(bandit.space), bandit.seed) == (repr(MIXED), 5)
    settings = bandit.minimize, bandit.repeats, bandit.policy, bandit.gp
    assert settings == (True, False, tb.UCB(alpha=1.5), tb.GP())
    done = history[history.state == "done"]
    mean = bandit.predict(done.astype(object).where(done.notna(), None)).mean
    assert np.corrcoef(mean, done.reward)[0, 1] > 0.9
    (trial,) = bandit.pending
    bandit.tell(trial, 1.0)
    assert bandit.ask().id == len(history)


def test_the_file_of_format_2_opens_whole():
    bandit, history = stored(2)
    space = tb.Space(
        kernel=tb.Choice(["rbf", "poly", None]),
        degree=tb.Int(2, 5, when={"kernel": ["poly"]}),
        size=tb.Choice(["s", "m", "l"], ordered=True),
        a=tb.Real(0, 1, step=0.05),
        b=tb.Real(0, 1),
    ).subject_to(tb.Linear({"a": 1, "b": 1}, at_most=1), tb.Forbid(kernel="rbf", size="l"))
    contexts = tb.Space(day=tb.Choice(["work", "rest"]), rain=tb.Real(0, 10))
    goals = {"sales": tb.Maximize(0), "cost": tb.Minimize(), "heat": tb.AtMost(80)}
    assert (repr(bandit.space), repr(bandit.contexts)) == (repr(space), repr(contexts))
    assert (bandit.outcomes.goals, bandit.problem_numbers, bandit.seed) == (goals, [0, 2, 3], 5)
    parts = tb.FindBest(), {"sales": tb.GP(likelihood="poisson")}, tb.designs.Sobol(4)
    assert (bandit.policy, bandit.gp, bandit.design) == parts
    for row in history.query("state == 'done' and problem == 0").to_dict("records"):
        context = {name: row[name] for name in contexts.names}
        cost = bandit.predict(row, context=context, problems=[0])["cost"].mean
        assert cost.item() == pytest.approx(row["cost"], abs=0.1)
    (trial,) = bandit.pending
    bandit.tell(trial, {"sales": [3]})
    assert bandit.ask(context=context).id == 13


def test_only_choices_are_stored_so_that_a_later_release_may_change_its_defaults(tmp_path):
    tb.Bandit(SQUARE, tb.UCB(alpha=1.5)).save(path := tmp_path / "bandit")
    snapshot = Snapshot.read(path)
    assert snapshot.settings["model"] == {"class": "GP", "fields": {}}
    assert snapshot.settings["policy"]["fields"] == {"alpha": 1.5}
    snapshot.settings["policy"]["fields"]["retired"] = 1
    snapshot.write(path)
    with pytest.raises(ValueError, match=r"UCB with \['retired'\].*policy=\.\.\."):
        tb.Bandit.load(path)


def test_safe_exploration_with_a_model_for_each_outcome_resumes_exactly(tmp_path):
    def step(bandit):
        trial = bandit.ask(context={"shift": "ab"[bandit.history().trial.size % 2]})
        bandit.tell(trial, {"gain": bowl(trial.x), "heat": trial.x.sum()})
        return trial.x

    bandit = tb.Bandit(
        SQUARE,
        tb.SafeUCB(risk=0.05),
        {"heat": tb.GP(noise=1e-4)},
        design=tb.designs.Given([[0.1, 0.1], [0.2, 0.1]]),
        outcomes={"gain": tb.Maximize(), "heat": tb.AtMost(1)},
    )
    for _ in range(6):
        bandit.save(tmp_path / "bandit")
        assert torch.equal(step(tb.Bandit.load(tmp_path / "bandit")), step(bandit))


def test_the_record_reads_without_torchbandit(tmp_path):
    bandit = tb.Bandit(tb.Box([0, 10], [1, 20]), minimize=True)
    first, second = bandit.ask(2)
    bandit.tell(second, 3.5, noise=0.25)
    bandit.save(tmp_path / "bandit")
    arrays = load_file(tmp_path / "bandit")
    assert arrays["trials.x"][:, 0].tolist() == [first.x.tolist(), second.x.tolist()]
    assert arrays["trials.state"].tolist() == [[0], [1]]
    assert (arrays["trials.reward"][1, 0], arrays["trials.noise"][1, 0]) == (3.5, 0.25)


@pytest.fixture
def saved(tmp_path):
    bandit = tb.Bandit(SQUARE)
    play(bandit, 0, 8)
    bandit.save(tmp_path / "bandit")
    return tmp_path / "bandit"


def test_a_truncated_file_is_refused_at_any_length(saved):
    content = saved.read_bytes()
    for length in [0, 1, 7, 8, 9, *range(100, len(content), 97), len(content) - 1]:
        saved.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            tb.Bandit.load(saved)


def test_a_changed_number_is_refused(saved):
    content = saved.read_bytes()
    for damaged in (
        content[:-20] + bytes([content[-20] ^ 1]) + content[-19:],
        content.replace(b'seed\\": 0', b'seed\\": 1'),
    ):
        saved.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            tb.Bandit.load(saved)


def test_a_newer_file_and_a_foreign_one_are_refused(saved):
    with safe_open(saved, "np") as file:
        metadata = file.metadata()
    save_file(load_file(saved), saved, metadata | {"version": "3"})
    with pytest.raises(ValueError, match="version 3, from a newer torchbandit"):
        tb.Bandit.load(saved)
    save_file({"weight": np.zeros(3)}, saved)
    with pytest.raises(ValueError, match="not a saved bandit"):
        tb.Bandit.load(saved)
    torch.save({"weight": torch.zeros(3)}, saved)
    with pytest.raises(ValueError, match="not a saved bandit"):
        tb.Bandit.load(saved)
    with pytest.raises(FileNotFoundError):
        tb.Bandit.load(saved.with_name("missing"))


def test_a_file_can_name_only_policies_and_models(saved):
    snapshot = Snapshot.read(saved)
    snapshot.settings["policy"] = {"class": "Box", "fields": {"lower": 0, "upper": 1}}
    snapshot.write(saved)
    with pytest.raises(ValueError, match="policy needs Box"):
        tb.Bandit.load(saved)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    content = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        tb.Bandit(MIXED).save(saved, overwrite=True)
    assert saved.read_bytes() == content
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_saving_keeps_permissions_and_follows_links(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link")).symlink_to(saved)
    tb.Bandit(MIXED).save(link, overwrite=True)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert tb.Bandit.load(saved).space.names == MIXED.names


@dataclass(frozen=True)
class UCB(tb.UCB):
    """A user's class that has the name of one of ours."""


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("policy", lambda: tb.UCB(alpha=lambda t: 1 / t)),
        ("policy", UCB),
        ("model", lambda: tb.GP(gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()))),
        ("space", lambda: tb.Space(a=tb.Real(0, 1), b=tb.Choice([torch.nn.ReLU, abs, object()]))),
    ],
)
def test_code_is_supplied_again(name, make, tmp_path):
    bandit = tb.Bandit(**{"space": SQUARE, name: make()})
    play(bandit, 0, 9)
    bandit.save(tmp_path / "bandit")
    with pytest.raises(ValueError, match=rf"Bandit.load\(path, {name}=...\)"):
        tb.Bandit.load(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit", **{name: make()})
    assert torch.equal(play(loaded, 9, 12), play(bandit, 9, 12))


def test_another_model_on_load_is_the_one_in_force(tmp_path):
    def model(lengthscale):
        return fixed(gpytorch.kernels.RBFKernel().initialize(lengthscale=lengthscale))

    old, new = tb.Bandit(SQUARE, model=model(0.2)), tb.Bandit(SQUARE, model=model(0.6))
    for bandit in (old, new):
        bandit.observe(GRID[::5], bowl(GRID[::5]))
    old.cancel(old.ask())
    old.save(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit", model=model(0.6))
    torch.testing.assert_close(loaded.predict(GRID), new.predict(GRID))


@pytest.mark.parametrize(
    ("space", "other"),
    [
        (SQUARE, tb.Box([0, 0], [1, 2])),
        (tb.Space(a=tb.Int(1, 9)), tb.Space(a=tb.Real(1, 9))),
        (tb.Space(a=tb.Real(1, 9)), tb.Space(a=tb.Real(1, 9, log=True))),
        (tb.Space(a=tb.Choice([min, max])), tb.Space(a=tb.Choice([max, min]))),
        (tb.Arms(GRID), tb.Arms(GRID.flip(0))),
        (tb.Arms(["A", "B"]), tb.Arms(["B", "A"])),
        (tb.Arms(3), tb.Arms(covariance=torch.eye(3))),
        (tb.Arms(FRAME), tb.Arms(FRAME.replace("x", "z"))),
    ],
)
def test_only_the_same_space_is_accepted(space, other, tmp_path):
    tb.Bandit(space).save(tmp_path / "bandit")
    assert tb.Bandit.load(tmp_path / "bandit", space=space).space is space
    with pytest.raises(ValueError, match="different space"):
        tb.Bandit.load(tmp_path / "bandit", space=other)


def test_options_come_back_with_their_types(tmp_path):
    options = [None, True, 1, 1.0, "1", (1, (2,)), [1], {"a": 1, 2: ()}, math.inf, 2**70]
    tb.Bandit(tb.Space(self=tb.Choice(options))).save(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit").space.parameters["self"].options
    assert repr(loaded) == repr(options)


def test_a_file_moves_between_devices(tmp_path, device):
    bandit = tb.Bandit(SQUARE, device=device)
    play(bandit, 0, 10)
    bandit.save(tmp_path / "there")
    tb.Bandit.load(tmp_path / "there", device="cpu").save(tmp_path / "back")
    loaded = tb.Bandit.load(tmp_path / "back", device=device)
    torch.testing.assert_close(loaded.predict(GRID), bandit.predict(GRID))
    assert loaded.pending[0].x.device.type == device


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_goes_its_own_way(duplicate):
    bandit = tb.Bandit(MIXED)
    play(bandit, 0, 10)
    twin = duplicate(bandit)
    assert torch.equal(play(twin, 10, 14), play(bandit, 10, 14))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    result = tb.minimize(torch.sum, SQUARE, 3, checkpoint="~/run", progress=False)
    result.bandit.save("~/copy")
    assert tb.Bandit.load("~/copy").history().equals(tb.Bandit.load("home/run").history())
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_saving_replaces_only_ordinary_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        with pytest.raises(FileExistsError, match="a folder or a device"):
            tb.Bandit(SQUARE).save(path)
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
