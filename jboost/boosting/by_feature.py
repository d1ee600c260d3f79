"""Reads the hyperparameters that say something about each feature, by position or by name."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from jboost.data.table import Schema
from jboost.support import suggest


def _position(feature: Any, schema: Schema, parameter: str) -> int:
    if isinstance(feature, str) and feature in (schema.names or ()):
        return (schema.names or ()).index(feature)
    if isinstance(feature, int | np.integer) and 0 <= feature < len(schema.levels):
        return int(feature)
    advice = suggest(str(feature), schema.names or ()) or f" Use a column's name, or a position below {len(schema.levels)}."
    raise ValueError(f"{parameter} names the feature {feature!r}, which X does not have.{advice}")


def _by_position(given: Any, schema: Schema, parameter: str) -> dict[int, Any]:
    given = ast.literal_eval(given) if isinstance(given, str) else given
    if isinstance(given, Mapping):
        return {_position(feature, schema, parameter): value for feature, value in given.items()}
    given = [given] if np.isscalar(given) else given
    if len(given) != len(schema.levels):
        raise ValueError(
            f"{parameter} has {len(given)} entries, but X has {len(schema.levels)} columns. Give one for each, or a dict."
        )
    return dict(enumerate(given))


def read_signs(given: Any, schema: Schema, n_outputs: int) -> Any:
    signs = np.zeros((len(schema.levels), n_outputs), np.float32)
    for feature, sign in _by_position({} if given is None else given, schema, "monotone_constraints").items():
        if np.size(sign) not in (1, n_outputs) or not np.isin(sign, (-1, 0, 1)).all():
            raise ValueError(
                f"monotone_constraints has {sign!r} for {schema.label(feature)}. Give -1, 0 or 1, or one for each output."
            )
        if np.any(sign) and schema.is_categorical[feature]:
            raise ValueError(
                f"{schema.label(feature)} is categorical, so monotone_constraints has no order to keep. Encode it as numbers."
            )
        signs[feature] = sign
    return signs if signs.any() else None


def read_interactions(given: Any, schema: Schema) -> Any:
    sets = ast.literal_eval(given) if isinstance(given, str) else given
    if sets is None or not len(sets):
        return None
    members = np.zeros((len(sets), len(schema.levels)), bool)
    for own, features in zip(members, sets, strict=True):
        if np.isscalar(features):
            raise ValueError(f"interaction_constraints has the entry {features!r}. Pass a list of lists of features.")
        own[[_position(feature, schema, "interaction_constraints") for feature in features]] = True
    return members


def read_feature_weights(given: Any, schema: Schema) -> Any:
    weights = np.ones(len(schema.levels), np.float32)
    if given is not None:
        by_position = _by_position(given, schema, "feature_weights")
        weights[list(by_position)] = list(by_position.values())
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("feature_weights must be finite and not negative, and one must be above 0.")
    return weights
