"""`from_xgboost_params`: XGBoost's parameters as the arguments of `train`."""

import ast
import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jboost.boosting.params import OTHER_NAMES, Params
from jboost.loss.objective import CATALOGUE
from jboost.metrics.declaration import as_metrics
from jboost.support import suggest

# XGBoost's defaults. All are stated, so that jboost's own never count.
_FOR_ALL = {"base_score": None, "reg_alpha": 0.0, "scale_pos_weight": 1.0, "random_state": 0, "missing": None}
_FOR_LINEAR = {"learning_rate": 0.5, "reg_lambda": 0.0, "updater": "shotgun", "feature_selector": "cyclic", "top_k": 0}
_FOR_DART = {"rate_drop": 0.0, "skip_drop": 0.0, "one_drop": False, "sample_type": "uniform", "normalize_type": "tree"}
_FOR_TREES = {
    "learning_rate": 0.3,
    "max_depth": 6,
    "max_leaves": 0,
    "grow_policy": "depthwise",
    "tree_method": "hist",
    "num_parallel_tree": 1,
    "max_bin": 256,
    "max_cat_to_onehot": 4,
    "max_cat_threshold": 64,
    "reg_lambda": 1.0,
    "gamma": 0.0,
    "prune_noise": False,
    "min_child_weight": 1.0,
    "max_delta_step": 0.0,
    "subsample": 1.0,
    "sampling_method": "uniform",
    "colsample_bytree": 1.0,
    "colsample_bylevel": 1.0,
    "colsample_bynode": 1.0,
    "feature_weights": None,
    "monotone_constraints": None,
    "interaction_constraints": None,
    "multi_strategy": "one_output_per_tree",
}
_ESTIMATORS_ROUNDS = 100
_POISSON_STEP = 0.7

_RANKING = {"lambdarank_num_pair_per_sample": "top_k"}
LOSS_PARAMS = {
    "reg:pseudohubererror": {"huber_slope": "delta"},
    "reg:quantileerror": {"quantile_alpha": "alpha"},
    "reg:expectileerror": {"expectile_alpha": "alpha"},
    "reg:tweedie": {"tweedie_variance_power": "power"},
    "survival:aft": {"aft_loss_distribution": "distribution", "aft_loss_distribution_scale": "scale"},
    "rank:pairwise": _RANKING,
    "rank:ndcg": _RANKING,
    "rank:map": _RANKING,
}
_LOGISTIC_LOSSES = ("binary:logistic", "binary:logitraw", "reg:logistic")
_WEIGHS_POSITIVES = (*_LOGISTIC_LOSSES, "reg:squarederror")
# The parameters that XGBRFRegressor and XGBRFClassifier declare themselves. Their get_params() lists these first.
_FOREST_PARAMETERS = ["colsample_bynode", "learning_rate", "reg_lambda", "subsample"]
_FOREST_DEFAULTS = {"learning_rate": 1.0, "reg_lambda": 1e-5, "num_parallel_tree": None}
# Those that XGBoost stops on unasked, where they do not follow the loss.
_DEFAULT_METRICS = {"rank:pairwise": "ndcg@32", "rank:ndcg": "ndcg@32", "rank:map": "map@32", "binary:hinge": "error"}
# These differ by a constant and a factor, so they choose the same round.
_DEVIANCES = {"poisson-nloglik": "poisson_deviance", "gamma-nloglik": "gamma_deviance", "tweedie-nloglik": "tweedie_deviance"}
_LOSS_METRICS = {
    "survival:cox": "cox-nloglik",
    "reg:quantileerror": "quantile",
    "reg:expectileerror": "expectile",
    "multi:softmax": "mlogloss",
}

_FOR_TRAIN = ("n_estimators", "n_outputs", "early_stopping_rounds", "device", "n_jobs")
_WITHOUT_EFFECT = (
    "verbosity silent validate_parameters enable_categorical use_label_encoder importance_type disable_default_eval_metric "
    "seed_per_iteration predictor max_cached_hist_node use_rmm extmem_single_page sparse_threshold refresh_leaf num_target "
    "lambdarank_bias_norm lambdarank_score_normalization"
)
_FIXED = {  # the one value that jboost has, and the way to another
    "process_type": ("default", "Use jboost.refresh or model.prune."),
    "callbacks": ([], "Pass jboost's callbacks to train."),
    "feature_types": ([], "Pass a frame whose categorical columns have that type."),
    "lambdarank_pair_method": ("topk", "Copy the ranking loss, and choose its pairs there."),
    "lambdarank_unbiased": (False, "Make the position bias a Learnable of your own loss."),
    "lambdarank_normalization": (True, "Copy the ranking loss, and leave that step out."),
    "ndcg_exp_gain": (True, "Pass log2(1 + y) as the labels."),
}
_KNOWN = {"objective", "metrics", "booster", *_WITHOUT_EFFECT.split()}.union(
    _FOR_ALL, _FOR_LINEAR, _FOR_DART, _FOR_TREES, _FOR_TRAIN, _FIXED, *LOSS_PARAMS.values()
)


def _as_value(value: Any) -> Any:
    """XGBoost takes any value as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    return value


def _by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Under jboost's names, without those that are None."""
    given: dict[str, Any] = {"metrics": []}
    for key, value in pairs:
        name, value = OTHER_NAMES.get(key, key), _as_value(value)
        if name not in _KNOWN:
            raise ValueError(f"jboost has nothing for the parameter {key!r}.{suggest(key, sorted(_KNOWN)) or ' Leave it out.'}")
        if value is None:
            continue
        if name == "metrics":
            given[name] += value if isinstance(value, list | tuple) else [value]
        elif given.setdefault(name, value) is not value and given[name] != value:
            raise ValueError(f"{name} is given twice, as {given[name]!r} and, under {key!r}, as {value!r}. Keep one.")
        elif name in _FIXED and value != _FIXED[name][0]:
            raise ValueError(f"jboost has no {name}={value!r}. {_FIXED[name][1]}")
    return given


def _read_loss(objective: Any) -> str:
    if callable(objective):
        raise TypeError(
            "objective is a function, which gives XGBoost gradients and Hessians. Leave it out, and set the result's "
            "'loss' to the loss itself, as a JAX function loss(pred, y)."
        )
    if objective == "reg:linear":
        return "reg:squarederror"
    if objective not in CATALOGUE:
        raise ValueError(f"jboost has no loss for the objective {objective!r}.{suggest(objective, CATALOGUE)}")
    return objective


def _read_metrics(names: list[Any], loss: str) -> list[str]:
    if any(map(callable, names)):
        raise TypeError("eval_metric holds a function. Leave it out, and give train a JAX function of (prediction, y, weight).")
    ends_in_loss = bool(names[1:]) and names[-1] == _LOSS_METRICS.get(loss)
    if loss == "multi:softmax" and (needy := set(names) - {"merror", None if ends_in_loss else "mlogloss"}):
        raise ValueError(f"eval_metric {min(needy)!r} needs probabilities here. Use the objective 'multi:softprob'.")
    if ends_in_loss:
        raise ValueError(f"eval_metric ends in {names[-1]!r}, the loss, on which jboost stops only if there is no other metric.")
    names = names or ([_DEFAULT_METRICS[loss]] if loss in _DEFAULT_METRICS else [])
    parts = [name.partition("@") for name in dict.fromkeys(names) if name != _LOSS_METRICS.get(loss)]
    return [one.name for one in as_metrics([_DEVIANCES.get(name, name) + at + number for name, at, number in parts])]


def _read_hyperparameters(given: dict[str, Any], loss: str) -> dict[str, Any]:
    """XGBoost ignores a parameter that the others leave without effect. jboost refuses it, so it is left out."""
    booster = given.get("booster", "gbtree")
    if booster == "gblinear":
        defaults = _FOR_LINEAR
    elif "updater" in given:
        raise ValueError(f"jboost has no updater={given['updater']!r} for trees. Use tree_method, jboost.refresh or model.prune.")
    elif given.get("rate_drop") or given.get("one_drop"):
        booster, defaults = "dart" if booster == "gbtree" else booster, _FOR_TREES | _FOR_DART
    else:
        defaults = _FOR_TREES
    params = {"booster": booster} | {name: given.get(name, default) for name, default in (_FOR_ALL | defaults).items()}
    if isinstance(params["random_state"], int | np.integer):  # XGBoost takes a signed 64-bit seed
        params["random_state"] = int(params["random_state"]) % 2**32
    if params["scale_pos_weight"] != 1 and loss == "reg:gamma":
        raise ValueError(
            "jboost has no scale_pos_weight for 'reg:gamma'. Leave it out, and multiply sample_weight by it where y == 1."
        )
    if params["scale_pos_weight"] != 1 and loss in _LOGISTIC_LOSSES and params["base_score"] is None:
        params["base_score"] = "newton"  # XGBoost then replaces its closed-form initial score
    if params.get("tree_method") in ("auto", "gpu_hist"):
        params["tree_method"] = "hist"
    signs = params.get("monotone_constraints")
    if signs is not None and not isinstance(signs, Mapping):  # XGBoost's list may be too short
        params["monotone_constraints"] = {feature: sign for feature, sign in enumerate(np.ravel(signs).tolist()) if sign} or None
    has_effect = {
        "max_bin": params.get("tree_method") != "exact",
        "sampling_method": params.get("subsample") != 1,
        "feature_weights": any(value != 1 for name, value in params.items() if name.startswith("colsample")),
        "top_k": params.get("feature_selector") in ("greedy", "thrifty"),
        "scale_pos_weight": loss in _WEIGHS_POSITIVES,
        "missing": params["missing"] == params["missing"],
    }
    return {name: value for name, value in params.items() if value is not None and has_effect.get(name, True)}


def _for_true_hessians(params: dict[str, Any], factor: float) -> dict[str, Any]:
    """The same steps and splits from Hessians that are smaller by a factor."""
    if params["booster"] == "gblinear":  # its penalties move the optimum, which the Hessian does not
        powers = {"learning_rate": -1}
    else:
        powers = {"learning_rate": -1, "reg_lambda": -1, "min_child_weight": -1, "gamma": 1, "max_delta_step": 1}
    return params | {name: params[name] * factor**power for name, power in powers.items()}


def _convert_forest(params: dict[str, Any]) -> dict[str, Any]:
    """A random forest's `n_estimators` is the number of trees in its only round."""
    tree_count = params["n_estimators"]
    return params | {"n_estimators": 1, "num_parallel_tree": _ESTIMATORS_ROUNDS if tree_count is None else tree_count}


def _list_parameters(params: Any) -> list[tuple[str, Any]]:
    if hasattr(params, "get_xgb_params"):
        is_forest = any(cls.__name__ in ("XGBRFRegressor", "XGBRFClassifier") for cls in type(params).__mro__)
        return list((_convert_forest(params.get_params()) if is_forest else params.get_params()).items())
    if not isinstance(params, Mapping):
        return list(params)
    if {"n_estimators", "importance_type", "num_parallel_tree"} <= params.keys():  # the result of get_params()
        if list(params)[: len(_FOREST_PARAMETERS)] == _FOREST_PARAMETERS:
            return list(_convert_forest(dict(params)).items())
        if next(iter(params)) != "objective" and all(params.get(name) == value for name, value in _FOREST_DEFAULTS.items()):
            raise ValueError(
                "n_estimators is ambiguous: these are the defaults of XGBoost's random forests, where it counts the trees of "
                "one round. Pass the estimator itself, or set num_parallel_tree and n_estimators."
            )
    return list(params.items())


def from_xgboost_params(params: Any) -> dict[str, Any]:
    """The arguments for which `train(data=..., **arguments)` does what XGBoost does with these parameters.

    XGBoost's defaults are filled in, except the number of rounds. For softmax and Poisson, whose Hessians
    XGBoost inflates, the rate and the penalties are converted. What jboost lacks is refused by name.

    Args:
        params: What `xgboost.train` takes, one of XGBoost's estimators, or its `get_params()`.
    """
    pairs = _list_parameters(params)
    given = _by_name(pairs)
    loss = _read_loss(given.get("objective", "reg:squarederror"))
    if "n_estimators" in dict(pairs):
        given.setdefault("n_estimators", _ESTIMATORS_ROUNDS)
    if loss == "count:poisson":
        given.setdefault("max_delta_step", _POISSON_STEP)
    arguments = _read_hyperparameters(given, loss)
    Params(**arguments)  # so that an error shows the value as it was given

    if loss == "count:poisson":
        arguments = _for_true_hessians(arguments, math.exp(given["max_delta_step"]))
    elif loss.startswith("multi:"):
        arguments = _for_true_hessians(arguments, 2)
        if "base_score" in arguments:  # raw in XGBoost, while jboost inverts the softmax
            arguments["base_score"] = (np.exp if loss == "multi:softprob" else np.asarray)(arguments["base_score"]).tolist()
    extra = {name: given.get(name) for name in _FOR_TRAIN} | {
        "metrics": _read_metrics(given["metrics"], loss),
        "loss_params": {ours: given[theirs] for theirs, ours in LOSS_PARAMS.get(loss, {}).items() if theirs in given},
    }
    return (
        {"loss": loss}
        | arguments
        | {name: value for name, value in extra.items() if value or (name, value) == ("n_estimators", 0)}
    )
