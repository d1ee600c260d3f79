"""Checks a model file's header and arrays. Every function raises `ValueError` with a phrase that names the entry."""

import inspect
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jboost.data.schema import Schema
from jboost.kernels.cells import category_words
from jboost.loss.links import NAMED, keywords_of
from jboost.support import ceil_div

if TYPE_CHECKING:
    from jboost.model.model import Model

_DTYPES = {"BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F32", "F64"}  # as safetensors names them
# An empty array takes no bytes of the file, so only these limits bound what is allocated from its other dimensions.
_MAX_EMPTY_EXTENT = 1 << 24
_MAX_TREES_PER_EMPTY_ROUND = 1 << 16


def validate_tensor(name: str, dtype: str, shape: list[int], file_size: int) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"the array {name!r} has the unsupported type {dtype}")
    if math.prod(filter(None, shape)) > max(file_size, _MAX_EMPTY_EXTENT):
        raise ValueError(f"the array {name!r} has the implausible shape {tuple(shape)}")


def validate_array(name: str, array: Any, dtypes: tuple[Any, ...], shape: tuple[int | None, ...]) -> None:
    """None in `shape` allows any length."""
    if (
        not isinstance(array, np.ndarray)
        or array.dtype not in dtypes
        or array.ndim != len(shape)
        or any(expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"the array {name!r} has the wrong shape or type")


def validate_header(header: dict[str, Any], tree_count: int) -> None:
    link = header["link"]
    if not (link is None or (isinstance(link, str) and link in NAMED)):
        raise ValueError(f"link must be null or the name of a link, not {link!r}")
    if not isinstance(header["needs_offset"], bool):
        raise ValueError(f"needs_offset must be true or false, not {header['needs_offset']!r}")
    trees_per_round = header["trees_per_round"]
    max_trees_per_round = tree_count or _MAX_TREES_PER_EMPTY_ROUND
    if type(trees_per_round) is not int or not 1 <= trees_per_round <= max_trees_per_round:
        raise ValueError(f"trees_per_round must be an integer from 1 to {max_trees_per_round}, not {trees_per_round!r}")


def validate_word_count(word_count: Any, schema: Schema) -> None:
    category_counts = [len(levels) for levels in schema.levels if levels is not None]
    min_word_count = ceil_div(max(category_counts, default=0), 32)
    if type(word_count) is not int or not min_word_count <= word_count <= category_words(category_counts):
        raise ValueError(f"category bitsets of {word_count!r} words do not fit the features' categories")


def validate_boundaries(counts: np.ndarray, boundaries: np.ndarray, split_count: int, word_count: int) -> None:
    validate_array("category_counts", counts, (np.int32,), (split_count,))
    validate_array("category_boundaries", boundaries, (np.uint16,), (int(counts.sum()),))
    if (counts < 0).any() or int(boundaries.max(initial=0)) >= 32 * word_count:
        raise ValueError("a category code is out of range")
    if (np.diff(np.repeat(np.arange(split_count), counts) * (32 * word_count) + boundaries) <= 0).any():
        raise ValueError("the category codes of a split are not ascending")


def _validate_dict(name: str, value: Any) -> None:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{name} must be a dict with string keys")


def _validate_link_arguments(model: "Model") -> None:
    options = model.blueprint.link_options
    if not isinstance(options, tuple) or not all(isinstance(option, tuple) and len(option) == 2 for option in options):
        raise ValueError("link_options must be pairs of a name and a value")
    _validate_dict("loss_params", model.loss_params)
    if not all(isinstance(leaf, np.ndarray | int | float) for leaf in jax.tree.leaves(model.loss_params)):
        raise ValueError("loss_params must hold numbers")
    keywords = keywords_of(model.blueprint.link.function) if model.blueprint.link else {}
    for name, parameter in keywords.items():
        if parameter.default is inspect.Parameter.empty and name not in model.loss_params:
            raise ValueError(f"loss_params lacks {name!r}, which the link reads")


def _validate_carry(model: "Model") -> None:
    carry = model.carry
    _validate_dict("carry", carry)
    for key in carry.keys() & {"optimizer", "learned", "dropout", "checkpoint", "best"}:
        _validate_dict(key, carry[key])
    if "noise" in carry:
        validate_array("noise", carry["noise"], (np.float32, np.float64), (2, model.n_outputs))
    if (log := carry.get("dropout")) is not None:
        validate_array("dropout counts", log["counts"], (np.int32,), (None,))
        validate_array("dropout rounds", log["rounds"], (np.int32,), (int(log["counts"].sum()),))
        validate_array("dropout weights", log["weights"], (np.float32, np.float64), log["rounds"].shape)
        is_in_range = (log["rounds"] >= 0) & (log["rounds"] < model.n_estimators)
        if len(log["counts"]) > model.n_estimators or (log["counts"] < 0).any() or not is_in_range.all():
            raise ValueError("a round in the dropout log is out of range")
    for name, log in carry.get("learned", {}).items():
        lengths = {len(stack) for stack in jax.tree.leaves(log)}
        if "value" not in log or name not in model.loss_params or len(lengths) != 1 or max(lengths) > model.n_estimators:
            raise ValueError(f"the log of the learned parameter {name!r} does not fit the rounds")


def validate_metadata(model: "Model") -> None:
    """Check everything but the trees."""
    validate_array("scales", model.scales, (np.float32, np.float64), (model.n_features, 2))
    offset_output = model.blueprint.offset_output
    if offset_output not in (None, "all") and not (type(offset_output) is int and 0 <= offset_output < model.n_outputs):
        raise ValueError(f"offset_output must be null, 'all' or the index of an output, not {offset_output!r}")
    _validate_link_arguments(model)
    _validate_dict("history", model.history)
    for name, metrics in model.history.items():
        _validate_dict(f"history[{name!r}]", metrics)
        for metric, values in metrics.items():
            validate_array(f"history[{name!r}][{metric!r}]", values, (np.float32, np.float64), (model.n_estimators,))
    _validate_carry(model)
