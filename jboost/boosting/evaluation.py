"""Data sets on which the loss and metrics are followed from round to round, on the device."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jboost import kernels
from jboost.boosting.problem import Problem
from jboost.boosting.resuming import scores_of
from jboost.boosting.round import Update
from jboost.boosting.state import State
from jboost.data.dataset import Dataset, as_dataset
from jboost.data.row_values import offset_for_outputs
from jboost.data.shards import Shards, all_labels
from jboost.kernels.backend import ROWS_AXIS, Backend
from jboost.kernels.fixed_point import row_sum
from jboost.kernels.layout import Keys, Scores
from jboost.loss.calculus import Loss
from jboost.loss.frozen import Frozen, abstract, freeze
from jboost.loss.links import keywords_of
from jboost.loss.rows import Rows, pad_scores, read_rows, score_dtype
from jboost.metrics.declaration import Metric
from jboost.model.linear import add_linear
from jboost.model.model import Model
from jboost.sharding import evened
from jboost.support import AnyArray, pytree


def name_eval_sets(eval_set: Any) -> dict[str, Any]:
    """One set is named "valid". Several come in a dict, or in a list, which numbers them."""
    if isinstance(eval_set, list) and all(isinstance(one, Dataset | tuple) for one in eval_set):
        eval_set = {"valid" if len(eval_set) == 1 else f"valid_{number}": one for number, one in enumerate(eval_set)}
    named = eval_set if isinstance(eval_set, Mapping) else {} if eval_set is None else {"valid": eval_set}
    return {str(name): one for name, one in named.items()}


def read_eval_sets(eval_set: Any, may_be_empty: bool) -> dict[str, Dataset]:
    named = name_eval_sets(eval_set)
    return {name: as_dataset(one, f"eval_set {name!r}", may_be_empty=may_be_empty) for name, one in named.items()}


@pytree
class Metrics:
    """The link and all metrics as one program, with the rows that it reads."""

    program: Frozen
    inputs: Any
    positions: Int32[AnyArray, " rows"] | None  # of the rows, among those of all shards

    def __call__(self, scores: Scores, loss_params: dict[str, Any]) -> Float[Array, " metrics"]:
        if self.positions is not None:  # a metric may compare any two rows
            scores = jax.lax.all_gather(scores, ROWS_AXIS, tiled=True)[self.positions]
        return self.program(scores, loss_params, self.inputs)


def bind_metrics(
    metrics: list[Metric], problem: Problem, shards: Shards, backend: Backend, sizes: tuple[int, ...] = ()
) -> Metrics | None:
    """Metrics see neither padding nor rows of weight 0. The program serves any of these `sizes` of data."""
    if not metrics:
        return None
    data, positions = all_labels(shards, backend)
    scores = jax.ShapeDtypeStruct((data.padded_rows, problem.n_outputs), score_dtype())
    counted = np.arange(len(data)) if data.sample_weight is None else np.flatnonzero(data.sample_weight)
    rows, sizes = read_rows(data, "row"), sizes or (len(counted),)
    group, kept = (
        None if values is None else np.pad(values, (0, data.padded_rows - len(values))).astype(np.int32)
        for values in (data.group, counted)
    )
    inputs = jax.device_put(
        (
            (rows.y, rows.weight, rows.extras, group),
            None if data.sample_weight is None else kept,
            np.int32(sizes.index(len(counted))),
        )
    )

    def measure(size: int, scores: Scores, loss_params: dict[str, Any], by_row: Any, kept: Array | None) -> Array:
        scores, y, weight, extras, group = jax.tree.map(
            lambda values: values[:size] if kept is None else values[kept[:size]], (scores, *by_row)
        )
        shared = problem.options | loss_params
        prediction, offered = problem.link(scores, shared), {**shared, **extras, "group": group}
        figures = []
        for one in metrics:
            wanted = keywords_of(one.function, 3).keys() - getattr(one.function, "keywords", {}).keys()
            try:
                figures.append(one(prediction, y, weight, **{name: value for name, value in offered.items() if name in wanted}))
            except jax.errors.JAXTypeError as error:
                raise TypeError(
                    f"The metric {one.name!r} cannot be traced. Write it with jax.numpy, and jnp.where in place of `if`."
                ) from error
            if jnp.ndim(figures[-1]):
                raise TypeError(
                    f"The metric {one.name!r} returns shape {jnp.shape(figures[-1])}. Return one number for all rows."
                )
        return jnp.stack(figures).astype(scores.dtype)

    def measure_any(scores: Scores, loss_params: dict[str, Any], inputs: Any) -> Array:
        return jax.lax.switch(inputs[2], [functools.partial(measure, size) for size in sizes], scores, loss_params, *inputs[:2])

    return Metrics(freeze(measure_any, *abstract((scores, problem.params, inputs))), inputs, positions)


@pytree
class Watched:
    keys: Keys
    loss: Loss
    rows: Rows
    metrics: Metrics | None

    def updated(self, scores: Scores, update: Update, is_categorical: Array) -> Scores:
        trees, dropout = update
        if dropout is not None:
            scores += (dropout.old_factor - 1) * dropout.contribution(scores, self.keys, is_categorical)
        rules = trees.rules(is_categorical, self.keys.shape[-1])
        return add_linear(
            kernels.add_leaf_values(scores, self.keys, rules, trees.value, jnp.int32(len(trees.left))), self.keys, trees.linear
        )

    def figures(self, scores: Scores, loss_params: dict[str, Any]) -> Float[Array, " figures"]:
        """The loss, then each metric."""
        mean_loss = row_sum(self.loss.with_params(loss_params).values(scores, self.rows)) / self.loss.total_weight(self.rows)
        return mean_loss[None] if self.metrics is None else jnp.concatenate([mean_loss[None], self.metrics(scores, loss_params)])


def watch(shards: Shards, state: State, problem: Problem, metrics: list[Metric], sizes: tuple[int, ...]) -> list[Watched]:
    (loss, rows), backend = problem.bind(shards), state.plan.backend
    keys, bound = (
        evened(backend, [part.keys(state.blueprint.schema) for part in shards.parts]),
        bind_metrics(metrics, problem, shards, backend, sizes),
    )
    return [Watched(own_keys, loss, own_rows, bound) for own_keys, own_rows in zip(keys, rows, strict=True)]


def first_scores(shards: Shards, name: str, state: State, init_model: Model | None) -> list[Scores]:
    data, start = shards.whole, np.asarray(state.start)
    if state.blueprint.needs_offset and data.offset is None:
        raise ValueError("there is no offset, but the training data has one. Pass Dataset(X, y, offset=...); 0 will do.")
    offset_output = (init_model or state).blueprint.offset_output
    offset = np.zeros((len(data), 1)) if data.offset is None else offset_for_outputs(data.offset, len(start), offset_output)
    scores = scores_of(init_model, data, name, state.plan.backend.threads) if init_model else start + offset.astype(start.dtype)
    return [pad_scores(own, shards.parts[0].padded_rows) for own in shards.split(scores)]
