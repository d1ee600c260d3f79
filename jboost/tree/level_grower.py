"""Grows a tree of bounded depth a whole level at a time, for accelerators.

It finds the splits of `grower.grow` with the same steps, but unrolled: level `d` is a batch of `2**d` nodes in heap order.
So slots and node positions are static, little bookkeeping is launched, and the host reads no loop condition.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jboost import kernels
from jboost.kernels.fixed_point import Rounding
from jboost.kernels.layout import BinStore, Ranges
from jboost.tree.constraints import Constraints
from jboost.tree.gain import Scorer
from jboost.tree.grower import (
    Batch,
    GrowthPlan,
    Limits,
    Nodes,
    Sample,
    Structure,
    build_structure,
    compute_child_contexts,
    count_candidate_bytes,
    make_root_batch,
    order_child_slots,
    partition_parents,
    search_batch,
)
from jboost.tree.passes import take
from jboost.tree.splits import Splits

_MAX_LEVELS = 12  # deeper trees are seldom full, and each level adds to the compile time
_MAX_LEVEL_BYTES = 1 << 30


def can_grow_by_level(store: BinStore, rounding: Rounding, plan: GrowthPlan) -> bool:
    if plan.level_count is None or plan.level_count > _MAX_LEVELS or store.on_host is not None:
        return False
    return 2**plan.level_count * count_candidate_bytes(store.layout, rounding.values.shape[1]) <= _MAX_LEVEL_BYTES


def _is_partitioned(nodes: Nodes, limits: Limits) -> Array:
    """A split whose children must be leaves needs no partition."""
    return (nodes.splits.gain > 0) & (nodes.depth + 1 < limits.max_depth)


def _split_level(
    nodes: Nodes, slots: Array, row_index: Array, store: BinStore, scorer: Scorer, constraints: Constraints, limits: Limits
) -> tuple[Array, Batch]:
    """Partition the rows of a level, and return the next one. The larger child inherits its parent's slot."""
    width = len(slots)
    is_parent = _is_partitioned(nodes, limits)
    parent_ranges = Ranges(nodes.ranges.start, jnp.where(is_parent, nodes.ranges.stop, nodes.ranges.start))
    row_index, ranges, row_counts = partition_parents(row_index, parent_ranges, store, nodes.splits.rules)
    new_slots = jnp.where(is_parent, width + jnp.arange(width, dtype=jnp.int32), -1)
    left_is_smaller = row_counts[::2] <= row_counts[1::2]
    child_slots, sibling_slots = order_child_slots(left_is_smaller, new_slots, jnp.where(is_parent, slots, -1), new_slots)
    return row_index, Batch(
        first=jnp.int32(2 * width - 1),
        size=jnp.int32(2 * width),
        ranges=ranges,
        n_rows=row_counts,
        context=compute_child_contexts(nodes, scorer, constraints),
        depth=jnp.full(2 * width, width.bit_length(), jnp.int32),
        slots=child_slots,
        minus=sibling_slots,
    )


def _number_nodes(is_split: Array, node_count: int) -> tuple[Array, Array]:
    """Number the nodes breadth first, with no holes. Return each node's heap position, and its left child or 0.

    An unused node has a position past all splits.
    """
    split_counts = jnp.cumsum(is_split, dtype=jnp.int32)
    node = jnp.arange(node_count, dtype=jnp.int32)
    parent = jnp.sum(split_counts[None] <= (node[:, None] - 1) >> 1, axis=1, dtype=jnp.int32)
    position = jnp.where(node == 0, 0, 2 * parent + 2 - (node & 1))
    return position, jnp.where(is_split, 2 * split_counts - 1, 0).at[position].get(mode="fill", fill_value=0)


def grow_by_level(
    store: BinStore,
    rounding: Rounding,
    sample: Sample,
    scorer: Scorer,
    constraints: Constraints,
    limits: Limits,
    plan: GrowthPlan,
) -> Structure:
    assert plan.level_count is not None
    pool = kernels.new_pool(rounding.values, 2 ** (plan.level_count - 1), store.layout.n_cells)
    row_index = sample.order
    batch = make_root_batch(1, sample, constraints)
    levels: list[Nodes] = []
    for _ in range(plan.level_count):
        if levels:
            row_index, batch = _split_level(levels[-1], batch.slots, row_index, store, scorer, constraints, limits)
        pool, splits = search_batch(batch, pool, row_index, store, rounding, scorer, constraints, plan)
        # Without the barrier XLA fuses each level's arithmetic into the next ones again, and compiles for minutes.
        gain, rules = lax.optimization_barrier((splits.gain, splits.rules))
        sums = splits.sums if constraints.signs is None else lax.optimization_barrier(splits.sums)  # else never computed
        levels.append(Nodes(batch.ranges, batch.context, batch.depth, Splits(gain, rules, sums)))

    heap = jax.tree.map(lambda *fields: jnp.concatenate(fields), *levels)
    position, left = _number_nodes(heap.splits.gain > 0, plan.n_nodes)
    nodes = take(heap, position)
    is_partitioned = _is_partitioned(heap, limits)
    has_range = (position == 0) | is_partitioned.at[(position - 1) >> 1].get(mode="fill", fill_value=False)
    is_frontier = has_range & ~_is_partitioned(nodes, limits)
    leaves = kernels.label_rows(row_index, nodes.ranges, is_frontier, left, store, nodes.splits.rules, sample.n_rows)
    contexts = constraints.roots(1), compute_child_contexts(heap, scorer, constraints)
    bounds = take(jax.tree.map(lambda *ends: jnp.concatenate(ends), *(context.bounds for context in contexts)), position)
    return build_structure(left, nodes.splits.rules, nodes.splits.gain, leaves, bounds)
