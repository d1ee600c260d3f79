"""`refresh`: a model's splits, with statistics and leaves from new data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost import kernels
from jboost.boosting.curvature import Undefined, approximate, weight_of_a_row
from jboost.boosting.leaves import Monotone, fit_leaves
from jboost.boosting.params import Params
from jboost.boosting.problem import read_problem, refuse_ambiguous
from jboost.boosting.resuming import resumed_loss_params, scores_of
from jboost.boosting.settings import Plan, Settings, learning_rates, make_settings
from jboost.boosting.state import on_host, refuse_undefined
from jboost.boosting.training import setting_for
from jboost.compiling import compiled
from jboost.data.dataset import as_dataset
from jboost.data.shards import shard
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.fixed_point import row_sum
from jboost.kernels.keys import SIGN
from jboost.kernels.layout import Keys, Scores
from jboost.loss.calculus import Loss
from jboost.loss.landscape import Assignment, Landscape, defined
from jboost.loss.objective import as_objective
from jboost.loss.rows import Rows, pad_scores
from jboost.model.model import Model
from jboost.model.slicing import get_class_labels, has_dropout, make_dropout_log, truncate_rounds
from jboost.tree.arrays import Trees, with_leaves
from jboost.tree.category_sets import CategorySets
from jboost.tree.gain import Bounds, Penalties, Scorer
from jboost.tree.passes import fold_up
from jboost.tree.pruning import can_merge_leaves, prune_trees

_FOR_STATISTICS = {"reg_lambda", "reg_alpha", "max_delta_step", "scale_pos_weight", "curvature"}
_FOR_LEAVES = {"learning_rate", "gamma", "monotone_constraints"}


def _gains(left: Array, gradients: Array, hessians: Array, penalties: Penalties) -> Array:
    """Of one tree's splits, from the sums of its leaves."""
    sums = fold_up(left, jnp.concatenate([gradients, hessians], axis=1), jnp.add)
    ones = jnp.ones(gradients.shape[1], gradients.dtype)
    scorer = Scorer(penalties, ones, jnp.int32(0), ones, 0 * ones[0], 0 * ones[0])
    return jnp.where(left > 0, scorer.gains(jnp.stack([sums[left], sums[left + 1]], axis=1), sums), 0)


@compiled
def _refresh(
    trees: Trees,
    keys: Keys,
    is_categorical: Array,
    loss: Loss,
    rows: Rows,
    scores: Scores,
    settings: Settings,
    rates: Array,
    *,
    plan: Plan,
    refits: bool,
) -> tuple[Trees, Array, Undefined]:
    """`trees` have the axes (rounds, members of a forest, outputs with a tree each)."""

    def run_round(scores: Scores, inputs: tuple[Trees, Array]) -> tuple[Scores, Any]:
        (forest, rate), before = inputs, loss.values(scores, rows)
        quadratic, undefined, _ = approximate(
            loss,
            rows,
            scores,
            loss.derivatives(scores, rows),
            settings,
            plan.curvature,
            weight_of_a_row(rows.weight),
            jnp.zeros((2, scores.shape[1]), scores.dtype),
        )

        def run_member(moved: Scores, own: Trees) -> tuple[Scores, Trees]:
            leaves, n_trees = kernels.find_leaves(keys, own.rules(is_categorical, keys.shape[-1])).T, len(own.left)
            landscape = Landscape(loss, rows, scores, Assignment(leaves, own.left.shape[1]))
            gradients, cover = map(landscape.sums, (quadratic.gradients, quadratic.hessians))
            values = own.value.transpose(1, 0, 2).reshape(cover.shape)
            if refits:
                step_size = rate / len(forest.left)
                free, signs = jnp.full_like(own.value, jnp.inf), settings.constraints.signs
                monotone = None if signs is None else Monotone.of(own, Bounds(-free, free), signs)
                values = fit_leaves(landscape, quadratic, before, rate, monotone, is_guarded=plan.curvature != "newton")[0] / len(
                    forest.left
                )
                is_allowed = jnp.bool_(monotone is None)
            else:  # the model does not hold its learning rates, so take the one that fits its leaves
                steps = defined(-gradients / (cover + quadratic.penalties.reg_lambda[None]))
                step_size = defined(jnp.abs(values).sum() / jnp.abs(steps).sum())
                is_allowed = own.reg_lambda >= 0
            is_mergeable = is_allowed & can_merge_leaves(values, gradients, cover, quadratic.penalties, step_size, n_trees)
            by_tree = jax.tree.map(
                lambda field: jnp.stack(jnp.split(field, n_trees, axis=-1)), (gradients, cover, quadratic.penalties)
            )
            new = with_leaves(own, values, cover, quadratic.penalties.reg_lambda, is_mergeable)._replace(
                gain=jax.vmap(_gains)(own.left, *by_tree)
            )
            return moved + landscape.assignment.spread(values), new if refits else new._replace(weight=own.weight)

        scores, forest = lax.scan(run_member, scores, forest)
        return scores, (forest, row_sum(loss.values(scores, rows)) / loss.total_weight(rows), undefined)

    with plan.backend.activate():
        return lax.scan(run_round, scores, (trees, rates))[1]


def _compact_keys(keys: Any, is_categorical: np.ndarray, sets: CategorySets) -> Array:
    codes = keys[..., -1] ^ SIGN
    compact = jnp.asarray(sets.compact_codes).at[codes].get(mode="clip").astype(jnp.uint32) ^ SIGN
    is_category = is_categorical[None] & (codes < 32 * sets.word_count)
    return jnp.asarray(keys).at[..., -1].set(jnp.where(is_category, compact, keys[..., -1]))


def refresh(
    model: Model,
    loss: Any,
    data: Any,
    *,
    leaves: bool = False,
    loss_params: Mapping[str, Any] | None = None,
    device: Any = None,
    n_jobs: int | None = None,
    **params: Any,
) -> Model:
    """A model with the same splits and start, whose gains and covers are those of `data`.

    Args:
        leaves: Whether to fit the leaf values again too, round by round.
        **params: The penalties and `curvature`; with `leaves`, also `learning_rate`, `monotone_constraints`,
            and `gamma`, which first removes the splits that `model.prune(gamma)` would.
    """
    if not isinstance(model, Model) or model.trees.linear.shape[1]:
        raise TypeError("refresh takes a Model of trees first, then the loss and the data.")
    refuse_ambiguous(loss, params, loss_params)
    given, device = Params(**params).replace(prune_noise=False), find_device(device)
    if unused := [
        name
        for name in params
        if params[name] is not None and given.is_set(name) and name not in _FOR_STATISTICS | (_FOR_LEAVES if leaves else set())
    ]:
        raise ValueError(
            f"{unused[0]} has no effect on refresh{' without leaves=True' if unused[0] in _FOR_LEAVES else ''}. Leave it out."
        )
    data, schema, backend = as_dataset(data, "data"), model.blueprint.schema, Backend.choose(n_jobs, device)
    with setting_for(data, backend, device, model):
        if given.is_set("gamma"):
            model = dataclasses.replace(model, trees=prune_trees(model.trees, given.gamma), given_thresholds=None)
        keys = data.keys(schema)
        if isinstance(model.trees.categories, CategorySets):
            keys = _compact_keys(keys, schema.is_categorical, model.trees.categories)
        problem = read_problem(
            loss, data, given, resumed_loss_params(model, as_objective(loss), loss_params), model.n_outputs, backend
        )
        bound, (rows,) = problem.bind(shard(data, backend))
        settings, plan = make_settings(given, schema, len(data), model.n_outputs, backend)
        scores, n_turns = (
            pad_scores(scores_of(truncate_rounds(model, 0), data, "", backend.threads), data.padded_rows),
            model.n_outputs // model.leaves.shape[2],
        )
        axes = (model.n_estimators, model.blueprint.trees_per_round // n_turns, n_turns)
        trees = jax.tree.map(
            lambda field: field.reshape(*axes, *field.shape[1:]).astype(scores.dtype if field.dtype.kind == "f" else field.dtype),
            model._dense.trees,
        )
        rates = learning_rates(given, 0, model.n_estimators)
        trees, losses, undefined = _refresh(
            trees, keys, schema.is_categorical, bound, rows, scores, settings, rates, plan=plan, refits=leaves
        )
    for number, (count, row) in enumerate(zip(*map(np.asarray, undefined), strict=True)):
        refuse_undefined(number, Undefined(count, row))
    statistics = {
        name: np.asarray(getattr(trees, name)).reshape(getattr(model.trees, name).shape)
        for name in ("value", "gain", "cover", "reg_lambda", "weight")
    }
    # Every round was computed with the last weights and `loss_params`, so a slice has nothing to restore.
    carry = get_class_labels(model.carry)
    if has_dropout(model) and not leaves:
        carry["dropout"] = make_dropout_log(model.n_estimators)
    refreshed = dataclasses.replace(
        model,
        trees=model.trees._replace(**statistics, linear=model.trees.linear.astype(losses.dtype)),
        start=model.start.astype(losses.dtype),
        loss_params=model.loss_params | bound.params if leaves else model.loss_params,
        history={"train": {"loss": losses}},
        carry=carry,
    )
    return on_host(refreshed)
