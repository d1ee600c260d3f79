"""Reading and checking what belongs to a row besides its features: labels, weights, offsets and extras."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jboost.data.columns import Categories, Column, Temporal, from_array, from_series, normalize_category
from jboost.support import is_traced

OffsetOutput = int | Literal["all"] | None  # the output that an offset vector is added to; None where that is ambiguous


def _numbers(column: Column, name: str) -> np.ndarray:
    if not isinstance(column, Categories):
        return column.microseconds if isinstance(column, Temporal) else column
    levels = list(map(normalize_category, column.levels))
    if text := [level for level in levels if isinstance(level, str)]:
        raise TypeError(f"{name} holds text, such as {text[0]!r}. Encode it as numbers; classes are 0, 1, 2 and so on.")
    values = np.array(levels if (column.codes >= 0).all() else [*levels, np.nan])
    return (values.astype(np.float64) if values.dtype == object else values)[column.codes]


def _to_numpy(values: Any, name: str) -> np.ndarray:
    native = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(native, nw.Series):
        return _numbers(from_series(native, name), name)
    if isinstance(native, nw.DataFrame):
        return np.stack([_numbers(from_series(series, name), name) for series in native.iter_columns()], axis=1)
    array = values if np.ma.is_masked(values) else np.asarray(values)
    return _numbers(from_array(array.ravel(), name), name).reshape(array.shape)


def read_array(values: Any, name: str, n_rows: int) -> Any:
    """An array with a row for each row of X. A single column becomes a vector."""
    array = values if is_traced(values) else _to_numpy(values, name)
    if array.shape[:1] != (n_rows,):
        count = f"{len(array):,} rows" if array.ndim else "no rows"
        raise ValueError(f"{name} has {count}, but X has {n_rows:,}. Give it one entry for each row of X.")
    return array[:, 0] if array.shape[1:] == (1,) else array


def read_tree(values: Any, name: str, n_rows: int) -> Any:
    """Like `read_array`, for an array or for a dict or tuple of them. A list is an array."""

    def is_array(node: Any) -> bool:
        return not isinstance(node, Mapping) and (
            isinstance(node, list) or (isinstance(node, tuple) and all(map(np.isscalar, node)))
        )

    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: read_array(leaf, name + jax.tree_util.keystr(path), n_rows), values, is_leaf=is_array
    )


def refuse_rows(is_bad: np.ndarray, values: np.ndarray, name: str, advice: str) -> None:
    """Raise an error that names the first bad row, if there is one."""
    rows = np.flatnonzero(is_bad.any(axis=tuple(range(1, is_bad.ndim))))
    if len(rows):
        others = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
        value = str(values[rows[0]].tolist()).replace("nan", "NaN")
        raise ValueError(f"{name} is {value} at row {rows[0]}{others}. {advice}")


def read_weights(values: Any, n_rows: int) -> Any:
    weights = read_array(values, "sample_weight", n_rows)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight has shape {weights.shape}. Give one number for each row.")
    if not is_traced(weights):
        refuse_rows(~np.isfinite(weights), weights, "sample_weight", "Weights must be finite; use 0 to leave a row out.")
        refuse_rows(weights < 0, weights, "sample_weight", "Weights cannot be negative; use 0 to leave a row out.")
    return weights


@dataclasses.dataclass(frozen=True)
class Groups:
    """Groups decide the shapes that a loss sees, so they are part of a `Dataset`'s structure, and hashable."""

    packed: bytes = dataclasses.field(repr=False)
    ids: np.ndarray = dataclasses.field(repr=False, compare=False)  # of each group

    @property
    def numbers(self) -> np.ndarray:
        return np.frombuffer(self.packed, np.int32)


def _convert_group_ids(values: list[Any]) -> np.ndarray:
    """Return an array of one plain dtype that keeps all distinct `values` apart; strings, if no numeric dtype does."""
    levels = list(map(normalize_category, values))
    ids = np.array(levels)
    return ids if ids.dtype != object and ids.tolist() == levels else np.array(list(map(str, levels)))


def concatenate_group_ids(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, which would convert a mix of int64, uint64 and floats to float64."""
    parts = [part for part in parts if len(part)] or parts
    if len({part.dtype.kind for part in parts}) == 1:
        return np.concatenate(parts)
    return _convert_group_ids([value for part in parts for value in part.tolist()])


def read_groups(values: Any, n_rows: int) -> Groups:
    native = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(native, nw.DataFrame) and native.shape[1] == 1:
        native = native[:, 0]
    if isinstance(native, nw.Series):
        ids = from_series(native, "group")
    else:
        array = values if np.ma.is_masked(values) else np.asarray(values)
        if isinstance(values, list | tuple) and array.dtype.kind == "f":  # it may have rounded large integers
            array = np.array(values, object)
        ids = from_array(array.ravel(), "group")
    names = None
    if isinstance(ids, Categories):
        names, ranks = np.unique(_convert_group_ids(ids.levels), return_inverse=True)
        ids = np.append(ranks, np.nan)[ids.codes]
    elif isinstance(ids, Temporal):
        ids = ids.microseconds
    if len(ids) != n_rows:
        raise ValueError(
            f"group has {len(ids):,} entries, but X has {n_rows:,} rows. Give an id for each row; "
            "from the sizes of groups, that is np.repeat(np.arange(len(sizes)), sizes)."
        )
    refuse_rows(np.isnan(ids), ids, "group", "Give every row a group.")
    distinct, numbers = np.unique(ids, return_inverse=True)
    return Groups(numbers.astype(np.int32).tobytes(), distinct if names is None else names[distinct.astype(int)])


def read_offset(values: Any, n_rows: int) -> Any:
    """One number stands for the same offset in every row."""
    if np.ndim(values) == 0:
        values = jax.numpy.broadcast_to(values, n_rows) if is_traced(values) else np.broadcast_to(values, n_rows)
    offset = read_array(values, "offset", n_rows)
    if offset.ndim > 2:
        raise ValueError(f"offset has shape {offset.shape}. Give it the shape of the raw scores.")
    return offset


def offset_for_outputs(offset: Any, n_outputs: int, offset_output: OffsetOutput = "all") -> Any:
    """An offset that broadcasts against scores of shape `(rows, n_outputs)`. A vector is added to `offset_output`."""
    if offset.ndim == 2 and offset.shape[1] != n_outputs:
        raise ValueError(
            f"offset has {offset.shape[1]} columns, but there are {n_outputs} outputs. Give it the shape of the raw scores."
        )
    if offset.ndim == 2:
        return offset
    column = offset.reshape(len(offset), 1)
    if n_outputs == 1 or offset_output == "all" or not (is_traced(offset) or offset.any()):
        return column
    if offset_output is None:
        raise ValueError(
            f"offset has one value for each row, but the loss has {n_outputs} outputs and does not say which it is added to. "
            f"Pass an offset of shape (rows, outputs), here ({len(offset)}, {n_outputs}), with 0 in the columns that have none."
        )
    return (jax.numpy if is_traced(offset) else np).where(np.arange(n_outputs)[None] == offset_output, column, 0)
