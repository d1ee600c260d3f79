"""`train` on a cluster: Dask places the rows and starts the processes, and JAX joins their sums."""

import contextlib
import itertools
import pickle
import time
from typing import Any

import cloudpickle
import distributed
import jax
from distributed.comm import get_address_host

from jboost.boosting.evaluation import name_eval_sets
from jboost.boosting.params import FIELDS, Params
from jboost.dask import trainer
from jboost.dask.partitions import batches_of, summary_of
from jboost.data.cuts import Cuts
from jboost.hosts import PeerFailed
from jboost.model.model import Model

_GRACE_SECONDS = 5  # after one process fails, for the one that knows why to say so


def release(client: distributed.Client) -> None:
    """End the training processes that stay on the workers between fits, and free their memory."""
    client.run(trainer.stop, on_error="ignore")


def _seats(client: distributed.Client, n_jobs: dict[str, int | None]) -> list[trainer.Seat]:
    """For the workers that `n_jobs` names. Training processes that are there are kept if they have the same ones."""
    workers = tuple(n_jobs)

    def seats_at(coordinator: str) -> list[trainer.Seat]:
        return [trainer.Seat(coordinator, workers, rank, max(n_jobs[worker] or 0, 0)) for rank, worker in enumerate(workers)]

    held = client.run(trainer.seat_of, workers=list(workers))
    if (first := held[workers[0]]) and (seats := seats_at(first.coordinator)) == [held[worker] for worker in workers]:
        return seats
    release(client)
    return seats_at(client.run(trainer.free_address, get_address_host(workers[0]), workers=[workers[0]])[workers[0]])


def _place(client: distributed.Client, batches: list[Any], workers: tuple[str, ...]) -> list[list[Any]]:
    """Each worker gets a run of partitions, so the rows keep their order."""
    ends = [len(batches) * rank // len(workers) for rank in range(len(workers) + 1)]
    return [
        client.compute(batches[start:stop], workers=[worker], allow_other_workers=True, optimize_graph=False)
        for worker, (start, stop) in zip(workers, itertools.pairwise(ends), strict=True)
    ]


def _without_rows(batch: Any) -> Any:
    return jax.tree.map(lambda values: values.iloc[:0] if hasattr(values, "iloc") else values[:0], batch)


def _outcome(client: distributed.Client, fits: list[Any], workers: tuple[str, ...]) -> Model:
    deadline, lost = None, set[str]()
    while not all(fit.done() for fit in fits) and (deadline is None or time.monotonic() < deadline):
        with contextlib.suppress(TimeoutError):
            distributed.wait(fits, timeout=1)
        lost = set(workers) - client.nthreads().keys()
        if deadline is None and (lost or any(fit.status == "error" for fit in fits)):
            deadline = time.monotonic() + _GRACE_SECONDS
    if all(fit.status == "finished" for fit in fits):
        return pickle.loads(fits[0].result())
    errors = [fit.exception() for fit in fits if fit.status == "error"]
    if not lost and (causes := [error for error in errors if not isinstance(error, PeerFailed | ConnectionError)]):
        raise causes[0]
    raise ConnectionError(
        f"Training lost {f'the worker {min(lost)}' if lost else 'a process'}. "
        "With a Checkpoint, resume with init_model=jboost.load(path)."
    ) from next(iter(errors), None)


def train(
    client: distributed.Client,
    loss: Any,
    data: Any,
    *,
    eval_set: Any = None,
    cuts: Cuts | None = None,
    cache: Any = None,
    **arguments: Any,
) -> Model:
    """Like `jboost.train`, with the rows spread over the client's workers.

    Args:
        data: A pair `(X, y)` of Dask frames or arrays with the same partitions, or a dict of them with the keywords of `Dataset`.
        eval_set: The same, or a dict of named ones.
        cuts: Cut points from `Dataset.cuts()`. By default they come from a sketch of each partition.
        cache: A folder on each worker for its bins. Without one they are held in memory.
        **arguments: Those of `jboost.train`. Callbacks run on the first worker, and `n_jobs` is each worker's threads by default.
    """
    params = Params(**{name: value for name, value in arguments.items() if name in FIELDS})
    sets: dict[Any, Any] = {None: data} | name_eval_sets(
        {"valid": eval_set} if isinstance(eval_set, dict) and "X" in eval_set else eval_set
    )
    batches = {name: batches_of(one, "data" if name is None else f"eval_set {name!r}") for name, one in sets.items()}
    with distributed.Lock("jboost"):  # a worker has one training process
        client.wait_for_workers(1)
        threads = client.nthreads()
        workers = tuple(sorted(threads))[: len(batches[None])]
        placed = {name: _place(client, own, workers) for name, own in batches.items()}
        for runs in placed.values():
            runs[:] = [run or [client.submit(_without_rows, runs[-1][0])] for run in runs]
        cuts = (
            cuts
            or client.compute(
                summary_of(list(itertools.chain(*placed[None])), params.missing).cuts(params.bins_for(2**31))
            ).result()
        )
        distributed.wait(placed)
        fits: list[Any] = []
        n_jobs = {worker: arguments.get("n_jobs", threads[worker]) for worker in workers}
        try:
            for seat, worker in zip(_seats(client, n_jobs), workers, strict=True):
                own = {name: runs[seat.rank] for name, runs in placed.items()}
                given = {"n_jobs": n_jobs[worker], "progress": False} | arguments | ({"callbacks": None} if seat.rank else {})
                job = cloudpickle.dumps(
                    (loss, {name: len(run) for name, run in own.items()}, {"cuts": cuts, "cache": cache}, given)
                )
                fits.append(
                    client.submit(trainer.run, seat, job, list(itertools.chain(*own.values())), workers=[worker], pure=False)
                )
            return _outcome(client, fits, workers)
        except BaseException:
            client.cancel(fits)
            release(client)
            raise
