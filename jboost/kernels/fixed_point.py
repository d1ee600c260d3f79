"""Sums over rows that have the same bits for any thread count, shard count or order of the rows."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jboost import kernels
from jboost.kernels.backend import largest_over_shards, over_shards
from jboost.kernels.layout import Summand
from jboost.kernels.sizes import HISTOGRAM_BITS, PACKED_BITS

_MAX_SHIFT = 125  # keeps the scale a float32, and rounds subnormal values to 0 whether or not they are flushed
_BITS_FOR_SMALL_VALUES = 6
_FEW_ROWS = 4096  # up to here full precision costs no time


def times_power_of_two(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, exactly. It compiles to far less than `jnp.ldexp`."""
    info, integer = jnp.finfo(x.dtype), jnp.int32 if x.dtype == jnp.float32 else jnp.int64
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        biased = jnp.clip(part, info.minexp, info.maxexp - 1).astype(integer) + (info.maxexp - 1)
        x = x * lax.bitcast_convert_type(biased << info.nmant, x.dtype)
    return x


class Rounding(NamedTuple):
    """How to sum values as integers: the true value of `rint(values * scale)` is that times `2**exponent`."""

    values: Float32[Array, "rows channels"]
    scale: Float32[Array, " channels"]
    exponent: Int32[Array, " channels"]


def _bit_length(counts: Array) -> Array:
    return 32 - lax.clz(counts)


def _in_float32_range(values: Array) -> tuple[Array, Array]:
    """Values divided by a power of two so that they fit a float32, and its exponent."""
    if values.dtype == jnp.float32:
        return values, jnp.zeros(values.shape[1], jnp.int32)
    exponent = jnp.frexp(largest_over_shards(jnp.abs(values).max(axis=0)))[1].astype(jnp.int32)
    return times_power_of_two(values, -exponent[None]).astype(jnp.float32), exponent


def _widest_shift(counts: Int32[Array, "channels 256"]) -> Array:
    """The largest shift at which no sum of the values can pass `HISTOGRAM_BITS`."""
    bounds = jnp.where(counts > 0, jnp.arange(256, dtype=jnp.int32)[None] - 126 + _bit_length(counts), -200)
    top = bounds.max(axis=1)
    total = (jnp.int32(1) << jnp.maximum(bounds - top[:, None] + 20, 0)).sum(axis=1, dtype=jnp.int32)
    return jnp.minimum(HISTOGRAM_BITS - (top + _bit_length(total) - 20), _MAX_SHIFT)


def histogram_rounding(first: Float[Array, "rows _"], second: Float[Array, "rows _"]) -> Rounding:
    """Finite values side by side, with few bits where that is safe, since small integers are summed faster.

    The scale follows quantiles of the magnitudes, not their maximum: 63 values in 64 fit the fast path,
    unless that would flatten the smallest sixteenth. So one huge value costs the others no precision.
    """
    (first, first_exponent), (second, second_exponent) = map(_in_float32_range, (first, second))
    values, counts = kernels.join_channels(first, second)
    at_most = jnp.cumsum(counts[:, 1:], axis=1, dtype=jnp.int32)
    total = at_most[:, -1:]
    small, large = (jnp.sum(at_most < rank, axis=1, dtype=jnp.int32) - 125 for rank in (total >> 4, total - (total >> 6)))
    shift, widest = jnp.maximum(PACKED_BITS - large, _BITS_FOR_SMALL_VALUES - small), _widest_shift(counts)
    shift = jnp.where(total.max() > _FEW_ROWS, jnp.minimum(shift, widest), widest)
    prior = jnp.concatenate([first_exponent, second_exponent])
    return Rounding(
        values, times_power_of_two(jnp.ones(len(shift), jnp.float32), shift), jnp.pad(prior, (0, len(shift) - len(prior))) - shift
    )


@jax.custom_jvp
def sum_each(summands: list[Summand]) -> list[Float[Array, " segments *shape"]]:
    """Each segment's sum; NaN if any of its values is not finite. Shards exchange all of them in the same messages."""
    flat = [
        dataclasses.replace(one, values=one.values.reshape(len(one.values), math.prod(one.values.shape[1:]))) for one in summands
    ]
    return [
        sums.reshape(len(sums), *one.values.shape[1:]) for one, sums in zip(summands, kernels.segment_sums(flat), strict=True)
    ]


@sum_each.defjvp
def _sum_each_jvp(primals: tuple[list[Summand]], tangents: tuple[list[Summand]]) -> tuple[list[Array], list[Array]]:
    """Rounding has no slope, so the derivative is that of the plain sum."""

    def plain(one: Summand, change: Array) -> Array:
        return (
            change.sum(axis=0, keepdims=True)
            if one.n_segments == 1
            else jax.ops.segment_sum(change, one.segments, one.n_segments)
        )

    return sum_each(*primals), over_shards([plain(one, change.values) for one, change in zip(*primals, *tangents, strict=True)])


def segment_sums(
    values: Float[Array, " rows *shape"], segments: Int32[Array, " _"], n_segments: int
) -> Float[Array, " segments *shape"]:
    return sum_each([Summand(values, segments, n_segments)])[0]


def row_sums(*arrays: Array) -> list[Array]:
    return [sums[0] for sums in sum_each(list(map(Summand.whole, arrays)))]


def row_sum(values: Float[Array, " rows *shape"]) -> Float[Array, "*shape"]:
    return row_sums(values)[0]
