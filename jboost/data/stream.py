"""Features that are read a batch at a time, as often as they are needed, and never held whole."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jboost.data.summary import Merger, Summary
from jboost.data.table import Features, Schema, Table


@dataclasses.dataclass
class Stream(Table):
    tables: Callable[[], Iterator[Table]]
    n_rows: int
    width: int
    folder: Any  # for the bins; None keeps them in memory
    known_summary: Summary | None = None
    sparse = entries = matrix = None

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.n_rows, self.width

    def _spans(self) -> Iterator[tuple[int, Table]]:
        start = 0
        for table in self.tables():
            table.is_subset |= start > 0  # only the first batch warns of unmatched categories
            yield start, table
            start += table.n_rows

    def take(self, rows: np.ndarray | slice) -> "Stream":
        kept = np.arange(self.n_rows)[rows]
        if (np.diff(kept) < 0).any():
            raise ValueError(
                "A stream is read in order, so its rows cannot be rearranged. Keep the rows of a group or fold in order."
            )

        def tables() -> Iterator[Table]:
            for start, table in self._spans():
                yield table.take(kept[slice(*np.searchsorted(kept, [start, start + table.n_rows]))] - start)

        return Stream(tables, len(kept), self.width, self.folder)

    def summary(self, weights: np.ndarray | None, missing: float | None, thread_count: int | None) -> Summary:
        if self.known_summary is None:
            merger = Merger(thread_count)
            for start, table in self._spans():
                merger.add(
                    Summary.of(table, None if weights is None else weights[start : start + table.n_rows], missing, thread_count)
                )
            self.known_summary = merger.result()
        return self.known_summary

    def read_as(self, schema: Schema) -> "StreamFeatures":
        return StreamFeatures(schema, self.n_rows, [], stream=self)


@dataclasses.dataclass(frozen=True)
class StreamFeatures(Features):
    stream: Any = None

    def _batches(self) -> Iterator[tuple[int, Features]]:
        return ((start, table.read_as(self.schema).on_host()) for start, table in self.stream._spans() if table.n_rows)

    def has_missing(self, thread_count: int = 1) -> np.ndarray:
        return np.any(
            [np.zeros(len(self.schema.levels), bool), *(batch.has_missing(thread_count) for _, batch in self._batches())], axis=0
        )

    def bits(self, start: int, stop: int, padded_rows: int) -> np.ndarray:
        """Batches may differ in their types, so all are widened."""
        bits = np.zeros((padded_rows, len(self.schema.levels), 2), np.uint32)
        for first, batch in self._batches():
            if (low := max(start, first)) < (high := min(stop, first + batch.n_rows)):
                bits[low - start : high - start] = batch.widened().bits(low - first, high - first, high - low)
        return bits

    def blocks(self, is_large: bool = False) -> Iterator[tuple[int, int, Any]]:
        for first, batch in self._batches():
            for start, stop, bits in batch.blocks(is_large):
                # A view may still be in use when the source fills its buffer again.
                yield first + start, first + stop, bits if batch.columns else bits.copy()
