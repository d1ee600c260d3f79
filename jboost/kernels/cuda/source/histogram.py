"""Kernels that build histograms and scan them for split candidates."""

from typing import Any

import numpy as np

from jboost.kernels.cuda.constants import (
    BLOCK_THREADS,
    FEATURE_BLOCK_WIDTH,
    HISTOGRAM_COUNTERS,
    MIN_HISTOGRAM_ROWS,
    ROWS_PER_THREAD,
)
from jboost.kernels.cuda.source.collectives import WARP_COUNT, scan_block
from jboost.kernels.cuda.source.intrinsics import (
    add_global,
    add_shared_at_byte,
    cuda,
    device_function,
    float32,
    gather_one,
    gather_pair,
    int32,
    int64,
    load_pair,
    permute_bytes,
    round_to_int32,
    round_to_int64,
    uint32,
)
from jboost.kernels.cuda.source.pointers import Float32Pointer, Int32Pointer, Int64Pointer, UInt8Pointer, UInt32Pointer

_INT32_LIMIT = 2.0**31
# The counters of a bin take 256 bytes, so a counter's byte offset is (0, 0, bin, column offset), from one `permute_bytes`.
_OFFSET_SELECTOR = 0x8840


def clear_histograms(
    sizes: Int32Pointer,
    slots: Int32Pointer,
    starts: Int32Pointer,
    stops: Int32Pointer,
    _alias: Int64Pointer,
    pool: Int64Pointer,
    row_ends: Int32Pointer,
) -> None:
    """Zero the slot of each node, and accumulate the nodes' row counts in `row_ends`.

    The grid is (nodes, parts of a slot).
    """
    node_count = sizes[0]
    slot_size = int64(sizes[2]) * sizes[3]
    warp_totals = cuda.shared.array(WARP_COUNT, np.int64)
    slot = slots[cuda.blockIdx.x]
    if slot >= 0:
        for index in range(cuda.blockIdx.y * BLOCK_THREADS + cuda.threadIdx.x, slot_size, cuda.gridDim.y * BLOCK_THREADS):
            pool[slot * slot_size + index] = 0
    if cuda.blockIdx.x == 0 and cuda.blockIdx.y == 0:
        earlier_rows = int64(0)
        for first_node in range(0, node_count, BLOCK_THREADS):
            node = first_node + cuda.threadIdx.x
            row_count = 0
            if node < node_count and slots[node] >= 0:
                row_count = stops[node] - starts[node]
            prefix, total = scan_block(warp_totals, row_count)
            if node < node_count:
                row_ends[node] = int32(earlier_rows + prefix)
            earlier_rows += total


@device_function
def _find_node(row_ends: Any, node_count: int, position: int) -> int:
    """Return the first node whose end is greater than `position`."""
    lower = int32(0)
    upper = int32(node_count)
    while lower < upper:
        middle = int32((lower + upper) >> 1)
        if row_ends[middle] > position:
            upper = middle
        else:
            lower = int32(middle + 1)
    return lower


@device_function
def _get_overflow_bits(counter: int, value: int) -> int:
    """Return an int32 that is negative if `counter + value` wraps around."""
    total = int32(counter + value)
    return int32((counter ^ total) & (value ^ total))


@device_function
def _get_carry(counter: int, value: int) -> int:
    """Return what an int32 counter loses when `value` is added: 0, or a multiple of 2**32."""
    return int64(counter) + value - int32(counter + value)


def build_histograms(
    sizes: Int32Pointer,
    slots: Int32Pointer,
    stops: Int32Pointer,
    row_ends: Int32Pointer,
    row_index: Int32Pointer,
    bins: UInt32Pointer,
    bin_offsets: Int32Pointer,
    is_active: UInt8Pointer,
    values: Float32Pointer,
    scale: Float32Pointer,
    _alias: Int64Pointer,
    pool: Int64Pointer,
) -> None:
    """Add the rows of each node to its slot. The grid is (feature blocks, channel pairs, equal parts of all nodes' rows).

    Eight threads read one row, four bins each. Shared memory is [bin][channel][feature], and the four rows of a warp
    start at different bytes, so a warp has no bank conflict. Only int32 has a native shared atomic add: when a counter
    wraps around, the thread that caused it adds the carry to the int64 result.
    """
    node_count = sizes[0]
    padded_rows = sizes[1]
    bin_count = sizes[2]
    channel_count = sizes[3]
    feature_count = sizes[4]
    counters = cuda.shared.array(0, np.int32)
    rows = cuda.local.array(ROWS_PER_THREAD, np.uint32)
    packed_bins = cuda.local.array(ROWS_PER_THREAD, np.uint32)
    firsts = cuda.local.array(ROWS_PER_THREAD, np.float32)
    seconds = cuda.local.array(ROWS_PER_THREAD, np.float32)
    old_firsts = cuda.local.array(4, np.int32)
    old_seconds = cuda.local.array(4, np.int32)

    thread = uint32(cuda.threadIdx.x)
    word = uint32(thread & 7)
    row_lane = uint32(thread >> 3)
    row_stride = uint32(cuda.blockDim.x >> 3)
    first_feature = int32(cuda.blockIdx.x * FEATURE_BLOCK_WIDTH)
    first_word = int64(cuda.blockIdx.x) * padded_rows * 8 + word
    channel = 2 * cuda.blockIdx.y
    first_scale, second_scale = load_pair(scale, channel)
    rotation = uint32((0x32103210 >> 4 * (row_lane & 3)) & 0xFFFF)
    column_offsets = permute_bytes(uint32(0x0C080400 + 0x10101010 * word), 0, rotation)  # a byte for each of the four features

    total_rows = row_ends[node_count - 1]
    part_rows = max((total_rows + cuda.gridDim.z - 1) // cuda.gridDim.z, MIN_HISTOGRAM_ROWS)
    begin = int32(min(part_rows * cuda.blockIdx.z, total_rows))
    end = int32(min(begin + part_rows, total_rows))
    if begin < end:
        for index in range(thread, HISTOGRAM_COUNTERS, cuda.blockDim.x):
            counters[uint32(index)] = 0
    while begin < end:
        node = _find_node(row_ends, node_count, begin)
        node_end = int32(min(end, row_ends[node]))
        shift = stops[node] - row_ends[node]
        stop = uint32(node_end + shift)
        last = uint32(stop - 1)
        output = int64(slots[node]) * bin_count * channel_count + channel
        position = uint32(begin + shift + row_lane)
        for step in range(ROWS_PER_THREAD):
            (rows[step],) = gather_one(row_index, 0, min(uint32(position + step * row_stride), last), 1)
        cuda.syncthreads()
        while position < stop:
            for step in range(ROWS_PER_THREAD):
                (packed_bins[step],) = gather_one(bins, first_word, rows[step], 8)
                firsts[step], seconds[step] = gather_pair(values, channel, rows[step], channel_count)
            for step in range(ROWS_PER_THREAD):  # prefetched, since the loads above depend on them
                next_position = uint32(position + (ROWS_PER_THREAD + step) * row_stride)
                (rows[step],) = gather_one(row_index, 0, min(next_position, last), 1)
            for step in range(ROWS_PER_THREAD):
                first = float32(firsts[step] * first_scale)
                second = float32(seconds[step] * second_scale)
                is_valid = uint32(position + step * row_stride) < stop
                is_small = (abs(first) < float32(_INT32_LIMIT)) & (abs(second) < float32(_INT32_LIMIT))
                small_first = round_to_int32(first if is_valid & is_small else float32(0))
                small_second = round_to_int32(second if is_valid & is_small else float32(0))
                rotated_bins = permute_bytes(packed_bins[step], 0, rotation)
                for turn in range(4):
                    offset = int64(permute_bytes(column_offsets, rotated_bins, _OFFSET_SELECTOR + 0x11 * turn))
                    old_firsts[turn] = add_shared_at_byte(counters, offset, small_first)
                    old_seconds[turn] = add_shared_at_byte(counters, offset + 4 * FEATURE_BLOCK_WIDTH, small_second)
                overflow = int32(0)
                for turn in range(4):
                    overflow |= _get_overflow_bits(old_firsts[turn], small_first)
                    overflow |= _get_overflow_bits(old_seconds[turn], small_second)
                if (int32(overflow) < 0) | (is_valid & (not is_small)):
                    for turn in range(4):
                        feature = first_feature + ((column_offsets >> (8 * turn + 2)) & 31)
                        first_rest = _get_carry(old_firsts[turn], small_first) if is_small else round_to_int64(first)
                        second_rest = _get_carry(old_seconds[turn], small_second) if is_small else round_to_int64(second)
                        if (first_rest | second_rest) != 0 and feature < feature_count and is_active[feature]:
                            target = output + (bin_offsets[feature] + ((rotated_bins >> 8 * turn) & 255)) * channel_count
                            add_global(pool, target, first_rest)
                            add_global(pool, target + 1, second_rest)
            position = uint32(position + ROWS_PER_THREAD * row_stride)
        cuda.syncthreads()

        # Four neighboring threads flush two bins of one feature, which is one sector of the result.
        plane = uint32(thread & 1)
        column = uint32((thread >> 2) & 31)
        feature = first_feature + column
        is_flushed = feature < feature_count and is_active[feature] != 0
        output += plane + (bin_offsets[feature] if is_flushed else 0) * channel_count
        for flushed_bin in range((thread >> 7 << 1) | ((thread >> 1) & 1), 256, cuda.blockDim.x >> 6):
            counter = uint32((2 * flushed_bin + plane) * FEATURE_BLOCK_WIDTH + column)
            partial_sum = counters[counter]
            if partial_sum != 0:
                counters[counter] = 0
                if is_flushed:
                    add_global(pool, output + flushed_bin * channel_count, int64(partial_sum))
        begin = node_end


def scan_histograms(
    sizes: Int32Pointer,
    slots: Int32Pointer,
    sibling_slots: Int32Pointer,
    bin_offsets: Int32Pointer,
    value_counts: Int32Pointer,
    run_starts: Int32Pointer,
    tile_runs: Int32Pointer,
    is_categorical: UInt8Pointer,
    is_active: UInt8Pointer,
    _pool_alias: Int64Pointer,
    _category_alias: Float32Pointer,
    pool: Int64Pointer,
    category_sums: Float32Pointer,
    child_sums: Float32Pointer,
    totals: Int64Pointer,
    has_missing: UInt8Pointer,
) -> None:
    """Subtract each node's sibling, and write the sums of both children of each candidate. A thread takes one bin.

    The grid is (features + 1, nodes): the last block zeroes unused tiles.
    """
    bin_count = sizes[0]
    channel_count = sizes[1]
    tile_count = sizes[2]
    tile_size = sizes[3]
    category_count = sizes[4]
    warp_totals = cuda.shared.array(WARP_COUNT, np.int64)
    missing_sum = cuda.shared.array(1, np.int64)
    thread = int32(cuda.threadIdx.x)
    feature = cuda.blockIdx.x
    feature_count = cuda.gridDim.x - 1
    node = int64(cuda.blockIdx.y)
    slot = slots[node]
    sibling_slot = sibling_slots[node]
    candidate_count = int64(tile_count) * tile_size
    right_offset = channel_count * candidate_count
    if slot < 0:
        return
    if feature == feature_count:
        for tile in range(tile_count - 1, -1, -1):
            if tile_runs[tile] >= 0:
                break
            for plane in range(2 * channel_count if thread < tile_size else 0):
                child_sums[2 * node * right_offset + plane * candidate_count + tile * tile_size + thread] = 0
        return

    value_count = value_counts[feature]
    first_bin = bin_offsets[feature]
    feature_bins = bin_offsets[feature + 1] - first_bin
    ascending_start, descending_start = load_pair(run_starts, 2 * feature)
    is_value = thread < value_count
    is_candidate = is_categorical[feature] == 0 and thread < ((value_count + tile_size - 1) & -tile_size)
    is_missing_bin = thread == min(value_count, BLOCK_THREADS - 1)
    saw_missing = False
    for channel in range(channel_count):
        value = int64(0)
        if thread < feature_bins and is_active[feature]:
            element = int64(first_bin + thread) * channel_count + channel
            value = pool[int64(slot) * bin_count * channel_count + element]
            if sibling_slot >= 0:
                value -= pool[int64(sibling_slot) * bin_count * channel_count + element]
                pool[int64(slot) * bin_count * channel_count + element] = value
        if is_missing_bin:
            missing_sum[0] = 0 if is_value else value
            saw_missing |= missing_sum[0] != 0
        prefix, total = scan_block(warp_totals, value)
        if thread == 0 and is_active[feature]:
            totals[node * channel_count + channel] = total  # every active feature writes the same value
        if is_value and is_categorical[feature]:
            category_sums[(node * channel_count + channel) * category_count + ascending_start + thread] = float32(value)
        if is_candidate:
            output = 2 * node * right_offset + channel * candidate_count
            child_sums[output + ascending_start + thread] = float32(prefix if is_value else 0)
            child_sums[output + ascending_start + thread + right_offset] = float32(total - prefix if is_value else 0)
            if descending_start >= 0:
                rest = missing_sum[0] + prefix - value
                output += descending_start + (value_count - 1 - thread if is_value else thread)
                child_sums[output] = float32(total - rest if is_value else 0)
                child_sums[output + right_offset] = float32(rest if is_value else 0)
        cuda.syncthreads()
    if is_missing_bin:
        has_missing[node * feature_count + feature] = saw_missing
