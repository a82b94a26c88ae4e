"""A save never costs a result that was saved before, whoever saved it and on whatever mount."""

import copy
import errno
import multiprocessing
import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import torchbandit as tb
from benchmarks import writers
from torchbandit.storage import revisions

fcntl = pytest.importorskip("fcntl")


@pytest.fixture(params=writers.KINDS.values(), ids=list(writers.KINDS))
def kind(request):
    return request.param


@pytest.fixture
def path(kind, tmp_path):
    """A file with one result."""
    first = kind.new()
    kind.add(first)
    first.save(tmp_path / "saved")
    return tmp_path / "saved"


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize(
    "duplicate", [None, copy.copy, copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))]
)
def test_the_second_of_two_writers_is_refused_even_with_an_equal_result(kind, path, duplicate):
    first = kind.type.load(path)
    second = duplicate(first) if duplicate else kind.type.load(path)
    for writer in (first, second):
        kind.add(writer)
    first.save(path)
    with pytest.raises(FileExistsError, match=rf"another writer.*tb.{kind.type.__name__}.edit"):
        second.save(path)
    kind.add(first)
    first.save(path)
    assert kind.count(kind.type.load(path)) == 3
    second.save(path, overwrite=True)
    assert kind.count(kind.type.load(path)) == 2


def test_a_script_that_starts_anew_does_not_erase_its_earlier_results(kind, path):
    with pytest.raises(FileExistsError, match="holds results that this"):
        kind.new().save(path)
    other = kind.new()
    kind.add(other, 0)
    kind.add(other, 0)
    with pytest.raises(FileExistsError, match="holds results that this"):
        other.save(path)
    assert kind.count(kind.type.load(path)) == 1


def test_what_loses_nothing_is_replaced(kind, path):
    later = kind.type.load(path)
    later.save(backup := path.with_name("backup"))
    kind.new().save(unused := path.with_name("unused"))
    (empty := path.with_name("empty")).touch()
    later = kind.type.load(path)
    kind.add(later, 0)
    for target in (path, backup, unused, empty):
        later.save(target)
        assert kind.count(kind.type.load(target)) == 2
    assert len(list(path.parent.iterdir())) == 4


def test_a_long_test_replaces_yesterdays_backup(tmp_path):
    test = tb.ABTest()
    test.observe("A", 30, 1000)
    for name in ("run", "backup"):
        test.save(tmp_path / name)
    test = tb.ABTest.load(tmp_path / "run")
    test.tell("B", 1)
    for name in ("run", "backup"):
        test.save(tmp_path / name)
    assert tb.ABTest.load(tmp_path / "backup").visitors == {"A": 1000, "B": 1}


def test_a_fleets_backup_gives_way_only_to_all_its_results(tmp_path):
    def fleet(*rewards):
        bandit = tb.Bandit(tb.Arms(3), problems=2)
        bandit.tell(bandit.begin([0, 1]), [1.0, 2.0])
        for reward in rewards:
            bandit.tell(bandit.begin([2], problems=[1]), [reward])
        return bandit

    for rewards in ([], [3.0], [3.0, 4.0]):
        fleet(*rewards).save(tmp_path / "backup")
    for rewards in ([], [3.0], [3.0, 5.0, 6.0]):
        with pytest.raises(FileExistsError, match="holds results"):
            fleet(*rewards).save(tmp_path / "backup")


def test_a_bandit_on_a_new_space_takes_over_the_file(tmp_path):
    bandit = tb.Bandit(tb.Arms(["B", "C"]))
    bandit.observe(["B"], [1.0])
    bandit.save(tmp_path / "bandit")
    bandit.with_space(tb.Arms(["A", "B", "C"])).save(tmp_path / "bandit")
    with pytest.raises(FileExistsError, match="another writer"):
        bandit.save(tmp_path / "bandit")


def test_a_backup_with_a_pending_trial_gives_way_to_its_result(tmp_path):
    bandit = tb.Bandit(tb.Box([0], [1]))
    bandit.ask(2)
    for name in ("run", "backup"):
        bandit.save(tmp_path / name)
    with pytest.raises(FileExistsError):
        tb.Bandit(bandit.space).save(tmp_path / "backup")
    bandit = tb.Bandit.load(tmp_path / "run")
    bandit.tell(1, 0.5)
    bandit.save(tmp_path / "backup")
    assert list(tb.Bandit.load(tmp_path / "backup").history().state) == ["pending", "done"]


def test_files_of_other_kinds_are_left_alone(kind, path):
    other = next(own for own in writers.KINDS.values() if own is not kind)
    folder = path.parent
    other.new().save(folder / "other")
    (folder / "table").write_text("a,b\n1,2\n")
    (folder / "cut").write_bytes(path.read_bytes()[:-9])
    save_file({"weight": torch.zeros(2, dtype=torch.bfloat16)}, folder / "network")
    for target in (folder / name for name in ("other", "table", "cut", "network")):
        content = target.read_bytes()
        with pytest.raises(FileExistsError, match=r"not a saved.*overwrite=True"):
            kind.type.load(path).save(target)
        assert target.read_bytes() == content


def test_a_read_only_file_is_never_replaced(kind, path):
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        kind.new().save(path, overwrite=True)
    with pytest.raises(PermissionError, match="read-only"), kind.type.edit(path):
        pytest.fail("the block must not start")
    assert kind.count(kind.type.load(path)) == 1


def test_a_block_that_raises_saves_nothing_and_frees_the_file(kind, path):
    def broken():
        with kind.type.edit(path) as own:
            kind.add(own)
            raise KeyError

    with pytest.raises(KeyError):
        broken()
    with kind.type.edit(path, timeout=0) as own:
        assert kind.count(own) == 1
    with pytest.raises(FileNotFoundError, match="save it first"), kind.type.edit(path / "x"):
        pass


def test_others_wait_while_a_block_is_open(kind, path, monkeypatch):
    monkeypatch.setattr(revisions, "WAIT_SECONDS", 0.01)
    with kind.type.edit(path) as own, ThreadPoolExecutor(1) as pool:
        kind.add(own)
        own.save(path)
        with pytest.raises(TimeoutError, match="another run is using"):
            pool.submit(lambda: kind.type.load(path).save(path)).result()
        with pytest.raises(TimeoutError, match="same code"), kind.type.edit(path):
            pass


def test_ctrl_c_just_after_the_renaming_does_not_bar_the_next_save(kind, path, monkeypatch):
    def interrupted(*arguments, write=revisions.write_atomically):
        write(*arguments)
        raise KeyboardInterrupt

    own = kind.type.load(path)
    kind.add(own)
    with monkeypatch.context() as patch:
        patch.setattr(revisions, "write_atomically", interrupted)
        with pytest.raises(KeyboardInterrupt):
            own.save(path)
    kind.add(own)
    own.save(path)
    assert kind.count(kind.type.load(path)) == 3


@pytest.mark.parametrize("style", writers.STYLES)
@pytest.mark.parametrize("locks", [True, False])
def test_two_processes_lose_nothing(kind, style, locks, tmp_path, monkeypatch):
    if not locks:
        monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    assert writers.run(kind, style, tmp_path / "saved", times=5).kept == 10


@pytest.mark.parametrize("locks", [True, False])
def test_a_writer_that_dies_frees_the_file_and_its_draft_goes(kind, path, locks, monkeypatch):
    def die():
        Path.replace = lambda *_: os._exit(1)
        with kind.type.edit(path) as own:
            kind.add(own)

    if not locks:
        monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    (child := multiprocessing.get_context("fork").Process(target=die)).start()
    child.join()
    assert len(list(path.parent.glob("*.draft"))) == 1
    with kind.type.edit(path, timeout=30) as own:
        assert kind.count(own) == 1
    assert not list(path.parent.glob("*.draft"))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_mount_without_flushes_permissions_or_locks(kind, path, code, monkeypatch):
    path.chmod(0o600)
    for name in ("fsync", "chmod", "fchmod", "link"):
        monkeypatch.setattr(os, name, refusing(code))
    monkeypatch.setattr(fcntl, "flock", refusing(code))
    with kind.type.edit(path) as own:
        kind.add(own)
    assert kind.count(kind.type.load(path)) == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_study_on_a_mount_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    for rounds in (2, 3):
        tb.simulate(tb.envs.Bernoulli([0.2, 0.5]), tb.Random(), 2, rounds, out=tmp_path)
    (run,) = tb.load_study(tmp_path).values()
    assert run.rewards.shape == (2, 3)


def test_a_disk_that_fails_is_reported(kind, path, monkeypatch):
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        kind.type.load(path).save(path)


def test_a_block_saves_the_bandit_that_with_space_gave(tmp_path):
    tb.Bandit(tb.Box([0], [1])).save(path := tmp_path / "bandit")
    with tb.Bandit.edit(path) as shared:
        shared.with_space(tb.Box([0], [2])).save(path)
    with tb.Bandit.edit(path) as shared:
        trial = shared.ask()
        shared = shared.with_space(tb.Box([0], [3])).with_space(tb.Box([0], [4]))
        shared.tell(trial, 7.0)
    content = path.read_bytes()
    for change in (tb.Bandit.ask, lambda old: old.with_space(tb.Box([0], [6]))):
        with pytest.raises(RuntimeError, match="after with_space"), tb.Bandit.edit(path) as old:
            old.with_space(tb.Box([0], [5])), change(old)
    assert path.read_bytes() == content
    saved = tb.Bandit.load(path)
    assert (repr(saved.space), saved.history().reward.tolist()) == (repr(tb.Box([0], [4])), [7])
