"""Copies blocks of host rows to an accelerator."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jboost.support import default_device, in_threads

_MAX_THREADS = 8  # one thread cannot fill the bus, since each block is first copied to pinned memory


def upload_blocks(blocks: Iterable[tuple[Any, ...]], thread_count: int) -> Iterator[tuple[Any, ...]]:
    """Yield each tuple with its last element on the default device. Only a few are uploaded ahead of their use."""
    device = default_device()  # the setting is local to a thread

    def upload(block: tuple[Any, ...]) -> tuple[Any, ...]:
        with jax.default_device(device), jax.core.eval_context():  # concrete, even inside a caller's `jit`
            return *block[:-1], jax.block_until_ready(jax.device_put(block[-1]))

    blocks = iter(blocks)
    while batch := list(itertools.islice(blocks, min(thread_count, _MAX_THREADS))):
        yield from in_threads(upload, batch, len(batch))
