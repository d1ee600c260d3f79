"""`JBoostRanker`."""

import warnings
from typing import Any, ClassVar, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jboost.data.dataset import Dataset
from jboost.data.frames import check_index_alignment
from jboost.estimators.advice import advising
from jboost.estimators.base import Estimator
from jboost.estimators.inputs import Arguments, eval_arguments, for_each_set, to_dataset, training_arguments
from jboost.loss.links import keywords_of
from jboost.metrics.declaration import as_metrics


def _with_queries(given: Arguments) -> Arguments:
    """Turns XGBoost's ways to give queries, and a weight for each, into an id and a weight for each row."""
    X, ids, sizes, weights = given["X"], given.get("qid"), given.get("sizes"), given.get("sample_weight")
    frame = nw.from_native(X, pass_through=True)
    has_column = isinstance(frame, nw.DataFrame) and "qid" in frame.columns
    if has_column + (ids is not None) + (sizes is not None) > 1:
        raise ValueError("The queries are given twice. Keep one of qid, group and the column 'qid' of X.")
    n_rows = X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
    if has_column:
        X, ids = frame.drop("qid").to_native(), frame["qid"].to_native()
    elif sizes is not None:
        if np.sum(sizes) != n_rows:
            raise ValueError(f"The sizes of the groups sum to {np.sum(sizes):,}, but X has {n_rows:,} rows. Pass ids as qid.")
        ids = np.repeat(np.arange(len(sizes)), sizes)
    elif ids is None:
        warnings.warn("All rows count as one query. Pass qid, and eval_qid with an eval_set.", UserWarning, stacklevel=2)
        ids = np.zeros(n_rows, np.int32)
    if weights is not None and len(weights := np.asarray(weights)) != n_rows:
        _, first_rows, queries = np.unique(ids, return_index=True, return_inverse=True)
        if len(weights) == len(first_rows):
            weights = weights[np.argsort(np.argsort(first_rows))][queries]  # in the order in which the queries appear
    others = {name: value for name, value in given.items() if name not in ("qid", "sizes")}
    return others | {"X": X, "group": ids, "sample_weight": weights}


class JBoostRanker(Estimator):
    """Boosted trees that order the rows of each query. The constructor takes the keywords of `JBoostRegressor`.

    `objective=None` is LambdaMART for NDCG.

    Attributes:
        model_: The fitted `jboost.Model`.
    """

    _default_objective = "lambdamart_ndcg"
    __metadata_request__fit: ClassVar = {"qid": True}
    __metadata_request__score: ClassVar = {"qid": True}

    @advising
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        group: Any = None,
        offset: Any = None,
        extras: Any = None,
        eval_set: Any = None,
        eval_qid: Any = None,
        eval_group: Any = None,
        sample_weight_eval_set: Any = None,
        offset_eval_set: Any = None,
        extras_eval_set: Any = None,
        init_model: Any = None,
        verbose: bool | int | None = None,
    ) -> Self:
        """Train a model, and keep it as `model_`. The other arguments are those of `JBoostRegressor.fit`.

        Args:
            sample_weight: One for each row, or one for each query in the order of their first rows.
            qid: Each row's query, in any order. A column "qid" of `X` serves too, and is then no feature.
            group: In place of `qid`, the sizes of queries whose rows lie together.
            eval_qid: A list with an entry for each set of `eval_set`, as is `eval_group`.
        """
        eval_sets = eval_arguments(
            eval_set,
            qid=("eval_qid", eval_qid),
            sizes=("eval_group", eval_group),
            sample_weight=("sample_weight_eval_set", sample_weight_eval_set),
            offset=("offset_eval_set", offset_eval_set),
            extras=("extras_eval_set", extras_eval_set),
        )
        given = training_arguments(X, y, sample_weight, qid=qid, sizes=group, offset=offset, extras=extras)
        eval_sets = for_each_set(lambda one: one if isinstance(one, Dataset) else _with_queries(one), eval_sets)
        return self._fit(_with_queries(given), eval_sets, init_model, verbose)

    def _datasets(self, given: Arguments, eval_sets: dict[str, Any], encode: Any = None) -> tuple[Dataset, dict[str, Dataset]]:
        data, eval_sets = super()._datasets(given, eval_sets)
        if len(data) and data.group is not None and data.group.max() == len(data) - 1:
            raise ValueError("Each query has 1 sample, so there is nothing to order. Give the rows of a query the same qid.")
        return data, eval_sets

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, offset: Any = None) -> float:
        """The last `eval_metric`, negated if lower is better. Without one it is NDCG@32, whatever the objective."""
        metric = (self._metrics(self._objective()) if self.eval_metric else as_metrics("ndcg@32"))[-1]
        if metric.higher_is_better is None:
            raise ValueError(
                f"The metric {metric.name!r} has no direction. Declare it with @jboost.metric(higher_is_better=...)."
            )
        check_index_alignment(X=X, y=y, sample_weight=sample_weight, qid=qid)
        given = _with_queries({"X": X, "y": y, "sample_weight": sample_weight, "qid": qid})
        prediction, data = self.predict(given["X"], offset=offset), to_dataset(given, None)
        weight = np.ones(len(data)) if data.sample_weight is None else data.sample_weight
        prediction, y, weight, group = jax.tree.map(lambda values: values[weight > 0], (prediction, data.y, weight, data.group))
        wanted = keywords_of(metric.function, 3).keys() - getattr(metric.function, "keywords", {}).keys()
        offered = {**self._model.loss_params, "group": group}
        figure = float(metric(prediction, y, weight, **{name: offered[name] for name in wanted & offered.keys()}))
        return figure if metric.higher_is_better else -figure
