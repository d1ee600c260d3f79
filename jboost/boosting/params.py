"""Every hyperparameter, declared once."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jboost.boosting.combinations import can_prune, refuse_senseless
from jboost.data.dataset import DEFAULT_MAX_BIN
from jboost.kernels.layout import MAX_CODES
from jboost.support import is_traced, suggest

_DEFAULT_ROUNDS = 500
_DERIVED = ("n_estimators", "prune_noise")  # the constructor resolves their None from the other hyperparameters
_FINE_BINS = 4  # for each one of `max_bin`, from which "approx" picks its cuts
OTHER_NAMES = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "lambda_": "reg_lambda",
    "lambda_l2": "reg_lambda",
    "alpha": "reg_alpha",
    "lambda_l1": "reg_alpha",
    "min_split_loss": "gamma",
    "num_boost_round": "n_estimators",
    "num_round": "n_estimators",
    "num_leaves": "max_leaves",
    "num_class": "n_outputs",
    "seed": "random_state",
    "nthread": "n_jobs",
    "evals": "eval_set",
    "eval_metric": "metrics",
    "xgb_model": "init_model",
}


def _declare(default: Any, doc: str, accepts: Callable[[Any], bool], wanted: str, *, traced: bool = False) -> Any:
    return dataclasses.field(default=default, metadata={"doc": doc, "accepts": accepts, "wanted": wanted, "static": not traced})


def _is_scalar(value: Any, kinds: str) -> bool:
    return (
        isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
        and np.ndim(value) == 0
        and np.asarray(value).dtype.kind in kinds
    )


def _number(default: float | None, doc: str, *, above: float | None = None, at_most: float = math.inf) -> Any:
    def accepts(value: Any) -> bool:
        return (
            _is_scalar(value, "iuf")
            and (value >= 0 if above is None else value > above)
            and value <= at_most
            and math.isfinite(value)
        )

    wanted = "a number " + ("from 0" if above is None else f"above {above}") + (f" up to {at_most}" if at_most < math.inf else "")
    return _declare(default, doc, accepts, wanted, traced=True)


def _count(default: int | None, doc: str, *, least: int = 0, most: int = 2**31 - 1, traced: bool = False) -> Any:
    wanted = f"a whole number from {least}" + (f" to {most:,}" if most < 2**31 - 1 else "")
    return _declare(default, doc, lambda value: _is_scalar(value, "iu") and least <= value <= most, wanted, traced=traced)


def _choice(default: Any, doc: str, *choices: Any) -> Any:
    return _declare(
        default, doc, lambda value: isinstance(value, str | bool) and value in choices, " or ".join(map(repr, choices))
    )


def _by_feature(doc: str) -> Any:
    return _declare(None, doc, lambda value: hasattr(value, "__len__"), "a list or a dict")


def _is_finite(value: Any) -> bool:
    return np.ndim(value) <= 1 and np.asarray(value).dtype.kind in "iuf" and bool(np.isfinite(value).all())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Params:
    """The hyperparameters, under the names of XGBoost's scikit-learn interface.

    An explicit number means what it means in XGBoost. `None` stands for a default that is relative to
    the data. As a pytree, its leaves are the numbers that can be traced.
    """

    n_estimators: int = _count(None, "Rounds of boosting. None is 500, with `prune_noise`.")
    learning_rate: Any = _declare(
        0.1,
        "The share of each round's step that is taken; or a schedule, such as optax's, of the round's number from 0.",
        lambda value: callable(value) or (_is_scalar(value, "iuf") and 0 <= value < math.inf),
        "a number from 0, or a function of the round",
        traced=True,
    )
    booster: str = _choice("gbtree", "Trees, trees with dropout, or a linear model.", "gbtree", "dart", "gblinear")
    base_score: Any = _declare(
        None,
        "The start, on the prediction's scale if the link has an inverse. None minimises the loss. "
        "`'newton'` is one Newton step from a raw score of 0.",
        lambda value: value == "newton" if isinstance(value, str) else _is_finite(value),
        "a finite number, one for each output, or 'newton'",
        traced=True,
    )

    max_depth: int = _count(6, "The most splits on a path; 0 is no limit.")
    max_leaves: int = _count(0, "The most leaves in a tree; 0 is no limit.")
    grow_policy: str = _choice(
        "depthwise",
        "Split the shallowest node first, the one with most gain, or a whole level by one rule.",
        "depthwise",
        "lossguide",
        "symmetric",
    )
    tree_method: str = _choice(
        "hist", "Cut at fixed quantiles, at quantiles of each round's curvature, or at every value.", "hist", "approx", "exact"
    )
    num_parallel_tree: int = _count(1, "Trees that a round averages, as in a random forest.", least=1)
    missing: Any = _declare(
        None, "A value of numeric features to treat as missing, besides NaN.", lambda value: _is_scalar(value, "iuf"), "a number"
    )
    max_bin: int = _count(DEFAULT_MAX_BIN, "The most bins for a numeric feature.", least=2, most=MAX_CODES)
    max_cat_to_onehot: int = _count(4, "A feature with fewer categories than this splits off one at a time.", least=1)
    max_cat_threshold: int = _count(64, "One side of a categorical split has fewer categories than this.", least=2)

    reg_lambda: Any = _number(
        None,
        "L2 penalty on leaf values. None is the curvature of 10 average rows; 30 past four outputs without `prune_noise`.",
    )
    reg_alpha: Any = _number(0.0, "L1 penalty on leaf values.")
    gamma: Any = _number(0.0, "The least gain for a split.")
    prune_noise: Any = _declare(
        None,
        "Undo the splits that noise could give. None is True unless `n_estimators` or early stopping is given.",
        lambda value: value in (0, 1),
        "True or False",
    )
    min_child_weight: Any = _number(0.0, "The least curvature in a leaf.")
    max_delta_step: Any = _number(0.0, "The largest leaf value before the learning rate; 0 is no limit.")
    scale_pos_weight: Any = _number(1.0, "Multiplies the weight of rows whose label is 1.", above=0)

    subsample: Any = _number(1.0, "The share of rows, or of groups, that each tree is grown on.", above=0, at_most=1)
    sampling_method: str = _choice(
        "uniform",
        "Draw rows evenly, by the size of their gradients, or with replacement.",
        "uniform",
        "gradient_based",
        "bootstrap",
    )
    colsample_bytree: Any = _number(1.0, "The share of features for each tree.", above=0, at_most=1)
    colsample_bylevel: Any = _number(1.0, "The share of a tree's features for each level.", above=0, at_most=1)
    colsample_bynode: Any = _number(1.0, "The share of a level's features for each node.", above=0, at_most=1)
    feature_weights: Any = _by_feature("How likely each feature is to be drawn: a list, or a dict by name or position.")
    monotone_constraints: Any = _by_feature("1, 0 or -1 for each feature, or a tuple of them by output: a list, or a dict.")
    interaction_constraints: Any = _by_feature("Lists of features. All features on a path lie in one list.")

    rate_drop: Any = _number(0.0, "DART: the chance that a round leaves out an earlier one.", at_most=1)
    skip_drop: Any = _number(0.0, "DART: the chance that a round leaves out none.", at_most=1)
    one_drop: bool = _declare(False, "DART: leave out at least one.", lambda value: value in (0, 1), "True or False")
    sample_type: str = _choice("uniform", "DART: drop rounds evenly, or by their weight.", "uniform", "weighted")
    normalize_type: str = _choice("tree", "DART: a new round weighs as one dropped round, or as all of them.", "tree", "forest")

    updater: str = _choice("shotgun", "Linear: move several coefficients at once, or one at a time.", "shotgun", "coord_descent")
    feature_selector: str = _choice(
        "cyclic", "Linear: the order of features.", "cyclic", "shuffle", "random", "greedy", "thrifty"
    )
    top_k: int = _count(0, "Linear: the features that 'greedy' or 'thrifty' moves in a round; 0 is all.")

    curvature: str = _choice(
        "auto",
        "Newton's step where it is sound and else a search; always Newton's; or always a search after first-order splits.",
        "auto",
        "newton",
        "constant",
    )
    multi_strategy: str | None = _choice(
        None,
        "Several outputs share one tree, or get one each. None shares one where it can.",
        "multi_output_tree",
        "one_output_per_tree",
    )
    random_state: Any = _count(0, "Seeds all that is random.", most=2**32 - 1, traced=True)

    _derived = ()  # those of `_DERIVED` that were not given

    def __new__(cls, **given: Any) -> "Params":
        for name in given.keys() - FIELDS.keys():
            advice = f" It is called {OTHER_NAMES[name]!r} here." if name in OTHER_NAMES else suggest(name, FIELDS)
            raise TypeError(f"There is no hyperparameter {name!r}.{advice}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            value = getattr(self, name)
            if value is None or (name == "tree_method" and value == "auto") or (name == "missing" and value != value):
                object.__setattr__(self, name, field.default)
            elif isinstance(value, jax.core.Tracer) or (name == "base_score" and is_traced(value)):
                if field.metadata["static"]:
                    raise TypeError(f"{name} is traced, but it decides shapes. Pass a Python value.")
            elif value is not field.default and not field.metadata["accepts"](value):
                raise ValueError(f"{name} is {value!r}. Pass {field.metadata['wanted']}.")
        refuse_senseless(self)
        object.__setattr__(self, "_derived", tuple(name for name in _DERIVED if getattr(self, name) is None))
        if self.prune_noise is None:
            object.__setattr__(self, "prune_noise", self.n_estimators is None and can_prune(self))
        if self.n_estimators is None:
            object.__setattr__(self, "n_estimators", _DEFAULT_ROUNDS)

    def bins_for(self, n_rows: int) -> int:
        """The `max_bin` that the data is binned for."""
        if self.booster == "gblinear":
            return 2
        return {"hist": self.max_bin, "approx": min(_FINE_BINS * self.max_bin, MAX_CODES), "exact": n_rows + 2}[self.tree_method]

    def replace(self, **changes: Any) -> "Params":
        """A copy with other values, as if they had been passed to the constructor."""
        unset: dict[str, Any] = dict.fromkeys(self._derived)
        return dataclasses.replace(self, **unset | changes)

    def is_set(self, name: str) -> bool:
        """Whether a hyperparameter may differ from its default."""
        value, default = getattr(self, name), FIELDS[name].default
        return value is not default and (default is None or isinstance(value, jax.core.Tracer) or bool(value != default))


FIELDS = {field.name: field for field in dataclasses.fields(Params)}
_STATIC = [name for name, field in FIELDS.items() if field.metadata["static"]]
_TRACED = [name for name in FIELDS if name not in _STATIC]


def _flatten(params: Params) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    """A string in a traced field, such as base_score="newton", is static."""
    strings = {name: value for name in _TRACED if isinstance(value := getattr(params, name), str)}
    leaves = [(jax.tree_util.GetAttrKey(name), None if name in strings else getattr(params, name)) for name in _TRACED]
    return leaves, (tuple(strings.items()), params._derived, *(getattr(params, name) for name in _STATIC))


def _unflatten(fixed: tuple[Any, ...], leaves: Any) -> Params:
    """Unchecked, since JAX fills pytrees with gradients and placeholders."""
    params = object.__new__(Params)
    strings, *static_values = fixed
    vars(params).update(zip(["_derived", *_STATIC, *_TRACED], (*static_values, *leaves), strict=True))
    vars(params).update(strings)
    return params


jax.tree_util.register_pytree_with_keys(Params, _flatten, _unflatten)
