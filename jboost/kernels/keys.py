"""Feature values as unsigned integers in the same order.

A key has one 32-bit word for a float32 and two (low, high) for a float64. Keys keep float64
resolution with x64 off, and compare subnormal numbers, which XLA would flush to zero.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from jboost.kernels.layout import SparseKeys

SIGN = np.uint32(0x80000000)
MISSING = np.uint32(0xFFFFFFFF)  # every word of a NaN's key
ABOVE_INFINITY = np.array([1, 0xFFF00000], np.uint32)  # a threshold that only missing values reach
MINUS_INFINITY = np.array([0xFFFFFFFF, 0x000FFFFF], np.uint32)  # one that every value reaches
_INFINITY_BITS = {1: 0x7F800000, 2: 0x7FF00000}


def float_bits(values: np.ndarray) -> np.ndarray:
    """View float32 or float64 values as words, on a new last axis."""
    return np.ascontiguousarray(values)[..., None].view(np.uint32)


def to_keys(bits: Any) -> Any:
    """From the words of floats, in an array or in `SparseKeys`."""
    if isinstance(bits, SparseKeys):
        return dataclasses.replace(bits, keys=to_keys(bits.keys))
    # Without the barriers, a CPU takes the two words of a float64 apart one value at a time.
    apart = lax.optimization_barrier if bits.shape[-1] == 2 else tuple
    *low, high = apart([bits[..., word] for word in range(bits.shape[-1])])
    magnitude = (high & ~SIGN) | ((low[0] != 0).astype(jnp.uint32) if low else 0)  # the lowest bit stands in for the low word
    is_negative, is_nan = (high >= SIGN) & (magnitude != 0), magnitude > _INFINITY_BITS[bits.shape[-1]]
    words = [*(jnp.where(is_negative, ~word, word) for word in low), jnp.where(is_negative, ~high, high | SIGN)]
    return jnp.stack(apart([jnp.where(is_nan, MISSING, word) for word in words]), axis=-1)


def to_floats(keys: UInt32[Array, "*shape words"]) -> Float[Array, "*shape"]:
    """The inverse of `to_keys`. Two words need x64."""
    bits = jnp.where(keys[..., -1:] >= SIGN, keys.at[..., -1].set(keys[..., -1] ^ SIGN), ~keys)
    return (
        lax.bitcast_convert_type(bits, jnp.float64)
        if keys.shape[-1] == 2
        else lax.bitcast_convert_type(bits[..., 0], jnp.float32)
    )


def host_keys(values: np.ndarray) -> np.ndarray:
    """Two-word keys of values that are not NaN."""
    bits = (np.asarray(values, np.float64) + 0.0).view(np.uint64)
    sign = np.uint64(1 << 63)
    return np.where(bits >= sign, ~bits, bits | sign)[..., None].view(np.uint32)


def host_values(keys: np.ndarray) -> np.ndarray:
    """The float64 values of two-word keys. `ABOVE_INFINITY` gives NaN."""
    joined = np.ascontiguousarray(keys).view(np.uint64)[..., 0]
    sign = np.uint64(1 << 63)
    return np.where(joined >= sign, joined ^ sign, ~joined).view(np.float64)


def fit_thresholds(thresholds: UInt32[Array, "*shape 2"], words: int) -> UInt32[Array, "*shape words"]:
    """Thresholds for keys of `words` words. Rounding up to a float32 keeps `value < threshold` as it was."""
    if words == 2:
        return thresholds
    negative = thresholds[..., 1] < SIGN
    low = jnp.where(negative, ~thresholds[..., 0], thresholds[..., 0])
    high = jnp.where(negative, ~thresholds[..., 1], thresholds[..., 1]) & ~SIGN
    exponent = (high >> 20).astype(jnp.int32) - (1023 - 127)
    mantissa = ((high & 0xFFFFF) << 3) | (low >> 29) | jnp.where(high >> 20 > 0, np.uint32(1 << 23), np.uint32(0))
    subnormal_shift = jnp.clip(1 - exponent, 0, 31).astype(jnp.uint32)
    kept = mantissa >> subnormal_shift
    inexact = (low << 3 != 0) | (kept << subnormal_shift != mantissa)
    magnitude = (jnp.clip(exponent - 1, 0, 254).astype(jnp.uint32) << 23) + kept
    too_large, infinite = exponent > 254, high >= _INFINITY_BITS[2]
    magnitude = jnp.where(too_large, _INFINITY_BITS[1] - (~infinite).astype(jnp.uint32), magnitude)
    inexact |= too_large & ~infinite
    keys = jnp.where(negative & (magnitude > 0), ~(magnitude | SIGN), magnitude | SIGN)
    return (keys + (inexact & ~negative).astype(jnp.uint32))[..., None]


def as_floats(keys: UInt32[Array, "*shape words"], dtype: Any) -> Float[Array, "*shape"]:
    """Keys of any width as floats of the width that x64 allows."""
    return to_floats(keys if dtype == np.float64 or keys.shape[-1] == 1 else fit_thresholds(keys, 1)).astype(dtype)


def is_below(keys: UInt32[Array, "*shape words"], thresholds: UInt32[Array, "*other words"]) -> Bool[Array, "..."]:
    below = keys[..., -1] < thresholds[..., -1]
    if keys.shape[-1] == 2:
        below |= (keys[..., 1] == thresholds[..., 1]) & (keys[..., 0] < thresholds[..., 0])
    return below
