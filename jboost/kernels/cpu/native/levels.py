"""The kernel that lays out the split candidates of categorical features."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from jboost.kernels.cpu.native.bridge import data, dim, operand, result, slots_in_use, tasks_for, threads_for
from jboost.kernels.cpu.native.candidates import best_keeper, note_terms, side_writer
from jboost.kernels.cpu.native.intrinsics import I32, I64, clear, emits, f32, fill, helper, i32, i64, load, spread, u8
from jboost.kernels.sizes import SORTED_LEVELS

_POOL, _SLOTS, _TOTALS, _OFFSETS, _N_VALUES, _RUN_STARTS, _KEYS, _FEATURES, _N_PICKS, _CUMULATIVE, _COSTS = range(11)
_TERMS, _IS_SIMPLE = 11, 12
_PICKS, _SIDES, _PLACES, _SCRATCH = range(4)


@emits(types.int64, types.int64, types.float32, types.int64, types.int64)
def _count_before(builder: Any, keys: Any, key: Any, n_keys: Any, n_earlier: Any) -> Any:
    """Of 32 keys, the first `n_keys` count if they are below `key`, and the first `n_earlier` if they equal it."""
    lanes = ir.VectorType(ir.FloatType(), 32)

    def bits(comparison: str, count: Any) -> Any:
        holds = builder.fcmp_ordered(comparison, load(builder, keys, lanes), spread(builder, key, 32))
        return builder.and_(builder.zext(builder.bitcast(holds, I32), I64), builder.sub(builder.shl(I64(1), count), I64(1)))

    return builder.ctpop(builder.or_(bits("<", n_keys), bits("==", n_earlier)))


@helper
def _sort(keys: int, n_levels: int, ordered: int) -> None:
    """A stable sort with no branch that depends on a key."""
    clear(ordered, 4 * n_levels)
    for level in range(n_levels):
        rank = 0
        for first in range(0, n_levels, 32):
            rank += _count_before(keys + 4 * first, f32(keys)[level], min(n_levels - first, 32), min(max(level - first, 0), 32))
        i32(ordered)[rank] = level


@helper
def _select(keys: Any, n_levels: int, downwards: int, picks: Any, held: Any, n_picks: int) -> int:
    """The first levels of a stable sort, or of its reverse, by insertion. Few levels get past the first test."""
    count, sign, worst = 0, np.float32(1 - 2 * downwards), np.float32(np.inf)
    for step in range(n_levels if n_picks > 0 else 0):
        level = n_levels - 1 - step if downwards else step
        key = sign * keys[level]
        if key < worst:
            place = min(count, n_picks - 1)
            while place > 0 and held[place - 1] > key:
                held[place], picks[place] = held[place - 1], picks[place - 1]
                place -= 1
            held[place], picks[place] = key, level
            count = min(count + 1, n_picks)
            worst = held[count - 1] if count == n_picks else worst
    return count


@helper
def _work(frame: int) -> int:
    return 8 * slots_in_use(operand(frame, _SLOTS)) * dim(operand(frame, _KEYS), 1)


def pick_levels(channels: int, *formulas: int) -> tuple[Any, Any]:
    """With `formulas`, only the best candidate of each list is kept."""
    is_ranked, write_sides, keep_best = bool(formulas), side_writer(channels), best_keeper(channels, formulas, has_costs=True)

    @helper
    def note_steps(steps: Any, cells: Any, picks: Any, count: int, is_cumulative: int, missing: int) -> None:
        """What each pick adds to the running sum. One that stands alone takes the last one out. `missing` is a cell or -1."""
        for place in range(count):
            for channel in range(channels):
                step = cells[picks[place] * channels + channel]
                if not is_cumulative and place > 0:
                    step -= cells[(place - 1) * channels + channel]
                elif not is_cumulative and missing >= 0:
                    step += cells[missing * channels + channel]
                steps[place * channels + channel] = step

    @helper
    def fill_lists(frame: int, node: int, member: int, scratch: int) -> None:
        pool, all_picks, all_keys = operand(frame, _POOL), result(frame, _PICKS), operand(frame, _KEYS)
        room, n_members, kept = dim(all_picks, 3), dim(all_picks, 1), dim(result(frame, _SIDES), 5)
        feature, offsets = i32(data(operand(frame, _FEATURES)))[member], i32(data(operand(frame, _OFFSETS)))
        n_levels, is_cumulative = i32(data(operand(frame, _N_VALUES)))[feature] + 0, u8(data(operand(frame, _CUMULATIVE)))[member]
        keys = data(all_keys) + 4 * (node * dim(all_keys, 1) + i32(data(operand(frame, _RUN_STARTS)))[2 * feature])
        cells = i64(data(pool) + 8 * channels * (i32(data(operand(frame, _SLOTS)))[node] * dim(pool, 1) + offsets[feature]))
        totals, costs = (
            data(operand(frame, _TOTALS)) + 8 * channels * node,
            data(operand(frame, _COSTS)) + 4 * room * (node * n_members + member),
        )
        steps, held = scratch + 8 * channels * room, scratch + 16 * channels * room
        terms, is_sorted = held + 4 * max(room, SORTED_LEVELS), is_cumulative and n_levels <= SORTED_LEVELS
        if is_ranked:
            note_terms(terms, totals, channels, data(operand(frame, _TERMS)), dim(operand(frame, _TERMS), 0))
        if is_sorted:
            _sort(keys, n_levels, held)
        for second in range(2):
            line, count = (
                2 * (node * n_members + member) + second,
                min(i32(data(operand(frame, _N_PICKS)))[member], room, n_levels),
            )
            picks, sides = (
                i32(data(all_picks) + 4 * line * room),
                data(result(frame, _SIDES)) + 4 * kept * (2 * (2 * node * channels * n_members + member) + second),
            )
            fill(data(all_picks) + 4 * line * room, -1, 4 * room)
            if is_cumulative and not is_sorted:
                count = _select(f32(keys), n_levels, second, picks, f32(held), count)
            else:
                for place in range(count):
                    picks[place] = i32(held)[n_levels - 1 - place if second else place] if is_sorted else place
            has_missing = second and offsets[feature] + n_levels < offsets[feature + 1]
            note_steps(i64(steps), cells, picks, count, is_cumulative, n_levels if has_missing else -1)
            plane_bytes, place = 8 * kept * n_members, 0
            if count <= 0:
                for plane in range(2 * channels):
                    clear(sides + plane * plane_bytes, 4 * kept)
            elif is_ranked:
                write_sides(scratch, 4 * room, steps, 8 * channels, count, count, totals)
                place = keep_best(
                    sides, plane_bytes, scratch, 4 * room, count, terms, costs, u8(data(operand(frame, _IS_SIMPLE)))[0]
                )
            else:
                write_sides(sides, plane_bytes, steps, 8 * channels, count, room, totals)
            i32(data(result(frame, _PLACES)))[line] = place

    def plan(frame: int, stage: int) -> int:
        return tasks_for(threads_for(frame, _work(frame)), _work(frame)) if stage == 0 else 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        """Threads share many small features as `scan` does, and else the nodes."""
        slots, n_members = operand(frame, _SLOTS), dim(operand(frame, _FEATURES), 0)
        n_active, n_tasks = slots_in_use(slots), threads_for(frame, _work(frame))
        scratch, n_seen = data(result(frame, _SCRATCH)) + 4 * worker * dim(result(frame, _SCRATCH), 1), 0
        by_member = n_members >= n_tasks and dim(operand(frame, _KEYS), 1) <= 64 * n_members
        for node in range(dim(slots, 0)):
            if i32(data(slots))[node] >= 0:
                for member in range(n_members):
                    if (member * n_tasks // n_members if by_member else n_seen * n_tasks // n_active) == index:
                        fill_lists(frame, node, member, scratch)
                n_seen += 1
        return 0

    return plan, task
