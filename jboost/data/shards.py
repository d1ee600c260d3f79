"""Deals a data set's rows out to devices, and agrees with other hosts on how they are read."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from jboost.data.cuts import with_room_for_gaps
from jboost.data.dataset import Dataset, Place
from jboost.data.row_values import concatenate_group_ids
from jboost.data.summary import merged
from jboost.hosts import gather, refuse_unequal
from jboost.kernels.backend import Backend
from jboost.support import padded_row_count

MAX_ROWS = 2**31 - 1


class Shards(NamedTuple):
    whole: Dataset  # this process's rows
    parts: list[Dataset]  # for each of its devices
    n_rows: int  # in all processes
    first_row: int = 0

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        return [values if part.place is None else values[part.place.rows - self.first_row] for part in self.parts]

    def join(self, padded: list[Any]) -> np.ndarray:
        joined = np.concatenate([np.asarray(values)[: len(part)] for values, part in zip(padded, self.parts, strict=True)])
        places = [part.place.rows for part in self.parts if part.place is not None]
        return joined[np.argsort(np.concatenate(places))] if places else joined


def _with_common_types(data: Dataset, backend: Backend) -> Dataset:
    """One host's labels may be whole numbers and another's not, and an empty host's say nothing."""
    values = data.row_values() | {"group": None}
    leaves, structure = jax.tree.flatten(values)
    refuse_unequal(backend, "what their data sets hold", (str(structure), data.group is None))
    kinds = gather(backend, [leaf[:0] for leaf in leaves] if len(data) else None)
    if not any(kinds):
        raise ValueError("No process has any rows. At least one is needed.")
    blanks = [np.concatenate(own) for own in zip(*filter(None, kinds), strict=True)]
    changed = [leaf.astype(blank.dtype, copy=False) if len(leaf) else blank for leaf, blank in zip(leaves, blanks, strict=True)]
    common, table = jax.tree.unflatten(structure, changed), data.table
    if any(gather(backend, table.sparse is not None)):
        table = table.as_sparse()
    return data.changed(table=table, **{name: common[name] for name in ("y", "sample_weight", "offset", "extras")})


def _overall_groups(data: Dataset, backend: Backend) -> np.ndarray | None:
    """Each row's group, numbered as it would be if one process had all rows."""
    if data.group is None or not backend.spans_hosts:
        return data.group
    own, numbers = np.unique(data.row_values()["group"], return_inverse=True)
    ids, counts = np.unique(concatenate_group_ids(gather(backend, own)), return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"The group {ids[counts.argmax()].item()!r} has rows in several processes. Give each group to one.")
    return np.searchsorted(ids, own.astype(ids.dtype))[numbers].astype(np.int32)


def _deal(data: Dataset, n_parts: int) -> list[Any]:
    """Rows of about equal number for each part. A group goes where its first row would."""
    if data.group is None or n_parts == 1:
        return [slice(*ends) for ends in itertools.pairwise(len(data) * part // n_parts for part in range(n_parts + 1))]
    _, firsts, sizes = np.unique(data.group, return_index=True, return_counts=True)
    order, part_of = np.argsort(firsts), np.zeros(len(sizes), int)
    part_of[order] = (np.cumsum(sizes[order]) - sizes[order]) * n_parts // max(len(data), 1)
    return [np.flatnonzero(part_of[data.group] == part) for part in range(n_parts)]


def shard(data: Dataset, backend: Backend, max_bin: int | None = None) -> Shards:
    """With a `max_bin`, all parts have the same cut points and categories."""
    data.check_unchanged(backend)
    if backend.mesh is None:
        return Shards(data, [data], len(data))
    counts, process = gather(backend, len(data)), jax.process_index() * backend.spans_hosts
    if sum(counts) > MAX_ROWS:
        raise ValueError(f"There are {sum(counts):,} rows in all; the limit is {MAX_ROWS:,}.")
    data = _with_common_types(data, backend) if backend.spans_hosts else data
    if max_bin is not None and all(gather(backend, data.has_cuts) if backend.spans_hosts else [True]):
        cuts = data.cuts(max_bin)
        refuse_unequal(backend, "their cuts, by checksum", cuts.checksum())
        data = data.changed(cuts=with_room_for_gaps(cuts, np.any(gather(backend, cuts.has_missing), axis=0)))
    elif max_bin is not None:
        data = data.changed(cuts=merged(gather(backend, data.summary(backend.threads)), backend.threads).cuts(max_bin))
    rows, groups = np.arange(len(data), dtype=np.int32) + sum(counts[:process]), _overall_groups(data, backend)
    dealt = _deal(data, len(backend.mesh.local_devices))
    parts = [data.take(own, keeps_cuts=True) for own in dealt]
    sizes = [(len(part), np.zeros(0, int) if part.group is None else np.bincount(part.group)) for part in parts]
    lengths, group_sizes = zip(*itertools.chain(*gather(backend, sizes)), strict=True)
    for part, own in zip(parts, dealt, strict=True):
        part.place = Place(rows[own], None if groups is None else groups[own], padded_row_count(max(lengths)), group_sizes)
    return Shards(data, parts, sum(counts), sum(counts[:process]))


def all_labels(shards: Shards, backend: Backend) -> tuple[Dataset, np.ndarray | None]:
    """What metrics read of every process's rows; and where each row lies among the padded rows of all shards."""
    places = [part.place for part in shards.parts if part.place is not None]
    if not places:
        return shards.whole, None
    positions = np.zeros(padded_row_count(shards.n_rows), np.int32)
    for number, rows in enumerate(itertools.chain(*gather(backend, [place.rows for place in places]))):
        positions[rows] = number * places[0].padded_rows + np.arange(len(rows))
    own = shards.whole.row_values() | {"offset": None, "group": _overall_groups(shards.whole, backend)}
    values = jax.tree.map(lambda *parts: np.concatenate(parts), *gather(backend, own))
    return Dataset(np.broadcast_to(0, (shards.n_rows, 1)), **values), positions
