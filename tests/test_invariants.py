"""Seeded property tests: a prediction depends on the values of a row, and on nothing else."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jboost.objectives import absolute_error, squared_error

import jboost

ROW_COUNT = 1000
NAMES = list("abcde")
COLUMN_GENERATORS = {
    "continuous": lambda rng: rng.normal(size=ROW_COUNT),
    "tenths": lambda rng: rng.integers(0, 10, ROW_COUNT) / 10,
    "prices": lambda rng: rng.lognormal(3, 1, ROW_COUNT).round(2),
    "narrow": lambda rng: rng.normal(1000, 0.5, ROW_COUNT),
    "mostly zero": lambda rng: rng.normal(size=ROW_COUNT).round(1) * (rng.random(ROW_COUNT) < 0.1),
    "infinite": lambda rng: rng.choice([-np.inf, -0.3, 0.7, np.inf], ROW_COUNT),
}
SEEDS = st.integers(0, 2**32 - 1)
PARAMS = st.fixed_dictionaries(
    {
        "n_estimators": st.integers(1, 8),
        "learning_rate": st.floats(0.1, 1),
        "max_depth": st.integers(1, 6),
        "reg_lambda": st.floats(0, 5),
    }
)


@st.composite
def draw_matrices(draw):
    """Training features, labels, and new features from the same distributions."""
    rng = np.random.default_rng(draw(SEEDS))
    kinds = draw(st.lists(st.sampled_from(list(COLUMN_GENERATORS)), min_size=5, max_size=5))
    X, X_new = (np.column_stack([COLUMN_GENERATORS[kind](rng) for kind in kinds]) for _ in range(2))
    y = np.sin(7 * X.argsort(axis=0).argsort(axis=0) / ROW_COUNT).sum(axis=1)
    for matrix in (X, X_new):
        matrix[rng.random(X.shape) < 0.05] = np.nan
    return X, y, X_new


def make_mixed_columns(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 8, (4, ROW_COUNT))
    columns = {
        "price": COLUMN_GENERATORS["prices"](rng).tolist(),
        "count": codes[0].tolist(),
        "town": [f"town {code}" for code in codes[1]],
        "day": (np.datetime64("2024-01-01", "us") + codes[2] * np.timedelta64(1, "D")).tolist(),
        "id": [2**60 + int(code) for code in codes[3]],
    }
    y = (codes % 3).sum(axis=0) + np.log(columns["price"])
    return {name: [None if rng.random() < 0.05 else value for value in values] for name, values in columns.items()}, y


FRAME_FACTORIES = [
    pl.DataFrame,
    pa.table,
    lambda columns: pd.DataFrame(columns, dtype=object),
    lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    lambda columns: pa.table(pl.DataFrame(columns).cast({"town": pl.Categorical, "day": pl.Date, "price": pl.Float32})),
]


@settings(max_examples=20)
@given(draw_matrices(), PARAMS, st.sampled_from([np.float32, np.float64]))
def test_predictions_do_not_depend_on_float_width(matrices, params, training_dtype):
    X, y, X_new = matrices
    model = jboost.train(squared_error, (X.astype(training_dtype), y), **params)
    for rows in (X, X_new):
        np.testing.assert_array_equal(model.predict(rows.astype(np.float32)), model.predict(rows))
        np.testing.assert_array_equal(model.predict(jax.numpy.asarray(rows)), model.predict(rows))


@settings(max_examples=10)
@given(draw_matrices(), PARAMS)
def test_predictions_do_not_depend_on_the_container_of_a_matrix(matrices, params):
    X, y, X_new = matrices
    model = jboost.train(squared_error, (X, y), **params)
    expected = model.predict(X_new)
    for convert in (np.asfortranarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, scipy.sparse.csr_array):
        np.testing.assert_array_equal(model.predict(convert(X_new)), expected)
        np.testing.assert_array_equal(jboost.train(squared_error, (convert(X), y), **params).predict(X_new), expected)


@settings(max_examples=10)
@given(SEEDS, PARAMS, st.sampled_from(FRAME_FACTORIES), st.permutations(range(5)))
def test_predictions_do_not_depend_on_dataframe_type_or_column_order(seed, params, make_training_frame, order):
    columns, y = make_mixed_columns(seed)
    model = jboost.train(squared_error, (make_training_frame(columns), y), **params)
    expected = model.predict(make_training_frame(columns))
    assert expected.std() > 0
    reordered = dict(list(columns.items())[index] for index in order)
    for make_frame in FRAME_FACTORIES:
        np.testing.assert_array_equal(model.predict(make_frame(reordered)), expected)


@settings(max_examples=10)
@given(draw_matrices(), PARAMS, st.sampled_from([1, 2, 7, 100]))
def test_predictions_do_not_depend_on_batch_size(matrices, params, batch_size):
    X, y, X_new = matrices
    model = jboost.train(squared_error, (pd.DataFrame(X, columns=NAMES), y), **params)
    expected = model.predict(np.tile(X_new, (5, 1)))[:200]  # large enough for the traversal plan
    for rows in (X_new[:200], pd.DataFrame(X_new[:200], columns=NAMES)):
        batches = [model.predict(rows[start : start + batch_size]) for start in range(0, 200, batch_size)]
        np.testing.assert_array_equal(np.concatenate(batches), expected)


@settings(max_examples=20)
@given(
    draw_matrices(),
    PARAMS,
    st.sampled_from([(squared_error, "hist"), (squared_error, "approx"), (squared_error, "exact"), (absolute_error, "hist")]),
)
def test_predict_reproduces_the_last_training_loss(matrices, params, method):
    X, y, _ = matrices
    loss, tree_method = method
    weights = np.arange(ROW_COUNT) % 3
    model = jboost.train(loss, jboost.Dataset(X, y, sample_weight=weights), tree_method=tree_method, **params)
    errors = model.predict(X) - y
    row_losses = errors**2 / 2 if loss is squared_error else np.abs(errors)
    np.testing.assert_allclose(np.average(row_losses, weights=weights), model.history["train"]["loss"][-1], rtol=1e-4)
