"""Removes weak splits from finished trees."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jboost.tree.arrays import Trees
from jboost.tree.category_sets import CategorySets
from jboost.tree.gain import Penalties
from jboost.tree.passes import is_leaf, surviving_nodes, where_nodes

_NEWTON_TOLERANCE = 1e-4  # relative; above float32's rounding of sums and quotients


def can_merge_leaves(
    values: Float[Array, "nodes outputs"],
    gradients: Float[Array, "nodes outputs"],
    hessians: Float[Array, "nodes outputs"],
    penalties: Penalties,
    learning_rate: Array,
    tree_count: int,
) -> Bool[Array, " trees"]:
    """Return whether `prune_trees` can compute a merged leaf's value from the values and covers of its parts.

    It can if every value is a plain Newton step, and the outputs that share a tree's cover have proportional Hessians.
    """
    values, gradients, hessians, penalties, learning_rate = lax.stop_gradient(
        (values, gradients, hessians, penalties, learning_rate)
    )

    def is_close(actual: Array, expected: Array) -> Array:
        return (jnp.abs(actual - expected) <= _NEWTON_TOLERANCE * jnp.abs(expected).max(axis=0, keepdims=True)).all(axis=0)

    reg_lambda = penalties.reg_lambda[None]
    steps = jnp.where(hessians > 0, -learning_rate * gradients / (hessians + reg_lambda), 0)
    is_newton = is_close(values, steps) & (penalties.reg_alpha == 0) & jnp.isinf(penalties.max_delta_step)
    if tree_count == len(is_newton):
        return is_newton
    curvatures = jnp.concatenate([hessians, reg_lambda])
    totals = curvatures.sum(axis=0, keepdims=True)
    is_proportional = is_close(curvatures, curvatures.sum(axis=1, keepdims=True) * (totals / totals.sum()))
    return (is_newton & is_proportional).all(keepdims=True)


def _prune_tree(tree: Trees, gamma: Array) -> Trees:
    left, stand_ins = surviving_nodes(tree.left, tree.gain, gamma)
    node = jnp.arange(len(left), dtype=jnp.int32)
    is_old_leaf = is_leaf(tree.left)

    def merged(values: Array) -> Array:
        return jax.ops.segment_sum(where_nodes(is_old_leaf, values, 0), stand_ins, len(left))

    # A leaf's value times its penalised cover is its gradient, and gradients add up.
    cover, is_new_leaf = merged(tree.cover), (tree.left > 0) & (left == 0) & (stand_ins == node)
    value = (
        merged(tree.value * (tree.cover + tree.reg_lambda)[:, None]) / jnp.where(cover > 0, cover + tree.reg_lambda, 1)[:, None]
    )
    splits = {name: getattr(tree, name) for name in ("feature", "threshold", "missing_left", "categories", "gain")}
    splits = where_nodes(left > 0, splits, jax.tree.map(jnp.zeros_like, splits))
    return tree._replace(
        left=left, value=where_nodes(is_new_leaf, value, where_nodes(stand_ins == node, tree.value, 0)), cover=cover, **splits
    )


_prune_stack = jax.jit(jax.vmap(_prune_tree, in_axes=(0, None)))


def prune_trees(trees: Trees, gamma: float) -> Trees:
    """Return the pruned trees on the host. Merged leaves are valid only in trees whose `reg_lambda` is not negative."""
    if not gamma >= 0:
        raise ValueError(f"gamma is {gamma!r}. Pass a number from 0.")
    if not isinstance(trees.categories, CategorySets):
        return jax.tree.map(np.asarray, _prune_stack(trees, float(gamma)))
    pruned = prune_trees(trees._replace(categories=np.zeros((*trees.left.shape, 0), np.uint32)), gamma)
    return pruned._replace(categories=trees.categories.keep_nodes(pruned.left > 0))
