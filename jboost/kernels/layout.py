"""The arrays that kernels share: binned features, sums, and rules that route rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt, UInt32

from jboost.kernels.cells import CellLayout
from jboost.support import AnyArray, ceil_div, pytree, static

MAX_CODES = 1 << 16
_STRIP_FEATURES = 32


def strip_shape(n_features: int) -> tuple[int, int]:
    """The number of strips and the features in each. Rows of a strip are short enough to share a cache line."""
    strips = ceil_div(n_features, _STRIP_FEATURES)
    return strips, ceil_div(n_features, strips)


def as_strips(codes: UInt[Array, "rows columns"], width: int | None = None) -> UInt[Array, "strips rows strip_features"]:
    """`width` defaults to the narrowest that needs no more strips."""
    width = width or strip_shape(codes.shape[1])[1]
    n_strips = ceil_div(codes.shape[1], width)
    return (
        jnp.pad(codes, ((0, 0), (0, n_strips * width - codes.shape[1]))).reshape(len(codes), n_strips, width).transpose(1, 0, 2)
    )


class SparseBins(NamedTuple):
    """The cells of each row's entries, in ascending order. A feature that a row does not list has its absent code."""

    cells: Int32[AnyArray, " entries"]
    row_starts: Int32[AnyArray, " rows+1"]
    absent_codes: Int32[AnyArray, " features"]
    # The same entries by feature.
    column_starts: Int32[AnyArray, " features+1"]
    column_rows: Int32[AnyArray, " entries"]
    column_codes: Int32[AnyArray, " entries"]


class Bundles(NamedTuple):
    """Runs of features. A joint code has a digit for each of them, with the first feature's lowest."""

    starts: Int32[AnyArray, " bundles+1"]
    offsets: Int32[AnyArray, " bundles+1"]  # of the joint codes, as `CellLayout.offsets`


@pytree
class HostBins:
    """Strips that stay on the host. `jboost.kernels.blocks` knows them by their handle."""

    handle: Int32[AnyArray, ""]
    shape: tuple[int, ...] = static()
    dtype: np.dtype = static()
    block_rows: int = static()


@pytree
class BinStore:
    """Bin codes. Dense ones are held twice: by column for partitioning, and in row-major strips for histograms."""

    columns: UInt[AnyArray, "features rows"]  # None, like `strips`, if the bins are sparse or on the host
    strips: UInt[AnyArray, "strips rows strip_features"] | None
    layout: CellLayout
    sparse: SparseBins | None = None
    active: Bool[AnyArray, " features"] | None = None  # the sums of other features are undefined
    on_host: HostBins | None = None
    bundles: Bundles | None = None  # what the columns of `strips` hold, if not features

    @property
    def n_rows(self) -> int:
        """Padding included."""
        if self.on_host is not None:
            return self.on_host.shape[1]
        return self.columns.shape[1] if self.sparse is None else len(self.sparse.row_starts) - 1


@pytree
class SparseKeys:
    """Rows that list their features in ascending order. The last key is that of every absent one."""

    keys: UInt32[AnyArray, "entries words"]
    features: Int32[AnyArray, " entries"]
    row_starts: Int32[AnyArray, " rows+1"]
    n_features: int = static()

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.row_starts) - 1, self.n_features, self.keys.shape[1]

    def __len__(self) -> int:
        return self.shape[0]


@pytree
class Summand:
    """Values to be summed by segment. One segment needs no `segments`."""

    values: Float[AnyArray, " rows *shape"]
    segments: Int32[AnyArray, " _"]
    n_segments: int = static()

    @classmethod
    def whole(cls, values: Array) -> "Summand":
        return cls(values, jnp.zeros(1, jnp.int32), 1)


class Ranges(NamedTuple):
    """Disjoint spans of the row order, one for each node."""

    start: Int32[AnyArray, " nodes"]
    stop: Int32[AnyArray, " nodes"]


class BinRules(NamedTuple):
    """A row goes left if its code is below `bin`, or is in `categories` for a categorical feature."""

    feature: Int32[AnyArray, " nodes"]
    bin: Int32[AnyArray, " nodes"]
    missing_left: Bool[AnyArray, " nodes"]
    categories: UInt32[AnyArray, "nodes words"]


class KeyRules(NamedTuple):
    """Trees over keys. The right child follows the left one. A categorical node's threshold is its row in `categories`."""

    feature: Int32[AnyArray, "trees nodes"]
    threshold: UInt32[AnyArray, "trees nodes key_words"]
    missing_left: Bool[AnyArray, "trees nodes"]
    is_categorical: Bool[AnyArray, "trees nodes"]
    categories: UInt32[AnyArray, "sets words"]
    left: Int32[AnyArray, "trees nodes"]  # 0 in a leaf

    @classmethod
    def from_node_bitsets(
        cls,
        feature: AnyArray,
        threshold: AnyArray,
        missing_left: AnyArray,
        is_categorical: AnyArray,
        bitsets: AnyArray,
        left: AnyArray,
    ) -> "KeyRules":
        """`bitsets` has a set of categories for every node."""
        set_index = jnp.arange(left.size, dtype=jnp.uint32).reshape(left.shape)
        rules = cls(feature, threshold, missing_left, is_categorical, None, left)
        return rules.with_sets(bitsets.reshape(left.size, bitsets.shape[-1]), set_index)

    def with_sets(self, categories: Array, set_index: UInt32[Array, "trees nodes"]) -> "KeyRules":
        threshold = jnp.where(self.is_categorical[..., None], set_index[..., None], self.threshold)
        return self._replace(threshold=threshold, categories=categories)

    def map_nodes(self, function: Callable[[AnyArray], AnyArray]) -> "KeyRules":
        """Apply `function` to each array that has an entry for every node."""
        return jax.tree.map(function, self._replace(categories=None))._replace(categories=self.categories)


class LevelChoice(NamedTuple):
    """Which levels of the categorical `features` become split candidates."""

    keys: Float32[AnyArray, "nodes levels"]  # laid out like `ScanSums.levels` and finite
    features: Int32[AnyArray, " group"]  # all categorical ones, in ascending order
    n_picks: Int32[AnyArray, " group"]
    cumulative: Bool[AnyArray, " group"]
    costs: Float32[AnyArray, "nodes group room"]  # taken off a `Ranking`'s score at each place; `room` is a multiple of 8


class Picks(NamedTuple):
    """Two lists for each categorical feature. Undefined for a node with no slot."""

    levels: Int32[AnyArray, "nodes group 2 room"]  # padded with -1
    sides: Float32[AnyArray, "nodes 2 channels group 2 _"]  # the sums of the levels, and of the rest
    places: Int32[AnyArray, "nodes group 2"] | None  # after a `Ranking`: where the one candidate left in each list was


class ScanSums(NamedTuple):
    """Exact integer sums, each rounded once to float32. Undefined for a node with no slot."""

    sides: Float32[AnyArray, "nodes 2 channels tiles tile"]  # a run's sum so far, and the rest of the node
    levels: Float32[AnyArray, "nodes channels levels"]
    totals: UInt32[AnyArray, "nodes channels 2"]  # not rounded: the two words of an int64
    has_missing: Bool[AnyArray, "nodes features"]  # whether missing values add anything to a histogram
    places: Int32[AnyArray, "nodes tiles"] | None = None  # after a `Ranking`: where the one candidate left in each tile was


@pytree
class Ranking:
    """`score(sides, totals, terms, is_simple=)` rates candidates, none below 0. It is elementwise arithmetic."""

    terms: Float32[Array, " terms"]
    is_simple: Bool[Array, ""]  # whether a cheaper form gives the same scores
    score: Callable[..., Array] = static()


# An int64 is held as two words, low and high, so that it can pass through code that runs with x64 off.
Pool = UInt32[Array, "slots cells channels 2"]
Scores = Float[Array, "rows outputs"]
Keys = UInt32[Array, "rows features words"] | SparseKeys


def wide_to_float(words: UInt32[Array, "*shape 2"]) -> Float32[Array, "*shape"]:
    low, high = (lax.bitcast_convert_type(words[..., word], jnp.int32) for word in (0, 1))
    return (high + (low < 0).astype(jnp.int32)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
