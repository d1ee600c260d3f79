"""The built-in metrics. Each takes `(prediction, y, weight)`, and can be named by a string such as "ndcg@10"."""

from jboost.metrics.declaration import CATALOGUE, Metric, metric
from jboost.metrics.ordering import auc, aucpr, concordance, mean_average_precision, ndcg, precision, time_concordance
from jboost.metrics.pointwise import (
    aft_nloglik,
    error,
    gamma_deviance,
    interval_accuracy,
    logloss,
    mae,
    mape,
    merror,
    mlogloss,
    poisson_deviance,
    pseudo_huber,
    rmse,
    rmsle,
    tweedie_deviance,
)

__all__ = [
    "aft_nloglik",
    "auc",
    "aucpr",
    "concordance",
    "error",
    "gamma_deviance",
    "interval_accuracy",
    "logloss",
    "mae",
    "mape",
    "mean_average_precision",
    "merror",
    "metric",
    "mlogloss",
    "ndcg",
    "poisson_deviance",
    "precision",
    "pseudo_huber",
    "rmse",
    "rmsle",
    "time_concordance",
    "tweedie_deviance",
]

_OTHER_NAMES = {
    "log_loss": logloss,
    "mphe": pseudo_huber,
    "map": mean_average_precision,
    "pre": precision,
    "gamma-deviance": gamma_deviance,
    "aft-nloglik": aft_nloglik,
    "interval-regression-accuracy": interval_accuracy,
}
CATALOGUE.update({name: globals()[name] for name in __all__ if isinstance(globals()[name], Metric)} | _OTHER_NAMES)
