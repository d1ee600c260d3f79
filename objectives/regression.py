"""Losses for real labels. With several columns of labels, each has an output, and NaN marks a gap."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from jboost.objectives.labels import NOT_NEGATIVE, POSITIVE, REAL, domain, over_targets

from jboost.loss.objective import objective


@objective(check_labels=REAL, offset_output="all")
def squared_error(pred: Array, y: Array) -> Array:
    """Half the squared error, so that a row's curvature is 1. Fits the mean."""
    return over_targets(lambda y: (pred - y) ** 2 / 2, pred, y)


@objective(check_labels=domain("above -1", lambda y: y > -1), offset_output="all")
def squared_log_error(pred: Array, y: Array) -> Array:
    """Half the squared error of `log1p`, continued as a parabola where `pred` is close to -1 or below it."""
    inside = jnp.maximum(pred, -0.999)
    return over_targets(lambda y: (jnp.log1p(inside) + 1e3 * (pred - inside) - jnp.log1p(y)) ** 2 / 2, pred, y)


@objective(check_labels=REAL, offset_output="all")
def absolute_error(pred: Array, y: Array) -> Array:
    """Fits the median."""
    return over_targets(lambda y: jnp.abs(pred - y), pred, y)


@objective(check_labels=REAL, offset_output="all")
def huber(pred: Array, y: Array, *, delta: float = 1.0) -> Array:
    """Half the squared error up to `delta`, and linear beyond."""

    def loss(y: Array) -> Array:
        error = jnp.abs(pred - y)
        return jnp.where(error <= delta, (pred - y) ** 2 / 2, delta * (error - delta / 2))

    return over_targets(loss, pred, y)


@objective(check_labels=REAL, offset_output="all")
def pseudo_huber(pred: Array, y: Array, *, delta: float = 1.0) -> Array:
    """A smooth form of `huber`."""
    return over_targets(lambda y: delta**2 * (jnp.sqrt(1 + ((pred - y) / delta) ** 2) - 1), pred, y)


def _count_levels(y: Any, *, alpha: Any) -> int:
    if isinstance(alpha, np.ndarray | float | list | tuple):
        levels = np.ravel(alpha)
        if not ((levels > 0) & (levels < 1)).all() or (np.diff(levels) <= 0).any():
            raise ValueError(f"alpha is {levels.tolist()}. Pass a level between 0 and 1, or several in ascending order.")
    if np.ndim(y) > 1 and np.size(alpha) > 1:
        raise ValueError("There are several levels in alpha, and several columns of labels. Fit a model for each column.")
    return np.shape(y)[1] if np.ndim(y) > 1 else np.size(alpha)


def _tilt(error: Array, alpha: Any) -> Array:
    alpha = jnp.squeeze(jnp.asarray(alpha, error.dtype))
    return jnp.where(error > 0, 1 - alpha, alpha)


@objective(link="sort_levels", n_outputs=_count_levels, check_labels=REAL, offset_output="all")
def quantile(pred: Array, y: Array, *, alpha: Any = 0.5) -> Array:
    """The pinball loss at one level, or at several. Predictions at several are sorted, so they never cross."""
    return over_targets(lambda y: _tilt(pred - y, alpha) * jnp.abs(pred - y), pred, y).sum()


@objective(link="sort_levels", n_outputs=_count_levels, check_labels=REAL, offset_output="all")
def expectile(pred: Array, y: Array, *, alpha: Any = 0.5) -> Array:
    """Squared error that weighs the two sides as `quantile` does."""
    return over_targets(lambda y: _tilt(pred - y, alpha) * (pred - y) ** 2 / 2, pred, y).sum()


@objective(link="exp", check_labels=NOT_NEGATIVE, offset_output="all")
def poisson(pred: Array, y: Array) -> Array:
    """For counts; `pred` is the log of the mean. Pass the log of an exposure as the offset."""
    return over_targets(lambda y: jnp.exp(pred) - y * pred, pred, y)


@objective(link="exp", check_labels=POSITIVE, offset_output="all")
def gamma(pred: Array, y: Array) -> Array:
    """For positive amounts; `pred` is the log of the mean."""
    return over_targets(lambda y: y * jnp.exp(-pred) + pred, pred, y)


def _count_tweedie_targets(y: Any, *, power: Any) -> int:
    if isinstance(power, np.ndarray | float) and not 1 < power < 2:
        raise ValueError(f"power is {power}. Pass a number between 1 and 2; at 1 use poisson, and at 2 gamma.")
    return np.shape(y)[1] if np.ndim(y) > 1 else 1


@objective(link="exp", n_outputs=_count_tweedie_targets, check_labels=NOT_NEGATIVE, offset_output="all")
def tweedie(pred: Array, y: Array, *, power: float = 1.5) -> Array:
    """For amounts that are often exactly 0; `pred` is the log of the mean, and `power` lies between 1 and 2."""
    return over_targets(
        lambda y: jnp.exp((2 - power) * pred) / (2 - power) - y * jnp.exp((1 - power) * pred) / (1 - power), pred, y
    )
