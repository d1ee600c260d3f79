"""Thresholds between XGBoost, which rounds features to float32, and jboost, which does not."""

import numpy as np

from jboost.data.binning import scale_of
from jboost.data.schema import Schema
from jboost.data.thresholds import find_rounding_boundary
from jboost.model.exchange import ExchangeError

LARGEST = np.finfo(np.float32).max
_FINE_ENOUGH = 1e-5  # a step of float32, as a share of a feature's spread


def rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float32)


def widened(thresholds: np.ndarray) -> np.ndarray:
    """For each float32, the least float64 that rounds to it."""
    with np.errstate(over="ignore"):
        return np.where(thresholds == -np.inf, -np.inf, find_rounding_boundary(thresholds))


def estimate_scales(features: np.ndarray, thresholds: np.ndarray, n_features: int) -> np.ndarray:
    """`Model.scales`, with the thresholds in use standing in for the edges of bins."""
    scales, order = np.ones((n_features, 2), np.float32), np.argsort(features)
    used, starts = np.unique(features[order], return_index=True)
    for feature, own in zip(used, np.split(thresholds[order], starts)[1:], strict=True):
        scales[feature] = scale_of(np.unique(own))
    return scales


def refuse_unresolved(features: np.ndarray, thresholds: np.ndarray, scales: np.ndarray, schema: Schema) -> None:
    """Raise an error for a threshold that is not a float32 rounding boundary, if float32 is too coarse for its feature.

    A model does not hold its training values, so the one below a threshold is taken to be the margin in `scales` away.
    """
    is_finite = np.isfinite(thresholds)
    features, thresholds = features[is_finite], thresholds[is_finite]
    spread, gap = scales[features].T
    neighbour = np.minimum(thresholds - gap, np.nextafter(thresholds, -np.inf))
    # Judged where the feature is nearest to 0, so that one far value does not count against it.
    size = np.full(len(scales), LARGEST / 2)
    np.minimum.at(size, features, np.abs(rounded(thresholds)))
    is_coarse = np.spacing(size[features]) > _FINE_ENOUGH * spread
    is_lost = (rounded(neighbour) == rounded(thresholds)) & (is_coarse | np.isinf(rounded(thresholds)))
    is_lost &= thresholds != widened(rounded(thresholds))
    if is_lost.any():
        first = is_lost.argmax()
        raise ExchangeError(
            f"{schema.label(int(features[first]))} has a split at {float(thresholds[first])!r}, between values that XGBoost's "
            "float32 cannot tell apart. Shift or scale the column and train again, or accept that with round_thresholds=True."
        )
