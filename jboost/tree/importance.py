"""How much trees rely on each feature."""

import numpy as np

from jboost.tree.arrays import Trees

KINDS = ("gain", "total_gain", "cover", "total_cover", "count")


def node_covers(trees: Trees) -> np.ndarray:
    """Those of inner nodes too. Children follow their parents, so one backward pass finds them."""
    left, cover = np.asarray(trees.left), np.array(trees.cover, np.float64)
    for node in np.flatnonzero(left.any(axis=0))[::-1]:
        split = np.flatnonzero(left[:, node])
        cover[split, node] = cover[split, left[split, node]] + cover[split, left[split, node] + 1]
    return cover


def feature_importance(trees: Trees, n_features: int, kind: str) -> np.ndarray:
    if kind not in KINDS:
        raise ValueError(f"kind is {kind!r}. Pass one of {', '.join(map(repr, KINDS))}.")
    is_split = np.asarray(trees.left) > 0
    features = np.asarray(trees.feature)[is_split]
    counts = np.bincount(features, minlength=n_features)
    if kind == "count":
        return counts
    totals = np.bincount(features, (np.asarray(trees.gain) if "gain" in kind else node_covers(trees))[is_split], n_features)
    return totals if kind.startswith("total") else totals / np.maximum(counts, 1)
