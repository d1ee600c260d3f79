"""A `Dataset` from a source of batches: labels are kept, and features are read again when they are binned."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jboost.data.cuts import Cuts, with_room_for_gaps
from jboost.data.disk import moved_to
from jboost.data.row_values import concatenate_group_ids
from jboost.data.stream import Stream
from jboost.data.summary import Merger, Summary
from jboost.data.table import Table

_PARQUET_BATCH_VALUES = 1 << 23
_CHANGED = "The source gave other rows, or another order, when it was read again. It must give the same batches each time."


def _joined(name: str, parts: Sequence[Any]) -> Any:
    if len({jax.tree.structure(part) for part in parts}) > 1:
        raise ValueError(f"The batches differ in their {name}. Give it in all of them alike, or in none.")
    if name == "group" and parts[0] is not None:
        return concatenate_group_ids(parts)
    return jax.tree.map(lambda *arrays: np.concatenate([array for array in arrays if len(array)] or arrays), *parts)


def read_batch(dataset: Any, batch: Any) -> Any:
    if not isinstance(batch, dict | tuple | list) or (isinstance(batch, dict) and batch.keys() & {"missing", "cuts"}):
        raise TypeError("A batch must be a pair (X, y), or a dict of X, y, sample_weight, offset, group and extras.")
    return dataset(**batch) if isinstance(batch, dict) else dataset(*batch)


def read_batches(
    source: Any, dataset: Any, folder: Any, missing: float | None, cuts: Cuts | None
) -> tuple[Stream, dict[str, Any], Cuts | None]:
    """The features; the other arguments of the class `dataset`; and the `cuts`, made to cover the gaps of these rows."""
    if not callable(source) and (not isinstance(source, Iterable) or isinstance(source, Iterator)):
        raise TypeError(
            f"source is a {type(source).__name__}, which cannot be read twice. Pass a function that returns the batches."
        )
    if folder is not None and not os.path.isdir(folder):
        raise NotADirectoryError(f"cache is {folder!r}, which is not a folder. Make it first.")

    def batches() -> Iterator[Any]:
        return (read_batch(dataset, batch) for batch in (source() if callable(source) else source))

    merger, by_batch = Merger(), []
    for batch in batches():
        if batch.table.entries is not None:
            raise TypeError("A stream takes dense batches. Stack sparse ones with scipy.sparse.vstack, and pass that to Dataset.")
        if cuts is None:
            merger.add(Summary.of(batch.table, batch.sample_weight, missing))
        elif len(batch):
            batch.table.is_subset = True  # binning reads the batches again, and warns then
            cuts = with_room_for_gaps(cuts, batch.table.read_as(cuts.schema).has_missing())
        by_batch.append(jax.tree.map(np.array, batch.row_values()))  # a view would keep its whole batch alive
    if not by_batch:
        raise ValueError("The source has no batches.")
    values = moved_to(folder, {name: _joined(name, [own[name] for own in by_batch]) for name in by_batch[0]})
    labels = jax.tree.leaves(values["y"])[0]

    def tables() -> Iterator[Table]:
        start = 0
        for batch in batches():
            if not np.array_equal(jax.tree.leaves(batch.y)[0], labels[start : (start := start + len(batch))], equal_nan=True):
                raise ValueError(_CHANGED)
            yield batch.table
        if start != len(labels):
            raise ValueError(_CHANGED)

    return Stream(tables, len(labels), batch.table.width, folder, None if cuts else merger.result()), values, cuts


def parquet_batches(path: Any, features: Sequence[str] | None, roles: dict[str, Any]) -> Callable[[], Iterator[dict[str, Any]]]:
    """A source of the arguments of `Dataset`. `roles` has the names of the columns for each one."""
    import pyarrow
    import pyarrow.dataset

    files = path if isinstance(path, pyarrow.dataset.Dataset) else pyarrow.dataset.dataset(path, partitioning="hive")
    named = jax.tree.leaves(roles)
    indexes = (files.schema.pandas_metadata or {}).get("index_columns", [])
    features = [name for name in files.schema.names if name not in named + indexes] if features is None else list(features)
    if absent := [name for name in features + named if name not in files.schema.names]:
        raise ValueError(f"The files have no column {absent[0]!r}. They have {files.schema.names[:20]}.")
    options = {
        "columns": list(dict.fromkeys(features + named)),
        "batch_size": max(_PARQUET_BATCH_VALUES // len(files.schema), 1024),
    }

    def source() -> Iterator[dict[str, Any]]:
        # A row group at a time: a scan of whole files reads ahead without bound while its consumer is busy.
        for fragment in files.get_fragments():
            for group in fragment.split_by_row_group():
                for batch in group.to_batches(schema=files.schema, batch_readahead=0, **options):
                    table = pyarrow.Table.from_batches([batch])
                    yield {"X": table.select(features)} | jax.tree.map(
                        lambda names: table.select(names) if isinstance(names, list) else table[names],  # noqa: B023
                        roles,
                        is_leaf=lambda node: isinstance(node, list),
                    )
        pyarrow.default_memory_pool().release_unused()

    return source
