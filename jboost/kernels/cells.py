"""Where each feature's codes lie in a histogram, and its split candidates in the output of a scan."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jboost.support import AnyArray, ceil_div, pytree, round_up, static


@pytree
class CellLayout:
    """Where each feature lies in a histogram, and in the output of `scan`.

    A histogram has one cell for each code of each feature. Codes below `n_values` are values; the
    code `n_values`, where a feature has that many cells and one more, is the missing value.

    A numeric feature has one run of split candidates that sums its values upwards and, if it has
    missing values, a second that sums them downwards. Each run starts a new tile. A categorical
    feature has a row of per-level sums instead, in a group of features with as many padded levels.
    Only padded sizes are static, so similar data sets share compiled code.
    """

    offsets: Int32[AnyArray, " features+1"]
    n_values: Int32[AnyArray, " features"]
    is_categorical: Bool[AnyArray, " features"]
    run_starts: Int32[AnyArray, "features 2"]  # first candidate, or first level; -1 for no run
    tile_runs: Int32[AnyArray, " tiles"]  # 2 * feature + direction; -1 for an unused tile
    categorical: Int32[AnyArray, " _"]  # the categorical features, ascending
    group_features: tuple[Int32[AnyArray, " _"], ...]
    group_levels: tuple[int, ...] = static()
    n_cells: int = static()
    max_codes: int = static()  # of one feature
    tile: int = static()

    @property
    def code_dtype(self) -> np.dtype:
        return np.min_scalar_type(self.max_codes - 1)

    @property
    def n_levels(self) -> int:
        return sum(len(features) * levels for features, levels in zip(self.group_features, self.group_levels, strict=True))

    def tile_places(self) -> tuple[Int32[Array, " tiles"], Int32[Array, " tiles"], Int32[Array, " tiles"]]:
        """Each tile's feature, whether its run goes downwards, and the step of the run at which it starts."""
        feature, downwards = jnp.maximum(self.tile_runs, 0) >> 1, self.tile_runs & 1
        return feature, downwards, jnp.arange(len(feature), dtype=jnp.int32) * self.tile - self.run_starts[feature, downwards]

    def level_groups(self, levels: Array) -> list[Array]:
        """Split a last axis of levels into one array `(..., features, levels)` for each group."""
        groups, start = [], 0
        for features, n_levels in zip(self.group_features, self.group_levels, strict=True):
            groups.append(
                levels[..., start : start + len(features) * n_levels].reshape(*levels.shape[:-1], len(features), n_levels)
            )
            start += len(features) * n_levels
        return groups

    @property
    def category_words(self) -> int:
        """Words in a set of categories, which has a bit for the missing code too."""
        return ceil_div(max(self.group_levels, default=0), 32)


def _padded_levels(n_levels: int) -> int:
    return round_up(max(int(n_levels) + 1, 32))


def category_words(level_counts: list[int]) -> int:
    return max(map(_padded_levels, level_counts), default=0) // 32


def lay_out_cells(n_values: np.ndarray, has_missing: np.ndarray, is_categorical: np.ndarray) -> CellLayout:
    offsets = np.concatenate([[0], np.cumsum(n_values + has_missing)])
    run_lengths = (np.stack([n_values, n_values * has_missing], axis=1) * ~is_categorical[:, None]).ravel()
    # A tile costs about as much as 16 candidates, on top of its own.
    tile = min((8, 32, 64, 256), key=lambda size: ceil_div(run_lengths, size).sum() * (size + 16))
    tile_counts = ceil_div(run_lengths, tile)
    run_starts = np.where(run_lengths > 0, (np.cumsum(tile_counts) - tile_counts) * tile, -1).reshape(-1, 2)
    tile_runs = np.full(round_up(max(int(tile_counts.sum()), 1), steps=16), -1)
    tile_runs[: tile_counts.sum()] = np.repeat(np.arange(len(run_lengths)), tile_counts)

    padded_levels = np.array([_padded_levels(count) for count in n_values]) * is_categorical
    group_levels = tuple(np.unique(padded_levels[is_categorical]).tolist())
    groups = [np.flatnonzero(padded_levels == levels) for levels in group_levels]
    if groups:
        in_order = np.concatenate(groups)
        run_starts[in_order, 0] = np.cumsum(padded_levels[in_order]) - padded_levels[in_order]
    tables: list = [
        np.asarray(table, np.int32)
        for table in (offsets, n_values, run_starts, tile_runs, np.flatnonzero(is_categorical), *groups)
    ]
    return CellLayout(
        offsets=tables[0],
        n_values=tables[1],
        is_categorical=is_categorical,
        run_starts=tables[2],
        tile_runs=tables[3],
        categorical=tables[4],
        group_features=tuple(tables[5:]),
        group_levels=group_levels,
        n_cells=round_up(max(int(offsets[-1]), 1), steps=4),
        max_codes=round_up(int((n_values + has_missing).max(initial=256))),
        tile=tile,
    )
