"""What differs between the XLA kernels for a CPU, a GPU and a TPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost.kernels.xla import wide

_BLOCK = 16


class Style(NamedTuple):
    wide: Any  # a module that does 64-bit arithmetic
    running_sums: Callable[[Array], Array]  # down the first axis
    sum_by_segment: Callable[[Callable[[Array], Array], Array, Array, int], Array]  # (as_wide, values, segments, count)
    count_numbers: Callable[[Array, int], Array]  # how often each number below a limit occurs in each column
    chunk_rows: Callable[[int], int]  # from all rows, those that a loop takes at once


def _running_sums(rows: Array) -> Array:
    """On a CPU, a loop over wide rows beats `cumsum` several times over. Two short loops beat one long one."""
    if len(rows) > _BLOCK and len(rows) % _BLOCK == 0:
        within = _running_sums(rows.reshape(-1, _BLOCK, *rows.shape[1:]).swapaxes(0, 1))
        return (within + (_running_sums(within[-1]) - within[-1])[None]).swapaxes(0, 1).reshape(rows.shape)
    return lax.scan(lambda total, row: (total + row, total + row), jnp.zeros_like(rows[0]), rows)[1]


def scatter_sums(as_wide: Callable[[Array], Array], values: Array, segments: Array, n_segments: int, copies: int = 1) -> Array:
    """With several `copies` of each sum, neighbouring rows do not wait for one address."""
    integers = as_wide(values)
    if n_segments == 1:
        return integers.sum(axis=0, keepdims=True)
    copy = jnp.arange(len(values), dtype=jnp.int32) % copies
    return (
        jnp.zeros((copies, n_segments, *integers.shape[1:]), integers.dtype)
        .at[copy, segments]
        .add(integers, mode="clip")
        .sum(axis=0)
    )


def scatter_counts(numbers: Array, limit: int, copies: int = 1) -> Array:
    copy, column = (lax.broadcasted_iota(jnp.int32, numbers.shape, axis) for axis in (0, 1))
    counts = (
        jnp.zeros((copies, numbers.shape[1], limit), jnp.int32)
        .at[copy % copies, column, numbers]
        .add(1, mode="promise_in_bounds")
    )
    return counts.sum(axis=0, dtype=jnp.int32)


REFERENCE = Style(wide, _running_sums, scatter_sums, scatter_counts, lambda n_rows: min(max(n_rows // 16, 256), 8192))
