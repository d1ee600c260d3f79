"""Deals rows to the two ends of a span, eight in one step."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jboost.kernels.cpu.native.intrinsics import I8, I32, I64, emits, helper, i32, load, splat, store, u8

_LANES = 8
_ROWS, _BYTES = ir.VectorType(I32, _LANES), ir.VectorType(I8, _LANES)


def _arrangement(mask: int) -> list[int]:
    """The lanes whose bit is set, and then the others backwards."""
    return sorted(range(_LANES), key=lambda lane: lane if mask >> lane & 1 else 2 * _LANES - lane)


@emits(types.int64, *[types.int64] * 4)
def _deal_eight(builder: Any, rows: Any, sides: Any, left: Any, right: Any) -> Any:
    """Write the same arrangement at both ends, and say how many rows go left. Later steps overwrite the spare lanes."""
    table = cgutils.make_bytearray(bytes(lane for mask in range(1 << _LANES) for lane in _arrangement(mask)))
    table = builder.ptrtoint(cgutils.global_constant(builder, "arrangements", table), I64)
    mask = builder.zext(builder.bitcast(builder.icmp_unsigned("!=", load(builder, sides, _BYTES), splat(I8, _LANES, 0)), I8), I64)
    lanes = builder.zext(load(builder, builder.add(table, builder.mul(mask, I64(_LANES))), _BYTES), _ROWS)
    given, arranged = load(builder, rows, _ROWS), ir.Constant(_ROWS, None)
    for lane in map(I32, range(_LANES)):  # LLVM makes one instruction of these
        arranged = builder.insert_element(arranged, builder.extract_element(given, builder.extract_element(lanes, lane)), lane)
    store(builder, arranged, left)
    store(builder, arranged, builder.sub(right, I64(4 * _LANES)))
    return builder.ctpop(mask)


@helper
def deal(rows: int, sides: int, count: int, left: int, right: int) -> int:
    """Rows whose byte in `sides` is 1 go up from the address `left`, and the rest down from `right`. Gives the new `left`."""
    done = 0
    while done + _LANES <= count and right - left >= 8 * _LANES:
        n_left = _deal_eight(rows + 4 * done, sides + done, left, right)
        left, right, done = left + 4 * n_left, right - 4 * (_LANES - n_left), done + _LANES
    for index in range(done, count):
        i32(left)[0] = i32(right - 4)[0] = i32(rows)[index]
        left, right = left + 4 * u8(sides)[index], right + 4 * u8(sides)[index] - 4
    return left
