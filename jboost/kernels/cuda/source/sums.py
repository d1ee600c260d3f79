"""Kernels that reduce over all rows: exponent statistics, and fixed-point sums by segment.

`measure_columns` and `sum_segments` take up to three matrices. Their grid is (column groups, parts of the rows), and
`groups` holds for each column group: (matrix, its rows, its columns, first column, column count, segment count, index of the
first column among those of all matrices, index of the matrix's first sum among all sums).
"""

from typing import Any

import numpy as np

from jboost.kernels.cuda.constants import BLOCK_THREADS, ROWS_PER_THREAD, SUM_COUNTERS, WARP_SIZE
from jboost.kernels.cuda.source.intrinsics import (
    add_global,
    cuda,
    device_function,
    float32,
    int32,
    int64,
    load_quad,
    max_global,
    round_to_int64,
    uint32,
)
from jboost.kernels.cuda.source.pointers import Float32Pointer, Int32Pointer, Int64Pointer, UInt32Pointer

_EXPONENT_COUNTERS = 256 * WARP_SIZE
_STATISTIC_WORDS = 2 * BLOCK_THREADS
_SUM_WORDS = 2 * SUM_COUNTERS
_INFINITY_BITS = 0x7F800000
_UNROLL = 2 * ROWS_PER_THREAD


def stack_gradients(
    sizes: Int32Pointer,
    first: UInt32Pointer,
    second: UInt32Pointer,
    _alias: Int32Pointer,
    counts: Int32Pointer,
    stacked: UInt32Pointer,
) -> None:
    """Write two float32 matrices side by side, and count the biased exponents of each channel.

    The channel count is a power of two up to 32, so a thread keeps its channel and a lane has its own counters.
    """
    row_count = sizes[0]
    first_width = sizes[1]
    second_width = sizes[2]
    channel_count = uint32(sizes[3])
    counters = cuda.shared.array(_EXPONENT_COUNTERS, np.int32)
    loaded = cuda.local.array(_UNROLL, np.uint32)
    thread = uint32(cuda.threadIdx.x)
    channel = uint32(thread & (channel_count - 1))
    row_stride = uint32(cuda.blockDim.x) // channel_count
    source = first if channel < first_width else second
    width = first_width if channel < first_width else second_width
    column = channel if channel < first_width else channel - first_width
    for index in range(thread, _EXPONENT_COUNTERS, cuda.blockDim.x):
        counters[uint32(index)] = 0
    cuda.syncthreads()
    tile_rows = int64(row_stride) * _UNROLL
    for first_row in range(cuda.blockIdx.x * tile_rows + thread // channel_count, row_count, cuda.gridDim.x * tile_rows):
        for step in range(_UNROLL):
            row = uint32(first_row + step * int64(row_stride))
            loaded[step] = (
                source[int64(row) * uint32(width) + column] if row < uint32(row_count) and column < width else uint32(0)
            )
        for step in range(_UNROLL):
            row = uint32(first_row + step * int64(row_stride))
            if row < uint32(row_count):
                stacked[int64(row) * channel_count + channel] = loaded[step]
                cuda.atomic.add(counters, uint32(((loaded[step] >> 23) & 255) * WARP_SIZE + (thread & 31)), int32(1))
    cuda.syncthreads()
    for index in range(thread, 256 * channel_count, cuda.blockDim.x):
        exponent = uint32(index) // channel_count
        total = int32(0)
        for lane in range(channel, WARP_SIZE, channel_count):
            total = int32(total + counters[uint32(exponent * WARP_SIZE + ((lane + exponent * channel_count) & 31))])
        if total != 0:
            add_global(counts, int64(channel) * 256 + exponent, total)


@device_function
def _select_matrix(matrix: int, first: Any, second: Any, third: Any) -> Any:
    return first if matrix == 0 else second if matrix == 1 else third


@device_function
def _get_row_range(row_count: int, column_count: int) -> tuple[int, int, int]:
    """Return a thread's first row, the stride of its unrolled rows, and the stride of its iterations."""
    row_stride = int64(uint32(BLOCK_THREADS) // uint32(column_count))
    row_lane = int64(uint32(cuda.threadIdx.x) // uint32(column_count))
    first_row = cuda.blockIdx.y * row_stride * _UNROLL + row_lane if row_lane < row_stride else int64(row_count)
    return first_row, row_stride, cuda.gridDim.y * row_stride * _UNROLL


def measure_columns(
    sizes: Int32Pointer,
    groups: Int32Pointer,
    first: UInt32Pointer,
    second: UInt32Pointer,
    third: UInt32Pointer,
    _alias: Int32Pointer,
    statistics: Int32Pointer,
    sums: Int64Pointer,
) -> None:
    """Find each column's largest finite exponent and its count of nonzero values. Also zero `sums`, for the next launch."""
    matrix, row_count, width, first_column = load_quad(groups, 8 * cuda.blockIdx.x)
    column_count, _, first_statistic, _ = load_quad(groups, 8 * cuda.blockIdx.x + 4)
    values = _select_matrix(matrix, first, second, third)
    block_statistics = cuda.shared.array(_STATISTIC_WORDS, np.int32)
    loaded = cuda.local.array(_UNROLL, np.uint32)
    thread = uint32(cuda.threadIdx.x)
    column = uint32(thread % uint32(column_count))
    block_statistics[thread] = 0
    block_statistics[uint32(thread + BLOCK_THREADS)] = 0
    block = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
    for index in range(block * BLOCK_THREADS + thread, sizes[0], cuda.gridDim.x * cuda.gridDim.y * BLOCK_THREADS):
        sums[index] = 0

    largest = int32(0)
    nonzero_count = int32(0)
    first_row, row_stride, tile_stride = _get_row_range(row_count, column_count)
    for tile_row in range(first_row, row_count, tile_stride):
        for step in range(_UNROLL):
            row = uint32(tile_row + step * row_stride)
            loaded[step] = values[int64(row) * uint32(width) + first_column + column] if row < uint32(row_count) else uint32(0)
        for step in range(_UNROLL):
            magnitude = int32(loaded[step] & 0x7FFFFFFF)
            largest = max(largest, magnitude if magnitude < _INFINITY_BITS else int32(0))
            nonzero_count = int32(nonzero_count + (magnitude != 0))
    cuda.syncthreads()
    cuda.atomic.max(block_statistics, uint32(2 * column), int32(largest >> 23))
    cuda.atomic.add(block_statistics, uint32(2 * column + 1), nonzero_count)
    cuda.syncthreads()
    if thread < column_count:
        max_global(statistics, 2 * (first_statistic + thread), block_statistics[uint32(2 * thread)])
        add_global(statistics, 2 * (first_statistic + thread) + 1, block_statistics[uint32(2 * thread + 1)])


def sum_segments(
    groups: Int32Pointer,
    first: Float32Pointer,
    second: Float32Pointer,
    third: Float32Pointer,
    first_segments: Int32Pointer,
    second_segments: Int32Pointer,
    third_segments: Int32Pointer,
    scales: Float32Pointer,
    _alias: Int64Pointer,
    sums: Int64Pointer,
) -> None:
    """Add to `sums`, for each segment and column, the fixed-point sum and the count of values that are not finite.

    A shared counter is two 32-bit words with a carry. Each sum has as many copies as fit, so that lanes seldom collide.
    """
    matrix, row_count, width, first_column = load_quad(groups, 8 * cuda.blockIdx.x)
    column_count, segment_count, first_scale, first_sum = load_quad(groups, 8 * cuda.blockIdx.x + 4)
    values = _select_matrix(matrix, first, second, third)
    segments = _select_matrix(matrix, first_segments, second_segments, third_segments)
    counters = cuda.shared.array(_SUM_WORDS, np.uint32)
    loaded = cuda.local.array(_UNROLL, np.float32)
    targets = cuda.local.array(_UNROLL, np.uint32)
    thread = uint32(cuda.threadIdx.x)
    column = uint32(thread % uint32(column_count))
    sum_count = uint32(segment_count * column_count)
    copy_count = uint32(WARP_SIZE)
    while copy_count * sum_count > SUM_COUNTERS:
        copy_count = uint32(copy_count >> 1)
    for index in range(thread, sum_count * copy_count, BLOCK_THREADS):
        counters[uint32(index)] = 0
        counters[uint32(index + SUM_COUNTERS)] = 0
    cuda.syncthreads()

    scale = scales[first_scale + column]
    first_counter = uint32(column * copy_count + (thread & (copy_count - 1)))
    segment_stride = uint32(column_count * copy_count)
    first_row, row_stride, tile_stride = _get_row_range(row_count, column_count)
    for tile_row in range(first_row, row_count, tile_stride):
        for step in range(_UNROLL):
            row = uint32(tile_row + step * row_stride)
            loaded[step] = values[int64(row) * uint32(width) + first_column + column] if row < uint32(row_count) else float32(0)
            targets[step] = uint32(segments[row]) if row < uint32(row_count) and segment_count > 1 else uint32(0)
        for step in range(_UNROLL):
            segment = min(targets[step], uint32(segment_count - 1))
            if abs(loaded[step]) < float32(np.inf):
                integer = round_to_int64(float32(loaded[step] * scale))
                counter = uint32(segment * segment_stride + first_counter)
                low_word = uint32(integer)
                carry = uint32(cuda.atomic.add(counters, counter, low_word) + low_word) < low_word
                cuda.atomic.add(counters, uint32(counter + SUM_COUNTERS), uint32((integer >> 32) + carry))
            else:
                add_global(sums, 2 * (first_sum + int64(segment) * width + first_column + column) + 1, int64(1))
    cuda.syncthreads()

    for index in range(thread, sum_count, BLOCK_THREADS):
        total = int64(0)
        for copy in range(copy_count):
            counter = uint32(index * int64(copy_count) + ((int64(copy) + thread) & (copy_count - 1)))
            total = int64(total + (int64(int32(counters[uint32(counter + SUM_COUNTERS)])) << 32) + int64(counters[counter]))
        if total != 0:
            segment = uint32(index) // uint32(column_count)
            add_global(sums, 2 * (first_sum + int64(segment) * (width - column_count) + first_column + index), total)
