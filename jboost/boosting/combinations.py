"""Refuses hyperparameters that the others would leave without effect."""

import dataclasses
from typing import Any

MAX_SYMMETRIC_DEPTH = 12

_FOR_DART = ("rate_drop", "skip_drop", "one_drop", "sample_type", "normalize_type")
_FOR_LINEAR = ("updater", "feature_selector", "top_k")
_FOR_ALL = (
    "booster",
    "n_estimators",
    "learning_rate",
    "base_score",
    "reg_lambda",
    "reg_alpha",
    "scale_pos_weight",
    "random_state",
    "missing",
    "prune_noise",
)
_COLUMN_SAMPLING = ("colsample_bytree", "colsample_bylevel", "colsample_bynode")


def can_prune(params: Any) -> bool:
    return params.booster != "gblinear" and params.grow_policy != "symmetric"


def refuse_senseless(params: Any) -> None:
    given = {field.name for field in dataclasses.fields(params) if params.is_set(field.name)}

    def refuse(names: Any, when: bool, reason: str) -> None:
        if when and (unused := sorted(given & set(names))):
            raise ValueError(f"{unused[0]} {reason}")

    is_linear, is_symmetric = params.booster == "gblinear", params.grow_policy == "symmetric"
    refuse(
        ["prune_noise"],
        params.prune_noise and not can_prune(params),
        "undoes single splits, which linear models and symmetric trees lack.",
    )
    refuse(_FOR_DART, params.booster != "dart", "is for booster='dart'. Pass that too, or leave it out.")
    refuse(
        _FOR_DART[1:],
        not given & {"rate_drop", "one_drop"},
        "has no effect while no trees are dropped. Pass rate_drop or one_drop.",
    )
    refuse(_FOR_LINEAR, not is_linear, "is for booster='gblinear'. Pass that too, or leave it out.")
    refuse(given - {*_FOR_ALL, *_FOR_LINEAR}, is_linear, "is for trees, and booster='gblinear' has none. Leave it out.")
    refuse(["top_k"], params.feature_selector not in ("greedy", "thrifty"), "needs feature_selector='greedy' or 'thrifty'.")
    is_ordered = params.feature_selector in ("cyclic", "shuffle")
    refuse(
        ["feature_selector"],
        params.updater == "shotgun" and not is_ordered,
        f"{params.feature_selector!r} needs updater='coord_descent'.",
    )
    refuse(
        ["max_bin"],
        params.tree_method == "exact",
        "has no effect with tree_method='exact', which tries every value. Leave it out.",
    )
    refuse(
        ["sampling_method"],
        params.sampling_method == "gradient_based" and "subsample" not in given,
        "'gradient_based' needs subsample below 1.",
    )
    refuse(
        ["feature_weights"],
        not given & set(_COLUMN_SAMPLING),
        f"weighs the sampling of columns. Pass one of {', '.join(_COLUMN_SAMPLING)}.",
    )
    refuse(
        ["max_leaves", "colsample_bynode"],
        is_symmetric,
        "cannot hold with grow_policy='symmetric', where a whole level shares one split.",
    )
    refuse(
        ["tree_method"],
        is_symmetric and params.tree_method == "exact",
        "'exact' moves and prunes single splits, so not with grow_policy='symmetric'.",
    )
    refuse(
        ["max_depth"],
        is_symmetric and not 0 < params.max_depth <= MAX_SYMMETRIC_DEPTH,
        f"must be from 1 to {MAX_SYMMETRIC_DEPTH} for symmetric trees.",
    )
