"""A classifier's labels, and the numbers from 0 that its loss sees in their place."""

import dataclasses
from typing import Any

import numpy as np

from jboost.boosting.callbacks import Callback, Report
from jboost.data.row_values import refuse_rows
from jboost.model.class_labels import decode_class_labels, encode_class_labels
from jboost.model.model import Model


def as_labels(y: Any) -> np.ndarray:
    labels = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
    if labels.ndim not in (1, 2):
        raise ValueError(f"y has shape {labels.shape}. Give one label for each row of X.")
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _distinct(labels: np.ndarray) -> np.ndarray:
    if labels.dtype != object:
        return np.unique(labels)
    distinct = set(labels.tolist())  # much faster than sorting objects
    if all(isinstance(label, str) for label in distinct):
        return np.array(sorted(distinct), dtype=object)
    if (numbers := np.array(list(distinct))).dtype.kind in "biuf":
        return np.unique(numbers)
    raise ValueError("Unknown label type: y has gaps or mixes types. Give every row a string, or every row a whole number.")


@dataclasses.dataclass(frozen=True)
class Classes:
    values: np.ndarray  # sorted; with several labels in a row, the numbers of the columns
    is_multilabel: bool = False

    @classmethod
    def of_labels(cls, labels: np.ndarray) -> "Classes":
        if labels.ndim == 2:
            return cls(np.arange(labels.shape[1]), is_multilabel=True)
        values = _distinct(labels)
        if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.floor(values))).all():
            refuse_rows(~np.isfinite(labels.astype(float)), labels, "y", "Drop the row, or give it a class.")
            raise ValueError("y is continuous. Pass classes; for probabilities, use JBoostRegressor(objective='logistic').")
        return cls(values)

    @classmethod
    def of_model(cls, model: Model) -> "Classes":
        """Those that `attached_to` left in it; or else numbers from 0, as in `train` and in XGBoost."""
        if "classes" in model.carry:
            return cls(*decode_class_labels(model.carry))
        link = model.blueprint.link and model.blueprint.link.name
        count = np.size(model.loss_params["cuts"]) + 1 if link == "ordered_classes" else max(model.n_outputs, 2)
        return cls(np.arange(count), is_multilabel=link in ("sigmoid", "step") and model.n_outputs > 1)

    @classmethod
    def for_continuing(cls, model: Model, labels: np.ndarray) -> "Classes":
        """The model's. One that has only numbers for them, such as a checkpoint, takes their names from a full set of labels."""
        known = cls.of_model(model)
        if "classes" in model.carry:
            return known
        seen = cls.of_labels(labels)
        return seen if len(seen) == len(known) else known

    def attached_to(self, model: Model) -> Model:
        return dataclasses.replace(model, carry=model.carry | encode_class_labels(self.values, is_multilabel=self.is_multilabel))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def are_numbered(self) -> bool:
        return self.values.tolist() == list(range(len(self)))

    def encode(self, y: Any) -> np.ndarray:
        labels = as_labels(y)
        if labels.shape[1:] != ((len(self),) if self.is_multilabel else ()):
            raise ValueError(f"y has shape {labels.shape}. Give it the columns of the labels that the model is trained on.")
        if self.is_multilabel:
            advice = "Several columns of labels must hold 0 or 1. For more classes, use sklearn's MultiOutputClassifier."
            refuse_rows((labels != 0) & (labels != 1) & (labels == labels), labels, "y", advice)
            return labels.astype(np.int32) if labels.dtype == bool else labels
        if labels.dtype == object or self.values.dtype == object:
            positions = {label: position for position, label in enumerate(self.values.tolist())}
            codes = np.array([positions.get(label, 0) for label in labels.tolist()], np.intp)
        else:
            codes = np.searchsorted(self.values[:-1], labels)
        if (is_unknown := self.values[codes] != labels).any():
            refuse_rows(is_unknown, labels.astype(str), "y", f"Use the model's classes: {self.values[:10].tolist()}.")
        return codes.astype(np.min_scalar_type(-1 - len(self)))


@dataclasses.dataclass(frozen=True)
class _LabeledFit:
    fit: Any
    classes: Classes

    def get_model_view(self, round_count: int) -> Model:
        return self.classes.attached_to(self.fit.get_model_view(round_count))

    def make_checkpoint(self) -> Model:
        return self.classes.attached_to(self.fit.make_checkpoint())


@dataclasses.dataclass(frozen=True)
class LabeledCallback:
    """Adds the class labels to each model that a callback reads, such as the one that a `Checkpoint` saves."""

    callback: Callback
    classes: Classes

    @property
    def every(self) -> int:
        return getattr(self.callback, "every", 1)

    def __call__(self, report: Report) -> object:
        labeled_fit: Any = _LabeledFit(report._fit, self.classes)
        return self.callback(dataclasses.replace(report, _fit=labeled_fit))
