"""Losses for times to an event, some of which are censored."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost.loss.objective import objective


def _as_pair(y: Any, names: tuple[str, str]) -> tuple[Any, Any]:
    if isinstance(y, Mapping) and set(y) == set(names):
        return y[names[0]], y[names[1]]
    if isinstance(y, tuple) and len(y) == 2:
        return y
    if getattr(y, "shape", ())[-1:] != (2,):
        raise TypeError(f"y must hold {names[0]} and {names[1]}: as a tuple, as a dict with those keys, or as two columns.")
    return y[..., 0], y[..., 1]


def times_and_events(y: Any) -> tuple[Any, Any]:
    """From a pair, or from XGBoost's single column in which a negative time is censored."""
    return (abs(y), y > 0) if getattr(y, "ndim", 0) == 1 else _as_pair(y, ("time", "event"))


def bounds(y: Any) -> tuple[Any, Any]:
    return _as_pair(y, ("lower", "upper"))


def _check_events(y: Any) -> tuple[np.ndarray, str]:
    time, event = times_and_events(y)
    return np.isfinite(time) & ((event == 0) | (event == 1)), "a finite time, and an event of 0 or 1"


@objective(link="exp", n_outputs=1, scope="batch", check_labels=_check_events)
def cox(pred: Array, y: Any, *, sample_weight: Array | None = None) -> Array:
    """Cox's partial likelihood with Breslow's rule for ties. `y` is `(time, event)`; predictions are hazard ratios."""
    time, event = times_and_events(y)
    weight = jnp.ones_like(pred) if sample_weight is None else sample_weight
    latest_first = jnp.argsort(-time)
    last_at_risk = jnp.searchsorted(-time[latest_first], -time, side="right") - 1
    shifted = pred - lax.stop_gradient(pred.max())
    at_risk = jnp.cumsum((weight * jnp.exp(shifted))[latest_first])[last_at_risk]
    return jnp.where(event > 0, weight * (jnp.log(jnp.where(event > 0, at_risk, 1)) - shifted), 0)


def _extreme_log_cdf(z: Array) -> Array:
    return jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -16, 4)))))


def _exp_then_linear(z: Array) -> Array:
    """`exp`, continued as a straight line before it can overflow."""
    return jnp.exp(jnp.minimum(z, 30)) * (1 + jax.nn.relu(z - 30))


# The logs of the density, of the share below z, and of the share above it.
_NOISE: dict[str, Any] = {
    "normal": (jax.scipy.stats.norm.logpdf, jax.scipy.special.log_ndtr, lambda z: jax.scipy.special.log_ndtr(-z)),
    "logistic": (lambda z: -jax.nn.softplus(z) - jax.nn.softplus(-z), jax.nn.log_sigmoid, lambda z: jax.nn.log_sigmoid(-z)),
    "extreme": (lambda z: z - _exp_then_linear(z), _extreme_log_cdf, lambda z: -_exp_then_linear(z)),
}


def _check_bounds(y: Any) -> tuple[np.ndarray, str]:
    lower, upper = bounds(y)
    return np.isfinite(lower) & (lower >= 0) & (upper >= lower) & (
        upper > 0
    ), "bounds with 0 <= lower <= upper, and upper above 0"


@objective(link="exp", n_outputs=1, check_labels=_check_bounds)
def aft(pred: Array, y: Any, *, distribution: str = "normal", scale: float = 1.0) -> Array:
    """Accelerated failure time: the log of the time is `pred` plus `scale` times noise from `distribution`.

    `y` is `(lower, upper)`: equal for a time that was seen, and with 0 or infinity for an open end.
    `distribution` is "normal", "logistic" or "extreme".
    """
    if distribution not in _NOISE:
        raise ValueError(f"distribution is {distribution!r}. Pass 'normal', 'logistic' or 'extreme'.")
    log_density, log_below, log_above = _NOISE[distribution]
    lower, upper = (jnp.asarray(bound, jnp.result_type(pred, float)) for bound in bounds(y))
    has_lower, has_upper = lower > 0, upper < jnp.inf
    log_lower, log_upper = jnp.log(jnp.where(has_lower, lower, 1)), jnp.log(jnp.where(has_upper, upper, 1))
    start, end = (log_lower - pred) / scale, (log_upper - pred) / scale

    # An interval is measured from the nearer tail, where the two shares do not cancel.
    is_late = ~has_upper | (has_lower & (start > 0))
    outer = jnp.where(is_late, jnp.where(has_lower, log_above(start), 0), log_below(end))
    is_closed = has_lower & has_upper & (lower < upper)
    gap = jnp.where(is_closed, jnp.where(is_late, log_above(end), log_below(start)) - outer, -1)
    censored = outer + jnp.where(is_closed, jnp.log(-jnp.expm1(jnp.clip(gap, -60, -1e-12))), 0)
    return -jnp.where(lower == upper, log_density(start) - log_lower - jnp.log(scale), censored)
