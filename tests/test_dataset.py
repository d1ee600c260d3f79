"""A `Dataset` detects changed and misaligned inputs, and its copies keep what they should."""

import jax
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from helpers import assert_same_trees, grid_data, squared

import jboost
from jboost.data import checksum
from jboost.data.table import Table, learn_features

X, Y = grid_data()
FRAME = pd.DataFrame(X, columns=list("abcde"))


def fit(data, loss=squared):
    return jboost.train(loss, data, n_estimators=3)


def swap_rows(array):
    array[[0, 999]] = array[[999, 0]]


IN_PLACE_CHANGES = {
    "one value": (X.copy, lambda array: array.__setitem__((500, 2), 99)),
    "swapped rows": (X.copy, swap_rows),
    "fortran order": (lambda: np.asfortranarray(X), swap_rows),
    "strided": (lambda: X.repeat(2, axis=1)[:, ::2], swap_rows),
    "negated": (X.copy, lambda array: np.negative(array, out=array)),
    "list": (X.tolist, list.reverse),
    "sparse": (lambda: scipy.sparse.csr_array(np.where(X > 10, X, 0)), lambda matrix: matrix.data.fill(2)),
    "nearly dense": (lambda: scipy.sparse.csc_array(X), lambda matrix: matrix.data.fill(2)),
    "pandas column": (FRAME.copy, lambda frame: frame.__setitem__("a", frame["b"])),
    "pandas cell": (FRAME.copy, lambda frame: frame.iloc.__setitem__((0, 0), 99)),
    "pandas new column": (FRAME.copy, lambda frame: frame.insert(0, "f", 1)),
    "pandas new category": (lambda: FRAME.assign(e=["x", None] * 500), lambda frame: frame.fillna({"e": "y"}, inplace=True)),
    "polars cell": (lambda: pl.DataFrame(X), lambda frame: frame.__setitem__((0, 0), 99)),
}


@pytest.mark.parametrize(("make_features", "change"), IN_PLACE_CHANGES.values(), ids=IN_PLACE_CHANGES)
def test_features_changed_after_binning_raise_an_error(make_features, change):
    features = make_features()
    data = jboost.Dataset(features, Y)
    data.binned()
    data.check_unchanged()
    change(features)
    for run in (
        fit,
        lambda data: fit(data.replace(y=-Y)),
        lambda data: jboost.cv(squared, data),
        lambda data: jboost.init(squared, data),
    ):
        with pytest.raises(ValueError, match="X was changed in place"):
            run(data)


def test_the_checksum_covers_every_block_with_any_thread_count():
    array = np.zeros((300_000, 5))
    recorded = checksum.compute_checksum([array], 2)
    assert checksum.compute_checksum([array], 1) == recorded
    array[-1, -1] = 1
    assert checksum.compute_checksum([array], 2) != recorded


def test_large_matrices_are_scanned_and_sampled_in_blocks():
    matrix = np.arange(5_000_000, dtype=np.float32).reshape(-1, 5)
    matrix[[0, -1], [1, 3]] = np.nan
    features = learn_features(Table(matrix), None, None)
    assert features.has_missing(2).tolist() == [False, True, False, True, False]
    rows = np.arange(0, len(matrix), 7)
    np.testing.assert_array_equal(features.take(rows, 2).matrix, matrix[rows])


def test_a_dataframe_reordered_in_place_before_binning_raises_an_error():
    frame = FRAME.copy()
    data = jboost.Dataset(frame, Y)
    frame.index = frame.index[::-1]
    with pytest.raises(ValueError, match="X was changed in place"):
        fit(data)


def test_labels_and_weights_changed_in_place_give_the_model_of_the_new_values():
    y = Y.copy()
    weights = np.ones(1000)
    data = jboost.Dataset(X, y, sample_weight=weights)
    fit(data)
    y *= 2
    weights[X[:, 0] % 2 == 0] = 0
    assert_same_trees(fit(data), fit(jboost.Dataset(X, y, sample_weight=weights)))


SHUFFLED = pd.Series(np.arange(1000.0)).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"y": SHUFFLED}, "y"),
        ({"y": SHUFFLED.to_frame()}, "y"),
        ({"y": (Y, SHUFFLED)}, r"y\[1\]"),
        ({"sample_weight": SHUFFLED}, "sample_weight"),
        ({"offset": SHUFFLED}, "offset"),
        ({"extras": {"cost": SHUFFLED}}, r"extras\['cost'\]"),
    ],
)
def test_reordered_index_labels_raise_an_error(arguments, name):
    message = rf"{name} has the same index labels as X.*\.loc\[X.index\].*to_numpy"
    with pytest.raises(ValueError, match=message):
        jboost.Dataset(FRAME, **{"y": Y} | arguments)
    with pytest.raises(ValueError, match=message):
        jboost.Dataset(FRAME, Y).replace(**arguments)


def test_a_reordered_offset_raises_an_error_at_prediction():
    with pytest.raises(ValueError, match="offset has the same index labels as X"):
        fit((FRAME, Y)).predict(FRAME, offset=SHUFFLED)


def test_indexes_are_compared_with_the_first_argument_that_has_one():
    with pytest.raises(ValueError, match="group has the same index labels as y"):
        jboost.Dataset(X, pd.Series(Y), group=SHUFFLED)


@pytest.mark.parametrize(
    "index",
    [
        SHUFFLED.index + 1,
        SHUFFLED.index.astype(str),
        pd.MultiIndex.from_arrays([range(1000)] * 2),
        pd.date_range("2020", periods=1000),
    ],
)
def test_unrelated_indexes_go_by_position(index):
    np.testing.assert_array_equal(jboost.Dataset(FRAME, pd.Series(Y, index)).y, Y)


def test_replace_takes_offsets_and_extras():
    def shifted(pred, y, shift):
        return squared(pred + shift, y)

    changes = {"offset": Y / 2, "extras": {"shift": Y / 4}}
    data = jboost.Dataset(X, Y, extras={"shift": Y})
    assert data.replace(**changes).binned() is data.binned()
    assert_same_trees(fit(data.replace(**changes), shifted), fit(jboost.Dataset(X, Y, **changes), shifted))
    assert data.replace(**changes).replace(offset=None).offset is None
    assert jax.grad(lambda offset: data.replace(offset=offset).offset.sum())(1.0) == 1000
    with pytest.raises(ValueError, match="offset has 999 rows"):
        data.replace(offset=Y[1:])


@pytest.mark.parametrize("rows", [slice(50), np.arange(50), list(range(50)), np.arange(1000) < 50])
def test_take_keeps_the_cuts_of_all_rows(rows):
    data = jboost.Dataset(pd.DataFrame({"y": Y, "id": np.arange(1000).astype(str)}), Y)
    assert len(data.take(rows).cuts().edges[0]) == 50
    part = data.take(rows, keeps_cuts=True)
    for max_bin in (256, 64):
        np.testing.assert_array_equal(part.cuts(max_bin).edges[0], data.cuts(max_bin).edges[0])
    assert part.schema == data.schema
    np.testing.assert_array_equal(part.binned().store.columns[:, :50], data.binned().store.columns[:, :50])
    part.check_unchanged()


@pytest.mark.parametrize("max_bin", [0, 1, -3, 2.5])
def test_an_invalid_max_bin_raises_an_error(max_bin):
    with pytest.raises(ValueError, match=f"max_bin is {max_bin}"):
        jboost.Dataset(X, Y).cuts(max_bin)


def test_a_wide_pandas_row_is_not_read_column_by_column(monkeypatch):
    row = pd.DataFrame(np.arange(10_000.0)[None]).astype({1: "int8", 2: "float32", 3: "Int64"})
    schema = learn_features(Table(row), None, None).schema
    selected = []
    get_column = nw.DataFrame.get_column
    monkeypatch.setattr(nw.DataFrame, "get_column", lambda frame, name: selected.append(name) or get_column(frame, name))
    features = Table(row.iloc[:, ::-1]).read_as(schema)
    np.testing.assert_array_equal(np.concatenate(features.columns), np.arange(10_000))
    assert selected == [3]
