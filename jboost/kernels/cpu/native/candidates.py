"""Split candidates: their sums from cells of a histogram, and the first that a formula rates highest, eight at a time."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jboost.kernels.cpu.native.intrinsics import (
    BIAS,
    BIAS_BITS,
    I32,
    I64,
    call,
    clear,
    emits,
    f32,
    helper,
    i64,
    load,
    shuffle,
    splat,
    spread,
    store,
)
from jboost.kernels.formula import OPERATIONS, WORDS

_LANES = 8
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(I32, _LANES)
_spread = functools.partial(spread, length=_LANES)
_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "max": ">", "min": "<"}


@emits(types.void, *[types.int64] * 7)
def _write_pair(builder: Any, so_far: Any, plane: Any, rest: Any, cells: Any, stride: Any, length: Any, totals: Any) -> None:
    """Running sums of two channels, and what they leave of `totals`. It writes whole fours. Offsets are in bytes."""
    pair, doubles, floats = ir.VectorType(I64, 2), ir.VectorType(ir.DoubleType(), 4), ir.VectorType(ir.FloatType(), 4)
    total, running = builder.add(load(builder, totals, pair), splat(I64, 2, BIAS_BITS)), cgutils.alloca_once(builder, pair)
    builder.store(splat(I64, 2, BIAS_BITS), running)

    def write_four(first: Any, last: Any = None) -> None:
        lines = []
        for step in (builder.add(first, I64(step)) for step in range(4)):
            step = step if last is None else call(builder, "llvm.smin.i64", I64, step, last)
            lines.append(builder.add(builder.load(running), load(builder, builder.add(cells, builder.mul(stride, step)), pair)))
            builder.store(lines[-1], running)
        even, odd = (shuffle(builder, lines[start], lines[start + 2], [0, 1, 2, 3]) for start in (0, 1))
        for channel, offset in enumerate((I64(0), plane)):
            biased = builder.bitcast(shuffle(builder, even, odd, [channel, 4 + channel, 2 + channel, 6 + channel]), doubles)
            whole = builder.bitcast(shuffle(builder, total, total, [channel] * 4), doubles)
            target = builder.add(builder.add(so_far, offset), builder.mul(first, I64(4)))
            store(builder, builder.fptrunc(builder.fsub(biased, splat(ir.DoubleType(), 4, BIAS)), floats), target)
            store(builder, builder.fptrunc(builder.fsub(whole, biased), floats), builder.add(target, rest))

    last = builder.sub(length, I64(1))
    with cgutils.for_range_slice(builder, I64(0), builder.and_(last, I64(-4)), I64(4)) as (first, _):
        write_four(first)
    write_four(builder.and_(last, I64(-4)), last)


def side_writer(channels: int) -> Any:
    @helper
    def write_sides(planes: int, plane_bytes: int, cells: int, stride: int, length: int, padded: int, totals: int) -> None:
        """A plane for each side and channel of a run of at least one cell, with zeros up to `padded`."""
        for channel in range(0, channels, 2):
            so_far = planes + channel * plane_bytes
            _write_pair(so_far, plane_bytes, channels * plane_bytes, cells + 8 * channel, stride, length, totals + 8 * channel)
        for plane in range(2 * channels * (padded > length)):
            clear(planes + plane * plane_bytes + 4 * length, 4 * (padded - length))

    return write_sides


def _apply(builder: Any, name: str, first: Any, second: Any, third: Any) -> Any:
    if name in _COMPARISONS:
        holds = builder.fcmp_ordered(_COMPARISONS[name], first, second)
        return builder.select(holds, first, second) if name in ("max", "min") else holds
    if name == "select_n":
        return builder.select(first, third, second)
    if name == "and":
        return builder.and_(first, second)
    if name == "abs":
        return call(builder, f"llvm.fabs.v{_LANES}f32", _FLOATS, first)
    # As in XLA, a product and a sum may be rounded together.
    return builder.fneg(first) if name == "neg" else getattr(builder, f"f{name}")(first, second, flags=["contract"])


def _evaluate(builder: Any, formula: tuple[int, ...], read: Any) -> Any:
    results: list[Any] = []
    for start in range(0, len(formula), WORDS):
        name, operands = OPERATIONS[formula[start]], formula[start + 1 : start + WORDS]
        if name == "input":
            results.append(read(operands[0]))
        elif name == "constant":
            results.append(builder.bitcast(splat(I32, _LANES, operands[0]), _FLOATS))
        else:
            results.append(_apply(builder, name, *(results[operand] for operand in operands)))
    return results[-1]


def _first_best(formula: tuple[int, ...], n_planes: int, has_costs: bool) -> Any:
    """The formula's first inputs lie in planes with a value for each candidate, and the rest are shared `terms`."""

    @emits(types.int64, *[types.int64] * 5)
    def find(builder: Any, planes: Any, plane_bytes: Any, count: Any, terms: Any, costs: Any) -> Any:
        best, places = cgutils.alloca_once(builder, _FLOATS), cgutils.alloca_once(builder, _INTEGERS)
        builder.store(splat(ir.FloatType(), _LANES, 0), best)
        builder.store(splat(I32, _LANES, 0), places)
        with cgutils.for_range_slice(builder, I64(0), count, I64(_LANES)) as (first, _):

            def read(number: int) -> Any:
                if number >= n_planes:
                    return _spread(builder, load(builder, terms, ir.FloatType(), offset=4 * (number - n_planes)))
                offset = builder.add(builder.mul(plane_bytes, I64(number)), builder.mul(first, I64(4)))
                return load(builder, builder.add(planes, offset), _FLOATS)

            results, so_far = _evaluate(builder, formula, read), builder.load(best)
            if has_costs:
                results = builder.fsub(results, load(builder, builder.add(costs, builder.mul(first, I64(4))), _FLOATS))
            here = builder.add(_spread(builder, builder.trunc(first, I32)), ir.Constant(_INTEGERS, list(range(_LANES))))
            is_real = builder.icmp_signed("<", here, _spread(builder, builder.trunc(count, I32)))
            is_better = builder.and_(builder.fcmp_ordered(">", results, so_far), is_real)
            builder.store(builder.select(is_better, results, so_far), best)
            builder.store(builder.select(is_better, here, builder.load(places)), places)
        bits = builder.bitcast(builder.load(best), _INTEGERS)  # none is negative, so they order as integers do
        is_highest = builder.icmp_signed(
            "==", bits, _spread(builder, call(builder, f"llvm.vector.reduce.smax.v{_LANES}i32", I32, bits))
        )
        tied = builder.select(is_highest, builder.load(places), splat(I32, _LANES, 2**31 - 1))
        return builder.zext(call(builder, f"llvm.vector.reduce.smin.v{_LANES}i32", I32, tied), I64)

    return find


@helper
def note_terms(terms: int, totals: int, channels: int, given: int, n_given: int) -> None:
    """What a formula reads besides the sides: a node's totals, rounded as by `wide_to_float`, and the ranking's terms."""
    for channel in range(channels):
        total = i64(totals)[channel]
        f32(terms)[channel] = np.float32((total + (1 << 31)) >> 32 << 32) + np.float32(np.int32(total))
    for term in range(n_given):
        f32(terms)[channels + term] = f32(given)[term]


def best_keeper(channels: int, formulas: tuple[int, ...], has_costs: bool = False) -> Any:
    """`formulas` has the length of a general one, that one, and a simple one."""
    end = 1 + (formulas[0] if formulas else 0)
    in_general, if_simple = (_first_best(formula, 2 * channels, has_costs) for formula in (formulas[1:end], formulas[end:]))

    @helper
    def keep_best(
        kept: int, kept_bytes: int, planes: int, plane_bytes: int, count: int, terms: int, costs: int, is_simple: int
    ) -> int:
        """Copy the sides of the best of `count` candidates, and give its place."""
        place = (
            if_simple(planes, plane_bytes, count, terms, costs)
            if is_simple
            else in_general(planes, plane_bytes, count, terms, costs)
        )
        for plane in range(2 * channels):
            f32(kept + plane * kept_bytes)[0] = f32(planes + plane * plane_bytes)[place]
        return place

    return keep_best
