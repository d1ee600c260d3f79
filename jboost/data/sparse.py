"""SciPy's sparse matrices, in time and memory that follow their entries."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jboost.kernels.keys import float_bits
from jboost.kernels.layout import SparseBins, SparseKeys
from jboost.kernels.sizes import SEARCH_LANES
from jboost.support import round_up

DENSE_ENOUGH = 1 / 8  # from this share of entries on, the dense kernels are faster and need no more memory


def read_sparse(X: Any) -> Any:
    """A CSR matrix with sorted entries and none twice."""
    if X.ndim != 2 or X.dtype.kind not in "biuf":
        raise TypeError(f"X is a sparse array of shape {X.shape} and dtype {X.dtype}. Pass a matrix of real numbers.")
    matrix = X.tocsr()
    matrix.check_format(full_check=True)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def sparse_bits(rows: Any, values: np.ndarray, padded_rows: int) -> SparseKeys:
    """`values` are those of the entries of `rows`, then that of an absent entry."""
    spare = round_up(max(len(values), 1024)) - len(values)
    row_starts = np.pad(rows.indptr, (0, padded_rows - rows.shape[0]), mode="edge").astype(np.int32)
    features = np.pad(rows.indices[: rows.nnz], (0, spare + 1)).astype(np.int32)
    return SparseKeys(float_bits(np.pad(values, (0, spare), mode="edge")), features, row_starts, rows.shape[1])


def weighted_columns(columns: Any, values: np.ndarray, weights: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each column's values and their weights, the absent ones as one. `columns` is CSC, and `values` are as in `sparse_bits`."""
    weights = np.ones(columns.shape[0]) if weights is None else np.asarray(weights, np.float64)
    total, n_counted = weights.sum(), np.count_nonzero(weights)
    for start, stop in itertools.pairwise(columns.indptr.tolist()):
        own = weights[columns.indices[start:stop]]
        absent_weight = max(total - own.sum(), 1e-300) if np.count_nonzero(own) < n_counted else 0
        yield np.concatenate([values[start:stop], values[-1:]]), np.concatenate([own, [absent_weight]])


def sparse_bins(columns: Any, values: np.ndarray, edges: list[np.ndarray], offsets: np.ndarray, padded_rows: int) -> SparseBins:
    cells, absent_codes = np.empty(columns.nnz, np.int32), np.empty(len(edges), np.int32)
    for feature, (start, stop, own) in enumerate(zip(columns.indptr[:-1], columns.indptr[1:], edges, strict=True)):
        listed = np.append(values[start:stop], values[-1])
        codes = np.where(np.isnan(listed), offsets[feature + 1] - offsets[feature] - 1, np.searchsorted(own[1:], listed, "right"))
        cells[start:stop], absent_codes[feature] = offsets[feature] + codes[:-1], codes[-1]
    rows = type(columns)((cells, columns.indices, columns.indptr), columns.shape).tocsr()
    row_starts = np.pad(rows.indptr, (0, padded_rows - rows.shape[0]), mode="edge").astype(np.int32)
    size = round_up(max(rows.nnz + SEARCH_LANES, 1024), steps=8)
    codes = cells - np.repeat(offsets[:-1], np.diff(columns.indptr))
    cells, column_rows, codes = (
        np.pad(own, (0, size - len(own))).astype(np.int32, copy=False) for own in (rows.data, columns.indices, codes)
    )
    return SparseBins(cells, row_starts, absent_codes, columns.indptr.astype(np.int32), column_rows, codes)
