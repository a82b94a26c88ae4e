"""No single flipped bit of a saved file is read as a result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchbandit as tb
from benchmarks import flips
from torchbandit.storage import array_files


@pytest.mark.parametrize("name", flips.FILES)
def test_a_flip_in_any_byte_is_noticed(name, tmp_path):
    report = flips.run(name, tmp_path, bits_a_byte=1)
    assert report.flips > 200
    assert report.silent == 0


def test_a_shard_is_still_plain_parquet(tmp_path):
    run = tb.simulate(tb.envs.Bernoulli([0.2, 0.5]), tb.Random(), 2, 3, out=tmp_path)
    table = pd.read_parquet(tmp_path / "shards")
    assert table.reward.tolist() == run.rewards.flatten().tolist()


def test_a_shard_under_another_ones_name_is_refused(tmp_path):
    tb.simulate(tb.envs.Bernoulli([0.2, 0.5]), tb.Random(), 4, 3, shard_size=2, out=tmp_path)
    first, second = sorted(Path(tmp_path).rglob("0*.parquet"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=f"{second.name} is damaged"):
        tb.load_study(tmp_path)


def test_long_texts_stay_out_of_the_header(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "LONGEST_IN_HEADER", 1000)
    names = [f"é {place} {'x' * 100}" for place in range(50)]
    bandit = tb.Bandit(tb.Arms(names))
    bandit.observe(names[-1:], [1.0])
    bandit.save(tmp_path / "bandit")
    assert "settings" not in array_files.read_header(tmp_path / "bandit")
    loaded = tb.Bandit.load(tmp_path / "bandit")
    assert loaded.space.labels == names
    assert np.array_equal(loaded.history().arm, [49])
