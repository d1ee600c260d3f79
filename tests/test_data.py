"""Data as people really hold it."""

import datetime

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import ENDS, ONE_SHOT, STEP, assert_same_trees, fit_step, grid_data, squared, step_labels
from hypothesis import given
from hypothesis import strategies as st

import jboost
from jboost.data.cuts import bin_edges


def reloaded(model, folder):
    model.save(folder / "model.jboost")
    return jboost.load(folder / "model.jboost")


@pytest.mark.parametrize("ends", [(20240131, 20240132), (0, 1e-50), (1.1, np.nextafter(1.1, 2))])
def test_close_feature_values_stay_apart(ends, tmp_path):
    X = np.repeat(ends, 200)[:, None]
    model = jboost.train(squared, (X, step_labels(0, 10)), **ONE_SHOT)
    for one in (model, reloaded(model, tmp_path)):
        np.testing.assert_allclose(one.predict(X[[0, -1]]), [0, 10], atol=1e-6)


def test_infinities_are_values_and_nan_is_missing():
    values = np.array([-np.inf, 2, np.inf, np.nan])[:, None]
    model = jboost.train(squared, (np.repeat(values, 50, axis=0), np.repeat([0.0, 0, 0, 10], 50)), **ONE_SHOT)
    for dtype in (np.float32, np.float64):
        np.testing.assert_allclose(model.predict(values.astype(dtype)), [0, 0, 0, 10], atol=1e-6)


@pytest.mark.parametrize(
    ("X", "y"),
    [(np.tile([np.nan, 1], (10, 1)), np.arange(10.0)), (np.ones((1, 1)), np.array([3.0])), (STEP, np.full(400, 7.0))],
    ids=["no information", "one row", "constant label"],
)
def test_nothing_to_split_gives_the_best_constant(X, y):
    model = jboost.train(squared, (X, y), n_estimators=3)
    np.testing.assert_allclose(model.predict(X), y.mean(), rtol=1e-6)
    assert not model.trees.left.any()
    assert model.feature_importance().tolist() == [0] * X.shape[1]


@pytest.mark.parametrize(("counts", "expected"), [((100, 300), 10), ((300, 100), 0)])
def test_a_gap_first_seen_at_prediction_follows_the_heavier_child(counts, expected):
    model = jboost.train(squared, (np.repeat([0.0, 1], counts)[:, None], np.repeat([0.0, 10], counts)), **ONE_SHOT)
    assert model.predict([[np.nan]])[0] == pytest.approx(expected, abs=1e-5)


def mixed_columns():
    rng = np.random.default_rng(0)
    draws = rng.integers(0, 6, (5, 500))
    makers = {
        "count": int,
        "share": lambda value: value / 4,
        "flag": lambda value: bool(value % 2),
        "word": lambda value: "uvwxyz"[value],
        "day": lambda value: datetime.datetime(2020, 1, 1 + value),
    }
    columns = {
        name: [None if value == 5 else make(int(value)) for value in row]
        for (name, make), row in zip(makers.items(), draws, strict=True)
    }
    return columns, (draws % 3).sum(axis=0) + rng.normal(size=500)


FRAMES = {
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "arrow-backed": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "categories": lambda columns: pd.DataFrame(columns).astype({"word": pd.CategoricalDtype(list("zyxwvua"))}),
    "odd index": lambda columns: pd.DataFrame(columns, index=[7] * 500),
    "polars": pl.DataFrame,
    "polars categories": lambda columns: pl.DataFrame(columns).cast({"word": pl.Categorical, "day": pl.Date}),
    "arrow": pa.table,
    "arrow dictionary": lambda columns: pa.table(columns | {"word": pa.array(columns["word"]).dictionary_encode()}),
}


@pytest.mark.parametrize("make", FRAMES.values(), ids=FRAMES)
def test_every_kind_of_frame_gives_the_same_model(make):
    columns, y = mixed_columns()
    plain = pd.DataFrame(columns).astype({"flag": float})
    expected, model = (jboost.train(squared, (frame, y), n_estimators=5) for frame in (plain, make(columns)))
    assert set(expected.trees.feature.ravel()) == {0, 1, 2, 3, 4}
    assert_same_trees(model, expected)
    np.testing.assert_array_equal(expected.predict(make(columns)), expected.predict(plain))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        read_only,
        lambda a: a.astype(">f8"),
        jnp.asarray,
        np.ndarray.tolist,
        np.ma.masked_invalid,
    ],
)
def test_every_kind_of_array_gives_the_same_model(change):
    X, y = grid_data()
    expected = jboost.train(squared, (X, y), n_estimators=3)
    assert_same_trees(jboost.train(squared, (change(X), change(y)), n_estimators=3), expected)
    np.testing.assert_array_equal(expected.predict(change(X)), expected.predict(X))


def test_categories_are_matched_by_value(tmp_path):
    trees = pd.DataFrame({"tree": pd.Categorical(np.repeat(["ash", "elm", "oak"], [100, 200, 100]))})
    y = np.repeat([1.0, 5, 9], [100, 200, 100])
    oaks = [pd.DataFrame({"tree": pd.Categorical(["oak"], order)}) for order in (["oak"], ["oak", "elm", "ash"])]
    model = jboost.train(squared, (trees, y), eval_set=(oaks[1], [9.0]), **ONE_SHOT | {"max_depth": 2})
    assert model.history["valid"]["loss"][0] < 1e-10
    for one in (model, reloaded(model, tmp_path)):
        assert [one.predict(frame)[0] for frame in oaks] == pytest.approx([9, 9])
        unseen, missing = one.predict(pd.DataFrame({"tree": ["yew", None]}))
        assert unseen == missing


def test_thousands_of_levels():
    rng = np.random.default_rng(0)
    codes, effects = np.arange(12_000) % 3000, rng.normal(size=3000)
    frame = pl.DataFrame({"id": codes.astype(str)})
    model = jboost.train(squared, (frame, effects[codes]), learning_rate=0.5, n_estimators=60)
    assert np.mean((model.predict(frame) - effects[codes]) ** 2) < 0.01


def test_columns_are_matched_by_name():
    X, y = grid_data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = jboost.train(squared, (frame, y), n_estimators=3)
    np.testing.assert_array_equal(model.predict(frame[list("edcba")].assign(more="text")), model.predict(X))
    with pytest.raises(ValueError, match=r"lacks columns .* 'c'"):
        model.predict(frame.drop(columns="c"))
    for narrow in (X[:, :4], jnp.asarray(X[:, :4])):
        with pytest.raises(ValueError, match="4 columns, but the model was trained on 5"):
            model.predict(narrow)
    assert model.predict(frame[:0]).shape == (0,)


@pytest.mark.parametrize(("low", "high"), [(1e9, 1e9 + 1), (0, 1e-12), (0, 1e12), (0, 1e30), (0, 1e-30)])
def test_labels_of_any_size(low, high):
    predictions = fit_step(squared, low, high, **ONE_SHOT)
    assert predictions[1] - predictions[0] == pytest.approx(high - low, rel=1e-3, abs=0)


def test_a_column_of_labels_is_a_vector():
    y = step_labels(0, 10)
    assert_same_trees(*(jboost.train(squared, (STEP, labels), **ONE_SHOT) for labels in (y, pd.DataFrame({"y": y}))))


def with_value(values, row, value):
    return np.where(np.arange(len(values)) == row, value, values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda y: {"data": (STEP, with_value(y, 7, np.nan))}, "In data: y is NaN at row 7"),
        (
            lambda y: {"data": (STEP, y), "eval_set": {"late": (STEP, with_value(y, 7, np.nan))}},
            "eval_set 'late': y is NaN at row 7",
        ),
        (lambda y: {"data": jboost.Dataset(STEP, y, sample_weight=with_value(y, 3, -1))}, "sample_weight is -1.0 at row 3"),
        (lambda y: {"data": (STEP, y[1:])}, "In data: y has 399 rows, but X has 400"),
        (lambda y: {"data": (STEP[:0], y[:0])}, "no rows"),
        (lambda y: {"data": (STEP[:, 0], y)}, "reshape"),
        (lambda y: {"data": (STEP, y.astype(str))}, "holds text"),
        (lambda y: {"data": (pd.DataFrame({"a": [1, "one"] * 200}), y)}, "'a' .* mixes text"),
        (
            lambda y: {"data": (np.arange(70_000).astype(str)[:, None], np.zeros(70_000))},
            "70,000 categories; the limit is 65,535",
        ),
        (lambda y: {"data": (STEP, with_value(y, 9, np.inf))}, "not finite in 1 of the rows, such as row 9"),
    ],
)
def test_bad_data_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jboost.train(squared, **make(step_labels(1, 2)))


@pytest.mark.slow
def test_sums_of_twenty_million_rows_do_not_drift():
    X = np.repeat(np.array([0, 1], np.float32), 10_000_000)
    model = jboost.train(squared, (X[:, None], X * 0.2 - 0.1), **ONE_SHOT)
    np.testing.assert_allclose(model.predict(ENDS), [-0.1, 0.1], atol=1e-6)


def test_one_huge_label_does_not_flatten_the_rest():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_001, 3))
    y, X[:, 2] = np.sin(2 * X[:, 0]) + X[:, 1], np.arange(20_001) == 20_000
    y[-1] = 1e9

    def median_error(n_rows, max_depth):
        data = jboost.Dataset(X, y).take(slice(n_rows), keeps_cuts=True)  # one row fewer would move every quantile
        model = jboost.train(squared, data, base_score=0, reg_lambda=0, n_estimators=30, max_depth=max_depth)
        return np.median(np.abs(model.predict(X[:-1]) - y[:-1]))

    # Singling the row out takes each tree's first split.
    assert median_error(20_001, 6) == pytest.approx(median_error(20_000, 5), rel=0.01)


@given(st.integers(0, 10**6), st.integers(2, 300), st.integers(0, 3))
def test_weighted_cuts_are_those_of_repeated_rows(seed, n_bins, decimals):
    rng = np.random.default_rng(seed)
    values, weights = rng.lognormal(size=900).round(decimals), rng.integers(0, 4, 900)
    cuts = bin_edges(values, weights.astype(float), n_bins)
    np.testing.assert_array_equal(cuts, bin_edges(rng.permutation(np.repeat(values, weights)), None, n_bins))
    assert min(n_bins, len(np.unique(values[weights > 0]))) * 0.6 <= len(cuts) <= n_bins


def test_bins_hold_equal_weight():
    values = np.random.default_rng(0).exponential(size=10_000)
    masses = np.bincount(np.searchsorted(bin_edges(values, values, 16)[1:], values, "right"), values)
    np.testing.assert_allclose(masses, values.sum() / 16, rtol=0.02)


def test_replace_keeps_the_bins():
    data = jboost.Dataset(*grid_data())
    assert data.replace(y=-data.y).binned() is data.binned()
