"""64-bit integers inside code that may run with x64 off. Use them under `scope()`.

Each has a last axis of length 1, where `jboost.kernels.tpu.limbs` has its digits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int64, UInt32

Wide = Int64[Array, "*shape 1"]


def scope() -> Any:
    return jax.enable_x64(True)


def from_float(values: Float[Array, "*shape"]) -> Wide:
    """The nearest integer."""
    return jnp.rint(values).astype(jnp.int64)[..., None]


def to_float(integers: Wide, dtype: Any = jnp.float32) -> Float[Array, "*shape"]:
    return integers[..., 0].astype(dtype)


def join(words: UInt32[Array, "*shape 2"]) -> Wide:
    return (words[..., 1:].astype(jnp.int64) << 32) | words[..., :1].astype(jnp.int64)


def split(integers: Wide) -> UInt32[Array, "*shape 2"]:
    return lax.bitcast_convert_type(integers[..., 0], jnp.uint32)
