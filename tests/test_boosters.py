"""DART, the linear booster, and changing a finished model."""

import warnings

import numpy as np
import pytest
import xgboost
from helpers import grid_data, squared
from scipy import sparse
from test_xgboost_parity import EXPLICIT, compare

import jboost


@pytest.mark.parametrize("normalize_type", ["tree", "forest"])
def test_dart_that_drops_every_tree_is_xgboosts(normalize_type):
    compare(squared, "reg:squarederror", *grid_data(), booster="dart", rate_drop=1, normalize_type=normalize_type, n_estimators=6)


def linear_data():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(1000, 10)) + rng.normal(size=(1000, 1))).astype(np.float32)
    y = X @ np.linspace(-1, 1, 10) + rng.normal(size=1000)
    return np.where(rng.random(X.shape) < 0.05, np.nan, X), y


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"updater": "coord_descent", "feature_selector": "random"},
        {"updater": "coord_descent", "feature_selector": "greedy", "top_k": 3},
        {"updater": "coord_descent", "feature_selector": "thrifty", "top_k": 3},
    ],
    ids=str,
)
def test_gblinear_converges_to_xgboosts_model(settings, tmp_path):
    X, y = linear_data()
    shared = {"booster": "gblinear", "reg_lambda": 0.1, "reg_alpha": 0.2, "learning_rate": 0.5, "n_estimators": 600}
    peer = xgboost.XGBRegressor(n_jobs=1, updater="coord_descent", **shared).fit(X, y)
    jboost.train(squared, (X, y), **shared, **settings).save(tmp_path / "model")
    model = jboost.load(tmp_path / "model")
    np.testing.assert_allclose(model.coefficients, peer.coef_, atol=1e-3)
    np.testing.assert_allclose(model.predict(X), peer.predict(X), atol=5e-3)
    assert (abs(model.coefficients) < 1e-6).sum() >= 2


def test_gblinear_takes_sparse_data_and_any_loss():
    X = sparse.random_array((1000, 30), density=0.05, rng=0)
    y = 1e4 * (X @ np.arange(30.0) + 7)
    model = jboost.train(
        lambda pred, y: np.float32(1e3) * jboost.objectives.pseudo_huber(pred, y, delta=1e4),
        (X, y),
        eval_set=(X, y),
        booster="gblinear",
        learning_rate=1,
        n_estimators=300,
    )
    np.testing.assert_allclose(model.coefficients / 1e4, np.arange(30), atol=0.05)
    np.testing.assert_allclose(model.history["valid"]["loss"][:5], model.history["train"]["loss"][:5], rtol=1e-4)


def updated_by_xgboost(data, new_data, **update):
    settings = {name: value for name, value in EXPLICIT.items() if name != "n_estimators"}
    booster = xgboost.train(settings, xgboost.DMatrix(*data), 15)
    with warnings.catch_warnings(action="ignore"):  # that an updater was named
        return xgboost.train(settings | {"process_type": "update", **update}, xgboost.DMatrix(*new_data), 15, xgb_model=booster)


def test_refresh():
    data, (X, y) = grid_data(), grid_data(1)
    model = jboost.train(squared, data, **EXPLICIT)
    same = jboost.refresh(model, squared, data, leaves=True, learning_rate=0.3, reg_lambda=1)
    np.testing.assert_allclose(
        [same.trees.gain, same.leaves[..., 0]], [model.trees.gain, model.leaves[..., 0]], rtol=1e-3, atol=1e-5
    )
    counted = jboost.refresh(model, squared, (X[:700], y[:700]))
    np.testing.assert_array_equal(counted.predict(X), model.predict(X))
    assert (counted.trees.cover.sum(axis=1) == 700).all()
    refitted = jboost.refresh(model, squared, (X, y), leaves=True, learning_rate=0.3, reg_lambda=1)
    np.testing.assert_allclose(
        refitted.predict(X), updated_by_xgboost(data, (X, y), updater="refresh").inplace_predict(X), atol=1e-4
    )
    with pytest.raises(ValueError, match="max_depth has no effect"):
        jboost.refresh(model, squared, data, max_depth=2)


def test_prune_gives_xgboosts_model():
    data = grid_data()
    model = jboost.train(squared, data, **EXPLICIT)
    pruned = model.prune(5)
    assert 0 < (pruned.trees.left > 0).sum() < 0.7 * (model.trees.left > 0).sum()
    np.testing.assert_allclose(
        pruned.predict(data[0]), updated_by_xgboost(data, data, updater="prune", gamma=5).inplace_predict(data[0]), atol=1e-4
    )
    np.testing.assert_array_equal(model.prune(0).predict(data[0]), model.predict(data[0]))
