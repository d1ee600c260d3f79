"""A loss over all the rows of a data set, with its derivatives. Every result is weighted, and 0 at weight 0."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jboost.kernels.fixed_point import row_sum
from jboost.kernels.layout import Scores
from jboost.loss.frozen import Frozen, abstract, shapes_of
from jboost.loss.hessian import Coupling, hessian_diagonal
from jboost.loss.objective import Scope
from jboost.loss.rows import Rows, score_dtype
from jboost.support import pytree, static

MAX_OUTPUT_PROBES = 64
_MAX_EXACT_GROUP, _PROBES_BEYOND = 32, 8
_PAIRS_AT_ONCE = 1 << 18  # a loss may compare every two rows of a group
_WEIGHT_BITS = 3

Unit = Callable[[Array], Array]  # the loss of one row, or of one group, as a function of its scores


class Inputs(NamedTuple):
    """What one call of the loss gets besides scores. Weights are relative to their mean in the group."""

    y: Any
    extras: dict[str, Any]
    weight: Float[Array, " members"] | None


def arguments(rows: Rows, params: dict[str, Any], n_outputs: int) -> list[tuple[Any, Inputs, Any]]:
    """What each program of a loss takes, as shapes."""
    sizes = [()] if rows.buckets is None else [members.shape[1:] for members in rows.buckets.members]
    inputs = Inputs(rows.y, rows.extras, None if rows.buckets is None else rows.weight)
    return [
        (jax.ShapeDtypeStruct((*size, n_outputs), score_dtype()), abstract(inputs, *size, drop=1), abstract(params))
        for size in sizes
    ]


def gradient_and_curvature(unit: Unit, scores: Array) -> tuple[Array, Array, Coupling]:
    gradient, product = jax.linearize(jax.grad(unit), scores)
    n_probes = (
        MAX_OUTPUT_PROBES
        if scores.ndim == 1
        else scores.size
        if len(scores) <= _MAX_EXACT_GROUP
        else _PROBES_BEYOND * scores.shape[1]
    )
    return gradient, *hessian_diagonal(product, scores, n_probes)


def scale_rows(values: Array, weight: Array) -> Array:
    weight = lax.expand_dims(weight, range(1, values.ndim))
    return jnp.where(weight > 0, values, 0) * weight


def reserve_weight_bits(values: Array) -> Array:
    """Round off the last mantissa bits, so that the product with an integer weight up to 8 is exact.

    Sums over rows are exact too, so such a weight gives the same sums as repeated rows.
    """
    info = jnp.finfo(values.dtype)
    return lax.reduce_precision(values, info.nexp, info.nmant - _WEIGHT_BITS)


def weighted(values: Array, weight: Array) -> Array:
    return scale_rows(reserve_weight_bits(values), weight)


@pytree
class Loss:
    """Made for one data set: there is a program for each of its buckets, or one for single rows."""

    programs: tuple[Frozen, ...]
    params: dict[str, Any]
    scope: Scope = static()
    coupling: Coupling = static()  # of one row's outputs
    is_per_row: bool = static()  # whether the user's function returns a loss for each row

    def with_params(self, params: dict[str, Any]) -> "Loss":
        return dataclasses.replace(self, params=params)

    def refuse_other_rows(self, rows: Rows) -> None:
        examples = arguments(rows, self.params, self.programs[0].shapes[0][0][-1])
        if [program.shapes for program in self.programs] != list(map(shapes_of, examples)):
            raise ValueError(
                "the labels, extras or groups have other shapes or types than those that init was given, or x64 has changed."
            )

    def _over_rows(self, visit: Callable[..., Any], rows: Rows, scores: Scores, *others: Scores) -> Any:
        def visit_row(inputs: Inputs, *arrays: Array) -> Any:
            return visit(lambda score: self.programs[0](score, inputs, self.params), *arrays)

        scores = jnp.where(rows.weight[:, None] > 0, scores, lax.dynamic_slice_in_dim(scores, rows.donor, 1))
        results = jax.vmap(visit_row)(Inputs(rows.y, rows.extras, None), scores, *others)
        return jax.tree.map(lambda values: weighted(values, rows.weight), results)

    def _over_bucket(self, visit: Callable[..., Any], program: Frozen, members: Array, rows: Rows, *arrays: Scores) -> Any:
        def visit_group(members: Array) -> Any:
            weights = jnp.where(members >= 0, rows.weight[members], 0)
            is_counted = weights > 0
            weight = weights.sum() / jnp.maximum(is_counted.sum(), 1).astype(weights.dtype)
            members = jnp.where(is_counted, members, members[lax.argmax(is_counted, 0, jnp.int32)])
            y, extras, own = jax.tree.map(lambda values: values[members], (rows.y, rows.extras, arrays))
            inputs = Inputs(y, extras, weights / jnp.where(weight > 0, weight, 1))
            results = visit(lambda scores: program(scores, inputs, self.params), *own)

            def for_each_member(values: Array) -> Array:
                return weighted(
                    values if values.ndim else values * (jnp.arange(len(members)) == is_counted.argmax()), weight * is_counted
                )

            return jax.tree.map(for_each_member, results)

        n_groups, size = members.shape
        batch_size = min(max(_PAIRS_AT_ONCE // size**2, 1), n_groups)
        batches = jnp.pad(members, ((0, -n_groups % batch_size), (0, 0)), mode="edge").reshape(-1, batch_size, size)
        results = lax.map(jax.vmap(visit_group), batches)
        return jax.tree.map(lambda values: values.reshape(-1, *values.shape[3:])[: members.size], results)

    def _map(self, visit: Callable[..., Any], rows: Rows, *arrays: Scores) -> Any:
        """`visit(unit, *arrays)` for each row or group, by row. A group's scalar goes to its first row."""
        if rows.buckets is None:
            return self._over_rows(visit, rows, *arrays)
        pairs = zip(self.programs, rows.buckets.members, strict=True)
        parts = [self._over_bucket(visit, program, members, rows, *arrays) for program, members in pairs]
        places, is_counted = rows.buckets.places, (rows.weight > 0).astype(rows.weight.dtype)
        return jax.tree.map(lambda *values: scale_rows(jnp.concatenate(values)[places], is_counted), *parts)

    def values(self, scores: Scores, rows: Rows) -> Float[Array, " rows"]:
        return self._map(lambda unit, own: unit(own), rows, scores)

    def gradients(self, scores: Scores, rows: Rows) -> tuple[Float[Array, " rows"], Scores]:
        """Values and gradients."""
        return self._map(lambda unit, own: jax.value_and_grad(unit)(own), rows, scores)

    def derivatives(self, scores: Scores, rows: Rows) -> tuple[Scores, Scores]:
        """Gradients, and the diagonal of the Hessian."""
        return self._map(lambda unit, own: gradient_and_curvature(unit, own)[:2], rows, scores)

    def hessian_times(self, scores: Scores, rows: Rows, vectors: Scores) -> Scores:
        return self._map(lambda unit, own, vector: jax.jvp(jax.grad(unit), (own,), (vector,))[1], rows, scores, vectors)

    def total_weight(self, rows: Rows) -> Float[Array, ""]:
        """What the summed loss is divided by when it is reported: the weight of all rows, or of all groups."""
        if self.is_per_row:
            return row_sum(rows.weight)
        return row_sum(self._map(lambda _, own: jnp.ones((), own.dtype), rows, rows.weight[:, None]))
