"""Recovers the model of an earlier round.

Later rounds change two things besides adding trees: DART's weights and learned `loss_params`. A fit logs their
earlier values in `Model.carry`, for its last rounds or for all of them:

- `"dropout"`: `counts` has the number of earlier rounds that each round dropped. `rounds` and `weights` list those
  rounds, with their weights before they were dropped.
- `"learned"`: for each name that was learned or changed, the `value` and any `optimizer` state before each round, stacked.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jboost.support import is_traced
from jboost.tree.arrays import take_first_trees

if TYPE_CHECKING:
    from jboost.model.model import Model

_LAST_ROUND_KEYS = ("checkpoint", "best", "best_score")  # they describe a model's predictions as of its last round


def get_class_labels(carry: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that a classifier adds, which every derived model keeps."""
    return {key: carry[key] for key in ("classes", "is_multilabel") if key in carry}


def drop_last_round_entries(carry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in carry.items() if key not in _LAST_ROUND_KEYS}


def make_dropout_log(round_count: int) -> dict[str, np.ndarray]:
    """Return the log of `round_count` rounds that dropped nothing."""
    return {"counts": np.zeros(round_count, np.int32), "rounds": np.zeros(0, np.int32), "weights": np.zeros(0, np.float32)}


def has_dropout(model: "Model") -> bool:
    """Return whether DART has reweighted any tree, or may have. A version 1 file has no log."""
    if "dropout" in model.carry:
        return True
    return not (model.trees.linear.shape[1] or is_traced(model.trees.weight) or (np.asarray(model.trees.weight) == 1).all())


def truncate_rounds(model: "Model", round_count: int) -> "Model":
    """Remove the trees and history after `round_count` rounds, and restore nothing."""
    tree_count = round_count * model.blueprint.trees_per_round
    return dataclasses.replace(
        model,
        trees=take_first_trees(model.trees, tree_count),
        history=jax.tree.map(lambda values: values[:round_count], model.history),
        given_thresholds=None if model.given_thresholds is None else model.given_thresholds[:tree_count],
    )


def _make_unknown_state_error(round_count: int, state: str) -> ValueError:
    return ValueError(
        f"model[:{round_count}] needs {state} as of round {round_count}, which this model does not hold. "
        f"jboost.refresh(model, loss, data) returns a model that can be sliced, with the last round's values in every round. "
        f"For the original model, train with n_estimators={round_count}."
    )


def _restore_dropout(model: "Model", sliced: "Model") -> "Model":
    log = model.carry.get("dropout", make_dropout_log(0))
    round_count = sliced.n_estimators
    if not round_count:
        return dataclasses.replace(sliced, carry=sliced.carry | {"dropout": make_dropout_log(0)})
    error = _make_unknown_state_error(round_count, "DART's tree weights")
    if is_traced((log, model.trees.weight)):
        raise error
    log = jax.tree.map(np.asarray, log)
    trees_per_round = model.blueprint.trees_per_round
    first_logged_round = model.n_estimators - len(log["counts"])
    counts = log["counts"][: max(round_count - first_logged_round, 0)]
    entry_count = counts.sum()
    last_weights = np.asarray(model.trees.weight)[::trees_per_round]
    weights = last_weights.astype(np.float64)
    np.maximum.at(weights, log["rounds"][entry_count:], log["weights"][entry_count:])  # a weight only decreases
    is_changed = (weights != last_weights)[:round_count]
    last_weights = last_weights[:round_count]
    if (last_weights[is_changed] < np.sqrt(np.finfo(last_weights.dtype).tiny)).any():
        raise error  # the leaf values may have underflowed
    factors = np.divide(weights[:round_count], last_weights, out=np.ones(round_count), where=is_changed)
    factors = np.repeat(factors, trees_per_round).astype(last_weights.dtype)
    trees = sliced.trees._replace(value=sliced.trees.value * factors[:, None, None], weight=sliced.trees.weight * factors)
    # Before the log starts, only a weight of 1 proves that a tree had not been dropped.
    if round_count < first_logged_round and not np.allclose(trees.weight, 1, rtol=1e-6):
        raise error
    log = {"counts": counts, "rounds": log["rounds"][:entry_count], "weights": log["weights"][:entry_count]}
    return dataclasses.replace(sliced, trees=trees, carry=sliced.carry | {"dropout": log})


def _restore_learned(model: "Model", sliced: "Model") -> "Model":
    logs = model.carry.get("learned", {})
    loss_params = dict(model.loss_params)
    carry: dict[str, Any] = {"optimizer": {}, "learned": {}}
    for name in sorted({*logs, *model.carry.get("optimizer", {})}):
        logged_rounds = len(jax.tree.leaves(logs[name])[0]) if name in logs else 0
        index = sliced.n_estimators - (model.n_estimators - logged_rounds)
        if index < 0:
            raise _make_unknown_state_error(sliced.n_estimators, f"the learned loss parameter {name!r}")
        state = jax.tree.map(lambda stack: stack[index, ...], logs[name])  # noqa: B023
        loss_params[name] = state["value"]
        carry["learned"][name] = jax.tree.map(lambda stack: stack[:index], logs[name])  # noqa: B023
        if "optimizer" in state:
            carry["optimizer"][name] = state["optimizer"]
    carry = sliced.carry | {key: value for key, value in carry.items() if value}
    return dataclasses.replace(sliced, loss_params=loss_params, carry=carry)


def restore_round(model: "Model", round_count: int) -> "Model":
    """Return `model` as it was after `round_count` rounds."""
    if round_count == model.n_estimators:
        return model
    sliced = dataclasses.replace(truncate_rounds(model, round_count), carry=drop_last_round_entries(model.carry))
    if has_dropout(model):
        sliced = _restore_dropout(model, sliced)
    return _restore_learned(model, sliced)
