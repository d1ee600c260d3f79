"""Kernels in plain XLA for any GPU: few large launches, and copies of each sum so that threads seldom collide."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from jboost.kernels.layout import BinStore, Pool, Ranges
from jboost.kernels.xla import wide
from jboost.kernels.xla.histogram import write_slots
from jboost.kernels.xla.kernels import XlaKernels
from jboost.kernels.xla.stream import Chunk, active_ranges, fold_chunks
from jboost.kernels.xla.style import Style, scatter_counts, scatter_sums

_MAX_COPIES = 256
_COPIES_BYTES = 1 << 25  # about what a GPU's L2 cache holds
_CHUNK_CODES = 1 << 26  # bounds what XLA may store of a chunk's codes


def _sum_by_segment(as_wide: Callable[[Array], Array], values: Array, segments: Array, n_segments: int) -> Array:
    copies = min(max(_COPIES_BYTES // (8 * n_segments * values.shape[1]), 1), _MAX_COPIES, max(len(values) // n_segments, 1))
    return scatter_sums(as_wide, values, segments, n_segments, copies)


STYLE = Style(
    wide,
    functools.partial(jnp.cumsum, axis=0),
    _sum_by_segment,
    functools.partial(scatter_counts, copies=_MAX_COPIES),
    lambda n_rows: max(n_rows // 4, min(n_rows, 1 << 18)),
)


class GpuKernels(XlaKernels):
    style = STYLE

    def build_histograms(
        self, pool: Pool, slots: Array, store: BinStore, values: Array, scale: Array, row_index: Array, ranges: Ranges
    ) -> Pool:
        """One scatter for each chunk. The fewer nodes there are, the more copies each gets of the same buffer."""
        if store.strips is None:
            return super().build_histograms(pool, slots, store, values, scale, row_index, ranges)
        strips, offsets, (_, n_cells, channels, _) = store.strips, store.layout.offsets, pool.shape
        n_features, is_active = len(offsets) - 1, slots >= 0
        n_lines = max(min(_COPIES_BYTES // (8 * channels * n_cells), _MAX_COPIES, store.n_rows // 1024), len(slots))
        rank = jnp.cumsum(is_active, dtype=jnp.int32) - 1
        copies = n_lines // jnp.maximum(rank[-1] + 1, 1)
        firsts = offsets[:-1] if store.active is None else jnp.where(store.active, offsets[:-1], n_cells)

        def add_chunk(chunk: Chunk, sums: Array) -> Array:
            rows = row_index[chunk.position]
            line = jnp.where(chunk.valid, rank[chunk.node] * copies + chunk.position % copies, n_lines)
            codes = strips[:, rows].transpose(1, 0, 2).reshape(len(rows), -1)[:, :n_features].astype(jnp.int32)
            integers = wide.from_float(values[rows] * scale[None])
            return sums.at[line[:, None], firsts[None] + codes].add(integers[:, None], mode="drop", wrap_negative_indices=False)

        with wide.scope():
            size = min(STYLE.chunk_rows(store.n_rows), max(_CHUNK_CODES // n_features, 256))
            sums = fold_chunks(
                add_chunk, active_ranges(ranges, slots), size, jnp.zeros((n_lines, n_cells, channels, 1), jnp.int64)
            )
            by_rank = jnp.zeros_like(sums[: len(slots)]).at[jnp.arange(n_lines, dtype=jnp.int32) // copies].add(sums, mode="drop")
            return write_slots(pool, slots, wide.split(by_rank[rank]))
