"""Summaries of features, which merge across batches and hosts, and from which cut points are picked."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jboost.data.cuts import Cuts, bin_edges, bins_for_values, cap_at_one_bin, make_cuts, sorted_without_nan
from jboost.data.encoding import sorted_levels
from jboost.data.schema import Schema
from jboost.data.sparse import weighted_columns
from jboost.data.table import Table, learn_features
from jboost.data.thresholds import BinBounds, find_resolution
from jboost.kernels.threads import resolve_thread_count
from jboost.support import in_threads

SKETCH_POINTS = 8192
FAN_IN = 4


class Sketch(NamedTuple):
    """A weighted quantile sketch: distinct values in ascending order, each with the weight from it up to the next.

    Each time that it is thinned, the weight below any value grows by less than `1 / SKETCH_POINTS` of all.
    """

    values: np.ndarray
    weights: np.ndarray
    resolution: float = np.inf  # the least distance between two values, as of the thinnings so far

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None) -> "Sketch":
        if weights is None:
            ordered = sorted_without_nan(values)
            firsts = np.arange(SKETCH_POINTS) * len(ordered) // SKETCH_POINTS
            points = ordered[firsts] if len(ordered) > SKETCH_POINTS else np.zeros(2)
            if (points[1:] > points[:-1]).all():  # no value is frequent
                repeated = np.flatnonzero(ordered[firsts - 1] == points)
                firsts[repeated] = np.searchsorted(ordered, points[repeated])
                return cls(points.astype(np.float64), np.diff(firsts, append=float(len(ordered))), find_resolution(ordered))
            weights = np.ones(len(ordered))
        else:
            kept = np.flatnonzero((weights > 0) & (values == values))
            order = kept[np.argsort(values[kept], kind="stable")]
            ordered, weights = values[order], weights[order].astype(np.float64)
        if not len(ordered):
            return cls(np.zeros(0), np.zeros(0))
        firsts = np.append(0, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)
        return cls(ordered[firsts].astype(np.float64), np.add.reduceat(weights, firsts))._thinned()

    def _thinned(self) -> "Sketch":
        if len(self.values) <= SKETCH_POINTS:
            return self
        masses = cap_at_one_bin(self.weights, SKETCH_POINTS)
        steps = np.ceil(np.cumsum(masses) * (SKETCH_POINTS / masses.sum()))
        kept = np.flatnonzero((np.diff(steps, prepend=0) > 0) | (masses < self.weights))
        return Sketch(self.values[kept], np.add.reduceat(self.weights, kept), find_resolution(self.values))

    def find_bin_bounds(self, n_bins: int) -> BinBounds:
        return BinBounds.from_sorted(self.values, bin_edges(self.values, self.weights, n_bins), self.resolution)


def _merge_sketches(sketches: Sequence[Sketch]) -> Sketch:
    values, weights, resolutions = zip(*sketches, strict=True)
    joint = Sketch.of(np.concatenate(values), np.concatenate(weights))
    return joint._replace(resolution=min(joint.resolution, *resolutions))


@dataclasses.dataclass(frozen=True)
class Summary:
    schema: Schema
    has_missing: np.ndarray
    sketches: list[Sketch]  # empty for categorical features

    @classmethod
    def of(cls, table: Table, weights: np.ndarray | None, missing: float | None, thread_count: int | None = None) -> "Summary":
        features = learn_features(table, None if weights is None else weights > 0, missing).on_host()
        weights = None if weights is None else np.asarray(weights)

        def sketch_of(feature: int) -> Sketch:
            is_numeric = features.schema.levels[feature] is None
            return Sketch.of(features.numbers(feature), weights) if is_numeric else Sketch.of(np.zeros(0), None)

        if features.sparse is not None:
            columns = features.sparse_columns
            sketches = [Sketch.of(*column) for column in weighted_columns(columns, features.entry_values(columns), weights)]
        else:
            sketches = in_threads(sketch_of, range(table.width), thread_count or resolve_thread_count())
        return cls(features.schema, features.has_missing(), sketches)

    def cuts(self, max_bin: int) -> Cuts:
        if max_bin > SKETCH_POINTS:
            raise ValueError(
                f"Streams and several hosts take at most {SKETCH_POINTS:,} bins for a feature. "
                "Lower max_bin, with tree_method='hist'."
            )
        limits = bins_for_values(max_bin, self.has_missing)
        bounds = [sketch.find_bin_bounds(limit) for sketch, limit in zip(self.sketches, limits, strict=True)]
        return make_cuts(self.schema, bounds, self.has_missing, max_bin)


def merged(summaries: Sequence[Summary], thread_count: int | None = None) -> Summary:
    """Columns are matched to those of the first."""
    schema, parts = summaries[0].schema, []
    if len(summaries) == 1:
        return summaries[0]
    for one in summaries:
        positions = schema.positions_in(one.schema.names, len(one.sketches))
        if len(one.sketches) > len(positions):
            raise ValueError("Some batches or processes have columns that the first lacks. Give all the same columns.")
        parts.append([(one.schema.levels[place], one.has_missing[place], one.sketches[place]) for place in positions])
    by_feature = [tuple(zip(*by_part, strict=True)) for by_part in zip(*parts, strict=True)]
    sketches = in_threads(lambda own: _merge_sketches(own[2]), by_feature, thread_count or resolve_thread_count())
    all_levels, has_missing = [], []
    for feature, (levels, gaps, _) in enumerate(by_feature):
        is_categorical = any(known is not None for known in levels)
        if is_categorical and len(sketches[feature].values):
            raise TypeError(f"{schema.label(feature)} has numbers in some rows and categories in others. Give it one type.")
        joint = {level for known in levels for level in known or ()}
        all_levels.append(sorted_levels(joint, schema.label(feature)) if is_categorical else None)
        has_missing.append(any(gaps))
    for summary in summaries[1:]:
        schema = dataclasses.replace(schema, types=schema.merge_types(summary.schema))
    return Summary(dataclasses.replace(schema, levels=tuple(all_levels)), np.array(has_missing), sketches)


class Merger:
    """Merges summaries a few at a time, so memory and the error grow only with the log of their number."""

    def __init__(self, thread_count: int | None = None) -> None:
        self._thread_count = thread_count
        self._waiting: list[tuple[int, Summary]] = []

    def add(self, summary: Summary, height: int = 0) -> None:
        self._waiting.append((height, summary))
        if len(self._waiting) >= FAN_IN and self._waiting[-FAN_IN][0] == height:
            self._waiting, last = self._waiting[:-FAN_IN], self._waiting[-FAN_IN:]
            self.add(merged([one for _, one in last], self._thread_count), height + 1)

    def result(self) -> Summary:
        return merged([one for _, one in self._waiting], self._thread_count)
