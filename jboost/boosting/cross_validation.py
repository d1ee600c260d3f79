"""`cv`: fits on several folds, side by side."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jboost.boosting.callbacks import Callback, Checkpoint
from jboost.boosting.driver import EarlyStopping, drive, read_callbacks
from jboost.boosting.fit import Fit
from jboost.boosting.problem import read_problem, refuse_ambiguous
from jboost.boosting.training import read_params, setting_for
from jboost.data.dataset import Dataset, as_dataset
from jboost.data.shards import shard
from jboost.kernels.backend import find_backend
from jboost.metrics.declaration import as_metrics
from jboost.model.model import Model

Fold = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class CrossValidation:
    """What `cv` found. With early stopping, all of it is as of the best round."""

    history: dict[
        str, dict[str, np.ndarray]
    ]  # as in `Model.history`, the mean over folds; "loss_std" and the like are the spread
    n_estimators: int  # the round with the best mean
    models: list[Model]
    predictions: Any  # each row's, from the models that did not train on it; NaN for a row that no fold tests
    folds: list[Fold]


def _deal(data: Dataset, n_folds: int, is_stratified: bool, seed: int) -> list[Fold]:
    """Shuffled rows or groups, dealt out in turn; by label if they are stratified, and large groups first."""
    units = np.arange(len(data)) if data.group is None else data.group
    sizes = np.bincount(units)
    if not 2 <= n_folds <= len(sizes):
        raise ValueError(f"folds is {n_folds}, but there are {len(sizes):,} rows or groups. Pass from 2 to that many.")
    if is_stratified and getattr(data.y, "ndim", 0) != 1:
        raise ValueError("stratified needs one label for each row. Pass your own folds instead.")
    order = np.lexsort(
        (np.random.default_rng(seed).random(len(sizes)), np.bincount(units, data.y) / sizes if is_stratified else -sizes)
    )
    fold_of = (np.argsort(order) % n_folds)[units]
    return [(np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)) for fold in range(n_folds)]


def _read_folds(folds: Any, data: Dataset, is_stratified: bool, seed: int) -> list[Fold]:
    if isinstance(folds, int | np.integer):
        return _deal(data, int(folds), is_stratified, seed)
    if is_stratified:
        raise ValueError("stratified is for folds given as a count. Leave it out, or pass a stratified splitter.")
    pairs = folds.split(np.zeros(len(data)), jax.tree.leaves(data.y)[0], data.group) if hasattr(folds, "split") else folds
    read = [(np.arange(len(data))[np.asarray(train)], np.arange(len(data))[np.asarray(test)]) for train, test in pairs]
    units = np.arange(len(data)) if data.group is None else data.group
    if not read or any(np.intersect1d(units[train], units[test]).size for train, test in read):
        raise ValueError("folds must hold pairs (train, test) of row numbers, with no row and no group on both sides of a pair.")
    return read


def _out_of_fold(n_rows: int, folds: list[Fold], *by_fold: np.ndarray) -> np.ndarray:
    rows = np.concatenate([test for _, test in folds])
    sums = np.zeros((n_rows, *by_fold[0].shape[1:]), np.result_type(by_fold[0], np.float32))
    np.add.at(sums, rows, np.concatenate(by_fold))
    counts = np.bincount(rows, minlength=n_rows).astype(sums.dtype)
    return (sums.T / np.where(counts > 0, counts, np.nan)).T


def cv(
    loss: Any,
    data: Any,
    *,
    folds: Any = 5,
    stratified: bool = False,
    metrics: Any = None,
    early_stopping_rounds: int | None = None,
    loss_params: Mapping[str, Any] | None = None,
    n_outputs: int | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    progress: bool | None = None,
    device: Any = None,
    n_jobs: int | None = None,
    **params: Any,
) -> CrossValidation:
    """Cross-validate. Each fold is binned on its own training rows, and stopping follows the mean over folds.

    Args:
        folds: A count, pairs `(train, test)` of row numbers, or a scikit-learn splitter. A count
            shuffles by `random_state`, and keeps the data's groups whole.
        stratified: With a count, give each fold about the same labels.
        **params: The other arguments are those of `train`.
    """
    refuse_ambiguous(loss, params, loss_params)
    settings, metrics, callbacks = read_params(params, early_stopping_rounds), as_metrics(metrics), read_callbacks(callbacks)
    data, (backend, device) = as_dataset(data, "data", settings.missing), find_backend(device, n_jobs)
    if backend.spans_hosts:
        raise ValueError("cv runs in one process. Pass device=jax.local_devices(), or call train for each fold.")
    stopping = None if early_stopping_rounds is None else EarlyStopping(early_stopping_rounds, metrics)
    if any(isinstance(callback, Checkpoint) for callback in callbacks):
        raise ValueError("A Checkpoint holds one model, and cv has one for each fold. Leave it out.")
    data.check_unchanged(backend)
    folds = _read_folds(folds, data, stratified, int(settings.random_state))
    parts = [(as_dataset(data.take(train), "a fold"), as_dataset(data.take(test), "a fold")) for train, test in folds]
    sizes = tuple(
        sorted({len(test) if test.sample_weight is None else int(np.count_nonzero(test.sample_weight)) for _, test in parts})
    )
    with setting_for(data, backend, device):
        problem, fits = read_problem(loss, data, settings, loss_params, n_outputs, backend), []  # a fold may lack the last class
        shared = {"metrics": metrics, "init_model": None, "backend": backend, "device": device, "metric_sizes": sizes}
        for train, test in parts:
            shards = shard(train, backend, settings.bins_for(len(train)))
            fits.append(Fit(problem, problem.bind(shards), shards, settings, eval_sets={"valid": shard(test, backend)}, **shared))
        n_kept = drive(fits, 0, settings.n_estimators, stopping, callbacks, progress)
        models = [fit.model(n_kept) for fit in fits]
        by_fold = [
            model.predict(test.table, offset=test.offset, n_jobs=n_jobs) for model, (_, test) in zip(models, parts, strict=True)
        ]

    history: dict[str, dict[str, np.ndarray]] = {}
    for name, figure in fits[0].columns:
        values = [model.history[name][figure] for model in models]
        history.setdefault(name, {}).update({figure: np.mean(values, axis=0), f"{figure}_std": np.std(values, axis=0)})
    direction = metrics[-1].higher_is_better if metrics else None
    watched = history["valid"]["loss" if direction is None else metrics[-1].name] * (-1 if direction else 1)
    n_best = int(np.argmin(np.nan_to_num(watched, nan=np.inf))) + 1 if n_kept else 0
    return CrossValidation(
        history, n_best, models, jax.tree.map(lambda *own: _out_of_fold(len(data), folds, *own), *by_fold), folds
    )
