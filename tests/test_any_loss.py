"""Losses that stall or derail Newton's method, each written as a user would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ENDS, LONG, ONE_SHOT, STEP, fit_step, grid_data, run_python, squared, step_labels

import jboost


def absolute(pred, y):
    return jnp.abs(pred - y)


def pinball(pred, y):
    return jnp.maximum(0.9 * (y - pred), -0.1 * (y - pred))


def huber(pred, y):
    return jnp.where(jnp.abs(pred - y) <= 1, (pred - y) ** 2 / 2, jnp.abs(pred - y) - 0.5)


def fair(pred, y):
    return jnp.abs(pred - y) - jnp.log1p(jnp.abs(pred - y))


def cauchy(pred, y):
    return jnp.log1p((pred - y) ** 2)


def test_absolute_error_finds_medians():
    noise = np.array([-2, -1, 0, 1, 100])
    np.testing.assert_allclose(fit_step(absolute, 10 + noise, 500 + noise, **LONG), [10, 500], atol=0.5)
    np.testing.assert_allclose(fit_step(absolute, 10 + noise, 500 + noise, **ONE_SHOT), [10, 500], atol=1e-3)


@pytest.mark.parametrize("scale", [1, 1e6, 1e-6])
def test_pinball_at_any_scale(scale):
    a, b = fit_step(pinball, scale * np.arange(1, 201), scale * np.arange(1001, 1201), **LONG) / scale
    assert 179 <= a <= 182 and 1179 <= b <= 1182


@pytest.mark.parametrize("loss", [huber, fair])
def test_nearly_flat_curvature_never_raises_the_loss(loss):
    model = jboost.train(loss, (STEP, step_labels(0, 120)), **LONG)
    np.testing.assert_allclose(model.predict(ENDS), [0, 120], atol=0.5)
    losses = model.history["train"]["loss"]
    assert np.diff(losses).max() <= 1e-6 * losses[0]


@pytest.mark.parametrize("base_score", [None, 0])
def test_a_start_at_a_local_maximum(base_score):
    np.testing.assert_allclose(fit_step(cauchy, -3, 3, base_score=base_score, **LONG), [-3, 3], atol=0.05)


@pytest.mark.parametrize("gamma", [0.5, 1.5, 2])
def test_a_naive_focal_loss_stays_finite(gamma):
    def focal(pred, y, *, gamma):
        p = jax.nn.sigmoid(pred)
        return -y * (1 - p) ** gamma * jnp.log(p) - (1 - y) * p**gamma * jnp.log(1 - p)

    model = jboost.train(focal, (STEP, step_labels(0, 1)), loss_params={"gamma": float(gamma)}, n_estimators=1000)
    a, b = model.predict(ENDS)
    assert a < -3 < 3 < b
    assert all(np.isfinite(field).all() for field in jax.tree.leaves(model))


def test_tiny_hessians():
    predictions = fit_step(lambda pred, y: (jnp.log1p(pred) - jnp.log1p(y)) ** 2, 1e5, 3e5, **LONG)
    np.testing.assert_allclose(predictions, [1e5, 3e5], rtol=0.01)


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [(squared, [1, 2, 3, 4, 100], 22), (absolute, [1, 2, 3, 4, 100], 3), ("logistic", [1] * 10 + [0] * 90, -2.1972246)],
)
def test_the_start_minimises_the_loss(loss, y, expected):
    model = jboost.train(loss, (np.zeros((len(y), 1)), y), n_estimators=0)
    assert model.predict_raw([[0]])[0] == pytest.approx(expected, rel=2e-6)


def test_a_nan_gradient_at_a_kink_counts_as_level():
    predictions = fit_step(lambda pred, y: jnp.sqrt((pred - y) ** 2), [0, 0, 1], [0, 5, 5], base_score=0, **LONG)
    np.testing.assert_allclose(predictions, [0, 5], atol=0.01)


def test_a_nan_gradient_elsewhere_is_an_error():
    def careless(pred, y):
        return squared(pred, y + 1) + jnp.where(y > 0, jnp.sqrt(y * jnp.exp(pred)), 0)

    with pytest.raises(FloatingPointError, match=r"round 1 .* 200 of the rows, such as row 200.* jnp.where"):
        fit_step(careless, 3, 0)


def normal(pred, y):
    return (y - pred[0]) ** 2 / (2 * jnp.exp(2 * pred[1])) + pred[1]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("multi_strategy", ["multi_output_tree", "one_output_per_tree"])
def test_outputs_on_different_scales(scale, multi_strategy):
    settings = {"n_outputs": 2, "multi_strategy": multi_strategy, **LONG}
    means, log_scales = fit_step(normal, scale * np.array([9, 11]), scale * np.array([15, 25]), **settings).T
    np.testing.assert_allclose([means / scale, np.exp(log_scales) / scale], [[10, 20], [1, 5]], rtol=0.02)
    assert np.isfinite(fit_step(normal, scale * 10, scale * np.array([15, 25]), **settings)).all()


def test_coupled_outputs_are_solved_together():
    mixing = np.array([[1.0, 0.9], [0.9, 1]])
    y = np.repeat([[1.0, 2], [5, -1]], 200, axis=0)
    model = jboost.train(lambda pred, y: ((pred @ mixing - y) ** 2).sum(), (STEP, y), base_score=0, **ONE_SHOT)
    np.testing.assert_allclose(model.predict(ENDS) @ mixing, y[[0, -1]], rtol=1e-3)


def test_a_column_of_labels_for_each_output_unless_the_loss_unpacks_them():
    y = np.repeat([[1.0, 2], [5, -1]], 200, axis=0)
    np.testing.assert_allclose(jboost.train(squared, (STEP, y), **ONE_SHOT).predict(ENDS), y[[0, -1]], rtol=1e-5)
    np.testing.assert_allclose(
        jboost.train(lambda pred, y: squared(pred, y[0] + y[1]), (STEP, y), **ONE_SHOT).predict(ENDS), [3, 4], rtol=1e-5
    )


def test_missing_targets_are_masked():
    y = np.repeat([[1.0, 2], [5, -1]], 200, axis=0)
    gappy = np.where(np.random.default_rng(0).random(y.shape) < 0.3, np.nan, y)
    np.testing.assert_allclose(jboost.train("squared_error", (STEP, gappy), **ONE_SHOT).predict(ENDS), y[[0, -1]], rtol=1e-5)


def test_a_loss_over_all_rows_has_its_diagonal_curvature():
    @jboost.objective(scope="batch")
    def cox(pred, time):
        assert pred.shape == (2,)
        return (jax.nn.logsumexp(jnp.where(time[None] >= time[:, None], pred[None], -jnp.inf), axis=1) - pred).sum()

    model = jboost.train(cox, (ENDS, [1.0, 2]), base_score=0, min_child_weight=0, **ONE_SHOT)
    np.testing.assert_allclose(model.trees.cover[0, 1:], [0.25, 0.25])
    np.testing.assert_allclose(model.predict(ENDS), [2, -2])


def test_a_fairness_penalty():
    @jboost.objective(scope="batch")
    def loss(pred, y, *, side, strength):
        return jnp.mean((pred - y) ** 2) + strength * jnp.mean(pred * side) ** 2

    data = jboost.Dataset(STEP, step_labels(-1, 1), extras={"side": step_labels(-1, 1)})
    model = jboost.train(loss, data, loss_params={"strength": 99.0}, **LONG)
    np.testing.assert_allclose(model.predict(ENDS), [-0.01, 0.01], atol=1e-4)
    assert model.history["train"]["loss"][-1] == pytest.approx(0.99, rel=1e-4)
    with pytest.raises(ValueError, match="sample_weight varies within a batch"):
        jboost.train(loss, data.replace(sample_weight=step_labels(1, 2)), loss_params={"strength": 1.0})


def test_groups_of_any_size_in_any_order():
    def centred(pred, y, where):
        errors = pred - y
        return squared(errors, errors.mean(where=where))

    rng = np.random.default_rng(0)
    sizes = [1, 2, 3, 5, 9, 280, 700]
    group = rng.permutation(np.repeat(list("gfedcba"), sizes))
    X, y = grid_data()
    shifts = 100 * np.unique(group, return_inverse=True)[1]
    data = jboost.Dataset(X, y + shifts, group=group)
    model = jboost.train(jboost.objective(centred, scope="group"), data, n_estimators=40)
    plain = jboost.train(squared, (X, y), n_estimators=40)
    assert np.std(model.predict(X) - y) == pytest.approx(np.std(plain.predict(X) - y), rel=0.05)
    assert sum(members.size for members in jboost.loss.rows.read_rows(data, "group").buckets.members) < 1.1 * len(y)


def test_curvature_can_be_forced():
    X, y = grid_data()

    def final_loss(loss, curvature):
        return jboost.train(loss, (X, y), n_estimators=30, curvature=curvature).history["train"]["loss"][-1]

    assert (
        final_loss(squared, "newton") == final_loss(squared, "auto") == pytest.approx(final_loss(squared, "constant"), rel=0.05)
    )
    assert final_loss(absolute, "constant") == final_loss(absolute, "auto") < 0.5 * final_loss(absolute, "newton")


@pytest.mark.slow
def test_five_hundred_classes_fit_in_memory():
    code = """
        import numpy as np, jboost
        X = np.random.default_rng(0).random((20_000, 20))
        model = jboost.train("softmax", (X, (X[:, 0] * 500).astype(int)), n_estimators=3)
        print(*model.history["train"]["loss"][[0, -1]])
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    """
    first, last, kilobytes = map(float, run_python(code).split())
    assert last < first < np.log(500) and kilobytes < 2 << 20
