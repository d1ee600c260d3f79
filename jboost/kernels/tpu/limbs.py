"""64-bit integers as eight digits in base 256, for a device that has no int64.

Digits are int32, so millions of numbers can be added or subtracted before any carry is needed.
"""

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, UInt32

Limbs = Int32[Array, "*shape 8"]

scope = contextlib.nullcontext


def from_float(values: Float[Array, "*shape"]) -> Limbs:
    """The nearest integer. Every step is exact, and every digit fits a bfloat16."""
    whole = jnp.rint(values)[..., None]
    above = jnp.floor(jnp.abs(whole) * lax.expand_dims((256.0 ** -np.arange(9)).astype(values.dtype), range(values.ndim)))
    return (jnp.sign(whole) * (above[..., :-1] - 256 * above[..., 1:])).astype(jnp.int32)


def join(words: UInt32[Array, "*shape 2"]) -> Limbs:
    return jnp.stack([(words[..., digit // 4] >> 8 * (digit % 4)) & 255 for digit in range(8)], axis=-1).astype(jnp.int32)


def split(limbs: Limbs) -> UInt32[Array, "*shape 2"]:
    carry: Any = 0
    words: list[Any] = [0, 0]
    for digit in range(8):
        carry += limbs[..., digit]
        words[digit // 4] |= (carry & 255).astype(jnp.uint32) << 8 * (digit % 4)
        carry >>= 8
    return jnp.stack(words, axis=-1)


def carried(limbs: Limbs) -> Limbs:
    return join(split(limbs))


def to_float(limbs: Limbs, dtype: Any = jnp.float32) -> Float[Array, "*shape"]:
    """Rounded once, as a conversion from int64 is."""
    words = split(limbs)
    is_negative, low, high = words[..., 1] >> 31 == 1, words[..., 0], words[..., 1]
    low, high = jnp.where(is_negative, -low, low), jnp.where(is_negative, ~high + (low == 0), high)
    if dtype == jnp.float32:
        # The top 32 bits, whose last one also stands for all that were dropped.
        dropped = 32 - lax.clz(high)
        kept = jnp.where(high > 0, (high << (32 - dropped)) | (low >> dropped) | (low << (32 - dropped) != 0), low)
        size = kept.astype(jnp.float32) * lax.bitcast_convert_type((dropped + 127) << 23, jnp.float32)
    else:
        size = high.astype(dtype) * 2.0**32 + low.astype(dtype)
    return jnp.where(is_negative, -size, size)
