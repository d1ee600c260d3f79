"""A fit in progress: runs chunks of compiled rounds, and keeps their trees and figures on the host."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jboost.boosting.curvature import Undefined
from jboost.boosting.evaluation import Metrics, Watched, bind_metrics, first_scores, watch
from jboost.boosting.params import Params
from jboost.boosting.problem import Problem
from jboost.boosting.results import FitResults, Revisable, get_revisable
from jboost.boosting.resuming import origin_of, resumed_progress, snapshot
from jboost.boosting.round import Equipment
from jboost.boosting.settings import Plan, Settings, learning_rates
from jboost.boosting.state import Progress, advance, make_task, on_host, refuse_undefined, start_states
from jboost.compiling import compiled
from jboost.data.binning import Binned
from jboost.data.dataset import naming
from jboost.data.shards import Shards
from jboost.kernels.backend import Backend
from jboost.kernels.layout import Scores
from jboost.loss.calculus import Loss
from jboost.loss.rows import Rows, score_dtype
from jboost.metrics.declaration import Metric
from jboost.model.model import Model
from jboost.sharding import evened, on_shards
from jboost.support import round_up
from jboost.tree.arrays import Trees

_CHUNK_BYTES = 1 << 22  # of a chunk's trees, of which a fit holds several copies
_MAX_CHUNK = 128
_ROWS_OF_A_LONG_CHUNK = 1 << 20


class _Inputs(NamedTuple):
    binned: Binned
    rows: Rows
    settings: Settings
    equipment: Equipment
    metrics: Metrics | None  # of the training rows
    watched: list[Watched]


class _ByRow(NamedTuple):
    """What a chunk overwrites in place. It is kept out of `Progress` between chunks, since a model needs none of it."""

    scores: Any
    row_losses: Any
    eval_scores: list[Scores]


def _exchanged(progress: Progress, scores: Any = None, row_losses: Any = None) -> tuple[Progress, Any, Any]:
    old = progress.position
    return progress._replace(position=old._replace(scores=scores, row_losses=row_losses)), old.scores, old.row_losses


class _Chunk(NamedTuple):
    progress: Progress
    eval_scores: list[Scores]
    figures: Float[Array, "rounds figures"]
    undefined: Undefined
    revisable: Revisable  # stacked: before each round of the chunk, and after the last


@compiled(donated=("by_row",))
def _run_chunk(
    inputs: _Inputs,
    progress: Progress,
    by_row: _ByRow,
    rates: Array,
    stop: Array,
    *,
    plan: Plan,
    n_figures: int,
    logged_parameters: tuple[str, ...],
) -> tuple[_Chunk, _ByRow]:
    """Run until `stop` rounds are stored."""

    def read_revisable(state: Progress) -> Revisable:
        return get_revisable(state, plan.trees_per_round, inputs.equipment.keys is not None, logged_parameters)

    def run_round(chunk: _Chunk) -> _Chunk:
        progress, update, info = advance(task, chunk.progress, rates)
        is_categorical, loss_params = inputs.binned.store.layout.is_categorical, progress.position.loss.params
        scores = [one.updated(own, update, is_categorical) for one, own in zip(inputs.watched, chunk.eval_scores, strict=True)]
        figures = [info.loss[None], *([inputs.metrics(progress.position.scores, loss_params)] if inputs.metrics else [])]
        figures += [one.figures(own, loss_params) for one, own in zip(inputs.watched, scores, strict=True)]
        history = chunk.figures.at[chunk.progress.n_stored].set(jnp.concatenate(figures))
        index = progress.n_stored - first_round
        revisable = jax.tree.map(lambda stack, row: stack.at[index].set(row), chunk.revisable, read_revisable(progress))
        return _Chunk(progress, scores, history, info.undefined, revisable)

    with plan.backend.activate():
        task = make_task(inputs.binned, inputs.rows, progress.position.loss, inputs.settings, inputs.equipment, plan)
        figures = jnp.zeros((len(progress.losses), n_figures), progress.losses.dtype)
        first_round = progress.n_stored
        revisable = jax.tree.map(lambda row: lax.broadcast(row, (_MAX_CHUNK + 1,)), read_revisable(progress))
        undefined = Undefined(jnp.int32(0), jnp.int32(0))
        chunk = _Chunk(_exchanged(progress, *by_row[:2])[0], by_row.eval_scores, figures, undefined, revisable)
        chunk = lax.while_loop(lambda chunk: (chunk.progress.n_stored < stop) & (chunk.undefined.n_rows == 0), run_round, chunk)
    progress, scores, row_losses = _exchanged(chunk.progress)
    return chunk._replace(progress=progress, eval_scores=[]), _ByRow(scores, row_losses, chunk.eval_scores)


class _Standing(NamedTuple):
    """A fit after a chunk. It is replaced as a whole, so Ctrl-C never finds it half changed."""

    progress: Progress
    n_rounds: int


class Fit:
    def __init__(
        self,
        problem: Problem,
        bound: tuple[Loss, list[Rows]],
        data: Shards,
        params: Params,
        *,
        eval_sets: dict[str, Shards],
        metrics: list[Metric],
        init_model: Model | None,
        backend: Backend,
        device: Any,
        metric_sizes: tuple[int, ...] = (),
    ) -> None:
        """`metric_sizes` are the row counts of other fits' evaluation sets, which then share compiled code with this one's."""
        binned = evened(backend, [part.binned(params.bins_for(data.n_rows), backend) for part in data.parts])
        self.backend, self._params, self._init_model, self._sets = backend, params, init_model, {"": data} | eval_sets
        is_linear = params.booster == "gblinear"
        origin = origin_of(init_model, data.whole, problem.n_outputs, is_linear, backend.threads) if init_model else None
        self._n_before = origin.round if origin else 0
        self._keeps_trees = params.is_set("rate_drop") or params.one_drop
        states = start_states(problem, *bound, data, params, backend, self._room, origin)
        watched, eval_scores = [], []
        for name, one in eval_sets.items():
            with naming(f"eval_set {name!r}"):
                eval_scores.append(first_scores(one, name, states[0], init_model))
                watched.append(watch(one, states[0], problem, metrics, metric_sizes))
        own_metrics = None if eval_sets else bind_metrics(metrics, problem, data, backend)
        names = ["loss", *(one.name for one in metrics)]
        self.columns = [("train", name) for name in (names[:1] if eval_sets else names)]
        self.columns += [(one, name) for one in eval_sets for name in names]
        self.max_chunk = min(len(states[0].progress.losses), _MAX_CHUNK)
        self.revises_its_past = self._keeps_trees or bool(problem.optimizers)
        self._devices = [device] if backend.mesh is None else backend.mesh.local_devices
        self._inputs, self._by_row = list[_Inputs](), list[_ByRow]()
        for number, (state, rows, own_device) in enumerate(zip(states, bound[1], self._devices, strict=True)):
            inputs = _Inputs(binned[number], rows, state.settings, state.equipment, own_metrics, [one[number] for one in watched])
            self._inputs.append(jax.device_put(inputs, own_device))
            self._by_row.append(
                jax.device_put(_ByRow(*_exchanged(state.progress)[1:], [one[number] for one in eval_scores]), own_device)
            )
        progress = _exchanged(resumed_progress(init_model, states[0]) if init_model else states[0].progress)[0]
        self._plan = states[0].plan
        self._results = FitResults(dataclasses.replace(states[0], progress=progress), self.columns, init_model)
        self._now = self._best = _Standing(jax.device_put(progress, device), 0)

    def _room(self, round_bytes: int) -> int:
        if self._keeps_trees:
            return round_up(max(self._n_before + self._params.n_estimators, _MAX_CHUNK))
        return min(max(_CHUNK_BYTES // round_bytes, 1), _MAX_CHUNK)

    def run(self, n_rounds: int) -> np.ndarray:
        """Run at most `max_chunk` rounds, and give a line of figures for each."""
        (progress, n_done), plan = self._now, self._plan
        first_round = self._n_before + n_done
        first = first_round if self._keeps_trees else 0
        rates = np.zeros(len(progress.losses), score_dtype())
        rates[first : first + n_rounds] = learning_rates(self._params, first_round, n_rounds)
        rates, start, stop = jax.device_put((rates, np.int32(first), np.int32(first + n_rounds)), self._devices[0])
        arguments = [
            (own, progress._replace(n_stored=start), by_row, rates, stop)
            for own, by_row in zip(self._inputs, self._by_row, strict=True)
        ]
        results = on_shards(
            _run_chunk,
            self.backend,
            arguments,
            plan=plan,
            n_figures=len(self.columns),
            logged_parameters=self._results.logged_parameters,
        )
        chunk, self._by_row = results[0][0], [by_row for _, by_row in results]
        while self._sets[""].n_rows > _ROWS_OF_A_LONG_CHUNK and not chunk.figures.is_ready():
            time.sleep(0.002)  # a wait inside JAX would not hear Ctrl-C
        undefined, n_stored, figures, trees, revisable = jax.device_get(
            (chunk.undefined, chunk.progress.n_stored, chunk.figures, chunk.progress.trees, chunk.revisable)
        )
        refuse_undefined(first_round + int(n_stored) - first - 1, undefined)
        figures = figures[first : first + n_rounds]
        trees = Trees(*(field[first * plan.trees_per_round : (first + n_rounds) * plan.trees_per_round] for field in trees))
        self._results.append(trees, figures, jax.tree.map(lambda stack: stack[: n_rounds + 1], revisable))
        self._now = _Standing(chunk.progress, n_done + n_rounds)
        return figures

    def mark_best(self) -> None:
        self._best = self._now

    def _scores_by_set(self) -> dict[str, np.ndarray]:
        by_set = zip(*([own.scores, *own.eval_scores] for own in self._by_row), strict=True)
        return {name: shards.join(list(scores)) for (name, shards), scores in zip(self._sets.items(), by_set, strict=True)}

    def get_model_view(self, n_rounds: int | None = None) -> Model:
        """Return the model after `n_rounds` of the new rounds, or after all, without copying its trees."""
        standing = self._best if n_rounds == self._best.n_rounds else self._now
        model = self._results.get_model(*standing)
        return model if n_rounds is None else model[: self._n_before + n_rounds]

    def model(self, n_rounds: int | None = None) -> Model:
        """Like `get_model_view`, with arrays of its own."""
        return on_host(self.get_model_view(n_rounds))

    def make_checkpoint(self) -> Model:
        """Return the current model, with the state that resuming needs."""
        model = self.get_model_view()
        model.carry["checkpoint"] = self._scores_by_set() if self._keeps_trees else {}
        if self.revises_its_past and self._best.n_rounds:
            model.carry["best"] = snapshot(self.get_model_view(self._best.n_rounds))
        elif self._init_model is not None and "best" in self._init_model.carry:
            model.carry["best"] = self._init_model.carry["best"]
        return model
