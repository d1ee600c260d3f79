"""Exact TreeSHAP values and interaction values.

Along a path, let a feature's condition hold for a row (`o`, 1 or 0) and for a share `z` of the cover. With
`f(t) = z * (1 - t) + o * t` and `u(t) = (o - z) / f(t)`, its Shapley value is the leaf's value times the
integral from 0 to 1 of `u` times the product of every `f`. A pair's has both `u`. These are polynomials,
so Gauss-Legendre quadrature is exact, and no step depends on a row's route.
"""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jboost.compiling import MAX_SMALL_PROGRAMS, compiled
from jboost.data.table import Features, Table
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.keys import MISSING, as_floats, fit_thresholds, is_below, to_keys
from jboost.kernels.layout import KeyRules
from jboost.kernels.xla.routing import key_goes_left, read_keys
from jboost.loss.links import squeeze_outputs
from jboost.model.prediction import encode_features, precision_for, read_model_offset
from jboost.support import AnyArray, ceil_div, is_traced, round_up
from jboost.tree.paths import Conditions, Paths, list_paths

if TYPE_CHECKING:
    from jboost.model.model import Model

_SHORTEST = 6  # paths are padded to few lengths, since each compiles
_TILE_ROWS, _TILE_VALUES = 256, 1 << 14  # what is worked on at once stays in the cache
_WIDE_TILE_ROWS, _WIDE_TILE_VALUES = 4096, 1 << 26


class _Bundle(NamedTuple):
    """Paths of one padded length, in chunks. Features are numbered among those that the model uses."""

    conditions: Conditions  # with the axes (chunks, length, paths)
    values: Float[AnyArray, "chunks paths width"]
    turn: Int32[AnyArray, "chunks paths"]  # the output, where each has its own tree
    n_chunks: Int32[AnyArray, ""]


def _holds(keys: Array, is_categorical: Array, conditions: Conditions) -> Bool[Array, "length paths rows"]:
    feature, lower, upper, allows_missing, categories, _ = jax.tree.map(
        lambda field: field.reshape(field.shape[0] * field.shape[1], *field.shape[2:]), conditions
    )
    key, categorical, words = keys.at[feature].get(mode="clip"), is_categorical[feature], keys.shape[-1]
    rules = KeyRules.from_node_bitsets(feature, fit_thresholds(upper, words), allows_missing, categorical, categories, feature)
    is_too_low = is_below(key, fit_thresholds(lower, words)[:, None]) & ~categorical[:, None] & (key[..., -1] != MISSING)
    holds = key_goes_left(key, rules, jnp.arange(len(feature), dtype=jnp.int32)[:, None]) & ~is_too_low
    return holds.reshape(*conditions.feature.shape, -1)


def _integrals(holds: Array, share: Array, with_pairs: bool) -> list[Array]:
    """For each place on the paths, or each pair of places. Sums are unrolled so that XLA fuses them."""
    points, weights = np.polynomial.legendre.leggauss(len(holds) // 2)
    points, weights, share = ((points + 1) / 2).tolist(), (weights / 2).tolist(), share[..., None]
    first, second = np.triu_indices(len(holds), 1)
    alone, together = list[Any](), list[Any]()
    for t, weight in zip(points, weights, strict=True):
        factors = share * (1 - t) + jnp.where(holds, t, 0).astype(share.dtype)
        product = lax.optimization_barrier(functools.reduce(operator.mul, factors, weight))[None]
        slopes = jnp.where(holds, lax.optimization_barrier((1 - share) / (share * (1 - t) + t)), -1 / (1 - t))
        alone.append(product * slopes)
        together.append(product / 2 * slopes[first] * slopes[second] if with_pairs else 0)
    return [functools.reduce(operator.add, terms) for terms in (alone, together)]


@compiled(max_programs=MAX_SMALL_PROGRAMS)
def _add_bundle(
    sums: Float[Array, "cells turns width rows"],
    keys: Array,
    is_categorical: Array,
    bundle: _Bundle,
    *,
    pairs: bool,
    backend: Backend,
) -> Array:
    """There is a cell for each feature. With `pairs` they are the diagonal of a matrix, which gets each pair once."""
    n_used = len(keys)

    def add_chunk(number: Array, sums: Array) -> Array:
        conditions, values, turn = jax.tree.map(lambda field: field[number], bundle[:3])
        holds = lax.optimization_barrier(_holds(keys, is_categorical, conditions))
        alone, together = _integrals(holds, conditions.share, pairs)
        feature, (first, second) = conditions.feature, np.triu_indices(len(holds), 1)
        terms = [(feature * (n_used + 1), alone), (feature[first] * n_used + feature[second], together)]
        for cells, integrals in terms if pairs else [(feature, alone)]:
            sums = sums.at[cells, turn[None]].add(integrals[:, :, None] * values[None, :, :, None], mode="promise_in_bounds")
        return sums

    return lax.fori_loop(jnp.int32(0), bundle.n_chunks, add_chunk, sums)


@jax.jit
def _keys_by_feature(bits: Any, features: Array) -> Array:
    return read_keys(to_keys(bits), jnp.arange(len(bits), dtype=jnp.int32)[None], features[:, None])


def _bundles(paths: Paths, values: np.ndarray, n_turns: int, paths_at_once: Any) -> list[_Bundle]:
    lengths, bundles = np.count_nonzero(paths.members, axis=1), []
    padded = np.array([round_up(max(length, _SHORTEST), steps=2) for length in range(lengths.max(initial=0) + 1)])[lengths]
    for length in np.unique(padded[lengths > 0]).tolist():
        own, size = np.flatnonzero((padded == length) & (lengths > 0)), paths_at_once(length)
        n_chunks = ceil_div(len(own), size)
        members = np.pad(paths.members[own, :length], ((0, 0), (0, max(length - paths.members.shape[1], 0))))
        members, leaves, turn = (
            np.concatenate([field, np.zeros((round_up(max(n_chunks, 16)) * size - len(own), *field.shape[1:]), field.dtype)])
            for field in (members, values[own], (paths.tree[own] % n_turns).astype(np.int32))
        )
        conditions = Conditions(*(field[members.reshape(-1, size, length).swapaxes(1, 2)] for field in paths.conditions))
        bundles.append(_Bundle(conditions, leaves.reshape(-1, size, values.shape[1]), turn.reshape(-1, size), np.int32(n_chunks)))
    return jax.device_put(bundles)


def _base_value(model: "Model", paths: Paths, values: np.ndarray) -> np.ndarray:
    """The mean raw score, with each leaf weighed by its cover."""
    base = np.array(model.start, np.float64).reshape(-1, values.shape[1])
    np.add.at(base, paths.tree % len(base), paths.conditions.share[paths.members].prod(axis=1)[:, None] * values)
    return base.ravel()


def _base_of(result: np.ndarray) -> np.ndarray:
    return result[:, -1] if result.ndim == 3 else result[:, -1, -1]


def _fill(result: np.ndarray, model: "Model", features: Features, backend: Backend) -> None:
    """`result` has the axes (rows, features + 1, outputs), or for pairs the second one twice."""
    paths, pairs, dtype = list_paths(model.trees), result.ndim == 4, result.dtype
    values, linear = np.asarray(model.leaves)[paths.tree, paths.node].astype(dtype), np.asarray(model.trees.linear).sum(axis=0)
    _base_of(result)[...] += _base_value(model, paths, values)[None]
    used, renumbered = np.unique(np.maximum(paths.conditions.feature, 0), return_inverse=True)
    used = np.arange(len(linear)) if len(linear) else used
    paths = paths._replace(
        conditions=paths.conditions._replace(feature=renumbered.astype(np.int32), share=paths.conditions.share.astype(dtype))
    )
    n_rows, n_values = (_WIDE_TILE_ROWS, _WIDE_TILE_VALUES) if backend.is_accelerator else (_TILE_ROWS, _TILE_VALUES)
    n_read, width = round_up(max(len(used), 16), steps=2), values.shape[1]
    while n_rows > 16 and (n_rows >= 4 * len(result) or n_rows * n_read ** (1 + pairs) * model.n_outputs > 64 * n_values):
        n_rows //= 4
    bundles = _bundles(
        paths, values, model.n_outputs // width, lambda length: round_up(max(n_values // (n_rows * length * width), 1))
    )
    read = np.resize(used, n_read).astype(np.int32)
    read, is_categorical = jax.device_put((read, model.blueprint.schema.is_categorical[read]))
    zeros, device = jnp.zeros((n_read ** (1 + pairs), model.n_outputs // width, width, n_rows), dtype), find_device(None)

    def fill_tile(start: int) -> None:
        tile, sums = result[start : start + n_rows], zeros
        with jax.enable_x64(dtype == np.float64), jax.default_device(device):
            keys = _keys_by_feature(features.bits(start, start + len(tile), n_rows), read)
            for bundle in bundles:
                sums = _add_bundle(sums, keys, is_categorical, bundle, pairs=pairs, backend=backend)
            found = np.moveaxis(np.asarray(sums).reshape(*[n_read] * (1 + pairs), -1, n_rows), -1, 0)[: len(tile), : len(used)]
            if len(linear):
                numbers = np.asarray(as_floats(keys, dtype)).T[: len(tile), : len(used), None]
                terms = np.where(np.isnan(numbers), 0, numbers) * linear[None]
                found = terms[:, :, None] * np.eye(len(used))[None, :, :, None] if pairs else terms
        if not pairs:
            tile[:, used] = found
            return
        both = found[:, :, : len(used)] + found[:, :, : len(used)].swapaxes(1, 2)
        tile[:, used[:, None], used[None]] = both
        tile[:, used, used] = 1.5 * np.einsum("riio->rio", both) - both.sum(axis=2)

    with ThreadPoolExecutor(backend.threads) as pool:
        list(pool.map(fill_tile, range(0, len(result), n_rows)))


def shap_values(model: "Model", X: Any, offset: Any, n_jobs: int | None, *, pairs: bool) -> np.ndarray:
    if is_traced((model, X if isinstance(X, jax.Array) else None, offset)):
        raise TypeError("SHAP values cannot be traced. Compute them outside jit, vmap and grad.")
    features, offset = encode_features(model, X), read_model_offset(model, X, offset)
    result = np.zeros((features.n_rows, *[model.n_features + 1] * (1 + pairs), model.n_outputs), model.start.dtype)
    if offset is not None:
        _base_of(result)[...] = offset
    with precision_for(model):
        _fill(result, model, features.on_host(), Backend.choose(n_jobs, find_device(None)))
    return squeeze_outputs(result)


def _as_shown(features: Features, feature: int) -> tuple[np.ndarray, np.ndarray]:
    """A feature as numbers, which colour a plot, and as what its labels say."""
    if (levels := features.schema.levels[feature]) is None:
        return (features.numbers(feature),) * 2
    codes = features.columns[feature]
    return np.where(codes < 0, np.nan, codes), np.array([*levels, np.nan], object)[codes]


def shap_explanation(model: "Model", X: Any, offset: Any, n_jobs: int | None) -> Any:
    import shap

    values, schema = model.shap_values(X, offset=offset, n_jobs=n_jobs), model.blueprint.schema
    features = Table.of(X.toarray() if hasattr(X, "toarray") else X).read_as(schema).on_host()
    numbers, shown = map(
        np.column_stack, zip(*(_as_shown(features, feature) for feature in range(model.n_features)), strict=True)
    )
    return shap.Explanation(
        values[:, :-1],
        base_values=values[:, -1],
        data=numbers,
        display_data=shown if schema.is_categorical.any() else None,
        feature_names=list(schema.names or (f"Feature {feature}" for feature in range(model.n_features))),
    )
