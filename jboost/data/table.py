"""Features of any origin as columns, and the schema that lines new data up with the training data."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import lax

from jboost.data.columns import Column, exceeds_float64, from_array, from_series
from jboost.data.encoding import encode_column, find_column_type, learn_categories, warn_of_unmatched_columns
from jboost.data.frames import get_row_index, is_reordered, read_numeric_blocks, take_rows
from jboost.data.schema import Schema, label_column
from jboost.data.sparse import DENSE_ENOUGH, read_sparse, sparse_bits
from jboost.kernels.keys import float_bits
from jboost.support import aligned_zeros, in_threads, round_up

_BLOCK_VALUES = 1 << 20
_TRANSPOSE_BLOCK_VALUES = 1 << 17  # fits the cache
_MIN_VALUES_FOR_THREADS = 1 << 22
_MAX_ROWS_FOR_BLOCK_COPY = 1024  # up to here, copying a pandas column costs less than selecting it


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            f"X has shape {shape}, but it needs rows and at least one column. "
            "Use X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row."
        )
    return shape


def array_bits(X: jax.Array, schema: Schema) -> jax.Array:
    """Like `Features.bits`, for an array that stays on its device."""
    schema.positions_in(None, _matrix_shape(X.shape)[1])
    schema.check_numeric_input("a JAX array")
    X = lax.stop_gradient(X)
    if np.can_cast(X.dtype, np.float32):
        return lax.bitcast_convert_type(schema.with_gaps(X.astype(np.float32)), np.uint32)[..., None]
    with jax.enable_x64(True):
        return lax.bitcast_convert_type(schema.with_gaps(X.astype(np.float64)), np.uint32)


class Table:
    """A frame or a matrix. A column is converted only when it is asked for."""

    row_index: Any = None  # of a pandas DataFrame
    is_subset = False  # rows that `take` selected may well have only categories that the other rows lack

    @classmethod
    def of(cls, X: Any) -> "Table":
        return X if isinstance(X, Table) else cls(X)

    def __init__(self, X: Any) -> None:
        self.source = X
        self.entries = read_sparse(X) if hasattr(X, "tocsr") else None
        if self.entries is not None:
            X = self.entries.toarray() if self.entries.nnz >= DENSE_ENOUGH * X.shape[0] * X.shape[1] else self.entries
        frame = X if type(X) is np.ndarray else nw.from_native(X, pass_through=True)
        self._frame: Any = None
        self.matrix: Any = None
        self.sparse: Any = None
        self.names: tuple[str, ...] | None = None
        shape: tuple[int, ...]
        if isinstance(frame, nw.DataFrame):
            self._frame = frame
            self._column_labels = frame.columns
            self.names = tuple(map(str, self._column_labels))
            self.row_index = get_row_index(X)
            shape = frame.shape
            if len(set(self.names)) < len(self.names):
                raise ValueError("X has two columns whose names read the same. Rename one.")
        elif isinstance(frame, nw.LazyFrame):
            raise TypeError("X is a lazy frame. Collect it first.")
        elif hasattr(X, "tocsr"):
            self.sparse, shape = X, X.shape
        elif isinstance(X, jax.Array):
            self.matrix, shape = X, X.shape
        else:
            # As objects, the numbers in a list of rows are not turned into text by a string beside them.
            self.matrix = np.array(X, dtype=object) if isinstance(X, list | tuple) else X if np.ma.is_masked(X) else np.asarray(X)
            shape = self.matrix.shape
        self.n_rows, self.width = self.shape = _matrix_shape(shape)

    def column(self, position: int) -> Column:
        if self._frame is not None:
            name = self._column_labels[position]
            return from_series(self._frame.get_column(name), label_column(name))
        if self.entries is not None:
            raise TypeError("X is sparse, but the model has categorical features. Pass a frame.")
        return from_array(self.matrix[:, position], label_column(position))

    def has_same_layout(self) -> bool:
        """Whether a DataFrame still has the columns and the order of rows that it had when this table was made."""
        if self._frame is None:
            return True
        if self._frame.shape != self.shape or self._frame.columns != self._column_labels:
            return False
        return self.row_index is None or not is_reordered(self.row_index, get_row_index(self.source))

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        is_small_pandas = self.row_index is not None and self.n_rows <= _MAX_ROWS_FOR_BLOCK_COPY
        copied = read_numeric_blocks(self._frame.to_native(), indices) if is_small_pandas else {}
        return [copied[index] if index in copied else self.column(index) for index in indices]

    def take(self, rows: np.ndarray | slice) -> "Table":
        if self._frame is None:
            part = Table((self.matrix if self.entries is None else self.entries)[rows])
        else:
            part = Table(take_rows(self._frame, rows))
        part.is_subset = True
        return part if self.sparse is None else part.as_sparse()

    def as_sparse(self) -> "Table":
        """However many entries it has, so that all parts of a matrix are of one kind."""
        import scipy.sparse

        sparse = copy.copy(self)
        sparse.matrix, sparse.sparse = None, scipy.sparse.csr_array(self.matrix) if self.sparse is None else self.sparse
        return sparse

    def read_as(self, schema: Schema) -> "Features":
        """Read new data the way that the training data was read."""
        positions = schema.positions_in(self.names, self.width)
        if self.entries is not None:
            schema.check_numeric_input("a sparse matrix")
        if self.entries is not None and schema.absent == "missing" and not schema.is_categorical.any():
            return Features(schema, self.n_rows, [], None, self.entries)
        if self.is_numeric and schema.is_numeric:
            return Features(schema, self.n_rows, [], self.matrix, self.sparse)
        columns = self.read_columns(positions)
        features = _encode_columns(columns, schema, self.n_rows)
        if not self.is_subset:
            warn_of_unmatched_columns(columns, features.columns, schema)
        return features

    @property
    def is_numeric(self) -> bool:
        """Whether it is one array of numbers, which needs no reading by column."""
        return (
            self.sparse is not None
            or isinstance(self.matrix, jax.Array)
            or (type(self.matrix) is np.ndarray and self.matrix.dtype.kind in "biuf")
        )


@dataclasses.dataclass(frozen=True)
class Features:
    """A table in a schema's terms: numbers, or category codes with -1 for missing and unseen levels."""

    schema: Schema
    n_rows: int
    columns: list[np.ndarray]  # empty where the values lie in one of the next two
    matrix: Any = None  # of NumPy or of JAX
    sparse: Any = None
    is_wide: bool = False

    def widened(self) -> "Features":
        return dataclasses.replace(self, is_wide=True)

    @functools.cached_property
    def float_dtype(self) -> type:
        """The narrower float that holds every value."""
        if self.is_wide:
            return np.float64
        if not self.columns:
            return _float_for((self.sparse if self.matrix is None else self.matrix).dtype)
        numeric = {
            _float_for(column.dtype) for column, levels in zip(self.columns, self.schema.levels, strict=True) if levels is None
        }
        return np.float64 if np.float64 in numeric else np.float32

    @functools.cached_property
    def sparse_columns(self) -> Any:
        return self.sparse.tocsc()

    def on_host(self) -> "Features":
        if not isinstance(self.matrix, jax.Array):
            return self
        matrix = np.asarray(self.matrix)
        return dataclasses.replace(self, matrix=matrix if matrix.dtype.kind in "biuf" else matrix.astype(np.float32))

    def take(self, rows: np.ndarray, thread_count: int = 1) -> "Features":
        """Copy some rows to the host. Those of a NumPy matrix become column-major, since they are read by column."""
        if self.columns:
            return Features(self.schema, len(rows), in_threads(lambda column: column[rows], self.columns, thread_count))
        if isinstance(self.matrix, jax.Array):
            return Features(self.schema, len(rows), [], self.matrix[rows]).on_host()
        matrix = np.empty((len(rows), self.matrix.shape[1]), self.matrix.dtype, order="F")

        def copy_block(block: slice) -> None:
            matrix[block] = self.matrix[rows[block]]

        in_threads(copy_block, _split_rows(matrix.shape, _TRANSPOSE_BLOCK_VALUES), thread_count)
        return Features(self.schema, len(rows), [], matrix)

    def numbers(self, feature: int) -> np.ndarray:
        column = self.columns[feature] if self.columns else self.matrix[:, feature]
        return self.schema.with_gaps(np.ascontiguousarray(column, _float_for(column.dtype)))

    def entry_values(self, sparse: Any) -> np.ndarray:
        """Those of a sparse matrix's entries, and last that of an absent one."""
        return self.schema.with_gaps(
            np.append(sparse.data[: sparse.nnz], np.nan if self.schema.absent == "missing" else 0).astype(self.float_dtype)
        )

    def has_missing(self, thread_count: int = 1) -> np.ndarray:
        if not self.n_rows:
            return np.zeros(len(self.schema.levels), bool)
        if self.sparse is not None:
            is_gap, features = np.isnan(self.entry_values(self.sparse)), self.sparse.indices[: self.sparse.nnz]
            n_gaps, n_listed = (np.bincount(own, minlength=len(self.schema.levels)) for own in (features[is_gap[:-1]], features))
            return (n_gaps > 0) | (is_gap[-1] & (n_listed < self.n_rows))
        if self.n_rows * len(self.schema.levels) < _MIN_VALUES_FOR_THREADS:
            thread_count = 1

        def check_feature(feature: int) -> bool:
            is_numeric = self.schema.levels[feature] is None
            return np.isnan(self.numbers(feature).min()) if is_numeric else self.columns[feature].min() < 0

        def check_block(rows: slice) -> np.ndarray:
            # A pass over whole rows, since a column alone would read them all too.
            block = self.matrix[rows]
            return np.isnan(block.min(axis=0)) if np.isnan(block.min()) else np.zeros(block.shape[1], bool)

        if self.columns or self.schema.missing is not None:
            return np.array(in_threads(check_feature, range(len(self.schema.levels)), thread_count))
        if isinstance(self.matrix, jax.Array):
            return np.asarray(jnp.isnan(self.matrix).any(axis=0))
        return np.any(in_threads(check_block, _split_rows(self.matrix.shape, _BLOCK_VALUES), thread_count), axis=0)

    def bits(self, start: int, stop: int, padded_rows: int) -> Any:
        """Rows as the words of floats. A category's code takes the high word, which keeps it whole in a key."""
        if self.sparse is not None:
            return sparse_bits(rows := self.sparse[start:stop], self.entry_values(rows), padded_rows)
        if isinstance(self.matrix, jax.Array):
            return jnp.pad(array_bits(self.matrix[start:stop], self.schema), ((0, padded_rows - (stop - start)), (0, 0), (0, 0)))
        if self.matrix is not None and stop - start == padded_rows:
            return float_bits(self.schema.with_gaps(self.matrix[start:stop].astype(self.float_dtype, copy=False)))
        if self.matrix is not None:
            block: np.ndarray = np.zeros((padded_rows, len(self.schema.levels)), self.float_dtype)
            block[: stop - start] = self.matrix[start:stop]
            return float_bits(self.schema.with_gaps(block))
        # It lies by column, since writing one column of a row-major block passes over all of it.
        block = aligned_zeros((len(self.columns), padded_rows), self.float_dtype)
        for line, column, levels in zip(block[:, : stop - start], self.columns, self.schema.levels, strict=True):
            if levels is None:
                line[:] = self.schema.with_gaps(column[start:stop].astype(_float_for(column.dtype), copy=False))
            else:
                float_bits(line)[:, -1] = column[start:stop].astype(np.int32).view(np.uint32)  # -1 is a NaN
        return float_bits(block).swapaxes(0, 1)

    def blocks(self, is_large: bool = False) -> Iterator[tuple[int, int, Any]]:
        """The `bits` of all rows, in blocks of one size that is bounded and one of few."""
        width = len(self.schema.levels) if self.sparse is None else 1 + self.sparse.nnz // max(self.n_rows, 1)
        size = min(round_up(max(_BLOCK_VALUES // width, 256)), 1 << 15) * (4 if is_large else 1)
        while size >= 4 * max(self.n_rows, 8):
            size //= 4
        for start in range(0, max(self.n_rows, 1), size):
            stop = min(start + size, self.n_rows)
            yield start, stop, self.bits(start, stop, size)


def _split_rows(shape: tuple[int, ...], block_value_count: int) -> list[slice]:
    row_count = max(block_value_count // shape[1], 256)
    return [slice(start, start + row_count) for start in range(0, shape[0], row_count)]


def _float_for(dtype: Any) -> type:
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def learn_features(table: Table, counted: np.ndarray | None, missing: float | None) -> Features:
    """Read training data. Only `counted` rows, those of positive weight, bring categories."""
    schema = Schema(table.names, (None,) * table.width, missing, None if table.entries is None else "zero")
    if table.is_numeric and not (
        isinstance(table.matrix, np.ndarray) and exceeds_float64(table.matrix) and table.entries is None
    ):
        return table.read_as(dataclasses.replace(schema, types=("number" if table.n_rows else None,) * table.width))
    columns = table.read_columns(range(table.width))
    levels = tuple(learn_categories(column, counted, schema.label(feature)) for feature, column in enumerate(columns))
    return _encode_columns(
        columns, dataclasses.replace(schema, levels=levels, types=tuple(map(find_column_type, columns))), table.n_rows
    )


def _encode_columns(columns: list[Column], schema: Schema, n_rows: int) -> Features:
    return Features(schema, n_rows, [encode_column(column, schema, feature) for feature, column in enumerate(columns)])
