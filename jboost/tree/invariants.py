"""What must hold of any stack of trees."""

import numpy as np

from jboost.data.table import Schema
from jboost.tree.arrays import Trees, blank_trees

_FLOAT_DTYPES = (np.float32, np.float64)


def find_fault(trees: Trees, schema: Schema, start: np.ndarray, trees_per_round: int) -> str | None:
    """The first invariant that does not hold, as a phrase."""
    if trees.value.ndim != 3 or trees.linear.ndim != 3:
        return "the array 'value' or 'linear' has the wrong shape"
    n_trees, n_nodes, width = trees.value.shape
    blank = blank_trees(
        0, n_nodes, trees.categories.shape[-1], width, np.float32, len(schema.levels) * bool(trees.linear.shape[1])
    )
    for name, field, expected in zip(Trees._fields, trees, blank, strict=True):
        dtypes = _FLOAT_DTYPES if expected.dtype.kind == "f" else (expected.dtype,)
        if field.shape != (n_trees, *expected.shape[1:]) or field.dtype not in dtypes:
            return f"the array {name!r} has the wrong shape or type"
    if start.dtype not in _FLOAT_DTYPES:
        return f"the array 'start' has the type {start.dtype}"
    if not schema.levels:
        return "there are no features"
    if np.asarray(trees.missing_left).view(np.uint8).max(initial=0) > 1:
        return "the array 'missing_left' has a value other than 0 and 1"
    if start.ndim != 1 or not n_nodes or not width or not len(start) or len(start) % width:
        return "the leaves do not fit the outputs"
    if trees_per_round < 1 or n_trees % trees_per_round or trees_per_round % (len(start) // width):
        return "the trees do not make whole rounds"
    if schema.names is not None and len(schema.names) != len(schema.levels):
        return "the names do not fit the features"
    if 32 * trees.categories.shape[-1] < max((len(levels) for levels in schema.levels if levels is not None), default=0):
        return "the sets of categories are too short"

    tree, node = np.nonzero(trees.left)
    left = np.asarray(trees.left)[tree, node]
    if ((left <= node) | (left >= n_nodes - 1)).any():
        return "a child index is out of range"
    n_parents = np.bincount(np.concatenate([left, left + 1]) + np.tile(tree, 2) * n_nodes, minlength=n_trees * n_nodes).reshape(
        -1, n_nodes
    )
    if n_parents.max(initial=0) > 1 or (n_parents[tree, node] != (node > 0)).any():
        return "a node has two parents, or none"
    if ((trees.feature < 0) | (trees.feature >= len(schema.levels))).any():
        return "a feature index is out of range"
    if not (np.isfinite(trees.value).all() and np.isfinite(trees.linear).all() and np.isfinite(start).all()):
        return "a leaf value is not finite"
    return None
