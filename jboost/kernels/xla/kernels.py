"""`XlaKernels`: the reference `KernelSet`, in plain XLA."""

from types import ModuleType

from jax import lax
from jaxtyping import Array

from jboost.kernels.bundles import unbundled
from jboost.kernels.cells import CellLayout
from jboost.kernels.head_start import HeadStart
from jboost.kernels.layout import BinRules, BinStore, KeyRules, Keys, LevelChoice, Picks, Pool, Ranges, Ranking, ScanSums, Summand
from jboost.kernels.xla import histogram, routing, sums
from jboost.kernels.xla.style import REFERENCE


class XlaKernels:
    style = REFERENCE

    @property
    def int64(self) -> ModuleType:
        return self.style.wide

    def convert_bins(self, store: BinStore) -> BinStore:
        return unbundled(store)

    def materialize(self, values: Array) -> Array:
        return lax.optimization_barrier(values)

    def stack_gradients(self, first: Array, second: Array, channel_count: int) -> tuple[Array, Array]:
        return sums.join_channels(first, second, channels=channel_count, style=self.style)

    def sum_segments(self, summands: list[Summand]) -> list[Array]:
        return sums.segment_sums(summands, style=self.style)

    def bin_features(
        self,
        keys: Array,
        cuts: Array,
        missing_bins: Array,
        is_categorical: Array,
        digits: Array,
        column_count: int,
        by_feature: bool,
    ) -> tuple[Array, Array]:
        return routing.bin_keys(
            keys, cuts, missing_bins, is_categorical, digits, n_columns=column_count, by_feature=int(by_feature)
        )

    def allocate_histograms(self, values: Array, slot_count: int, bin_count: int) -> Pool:
        return histogram.new_pool(values, n_slots=slot_count, n_cells=bin_count)

    def build_histograms(
        self, pool: Pool, slots: Array, store: BinStore, values: Array, scale: Array, row_index: Array, ranges: Ranges
    ) -> Pool:
        return histogram.histogram(pool, slots, store, values, scale, row_index, ranges, style=self.style)

    def scan_splits(
        self, pool: Pool, slots: Array, sibling_slots: Array, store: BinStore, ranking: Ranking | None
    ) -> tuple[Pool, ScanSums]:
        return histogram.scan(pool, slots, sibling_slots, store, ranking, style=self.style)

    def scan_categorical_splits(
        self, pool: Pool, slots: Array, totals: Array, layout: CellLayout, choice: LevelChoice, ranking: Ranking | None
    ) -> Picks:
        return histogram.pick_levels(pool, slots, totals, layout, choice, ranking, style=self.style)

    def partition_rows(self, row_index: Array, ranges: Ranges, store: BinStore, rules: BinRules) -> tuple[Array, Array]:
        return routing.partition(row_index, ranges, store, rules, style=self.style)

    def assign_leaves(
        self,
        row_index: Array,
        ranges: Ranges,
        is_frontier: Array,
        left: Array,
        store: BinStore,
        rules: BinRules,
        row_count: Array,
    ) -> Array:
        return routing.label_rows(row_index, ranges, is_frontier, left, store, rules, row_count)

    def find_leaves(self, keys: Keys, rules: KeyRules) -> Array:
        return routing.find_leaves(keys, rules)

    def add_leaf_values(
        self, scores: Array, keys: Keys, rules: KeyRules, values: Array, tree_count: Array, traversal_plan: HeadStart | None
    ) -> Array:
        return routing.add_leaf_values(scores, keys, rules, values, tree_count, traversal_plan)
