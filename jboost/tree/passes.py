"""Passes up and down one tree, a level at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

Left = Int32[Array, " nodes"]


def where_nodes(condition: Bool[Array, " nodes"], chosen: Any, other: Any) -> Any:
    other = jax.tree.map(lambda _: other, chosen) if isinstance(other, int) else other
    return jax.tree.map(lambda a, b: jnp.where(lax.expand_dims(condition, range(1, a.ndim)), a, b), chosen, other)


def take(tables: Any, nodes: Array) -> Any:
    return jax.tree.map(lambda table: table.at[nodes].get(mode="clip"), tables)


def parents_of(left: Left) -> Int32[Array, " nodes"]:
    """0 for the root and for unused nodes."""
    node, children = jnp.arange(len(left), dtype=jnp.int32), jnp.where(left > 0, left, len(left))
    return jnp.zeros_like(node).at[children].set(node, mode="drop").at[children + 1].set(node, mode="drop")


def family_of(left: Left) -> tuple[Int32[Array, " nodes"], Bool[Array, " nodes"], Bool[Array, " nodes"]]:
    """Each node's parent, whether it has one, and whether it is the right child."""
    parents = parents_of(left)
    step = jnp.arange(len(left), dtype=jnp.int32) - left[parents]
    return parents, (left[parents] > 0) & ((step == 0) | (step == 1)), step == 1


def is_leaf(left: Left) -> Bool[Array, " nodes"]:
    """False for unused nodes."""
    return (left == 0) & family_of(left)[1].at[0].set(True)


def _until_all(is_known: Array, values: Any, advance: Callable[[Array, Any], tuple[Array, Any]]) -> Any:
    return lax.while_loop(lambda carry: ~carry[0].all(), lambda carry: advance(*carry), (is_known, values))[1]


def fold_up(left: Left, values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Each inner node gets `combine` of its children's values."""

    def advance(is_known: Array, values: Any) -> tuple[Array, Any]:
        return (left == 0) | (is_known[left] & is_known[left + 1]), where_nodes(
            left > 0, combine(take(values, left), take(values, left + 1)), values
        )

    return _until_all(left == 0, values, advance)


def fold_down(left: Left, values: Any, inherit: Callable[[Any, Array, Array], Any]) -> Any:
    """Each node below the root gets `inherit(its parent's values, parents, whether it is the right child)`."""
    parents, is_child, is_right = family_of(left)

    def advance(is_known: Array, values: Any) -> tuple[Array, Any]:
        return ~is_child | is_known[parents], where_nodes(is_child, inherit(take(values, parents), parents, is_right), values)

    return _until_all(~is_child, values, advance)


def surviving_nodes(left: Left, gain: Array, gamma: Array) -> tuple[Left, Int32[Array, " nodes"]]:
    """Undo weak splits that have no strong one below. Gives the new `left`, and the node that stands for each old one."""
    is_strong = (left > 0) & (gain >= gamma)
    is_kept = fold_up(left, is_strong, lambda first, second: is_strong | first | second)
    node = jnp.arange(len(left), dtype=jnp.int32)
    return jnp.where(is_kept, left, 0), fold_down(left, node, lambda above, parents, _: jnp.where(is_kept[parents], node, above))
