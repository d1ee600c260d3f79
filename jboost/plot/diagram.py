"""One tree as boxes and lines. It grows to the right, so that names have room and each leaf has a line of its own."""

import textwrap
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from jboost.model.description import Node, condition, feature_labels, tree_title, walk
from jboost.model.model import Model
from jboost.plot.canvas import axes_for, literal, short_names

# Lengths are in points, at the full size of the font.
_FONT, _ROW, _STUB, _BRANCH = 9, 23, 12, 30
_LETTERS_IN_LINE, _LETTERS_FOR_LEVELS, _OUTPUTS_SHOWN = 36, 32, 4
_MARGINS = 0.2, 0.5  # inches, across and down
_MOST_INCHES = 100


class _Box(NamedTuple):
    text: str
    style: dict[str, object]


def _rounded(number: float) -> str:
    """Large thresholds keep their whole part, which may be a date or a code."""
    return f"{number:.2f}".rstrip("0").rstrip(".") if 100 <= abs(number) < 1e16 else f"{number:.4g}"


def _with_short_names(model: Model, nodes: list[Node]) -> list[Node]:
    labels = feature_labels(model)
    features, levels = dict(zip(labels, short_names(labels, _LETTERS_IN_LINE), strict=True)), model.blueprint.schema.levels
    categories = {
        name: dict(zip(own, short_names(own, 20), strict=True)) for name, own in zip(labels, levels, strict=True) if own
    }
    return [
        node._replace(
            feature=features[node.feature],
            categories=node.categories and [categories[node.feature][level] for level in node.categories],
        )
        for node in nodes
    ]


def _first_levels(names: list[str]) -> str:
    count = max(int(np.count_nonzero(np.cumsum([len(name) + 2 for name in names]) <= _LETTERS_FOR_LEVELS)), 1)
    return ", ".join(names[:count]) + (f", +{len(names) - count}\0more" if count < len(names) else "")


def _leaf_values(value: np.ndarray) -> str:
    if len(value) <= _OUTPUTS_SHOWN:
        return ", ".join(f"{own:+.3g}" for own in value)
    largest = np.argsort(-np.abs(value))[: _OUTPUTS_SHOWN - 1]
    return ", ".join(f"[{output}] {value[output]:+.2g}" for output in largest) + ", …"


def _subtree(nodes: list[Node], root: int) -> list[Node]:
    """With depths that count from its root. `walk` lists a node's descendants right after it."""
    first = next((place for place, node in enumerate(nodes) if node.position == root), None)
    if first is None:
        raise ValueError(f"This tree has no node {root!r}. Pass a number from the plot, or from model.to_text(tree).")
    depth = nodes[first].depth
    stop = next((place for place in range(first + 1, len(nodes)) if nodes[place].depth <= depth), len(nodes))
    return [node._replace(depth=node.depth - depth) for node in nodes[first:stop]]


def _boxes(nodes: list[Node], max_depth: int, whole_cover: float) -> dict[int, _Box]:
    """For the nodes down to `max_depth`, where one box stands for all that lies below."""
    n_leaves: dict[int, int] = {}
    for node in reversed(nodes):
        n_leaves[node.position] = n_leaves[node.left] + n_leaves[node.left + 1] if node.left else 1
    largest, boxes = max(np.abs(node.value).max() for node in nodes if not node.left) or 1, {}
    for node in (node for node in nodes if node.depth <= max_depth):
        share = node.cover / whole_cover if whole_cover > 0 else np.nan
        cover = "" if np.isnan(share) else "  (<0.1%)" if share < 0.001 else f"  ({share:.1%})"
        if not node.left:
            tint = 0.5 + 0.3 * float(node.value[0] / largest) * (len(node.value) == 1)
            box = _Box(_leaf_values(node.value) + cover, {"facecolor": matplotlib.colormaps["RdBu_r"](tint)})
        elif node.depth == max_depth:
            box = _Box(f"node {node.position}: {n_leaves[node.position]:,} leaves{cover}", {"linestyle": "--"})
        else:
            text = condition(node, number=_rounded, rounds_times=True, listed=_first_levels)
            # A null stands for a space at which no line may break.
            lines = textwrap.wrap(
                text.replace(" < ", " <\0").replace("or missing", "or\0missing"), max(_LETTERS_IN_LINE, len(text) // 2 + 8)
            )
            box = _Box("\n".join(lines).replace("\0", " "), {})
        boxes[node.position] = box
    return boxes


def _rows(nodes: list[Node], max_depth: int) -> dict[int, float]:
    """Each end of the drawing has a row, and a split lies midway between its children."""
    ends = [node for node in nodes if not node.left or node.depth == max_depth]
    rows = {node.position: float(row) for row, node in enumerate(ends)}
    for node in reversed(nodes):
        if node.position not in rows:
            rows[node.position] = (rows[node.left] + rows[node.left + 1]) / 2
    return rows


def _width(text: str) -> float:
    font = FontProperties(size=_FONT)
    return 1.1 * max(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n"))


def tree(model: Model, tree: int = 0, *, max_depth: int = 4, node: int = 0, ax: Axes | None = None) -> Axes:
    """One tree, with its features and categories by name. A leaf shows what it adds to the raw score, and its share of the cover.

    Args:
        tree: The tree's position in the model.
        max_depth: The most splits drawn on a path; 0 is no limit. A dashed box stands for what lies below.
        node: The node to start from, such as that of a dashed box.
        ax: The text shrinks to fit these axes. Without them, the figure grows to fit the text.
    """
    if max_depth < 0:
        raise ValueError(f"max_depth is {max_depth}. Pass a count from 1, or 0 for no limit.")
    whole = list(walk(model, tree))
    max_depth, nodes = max_depth or len(whole), _with_short_names(model, _subtree(whole, node))
    boxes = _boxes(nodes, max_depth, whole[0].cover)
    nodes = [own for own in nodes if own.position in boxes]
    rows, starts = _rows(nodes, max_depth), {node: float(_STUB)}
    forks: dict[int, float] = {}  # where the branches part, by depth
    for depth in range(max(own.depth for own in nodes) + 1):
        if splits := [own for own in nodes if own.depth == depth < max_depth and own.left]:
            forks[depth] = max(starts[own.position] + _width(boxes[own.position].text) for own in splits) + _STUB
            starts |= {own.left + side: forks[depth] + _BRANCH for own in splits for side in (0, 1)}
    width = max(starts[position] + _width(box.text) for position, box in boxes.items()) + _STUB
    height = (max(rows.values()) + 1.5) * _ROW

    shrink = min(1, 72 * _MOST_INCHES / max(width, height))
    is_own, ax = ax is None, axes_for(ax, max(shrink * width / 72, 3) + _MARGINS[0], shrink * height / 72 + _MARGINS[1])
    room = np.asarray(ax.bbox.size) * 72 / ax.figure.dpi
    size = _FONT * (shrink if is_own else min(1, room[0] / width, room[1] / height))
    branches = []
    for own in nodes:
        x, y = starts[own.position], rows[own.position]
        style = {"boxstyle": "round,pad=0.35", "facecolor": "white", "edgecolor": "0.45", "linewidth": 0.7 * size / _FONT}
        text, own_style = boxes[own.position]
        ax.text(x, y, literal(text), size=size, color="black", va="center", bbox=style | own_style, in_layout=False)
        for child, answer in ((own.left, "yes"), (own.left + 1, "no")) if own.left and own.depth < max_depth else ():
            fork = forks[own.depth]
            branches.append([(x, y), (fork, y), (fork, rows[child]), (starts[child], rows[child])])
            ax.text(fork + 4, rows[child] - 0.04, answer, size=0.8 * size, color="0.45", va="bottom", in_layout=False)
    ax.add_collection(LineCollection(branches, colors="0.6", linewidths=0.9 * size / _FONT))
    ax.set(xlim=(0, width), ylim=(height / _ROW - 0.75, -0.75))
    ax.set_title(tree_title(model, tree) + (f", from node {node}" if node else ""), loc="left", size="medium")
    ax.set_axis_off()
    return ax
