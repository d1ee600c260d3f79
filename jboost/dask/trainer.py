"""The process that trains for one Dask worker, and that worker's hold on it.

`jax.distributed` starts once in a process, before JAX is used, and ends the process when a peer dies. So it runs in a
child, which leaves the worker and its data alone. The child stays for the next fit, with its compiled code.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import jax
import psutil
from distributed.comm import get_address_host
from jax._src import distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib._jax import make_gloo_tcp_collectives

from jboost.boosting.training import train
from jboost.data.dataset import Dataset

_HEARTBEAT_SECONDS = 30
_children: dict[str, "_Child"] = {}  # by worker, since several may share a process


class Seat(NamedTuple):
    coordinator: str
    workers: tuple[str, ...]
    rank: int
    threads: int  # of XLA's pool; 0 for one on each core


class _Child(NamedTuple):
    seat: Seat
    process: subprocess.Popen
    connection: BinaryIO


def free_address(host: str) -> str:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"


def seat_of(dask_worker: Any) -> Seat | None:
    child = _children.get(dask_worker.address)
    return child.seat if child and child.process.poll() is None else None


def stop(dask_worker: Any) -> None:
    if child := _children.pop(dask_worker.address, None):
        child.process.kill()
        child.process.communicate()
        with contextlib.suppress(OSError):
            child.connection.close()


def _send(connection: BinaryIO, message: Any) -> None:
    """Arrays go from their own memory to the socket, with no copy between."""
    pickle.dump(message, connection, pickle.HIGHEST_PROTOCOL)
    connection.flush()


def _start(seat: Seat) -> _Child:
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
    with ours, theirs:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment |= {"PJRT_NPROC": str(seat.threads)} if seat.threads else {}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment)
        child = _Child(seat, process, ours.makefile("rwb"))  # type: ignore[arg-type]
    _send(child.connection, seat)
    return child


def run(seat: Seat, job: bytes, batches: list[Any]) -> bytes:
    """A task on the worker. Gives the pickled model."""
    worker = seat.workers[seat.rank]
    try:
        child = _children[worker] = _children.get(worker) or _start(seat)
        _send(child.connection, (job, batches))
        model, error = pickle.load(child.connection)
    except (EOFError, OSError, pickle.UnpicklingError) as lost:
        raise ConnectionError(f"The training process of the worker {worker} has died.") from lost
    if error is not None:
        raise pickle.loads(error)
    return model


def _fit(job: bytes, batches: list[Any]) -> Any:
    loss, counts, storage, arguments = pickle.loads(job)
    sets, missing = {}, arguments.get("missing")
    for name, count in counts.items():
        own, batches = batches[:count], batches[count:]
        sets[name] = Dataset.from_batches(own, missing=missing, **(storage if name is None else {}))
    return train(loss, sets.pop(None), eval_set=sets, **arguments)


def _follow_the_worker() -> None:
    os.read(0, 1)  # returns when the worker's end of the pipe closes
    os._exit(1)


def bind_collectives(host: str) -> None:
    """Make Gloo and NCCL listen on `host`, where they would choose an address themselves. JAX has no setting for this."""

    def make_cpu_client() -> Any:
        return xla_bridge.make_cpu_client(make_gloo_tcp_collectives(distributed.global_state.client, hostname=host))

    register_backend_factory("cpu", make_cpu_client, fail_quietly=False)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def serve(descriptor: int) -> None:
    if sys.platform == "linux":
        # Else a thread of Gloo's that wakes can displace the one whose lock it needs, and then spins for milliseconds.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=_follow_the_worker, daemon=True).start()
    connection: Any = socket.socket(fileno=descriptor).makefile("rwb")
    seat = pickle.load(connection)
    bind_collectives(get_address_host(seat.workers[seat.rank]))
    jax.distributed.initialize(
        seat.coordinator,
        len(seat.workers),
        seat.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=seat.coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    while connection.peek(1):
        try:
            _send(connection, (cloudpickle.dumps(_fit(*pickle.load(connection))), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            _send(connection, (None, cloudpickle.dumps(error)))
    os._exit(0)  # an orderly exit would wait for the other processes
