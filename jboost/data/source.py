"""The features behind a `Dataset` and its copies, cut and binned on demand and once for each `max_bin`."""

import dataclasses
import threading
from typing import Any

import jax
import numpy as np

from jboost import kernels
from jboost.data.binning import Binned, bin_features, find_cuts
from jboost.data.checksum import compute_checksum, compute_features_checksum
from jboost.data.cuts import Cuts, with_room_for_gaps
from jboost.data.row_values import read_weights
from jboost.data.stream import Stream
from jboost.data.summary import Summary
from jboost.data.table import Features, Schema, Table, learn_features
from jboost.kernels.backend import Backend
from jboost.support import is_traced

_binning = threading.RLock()
_MODIFIED_MESSAGE = "X was changed in place after this Dataset was made from it. Make a new Dataset from the changed data."


class FeatureSource:
    def __init__(self, table: Table | None, weights: Any, missing: float | None, given: Cuts | None = None) -> None:
        self.parent: FeatureSource | None = None  # has the cuts, if these rows are a subset that keeps them
        self.is_reusable = True  # False if it serves one fit only, and so needs no checksum
        self._checksums: tuple[int, int] | None = None  # of the weights and the features, when they were first cut
        self.table, self.missing, self.given = table, missing, given
        self.weights = None if is_traced(weights) else weights
        self.schema: Schema | None = given and given.schema
        self.bins: dict[int, Binned] = {}
        self.cuts: dict[int, Cuts] = {}
        self._files: list[Any] = []

    @property
    def folder(self) -> Any:
        return self.table.folder if isinstance(self.table, Stream) else None

    def summary(self, thread_count: int | None) -> Summary:
        assert self.table is not None
        if isinstance(self.table, Stream):
            return self.table.summary(self.weights, self.missing, thread_count)
        return Summary.of(self.table, self.weights, self.missing, thread_count)

    def get_cuts(self, max_bin: int, backend: Backend) -> Cuts:
        if max_bin not in self.cuts:
            self.cut(max_bin, backend)
        return self.cuts[max_bin]

    def _read_features(self, table: Table, cuts: Cuts | None) -> Features:
        if cuts is not None:
            return table.read_as(cuts.schema)
        if table.n_rows == 0:
            raise ValueError("X has no rows. Training needs at least one.")
        return learn_features(table, None if self.weights is None else self.weights > 0, self.missing)

    @property
    def _may_change(self) -> bool:
        """JAX arrays are immutable, and a stream could be checked only by reading it again."""
        return self.is_reusable and not isinstance(self.table, Stream | None) and not isinstance(self.table.matrix, jax.Array)

    def check_unchanged(self, backend: Backend) -> None:
        """Raise an error if X was modified in place since it was read. Modified weights only discard the cuts and bins."""
        table = self.table
        if table is None or not self._may_change:
            return
        if not table.has_same_layout():
            raise ValueError(_MODIFIED_MESSAGE)
        if self._checksums is None:
            return
        weights_checksum, features_checksum = self._checksums
        if self.weights is not None and compute_checksum([self.weights], backend.threads) != weights_checksum:
            read_weights(self.weights, table.n_rows)
            self._checksums = None
            self.schema = self.given and self.given.schema
            self.bins = {}
            self.cuts = {}
            return
        current = Table(table.source)
        current.is_subset = True  # the first read has warned of unmatched categories
        cuts = self.given or (next(iter(self.cuts.values())) if self.parent else None)
        features = self._read_features(current if table.sparse is None else current.as_sparse(), cuts)
        if compute_features_checksum(features, backend.threads) != features_checksum:
            raise ValueError(_MODIFIED_MESSAGE)

    def _record_checksums(self, features: Features, thread_count: int) -> None:
        if self._checksums is None and self._may_change:
            weights = [] if self.weights is None else [self.weights]
            self._checksums = compute_checksum(weights, thread_count), compute_features_checksum(features, thread_count)

    def cut(self, max_bin: int, backend: Backend) -> Features:
        """Put the cuts in `cuts`, and give the features as they read them."""
        if not isinstance(max_bin, int | np.integer) or max_bin < 2:
            raise ValueError(f"max_bin is {max_bin!r}. Pass an integer of at least 2.")
        if self.table is None:
            raise ValueError(
                f"This Dataset has passed through JAX with bins for max_bin={list(self.bins)}, not {max_bin}. "
                f"Call data.binned({max_bin}) before passing it to a transformed function."
            )
        if self.given is not None and self.given.max_bin != max_bin:
            raise ValueError(
                f"These cuts are for max_bin={self.given.max_bin}, but this fit needs {max_bin}. Pass data.cuts({max_bin})."
            )
        if self.parent is not None and max_bin not in self.cuts:
            self.cuts[max_bin] = self.parent.get_cuts(max_bin, backend)
        if self.given is None and isinstance(self.table, Stream) and max_bin not in self.cuts:
            self.cuts[max_bin] = self.summary(backend.threads).cuts(max_bin)
        known = self.cuts.get(max_bin, self.given)
        features = self._read_features(self.table, known)
        self._record_checksums(features, backend.threads)
        features, self.schema = features if backend.is_accelerator else features.on_host(), features.schema
        if max_bin not in self.cuts:
            self.cuts[max_bin] = (
                with_room_for_gaps(known, features.has_missing(backend.threads))
                if known
                else find_cuts(features, self.weights, max_bin, backend.threads)
            )
        return features

    def binned(self, max_bin: int, padded_rows: int, backend: Backend) -> Binned:
        with _binning, jax.core.eval_context():  # bins are constants, even when first needed inside `jit`
            if max_bin not in self.bins:
                features = self.cut(max_bin, backend)
                self.bins[max_bin], file = bin_features(features, self.cuts[max_bin], padded_rows, backend, self.folder)
                self._files.append(file)
            store = self.bins[max_bin].store
            # Once, rather than in every kernel call.
            if not is_traced(store) and (converted := kernels.convert_bins(store, backend)) is not store:
                self.bins[max_bin] = dataclasses.replace(self.bins[max_bin], store=converted)
            return self.bins[max_bin]
