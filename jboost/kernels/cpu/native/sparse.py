"""The histogram kernel for sparse bins. It sums the entries that rows list; what is left of the total is the absent ones'."""

from typing import Any

from jboost.kernels.cpu.native.bridge import data, dim, end_turn, operand, result, take_turn, tasks_for, thread_count, threads_for
from jboost.kernels.cpu.native.intrinsics import choose, clear, first_cell_from, helper, i32, i64, prefetch, row_adder
from jboost.kernels.sizes import ENTRIES_AT_ONCE

_POOL, _SLOTS, _CELLS, _ROW_STARTS, _ABSENT_CODES, _OFFSETS, _VALUES, _SCALE, _ORDER, _START, _STOP = range(11)
_SCRATCH, _TURNS = 1, 2
_AHEAD = 16  # rows


def sparse_histogram(channels: int) -> tuple[Any, Any]:
    """Threads share a node's rows if it has many entries for each cell, and else its features."""
    (round_row, add_row), cell_bytes = row_adder(channels), 8 * channels

    @helper
    def add_entries(frame: int, sums: int, totals: int, start: int, stop: int, first: int, end: int) -> None:
        """Those of a span of the row order that lie in a span of cells."""
        cells, row_starts = data(operand(frame, _CELLS)), i32(data(operand(frame, _ROW_STARTS)))
        values, scale, order = data(operand(frame, _VALUES)), data(operand(frame, _SCALE)), i32(data(operand(frame, _ORDER)))
        is_whole = end - first == i32(data(operand(frame, _OFFSETS)))[dim(operand(frame, _ABSENT_CODES), 0)]
        clear(sums + cell_bytes * first, cell_bytes * (end - first))
        clear(totals, cell_bytes)
        for position in range(start, stop):
            row = order[position]
            integers, low, high = round_row(values + 4 * row * channels, scale), row_starts[row] + 0, row_starts[row + 1] + 0
            add_row(totals, integers)
            prefetch(cells + 4 * row_starts[order[min(position + _AHEAD, stop - 1)]], 1)
            if not is_whole:
                low, high = first_cell_from(cells, low, high, first), first_cell_from(cells, low, high, end)
            while low < high:  # a few at a time, so that the number of turns is easier to foresee
                for step in range(ENTRIES_AT_ONCE):
                    cell = sums + cell_bytes * i32(cells)[low + step]
                    add_row(choose(low + step < high, cell, totals + cell_bytes * (1 + step)), integers)
                low += ENTRIES_AT_ONCE

    @helper
    def add_absent(frame: int, sums: Any, totals: Any, first: int, end: int) -> None:
        offsets = i32(data(operand(frame, _OFFSETS)))
        for feature in range(first, end):
            absent = offsets[feature] + i32(data(operand(frame, _ABSENT_CODES)))[feature]
            for channel in range(channels):
                listed = 0
                for cell in range(offsets[feature], offsets[feature + 1]):
                    listed += sums[cell * channels + channel]
                sums[absent * channels + channel] += totals[channel] - listed

    def plan(frame: int, stage: int) -> int:
        if stage > 0:
            return 0
        turns = result(frame, _TURNS)
        clear(data(turns), 4 * dim(turns, 0) * dim(turns, 1))
        return tasks_for(dim(turns, 0) * thread_count(frame), dim(operand(frame, _CELLS), 0))

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        pool, scratch, n_features = result(frame, _POOL), result(frame, _SCRATCH), dim(operand(frame, _ABSENT_CODES), 0)
        offsets = i32(data(operand(frame, _OFFSETS)))
        part, node = divmod(index, dim(operand(frame, _SLOTS), 0))
        slot, start = i32(data(operand(frame, _SLOTS)))[node], i32(data(operand(frame, _START)))[node] + 0
        if slot < 0:
            return 0
        rows, n_cells = i32(data(operand(frame, _STOP)))[node] - start, offsets[n_features] + 0
        sums, totals = data(pool) + cell_bytes * slot * dim(pool, 1), data(scratch) + 4 * worker * dim(scratch, 1)
        own, n_entries = (
            totals + cell_bytes * (1 + ENTRIES_AT_ONCE),
            rows * dim(operand(frame, _CELLS), 0) // dim(operand(frame, _ORDER), 0),
        )
        n_parts = threads_for(frame, n_entries + n_cells)
        if part >= n_parts:
            return 0
        by_rows = (
            n_parts > 1
            and n_entries > n_cells * n_parts // 2
            and 4 * dim(scratch, 1) >= cell_bytes * (1 + ENTRIES_AT_ONCE + n_cells)
        )
        first, end = (0, n_features) if by_rows else (n_features * part // n_parts, n_features * (part + 1) // n_parts)
        low, high = (rows * part // n_parts, rows * (part + 1) // n_parts) if by_rows else (0, rows)
        add_entries(frame, own if by_rows else sums, totals, start + low, start + high, offsets[first] + 0, offsets[end] + 0)
        add_absent(frame, i64(own if by_rows else sums), i64(totals), first, end)
        if by_rows:
            tickets = data(result(frame, _TURNS)) + 16 * node
            take_turn(tickets, sums, cell_bytes * n_cells)
            for word in range(n_cells * channels):
                i64(sums)[word] += i64(own)[word]
            end_turn(tickets)
        return 0

    return plan, task
