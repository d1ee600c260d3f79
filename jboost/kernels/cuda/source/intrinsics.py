"""All that the kernels import from numba-cuda. The simulator of the tests replaces this module."""

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, float32, int32, int64, libdevice, types, uint32
from numba.cuda.extending import intrinsic
from numba.cuda.np.numpy_support import carray

__all__ = ["cuda", "float32", "int32", "int64", "uint32"]

_INT32 = ir.IntType(32)

device_function = cuda.jit(device=True, inline="always")
round_to_int32 = libdevice.float2int_rn
round_to_int64 = libdevice.float2ll_rn


@device_function
def add_global(pointer: Any, index: int, value: int) -> None:
    cuda.atomic.add(carray(pointer, 1), types.uint64(index), value)


@device_function
def max_global(pointer: Any, index: int, value: int) -> None:
    cuda.atomic.max(carray(pointer, 1), types.uint64(index), value)


def _define_vector_load(length: int) -> Any:
    """Define `load(pointer, index)`, which reads `length` elements from an aligned index with one instruction."""

    @intrinsic
    def load_vector(_typing_context: Any, pointer: Any, index: Any) -> Any:
        result_type = types.UniTuple(pointer.dtype, length)

        def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            vector_type = ir.VectorType(context.get_data_type(pointer.dtype), length)
            address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), vector_type.as_pointer())
            vector = builder.load(address, align=length * pointer.dtype.bitwidth // 8)
            return cgutils.pack_array(builder, [builder.extract_element(vector, _INT32(lane)) for lane in range(length)])

        return result_type(pointer, types.int64), emit

    return load_vector


load_pair = _define_vector_load(2)
load_quad = _define_vector_load(4)


@intrinsic
def permute_bytes(_typing_context: Any, low: Any, high: Any, selector: Any) -> Any:
    """PTX's `prmt`: each nibble of `selector` picks one of the 8 bytes, or with its high bit set that byte's sign."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.asm(ir.FunctionType(_INT32, [_INT32] * 3), "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, False)

    return types.uint32(types.uint32, types.uint32, types.uint32), emit


@intrinsic
def add_shared_at_byte(_typing_context: Any, array: Any, byte_offset: Any, value: Any) -> Any:
    """An atomic add to a shared int32 array, which returns the old value. A byte offset saves a shift."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = builder.bitcast(context.make_array(array)(context, builder, arguments[0]).data, cgutils.voidptr_t)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), _INT32.as_pointer())
        return builder.atomic_rmw("add", address, arguments[2], "monotonic")

    return types.int32(array, types.int64, types.int32), emit


def _define_gather(length: int) -> Any:
    """Define `gather(pointer, offset, row, row_length)`, which reads `length` words of a read-only matrix.

    The address takes one instruction once `pointer + offset` is known. LLVM would spend several on 64-bit arithmetic.
    """

    @intrinsic
    def gather(_typing_context: Any, pointer: Any, offset: Any, row: Any, row_length: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            base = builder.ptrtoint(builder.gep(arguments[0], [arguments[1]]), ir.IntType(64))
            load = "ld.global.nc.b32 $0" if length == 1 else "ld.global.nc.v2.b32 {$0, $1}"
            code = f"{{ .reg .u64 address; mad.wide.u32 address, ${length + 1}, ${length + 2}, ${length}; {load}, [address]; }}"
            result_type = _INT32 if length == 1 else ir.LiteralStructType([_INT32] * length)
            function_type = ir.FunctionType(result_type, [base.type, _INT32, _INT32])
            operands = [base, arguments[2], builder.mul(arguments[3], _INT32(4))]
            result = builder.asm(function_type, code, "=r," * length + "l,r,r", operands, True)
            words = [result] if length == 1 else [builder.extract_value(result, lane) for lane in range(length)]
            return cgutils.pack_array(builder, [builder.bitcast(word, context.get_data_type(pointer.dtype)) for word in words])

        return types.UniTuple(pointer.dtype, length)(pointer, types.int64, types.uint32, types.uint32), emit

    return gather


gather_one = _define_gather(1)
gather_pair = _define_gather(2)
