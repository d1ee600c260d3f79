"""Sums of small integers, two to a word, which take half the cache and half the additions."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from jboost.kernels.cpu.native.intrinsics import I32, I64, call, emits, helper, i32, load, rounded, splat, store
from jboost.kernels.sizes import PACKED_BITS


def _borrow(builder: Any, words: Any) -> Any:
    """What a negative low half takes from the high half when two numbers are added as one word."""
    length = words.type.count
    return builder.shl(builder.and_(words, splat(I64, length, 1 << 31)), splat(I64, length, 1))


@emits(types.boolean, types.int64, types.int64, types.int64, int)
def pack(builder: Any, target: Any, values: Any, scale: Any, channels: int) -> Any:
    """Store one row's packed integers at `target`, and say whether they all fit."""
    whole = rounded(builder, values, scale, channels)
    words = builder.bitcast(builder.fptosi(whole, ir.VectorType(I32, channels)), ir.VectorType(I64, channels // 2))
    store(builder, builder.sub(words, _borrow(builder, words)), target)
    size = call(builder, f"llvm.fabs.v{channels}f32", whole.type, whole)
    fits = builder.fcmp_ordered("<", size, splat(ir.FloatType(), channels, float(1 << PACKED_BITS)))
    return call(builder, f"llvm.vector.reduce.and.v{channels}i1", ir.IntType(1), fits)


@emits(types.void, types.int64, types.int64, int)
def _flush_words(builder: Any, wide: Any, packed: Any, n_words: int) -> None:
    words = load(builder, packed, ir.VectorType(I64, n_words))
    halves = builder.bitcast(builder.add(words, _borrow(builder, words)), ir.VectorType(I32, 2 * n_words))
    integers = builder.sext(halves, ir.VectorType(I64, 2 * n_words))
    store(builder, builder.add(load(builder, wide, integers.type), integers), wide)
    store(builder, splat(I64, n_words, 0), packed)


@helper
def flush(wide: int, packed: int, n_words: int) -> None:
    for pair in range(n_words >> 1):
        _flush_words(wide + 32 * pair, packed + 16 * pair, 2)
    if n_words & 1:
        _flush_words(wide + 16 * (n_words - 1), packed + 8 * (n_words - 1), 1)


@helper
def is_half_full(packed: int, n_halves: int) -> Any:
    """Whether `FLUSH_ROWS` more rows could overflow any sum. Looking costs a fraction of flushing."""
    signs = np.int32(0)
    for half in range(n_halves):
        signs = np.int32(signs | np.int32(i32(packed)[half] + (1 << 30)))
    return signs < 0
