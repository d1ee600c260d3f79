"""Thresholds lie between observed values, on every path that makes cuts."""

import jax
import numpy as np
import pytest
import scipy.sparse
import xgboost
from helpers import ONE_SHOT, STEP, squared, step_labels
from hypothesis import given, settings
from hypothesis import strategies as st

import jboost

SMALL_PARAMS = {"n_estimators": 10, "learning_rate": 0.5}


def make_rounded_data(dtype=np.float64, decimals=1):
    X = np.random.default_rng(0).integers(0, 10**decimals, (1000, 5)) / 10**decimals
    return X.astype(dtype), 10 * X[:, 0] + 5 * np.sin(9 * X[:, 1]) + 4 * X[:, 0] * (X[:, 2] > X[:, 0])


def make_rounding_variants(X):
    return [X.astype(np.float32), X.astype(np.float64), 1 - (1 - X), 1 - (1 - X.astype(np.float32))]


def find_bins(edges, values):
    return np.searchsorted(edges[1:], values.astype(np.float64), "right")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("tree_method", ["hist", "approx", "exact"])
def test_predictions_do_not_depend_on_rounding(tree_method, dtype):
    X, y = make_rounded_data(dtype)
    model = jboost.train(squared, (X, y), tree_method=tree_method, **SMALL_PARAMS)
    expected = model.predict(X)
    assert np.std(expected - y) < 0.1 * np.std(y)
    for variant in make_rounding_variants(make_rounded_data()[0]):
        np.testing.assert_array_equal(model.predict(variant), expected)
    np.testing.assert_array_equal(jax.jit(model.predict)(X), expected)
    thresholds = np.asarray(model.thresholds)[model.trees.left > 0]
    assert np.abs(thresholds[:, None] - np.arange(10) / 10).min() > 0.02


def make_stream(X, y):
    return jboost.Dataset.from_batches([(X[start::7], y[start::7]) for start in range(7)])


def make_sparse_dataset(X, y):
    is_stored = np.arange(len(X)) % 20 == 0
    return jboost.Dataset(scipy.sparse.csr_array(X * is_stored[:, None]), y * is_stored)


DATASET_FACTORIES = {
    "exact quantiles": lambda X, y: jboost.Dataset(X[:20_000], y[:20_000]),
    "weighted": lambda X, y: jboost.Dataset(X[:20_000], y[:20_000], sample_weight=1 + np.arange(20_000) % 3),
    "sampled rows": jboost.Dataset,
    "sketch": make_stream,
    "sparse": make_sparse_dataset,
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("make_dataset", DATASET_FACTORIES.values(), ids=DATASET_FACTORIES)
def test_edges_avoid_the_grid_of_rounded_data(make_dataset, dtype):
    grid = np.arange(100_000) / 100
    X = np.random.default_rng(0).choice(grid, (300_000, 1)).astype(dtype)
    edges = make_dataset(X, np.zeros(len(X))).cuts().edges[0]
    assert len(edges) > 250
    assert np.abs(edges[1:] * 100 - np.round(edges[1:] * 100)).min() > 0.2
    for variant in make_rounding_variants(grid):
        np.testing.assert_array_equal(find_bins(edges, variant), find_bins(edges, grid))


@pytest.mark.parametrize("make_dataset", DATASET_FACTORIES.values(), ids=DATASET_FACTORIES)
@pytest.mark.parametrize("kind", ["continuous", "epoch seconds"])
def test_float32_keeps_the_bin_of_values_that_it_cannot_resolve(make_dataset, kind):
    rng = np.random.default_rng(0)
    values = rng.normal(100, 1, 300_000) if kind == "continuous" else 1.7e9 + rng.permutation(300_000)
    data = make_dataset(values[:, None], values)
    edges = data.cuts().edges[0]
    assert len(edges) > 250
    assert not np.isin(edges[1:], data.y).any()
    np.testing.assert_array_equal(find_bins(edges, values.astype(np.float32)), find_bins(edges, values))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.floats(allow_nan=False) | st.floats(allow_nan=False, width=32), min_size=1, max_size=4),
    st.lists(st.sampled_from([0, 1e-16, 3e-16, 3e-8, 6e-8, 1.2e-7, 5e-7]), min_size=1, max_size=4),
)
def test_each_distinct_value_has_its_own_bin(centres, relative_offsets):
    with np.errstate(over="ignore"):
        values = np.unique(np.outer(centres, 1 + np.array(relative_offsets)))
        rounded = values.astype(np.float32)
    edges = jboost.Dataset(values[:, None], np.zeros(len(values))).cuts().edges[0]
    np.testing.assert_array_equal(find_bins(edges, values), np.arange(len(values)))
    if len(np.unique(rounded)) == len(values):
        np.testing.assert_array_equal(find_bins(edges, rounded), np.arange(len(values)))


@pytest.mark.parametrize("ends", [(20240131, 20240132), (0, 1e-50), (1.1, np.nextafter(1.1, 2)), (-np.inf, 2), (2, np.inf)])
def test_exact_separates_extreme_values(ends):
    X = np.repeat(ends, 200)[:, None]
    model = jboost.train(squared, (X, step_labels(0, 10)), tree_method="exact", **ONE_SHOT)
    np.testing.assert_allclose(model.predict(X[[0, -1]]), [0, 10], atol=1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e6, 1.7e9)], ids=["thousandths", "epoch seconds"])
def test_xgboost_routes_float64_values_next_to_a_threshold_alike(scale, shift):
    X, y = make_rounded_data(decimals=3)
    model = jboost.train(squared, (X * scale + shift, y), **SMALL_PARAMS)
    thresholds = np.unique(model.to_table()["threshold"])[:-1]
    rows = np.random.default_rng(0).choice([*thresholds, *np.nextafter(thresholds, -np.inf)], X.shape)
    np.testing.assert_allclose(model.to_xgboost().predict(xgboost.DMatrix(rows)), model.predict(rows), atol=1e-4)


def test_a_soft_split_is_centred_between_the_values():
    model = jboost.train(squared, (STEP, step_labels(0, 10)), **ONE_SHOT)
    values = np.array([0, 0.4, 0.5, 1])
    expected = 10 / (1 + np.exp((0.5 - values) / 0.1))
    np.testing.assert_allclose(model.predict_soft(values[:, None], 0.1), expected, atol=1e-3)
    np.testing.assert_allclose(model.predict_soft(values[:, None], 1e-9), model.predict(values[:, None]), atol=1e-5)


def test_a_replaced_threshold_routes_both_float_widths_alike():
    model = jboost.train(squared, (STEP, step_labels(0, 10)), **ONE_SHOT)
    moved = model.replace(thresholds=np.full(model.thresholds.shape, 0.1, np.float32))
    for dtype in (np.float32, np.float64):
        np.testing.assert_allclose(moved.predict(np.array([[0.0999], [0.1]], dtype)), [0, 10], atol=1e-6)
