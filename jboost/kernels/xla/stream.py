"""A loop over the rows of several nodes in chunks of a fixed size, so that cost follows their row count."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jboost.kernels.layout import Ranges
from jboost.support import ceil_div

Carry = TypeVar("Carry")
_FEW_NODES = 16  # comparing with each is then faster than a search


class Chunk(NamedTuple):
    node: Int32[Array, " chunk"]
    position: Int32[Array, " chunk"]  # in the row order; 0 where not valid
    valid: Bool[Array, " chunk"]
    ends: Int32[Array, " nodes"]  # where each node's rows end within the chunk


def active_ranges(ranges: Ranges, slots: Array) -> Ranges:
    return Ranges(ranges.start, jnp.where(slots >= 0, ranges.stop, ranges.start))


def first_reaching(is_reached: Callable[[Array], Array], start: Array, stop: Array | int, longest: int) -> Array:
    """A binary search in many spans at once, unrolled so that it fuses. Gives `stop` where nothing is reached."""
    for bit in reversed(range(longest.bit_length())):
        beyond = start + (1 << bit)
        start = jnp.where((beyond <= stop) & ~is_reached(beyond - 1), beyond, start)
    return start


def fold_chunks(visit: Callable[[Chunk, Carry], Carry], ranges: Ranges, size: int, carry: Carry) -> Carry:
    ends = jnp.cumsum(ranges.stop - ranges.start, dtype=jnp.int32)

    def visit_chunk(number: Array, carry: Carry) -> Carry:
        index = number * size + jnp.arange(size, dtype=jnp.int32)
        if len(ends) <= _FEW_NODES:
            node = sum(((index >= end).astype(jnp.int32) for end in ends[:-1]), jnp.zeros_like(index))
        else:
            node = first_reaching(lambda node: ends.at[node].get(mode="clip") > index, 0 * index, len(ends) - 1, len(ends) - 1)
        valid = index < ends[-1]
        return visit(
            Chunk(node, jnp.where(valid, index + (ranges.stop - ends)[node], 0), valid, jnp.clip(ends - number * size, 0, size)),
            carry,
        )

    return lax.fori_loop(jnp.int32(0), ceil_div(ends[-1], size), visit_chunk, carry)
