"""What is particular to pandas and Arrow: row indexes, blocks of columns, and Arrow's alternative layouts."""

from collections.abc import Sequence
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series


def get_row_index(values: Any) -> Any:
    """Return the index of a pandas object or of the `Table` of one, and None for any other value."""
    if is_pandas_like_dataframe(values) or is_pandas_like_series(values):
        return values.index
    return getattr(values, "row_index", None)


def is_reordered(index: Any, other: Any) -> bool:
    """Whether two pandas indexes have the same labels in different orders."""
    if len(index) != len(other) or index.nlevels != other.nlevels or index.equals(other):
        return False
    return bool(index.isin(other).all() and other.isin(index).all())


def check_index_alignment(**arguments: Any) -> None:
    """Raise an error if two arguments, or leaves of them, are pandas objects with the same index labels in different orders."""
    indexes = [
        (name + jax.tree_util.keystr(path), index)
        for name, value in arguments.items()
        for path, leaf in jax.tree_util.tree_leaves_with_path(value, is_leaf=lambda node: isinstance(node, list))
        if (index := get_row_index(leaf)) is not None
    ]
    for name, index in indexes[1:]:
        first_name, first_index = indexes[0]
        if is_reordered(index, first_index):
            raise ValueError(
                f"{name} has the same index labels as {first_name}, in another order. To align the rows by label, pass "
                f"{name}.loc[{first_name}.index]. To match them by position, pass {name}.to_numpy()."
            )


def read_numeric_blocks(frame: Any, indices: Sequence[int]) -> dict[int, np.ndarray]:
    """Copy the plain numeric columns among `indices` of a pandas DataFrame, with one call for each dtype."""
    dtypes = frame.dtypes.tolist()
    indices_by_dtype: dict[np.dtype, list[int]] = {}
    for index in indices:
        if isinstance(dtypes[index], np.dtype) and dtypes[index].kind in "biuf":
            indices_by_dtype.setdefault(dtypes[index], []).append(index)
    columns: dict[int, np.ndarray] = {}
    for group in indices_by_dtype.values():
        columns.update(zip(group, frame.iloc[:, group].to_numpy().T, strict=True))
    return columns


def _convert_arrow_layout(array: Any) -> Any:
    """Replace views and run-end encoding, for which Arrow lacks kernels, with the plain layout."""
    import pyarrow as pa
    import pyarrow.compute

    plain_types = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    if pa.types.is_run_end_encoded(array.type):
        array = pyarrow.compute.run_end_decode(array)
    if pa.types.is_dictionary(array.type) and (plain_type := plain_types.get(str(array.type.value_type))):
        return array.cast(pa.dictionary(array.type.index_type, plain_type))
    plain_type = plain_types.get(str(array.type))
    return array if plain_type is None else array.cast(plain_type)


def convert_arrow_series(series: Any) -> Any:
    """Return a Narwhals series of Arrow data, also that in pandas' `ArrowDtype`, as plain Arrow. Others are left as they are."""
    native = series.to_native()
    if series.implementation.is_pandas() and hasattr(native.dtype, "pyarrow_dtype"):
        native = native.array.__arrow_array__()
    elif not series.implementation.is_pyarrow():
        return series
    return nw.from_native(_convert_arrow_layout(native), series_only=True)


def take_rows(frame: Any, rows: np.ndarray | slice) -> Any:
    """Select rows of a Narwhals DataFrame, and return the native result."""
    if frame.implementation.is_pyarrow() and not isinstance(rows, slice):
        table = frame.to_native()
        return table.from_arrays(list(map(_convert_arrow_layout, table.columns)), table.column_names).take(rows)
    return frame[rows].to_native()
