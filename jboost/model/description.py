"""A model for people to read: as a table, as indented rules, and as a notebook's summary."""

import html
import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jboost.data.columns import Level
from jboost.data.schema import Schema
from jboost.data.thresholds import find_rounding_boundary
from jboost.data.value_types import TEMPORAL_DTYPES, ValueType, format_microseconds
from jboost.kernels.keys import host_values
from jboost.support import is_traced
from jboost.tree.arrays import Trees, has_category
from jboost.tree.category_sets import CategorySets
from jboost.tree.importance import node_covers

if TYPE_CHECKING:
    from jboost.model.model import Model

_FEATURES_IN_SUMMARY = 5


class Node(NamedTuple):
    """A node of one tree. Rows that meet a split's condition go to `left`, and the others to the next index."""

    position: int
    depth: int
    left: int  # 0 in a leaf
    feature: str
    threshold: float
    categories: list[Level] | None
    missing_left: bool
    gain: float
    cover: float
    value: np.ndarray
    value_type: ValueType | None  # of the feature


def feature_labels(model: "Model") -> list[str]:
    return list(model.feature_names or (f"x[{feature}]" for feature in range(model.n_features)))


def shortened(text: str, width: int) -> str:
    """The middle goes, since long names often differ only at one end."""
    return text if len(text) <= width else f"{text[: width // 2]}…{text[len(text) - (width - 1) // 2 :]}"


def _is_linear(model: "Model") -> bool:
    return model.trees.linear.shape[1] > 0


def _host_trees(model: "Model", chosen: slice) -> Trees:
    if _is_linear(model):
        raise ValueError("A model from booster='gblinear' has no trees. Read model.coefficients.")
    # The sparse category sets of all trees are decoded node by node, since their dense form can be very large.
    keeps_sparse = chosen == slice(None)
    return jax.tree.map(
        lambda field: field if keeps_sparse and isinstance(field, CategorySets) else np.asarray(field[chosen]), model.trees
    )


def _left_categories(trees: Trees, schema: Schema, tree: int, node: int) -> list[Level] | None:
    levels = schema.levels[trees.feature[tree, node]]
    if levels is None or not trees.left[tree, node]:
        return None
    return [levels[code] for code in np.flatnonzero(has_category(trees.categories[tree, node], len(levels)))]


def _depths(left: np.ndarray) -> np.ndarray:
    """-1 where no row can arrive."""
    depth = np.full(left.shape, -1)
    depth[:, 0] = 0
    for node in np.flatnonzero(left.any(axis=0)):
        split = np.flatnonzero((left[:, node] > 0) & (depth[:, node] >= 0))
        depth[split, left[split, node]] = depth[split, left[split, node] + 1] = depth[split, node] + 1
    return depth


def _outputs_of(model: "Model", trees: Any) -> Any:
    """The output that each tree adds to; or None if every tree adds to all."""
    return None if model.leaves.shape[2] == model.n_outputs else trees % model.n_outputs


def tree_title(model: "Model", tree: int) -> str:
    output = _outputs_of(model, tree)
    return f"tree {tree % model.n_trees}" + ("" if output is None else f", output {output}")


def walk(model: "Model", tree: int) -> Iterator[Node]:
    """A tree's nodes, each before those on its left, and those before the ones on its right."""
    if not isinstance(tree, int | np.integer) or not -model.n_trees <= tree < model.n_trees:
        raise ValueError(f"tree is {tree!r}, but the model has {model.n_trees:,} trees. Pass the position of one, from 0.")
    trees, labels = _host_trees(model, slice(tree, tree + 1 or None)), feature_labels(model)
    thresholds, covers, waiting = host_values(trees.threshold[0]), node_covers(trees)[0], [(0, 0)]
    while waiting:
        node, depth = waiting.pop()
        left = int(trees.left[0, node])
        yield Node(
            position=node,
            depth=depth,
            left=left,
            feature=labels[trees.feature[0, node]],
            threshold=float(thresholds[node]),
            categories=_left_categories(trees, model.blueprint.schema, 0, node),
            missing_left=bool(trees.missing_left[0, node]),
            gain=float(trees.gain[0, node]),
            cover=float(covers[node]),
            value=trees.value[0, node],
            value_type=model.blueprint.schema.get_type(trees.feature[0, node]),
        )
        waiting += [(left + 1, depth + 1), (left, depth + 1)] if left else []


def _exact(number: float) -> str:
    """The fewest digits that name it; as a float32 if it is one, or if it is the least float64 that rounds to one."""
    if number.is_integer() and abs(number) < 1e16:
        return str(int(number))
    with np.errstate(over="ignore"):
        narrow = np.float32(number)
    is_boundary = abs(number) < 2**24 and find_rounding_boundary(narrow) == number
    return str(narrow).removesuffix(".0") if is_boundary or float(narrow) == number else repr(number)


def condition(
    node: Node, *, number: Any = _exact, rounds_times: bool = False, listed: Any = lambda levels: ", ".join(map(repr, levels))
) -> str:
    """What sends a row left. `number` writes a threshold, and `listed` writes categories.

    `rounds_times` writes a temporal threshold in seconds rather than microseconds.
    """
    name = node.feature if node.feature.isprintable() else repr(node.feature)
    if node.categories == [] or (node.categories is None and node.threshold == -np.inf):
        return f"{name} is missing" if node.missing_left else f"{name} < -inf"
    if node.categories is not None:
        test = f"in {{{listed(node.categories)}}}"
    elif node.value_type is not None and node.value_type in TEMPORAL_DTYPES and abs(node.threshold) < 2**62:
        # Rounding up keeps `value < threshold` as it is for values in that unit.
        unit = 1_000_000 if rounds_times and abs(node.threshold) > 60_000_000 else 1
        test = f"< {format_microseconds(math.ceil(node.threshold / unit) * unit, node.value_type)}"
    else:
        test = "is not missing" if np.isnan(node.threshold) else f"< {number(node.threshold)}"
    return f"{name} {test}" + (" or missing" if node.missing_left else "")


def _rules(model: "Model", tree: int) -> str:
    lines, right_children = [], set[int]()
    for node in walk(model, tree):
        indent = "  " * (node.depth + 1)
        if node.position in right_children:
            lines.append(f"{indent[2:]}else:")
        if node.left:
            right_children.add(node.left + 1)
            lines.append(f"{indent}if {condition(node)}:  # node {node.position}, gain {node.gain:.6g}, cover {node.cover:.6g}")
        else:
            values = ", ".join(f"{value:+.6g}" for value in node.value)
            lines.append(f"{indent}{values}  # node {node.position}, cover {node.cover:.6g}")
    return "\n".join([tree_title(model, tree), *lines])


def to_text(model: "Model", tree: int | None) -> str:
    if tree is not None:
        return _rules(model, tree)
    start = ", ".join(f"{value:.6g}" for value in np.asarray(model.start))
    heading = f"{model.n_trees:,} trees with {model.n_nodes:,} nodes, which add to a raw score of {start}"
    return "\n\n".join([heading, *(_rules(model, each) for each in range(model.n_trees))])


def to_table(model: "Model") -> dict[str, np.ndarray]:
    trees, schema = _host_trees(model, slice(None)), model.blueprint.schema
    depth = _depths(trees.left)
    tree, node = used = np.nonzero(depth >= 0)
    left, is_split = trees.left[used], trees.left[used] > 0
    feature = np.where(is_split, trees.feature[used], -1)
    is_categorical = is_split & schema.is_categorical[feature]
    # JSON and empty strings, since the frame libraries disagree on lists and on None.
    categories = np.full(len(node), "", object)
    for line in np.flatnonzero(is_categorical):
        categories[line] = json.dumps(_left_categories(trees, schema, tree[line], node[line]), ensure_ascii=False)
    values, outputs = np.where(is_split[:, None], np.nan, trees.value[used]).T, _outputs_of(model, tree)
    return {
        "tree": tree,
        **({} if outputs is None else {"output": outputs}),
        "node": node,
        "depth": depth[used],
        "feature": feature,
        "feature_name": np.array([*feature_labels(model), ""], object)[feature],
        "threshold": np.where(is_split & ~is_categorical, host_values(trees.threshold[used]), np.nan),
        "categories": categories,
        "left": np.where(is_split, left, -1),
        "right": np.where(is_split, left + 1, -1),
        "missing": np.where(is_split, left + ~trees.missing_left[used], -1),
        "gain": np.where(is_split, trees.gain[used], np.nan),
        "cover": node_covers(trees)[used],
        **{"value" if len(values) == 1 else f"value_{output}": own for output, own in enumerate(values)},
    }


def _facts(model: "Model") -> Iterator[tuple[str, str]]:
    size, link = f"{model.n_estimators:,} rounds", model.blueprint.link
    if _is_linear(model):
        yield "Size", f"{size} of a linear model"
    else:
        depth = _depths(np.asarray(model.trees.left)).max(initial=0)
        yield "Size", f"{size}, {model.n_trees:,} trees, {model.n_nodes:,} nodes, depth {depth}"
    n_categorical = int(model.blueprint.schema.is_categorical.sum())
    yield "Features", f"{model.n_features:,}" + (f" ({n_categorical:,} categorical)" if n_categorical else "")
    link_name = "not loaded" if link is None else link.name or getattr(link.function, "__name__", "a function")
    yield "Outputs", f"{model.n_outputs:,}, link {link_name}" + (", with an offset" if model.blueprint.needs_offset else "")
    for name, figures in model.history.items():
        if last := [f"{figure} {values[-1]:.5g}" for figure, values in figures.items() if len(values)]:
            yield str(name), ", ".join(last)
    gains, labels = model.feature_importance("total_gain"), feature_labels(model)
    if top := [feature for feature in np.argsort(-gains, kind="stable")[:_FEATURES_IN_SUMMARY] if gains[feature] > 0]:
        yield (
            "Share of gain",
            ", ".join(f"{shortened(labels[feature], 40)} {gains[feature] / gains.sum():.0%}" for feature in top),
        )


def to_html(model: "Model") -> str:
    if is_traced(model) or np.ndim(model.start) != 1:
        return "<pre>jboost.Model, traced or batched</pre>"
    # Dollar signs sit in elements of their own, or a notebook would set the text between two as a formula.
    cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = "".join(
        f"<tr>{cell('th', html.escape(name))}{cell('td', html.escape(fact))}</tr>".replace("$", "<span>$</span>")
        for name, fact in _facts(model)
    )
    return f'<table><caption style="caption-side: top; text-align: left"><b>jboost.Model</b></caption>{rows}</table>'
