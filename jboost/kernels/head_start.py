"""The splits among a tree's first 256 nodes, in a form that a CPU applies to dozens of rows in one instruction.

A block of rows is binned by the model's own thresholds, so that a value and a node's number each fit a byte.
A category becomes a byte that says which way it goes in eight splits.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, UInt8, UInt32

from jboost.kernels.keys import MISSING
from jboost.kernels.layout import KeyRules
from jboost.support import AnyArray, round_up

_CUTS_IN_A_COLUMN = 254  # one code lies below them all, and 255 is for a missing value
_TREES_WORTH_A_COLUMN = 0.5  # of cuts


class HeadStart(NamedTuple):
    """A feature with many splits has several columns."""

    columns: Int32[AnyArray, "columns 3"]  # a feature, or -1; its start in `cuts` or `sides`; and its length in `sides`, or 0
    cuts: UInt32[AnyArray, "cuts words"]  # 256 for each column
    sides: UInt8[AnyArray, " sides"]  # by category, and last for the missing one: a bit that is set if it goes right
    steps: UInt32[
        AnyArray, "trees 128 2"
    ]  # a column and a mask; the bytes (node, left child, first code to go right, missing_left)
    n_steps: Int32[AnyArray, "trees 2"]  # and whether the tree has other splits


def _steps_of(left: np.ndarray) -> np.ndarray:
    is_step, is_reached = (left > 0) & (left < 255), np.zeros((len(left), 256), bool)
    is_reached[:, 0] = True
    for parent in np.flatnonzero(is_step.any(axis=0)):
        is_step[:, parent] &= is_reached[:, parent]
        trees = np.flatnonzero(is_step[:, parent])
        is_reached[trees, left[trees, parent]] = is_reached[trees, left[trees, parent] + 1] = True
    return is_step & (np.cumsum(is_step, axis=1) <= 128)


def _deal(features: np.ndarray, keys: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns of `size` keys of one feature, in order: each key's column and place there, and each column's feature."""
    order = np.lexsort((keys, features))
    is_new_feature = np.diff(features[order], prepend=-1) != 0
    is_new = is_new_feature | (keys[order] != np.roll(keys[order], 1))
    distinct = np.cumsum(is_new)
    places = (distinct - np.maximum.accumulate(distinct * is_new_feature)) % size
    is_first, back = is_new & (places == 0), np.argsort(order)
    return np.cumsum(is_first)[back] - 1, places[back], features[order][is_first]


def _sides_of(categories: np.ndarray, missing_left: np.ndarray) -> np.ndarray:
    """For the splits of one feature. Words that only repeat `missing_left` are left out."""
    n_words = np.flatnonzero((categories != MISSING * missing_left[:, None]).any(axis=0)).max(initial=-1) + 1
    members = np.unpackbits(np.ascontiguousarray(categories[:, :n_words]).view(np.uint8), axis=1, bitorder="little")
    return ~np.packbits(np.column_stack([members, missing_left]), axis=0, bitorder="little")


def plan_head_start(rules: KeyRules) -> HeadStart | None:
    """None where binning would cost more than it saves."""
    is_step = _steps_of(np.asarray(rules.left))
    tree, node = np.nonzero(is_step)
    feature, threshold, missing_left, is_set, categories, left = rules.map_nodes(lambda field: np.asarray(field)[tree, node])
    is_set &= categories.shape[1] > 0
    column, place = np.zeros((2, len(tree)), int)
    keys = np.ascontiguousarray(threshold).view(f"u{4 * threshold.shape[1]}")[:, 0]
    column[~is_set], place[~is_set], cut_features = _deal(feature[~is_set], keys[~is_set], _CUTS_IN_A_COLUMN)
    if not len(tree) or np.count_nonzero(is_step[:, 0]) < _TREES_WORTH_A_COLUMN * len(cut_features):
        return None
    cuts = np.full((256 * round_up(max(len(cut_features), 64)), threshold.shape[1]), MISSING)
    cuts[(256 * column + place)[~is_set]] = threshold[~is_set]
    column[is_set], place[is_set], _ = _deal(feature[is_set], np.flatnonzero(is_set), 8)
    column[is_set] += len(cut_features)
    columns, sides, end = [(own, 256 * number, 0) for number, own in enumerate(cut_features)], [np.zeros(0, np.uint8)], 0
    for own in np.unique(feature[is_set]):
        is_own = is_set & (feature == own)
        for line in _sides_of(np.asarray(categories)[threshold[is_own, 0]], missing_left[is_own]):
            columns.append((own, end, len(line)))
            sides.append(line)
            end += len(line)
    mask, first_right = np.where(is_set, 1 << (place & 7), 255), np.where(is_set, 1, place + 1)
    steps = np.zeros((len(is_step), 128, 2), np.uint32)
    steps[tree, np.cumsum(is_step, axis=1)[tree, node] - 1] = np.stack(
        [column | mask << 24, node | left << 8 | first_right << 16 | (missing_left & ~is_set).astype(int) << 24], axis=1
    )
    return HeadStart(
        np.array(columns + [(-1, 0, 0)] * (round_up(max(len(columns), 64)) - len(columns)), np.int32),
        cuts,
        np.pad(np.concatenate(sides), (0, round_up(max(end, 1 << 12)) - end)),
        steps,
        np.stack([is_step.sum(axis=1), ((np.asarray(rules.left) > 0) & ~is_step).any(axis=1)], axis=1).astype(np.int32),
    )
