"""`train`: from a loss and data to a model."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jboost.boosting.callbacks import Callback
from jboost.boosting.driver import EarlyStopping, drive, read_callbacks
from jboost.boosting.evaluation import read_eval_sets
from jboost.boosting.fit import Fit
from jboost.boosting.params import FIELDS, Params
from jboost.boosting.problem import read_problem, refuse_ambiguous
from jboost.boosting.resuming import inherited_params, resumed_loss_params, rolled_back
from jboost.boosting.state import start_states
from jboost.boosting.stepping import run_traced
from jboost.data.dataset import Dataset, as_dataset
from jboost.data.shards import shard
from jboost.hosts import gather, refuse_unequal, together
from jboost.kernels.backend import Backend, find_backend
from jboost.loss.objective import as_objective
from jboost.loss.precision import needs_float64
from jboost.metrics.declaration import as_metrics
from jboost.model.model import Model
from jboost.model.slicing import truncate_rounds
from jboost.support import is_traced, is_x64


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `train`. `model` has the finished rounds."""

    def __init__(self, model: Model) -> None:
        super().__init__(
            f"Stopped after {model.n_estimators} rounds. They are in this exception's .model; at a prompt, sys.last_value.model."
        )
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,), vars(self)


@contextlib.contextmanager
def setting_for(data: Dataset, backend: Backend, device: Any, model: Model | None = None) -> Iterator[None]:
    """The precision and the device of a fit, for this thread alone."""
    is_wide = (model is not None and model.start.dtype == "float64") or needs_float64(data)
    with jax.enable_x64(any(gather(backend, is_x64() or is_wide))), jax.default_device(device):
        yield


def read_params(given: Mapping[str, Any], early_stopping_rounds: int | None) -> Params:
    """Rows that are held out tell noise from signal better than `prune_noise` can."""
    is_watched = early_stopping_rounds is not None and given.get("prune_noise") is None
    return Params(**{**given, "prune_noise": False} if is_watched else given)


def _refuse_other_fits(backend: Backend, params: Params, loss: Any, *others: Any) -> None:
    """Processes that ran different programs would wait for each other, or end with different models."""
    given = {name: str(value) for name in FIELDS if params.is_set(name) and not callable(value := getattr(params, name))}
    refuse_unequal(backend, "their arguments", (given, *others))
    refuse_unequal(backend, "their kernel sets, which JBOOST_KERNELS chooses", backend.family)
    arrays = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(loss))
    refuse_unequal(backend, "their losses, by checksum", zlib.crc32(loss.programs[0].program.digest + arrays))


def train(
    loss: Any,
    data: Any,
    *,
    eval_set: Any = None,
    metrics: Any = None,
    early_stopping_rounds: int | None = None,
    loss_params: Mapping[str, Any] | None = None,
    n_outputs: int | None = None,
    init_model: Model | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    progress: bool | None = None,
    device: Any = None,
    n_jobs: int | None = None,
    **params: Any,
) -> Model:
    """Fit boosted trees that minimise a loss.

    Inside `jit`, `vmap` or `grad` it runs as one traced loop, without `eval_set`, `metrics`, `init_model` and `callbacks`.

    Args:
        loss: A JAX function `loss(pred, y, **keywords)` of one row, or the name of a built-in loss.
        data: A `Dataset`, or a pair `(X, y)`.
        eval_set: A data set, or a dict of named ones, whose loss and metrics go in `model.history`.
        metrics: Names or functions; one, a list, or a dict that names them. They are computed on
            `eval_set`, or without one on `data`.
        early_stopping_rounds: Stop when the last metric (or else the loss) of the last `eval_set` has
            not improved for this many rounds. The model is then its best round.
        loss_params: Keywords of the loss that all rows share. An entry may be a `Learnable`.
        n_outputs: The length of a row's raw score, if the loss does not declare it.
        init_model: A model to add `n_estimators` more rounds to.
        callbacks: Functions that get a `Report` after each round, and stop training by returning True.
        progress: Whether to show a bar. By default one appears after two seconds.
        device: "cpu", "gpu", "tpu" or a JAX device; or a list of devices or a mesh, which share the rows.
            By default JAX's, and under `jax.distributed` all devices, with each process passing its own rows.
        n_jobs: Threads for the CPU kernels. By default, every core that the process may use.
        **params: The fields of `Params`.
    """
    backend, device = find_backend(device, n_jobs)
    with together(backend), contextlib.ExitStack() as scopes:
        refuse_ambiguous(loss, params, loss_params)
        params = (inherited_params(init_model, data) if isinstance(init_model, Model) else {}) | params
        settings, metrics, callbacks = read_params(params, early_stopping_rounds), as_metrics(metrics), read_callbacks(callbacks)
        data = as_dataset(data, "data", settings.missing, may_be_empty=backend.spans_hosts)
        eval_sets = read_eval_sets(eval_set, backend.spans_hosts)
        if early_stopping_rounds is not None and not eval_sets:
            raise ValueError("early_stopping_rounds needs data to watch. Pass eval_set=(X_valid, y_valid).")
        stopping = None if early_stopping_rounds is None else EarlyStopping(early_stopping_rounds, metrics)
        if init_model is not None:
            if not isinstance(init_model, Model):
                raise TypeError(f"init_model is a {type(init_model).__name__}. Pass a Model, such as jboost.load(path).")
            loss_params = resumed_loss_params(init_model, as_objective(loss), loss_params)
            n_outputs = n_outputs or init_model.n_outputs
        n_before = init_model.n_estimators if init_model else 0
        is_transformed = is_traced((settings, dict(loss_params or {}), data.y, data.sample_weight, data.offset, data.extras))
        if not is_transformed:
            scopes.enter_context(setting_for(data, backend, device, init_model))
        elif backend.mesh is not None:
            raise TypeError("Inside jit, vmap or grad, train runs on one device. Pass one.")
        problem = read_problem(loss, data, settings, loss_params, n_outputs, backend)
        shards = shard(data, backend, settings.bins_for(len(data)))
        bound = problem.bind(shards)
        if is_transformed or is_traced(bound):
            if eval_sets or metrics or callbacks or init_model or backend.mesh is not None:
                raise TypeError("Inside jit, vmap or grad, train takes no eval_set, metrics, init_model or callbacks. Use step.")
            (state,) = start_states(problem, *bound, shards, settings, backend, lambda _: max(settings.n_estimators, 1))
            return truncate_rounds(run_traced(state, data, settings.n_estimators).model, settings.n_estimators)
        if backend.spans_hosts:
            _refuse_other_fits(
                backend, settings, bound[0], list(eval_sets), [one.name for one in metrics], early_stopping_rounds, n_before
            )
        watched = {name: shard(one, backend) for name, one in eval_sets.items()}
        fit = Fit(
            problem,
            bound,
            shards,
            settings,
            eval_sets=watched,
            metrics=metrics,
            init_model=init_model,
            backend=backend,
            device=device,
        )
        del bound  # the fit has its own copy on each device
        if stopping and init_model and "checkpoint" in init_model.carry:
            name, figure = fit.columns[-1]
            stopping.recall(init_model.history.get(name, {}).get(figure, ()))
        try:
            n_kept = drive([fit], n_before, settings.n_estimators, stopping, callbacks, progress)
        except KeyboardInterrupt:
            raise Interrupted(fit.model()) from None
        return rolled_back(init_model, n_before + n_kept) if init_model and n_kept < 0 else fit.model(n_kept)
