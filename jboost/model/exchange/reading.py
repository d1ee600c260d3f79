"""`from_xgboost`: a model of XGBoost's as one of jboost's."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jboost.data.table import Schema
from jboost.loss.links import NAMED
from jboost.model.class_labels import encode_class_labels
from jboost.model.exchange import ExchangeError, ubjson
from jboost.model.exchange.attributes import Attributes
from jboost.model.exchange.levels import read_levels
from jboost.model.exchange.links import get_base_score_link, read_link, read_start
from jboost.model.exchange.thresholds import estimate_scales, rounded
from jboost.model.exchange.tree_reading import Nodes
from jboost.model.model import Blueprint, Model
from jboost.model.slicing import make_dropout_log
from jboost.tree.arrays import Trees, blank_trees
from jboost.tree.invariants import find_fault

_MAX_FEATURES = 1 << 25
# A file states its counts of features and outputs without data behind them, and memory grows with both.
_MAX_UNSUPPORTED_COUNT = 1 << 20
_MAX_FEATURES_PER_USED_INDEX = 16
_BINARY_FORMAT_MAGIC = b"binf"


class _Source(NamedTuple):
    """A model's bytes, and what only a live object knows."""

    content: bytes
    name: str
    is_estimator: bool | None = None  # None leaves it to the file
    missing: float | None = None
    reg_lambda: float = 1.0


def _open(source: Any) -> _Source:
    if isinstance(source, str | os.PathLike):
        return _Source(Path(source).read_bytes(), str(source))
    if isinstance(source, bytes | bytearray):
        return _Source(bytes(source), "The buffer")
    is_estimator = hasattr(source, "get_booster")
    booster = source.get_booster() if is_estimator else source
    if not hasattr(booster, "save_raw"):
        raise TypeError(
            f"from_xgboost got a {type(source).__name__}. Pass a Booster, a fitted XGBoost estimator, or the path of a model."
        )
    config = json.loads(booster.save_config())["learner"]["gradient_booster"]
    reg_lambda = float(config.get("gbtree", config).get("tree_train_param", {}).get("lambda", 1))
    return _Source(bytes(booster.save_raw("ubj")), "The booster", is_estimator, getattr(source, "missing", None), reg_lambda)


def is_xgboost_file(path: str | os.PathLike[str]) -> bool:
    """Judged by content, since XGBoost saves under any file name."""
    with open(path, "rb") as file:
        head = file.read(64)
    is_safetensors = head[4:9] == bytes(4) + b"{"  # the high half of the header's length, and then the header
    return not is_safetensors and head.lstrip().startswith((b"{", _BINARY_FORMAT_MAGIC))


def _parse(content: bytes) -> Any:
    if content.startswith(_BINARY_FORMAT_MAGIC):
        raise ExchangeError(
            "The model is in XGBoost's legacy binary format, which XGBoost 3.1 has dropped too. "
            "Load it with an earlier XGBoost, and call save_model with a name that ends in .json or .ubj."
        )
    if not content.lstrip().startswith(b"{"):
        raise ValueError("it is neither JSON nor UBJSON")
    return ubjson.loads(content) if content[1:2] in (b"i", b"U", b"I", b"l", b"L") else json.loads(content)


def _read_linear(model: dict[str, Any], n_features: int, n_outputs: int) -> Trees:
    """One round, since XGBoost keeps only the sum of them."""
    weights = rounded(model["weights"]).reshape(n_features + 1, n_outputs)
    trees = blank_trees(1, 1, 0, n_outputs, np.float32)
    return trees._replace(linear=weights[None, :-1], value=weights[None, -1:], weight=np.ones(1, np.float32))


def _check_count(name: str, count: int, supported_count: int) -> None:
    """`supported_count` is the largest count that the file's content makes plausible."""
    if not 0 < count <= min(max(supported_count, _MAX_UNSUPPORTED_COUNT), _MAX_FEATURES):
        raise ValueError(f"it has {count} {name}, which is out of proportion to its content")


def _order_trees(model: dict[str, Any], n_turns: int, attributes: Attributes) -> tuple[np.ndarray, int]:
    """Return the indexes of the trees in use with outputs interleaved, and the trees per round. XGBoost groups them by output."""
    n_trees = len(model["trees"])
    per_round = n_turns * int(model["gbtree_model_param"].get("num_parallel_tree", attributes.num_parallel_tree))
    if n_trees % per_round and attributes.round_limit is None:  # training continued with another forest size
        per_round = n_turns
    bounds = np.array(model["iteration_indptr"] if "iteration_indptr" in model else range(0, n_trees + 1, per_round), np.int64)
    outputs = np.array(model["tree_info"], np.int64)
    if not int(model["gbtree_model_param"]["num_trees"]) == len(outputs) == bounds[-1] == n_trees:
        raise ValueError("its counts of trees differ")
    if attributes.round_limit is not None:
        bounds = bounds[: attributes.round_limit + 1]
    outputs = outputs[: bounds[-1]]
    by_output = np.argsort(outputs, kind="stable").reshape(n_turns, len(outputs) // n_turns)
    if (outputs[by_output] != np.arange(n_turns)[:, None]).any():
        raise ValueError("its outputs have different numbers of trees")
    sizes = np.unique(np.diff(bounds))
    return by_output.T.ravel(), int(sizes[0]) if len(sizes) == 1 else n_turns


def _assemble(source: _Source, categories: Mapping[Any, Iterable[Any]]) -> Model:
    document = _parse(source.content)
    learner, version = document["learner"], tuple(document["version"])
    sizes = learner["learner_model_param"]
    booster = learner["gradient_booster"]
    is_linear = booster["name"] == "gblinear"
    model = booster.get("gbtree", booster)["model"]
    attributes = Attributes(learner.get("attributes", {}), source.is_estimator)
    n_features, n_outputs = int(sizes["num_feature"]), max(int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    nodes = Nodes([] if is_linear else model["trees"], n_features)
    used_width = int(nodes.feature.max(initial=0)) + 1
    _check_count("features", n_features, max(len(source.content), _MAX_FEATURES_PER_USED_INDEX * used_width))
    _check_count("outputs", n_outputs, len(source.content))
    link, loss_params = read_link(learner["objective"], n_outputs, version)
    start = read_start(sizes["base_score"], get_base_score_link(learner["objective"], link, version), n_outputs, version)
    missing = attributes.missing if source.missing is None else source.missing
    names = tuple(map(str, learner.get("feature_names", ()))) or None
    schema = Schema(names, (None,) * n_features, None if np.isnan(missing) else float(missing), "missing")

    if is_linear:
        trees, per_round = _read_linear(model, n_features, n_outputs), 1
        scales = np.ones((n_features, 2), np.float32)
        start = np.full_like(start, start[0])  # XGBoost's linear model starts every output at the first one's base_score
    else:
        if not model["trees"] and sizes.get("boost_from_average") == "1":  # until the first round, XGBoost takes it as raw
            start = read_start(sizes["base_score"], "identity", n_outputs, version)
        n_codes = nodes.count_codes([feature for feature, kind in enumerate(learner.get("feature_types", ())) if kind == "c"])
        levels = read_levels(schema, n_codes, model.get("cats", {}).get("enc", []), categories, version)
        schema = dataclasses.replace(schema, levels=levels)
        weights = rounded(booster.get("weight_drop", model.get("weight_drop", np.ones(len(model["trees"])))))
        order, per_round = _order_trees(model, max(n_outputs // nodes.width, 1), attributes)
        trees = nodes.to_trees(schema, weights.reshape(len(model["trees"])), source.reg_lambda, order)
        scales = estimate_scales(nodes.feature[nodes.is_numeric], nodes.condition[nodes.is_numeric], n_features)
    if fault := find_fault(trees, schema, start, per_round):
        raise ValueError(fault)
    labels = attributes.class_labels
    carry: dict[str, Any] = {} if labels is None else encode_class_labels(labels, is_multilabel=False)
    if (trees.weight != 1).any():  # XGBoost slices a DART model with its final weights, as an empty log does
        carry["dropout"] = make_dropout_log(len(trees.weight) // per_round)
    return Model(trees, start, scales, loss_params, {}, carry, Blueprint(schema, NAMED[link], per_round, needs_offset=False))


def from_xgboost(
    booster_or_path: Any, *, missing: float | None = None, categories: Mapping[Any, Iterable[Any]] | None = None
) -> Model:
    """A model that predicts what XGBoost's does. An early-stopped estimator, or its file, gives its best round.

    Args:
        booster_or_path: A `Booster`, a fitted scikit-learn estimator of XGBoost's, or the path or the bytes
            of a JSON or UBJSON model. Reading a file does not need XGBoost.
        missing: A number that stands for a gap; by default the estimator's. An absent entry of a
            sparse matrix is always a gap, as in XGBoost.
        categories: By a column's name or position, the categories that its codes stand for, in
            their order. They take the place of those in the model.
    """
    source = _open(booster_or_path)
    if missing is not None:
        source = source._replace(missing=float(missing))
    categories = {column: list(levels) for column, levels in (categories or {}).items()}
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused afterwards
            return _assemble(source, categories)
    except ExchangeError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{source.name} is damaged, or is not an XGBoost model: {cause}. "
            "Save it again with XGBoost's save_model, under a name that ends in .json or .ubj."
        ) from error
