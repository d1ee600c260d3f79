"""A fit between two rounds, and how one begins."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jboost.boosting.curvature import Undefined, weight_of_a_row
from jboost.boosting.learnable import start_learning
from jboost.boosting.params import Params
from jboost.boosting.problem import Problem
from jboost.boosting.round import Equipment, Info, Position, Task, Update, boost
from jboost.boosting.sampling import GroupNumbers
from jboost.boosting.settings import Plan, Settings, learning_rates, make_settings
from jboost.boosting.starting import Origin, begin
from jboost.data.binning import Binned
from jboost.data.dataset import Dataset
from jboost.data.shards import Shards
from jboost.kernels.backend import Backend
from jboost.kernels.layout import Scores, SparseKeys
from jboost.loss.calculus import Loss
from jboost.loss.links import squeeze_outputs
from jboost.loss.recorded_link import record_link
from jboost.loss.rows import Rows, padded, score_dtype
from jboost.model.linear import Design
from jboost.model.model import Blueprint, Model
from jboost.model.slicing import make_dropout_log, truncate_rounds
from jboost.sharding import evened
from jboost.support import AnyArray, is_traced, pytree, static
from jboost.tree.arrays import Trees, blank_trees, trimmed


class Progress(NamedTuple):
    """All that a round changes."""

    position: Position
    n_stored: Int32[AnyArray, ""]  # rounds in `trees` and `losses`, which have room for a fixed number
    trees: Trees
    losses: Float[AnyArray, " rounds"]


@pytree
class State:
    """A fit between two rounds. It is a pytree whose shapes never change."""

    progress: Progress
    start: Float[Array, " outputs"]
    scales: Float[Array, "features 2"]
    learning_rates: Float[Array, " rounds"]
    settings: Settings
    equipment: Equipment
    scale_pos_weight: Any
    plan: Plan = static()
    blueprint: Blueprint = static()
    n_rows: int = static()
    max_bin: int = static()

    @property
    def round(self) -> Int32[Array, ""]:
        """The number of rounds so far."""
        return self.progress.position.round

    @property
    def scores(self) -> Array:
        """The raw scores of the training rows, offset included."""
        return squeeze_outputs(self.progress.position.scores[..., : self.n_rows, :])

    def assemble(self, trees: Trees, position: Position, history: dict[str, dict[str, Any]]) -> Model:
        carry: dict[str, Any] = {"optimizer": position.optimizer_states} if position.optimizer_states else {}
        if not is_traced(position.first_noise) and np.asarray(position.first_noise).any():
            carry["noise"] = position.first_noise
        if self.equipment.keys is not None:
            carry["dropout"] = make_dropout_log(0)
        return Model(trees, self.start, self.scales, position.loss.params, history, carry, self.blueprint)

    @property
    def model(self) -> Model:
        """The model so far. While the round is traced, the trees still to come are there too, and blank."""
        position, n_stored, trees, losses = self.progress
        model = self.assemble(trees, position, {"train": {"loss": losses}})
        if is_traced(n_stored):  # there is no raising an error here, so a lost round shows as NaN
            return dataclasses.replace(model, start=jnp.where(n_stored > len(losses), jnp.nan, self.start))
        refuse_overflow(int(np.max(n_stored)), losses.shape[-1])
        if n_stored.ndim:  # a batch of states, as `vmap` returns
            return model
        model = truncate_rounds(model, int(n_stored))
        return model if is_traced(model) else on_host(model)


def on_host(model: Model) -> Model:
    """A trimmed copy in NumPy arrays."""
    return jax.tree.map(np.array, dataclasses.replace(model, trees=trimmed(model.trees, model.n_trees)))


def refuse_overflow(n_rounds: int, room: int) -> None:
    if n_rounds > room:
        raise ValueError(f"This state has room for {room} rounds, not {n_rounds}. Pass a larger n_estimators to init.")


def refuse_undefined(number: int, undefined: Undefined) -> None:
    if int(undefined.n_rows):
        raise FloatingPointError(
            f"In round {number + 1} the gradient of the loss is not finite in {int(undefined.n_rows):,} of the rows, such as row "
            f"{int(undefined.first_row)}. The likely cause is sqrt, log, a power or a division at 0. That includes the "
            "unused branch of a jnp.where, so make its argument safe too: jnp.log(jnp.where(x > 0, x, 1))."
        )


def make_task(binned: Binned, rows: Rows, loss: Loss, settings: Settings, equipment: Equipment, plan: Plan) -> Task:
    return Task(binned, rows, settings, equipment, weight_of_a_row(rows.weight), loss.total_weight(rows), plan)


def advance(
    task: Task, progress: Progress, rates: Array, derivatives: tuple[Scores, Scores] | None = None
) -> tuple[Progress, Update, Info]:
    """Run a round and store its trees."""
    position, n_stored, stored, losses = progress
    position, update, info = boost(task, position, stored, rates.at[n_stored].get(mode="clip"), derivatives)
    stored = stored if update.dropout is None else update.dropout.reweigh(stored)
    stored = jax.tree.map(
        lambda stack, new: lax.dynamic_update_slice_in_dim(stack, new, n_stored * len(new), axis=0), stored, update.trees
    )
    return Progress(position, n_stored + 1, stored, losses.at[n_stored].set(info.loss, mode="drop")), update, info


def _design(data: Dataset, params: Params) -> Design:
    if (categorical := np.flatnonzero(data.schema.is_categorical)).size:
        raise ValueError(
            f"{data.schema.label(categorical[0])} is categorical, which booster='gblinear' cannot use. Encode it as numbers."
        )
    keys = data.keys(data.schema)
    if isinstance(keys, SparseKeys) and (params.updater, params.feature_selector) != ("shotgun", "cyclic"):
        raise ValueError(
            "On sparse data all coefficients move together. Leave out updater and feature_selector, or pass X.toarray()."
        )
    design = jax.jit(Design.of, static_argnums=1)(keys, score_dtype())
    with jax.core.eval_context():
        if not is_traced(design) and not jnp.isfinite(design.values).all():
            raise ValueError("X has infinite values, which booster='gblinear' cannot use. Replace them with NaN or a number.")
    return design


def _equip(data: Dataset, params: Params, draws_rows: bool, optimizer: Any) -> Equipment:
    groups = None
    if data.group is not None and draws_rows:
        numbers = data.group, data.group if data.place is None else data.place.groups
        groups = GroupNumbers(*(padded(own, data.padded_rows, np.int32) for own in numbers))
    return Equipment(
        groups=groups,
        keys=data.keys(data.schema) if params.is_set("rate_drop") or params.one_drop else None,
        design=_design(data, params) if params.booster == "gblinear" else None,
        optimizer=optimizer,
    )


def start_states(
    problem: Problem,
    loss: Loss,
    rows: list[Rows],
    shards: Shards,
    params: Params,
    backend: Backend,
    room: Callable[[int], int],
    origin: Origin | None = None,
) -> list[State]:
    """One for each shard. `room` gives the rounds to make room for, from the bytes of one."""
    max_bin, dtype, n_outputs, data = params.bins_for(shards.n_rows), score_dtype(), problem.n_outputs, shards.parts[0]
    binned = data.binned(max_bin, backend)
    settings, plan = make_settings(params, data.schema, shards.n_rows, n_outputs, backend)
    optimizer, optimizer_states = start_learning(problem.optimizers, loss.params, origin.optimizer_states if origin else {})
    equipment = evened(backend, [_equip(part, params, settings.subsample is not None, optimizer) for part in shards.parts])
    words, width = binned.store.layout.category_words, 1 if plan.tree_for_each_output else n_outputs
    n_linear = len(data.schema.levels) * (params.booster == "gblinear")
    n_rounds = room(4 * plan.trees_per_round * (plan.growth.n_nodes * (8 + words + width) + n_linear * width))
    coefficients = np.zeros((n_linear, n_outputs), dtype) + (origin.coefficients.astype(dtype) if origin else 0)
    trees = blank_trees(n_rounds * plan.trees_per_round, plan.growth.n_nodes, words, width, dtype, n_linear)
    rates = learning_rates(params, 0, min(n_rounds, max(params.n_estimators, 1)))
    link = record_link(problem.link, n_outputs, loss.params, problem.options)
    blueprint = Blueprint(
        data.schema,
        link,
        plan.trees_per_round,
        data.offset is not None,
        problem.link_options,
        offset_output=problem.objective.offset_output,
    )
    begun, states = begin(problem, loss, rows, shards, params.base_score, origin, backend), []
    first_noise = np.zeros((2, n_outputs), dtype)
    if origin and params.prune_noise:
        first_noise += origin.get_first_noise(float(begun[0][3]))
    for (start, scores, row_losses, _), own, part in zip(begun, equipment, shards.parts, strict=True):
        position = Position(
            loss, scores, row_losses, np.int32(origin.round if origin else 0), optimizer_states, coefficients, first_noise
        )
        progress = Progress(position, np.int32(0), trees, np.zeros(n_rounds, dtype))
        states.append(
            State(
                progress,
                start,
                binned.scales,
                rates,
                settings,
                own,
                problem.scale_pos_weight,
                plan,
                blueprint,
                len(part),
                max_bin,
            )
        )
    return states
