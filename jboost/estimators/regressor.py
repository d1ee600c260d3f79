"""`JBoostRegressor`."""

from typing import Any

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from jboost.data.frames import check_index_alignment
from jboost.estimators.base import Estimator


class JBoostRegressor(RegressorMixin, Estimator):
    """Boosted trees that predict numbers. The constructor takes these keywords, and every field of `jboost.Params`.

    Args:
        objective: A JAX function `loss(pred, y)`, or jboost's or XGBoost's name of a loss. None is squared error.
        loss_params: Keywords of the loss that all rows share. A search sets one as `loss_params__name`.
        n_outputs: The length of a row's raw score, if the loss does not declare it.
        eval_metric: The `metrics` of `jboost.train`, computed on `eval_set`.
        early_stopping_rounds, callbacks, device, n_jobs: As for `jboost.train`.
        importance_type: What `feature_importances_` shares out: "gain", "total_gain", "cover", "total_cover" or "weight".
        verbosity: 0 hides the progress bar.

    Attributes:
        model_: The fitted `jboost.Model`.
    """

    _default_objective = "squared_error"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The coefficient of determination, R²."""
        check_index_alignment(X=X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, self.predict(X, offset=offset), sample_weight=sample_weight))
