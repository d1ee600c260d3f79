"""`JBoostClassifier`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from jboost.boosting.training import Interrupted
from jboost.data.frames import check_index_alignment
from jboost.estimators.advice import advising
from jboost.estimators.base import Estimator
from jboost.estimators.class_losses import NOT_PROBABILITIES, loss_for, usual_link
from jboost.estimators.classes import Classes, LabeledCallback, as_labels
from jboost.estimators.fitted import XGBOOST_SUFFIXES
from jboost.estimators.inputs import Arguments, read_table
from jboost.loss.links import as_link
from jboost.model.model import Model

_RISING_LINKS = ("sigmoid", "sigmoid_of_double", "softmax", "step")  # a higher raw score is a likelier class


class JBoostClassifier(ClassifierMixin, Estimator):
    """Boosted trees that predict classes. The constructor takes the keywords of `JBoostRegressor`.

    `objective=None` is log loss. A loss sees the classes as 0 to K-1, and a scalar `pred` for two classes or else a
    vector of K. If it has no link, it gets a sigmoid or a softmax. A `y` with several columns of 0 and 1 is multilabel.

    Attributes:
        model_: The fitted `jboost.Model`.
        classes_: The labels, in the order of the columns of `predict_proba`.
    """

    _classes: Classes

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _train(self, given: Arguments, eval_sets: dict[str, Any], **keywords: Any) -> Model:
        table, labels, init_model = read_table(given["X"]), as_labels(given["y"]), keywords["init_model"]
        classes = Classes.of_labels(labels) if init_model is None else Classes.for_continuing(init_model, labels)
        if len(classes) < 2:
            raise ValueError(f"y has {len(classes)} class, {classes.values.tolist()}. A classifier needs rows of two or more.")
        data, eval_sets = self._datasets(given | {"X": table, "y": labels}, eval_sets, classes.encode)
        objective, n_outputs = loss_for(self.objective, self.n_outputs, classes, data, self.loss_params)
        keywords["callbacks"] = [LabeledCallback(callback, classes) for callback in keywords["callbacks"]]
        try:
            return classes.attached_to(self._boost(objective, data, eval_sets, n_outputs=n_outputs, **keywords))
        except Interrupted as interruption:
            interruption.model = classes.attached_to(interruption.model)
            raise

    def _adopt(self, model: Model) -> None:
        classes, link = Classes.of_model(model), model.blueprint.link
        if link is not None and link.name in NOT_PROBABILITIES:
            link = as_link(usual_link(model.n_outputs, classes))
            model = dataclasses.replace(model, blueprint=dataclasses.replace(model.blueprint, link=link))
        if link is not None:
            _check_probabilities(model, classes)
        self.model_, self._classes = model, classes

    @property
    def classes_(self) -> np.ndarray:
        _ = self._model
        return self._classes.values

    @property
    def n_classes_(self) -> int:
        return len(self.classes_)

    @advising
    def predict_proba(self, X: Any, *, offset: Any = None, iteration_range: tuple[int, int] | None = None) -> np.ndarray:
        """A column for each of `classes_`. A row sums to 1, unless it can have several labels."""
        chances = np.asarray(self._predict(X, offset, iteration_range, is_raw=False))
        if chances.ndim == 1:
            return np.stack([1 - chances, chances], axis=1)
        return chances if self._classes.is_multilabel else chances / chances.sum(axis=1, keepdims=True)

    @advising
    def decision_function(self, X: Any, *, offset: Any = None, iteration_range: tuple[int, int] | None = None) -> np.ndarray:
        """A score for each class; with two classes, one that is positive where the second is likelier."""
        link = self._model.blueprint.link
        if link is None or link.name in _RISING_LINKS:
            scores = np.asarray(self._predict(X, offset, iteration_range, is_raw=True))
        else:
            chances = self.predict_proba(X, offset=offset, iteration_range=iteration_range)
            chances = chances.astype(np.float64).clip(1e-15, 1 - 1e-15)
            scores = np.log(chances / (1 - chances) if self._classes.is_multilabel else chances)
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) and not self._classes.is_multilabel else scores

    @advising
    def predict(
        self, X: Any, *, offset: Any = None, output_margin: bool = False, iteration_range: tuple[int, int] | None = None
    ) -> np.ndarray:
        """Each row's likeliest class; with `output_margin`, raw scores. `iteration_range=(0, k)` uses the first `k` rounds."""
        values = np.asarray(self._predict(X, offset, iteration_range, is_raw=output_margin))
        if output_margin:
            return values
        if self._classes.is_multilabel:
            return (values > 0.5).astype(int)
        return self._classes.values[(values > 0.5).astype(np.intp) if values.ndim == 1 else values.argmax(axis=1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The share of rows that are classified rightly."""
        check_index_alignment(X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(X, offset=offset), sample_weight=sample_weight))

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write a jboost file, which keeps the classes; or, if the name ends in ".json" or ".ubj", one of XGBoost's."""
        model = self._model
        if Path(path).suffix not in XGBOOST_SUFFIXES:
            self._classes.attached_to(model).save(path)
        elif self._classes.are_numbered:
            super().save_model(path)
        else:
            raise ValueError(
                f"XGBoost's files cannot hold the classes {self.classes_[:10].tolist()}. Name the file *.jboost to keep them, "
                "or call model_.to_xgboost(path), which numbers them from 0."
            )


def _check_probabilities(model: Model, classes: Classes) -> None:
    link, shape = model.blueprint.link, (model.n_outputs,) if model.n_outputs > 1 else ()
    if link is not None and link.name not in _RISING_LINKS:
        scores, keywords = np.zeros((1, model.n_outputs), np.float32), model.loss_params | dict(model.blueprint.link_options)
        shape = getattr(jax.eval_shape(lambda scores: link(scores, keywords), scores), "shape", (1, 0))[1:]
    if shape != (len(classes),) and (shape != () or len(classes) != 2 or classes.is_multilabel):
        raise ValueError(
            f"There are {len(classes)} classes, but the model predicts shape {shape} for a row. "
            "Give the loss outputs and a link that make a probability for each class; with two, one for the second will do."
        )
