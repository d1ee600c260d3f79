"""What a loss may look like, and what a user is told when it may not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ENDS, LONG, ONE_SHOT, STEP, assert_same_trees, fit_step, grid_data, squared, step_labels

import jboost


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_a_factor_on_the_loss_changes_nothing(factor):
    X, y = grid_data()
    scaled = jboost.train(
        lambda pred, y, *, factor: factor * squared(pred, y), (X, y), loss_params={"factor": factor}, n_estimators=20
    )
    np.testing.assert_allclose(scaled.predict(X), jboost.train(squared, (X, y), n_estimators=20).predict(X), atol=1e-5)


def test_weights_that_sum_to_one_change_nothing():
    X, y = grid_data()
    small = jboost.train(squared, jboost.Dataset(X, y, sample_weight=np.full(1000, 1e-3)), n_estimators=20)
    np.testing.assert_allclose(small.predict(X), jboost.train(squared, (X, y), n_estimators=20).predict(X), atol=1e-5)


def test_weight_two_is_a_repeated_row():
    X, y = grid_data(n_rows=600)
    counts = np.random.default_rng(0).integers(0, 4, 600)
    weighted = jboost.train(squared, jboost.Dataset(X, y, sample_weight=counts), n_estimators=20)
    repeated = jboost.train(squared, (np.repeat(X, counts, axis=0), np.repeat(y, counts)), n_estimators=20)
    np.testing.assert_allclose(weighted.predict(X[counts > 0]), repeated.predict(X[counts > 0]), atol=1e-5)


def test_weight_zero_is_an_absent_row():
    y, weights = step_labels([0, 10], 20), step_labels([1, 3], 1)
    model = jboost.train(squared, jboost.Dataset(STEP, y, sample_weight=weights), **ONE_SHOT)
    np.testing.assert_allclose(model.predict(ENDS), [7.5, 20], rtol=1e-6)
    more = jboost.Dataset(np.vstack([[[0.5], [7]], STEP]), np.r_[1e30, np.nan, y], sample_weight=np.r_[0, 0, weights])
    assert_same_trees(jboost.train(squared, more, **ONE_SHOT), model)


@pytest.mark.parametrize("loss", [lambda pred, y: ((pred - y) ** 2).mean(), optax.l2_loss], ids=["mean", "optax"])
def test_losses_written_for_batches_work(loss):
    np.testing.assert_allclose(fit_step(loss, 0, 10, **ONE_SHOT), [0, 10], atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y_true, y_pred: (y_true - y_pred) ** 2, r"Write it as <lambda>\(y_pred, y_true\)"),
        (lambda pred, y: np.square(pred - y), "jax.numpy"),
        (lambda pred, y: pred - y if pred > y else y - pred, "jnp.where"),
        (lambda pred, y: (pred[:, 0] - y) ** 2, r"one row at a time(.|\n)*pred\[0\]"),
        (lambda pred, y: (pred - y, jnp.ones_like(y)), "Return the loss itself"),
        (lambda pred, y: (jnp.round(pred) != y).astype(float), "zero gradient"),
        (lambda pred, y, delta: delta * pred, "needs 'delta'"),
        ("sqared_error", "Did you mean 'squared_error'"),
        ("logistic", "y is 2.0 at row 200 .* from 0 to 1"),
    ],
)
def test_a_broken_loss_gets_advice(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_step(loss, 1, 2)


def test_an_offset_adds_to_the_start():
    exposure = step_labels([2, 4], [2, 4])
    counts = exposure * step_labels(0.5, 2)
    model = jboost.train("poisson", jboost.Dataset(STEP, counts, offset=np.log(exposure)), **LONG)
    np.testing.assert_allclose(model.predict(ENDS, offset=0), [0.5, 2], rtol=0.01)
    np.testing.assert_allclose(model.predict(STEP, offset=np.log(exposure)), counts, rtol=0.01)
    assert np.exp(model.start[0]) == pytest.approx(counts.sum() / exposure.sum())
    with pytest.raises(ValueError, match="trained with an offset"):
        model.predict(ENDS)
    assert_same_trees(*(jboost.train("poisson", jboost.Dataset(STEP, counts, offset=offset)) for offset in (None, np.zeros(400))))


LEVEL = 0.0
SHIFTS = np.zeros(1, np.float32)


@jax.custom_jvp
def pulled(pred):
    return pred * 0


pulled.defjvp(lambda primals, tangents: (pulled(*primals), -LEVEL * tangents[0]))


@pytest.mark.parametrize(
    "loss",
    [
        lambda pred, y: squared(pred, y + LEVEL),
        lambda pred, y: squared(pred, y + jnp.asarray(SHIFTS)[0]),
        lambda pred, y: squared(pred, y) + pulled(pred),
    ],
    ids=["number", "array", "derivative only"],
)
def test_a_changed_global_is_seen(loss, monkeypatch):
    for level in (1.0, 2.0):
        monkeypatch.setitem(globals(), "LEVEL", level)
        SHIFTS[0] = level
        np.testing.assert_allclose(
            fit_step(loss, 0, 10, base_score=-20, curvature="newton", **ONE_SHOT), [level, 10 + level], atol=1e-4
        )


def test_extras_loss_params_and_trees_of_labels_reach_the_loss():
    def loss(pred, y, *, shift, scale, mode):
        assert mode == "plain" and y["count"].dtype == jnp.int32
        return squared(pred, scale * y["count"] + y["rest"] + shift)

    labels = {"count": step_labels(1, 2).astype(np.uint8), "rest": step_labels(0.5, 0.25)}
    data = jboost.Dataset(STEP, labels, extras={"shift": step_labels(10, 20)})
    model = jboost.train(loss, data, loss_params={"scale": 3.0, "mode": "plain"}, **ONE_SHOT)
    np.testing.assert_allclose(model.predict(ENDS), [13.5, 26.25], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eta": 0.1}, "'learning_rate'"),
        ({"lambda": 1}, "'reg_lambda'"),
        ({"max_detph": 1}, "Did you mean 'max_depth'"),
        ({"max_depth": -1}, "max_depth is -1"),
        ({"learning_rate": np.nan}, "learning_rate is nan"),
        ({"n_estimators": 1.5}, "whole number"),
        ({"gamma": 1}, "keyword of the loss, and also a hyperparameter"),
        ({"loss_params": {"gama": 1}}, "Did you mean 'gamma'"),
        ({"base_score": 2}, "cannot give"),
        ({"early_stopping_rounds": 3}, "eval_set"),
        ({"metrics": "acu"}, "Did you mean 'auc'"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_step("focal", 0, 1, **settings)


def test_partial_keeps_the_facts_of_an_objective():
    y = np.arange(400.0)
    model = jboost.train(functools.partial(jboost.objectives.quantile, alpha=[0.25, 0.75]), (STEP, y), n_estimators=0)
    np.testing.assert_allclose(model.predict(ENDS)[0], [99.5, 299.5], atol=0.6)
