"""The domains of labels, and gaps among several targets."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def domain(
    phrase: str, is_valid: Callable[[np.ndarray], np.ndarray], *, gaps: bool = True
) -> Callable[[Any], tuple[np.ndarray, str]]:
    """A `check_labels` for one array of finite numbers. With `gaps`, one of a row's several targets may be NaN."""

    def check(y: Any) -> tuple[np.ndarray, str]:
        if not isinstance(y, np.ndarray):
            raise TypeError(f"y is a {type(y).__name__}, but this loss takes one array of labels, each {phrase}.")
        return (np.isfinite(y) & is_valid(y)) | (np.isnan(y) & (gaps and y.ndim > 1)), phrase

    return check


REAL = domain("finite", np.isfinite)
POSITIVE = domain("above 0", lambda y: y > 0)
NOT_NEGATIVE = domain("0 or more", lambda y: y >= 0)
PROBABILITY = domain("from 0 to 1", lambda y: (y >= 0) & (y <= 1))
BINARY = domain("0 or 1", lambda y: (y == 0) | (y == 1))


def over_targets(loss: Callable[[Array], Array], pred: Array, y: Array) -> Array:
    """The sum of `loss(y)` over a row's targets, apart from those that are NaN."""
    y = jnp.asarray(y, jnp.result_type(pred, float))
    if y.ndim == 0:
        return loss(y)
    return jnp.where(jnp.isnan(y), 0, loss(jnp.where(jnp.isnan(y), 1, y))).sum()
