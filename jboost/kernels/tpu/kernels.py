"""Kernels for a TPU, which has no int64 and no fast scatter: sums are products with a one-hot matrix.

Digits below 256 are exact in bfloat16, and float32 sums 65,536 of them exactly.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jboost.kernels.layout import BinStore, Pool, Ranges
from jboost.kernels.tpu import limbs
from jboost.kernels.xla.kernels import XlaKernels
from jboost.kernels.xla.style import Style
from jboost.support import ceil_div

_CHUNK_ROWS = 2048
_MAX_ONE_HOT = 4096  # past this many segments a scatter costs less


def _one_hot_sums(
    codes: Int32[Array, "columns rows"], digits: Int32[Array, " rows *shape"], n_codes: int
) -> Int32[Array, "columns codes *shape"]:
    """A code's low byte picks a row of the product and the rest a column, so neither factor grows with `n_codes` alone."""
    n_low, flat = min(n_codes, 256), digits.reshape(len(digits), -1).astype(jnp.bfloat16)

    def one_hot(numbers: Array, size: int) -> Array:
        return (numbers[..., None] == jnp.arange(size, dtype=jnp.int32)[None, None]).astype(jnp.bfloat16)

    low = one_hot(codes % n_low, n_low)
    if n_codes == n_low:
        sums = jnp.einsum("frl,rd->fld", low, flat, preferred_element_type=jnp.float32)
    else:
        high = one_hot(codes // n_low, ceil_div(n_codes, n_low))[..., None] * flat[None, :, None]
        sums = jnp.einsum("frl,frhd->fhld", low, high, preferred_element_type=jnp.float32)
    return sums.astype(jnp.int32).reshape(len(codes), -1, *digits.shape[1:])[:, :n_codes]


def _fold_rows(visit: Callable[[Array, Array], Array], start: Array, stop: Array, sums: Array) -> Array:
    """Add up `visit(positions, valid)` over chunks of a span."""

    def add_chunk(number: Array, sums: Array) -> Array:
        positions = start + number * _CHUNK_ROWS + jnp.arange(_CHUNK_ROWS, dtype=jnp.int32)
        return limbs.carried(sums + visit(jnp.minimum(positions, stop - 1), positions < stop))

    return lax.fori_loop(jnp.int32(0), ceil_div(stop - start, _CHUNK_ROWS), add_chunk, sums)


def _sum_by_segment(as_wide: Callable[[Array], Array], values: Array, segments: Array, n_segments: int) -> Array:
    zeros = jnp.zeros((n_segments, values.shape[1], 8), jnp.int32)

    def visit(rows: Array, valid: Array) -> Array:
        digits = jnp.where(valid[:, None, None], as_wide(values[rows]), 0)
        own = jnp.clip(segments.at[rows].get(mode="clip"), 0, n_segments - 1)
        return _one_hot_sums(own[None], digits, n_segments)[0] if n_segments <= _MAX_ONE_HOT else zeros.at[own].add(digits)

    return _fold_rows(visit, jnp.int32(0), jnp.int32(len(values)), zeros)


def _count(numbers: Array, limit: int) -> Array:
    return jnp.sum(numbers[..., None] == jnp.arange(limit, dtype=jnp.int32)[None, None], axis=0, dtype=jnp.int32)


STYLE = Style(
    limbs, lambda rows: jnp.cumsum(rows, axis=0, dtype=rows.dtype), _sum_by_segment, _count, lambda n_rows: max(n_rows // 8, 256)
)


class TpuKernels(XlaKernels):
    style = STYLE

    def build_histograms(
        self, pool: Pool, slots: Array, store: BinStore, values: Array, scale: Array, row_index: Array, ranges: Ranges
    ) -> Pool:
        if store.strips is None:
            return super().build_histograms(pool, slots, store, values, scale, row_index, ranges)
        strips, layout = store.strips, store.layout
        cell = jnp.arange(pool.shape[1], dtype=jnp.int32)
        feature = jnp.searchsorted(layout.offsets[1:], cell, side="right").astype(jnp.int32)

        def visit(positions: Array, valid: Array) -> Array:
            rows = row_index[positions]
            digits = jnp.where(valid[:, None, None], limbs.from_float(values[rows] * scale[None]), 0)
            return lax.map(lambda strip: _one_hot_sums(strip.T.astype(jnp.int32), digits, layout.max_codes), strips[:, rows])

        def fill(node: Array, pool: Pool) -> Pool:
            def write() -> Pool:
                zeros = jnp.zeros((len(strips), strips.shape[2], layout.max_codes, values.shape[1], 8), jnp.int32)
                by_code = limbs.split(_fold_rows(visit, ranges.start[node], ranges.stop[node], zeros)).reshape(
                    -1, layout.max_codes, *pool.shape[2:]
                )
                return lax.dynamic_update_index_in_dim(
                    pool, by_code.at[feature, cell - layout.offsets[feature]].get(mode="clip"), slots[node], 0
                )

            return lax.cond(slots[node] >= 0, write, lambda: pool)

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(slots)), fill, pool)
