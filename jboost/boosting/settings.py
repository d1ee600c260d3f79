"""Hyperparameters as the engine reads them: numbers that are traced, and the few facts that shape its code."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from jboost.boosting.by_feature import read_feature_weights, read_interactions, read_signs
from jboost.boosting.params import Params
from jboost.data.table import Schema
from jboost.kernels.backend import Backend
from jboost.loss.rows import score_dtype
from jboost.support import AnyArray, is_traced, padded_row_count, round_up
from jboost.tree.constraints import Constraints
from jboost.tree.grower import GrowthPlan, Limits
from jboost.tree.splits import CategoryLimits

MAX_EXACT_OUTPUTS = 4  # past this, a tree for all outputs searches a sketch of their gradients
_ALWAYS_ON = ("reg_lambda", "reg_alpha", "gamma", "min_child_weight", "max_delta_step", "rate_drop", "skip_drop")
_FEWEST_NODES = 128  # so that all depths up to the default share compiled code


class Settings(NamedTuple):
    """NaN stands for a default that is relative to the data, and None for a control that is off."""

    reg_lambda: Float[Array, ""]
    reg_alpha: Float[Array, ""]
    gamma: Float[Array, ""]
    min_child_weight: Float[Array, ""]
    max_delta_step: Float[Array, ""]
    rate_drop: Float[Array, ""]
    skip_drop: Float[Array, ""]
    subsample: Float[Array, ""] | None
    colsample_bytree: Float[Array, ""] | None
    prune_noise: Bool[AnyArray, ""]
    has_default_lambda: Bool[AnyArray, ""]
    seed: UInt32[Array, ""]
    limits: Limits
    constraints: Constraints


@dataclasses.dataclass(frozen=True)
class Plan:
    backend: Backend
    growth: GrowthPlan
    tree_for_each_output: bool
    trees_per_round: int
    n_quantiles: int  # for "approx"
    constant_switches: tuple[tuple[str, bool], ...]  # fields of `Settings` whose values are compiled in
    # The rest are hyperparameters as they were given.
    booster: str
    curvature: str
    tree_method: str
    sampling_method: str
    num_parallel_tree: int
    one_drop: bool
    sample_type: str
    normalize_type: str
    updater: str
    feature_selector: str
    top_k: int


def _as_scalar(value: Any, dtype: Any = None) -> Any:
    dtype = dtype or score_dtype()
    return jnp.asarray(value, dtype) if is_traced(value) else np.asarray(np.nan if value is None else value, dtype)


def learning_rates(params: Params, first_round: int, count: int) -> Float[AnyArray, " rounds"]:
    """For rounds numbered from 0. A schedule is called in Python, so it may be any function."""
    if not callable(params.learning_rate):
        rate = _as_scalar(params.learning_rate)
        return (jnp if is_traced(rate) else np).broadcast_to(rate, count)
    rates = [params.learning_rate(number) for number in range(first_round, first_round + count)]
    if is_traced(rates):
        return jnp.asarray(rates, score_dtype())
    if not all(0 <= rate < np.inf for rate in map(float, rates)):
        raise ValueError(
            f"The learning_rate schedule gives {min(map(float, rates))}. It must give a finite number from 0 for each round."
        )
    return np.array(rates, score_dtype())


def _plan_growth(params: Params, n_rows: int, is_accelerator: bool) -> tuple[GrowthPlan, Limits]:
    is_symmetric = params.grow_policy == "symmetric"
    max_leaves = 2**params.max_depth if is_symmetric else min(padded_row_count(n_rows), 2 ** min(params.max_depth or 30, 30))
    is_limited = 0 < params.max_leaves < max_leaves
    max_nodes = 2 * (params.max_leaves if is_limited else max_leaves) - 1
    n_nodes = 1 if params.booster == "gblinear" else round_up(max(max_nodes, 4 if is_symmetric else _FEWEST_NODES))
    level_count = n_nodes.bit_length() - 2  # of splits, in a full tree of this many nodes
    growth = GrowthPlan(
        n_nodes=n_nodes,
        order="depth_first" if not is_limited else "best_first" if params.grow_policy == "lossguide" else "breadth_first",
        is_symmetric=is_symmetric,
        has_wide_batches=is_accelerator,
        categories=CategoryLimits(params.max_cat_to_onehot, params.max_cat_threshold),
        level_count=level_count if is_accelerator and not is_limited and 0 < params.max_depth <= level_count else None,
    )
    return growth, Limits(_as_scalar(params.max_depth or max_nodes, np.int32), _as_scalar(max_nodes, np.int32))


def _has_tree_for_each_output(params: Params, n_outputs: int, signs: Any) -> bool:
    is_hidden_by_sketch = signs is not None and n_outputs > MAX_EXACT_OUTPUTS
    if is_hidden_by_sketch and params.multi_strategy == "multi_output_tree":
        raise ValueError(f"monotone_constraints with over {MAX_EXACT_OUTPUTS} outputs need multi_strategy='one_output_per_tree'.")
    return n_outputs > 1 and (is_hidden_by_sketch or params.multi_strategy == "one_output_per_tree")


def make_settings(params: Params, schema: Schema, n_rows: int, n_outputs: int, backend: Backend) -> tuple[Settings, Plan]:
    def if_on(name: str, *switches: str) -> Any:
        return _as_scalar(getattr(params, name)) if any(map(params.is_set, (name, *switches))) else None

    signs = read_signs(params.monotone_constraints, schema, n_outputs)
    interactions = read_interactions(params.interaction_constraints, schema)
    weights = read_feature_weights(params.feature_weights, schema)
    growth, limits = _plan_growth(params, n_rows, backend.is_accelerator)
    switches = {"prune_noise": bool(params.prune_noise), "has_default_lambda": params.reg_lambda is None}
    settings = Settings(
        **{name: _as_scalar(getattr(params, name)) for name in _ALWAYS_ON},
        subsample=if_on("subsample", "sampling_method"),
        colsample_bytree=if_on("colsample_bytree"),
        prune_noise=np.bool_(switches["prune_noise"]),
        has_default_lambda=np.bool_(switches["has_default_lambda"]),
        seed=_as_scalar(params.random_state, np.uint32),
        limits=limits,
        constraints=Constraints(signs, interactions, weights, if_on("colsample_bylevel"), if_on("colsample_bynode")),
    )
    for_each = _has_tree_for_each_output(params, n_outputs, signs)
    as_given = {field.name: getattr(params, field.name) for field in dataclasses.fields(Plan) if hasattr(params, field.name)}
    per_round = params.num_parallel_tree * (n_outputs if for_each else 1)
    max_bin = params.max_bin * (params.tree_method == "approx")
    # A CPU shares one program among their values. On an accelerator, the host would have to read each in every round.
    constant_switches = tuple(switches.items()) if backend.is_accelerator else ()
    return settings, Plan(backend, growth, for_each, per_round, max_bin, constant_switches, **as_given)
