"""Metrics that are a weighted mean over rows. With several targets they average over those that are not NaN."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array

from jboost.metrics.declaration import metric
from jboost.objectives import regression
from jboost.objectives.survival import aft, bounds


def as_weights(weight: Any, like: Any) -> Array:
    return jnp.ones(len(like), float) if weight is None else jnp.asarray(weight, float)


def _mean(values: Array, weight: Any, is_known: Any = True) -> Array:
    weights = jnp.where(is_known, jnp.broadcast_to(as_weights(weight, values), values.T.shape).T, 0)
    return (jnp.where(weights > 0, values, 0) * weights).sum() / weights.sum()


def _mean_of(term: Any, prediction: Any, y: Any, weight: Any) -> Array:
    prediction, y = jnp.asarray(prediction, float), jnp.asarray(y, float)
    if prediction.shape != y.shape:
        raise ValueError(
            f"This metric compares like with like, but predictions have shape {prediction.shape} and labels {y.shape}."
        )
    return _mean(term(prediction, y), weight, ~jnp.isnan(y))


def _clipped(probability: Array) -> Array:
    return jnp.maximum(probability, 1e-16)


@metric(higher_is_better=False)
def rmse(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Root mean squared error."""
    return jnp.sqrt(_mean_of(lambda p, y: (p - y) ** 2, prediction, y, weight))


@metric(higher_is_better=False)
def rmsle(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """`rmse` of `log1p`."""
    return rmse(jnp.log1p(prediction), jnp.log1p(y), weight)


@metric(higher_is_better=False)
def mae(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Mean absolute error."""
    return _mean_of(lambda p, y: jnp.abs(p - y), prediction, y, weight)


@metric(higher_is_better=False)
def mape(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Mean absolute error as a share of the label."""
    return _mean_of(lambda p, y: jnp.abs(p - y) / _clipped(jnp.abs(y)), prediction, y, weight)


@metric(higher_is_better=False)
def pseudo_huber(prediction: Array, y: Array, weight: Array | None = None, *, delta: float = 1.0) -> Array:
    """The mean of the loss of that name."""
    return _mean_of(jnp.vectorize(lambda p, y: regression.pseudo_huber(p, y, delta=delta)), prediction, y, weight)


@metric(higher_is_better=False)
def logloss(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Log loss of the probability of class 1."""
    return _mean_of(lambda p, y: -y * jnp.log(_clipped(p)) - (1 - y) * jnp.log(_clipped(1 - p)), prediction, y, weight)


@metric(higher_is_better=False)
def error(prediction: Array, y: Array, weight: Array | None = None, *, threshold: float = 0.5) -> Array:
    """The share of wrong classes, where a prediction above `threshold` is class 1."""
    return _mean_of(lambda p, y: jnp.where(p > threshold, 1 - y, y), prediction, y, weight)


def class_shares(prediction: Any, y: Any) -> Array:
    if jnp.ndim(prediction) != 2:
        raise ValueError("This metric needs a probability for each class. With one for class 1 alone, use logloss or error.")
    y = jnp.asarray(y, float)
    return y if y.ndim == 2 else (y[:, None] == jnp.arange(prediction.shape[1], dtype=y.dtype)[None]).astype(y.dtype)


@metric(higher_is_better=False)
def mlogloss(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Log loss of a probability for each class."""
    return _mean(-(class_shares(prediction, y) * jnp.log(_clipped(prediction))).sum(axis=1), weight)


@metric(higher_is_better=False)
def merror(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """The share of rows whose most probable class is wrong."""
    if jnp.ndim(prediction) == 1 and jnp.issubdtype(prediction.dtype, jnp.integer):
        return _mean_of(lambda p, y: (p != y).astype(float), prediction, y, weight)
    return _mean(1 - class_shares(prediction, y)[jnp.arange(len(y)), jnp.argmax(prediction, axis=1)], weight)


@metric(higher_is_better=False)
def poisson_deviance(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Mean Poisson deviance."""
    return _mean_of(lambda p, y: 2 * (xlogy(y, y / p) - y + p), prediction, y, weight)


@metric(higher_is_better=False)
def gamma_deviance(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Mean gamma deviance."""
    return _mean_of(lambda p, y: 2 * (jnp.log(p / y) + y / p - 1), prediction, y, weight)


@metric(higher_is_better=False)
def tweedie_deviance(prediction: Array, y: Array, weight: Array | None = None, *, power: float = 1.5) -> Array:
    """Mean Tweedie deviance, for a `power` between 1 and 2."""

    def term(p: Array, y: Array) -> Array:
        return 2 * (
            y ** (2 - power) / ((1 - power) * (2 - power)) - y * p ** (1 - power) / (1 - power) + p ** (2 - power) / (2 - power)
        )

    return _mean_of(term, prediction, y, weight)


@metric(higher_is_better=False)
def aft_nloglik(
    prediction: Array, y: Any, weight: Array | None = None, *, distribution: str = "normal", scale: float = 1.0
) -> Array:
    """The mean of the `aft` loss, from predicted times."""
    return _mean(aft(jnp.log(prediction), y, distribution=distribution, scale=scale), weight)


@metric(higher_is_better=True)
def interval_accuracy(prediction: Array, y: Any, weight: Array | None = None) -> Array:
    """The share of predictions that lie within their `(lower, upper)` labels."""
    lower, upper = (jnp.asarray(bound, float) for bound in bounds(y))
    return _mean(((lower <= prediction) & (prediction <= upper)).astype(float), weight)
