import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchbandit as tb

SQUARE = tb.Box([0, 0], [1, 1])
SAVED = Path(__file__).parent / "data" / "study-v1"


def bowl(x):
    return -((x[..., 0] - 0.3) ** 2) - (x[..., 1] - 0.7) ** 2


ENV = tb.Env(bowl, SQUARE, noise=0.1, optimum=0)


def run(folder, **changes):
    usual = {"env": ENV, "policies": {"ucb": tb.UCB()}, "problems": 5, "rounds": 7, "shard_size": 2}
    return tb.compare(**usual | changes, out=folder)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


def shards(folder):
    return {path: state for path, state in files(folder).items() if path.suffix == ".parquet"}


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.to_frame(), second.to_frame(), check_exact=True)
    one, other = (study.summary().drop(columns="seconds") for study in (first, second))
    pd.testing.assert_frame_equal(one, other, check_exact=True)


def table(rewards=(1.0, 3.0, 2.0), kinds="aab"):
    return tb.envs.Table(
        pd.DataFrame({"x": [0.5, 2.0, 1.0], "kind": list(kinds), "y": rewards}), "y"
    )


def in_context():
    return tb.envs.Contextual(lambda x, c: bowl(x) * c[:, 0], SQUARE, tb.Box(1, 2), optimum=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"every": 3, "actions": False, "recommend": False},
        {"rounds": 1},
        {"env": table()},
        {"env": in_context()},
        {"env": tb.Env(lambda x: bowl(x).where(x[..., 0] < 0.4, torch.nan), SQUARE)},
    ],
)
def test_a_folder_gives_back_the_same_study(changes, tmp_path, device):
    study = run(tmp_path, device=device, **changes)
    assert_same(study, run(None, device=device, **changes))
    assert_same(study, tb.load_study(tmp_path))
    before = files(tmp_path)
    assert_same(study, run(tmp_path, **changes))
    assert files(tmp_path) == before


def test_pandas_reads_the_shards(tmp_path):
    study = run(tmp_path, policies={"../ucb": tb.UCB(), "../UCB": tb.Random()})
    frame = pd.read_parquet(tmp_path / "shards")
    assert len(frame) == 2 * 5 * 7
    rows = frame[frame.policy == "../ucb"].sort_values(["problem", "round"])
    np.testing.assert_array_equal(rows[["x0", "x1"]], study["../ucb"].actions.flatten(0, 1))
    last = rows[rows["round"] == 7]
    np.testing.assert_array_equal(last.recommended_regret, study["../ucb"].recommended_regret)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["environments"]["Env"]["policies"]["../ucb"]["edges"] == [0, 2, 4, 5]
    assert manifest["versions"]["torch"].startswith(torch.__version__.partition("+")[0])


def test_only_what_is_new_is_played(tmp_path):
    played = []

    def counted(x):
        played.append(len(x))
        return bowl(x[..., :2])

    env = tb.Env(counted, tb.Box([0] * 3, [1] * 3), noise=0.1, optimum=0)
    extend = partial(run, tmp_path, env=env, recommend=False)
    first, before = extend(), shards(tmp_path)
    played.clear()
    more = extend(problems=8, policies={"ucb": tb.UCB(), "random": tb.Random()})
    # The check replays 2 problems and 8 points. It and each new shard first try f on 10 points.
    check = 7 * 2 + 10 + 8 + 10
    assert sum(played) == check + 7 * (3 + 8) + 6 * 10
    assert before.items() < shards(tmp_path).items()
    assert torch.equal(more["ucb"].actions[:5], first["ucb"].actions)
    played.clear()
    assert torch.equal(extend(problems=1)["ucb"].actions, first["ucb"].actions[:1])
    assert torch.equal(extend(problems=3)["ucb"].actions, first["ucb"].actions[:3])
    assert sum(played) == 2 * (check + 7 * 2 + 10)
    extend(env={"Env": env, "table": table()})
    assert tb.load_study(tmp_path).environments == ["Env", "table"]


def test_an_unfinished_study_opens_and_pairs_the_problems_that_it_has(tmp_path):
    policies = {"ucb": tb.UCB(), "random": tb.Random(), "mean": tb.MeanOnly()}
    whole = run(tmp_path, policies=policies)
    for pattern in ("ucb*/*0-*2.parquet", "random*/*4-*5.parquet", "mean*/*"):
        for path in tmp_path.glob(f"shards/*/{pattern}"):
            path.rename(path.with_name(f".{path.name}.{'0' * 32}.draft"))
    part = tb.load_study(tmp_path)
    assert (part.finished, part.missing) == (False, 8)
    assert part["ucb"].problems.tolist() == [2, 3, 4]
    gap = (whole["random"].regret - whole["ucb"].regret)[2:4].sum(1).mean()
    assert part.summary().loc["random", "cumulative_regret_difference"] == pytest.approx(gap)
    assert "unfinished" in part.summary().to_markdown()
    with pytest.raises(KeyError, match="no shard"):
        part["mean"]
    assert_same(run(tmp_path, policies=policies), whole)
    assert not list(tmp_path.rglob("*.draft"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder, device="cpu")
    return folder


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seed": 1}, "seed=0, not 1"),
        ({"rounds": 6}, "rounds=7, not 6"),
        ({"batch": 2}, "'ucb' has batch=1, not 2"),
        ({"design": tb.designs.Sobol(3)}, "design was Central, not Sobol"),
        ({"record": "std"}, "record was"),
        ({"every": 2}, "every=1, not 2"),
        (
            {"policies": {"new": tb.Random(), "ucb": tb.UCB(2)}},
            "'ucb', policy.alpha was None, not 2",
        ),
        ({"model": tb.GP(noise=0.01)}, "model.noise was None, not 0.01"),
        ({"env": tb.Env(bowl, SQUARE, noise=0.2, optimum=0)}, "environment.noise was 0.1, not 0.2"),
        ({"env": table()}, "its environments are"),
    ],
)
def test_different_settings_are_refused_and_nothing_changes(finished, changes, reason):
    before = files(finished)
    with pytest.raises(ValueError, match=reason):
        run(finished, problems=9, **changes)
    assert files(finished) == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"device": "cuda"}, "device='cuda'"), ({"versions": {"torchbandit": "0.0.1"}}, "0.0.1")],
)
def test_another_device_or_release_may_read_but_not_add(finished, tmp_path, change, reason):
    folder = shutil.copytree(finished, tmp_path / "copy")
    manifest = folder / "manifest.json"
    content = json.loads(manifest.read_text()) | change
    del content["crc32"]
    manifest.write_text(json.dumps(content))
    assert run(folder, device="cpu").finished
    with pytest.raises(ValueError, match=reason):
        run(folder, problems=9, device="cpu")


def test_a_run_that_saved_nothing_can_be_mended(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, env=tb.Env(lambda x: 1 / 0, SQUARE, optimum=0), rounds=3)
    with pytest.raises(ValueError, match="no shard"):
        tb.load_study(tmp_path).summary()
    assert_same(run(tmp_path), run(None))


def test_damaged_and_foreign_folders_get_clear_errors(finished, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no study"):
        tb.load_study(tmp_path)
    folder = shutil.copytree(finished, tmp_path / "copy")
    shard, manifest = next(folder.rglob("*.parquet")), folder / "manifest.json"
    content = shard.read_bytes()
    reward = tb.load_study(folder)["ucb"].rewards[int(shard.name[:9]), 0].numpy().tobytes()
    for damaged in (content[:-20], content.replace(reward, bytes(8))):
        shard.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
            tb.load_study(folder)
    for text, message in {
        manifest.read_text().replace('"version": 2', '"version": 3'): "upgrade",
        manifest.read_text().replace('"seed": 0', '"seed": 1'): "does not match its checksum",
        manifest.read_text()[:50]: "is damaged",
        '{"name": "a web app"}': "not the manifest",
    }.items():
        manifest.write_text(text)
        with pytest.raises(ValueError, match=message):
            run(folder)
        assert manifest.read_text() == text
    manifest.unlink()
    with pytest.raises(ValueError, match="has shards but no manifest"):
        run(folder)


def test_a_folder_of_format_2_opens_whole():
    study = tb.load_study(SAVED.with_name("study-v2"))
    plant, coins = study["plant", "ucb"], study["coins", "ucb"]
    a, b = plant.actions.unbind(-1)
    assert (a.shape, coins.regret.shape, study.missing) == ((2, 8), (2, 8), 0)
    torch.testing.assert_close(plant.rewards, {"gain": a, "cost": a**2 + b, "heat": a + b})
    assert torch.equal(plant.feasible, a + b <= 1)
    torch.testing.assert_close(plant.hypervolume[0, 0], (a * (2 - a**2 - b))[0, 0])
    bandit = plant.bandit(1)
    assert bandit.space.constraints == (tb.Linear({"a": 1, "b": 1}, at_most=1.5),)
    assert bandit.history().gain.tolist() == a[1].tolist()


def test_a_folder_of_format_1_still_opens():
    study = tb.load_study(SAVED)
    assert (study.environments, study.policies) == (["box", "arms"], ["ucb"])
    assert study.missing == 1
    for run in study.values():
        assert run.rounds.tolist() == [2, 4, 5]
        torch.testing.assert_close(run.regret, -bowl(run.actions))
        torch.testing.assert_close(run.recommended_regret, -bowl(run.recommended_action))
    assert study["box", "ucb"].problems.tolist() == [0, 1, 2]
