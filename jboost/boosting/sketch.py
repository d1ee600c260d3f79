"""Fits the derivatives of any number of outputs into the few channels of a histogram."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost.boosting.curvature import Quadratic
from jboost.boosting.settings import MAX_EXACT_OUTPUTS
from jboost.randomness import Purpose, derive, uniform
from jboost.tree.gain import Penalties

SKETCH_WIDTH = 7  # with the shared Hessian, a cell fills one cache line


def sketch(quadratic: Quadratic, seed: Array) -> Quadratic:
    """A few mixtures of the gradients, and one Hessian for all, whose gains are those of all outputs on average.

    Outputs are first scaled to the same mean curvature. Only the search for splits reads the sketch.
    """
    n_outputs, dtype = quadratic.gradients.shape[1], quadratic.gradients.dtype
    if n_outputs <= MAX_EXACT_OUTPUTS:
        return quadratic
    has_curvature = quadratic.mean_hessian > 0
    inverse = jnp.where(has_curvature, 1 / quadratic.mean_hessian, 0)
    gradients, width = quadratic.gradients * jnp.sqrt(inverse)[None], min(n_outputs, SKETCH_WIDTH)
    hessians = (quadratic.hessians * inverse[None]).mean(axis=1, keepdims=True)
    if width < n_outputs:
        draws = uniform(derive(seed, Purpose.SKETCH), jnp.arange(n_outputs * width)).reshape(n_outputs, width)
        gradients = jnp.matmul(
            gradients, jnp.where(draws < 0.5, -1, 1).astype(dtype) * width**-0.5, precision=lax.Precision.HIGHEST
        )

    def shared(values: Array, size: int = width) -> Array:
        return jnp.full(size, values.mean(), dtype)

    reg_lambda, reg_alpha, _ = quadratic.penalties
    penalties = Penalties(shared(reg_lambda * inverse), shared(reg_alpha * jnp.sqrt(inverse)), jnp.full(width, jnp.inf, dtype))
    min_child_weight = shared(quadratic.min_child_weight, 1) / quadratic.mean_hessian.mean()
    return quadratic._replace(gradients=gradients, hessians=hessians, penalties=penalties, min_child_weight=min_child_weight)
