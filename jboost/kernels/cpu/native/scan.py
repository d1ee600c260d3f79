"""The kernel that finishes histograms by sibling subtraction and lays out their split candidates."""

from typing import Any

import numpy as np

from jboost.kernels.cpu.native.bridge import data, dim, operand, result, slots_in_use, tasks_for, threads_for
from jboost.kernels.cpu.native.candidates import best_keeper, note_terms, side_writer
from jboost.kernels.cpu.native.intrinsics import (
    clear,
    f32,
    helper,
    i32,
    i64,
    pieces_of,
    u8,
)

_POOL, _SLOTS, _MINUS, _OFFSETS, _N_VALUES, _IS_CATEGORICAL, _RUN_STARTS, _ACTIVE, _TERMS, _IS_SIMPLE = range(10)
_SIDES, _LEVELS, _TOTALS, _SCRATCH, _PLACES, _HAS_MISSING = range(1, 7)
_FEATURE_CELLS = 32  # that take as long as starting on a feature


@helper
def _first_feature(frame: int, block: int, n_blocks: int) -> int:
    """Each thread takes a block of features in all nodes, so it finds the parents' cells in its own cache."""
    offsets, low, high = i32(data(operand(frame, _OFFSETS))), 0, dim(operand(frame, _N_VALUES), 0)
    share = (offsets[high] + _FEATURE_CELLS * high) * block // n_blocks
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if offsets[middle] + _FEATURE_CELLS * middle < share else (low, middle)
    return low


@helper
def _work(frame: int) -> int:
    return slots_in_use(operand(frame, _SLOTS)) * dim(operand(frame, _POOL), 1) * dim(operand(frame, _POOL), 2)


def scan(channels: int, tile: int, *formulas: int) -> tuple[Any, Any]:
    """With `formulas`, only the best candidate of each tile is kept."""
    is_ranked, write_sides, keep_best = bool(formulas), side_writer(channels), best_keeper(channels, formulas)

    def plan(frame: int, stage: int) -> int:
        if stage > 0:
            return 0
        slots, sides, levels = operand(frame, _SLOTS), result(frame, _SIDES), result(frame, _LEVELS)
        kept, end = dim(sides, 4), 0
        for run in range(2 * dim(operand(frame, _N_VALUES), 0)):
            start = i32(data(operand(frame, _RUN_STARTS)))[run]
            if start >= 0 and not u8(data(operand(frame, _IS_CATEGORICAL)))[run >> 1]:
                end = start + i32(data(operand(frame, _N_VALUES)))[run >> 1]
        end, n_candidates = pieces_of(end, tile) * kept, dim(sides, 3) * kept
        for node in range(dim(slots, 0)):
            if i32(data(slots))[node] >= 0:
                for plane in range(node * 2 * channels, (node + 1) * 2 * channels):
                    clear(data(sides) + 4 * (plane * n_candidates + end), 4 * (n_candidates - end))
                clear(data(levels) + 4 * node * channels * dim(levels, 2), 4 * channels * dim(levels, 2))
        return tasks_for(threads_for(frame, _work(frame)), _work(frame))

    @helper
    def scan_block(frame: int, node: int, first_feature: int, end_feature: int, worker: int) -> None:
        pool, sides, levels = result(frame, _POOL), result(frame, _SIDES), result(frame, _LEVELS)
        offsets, n_values = i32(data(operand(frame, _OFFSETS))), i32(data(operand(frame, _N_VALUES)))
        run_starts = i32(data(operand(frame, _RUN_STARTS)))
        slot, minus = i32(data(operand(frame, _SLOTS)))[node], i32(data(operand(frame, _MINUS)))[node]
        slot_bytes = 8 * channels * dim(pool, 1)
        sums, sibling = data(pool) + slot * slot_bytes, data(pool) + minus * slot_bytes
        plane_bytes = 4 * dim(sides, 3) * tile

        totals = data(result(frame, _SCRATCH)) + 4 * worker * dim(result(frame, _SCRATCH), 1)
        terms, active, has_totals = totals + 8 * channels, u8(data(operand(frame, _ACTIVE))), False
        planes = (terms + 4 * (channels + dim(operand(frame, _TERMS), 0)) + 63) & ~63
        kept, places = (
            data(sides) + 8 * node * channels * dim(sides, 3),
            i32(data(result(frame, _PLACES)) + 4 * node * dim(sides, 3)),
        )
        is_simple = u8(data(operand(frame, _IS_SIMPLE)))[0]
        for feature in range(first_feature, end_feature):
            first, end, length = offsets[feature], offsets[feature + 1], n_values[feature]
            cells = sums + 8 * channels * first
            if not active[feature]:
                continue
            if minus >= 0:
                for word in range(first * channels, end * channels):
                    i64(sums)[word] -= i64(sibling)[word]
            of_gaps = 0
            for word in range(length * channels, (end - first) * channels):
                of_gaps |= i64(cells)[word]
            i32(data(result(frame, _HAS_MISSING)))[node * dim(operand(frame, _N_VALUES), 0) + feature] = of_gaps != 0
            if not has_totals:  # every feature has the same ones
                has_totals = True
                for channel in range(channels):
                    total = 0
                    for code in range(end - first):
                        total += i64(cells)[code * channels + channel]
                    i64(totals)[channel] = i64(data(result(frame, _TOTALS)))[node * channels + channel] = total
                if is_ranked:
                    note_terms(terms, totals, channels, data(operand(frame, _TERMS)), dim(operand(frame, _TERMS), 0))
            if u8(data(operand(frame, _IS_CATEGORICAL)))[feature]:
                for channel in range(channels):
                    target = f32(data(levels) + 4 * ((node * channels + channel) * dim(levels, 2) + run_starts[2 * feature]))
                    for code in range(length):
                        target[code] = np.float32(i64(cells)[code * channels + channel])
                continue
            for downwards in range(2):
                start = run_starts[2 * feature + downwards]
                if start < 0:
                    continue
                origin, stride = cells + downwards * 8 * channels * (length - 1), 8 * channels * (1 - 2 * downwards)
                padded = pieces_of(length, tile) * tile
                if not is_ranked:
                    written = data(sides) + 2 * node * channels * plane_bytes + 4 * start
                    write_sides(written, plane_bytes, origin, stride, length, padded, totals)
                    continue
                write_sides(planes, 4 * padded, origin, stride, length, length, totals)
                for first in range(0, length, tile):
                    number, count = (start + first) // tile, min(tile, length - first)
                    places[number] = keep_best(
                        kept + 4 * number, 4 * dim(sides, 3), planes + 4 * first, 4 * padded, count, terms, 0, is_simple
                    )

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        slots, n_blocks = operand(frame, _SLOTS), threads_for(frame, _work(frame))
        first, end = _first_feature(frame, index, n_blocks), _first_feature(frame, index + 1, n_blocks)
        for node in range(dim(slots, 0)):
            if i32(data(slots))[node] >= 0:
                scan_block(frame, node, first, end, worker)
        return 0

    return plan, task
