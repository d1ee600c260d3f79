"""Aligns the trees of two models whose training data had other categories or another order of columns."""

import dataclasses

import numpy as np

from jboost.data.table import Schema
from jboost.kernels.cells import category_words
from jboost.support import ceil_div
from jboost.tree.arrays import Trees, as_categories, has_category, trimmed
from jboost.tree.buffer import TreeBuffer

_BATCH_WORDS = 1 << 20  # of the dense bitsets that are translated at a time


class TreeTranslator:
    """Rewrites trees from one schema to another. A category that a tree never saw is routed like a missing value."""

    def __init__(self, source: Schema, target: Schema) -> None:
        self._is_identity = (source.names, source.levels) == (target.names, target.levels)
        if self._is_identity:
            return
        self._target_indices = np.argsort(target.positions_in(source.names, len(source.levels)))
        self._word_count = category_words([len(levels) for levels in target.levels if levels is not None])
        self._source_codes = {}  # by feature: its number of categories, and the source code of each target code or -1
        for feature, levels in enumerate(source.levels):
            if levels is not None:
                codes = {level: code for code, level in enumerate(levels)}
                target_levels = target.levels[self._target_indices[feature]] or ()
                self._source_codes[feature] = (len(levels), np.array([codes.get(level, -1) for level in target_levels], int))

    def translate(self, trees: Trees) -> Trees:
        """Return a trimmed copy of `trees` in the target schema."""
        tree_count, node_count = trees.left.shape
        if self._is_identity:
            return trimmed(trees, tree_count)
        batch_size = ceil_div(_BATCH_WORDS, max(node_count * self._word_count, 1))
        buffer = TreeBuffer(self._translate_batch(trees, slice(0)))
        for start in range(0, tree_count, batch_size):
            buffer.append(self._translate_batch(trees, slice(start, start + batch_size)))
        return buffer.get_prefix(tree_count)

    def _translate_batch(self, trees: Trees, batch: slice) -> Trees:
        trees = Trees(*(np.asarray(field[batch]) for field in trees))
        categories = np.zeros((*trees.left.shape, self._word_count), np.uint32)
        for feature, (category_count, codes) in self._source_codes.items():
            nodes = (trees.feature == feature) & (trees.left > 0)
            members = np.column_stack([has_category(trees.categories[nodes], category_count), trees.missing_left[nodes]])
            categories[nodes] = as_categories(members[:, codes], trees.missing_left[nodes], self._word_count)
        translated = trees._replace(
            linear=trees.linear[:, np.argsort(self._target_indices)[: trees.linear.shape[1]]],
            feature=np.where(trees.left > 0, self._target_indices[trees.feature], 0).astype(np.int32),
            categories=categories,
        )
        return trimmed(translated, len(trees.left))


def joint_schema(old: Schema, new: Schema) -> Schema:
    positions = old.positions_in(new.names, len(new.levels))
    if len(new.levels) > len(positions):
        extra = min(set(range(len(new.levels))) - set(positions))
        raise ValueError(f"{new.label(extra)} is not among the features of init_model. Drop it, or train a new model.")
    joint = []
    for feature, (known, position) in enumerate(zip(old.levels, positions, strict=True)):
        seen = new.levels[position]
        if (known is None) != (seen is None):
            raise TypeError(
                f"{old.label(feature)} is categorical in only one of init_model and the data. Give it the type that it had."
            )
        joint.append(None if known is None else tuple(dict.fromkeys(known + (seen or ()))))
    if old.missing != new.missing:
        raise ValueError(f"init_model has missing={old.missing}, and the data has missing={new.missing}. Pass the same.")
    if (old.absent, new.absent) == ("missing", "zero") and new.missing != 0:
        raise ValueError(
            "An absent entry of a sparse matrix is a gap to init_model, and 0 in the data. Use from_xgboost(..., missing=0)."
        )
    return dataclasses.replace(old, levels=tuple(joint), absent=old.absent or new.absent, types=old.merge_types(new))
