"""`init` and `step`: boosting as pure functions of a state."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from jboost.boosting.params import Params
from jboost.boosting.problem import read_problem, weigh_positives
from jboost.boosting.round import Equipment, Info
from jboost.boosting.settings import Plan, Settings
from jboost.boosting.state import Progress, State, advance, make_task, refuse_overflow, refuse_undefined, start_states
from jboost.compiling import compiled
from jboost.data.binning import Binned
from jboost.data.dataset import Dataset, as_dataset, naming
from jboost.data.shards import shard
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.layout import Scores
from jboost.loss.calculus import weighted
from jboost.loss.rows import Rows, pad_scores, read_rows
from jboost.support import is_traced, padded_row_count


def init(
    loss: Any,
    data: Any,
    params: Params | None = None,
    *,
    loss_params: Mapping[str, Any] | None = None,
    n_outputs: int | None = None,
    device: Any = None,
    n_jobs: int | None = None,
) -> State:
    """The state before the first round, with room for `params.n_estimators` of them.

    Scores are float64 if JAX's x64 mode is on, and else float32. Without a `device`, `step` runs, and
    lowers, for whichever platform the calling code does.
    """
    params = Params() if params is None else params
    if not isinstance(params, Params):
        raise TypeError(f"params is a {type(params).__name__}. Pass jboost.Params(...).")
    data, device = as_dataset(data, "data", params.missing), device and find_device(device)
    with placed_on(device):
        backend = Backend.choose(n_jobs, device)
        problem, shards = read_problem(loss, data, params, loss_params, n_outputs, backend), shard(data, backend)
        (state,) = start_states(problem, *problem.bind(shards), shards, params, backend, lambda _: max(params.n_estimators, 1))
    return jax.device_put(state, device)


def placed_on(device: Any) -> Any:
    return contextlib.nullcontext() if device is None else jax.default_device(device)


@compiled
def _step(
    binned: Binned,
    rows: Rows,
    settings: Settings,
    equipment: Equipment,
    rates: Array,
    progress: Progress,
    derivatives: Any,
    *,
    plan: Plan,
) -> tuple[Progress, Info]:
    rows = rows._replace(weight=lax.optimization_barrier(rows.weight))  # else XLA sums constant weights while it compiles, slowly
    with plan.backend.activate():
        derivatives = derivatives and tuple(weighted(values, rows.weight) for values in derivatives)
        loss, scores, *_ = progress.position
        position = progress.position._replace(
            row_losses=lax.stop_gradient(loss.values(scores, rows))
        )  # the labels may have changed
        progress, _, info = advance(
            make_task(binned, rows, loss, settings, equipment, plan), progress._replace(position=position), rates, derivatives
        )
    return progress, info


def _read_derivatives(derivatives: Any, state: State) -> tuple[Scores, Scores]:
    if state.equipment.keys is not None:
        raise ValueError(
            "derivatives cannot be given with booster='dart', whose rounds take them at other scores than state.scores."
        )
    shape = (state.n_rows, len(state.start)) if len(state.start) > 1 else (state.n_rows,)
    if not isinstance(derivatives, tuple | list) or [np.shape(values) for values in derivatives] != [shape, shape]:
        raise ValueError(f"derivatives must be a pair (gradients, hessians), each shaped like state.scores, {shape}.")
    gradients, hessians = (pad_scores(values.reshape(state.n_rows, -1), padded_row_count(state.n_rows)) for values in derivatives)
    return gradients, hessians


def step(state: State, data: Any, *, derivatives: tuple[Any, Any] | None = None) -> tuple[State, Info]:
    """Run one round. `data` has the rows that `init` was given; its labels and weights may have changed.

    `derivatives` is a pair (gradients, hessians), shaped like `state.scores` and not yet weighted, to
    use in place of the loss's. Their Newton step is taken even if it raises the loss.
    """
    data, loss = as_dataset(data, "data", state.blueprint.schema.missing), state.progress.position.loss
    binned = data.binned(state.max_bin, state.plan.backend)
    with naming("data"):
        if len(data) != state.n_rows or data.schema != state.blueprint.schema:
            raise ValueError(
                "the rows or columns are not those that init was given. Pass the same Dataset, or data.replace(...)."
            )
        rows = read_rows(weigh_positives(data, state.scale_pos_weight), loss.scope)
        loss.refuse_other_rows(rows)
    derivatives = None if derivatives is None else _read_derivatives(derivatives, state)
    progress, info = _step(
        binned, rows, state.settings, state.equipment, state.learning_rates, state.progress, derivatives, plan=state.plan
    )
    if not is_traced((progress, info)):
        refuse_overflow(int(progress.n_stored), len(progress.losses))
        refuse_undefined(int(state.round), info.undefined)
    return dataclasses.replace(state, progress=progress), info


def run_traced(state: State, data: Dataset, n_rounds: int) -> State:
    """All rounds as a loop in the caller's program. An undefined gradient cannot raise there, so it makes the model NaN."""
    state, infos = lax.scan(lambda state, _: step(state, data), state, length=n_rounds)
    return dataclasses.replace(state, start=jax.numpy.where(infos.undefined.n_rows.any(), np.nan, state.start))
