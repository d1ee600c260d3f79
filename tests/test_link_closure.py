"""A model keeps the values that its link read during the fit."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, run_python, squared

import jboost
from jboost.loss.links import as_link
from jboost.loss.recorded_link import record_link

X = np.resize([0.0, 1.0, 2.0], 300)[:, None]
Y = np.resize([1.0, 5.0, 9.0], 300)
EXACT_PARAMS = {"n_estimators": 1, "max_depth": 2, "learning_rate": 1, "reg_lambda": 0}


@pytest.fixture(scope="module")
def changed():
    """A model, and its objective, whose link's variables all changed after the fit."""
    variables = {"factor": 1.0, "is_negated": False}
    array = np.ones(1, np.float32)
    scalar_array = np.zeros((), np.float32)
    nested_array = np.ones(1, np.float32)
    multiply_nested = jax.jit(lambda score: (score[None] * nested_array).sum())

    def link(score):
        score = multiply_nested((variables["factor"] * score[None] * array).sum() + scalar_array)
        return -score if variables["is_negated"] else score

    objective = jboost.objective(squared, link=link)
    model = jboost.train(objective, (X, Y), **EXACT_PARAMS)
    variables.update(factor=100.0, is_negated=True)
    for values in (array, scalar_array, nested_array):
        values[...] = 7
    return model, objective


@pytest.mark.parametrize("row_count", [1, 3, 300])
def test_predict_uses_values_from_fit_for_every_batch_size(changed, row_count):
    np.testing.assert_allclose(changed[0].predict(X[:row_count]), Y[:row_count], rtol=1e-6)


@pytest.mark.parametrize(
    "predict",
    [
        lambda model: jax.jit(model.predict)(jnp.asarray(X[:3])),
        lambda model: model.predict_soft(X[:3], 1e-7),
        lambda model: model.prune(0)[:1].predict(X[:3]),
        lambda model: pickle.loads(pickle.dumps(model)).predict(X[:3]),
        lambda model: copy.deepcopy(model).predict(X[:3]),
    ],
    ids=["jit", "soft", "derived", "pickle", "deepcopy"],
)
def test_other_entry_points_use_values_from_fit(changed, predict):
    np.testing.assert_allclose(predict(changed[0]), [1, 5, 9], rtol=1e-5)


@pytest.mark.slow
def test_pickle_predicts_in_process_without_link_function(changed, tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(changed[0]))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).predict([[0], [1], [2]]).round(3).tolist())"
    assert run_python(code, tmp_path / "model") == "[1.0, 5.0, 9.0]"


def test_load_rejects_link_that_differs_from_fit(changed, tmp_path):
    model, objective = changed
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="values from the fit"):
        jboost.load(tmp_path / "model", objective=objective)
    factor = [1.0]
    loaded = jboost.load(tmp_path / "model", objective=jboost.objective(squared, link=lambda score: factor[0] * score))
    factor[0] = 100.0
    np.testing.assert_allclose(loaded.predict(X[:3]), [1, 5, 9], rtol=1e-6)


def test_train_rejects_untraceable_link():
    with pytest.raises(TypeError, match=r"link cannot be traced"):
        jboost.train(jboost.objective(squared, link=lambda score: np.exp(score)), (X, Y), **EXACT_PARAMS)


@jax.custom_jvp
def round_with_unit_slope(score):
    return jnp.round(score)


@jax.custom_vjp
def double_with_reversed_gradient(score):
    return 2 * score


round_with_unit_slope.defjvps(lambda tangent, *_: tangent)
double_with_reversed_gradient.defvjp(lambda score: (2 * score, None), lambda _, cotangent: (-cotangent,))

LINKS = {
    "dict": lambda score, *, shift, mode: {"low": score[0] - shift, mode: (jax.nn.softplus(score), jnp.argmax(score) * 1.0)},
    "control_flow": lambda score: jax.lax.cond(
        score[0] > 0, lambda: jax.lax.fori_loop(0, 3, lambda _, total: total * jax.nn.relu(score) + 1, score), lambda: -score
    ),
    "indexing": lambda score: jnp.sort(score.at[0].add(score[1])).cumsum() + jnp.interp(score, np.arange(3.0), np.ones(3)),
    "linear_algebra": lambda score: jnp.linalg.solve(jnp.outer(score, score) + jnp.eye(2), jax.nn.softmax(score)),
    "custom_rules": lambda score: jax.checkpoint(round_with_unit_slope)(score) + double_with_reversed_gradient(score),
    "random": lambda score: jax.scipy.special.expit(score[0] + jax.random.normal(jax.random.key(0), (8,))).mean(),
}


@pytest.mark.parametrize("name", LINKS)
def test_unpickled_link_has_values_and_gradients_of_original(name):
    link = as_link(LINKS[name])
    loss_params = {"shift": np.float32(0.5)}
    restored = pickle.loads(pickle.dumps(record_link(link, 2, loss_params, {"mode": "high"})))

    def evaluate_link(link):
        def compute_total(scores, loss_params):
            outputs = link(scores, loss_params | {"mode": "high"})
            return sum(leaf.sum() for leaf in jax.tree.leaves(outputs)), outputs

        return jax.jit(jax.grad(compute_total, (0, 1), has_aux=True))(jnp.array([[0.0, 0.3], [1.2, -0.7]]), loss_params)

    assert_close(evaluate_link(restored), evaluate_link(link), rtol=1e-6)


def test_link_recorded_in_float64_runs_in_both_precisions():
    with jax.enable_x64(True):
        link = record_link(as_link(lambda score: score + 0.1), 1, {}, {})
        assert link(jnp.full((1, 1), 1e9), {}).item() == 1e9 + 0.1
    assert link(jnp.ones((1, 1)), {}).item() == np.float32(1) + np.float32(0.1)
