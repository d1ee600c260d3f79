"""The kernels that pass over all rows. Each worker has its own totals, which a later stage combines."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jboost.kernels.cpu.native.bridge import data, dim, operand, result, tasks_for
from jboost.kernels.cpu.native.intrinsics import (
    BIAS,
    BIAS_BITS,
    I32,
    I64,
    call,
    clear,
    emits,
    f32,
    f64,
    helper,
    i32,
    i64,
    load,
    pieces_of,
    scaled_integer,
    splat,
    spread,
    store,
    u32,
)
from jboost.kernels.sizes import COPIES, PIECE_ROWS, SUM_BITS


@helper
def _plan_pieces(values: int) -> int:
    return tasks_for(pieces_of(dim(values, 0), PIECE_ROWS), dim(values, 0) * dim(values, 1) // 2)


@helper
def _clear_all(scratch: int) -> None:
    clear(data(scratch), 4 * dim(scratch, 0) * dim(scratch, 1))


def join_channels(first_width: int, second_width: int, channels: int) -> tuple[Any, Any]:
    def plan(frame: int, stage: int) -> int:
        counts, scratch = result(frame, 1), result(frame, 2)
        if stage == 0:
            _clear_all(scratch)
            return _plan_pieces(result(frame, 0))
        clear(data(counts), 4 * 256 * channels)
        for copy in range(dim(scratch, 0) * COPIES):
            for cell in range(256 * channels):
                i32(data(counts))[cell] += i32(data(scratch))[copy * 256 * channels + cell]
        return 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        first, second, joined = u32(data(operand(frame, 0))), u32(data(operand(frame, 1))), u32(data(result(frame, 0)))
        counts = i32(data(result(frame, 2)) + 4 * worker * dim(result(frame, 2), 1))
        for row in range(index * PIECE_ROWS, min((index + 1) * PIECE_ROWS, dim(result(frame, 0), 0))):
            for channel in range(channels):
                bits = np.uint32(0)
                if channel < first_width:
                    bits = first[row * first_width + channel]
                elif channel < first_width + second_width:
                    bits = second[row * second_width + channel - first_width]
                joined[row * channels + channel] = bits
                counts[256 * ((row & (COPIES - 1)) * channels + channel) + ((bits >> 23) & 0xFF)] += 1
        return 0

    return plan, task


@emits(types.int64, *[types.int64] * 6)
def _add_small(builder: Any, sums: Any, values: Any, segments: Any, count: Any, scale: Any, n_segments: Any) -> Any:
    """Sum float32 values eight at a time for as long as they are below 2**51 once scaled, and say how many that took."""
    floats, doubles, lanes = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.DoubleType(), 8), range(8)
    factor, done = spread(builder, load(builder, scale, ir.FloatType()), 8), cgutils.alloca_once(builder, I64)
    total = cgutils.alloca_once(builder, ir.VectorType(I64, 8))
    builder.store(I64(0), done)
    builder.store(splat(I64, 8, 0), total)
    check, convert, add, end = (builder.append_basic_block() for _ in range(4))
    builder.branch(check)
    builder.position_at_end(check)
    builder.cbranch(builder.icmp_signed("<=", builder.add(builder.load(done), I64(8)), count), convert, end)
    builder.position_at_end(convert)
    offset = builder.mul(builder.load(done), I64(4))
    scaled = builder.fmul(load(builder, builder.add(values, offset), floats), factor)
    fits = builder.fcmp_ordered("<", call(builder, "llvm.fabs.v8f32", floats, scaled), splat(ir.FloatType(), 8, 2.0**51))
    builder.cbranch(call(builder, "llvm.vector.reduce.and.v8i1", ir.IntType(1), fits), add, end)
    builder.position_at_end(add)
    biased = builder.fadd(builder.fpext(scaled, doubles), splat(ir.DoubleType(), 8, BIAS))
    integers = builder.sub(builder.bitcast(biased, ir.VectorType(I64, 8)), splat(I64, 8, BIAS_BITS))
    with builder.if_else(builder.icmp_signed(">", n_segments, I64(1))) as (many, one):
        with many:
            for lane in lanes:
                segment = builder.zext(load(builder, builder.add(segments, offset), I32, offset=4 * lane), I64)
                cell = builder.add(
                    sums, builder.mul(call(builder, "llvm.smin.i64", I64, segment, builder.sub(n_segments, I64(1))), I64(8))
                )
                store(builder, builder.add(load(builder, cell), builder.extract_element(integers, I32(lane))), cell)
        with one:
            builder.store(builder.add(builder.load(total), integers), total)
    builder.store(builder.add(builder.load(done), I64(8)), done)
    builder.branch(check)
    builder.position_at_end(end)
    store(
        builder, builder.add(load(builder, sums), call(builder, "llvm.vector.reduce.add.v8i64", I64, builder.load(total))), sums
    )
    return builder.load(done)


def segment_sums(fixed_channels: int, value_bytes: int, first_stage: int, end_stage: int) -> tuple[Any, Any]:
    """Stage 0 measures each channel, and stage 1 sums it. `fixed_channels` is their count, so that loops unroll, or 0.

    A worker's scratch holds its sums, its marks of values that are not finite, and what it measured.
    Shards run the stages in two calls. The second is given what all shards measured, and writes integers.
    """
    floats, stride = (f32, 1) if value_bytes == 4 else (f64, 2)
    mantissa_bits, bias = (23, 127) if value_bytes == 4 else (20, 1023)  # in the high word
    infinity = (2 * bias + 1) << mantissa_bits

    @helper
    def measured_by(frame: int, worker: int) -> int:
        sums, scratch = result(frame, 0), result(frame, 1)
        return data(scratch) + 4 * worker * dim(scratch, 1) + 12 * dim(sums, 0) * dim(sums, 1)

    @helper
    def choose_scales(frame: int) -> None:
        for channel in range(dim(result(frame, 0), 1)):
            largest = count = 0
            for worker in range(dim(result(frame, 1), 0)):
                largest = max(largest, i32(measured_by(frame, worker))[2 * channel])
                count += i32(measured_by(frame, worker))[2 * channel + 1]
            shift = SUM_BITS - ((largest >> mantissa_bits) - bias + 1)
            while count > 0:
                shift, count = shift - 1, count >> 1
            words = i32(data(result(frame, 2)) + value_bytes * channel)
            words[0] = 0
            words[stride - 1] = (min(shift, bias - 2) + bias) << mantissa_bits

    def plan(frame: int, stage: int) -> int:
        sums, scratch = result(frame, 0), result(frame, 1)
        if stage == 0:
            _clear_all(scratch)
            for word in range(2 * dim(sums, 1) * first_stage):
                i32(measured_by(frame, 0))[word] = i32(data(operand(frame, 2)))[word]
        if stage + first_stage == 1:
            choose_scales(frame)
        if stage + first_stage < end_stage:
            return _plan_pieces(operand(frame, 0))
        size, output = dim(sums, 0) * dim(sums, 1), floats(data(sums))
        for segment in range(dim(sums, 0)):
            for channel in range(dim(sums, 1)):
                cell, total, not_finite = segment * dim(sums, 1) + channel, 0, 0
                for worker in range(dim(scratch, 0)):
                    own = data(scratch) + 4 * worker * dim(scratch, 1)
                    total, not_finite = total + i64(own)[cell], not_finite | i32(own + 8 * size)[cell]
                if first_stage:
                    i64(data(result(frame, 3)))[cell], i64(data(result(frame, 3)))[size + cell] = total, not_finite
                    continue
                output[cell] = total
                output[cell] = np.nan if not_finite else output[cell] / floats(data(result(frame, 2)))[channel]
        return 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        values, n_segments = operand(frame, 0), dim(result(frame, 0), 0)
        channels = fixed_channels if fixed_channels else dim(values, 1)
        first, count = index * PIECE_ROWS, min(PIECE_ROWS, dim(values, 0) - index * PIECE_ROWS)
        start, scales = data(values) + first * channels * value_bytes, data(result(frame, 2))
        high_words, measured = i32(start + value_bytes - 4), i32(measured_by(frame, worker))
        if stage + first_stage == 0 and channels == 1:  # totals in registers, so that the loop vectorises
            largest, nonzero = measured[0], measured[1]
            for row in range(count):
                size = np.int32(high_words[row * stride] & 0x7FFFFFFF)
                largest = max(largest, size if size < infinity else np.int32(0))
                nonzero = np.int32(nonzero + (size != 0))
            measured[0], measured[1] = largest, nonzero
        elif stage + first_stage == 0:
            for row in range(count):
                for channel in range(channels):
                    size = high_words[(row * channels + channel) * stride] & 0x7FFFFFFF
                    measured[2 * channel] = max(measured[2 * channel], size if size < infinity else 0)
                    measured[2 * channel + 1] += size != 0
        else:
            own = data(result(frame, 1)) + 4 * worker * dim(result(frame, 1), 1)
            sums, not_finite, segments = i64(own), i32(own + 8 * n_segments * channels), u32(data(operand(frame, 1)) + 4 * first)
            done = 0
            if fixed_channels == 1 and value_bytes == 4:
                done = _add_small(own, start, data(operand(frame, 1)) + 4 * first, count, scales, n_segments)
            for row in range(done, count):
                cell = min(np.int64(segments[row]), n_segments - 1) * channels if n_segments > 1 else 0
                for channel in range(channels):
                    place = row * channels + channel
                    if high_words[place * stride] & infinity == infinity:
                        not_finite[cell + channel] = 1
                    else:
                        sums[cell + channel] += scaled_integer(
                            start + place * value_bytes, scales + channel * value_bytes, value_bytes
                        )
        return 0

    return plan, task
