"""The entry points of the kernels. `interface.KernelSet` has their contracts.

Each checks its operands and calls the active kernel set. Bins on the host and sums over shards are handled here, once.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, UInt, UInt32

from jboost.kernels import blocks
from jboost.kernels.backend import Backend, active_backend, choose_family, family_for, find_device, is_sharded, over_shards
from jboost.kernels.bundles import digits_of
from jboost.kernels.cells import CellLayout, lay_out_cells
from jboost.kernels.cpu.kernels import CpuKernels
from jboost.kernels.cuda.kernels import CudaKernels
from jboost.kernels.gpu.kernels import GpuKernels
from jboost.kernels.head_start import HeadStart
from jboost.kernels.interface import KernelSet, RowIndex, Scale, Slots, Values
from jboost.kernels.layout import (
    BinRules,
    BinStore,
    Bundles,
    KeyRules,
    Keys,
    LevelChoice,
    Picks,
    Pool,
    Ranges,
    Ranking,
    ScanSums,
    Scores,
    Summand,
)
from jboost.kernels.tpu.kernels import TpuKernels
from jboost.kernels.validation import (
    check_operands,
    describe_bin_rules,
    describe_keys,
    describe_layout,
    describe_ranges,
    describe_store,
)
from jboost.kernels.xla.histogram import write_slots
from jboost.kernels.xla.kernels import XlaKernels
from jboost.support import ceil_div, round_up

Result = TypeVar("Result")

_MOST_SLOTS_SENT = 16
KERNEL_SETS: dict[str, KernelSet] = {
    "cpu": CpuKernels(),
    "xla": XlaKernels(),
    "gpu": GpuKernels(),
    "cuda": CudaKernels(),
    "tpu": TpuKernels(),
}


def _dispatch(call: Callable[[KernelSet], Result]) -> Result:
    """Call the active kernel set; inside a user's transformation, that of the platform for which it is lowered."""
    if (family := active_backend().family) is not None:
        return call(KERNEL_SETS[family])

    families = {"cpu": family_for("cpu"), "tpu": "tpu", "default": "gpu"}
    if choose_family(jax.local_devices()[0]) == "cuda":
        families["cuda"] = "cuda"
    return lax.platform_dependent(**{platform: functools.partial(call, KERNEL_SETS[name]) for platform, name in families.items()})


def _get_int64() -> ModuleType:
    return KERNEL_SETS[active_backend().family or "xla"].int64


def _join_shards(pool: Pool, slots: Slots) -> Pool:
    """Half of the slots at a time, since subtraction usually fills the others."""
    size, wide = min(max(len(slots) // 2, 1), _MOST_SLOTS_SENT), _get_int64()
    in_use = jnp.sort(slots, descending=True)

    def exchange(turn: Array, pool: Pool) -> Pool:
        own = lax.dynamic_slice_in_dim(in_use, turn * size, size)
        with wide.scope():
            return write_slots(pool, own, wide.split(over_shards(wide.join(pool[own]))))

    return lax.fori_loop(jnp.int32(0), ceil_div(jnp.sum(slots >= 0, dtype=jnp.int32), size), exchange, pool)


@jax.custom_jvp
def unfused(values: Array) -> Array:
    """The same values, worked out once. XLA would else work one out anew wherever it is read, such as for each row of a leaf."""
    return _dispatch(lambda kernel_set: kernel_set.materialize(values))


unfused.defjvp(lambda primals, tangents: (unfused(*primals), tangents[0]))


def join_channels(first: Values, second: Values) -> tuple[Values, Int32[Array, "channels 256"]]:
    """Both side by side, padded to a power of two channels; and how many values of all shards have each biased exponent."""
    check_operands("stack_gradients", first=(first, "float32 rows _"), second=(second, "float32 rows _"))
    channel_count = round_up(first.shape[1] + second.shape[1])
    values, counts = _dispatch(lambda kernel_set: kernel_set.stack_gradients(first, second, channel_count))
    return values, over_shards(counts)


def segment_sums(summands: list[Summand]) -> list[Float[Array, "_ _"]]:
    summands = [dataclasses.replace(summand, segments=summand.segments.astype(jnp.int32)) for summand in summands]
    for summand in summands:
        segments = (summand.segments, "int32 rows" if summand.n_segments > 1 else "int32 _")
        check_operands("sum_segments", values=(summand.values, "float32|float64 rows _"), segments=segments)
    return _dispatch(lambda kernel_set: kernel_set.sum_segments(summands))


def bin_keys(
    keys: UInt32[Array, "_ _ words"],
    cuts: UInt32[Array, "features cuts words"],
    layout: CellLayout,
    bundles: Bundles | None,
    *,
    by_feature: bool,
) -> tuple[UInt[Array, "features rows"], UInt[Array, "strips rows strip_features"]]:
    key_spec = "uint32 features _ key_words" if by_feature else "uint32 _ features key_words"
    check_operands("bin_features", keys=(keys, key_spec), cuts=(cuts, "uint32 features _ key_words"), **describe_layout(layout))
    bin_counts = jnp.diff(layout.offsets)
    column_count = len(bundles.starts) - 1 if bundles else len(cuts)
    operands = keys, cuts, (bin_counts - 1).astype(layout.code_dtype), layout.is_categorical, digits_of(bundles, bin_counts)
    return _dispatch(lambda kernel_set: kernel_set.bin_features(*operands, column_count, by_feature))


def convert_bins(store: BinStore, backend: Backend) -> BinStore:
    return KERNEL_SETS[backend.family or choose_family(find_device(None))].convert_bins(store)


def new_pool(values: Values, n_slots: int, n_cells: int) -> Pool:
    return _dispatch(lambda kernel_set: kernel_set.allocate_histograms(values, n_slots, n_cells))


def _describe_pool(pool: Pool, slots: Slots, layout: CellLayout) -> dict[str, tuple[Any, str]]:
    return {"pool": (pool, f"uint32 _ {layout.n_cells} channels 2"), "slots": (slots, "int32 nodes")}


def _build_device_histograms(pool: Pool, slots: Slots, store: BinStore, *operands: Any) -> Pool:
    return _dispatch(lambda kernel_set: kernel_set.build_histograms(pool, slots, kernel_set.convert_bins(store), *operands))


def histogram(pool: Pool, slots: Slots, store: BinStore, values: Values, scale: Scale, order: RowIndex, ranges: Ranges) -> Pool:
    check_operands(
        "build_histograms",
        values=(values, f"float32 {store.n_rows} channels"),
        scale=(scale, "float32 channels"),
        **_describe_pool(pool, slots, store.layout),
        **describe_store(store),
        **describe_ranges(order, ranges),
    )
    if store.on_host is None:
        pool = _build_device_histograms(pool, slots, store, values, scale, order, ranges)
    else:
        sums = blocks.histograms(_build_device_histograms, _get_int64(), slots, store, values, scale, order, ranges)
        pool = write_slots(pool, slots, sums)
    return _join_shards(pool, slots) if is_sharded() else pool


def _select_ranking(ranking: Ranking | None) -> Ranking | None:
    """Only the CPU kernels gain by ranking candidates. Elsewhere XLA fuses the caller's own search."""
    if ranking is None or active_backend().family not in ("cpu", None) or active_backend().is_accelerator:
        return None
    check_operands("scan_splits", terms=(ranking.terms, "float32 _"), is_simple=(ranking.is_simple, "bool"))
    return ranking


def scan(pool: Pool, slots: Slots, minus: Slots, store: BinStore, ranking: Ranking | None = None) -> tuple[Pool, ScanSums]:
    check_operands(
        "scan_splits", sibling_slots=(minus, "int32 nodes"), **_describe_pool(pool, slots, store.layout), **describe_store(store)
    )
    ranking = _select_ranking(ranking)
    return _dispatch(lambda kernel_set: kernel_set.scan_splits(pool, slots, minus, store, ranking))


def pick_levels(
    pool: Pool,
    slots: Slots,
    totals: UInt32[Array, "nodes channels 2"],
    layout: CellLayout,
    choice: LevelChoice,
    ranking: Ranking | None,
) -> Picks:
    check_operands(
        "scan_categorical_splits",
        totals=(totals, "uint32 nodes channels 2"),
        keys=(choice.keys, f"float32 nodes {layout.n_levels}"),
        features=(choice.features, "int32 group"),
        pick_counts=(choice.n_picks, "int32 group"),
        cumulative=(choice.cumulative, "bool group"),
        costs=(choice.costs, "float32 nodes group _"),
        **_describe_pool(pool, slots, layout),
        **describe_layout(layout),
    )
    ranking = _select_ranking(ranking)
    return _dispatch(lambda kernel_set: kernel_set.scan_categorical_splits(pool, slots, totals, layout, choice, ranking))


def partition(order: RowIndex, ranges: Ranges, store: BinStore, rules: BinRules) -> tuple[RowIndex, Int32[Array, " nodes"]]:
    check_operands(
        "partition_rows", **describe_store(store), **describe_ranges(order, ranges), **describe_bin_rules(rules, store.layout)
    )
    if store.on_host is not None:
        return partition_by_flags(order, ranges, blocks.goes_right(order, ranges, store, rules))
    return _dispatch(lambda kernel_set: kernel_set.partition_rows(order, ranges, store, rules))


def partition_by_flags(
    order: RowIndex, ranges: Ranges, goes_right: Bool[Array, " rows"]
) -> tuple[RowIndex, Int32[Array, " nodes"]]:
    layout = jax.tree.map(jnp.asarray, lay_out_cells(np.array([2]), np.zeros(1, bool), np.zeros(1, bool)))
    zero = jnp.zeros_like(ranges.start)
    rules = BinRules(zero, zero + 1, zero > 0, jnp.zeros((len(zero), 0), jnp.uint32))
    return partition(order, ranges, BinStore(goes_right.astype(jnp.uint8)[None], None, layout), rules)


def label_rows(
    order: RowIndex,
    ranges: Ranges,
    is_frontier: Bool[Array, " nodes"],
    left: Int32[Array, " nodes"],
    store: BinStore,
    rules: BinRules,
    n_rows: Array,
) -> Int32[Array, " rows"]:
    check_operands(
        "assign_leaves",
        is_frontier=(is_frontier, "bool nodes"),
        left=(left, "int32 nodes"),
        row_count=(n_rows, "int32"),
        **describe_store(store),
        **describe_ranges(order, ranges),
        **describe_bin_rules(rules, store.layout),
    )
    if store.on_host is not None:
        return blocks.label_rows(label_rows, left, store, rules, n_rows)
    return _dispatch(lambda kernel_set: kernel_set.assign_leaves(order, ranges, is_frontier, left, store, rules, n_rows))


class _SafeRules(KeyRules):
    pass


def safe_to_walk(rules: KeyRules, keys: Any) -> KeyRules:
    """Whatever a model holds, every read stays in bounds and every walk ends. The result serves keys of this width."""
    if isinstance(rules, _SafeRules):
        return rules
    shape = rules.left.shape
    if (
        any(field.shape[:2] != shape for field in jax.tree.leaves(rules._replace(categories=None)))
        or rules.threshold.shape[2:] != keys.shape[2:]
        or not shape[1]
    ):
        raise ValueError(f"The arrays of these trees do not agree in shape: {[field.shape for field in rules]}.")
    node = jnp.arange(shape[1], dtype=jnp.int32)[None]
    safe_rules = _SafeRules(
        feature=jnp.clip(rules.feature, 0, keys.shape[1] - 1).astype(jnp.int32),
        threshold=rules.threshold.astype(jnp.uint32),
        missing_left=rules.missing_left.astype(bool),
        is_categorical=rules.is_categorical.astype(bool),
        categories=rules.categories.astype(jnp.uint32),
        left=jnp.where((rules.left > node) & (rules.left < shape[1] - 1), rules.left, 0).astype(jnp.int32),
    )
    set_index = jnp.minimum(safe_rules.threshold[..., 0], max(len(rules.categories) - 1, 0))
    return safe_rules.with_sets(safe_rules.categories, set_index) if rules.categories.shape[-1] else safe_rules


def _prepare_traversal(kernel: str, keys: Keys, rules: KeyRules, **operands: tuple[Any, str]) -> KeyRules:
    rules = safe_to_walk(rules, keys)
    check_operands(
        kernel,
        features=(rules.feature, "int32 trees nodes"),
        thresholds=(rules.threshold, "uint32 trees nodes key_words"),
        missing_left=(rules.missing_left, "bool trees nodes"),
        is_categorical=(rules.is_categorical, "bool trees nodes"),
        categories=(rules.categories, "uint32 _ _"),
        left=(rules.left, "int32 trees nodes"),
        **describe_keys(keys),
        **operands,
    )
    return rules


def find_leaves(keys: Keys, rules: KeyRules) -> Int32[Array, "rows trees"]:
    rules = _prepare_traversal("find_leaves", keys, rules)
    return _dispatch(lambda kernel_set: kernel_set.find_leaves(keys, rules))


def add_leaf_values(
    scores: Scores,
    keys: Keys,
    rules: KeyRules,
    values: Float[Array, "trees nodes width"],
    n_trees: Int32[Array, ""],
    head_start: HeadStart | None = None,
) -> Scores:
    values = values.astype(scores.dtype)
    n_trees = jnp.minimum(n_trees, len(values)).astype(jnp.int32)
    rules = _prepare_traversal(
        "add_leaf_values",
        keys,
        rules,
        scores=(scores, "float32|float64 rows _"),
        values=(values, "float32|float64 trees nodes _"),
        tree_count=(n_trees, "int32"),
    )
    if not values.shape[2] or scores.shape[1] % values.shape[2]:
        raise ValueError(f"Leaves of shape {values.shape} do not fit scores of shape {scores.shape}.")
    return _dispatch(lambda kernel_set: kernel_set.add_leaf_values(scores, keys, rules, values, n_trees, head_start))
