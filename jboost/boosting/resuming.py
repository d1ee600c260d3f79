"""Continuing from an earlier model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jboost.boosting.learnable import Learnable
from jboost.boosting.starting import Origin
from jboost.boosting.state import Progress, State, on_host
from jboost.data.dataset import Dataset
from jboost.loss.links import keywords_of
from jboost.loss.objective import Objective
from jboost.model.merging import joint_schema
from jboost.model.model import Model
from jboost.model.slicing import truncate_rounds
from jboost.tree.arrays import resized


def resumed_loss_params(model: Model, objective: Objective, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The model's own, unless others are given. What it has learned takes the place of a `Learnable`'s start."""
    taken = keywords_of(objective.function, 2).keys() - objective.bound_keywords.keys()
    params = {name: value for name, value in model.loss_params.items() if name in taken} | dict(given or {})
    for name in model.carry.get("optimizer", {}).keys() & params.keys():
        if isinstance(params[name], Learnable):
            params[name] = dataclasses.replace(params[name], value=model.loss_params[name])
    return params


def inherited_params(model: Model, data: Any) -> dict[str, Any]:
    """What new rounds must share with the old ones."""
    n_turns = model.n_outputs // model.leaves.shape[2]
    missing = {} if isinstance(data, Dataset) else {"missing": model.blueprint.schema.missing}
    if model.trees.linear.shape[1]:
        return missing | {"booster": "gblinear"}
    strategy = "one_output_per_tree" if n_turns > 1 else None
    pruning = {"prune_noise": True} if {"checkpoint", "noise"} <= model.carry.keys() else {}
    return missing | pruning | {"multi_strategy": strategy, "num_parallel_tree": model.blueprint.trees_per_round // n_turns}


def scores_of(model: Model, data: Dataset, name: str, n_jobs: int) -> np.ndarray:
    if model.blueprint.needs_offset and data.offset is None:
        raise ValueError("init_model was trained with an offset. Pass Dataset(X, y, offset=...); 0 will do.")
    scores = model.predict_raw(data.table, offset=data.offset, n_jobs=n_jobs).reshape(len(data), model.n_outputs)
    # DART reweighs its trees, so the scores that it had differ in their last bits from those predicted.
    saved = model.carry.get("checkpoint", {}).get(name, scores)
    return (
        saved
        if saved.shape == scores.shape and np.allclose(saved, scores, rtol=0, atol=1e-4 * np.abs(scores).max(initial=0))
        else scores
    )


def origin_of(model: Model, data: Dataset, n_outputs: int, is_linear: bool, n_jobs: int) -> Origin:
    if model.n_outputs != n_outputs:
        raise ValueError(
            f"init_model has {model.n_outputs} outputs, but the loss has {n_outputs}. Pass the loss that it was trained on."
        )
    if bool(model.trees.linear.shape[1]) != is_linear:
        raise ValueError(
            "One of init_model and booster is linear, and the other has trees. Pass the booster that it was trained with."
        )
    joint_schema(model.blueprint.schema, data.schema)
    coefficients = np.asarray(model.trees.linear).sum(axis=0).reshape(-1, n_outputs)
    order = np.argsort(model.blueprint.schema.positions_in(data.schema.names, len(data.schema.levels)))[: len(coefficients)]
    train_losses = np.asarray(model.history.get("train", {}).get("loss", ()))
    return Origin(
        scores_of(model, data, "", n_jobs),
        model.n_estimators,
        model.carry.get("optimizer", {}),
        coefficients[order],
        model.carry.get("noise", 0),
        None if "checkpoint" in model.carry else train_losses[np.isfinite(train_losses)],
    )


def resumed_progress(model: Model, state: State) -> Progress:
    """DART drops the old trees too, so they go in its store."""
    progress, (room, n_nodes) = state.progress, state.progress.trees.left.shape
    if model.blueprint.trees_per_round != state.blueprint.trees_per_round:
        raise ValueError("init_model has another number of trees in a round. Pass its multi_strategy and num_parallel_tree.")
    if state.equipment.keys is None:
        return progress
    schema = state.blueprint.schema
    if (
        dataclasses.replace(model.blueprint.schema, absent=schema.absent, types=schema.types) != schema
        or model.trees.left.shape[1] > n_nodes
    ):
        raise ValueError(
            "booster='dart' continues only on the columns and categories of init_model, with trees at least as large."
        )
    trees = jax.tree.map(lambda old, new: old.astype(new.dtype, copy=False), resized(model.trees, room, n_nodes), progress.trees)
    return progress._replace(trees=trees, n_stored=np.int32(model.n_estimators))


def snapshot(model: Model) -> dict[str, Any]:
    """What later rounds may change in a model: DART's weights, and what is learned."""
    return {"value": model.trees.value, "weight": model.trees.weight, "loss_params": model.loss_params, "carry": model.carry}


def rolled_back(checkpoint: Model, n_rounds: int) -> Model:
    """A checkpoint as of its best round."""
    best = checkpoint.carry.get("best")
    if best is None or len(best["value"]) != n_rounds * checkpoint.blueprint.trees_per_round:
        return on_host(checkpoint[:n_rounds])
    model = on_host(truncate_rounds(checkpoint, n_rounds))
    trees = model.trees._replace(value=best["value"], weight=best["weight"])
    return dataclasses.replace(model, trees=trees, loss_params=best["loss_params"], carry=best["carry"])
