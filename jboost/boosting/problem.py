"""A user's loss, read once, and bound to each data set that it is computed on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jboost.boosting.learnable import Learnable
from jboost.boosting.params import Params
from jboost.data.dataset import Dataset
from jboost.data.shards import Shards
from jboost.hosts import gather
from jboost.kernels.backend import Backend
from jboost.loss.calculus import Loss
from jboost.loss.contract import check_labels, check_signature, count_outputs, read_loss_params, trace_loss
from jboost.loss.links import Link, as_link, keywords_of
from jboost.loss.objective import Objective, as_objective
from jboost.loss.rows import Rows, read_rows, score_dtype
from jboost.support import is_traced


def weigh_positives(data: Dataset, scale: Any) -> Dataset:
    """`scale` is `scale_pos_weight`, or None if that is not set."""
    if scale is None:
        return data
    if getattr(data.y, "ndim", 0) != 1 or not (
        is_traced(data.y) or np.isin(data.y, (-1, 0, 1)).all() or 0 <= data.y.min() <= data.y.max() <= 1
    ):
        raise ValueError("scale_pos_weight is for binary labels. For others, pass Dataset(X, y, sample_weight=...).")
    weight = (jax.numpy if is_traced((data.y, scale)) else np).where(data.y == 1, scale, 1.0)
    return data.replace(sample_weight=weight if data.sample_weight is None else weight * data.sample_weight)


@dataclasses.dataclass(frozen=True)
class Problem:
    objective: Objective
    link: Link
    params: dict[str, Any]
    options: dict[str, Any]
    n_outputs: int
    scale_pos_weight: Any
    optimizers: dict[str, Any]  # of the params that are learned

    def bind(self, shards: Shards) -> tuple[Loss, list[Rows]]:
        check_signature(self.objective, shards.whole, {*self.params, *self.options})
        check_labels(self.objective, shards.whole)
        whole = weigh_positives(shards.whole, self.scale_pos_weight)
        parts = [whole if part is shards.whole else weigh_positives(part, self.scale_pos_weight) for part in shards.parts]
        rows = [read_rows(part, self.objective.scope) for part in parts]
        return trace_loss(self.objective, whole, rows[0], self.params, self.options, self.n_outputs), rows

    @property
    def link_options(self) -> tuple[tuple[str, Any], ...]:
        return tuple((name, value) for name, value in self.options.items() if name in keywords_of(self.link.function))


def read_problem(
    loss: Any, data: Dataset, params: Params, loss_params: Mapping[str, Any] | None, n_outputs: int | None, backend: Backend
) -> Problem:
    objective = as_objective(loss)
    if objective.scope == "batch" and backend.mesh is not None:
        raise ValueError(
            f"The loss {objective.name} has scope='batch': it sees all rows at once, so it cannot be sharded. Pass one device."
        )
    if loss_params is not None and not isinstance(loss_params, Mapping):
        raise TypeError(f"loss_params is a {type(loss_params).__name__}. Pass a dict from the loss's keyword names to values.")
    learned = {name: value for name, value in (loss_params or {}).items() if isinstance(value, Learnable)}
    traced, options = read_loss_params(objective, {**(loss_params or {}), **{name: one.value for name, one in learned.items()}})
    if not_numbers := learned.keys() - traced.keys():
        raise TypeError(
            f"The Learnable {min(not_numbers)!r} holds more than numbers. Give it a number, an array, or a pytree of them."
        )
    traced |= jax.tree.map(lambda leaf: leaf.astype(score_dtype()), {name: traced[name] for name in learned})
    for_link = {
        name: value for name, value in objective.bound_keywords.items() if name in keywords_of(as_link(objective.link).function)
    }
    traced, options = (
        bound | given for bound, given in zip(read_loss_params(objective, for_link), (traced, options), strict=True)
    )
    if n_outputs is None:
        check_signature(objective, data, {*traced, *options})
        if callable(objective.n_outputs):
            check_labels(objective, data)
        n_outputs = max(gather(backend, count_outputs(objective, data, traced, options) if len(data) else 1))
    if not isinstance(n_outputs, int | np.integer) or n_outputs < 1:
        raise ValueError(f"n_outputs is {n_outputs!r}. Pass a whole number from 1.")
    if isinstance(objective.offset_output, int) and objective.offset_output >= n_outputs:
        raise ValueError(f"offset_output is {objective.offset_output}, but the loss has {n_outputs} outputs. Pass a lower index.")
    scale_pos_weight = params.scale_pos_weight if params.is_set("scale_pos_weight") else None
    optimizers = {name: one.optimizer for name, one in learned.items()}
    return Problem(objective, as_link(objective.link), traced, options, int(n_outputs), scale_pos_weight, optimizers)


def refuse_ambiguous(loss: Any, given: Mapping[str, Any], loss_params: Mapping[str, Any] | None) -> None:
    """A keyword such as `gamma` could be meant for the trees or for the loss."""
    objective = as_objective(loss)
    for name in given.keys() & keywords_of(objective.function, 2).keys() - {*(loss_params or ()), *objective.bound_keywords}:
        is_both = hasattr(Params, name)
        raise TypeError(
            f"{name!r} is a keyword of the loss{', and also a hyperparameter of the trees' if is_both else ''}. "
            f"Pass the loss's as loss_params={{{name!r}: ...}}{f'; then {name}= means the hyperparameter' if is_both else ''}."
        )
