"""The constant score that minimises a loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jboost.kernels.fixed_point import row_sum, row_sums
from jboost.kernels.layout import Scores
from jboost.loss.calculus import Loss, reserve_weight_bits
from jboost.loss.landscape import Assignment, Landscape, Steps, defined
from jboost.loss.rows import Rows
from jboost.loss.search import Bracket, find_roots
from jboost.transforms import held_fixed, with_slope_of

_MAX_SWEEPS = 40
_MAX_HALVINGS = 20


class Start(NamedTuple):
    value: Float[Array, " outputs"]
    has_slope: Bool[Array, ""]  # whether any row had a gradient at any score that was tried


def _candidates(rows: Rows, offset: Scores, n_outputs: int) -> tuple[Float[Array, "candidates outputs"], Float[Array, ""]]:
    """Scores to set out from, and the spread of the labels. Several, since a level point may be a maximum."""
    labels = jax.tree.leaves(rows.y)[0].reshape(len(offset), -1).astype(offset.dtype)
    labels = labels if labels.shape[1] == n_outputs else labels[:, :1]
    labels = labels - offset[:, : labels.shape[1]]

    def average(values: Array, is_kept: Array) -> Array:
        weight = jnp.where(is_kept & (rows.weight[:, None] > 0), rows.weight[:, None], 0)
        return defined(row_sum(jnp.where(weight > 0, reserve_weight_bits(values), 0) * weight) / row_sum(weight))

    mean = average(labels, jnp.isfinite(labels))
    gaps = jnp.abs(labels - mean[None])
    spread = average(gaps, jnp.isfinite(labels))
    trimmed, zeros = average(labels, gaps <= 2 * spread[None]), jnp.zeros_like(mean)
    points = jnp.stack([zeros, mean, trimmed, mean - spread, mean + spread])
    points = jnp.pad(points, ((0, 0), (0, n_outputs - labels.shape[1])))
    return jnp.concatenate([points, jnp.ones_like(points[:1])]), spread.max()


def _total(landscape: Landscape, steps: Steps) -> tuple[Array, Array]:
    """The loss, infinite where it is undefined; and the size of its rounding error."""
    values = landscape.loss.values(landscape.moved(steps), landscape.rows)
    total, size = row_sums(values, jnp.abs(values))
    return jnp.where(jnp.isnan(total), jnp.inf, total), defined(size) * 4 * jnp.finfo(size.dtype).eps


def _descend(landscape: Landscape, first: Steps, first_loss: Array, spread: Array) -> Steps:
    """Sweeps of a loose search along every output at once, each checked against the loss."""
    eps = jnp.finfo(first.dtype).eps

    def sweep(carry: Any) -> Any:
        count, point, loss, stride, _ = carry
        gradients, hessians = map(defined, landscape.loss.derivatives(landscape.moved(point), landscape.rows))
        slope, curvature, size = map(landscape.sums, (gradients, hessians, jnp.abs(gradients)))
        guess = jnp.where(curvature > 0, jnp.minimum(jnp.abs(slope) / curvature, 1e4 * stride), stride)
        guess = jnp.where(jnp.abs(slope) > eps * size, guess, 0)
        resolution = eps * jnp.maximum(jnp.abs(point), eps * stride)
        found = find_roots(lambda steps: landscape.slopes(point + steps), slope, 0 * slope, guess, resolution, jnp.asarray(0.1))

        def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            share = carry[0] / 2
            total, noise = _total(landscape, point + share * found.root)
            return share, total, total <= loss + noise

        two = jnp.asarray(2, first.dtype)
        share, total, is_lower = lax.while_loop(
            lambda carry: ~carry[2] & (carry[0] > 2.0**-_MAX_HALVINGS), halve, (two, loss, jnp.bool_(False))
        )
        has_moved = is_lower & (found.root != 0)
        now = jnp.where(has_moved, point + share * found.root, point)
        is_moving = (has_moved & (jnp.abs(found.root) > 4 * resolution)).any()
        return count + 1, now, jnp.where(is_lower, total, loss), jnp.where(has_moved, jnp.abs(found.root), stride), is_moving

    stride = jnp.full_like(first, jnp.where(spread > 0, spread, 1))
    carry = (jnp.int32(0), first, first_loss, stride, jnp.bool_(True))
    return lax.while_loop(lambda carry: carry[4] & (carry[0] < _MAX_SWEEPS), sweep, carry)[1]


def _search(landscape: Landscape, is_wanted: Array) -> tuple[Bracket, Array]:
    points, spread = _candidates(landscape.rows, landscape.scores, landscape.scores.shape[1])

    def try_next(carry: Any) -> Any:
        index, point, _ = carry  # the point is carried, since indexing inside the loop would keep XLA from vectorising it
        _, gradients = landscape.loss.gradients(landscape.moved(point[None]), landscape.rows)
        return index + 1, points[index + 1], (row_sum(jnp.abs(gradients)) != 0).any()

    first = jnp.int32(0), points[0], jnp.bool_(False)
    has_slope = lax.while_loop(lambda carry: (carry[0] < len(points)) & ~carry[2], try_next, first)[2]
    losses = lax.map(lambda point: _total(landscape, point[None])[0], points)
    best = points[lax.argmin(losses, 0, jnp.int32)][None]
    best = lax.cond(is_wanted, lambda: _descend(landscape, best, losses.min(), spread), lambda: best)
    margin = jnp.finfo(best.dtype).eps ** (2 / 3) * jnp.maximum(jnp.abs(best), spread)  # holds the kink, if it lies at one
    return Bracket(best, best - margin, best + margin), has_slope


def _to_first_order(landscape: Landscape, bracket: Bracket) -> Steps:
    """Like `root_to_first_order`, but where outputs are coupled, each one's optimum moves with the others."""
    alone, n_outputs = landscape.root_to_first_order(bracket, jnp.zeros_like(bracket.root)), bracket.root.shape[1]
    if landscape.loss.coupling == "none":
        return alone
    fixed, scores = lax.stop_gradient((landscape, landscape.moved(bracket.root)))
    hessian = lax.map(
        lambda axis: row_sum(defined(fixed.loss.hessian_times(scores, fixed.rows, jnp.broadcast_to(axis[None], scores.shape)))),
        jnp.eye(n_outputs, dtype=scores.dtype),
    )
    scale = jnp.sqrt(jnp.where(jnp.diag(hessian) > 0, jnp.diag(hessian), 1))
    correlation = jnp.fill_diagonal(hessian / jnp.outer(scale, scale), 1, inplace=False)
    return (jnp.linalg.pinv(correlation, rtol=1e-5, hermitian=True) @ (alone[0] * scale) / scale)[None]


def find_start(loss: Loss, rows: Rows, offset: Scores, is_wanted: Array) -> Start:
    """If no start `is_wanted`, only `has_slope` means anything."""
    landscape = Landscape(loss, rows, offset, Assignment.one_leaf())
    bracket, has_slope = held_fixed(_search)(landscape, is_wanted)
    return Start(with_slope_of(bracket.root, _to_first_order, landscape, bracket)[0], has_slope)
