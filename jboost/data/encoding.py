"""Learns the type and the categories of a column, and encodes new columns in those terms."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jboost.data.columns import (
    MAX_EXACT_INTEGER,
    Categories,
    Column,
    Level,
    Temporal,
    as_level,
    exceeds_float64,
    factorize_numbers,
    normalize_category,
)
from jboost.data.schema import Schema
from jboost.data.value_types import (
    TEMPORAL_DTYPES,
    TYPE_DESCRIPTIONS,
    ValueType,
    convert_to_microseconds,
    format_microseconds,
    get_common_type,
)
from jboost.kernels.layout import MAX_CODES

_MAX_IDENTIFIER_FLOAT_COUNT = 256  # with more distinct floats, binning merges more values than rounding does
_EXAMPLE_COUNT = 3


def _has_values(column: Column) -> bool:
    if isinstance(column, Categories):
        return bool((column.codes >= 0).any())
    values = column.microseconds if isinstance(column, Temporal) else column
    return len(values) > 0 and (values[0] == values[0] or not np.isnan(values).all())


def find_column_type(column: Column) -> ValueType | None:
    """Return None if every value is missing, since such a column gets an arbitrary dtype."""
    if not _has_values(column):
        return None
    if isinstance(column, Categories):
        return get_common_type(column.levels)
    return column.value_type if isinstance(column, Temporal) else "number"


def _are_identifiers(values: Sequence[Any]) -> bool:
    """Whether these distinct numbers are integers that would lose bins of their own in float64."""
    large = [float(value) for value in values if abs(value) >= MAX_EXACT_INTEGER]
    float_count = len(set(large))
    return 0 < float_count < _MAX_IDENTIFIER_FLOAT_COUNT and 4 * float_count <= 3 * len(large)


def sorted_levels(levels: set[Level], label: str) -> tuple[Level, ...]:
    """Sorted, so that neither the order of rows nor that of declared categories changes a model."""
    if len(levels) >= MAX_CODES:
        raise ValueError(
            f"{label} has {len(levels):,} categories; the limit is {MAX_CODES - 1:,}. Drop it, or merge rare levels."
        )
    return tuple(sorted(levels, key=lambda level: (isinstance(level, str), level)))


def learn_categories(column: Column, is_active: np.ndarray | None, label: str) -> tuple[Level, ...] | None:
    """Return the categories of the active rows, or None for a numeric feature."""
    if isinstance(column, Temporal):
        if column.value_type == "mixed":
            raise TypeError(
                f"{label} mixes several of numbers, naive timestamps, timestamps with a time zone, durations and times of day. "
                "Convert it to one type."
            )
        return None
    if not isinstance(column, Categories):
        # The first rows tell most large integers, such as epoch nanoseconds, from identifiers without a sort of all.
        if not exceeds_float64(column) or len(np.unique(column[:4096].astype(np.float64))) > _MAX_IDENTIFIER_FLOAT_COUNT:
            return None
        column = factorize_numbers(column)._replace(is_numeric=True)
    is_used = np.zeros(len(column.levels) + 1, bool)
    is_used[column.codes if is_active is None else column.codes[is_active]] = True
    levels = {normalize_category(column.levels[index]) for index in np.flatnonzero(is_used[:-1])}
    return None if column.is_numeric and not _are_identifiers(list(levels)) else sorted_levels(levels, label)


def _check_type(column: Column, schema: Schema, feature: int) -> None:
    actual = find_column_type(column)
    expected = schema.get_type(feature)
    if expected is None:
        # With no record of the type, only strings can be told from numbers.
        levels = schema.levels[feature]
        expected = "number" if levels is None else get_common_type(levels)
        if actual is not None and isinstance(column, Categories) and not column.is_numeric:
            actual = get_common_type(list(map(as_level, column.levels)))
        elif actual is not None:
            actual = "number"
    is_open = "mixed" in (actual, expected) and schema.is_categorical[feature]
    if actual in (None, expected) or expected is None or is_open:
        return
    detail = f" ({column.dtype})" if isinstance(column, np.ndarray) else ""
    if isinstance(column, Categories):
        detail = f", such as {column.levels[column.codes.max()]!r}"
    raise TypeError(
        f"{schema.label(feature)} holds {TYPE_DESCRIPTIONS[actual]}{detail}, but held {TYPE_DESCRIPTIONS[expected]} in training. "
        "Convert it to the type that it had then."
    )


def _check_float_precision(values: Sequence[Any], levels: tuple[Level, ...], label: str) -> None:
    """Raise an error for floats that are too coarse to identify the integer categories that they equal after rounding."""
    large_floats = [value for value in values if isinstance(value, float | np.floating) and abs(float(value)) >= 2**24]
    if not large_floats:
        return
    dtype = np.result_type(type(large_floats[0]))
    with np.errstate(over="ignore"):
        inexact = {rounded: level for level in levels if type(level) is int and (rounded := float(dtype.type(level))) != level}
    for value in map(float, large_floats):
        if value in inexact:
            raise TypeError(
                f"{label} holds {dtype} values, which cannot represent the category {inexact[value]}. "
                "Pass integers; with missing values, use a nullable dtype such as pandas' Int64."
            )


def _round_to_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _match_other_width(values: Sequence[Level], levels: tuple[Level, ...], codes: list[int]) -> list[int]:
    """Also match a float to the one category that it is the float32 rounding of, or that is its float32 rounding."""
    codes_by_rounding: dict[float, list[int]] = {}
    for code, level in enumerate(levels):
        if isinstance(level, float):
            codes_by_rounding.setdefault(_round_to_float32(level), []).append(code)

    def find_code(value: Level) -> int:
        # An integer such as 2**24 + 1 is another category than its rounding.
        if not isinstance(value, float) or (value.is_integer() and abs(value) < MAX_EXACT_INTEGER):
            return -1
        rounded = _round_to_float32(value)
        matches = [code for code in codes_by_rounding.get(rounded, ()) if rounded in (value, levels[code])]
        return matches[0] if len(matches) == 1 and np.isfinite(rounded) else -1

    return [find_code(value) if code < 0 else code for value, code in zip(values, codes, strict=True)]


def convert_to_categories(column: Column, has_type: bool) -> Categories:
    if not isinstance(column, Temporal):
        return column if isinstance(column, Categories) else factorize_numbers(column)
    codes, levels, _ = factorize_numbers(column.microseconds)
    return Categories(codes, [format_microseconds(round(level), column.value_type) for level in levels] if has_type else levels)


def _encode_categories(column: Column, schema: Schema, feature: int) -> np.ndarray:
    levels = schema.levels[feature] or ()
    has_type = schema.get_type(feature) is not None
    categories = convert_to_categories(column, has_type)
    values = list(map(normalize_category if has_type or categories.is_numeric else as_level, categories.levels))
    codes_by_level = {level: code for code, level in enumerate(levels)}
    codes = [codes_by_level.get(value, -1) for value in values]
    if schema.get_type(feature) in ("number", "mixed"):
        _check_float_precision(categories.levels, levels, schema.label(feature))
        codes = _match_other_width(values, levels, codes) if -1 in codes else codes
    return np.array([*codes, -1], np.int32)[categories.codes]


def encode_column(column: Column, schema: Schema, feature: int) -> np.ndarray:
    """Return numbers, or for a categorical feature codes, with -1 for missing values and unseen categories."""
    is_numeric = schema.levels[feature] is None
    if is_numeric and isinstance(column, np.ndarray) and schema.get_type(feature) in (None, "number"):
        return column
    _check_type(column, schema, feature)
    if not is_numeric:
        return _encode_categories(column, schema, feature)
    if not isinstance(column, Categories):
        return column.microseconds if isinstance(column, Temporal) else column
    if not _has_values(column):
        return np.full(len(column.codes), np.nan)
    convert = convert_to_microseconds if schema.get_type(feature) in TEMPORAL_DTYPES else float
    return np.array([*map(convert, column.levels), np.nan], np.float64)[column.codes]


def _format_examples(values: Sequence[Any]) -> str:
    return ", ".join(map(repr, values[:_EXAMPLE_COUNT])) + (" and others" if len(values) > _EXAMPLE_COUNT else "")


def warn_of_unmatched_columns(columns: Sequence[Column], encoded: Sequence[np.ndarray], schema: Schema) -> None:
    """Warn once if a categorical feature has several values and none is known, which suggests another spelling."""
    messages = []
    for feature in np.flatnonzero(schema.is_categorical).tolist():
        levels = schema.levels[feature]
        if not levels or len(encoded[feature]) < 2 or encoded[feature].max() >= 0:
            continue
        categories = convert_to_categories(columns[feature], schema.get_type(feature) is not None)
        codes = categories.codes[categories.codes >= 0]
        if len(codes) > 1:
            values = [normalize_category(categories.levels[code]) for code in np.unique(codes)[: _EXAMPLE_COUNT + 1]]
            messages.append(
                f"{schema.label(feature)} has no category that was seen in training, so all of its values count as missing. "
                f"It holds {_format_examples(values)}; training had {_format_examples(levels)}."
            )
    if messages:
        warnings.warn(" ".join(messages), stacklevel=3)
