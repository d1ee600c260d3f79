"""Cut points at the weighted quantiles of one column."""

import zlib
from typing import NamedTuple

import numpy as np

from jboost.data.schema import Schema
from jboost.data.thresholds import BinBounds, compute_edges, find_resolution
from jboost.kernels.layout import MAX_CODES

_SAMPLE_PER_BIN = 512
_SLACK = 1 + 1e-9  # rounding in a sum of weights must not move a quantile that lies on a boundary


class Cuts(NamedTuple):
    """How features become bins. `Dataset.cuts` finds them, and `Dataset(cuts=)` applies them to other rows."""

    schema: Schema
    edges: list[np.ndarray]  # the lower edge of each bin of a numeric feature; all but the first are candidate thresholds
    has_missing: np.ndarray
    max_bin: int
    minima: list[np.ndarray]  # the smallest observed value at or above each quantile that an edge was placed for

    def checksum(self) -> int:
        return zlib.crc32(repr(self.schema).encode() + np.concatenate(self.edges, dtype=np.float64).tobytes())


def make_cuts(schema: Schema, bounds: list[BinBounds], has_missing: np.ndarray, max_bin: int) -> Cuts:
    return Cuts(schema, compute_edges(bounds), has_missing, max_bin, [feature.minima for feature in bounds])


def with_room_for_gaps(cuts: Cuts, has_missing: np.ndarray) -> Cuts:
    """Cuts may come from rows that had none."""
    return cuts._replace(has_missing=cuts.has_missing | has_missing)


def bins_for_values(max_bin: int, has_missing: np.ndarray) -> np.ndarray:
    """Missing values take the last code of a byte, rather than doubling the size of every code."""
    return max_bin - (has_missing & (max_bin in (256, MAX_CODES)))


def sample_rows(n_rows: int, n_bins: int) -> np.ndarray | None:
    """A row from each of many equal spans; or None if there are too few rows for sampling to save much."""
    size = max(_SAMPLE_PER_BIN * n_bins, 1 << 17)
    if n_rows <= 2 * size:
        return None
    return ((np.arange(size) + np.random.default_rng(0).random(size)) * (n_rows / size)).astype(int).clip(max=n_rows - 1)


def estimate_bin_bounds(sample: np.ndarray, n_bins: int) -> BinBounds | None:
    """None if the column has frequent values or few known ones. Then a sample could miss a rare value that deserves a bin."""
    ordered = sorted_without_nan(sample)
    if 4 * len(ordered) < len(sample):
        return None
    quantiles = ordered[np.arange(2 * n_bins) * len(ordered) // (2 * n_bins)]
    if not (quantiles[1:] > quantiles[:-1]).all():
        return None
    return BinBounds.from_sorted(ordered, quantiles[::2], find_resolution(ordered))


def sorted_without_nan(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered[: np.searchsorted(ordered, ordered.dtype.type(np.nan))]


def _sort_column(values: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sorted values and their cumulative weights, without NaN and rows of weight 0."""
    if weights is None:
        return sorted_without_nan(values), None
    is_active = (weights > 0) & (values == values)
    values = values[is_active]
    order = np.argsort(values)
    return values[order], np.cumsum(weights[is_active][order], dtype=np.float64)


def find_bin_bounds(values: np.ndarray, weights: np.ndarray | None, n_bins: int) -> BinBounds:
    """Like `bin_edges`, with the predecessor of each value."""
    ordered, running = _sort_column(values, weights)
    return BinBounds.from_sorted(ordered, _select_minima(ordered, running, n_bins))


def bin_edges(values: np.ndarray, weights: np.ndarray | None, n_bins: int) -> np.ndarray:
    """Ascending values, each the smallest of its bin. NaN and weight 0 count for nothing.

    The quantiles are exact, so the order of the rows does not matter, and weight 2 is a repeated row.
    """
    return _select_minima(*_sort_column(values, weights), n_bins)


def _select_minima(ordered: np.ndarray, running: np.ndarray | None, n_bins: int) -> np.ndarray:
    if len(ordered) == 0:
        return ordered

    n_bins = min(n_bins, len(ordered))
    fractions = np.arange(n_bins) / n_bins * _SLACK
    ranks = (
        (fractions * len(ordered)).astype(int) if running is None else np.searchsorted(running, fractions * running[-1], "right")
    )
    quantiles = ordered[ranks]
    if (quantiles[1:] > quantiles[:-1]).all():
        return quantiles

    ends = np.append(np.flatnonzero(ordered[1:] != ordered[:-1]), len(ordered) - 1)
    distinct = ordered[ends]
    if len(distinct) <= n_bins:
        return distinct
    masses = cap_at_one_bin(np.diff(ends + 1.0 if running is None else running[ends], prepend=0), n_bins)
    running = np.cumsum(masses)
    firsts = np.unique(np.searchsorted(running - masses / 2, fractions[1:] * running[-1]))
    return distinct[np.append(0, firsts[(firsts > 0) & (firsts < len(distinct))])]


def cap_at_one_bin(masses: np.ndarray, n_bins: int) -> np.ndarray:
    """A frequent value can fill only one bin, so the bins that it would span go to the other values."""
    if masses.max() * n_bins <= masses.sum():
        return masses
    heaviest = np.sort(masses)[::-1][:n_bins]
    others = masses.sum() - (np.cumsum(heaviest) - heaviest)
    caps = others / np.arange(n_bins, 0, -1)
    return np.minimum(masses, caps[np.argmax(heaviest <= caps * _SLACK)])
