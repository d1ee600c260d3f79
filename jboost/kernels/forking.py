"""Detects a child process that has inherited XLA's thread pools without their threads. Work queued there never finishes."""

import os

from jax._src import xla_bridge
from jax.stages import Compiled

_MAX_INLINE_FLOPS = 1000  # XLA's CPU client queues any larger program on its thread pool
_had_backend_at_fork = False


def _record_backend_state() -> None:
    global _had_backend_at_fork
    # backends_are_initialized() takes a lock, which another thread may have held during the fork.
    _had_backend_at_fork = bool(xla_bridge._backends)


if os.name == "posix":
    os.register_at_fork(after_in_child=_record_backend_state)


def runs_on_calling_thread(program: Compiled) -> bool:
    return (program.cost_analysis() or {}).get("flops", _MAX_INLINE_FLOPS) < _MAX_INLINE_FLOPS


def check_not_forked() -> None:
    if _had_backend_at_fork:
        raise RuntimeError(
            "This process was forked after JAX had started its threads, so a computation would deadlock. Start workers with "
            "multiprocessing.get_context('spawn') or with joblib, or fork before the first fit or prediction."
        )
