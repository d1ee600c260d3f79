"""Prediction with soft splits, which has a derivative in features and thresholds."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from jboost.compiling import compiled
from jboost.data.thresholds import find_rounding_boundary
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.forking import check_not_forked
from jboost.kernels.keys import SIGN, as_floats, to_keys
from jboost.kernels.layout import Scores, SparseKeys
from jboost.loss.links import Link, squeeze_outputs
from jboost.model.prediction import over_blocks, precision_for, read_model_offset
from jboost.support import is_traced
from jboost.tree.arrays import Trees
from jboost.tree.passes import family_of

if TYPE_CHECKING:
    from jboost.model.model import Model


def thresholds_of(trees: Trees, is_categorical: np.ndarray, dtype: Any) -> Float[Array, "trees nodes"]:
    values = as_floats(jnp.asarray(trees.threshold), dtype)
    return jnp.where(
        (trees.left > 0) & ~jnp.asarray(is_categorical)[trees.feature], jnp.where(jnp.isnan(values), jnp.inf, values), 0
    )


def with_thresholds(trees: Trees, old: Array, new: Array) -> Trees:
    """A threshold that has not moved keeps its float64 resolution. A float32 one routes a value as it routes its float32."""
    with jax.enable_x64(True):
        values = lax.stop_gradient(new)
        if values.dtype == np.float32:
            is_normal = jnp.isfinite(values) & (jnp.abs(values) > np.finfo(np.float32).tiny)  # XLA flushes the others to 0
            values = jnp.where(is_normal, find_rounding_boundary(values, jnp), values)
        keys = to_keys(lax.bitcast_convert_type(values.astype(np.float64), np.uint32))
    return trees._replace(threshold=jnp.where(((new != old) & (trees.left > 0))[..., None], keys, trees.threshold))


def _share_going_right(
    tree: Trees,
    thresholds: Array,
    values: Array,
    codes: UInt32[Array, "features rows"],
    is_categorical: Array,
    scales: Array,
    temperature: Array,
) -> Float[Array, "nodes rows"]:
    value, (spread, margin), threshold = values[tree.feature], scales[tree.feature].T[..., None], thresholds[:, None]
    # A value equal to the threshold goes right, so the sigmoid is centred below it, by up to half of the feature's margin.
    width = temperature * spread
    shift = jnp.minimum(margin / 2, width * jnp.log1p(1 / temperature))
    is_soft = jnp.isfinite(value) & jnp.isfinite(threshold)
    soft = jax.nn.sigmoid((jnp.where(is_soft, value, 0) - jnp.where(is_soft, threshold, 0) + shift) / width)
    is_right = (value >= threshold) & (threshold < jnp.inf)
    if n_words := tree.categories.shape[1]:
        code, categorical = jnp.minimum(codes[tree.feature], 32 * n_words - 1), is_categorical[tree.feature][:, None]
        is_member = (jnp.take_along_axis(tree.categories, (code >> 5).astype(jnp.int32), axis=1) >> (code & 31)) & 1 == 1
        is_soft, is_right = is_soft & ~categorical, jnp.where(categorical, ~is_member, is_right)
    return jnp.where(is_soft, soft, jnp.where(jnp.isnan(value), ~tree.missing_left[:, None], is_right))


def _expected_leaf(tree: Trees, goes_right: Float[Array, "nodes rows"]) -> Scores:
    """Each node's chance is the product along its path, which doubles in length at each turn."""
    above, is_child, is_right = family_of(tree.left)
    chance = jnp.where(is_child[:, None], jnp.where(is_right[:, None], goes_right[above], 1 - goes_right[above]), 0).at[0].set(1)
    for _ in range((len(above) // 2).bit_length()):
        chance, above = chance * chance[above], above[above]
    return jnp.matmul(chance.T, jnp.where(tree.left[:, None] > 0, 0, tree.value), precision=lax.Precision.HIGHEST)


@compiled
def _predict(
    model: "Model",
    thresholds: Array,
    bits: Array,
    values: Array | None,
    offset: Any,
    temperature: Array,
    *,
    link: Link | None,
    backend: Backend,
) -> Any:
    keys, n_turns = to_keys(bits), model.n_outputs // model.leaves.shape[2]
    hard = as_floats(keys, thresholds.dtype)
    values = (hard if values is None else jnp.where(jnp.isnan(hard), jnp.nan, values.astype(hard.dtype))).T
    shared = values, (keys[..., -1] ^ SIGN).T, jnp.asarray(model.blueprint.schema.is_categorical), model.scales, temperature

    def add_turn(scores: Scores, trees: tuple[Trees, Array]) -> tuple[Scores, None]:
        parts = jax.vmap(lambda tree, own: _expected_leaf(tree, _share_going_right(tree, own, *shared)))(*trees)
        return scores + parts.transpose(1, 0, 2).reshape(scores.shape), None

    scores = jnp.broadcast_to(model.start[None], (len(bits), model.n_outputs)) + (
        0 if offset is None else offset.astype(hard.dtype)
    )
    if model.trees.linear.shape[1]:
        scores += jnp.matmul(
            jnp.where(jnp.isnan(values), 0, values).T, model.trees.linear.sum(axis=0), precision=lax.Precision.HIGHEST
        )
    by_turn = jax.tree.map(
        lambda field: field.reshape(len(field) // n_turns, n_turns, *field.shape[1:]), (model.trees, thresholds)
    )
    scores = lax.scan(jax.checkpoint(add_turn), scores, by_turn)[0]
    return squeeze_outputs(scores) if link is None else link(scores, model.loss_params | dict(model.blueprint.link_options))


def predict_soft(model: "Model", X: Any, temperature: Any, offset: Any, link: Link | None) -> Any:
    check_not_forked()
    if not is_traced(temperature) and not (np.ndim(temperature) == 0 and 0 < temperature < np.inf):
        raise ValueError(f"temperature is {temperature!r}. Pass a number above 0; predict is the limit at 0.")
    offset = read_model_offset(model, X, offset)
    backend = Backend.choose(1, find_device(None))

    def run(bits: Any, offset: Any) -> Any:
        if isinstance(bits, SparseKeys):
            raise TypeError("predict_soft takes dense features. Pass X.toarray().")
        is_whole = isinstance(X, jax.Array) and not model.blueprint.schema.is_categorical.any()
        return _predict(
            model,
            thresholds,
            bits,
            X if is_whole else None,
            offset,
            jnp.asarray(temperature, thresholds.dtype),
            link=link,
            backend=backend,
        )

    with precision_for(model, X if isinstance(X, jax.Array) else None, *(one for one in (offset, temperature) if is_traced(one))):
        thresholds = jnp.asarray(model.thresholds)
        return over_blocks(model, X, offset, run)
