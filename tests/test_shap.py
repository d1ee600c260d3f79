import itertools
import math

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import grid_data, squared

import jboost
from jboost.kernels.keys import host_values
from jboost.tree.importance import node_covers


def expected_score(model, row, known):
    """The mean raw score given some features, by the definition: unknown splits are averaged over by cover."""
    trees, cover, levels = model.trees, node_covers(model.trees), model.blueprint.schema.levels

    def below(tree, node):
        left, feature = trees.left[tree, node], trees.feature[tree, node]
        if not left:
            return trees.value[tree, node].astype(float)
        if feature not in known:
            return sum(cover[tree, child] * below(tree, child) for child in (left, left + 1)) / cover[tree, node]
        if pd.isna(row[feature]) or (levels[feature] and row[feature] not in levels[feature]):
            goes_left = trees.missing_left[tree, node]
        elif levels[feature]:
            goes_left = trees.categories[tree, node, 0] >> levels[feature].index(row[feature]) & 1
        else:
            goes_left = not row[feature] >= host_values(trees.threshold[tree, node][None])[0]
        return below(tree, left if goes_left else left + 1)

    by_tree = np.array([below(tree, 0) for tree in range(model.n_trees)])
    return model.start + by_tree.reshape(-1, model.n_outputs).sum(axis=0)


def by_definition(model, row):
    n = model.n_features
    subsets = [frozenset(own) for size in range(n + 1) for own in itertools.combinations(range(n), size)]
    worth = {known: expected_score(model, row, known) for known in subsets}
    values, pairs = np.zeros((n + 1, model.n_outputs)), np.zeros((n + 1, n + 1, model.n_outputs))
    values[n] = worth[frozenset()]
    for known in subsets:
        for i in set(range(n)) - known:
            values[i] += (worth[known | {i}] - worth[known]) / n / math.comb(n - 1, len(known))
            for j in set(range(n)) - known - {i}:
                joint = worth[known | {i, j}] - worth[known | {i}] - worth[known | {j}] + worth[known]
                pairs[i, j] += joint / 2 / (n - 1) / math.comb(n - 2, len(known))
    pairs[range(n + 1), range(n + 1)] = values - pairs.sum(axis=1)
    return values.squeeze(), pairs.squeeze()


def frame_data():
    X, y = grid_data(gaps=0.2)
    frame = pd.DataFrame(X.astype(float), columns=list("abcde"))
    return frame.assign(a=[None if np.isnan(value) else f"level {value:.0f}" for value in X[:, 0]]), y


@pytest.mark.parametrize("strategy", [None, "multi_output_tree", pytest.param("one_output_per_tree", marks=pytest.mark.slow)])
def test_values_and_interactions_are_those_of_the_definition(strategy):
    X, y = frame_data()
    model = jboost.train("squared_error", (X, np.c_[y, y**2] if strategy else y), n_estimators=3, multi_strategy=strategy)
    rows = X[:5].assign(a=["level 3", None, "new", "level 7", "level 0"])
    values, pairs = map(np.array, zip(*(by_definition(model, row) for row in rows.to_numpy()), strict=True))
    np.testing.assert_allclose(model.shap_values(rows), values, atol=1e-5)
    np.testing.assert_allclose(model.shap_interaction_values(rows), pairs, atol=1e-5)


def test_deep_trees_on_sparse_rows_sum_to_the_raw_score():
    X = scipy.sparse.random(600, 40, density=0.1, format="csr", random_state=0, dtype=np.float32)
    y, offset = np.asarray(X.sum(axis=1)).ravel(), np.linspace(0, 1, 600)
    model = jboost.train(squared, jboost.Dataset(X, y, offset=offset), n_estimators=3, max_depth=12, reg_lambda=0)
    values = model.shap_values(X, offset=offset)
    np.testing.assert_allclose(values.sum(axis=1), model.predict_raw(X, offset=offset), atol=1e-5)
    np.testing.assert_array_equal(values, model.shap_values(X.toarray(), offset=offset, n_jobs=1))


def test_models_without_splits():
    X, y = grid_data()
    linear = jboost.train(squared, (X, y), booster="gblinear", n_estimators=5)
    np.testing.assert_allclose(linear.shap_values(X)[:, :-1], np.nan_to_num(X) * linear.coefficients, atol=1e-6)
    for model in (linear, jboost.train(squared, (X, y), n_estimators=0)):
        np.testing.assert_allclose(model.shap_interaction_values(X).sum(axis=(1, 2)), model.predict_raw(X), atol=1e-5)
    assert linear.shap_values(X[:0]).shape == (0, 6)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(linear.shap_values)(X)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_an_imported_model_has_xgboosts_values(n_classes):
    import xgboost

    X, y = grid_data()
    booster = xgboost.XGBClassifier(n_estimators=20, n_jobs=1).fit(X, (y * 2).astype(int) % n_classes).get_booster()
    model, rows = jboost.from_xgboost(booster), xgboost.DMatrix(X[:100])
    for ours, flag in ((model.shap_values, "pred_contribs"), (model.shap_interaction_values, "pred_interactions")):
        theirs = booster.predict(rows, **{flag: True})
        np.testing.assert_allclose(ours(X[:100]), theirs if n_classes == 2 else np.moveaxis(theirs, 1, -1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::shap")
def test_the_shap_package_plots_an_explanation():
    matplotlib.use("agg")
    import matplotlib.pyplot as plt
    import shap

    X, y = frame_data()
    rows = X[X["a"] == "level 3"]
    model = jboost.train("squared_error", (X, y), n_estimators=3)
    explanation = model.shap_explanation(rows)
    np.testing.assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict(rows), atol=1e-5)
    values = explanation.values
    shap.plots.bar(explanation, show=False)
    assert sorted(bar.get_width() for bar in plt.gca().patches) == pytest.approx(sorted(np.abs(values).mean(axis=0)))
    plt.close("all")
    axes = shap.plots.beeswarm(explanation, show=False)
    plotted = np.concatenate([points.get_offsets()[:, 0] for points in axes.collections])
    np.testing.assert_allclose(np.sort(plotted), np.sort(values, axis=None))
    plt.close("all")
    axes = shap.plots.scatter(explanation[:, "b"], x_jitter=0, show=False)
    expected = np.column_stack([rows["b"], values[:, X.columns.get_loc("b")]])[rows["b"].notna()]
    plotted = np.ma.compress_rows(np.ma.masked_invalid(axes.collections[0].get_offsets()))
    np.testing.assert_allclose(np.unique(plotted, axis=0), np.unique(expected, axis=0), rtol=1e-6)
    plt.close("all")
    shap.plots.waterfall(explanation[0], show=False)
    assert any("level 3" in label.get_text() for label in plt.gcf().axes[0].get_yticklabels())
    plt.close("all")
