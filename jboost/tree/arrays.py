"""Trees as arrays of a fixed shape."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, UInt32

from jboost.kernels.keys import fit_thresholds
from jboost.kernels.layout import KeyRules
from jboost.support import AnyArray
from jboost.tree.category_sets import MAX_DENSE_WORDS, CategorySets

NODE_FIELDS = ("left", "feature", "threshold", "missing_left", "categories", "value", "gain", "cover")


class Trees(NamedTuple):
    """One tree, or a stack of them. Node 0 is the root, children follow their parent, and unused nodes are zeros.

    A row goes left if its value is below `threshold`, or its category is in `categories`. Bits past a
    feature's levels repeat `missing_left`. In a finished model with many categories, `categories` is a `CategorySets`.
    """

    left: Int32[AnyArray, "*trees nodes"]  # 0 in a leaf; the right child is the next node
    feature: Int32[AnyArray, "*trees nodes"]
    threshold: UInt32[AnyArray, "*trees nodes 2"]  # the key of a float64
    missing_left: Bool[AnyArray, "*trees nodes"]
    categories: UInt32[AnyArray, "*trees nodes words"]
    value: Float[AnyArray, "*trees nodes width"]  # what a leaf adds to the raw score
    gain: Float[AnyArray, "*trees nodes"]
    cover: Float[AnyArray, "*trees nodes"]  # the sum of the curvature of a leaf's training rows
    reg_lambda: Float[AnyArray, "*trees"]  # in the units of `cover`, for merging leaves; negative if that cannot be done
    weight: Float[AnyArray, "*trees"]  # DART's factor, which `value` already includes
    linear: Float[AnyArray, "*trees features width"]  # what a round of a linear model adds; trees have no features here

    def rules(self, is_categorical: Bool[Array, " features"], key_words: int) -> KeyRules:
        categorical = jnp.asarray(is_categorical).at[self.feature].get(mode="clip")
        threshold = fit_thresholds(jnp.asarray(self.threshold), key_words)
        return KeyRules.from_node_bitsets(self.feature, threshold, self.missing_left, categorical, self.categories, self.left)


def blank_trees(n_trees: int, n_nodes: int, words: int, width: int, dtype: Any, n_linear: int = 0) -> Trees:
    def zeros(dtype: Any, *tail: int) -> Any:
        return np.zeros((n_trees, n_nodes, *tail), dtype)

    return Trees(
        left=zeros(np.int32),
        feature=zeros(np.int32),
        threshold=zeros(np.uint32, 2),
        missing_left=zeros(bool),
        categories=zeros(np.uint32, words),
        value=zeros(dtype, width),
        gain=zeros(dtype),
        cover=zeros(dtype),
        reg_lambda=zeros(dtype)[:, 0],
        weight=zeros(dtype)[:, 0],
        linear=np.zeros((n_trees, n_linear, width), dtype),
    )


def with_leaves(
    trees: Trees,
    values: Float[Array, "nodes outputs"],
    cover: Float[Array, "nodes outputs"],
    reg_lambda: Array,
    is_mergeable: Any = True,
) -> Trees:
    """Complete one tree for all outputs, or a tree for each. `is_mergeable` is the result of `can_merge_leaves`."""
    if len(trees.left) > 1:
        trees = trees._replace(value=values.T[..., None], cover=cover.T, reg_lambda=reg_lambda)
    else:
        trees = trees._replace(value=values[None], cover=cover.sum(axis=1)[None], reg_lambda=reg_lambda.sum()[None])
    reg_lambda = jnp.where(is_mergeable, trees.reg_lambda, -1)
    return trees._replace(reg_lambda=reg_lambda, weight=jnp.ones_like(reg_lambda), linear=trees.value[:, :0])


def resized(trees: Trees, n_trees: int, n_nodes: int) -> Trees:
    """A copy on the host, cut or padded to this many trees and nodes."""

    def resize(name: str, field: np.ndarray) -> Any:
        sizes = (n_trees, n_nodes) if name in NODE_FIELDS else (n_trees,)
        copy = np.zeros((*sizes, *field.shape[len(sizes) :]), field.dtype)
        shared = tuple(map(slice, map(min, sizes, field.shape)))
        copy[shared] = field[shared]
        return copy

    return Trees(*map(resize, Trees._fields, map(np.asarray, trees)))


def take_first_trees(trees: Trees, tree_count: int) -> Trees:
    def truncate_field(field: Any) -> Any:
        return field.truncate(tree_count, trees.left.shape[1]) if isinstance(field, CategorySets) else field[:tree_count]

    return Trees(*map(truncate_field, trees))


def pack_categories(trees: Trees) -> Trees:
    """Store the category bitsets of a concrete stack of trees sparsely, if they are wide."""
    if isinstance(trees.categories, CategorySets) or trees.categories.shape[-1] <= MAX_DENSE_WORDS:
        return trees
    bitsets = np.asarray(trees.categories)
    mask = np.asarray(trees.left) > 0
    return trees._replace(categories=CategorySets.from_bitsets(bitsets[mask], mask))


def trimmed(trees: Trees, n_trees: int) -> Trees:
    """A copy of the first trees on the host, with no more nodes than the largest uses, and with packed categories."""
    last_left = int(np.asarray(trees.left)[:n_trees].max(initial=0))
    node_count = last_left + 2 if last_left else 1

    def trim_field(name: str, field: Any) -> Any:
        if isinstance(field, CategorySets):
            return field.truncate(n_trees, node_count)
        return np.asarray(field)[:n_trees, :node_count] if name in NODE_FIELDS else np.asarray(field)[:n_trees]

    packed = pack_categories(Trees(*map(trim_field, Trees._fields, trees)))
    return Trees(*(field if isinstance(field, CategorySets) else field.copy() for field in packed))


def has_category(categories: np.ndarray, n_levels: int) -> np.ndarray:
    """Sets of categories as booleans, on the last axis."""
    return np.unpackbits(np.ascontiguousarray(categories).view(np.uint8), axis=-1, count=n_levels, bitorder="little").astype(bool)


def as_categories(members: np.ndarray, missing_left: np.ndarray, n_words: int) -> np.ndarray:
    """The inverse of `has_category`."""
    bits = np.repeat(missing_left[..., None], 32 * n_words, axis=-1)
    bits[..., : members.shape[-1]] = members
    return np.packbits(bits, axis=-1, bitorder="little").view(np.uint32)
