"""Newton's step for each leaf."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jboost.boosting.curvature import Quadratic
from jboost.loss.calculus import MAX_OUTPUT_PROBES
from jboost.loss.landscape import Landscape, Steps, defined
from jboost.tree.gain import leaf_weight

_MAX_LOW_RANK_OUTPUTS = 4  # beyond this a few sums couple each pair of outputs too weakly to be worth the cost


def _is_worth_solving(landscape: Landscape) -> bool:
    limit = {"none": 0, "low_rank": _MAX_LOW_RANK_OUTPUTS, "dense": MAX_OUTPUT_PROBES}[landscape.loss.coupling]
    return len(landscape.assignment.leaves) == 1 and landscape.scores.shape[1] <= limit


def _leaf_hessians(landscape: Landscape) -> Float[Array, "nodes outputs outputs"]:
    """A column at a time, so no row's matrix is ever stored."""
    loss, rows, scores, *_ = landscape

    def column(axis: Array) -> Steps:
        return landscape.sums(defined(loss.hessian_times(scores, rows, jnp.broadcast_to(axis[None], scores.shape))))

    return lax.map(column, jnp.eye(scores.shape[1], dtype=scores.dtype)).transpose(1, 0, 2)


def _solve(matrices: Array, vectors: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination, and the smallest pivot, which is positive for a positive definite matrix."""

    def eliminate(carry: tuple[Array, Array], axis: Array) -> tuple[tuple[Array, Array], None]:
        system, smallest = carry
        row, pivot = system[:, axis], system[:, axis, axis]
        row = row / jnp.where(pivot > 0, pivot, 1)[:, None]
        system = (system - system[:, :, axis, None] * row[:, None]).at[:, axis].set(row)
        return (system, jnp.minimum(smallest, pivot)), None

    system = jnp.concatenate([matrices, vectors[..., None]], axis=-1)
    (system, smallest), _ = lax.scan(
        eliminate, (system, jnp.ones_like(vectors[:, 0])), jnp.arange(vectors.shape[1], dtype=jnp.int32)
    )
    return system[..., -1], smallest


def newton_steps(landscape: Landscape, quadratic: Quadratic, gradients: Steps, hessians: Steps) -> Steps:
    """From a leaf's sums. Coupled outputs are solved together where the leaf's Hessian is positive definite."""
    penalties = type(quadratic.penalties)(*(penalty[None] for penalty in quadratic.penalties))
    alone = leaf_weight(gradients, hessians, penalties)
    if not _is_worth_solving(landscape):
        return alone
    # Scaled to a unit diagonal, so that no output's unit matters.
    is_free = quadratic.is_sound[None] & (hessians > 0)
    scale = jnp.sqrt(jnp.where(is_free, hessians + penalties.reg_lambda, 1))
    is_diagonal = jnp.eye(alone.shape[1], dtype=bool)[None]
    off_diagonal = jnp.where(
        is_free[:, :, None] & is_free[:, None], _leaf_hessians(landscape) / (scale[:, :, None] * scale[:, None]), 0
    )
    unclipped = leaf_weight(gradients, hessians, penalties._replace(max_delta_step=jnp.full_like(scale, jnp.inf)))
    together, smallest = _solve(jnp.where(is_diagonal, 1, off_diagonal), unclipped * scale)
    is_solved = (smallest > 256 * jnp.finfo(scale.dtype).eps) & (jnp.abs(together / scale) <= penalties.max_delta_step).all(
        axis=1
    )
    return jnp.where(is_solved[:, None] & (penalties.reg_alpha == 0), together / scale, alone)
