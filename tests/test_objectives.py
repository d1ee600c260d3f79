"""One contract for every built-in loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ENDS, assert_close, grid_data
from scipy import stats
from scipy.special import expit
from sklearn.ensemble import AdaBoostClassifier

import jboost
from jboost import objectives

N = 8000
SIDE = np.arange(N) % 2


class Case(NamedTuple):
    """`draw(rng, truth)` gives labels for each row's truth, which is one of the two `truths`."""

    truths: Any
    draw: Any
    params: dict = {}  # noqa: RUF012
    read: Any = lambda model: model.predict(ENDS)
    tolerance: float = 0.1


def symmetric(rng, truth):
    return truth + rng.normal(size=N) / 2


def coin(rng, truth):
    return (rng.random(truth.shape) < truth).astype(int)


def gap_between_sides(model):
    return model.predict_raw(ENDS) - model.predict_raw(ENDS)[0]


def censored_times(rng, truth):
    time, limit = rng.exponential(np.exp(-truth)), rng.exponential(2, N)
    return np.minimum(time, limit), time < limit


def intervals(rng, truth):
    time, kind = truth * rng.lognormal(size=N), rng.integers(0, 2, N)
    return np.where(kind, time, np.minimum(np.floor(time), 5)), np.where(kind, time, np.where(time > 5, np.inf, np.ceil(time)))


def winners(rng, truth):
    """In each group of two rows, one of each side, one is relevant."""
    second_wins = rng.random(N // 2) < expit(truth[1] - truth[0])
    return np.stack([~second_wins, second_wins], axis=1).ravel().astype(int)


def bivariate(rng, truth):
    first, second = rng.normal(size=(2, N))
    return truth[:, :2] + np.stack([first, truth[:, 2] * first + np.sqrt(1 - truth[:, 2] ** 2) * second], axis=1)


LEVELS = [0.1, 0.5, 0.9]
CASES = {
    "squared_error": Case([1, 3], symmetric),
    "squared_log_error": Case([1, 30], lambda rng, truth: (1 + truth) * rng.lognormal(0, 0.2, N) - 1),
    "absolute_error": Case([1, 3], lambda rng, truth: truth + rng.standard_cauchy(N)),
    "huber": Case([1, 3], lambda rng, truth: truth + rng.standard_cauchy(N)),
    "pseudo_huber": Case([1, 30], symmetric),
    "quantile": Case(
        [stats.norm.ppf(LEVELS, mean) for mean in (3, 5)], lambda rng, truth: rng.normal(truth[:, 1]), {"alpha": LEVELS}
    ),
    "expectile": Case([1.6, 4.8], lambda rng, truth: truth / 0.8 * rng.integers(0, 2, N), {"alpha": 0.8}),
    "poisson": Case([0.5, 40], lambda rng, truth: rng.poisson(truth)),
    "gamma": Case([0.01, 3000], lambda rng, truth: rng.gamma(2, truth / 2)),
    "tweedie": Case([1, 30], lambda rng, truth: rng.gamma(rng.poisson(1, N), truth)),
    "logistic": Case([0.3, 0.9], coin),
    "multilabel": Case([[0.3, 0.9], [0.6, 0.4]], coin),
    "hinge": Case([0, 1], lambda rng, truth: coin(rng, 0.3 + 0.4 * truth)),
    "exponential": Case([0.3, 0.9], coin),
    "focal": Case([0.3, 0.9], coin, {"gamma": 1e-3}),
    "softmax": Case([[0.2, 0.3, 0.5], [0.5, 0.25, 0.25]], lambda rng, truth: rng.multinomial(1, truth).argmax(axis=1)),
    "ordinal": Case(
        [0, 1.5], lambda rng, truth: np.searchsorted([0, 2], truth + rng.logistic(size=N)), {"cuts": [0.0, 2]}, gap_between_sides
    ),
    "pairwise": Case([0, 1.5], winners, read=gap_between_sides),
    "listwise_softmax": Case([0, 1.5], winners, read=gap_between_sides),
    "lambdamart_ndcg": Case([0, 1.5], winners, read=gap_between_sides),
    "lambdamart_map": Case([0, 1.5], winners, read=gap_between_sides),
    "cox": Case([0, 1], censored_times, read=gap_between_sides),
    "aft": Case([1, 4], intervals),
    "normal": Case([[1, 0.5], [300, 20]], lambda rng, truth: rng.normal(*truth.T)),
    "log_normal": Case([[1, 0.5], [3, 2]], lambda rng, truth: rng.lognormal(*truth.T)),
    "student_t": Case([[1, 0.5, 2], [30, 2, 4]], lambda rng, t: t[:, 0] + t[:, 1] * rng.standard_t(t[:, 2]), tolerance=0.15),
    "negative_binomial": Case([[2, 1], [30, 5]], lambda rng, t: rng.negative_binomial(t[:, 1], t[:, 1] / t.sum(axis=1))),
    "zero_inflated_poisson": Case([[2, 0.5], [6, 0.2]], lambda rng, t: rng.poisson(t[:, 0]) * coin(rng, 1 - t[:, 1])),
    "multivariate_normal": Case(
        [[1, 2, 0.8], [5, -3, -0.5]],
        bivariate,
        read=lambda model: np.c_[model.predict(ENDS)["mean"], model.predict(ENDS)["covariance"][:, 0, 1]],
    ),
    "dirichlet": Case([[1, 2, 3], [20, 5, 5]], lambda rng, t: (draws := rng.gamma(t)) / draws.sum(axis=1, keepdims=True)),
}


def labels_of(name):
    return CASES[name].draw(np.random.default_rng(0), np.array(CASES[name].truths, float)[SIDE])


def on_a_few_rows(name, **params):
    """The summed loss of twelve rows as a function of their scores, and the shape of those."""
    loss, y = getattr(objectives, name), jax.tree.map(lambda values: jnp.asarray(values[:12]), labels_of(name))
    params = CASES[name].params | params
    if loss.scope != "row":
        return lambda pred: loss(pred, y, **({"mask": jnp.arange(12) < 10} if loss.scope == "group" else {})).sum(), (12,)
    width = 5 if name == "multivariate_normal" else np.shape(CASES[name].truths)[1:]
    return lambda pred: jax.vmap(lambda pred, y: loss(pred, y, **params))(pred, y).sum(), (12, *np.atleast_1d(width).astype(int))


VARIANTS = (
    [(name, {}) for name in CASES]
    + [("aft", {"distribution": noise}) for noise in ("logistic", "extreme")]
    + [("focal", {"gamma": 0.5})]
)


def test_every_loss_has_a_case():
    assert set(CASES) == set(objectives.__all__)


@pytest.mark.parametrize(("name", "params"), VARIANTS, ids=str)
def test_derivatives_are_right_and_finite_at_extreme_scores(name, params):
    with jax.enable_x64(True):
        total, shape = on_a_few_rows(name, **params)
        point, direction = np.random.default_rng(1).normal(size=(2, *shape)) / 2
        along = jax.jit(lambda point: jax.jvp(jax.value_and_grad(total), (point,), (direction,)))
        (below, _), (_, slopes), (above, _) = (along(point + step * direction) for step in (-1e-6, 0, 1e-6))
        assert_close(slopes, jax.tree.map(lambda low, high: (high - low) / 2e-6, below, above), rtol=1e-4, atol=1e-6)
    total, _ = on_a_few_rows(name, **params)
    extremes = np.sign(point).astype(np.float32) * (15 if len(shape) > 1 and name != "softmax" else 40)
    results = jax.jit(lambda point: jax.jvp(jax.value_and_grad(total), (point,), (jnp.ones_like(point),)))(extremes)
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(results))


@pytest.mark.parametrize("name", CASES)
def test_known_parameters_are_recovered(name):
    case = CASES[name]
    data = jboost.Dataset(SIDE[:, None], labels_of(name), group=np.arange(N) // 2)
    model = jboost.train(name, data, loss_params=case.params, n_estimators=60, learning_rate=0.3)
    np.testing.assert_allclose(case.read(model), case.truths, rtol=case.tolerance)


@pytest.mark.parametrize(
    ("name", "raw", "y", "log_likelihood"),
    [
        ("normal", [1, 0.5], 2.0, stats.norm(1, np.exp(0.5)).logpdf),
        ("log_normal", [1, 0.5], 2.0, stats.lognorm(np.exp(0.5), scale=np.e).logpdf),
        ("student_t", [1, 0.5, 1], 2.0, stats.t(np.e, 1, np.exp(0.5)).logpdf),
        ("student_t", [1, 0.5, 12], 2.0, stats.t(np.exp(12), 1, np.exp(0.5)).logpdf),
        ("negative_binomial", [1, 0.5], 4, stats.nbinom(np.exp(0.5), expit(-0.5)).logpmf),
        ("negative_binomial", [1, 14], 4, stats.nbinom(np.exp(14), expit(13)).logpmf),
        ("zero_inflated_poisson", [1, 0], 0, lambda _: np.log(0.5 + 0.5 * np.exp(-np.e))),
        ("dirichlet", [0, 1, 2], np.array([0.2, 0.3, 0.5]), stats.dirichlet(np.exp([0, 1, 2])).logpdf),
        (
            "multivariate_normal",
            [1, 2, 0, 0, 1],
            np.array([0.5, 1]),
            stats.multivariate_normal([1, 2], [[2, -1], [-1, 1]]).logpdf,
        ),
        ("aft", 0.5, (1.0, 3.0), lambda y: np.log(np.diff(stats.lognorm(1, scale=np.exp(0.5)).cdf(y))[0])),
    ],
)
def test_likelihoods_are_scipys(name, raw, y, log_likelihood):
    assert jax.jit(getattr(objectives, name))(jnp.array(raw, float), y) == pytest.approx(-log_likelihood(y), rel=1e-5)


def test_many_quantiles_never_cross():
    X, y = grid_data()
    predictions = jboost.train("quantile", (X, y), loss_params={"alpha": np.linspace(0.1, 0.9, 9)}, max_depth=3).predict(X)
    assert (np.diff(predictions) >= 0).all()
    np.testing.assert_allclose((y[:, None] <= predictions).mean(axis=0), np.linspace(0.1, 0.9, 9), atol=0.04)


def test_exponential_stumps_match_adaboost():
    X = np.random.default_rng(0).normal(size=(12_000, 10))
    y = ((X**2).sum(axis=1) > 9.34).astype(int)
    model = jboost.train("exponential", (X[:2000], y[:2000]), max_depth=1, learning_rate=1, n_estimators=200)
    peer = AdaBoostClassifier(n_estimators=200).fit(X[:2000], y[:2000])
    assert np.mean((model.predict(X[2000:]) > 0.5) == y[2000:]) >= peer.score(X[2000:], y[2000:])


def test_scale_pos_weight_works_with_any_binary_loss():
    data = (SIDE[:, None], labels_of("exponential"))
    model = jboost.train("exponential", data, scale_pos_weight=4, n_estimators=60, learning_rate=0.3)
    np.testing.assert_allclose(model.predict(ENDS), [1.2 / 1.9, 3.6 / 3.7], rtol=0.03)


def test_a_numpyro_likelihood_is_a_one_line_loss():
    distributions = pytest.importorskip("numpyro.distributions")
    y = np.random.default_rng(0).gumbel(5 * SIDE, 1 + SIDE)
    model = jboost.train(
        lambda pred, y: -distributions.Gumbel(pred[0], jnp.exp(pred[1])).log_prob(y), (SIDE[:, None], y), n_outputs=2
    )
    np.testing.assert_allclose(model.predict(ENDS), [[0, 0], [5, np.log(2)]], atol=0.1)
