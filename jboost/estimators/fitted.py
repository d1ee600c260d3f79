"""What a fitted estimator offers. All of it is read from `model_` when it is asked for."""

import os
import warnings
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from sklearn.exceptions import NotFittedError

from jboost.boosting.params import Params
from jboost.data.frames import check_index_alignment
from jboost.estimators.inputs import read_table
from jboost.estimators.settings import Settings
from jboost.kernels.backend import find_device
from jboost.model.exchange import reading
from jboost.model.file import load
from jboost.model.model import Model
from jboost.tree.importance import KINDS

XGBOOST_SUFFIXES = (".json", ".ubj")
_IMPORTANCES = {None: "gain", "weight": "count"} | {kind: kind for kind in KINDS}


def _has_string_names(names: tuple[str, ...] | None) -> bool:
    """The default labels of a pandas DataFrame, 0, 1, 2 and so on, are positions rather than names."""
    return names is not None and any(name != str(index) for index, name in enumerate(names))


class Fitted(Settings):
    model_: Model

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    @property
    def _model(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit or load_model first.")
        return self.model_

    def _adopt(self, model: Model) -> None:
        self.model_ = model

    def _first_rounds(self, iteration_range: tuple[int, int] | None) -> Model:
        model = self._model
        first, stop = (0, 0) if iteration_range is None else iteration_range
        if first != 0 or not 0 <= stop <= model.n_estimators:
            raise ValueError(
                f"iteration_range is {iteration_range}. Pass (0, k) with k up to {model.n_estimators}, the rounds that were kept."
            )
        return model if stop in (0, model.n_estimators) else model[:stop]

    def _warn_about_feature_names(self, names: tuple[str, ...] | None) -> None:
        """In scikit-learn's words, so that its filters apply. Columns are matched by position in both cases."""
        estimator_name = type(self).__name__
        fitted_names = self._model.feature_names
        if _has_string_names(names) and fitted_names is None:
            warnings.warn(f"X has feature names, but {estimator_name} was fitted without feature names", stacklevel=2)
        elif names is None and _has_string_names(fitted_names):
            warnings.warn(
                f"X does not have valid feature names, but {estimator_name} was fitted with feature names", stacklevel=2
            )

    def _features(self, X: Any) -> Any:
        model, table = self._model, read_table(X)
        self._warn_about_feature_names(table.names)
        if table.width != model.n_features and None in (table.names, model.feature_names):
            raise ValueError(
                f"X has {table.width} features, but {type(self).__name__} is expecting {model.n_features} features as input."
            )
        return X if isinstance(X, jax.Array) else table

    def _predict(self, X: Any, offset: Any, iteration_range: tuple[int, int] | None, *, is_raw: bool) -> Any:
        if offset is not None:
            check_index_alignment(X=X, offset=offset)
        model = self._first_rounds(iteration_range)
        predict, features = model.predict_raw if is_raw else model.predict, self._features(X)
        if self.device is None:
            return predict(features, offset=offset, n_jobs=self.n_jobs)
        with jax.default_device(find_device(self.device)):
            return predict(features, offset=offset, n_jobs=self.n_jobs)

    def apply(self, X: Any, iteration_range: tuple[int, int] | None = None) -> np.ndarray:
        """The node at which each row ends in each tree, as `(rows, trees)`."""
        return np.asarray(self._first_rounds(iteration_range).apply(self._features(X)))

    @property
    def n_features_in_(self) -> int:
        return self._model.n_features

    @property
    def feature_names_in_(self) -> np.ndarray:
        if self._model.feature_names is None:
            raise AttributeError("feature_names_in_ needs a fit on a frame.")
        return np.array(self._model.feature_names, dtype=object)

    def _importance_kind(self) -> str:
        if self.importance_type not in _IMPORTANCES:
            raise ValueError(f"importance_type is {self.importance_type!r}. Pass one of {', '.join(map(repr, _IMPORTANCES))}.")
        return _IMPORTANCES[self.importance_type]

    @property
    def feature_importances_(self) -> np.ndarray:
        """Shares of `importance_type`, or of a linear model's absolute coefficients. All are 0 if nothing was learned."""
        if hasattr(self, "coef_"):
            sizes = np.abs(np.atleast_2d(self.coef_)).sum(axis=0)
        else:
            sizes = self._model.feature_importance(self._importance_kind())
        return sizes / (sizes.sum() or 1)

    @property
    def coef_(self) -> np.ndarray:
        """A linear model's coefficients, with features on the last axis."""
        return np.asarray(self._model.coefficients).T

    @property
    def intercept_(self) -> np.ndarray:
        """A linear model's raw score where all features are 0."""
        origin = np.zeros((1, self.coef_.shape[-1]))
        return np.atleast_1d(self._model.predict_raw(origin, offset=0)[0])

    @property
    def best_score(self) -> float:
        """The best value of the figure that early stopping followed."""
        if "best_score" not in self._model.carry:
            raise AttributeError("best_score and best_iteration need a fit with early_stopping_rounds and an eval_set.")
        return float(self._model.carry["best_score"])

    @property
    def best_iteration(self) -> int:
        """The round at which early stopping cut the model, counted from 0."""
        _ = self.best_score
        return self._model.n_estimators - 1

    @property
    def evals_result_(self) -> dict[str, dict[str, list[float]]]:
        # A set named "train" shares its entry with the loss that every fit records.
        sets = {name: figures for name, figures in self._model.history.items() if name != "train" or len(figures) > 1}
        if not sets:
            raise AttributeError("evals_result needs a fit with an eval_set. The training loss is in model_.history.")
        return {
            name: {figure: figures[figure].tolist() for figure in sorted(figures, key="loss".__eq__)}
            for name, figures in sets.items()
        }

    def evals_result(self) -> dict[str, dict[str, list[float]]]:
        """For each set of `eval_set`, each metric and then `"loss"`, in each round that was kept."""
        return self.evals_result_

    def get_booster(self) -> Any:
        """A copy of `model_` as an `xgboost.Booster`, for XGBoost's own tools."""
        return self._model.to_xgboost()

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write a jboost file; or, if the name ends in ".json" or ".ubj", one of XGBoost's."""
        if Path(path).suffix in XGBOOST_SUFFIXES:
            self._model.to_xgboost(path)
        else:
            self._model.save(path)

    def load_model(self, path: str | os.PathLike[str]) -> Self:
        """Take the model from a file of jboost's or XGBoost's. Hyperparameters stay as they are."""
        self._adopt(self._read_model(path))
        return self

    def _read_model(self, source: Any) -> Model:
        if isinstance(source, Model):
            return source
        if isinstance(source, Fitted):
            return source._model
        if not isinstance(source, str | os.PathLike) or reading.is_xgboost_file(source):
            return reading.from_xgboost(source, missing=Params(missing=self.missing).missing)
        model = load(source)
        return model if model.blueprint.link else load(source, objective=self.objective)
