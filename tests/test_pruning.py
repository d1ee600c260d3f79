"""`Model.prune` computes the leaves of the merged rows, or raises."""

import numpy as np
import pytest
from helpers import grid_data, squared

import jboost

X, Y = grid_data()
ONE_TREE = {"n_estimators": 1, "learning_rate": 0.5, "base_score": 0.5}


@pytest.mark.parametrize(
    ("loss", "labels", "params"),
    [
        (squared, Y, {}),
        (squared, Y, {"subsample": 0.5, "reg_lambda": 30}),
        (squared, np.column_stack([Y, Y**2]), {}),
        ("logistic", Y > 0.5, {}),
    ],
    ids=["squared", "sampled", "vector_leaves", "logistic"],
)
def test_tree_pruned_to_root_has_newton_step_of_all_rows(loss, labels, params):
    pruned = jboost.train(loss, (X, labels), **ONE_TREE, **params).prune(np.inf)
    unsplit = jboost.train(loss, (X, labels), gamma=1e30, **ONE_TREE, **params)
    assert pruned.n_nodes == unsplit.n_nodes == 1
    np.testing.assert_allclose(pruned.predict(X[:1]), unsplit.predict(X[:1]), rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "labels", "params"),
    [
        ("absolute_error", Y, {}),
        (squared, Y, {"reg_alpha": 1}),
        (squared, Y, {"max_delta_step": 0.1}),
        (squared, Y, {"monotone_constraints": {1: 1}}),
        ("softmax", np.digitize(Y, [0, 1]), {}),
    ],
    ids=["line_search", "reg_alpha", "max_delta_step", "monotone", "coupled_outputs"],
)
def test_prune_raises_if_merged_leaves_need_data(loss, labels, params, tmp_path):
    jboost.train(loss, (X, labels), **ONE_TREE, **params).save(tmp_path / "model")
    model = jboost.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"jboost\.refresh\(model, loss, data, leaves=True, gamma=inf\)"):
        model.prune(np.inf)
    np.testing.assert_array_equal(model.prune(0).leaves, model.leaves)


def test_every_tree_of_default_fit_can_be_pruned():
    assert jboost.train(squared, (X, Y)).prune(np.inf).n_nodes == 500
