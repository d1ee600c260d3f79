"""What a loss reads of a data set, padded to one of few sizes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jboost.data.dataset import Dataset
from jboost.data.disk import moved_to
from jboost.data.row_values import OffsetOutput, offset_for_outputs
from jboost.kernels.backend import largest_over_shards, over_shards
from jboost.loss.objective import Scope
from jboost.support import AnyArray, aligned_zeros, is_traced

_SMALLEST_BUCKET = 8


class Buckets(NamedTuple):
    """Rows that a loss sees together. Groups of about the same size share a bucket, so there is little padding."""

    members: tuple[Int32[AnyArray, "_ _"], ...]  # a line of row numbers for each group, padded with -1
    places: Int32[AnyArray, " rows"]  # of each row among all the members, in order


class Rows(NamedTuple):
    """A row of weight 0, as padding is, holds the values of the `donor` row, on which the loss is defined."""

    y: Any
    extras: dict[str, Any]
    weight: Float[AnyArray, " rows"]
    n_rows: Int32[AnyArray, ""]
    donor: Int32[AnyArray, ""]
    buckets: Buckets | None
    numbers: Int32[AnyArray, " rows"] | None = None  # among the rows of all shards

    def first_of(self, is_marked: Array) -> tuple[Int32[Array, ""], Int32[Array, ""]]:
        """How many rows of all shards are marked, and the number of one."""
        count, first = is_marked.sum(dtype=jnp.int32), lax.argmax(is_marked, 0, jnp.int32)
        return over_shards(count), first if self.numbers is None else largest_over_shards(
            jnp.where(count > 0, self.numbers[first], 0)
        )


def score_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


def engine_dtype(dtype: Any) -> np.dtype:
    """Narrow and unsigned integers are widened, since `2 * y - 1` would wrap around in them."""
    if dtype == np.bool_:
        return dtype
    return jax.dtypes.canonicalize_dtype(np.int64) if jnp.issubdtype(dtype, jnp.integer) else score_dtype()


def padded(values: Any, size: int, dtype: Any, counted: Any = None, filler: Any = 0) -> Any:
    n_rows, shape = len(values), (size, *values.shape[1:])
    if is_traced((values, counted)):
        filler = jnp.asarray(filler, dtype)[None]
        values = jnp.where(jnp.expand_dims(counted, range(1, len(shape))), values, filler) if counted is not None else values
        return jnp.concatenate([jnp.asarray(values, dtype), jnp.broadcast_to(filler, (shape[0] - n_rows, *shape[1:]))])
    result = aligned_zeros(shape, dtype)
    with np.errstate(over="ignore"):  # in rows that do not count
        result[:n_rows], result[n_rows:] = values, filler
    if counted is not None:
        result[:n_rows][~counted] = filler
    return result


def _doublings(sizes: np.ndarray) -> np.ndarray:
    return np.ceil(np.log2(np.maximum(sizes, _SMALLEST_BUCKET)))


def _bucket_rows(groups: Any, counted: np.ndarray, data: Dataset) -> Buckets:
    """Every shard gets buckets of the same shapes."""
    rows = np.flatnonzero(counted)
    rows = np.append(rows[np.argsort(groups[rows], kind="stable")], 0)
    _, starts, sizes = np.unique(groups[rows[:-1]], return_index=True, return_counts=True)
    by_shard, members = (sizes,) if data.place is None else data.place.group_sizes, []
    for doubling in np.unique(_doublings(np.concatenate(by_shard))):
        peers, in_bucket = [own[_doublings(own) == doubling] for own in by_shard], _doublings(sizes) == doubling
        steps = np.arange(np.concatenate(peers).max())
        lines = np.where(steps < sizes[in_bucket, None], rows.take(starts[in_bucket, None] + steps, mode="clip"), -1)
        members.append(np.pad(lines, ((0, max(map(len, peers)) - len(lines)), (0, 0)), constant_values=-1).astype(np.int32))
    flat = np.concatenate([lines.ravel() for lines in members])
    places = np.zeros(data.padded_rows, np.int32)
    places[flat[flat >= 0]] = np.flatnonzero(flat >= 0)
    return Buckets(tuple(members), places)


def _buckets(data: Dataset, scope: Scope, counted: Any) -> Buckets | None:
    if scope == "row":
        return None
    if scope == "group" and data.group is None:
        raise ValueError(
            "The loss has scope='group', but the data has no groups. Pass Dataset(X, y, group=ids), with an id for each row."
        )
    if scope == "group" or counted is None or is_traced(counted):
        counted = np.ones(len(data), bool)
    return _bucket_rows(data.group if scope == "group" else np.zeros(len(data), int), counted, data)


def read_rows(data: Dataset, scope: Scope) -> Rows:
    counted, size = None if data.sample_weight is None else data.sample_weight > 0, data.padded_rows
    donor: Any = 0 if counted is None or not len(data) else counted.argmax()

    def pad(values: Any) -> Any:
        filler = jnp.asarray(values)[donor] if is_traced(donor) else values[donor] if len(data) else 0
        return padded(values, size, engine_dtype(values.dtype), counted, filler)

    weight = padded(np.broadcast_to(1, len(data)) if data.sample_weight is None else data.sample_weight, size, score_dtype())
    donor_row = donor.astype(np.int32) if is_traced(donor) else np.int32(donor)
    y, extras, weight = moved_to(data.folder, (*jax.tree.map(pad, (data.y, data.extras)), weight))
    numbers = None if data.place is None else padded(data.place.rows, size, np.int32)
    return jax.device_put(Rows(y, extras, weight, np.int32(len(data)), donor_row, _buckets(data, scope, counted), numbers))


def read_offset(data: Dataset, n_outputs: int, offset_output: OffsetOutput = "all") -> Float[Array, "rows _"]:
    """Zeros where there is none."""
    offset = np.broadcast_to(0, len(data)) if data.offset is None else data.offset
    return pad_scores(offset_for_outputs(offset, n_outputs, offset_output), data.padded_rows)


def pad_scores(scores: Any, size: int) -> Float[Array, "rows _"]:
    return jax.device_put(padded(scores, size, score_dtype(), filler=np.zeros(scores.shape[1:])))
