"""`KernelSet`: the loops over rows and bins that each platform implements.

All implementations return bitwise identical results. They sum float32 values as the integers `rint(value * scale)`, so
no sum depends on the order of its terms. None knows of losses, gains or hyperparameters.
"""

from types import ModuleType
from typing import Protocol

from jaxtyping import Array, Bool, Float, Float32, Int32, UInt, UInt32

from jboost.kernels.cells import CellLayout
from jboost.kernels.head_start import HeadStart
from jboost.kernels.layout import (
    BinRules,
    BinStore,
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

Values = Float32[Array, "rows channels"]
Scale = Float32[Array, " channels"]
Slots = Int32[Array, " nodes"]  # indices into a pool of histograms; -1 skips a node
RowIndex = Int32[Array, " rows"]


class KernelSet(Protocol):
    @property
    def int64(self) -> ModuleType:
        """The module that does 64-bit integer arithmetic on this platform."""

    def convert_bins(self, store: BinStore) -> BinStore:
        """Return the bins in the layout that `build_histograms` reads without a copy."""

    def materialize(self, values: Array) -> Array:
        """Return `values`, computed once. XLA would otherwise recompute them in each fusion that reads them."""

    def stack_gradients(self, first: Values, second: Values, channel_count: int) -> tuple[Values, Int32[Array, "channels 256"]]:
        """Return both side by side, zero-padded to `channel_count` (a power of two), and the counts of each biased exponent."""

    def sum_segments(self, summands: list[Summand]) -> list[Float[Array, "_ _"]]:
        """Sum matrices by segment over all shards; NaN where a value is not finite.

        The fixed-point scale leaves 62 bits for a column's largest value times its count of nonzero values.
        """

    def bin_features(
        self,
        keys: UInt32[Array, "_ _ words"],
        cuts: UInt32[Array, "features cuts words"],
        missing_bins: UInt[Array, " features"],
        is_categorical: Bool[Array, " features"],
        digits: Int32[Array, "features 2"],
        column_count: int,
        by_feature: bool,
    ) -> tuple[UInt[Array, "features rows"], UInt[Array, "blocks rows block_width"]]:
        """Return bin indices by column and in feature blocks. A numeric bin index counts the cuts at or below the key.

        `keys` is indexed by row first, or by feature if `by_feature`. `cuts` is padded with at least one `ABOVE_INFINITY`
        to a power of two from 256. `digits` maps features to the `column_count` columns of the blocks (see `bundles.py`).
        """

    def allocate_histograms(self, values: Values, slot_count: int, bin_count: int) -> Pool:
        """Return a pool for histograms of `values`, with undefined contents."""

    def build_histograms(
        self, pool: Pool, slots: Slots, store: BinStore, values: Values, scale: Scale, row_index: RowIndex, ranges: Ranges
    ) -> Pool:
        """Fill each slot with the sums of its range of `row_index`. There are 2, 4, 8 or 16 channels."""

    def scan_splits(
        self, pool: Pool, slots: Slots, sibling_slots: Slots, store: BinStore, ranking: Ranking | None
    ) -> tuple[Pool, ScanSums]:
        """Subtract each sibling slot from its slot in place, and lay out the result as split candidates.

        With a `ranking`, only the first best candidate of each tile is returned.
        """

    def scan_categorical_splits(
        self,
        pool: Pool,
        slots: Slots,
        totals: UInt32[Array, "nodes channels 2"],
        layout: CellLayout,
        choice: LevelChoice,
        ranking: Ranking | None,
    ) -> Picks:
        """Return two lists of split candidates for each categorical feature; with a `ranking`, only the first best of each.

        A cumulative feature lists its categories in ascending and in descending order of their keys, with running sums.
        Otherwise each category is a candidate alone, and in the second list together with the missing values.
        """

    def partition_rows(
        self, row_index: RowIndex, ranges: Ranges, store: BinStore, rules: BinRules
    ) -> tuple[RowIndex, Int32[Array, " nodes"]]:
        """Stably move the rows that go left to the front of each range, and return where they end."""

    def assign_leaves(
        self,
        row_index: RowIndex,
        ranges: Ranges,
        is_frontier: Bool[Array, " nodes"],
        left: Int32[Array, " nodes"],
        store: BinStore,
        rules: BinRules,
        row_count: Int32[Array, ""],
    ) -> Int32[Array, " rows"]:
        """Return each row's leaf, and 0 for padding. Frontier nodes are not partitioned: leaves, or parents of two leaves.

        Rows that `row_index` holds after the root's range, up to `row_count`, are routed from the root.
        """

    def find_leaves(self, keys: Keys, rules: KeyRules) -> Int32[Array, "rows trees"]:
        """Return each row's leaf in each tree."""

    def add_leaf_values(
        self,
        scores: Scores,
        keys: Keys,
        rules: KeyRules,
        values: Float[Array, "trees nodes leaf_size"],
        tree_count: Int32[Array, ""],
        traversal_plan: HeadStart | None,
    ) -> Scores:
        """Add the first `tree_count` trees in order. Trees narrower than the scores take the output groups in turn."""
