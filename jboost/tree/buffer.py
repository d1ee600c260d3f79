"""Append-only storage for the results of a fit. Reading any prefix takes constant time."""

import operator
from typing import Any

import numpy as np

from jboost.support import round_up
from jboost.tree.arrays import NODE_FIELDS, Trees
from jboost.tree.category_sets import CategorySets


class ArrayBuffer:
    """An array that grows along its first axis, and is padded with zeros along the others."""

    def __init__(self, rows: np.ndarray) -> None:
        self._array = np.array(rows)
        self._length = len(rows)

    def __len__(self) -> int:
        return self._length

    def append(self, rows: np.ndarray) -> None:
        length = self._length + len(rows)
        array = self._array
        if length > len(array) or rows.dtype != array.dtype or any(map(operator.gt, rows.shape[1:], array.shape[1:])):
            self._grow(length, rows)
        self._array[(slice(self._length, length), *map(slice, rows.shape[1:]))] = rows
        self._length = length

    def _grow(self, length: int, rows: np.ndarray) -> None:
        array = self._array
        shape = (max(len(array), round_up(length)), *map(max, array.shape[1:], rows.shape[1:]))
        dtype = np.result_type(array, rows)
        if (shape, dtype) != (array.shape, array.dtype):
            grown = np.zeros(shape, dtype)
            grown[tuple(map(slice, (self._length, *array.shape[1:])))] = array[: self._length]
            self._array = grown

    def get_prefix(self, length: int) -> np.ndarray:
        """Return a read-only view, which later appends do not change."""
        view = self._array[:length]
        view.flags.writeable = False
        return view


def _split_categories(trees: Trees) -> tuple[Trees, np.ndarray]:
    if isinstance(trees.categories, CategorySets):
        return trees._replace(categories=trees.categories.counts), trees.categories.boundaries
    return trees, np.zeros(0, np.uint16)


class TreeBuffer:
    """A growing stack of trees, each batch as `trimmed` returns it."""

    def __init__(self, trees: Trees) -> None:
        self._word_count = trees.categories.word_count if isinstance(trees.categories, CategorySets) else None
        trees, boundaries = _split_categories(trees)
        self._fields = [ArrayBuffer(field) for field in trees]
        self._boundaries = ArrayBuffer(boundaries)
        self._sizes = {len(trees.left): (trees.left.shape[1], len(boundaries))}  # (nodes, boundaries) by tree count

    def append(self, trees: Trees) -> None:
        node_count = max(self._sizes[len(self._fields[0])][0], trees.left.shape[1])
        trees, boundaries = _split_categories(trees)
        for buffer, field in zip(self._fields, trees, strict=True):
            buffer.append(field)
        self._boundaries.append(boundaries)
        self._sizes[len(self._fields[0])] = (node_count, len(self._boundaries))

    def get_prefix(self, tree_count: int) -> Trees:
        """Return read-only views of the trees that the buffer held when it had `tree_count` of them."""
        node_count, boundary_count = self._sizes[tree_count]
        fields: dict[str, Any] = {
            name: buffer.get_prefix(tree_count) for name, buffer in zip(Trees._fields, self._fields, strict=True)
        }
        fields |= {name: fields[name][:, :node_count] for name in NODE_FIELDS}
        if self._word_count is not None:
            boundaries = self._boundaries.get_prefix(boundary_count)
            fields["categories"] = CategorySets(fields["categories"], boundaries, self._word_count)
        return Trees(**fields)
