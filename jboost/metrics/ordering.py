"""Metrics of the order of predictions. Rows with equal predictions share their places, whatever order they came in."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jboost.metrics.declaration import metric
from jboost.metrics.pointwise import as_weights, class_shares
from jboost.objectives.survival import bounds, times_and_events


def _runs(*keys: Array) -> tuple[Int32[Array, " rows"], Int32[Array, " rows"]]:
    """For sorted keys: where each row's run of equal keys starts, and where it stops."""
    index = jnp.arange(len(keys[0]), dtype=jnp.int32)
    is_first: Bool[Array, " rows"] = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(axis=0) | (index == 0)
    run = jnp.cumsum(is_first, dtype=jnp.int32) - 1
    starts = jnp.full(len(index) + 1, len(index), jnp.int32).at[jnp.where(is_first, run, len(index) + 1)].set(index, mode="drop")
    return starts[run], starts[run + 1]


def _sums_before(values: Array) -> Array:
    return jnp.pad(jnp.cumsum(values), (1, 0))


def _curve_area(area: Any, prediction: Any, y: Any, weight: Any) -> Array:
    """`area` gets each row's weight as a positive, and the weights of positives and negatives above it, without ties and with."""
    weight = as_weights(weight, y)

    def of_column(column: tuple[Array, Array]) -> Array:
        keys, positive, negative = lax.sort((-column[0], weight * column[1], weight * (1 - column[1])), is_stable=False)
        start, stop = _runs(keys)
        positives, negatives = _sums_before(positive), _sums_before(negative)
        return area(positive / positives[-1], positives[stop], (negatives[start], negatives[stop], negatives[-1])).sum()

    if jnp.ndim(prediction) == 1:
        return of_column((jnp.asarray(prediction, float), jnp.asarray(y, float)))
    return jnp.nanmean(lax.map(of_column, (jnp.asarray(prediction, float).T, class_shares(prediction, y).T)))


@metric(higher_is_better=True)
def auc(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Area under the ROC curve. With several columns, the mean over classes of each against the rest."""
    return _curve_area(
        lambda share, _, negatives: share * (1 - (negatives[0] + negatives[1]) / (2 * negatives[2])), prediction, y, weight
    )


@metric(higher_is_better=True)
def aucpr(prediction: Array, y: Array, weight: Array | None = None) -> Array:
    """Area under the precision-recall curve, as average precision."""
    return _curve_area(
        lambda share, positives, negatives: share * positives / jnp.maximum(positives + negatives[1], 1e-30),
        prediction,
        y,
        weight,
    )


class _Ranking:
    """Rows sorted by group, then from the highest prediction down."""

    def __init__(self, prediction: Any, y: Any, weight: Any, group: Any, k: int | None) -> None:
        if group is None:
            raise ValueError("A ranking metric needs groups. Pass Dataset(X, y, group=ids).")
        columns = (jnp.asarray(group), -jnp.asarray(prediction, float), jnp.asarray(y, float), as_weights(weight, y))
        self.group, keys, self.y, self._weight = lax.sort(columns, num_keys=2)
        self.start, self.stop = _runs(self.group)
        self.tie_start, self.tie_stop = _runs(self.group, keys)
        self.rank = (jnp.arange(len(keys), dtype=jnp.int32) - self.start + 1).astype(float)
        self.k = float(k or len(keys))

    def total(self, values: Array, start: Array | None = None) -> Array:
        """The sum over each row's group, or over its run from `start`."""
        start = self.start if start is None else start
        return jax.ops.segment_sum(values, start, len(values))[start]

    def shared(self, values: Array) -> Array:
        return self.total(values, self.tie_start) / (self.tie_stop - self.tie_start).astype(float)

    def mean(self, found: Array, best: Array) -> Array:
        """The mean over groups of `found / best`. A group with nothing to find scores 1."""
        weight = self._weight / (self.stop - self.start).astype(float)
        return (jnp.where(best > 0, found / jnp.where(best > 0, best, 1), 1) * weight).sum() / weight.sum()


@metric(higher_is_better=True)
def ndcg(prediction: Array, y: Array, weight: Array | None = None, *, group: Array | None = None, k: int | None = None) -> Array:
    """Normalised discounted cumulative gain in the first `k` places, with gains `2**y - 1`."""
    ranking = _Ranking(prediction, y, weight, group, k)
    gains, discounts = jnp.exp2(ranking.y) - 1, jnp.where(ranking.rank <= ranking.k, 1 / jnp.log2(ranking.rank + 1), 0)
    ideal = -lax.sort((ranking.group, -gains), num_keys=2)[1]
    return ranking.mean(ranking.total(ranking.shared(gains) * discounts), ranking.total(ideal * discounts))


@metric(higher_is_better=True)
def mean_average_precision(
    prediction: Array, y: Array, weight: Array | None = None, *, group: Array | None = None, k: int | None = None
) -> Array:
    """Mean average precision in the first `k` places. A label above 0 is relevant."""
    ranking = _Ranking(prediction, y, weight, group, k)
    hits = _sums_before((ranking.y > 0).astype(jnp.int32))
    precision = (hits[ranking.tie_stop] - hits[ranking.start]) / (ranking.tie_stop - ranking.start)
    found = ranking.total(jnp.where(ranking.rank <= ranking.k, ranking.shared((ranking.y > 0).astype(float)) * precision, 0))
    return ranking.mean(found, jnp.minimum((hits[ranking.stop] - hits[ranking.start]).astype(float), ranking.k))


@metric(higher_is_better=True)
def precision(
    prediction: Array, y: Array, weight: Array | None = None, *, group: Array | None = None, k: int | None = None
) -> Array:
    """The share of the first `k` places that are relevant."""
    ranking = _Ranking(prediction, y, weight, group, k)
    is_counted = (ranking.rank <= ranking.k).astype(float)
    return ranking.mean(ranking.total(ranking.shared((ranking.y > 0).astype(float)) * is_counted), ranking.total(is_counted))


def _weight_below(ranks: Array, weight: Array, stop: Array) -> tuple[Array, Array]:
    """For each row, the weight of those before its `stop` with a lower rank, and with an equal one.

    Rows are sorted by one bit of their rank at a time, so the cost is `n log n`.
    """
    index = jnp.arange(len(ranks), dtype=jnp.int32)

    def split(carry: Any, bit: Array) -> tuple[Any, None]:
        held, held_weight, start, stop, lower = carry
        is_zero, own_is_zero = (held >> bit) & 1 == 0, (ranks >> bit) & 1 == 0
        zeros, zero_weight = _sums_before(is_zero.astype(jnp.int32)), _sums_before(jnp.where(is_zero, held_weight, 0))
        lower += jnp.where(own_is_zero, 0, zero_weight[stop] - zero_weight[start])

        def moved(position: Array, goes_first: Array) -> Array:
            return jnp.where(goes_first, zeros[position], zeros[-1] + position - zeros[position])

        held, held_weight = (values.at[moved(index, is_zero)].set(values) for values in (held, held_weight))
        return (held, held_weight, moved(start, own_is_zero), moved(stop, own_is_zero), lower), None

    bits = jnp.arange(len(ranks).bit_length(), dtype=jnp.int32)[::-1]
    (_, weight, start, stop, lower), _ = lax.scan(split, (ranks, weight, 0 * stop, stop, 0 * weight), bits)
    return lower, _sums_before(weight)[stop] - _sums_before(weight)[start]


@metric(higher_is_better=True)
def concordance(prediction: Array, y: Any, weight: Array | None = None) -> Array:
    """Harrell's C for predicted risks and labels `(time, event)`: how often the row that fails first has the higher risk."""
    time, event = (jnp.asarray(column, float) for column in times_and_events(y))
    time, event, risk, weight = lax.sort(
        (-time, event, jnp.asarray(prediction, float), as_weights(weight, prediction)), num_keys=2
    )
    outlasting, _ = _runs(time, event)
    lower, equal = _weight_below(jnp.searchsorted(jnp.sort(risk), risk).astype(jnp.int32), weight, outlasting)
    return (event * weight * (lower + equal / 2)).sum() / (event * weight * _sums_before(weight)[outlasting]).sum()


@metric(higher_is_better=True)
def time_concordance(prediction: Array, y: Any, weight: Array | None = None) -> Array:
    """`concordance` for predicted times and labels `(lower, upper)`. An interval counts as censored at its start."""
    lower, upper = bounds(y)
    return concordance(-prediction, (lower, lower == upper), weight)
