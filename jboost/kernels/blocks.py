"""The kernels that read bins, for bins that stay on the host and reach the device a block of rows at a time.

A node's rows are in ascending order, so those of a block are one span of its range.
"""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost.kernels.layout import BinRules, BinStore, HostBins, Ranges
from jboost.kernels.xla.routing import code_goes_left
from jboost.kernels.xla.stream import Chunk, active_ranges, first_reaching, fold_chunks

MAX_BLOCK_BYTES = 1 << 27
_strips: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_handles = itertools.count()

Kernel = Callable[..., Any]  # for bins that are on the device


def keep_on_host(strips: np.ndarray) -> HostBins:
    """The caller keeps `strips` alive. Compiled code holds only a number, so it serves other data and pins no file."""
    _strips[handle := next(_handles)] = strips
    most_rows = 1 << max(MAX_BLOCK_BYTES // strips[:, 0].nbytes, 1).bit_length() - 1
    return HostBins(np.int32(handle), strips.shape, strips.dtype, math.gcd(strips.shape[1], most_rows))


def _block_at(store: BinStore, first: Array) -> BinStore:
    assert store.on_host is not None
    (n_strips, _, width), size = store.on_host.shape, store.on_host.block_rows

    def read(handle: Any, first: Any) -> np.ndarray:
        return _strips[int(handle)][:, int(first) : int(first) + size]

    strips = jax.pure_callback(
        read, jax.ShapeDtypeStruct((n_strips, size, width), store.on_host.dtype), store.on_host.handle, first
    )
    columns = strips.transpose(0, 2, 1).reshape(-1, size)[: len(store.layout.n_values)]
    return BinStore(columns, strips, store.layout, active=store.active)


def _fold_blocks(visit: Callable[..., Any], store: BinStore, order: Array, ranges: Ranges, carry: Any) -> Any:
    """`visit(carry, block, first row, rows within the block, chunk)` for each block that holds rows of the ranges."""
    assert store.on_host is not None
    size = store.on_host.block_rows

    def reaching(row: Array) -> Array:
        return first_reaching(lambda place: order.at[place].get(mode="clip") >= row, *ranges, len(order))

    def visit_block(number: Array, carry: Any) -> Any:
        def visit_chunk(chunk: Chunk, carry: Any) -> Any:
            return visit(carry, _block_at(store, first), first, jnp.where(chunk.valid, order[chunk.position] - first, 0), chunk)

        first = number * size
        return fold_chunks(visit_chunk, Ranges(reaching(first), reaching(first + size)), size, carry)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(order) // size), visit_block, carry)


def histograms(
    build_histograms: Kernel, wide: Any, slots: Array, store: BinStore, values: Array, scale: Array, order: Array, ranges: Ranges
) -> Array:
    """One for each node, in a pool of their own."""
    own_slots = jnp.where(slots >= 0, jnp.arange(len(slots), dtype=jnp.int32), -1)
    zeros = jnp.zeros((len(slots), store.layout.n_cells, values.shape[1], 2), jnp.uint32)

    def add(sums: Array, block: BinStore, first: Array, rows: Array, chunk: Chunk) -> Array:
        spans, own = Ranges(jnp.pad(chunk.ends[:-1], (1, 0)), chunk.ends), lax.dynamic_slice_in_dim(values, first, len(rows))
        part = build_histograms(zeros, own_slots, block, own, scale, rows, spans)
        with wide.scope():
            return wide.split(wide.join(sums) + wide.join(part))

    return _fold_blocks(add, store, order, active_ranges(ranges, slots), zeros)


def goes_right(order: Array, ranges: Ranges, store: BinStore, rules: BinRules) -> Array:
    """For each row of the ranges."""

    def mark(flags: Array, block: BinStore, first: Array, rows: Array, chunk: Chunk) -> Array:
        is_right = ~code_goes_left(block, rules, chunk.node, rows)
        return flags.at[jnp.where(chunk.valid, first + rows, len(flags))].set(is_right, mode="drop")

    return _fold_blocks(mark, store, order, ranges, jnp.zeros(len(order), bool))


def label_rows(assign_leaves: Kernel, left: Array, store: BinStore, rules: BinRules, n_rows: Array) -> Array:
    assert store.on_host is not None
    size, nowhere = store.on_host.block_rows, jnp.zeros_like(left)

    def label(first: Array) -> Array:
        rows, count = jnp.arange(size, dtype=jnp.int32), jnp.clip(n_rows - first, 0, size)
        return assign_leaves(rows, Ranges(nowhere, nowhere), nowhere > 0, left, _block_at(store, first), rules, count)

    return lax.map(label, jnp.arange(0, store.n_rows, size, dtype=jnp.int32)).ravel()
