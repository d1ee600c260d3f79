"""With several outputs, an offset vector is added only where the loss says."""

import numpy as np
import pytest
from helpers import assert_same_trees

import jboost

rng = np.random.default_rng(0)
X = np.zeros((20_000, 1))
LOG_EXPOSURE = np.log(rng.choice([0.1, 1], len(X)))
COUNTS = rng.poisson(20 * np.exp(LOG_EXPOSURE)) * (rng.random(len(X)) > 0.4)


def two_means(pred, y):
    return (pred[0] - y) ** 2 + (pred[1] + y) ** 2


def test_an_exposure_leaves_the_zero_fraction_alone(tmp_path):
    data = jboost.Dataset(X, COUNTS, offset=LOG_EXPOSURE)
    model = jboost.train("zero_inflated_poisson", data, eval_set=data, n_estimators=3)
    np.testing.assert_allclose(model.history["valid"]["loss"], model.history["train"]["loss"], rtol=1e-5)
    model.save(tmp_path / "model.jboost")
    for fitted in (model, jboost.load(tmp_path / "model.jboost")):
        np.testing.assert_allclose(fitted.predict(X[:2], offset=np.log([0.1, 1])), [[2, 0.4], [20, 0.4]], rtol=0.03)
    contributions = model.shap_values(X[:2], offset=[0.0, 1.0]).sum(axis=1)
    np.testing.assert_allclose(contributions[1] - contributions[0], [1, 0], atol=1e-5)


@pytest.mark.slow
def test_a_vector_equals_a_first_column_for_negative_binomial():
    offsets = LOG_EXPOSURE, np.column_stack([LOG_EXPOSURE, np.zeros(len(X))])
    assert_same_trees(
        *(jboost.train("negative_binomial", jboost.Dataset(X, COUNTS, offset=offset), n_estimators=1) for offset in offsets)
    )


def test_a_vector_is_ambiguous_for_a_loss_that_declares_no_output():
    with pytest.raises(ValueError, match=r"shape \(rows, outputs\), here \(20000, 2\)"):
        jboost.train(two_means, jboost.Dataset(X, COUNTS, offset=LOG_EXPOSURE), n_outputs=2)
    model = jboost.train(two_means, jboost.Dataset(X, COUNTS, offset=np.ones((len(X), 2))), n_outputs=2, n_estimators=0)
    np.testing.assert_allclose(model.predict(X[:1], offset=0), [[COUNTS.mean() - 1, -COUNTS.mean() - 1]], rtol=1e-4)
    with pytest.raises(ValueError, match=r"shape \(rows, outputs\)"):
        model.predict(X[:2], offset=[1, 2])


@pytest.mark.parametrize(("offset_output", "expected"), [(1, [0, 3]), ("all", [3, 3])])
def test_a_loss_can_declare_the_output(offset_output, expected):
    loss = jboost.objective(two_means, n_outputs=2, offset_output=offset_output)
    model = jboost.train(loss, jboost.Dataset(X, COUNTS, offset=LOG_EXPOSURE), n_estimators=0)
    np.testing.assert_allclose(model.predict(X[:1], offset=[3]) - model.predict(X[:1], offset=0), [expected], atol=1e-5)
