import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import torchbandit as tb
from torchbandit.spaces import columns as module
from torchbandit.spaces.columns import MAX_LEVELS, describe_column, encode_columns, is_log_spaced


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "rate": [0.001, 0.01, 0.1],
            "solvent": ["water", "THF", " water "],
            "stirred": [True, False, False],
            "lot": pd.Categorical([7, 3, 7], categories=[3, 5, 7]),
            "heat": [20, 40, 60],
        }
    )


def test_numbers_stay_and_labels_become_one_hot(frame):
    columns = encode_columns(frame)
    assert columns.values.dtype == np.float64
    assert columns.values.tolist() == [
        [0.001, 1, 0, 1, 0, 0, 1, 20],
        [0.01, 0, 1, 0, 1, 1, 0, 40],
        [0.1, 1, 0, 0, 1, 0, 1, 60],
    ]
    assert columns.names == list(frame)
    assert columns.groups == [0, 1, 1, 2, 2, 3, 3, 4]
    assert columns.categorical == [False, True, True, True, False]


def test_new_rows_are_encoded_like_the_old(frame):
    columns = encode_columns(frame)
    new = frame.iloc[[2, 1], ::-1].assign(lot=[7.0, 3.0], note="extra")
    np.testing.assert_array_equal(columns.encode(new), columns.values[[2, 1]])
    assert columns.encode(frame.iloc[:0]).shape == (0, 8)
    with pytest.raises(ValueError, match=r"'solvent', row 0: 'DMF' .*\['water', 'THF'\]"):
        columns.encode(frame.assign(solvent="DMF"))
    with pytest.raises(ValueError, match=r"\['heat'\] are missing"):
        tb.Arms(frame).read(frame.drop(columns="heat"))
    with pytest.raises(ValueError, match="'heat', row 0: 'hot'"):
        columns.encode(frame.assign(heat="hot"))


@pytest.mark.parametrize(
    "cells",
    [
        [1.0, np.nan, 2.0],
        [1.0, -np.inf, 2.0],
        ["1", "n/a", "2"],
        [1, "12 mg", 2],
        pd.array([1, None, 2], dtype="Int64"),
        pd.array([1.5, None, 2], dtype="float64[pyarrow]"),
    ],
)
def test_a_bad_cell_is_named(cells):
    with pytest.raises(ValueError, match="'dose', row second"):
        encode_columns(pd.DataFrame({"dose": cells}, index=["first", "second", "third"]))


@pytest.mark.parametrize(
    "cells", [["5 mg", "1 g"], ["5mg", "10mg"], ["5%", "10%"], ["$4", "$5"], ["n/a", "-", "?", "3"]]
)
def test_quantities_never_become_categories(cells):
    with pytest.raises(ValueError, match="not a plain number"):
        encode_columns(pd.DataFrame({"dose": cells}))


@pytest.mark.parametrize(
    "cells", [["4a", "4b"], ["L1", "L2"], ["1-butanol", "2-propanol"], ["None", "NA", "THF"]]
)
def test_labels_that_resemble_numbers_or_gaps_are_categories(cells):
    assert encode_columns(pd.DataFrame({"x": cells})).levels == [cells]


@pytest.mark.parametrize(
    "cells",
    [
        ["a", None, "b", " "],
        pd.array([True, None, False, None], dtype="boolean"),
        pd.Categorical(["a", None, "b", None]),
    ],
)
def test_a_blank_label_is_a_level(cells):
    frame = pd.DataFrame({"x": cells})
    columns = encode_columns(frame)
    assert columns.values.tolist() == [[1, 0, 0], [0, 0, 1], [0, 1, 0], [0, 0, 1]]
    assert columns.encode(frame[1:2]).tolist() == [[0, 0, 1]]


def test_numbers_held_as_text_or_objects_are_read_exactly():
    numbers = np.random.default_rng(0).lognormal(0, 30, 200)
    frame = pd.DataFrame({"text": map(repr, numbers.tolist()), "objects": numbers.astype(object)})
    np.testing.assert_array_equal(encode_columns(frame).values, np.c_[numbers, numbers])


def test_labels_that_differ_in_case_stay_apart_and_are_pointed_out():
    columns = encode_columns(pd.DataFrame({"x": ["CO", "Co", "caf\u00e9", "cafe\u0301"]}))
    assert columns.levels == [["CO", "Co", "caf\u00e9"]]
    assert "'CO' and 'Co' look alike" in describe_column("x", columns.levels[0])


def test_limit_on_levels():
    frame = pd.DataFrame({"name": [f"n{i}" for i in range(MAX_LEVELS + 1)]})
    assert encode_columns(frame[:-1]).values.shape == (MAX_LEVELS, MAX_LEVELS)
    with pytest.raises(ValueError, match=f"'name' has {MAX_LEVELS + 1} .* limit is {MAX_LEVELS}"):
        encode_columns(frame)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"x": []}), "need a row"),
        (pd.DataFrame({"x": [[1], [2]]}), "'x' must hold one value a cell"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "More than one column is named 'x'"),
        (pd.DataFrame({"day": pd.to_datetime(["2024-01-02"])}), "'day' has type datetime"),
    ],
)
def test_unusable_frames(frame, message):
    with pytest.raises(ValueError, match=message):
        encode_columns(frame)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([16, 1, 4, 4, 64], True),
        ([32, 64, 128, 256], True),
        ([1e-4, 3e-4, 1e-3, 3e-3, 1e-2], True),
        ([1, 2, 5, 10, 20, 50], True),
        (10 ** np.random.default_rng(0).uniform(-5, 0, 100), True),
        (np.random.default_rng(0).uniform(0, 1, 100), False),
        (np.arange(1, 1001), False),
        ([*range(1, 11), 1000], False),
        ([0, 1, 10, 100], False),
        ([-1, -10, -100], False),
        ([1, 1000], False),
        ([1, 10, 100, np.nan], False),
    ],
)
def test_log_spacing(values, expected):
    assert is_log_spaced(np.array(values)) is expected


def test_log_spacing_does_not_import_pandas():
    code = f"import sys; from {module.__name__} import is_log_spaced; is_log_spaced([1, 10, 100]); "
    assert (
        subprocess.check_output(
            [sys.executable, "-c", code + "print('pandas' in sys.modules)"]
        ).strip()
        == b"False"
    )
