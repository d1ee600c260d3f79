"""Saving, pickling and exporting preserve a model, over seeded combinations of hyperparameters and losses.

A case fixes what shapes the compiled program. Each seed then draws the data and the hyperparameters that are traced.
"""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import xgboost
from helpers import assert_close, assert_same_trees, grid_data, squared

import jboost

SEEDS = range(4)
LABELS = {
    "real": lambda y: y,
    "binary": lambda y: y > 0.5,
    "count": lambda y: np.floor(np.exp(y / 2)),
    "class": lambda y: np.digitize(y, [0, 1]),
}
# name: (loss, labels, has categories, fixed hyperparameters)
CASES = {
    "squared": (squared, "real", False, {}),
    "dart": (squared, "real", False, {"booster": "dart", "rate_drop": 0.3, "sample_type": "weighted"}),
    "logistic": ("logistic", "binary", False, {}),
    "absolute": ("absolute_error", "real", False, {}),
    "softmax": ("softmax", "class", False, {}),
    "poisson_forest": ("poisson", "count", True, {"num_parallel_tree": 2, "subsample": 0.7, "colsample_bynode": 0.8}),
    "linear": (squared, "real", False, {"booster": "gblinear"}),
}


def draw_params(rng, is_linear):
    params = {
        "n_estimators": int(rng.integers(1, 12)),
        "learning_rate": rng.uniform(0.05, 0.6),
        "reg_lambda": [None, 0.0, 0.5][rng.integers(3)],
        "reg_alpha": rng.choice([0, 0.01]),
        "random_state": int(rng.integers(1000)),
    }
    if is_linear:
        return params
    return params | {
        "max_depth": int(rng.integers(1, 7)),
        "gamma": rng.choice([0, 1.0]),
        "min_child_weight": rng.choice([0, 5.0]),
        "max_delta_step": rng.choice([0, 0.7]),
        "prune_noise": bool(rng.integers(2)),
    }


def make_features(X, has_categories):
    """With categories, one column has few of them and one has enough to be stored sparsely."""
    if not has_categories:
        return X
    frame = pd.DataFrame(X, columns=list("abcde"))
    codes = {"a": (X[:, 0], 12), "b": (12 * X[:, 1] + X[:, 2], 144)}
    for name, (values, count) in codes.items():
        categories = [f"{name}{code:03}" for code in range(count)]
        frame[name] = pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), categories)
    return frame


@pytest.fixture(scope="module", params=[(case, seed) for case in CASES for seed in SEEDS], ids=str)
def fitted(request):
    """A model, and rows that it was not trained on."""
    case, seed = request.param
    loss, labels, has_categories, fixed = CASES[case]
    rng = np.random.default_rng([list(CASES).index(case), seed])
    X, y = grid_data(seed)
    params = draw_params(rng, case == "linear") | fixed
    model = jboost.train(loss, (make_features(X, has_categories), LABELS[labels](y)), **params)
    return model, make_features(grid_data(100 + seed)[0], has_categories)


def assert_same_model(restored, model, X):
    assert_same_trees(restored, model)
    assert restored.blueprint == model.blueprint
    assert jax.tree.structure(restored) == jax.tree.structure(model)
    assert_close(restored, model, rtol=0)
    np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    half = model.n_estimators // 2
    np.testing.assert_array_equal(restored[:half].predict(X), model[:half].predict(X))


def test_saved_model_loads_unchanged(fitted, tmp_path):
    model, X = fitted
    model.save(tmp_path / "model")
    assert_same_model(jboost.load(tmp_path / "model"), model, X)


def test_pickled_model_loads_unchanged(fitted):
    model, X = fitted
    assert_same_model(pickle.loads(pickle.dumps(model)), model, X)


def test_exported_model_predicts_equally_in_xgboost_and_after_import(fitted, tmp_path):
    model, X = fitted
    path = tmp_path / ("model.json" if model.n_estimators % 2 else "model.ubj")
    model.to_xgboost(path)
    expected = model.predict(X)
    if isinstance(X, pd.DataFrame):  # XGBoost has no rule for unseen categories, so pass them as missing
        X = X.assign(b=X["b"].cat.set_categories(model.blueprint.schema.levels[1]))
    predictions = xgboost.Booster(model_file=path).predict(xgboost.DMatrix(X, enable_categorical=True))
    np.testing.assert_allclose(predictions, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(jboost.from_xgboost(path).predict(X), expected, rtol=1e-5, atol=1e-5)
