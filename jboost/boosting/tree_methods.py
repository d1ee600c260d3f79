"""What `tree_method="approx"` and `"exact"` add to a search over fine bins."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, UInt32

from jboost import kernels
from jboost.data.binning import Binned
from jboost.data.thresholds import find_rounding_boundary, is_well_between
from jboost.kernels.backend import largest_over_shards
from jboost.kernels.fixed_point import Rounding
from jboost.kernels.keys import to_floats, to_keys
from jboost.kernels.layout import BinStore, Ranges
from jboost.kernels.xla.routing import read_codes
from jboost.tree.gain import Scorer
from jboost.tree.grower import Sample, Structure
from jboost.tree.passes import parents_of, surviving_nodes, where_nodes

_ROUNDING_TOLERANCE = 2.0**-20  # a few float32 steps


def curvature_quantiles(
    store: BinStore, rounding: Rounding, sample: Sample, scorer: Scorer, max_bin: int
) -> Bool[Array, "tiles tile"]:
    """The candidates that cut each feature into `max_bin` parts of equal curvature."""
    layout, slot = store.layout, jnp.zeros(1, jnp.int32)
    pool = kernels.new_pool(rounding.values, 1, layout.n_cells)
    pool = kernels.histogram(pool, slot, store, rounding.values, rounding.scale, sample.order, Ranges(slot, sample.n_drawn[None]))
    running = scorer.cover(kernels.scan(pool, slot, slot - 1, store)[1].sides[:, 0]).ravel()

    feature, downwards, first_step = (table[:, None] for table in layout.tile_places())
    n_values = layout.n_values[feature]
    start = layout.run_starts[feature, 0]
    step = first_step + jnp.arange(layout.tile, dtype=jnp.int32)[None]
    last_left = jnp.where(downwards == 1, n_values - 2 - step, step)

    def part(code: Array) -> Array:
        return jnp.where(code < 0, 0, jnp.floor(running[start + jnp.maximum(code, 0)] / running[start + n_values - 1] * max_bin))

    return (n_values <= max_bin) | (step == n_values - 1) | (part(last_left) > part(last_left - 1))


def pruned(structure: Structure, gamma: Array) -> Structure:
    left, stand_ins = surviving_nodes(structure.left, structure.gain, gamma)
    rules, gain = where_nodes(
        left > 0, (structure.rules, structure.gain), jax.tree.map(jnp.zeros_like, (structure.rules, structure.gain))
    )
    return structure._replace(left=left, rules=rules, gain=gain, leaves=stand_ins[structure.leaves])


def midway_thresholds(binned: Binned, structure: Structure, is_counted: Array, thresholds: Array) -> UInt32[Array, "nodes 2"]:
    """Halfway between the nearest values on the two sides of each split, among the node's own rows."""
    (left, rules, *_), layout, parents = structure, binned.store.layout, parents_of(structure.left)
    rows = jnp.arange(len(is_counted), dtype=jnp.int32)

    def climb(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        node, highest, lowest = carry
        feature = rules.feature[parents[node]]
        code = read_codes(binned.store, feature, rows)
        target = jnp.where((node > 0) & (code < layout.n_values[feature]), node, len(left))
        return parents[node], highest.at[target].max(code, mode="drop"), lowest.at[target].min(code, mode="drop")

    carry = jnp.where(is_counted, structure.leaves, 0), jnp.full_like(left, -1), jnp.full_like(left, layout.max_codes)
    _, highest, lowest = lax.while_loop(lambda carry: carry[0].any(), climb, carry)
    highest, lowest = largest_over_shards(highest), -largest_over_shards(-lowest)
    last_left = highest[left]
    first_right = lowest[left + 1]

    def get_values(table: Array, bins: Array) -> Array:
        return to_floats(table.at[rules.feature, bins].get(mode="clip"))

    with jax.enable_x64(True):
        below = get_values(binned.minima, last_left)
        above = get_values(binned.minima, first_right)
        middle = below / 2 + above / 2

        def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            probe = (low + high + 1) // 2
            is_reached = get_values(binned.edges, probe) <= middle
            return jnp.where(is_reached, probe, low), jnp.where(is_reached, high, probe - 1)

        # The midpoint can be a value of other rows. The lower edge of that value's bin then takes its place.
        middle_bin, _ = lax.fori_loop(0, binned.edges.shape[1].bit_length(), bisect, (last_left, first_right))
        tolerance = _ROUNDING_TOLERANCE * jnp.maximum(jnp.abs(below), jnp.abs(above))
        is_observed = jnp.abs(middle - get_values(binned.minima, middle_bin)) <= tolerance
        boundary = find_rounding_boundary(middle.astype(jnp.float32), jnp)
        keys = jnp.where(
            (is_well_between(boundary, below, above) & ~is_observed)[:, None],
            to_keys(lax.bitcast_convert_type(boundary, jnp.uint32)),
            binned.edges.at[rules.feature, jnp.maximum(middle_bin, last_left + 1)].get(mode="clip"),
        )
    return jnp.where(((last_left >= 0) & (first_right < layout.max_codes))[:, None], keys, thresholds)
