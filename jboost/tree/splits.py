"""The best split of each node in a batch, from its histogram."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jboost import kernels
from jboost.kernels.backend import active_backend
from jboost.kernels.cells import CellLayout
from jboost.kernels.layout import BinRules, LevelChoice, Pool, Ranking, ScanSums, wide_to_float
from jboost.support import ceil_div
from jboost.transforms import choose_cheaply
from jboost.tree.constraints import Constraints
from jboost.tree.gain import Bounds, Scorer
from jboost.tree.passes import where_nodes


class Splits(NamedTuple):
    gain: Float32[Array, " nodes"]  # 0 where a node has no split
    rules: BinRules
    sums: Float32[Array, "nodes 2 channels"]  # of the left child and of the right


class CategoryLimits(NamedTuple):
    max_cat_to_onehot: int
    max_cat_threshold: int


class Search(NamedTuple):
    """A batch of nodes whose histograms are ready."""

    scorer: Scorer
    layout: CellLayout
    pool: Pool
    slots: Int32[Array, " nodes"]
    sums: ScanSums
    ranking: Ranking | None  # by which kernels may drop all but the best candidates
    constraints: Constraints
    allowed: Bool[Array, "_ features"] | None
    bounds: Bounds | None
    is_shared: bool  # whether all nodes take the split that is best for them together

    @property
    def totals(self) -> Float32[Array, "nodes channels"]:
        return wide_to_float(self.sums.totals)

    def pooled(self, values: Array) -> Array:
        """What decides each node's split: its own values, or the sum of all nodes'."""
        if not self.is_shared:
            return values
        return jnp.broadcast_to(where_nodes(self.slots >= 0, values, 0).sum(axis=0, keepdims=True), values.shape)


def _first_largest(gains: Float32[Array, "nodes _"]) -> Int32[Array, " nodes"]:
    """Two vectorised passes beat one `argmax` on a CPU."""
    places = jnp.arange(gains.shape[1], dtype=jnp.float32)[None]
    return jnp.where(gains == gains.max(axis=1, keepdims=True), places, gains.shape[1] - 1).min(axis=1).astype(jnp.int32)


def _find_first_maximum(gains: Float32[Array, "nodes tiles tile"]) -> tuple[Float32[Array, " nodes"], Int32[Array, " nodes"]]:
    """Return each node's largest gain and its first flat index. No gain is negative or NaN."""

    def keep_better(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        is_first = (first[0] > second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))
        return jnp.where(is_first, first[0], second[0]), jnp.where(is_first, first[1], second[1])

    indices = lax.broadcasted_iota(jnp.int32, gains.shape, 1) * gains.shape[2] + lax.broadcasted_iota(jnp.int32, gains.shape, 2)
    return lax.reduce((gains, indices), (jnp.float32(-1), jnp.int32(0)), keep_better, (1, 2))


def _best_candidate(
    search: Search,
    sides: Float32[Array, "nodes 2 channels tiles tile"],
    features: Array,
    signs: Array | None,
    candidates: Array | None,
    costs: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Gain, tile, place in the tile and sums of each node's best candidate. The first wins a tie.

    `features` and `signs` are those of each tile. A sign says whether the second side must be the higher one.
    """
    scorer, nodes = search.scorer, jnp.arange(len(sides), dtype=jnp.int32)
    signs = None if signs is None else signs.T[None, :, :, None]

    def score(is_plain: bool) -> Array:
        gains = scorer.gains(sides, search.totals, search.bounds, signs, is_plain=is_plain)
        gains = gains if costs is None else jnp.maximum(gains - costs, 0)
        return gains if candidates is None else jnp.where(candidates[None], gains, 0)

    gains = score(False) if search.bounds else choose_cheaply(scorer.is_plain, lambda: score(True), lambda: score(False))
    deciding = search.pooled(gains)
    if active_backend().is_accelerator:  # one reduction is one launch
        deciding = deciding if search.allowed is None else jnp.where(search.allowed[:, features, None], deciding, 0)
        best_gain, index = _find_first_maximum(deciding)
        tile, place = jnp.divmod(index, gains.shape[2])
        gain = jnp.where(best_gain > 0, gains[nodes, tile, place], 0) if search.is_shared else best_gain
        return gain, tile, place, sides[nodes, :, :, tile, place]
    by_tile = deciding.max(axis=-1)
    by_tile = by_tile if search.allowed is None else jnp.where(search.allowed[:, features], by_tile, 0)
    tile = _first_largest(by_tile)
    place = _first_largest(deciding[nodes, tile])
    return jnp.where(by_tile[nodes, tile] > 0, gains[nodes, tile, place], 0), tile, place, sides[nodes, :, :, tile, place]


def _numeric_splits(search: Search) -> Splits:
    layout, signs = search.layout, search.constraints.signs
    features, downwards, first_steps = layout.tile_places()
    signs = None if signs is None else signs[features] * (1 - 2 * downwards[:, None]).astype(signs.dtype)
    gain, tile, place, sides = _best_candidate(search, search.sums.sides, features, signs, search.constraints.candidates)
    place = place if search.sums.places is None else search.sums.places[jnp.arange(len(tile)), tile]
    # The missing values are with the rest, so they go left when a run sums the right side.
    feature, missing_left, n_summed = features[tile], downwards[tile] == 1, first_steps[tile] + place + 1
    bin_ = jnp.where(missing_left, layout.n_values[feature] - n_summed, n_summed)
    rules = BinRules(feature, bin_, missing_left, jnp.zeros((len(gain), layout.category_words), jnp.uint32))
    return Splits(gain, rules, jnp.where(missing_left[:, None, None], sides[:, ::-1], sides))


def _level_keys(
    scorer: Scorer, levels: Float32[Array, "nodes channels levels"], layout: CellLayout
) -> Float32[Array, "nodes levels"]:
    """The leaf weight of each level; for several outputs, in the one on which a feature's levels differ most."""
    weights = scorer.weights(levels)
    if weights.shape[1] == 1:
        return weights[:, 0]
    keys = []
    for own, sums in zip(layout.level_groups(weights), layout.level_groups(levels), strict=True):
        spread = (own * sums[:, : own.shape[1]]).sum(axis=-1) * scorer.gain_factors[None, :, None]
        keys.append(jnp.take_along_axis(own, lax.argmin(spread, 1, jnp.int32)[:, None, :, None], axis=1).reshape(len(own), -1))
    return jnp.concatenate(keys, axis=1)


def _as_bits(members: Int32[Array, "nodes picks"], n_words: int) -> UInt32[Array, "nodes words"]:
    """-1 is no member."""
    in_word = (members >> 5)[:, None] == jnp.arange(n_words, dtype=jnp.int32)[None, :, None]
    return jnp.where(in_word, (jnp.uint32(1) << (members & 31).astype(jnp.uint32))[:, None], 0).sum(axis=-1, dtype=jnp.uint32)


def _bits_from(first: Int32[Array, " nodes"], n_words: int) -> UInt32[Array, "nodes words"]:
    below = jnp.clip(first[:, None] - 32 * jnp.arange(n_words, dtype=jnp.int32)[None], 0, 32).astype(jnp.uint32)
    return jnp.where(below == 32, 0, ~jnp.uint32(0) << below)


def _costs_of_sets(search: Search, cumulative: Array, n_picks: int) -> Float32[Array, "nodes group picks"]:
    """The more sets of a size there are to choose from, the more the best one gains by chance."""
    layout, is_present = search.layout, search.scorer.cover(search.sums.levels) > 0
    counts = jnp.concatenate([own.sum(axis=-1, dtype=jnp.float32) for own in layout.level_groups(is_present)], axis=1)
    counts = counts[:, jnp.argsort(jnp.concatenate(layout.group_features)), None]
    size, counts = (
        jnp.where(cumulative[:, None], jnp.arange(1, n_picks + 1, dtype=jnp.float32)[None], 1)[None],
        jnp.maximum(counts, 1),
    )
    log_size, log_counts = lax.optimization_barrier((jnp.log(size), jnp.log(counts)))
    # About the log of the binomial coefficient.
    return search.scorer.cost_of_choice * jnp.where(
        size < counts, size * (log_counts - log_size + 1 - size / (2 * counts)), counts / 2
    )


def _categorical_splits(search: Search, limits: CategoryLimits) -> Splits:
    """With few levels, each one against the rest. With more, the ends of their order by leaf weight."""
    layout, (n_nodes, channels, _) = search.layout, search.sums.levels.shape
    n_picks = min(8 * ceil_div(max(*limits), 8), max(layout.group_levels))
    features, n_values = layout.categorical, layout.n_values[layout.categorical]
    cumulative = n_values >= limits.max_cat_to_onehot
    n_allowed = jnp.where(cumulative, jnp.minimum(n_values, limits.max_cat_threshold) - 1, n_values)
    costs = choose_cheaply(
        search.scorer.cost_of_choice > 0,
        lambda: _costs_of_sets(search, cumulative, n_picks),
        lambda: jnp.zeros((n_nodes, len(features), n_picks), jnp.float32),
    )
    keys = _level_keys(search.scorer, search.pooled(search.sums.levels), layout)
    choice = LevelChoice(keys, features, n_allowed, cumulative, costs)
    picks, sides, places = kernels.pick_levels(search.pool, search.slots, search.sums.totals, layout, choice, search.ranking)
    costs = jnp.repeat(costs, 2, axis=1) if places is None else jnp.take_along_axis(costs, places, axis=2, mode="clip")
    by_list = n_nodes, 2 * len(features), -1
    picks, sides = picks.reshape(by_list), sides.reshape(n_nodes, 2, channels, *by_list[1:])
    gain, tile, place, sides = _best_candidate(search, sides, jnp.repeat(features, 2), None, None, costs.reshape(by_list))
    place = place if places is None else places.reshape(n_nodes, -1)[jnp.arange(n_nodes), tile]
    member, is_cumulative, rank = tile >> 1, cumulative[tile >> 1], jnp.arange(n_picks, dtype=jnp.int32)[None]
    is_chosen = jnp.where(is_cumulative[:, None], rank <= place[:, None], rank == place[:, None])
    chosen = jnp.where(is_chosen, picks[jnp.arange(n_nodes), tile], -1)
    missing_left = ~is_cumulative & (tile & 1 == 1)
    return Splits(
        gain, BinRules(features[member], jnp.ones_like(tile), missing_left, _as_bits(chosen, layout.category_words)), sides
    )


def best_splits(search: Search, n_rows: Int32[Array, " nodes"], limits: CategoryLimits) -> Splits:
    scorer, layout, best = search.scorer, search.layout, _numeric_splits(search)
    if layout.group_levels:
        other = _categorical_splits(search, limits)
        margin = search.pooled(other.gain) - search.pooled(best.gain)
        best = where_nodes((margin > 0) | ((margin == 0) & (other.rules.feature < best.rules.feature)), other, best)

    # A node that saw no missing values sends them after the heavier child.
    feature, covers = best.rules.feature, [scorer.cover(best.sums[:, side]) for side in (0, 1)]
    saw_missing = search.pooled(search.sums.has_missing[jnp.arange(len(feature)), feature]) > 0
    missing_left = jnp.where(saw_missing, best.rules.missing_left, search.pooled(covers[0]) > search.pooled(covers[1]))
    past_levels = _bits_from(layout.n_values[feature], layout.category_words)
    categories = best.rules.categories | jnp.where((missing_left & layout.is_categorical[feature])[:, None], past_levels, 0)

    gain = jnp.where(best.gain > scorer.noise(search.totals, n_rows), best.gain, 0)
    is_split = (search.slots >= 0) & (search.pooled(gain) > 0) & (search.pooled(gain) >= scorer.gamma)
    if search.is_shared:  # a node with nothing to gain is split too, unless `min_child_weight` forbids it
        is_split &= (scorer.min_cover <= 1) | (jnp.minimum(*covers) >= scorer.min_cover)
        gain = jnp.maximum(gain, jnp.finfo(jnp.float32).tiny)
    return Splits(jnp.where(is_split, gain, 0), best.rules._replace(missing_left=missing_left, categories=categories), best.sums)
