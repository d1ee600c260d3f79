"""One column of any origin, as plain numbers, temporal values or coded categories."""

import decimal
import numbers
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from jboost.data.frames import convert_arrow_series
from jboost.data.value_types import (
    ValueType,
    convert_array_to_microseconds,
    convert_to_microseconds,
    format_microseconds,
    get_common_type,
    get_value_type,
)

Level = str | int | float | bool
MAX_EXACT_INTEGER = 2**53  # in float64


class Categories(NamedTuple):
    codes: np.ndarray  # indices into `levels`; -1 where missing
    levels: list[Any]  # as the source holds them
    is_numeric: bool = False  # not declared categorical, but integers that float64 would round


class Temporal(NamedTuple):
    microseconds: np.ndarray  # NaN where missing
    value_type: ValueType


Column = np.ndarray | Temporal | Categories  # an array has a real dtype, and NaN where missing


def as_level(value: Any) -> Level:
    """Convert a category as a schema that records no types does."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, Level) else str(value)


def normalize_category(value: Any) -> Level:
    """Return one JSON-safe representation for all values that are equal, whatever their class or unit."""
    if type(value) in (str, int, float):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    value_type = get_value_type(value)
    if value_type not in ("number", "string"):
        return format_microseconds(round(convert_to_microseconds(value)), value_type)
    if isinstance(value, decimal.Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    return float(value) if value_type == "number" and not isinstance(value, int | np.generic) else as_level(value)


def _is_missing(value: Any) -> bool:
    # NaN and NaT differ from themselves, and pandas' NA compares to NA.
    same = value == value
    return value is None or same is False or same is np.False_ or type(same).__name__ == "NAType"


def _as_number(value: Any, label: str) -> float:
    if type(value) in (float, int):
        return float(value)
    value_type = get_value_type(value)
    if value_type == "string":
        raise TypeError(f"{label} holds a {type(value).__name__}. Convert it to numbers, strings, categories or dates.")
    return float(value) if value_type == "number" else convert_to_microseconds(value)


def _factorize(values: list[Any], present: list[Any]) -> Categories:
    indices = {level: index for index, level in enumerate(dict.fromkeys(present))}
    return Categories(np.array([-1 if _is_missing(value) else indices[value] for value in values], np.int32), list(indices))


def _from_objects(values: list[Any], label: str) -> Column:
    present = [value for value in values if not _is_missing(value)]
    if any(isinstance(value, str | bytes) for value in present):
        _refuse_mixed(present, label)
        return _factorize(values, present)
    floats = np.array([np.nan if _is_missing(value) else _as_number(value, label) for value in values], np.float64)
    value_type = get_common_type(present) or "number"
    if value_type != "number":
        return Temporal(floats, value_type)
    if any(
        isinstance(values[row], numbers.Integral | decimal.Decimal) for row in np.flatnonzero(abs(floats) >= MAX_EXACT_INTEGER)
    ):
        # NumPy's integers compare with floats in float64.
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        return _factorize(values, [value for value in values if not _is_missing(value)])._replace(is_numeric=True)
    return floats


def _refuse_mixed(values: list[Any], label: str) -> None:
    texts = [isinstance(value, str | bytes) for value in values]
    if any(texts) and not all(texts):
        raise TypeError(
            f"{label} mixes text, such as {values[texts.index(True)]!r}, with other values, such as "
            f"{values[texts.index(False)]!r}. Convert it to numbers (with NaN for gaps) or to strings."
        )


def factorize_numbers(values: np.ndarray) -> Categories:
    distinct, codes = np.unique(values, return_inverse=True)
    present = distinct[distinct == distinct]  # NaN sorts last
    return Categories(np.where(codes < len(present), codes, -1), list(present) if values.dtype.kind == "f" else present.tolist())


def exceeds_float64(values: np.ndarray) -> bool:
    """Whether an array holds integers that float64 may round."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    return max(-int(values.min()), int(values.max())) > MAX_EXACT_INTEGER


def _from_nullable_integers(values: np.ndarray, is_null: np.ndarray) -> Column:
    if not exceeds_float64(values):
        return np.where(is_null, np.nan, values)
    categories = factorize_numbers(values[~is_null])
    codes = np.full(len(values), -1)
    codes[~is_null] = categories.codes
    return Categories(codes, categories.levels, is_numeric=True)


def from_array(values: np.ndarray, label: str) -> Column:
    """`label` names the column in errors."""
    kind = values.dtype.kind
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return (
            from_array(values.filled(values.dtype.type("NaT")), label) if kind in "Mm" else _from_objects(values.tolist(), label)
        )
    values = np.asarray(values)
    if kind in "biuf":
        return values
    if kind in "Mm":
        return Temporal(convert_array_to_microseconds(values), "timestamp" if kind == "M" else "duration")
    if kind in "OUST":
        return _from_objects(values.tolist(), label)
    if kind == "V" and np.can_cast(values.dtype, np.float32):  # bfloat16 and its kin
        return values.astype(np.float32)
    raise TypeError(f"{label} has dtype {values.dtype}. Convert it to real numbers, strings, categories or dates.")


def _from_arrow_dictionary(array: Any) -> Categories:
    array = array.unify_dictionaries().combine_chunks()
    values = array.dictionary.to_pylist()
    dictionary = _factorize(values, [value for value in values if not _is_missing(value)])
    return dictionary._replace(codes=np.append(dictionary.codes, -1)[array.indices.cast("int32").fill_null(-1).to_numpy()])


def _from_pandas_strings(series: Any, label: str) -> Column:
    codes, distinct = series.factorize()
    levels = distinct.tolist()
    if not levels:
        return np.full(len(series), np.nan, np.float32)
    # Narwhals infers the type of an object column from its first rows alone.
    if not all(isinstance(level, str) for level in levels):
        return from_array(series.to_numpy(), label)
    return Categories(codes, levels)


def from_series(series: Any, label: str) -> Column:
    series = convert_arrow_series(series)
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum) and series.implementation.is_pandas():
        native = series.to_native()
        return Categories(native.cat.codes.to_numpy(), native.cat.categories.tolist())
    if dtype == nw.Categorical and series.implementation.is_pyarrow():
        return _from_arrow_dictionary(series.to_native())
    if dtype == nw.String and series.implementation.is_pandas():
        return _from_pandas_strings(series.to_native(), label)
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        levels = series.drop_nulls().unique().to_list()
        if not levels:
            return np.full(len(series), np.nan, np.float32)
        codes = series.replace_strict(levels, list(range(len(levels))), default=-1, return_dtype=nw.Int32)
        return Categories(codes.to_numpy(), levels)
    if dtype == nw.Boolean and series.null_count():
        return np.where(series.is_null().to_numpy(), np.float32("nan"), series.fill_null(False).to_numpy().astype(bool))
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such dtype
        return _from_objects(series.to_list(), label)
    if dtype in (nw.Int64, nw.UInt64) and series.null_count():
        return _from_nullable_integers(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if dtype.is_nested():
        raise TypeError(f"{label} has the nested type {dtype}. Spread it over plain columns.")
    column = from_array(series.to_numpy(), label)
    is_zoned = isinstance(column, Temporal) and dtype == nw.Datetime and dtype.time_zone is not None
    return Temporal(column[0], "zoned timestamp") if is_zoned else column
