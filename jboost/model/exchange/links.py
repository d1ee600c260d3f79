"""XGBoost's objectives, as far as prediction knows them: by their links."""

import json
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from jboost.model.exchange import ExchangeError

if TYPE_CHECKING:
    from jboost.model.model import Model

# The first objective of each link is the one that is written.
_OBJECTIVES = {
    "identity": (
        "reg:squarederror",
        "reg:linear",
        "reg:squaredlogerror",
        "reg:absoluteerror",
        "reg:pseudohubererror",
        "reg:quantileerror",
        "reg:expectileerror",
        "binary:logitraw",
        "rank:pairwise",
        "rank:ndcg",
        "rank:map",
    ),
    "sigmoid": ("binary:logistic", "reg:logistic"),
    "exp": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"),
    "step": ("binary:hinge",),
    "softmax": ("multi:softprob",),
    "argmax": ("multi:softmax",),
}
_LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names}
_NEUTRAL_BASE_SCORES = {"sigmoid": "0.5", "exp": "1"}  # those of a raw score of 0, where that is not 0 itself
_SORTS_QUANTILES = (3, 4)
_LEAST_CHANCE = np.float32(1e-6)  # XGBoost keeps a base_score this far from 0 and 1
_CLIPS_CHANCES = (3, 2)
_LOGITRAW_HAS_RAW_BASE_SCORE = (1, 3, 1)


def read_link(objective: dict[str, Any], n_outputs: int, version: tuple[int, ...]) -> tuple[str, dict[str, Any]]:
    """The link's name, and the `loss_params` that it reads."""
    name = objective["name"]
    if name not in _LINKS:
        raise ExchangeError(
            f"XGBoost's objective {name!r} has a link that jboost does not know. Train the model again in jboost."
        )
    if name == "reg:expectileerror" and n_outputs > 1:
        raise ExchangeError(
            "XGBoost's 'reg:expectileerror' with several levels has a link that jboost lacks. Fit a model for each level."
        )
    if name == "reg:quantileerror" and n_outputs > 1 and version >= _SORTS_QUANTILES:
        return "sort_levels", {"alpha": np.array(json.loads(objective["quantile_loss_param"]["quantile_alpha"]), np.float32)}
    return _LINKS[name], {}


def get_base_score_link(objective: dict[str, Any], link: str, version: tuple[int, ...]) -> str:
    """The link on whose scale `base_score` is stored."""
    return "sigmoid" if objective["name"] == "binary:logitraw" and version < _LOGITRAW_HAS_RAW_BASE_SCORE else link


def read_start(base_score: str, link: str, n_outputs: int, version: tuple[int, ...]) -> np.ndarray:
    """In float32 steps, as XGBoost computes it: near a chance of 1 their rounding shows."""
    base = np.broadcast_to(np.array(json.loads(base_score), np.float32), n_outputs)
    with np.errstate(all="ignore"):
        if link == "sigmoid":
            return -np.log(1 / (np.clip(base, _LEAST_CHANCE, 1 - _LEAST_CHANCE) if version >= _CLIPS_CHANCES else base) - 1)
        return np.log(base) if link == "exp" else base.copy()


def write_link(model: "Model", raw: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The objective, and those of the learner's parameters that depend on it. The start is a raw score of 0."""
    link, levels = model.blueprint.link and model.blueprint.link.name, np.ravel(model.loss_params.get("alpha", ()))
    if raw or (link == "sort_levels" and len(levels) < 2):
        link = "identity"
    has_classes = link in ("softmax", "argmax")
    sizes = {"num_class": str(model.n_outputs * has_classes), "num_target": str(1 if has_classes else model.n_outputs)}
    objective: dict[str, Any]
    if link == "sort_levels":
        warnings.warn(
            "XGBoost before 3.4 and Treelite do not sort a row's levels. Sort their predictions, or pass raw=True.",
            stacklevel=4,
        )
        objective = {"name": "reg:quantileerror", "quantile_loss_param": {"quantile_alpha": json.dumps(levels.tolist())}}
    elif link in _OBJECTIVES:
        objective = {"name": _OBJECTIVES[link][0]}
        if has_classes:
            objective["softmax_multiclass_param"] = {"num_class": sizes["num_class"]}
        elif link == "exp":
            objective["poisson_regression_param"] = {"max_delta_step": "0.7"}
        elif link != "step":
            objective["reg_loss_param"] = {"scale_pos_weight": "1"}
    else:
        raise ExchangeError(
            f"XGBoost lacks this model's link, {repr(link) if link else 'a function of your own'}. "
            "Pass raw=True to export the raw scores, and apply the link to what XGBoost predicts."
        )
    return objective, sizes | {"base_score": _NEUTRAL_BASE_SCORES.get(link, "0"), "boost_from_average": "0"}
