"""Partial dependence: how predictions move when one feature is set to each value of a grid."""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jboost.data.columns import Categories, Column, Level, from_array, normalize_category
from jboost.data.encoding import convert_to_categories, encode_column, find_column_type
from jboost.data.schema import Schema
from jboost.data.table import Features, Table
from jboost.data.value_types import TEMPORAL_DTYPES
from jboost.support import suggest

if TYPE_CHECKING:
    from jboost.model.model import Model

_GRID_POINTS = 40
_TAIL = 0.01  # the share of rows that a grid leaves out at each end, so that outliers do not stretch it


@dataclasses.dataclass(frozen=True, eq=False)
class Dependence:
    """What `Model.partial_dependence` found. If the link gives a dict or a tuple, so do `average` and `individual`.

    Attributes:
        feature: The feature's name, or its position if it has none.
        grid: Numbers, `datetime64` or `timedelta64` values, or categories as objects. NaN, NaT and None stand for a gap.
        average: The mean prediction, as `(points, *outputs)`: the partial dependence.
        individual: Each row's prediction, as `(rows, points, *outputs)`: the ICE curves.
    """

    feature: str | int
    grid: np.ndarray
    average: Any
    individual: Any


def _find_feature(feature: Any, names: tuple[str, ...] | None, n_features: int) -> int:
    if isinstance(feature, str):
        if names is None:
            raise ValueError(f"feature is {feature!r}, but the columns have no names. Pass a position.")
        if feature not in names:
            raise ValueError(f"The model has no feature named {feature!r}.{suggest(feature, names)} Pass a name or a position.")
        return names.index(feature)
    if not isinstance(feature, int | np.integer) or not -n_features <= feature < n_features:
        raise ValueError(f"feature is {feature!r}. Pass one name, or one position from 0 to {n_features - 1}.")
    return int(feature) % n_features


def _column(features: Features, feature: int) -> np.ndarray:
    """Numbers, or the codes of categories, with NaN for a gap."""
    if features.sparse is not None:
        return features.schema.with_gaps(features.sparse[:, [feature]].toarray()[:, 0].astype(features.float_dtype))
    if features.schema.levels[feature] is None:
        return features.numbers(feature)
    codes = features.columns[feature]
    return np.where(codes < 0, np.nan, codes).astype(np.float32)


def _find_time_dtype(table: Table, position: int) -> str | None:
    """The column tells, since a model need not have a record of its types."""
    column = None if table.is_numeric else table.column(position)
    return TEMPORAL_DTYPES.get(find_column_type(column)) if column is not None else None


def _default_points(column: np.ndarray, levels: tuple[Level, ...] | None, count: int) -> np.ndarray:
    if count < 1:
        raise ValueError(f"grid is {count}. Pass a count from 1, or a list of values.")
    known = column[np.isfinite(column)]
    if levels is not None:
        points = np.sort(np.argsort(-np.bincount(known.astype(int), minlength=len(levels)), kind="stable")[:count])
    elif len(points := np.unique(known)) > count:
        points = np.unique(np.quantile(known, np.linspace(_TAIL, 1 - _TAIL, count), method="nearest"))
    points = points if len(points) else np.unique(column[np.isinf(column)])
    return np.append(points, [np.nan] if np.isnan(column).any() else []).astype(column.dtype)


def _encode_grid_categories(values: Column, schema: Schema, feature: int) -> np.ndarray:
    if isinstance(values, Categories) and schema.get_type(feature) in TEMPORAL_DTYPES:
        schema = dataclasses.replace(schema, types=None)  # the default grid names these categories by their strings
    codes = encode_column(values, schema, feature)
    categories = convert_to_categories(values, schema.get_type(feature) is not None)
    if len(unseen := categories.codes[(codes < 0) & (categories.codes >= 0)]):
        level = normalize_category(categories.levels[unseen[0]])
        hint = suggest(str(level), map(str, schema.levels[feature] or ()))
        raise ValueError(f"grid holds {level!r}, a category that the model has not seen.{hint} For a gap, pass None.")
    return np.where(codes < 0, np.nan, codes).astype(np.float32)


def _given_points(grid: Any, schema: Schema, feature: int, time_dtype: str | None) -> np.ndarray:
    values = np.array(grid, object) if isinstance(grid, list | tuple) else np.asarray(grid)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"grid has shape {values.shape}. Pass a list of one or more values, or their count.")
    read = from_array(values, "grid")
    if schema.levels[feature] is not None:
        return _encode_grid_categories(read, schema, feature)
    if isinstance(read, Categories) and not read.is_numeric:
        if time_dtype != "datetime64[us]":
            raise TypeError(f"grid holds text, such as {read.levels[0]!r}, but the feature is numeric. Pass numbers.")
        read = from_array(np.array([*read.levels, None], time_dtype)[read.codes], "grid")
    # The default grid of a zoned column is naive and in UTC, so only the kind of value must agree.
    grid_dtype = TEMPORAL_DTYPES.get(find_column_type(read), time_dtype if find_column_type(read) is None else None)
    untyped = dataclasses.replace(schema, types=None)
    return encode_column(read, untyped if grid_dtype == time_dtype else schema, feature).astype(np.float64)


def _variants(features: Features, feature: int, points: np.ndarray) -> Iterator[Any]:
    """The rows as one matrix of numbers and codes, with the feature at each point in turn."""
    dtype, n_features = np.result_type(features.float_dtype, points), len(features.schema.levels)
    if (sparse := features.sparse) is not None:
        others = type(sparse)((features.entry_values(sparse)[:-1], sparse.indices[: sparse.nnz], sparse.indptr), sparse.shape)
        others.data[others.indices == feature] = 0
        where = np.full(features.n_rows, feature), np.arange(features.n_rows + 1)
        yield from (others + type(sparse)((np.full(features.n_rows, point, dtype), *where), sparse.shape) for point in points)
        return
    matrix = np.stack([_column(features, other) for other in range(n_features)], axis=1, dtype=dtype)
    for point in points:
        matrix[:, feature] = point
        yield matrix


def _reading_codes(model: "Model") -> "Model":
    """The model with each category named by its code and with no types, so that a frame is converted once, not at each point."""
    schema = model.blueprint.schema
    levels = tuple(None if own is None else tuple(range(len(own))) for own in schema.levels)
    return dataclasses.replace(
        model, blueprint=dataclasses.replace(model.blueprint, schema=dataclasses.replace(schema, levels=levels, types=None))
    )


def partial_dependence(model: "Model", X: Any, feature: Any, grid: Any, offset: Any) -> Dependence:
    schema, table = model.blueprint.schema, Table.of(X)
    if table.n_rows == 0:
        raise ValueError("X has no rows. Pass the rows to average over, such as a sample of the training data.")
    features, names = table.read_as(schema).on_host(), schema.names or table.names
    feature = _find_feature(feature, names, model.n_features)
    column, levels = _column(features, feature), schema.levels[feature]
    position = schema.positions_in(table.names, table.width)[feature]
    time_dtype = _find_time_dtype(table, position) if levels is None else None
    if grid is None or isinstance(grid, int | np.integer):
        points = _default_points(column, levels, _GRID_POINTS if grid is None else int(grid))
    else:
        points = _given_points(grid, schema, feature, time_dtype)

    coded = _reading_codes(model)
    by_point = [coded.predict(rows, offset=offset) for rows in _variants(features, feature, points)]
    individual = jax.tree.map(lambda *parts: np.stack(parts, axis=1), *by_point)
    if levels is not None:
        points = np.array([None if np.isnan(code) else levels[int(code)] for code in points], object)
    return Dependence(
        feature if names is None else names[feature],
        points if time_dtype is None else points.astype(time_dtype),
        jax.tree.map(lambda curves: curves.mean(axis=0, dtype=np.float64), individual),
        individual,
    )
