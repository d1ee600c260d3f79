"""Kernels that route binned rows: to the children of a node, and from the root to their leaves."""

from typing import Any

import numpy as np

from jboost.kernels.cuda.constants import BLOCK_THREADS, PARTITION_TILE, PARTITION_UNROLL, ROWS_PER_THREAD, WARP_SIZE
from jboost.kernels.cuda.source.collectives import FULL_WARP, WARP_COUNT, scan_block, sum_earlier_warps
from jboost.kernels.cuda.source.intrinsics import cuda, device_function, int32, int64, load_quad, uint32
from jboost.kernels.cuda.source.pointers import Int32Pointer, UInt8Pointer, UInt32Pointer


@device_function
def _read_bin(columns: Any, bin_bytes: int, index: int) -> int:
    if bin_bytes == 1:
        return int32(columns[index])
    return int32(columns[2 * index] | (columns[2 * index + 1] << 8))


@device_function
def _goes_left(bin_index: int, threshold: int, missing_bin: int, categories: Any, first_word: int) -> bool:
    """`threshold` is -1 for a categorical split, and `missing_bin` is -1 if missing values go right."""
    if threshold < 0:
        return (categories[first_word + (bin_index >> 5)] >> (bin_index & 31)) & 1 == 1
    return (bin_index < threshold) | (bin_index == missing_bin)


def mark_rows(
    sizes: Int32Pointer,
    splits: Int32Pointer,
    categories: UInt32Pointer,
    columns: UInt8Pointer,
    row_index: Int32Pointer,
    marked_rows: Int32Pointer,
    spans: Int32Pointer,
    left_counts: Int32Pointer,
) -> None:
    """The first pass of a stable partition: copy each row to `marked_rows`, complemented if it goes right.

    `splits` holds (feature, threshold, missing bin, start, stop) for each node. A thread block takes one span of one
    node's range, and records it in `spans` as (node or -1, the node's first span, its span count, 0).
    """
    node_count = sizes[0]
    padded_rows = sizes[1]
    category_words = sizes[2]
    bin_bytes = sizes[3]
    span_rows = uint32(sizes[4])
    warp_totals = cuda.shared.array(WARP_COUNT, np.int64)
    span_record = cuda.shared.array(4, np.int32)
    rows = cuda.local.array(PARTITION_UNROLL, np.int32)
    bins = cuda.local.array(PARTITION_UNROLL, np.int32)
    thread = uint32(cuda.threadIdx.x)
    span = cuda.blockIdx.x
    if thread < 4:
        span_record[thread] = -1
    earlier_spans = int64(0)
    for first_node in range(0, node_count, BLOCK_THREADS):
        node = first_node + thread
        span_count = 0
        if node < node_count:  # an empty node has a span too, whose block writes the node's result
            span_count = uint32(splits[5 * node + 4] - splits[5 * node + 3]) // span_rows + 1
        prefix, total = scan_block(warp_totals, span_count)
        if earlier_spans + prefix - span_count <= span < earlier_spans + prefix:
            span_record[0] = int32(node)
            span_record[1] = int32(earlier_spans + prefix - span_count)
            span_record[2] = int32(span_count)
        earlier_spans += total
    cuda.syncthreads()
    if thread < 4:
        spans[4 * span + thread] = span_record[thread]
    node = span_record[0]
    if node < 0:
        return

    column = int64(splits[5 * node]) * padded_rows
    threshold = splits[5 * node + 1]
    missing_bin = splits[5 * node + 2]
    start = splits[5 * node + 3] + (span - span_record[1]) * int64(span_rows)
    stop = uint32(min(start + span_rows, splits[5 * node + 4]))
    left_count = int32(0)
    for first in range(start + thread, stop, PARTITION_TILE):
        for step in range(PARTITION_UNROLL):
            rows[step] = row_index[min(uint32(first + step * BLOCK_THREADS), uint32(stop - 1))]
        for step in range(PARTITION_UNROLL):
            bins[step] = _read_bin(columns, bin_bytes, column + rows[step])
        for step in range(PARTITION_UNROLL):
            position = uint32(first + step * BLOCK_THREADS)
            if position < stop:
                is_left = _goes_left(bins[step], threshold, missing_bin, categories, int64(node) * category_words)
                marked_rows[position] = rows[step] if is_left else int32(~rows[step])
                left_count = int32(left_count + is_left)
    _, total = scan_block(warp_totals, left_count)
    if thread == 0:
        left_counts[span] = int32(total)


def scatter_rows(
    sizes: Int32Pointer,
    splits: Int32Pointer,
    marked_rows: Int32Pointer,
    spans: Int32Pointer,
    left_counts: Int32Pointer,
    _alias: Int32Pointer,
    row_index: Int32Pointer,
    middles: Int32Pointer,
) -> None:
    """The second pass: move each marked row to its position in its child. A warp takes consecutive rows of a tile."""
    span_rows = int64(sizes[4])
    warp_totals = cuda.shared.array(WARP_COUNT, np.int64)
    rows = cuda.local.array(PARTITION_UNROLL, np.int32)
    left_masks = cuda.local.array(PARTITION_UNROLL, np.uint32)
    thread = uint32(cuda.threadIdx.x)
    span = cuda.blockIdx.x
    node, first_span, span_count, _ = load_quad(spans, 4 * span)
    if node < 0:
        return

    # One scan sums the left rows of the whole node (high word) and of its earlier spans (low word).
    packed_counts = int64(0)
    for other_span in range(first_span + thread, first_span + span_count, BLOCK_THREADS):
        count = int64(left_counts[other_span])
        packed_counts += (count << 32) + (count if other_span < span else 0)
    _, packed_counts = scan_block(warp_totals, packed_counts)
    node_start = splits[5 * node + 3]
    middle = int32(node_start + (packed_counts >> 32))
    earlier_left = int32(packed_counts)
    if span == first_span and thread == 0:
        middles[node] = middle

    start = node_start + (span - first_span) * span_rows
    stop = uint32(min(start + span_rows, splits[5 * node + 4]))
    lane = uint32(thread & 31)
    lower_lanes = uint32((1 << lane) - 1)
    for tile_start in range(start, stop, PARTITION_TILE):
        first = uint32(tile_start + (thread - lane) * PARTITION_UNROLL + lane)
        for step in range(PARTITION_UNROLL):
            position = uint32(first + step * WARP_SIZE)
            rows[step] = marked_rows[position] if position < stop else int32(-1)
        warp_left = int32(0)
        for step in range(PARTITION_UNROLL):
            left_masks[step] = cuda.ballot_sync(FULL_WARP, rows[step] >= 0)
            warp_left = int32(warp_left + cuda.popc(left_masks[step]))
        earlier_warps, tile_left = sum_earlier_warps(warp_totals, warp_left)
        left_before = int32(earlier_left + earlier_warps)
        for step in range(PARTITION_UNROLL):
            position = uint32(first + step * WARP_SIZE)
            rank = int32(left_before + cuda.popc(uint32(left_masks[step] & lower_lanes)))
            if position < stop:
                target = uint32(node_start + rank if rows[step] >= 0 else middle + position - node_start - rank)
                row_index[target] = rows[step] if rows[step] >= 0 else int32(~rows[step])
            left_before = int32(left_before + cuda.popc(left_masks[step]))
        earlier_left = int32(earlier_left + tile_left)


def assign_leaves(
    sizes: Int32Pointer,
    row_count: Int32Pointer,
    nodes: Int32Pointer,
    categories: UInt32Pointer,
    columns: UInt8Pointer,
    leaves: Int32Pointer,
) -> None:
    """Traverse one tree for each row. `nodes` holds (feature, threshold, missing bin, left child or 0) for each node."""
    padded_rows = sizes[0]
    category_words = sizes[1]
    bin_bytes = sizes[2]
    current = cuda.local.array(ROWS_PER_THREAD, np.int32)
    bins = cuda.local.array(ROWS_PER_THREAD, np.int32)
    first_row = int64(cuda.blockIdx.x) * (BLOCK_THREADS * ROWS_PER_THREAD) + cuda.threadIdx.x
    for step in range(ROWS_PER_THREAD):
        current[step] = 0
    has_moved = True
    while has_moved:
        has_moved = False
        for step in range(ROWS_PER_THREAD):
            feature, _, _, left_child = load_quad(nodes, 4 * current[step])
            row = min(first_row + step * BLOCK_THREADS, padded_rows - 1)
            bins[step] = _read_bin(columns, bin_bytes, int64(feature) * padded_rows + row) if left_child > 0 else int32(0)
        for step in range(ROWS_PER_THREAD):
            _, threshold, missing_bin, left_child = load_quad(nodes, 4 * current[step])
            if left_child > 0:
                is_left = _goes_left(bins[step], threshold, missing_bin, categories, int64(current[step]) * category_words)
                current[step] = left_child if is_left else int32(left_child + 1)
                has_moved = True
    for step in range(ROWS_PER_THREAD):
        row = first_row + step * BLOCK_THREADS
        if row < padded_rows:
            leaves[row] = current[step] if row < row_count[0] else int32(0)
