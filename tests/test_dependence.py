import datetime

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import assert_close, grid_data, squared

import jboost

SETTINGS = {"n_estimators": 8, "learning_rate": 0.5, "max_depth": 4}
MATRIX, Y = grid_data()
FRAME = pd.DataFrame(
    {
        "size": MATRIX[:, 0],
        "day": pd.Timestamp("2024-01-01") + MATRIX[:, 1] * pd.Timedelta("1D"),
        "kind": np.array([*"abcdefghijkl", None])[np.nan_to_num(MATRIX[:, 2], nan=12).astype(int)],
        "wait": MATRIX[:, 3] * pd.Timedelta("1h"),
        "noise": np.random.default_rng(0).normal(size=1000),
    }
)


@pytest.fixture(scope="module")
def model():
    return jboost.train(squared, (FRAME.assign(noise=MATRIX[:, 4]), Y), **SETTINGS)  # with the bins of other tests


@pytest.fixture(scope="module")
def matrix_model():
    return jboost.train(squared, (MATRIX, Y), **SETTINGS)


def set_by_hand(model, X, feature, grid):
    return np.stack([model.predict(np.where(np.arange(X.shape[1]) == feature, point, X)) for point in grid], axis=1)


@pytest.mark.parametrize(("feature", "kind"), [("size", "f"), ("day", "M"), ("kind", "O"), ("wait", "m")])
def test_curves_are_predictions_with_the_column_set_to_each_value_and_to_a_gap(model, feature, kind):
    result = model.partial_dependence(FRAME, feature)
    assert (result.feature, result.grid.dtype.kind) == (feature, kind)
    np.testing.assert_array_equal(result.grid[:-1], np.sort(FRAME[feature].dropna().unique()))
    assert pd.isna(result.grid[-1])
    expected = np.stack([model.predict(FRAME.assign(**{feature: np.full(1000, point)})) for point in result.grid], axis=1)
    np.testing.assert_array_equal(result.individual, expected)
    np.testing.assert_allclose(result.average, expected.mean(axis=0, dtype=float))
    assert np.ptp(result.average) > 0.01


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas, lambda frame: frame.iloc[:, ::-1], np.asarray])
@pytest.mark.parametrize("feature", ["day", 2, -2])
def test_every_kind_of_table_gives_the_same(model, convert, feature):
    result, expected = (model.partial_dependence(X, feature) for X in (convert(FRAME), FRAME))
    assert result.feature == expected.feature
    np.testing.assert_array_equal(result.grid, expected.grid, strict=True)
    np.testing.assert_array_equal(result.individual, expected.individual)


def test_a_default_grid_has_the_columns_values_without_outliers_or_the_commonest_categories(model):
    grid = model.partial_dependence(FRAME.assign(noise=[1e9, -np.inf, *FRAME["noise"][2:]]), "noise", grid=9).grid
    assert len(grid) == 9 and np.isin(grid, FRAME["noise"]).all() and (np.diff(grid) > 0).all()
    assert grid[0] < -2 and grid[-1] > 2
    assert model.partial_dependence(FRAME.assign(kind=[*"kkcb"] * 249 + [*"cccc"]), "kind", grid=2).grid.tolist() == ["c", "k"]
    assert model.partial_dependence(FRAME[:1].assign(kind="a"), "kind").individual.shape == (1, 12)


@pytest.mark.parametrize(
    ("feature", "grid", "places"),
    [
        ("size", [3, None, 1], [3, 12, 1]),
        ("kind", ["l", "a", None], [11, 0, 12]),
        ("day", ["2024-01-03", None], [2, 12]),
        ("day", [datetime.date(2024, 1, 5)], [4]),
        ("day", pd.date_range("2024-01-02", periods=2), [1, 2]),
        ("wait", np.array([7], "timedelta64[h]"), [7]),
    ],
)
def test_a_given_grid_keeps_its_order(model, feature, grid, places):
    result, whole = model.partial_dependence(FRAME, feature, grid=grid), model.partial_dependence(FRAME, feature)
    np.testing.assert_array_equal(result.grid, whole.grid[places])
    np.testing.assert_array_equal(result.individual, whole.individual[:, places])


@pytest.mark.parametrize("convert", [np.copy, jnp.asarray, scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_matrices_of_every_kind_are_left_as_they_were(matrix_model, convert):
    dense = np.where(np.random.default_rng(0).random(MATRIX.shape) < 0.1, MATRIX, 0)
    X = convert(dense)
    result = matrix_model.partial_dependence(X, 0)
    np.testing.assert_array_equal(result.grid, [*range(12), np.nan])
    np.testing.assert_array_equal(result.individual, set_by_hand(matrix_model, dense, 0, result.grid))
    np.testing.assert_array_equal(X.toarray() if scipy.sparse.issparse(X) else X, dense)


def test_a_grid_is_not_rounded_to_the_type_of_the_data(matrix_model):
    X, grid = np.nan_to_num(MATRIX).astype(np.int8), [2.5 - 1e-6, 2.5]
    result = matrix_model.partial_dependence(X, 0, grid=grid)
    np.testing.assert_array_equal(result.individual, set_by_hand(matrix_model, X.astype(float), 0, grid))
    assert result.average[0] != result.average[1]


def test_the_number_for_a_gap_is_no_value_of_the_grid(matrix_model):
    X = np.nan_to_num(MATRIX, nan=-999)
    result = jboost.train(squared, jboost.Dataset(X, Y, missing=-999), **SETTINGS).partial_dependence(X, 1)
    expected = matrix_model.partial_dependence(MATRIX, 1)
    assert_close((result.grid, result.individual), (expected.grid, expected.individual))


def test_offsets_and_links_of_any_shape():
    loss = jboost.objective(squared, link=lambda score: {"mean": score, "ends": score + jnp.array([-1, 1])})
    model = jboost.train(loss, jboost.Dataset(MATRIX, Y, offset=Y / 2), **SETTINGS)
    result = model.partial_dependence(MATRIX, 0, grid=[1, 5, 7], offset=Y / 2)
    assert (result.individual["ends"].shape, result.average["ends"].shape) == ((1000, 3, 2), (3, 2))
    expected = model.predict(np.where(np.arange(5) == 0, np.float32(5), MATRIX), offset=Y / 2)
    assert_close({name: curves[:, 1] for name, curves in result.individual.items()}, expected)
    with pytest.raises(ValueError, match="trained with an offset"):
        model.partial_dependence(MATRIX, 0)


@pytest.mark.parametrize(
    ("feature", "grid", "message"),
    [
        ("sise", None, "Did you mean 'size'"),
        (5, None, "from 0 to 4"),
        (("size", "day"), None, "Pass one name"),
        ("kind", ["a", "z"], "'z', a category that the model has not seen"),
        ("size", ["a"], "the feature is numeric"),
        ("size", [], "one or more values"),
        ("size", 0, "a count from 1"),
    ],
)
def test_errors_name_the_cause(model, feature, grid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.partial_dependence(FRAME, feature, grid=grid)


def test_no_rows_are_refused(model):
    with pytest.raises(ValueError, match="no rows"):
        model.partial_dependence(FRAME[:0], "size")
