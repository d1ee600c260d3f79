"""Reference kernels that send rows to bins and to nodes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost.kernels.keys import MISSING, SIGN, is_below
from jboost.kernels.layout import BinRules, BinStore, KeyRules, Keys, Ranges, Scores, SparseKeys, as_strips
from jboost.kernels.xla.stream import Chunk, first_reaching, fold_chunks
from jboost.kernels.xla.style import REFERENCE, Style


def bin_keys(
    keys: Array, cuts: Array, missing_codes: Array, is_categorical: Array, digits: Array, *, n_columns: int, by_feature: int
) -> tuple[Array, Array]:
    keys = keys.swapaxes(0, by_feature)
    n_rows, n_features, _ = keys.shape
    feature = jnp.arange(n_features, dtype=jnp.int32)[None]
    codes = jnp.zeros((n_rows, n_features), jnp.int32)
    for bit in reversed(range(cuts.shape[1].bit_length() - 1)):
        codes += jnp.where(is_below(keys, cuts[feature, codes + (1 << bit) - 1]), 0, 1 << bit)
    codes = jnp.where(is_categorical[None], (keys[..., -1] ^ SIGN).astype(jnp.int32), codes)
    codes = jnp.where(keys[..., -1] == MISSING, missing_codes[None], codes.astype(missing_codes.dtype))
    if n_columns == n_features:
        return codes.T, as_strips(codes)
    return codes.T, as_strips(jax.ops.segment_sum(codes.T * digits[:, 1:].astype(codes.dtype), digits[:, 0], n_columns).T)


def _has_category(categories: Array, set_index: Array, code: Array) -> Array:
    word = categories.at[set_index, code >> 5].get(mode="clip")
    return (word >> (code & 31).astype(jnp.uint32)) & 1 == 1


def _find_entry(entries: Array, row_starts: Array, rows: Array, lowest: Array, limit: Array, longest: int) -> tuple[Array, Array]:
    """Where each row lists an entry from `lowest` to below `limit`, and whether it does."""
    place = first_reaching(
        lambda place: entries.at[place].get(mode="clip") >= lowest, row_starts[rows], row_starts[rows + 1], longest
    )
    return place, (place < row_starts[rows + 1]) & (entries.at[place].get(mode="clip") < limit)


def read_codes(store: BinStore, feature: Array, rows: Array) -> Array:
    if store.sparse is None:
        return store.columns[feature, rows].astype(jnp.int32)
    (cells, row_starts, absent_codes, *_), offsets = store.sparse, store.layout.offsets
    place, is_listed = _find_entry(cells, row_starts, rows, offsets[feature], offsets[feature + 1], len(absent_codes))
    return jnp.where(is_listed, cells[place] - offsets[feature], absent_codes[feature])


def read_keys(keys: Keys, rows: Array, feature: Array) -> Array:
    if not isinstance(keys, SparseKeys):
        return keys[rows, feature]
    place, is_listed = _find_entry(keys.features, keys.row_starts, rows, feature, feature + 1, keys.n_features)
    return keys.keys[jnp.where(is_listed, place, -1)]


def code_goes_left(store: BinStore, rules: BinRules, node: Array, rows: Array) -> Array:
    feature = rules.feature[node]
    code = read_codes(store, feature, rows)
    missing_code = jnp.where(rules.missing_left, store.layout.n_values[rules.feature], -1)
    goes_left = (code < rules.bin[node]) | (code == missing_code[node])
    if rules.categories.shape[-1]:
        goes_left = jnp.where(store.layout.is_categorical[feature], _has_category(rules.categories, node, code), goes_left)
    return goes_left


def partition(order: Array, ranges: Ranges, store: BinStore, rules: BinRules, *, style: Style = REFERENCE) -> tuple[Array, Array]:
    n_rows, size = len(order), style.chunk_rows(len(order))

    def sort_out(chunk: Chunk, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Left rows fill a range from its start, and right rows from its end."""
        staged, n_left = carry
        rows = order[chunk.position]
        goes_left = code_goes_left(store, rules, chunk.node, rows) & chunk.valid
        so_far = jnp.cumsum(goes_left, dtype=jnp.int32)
        by_end = jnp.where(chunk.ends > 0, so_far[chunk.ends - 1], 0)
        in_earlier_nodes = jnp.pad(by_end[:-1], (1, 0))
        rank, added = so_far + (n_left - in_earlier_nodes)[chunk.node], by_end - in_earlier_nodes
        mirrored = (ranges.start + ranges.stop - 1)[chunk.node] - chunk.position
        target = jnp.where(goes_left, ranges.start[chunk.node] + rank - 1, mirrored + rank)
        return staged.at[jnp.where(chunk.valid, target, n_rows)].set(rows, mode="drop"), n_left + added

    staged, n_left = fold_chunks(sort_out, ranges, size, (jnp.zeros_like(order), jnp.zeros_like(ranges.start)))
    middle = ranges.start + n_left

    def copy_back(chunk: Chunk, order: Array) -> Array:
        mirrored = (middle + ranges.stop - 1)[chunk.node] - chunk.position
        source = jnp.where(chunk.position < middle[chunk.node], chunk.position, mirrored)
        return order.at[jnp.where(chunk.valid, chunk.position, n_rows)].set(staged[source], mode="drop")

    return fold_chunks(copy_back, ranges, size, order), middle


def _walk(left: Array, goes_left: Callable[[Array], Array], n_rows: int) -> Array:
    def descend(node: Array) -> Array:
        return jnp.where(left[node] > 0, left[node] + (~goes_left(node)).astype(jnp.int32), node)

    return lax.while_loop(lambda node: (left[node] > 0).any(), descend, jnp.zeros(n_rows, jnp.int32))


def label_rows(
    order: Array, ranges: Ranges, is_tip: Array, left: Array, store: BinStore, rules: BinRules, n_rows: Array
) -> Array:
    rows = jnp.arange(len(order), dtype=jnp.int32)
    leaves = _walk(left, lambda node: code_goes_left(store, rules, node, rows), len(rows))
    return jnp.where(rows < n_rows, leaves, 0)


def key_goes_left(key: Array, tree: KeyRules, node: Array) -> Array:
    missing, by_value = key[..., -1] == MISSING, is_below(key, tree.threshold[node])
    if n_bits := 32 * tree.categories.shape[-1]:
        code, categorical = key[..., -1] ^ SIGN, tree.is_categorical[node]
        missing |= categorical & (code >= n_bits)
        by_value = jnp.where(
            categorical,
            _has_category(tree.categories, tree.threshold[node, 0].astype(jnp.int32), code.astype(jnp.int32)),
            by_value,
        )
    return jnp.where(missing, tree.missing_left[node], by_value)


def _leaves_of_tree(keys: Keys, rules: KeyRules, tree_index: Array) -> Array:
    tree = rules.map_nodes(lambda field: field[tree_index])
    rows = jnp.arange(len(keys), dtype=jnp.int32)
    return _walk(tree.left, lambda node: key_goes_left(read_keys(keys, rows, tree.feature[node]), tree, node), len(keys))


def find_leaves(keys: Keys, rules: KeyRules) -> Array:
    return lax.map(lambda tree: _leaves_of_tree(keys, rules, tree), jnp.arange(len(rules.left), dtype=jnp.int32)).T


def add_leaf_values(scores: Scores, keys: Keys, rules: KeyRules, values: Array, n_trees: Array, head_start: object) -> Scores:
    (n_rows, n_outputs), width = scores.shape, values.shape[-1]

    def add_tree(tree: Array, scores: Scores) -> Scores:
        leaves = _leaves_of_tree(keys, rules, tree)
        corner = (jnp.int32(0), tree % (n_outputs // width) * width)
        added = lax.dynamic_slice(scores, corner, (n_rows, width)) + values[tree][leaves]
        return lax.dynamic_update_slice(scores, added, corner)

    return lax.fori_loop(jnp.int32(0), n_trees, add_tree, scores)
