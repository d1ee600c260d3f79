"""Grows the structure of one tree.

A batch of nodes at a time is planned, accumulated and committed, over a bounded pool of histograms.
So compile time does not depend on depth, and memory does not follow `2**depth`. A parent whose
histogram has left the pool only costs a second pass over rows: sums are exact, so the tree is the same.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jboost import kernels
from jboost.kernels.backend import over_shards
from jboost.kernels.cells import CellLayout
from jboost.kernels.fixed_point import Rounding
from jboost.kernels.layout import BinRules, BinStore, Pool, Ranges
from jboost.tree.constraints import Constraints, Context
from jboost.tree.gain import Bounds, Scorer
from jboost.tree.passes import take, where_nodes
from jboost.tree.splits import CategoryLimits, Search, Splits, best_splits

BATCH_BYTES = 1 << 20  # the candidates of a batch should stay in the cache
POOL_BYTES = 1 << 28
_MAX_BATCH = 8
_WIDE_BATCH_BYTES, _MAX_WIDE_BATCH = 1 << 28, 256  # an accelerator takes a whole level in each launch
_MAX_LEVEL_BYTES = 1 << 31


@dataclasses.dataclass(frozen=True)
class GrowthPlan:
    """What is static in the grower.

    `order` picks the next nodes to split. It matters only under a limit on leaves; without one,
    depth-first order keeps the fewest histograms alive.
    """

    n_nodes: int
    order: Literal["depth_first", "breadth_first", "best_first"]
    is_symmetric: bool  # a batch is then a whole level
    has_wide_batches: bool
    categories: CategoryLimits
    level_count: int | None = None  # a bound on the depth, if the tree may be grown a whole level at a time


class Limits(NamedTuple):
    max_depth: Int32[Array, ""]
    max_nodes: Int32[Array, ""]


class Sample(NamedTuple):
    """The rows that are drawn, then the other real ones, then padding; each part in ascending order."""

    order: Int32[Array, " rows"]
    n_drawn: Int32[Array, ""]
    n_rows: Int32[Array, ""]


def sample_of(is_drawn: Bool[Array, " rows"] | None, n_rows: Array, padded_rows: int) -> Sample:
    order, zero = jnp.arange(padded_rows, dtype=jnp.int32), jnp.zeros(1, jnp.int32)
    if is_drawn is None:
        return Sample(order, n_rows, n_rows)
    order, middle = kernels.partition_by_flags(order, Ranges(zero, n_rows[None]), ~is_drawn)
    return Sample(order, middle[0], n_rows)


class Nodes(NamedTuple):
    ranges: Ranges
    context: Context
    depth: Int32[Array, " nodes"]
    splits: Splits  # the best found, whether or not it has been made


class Batch(NamedTuple):
    """New nodes, numbered from `first`, that wait for their histograms."""

    first: Int32[Array, ""]
    size: Int32[Array, ""]
    ranges: Ranges
    n_rows: Int32[Array, " batch"]  # in all shards
    context: Context
    depth: Int32[Array, " batch"]
    slots: Int32[Array, " batch"]  # -1 for a node that cannot be split
    minus: Int32[Array, " batch"]  # the sibling's slot, if this node's slot holds its parent's sums


class Growth(NamedTuple):
    nodes: Nodes
    left: Int32[Array, " nodes"]
    order: Int32[Array, " rows"]
    pool: Pool
    owners: Int32[Array, " slots"]  # -1 in a free slot
    stack: Int32[Array, " nodes"]  # nodes that wait to be split, in depth-first order
    stack_size: Int32[Array, ""]
    batch: Batch


class Structure(NamedTuple):
    """A tree without its leaf values. Gains are in the scorer's units."""

    left: Int32[Array, " nodes"]
    rules: BinRules
    gain: Float32[Array, " nodes"]
    leaves: Int32[Array, " rows"]
    bounds: Bounds | None


def count_candidate_bytes(layout: CellLayout, channel_count: int) -> int:
    """Return the size of one node's split candidates, which is about that of its histogram."""
    return 8 * channel_count * (len(layout.tile_runs) * layout.tile + layout.n_levels)


def _batch_and_pool_size(plan: GrowthPlan, store: BinStore, channels: int) -> tuple[int, int]:
    layout = store.layout
    candidate_bytes = count_candidate_bytes(layout, channels)
    if plan.is_symmetric:
        n_parents = max(plan.n_nodes // 8, 1)
        if 5 * n_parents * candidate_bytes > _MAX_LEVEL_BYTES:
            raise ValueError("A level of these symmetric trees needs over 2 GB for its histograms. Lower max_depth or max_bin.")
        return n_parents, 3 * n_parents
    budget, most = (
        (_WIDE_BATCH_BYTES, min(_MAX_WIDE_BATCH, plan.n_nodes // 8)) if plan.has_wide_batches else (BATCH_BYTES, _MAX_BATCH)
    )
    n_parents = 1 if plan.order == "best_first" else min(max(budget // (2 * candidate_bytes), 1), most)
    n_parents = 1 << (n_parents.bit_length() - 1)
    wanted = n_parents * (plan.n_nodes.bit_length() + 1) if plan.order == "depth_first" else plan.n_nodes // 2 + 2 * n_parents
    return n_parents, max(min(wanted, POOL_BYTES // (8 * channels * layout.n_cells), 4096), 3 * n_parents)


def interleave(lefts: Array, rights: Array) -> Array:
    """A select, since XLA fuses several of those into one GPU launch, but no concatenations."""
    is_left = lax.expand_dims(np.array([True, False]), (0, *range(2, lefts.ndim + 1)))
    return jnp.where(is_left, lefts[:, None], rights[:, None]).reshape(2 * len(lefts), *lefts.shape[1:])


def search_batch(
    batch: Batch,
    pool: Pool,
    row_index: Array,
    store: BinStore,
    rounding: Rounding,
    scorer: Scorer,
    constraints: Constraints,
    plan: GrowthPlan,
) -> tuple[Pool, Splits]:
    """Build the histograms of a batch, by subtraction where possible, and find each node's best split."""
    summed_slots = jnp.where(batch.minus < 0, batch.slots, -1)
    pool = kernels.histogram(pool, summed_slots, store, rounding.values, rounding.scale, row_index, batch.ranges)
    is_free = constraints.signs is None and constraints.candidates is None and not plan.is_symmetric
    ranking = scorer.ranking() if is_free else None
    pool, sums = kernels.scan(pool, batch.slots, batch.minus, store, ranking)
    allowed = constraints.allowed(batch.context, batch.depth, store.active)
    search = Search(
        scorer, store.layout, pool, batch.slots, sums, ranking, constraints, allowed, batch.context.bounds, plan.is_symmetric
    )
    return pool, best_splits(search, batch.n_rows, plan.categories)


def commit(growth: Growth, pool: Pool, splits: Splits, limits: Limits, plan: GrowthPlan) -> Growth:
    """Record the best split of each node in the batch."""
    batch = growth.batch
    nodes = jax.tree.map(
        lambda table, new: lax.dynamic_update_slice_in_dim(table, new, batch.first, axis=0),
        growth.nodes,
        Nodes(batch.ranges, batch.context, batch.depth, splits),
    )
    ids = batch.first + jnp.arange(len(batch.slots), dtype=jnp.int32)
    needs_histogram = (splits.gain > 0) & (batch.depth + 1 < limits.max_depth)
    owners = growth.owners.at[jnp.where(needs_histogram, batch.slots, len(pool))].set(ids, mode="drop")
    growth = growth._replace(nodes=nodes, pool=pool, owners=owners)
    if plan.order != "depth_first":
        return growth
    # A split whose children must be leaves needs no more work here: `_finish` makes them all at once.
    heights = growth.stack_size + jnp.cumsum(needs_histogram, dtype=jnp.int32)
    stack = growth.stack.at[jnp.where(needs_histogram, heights - 1, len(growth.stack))].set(ids, mode="drop")
    return growth._replace(stack=stack, stack_size=heights[-1])


def _pick_parents(growth: Growth, n_parents: int, plan: GrowthPlan) -> tuple[Array, Array]:
    """The next nodes to split, and how many of them are real."""
    if plan.order == "depth_first":
        count = jnp.minimum(growth.stack_size, n_parents)
        return lax.dynamic_slice_in_dim(growth.stack, growth.stack_size - count, n_parents), count
    gain = jnp.where(growth.left == 0, growth.nodes.splits.gain, 0)
    priority, parents = lax.top_k((gain if plan.order == "best_first" else jnp.sign(gain))[None], n_parents)
    return parents[0], jnp.sum(priority > 0, dtype=jnp.int32)


def order_child_slots(left_is_smaller: Array, smaller: Array, larger: Array, subtracted: Array) -> tuple[Array, Array]:
    """Return `Batch.slots` and `Batch.minus`, from the slots of each parent's children and the one that the larger subtracts."""
    slots = interleave(jnp.where(left_is_smaller, smaller, larger), jnp.where(left_is_smaller, larger, smaller))
    return slots, interleave(jnp.where(left_is_smaller, -1, subtracted), jnp.where(left_is_smaller, subtracted, -1))


def _assign_slots(owners: Array, parents: Array, left_is_smaller: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """The larger child inherits its parent's slot. Others take a free one, or that of the oldest node."""
    n_parents = len(parents)
    is_parents = owners[None] == parents[:, None]
    is_held, inherited, is_taken = is_parents.any(axis=1), lax.argmax(is_parents, 1, jnp.int32), is_parents.any(axis=0)
    n_free = jnp.cumsum(owners < 0, dtype=jnp.int32)
    fresh = lax.cond(  # sorting takes as long as a small node's histogram
        n_free[-1] >= 2 * n_parents,
        lambda: jnp.sum(n_free[None] <= jnp.arange(2 * n_parents, dtype=jnp.int32)[:, None], axis=1, dtype=jnp.int32),
        lambda: lax.top_k(jnp.where(is_taken, -jnp.inf, -owners.astype(jnp.float32))[None], 2 * n_parents)[1][0],
    )
    smaller = jnp.where(wanted, fresh[:n_parents], -1)
    larger = jnp.where(wanted, jnp.where(is_held, inherited, fresh[n_parents:]), -1)
    sibling = jnp.where(is_held, smaller, -1)
    slots, minus = order_child_slots(left_is_smaller, smaller, larger, sibling)
    is_used = (slots[:, None] == jnp.arange(len(owners), dtype=jnp.int32)[None]).any(axis=0)
    return jnp.where(is_taken | is_used, -1, owners), slots, minus


def compute_child_contexts(parents: Nodes, scorer: Scorer, constraints: Constraints) -> Context:
    weights = jnp.stack([scorer.weights(parents.splits.sums[:, side]) for side in (0, 1)], axis=1)
    return jax.tree.map(
        interleave,
        *(constraints.child(parents.context, parents.splits.rules.feature, weights, is_right) for is_right in (False, True)),
    )


def partition_parents(row_index: Array, ranges: Ranges, store: BinStore, rules: BinRules) -> tuple[Array, Ranges, Array]:
    """Return the new row index, the children's ranges, and their row counts over all shards."""
    row_index, middle = kernels.partition(row_index, ranges, store, rules)
    child_ranges = Ranges(interleave(ranges.start, middle), interleave(middle, ranges.stop))
    return row_index, child_ranges, over_shards(child_ranges.stop - child_ranges.start)


def plan_batch(
    growth: Growth, store: BinStore, scorer: Scorer, constraints: Constraints, limits: Limits, plan: GrowthPlan
) -> Growth:
    """Split the next few nodes, and make their children the batch."""
    n_parents, first = len(growth.batch.slots) // 2, growth.batch.first + growth.batch.size
    parents, count = _pick_parents(growth, n_parents, plan)
    count = jnp.minimum(count, (limits.max_nodes - first) // 2)
    index = jnp.arange(n_parents, dtype=jnp.int32)
    is_real = index < count
    (start, stop), _, depth, splits = nodes = take(growth.nodes, parents)
    stop = jnp.where(is_real, stop, start)
    order, ranges, n_rows = partition_parents(growth.order, Ranges(start, stop), store, splits.rules)
    left_is_smaller = n_rows[::2] <= n_rows[1::2]
    may_split = is_real & (depth + 1 < limits.max_depth) & (first + 2 * count < limits.max_nodes)
    owners, slots, minus = _assign_slots(growth.owners, jnp.where(is_real, parents, -2), left_is_smaller, may_split)
    return growth._replace(
        left=growth.left.at[jnp.where(is_real, parents, len(growth.left))].set(first + 2 * index, mode="drop"),
        order=order,
        owners=owners,
        stack_size=growth.stack_size - count,
        batch=Batch(
            first,
            2 * count,
            ranges,
            n_rows,
            compute_child_contexts(nodes, scorer, constraints),
            jnp.repeat(depth + 1, 2),
            slots,
            minus,
        ),
    )


def make_root_batch(capacity: int, sample: Sample, constraints: Constraints) -> Batch:
    zeros = jnp.zeros(capacity, jnp.int32)
    return Batch(
        first=jnp.int32(0),
        size=jnp.int32(1),
        ranges=Ranges(zeros, zeros.at[0].set(sample.n_drawn)),
        n_rows=zeros.at[0].set(over_shards(sample.n_drawn)),
        context=constraints.roots(capacity),
        depth=zeros,
        slots=(zeros - 1).at[0].set(0),
        minus=zeros - 1,
    )


def _begin(store: BinStore, rounding: Rounding, sample: Sample, constraints: Constraints, plan: GrowthPlan) -> Growth:
    channels, layout = rounding.values.shape[1], store.layout
    n_parents, n_slots = _batch_and_pool_size(plan, store, channels)
    size = plan.n_nodes + 2 * n_parents  # a whole batch can be written after the last node

    def zeros(*tail: int, dtype: type = jnp.int32) -> Array:
        return jnp.zeros((size, *tail), dtype)

    rules = BinRules(zeros(), zeros(), zeros(dtype=bool), zeros(layout.category_words, dtype=jnp.uint32))
    splits = Splits(zeros(dtype=jnp.float32), rules, zeros(2, channels, dtype=jnp.float32))
    return Growth(
        nodes=Nodes(Ranges(zeros(), zeros()), constraints.roots(size), zeros(), splits),
        left=zeros(),
        order=sample.order,
        pool=kernels.new_pool(rounding.values, n_slots, layout.n_cells),
        owners=jnp.full(n_slots, -1, jnp.int32),
        stack=zeros(),
        stack_size=jnp.int32(0),
        batch=make_root_batch(2 * n_parents, sample, constraints),
    )


def _finish(
    growth: Growth, store: BinStore, n_rows: Array, scorer: Scorer, constraints: Constraints, limits: Limits, plan: GrowthPlan
) -> Structure:
    nodes, left = jax.tree.map(lambda table: table[: plan.n_nodes], (growth.nodes, growth.left))
    (gain, rules, _), bounds, n_made = nodes.splits, nodes.context.bounds, growth.batch.first
    is_tip = (left == 0) & (jnp.arange(plan.n_nodes, dtype=jnp.int32) < n_made)
    if plan.order == "depth_first":
        is_last_split = is_tip & (gain > 0)
        end = n_made + 2 * jnp.cumsum(is_last_split, dtype=jnp.int32)
        left = jnp.where(is_last_split & (end <= limits.max_nodes), end - 2, left)
        children = interleave(*(jnp.where(left > 0, left + side, plan.n_nodes) for side in (0, 1)))
        bounds = jax.tree.map(
            lambda old, new: old.at[children].set(new, mode="drop"),
            bounds,
            compute_child_contexts(nodes, scorer, constraints).bounds,
        )
    leaves = kernels.label_rows(growth.order, nodes.ranges, is_tip, left, store, rules, n_rows)
    return build_structure(left, rules, gain, leaves, bounds)


def build_structure(left: Array, rules: BinRules, gain: Array, leaves: Array, bounds: Bounds | None) -> Structure:
    """Zero the splits that were found but not made."""
    rules, gain = where_nodes(left > 0, (rules, gain), jax.tree.map(jnp.zeros_like, (rules, gain)))
    return Structure(left, rules, gain, leaves, bounds)


def grow(
    store: BinStore,
    rounding: Rounding,
    sample: Sample,
    scorer: Scorer,
    constraints: Constraints,
    limits: Limits,
    plan: GrowthPlan,
) -> Structure:
    limits = limits._replace(max_nodes=jnp.minimum(limits.max_nodes, plan.n_nodes))
    terms = scorer, constraints, limits, plan

    def advance(growth: Growth) -> Growth:
        pool, splits = search_batch(growth.batch, growth.pool, growth.order, store, rounding, scorer, constraints, plan)
        return plan_batch(commit(growth, pool, splits, limits, plan), store, *terms)

    growth = lax.while_loop(lambda growth: growth.batch.size > 0, advance, _begin(store, rounding, sample, constraints, plan))
    return _finish(growth, store, sample.n_rows, *terms)
