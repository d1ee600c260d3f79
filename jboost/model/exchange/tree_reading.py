"""XGBoost's trees as jboost's. Nodes keep their numbers."""

from typing import Any

import numpy as np

from jboost.data.table import Schema
from jboost.kernels.cells import category_words
from jboost.kernels.keys import host_keys
from jboost.model.exchange import ExchangeError
from jboost.model.exchange.thresholds import rounded, widened
from jboost.tree.arrays import Trees, as_categories, blank_trees
from jboost.tree.category_sets import MAX_DENSE_WORDS, CategorySets

_UNKNOWN_REG_LAMBDA = -1
_GAIN_TOLERANCE = 1e-4
_MAX_PADDING_FACTOR = 64
_ALWAYS_ALLOWED_NODES = 1 << 24


def _joined(arrays: list[Any], kind: str) -> np.ndarray:
    """As int64 for the kind "i", and as float32 for "f"."""
    joined = np.concatenate([np.zeros(0, np.int8), *(array for array in arrays if len(array))])
    return rounded(joined) if kind == "f" else joined.astype(np.int64, casting="safe")


class Nodes:
    """The nodes of all trees, one after another."""

    def __init__(self, trees: list[dict[str, Any]], n_features: int) -> None:
        self._trees = trees
        self._sizes = [int(tree["tree_param"]["num_nodes"]) for tree in trees]
        widths = {max(int(tree["tree_param"]["size_leaf_vector"]), 1) for tree in trees}
        if len(widths) > 1:
            raise ExchangeError("The model mixes trees for one output with trees for all. Train it with one multi_strategy.")
        self.width = max(widths, default=1)
        left = self._field("left_children", "i")
        if 0 in self._sizes:
            raise ValueError("a tree has no root")
        if len(trees) * max(self._sizes, default=0) > max(_MAX_PADDING_FACTOR * len(left), _ALWAYS_ALLOWED_NODES):
            raise ExchangeError(
                f"The model has {len(trees):,} trees of {len(left):,} nodes in all, and one of {max(self._sizes):,}. "
                "jboost would pad every tree to that size. Train it with max_depth or max_leaves."
            )
        self._starts = np.cumsum([0, *self._sizes])
        self._tree = np.repeat(np.arange(len(trees)), self._sizes)
        self._number = np.arange(len(left)) - self._starts[self._tree]
        self._is_split, self._right = left != -1, self._field("right_children", "i")
        if (self._is_split & ((left < 1) | (self._right != left + 1) | (self._right >= np.take(self._sizes, self._tree)))).any():
            raise ValueError("a child index is out of range")
        self._left = np.maximum(left, 0)
        self.feature = np.where(self._is_split, self._field("split_indices", "i"), 0)
        if ((self.feature < 0) | (self.feature >= n_features)).any():
            raise ValueError("a feature index is out of range")
        self.condition = self._field("split_conditions", "f")
        self._is_categorical = self._is_split & (self._field("split_type", "i", is_optional=True) != 0)
        self.is_numeric = self._is_split & ~self._is_categorical
        if np.isnan(self.condition[self.is_numeric]).any():
            raise ValueError("a threshold is not a number")
        self._listing_node, self._listed_code = self._read_listed()

    def _field(self, name: str, kind: str, *, is_optional: bool = False, width: int = 1) -> np.ndarray:
        if is_optional and not any(name in tree for tree in self._trees):
            return np.zeros(len(self._tree), np.int8)
        arrays = [tree[name] for tree in self._trees]
        if list(map(len, arrays)) != [size * width for size in self._sizes]:
            raise ValueError(f"{name!r} does not fit the number of nodes")
        return _joined(arrays, kind)

    def _read_listed(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a node and a category that it sends right."""
        nodes, codes, sizes = (
            _joined([tree.get(name, ()) for tree in self._trees], "i")
            for name in ("categories_nodes", "categories", "categories_sizes")
        )
        nodes += np.repeat(self._starts[:-1], [len(tree.get("categories_nodes", ())) for tree in self._trees])
        if sizes.sum() != len(codes) or (codes < 0).any() or not np.isin(np.flatnonzero(self._is_categorical), nodes).all():
            raise ValueError("the sets of categories do not fit the splits")
        nodes = np.repeat(nodes, sizes)
        is_in_use = self._is_categorical[nodes]  # a pruned split keeps its set
        return nodes[is_in_use], codes[is_in_use]

    def count_codes(self, declared: list[int]) -> dict[int, int]:
        """For each categorical feature, one more than the largest code that a split lists."""
        features = np.union1d(np.array(declared, np.int64), self.feature[self._is_categorical])
        if np.isin(self.feature[self.is_numeric], features).any():
            raise ExchangeError("The model splits a feature both as a number and as a category. Train it with one type for each.")
        counts = np.zeros(len(features), np.int64)
        np.maximum.at(counts, np.searchsorted(features, self.feature[self._listing_node]), self._listed_code + 1)
        return dict(zip(features.tolist(), counts.tolist(), strict=True))

    def _values(self) -> np.ndarray:
        if self.width == 1:
            return self.condition[:, None]
        if "leaf_weights" not in self._trees[0]:  # before XGBoost 3.2
            return self._field("base_weights", "f", width=self.width).reshape(-1, self.width)
        # A leaf's right child is its place among the leaves.
        arrays = [tree["leaf_weights"] for tree in self._trees]
        bounds = np.cumsum([0, *map(len, arrays)]) // self.width
        places = np.where(self._is_split, 0, self._right)
        if ((places < 0) | (places >= np.diff(bounds)[self._tree])).any():
            raise ValueError("a leaf index is out of range")
        return _joined(arrays, "f").reshape(-1, self.width)[bounds[self._tree] + places]

    def _make_bitsets(self, schema: Schema, missing_left: np.ndarray) -> np.ndarray:
        """Return a bitset for each categorical split."""
        n_words = category_words([len(levels) for levels in schema.levels if levels is not None])
        splits = np.flatnonzero(self._is_categorical)
        features = self.feature[splits]
        bitsets = np.zeros((len(splits), n_words), np.uint32)
        is_level = np.zeros(len(self._listed_code), bool)
        for feature in np.unique(features):
            category_count = len(schema.levels[feature] or ())
            by_missing_left = as_categories(np.ones(category_count, bool), np.array([False, True]), n_words)
            bitsets[features == feature] = by_missing_left[missing_left[splits[features == feature]].astype(np.intp)]
            is_level |= (self.feature[self._listing_node] == feature) & (self._listed_code < category_count)
        rows = np.searchsorted(splits, self._listing_node[is_level])
        codes = self._listed_code[is_level]
        np.bitwise_and.at(bitsets, (rows, codes >> 5), ~np.left_shift(1, codes & 31).astype(np.uint32))
        return bitsets

    def _arrange_bitsets(self, bitsets: np.ndarray, order: np.ndarray) -> Any:
        """Return `Trees.categories` for the trees in `order`. Wide bitsets are never allocated for every node."""
        rows = np.full((len(self._trees), max(self._sizes, default=1)), -1, np.int32)
        rows[self._tree[self._is_categorical], self._number[self._is_categorical]] = np.arange(len(bitsets))
        rows = rows[order]
        mask = rows >= 0
        if bitsets.shape[1] > MAX_DENSE_WORDS:
            return CategorySets.from_bitsets(bitsets[rows[mask]], mask)
        categories = np.zeros((*mask.shape, bitsets.shape[1]), np.uint32)
        categories[mask] = bitsets[rows[mask]]
        return categories

    def _has_newton_leaves(self, fields: dict[str, np.ndarray], reg_lambda: float) -> bool:
        """Whether leaves are `-rate * G / (H + reg_lambda)`, which `prune` needs to merge them. A file does not say.

        If they are, the gain that two sibling leaves imply is their split's stored gain times `rate**2`, for one rate.
        """
        splits = np.flatnonzero(self._is_split)
        first_children = (self._starts[self._tree] + self._left)[splits]
        children = np.stack([first_children, first_children + 1])
        has_leaf_children = ~self._is_split[children].any(axis=0)
        children = children[:, has_leaf_children]
        stored_gains = fields["gain"][splits[has_leaf_children]].astype(np.float64)
        if len(stored_gains) < 2 or not stored_gains.sum() > 0:
            return False
        values = self._values()[children].astype(np.float64)
        hessians = fields["cover"][children][..., None].astype(np.float64) / self.width
        gradients = values * (hessians + reg_lambda)
        child_scores = (gradients * values).sum(axis=(0, 2))
        implied_gains = child_scores - (gradients.sum(axis=0) ** 2 / (hessians.sum(axis=0) + reg_lambda)).sum(axis=1)
        errors = implied_gains - stored_gains * (implied_gains.sum() / stored_gains.sum())
        return bool((np.abs(errors) <= _GAIN_TOLERANCE * child_scores).all())

    def to_trees(self, schema: Schema, weights: np.ndarray, reg_lambda: float, order: np.ndarray) -> Trees:
        """Return the trees whose indexes are in `order`. `weights` are DART's, one for each tree."""
        # The nodes that XGBoost has pruned stay in its arrays.
        is_reached, first_children = self._number == 0, (self._starts[self._tree] + self._left)[self._is_split]
        is_reached[first_children] = is_reached[first_children + 1] = True
        is_leaf, missing_left = is_reached & ~self._is_split, self._is_split & (self._field("default_left", "i") != 0)
        fields = {
            "left": self._left,
            "feature": self.feature,
            "threshold": host_keys(widened(np.where(self.is_numeric, self.condition, 0))) * self.is_numeric[:, None],
            "missing_left": missing_left,
            "value": np.where(is_leaf[:, None], self._values(), 0) * weights[self._tree, None],
            "gain": np.where(self._is_split, self._field("loss_changes", "f", is_optional=self.width > 1), 0),
            "cover": np.where(is_leaf, self._field("sum_hessian", "f", is_optional=self.width > 1), 0),
        }
        trees = blank_trees(len(self._trees), max(self._sizes, default=1), 0, self.width, np.float32)
        for name, values in fields.items():
            getattr(trees, name)[self._tree, self._number] = values
        penalty = reg_lambda * self.width if self._has_newton_leaves(fields, reg_lambda) else _UNKNOWN_REG_LAMBDA
        trees = trees._replace(weight=weights, reg_lambda=np.full_like(weights, penalty))
        categories = self._arrange_bitsets(self._make_bitsets(schema, missing_left), order)
        return Trees(*(field[order] for field in trees))._replace(categories=categories)
