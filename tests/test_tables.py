import re
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchbandit.spaces.columns import encode_columns
from torchbandit.tables import read_measurements

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

TEXT = """entry,base name,conc,yield
1,KOAc,0.1,5.5
2,CsF,0.1,70
3,KOAc,0.25,-1.5
4,KOAc,0.1,6.5
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, reward="yield", features=None):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_measurements(path, reward, features)

    return read_text


@pytest.fixture
def grid():
    frame = pd.DataFrame(product([20, 40, 60, 80], ["a", "b", "c"]), columns=["heat", "base"])
    return frame.assign(y=noise(12))


def noise(size):
    return np.random.default_rng(size).normal(size=size)


def features_of(frame):
    return list(read_measurements(frame, "y").arms)


VARIANTS = {
    "as it is": TEXT,
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", "|"),
    "spaces": TEXT.replace(" ", "_").replace(",", "   "),
    "spaces around cells": TEXT.replace(",", " , "),
    "decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', TEXT),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', TEXT),
    "letter case": TEXT.replace("yield", " YIELD "),
    "byte-order mark": "\ufeff" + TEXT,
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "empty rows": "\n" + TEXT.replace("\n2", "\n\n  \n,,,\n2") + ",,,\n",
    "title": "Screen 3; yield, as measured\n\n" + TEXT,
    "padded title": "Screen 3,,,\nMeasured,yield,,\n,,,\n" + TEXT,
    "group names": "Run,Conditions,Conditions,Result\n" + TEXT,
    "trailing separator": TEXT.replace("\n", ",\n"),
    "index from pandas": TEXT.replace("entry", ""),
    "minus sign": TEXT.replace("-", "\u2212"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_ordinary_variants_read_alike(read, text):
    table = read(text)
    assert table.arms.values.tolist() == [["KOAc", 0.1], ["CsF", 0.1], ["KOAc", 0.25]]
    assert table.arm_of_row.tolist() == [0, 1, 2, 0]
    assert table.rewards.tolist() == [5.5, 70, -1.5, 6.5]


@pytest.mark.parametrize("reward", [4, "4"])
@pytest.mark.parametrize("variant", ["as it is", "decimal commas", "spaces"])
@pytest.mark.parametrize("title", ["", "Screen\n"])
def test_no_header(read, reward, variant, title):
    table = read(title + VARIANTS[variant].split("\n", 1)[1], reward)
    assert (list(table.arms), table.reward) == (["2", "3"], "4")
    assert table.rewards.tolist() == [5.5, 70, -1.5, 6.5]


def test_a_bad_cell_does_not_make_a_header(read):
    with pytest.raises(ValueError, match="'2', line 1: 'n/a'"):
        read("1,n/a,5.5\n2,0.1,6.5\n2,0.2,7.5\n", reward=3)


def test_spellings_of_numbers(read):
    assert read("x,yield\na,+5\nb,1.\nc,.5\nd,1E+2\ne,NaN\n").rewards.tolist() == [5, 1, 0.5, 100]


def test_true_and_false_as_rewards(read):
    assert read("x,yield\na,TRUE\nb,False\na,\nb,true\n").rewards.tolist() == [1, 0, 1]


def test_long_files_keep_their_cells_and_line_numbers(read):
    frame = pd.DataFrame({"x": np.arange(9000) % 7, "yield": noise(9000)})
    text = frame.to_csv()
    table = read(text)
    np.testing.assert_array_equal(table.rewards, frame["yield"])
    np.testing.assert_array_equal(table.arms["x"][table.arm_of_row], frame["x"])
    with pytest.raises(ValueError, match="'x', line 9002: 'n/a'"):
        read(text + "9000,n/a,1\n")


def test_description(read):
    assert read("Screen\n" + TEXT + "5,CsF,,\n").describe().splitlines() == [
        "4 measurements of 3 arms; rows skipped for having no reward: 1.",
        "Reward: yield, from -1.5 to 70",
        "Features:",
        "  base name: category, 2 levels ('KOAc', 'CsF')",
        "  conc: number, 2 levels from 0.1 to 0.25",
        "Left out:",
        "  entry: a row id or counter, by its name",
        "The table starts at line 2; the text above it was skipped.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("0.25", "n/a"), "'conc', line 4: 'n/a'"),
        (TEXT.replace("0.25", "12 mg"), "'conc', line 4: '12 mg'"),
        (TEXT.replace("0.25", ""), "'conc', line 4: .* missing"),
        (TEXT.replace("CsF", ""), "'base name', line 3: .* missing"),
        (TEXT.replace("70", "n/a"), "'yield', line 3: 'n/a'"),
        (TEXT.replace("70", "inf"), "'yield', line 3: .* infinite"),
        ("Title\n\n" + TEXT.replace("CsF", '"Cs\nF"').replace("0.25", "?"), r"line 7: '\?'"),
        (TEXT.replace("70", '"1,200"'), "line 3: '1,200'"),
        (VARIANTS["decimal commas"].replace("70", "1.200"), "line 3: '1.200' .* 1200,5"),
        ("x;yield\n1;1,200\n2;3,400\n", "line 2: '1,200'"),
        (TEXT.replace("0.25", "0,25"), "Line 4 has 5 cells"),
        (TEXT.replace("CsF,", ""), "Line 3 has 3 cells"),
        (TEXT.replace("CsF", '"CsF'), "Line 3 .* quotes"),
        (TEXT.replace("yield", "yeild"), r"\['entry', 'base name', 'conc', 'yeild'\]. Did you"),
        (TEXT.split("\n", 1)[1], r"\['1', '2', '3', '4'\]. There is no header"),
        (TEXT.replace("conc", "yield"), "More than one column is named 'yield'"),
        ("Yield,YIELD\n1,2\n", "could mean any"),
        ("0,1,2\n5,6,7\n", "header or a measurement"),
        ("id,yield\n1,5\n2,6\n", "no features .* 'id' is a row id"),
        ("yield\n5\n6\n", "no features"),
        ("x,yield\n", "no measurements"),
        ("\n", "is empty"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
)
def test_errors_name_their_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_given_features_are_used_and_other_columns_are_not_read(read):
    table = read(TEXT.replace("0.25", "n/a"), features=["Base_Name", "entry"])
    assert list(table.arms) == ["base name", "entry"]
    assert list(table.left_out) == ["conc"]
    assert read(TEXT, features="conc").arm_of_row.tolist() == [0, 0, 1, 0]
    with pytest.raises(ValueError, match="both the reward and a feature"):
        read(TEXT, features=["yield"])
    with pytest.raises(ValueError, match=r"No column 'heat'\. The columns are"):
        read(TEXT, features=["heat"])


IDS = {
    "consecutive": ("k", np.arange(101, 125)),
    "shuffled": ("k", np.random.default_rng(0).permutation(24)),
    "as floats": ("k", np.arange(24.0)),
    "text": ("well", [f"W{i}" for i in range(24)]),
    "time": ("when", pd.date_range("2024-01-01", periods=24)),
    "with gaps": ("Sample ID", np.arange(24) ** 2),
    "two files joined": ("Unnamed: 0", np.arange(24) % 12),
    "replicate number": ("replicate", np.arange(24) // 12),
}


@pytest.mark.parametrize(("name", "values"), IDS.values(), ids=IDS)
def test_row_ids_are_left_out(grid, name, values):
    frame = pd.concat([grid, grid]).assign(**{name: values})
    before = frame.copy()
    table = read_measurements(frame, "y")
    assert list(table.arms) == ["heat", "base"]
    assert table.arm_of_row.tolist() == 2 * list(range(12))
    assert f"{name}: a row id" in table.describe()
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("x", [np.arange(1, 13), list("abcdefghijkl")])
@pytest.mark.parametrize("extra", [{}, {"Unnamed: 0": np.arange(12)}, {"site": "lab"}])
def test_the_only_feature_is_not_an_id(x, extra):
    assert features_of(pd.DataFrame({**extra, "x": x, "y": noise(12)})) == ["x"]


def test_a_second_outcome_beside_a_full_grid_is_left_out(grid):
    grid.insert(0, "seconds", noise(13)[1:])
    assert features_of(grid) == ["heat", "base"]
    assert features_of(grid[["y", "heat", "base", "seconds"]]) == ["heat", "base"]
    grid.loc[5, "base"] = None
    with pytest.raises(ValueError, match="'base', row 5"):
        features_of(grid[["heat", "base", "y", "seconds"]])


def test_continuous_settings_are_kept_and_pointed_out(grid):
    search = grid.sample(40, replace=True, random_state=0)
    search.insert(0, "rate", noise(40))
    table = read_measurements(search, "y")
    assert list(table.arms) == ["rate", "heat", "base"]
    assert "differ in most rows: rate" in table.describe()
    assert features_of(pd.DataFrame(noise(30).reshape(10, 3), columns=list("yab"))) == ["a", "b"]


def test_columns_with_two_readings_are_refused(grid):
    uneven = pd.concat([grid, grid[:5]])
    frames = [
        uneven.assign(z=noise(17)),
        uneven.assign(z=np.arange(17) ** 2)[["z", "heat", "y"]],
        pd.concat([grid, grid]).assign(z=noise(24))[["heat", "base", "z", "y"]],
        pd.DataFrame({"z": np.arange(12), "seconds": noise(12), "y": noise(12)}),
        grid.assign(z=np.arange(12) % 5 == 0),
        grid.assign(z_id=np.arange(12) % 2)[["z_id", "heat", "y"]],
    ]
    for frame in frames:
        with pytest.raises(ValueError, match=r"Cannot tell .* column 'z"):
            read_measurements(frame, "y")


def test_frames_keep_declared_categories_and_take_bool_rewards():
    frame = pd.DataFrame({0: pd.Categorical([2, 1, 2, 1]), 1: [True, False, None, True]})
    table = read_measurements(frame.astype({1: "boolean"}), 1)
    assert (table.rewards.tolist(), table.skipped) == ([1, 0, 1], 1)
    assert encode_columns(table.arms).categorical == [True]


@pytest.mark.skipif(not DATA.is_dir(), reason="the published data sets are absent")
@pytest.mark.parametrize("resaved", [False, True])
@pytest.mark.parametrize(
    ("name", "reward", "columns", "arms", "pick", "best"),
    [
        ("Crossed barrel_dataset.csv", "toughness", 4, 600, np.max, 46.7114),
        ("edbo_direct_arylation.csv", "yield", 5, 1728, np.max, 100),
        ("Perovskite_dataset.csv", "instability index", 3, 94, np.min, 27122),
        ("lda.csv", 4, 3, 288, np.min, 1266.167),
    ],
)
def test_published_data(read, resaved, name, reward, columns, arms, pick, best):
    text = (DATA / name).read_bytes()
    if resaved:
        text = b"Results\r\n\r\n" + text.removeprefix(b"\xef\xbb\xbf").replace(b",", b";")
        text = re.sub(rb"(?<=\d)\.(?=\d)", b",", text)
    table = read(text, reward)
    means = np.bincount(table.arm_of_row, table.rewards) / np.bincount(table.arm_of_row)
    assert table.arms.shape == (arms, columns)
    assert pick(means) == pytest.approx(best, rel=1e-6)
    logarithmic = [False, True, True] if name == "lda.csv" else [False] * columns
    assert encode_columns(table.arms).logarithmic == logarithmic


def test_a_column_may_be_named_by_a_numpy_number():
    frame = pd.DataFrame([[0.5, 7.0, 1.0], [1.5, 8.0, 2.0]])
    assert list(read_measurements(frame, frame.columns[2], np.int64(0)).arms) == ["0"]
