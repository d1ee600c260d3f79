"""`CudaKernels`: the `KernelSet` for NVIDIA GPUs. An input that is out of a kernel's range takes the XLA version."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array

from jboost.kernels.backend import over_shards
from jboost.kernels.cuda import constants, launch
from jboost.kernels.cuda.constants import BLOCK_THREADS, FEATURE_BLOCK_WIDTH, MAX_BLOCK_THREADS, ROWS_PER_THREAD
from jboost.kernels.gpu.kernels import GpuKernels
from jboost.kernels.head_start import HeadStart
from jboost.kernels.layout import (
    BinRules,
    BinStore,
    KeyRules,
    Keys,
    Pool,
    Ranges,
    Ranking,
    ScanSums,
    SparseKeys,
    Summand,
    as_strips,
)
from jboost.kernels.xla.sums import compute_scale
from jboost.support import ceil_div

_MAX_GRID_HEIGHT = 65535  # CUDA's limit on the second and third dimensions
_HISTOGRAM_THREADS = 1024
_MAX_SPANS = 4096  # each span of a partition reads the counts of its node's other spans
_SUM_BLOCKS_PER_MULTIPROCESSOR = 6
_STREAM_TILE = 2 * ROWS_PER_THREAD * BLOCK_THREADS


def _pack_sizes(*sizes: int) -> np.ndarray:
    return np.array(sizes, np.int32)


def _pack_columns(*columns: Array) -> Array:
    """One table takes XLA one launch to compute, where separate operands may take one each."""
    return jnp.stack([jnp.asarray(column, jnp.int32) for column in columns], axis=1)


def _pad_if_empty(categories: Array) -> Any:
    return categories if categories.size else np.zeros(1, np.uint32)


def _get_active_features(store: BinStore) -> Any:
    return np.ones(len(store.layout.n_values), bool) if store.active is None else store.active


def _has_byte_blocks(store: BinStore) -> bool:
    return store.strips is not None and store.strips.dtype == jnp.uint8


def _has_narrow_columns(store: BinStore) -> bool:
    return store.sparse is None and store.columns.dtype in (jnp.uint8, jnp.uint16)


def _encode_splits(store: BinStore, rules: BinRules) -> tuple[Array, Array, Array]:
    """Return the feature, the threshold (-1 for a categorical split), and the missing bin if it goes left (else -1)."""
    feature = jnp.clip(rules.feature, 0, len(store.layout.n_values) - 1)
    is_categorical = jnp.asarray(store.layout.is_categorical)[feature] if rules.categories.size else False
    threshold = jnp.where(is_categorical, -1, jnp.maximum(rules.bin, 0))
    return feature, threshold, jnp.where(rules.missing_left, jnp.asarray(store.layout.n_values)[feature], -1)


def _choose_part_count(blocks_per_part: int, row_count: int) -> int:
    """Split the rows so that the thread blocks fill whole waves: one wave if they can, and else about four."""
    resident_blocks = launch.get_multiprocessor_count() * MAX_BLOCK_THREADS // _HISTOGRAM_THREADS
    part_count = resident_blocks // blocks_per_part
    if 8 * part_count * blocks_per_part < 7 * resident_blocks:
        part_count = max(4 * resident_blocks // blocks_per_part, 1)
    return min(part_count, ceil_div(row_count, constants.MIN_HISTOGRAM_ROWS))


def _plan_column_groups(summands: list[Summand]) -> np.ndarray:
    """Return the table `groups` of `source/sums.py`: as many columns together as have their sums in shared memory."""
    groups = []
    first_statistic = 0
    first_sum = 0
    for matrix, summand in enumerate(summands):
        row_count, width = summand.values.shape
        group_width = min(constants.SUM_COUNTERS // summand.n_segments, constants.WARP_SIZE)
        for first in range(0, width, group_width):
            column_count = min(group_width, width - first)
            groups.append((matrix, row_count, width, first, column_count, summand.n_segments, first_statistic + first, first_sum))
        first_statistic += width
        first_sum += summand.n_segments * width
    return np.array(groups, np.int32)


def _pack_traversal(keys: Array, rules: KeyRules, *more_sizes: int) -> tuple[list[Any], dict[str, Any]]:
    """Return the operands and the launch options that `find_leaves` and `add_leaf_values` share."""
    row_count, feature_count, key_words = keys.shape
    tree_count, node_count = rules.left.shape
    category_words = rules.categories.shape[1]
    leaf_bytes = 4 * BLOCK_THREADS * constants.TREE_BATCH_SIZE
    key_bytes = 4 * BLOCK_THREADS * feature_count * key_words
    is_staged = leaf_bytes + key_bytes <= constants.MAX_SHARED_BYTES
    flags = rules.feature | jnp.where(rules.missing_left, constants.MISSING_LEFT_FLAG, 0)
    flags |= jnp.where(rules.is_categorical & (category_words > 0), constants.CATEGORICAL_FLAG, 0)
    threshold_low = rules.threshold[..., 0] if key_words == 2 else jnp.zeros_like(rules.left)
    fields = (threshold_low, rules.threshold[..., -1], flags, rules.left)
    nodes = jnp.stack([field.astype(jnp.uint32) for field in fields], axis=-1)
    sizes = _pack_sizes(row_count, feature_count, key_words, node_count, category_words, is_staged, tree_count, *more_sizes)
    options = {"grid": (ceil_div(row_count, BLOCK_THREADS),), "shared_bytes": leaf_bytes + key_bytes * is_staged}
    return [sizes, keys, nodes, _pad_if_empty(rules.categories)], options


class CudaKernels(GpuKernels):
    def convert_bins(self, store: BinStore) -> BinStore:
        if store.strips is None or not _has_byte_blocks(store):
            return super().convert_bins(store)
        if store.bundles is None and store.strips.shape[2] == FEATURE_BLOCK_WIDTH:
            return store
        return dataclasses.replace(store, strips=as_strips(jnp.asarray(store.columns).T, FEATURE_BLOCK_WIDTH), bundles=None)

    def stack_gradients(self, first: Array, second: Array, channel_count: int) -> tuple[Array, Array]:
        if channel_count > constants.WARP_SIZE:
            return super().stack_gradients(first, second, channel_count)
        stacked = ShapeDtypeStruct((len(first), channel_count), jnp.float32)
        counts = jnp.zeros((channel_count, 256), jnp.int32)
        counts, values = launch.launch_kernel(
            "stack_gradients",
            [_pack_sizes(*first.shape, second.shape[1], channel_count), first, second, counts],
            [counts, stacked],
            grid=(min(ceil_div(stacked.size, 4 * _STREAM_TILE), 2 * launch.get_multiprocessor_count()),),
            threads=2 * BLOCK_THREADS,
            aliases={3: 0},
        )
        return values, counts

    def sum_segments(self, summands: list[Summand]) -> list[Array]:
        supported = [
            index
            for index, summand in enumerate(summands)
            if summand.values.dtype == jnp.float32 and summand.values.size and summand.n_segments <= constants.SUM_COUNTERS
        ]
        sums: dict[int, Array] = {}
        for start in range(0, len(supported), constants.MAX_SUM_INPUTS):
            indices = supported[start : start + constants.MAX_SUM_INPUTS]
            sums.update(zip(indices, self._sum_in_one_launch([summands[index] for index in indices]), strict=True))
        for index, summand in enumerate(summands):
            if index not in sums:
                (sums[index],) = super().sum_segments([summand])
        return [sums[index] for index in range(len(summands))]

    def _sum_in_one_launch(self, summands: list[Summand]) -> list[Array]:
        groups = _plan_column_groups(summands)
        shapes = [(summand.n_segments, summand.values.shape[1]) for summand in summands]
        sum_counts = [segment_count * width for segment_count, width in shapes]
        inputs = (summands * constants.MAX_SUM_INPUTS)[: constants.MAX_SUM_INPUTS]
        matrices = [summand.values for summand in inputs]
        max_parts = max(_SUM_BLOCKS_PER_MULTIPROCESSOR * launch.get_multiprocessor_count() // len(groups), 1)
        grid = (
            len(groups),
            min(ceil_div(int((groups[:, 1] * groups[:, 4].astype(np.int64)).max()), 2 * _STREAM_TILE), max_parts),
        )

        statistics = jnp.zeros((sum(width for _, width in shapes), 2), jnp.int32)
        statistics, words = launch.launch_kernel(
            "measure_columns",
            [_pack_sizes(2 * sum(sum_counts)), groups, *matrices, statistics],
            [statistics, ShapeDtypeStruct((sum(sum_counts), 2, 2), jnp.uint32)],
            grid=grid,
            aliases={5: 0},
        )
        scales = compute_scale(statistics[:, 0], statistics[:, 1], np.dtype(np.float32))
        operands = [groups, *matrices, *(summand.segments for summand in inputs), scales, words]
        (words,) = launch.launch_kernel("sum_segments", operands, [words], grid=grid, aliases={8: 0})
        with self.int64.scope():
            totals, nonfinite_counts = self.int64.to_float(over_shards(self.int64.join(words))).T

        column_ends = np.cumsum([width for _, width in shapes])
        scale_indices = [
            np.tile(np.arange(end - width, end), count) for (count, width), end in zip(shapes, column_ends, strict=True)
        ]
        results = self.materialize(jnp.where(nonfinite_counts > 0, jnp.nan, totals / scales[np.concatenate(scale_indices)]))
        return [part.reshape(shape) for part, shape in zip(lax.split(results, sum_counts), shapes, strict=True)]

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
        feature_count, cut_count, key_words = cuts.shape
        row_count = keys.shape[int(by_feature)]
        block_count = ceil_div(feature_count, FEATURE_BLOCK_WIDTH)
        if missing_bins.dtype != jnp.uint8 or column_count != feature_count or block_count > _MAX_GRID_HEIGHT:
            return super().bin_features(keys, cuts, missing_bins, is_categorical, digits, column_count, by_feature)
        strides = (1, row_count) if by_feature else (feature_count, 1)
        columns, feature_blocks = launch.launch_kernel(
            "bin_features",
            [_pack_sizes(row_count, feature_count, key_words, cut_count, *strides), keys, cuts, missing_bins, is_categorical],
            [
                ShapeDtypeStruct((feature_count, row_count), jnp.uint8),
                ShapeDtypeStruct((block_count, row_count, FEATURE_BLOCK_WIDTH), jnp.uint8),
            ],
            grid=(ceil_div(row_count, BLOCK_THREADS), block_count),
        )
        return columns, feature_blocks

    def allocate_histograms(self, values: Array, slot_count: int, bin_count: int) -> Pool:
        return lax.empty((slot_count, bin_count, values.shape[1], 2), jnp.uint32)

    def build_histograms(
        self, pool: Pool, slots: Array, store: BinStore, values: Array, scale: Array, row_index: Array, ranges: Ranges
    ) -> Pool:
        if not _has_byte_blocks(store):
            return super().build_histograms(pool, slots, store, values, scale, row_index, ranges)
        _, bin_count, channel_count, _ = pool.shape
        sizes = _pack_sizes(len(slots), store.n_rows, bin_count, channel_count, len(store.layout.n_values))
        pool, row_ends = launch.launch_kernel(
            "clear_histograms",
            [sizes, slots, *ranges, pool],
            [pool, ShapeDtypeStruct(slots.shape, jnp.int32)],
            grid=(len(slots), min(ceil_div(bin_count * channel_count, _STREAM_TILE), _MAX_GRID_HEIGHT)),
            aliases={4: 0},
        )
        block_count = ceil_div(len(store.layout.n_values), FEATURE_BLOCK_WIDTH)
        part_count = _choose_part_count(block_count * channel_count // 2, store.n_rows)
        operands = [
            sizes,
            slots,
            ranges.stop,
            row_ends,
            row_index,
            store.strips,
            store.layout.offsets,
            _get_active_features(store),
        ]
        (pool,) = launch.launch_kernel(
            "build_histograms",
            [*operands, values, scale, pool],
            [pool],
            grid=(block_count, channel_count // 2, part_count),
            threads=_HISTOGRAM_THREADS,
            shared_bytes=4 * constants.HISTOGRAM_COUNTERS,
            aliases={10: 0},
        )
        return pool

    def scan_splits(
        self, pool: Pool, slots: Array, sibling_slots: Array, store: BinStore, ranking: Ranking | None
    ) -> tuple[Pool, ScanSums]:
        layout = store.layout
        if layout.max_codes > constants.MAX_BINS or ranking is not None or len(slots) > _MAX_GRID_HEIGHT:
            return super().scan_splits(pool, slots, sibling_slots, store, ranking)
        node_count = len(slots)
        _, bin_count, channel_count, _ = pool.shape
        feature_count = len(layout.n_values)
        tile_count = len(layout.tile_runs)
        category_sums = jnp.zeros((node_count, channel_count, layout.n_levels), jnp.float32)
        # With no categories the kernel writes none, so any operand serves, and none has to be zero-filled.
        category_buffer = category_sums if layout.n_levels else np.zeros(1, np.float32)
        sizes = _pack_sizes(bin_count, channel_count, tile_count, layout.tile, layout.n_levels)
        tables = [layout.offsets, layout.n_values, layout.run_starts, layout.tile_runs, layout.is_categorical]
        pool, written_categories, child_sums, totals, has_missing = launch.launch_kernel(
            "scan_histograms",
            [sizes, slots, sibling_slots, *tables, _get_active_features(store), pool, category_buffer],
            [
                pool,
                ShapeDtypeStruct(category_buffer.shape, jnp.float32),
                ShapeDtypeStruct((node_count, 2, channel_count, tile_count, layout.tile), jnp.float32),
                ShapeDtypeStruct((node_count, channel_count, 2), jnp.uint32),
                ShapeDtypeStruct((node_count, feature_count), jnp.uint8),
            ],
            grid=(feature_count + 1, node_count),
            aliases={9: 0, 10: 1} if layout.n_levels else {9: 0},
        )
        return pool, ScanSums(child_sums, written_categories if layout.n_levels else category_sums, totals, has_missing != 0)

    def partition_rows(self, row_index: Array, ranges: Ranges, store: BinStore, rules: BinRules) -> tuple[Array, Array]:
        if not _has_narrow_columns(store):
            return super().partition_rows(row_index, ranges, store, rules)
        node_count = len(ranges.start)
        span_rows = constants.PARTITION_TILE * ceil_div(len(row_index), constants.PARTITION_TILE * _MAX_SPANS)
        span_count = len(row_index) // span_rows + node_count
        sizes = _pack_sizes(node_count, store.n_rows, rules.categories.shape[1], store.columns.dtype.itemsize, span_rows)
        splits = _pack_columns(*_encode_splits(store, rules), ranges.start, ranges.stop)
        first_pass = launch.launch_kernel(
            "mark_rows",
            [sizes, splits, _pad_if_empty(rules.categories), store.columns, row_index],
            [row_index, ShapeDtypeStruct((span_count, 4), jnp.int32), ShapeDtypeStruct((span_count,), jnp.int32)],
            grid=(span_count,),
        )
        row_index, middles = launch.launch_kernel(
            "scatter_rows",
            [sizes, splits, *first_pass, row_index],
            [row_index, ShapeDtypeStruct((node_count,), jnp.int32)],
            grid=(span_count,),
            aliases={5: 0},
        )
        return row_index, middles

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
        if not _has_narrow_columns(store):
            return super().assign_leaves(row_index, ranges, is_frontier, left, store, rules, row_count)
        sizes = _pack_sizes(store.n_rows, rules.categories.shape[1], store.columns.dtype.itemsize)
        nodes = _pack_columns(*_encode_splits(store, rules), left)
        (leaves,) = launch.launch_kernel(
            "assign_leaves",
            [sizes, jnp.asarray(row_count, jnp.int32), nodes, _pad_if_empty(rules.categories), store.columns],
            [ShapeDtypeStruct((store.n_rows,), jnp.int32)],
            grid=(ceil_div(store.n_rows, BLOCK_THREADS * ROWS_PER_THREAD),),
        )
        return leaves

    def find_leaves(self, keys: Keys, rules: KeyRules) -> Array:
        if isinstance(keys, SparseKeys) or not len(keys) or not len(rules.left):
            return super().find_leaves(keys, rules)
        operands, options = _pack_traversal(keys, rules)
        return launch.launch_kernel(
            "find_leaves", operands, [ShapeDtypeStruct((len(keys), len(rules.left)), jnp.int32)], **options
        )[0]

    def add_leaf_values(
        self, scores: Array, keys: Keys, rules: KeyRules, values: Array, tree_count: Array, traversal_plan: HeadStart | None
    ) -> Array:
        if isinstance(keys, SparseKeys) or not len(keys) or not len(rules.left):
            return super().add_leaf_values(scores, keys, rules, values, tree_count, traversal_plan)
        operands, options = _pack_traversal(keys, rules, scores.shape[1], values.shape[2])
        operands += [tree_count, values, scores]
        return launch.launch_kernel(f"add_leaf_values_{scores.dtype}", operands, [scores], aliases={6: 0}, **options)[0]
