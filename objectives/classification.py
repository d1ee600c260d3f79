"""Losses for classes, which are numbered from 0."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from jboost.objectives.labels import BINARY, PROBABILITY, domain, over_targets

from jboost.loss.objective import objective

MAX_CLASSES = 10_000
_CLASSES = domain(f"whole numbers from 0 to {MAX_CLASSES - 1:,}", lambda y: (y >= 0) & (y < MAX_CLASSES) & (y == y // 1))


def _cross_entropy(pred: Array, y: Array | int) -> Array:
    # In this form no term cancels, so a sure row keeps its tiny gradient and curvature. `where` gives |pred| a slope at 0.
    is_positive = pred >= 0
    size = jnp.where(is_positive, pred, -pred)
    return jnp.log1p(jnp.exp(-size)) + size * jnp.where(is_positive, 1 - y, y)


@objective(link="sigmoid", check_labels=PROBABILITY, offset_output="all")
def logistic(pred: Array, y: Array) -> Array:
    """Log loss for two classes; `pred` is the log odds. A label may be a probability."""
    return over_targets(lambda y: _cross_entropy(pred, y), pred, y)


@objective(link="sigmoid", check_labels=PROBABILITY, offset_output="all")
def multilabel(pred: Array, y: Array) -> Array:
    """`logistic` for each column of labels. NaN marks a label that is not known."""
    return logistic(pred, y)


@objective(link="step", check_labels=BINARY, offset_output="all")
def hinge(pred: Array, y: Array) -> Array:
    """The loss of a support vector machine. Predictions are 0 or 1."""
    return over_targets(lambda y: jax.nn.relu(1 - (2 * y - 1) * pred), pred, y)


@objective(link="sigmoid_of_double", check_labels=BINARY, offset_output="all")
def exponential(pred: Array, y: Array) -> Array:
    """AdaBoost's loss; `pred` is half the log odds."""
    return over_targets(lambda y: jnp.exp((1 - 2 * y) * pred), pred, y)


@objective(link="sigmoid", check_labels=BINARY, offset_output="all")
def focal(pred: Array, y: Array, *, gamma: float = 2.0) -> Array:
    """Log loss times the probability of the wrong class to the power `gamma`."""
    return over_targets(lambda y: jnp.exp(-gamma * _cross_entropy(pred, 1 - y)) * _cross_entropy(pred, y), pred, y)


def _count_classes(y: Any) -> int:
    return y.shape[1] if y.ndim > 1 else max(int(y.max()) + 1, 2)


def _check_classes(y: Any) -> tuple[np.ndarray, str]:
    if np.ndim(y) > 1:
        return (y >= 0).all(axis=1) & np.isclose(y.sum(axis=1), 1, atol=1e-3), "rows of probabilities that sum to 1"
    return _CLASSES(y)


@objective(link="softmax", n_outputs=_count_classes, check_labels=_check_classes)
def softmax(pred: Array, y: Array) -> Array:
    """Log loss for any number of classes. A label is a class, or a row of probabilities."""
    shifted = pred - jax.lax.stop_gradient(pred.max())
    shares = y if jnp.ndim(y) else (jnp.arange(len(pred)) == jnp.asarray(y).astype(int)).astype(pred.dtype)
    loss = jnp.log(jnp.exp(shifted).sum()) - (shares * shifted).sum()
    return loss if jnp.ndim(y) else jnp.where(jnp.asarray(y).astype(int) < len(pred), loss, jnp.nan)


def _count_ordinal_outputs(y: Any, *, cuts: Any) -> int:
    if isinstance(y, np.ndarray) and y.max() > np.size(cuts):
        raise ValueError(
            f"There are {np.size(cuts)} cuts, but the labels go up to {y.max()}. Give one cut between each two classes."
        )
    return 1


@objective(link="ordered_classes", n_outputs=_count_ordinal_outputs, check_labels=_CLASSES)
def ordinal(pred: Array, y: Array, *, cuts: Array) -> Array:
    """Proportional odds: the class is the number of `cuts` below `pred` plus logistic noise.

    Pass the cuts as a `Learnable`. Predictions are a probability for each class.
    """
    cuts, y = jnp.sort(jnp.asarray(cuts, jnp.result_type(pred, float))), jnp.asarray(y).astype(int)
    has_lower, has_upper = y > 0, y < len(cuts)
    lower, upper = cuts[jnp.maximum(y - 1, 0)], cuts[jnp.minimum(y, len(cuts) - 1)]
    width = jnp.where(has_lower & has_upper, -jnp.log(-jnp.expm1(jnp.minimum(lower - upper, -1e-6))), 0)
    return (
        jnp.where(has_lower, _cross_entropy(pred - lower, 1), 0)
        + jnp.where(has_upper, _cross_entropy(pred - upper, 0), 0)
        + width
    )
