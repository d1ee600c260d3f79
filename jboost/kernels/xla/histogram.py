"""Reference kernels that fill histograms and turn them into split candidates."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost.kernels.cells import CellLayout
from jboost.kernels.layout import BinStore, LevelChoice, Picks, Pool, Ranges, Ranking, ScanSums, wide_to_float
from jboost.kernels.xla.stream import Chunk, active_ranges, first_reaching, fold_chunks
from jboost.kernels.xla.style import REFERENCE, Style


def new_pool(values: Array, *, n_slots: int, n_cells: int) -> Pool:
    return jnp.zeros((n_slots, n_cells, values.shape[1], 2), jnp.uint32)


def write_slots(pool: Pool, slots: Array, words: Array) -> Pool:
    return pool.at[jnp.where(slots >= 0, slots, len(pool))].set(words, mode="drop")


def _sparse_sums(sums: Array, store: BinStore, integers: Array, order: Array, ranges: Ranges, style: Style) -> Array:
    assert store.sparse is not None
    (cells, row_starts, absent_codes, *_), offsets = store.sparse, store.layout.offsets
    entries_before = jnp.pad(jnp.cumsum(jnp.diff(row_starts)[order], dtype=jnp.int32), (1, 0))

    def add_chunk(chunk: Chunk, sums: Array) -> Array:
        place = first_reaching(
            lambda place: entries_before[place + 1] > chunk.position,
            ranges.start[chunk.node],
            ranges.stop[chunk.node],
            len(order),
        )
        cell = cells[row_starts[order[place]] + chunk.position - entries_before[place]]
        return sums.at[jnp.where(chunk.valid, chunk.node, len(sums)), cell].add(integers[order[place]], mode="drop")

    def sums_before(rows: Array) -> Array:
        return jnp.concatenate([jnp.zeros_like(rows[:1]), jnp.cumsum(rows, axis=0, dtype=rows.dtype)])

    sums = fold_chunks(add_chunk, Ranges(*(entries_before[end] for end in ranges)), style.chunk_rows(len(cells)), sums)
    sums, by_place = style.wide.join(style.wide.split(sums)), sums_before(integers[order])
    listed = jnp.diff(sums_before(sums.swapaxes(0, 1))[offsets], axis=0).swapaxes(0, 1)
    return sums.at[:, offsets[:-1] + absent_codes].add((by_place[ranges.stop] - by_place[ranges.start])[:, None] - listed)


def histogram(
    pool: Pool,
    slots: Array,
    store: BinStore,
    values: Array,
    scale: Array,
    order: Array,
    ranges: Ranges,
    *,
    style: Style = REFERENCE,
) -> Pool:
    wide, n_nodes, n_cells, ranges = style.wide, len(slots), pool.shape[1], active_ranges(ranges, slots)
    active = jnp.ones(len(store.layout.n_values), bool) if store.active is None else store.active
    features = jnp.argsort(~active).astype(jnp.int32)

    def add_chunk(chunk: Chunk, sums: Array) -> Array:
        assert store.strips is not None
        rows = order[chunk.position]
        integers = jnp.where(chunk.valid[:, None, None], wide.from_float(values[rows] * scale[None]), 0)
        codes = store.strips[:, rows].transpose(0, 2, 1).reshape(-1, len(rows))

        # One scatter for each feature runs far faster than one for all of them.
        def add_feature(turn: Array, sums: Array) -> Array:
            cells = chunk.node * n_cells + store.layout.offsets[features[turn]] + codes[features[turn]].astype(jnp.int32)
            return sums.at[cells].add(integers, mode="drop", wrap_negative_indices=False)

        return lax.fori_loop(jnp.int32(0), active.sum(dtype=jnp.int32), add_feature, sums)

    with wide.scope():
        sums = wide.join(jnp.zeros((n_nodes, *pool.shape[1:]), jnp.uint32))
        if store.sparse is None:
            sums = fold_chunks(add_chunk, ranges, style.chunk_rows(len(order)), sums.reshape(-1, *sums.shape[2:])).reshape(
                sums.shape
            )
        else:
            sums = _sparse_sums(sums, store, wide.from_float(values * scale[None]), order, ranges, style)
        return write_slots(pool, slots, wide.split(sums))


def _candidate_sums(sums: Array, totals: Array, layout: CellLayout, style: Style) -> Array:
    """From cells `(cells, nodes, channels)` to both sides of each candidate."""
    feature, downwards, first_step = layout.tile_places()
    step, n_values = first_step[None] + jnp.arange(layout.tile, dtype=jnp.int32)[:, None], layout.n_values[feature][None]
    valid = ((layout.tile_runs >= 0)[None] & (step < n_values))[..., None, None]
    cells = layout.offsets[feature][None] + jnp.where(downwards[None] == 1, n_values - 1 - step, step)

    within_tile = style.running_sums(jnp.where(valid[..., None], sums.at[cells].get(mode="clip"), 0))
    before_tile = style.running_sums(within_tile[-1]) - within_tile[-1]  # may wrap around, which cancels below
    so_far = within_tile + (before_tile - before_tile[layout.run_starts[feature, downwards] // layout.tile])[None]
    sides = jnp.stack([jnp.where(valid, style.wide.to_float(side), 0) for side in (so_far, totals[None, None] - so_far)])
    return sides.transpose(3, 0, 4, 2, 1)


def _level_sums(sums: Array, layout: CellLayout, style: Style) -> Array:
    parts = [jnp.zeros((0, *sums.shape[1:3]), jnp.float32)]
    for features, n_levels in zip(layout.group_features, layout.group_levels, strict=True):
        level = jnp.arange(n_levels, dtype=jnp.int32)[None]
        cells = (layout.offsets[features][:, None] + level).ravel()
        valid = (level < layout.n_values[features][:, None]).reshape(-1, 1, 1)
        parts.append(jnp.where(valid, style.wide.to_float(sums.at[cells].get(mode="clip")), 0))
    return jnp.concatenate(parts).transpose(1, 2, 0)


def _best_in_lines(sides: Array, totals: Array, ranking: Ranking, costs: Array | int = 0) -> tuple[Array, Array]:
    """The sides of the first best candidate along the last axis, and its place."""
    scores = jnp.maximum(ranking.score(sides, wide_to_float(totals), ranking.terms, is_simple=False) - costs, 0)
    places = lax.argmax(scores, scores.ndim - 1, jnp.int32)
    return jnp.take_along_axis(sides, places[:, None, None, ..., None], axis=-1), places


def scan(
    pool: Pool, slots: Array, minus: Array, store: BinStore, ranking: Ranking | None, *, style: Style = REFERENCE
) -> tuple[Pool, ScanSums]:
    wide, layout, cell = style.wide, store.layout, jnp.arange(pool.shape[1], dtype=jnp.int32)
    feature = 0 if store.active is None else lax.argmax(store.active, 0, jnp.int32)  # every active one has the same totals
    is_counted = (layout.offsets[feature] <= cell) & (cell < layout.offsets[feature + 1])
    with wide.scope():
        sums = wide.join(pool[slots]) - jnp.where((minus >= 0)[:, None, None, None], wide.join(pool[minus]), 0)
        pool, sums = write_slots(pool, slots, wide.split(sums)), sums.swapaxes(0, 1)
        totals = jnp.where(is_counted[:, None, None, None], sums, 0).sum(axis=0, dtype=sums.dtype)
        of_gaps = layout.offsets[:-1] + layout.n_values
        has_missing = (of_gaps < layout.offsets[1:])[None] & wide.split(sums.at[of_gaps].get(mode="clip")).any(axis=(2, 3)).T
        sides, levels = _candidate_sums(sums, totals, layout, style), _level_sums(sums, layout, style)
        found = ScanSums(sides, levels, wide.split(totals), has_missing)
    if ranking is None:
        return pool, found
    sides, places = _best_in_lines(found.sides, found.totals, ranking)
    return pool, found._replace(sides=sides, places=places)


def _ends_of_order(keys: Array, n_values: Array, room: int) -> Array:
    """The first levels of a stable sort and of its reverse."""
    n_levels = keys.shape[-1]
    is_listed = (jnp.arange(n_levels, dtype=jnp.int32)[None] < n_values[:, None])[None]

    def highest(keys: Array, is_listed: Array) -> tuple[Array, Array]:
        keys = jnp.where(is_listed, jnp.where(keys == 0, 0, keys), -jnp.inf)  # `top_k` tells -0 from 0
        found, levels = lax.top_k(keys.reshape(-1, n_levels), min(room, n_levels))
        return found > -jnp.inf, levels

    (has_low, low), (has_high, high) = highest(-keys, is_listed), highest(keys[..., ::-1], is_listed[..., ::-1])
    picks = jnp.stack([jnp.where(has_low, low, -1), jnp.where(has_high, n_levels - 1 - high, -1)], axis=1)
    return jnp.pad(picks, ((0, 0), (0, 0), (0, room - picks.shape[-1])), constant_values=-1).reshape(*keys.shape[:2], 2, room)


def pick_levels(
    pool: Pool,
    slots: Array,
    totals: Array,
    layout: CellLayout,
    choice: LevelChoice,
    ranking: Ranking | None,
    *,
    style: Style = REFERENCE,
) -> Picks:
    (keys, features, n_picks, cumulative, costs), wide, room = choice, style.wide, choice.costs.shape[2]
    groups = zip(layout.level_groups(keys), layout.group_features, strict=True)
    picks = jnp.concatenate([_ends_of_order(own, layout.n_values[members], room) for own, members in groups], axis=1)
    rank = jnp.arange(room, dtype=jnp.int32).reshape(1, 1, 1, -1)
    picks = jnp.where(cumulative[None, :, None, None], picks[:, jnp.argsort(jnp.concatenate(layout.group_features))], rank)
    picks = jnp.where((rank < n_picks[None, :, None, None]) & (slots >= 0)[:, None, None, None], picks, -1)
    first, end, n_values = layout.offsets[features], layout.offsets[features + 1], layout.n_values[features]

    def read(cells: Array, valid: Array) -> Array:
        node = lax.expand_dims(slots, range(1, cells.ndim))
        return jnp.where(valid[..., None, None], wide.join(pool.at[node, cells].get(mode="clip")), 0)

    with wide.scope():
        picked = read(first[None, :, None, None] + picks, picks >= 0)
        missing = read((first + n_values)[None], (first + n_values < end)[None])
        alone = picked + missing[:, :, None, None] * jnp.arange(2, dtype=jnp.int32).reshape(1, 1, 2, 1, 1, 1)
        running = jnp.cumsum(picked, axis=3, dtype=picked.dtype)
        chosen = jnp.where(cumulative.reshape(1, -1, 1, 1, 1, 1), running, alone)
        rest = wide.join(totals)[:, None, None, None] - chosen
        sides = jnp.where(picks[:, None, ..., None] >= 0, wide.to_float(jnp.stack([chosen, rest], axis=1)), 0)
    sides = jnp.moveaxis(sides, -1, 2)
    return (
        Picks(picks, sides, None) if ranking is None else Picks(picks, *_best_in_lines(sides, totals, ranking, costs[:, :, None]))
    )
