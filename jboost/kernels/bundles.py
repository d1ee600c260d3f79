"""Neighbouring features with few codes share one code in the strips, so that one addition to a histogram serves them all."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from jboost.kernels.layout import BinStore, Bundles, as_strips

_LEAST_ROWS = 20_000  # in less data, taking the sums apart costs more than bundles save
_MOST_KEPT = 0.75  # bundles for each feature


def plan_bundles(n_codes: np.ndarray, n_rows: int) -> Bundles | None:
    """None where they would save little."""
    starts, sizes = list[int](), list[int]()
    for feature, count in enumerate(n_codes.tolist()):
        if sizes and sizes[-1] * count <= 256:
            sizes[-1] *= count
        else:
            starts.append(feature)
            sizes.append(count)
    if n_rows < _LEAST_ROWS or len(starts) > _MOST_KEPT * len(n_codes):
        return None
    return Bundles(np.array([*starts, len(n_codes)], np.int32), np.cumsum([0, *sizes], dtype=np.int32))


def digits_of(bundles: Bundles | None, n_codes: Int32[Array, " features"]) -> Int32[Array, "features 2"]:
    """Each feature's column in the strips, and what its code is multiplied by there."""
    features = jnp.arange(len(n_codes), dtype=jnp.int32)
    if bundles is None:
        return jnp.stack([features, jnp.ones_like(features)], axis=1)
    columns = jnp.searchsorted(bundles.starts, features, side="right").astype(jnp.int32) - 1

    def next_factor(factor: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        factor = jnp.where(own[0], 1, factor)
        return factor * own[1], factor

    return jnp.stack([columns, lax.scan(next_factor, jnp.int32(1), (bundles.starts[columns] == features, n_codes))[1]], axis=1)


def unbundled(store: BinStore) -> BinStore:
    """For kernels that read one feature from each code."""
    return (
        store
        if store.bundles is None
        else dataclasses.replace(store, strips=as_strips(jnp.asarray(store.columns).T), bundles=None)
    )
