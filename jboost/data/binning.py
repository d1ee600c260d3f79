"""From columns to the store of bins that trees are grown on."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, UInt32

from jboost.data.cuts import (
    Cuts,
    bins_for_values,
    estimate_bin_bounds,
    find_bin_bounds,
    make_cuts,
    sample_rows,
    sorted_without_nan,
)
from jboost.data.dense_bins import bin_dense_features
from jboost.data.sparse import sparse_bins, weighted_columns
from jboost.data.table import Features
from jboost.data.thresholds import BinBounds
from jboost.kernels.backend import Backend
from jboost.kernels.blocks import keep_on_host
from jboost.kernels.bundles import plan_bundles
from jboost.kernels.cells import lay_out_cells
from jboost.kernels.keys import ABOVE_INFINITY, host_keys
from jboost.kernels.layout import BinStore
from jboost.support import AnyArray, in_threads, pytree, round_up

MAX_CELLS = 1 << 25
_ROWS_WORTH_THREADS = 20_000
# A soft split is centred on its threshold, but for a margin that sends a value equal to it right as the temperature tends to 0.
_TIE_MARGIN = 2.0**-16


@pytree
class Binned:
    """A value has a code below `bin` exactly when its key is below `edges[feature, bin]`."""

    store: BinStore
    edges: UInt32[AnyArray, "features edges 2"]  # the lower edge of each bin
    scales: Float32[AnyArray, "features 2"]  # see `scale_of`
    minima: UInt32[AnyArray, "features edges 2"]  # the smallest value of each bin


def _find_dense_bounds(features: Features, weights: np.ndarray | None, n_bins: np.ndarray, threads: int) -> list[BinBounds]:
    rows = None if weights is not None else sample_rows(features.n_rows, int(n_bins.max()))
    sample = None if rows is None else features.take(rows, threads)

    def find_bounds(feature: int) -> BinBounds:
        if features.schema.levels[feature] is not None:
            return BinBounds(np.zeros(0), np.zeros(0))
        bounds = None if sample is None else estimate_bin_bounds(sample.numbers(feature), n_bins[feature])
        return find_bin_bounds(features.numbers(feature), weights, n_bins[feature]) if bounds is None else bounds

    return in_threads(find_bounds, range(len(n_bins)), threads if features.n_rows >= _ROWS_WORTH_THREADS else 1)


def _find_sparse_bounds(features: Features, weights: np.ndarray | None, n_bins: np.ndarray) -> list[BinBounds]:
    """The bounds that the dense columns would get."""
    columns = features.sparse_columns
    bounds = []
    for (values, own), limit in zip(weighted_columns(columns, features.entry_values(columns), weights), n_bins, strict=True):
        ordered = sorted_without_nan(values[own > 0])  # most sparse columns have a bin for each value
        starts = np.concatenate([ordered[:1] == ordered[:1], ordered[1:] != ordered[:-1]]).nonzero()[0]
        bounds.append(
            BinBounds(ordered[starts], ordered[starts - 1]) if len(starts) <= limit else find_bin_bounds(values, own, limit)
        )
    return bounds


def find_cuts(features: Features, weights: np.ndarray | None, max_bin: int, threads: int) -> Cuts:
    weights, has_missing = None if weights is None or weights.min() == weights.max() else weights, features.has_missing(threads)
    n_bins = bins_for_values(max_bin, has_missing)
    if features.sparse is None:
        bounds = _find_dense_bounds(features, weights, n_bins, threads)
    else:
        bounds = _find_sparse_bounds(features, weights, n_bins)
    return make_cuts(features.schema, bounds, has_missing, max_bin)


def _stack_keys(values_by_feature: list[np.ndarray], capacity: int) -> np.ndarray:
    # As uint64, since NumPy is slow to copy pairs of words.
    keys = np.full((len(values_by_feature), capacity), ABOVE_INFINITY.view(np.uint64)[0])
    lengths = np.array([len(values) for values in values_by_feature])
    keys[np.arange(capacity) < lengths[:, None]] = host_keys(np.concatenate(values_by_feature)).view(np.uint64)[:, 0]
    return keys[..., None].view(np.uint32)


def scale_of(edges: np.ndarray) -> tuple[float, float]:
    """Return the interquartile range of `edges` and their least distance, which limits how far a soft split is shifted."""
    edges = edges[np.abs(edges) < 1e30].astype(np.float64)
    if len(edges) < 2:
        return 1, 1
    return edges[len(edges) * 3 // 4] - edges[(len(edges) - 1) // 4], (edges[1:] - edges[:-1]).min()


def bin_features(features: Features, cuts: Cuts, n_rows: int, backend: Backend, folder: Any = None) -> tuple[Binned, Any]:
    """Bins padded to `n_rows`, in files if there is a `folder`; and what must be kept alive with them."""
    found = cuts.edges
    has_missing = cuts.has_missing
    is_categorical = features.schema.is_categorical
    strips = None
    columns = None if features.sparse is None else features.sparse_columns
    n_values = np.array(
        [max(len(own), 1) if levels is None else len(levels) for own, levels in zip(found, features.schema.levels, strict=True)]
    )
    if n_values.sum() > MAX_CELLS:
        raise ValueError(
            f"X needs {n_values.sum():,} bins in all; the limit is {MAX_CELLS:,}. Lower max_bin, with tree_method='hist'."
        )
    longest = int((n_values + has_missing)[~is_categorical].max(initial=1))
    capacity = round_up(max(longest, 256 if columns is None else 1)) + 1
    edges = _stack_keys(found, capacity)

    layout = lay_out_cells(n_values, has_missing, is_categorical)
    if columns is None:
        bundles = plan_bundles(n_values + has_missing, n_rows) if backend.family == "cpu" else None
        by_column, strips = bin_dense_features(features, edges, layout, bundles, n_rows, backend, folder)
        is_streamed = folder is not None and backend.is_accelerator  # a CPU reads the files in place
        store = (
            BinStore(None, None, layout, on_host=keep_on_host(strips))
            if is_streamed
            else BinStore(by_column, strips, layout, bundles=bundles)
        )
    else:
        store = BinStore(
            None, None, layout, sparse_bins(columns, features.entry_values(columns), found, np.asarray(layout.offsets), n_rows)
        )
    scales = np.array(list(map(scale_of, cuts.minima)), np.float32) * np.array([1, _TIE_MARGIN], np.float32)
    return jax.device_put(Binned(store, edges, scales, _stack_keys(cuts.minima, capacity))), store.on_host and strips
