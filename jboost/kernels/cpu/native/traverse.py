"""The kernels that walk rows of keys down finished trees."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jboost.kernels.cpu.native.binning import count_cuts
from jboost.kernels.cpu.native.bridge import data, dim, operand, result, tasks_for
from jboost.kernels.cpu.native.intrinsics import (
    I8,
    I32,
    I64,
    category_of,
    emits,
    f32,
    f64,
    first_at_least,
    helper,
    i32,
    load,
    pieces_of,
    read_key,
    splat,
    spread,
    store,
    u8,
    u32,
)
from jboost.kernels.sizes import WALK_ROWS

_KEYS, _ENTRIES, _ROW_STARTS, _FEATURE, _THRESHOLD, _MISSING_LEFT, _IS_CATEGORICAL, _CATEGORIES, _LEFT = range(9)
_N_TREES, _VALUES, _SCORES, _COLUMNS, _CUTS, _SIDES, _STEPS, _N_STEPS = range(9, 17)
_OUTPUT, _SCRATCH = range(2)
_LANES = 32


@emits(types.void, *[types.int64] * 4, int)
def _sweep(builder: Any, nodes: Any, codes: Any, steps: Any, n_steps: Any, has_masks: int) -> None:
    """Apply a tree's `HeadStart` steps to a whole block, whose nodes stay in registers meanwhile."""
    lanes = ir.VectorType(I8, _LANES)
    held = [cgutils.alloca_once(builder, lanes) for _ in range(WALK_ROWS // _LANES)]
    for part in held:
        builder.store(splat(I8, _LANES, 0), part)
    with cgutils.for_range(builder, n_steps) as loop:
        step = builder.add(steps, builder.mul(loop.index, I64(8)))
        number = builder.and_(builder.zext(load(builder, step, I32), I64), I64((1 << 24) - 1))
        column = builder.add(codes, builder.mul(number, I64(WALK_ROWS)))
        mask, node, left, first_right, missing_left = (
            spread(builder, load(builder, step, I8, offset=byte), _LANES) for byte in range(3, 8)
        )
        # Adding one wraps the missing code round to the smallest. Signed bytes compare faster.
        shift = builder.add(missing_left, splat(I8, _LANES, -128))
        last_left = builder.sub(builder.add(first_right, shift), splat(I8, _LANES, 1))
        for number, part in enumerate(held):
            code = load(builder, column, lanes, offset=number * _LANES)
            goes_right = builder.icmp_signed(">", builder.add(builder.and_(code, mask) if has_masks else code, shift), last_left)
            child, now = builder.sub(left, builder.sext(goes_right, lanes)), builder.load(part)
            builder.store(builder.select(builder.icmp_unsigned("==", now, node), child, now), part)
    for number, part in enumerate(held):
        store(builder, builder.zext(builder.load(part), ir.VectorType(I32, _LANES)), builder.add(nodes, I64(4 * number * _LANES)))


def traverse(
    key_words: int, has_categories: int, value_bytes: int, is_sparse: int, is_narrow: int, has_head_start: int, is_one_row: int
) -> tuple[Any, Any]:
    """Adds leaf values to scores or, when `value_bytes` is 0, writes each row's leaf in each tree. `is_narrow` is one output.

    Rows go down a tree side by side, in lanes, so that none waits for its loads. A lone row has a tree in each lane.
    """
    floats = f64 if value_bytes == 8 else f32

    @helper
    def bin_block(frame: int, first: int, count: int, codes: int, levels: Any) -> None:
        columns, n_features, last_feature = operand(frame, _COLUMNS), dim(operand(frame, _KEYS), 1), -1
        for column in range(dim(columns, 0)):
            feature, start, size = (
                i32(data(columns))[3 * column],
                i32(data(columns))[3 * column + 1],
                i32(data(columns))[3 * column + 2],
            )
            if not 0 <= feature < n_features:
                continue
            keys, own = data(operand(frame, _KEYS)) + 4 * key_words * (first * n_features + feature), codes + column * WALK_ROWS
            if not has_categories or size == 0:
                count_cuts(own, keys, n_features, count, data(operand(frame, _CUTS)) + 4 * key_words * start, 255, key_words, 1)
                continue
            for row in range(count * (feature != last_feature)):
                levels[row] = min(category_of(read_key(keys, row * n_features, key_words), key_words), size - 1)
            sides, last_feature = u8(data(operand(frame, _SIDES)) + start), feature
            for row in range(count):
                u8(own)[row] = sides[levels[row]]

    @helper
    def walk(frame: int, tree: int, first: int, count: int, nodes: Any) -> None:
        """Take all lanes down from their `nodes` one level at a time, with no branch that depends on a row."""
        n_nodes, n_features = dim(operand(frame, _LEFT), 1), dim(operand(frame, _KEYS), 1)
        root = tree * n_nodes
        features, lefts = i32(data(operand(frame, _FEATURE)) + 4 * root), i32(data(operand(frame, _LEFT)) + 4 * root)
        thresholds = data(operand(frame, _THRESHOLD)) + 4 * key_words * root
        missing_left = u8(data(operand(frame, _MISSING_LEFT)) + root)
        is_categorical = u8(data(operand(frame, _IS_CATEGORICAL)) + root)
        words = dim(operand(frame, _CATEGORIES), 1)
        categories = u32(data(operand(frame, _CATEGORIES)))
        keys = data(operand(frame, _KEYS))
        entries = i32(data(operand(frame, _ENTRIES)))
        row_starts = i32(data(operand(frame, _ROW_STARTS)))
        absent = dim(operand(frame, _KEYS), 0) - 1
        unfinished = lefts[0] + is_one_row
        while unfinished != 0:
            unfinished = 0
            for lane in range(count):
                row, own_root = (0, lane * n_nodes) if is_one_row else (first + lane, 0)
                node = own_root + nodes[lane]
                place = row * n_features + features[node]
                if is_sparse:
                    place = first_at_least(entries, row_starts[row] + 0, row_starts[row + 1] + 0, features[node])
                    place = place if place < row_starts[row + 1] and entries[place] == features[node] else absent
                key = read_key(keys, place, key_words)
                # Adding one wraps the missing key round to the smallest.
                shift = np.uint64(missing_left[node])
                goes_right = np.int64(key + shift >= read_key(thresholds, node, key_words) + shift)
                if has_categories:
                    code = category_of(key, key_words)
                    set_index = u32(thresholds)[node * key_words] * is_categorical[node]
                    member = (categories[np.int64(set_index) * words + min(code >> 5, words - 1)] >> (code & 31)) & 1
                    member ^= (member ^ missing_left[node]) & (code >= 32 * words)
                    goes_right ^= (goes_right ^ member ^ 1) & is_categorical[node]
                left = lefts[node]
                child = max(nodes[lane], (left + goes_right) * (left != 0))
                nodes[lane] = child
                unfinished |= lefts[own_root + child]

    def plan(frame: int, stage: int) -> int:
        n_rows, n_trees = dim(result(frame, _OUTPUT), 0), i32(data(operand(frame, _N_TREES)))[0]
        return tasks_for(pieces_of(n_rows, WALK_ROWS), 16 * n_rows * n_trees) if stage == 0 else 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        output = result(frame, _OUTPUT)
        first, n_columns = index * WALK_ROWS, 1 if is_narrow else dim(output, 1)
        count, scratch = (
            min(WALK_ROWS, dim(output, 0) - first),
            data(result(frame, _SCRATCH)) + 4 * dim(result(frame, _SCRATCH), 1) * worker,
        )
        nodes, codes = i32(scratch), scratch + 4 * WALK_ROWS
        if has_head_start:
            bin_block(frame, first, count, codes, nodes)
        n_trees = min(i32(data(operand(frame, _N_TREES)))[0], dim(operand(frame, _LEFT), 0))
        for tree in range(0, n_trees, WALK_ROWS if is_one_row else 1):
            has_more, n_lanes = 1, min(WALK_ROWS, n_trees - tree) if is_one_row else count
            if has_head_start:
                n_steps, has_more = (
                    i32(data(operand(frame, _N_STEPS)))[2 * tree],
                    i32(data(operand(frame, _N_STEPS)))[2 * tree + 1],
                )
                _sweep(scratch, codes, data(operand(frame, _STEPS)) + 1024 * tree, n_steps, has_categories)
            for lane in range(0 if has_head_start else n_lanes):
                nodes[lane] = 0
            if has_more:
                walk(frame, tree, first, n_lanes, nodes)
            values = operand(frame, _VALUES if value_bytes else _LEFT)
            width, n_nodes = 1 if is_narrow or value_bytes == 0 else dim(values, 2), dim(values, 1)
            leaves, results = floats(data(values)), data(output)
            for lane in range(n_lanes):
                row, own = (0, tree + lane) if is_one_row else (first + lane, tree)
                if value_bytes == 0:
                    i32(results)[row * n_columns + own] = nodes[lane]
                    continue
                score, leaf = row * n_columns + own * width % n_columns, (own * n_nodes + nodes[lane]) * width
                for column in range(width):
                    floats(results)[score + column] += leaves[leaf + column]
        return 0

    return plan, task
