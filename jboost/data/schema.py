"""The schema: the names, types and categories of the features that a model was trained on."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboost.data.columns import Level
from jboost.data.value_types import TEMPORAL_DTYPES, TYPE_DESCRIPTIONS, ValueType


@dataclasses.dataclass(frozen=True)
class Schema:
    """What a model knows of its features. `levels` has a tuple for each categorical one, and else None."""

    names: tuple[str, ...] | None
    levels: tuple[tuple[Level, ...] | None, ...]
    missing: float | None = None  # a number that stands for a gap
    absent: str | None = (
        None  # "zero" after training on a sparse matrix; "missing" where, as in XGBoost, its absent entries are gaps
    )
    # Of each feature's values or categories; None for a feature with no values, and as a whole if the model has no record.
    types: tuple[ValueType | None, ...] | None = None

    def get_type(self, feature: int) -> ValueType | None:
        return None if self.types is None else self.types[feature]

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether a matrix of numbers holds all features as they are: none is categorical or temporal."""
        return not self.is_categorical.any() and not any(value_type in TEMPORAL_DTYPES for value_type in self.types or ())

    def check_numeric_input(self, description: str) -> None:
        """Raise an error if a feature is temporal, for input that can hold only numbers."""
        for feature, value_type in enumerate(() if self.is_numeric else self.types or ()):
            if value_type is not None and value_type in TEMPORAL_DTYPES:
                raise TypeError(
                    f"X is {description} of numbers, but {self.label(feature)} held {TYPE_DESCRIPTIONS[value_type]} in training. "
                    "Pass a DataFrame, or train on a numeric column."
                )

    def merge_types(self, other: "Schema") -> tuple[ValueType | None, ...] | None:
        """Return the types of these features in the rows of both schemas. A conflict raises `TypeError`."""
        if self.types is None:
            return None
        types = []
        for feature, index in enumerate(self.positions_in(other.names, len(other.levels))):
            first = self.types[feature]
            second = other.get_type(index)
            if first is None or second in (None, first):
                types.append(first or second)
            elif "mixed" in (first, second):
                types.append("mixed")
            else:
                raise TypeError(
                    f"{self.label(feature)} holds {TYPE_DESCRIPTIONS[first]} in some rows and "
                    f"{TYPE_DESCRIPTIONS[second]} in others. Give it one type."
                )
        return tuple(types)

    def with_gaps(self, values: Any) -> Any:
        """Floats, with NaN in place of `missing`."""
        if self.missing is None:
            return values
        return (jnp if isinstance(values, jax.Array) else np).where(
            values == values.dtype.type(self.missing), values.dtype.type(np.nan), values
        )

    @functools.cached_property
    def is_categorical(self) -> np.ndarray:
        return np.array([levels is not None for levels in self.levels])

    def label(self, feature: int) -> str:
        return label_column(feature if self.names is None else self.names[feature])

    def positions_in(self, names: tuple[str, ...] | None, width: int) -> list[int]:
        """Where each feature is among other columns: by name if both have names, and else by position."""
        if self.names is None or names is None:
            if width != len(self.levels):
                raise ValueError(
                    f"X has {width} columns, but the model was trained on {len(self.levels)}. Pass the same columns."
                )
            return list(range(width))
        positions = {name: position for position, name in enumerate(names)}
        if absent := [name for name in self.names if name not in positions]:
            raise ValueError(f"X lacks columns that the model was trained on: {', '.join(map(repr, absent[:10]))}. Add them.")
        return [positions[name] for name in self.names]

    def to_header(self) -> dict[str, Any]:
        """Return the schema's entries of a model file's JSON header."""
        return {
            "feature_names": None if self.names is None else list(self.names),
            "levels": [None if levels is None else list(levels) for levels in self.levels],
            "missing": self.missing,
            "absent": self.absent,
            "types": None if self.types is None else list(self.types),
        }

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Schema":
        """Invert `to_header`, for any format version. Other keys are ignored, and an invalid entry raises `ValueError`."""
        levels = header.get("levels")
        if not isinstance(levels, list) or not all(entry is None or _is_list_of(entry, Level) for entry in levels):
            raise ValueError("levels must have a list of categories or null for each feature")
        names = header.get("feature_names")
        if names is not None and not (_is_list_of(names, str) and len(set(names)) == len(names) == len(levels)):
            raise ValueError(f"feature_names must be null or {len(levels)} distinct strings")
        missing = header.get("missing")
        if not isinstance(missing, int | float | None):
            raise ValueError(f"missing must be a number or null, not {missing!r}")
        absent = header.get("absent")
        if absent not in (None, "zero", "missing"):
            raise ValueError(f"absent must be 'zero', 'missing' or null, not {absent!r}")
        types = header.get("types")
        if types is not None and not (
            _is_list_of(types, str | None) and len(types) == len(levels) and set(types) <= {None, *TYPE_DESCRIPTIONS}
        ):
            raise ValueError(f"types must be null or have {len(levels)} entries, each null or one of {list(TYPE_DESCRIPTIONS)}")
        return cls(
            None if names is None else tuple(names),
            tuple(None if entry is None else tuple(entry) for entry in levels),
            missing,
            absent,
            None if types is None else tuple(types),
        )


def _is_list_of(values: Any, item_type: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, item_type) for value in values)


def label_column(name: str | int) -> str:
    return f"Column {name!r} of X"
