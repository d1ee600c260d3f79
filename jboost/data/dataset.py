"""`Dataset`: features, and all that belongs to each row."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jboost.data.batches import parquet_batches, read_batches
from jboost.data.binning import Binned
from jboost.data.cuts import Cuts
from jboost.data.frames import check_index_alignment
from jboost.data.row_values import Groups, read_groups, read_offset, read_tree, read_weights, refuse_rows
from jboost.data.source import FeatureSource
from jboost.data.summary import Summary
from jboost.data.table import Schema, Table
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.keys import to_keys
from jboost.kernels.layout import Keys
from jboost.support import is_traced, padded_row_count

DEFAULT_MAX_BIN = 256
_KEEP: Any = object()
_to_keys = jax.jit(to_keys)


class Place(NamedTuple):
    """Where a shard lies among all shards."""

    rows: np.ndarray  # each row's number among all rows
    groups: np.ndarray | None  # and its group's among all groups
    padded_rows: int
    group_sizes: tuple[np.ndarray, ...]  # of every shard


@jax.tree_util.register_pytree_node_class
class Dataset:
    """Features plus all that belongs to a row. It refers to the arrays that it is given, and copies none.

    A fit raises an error if `X` was changed in place after it was binned.

    Args:
        X: A NumPy, JAX or SciPy sparse matrix, or a pandas, Polars or Arrow frame. NaN and null are missing values.
            Strings and categories are categorical features.
        y: Labels: an array with a row for each row of `X`, or a dict or tuple of such arrays.
        sample_weight: A weight of 2 acts like a repeated row, and 0 like an absent one.
        offset: Added to the raw scores, such as the log of an exposure.
        group: An id for each row, in any order, for losses and metrics that compare the rows of a group.
        extras: Arrays by name. The loss gets each row's entry as a keyword argument.
        missing: A number that stands for a gap in numeric features. With 0, so does an absent entry of a sparse matrix.
        cuts: Cut points and categories from another data set's `cuts()`, in place of these rows' own.
    """

    place: Place | None = None

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        offset: Any = None,
        group: Any = None,
        extras: Mapping[str, Any] | None = None,
        missing: float | None = None,
        cuts: Cuts | None = None,
    ) -> None:
        _refuse_other_cuts(cuts, missing)
        if is_traced(X):
            raise TypeError("X is a traced array, which cannot be binned. Build the Dataset outside jit, vmap or grad.")
        extras = _convert_extras(extras)
        table = Table.of(X)
        check_index_alignment(X=table, y=y, sample_weight=sample_weight, offset=offset, group=group, extras=extras)
        self.n_rows: int = table.n_rows
        self.offset = None if offset is None else read_offset(offset, self.n_rows)
        self._groups = None if group is None else read_groups(group, self.n_rows)
        self.extras = read_tree(extras, "extras", self.n_rows)
        self._set_labels(y, sample_weight)
        self._source = FeatureSource(table, self.sample_weight, cuts.schema.missing if cuts else _read_missing(missing), cuts)

    @classmethod
    def from_batches(cls, source: Any, *, cache: Any = None, missing: float | None = None, cuts: Cuts | None = None) -> "Dataset":
        """A data set that never holds its raw features. It keeps the labels, and reads the batches again to bin them.

        Args:
            source: A function that returns the batches, the same ones at each call; or a list of them.
                A batch is a pair `(X, y)`, or a dict of the arguments of `Dataset`.
            cache: A folder for the bins. Without one they are held in memory.
        """
        _refuse_other_cuts(cuts, missing)
        stream, values, cuts = read_batches(source, cls, cache, _read_missing(missing), cuts)
        # `changed` takes the cuts as final, which saves a read for gaps.
        return cls(stream, **values, missing=missing, cuts=cuts).changed(cuts=cuts)

    @classmethod
    def from_parquet(
        cls,
        path: Any,
        y: Any,
        *,
        features: Sequence[str] | None = None,
        sample_weight: str | None = None,
        offset: Any = None,
        group: str | None = None,
        extras: Sequence[str] = (),
        **options: Any,
    ) -> "Dataset":
        """`from_batches` for a Parquet file, a folder or list of them, or a `pyarrow.dataset.Dataset`.

        Args:
            y: The name of a column, as for the keywords after it. A list of names gives a matrix, and a tuple a tuple.
            features: By default, all columns that are not named otherwise.
            **options: The keywords of `from_batches`.
        """
        roles = {
            "y": y,
            "sample_weight": sample_weight,
            "offset": offset,
            "group": group,
            "extras": {name: name for name in extras},
        }
        return cls.from_batches(parquet_batches(path, features, roles), **options)

    def _set_labels(self, y: Any, sample_weight: Any) -> None:
        if y is None:
            raise ValueError("y is None. Pass the labels.")
        self.y = read_tree(y, "y", self.n_rows)
        self.sample_weight = None if sample_weight is None else read_weights(sample_weight, self.n_rows)

    def check_values(self) -> None:
        """Refuse gaps where no loss could use them. A NaN in a vector or a tree of labels is left to the loss."""
        if is_traced(self.sample_weight):
            return
        counted = np.ones(self.n_rows, bool) if self.sample_weight is None else np.asarray(self.sample_weight) > 0
        if self.n_rows and not counted.any():
            raise ValueError("sample_weight is 0 in every row. Give some rows a positive weight.")
        advice = "Drop the row, fill it in, or give it weight 0."
        if getattr(self.y, "ndim", 0) == 1 and not is_traced(self.y):
            refuse_rows(np.isnan(self.y) & counted, self.y, "y", advice)
        if self.offset is not None and not is_traced(self.offset):
            refuse_rows((~np.isfinite(self.offset).T & counted).T, self.offset, "offset", advice)

    def replace(self, *, y: Any = _KEEP, sample_weight: Any = _KEEP, offset: Any = _KEEP, extras: Any = _KEEP) -> "Dataset":
        """A copy with other labels, weights, offsets or extras, and the same bins."""
        extras = self.extras if extras is _KEEP else _convert_extras(extras)
        check_index_alignment(X=self._source.table, y=y, sample_weight=sample_weight, offset=offset, extras=extras)
        changed = copy.copy(self)
        changed._set_labels(self.y if y is _KEEP else y, self.sample_weight if sample_weight is _KEEP else sample_weight)
        changed.extras = read_tree(extras, "extras", self.n_rows)
        if offset is not _KEEP:
            changed.offset = None if offset is None else read_offset(offset, self.n_rows)
        return changed

    def row_values(self) -> dict[str, Any]:
        """All but the features, as the arguments of `Dataset`."""
        ids = None if self._groups is None else self._groups.ids[self._groups.numbers]
        return {"y": self.y, "sample_weight": self.sample_weight, "offset": self.offset, "group": ids, "extras": self.extras}

    def changed(self, *, table: Table | None = None, cuts: Cuts | None = None, **row_values: Any) -> "Dataset":
        """A copy that is binned anew. Its `cuts` must cover the gaps of its rows."""
        changed = copy.copy(self)
        vars(changed).update(row_values)
        changed._source = FeatureSource(
            table or self.table, changed.sample_weight, self._source.missing, cuts or self._source.given
        )
        changed._source.is_reusable = self._source.is_reusable
        changed._source.parent = None if cuts else self._source.parent
        changed._source.cuts = {cuts.max_bin: cuts} if cuts else {}
        return changed

    def take(self, rows: np.ndarray | slice, *, keeps_cuts: bool = False) -> "Dataset":
        """Some of the rows. They get cut points and categories of their own, or with `keeps_cuts` those of all rows."""
        rows = rows if isinstance(rows, slice) else np.arange(self.n_rows)[np.asarray(rows) if len(rows) else []]
        table = self.table if isinstance(rows, slice) and rows == slice(0, self.n_rows) else self.table.take(rows)
        part = Dataset(
            table,
            **jax.tree.map(lambda values: values[rows], self.row_values()),
            missing=self._source.missing,
            cuts=self._source.given,
        )
        part._source.is_reusable = self._source.is_reusable
        if keeps_cuts and self._source.given is None:
            part._source.parent = self._source
        return part.changed(cuts=self._source.given) if keeps_cuts else part

    @property
    def has_cuts(self) -> bool:
        """Whether they were given, or kept by `take`."""
        return self._source.given is not None or self._source.parent is not None

    def cuts(self, max_bin: int = DEFAULT_MAX_BIN) -> Cuts:
        """The cut points and categories of the features. They can be pickled, and passed to `Dataset(cuts=)`."""
        return self._source.get_cuts(max_bin, Backend.choose(None, find_device(None)))

    def summary(self, thread_count: int | None = None) -> Summary:
        return self._source.summary(thread_count)

    def check_unchanged(self, backend: Backend | None = None) -> None:
        """Raise an error if `X` was changed in place, so that its bins or its labels no longer belong to it."""
        self._source.check_unchanged(backend or Backend.choose(None, find_device(None)))

    @property
    def folder(self) -> Any:
        """Where large arrays that are only read are kept, if not in memory."""
        return self._source.folder

    @property
    def padded_rows(self) -> int:
        return padded_row_count(self.n_rows) if self.place is None else self.place.padded_rows

    def binned(self, max_bin: int = DEFAULT_MAX_BIN, backend: Backend | None = None) -> Binned:
        """Bin the features now, rather than in the first fit."""
        if backend is None or backend.family is None:
            backend = Backend.choose(None if backend is None else backend.threads, find_device(None))
        return self._source.binned(max_bin, self.padded_rows, backend)

    def keys(self, schema: Schema) -> Keys:
        """The features as trees of this schema read them, padded like the bins. Those of all shards have one width."""
        features = self.table.read_as(schema)
        return _to_keys((features if self.place is None else features.on_host().widened()).bits(0, self.n_rows, self.padded_rows))

    @property
    def group(self) -> np.ndarray | None:
        """Each row's group, numbered from 0."""
        return None if self._groups is None else self._groups.numbers

    @property
    def schema(self) -> Schema:
        if self._source.schema is None:
            self.binned(self._source.given.max_bin if self._source.given else DEFAULT_MAX_BIN)
        assert self._source.schema is not None
        return self._source.schema

    @property
    def table(self) -> Table:
        if self._source.table is None:
            raise ValueError("This Dataset has passed through JAX, which keeps only its bins. Pass the original one.")
        return self._source.table

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        return f"Dataset({self.n_rows:,} rows)"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Schema, int, Groups | None]]:
        schema = self.schema
        return (self.y, self.sample_weight, self.offset, self.extras, dict(self._source.bins)), (
            schema,
            self.n_rows,
            self._groups,
        )

    @classmethod
    def tree_unflatten(cls, structure: tuple[Schema, int, Groups | None], children: tuple[Any, ...]) -> "Dataset":
        data = object.__new__(cls)
        schema, data.n_rows, data._groups = structure
        data.y, data.sample_weight, data.offset, data.extras, bins = children
        data._source = FeatureSource(None, None, schema.missing)
        data._source.schema, data._source.bins = schema, bins
        return data


def _convert_extras(extras: Any) -> dict[str, Any]:
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras is a {type(extras).__name__}. Pass a dict from the loss's keyword names to arrays.")
    return dict(extras or {})


def _read_missing(missing: float | None) -> float | None:
    return None if missing is None or np.isnan(missing) else float(missing)


def _refuse_other_cuts(cuts: Any, missing: float | None) -> None:
    if cuts is not None and (not isinstance(cuts, Cuts) or _read_missing(missing) not in (None, cuts.schema.missing)):
        raise ValueError("cuts must be the result of Dataset.cuts(), from a data set with the same `missing`.")


def as_dataset(data: Any, name: str, missing: float | None = None, *, may_be_empty: bool = False) -> Dataset:
    """Accept `(X, y)` for a `Dataset`, and say in any error which set is at fault."""
    with naming(name):
        if not isinstance(data, Dataset):
            if not isinstance(data, tuple | list) or len(data) != 2:
                raise TypeError(f"expected a Dataset or a pair (X, y), not this {type(data).__name__}.")
            data = Dataset(*data, missing=missing)
            data._source.is_reusable = False
        elif missing is not None and missing != data._source.missing:
            raise ValueError(f"this Dataset was not made with missing={missing}. Pass that to Dataset itself.")
        if data.n_rows == 0 and not may_be_empty:
            raise ValueError("X has no rows. At least one is needed.")
        data.check_values()
    return data


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) in (ValueError, TypeError):
            error.args = (f"In {name}: {error}",)
        raise
