"""Places split thresholds between observed values, so that rounding a value does not move it across one.

Where the values leave room, a threshold is a float32 rounding boundary: the least float64 that rounds to some float32. Then
`x < threshold` equals `float32(x) < threshold` for every `x`, and XGBoost can represent the split exactly.
"""

import itertools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

_MIN_RELATIVE_MARGIN = 2.0**-10  # of the distance between two values, that a threshold keeps from both
_CHUNK_BIN_COUNT = 1 << 16  # bounds the memory of temporary arrays


class BinBounds(NamedTuple):
    """The observed values on both sides of each bin edge of one feature."""

    minima: np.ndarray  # the smallest value of each bin
    predecessors: np.ndarray  # the largest value below each minimum; the first entry is not used
    resolution: float = np.inf  # if values were left out: the least distance between two that are known

    @classmethod
    def from_sorted(cls, sorted_values: np.ndarray, minima: np.ndarray, resolution: float = np.inf) -> "BinBounds":
        return cls(minima, sorted_values[np.searchsorted(sorted_values, minima) - 1], resolution)


def find_resolution(sorted_values: np.ndarray) -> float:
    """Return the least positive distance between two values, which is the step of rounded data."""
    with np.errstate(over="ignore", invalid="ignore"):
        distances = np.diff(sorted_values)
    return float(np.where(distances > 0, distances, np.inf).min(initial=np.inf))


def find_rounding_boundary(values: Any, xp: ModuleType = np) -> Any:
    """Return the least float64 that rounds to each float32 of `values`. `xp` is `numpy`, or `jax.numpy` with x64 on."""
    below = xp.nextafter(values, np.float32(-np.inf))
    # XLA may skip a conversion to float32 and back, but not a bit operation.
    values = xp.nextafter(below, np.float32(np.inf))
    # In rounding, infinity stands where the next float32 would.
    tie = xp.clip(xp.stack([below, values]).astype(np.float64), -(2.0**128), 2.0**128).mean(axis=0)
    rounds_down = values.view(np.uint32) & 1 == 1  # a tie goes to the even mantissa
    return xp.where(rounds_down, xp.nextafter(tie, np.inf), tie)


def is_well_between(thresholds: Any, lower: Any, upper: Any) -> Any:
    margin = upper * _MIN_RELATIVE_MARGIN - lower * _MIN_RELATIVE_MARGIN
    return (thresholds - lower > margin) & (upper - thresholds > margin)


def _replace_infinities(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace an infinite end of each interval with a finite one, so that the interval has a midpoint."""
    anchor = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0))
    length = 2 * np.maximum(np.abs(anchor), 1)
    return np.where(np.isinf(lower), anchor - length, lower), np.where(np.isinf(upper), anchor + length, upper)


def _compute_fallback_edges(previous_minima: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Place edges where no usable rounding boundary lies between `lower` and `upper`."""
    # The nearest boundary below `upper` that is not itself a tie will do, if the previous bin stays occupied.
    rounded_upper = upper.astype(np.float32)
    is_odd = rounded_upper.view(np.uint32) & 1 == 1
    moved = find_rounding_boundary(np.where(is_odd, rounded_upper, np.nextafter(rounded_upper, np.float32(-np.inf))))
    can_move = (moved < upper) & (moved - previous_minima > np.spacing(np.abs(rounded_upper)) * _MIN_RELATIVE_MARGIN)

    # Otherwise the edge still separates the float32 roundings of the two values, if those differ.
    rounded_lower = lower.astype(np.float32)
    are_distinct = rounded_lower < rounded_upper
    inner_lower = np.where(are_distinct, np.maximum(lower, rounded_lower), lower)
    inner_upper = np.where(are_distinct, np.minimum(upper, rounded_upper), upper)
    middle = inner_lower / 2 + inner_upper / 2
    return np.where(can_move, moved, np.where(middle > inner_lower, middle, inner_upper))


def _compute_chunk_edges(bounds: Sequence[BinBounds]) -> list[np.ndarray]:
    """`compute_edges` in one vectorized pass, since calls for each feature would cost more than the arithmetic."""
    bin_counts = np.array([len(feature.minima) for feature in bounds])
    starts = np.cumsum(bin_counts) - bin_counts
    features = np.repeat(np.arange(len(bounds)), bin_counts)
    is_first = np.arange(len(features)) == starts[features]
    minima = np.concatenate([feature.minima for feature in bounds], dtype=np.float64)
    predecessors = np.concatenate([feature.predecessors for feature in bounds], dtype=np.float64)
    lower, upper = _replace_infinities(predecessors, minima)

    # The midpoint of 1.00 and 1.02 is a value of data that is rounded to 0.01. A quarter of a step below it is not.
    resolutions = np.array([feature.resolution for feature in bounds])
    np.minimum.at(resolutions, features, np.where(is_first, np.inf, upper - lower))
    resolution = resolutions[features]
    shift = np.where(upper - lower > np.sqrt(2) * resolution, resolution / 4, 0)
    middle = (lower / 2 + upper / 2 - shift).astype(np.float32)
    edges = find_rounding_boundary(middle)
    misses = np.flatnonzero(~is_well_between(edges, lower, upper) & ~is_first)
    edges[misses] = find_rounding_boundary(np.nextafter(middle[misses], np.float32(np.inf)))

    # Above 2**24 a tie is an integer, so it can be one of the values that a sample or a sketch left out.
    is_complete = np.isinf([feature.resolution for feature in bounds])[features]
    fits = is_well_between(edges, lower, upper) & (is_complete | (np.abs(edges) < 2**24))
    misses = np.flatnonzero(~fits & ~is_first)
    if len(misses):
        edges[misses] = _compute_fallback_edges(minima[misses - 1], lower[misses], upper[misses])
    # The arithmetic can overflow next to an infinity.
    is_valid = ~is_first & (np.roll(minima, 1) < edges) & (edges <= minima)
    return np.split(np.where(is_valid, edges, minima), starts[1:])


def _split_into_chunks(bounds: Sequence[BinBounds]) -> Iterator[Sequence[BinBounds]]:
    chunk_ids = np.cumsum([len(feature.minima) for feature in bounds]) // _CHUNK_BIN_COUNT
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(chunk_ids)) + 1), len(bounds)]):
        yield bounds[start:stop]


def compute_edges(bounds: Sequence[BinBounds]) -> list[np.ndarray]:
    """Return the lower edge of each bin of each feature. The first is the feature's minimum, and the others are thresholds."""
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        return [edges for chunk in _split_into_chunks(bounds) for edges in _compute_chunk_edges(chunk)]
