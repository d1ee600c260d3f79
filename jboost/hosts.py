"""What the processes of one fit tell each other outside compiled code. With one process, nothing is sent."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jboost.kernels.backend import Backend
from jboost.messages import MessageCodec
from jboost.support import round_up

T = TypeVar("T")


class PeerFailed(RuntimeError):
    """Another process of the fit has raised an error."""


class _Failure(NamedTuple):
    message: str


def _exchange(own: Any) -> list[Any]:
    codec = MessageCodec()
    message = np.frombuffer(codec.encode(own), np.uint8)
    longest = round_up(max(int(process_allgather(np.int32(len(message))).max()), 4096))
    return [codec.decode(row.tobytes()) for row in process_allgather(np.pad(message, (0, longest - len(message))))]


def gather(backend: Backend, own: T) -> list[T]:
    """Each process's value, in their order. Every process must call it."""
    if not backend.spans_hosts:
        return [own]
    values = _exchange(own)
    for process, value in enumerate(values):
        if isinstance(value, _Failure):
            raise PeerFailed(f"Process {process} stopped with {value.message}")
    return values


def refuse_unequal(backend: Backend, what: str, own: Any) -> None:
    first, *others = gather(backend, own)
    for process, other in enumerate(others, 1):
        if other != first:
            raise ValueError(f"Processes 0 and {process} differ in {what}: {first} and {other}. Make them the same.")


@contextlib.contextmanager
def together(backend: Backend) -> Iterator[None]:
    """An error in one process reaches the others at their next `gather`, where they would else wait for ever."""
    try:
        yield
    except Exception as error:
        if backend.spans_hosts and re.search("Gloo|NCCL", str(error)):
            raise ConnectionError(
                "The fit has lost another process. With a Checkpoint, resume with init_model=jboost.load(path)."
            ) from error
        if backend.spans_hosts and not isinstance(error, PeerFailed | jax.errors.JaxRuntimeError):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                _exchange(_Failure(f"{type(error).__name__}: {error}"))
        raise
    gather(backend, None)
