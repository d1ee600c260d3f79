"""Collects a fit's rounds on the host, after those of `init_model`, so that no model has to join them again."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jboost.boosting.state import Progress, State
from jboost.model.merging import TreeTranslator, joint_schema
from jboost.model.model import Model
from jboost.model.slicing import get_class_labels, has_dropout, make_dropout_log
from jboost.tree.arrays import Trees, trimmed
from jboost.tree.buffer import ArrayBuffer, TreeBuffer

_MAX_LOGGED_VALUES = 1 << 14  # of one learned parameter and its optimizer; more would outweigh a round's trees


class Revisable(NamedTuple):
    """What a later round may change, and `jboost.model.slicing` restores."""

    weights: Any  # DART's, one for each round; None without dropout
    learned: dict[str, dict[str, Any]]


def get_revisable(progress: Progress, trees_per_round: int, is_dart: bool, names: tuple[str, ...]) -> Revisable:
    """`names` are the `loss_params` to include."""
    position = progress.position
    learned = {name: {"value": position.loss.params[name]} for name in names}
    for name in learned.keys() & position.optimizer_states.keys():
        learned[name]["optimizer"] = position.optimizer_states[name]
    return Revisable(progress.trees.weight[::trees_per_round] if is_dart else None, learned)


def _repeat_rows(tree: Any, row_count: int) -> Any:
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (row_count, *np.shape(leaf))), tree)


def _find_dropouts(weights: np.ndarray) -> dict[str, np.ndarray]:
    """`weights` has a row before each round, and one after the last."""
    is_dropped = weights[1:] < weights[:-1]
    return {
        "counts": is_dropped.sum(axis=1, dtype=np.int32),
        "rounds": np.nonzero(is_dropped)[1].astype(np.int32),
        "weights": weights[:-1][is_dropped],
    }


def _get_shapes(tree: Any, first_axis: int = 0) -> Any:
    return jax.tree.map(lambda leaf: np.shape(leaf)[first_axis:], tree)


def _start_learned_logs(progress: Progress, init_model: Model | None) -> dict[str, Any]:
    """Return a log for each of the `loss_params` that is learned, was learned, or differs from that of `init_model`.

    It has a row before each round of `init_model` for which that is known, and one after the last.
    """
    loss_params = progress.position.loss.params
    old_params = init_model.loss_params if init_model else {}
    old_logs = dict(init_model.carry.get("learned", {})) if init_model else {}
    names = {*progress.position.optimizer_states, *old_logs}
    if init_model:
        names |= init_model.carry.get("optimizer", {}).keys()
        for name in (old_params.keys() & loss_params.keys()) - names:
            if not all(map(np.array_equal, jax.tree.leaves(old_params[name]), jax.tree.leaves(loss_params[name]))):
                old_logs[name] = _repeat_rows({"value": old_params[name]}, init_model.n_estimators)
                names.add(name)
    logs = {}
    for name, state in get_revisable(progress, 1, False, tuple(names & loss_params.keys())).learned.items():
        if sum(np.size(leaf) for leaf in jax.tree.leaves(state)) > _MAX_LOGGED_VALUES:
            continue
        if _get_shapes(old_params.get(name)) == _get_shapes(state["value"]):
            state["value"] = old_params[name]
        logs[name] = _repeat_rows(state, 1)
        if _get_shapes(old_logs.get(name), 1) == _get_shapes(state):
            logs[name] = jax.tree.map(lambda *stacks: np.concatenate(stacks), old_logs[name], logs[name])
    return logs


class FitResults:
    def __init__(self, state: State, columns: list[tuple[str, str]], init_model: Model | None) -> None:
        """`columns` are the (data set, metric) pairs that each round reports."""
        self._state = state
        self._is_dart = state.equipment.keys is not None
        self._first_round = init_model.n_estimators if init_model else 0
        old_history = init_model.history if init_model else {}
        old_carry = init_model.carry if init_model else {}
        self._class_labels = get_class_labels(old_carry)
        schema = state.blueprint.schema
        joint = joint_schema(init_model.blueprint.schema, schema) if init_model else schema
        self._translator = TreeTranslator(schema, joint)
        self._trees = TreeBuffer(self._translator.translate(trimmed(state.progress.trees, 0)))
        dtype = state.start.dtype
        if init_model:
            blueprint = dataclasses.replace(state.blueprint, schema=joint, offset_output=init_model.blueprint.offset_output)
            start = init_model.start.astype(dtype)
            self._state = dataclasses.replace(state, start=start, scales=init_model.scales, blueprint=blueprint)
            self._trees.append(TreeTranslator(init_model.blueprint.schema, joint).translate(init_model.trees))

        # A metric is NaN in the rounds that did not compute it.
        self._columns = list(dict.fromkeys([(name, metric) for name in old_history for metric in old_history[name]] + columns))
        self._column_indices = [self._columns.index(column) for column in columns]
        history = np.full((self._first_round, len(self._columns)), np.nan, dtype)
        for index, (name, metric) in enumerate(self._columns):
            history[:, index] = old_history.get(name, {}).get(metric, np.nan)
        self._history = ArrayBuffer(history)

        logs = {}
        if self._is_dart or (init_model and has_dropout(init_model)):
            logs["dropout"] = old_carry.get("dropout", make_dropout_log(0))
        if learned := _start_learned_logs(state.progress, init_model):
            logs["learned"] = learned
        position = state.progress.position
        self.logged_parameters = tuple(sorted(learned.keys() & position.optimizer_states.keys()))
        self._constants = {name: {"value": position.loss.params[name]} for name in learned.keys() - self.logged_parameters}
        self._logs = jax.tree.map(ArrayBuffer, logs)
        self._log_lengths = {0: jax.tree.map(len, self._logs)}  # by the number of new rounds

    def append(self, trees: Trees, metrics: np.ndarray, revisable: Revisable) -> None:
        """Add a chunk of rounds. `revisable` has a row before each of them, and one after the last."""
        self._trees.append(self._translator.translate(trees))
        history = np.full((len(metrics), len(self._columns)), np.nan, metrics.dtype)
        history[:, self._column_indices] = metrics
        self._history.append(history)
        if not self._logs:
            return
        logs = {
            "dropout": _find_dropouts(revisable.weights) if self._is_dart else make_dropout_log(len(metrics)),
            "learned": jax.tree.map(lambda stack: stack[1:], revisable.learned) | _repeat_rows(self._constants, len(metrics)),
        }
        jax.tree.map(ArrayBuffer.append, self._logs, {key: logs[key] for key in self._logs})
        self._log_lengths[len(self._history) - self._first_round] = jax.tree.map(len, self._logs)

    def get_model(self, progress: Progress, new_round_count: int) -> Model:
        """Return the model at the end of a chunk, whose state is `progress`. Its arrays are read-only views."""
        round_count = self._first_round + new_round_count
        trees = self._trees.get_prefix(round_count * self._state.plan.trees_per_round)
        if self._is_dart:
            tree_count, node_count = trees.left.shape
            value = np.asarray(progress.trees.value)[:tree_count, :node_count]
            trees = trees._replace(value=value, weight=np.asarray(progress.trees.weight)[:tree_count])
        history: dict[str, dict[str, np.ndarray]] = {}
        for (name, metric), values in zip(self._columns, self._history.get_prefix(round_count).T, strict=True):
            history.setdefault(name, {})[metric] = values
        model = self._state.assemble(trees, progress.position, history)
        logs = jax.tree.map(ArrayBuffer.get_prefix, self._logs, self._log_lengths[new_round_count]) if self._logs else {}
        if "learned" in logs:  # the model itself holds the values after its last round
            logs["learned"] = jax.tree.map(lambda stack: stack[:-1], logs["learned"])
        return jax.tree.map(np.asarray, dataclasses.replace(model, carry=self._class_labels | model.carry | logs))
