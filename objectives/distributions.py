"""Negative log likelihoods, with an output for each parameter of a distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array
from jboost.objectives.labels import NOT_NEGATIVE, POSITIVE, REAL, domain

from jboost.loss.links import split_mean_and_factor
from jboost.loss.objective import objective

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@objective(link="location_and_scales", n_outputs=2, check_labels=REAL, offset_output=0)
def normal(pred: Array, y: Array) -> Array:
    """Predicts the mean and the standard deviation."""
    mean, log_scale = pred
    return ((y - mean) * jnp.exp(-log_scale)) ** 2 / 2 + log_scale + _LOG_ROOT_TWO_PI


@objective(link="location_and_scales", n_outputs=2, check_labels=POSITIVE, offset_output=0)
def log_normal(pred: Array, y: Array) -> Array:
    """Predicts the mean and the standard deviation of `log(y)`."""
    return normal(pred, jnp.log(y)) + jnp.log(y)


def _log_rising(base: Array, count: Array | float) -> Array:
    """`gammaln(base + count) - gammaln(base)`; by Stirling's series for a large base, where that would cancel."""
    small, large = jnp.where(base < 16, base, 1), jnp.where(base < 16, 16, base)
    series = (
        (large - 0.5) * jnp.log1p(count / large) + count * (jnp.log(large + count) - 1) + (1 / (large + count) - 1 / large) / 12
    )
    return jnp.where(base < 16, gammaln(small + count) - gammaln(small), series + (large**-3 - (large + count) ** -3) / 360)


@objective(link="location_and_scales", n_outputs=3, check_labels=REAL, offset_output=0)
def student_t(pred: Array, y: Array) -> Array:
    """Predicts the location, the scale and the degrees of freedom."""
    location, log_scale, log_freedom = pred
    freedom, squared = jnp.exp(log_freedom), ((y - location) * jnp.exp(-log_scale)) ** 2
    return (
        (freedom + 1) / 2 * jnp.log1p(squared / freedom)
        + log_scale
        + (log_freedom + math.log(math.pi)) / 2
        - _log_rising(freedom / 2, 0.5)
    )


@objective(link="exp", n_outputs=2, check_labels=NOT_NEGATIVE, offset_output=0)
def negative_binomial(pred: Array, y: Array) -> Array:
    """Predicts the mean and the size `r`, for counts whose variance is `mean + mean**2 / r`."""
    log_mean, log_size = pred
    size, y = jnp.exp(log_size), jnp.asarray(y, pred.dtype)
    return (
        size * jax.nn.softplus(log_mean - log_size)
        + y * jax.nn.softplus(log_size - log_mean)
        + gammaln(y + 1)
        - _log_rising(size, y)
    )


@objective(link="mean_and_share", n_outputs=2, check_labels=NOT_NEGATIVE, offset_output=0)
def zero_inflated_poisson(pred: Array, y: Array) -> Array:
    """Predicts the Poisson mean, and the share of rows that are 0 whatever it is."""
    log_mean, log_odds = pred
    y = jnp.asarray(y, pred.dtype)
    counted = jnp.exp(log_mean) - y * log_mean + gammaln(y + 1)
    return jax.nn.softplus(log_odds) + jnp.where(y == 0, -jnp.logaddexp(log_odds, -counted), counted)


def _count_columns(y: Any) -> int:
    if np.ndim(y) != 2:
        raise ValueError("This loss takes a vector of labels for each row. Pass y with two or more columns.")
    return y.shape[1]


def _count_normal_parameters(y: Any) -> int:
    return _count_columns(y) * (_count_columns(y) + 3) // 2


@objective(link="mean_and_covariance", n_outputs=_count_normal_parameters, check_labels=domain("finite", np.isfinite, gaps=False))
def multivariate_normal(pred: Array, y: Array) -> Array:
    """Predicts a dict of each row's `"mean"` and `"covariance"`."""
    mean, factor = split_mean_and_factor(pred)
    return (
        (((factor * (y - mean)[None]).sum(axis=1)) ** 2).sum() / 2 + pred[len(y) : 2 * len(y)].sum() + len(y) * _LOG_ROOT_TWO_PI
    )


def _check_shares(y: Any) -> tuple[np.ndarray, str]:
    _count_columns(y)
    return (y > 0).all(axis=1) & np.isclose(y.sum(axis=1), 1, atol=1e-3), "rows of positive shares that sum to 1"


@objective(link="exp", n_outputs=_count_columns, check_labels=_check_shares, offset_output="all")
def dirichlet(pred: Array, y: Array) -> Array:
    """For shares of a whole. Predicts the concentrations."""
    concentration = jnp.exp(pred)
    return (gammaln(concentration) - (concentration - 1) * jnp.log(y)).sum() - gammaln(concentration.sum())
