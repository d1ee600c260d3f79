"""With few distinct values and equal explicit settings, the trees are XGBoost's."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from helpers import grid_data, squared
from packaging.version import Version

import jboost

EXPLICIT = {"n_estimators": 15, "learning_rate": 0.3, "max_depth": 4, "reg_lambda": 1, "min_child_weight": 1, "base_score": 0.5}


def compare(loss, name, X, y, weights=None, **settings):
    settings = EXPLICIT | settings
    peer = xgboost.XGBRegressor(objective=name, enable_categorical=isinstance(X, pd.DataFrame), n_jobs=1, **settings).fit(
        X, y, sample_weight=weights
    )
    model = jboost.train(loss, jboost.Dataset(X, y, sample_weight=weights), **settings)
    np.testing.assert_allclose(model.predict(X), peer.predict(X), rtol=1e-4, atol=1e-5)
    return model, peer


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reg_lambda": 0},
        {"reg_lambda": 30},
        {"reg_alpha": 4},
        {"gamma": 3},
        {"min_child_weight": 40},
        {"max_delta_step": 1.5},
        {"max_depth": 6},
        {"max_leaves": 9, "max_depth": 0, "grow_policy": "lossguide"},
        {"max_leaves": 11},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_regularisers(settings, is_weighted):
    compare(
        squared,
        "reg:squarederror",
        *grid_data(),
        np.random.default_rng(1).uniform(0.2, 3, 1000) if is_weighted else None,
        **settings,
    )


def test_splits_gains_and_covers():
    X, y = grid_data(gaps=0)
    model, peer = compare(squared, "reg:squarederror", X, y, n_estimators=3, min_child_weight=30)
    for kind in ("gain", "total_gain", "cover", "total_cover", "count"):
        theirs = peer.get_booster().get_score(importance_type="weight" if kind == "count" else kind)
        np.testing.assert_allclose(model.feature_importance(kind), [theirs.get(f"f{i}", 0) for i in range(5)], rtol=1e-3)
    table = peer.get_booster().trees_to_dataframe()
    splits, is_split = table[table.Feature != "Leaf"].sort_values("Gain"), model.trees.left > 0
    by_gain = np.argsort(model.trees.gain[is_split])
    np.testing.assert_allclose(model.trees.gain[is_split][by_gain], splits.Gain, rtol=1e-3)
    assert [f"f{feature}" for feature in model.trees.feature[is_split][by_gain]] == list(splits.Feature)
    # XGBoost puts a threshold on the upper of two integers.
    assert list(np.asarray(model.thresholds)[is_split][by_gain] + 0.5) == list(splits.Split)
    assert sorted(model.trees.cover[model.trees.cover > 0]) == sorted(table[table.Feature == "Leaf"].Cover)


@pytest.mark.parametrize("settings", [{}, {"scale_pos_weight": 3}], ids=str)
def test_logistic(settings):
    X, y = grid_data()
    compare("logistic", "binary:logistic", X, 1.0 * (y > 0.5), np.random.default_rng(1).uniform(0.5, 2, 1000), **settings)


def test_poisson():
    X, y = grid_data()
    rng = np.random.default_rng(1)
    counts = rng.poisson(np.exp(y / 3)).astype(float)
    compare("poisson", "count:poisson", X, counts, rng.uniform(0.5, 2, 1000), max_delta_step=0, base_score=1.5)


IS_OLD = pytest.mark.skipif(
    Version(xgboost.__version__) < Version("3.4"), reason="older ones can miss the best partition of many levels"
)


@pytest.mark.parametrize("n_levels", [3, pytest.param(20, marks=IS_OLD)])
def test_categories(n_levels):
    X, y = grid_data(gaps=0)
    rng = np.random.default_rng(2)
    codes = rng.integers(0, n_levels, len(y))
    frame = (
        pd.DataFrame(X)
        .rename(columns=str)
        .assign(kind=pd.Categorical.from_codes(np.where(rng.random(1000) < 0.1, -1, codes), range(n_levels)))
    )
    compare(squared, "reg:squarederror", frame, y + rng.normal(size=n_levels)[codes], max_depth=3, min_child_weight=20)
