"""What Numba lacks for loops over raw memory: typed pointers, prefetching, atomics and indirect calls.

Addresses are plain int64. Kernels over pointers compile many times faster than kernels over arrays.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jboost.kernels.sizes import SEARCH_LANES

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
# Added to this double, an integer below 2**51 lands in the mantissa. AVX2 has no instruction that converts 64-bit integers.
BIAS, BIAS_BITS = 1.5 * 2**52, 0x4338 << 48

# Inlined, a helper leaves no path for an exception, so compiled kernels need nothing from Python.
helper: Any = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def emits(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that Numba code can call.

    An argument declared as `int` must be a constant, and reaches `emit` as a Python number.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def resolve(_: Any, *given: Any) -> Any:
            pairs = list(zip(arguments, given, strict=True))
            if any(kind is int and not isinstance(actual, types.IntegerLiteral) for kind, actual in pairs):
                return None

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                values = [a.literal_value if kind is int else v for (kind, a), v in zip(pairs, values, strict=True)]
                return emit(builder, *values)

            return result(*(actual if kind is int else kind for kind, actual in pairs)), generate

        # Numba reads the number of arguments from the signature.
        parameters = [inspect.Parameter(f"_{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(len(arguments) + 1)]
        resolve.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(resolve)

    return define


def load(builder: Any, address: Any, kind: Any = I64, *, offset: int = 0) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer()), align=1)


def store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _pointer_to(kind: Any, llvm_kind: Any) -> Any:
    return emits(types.CPointer(kind), types.int64)(lambda builder, address: builder.inttoptr(address, llvm_kind.as_pointer()))


u8 = _pointer_to(types.uint8, I8)
u32, i32 = _pointer_to(types.uint32, I32), _pointer_to(types.int32, I32)
i64 = _pointer_to(types.int64, I64)
f32, f64 = _pointer_to(types.float32, ir.FloatType()), _pointer_to(types.float64, ir.DoubleType())


@emits(types.void, types.int64, int)
def prefetch(builder: Any, address: Any, cache_level: int) -> None:
    pointer = builder.inttoptr(address, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - cache_level), I32(1))


def _fill(builder: Any, address: Any, byte: Any, n_bytes: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, I8.as_pointer()), n_bytes, builder.trunc(byte, I8))


fill = emits(types.void, *[types.int64] * 3)(_fill)
clear = emits(types.void, types.int64, types.int64)(lambda builder, address, n_bytes: _fill(builder, address, I64(0), n_bytes))


@emits(types.int64, types.int64, types.int64)
def atomic_add(builder: Any, address: Any, step: Any) -> Any:
    """Returns the value before the addition."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), step, "acq_rel")


@emits(types.int64, types.int64)
def atomic_read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@emits(types.int64, *[types.int64] * 5)
def call_address(builder: Any, function: Any, *values: Any) -> Any:
    """Call a C function of up to four words. It ignores those that it does not take."""
    return builder.call(builder.inttoptr(function, ir.FunctionType(I64, [I64] * 4).as_pointer()), values)


def without_branch(builder: Any, condition: Any, chosen: Any, other: Any) -> Any:
    selected = builder.select(condition, chosen, other)
    selected.set_metadata("unpredictable", builder.module.add_metadata([]))
    return selected


choose = emits(types.int64, types.boolean, types.int64, types.int64)(without_branch)


def splat(kind: Any, length: int, value: Any) -> Any:
    return ir.Constant(ir.VectorType(kind, length), [value] * length)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def spread(builder: Any, value: Any, length: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, length), None), value, I32(0))
    return shuffle(builder, single, single, [0] * length)


@helper
def pieces_of(count: int, size: int) -> int:
    return (count + size - 1) // size


@emits(types.int64, types.int64, types.int64, int)
def read_code(builder: Any, codes: Any, index: Any, code_bytes: int) -> Any:
    kind = ir.IntType(8 * code_bytes)
    return builder.zext(builder.load(builder.gep(builder.inttoptr(codes, kind.as_pointer()), [index])), I64)


@emits(types.void, types.int64, types.int64, types.int64, int)
def write_code(builder: Any, codes: Any, index: Any, code: Any, code_bytes: int) -> None:
    kind = ir.IntType(8 * code_bytes)
    builder.store(builder.trunc(code, kind), builder.gep(builder.inttoptr(codes, kind.as_pointer()), [index]))


@emits(types.uint64, types.int64, types.int64, int)
def read_key(builder: Any, keys: Any, index: Any, words: int) -> Any:
    """A key of one word is sign-extended, which keeps its order and makes the missing key all ones."""
    kind = ir.IntType(32 * words)
    key = builder.load(builder.gep(builder.inttoptr(keys, kind.as_pointer()), [index]), align=4)
    return key if words == 2 else builder.sext(key, I64)


@helper
def category_of(key: Any, words: int) -> Any:
    """The code in the high word of a categorical feature's key."""
    return ((np.int64(key) >> (32 * (words - 1))) & 0xFFFFFFFF) ^ 0x80000000


@emits(types.int64, types.int64, types.int64, int)
def scaled_integer(builder: Any, value: Any, scale: Any, value_bytes: int) -> Any:
    kind = ir.FloatType() if value_bytes == 4 else ir.DoubleType()
    return call(
        builder, f"llvm.llrint.i64.f{8 * value_bytes}", I64, builder.fmul(load(builder, value, kind), load(builder, scale, kind))
    )


@helper
def first_at_least(ascending: Any, start: int, stop: int, value: int) -> int:
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if ascending[middle] < value else (start, middle)
    return start


@emits(types.int64, types.int64, types.int64, types.int64)
def _count_below(builder: Any, address: Any, count: Any, value: Any) -> Any:
    lanes = ir.VectorType(I32, SEARCH_LANES)
    is_below = builder.icmp_signed("<", load(builder, address, lanes), spread(builder, builder.trunc(value, I32), SEARCH_LANES))
    bits = builder.zext(builder.bitcast(is_below, ir.IntType(SEARCH_LANES)), I64)
    return builder.ctpop(builder.and_(bits, builder.sub(builder.shl(I64(1), count), I64(1))))


@helper
def first_cell_from(cells: int, start: int, stop: int, value: int) -> int:
    """`first_at_least` with no branch for a short row. It reads up to `SEARCH_LANES` cells past the row's end."""
    while stop - start > SEARCH_LANES:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if i32(cells)[middle] < value else (start, middle)
    return start + _count_below(cells + 4 * start, stop - start, value)


def rounded(builder: Any, values: Any, scale: Any, channels: int) -> Any:
    floats = ir.VectorType(ir.FloatType(), channels)
    scaled = builder.fmul(load(builder, values, floats), load(builder, scale, floats))
    return call(builder, f"llvm.rint.v{channels}f32", floats, scaled)


def row_adder(channels: int) -> tuple[Any, Any]:
    """One function rounds a row's values to integers, which stay in registers. The other adds them to a cell."""
    integers, vector = types.UniTuple(types.int64, channels), ir.VectorType(I64, channels)

    @emits(integers, types.int64, types.int64)
    def round_row(builder: Any, values: Any, scale: Any) -> Any:
        row = builder.fptosi(rounded(builder, values, scale, channels), vector)
        return cgutils.pack_array(builder, [builder.extract_element(row, I32(channel)) for channel in range(channels)])

    @emits(types.void, types.int64, integers)
    def add_row(builder: Any, cell: Any, row: Any) -> None:
        addend = ir.Constant(vector, None)
        for channel in range(channels):
            addend = builder.insert_element(addend, builder.extract_value(row, channel), I32(channel))
        store(builder, builder.add(load(builder, cell, vector), addend), cell)

    return round_row, add_row
