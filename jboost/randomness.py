"""Random numbers as a hash of what they are for, so that no draw depends on threads, shards or earlier draws."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, UInt32


class Purpose(enum.IntEnum):
    SKETCH = 1 << 30  # far from the numbers of rounds, outputs and members of a forest
    ROWS = enum.auto()
    TREE = enum.auto()
    LEVEL = enum.auto()
    NODE = enum.auto()
    DROP = enum.auto()
    ONE_DROP = enum.auto()
    SKIP = enum.auto()
    FEATURES = enum.auto()


def _scramble(bits: Array) -> Array:
    """A bijection on 32 bits in which each input bit flips half of the output bits."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x21F0AAAD)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x735A2D97)
    return bits ^ (bits >> 15)


def derive(seed: Any, *numbers: Any) -> UInt32[Array, "..."]:
    """Several times as fast on a CPU as `jax.random`, which matters with a draw for each row."""
    for number in numbers:
        seed = _scramble(_scramble(jnp.asarray(seed) + np.uint32(0x9E3779B9)) ^ jnp.asarray(number).astype(jnp.uint32))
    return seed


def uniform(seed: Any, *numbers: Any) -> Float32[Array, "..."]:
    """Strictly between 0 and 1."""
    return ((derive(seed, *numbers) >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
