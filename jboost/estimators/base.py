"""`fit` and `predict`, which hand over to `train` and to the model."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import Tags

from jboost import objectives  # type: ignore[attr-defined]
from jboost.boosting.callbacks import Callback, Report
from jboost.boosting.driver import read_callbacks
from jboost.boosting.training import train
from jboost.data.dataset import Dataset
from jboost.estimators.advice import (
    advising,
    refuse_derivatives,
    refuse_foreign_callbacks,
    refuse_foreign_metric,
    refuse_retired_values,
)
from jboost.estimators.fitted import Fitted
from jboost.estimators.inputs import Arguments, eval_arguments, explaining_values, for_each_set, to_dataset, training_arguments
from jboost.loss.objective import Objective, as_objective
from jboost.metrics.declaration import Metric, as_metrics
from jboost.model.model import Model

# Those that XGBoost's scripts look up in `evals_result()` without having asked for them.
_USUAL_METRICS = {
    objectives.squared_error: "rmse",
    objectives.absolute_error: "mae",
    objectives.logistic: "logloss",
    objectives.multilabel: "logloss",
    objectives.softmax: "mlogloss",
    objectives.pairwise: "ndcg@32",
    objectives.lambdamart_ndcg: "ndcg@32",
    objectives.lambdamart_map: "map@32",
}


@dataclasses.dataclass(frozen=True)
class _Printer:
    every: int

    def __call__(self, report: Report) -> None:
        figures = [f"{name}-{figure}:{value:.5f}" for name, own in report.metrics.items() for figure, value in own.items()]
        print(f"[{report.round - 1}]", *figures, sep="\t")


class Estimator(Fitted):
    _default_objective: Any = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    @advising
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        extras: Any = None,
        eval_set: Any = None,
        sample_weight_eval_set: Any = None,
        offset_eval_set: Any = None,
        extras_eval_set: Any = None,
        init_model: Any = None,
        verbose: bool | int | None = None,
    ) -> Self:
        """Train a model, and keep it as `model_`.

        Args:
            X: Features, in any form that `Dataset` takes.
            y: Labels.
            sample_weight: A weight of 2 acts like a repeated row, and 0 like an absent one.
            offset: Added to the raw scores. `predict` and `score` then ask for one too.
            extras: Keywords of the loss with a value for each row: a dict, or a frame, which cross-validation can split.
            eval_set: Pairs `(X, y)` or `Dataset`s: one, a list, or a dict that names them. The last drives early stopping.
            sample_weight_eval_set: A list with an entry for each set of `eval_set`, as are the next two.
            init_model: A `Model`, a fitted estimator, an XGBoost booster or a file to add rounds to. XGBoost's `xgb_model`.
            verbose: Print the figures after every so many rounds. False also hides the progress bar.
        """
        eval_sets = eval_arguments(
            eval_set,
            sample_weight=("sample_weight_eval_set", sample_weight_eval_set),
            offset=("offset_eval_set", offset_eval_set),
            extras=("extras_eval_set", extras_eval_set),
        )
        return self._fit(training_arguments(X, y, sample_weight, offset=offset, extras=extras), eval_sets, init_model, verbose)

    def _fit(self, given: Arguments, eval_sets: dict[str, Any], init_model: Any, verbose: bool | int | None) -> Self:
        refuse_retired_values(self)
        refuse_foreign_callbacks(self.callbacks)
        self._importance_kind()  # a bad one is refused before the fit
        keywords = self._hyperparameters() | {"callbacks": read_callbacks(self.callbacks)}
        init_model = None if init_model is None else self._read_model(init_model)
        try:
            with explaining_values():
                self._adopt(self._train(given, eval_sets, init_model=init_model, verbose=verbose, **keywords))
        except TypeError:
            refuse_derivatives(self.objective)
            raise
        return self

    def _train(self, given: Arguments, eval_sets: dict[str, Any], **keywords: Any) -> Model:
        data, eval_sets = self._datasets(given, eval_sets)
        return self._boost(self._objective(), data, eval_sets, n_outputs=self.n_outputs, **keywords)

    def _objective(self) -> Objective:
        return as_objective(self._default_objective if self.objective is None else self.objective)

    def _datasets(self, given: Arguments, eval_sets: dict[str, Any], encode: Any = None) -> tuple[Dataset, dict[str, Dataset]]:
        return to_dataset(given, self.missing, encode), for_each_set(lambda one: to_dataset(one, self.missing, encode), eval_sets)

    def _metrics(self, objective: Objective) -> list[Metric]:
        if self.eval_metric is None:
            own = (objective.function, objective.link)
            return as_metrics([name for loss, name in _USUAL_METRICS.items() if (loss.function, loss.link) == own])
        metrics = as_metrics(self.eval_metric)
        for one in metrics:
            refuse_foreign_metric(one.function)
        return metrics

    def _boost(
        self,
        objective: Objective,
        data: Dataset,
        eval_sets: dict[str, Dataset],
        *,
        verbose: bool | int | None,
        callbacks: list[Callback],
        **keywords: Any,
    ) -> Model:
        metrics = self._metrics(objective)
        if verbose and verbose > 0:
            callbacks.append(_Printer(int(verbose)))
        is_watched = eval_sets or (callbacks and self.eval_metric is not None)
        model = train(
            objective,
            data,
            eval_set=eval_sets,
            metrics=metrics if is_watched else None,
            early_stopping_rounds=self.early_stopping_rounds,
            loss_params=self.loss_params,
            callbacks=callbacks,
            progress=None if verbose is None and self.verbosity != 0 else False,
            device=self.device,
            n_jobs=self.n_jobs,
            **keywords,
        )
        if self.early_stopping_rounds is None or not model.n_estimators:
            return model
        followed = model.history[str([*eval_sets][-1])][metrics[-1].name if metrics else "loss"]
        return dataclasses.replace(model, carry=model.carry | {"best_score": np.asarray(followed[-1])})

    @advising
    def predict(
        self, X: Any, *, offset: Any = None, output_margin: bool = False, iteration_range: tuple[int, int] | None = None
    ) -> Any:
        """Predictions; with `output_margin`, before the link. `iteration_range=(0, k)` uses the first `k` rounds."""
        return jax.tree.map(_on_host, self._predict(X, offset, iteration_range, is_raw=output_margin))


def _on_host(values: Any) -> np.ndarray:
    """scikit-learn's checks ask for float64 from a regressor with several outputs."""
    return np.asarray(values, np.float64 if values.ndim > 1 else None)
