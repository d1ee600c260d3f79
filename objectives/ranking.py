"""Losses that order the rows of each group. A label is a grade of relevance, and higher is better."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array
from jboost.objectives.labels import BINARY, NOT_NEGATIVE, REAL, domain

from jboost.loss.objective import objective


@objective(scope="group", n_outputs=1, check_labels=NOT_NEGATIVE)
def listwise_softmax(pred: Array, y: Array, *, mask: Array) -> Array:
    """Cross-entropy between the labels and the softmax of the group's scores."""
    shifted = jnp.where(mask, pred - lax.stop_gradient(pred.max()), 0)
    grades = jnp.where(mask, y, 0).astype(pred.dtype)
    return grades.sum() * jnp.log(jnp.where(mask, jnp.exp(shifted), 0).sum()) - (grades * shifted).sum()


def _lambdamart(pred: Array, y: Array, mask: Array, top_k: int, change: Callable[[Array, int], Array]) -> Array:
    """Log loss on pairs with a row in the first `top_k`, each weighed by what swapping it would `change`.

    `change(grades, k)` takes the grades in ranked order, and gives a `(k, rows)` matrix.
    """
    order = jnp.argsort(jnp.where(mask, -lax.stop_gradient(pred), jnp.inf))
    scores, grades, mask, k = pred[order], jnp.where(mask, y, 0)[order].astype(pred.dtype), mask[order], min(top_k, len(pred))
    is_pair = (jnp.arange(k)[:, None] < jnp.arange(len(pred))[None]) & mask[None]
    sign = jnp.sign(grades[:k, None] - grades[None])
    weight = jnp.where(is_pair, jnp.abs(sign * change(grades, k)), 0)
    # Groups with many pairs count for more, but only as the log of their number.
    total = jnp.maximum(weight.sum(), 1e-12)
    return (weight * jax.nn.softplus(sign * (scores[None] - scores[:k, None]))).sum() * jnp.log1p(total) / total


@objective(scope="group", n_outputs=1, check_labels=REAL)
def pairwise(pred: Array, y: Array, *, mask: Array, top_k: int = 32) -> Array:
    """RankNet: log loss on the pairs of rows with different labels, one of which ranks in the first `top_k`."""
    return _lambdamart(pred, y, mask, top_k, lambda grades, k: jnp.ones((k, len(grades)), grades.dtype))


@objective(scope="group", n_outputs=1, check_labels=domain("from 0 to 31", lambda y: (y >= 0) & (y <= 31)))
def lambdamart_ndcg(pred: Array, y: Array, *, mask: Array, top_k: int = 32) -> Array:
    """LambdaMART for NDCG, with gains `2**y - 1`."""

    def change(grades: Array, k: int) -> Array:
        gains, discounts = jnp.exp2(grades) - 1, 1 / jnp.log2(jnp.arange(len(grades), dtype=grades.dtype) + 2)
        ideal = (lax.top_k(gains, k)[0] * discounts[:k]).sum()
        return (gains[:k, None] - gains[None]) * (discounts[:k, None] - discounts[None]) / jnp.where(ideal > 0, ideal, 1)

    return _lambdamart(pred, y, mask, top_k, change)


@objective(scope="group", n_outputs=1, check_labels=BINARY)
def lambdamart_map(pred: Array, y: Array, *, mask: Array, top_k: int = 32) -> Array:
    """LambdaMART for mean average precision."""

    def change(grades: Array, k: int) -> Array:
        rank = jnp.arange(len(grades), dtype=grades.dtype) + 1
        hits, reciprocals = jnp.cumsum(grades), jnp.cumsum(grades / rank)
        between = (reciprocals - grades / rank)[None] - reciprocals[:k, None]
        return (((hits + 1 - grades) / rank)[:k, None] - (hits / rank)[None] + between) / jnp.maximum(hits[-1], 1)

    return _lambdamart(pred, y, mask, top_k, change)
