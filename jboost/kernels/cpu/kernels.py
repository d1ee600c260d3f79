"""`CpuKernels`: the `KernelSet` of threaded native code, called from JAX.

Scratch memory is an extra result of each call, so XLA plans it and no kernel allocates.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jboost.kernels import sizes
from jboost.kernels.backend import ROWS_AXIS, active_backend, is_sharded, over_shards
from jboost.kernels.cells import CellLayout
from jboost.kernels.cpu.loader import ffi_target
from jboost.kernels.formula import as_formula
from jboost.kernels.head_start import HeadStart
from jboost.kernels.layout import (
    BinRules,
    BinStore,
    KeyRules,
    Keys,
    LevelChoice,
    Picks,
    Pool,
    Ranges,
    Ranking,
    ScanSums,
    Scores,
    SparseKeys,
    Summand,
    strip_shape,
)
from jboost.kernels.xla import wide
from jboost.support import ceil_div

Like = jax.ShapeDtypeStruct
_UNROLLED_CHANNELS = 2


def _call(
    kernel: str, constants: Sequence[int], operands: Sequence[Any], results: Sequence[Any], updates: int | None = None
) -> Any:
    """Run a kernel. Its first result is operand number `updates`, changed in place."""
    call = jax.ffi.ffi_call(
        ffi_target(kernel, tuple(map(int, constants))),
        [Like(like.shape, like.dtype) for like in results],
        input_output_aliases=None if updates is None else {updates: 0},
        vmap_method="sequential",
    )
    return call(*operands, threads=np.int64(active_backend().threads))


def _words(*shape: int) -> Like:
    return Like(shape, jnp.int32)


def _scratch(n_bytes: int) -> Like:
    """Whole cache lines for each worker."""
    return _words(active_backend().threads, ceil_div(n_bytes, 64) * 16)


def _sum_in_stages(summand: Summand, first_stage: int, end_stage: int, *measured: Array) -> Any:
    """The sums, each worker's scratch, the scales, and the sums and the marks of values that are not finite as integers."""
    values, n_segments, channels = summand.values, summand.n_segments, summand.values.shape[1]
    results = [
        Like((n_segments, channels), values.dtype),
        _scratch((12 * n_segments + 8) * channels),
        Like((channels,), values.dtype),
        Like((2 * first_stage, n_segments * channels, 2), jnp.uint32),
    ]
    constants = [channels if channels <= _UNROLLED_CHANNELS else 0, values.dtype.itemsize, first_stage, end_stage]
    return _call("sums.segment_sums", constants, [values, summand.segments, *measured], results)


def _active(store: BinStore) -> Array:
    return jnp.ones(len(store.layout.n_values), bool) if store.active is None else store.active


def _sparse_histogram(pool: Pool, slots: Array, store: BinStore, others: Sequence[Any]) -> Pool:
    assert store.sparse is not None
    (_, n_cells, channels, _), (cells, row_starts, absent_codes, *_) = pool.shape, store.sparse
    own_cells = n_cells if len(cells) > 4 * n_cells else 0  # else adding up each worker's own sums would cost too much
    results = [pool, _scratch(8 * channels * (1 + sizes.ENTRIES_AT_ONCE + own_cells)), _words(len(slots), 4)]
    return _call(
        "sparse.sparse_histogram", [channels], [pool, slots, cells, row_starts, absent_codes, *others], results, updates=0
    )[0]


def _formulas(ranking: Ranking | None, channels: int) -> tuple[list[int], list[Any]]:
    """As a kernel's constants, and its last two operands."""
    if ranking is None:
        return [], [np.zeros(1, np.int32)] * 2
    shapes = (1, 2, channels), (1, channels), ranking.terms.shape
    general, simple = (as_formula(functools.partial(ranking.score, is_simple=case), *shapes) for case in (False, True))
    return [len(general), *general, *simple], [ranking.terms, ranking.is_simple]


def _route(
    kernel: str, order: Array, ranges: Ranges, store: BinStore, others: Sequence[Any], results: Sequence[Any], updates: int | None
) -> Any:
    layout, code_bytes = store.layout, 0 if store.columns is None else store.columns.dtype.itemsize
    codes = store.sparse or (store.columns, *[layout.offsets] * 5)  # only the first is read
    operands = [order, *ranges, *codes, layout.offsets, layout.n_values, layout.is_categorical, *others]
    return _call(f"partition.{kernel}", [code_bytes], operands, results, updates)


def _traverse(
    keys: Keys, rules: KeyRules, value_bytes: int, others: Sequence[Any], result: Any, head_start: HeadStart | None = None
) -> Array:
    is_sparse, head_start = isinstance(keys, SparseKeys), None if isinstance(keys, SparseKeys) else head_start
    rows = (keys.keys, keys.features, keys.row_starts) if isinstance(keys, SparseKeys) else (keys, rules.left, rules.left)
    constants = [
        keys.shape[2],
        rules.categories.size > 0,
        value_bytes,
        is_sparse,
        result.shape[1] == 1,
        head_start is not None,
        len(keys) == 1 and head_start is None,
    ]
    operands, scratch = (
        [*rows, *rules, *others],
        _scratch(sizes.WALK_ROWS * (4 + (len(head_start.columns) if head_start else 0))),
    )
    return _call(
        "traverse.traverse",
        constants,
        [*operands, *(head_start or ())],
        [result, scratch],
        len(operands) - 1 if value_bytes else None,
    )[0]


class CpuKernels:
    int64 = wide

    def convert_bins(self, store: BinStore) -> BinStore:
        return store

    def materialize(self, values: Array) -> Array:
        return _call("bridge.do_nothing", [], [values], [values], updates=0)[0]

    def stack_gradients(self, first: Array, second: Array, channel_count: int) -> tuple[Array, Array]:
        results = [
            Like((len(first), channel_count), jnp.float32),
            _words(channel_count, 256),
            _scratch(4 * sizes.COPIES * channel_count * 256),
        ]
        values, counts, _ = _call(
            "sums.join_channels", [first.shape[1], second.shape[1], channel_count], [first, second], results
        )
        return values, counts

    def sum_segments(self, summands: list[Summand]) -> list[Array]:
        if not is_sharded():
            return [_sum_in_stages(one, 0, 2)[0] for one in summands]
        widths, counts = np.array([(one.values.shape[1], one.values.shape[1] * one.n_segments) for one in summands]).T
        own = [
            _sum_in_stages(one, 0, 1)[1][:, 3 * count :][:, : 2 * width]
            for one, width, count in zip(summands, widths, counts, strict=True)
        ]
        by_worker = jax.lax.all_gather(jnp.concatenate(own, axis=1), ROWS_AXIS).reshape(-1, widths.sum(), 2)
        measured = jnp.stack([by_worker[..., 0].max(axis=0), by_worker[..., 1].sum(axis=0, dtype=jnp.int32)], axis=1)
        parts = [
            _sum_in_stages(one, 1, 2, own) for one, own in zip(summands, jnp.split(measured, np.cumsum(widths)[:-1]), strict=True)
        ]
        with wide.scope():
            joined = jnp.split(
                over_shards(wide.join(jnp.concatenate([part[3] for part in parts], axis=1))), np.cumsum(counts)[:-1], axis=1
            )
            floats = [wide.to_float(integers, one.values.dtype) for integers, one in zip(joined, summands, strict=True)]

        def finished(like: Array, scale: Array, sums: Array, not_finite: Array) -> Array:
            # Fused with what reads it, this could change a last bit there.
            return self.materialize(jnp.where(not_finite > 0, jnp.nan, sums / jnp.tile(scale, len(like))).reshape(like.shape))

        return [finished(part[0], part[2], *own) for part, own in zip(parts, floats, strict=True)]

    def bin_features(
        self,
        keys: Array,
        cuts: Array,
        missing_bins: Array,
        is_categorical: Array,
        digits: Array,
        column_count: int,
        by_feature: bool,
    ) -> tuple[Array, Array]:
        n_features, n_rows, dtype, (n_strips, width) = (
            len(cuts),
            keys.shape[by_feature],
            missing_bins.dtype,
            strip_shape(column_count),
        )
        results = [Like((n_features, n_rows), dtype), Like((n_strips, n_rows, width), dtype)]
        operands = [keys, cuts, missing_bins, is_categorical, digits, np.int32(by_feature)]
        columns, strips = _call("binning.bin_keys", [keys.shape[2], dtype.itemsize], operands, results)
        return columns, strips

    def allocate_histograms(self, values: Array, slot_count: int, bin_count: int) -> Pool:
        # `build_histograms` clears each slot that it fills.
        # Taking `values` keeps XLA from making one pool outside a loop and copying it.
        return _call("bridge.do_nothing", [], [values], [Like((slot_count, bin_count, values.shape[1], 2), jnp.uint32)])[0]

    def build_histograms(
        self, pool: Pool, slots: Array, store: BinStore, values: Array, scale: Array, row_index: Array, ranges: Ranges
    ) -> Pool:
        others, channels = [store.layout.offsets, values, scale, row_index, *ranges], values.shape[1]
        if store.strips is None:
            return _sparse_histogram(pool, slots, store, others)
        (n_strips, _, width), code_bytes, active = store.strips.shape, store.strips.dtype.itemsize, _active(store)
        starts, offsets = store.bundles or (store.layout.offsets,) * 2  # the first is then not read
        if store.bundles:
            active = jnp.diff(jnp.pad(jnp.cumsum(active, dtype=jnp.int32), (1, 0))[starts]) > 0
        results = [
            pool,
            _scratch(
                sizes.histogram_scratch(code_bytes, channels, width, pool.shape[1] + (256 * len(starts) if store.bundles else 0))
            ),
            _words(4 * len(slots) * (n_strips + active_backend().threads)),
        ]
        constants = [code_bytes, channels, store.active is not None, store.bundles is not None]
        return _call(
            "histogram.histogram", constants, [pool, slots, store.strips, *others, active, offsets, starts], results, updates=0
        )[0]

    def scan_splits(
        self, pool: Pool, slots: Array, sibling_slots: Array, store: BinStore, ranking: Ranking | None
    ) -> tuple[Pool, ScanSums]:
        n_nodes, channels, layout = len(slots), pool.shape[2], store.layout
        constants, (terms, is_simple) = _formulas(ranking, channels)
        tables = layout.offsets, layout.n_values, layout.is_categorical, layout.run_starts
        results = [
            pool,
            Like((n_nodes, 2, channels, len(layout.tile_runs), 1 if ranking else layout.tile), jnp.float32),
            Like((n_nodes, channels, layout.n_levels), jnp.float32),
            Like((n_nodes, channels, 2), jnp.uint32),
            _scratch(64 + 4 * len(terms) + channels * (20 + 8 * layout.max_codes)),
            _words(n_nodes, len(layout.tile_runs)),
            _words(n_nodes, len(layout.n_values)),
        ]
        operands = [pool, slots, sibling_slots, *tables, _active(store), terms, is_simple]
        constants = [channels, layout.tile, *constants]
        pool, sides, levels, totals, _, places, has_missing = _call("scan.scan", constants, operands, results, updates=0)
        return pool, ScanSums(sides, levels, totals, has_missing != 0, places if ranking else None)

    def scan_categorical_splits(
        self, pool: Pool, slots: Array, totals: Array, layout: CellLayout, choice: LevelChoice, ranking: Ranking | None
    ) -> Picks:
        (n_nodes, n_members, room), channels = choice.costs.shape, pool.shape[2]
        constants, terms = _formulas(ranking, channels)
        results = [
            _words(n_nodes, n_members, 2, room),
            Like((n_nodes, 2, channels, n_members, 2, 1 if ranking else room), jnp.float32),
            _words(n_nodes, n_members, 2),
            _scratch(4 * (4 * channels * room + room + sizes.SORTED_LEVELS + channels + len(terms[0]))),
        ]
        operands = [pool, slots, totals, layout.offsets, layout.n_values, layout.run_starts, *choice, *terms]
        levels, sides, places, _ = _call("levels.pick_levels", [channels, *constants], operands, results)
        return Picks(levels, sides, places if ranking else None)

    def partition_rows(self, row_index: Array, ranges: Ranges, store: BinStore, rules: BinRules) -> tuple[Array, Array]:
        pieces = _words(len(row_index) // sizes.PIECE_ROWS + len(ranges.start), sizes.PIECE_WORDS)
        results = [row_index, ranges.start, row_index, pieces, _scratch(sizes.PIECE_ROWS + sizes.MARKED_ROWS)]
        row_index, middle, *_ = _route("partition", row_index, ranges, store, rules, results, updates=0)
        return row_index, middle

    def assign_leaves(
        self,
        row_index: Array,
        ranges: Ranges,
        is_frontier: Array,
        left: Array,
        store: BinStore,
        rules: BinRules,
        row_count: Array,
    ) -> Array:
        results = [row_index, _scratch(sizes.MARKED_ROWS)]
        return _route("label_rows", row_index, ranges, store, [*rules, is_frontier, left, row_count], results, updates=None)[0]

    def find_leaves(self, keys: Keys, rules: KeyRules) -> Array:
        return _traverse(keys, rules, 0, [np.int32(len(rules.left))], _words(len(keys), len(rules.left)))

    def add_leaf_values(
        self, scores: Scores, keys: Keys, rules: KeyRules, values: Array, tree_count: Array, traversal_plan: HeadStart | None
    ) -> Scores:
        return _traverse(keys, rules, values.dtype.itemsize, [tree_count, values, scores], scores, traversal_plan)
