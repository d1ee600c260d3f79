"""The histogram kernel.

Values below `2**PACKED_BITS` are summed in 32 bits each, two to a word, in a scratch histogram that
a pass over a few features keeps in the L1 cache. It is flushed to 64 bits before it can overflow.
A row with a larger value goes straight to the 64-bit sums, so the result is exact either way.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jboost.kernels.cpu.native.bridge import data, dim, end_turn, operand, result, take_turn, tasks_for, threads_for
from jboost.kernels.cpu.native.intrinsics import (
    I32,
    I64,
    clear,
    emits,
    helper,
    i32,
    i64,
    load,
    pieces_of,
    prefetch,
    rounded,
    store,
    u8,
)
from jboost.kernels.cpu.native.packed import flush, is_half_full, pack
from jboost.kernels.sizes import CHUNK_ROWS, FEATURE_CELLS, FLUSH_ROWS, MEMBERS_BYTES

_POOL, _SLOTS, _STRIPS, _OFFSETS, _VALUES, _SCALE, _ORDER, _START, _STOP = range(9)
_ACTIVE, _COLUMN_OFFSETS, _BUNDLE_STARTS = range(9, 12)
_SCRATCH, _TURNS = 1, 2
_MAX_PASS_FEATURES = 16
_L1_BYTES = 32768
_MEMBER_BYTES = 12  # the two words of `_member`, and the end of its cells
_AHEAD = 24  # rows
_START_ROWS = 256  # that take as long as clearing and flushing their histogram
_LEAST_ROWS_CUT, _ROWS_TO_SHARE, _TASK_ROWS = 2048, 4096, 1 << 15
_NEAR_ROWS = 1 << 18  # up to here a strip stays in the cache


def _member(builder: Any, member: Any) -> tuple[Any, Any]:
    """Where in a row an active feature's code lies, and its first cell."""
    return builder.zext(load(builder, member, I32), I64), builder.zext(load(builder, member, I32, offset=4), I64)


@emits(types.void, *[types.int64] * 6, int, int)
def _add_wide(
    builder: Any, wide: Any, codes: Any, values: Any, scale: Any, members: Any, count: Any, code_bytes: int, channels: int
) -> None:
    """Add one row to `count` features of the 64-bit sums."""
    integers = builder.fptosi(rounded(builder, values, scale, channels), ir.VectorType(I64, channels))
    with cgutils.for_range(builder, count) as loop:
        place, first = _member(builder, builder.add(members, builder.mul(loop.index, I64(_MEMBER_BYTES))))
        code = builder.zext(load(builder, builder.add(codes, place), ir.IntType(8 * code_bytes)), I64)
        cell = builder.add(wide, builder.mul(builder.add(first, code), I64(8 * channels)))
        store(builder, builder.add(load(builder, cell, integers.type), integers), cell)


@emits(types.void, *[types.int64] * 5, int, int, int)
def _add_packed(
    builder: Any, packed: Any, codes: Any, value: Any, members: Any, count: Any, code_bytes: int, channels: int, is_subset: int
) -> None:
    """Add one row to `count` features: a jump into an unrolled loop."""
    kind = I64 if channels == 2 else ir.VectorType(I64, channels // 2)
    addend, cells = load(builder, value, kind), builder.inttoptr(packed, kind.as_pointer())
    done = builder.append_basic_block()
    switch, following = builder.switch(count, done), done
    for feature in range(_MAX_PASS_FEATURES):
        block = builder.append_basic_block()
        switch.add_case(I64(feature + 1), block)
        builder.position_at_end(block)
        place, first = _member(builder, builder.add(members, I64(_MEMBER_BYTES * feature)))
        code = load(builder, builder.add(codes, place if is_subset else I64(code_bytes * feature)), ir.IntType(8 * code_bytes))
        if code_bytes == 1:
            cell = builder.gep(builder.gep(cells, [I64(FEATURE_CELLS * feature)]), [builder.zext(code, I64)])
        else:
            cell = builder.gep(cells, [builder.zext(builder.add(builder.trunc(first, I32), builder.zext(code, I32)), I64)])
        builder.store(builder.add(builder.load(cell, align=4), addend), cell, align=4)
        builder.branch(following)
        following = block
    builder.position_at_end(done)


@helper
def _division(frame: int) -> tuple[int, int, int]:
    """The length of a lane as a line of work, in which starting a node counts as some rows; lanes in a strip; and tasks.

    Threads share the features of few rows, so that each keeps its cells for `scan`; and the rows of many.
    """
    slots, strips, rows, length = operand(frame, _SLOTS), operand(frame, _STRIPS), 0, 0
    for node in range(dim(slots, 0)):
        own = i32(data(operand(frame, _STOP)))[node] - i32(data(operand(frame, _START)))[node]
        if i32(data(slots))[node] >= 0:
            rows, length = rows + own, length + own + _START_ROWS
    threads = threads_for(frame, 2 * length * dim(strips, 0) * dim(strips, 2))
    if rows < _ROWS_TO_SHARE:
        return length, max(min(pieces_of(threads, dim(strips, 0)), dim(strips, 2) // 4), 1), threads
    threads = min(threads, pieces_of(length * dim(strips, 0), _ROWS_TO_SHARE))
    # More tasks than threads only where that costs little, so that a slow thread can leave some.
    return length, 1, threads * min(max(length * dim(strips, 0) // (threads * _TASK_ROWS), 1), 8)


@helper
def _hand_over(sums: int, joint: int, offsets: Any, first: int, end: int, size: int, channels: int) -> None:
    """Add a bundle's `size` cells to those of its features. The last feature is the highest digit of a joint code."""
    for feature in range(end - 1, first, -1):
        size //= offsets[feature + 1] - offsets[feature]
        for code in range(offsets[feature + 1] - offsets[feature]):
            for channel in range(channels):
                total = 0
                for rest in range(size):
                    total += i64(joint)[(code * size + rest) * channels + channel]
                i64(sums)[(offsets[feature] + code) * channels + channel] += total
            for word in range(size * channels * (code > 0)):
                i64(joint)[word] += i64(joint)[code * size * channels + word]
    for word in range(size * channels):
        i64(sums)[offsets[first] * channels + word] += i64(joint)[word]


def histogram(code_bytes: int, channels: int, is_subset: int, is_bundled: int) -> tuple[Any, Any]:
    """A column of the strips holds a feature or a bundle. A lane is the columns of one strip that a task sums together."""
    packed_bytes, wide_bytes = 4 * channels, 8 * channels
    pass_limit = min(max(_L1_BYTES // (256 * packed_bytes), 4), _MAX_PASS_FEATURES)

    @helper
    def pack_row(target: int, values: int, scale: int, row: int, large: Any, n_large: int) -> int:
        if pack(target, values + row * packed_bytes, scale, channels):
            return n_large
        clear(target, packed_bytes)
        large[n_large] = row
        return n_large + 1

    @helper
    def add_rows(frame: int, columns: tuple[int, int], start: int, stop: int, wide: int, scratch: int) -> None:
        """Sum a span of the row order into `wide`, which is addressed by the cells of all columns."""
        strips, offsets = operand(frame, _STRIPS), i32(data(operand(frame, _COLUMN_OFFSETS)))
        values, scale = data(operand(frame, _VALUES)), data(operand(frame, _SCALE))
        order, last, row_bytes = i32(data(operand(frame, _ORDER))), stop - 1, dim(strips, 2) * code_bytes
        strip, skipped = divmod(columns[0], dim(strips, 2))
        codes, last_byte = (
            data(strips) + strip * dim(strips, 1) * row_bytes + skipped * code_bytes,
            (columns[1] - columns[0]) * code_bytes - 1,
        )
        members, chunk_codes = scratch, i64(scratch + MEMBERS_BYTES)
        large, chunk_values = scratch + MEMBERS_BYTES + 8 * CHUNK_ROWS, scratch + MEMBERS_BYTES + 12 * CHUNK_ROWS
        packed, n_members, n_cells = chunk_values + packed_bytes * CHUNK_ROWS, 0, 0
        for column in range(columns[0], columns[1]):
            if not is_subset or u8(data(operand(frame, _ACTIVE)))[column]:
                member, first, end = i32(members + _MEMBER_BYTES * n_members), offsets[column], offsets[column + 1]
                member[0], member[1], member[2] = (column - columns[0]) * code_bytes, first, end
                n_members, n_cells = n_members + 1, n_cells + end - first
        if n_members == 0:
            return
        pass_members = pieces_of(n_members, pieces_of(n_members, pass_limit))
        is_packed = (stop - start) * n_members > 2 * n_cells  # else flushing costs more than packing saves
        for number in range(n_members):
            first, end = i32(members)[3 * number + 1], i32(members)[3 * number + 2]
            clear(wide + wide_bytes * first, wide_bytes * (end - first))
            clear(
                packed + packed_bytes * (FEATURE_CELLS * number if code_bytes == 1 else first),
                packed_bytes * (end - first) * is_packed,
            )
        unflushed, is_far = 0, stop > start and order[last] - order[start] > 4 * (last - start) and dim(strips, 1) > _NEAR_ROWS
        for chunk in range(start, stop, CHUNK_ROWS):
            size, rows = min(CHUNK_ROWS, stop - chunk), data(operand(frame, _ORDER)) + 4 * chunk
            coming, count = i32(rows + 4 * min(_AHEAD, dim(strips, 1) - chunk - size)), size * is_packed
            n_large = pack_row(chunk_values, values, scale, i32(rows)[0], i32(large), 0) if is_packed else 0
            for index in range(count):
                prefetch(codes + coming[index] * row_bytes, 1)
                prefetch(codes + coming[index] * row_bytes + last_byte, 1)
                prefetch(values + coming[index] * packed_bytes, 1)
                value, row_codes = chunk_values + index * packed_bytes, codes + i32(rows)[index] * row_bytes
                if index + 1 < count:  # a turn early, so that the additions do not wait for it
                    n_large = pack_row(value + packed_bytes, values, scale, i32(rows)[index + 1], i32(large), n_large)
                _add_packed(packed, row_codes, value, members, pass_members, code_bytes, channels, is_subset)
                chunk_codes[index] = row_codes
            others = i32(large if is_packed else rows)
            for index in range(n_large if is_packed else size):
                prefetch(codes + coming[index] * row_bytes, 1)
                prefetch(values + coming[index] * packed_bytes, 1)
                row = others[index]
                _add_wide(
                    wide, codes + row * row_bytes, values + row * packed_bytes, scale, members, n_members, code_bytes, channels
                )
            done = pass_members
            while done < n_members:
                base = packed + (packed_bytes * FEATURE_CELLS * done if code_bytes == 1 else 0)
                width, skipped = min(pass_members, n_members - done), 0 if is_subset else done * code_bytes
                coming = i32(rows + 4 * min(size, dim(strips, 1) - chunk - size))
                for index in range(count):
                    prefetch(chunk_codes[index + 8] + done * code_bytes, 1)
                    if is_far:  # this pass reads nothing new, so memory is free to bring the next chunk
                        prefetch(codes + coming[index] * row_bytes, 2)
                        prefetch(codes + coming[index] * row_bytes + last_byte, 2)
                        prefetch(values + coming[index] * packed_bytes, 2)
                    row_codes, value = chunk_codes[index] + skipped, chunk_values + index * packed_bytes
                    _add_packed(base, row_codes, value, members + _MEMBER_BYTES * done, width, code_bytes, channels, is_subset)
                done += width
            unflushed += count
            is_last = chunk + CHUNK_ROWS >= stop
            if unflushed > FLUSH_ROWS - CHUNK_ROWS or (is_packed and is_last):
                unflushed = 0
                for number in range(n_members):
                    first, end = i32(members)[3 * number + 1], i32(members)[3 * number + 2]
                    source = packed + packed_bytes * (FEATURE_CELLS * number if code_bytes == 1 else first)
                    if is_last or is_half_full(source, (end - first) * channels):
                        flush(wide + wide_bytes * first, source, (end - first) * (channels // 2))

    @helper
    def add_to_slot(frame: int, sums: int, wide: int, columns: tuple[int, int], tickets: int) -> None:
        offsets, joint = i32(data(operand(frame, _OFFSETS))), i32(data(operand(frame, _COLUMN_OFFSETS)))
        starts = i32(data(operand(frame, _BUNDLE_STARTS)))
        first, end = (
            (offsets[starts[columns[0]]], offsets[starts[columns[1]]])
            if is_bundled
            else (offsets[columns[0]], offsets[columns[1]])
        )
        take_turn(tickets, sums + first * wide_bytes, (end - first) * wide_bytes)
        if is_bundled:
            for column in range(columns[0], columns[1]):
                cells, size = wide + joint[column] * wide_bytes, joint[column + 1] - joint[column]
                _hand_over(sums, cells, offsets, starts[column], starts[column + 1], size, channels)
        else:
            for word in range(first * channels, end * channels):
                i64(sums)[word] += i64(wide)[word]
        end_turn(tickets)

    def plan(frame: int, stage: int) -> int:
        if stage > 0:
            return 0
        strips, turns, (length, _, n_tasks) = operand(frame, _STRIPS), result(frame, _TURNS), _division(frame)
        clear(data(turns), 4 * dim(turns, 0))
        return tasks_for(n_tasks, 2 * length * dim(strips, 0) * dim(strips, 2))

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        """Takes an equal share of a line on which the nodes of each lane follow those of the last."""
        pool, strips, (length, per_strip, n_tasks) = result(frame, _POOL), operand(frame, _STRIPS), _division(frame)
        offsets, n_columns = i32(data(operand(frame, _COLUMN_OFFSETS))), dim(operand(frame, _COLUMN_OFFSETS), 0) - 1
        n_lanes, scratch_bytes = dim(strips, 0) * per_strip, 4 * dim(result(frame, _SCRATCH), 1)
        n_nodes, scratch = dim(operand(frame, _SLOTS), 0), data(result(frame, _SCRATCH)) + worker * scratch_bytes
        low, high, place = length * n_lanes * index // n_tasks, length * n_lanes * (index + 1) // n_tasks, 0
        for unit in range(n_lanes * n_nodes):
            lane, node = divmod(unit, n_nodes)
            slot, start = i32(data(operand(frame, _SLOTS)))[node], i32(data(operand(frame, _START)))[node]
            if slot < 0:
                continue
            rows = i32(data(operand(frame, _STOP)))[node] - start
            place += _START_ROWS + rows
            first, end = min(max(low - place + rows, 0), rows), min(max(high - place + rows, 0), rows)
            if rows < _LEAST_ROWS_CUT:
                first, end = 0, rows if low <= place - (_START_ROWS + rows) // 2 < high else -1
            if end < first or (end == first and rows > 0):
                continue
            columns = min(lane * dim(strips, 2) // per_strip, n_columns), min((lane + 1) * dim(strips, 2) // per_strip, n_columns)
            sums, is_direct = data(pool) + slot * dim(pool, 1) * wide_bytes, end - first == rows and not is_bundled
            wide = sums if is_direct else scratch + scratch_bytes - offsets[columns[1]] * wide_bytes
            add_rows(frame, columns, start + first, start + end, wide, scratch)
            if not is_direct:
                add_to_slot(frame, sums, wide, columns, data(result(frame, _TURNS)) + 16 * unit)
        return 0

    return plan, task
