"""The type of a column's values, and the conversion of temporal values to and from microseconds."""

import datetime
import decimal
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

ValueType = Literal["number", "string", "timestamp", "zoned timestamp", "duration", "time of day", "mixed"]

TYPE_DESCRIPTIONS: dict[ValueType, str] = {
    "number": "numbers",
    "string": "strings",
    "timestamp": "dates or naive timestamps (no time zone)",
    "zoned timestamp": "timestamps with a time zone",
    "duration": "durations",
    "time of day": "times of day",
    "mixed": "values of several types",
}
TEMPORAL_DTYPES: dict[ValueType | None, str] = {
    "timestamp": "datetime64[us]",
    "zoned timestamp": "datetime64[us]",
    "duration": "timedelta64[us]",
    "time of day": "timedelta64[us]",
}

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_MICROSECONDS_PER_DAY = 86_400_000_000


def get_value_type(value: Any) -> ValueType:
    """A value of any other class, such as an interval in a pandas categorical, is identified by its string."""
    if isinstance(value, datetime.timedelta | np.timedelta64):  # NumPy's is a subclass of its integers
        return "duration"
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return "number"
    if isinstance(value, datetime.date | np.datetime64):
        return "timestamp" if getattr(value, "tzinfo", None) is None else "zoned timestamp"
    return "time of day" if isinstance(value, datetime.time) else "string"


def get_common_type(values: Sequence[Any]) -> ValueType | None:
    """Return None if there are no values."""
    examples = {type(value): value for value in values}.values()
    has_datetimes = any(isinstance(example, datetime.datetime) for example in examples)  # each has its own time zone
    value_types = set(map(get_value_type, values if has_datetimes else examples))
    return "mixed" if len(value_types) > 1 else next(iter(value_types), None)


def convert_array_to_microseconds(values: np.ndarray) -> np.ndarray:
    # Integer microseconds first, so that one timestamp gives one number in every unit.
    truncated = values.astype(f"{values.dtype.kind}8[us]")
    return truncated.view(np.int64) + (values - truncated) / np.timedelta64(1, "us")


def convert_to_microseconds(value: Any) -> float:
    """Return the length of a duration, or the time since 1970 in UTC. A naive timestamp counts as UTC."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(convert_array_to_microseconds(np.array([value]))[0])
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    if isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    if isinstance(value, datetime.datetime):
        value = value.replace(tzinfo=value.tzinfo or datetime.UTC) - _EPOCH
    return value / _MICROSECOND


def format_microseconds(microseconds: int, value_type: ValueType) -> str:
    """Write a temporal value in ISO 8601 notation, or a duration as `datetime.timedelta` does."""
    if value_type in ("duration", "time of day"):
        return "-" * (microseconds < 0) + str(abs(microseconds) * _MICROSECOND)
    unit: Any = "us" if microseconds % 1_000_000 else "s" if microseconds % _MICROSECONDS_PER_DAY else "D"
    text = str(np.datetime_as_string(np.datetime64(microseconds, "us"), unit)).replace("T", " ")
    return f"{text} UTC" if value_type == "zoned timestamp" else text
