"""One round of boosting, as a pure function."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jboost.boosting import dart
from jboost.boosting.curvature import Quadratic, Undefined, approximate
from jboost.boosting.learnable import learn
from jboost.boosting.leaves import Monotone, Outcome, fit_leaves
from jboost.boosting.linear import linear_step
from jboost.boosting.sampling import GroupNumbers, draw_rows
from jboost.boosting.settings import Plan, Settings
from jboost.boosting.structure import grow_trees
from jboost.data.binning import Binned
from jboost.kernels.fixed_point import row_sum
from jboost.kernels.layout import Keys, Scores
from jboost.loss.calculus import Loss
from jboost.loss.frozen import Frozen
from jboost.loss.landscape import Assignment, Landscape, defined
from jboost.loss.rows import Rows
from jboost.model.linear import Design
from jboost.randomness import derive
from jboost.support import AnyArray, pytree, static
from jboost.transforms import held_fixed, with_slope_of
from jboost.tree.arrays import Trees, blank_trees, with_leaves
from jboost.tree.pruning import can_merge_leaves


class Info(NamedTuple):
    """What a round reports."""

    loss: Float[Array, ""]  # the weighted mean over the training rows, after the round
    n_leaves: Int32[Array, ""]
    undefined: Undefined


class Position(NamedTuple):
    """What one round hands to the next."""

    loss: Loss
    scores: Scores
    row_losses: Float[Array, " rows"]
    round: Int32[AnyArray, ""]
    optimizer_states: dict[str, Any]
    coefficients: Float[AnyArray, "_ outputs"]  # of a linear model
    first_noise: Float[AnyArray, "2 outputs"]


class Equipment(NamedTuple):
    """What only some fits need."""

    groups: GroupNumbers | None
    keys: Keys | None  # of the training rows, for DART
    design: Design | None
    optimizer: Frozen | None


@pytree
class Task:
    """What all rounds read and none changes."""

    binned: Binned
    rows: Rows
    settings: Settings
    equipment: Equipment
    weight_of_a_row: Float[Array, ""]
    total_weight: Float[Array, ""]
    plan: Plan = static()


class Update(NamedTuple):
    trees: Trees
    dropout: dart.Dropout | None


def _summed_loss(loss: Loss, scores: Scores, rows: Rows) -> Array:
    return row_sum(loss.values(scores, rows))


def _outcome_at(loss: Loss, scores: Scores, rows: Rows) -> Outcome:
    by_row = lax.stop_gradient(loss.values(scores, rows))
    return Outcome(by_row, row_sum(by_row))


def _fit_trees(
    task: Task, position: Position, quadratic: Quadratic, rate: Array, seed: Array, is_guarded: bool
) -> tuple[Trees, Scores, Outcome]:
    """One tree, or one for each output; what they add to the scores; and the loss if that were added."""
    rows, settings, plan, factors = task.rows, task.settings, task.plan, None
    if settings.subsample is not None:
        draw = held_fixed(functools.partial(draw_rows, method=plan.sampling_method))
        factors = draw(quadratic, rows, task.equipment.groups, settings.subsample, seed)
    trees, leaves, bounds = held_fixed(functools.partial(grow_trees, plan=plan))(
        task.binned, rows, factors, quadratic, settings, seed
    )
    monotone = None if bounds is None else Monotone.of(trees, bounds, settings.constraints.signs)

    landscape = Landscape(position.loss, rows, position.scores, Assignment(leaves, plan.growth.n_nodes), factors)
    values, cover, outcome, gradients = fit_leaves(
        landscape, quadratic, position.row_losses, rate, monotone, is_guarded=is_guarded
    )
    is_mergeable = monotone is None and can_merge_leaves(values, gradients, cover, quadratic.penalties, rate, len(trees.left))
    values = defined(values / plan.num_parallel_tree) if plan.num_parallel_tree > 1 else values
    trees = with_leaves(trees, values, cover, quadratic.penalties.reg_lambda, is_mergeable)
    return trees, landscape.assignment.spread(values), outcome


def _fit_forest(
    task: Task, position: Position, quadratic: Quadratic, rate: Array, seed: Array, is_guarded: bool
) -> tuple[Trees, Scores, Outcome | None]:
    """The round's trees and the new scores, with their loss if it is known."""
    if task.plan.num_parallel_tree == 1:
        trees, moves, outcome = _fit_trees(task, position, quadratic, rate, seed, is_guarded)
        return trees, position.scores + moves, outcome

    def add_member(scores: Scores, member: Array) -> tuple[Scores, Trees]:
        trees, moves, _ = _fit_trees(task, position, quadratic, rate, derive(seed, member), is_guarded)
        return scores + moves, trees

    scores, forest = lax.scan(add_member, position.scores, jnp.arange(task.plan.num_parallel_tree))
    return jax.tree.map(lambda field: field.reshape(field.shape[0] * field.shape[1], *field.shape[2:]), forest), scores, None


def _fit_linear(task: Task, position: Position, quadratic: Quadratic, rate: Array, seed: Array) -> tuple[Trees, Scores, None]:
    """A round of a linear model is a tree of one leaf, for the intercept, with linear terms."""
    assert task.equipment.design is not None
    loss, scores, settings = position.loss, position.scores, task.settings
    intercept, steps, moves = linear_step(
        task.equipment.design, position.coefficients, loss, task.rows, scores, quadratic, settings, rate, seed, task.plan
    )
    trees = blank_trees(1, 1, 0, len(intercept), scores.dtype)
    return trees._replace(value=intercept[None, None], linear=steps[None]), scores + moves, None


def boost(
    task: Task, position: Position, past: Trees, rate: Array, derivatives: tuple[Scores, Scores] | None
) -> tuple[Position, Update, Info]:
    """Where the next round starts, and what this one did to the model. Only DART reads the `past` trees."""
    constants = {name: np.bool_(value) for name, value in task.plan.constant_switches}
    task = dataclasses.replace(task, settings=task.settings._replace(**constants))  # type: ignore[arg-type]
    rows, settings, plan, loss, dropout = task.rows, task.settings, task.plan, position.loss, None
    seed, mode = derive(settings.seed, position.round), plan.curvature if derivatives is None else "newton"
    if task.equipment.keys is not None:
        dropout = dart.drop(past, position.round, plan.trees_per_round, rate, settings, seed, plan)
        dropped = dropout.contribution(position.scores, task.equipment.keys, task.binned.store.layout.is_categorical)
        position = position._replace(scores=position.scores - dropped)
        position = position._replace(row_losses=_outcome_at(loss, position.scores, rows).by_row)

    derivatives = derivatives or loss.derivatives(position.scores, rows)
    quadratic, undefined, first_noise = approximate(
        loss, rows, position.scores, derivatives, settings, mode, task.weight_of_a_row, position.first_noise
    )
    position = position._replace(first_noise=first_noise)
    if plan.booster == "gblinear":
        trees, scores, outcome = _fit_linear(task, position, quadratic, rate, seed)
        position = position._replace(coefficients=position.coefficients + trees.linear[0])
    else:
        trees, scores, outcome = _fit_forest(task, position, quadratic, rate, seed, mode != "newton")
    if dropout is not None:
        scores = position.scores + dropout.old_factor * dropped + dropout.new_factor * (scores - position.scores)
        trees, outcome = dart.scaled(trees, dropout.new_factor), None
    if task.equipment.optimizer is not None:
        loss, states = learn(task.equipment.optimizer, position.optimizer_states, loss, scores, rows, task.total_weight)
        position, outcome = position._replace(loss=loss, optimizer_states=states), None

    by_row, total = outcome or _outcome_at(loss, scores, rows)
    info = Info(
        with_slope_of(total, _summed_loss, loss, scores, rows) / task.total_weight,
        jnp.sum(trees.left > 0, dtype=jnp.int32) + len(trees.left),
        undefined,
    )
    return position._replace(scores=scores, row_losses=by_row, round=position.round + 1), Update(trees, dropout), info
