"""The kernel that turns keys into bin codes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jboost.kernels.cpu.native.bridge import data, dim, operand, result, tasks_for
from jboost.kernels.cpu.native.intrinsics import (
    I64,
    call,
    category_of,
    clear,
    emits,
    i32,
    load,
    pieces_of,
    read_code,
    read_key,
    store,
    u8,
    without_branch,
    write_code,
)
from jboost.kernels.sizes import WALK_ROWS

_AT_ONCE = 8
_KEYS, _CUTS, _MISSING_CODES, _IS_CATEGORICAL, _DIGITS, _BY_FEATURE = range(6)
_COLUMNS, _STRIPS = range(2)


@emits(types.void, *[types.int64] * 6, int, int)
def count_cuts(
    builder: Any, codes: Any, keys: Any, stride: Any, count: Any, cuts: Any, highest: Any, key_words: int, code_bytes: int
) -> None:
    """Write how many cuts each key reaches, up to `highest`. Binary searches go side by side, so none waits for its loads."""
    key_kind, code_kind = ir.IntType(32 * key_words), ir.IntType(8 * code_bytes)
    first_step = builder.lshr(I64(1 << 62), builder.sub(builder.ctlz(builder.or_(highest, I64(1)), ir.IntType(1)(0)), I64(1)))
    found, step = [cgutils.alloca_once(builder, I64) for _ in range(_AT_ONCE)], cgutils.alloca_once(builder, I64)
    with cgutils.for_range_slice(builder, I64(0), count, I64(_AT_ONCE)) as (first, _):
        rows = [
            call(builder, "llvm.smin.i64", I64, builder.add(first, I64(lane)), builder.sub(count, I64(1)))
            for lane in range(_AT_ONCE)
        ]
        own = [
            load(builder, builder.add(keys, builder.mul(builder.mul(stride, I64(4 * key_words)), row)), key_kind) for row in rows
        ]
        for variable in (*found, step):
            builder.store(first_step if variable is step else I64(0), variable)
        again, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(again)
        builder.position_at_end(again)
        for key, code in zip(own, found, strict=True):
            further = builder.add(builder.load(code), builder.load(step))
            cut = load(builder, builder.add(cuts, builder.mul(further, I64(4 * key_words))), key_kind, offset=-4 * key_words)
            builder.store(without_branch(builder, builder.icmp_unsigned(">=", key, cut), further, builder.load(code)), code)
        builder.store(builder.lshr(builder.load(step), I64(1)), step)
        builder.cbranch(builder.icmp_unsigned(">", builder.load(step), I64(0)), again, done)
        builder.position_at_end(done)
        for row, code in zip(rows, found, strict=True):
            clipped = builder.trunc(call(builder, "llvm.smin.i64", I64, builder.load(code), highest), code_kind)
            store(builder, clipped, builder.add(codes, builder.mul(row, I64(code_bytes))))


def bin_keys(key_words: int, code_bytes: int) -> tuple[Any, Any]:
    def plan(frame: int, stage: int) -> int:
        columns = result(frame, _COLUMNS)
        return tasks_for(pieces_of(dim(columns, 1), WALK_ROWS), 8 * dim(columns, 0) * dim(columns, 1)) if stage == 0 else 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        keys, cuts, strips = operand(frame, _KEYS), operand(frame, _CUTS), result(frame, _STRIPS)
        n_rows, n_features, n_cuts, width = dim(strips, 1), dim(cuts, 0), dim(cuts, 1), dim(strips, 2)
        first = index * WALK_ROWS
        count, digits = min(WALK_ROWS, n_rows - first), i32(data(operand(frame, _DIGITS)))
        row_step, feature_step = (1, n_rows) if i32(data(operand(frame, _BY_FEATURE)))[0] else (n_features, 1)
        for strip in range(dim(strips, 0)):
            clear(data(strips) + (strip * n_rows + first) * width * code_bytes, count * width * code_bytes)
        for feature in range(n_features):
            column = data(keys) + 4 * key_words * (first * row_step + feature * feature_step)
            missing_code = read_code(data(operand(frame, _MISSING_CODES)), feature, code_bytes)
            by_column = data(result(frame, _COLUMNS)) + (feature * n_rows + first) * code_bytes
            (strip, place), factor = divmod(digits[2 * feature] + 0, width), digits[2 * feature + 1]
            by_row = data(strips) + ((strip * n_rows + first) * width + place) * code_bytes
            if u8(data(operand(frame, _IS_CATEGORICAL)))[feature]:
                for row in range(count):
                    write_code(
                        by_column,
                        row,
                        min(category_of(read_key(column, row * row_step, key_words), key_words), missing_code),
                        code_bytes,
                    )
            else:
                count_cuts(
                    by_column,
                    column,
                    row_step,
                    count,
                    data(cuts) + 4 * key_words * feature * n_cuts,
                    missing_code,
                    key_words,
                    code_bytes,
                )
            for row in range(count):
                joint = read_code(by_row, row * width, code_bytes) + factor * read_code(by_column, row, code_bytes)
                write_code(by_row, row * width, joint, code_bytes)
        return 0

    return plan, task
