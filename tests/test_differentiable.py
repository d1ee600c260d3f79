"""jit, vmap and grad, through models and through training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_trees, grid_data, squared
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import jboost


def assert_gradient_is_the_finite_difference(function, point, step=1e-6):
    """Along a random direction in each leaf of `point`."""
    evaluate, (leaves, structure), rng = jax.jit(jax.value_and_grad(function)), jax.tree.flatten(point), np.random.default_rng(0)
    for index, gradient in enumerate(jax.tree.leaves(evaluate(point)[1])):
        direction = rng.normal(size=np.shape(gradient))
        below, above = (
            evaluate(structure.unflatten([*leaves[:index], leaves[index] + sign * step * direction, *leaves[index + 1 :]]))[0]
            for sign in (-1, 1)
        )
        assert abs(above - below) > 1e-12
        assert np.vdot(gradient, direction) == pytest.approx(float(above - below) / (2 * step), rel=1e-3), index


@pytest.fixture(scope="module")
def model():
    return jboost.train(squared, grid_data(), n_estimators=10)


def test_prediction_inside_jit_vmap_and_scan(model):
    X = jnp.asarray(grid_data()[0][:20])
    expected = model.predict(np.asarray(X))
    np.testing.assert_array_equal(jax.jit(jboost.Model.predict)(model, X), expected)
    np.testing.assert_array_equal(jax.vmap(lambda row: model.predict(row[None])[0])(X), expected)
    np.testing.assert_array_equal(jax.lax.map(model.predict, X.reshape(4, 5, 5)).ravel(), expected)
    np.testing.assert_allclose(
        model.start + model.leaves[np.arange(10), model.apply(np.asarray(X)), 0].sum(axis=1), expected, atol=1e-6
    )


def test_optax_can_fine_tune_the_leaves(model):
    (X, y), optimizer = grid_data(), optax.adam(0.01)

    def loss(leaves):
        return jnp.abs(model.replace(leaves=leaves).predict(X) - y).mean()

    def descend(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (leaves, _), _ = jax.lax.scan(descend, (jnp.asarray(model.leaves), optimizer.init(model.leaves)), length=50)
    assert loss(leaves) < 0.7 * loss(model.leaves)


def test_soft_predictions_tend_to_hard_ones_in_any_unit(model):
    X, y = grid_data()
    gaps = [abs(model.predict_soft(X, temperature) - model.predict(X)).max() for temperature in (0.3, 0.03, 1e-6)]
    assert gaps[0] > gaps[1] > 1e-4 > gaps[2]
    units = np.float32([1e-3, 1, 64, 1e5, 2])
    rescaled = jboost.train(squared, (X * units, y), n_estimators=10)
    np.testing.assert_allclose(rescaled.predict_soft(X * units, 0.2), model.predict_soft(X, 0.2), atol=1e-4)


def test_gradients_in_leaves_features_and_thresholds(model):
    X = grid_data()[0][:30].astype(float)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda leaf: leaf.astype(float) if leaf.dtype == np.float32 else leaf, model)

        def total(point):
            soft = wide.replace(thresholds=point["thresholds"]).predict_soft(point["X"], 0.2)
            return (soft**2).sum() + (wide.replace(leaves=point["leaves"]).predict(X) ** 2).sum()

        assert_gradient_is_the_finite_difference(
            total, {"X": X, "leaves": wide.leaves, "thresholds": np.asarray(wide.thresholds)}
        )
    moved = model.replace(thresholds=model.thresholds + 1)
    np.testing.assert_array_equal(moved.predict(X + 1), model.predict(X))


def cauchy(pred, y, *, shape):
    return jnp.log1p(((pred - y) / shape) ** 2)


def leaning(pred, y, *, shape):
    return jnp.maximum(0.7 * (shape * y - pred), -0.3 * (shape * y - pred))


def normal(pred, y, *, shape):
    return ((pred[0] - y) * jnp.exp(-pred[1])) ** 2 / 2 + shape * pred[1]


@pytest.mark.parametrize(
    ("loss", "n_outputs"), [(cauchy, 1), (leaning, 1), (normal, 2)], ids=["smooth search", "kinks", "coupled Newton"]
)
def test_gradients_through_training(loss, n_outputs):
    (X, y), (X_valid, y_valid) = grid_data(n_rows=200), grid_data(1, 100)
    data = jboost.Dataset(X, y)

    def validation_loss(point):
        weighted = data.replace(y=point["y"], sample_weight=point["weight"])
        settings = {name: point[name] for name in ("learning_rate", "reg_lambda", "reg_alpha") if name in point}
        model = jboost.train(
            loss, weighted, loss_params={"shape": point["shape"]}, n_outputs=n_outputs, n_estimators=3, max_depth=2, **settings
        )
        return squared(model.predict(X_valid).reshape(100, -1)[:, 0], y_valid).mean() + model.history["train"]["loss"][-1]

    point = {
        "y": y.astype(float),
        "weight": np.random.default_rng(0).uniform(1, 2, 200),
        "shape": 0.9,
        "learning_rate": 0.3,
        "reg_lambda": 2.0,
    }
    with jax.enable_x64(True):
        assert_gradient_is_the_finite_difference(
            validation_loss, jax.tree.map(np.asarray, point | ({"reg_alpha": 0.3} if loss is cauchy else {})), 1e-5
        )


@pytest.mark.slow
def test_gradients_in_the_weights_find_wrong_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 4))
    y, is_flipped = 1.0 * (X[:, 0] + X[:, 1] * X[:, 2] > 0), rng.random(1000) < 0.1
    data = jboost.Dataset(X[:1000], np.where(is_flipped, 1 - y[:1000], y[:1000]))

    def validation_loss(weight):
        model = jboost.train("logistic", data.replace(sample_weight=weight), n_estimators=40, max_depth=4)
        return optax.sigmoid_binary_cross_entropy(model.predict_raw(X[1000:]), y[1000:]).mean()

    assert roc_auc_score(is_flipped, jax.jit(jax.grad(validation_loss))(jnp.ones(1000))) >= 0.85


def test_vmap_gives_the_models_that_a_loop_gives():
    X, y = grid_data()
    data, rng = jboost.Dataset(X, y), np.random.default_rng(0)

    def fit(seed, rate, weight):
        state = jboost.init(
            squared,
            own := data.replace(sample_weight=weight),
            jboost.Params(n_estimators=5, subsample=0.7, random_state=seed, learning_rate=rate),
        )
        return jax.lax.scan(lambda state, _: jboost.step(state, own), state, length=5)[0].model

    inputs = np.arange(3), np.float32([0.1, 0.3, 0.5]), (rng.random((3, 1000)) < 0.8).astype(np.float32)
    models = jax.jit(jax.vmap(fit))(*inputs)
    for index, (seed, rate, weight) in enumerate(zip(*inputs, strict=True)):
        expected = jboost.train(
            squared, data.replace(sample_weight=weight), n_estimators=5, subsample=0.7, random_state=seed, learning_rate=rate
        )
        np.testing.assert_allclose(jax.tree.map(lambda leaf: leaf[index], models).predict(X), expected.predict(X), atol=1e-6)  # noqa: B023


def test_step_takes_derivatives_from_elsewhere():
    X, y = grid_data()
    data = jboost.Dataset(X, y)
    state = jboost.init(squared, data, jboost.Params(n_estimators=4, base_score=0), device="cpu")
    for _ in range(4):
        state, _ = jboost.step(state, data, derivatives=(state.scores + y, jnp.ones(1000)))
    assert_same_trees(state.model, jboost.train(squared, (X, -y), n_estimators=4, base_score=0, device="cpu"))


def test_a_dispersion_is_learned_stopped_early_and_resumed(tmp_path):
    def loss(pred, y, *, log_size):
        return jboost.objectives.negative_binomial(jnp.stack([pred, log_size]), y)

    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (16_000, 2))
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + X[:, 0] / 2)))
    settings = {"eval_set": (X[8000:], y[8000:]), "loss_params": {"log_size": jboost.Learnable(0, optax.adam(0.05))}}
    model = jboost.train(loss, (X[:8000], y[:8000]), early_stopping_rounds=10, n_estimators=300, **settings)
    assert np.exp(model.loss_params["log_size"]) == pytest.approx(3, rel=0.1) and model.n_estimators < 290
    jboost.train(loss, (X[:8000], y[:8000]), n_estimators=7, **settings).save(tmp_path / "model")
    resumed = jboost.train(
        loss, (X[:8000], y[:8000]), n_estimators=model.n_estimators - 7, init_model=jboost.load(tmp_path / "model"), **settings
    )
    assert_same_trees(resumed, model)
    assert_close((resumed.loss_params, resumed.carry), (model.loss_params, model.carry), rtol=0)


def test_the_cut_points_of_an_ordinal_model_are_recovered(tmp_path):
    rng, cuts = np.random.default_rng(0), np.array([-1, 0, 2.5])
    X = rng.integers(0, 3, (8000, 1))
    y = np.searchsorted(cuts, X[:, 0] + rng.logistic(size=8000))
    jboost.train("ordinal", (X, y), loss_params={"cuts": jboost.Learnable([0, 1, 2], optax.adam(0.05))}, n_estimators=200).save(
        tmp_path / "model"
    )
    model = jboost.load(tmp_path / "model")
    np.testing.assert_allclose(np.diff(model.loss_params["cuts"]), np.diff(cuts), rtol=0.1)
    np.testing.assert_allclose(model.predict([[1]])[0], np.diff(expit(cuts - 1), prepend=0, append=1), atol=0.03)
