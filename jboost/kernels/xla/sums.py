"""Reference kernels that pass over all rows."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost.kernels.backend import largest_over_shards, over_shards
from jboost.kernels.layout import Summand
from jboost.kernels.sizes import SUM_BITS
from jboost.kernels.xla.style import REFERENCE, Style


def join_channels(first: Array, second: Array, *, channels: int, style: Style = REFERENCE) -> tuple[Array, Array]:
    # Without the barrier, a CPU computes the operands one element at a time inside the concatenation.
    values = jnp.concatenate(lax.optimization_barrier((first, second)), axis=1)
    values = jnp.pad(values, ((0, 0), (0, channels - values.shape[1])))
    return values, style.count_numbers((lax.bitcast_convert_type(values, jnp.int32) >> 23) & 0xFF, 256)


def compute_scale(max_exponent: Array, nonzero_count: Array, dtype: np.dtype) -> Array:
    """Return the power of two at which a value of the largest biased exponent, `nonzero_count` times over, just fits.

    Both statistics are those of one shard.
    """
    info = jnp.finfo(dtype)
    count_bits = 32 - lax.clz(over_shards(nonzero_count))
    exponent = largest_over_shards(max_exponent) - (info.maxexp - 2)
    shift = jnp.minimum(SUM_BITS - exponent - count_bits.astype(exponent.dtype), info.maxexp - 3)
    return lax.bitcast_convert_type((shift + info.maxexp - 1) << info.nmant, dtype)


def _scale(values: Array) -> Array:
    info, integer = jnp.finfo(values.dtype), jnp.int32 if values.dtype == jnp.float32 else jnp.int64
    size = lax.bitcast_convert_type(values, integer) & jnp.iinfo(integer).max
    max_exponent = jnp.where(jnp.isfinite(values), size >> info.nmant, 0).max(axis=0)
    return compute_scale(max_exponent, jnp.sum(size >> (info.bits - 32) != 0, axis=0, dtype=jnp.int32), values.dtype)


def _sums_of(values: Array, segments: Array, n_segments: int, style: Style) -> Array:
    wide, finite, scale = style.wide, jnp.isfinite(values), _scale(values)

    def add_up(values: Array, scale: Array) -> Array:
        with wide.scope():
            sums = style.sum_by_segment(lambda rows: wide.from_float(rows * scale[None]), values, segments, n_segments)
            return wide.to_float(over_shards(sums), values.dtype)

    sums = add_up(jnp.where(finite, values, 0), scale)
    is_finite = over_shards(jnp.sum(~finite, dtype=jnp.int32)) == 0
    n_others = lax.cond(
        is_finite, lambda: jnp.zeros_like(sums), lambda: add_up((~finite).astype(values.dtype), jnp.ones_like(scale))
    )
    return jnp.where(n_others > 0, jnp.nan, sums / scale[None])


def segment_sums(summands: list[Summand], *, style: Style = REFERENCE) -> list[Array]:
    return [_sums_of(one.values, one.segments, one.n_segments, style) for one in summands]
