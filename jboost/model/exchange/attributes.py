"""What XGBoost's Python package stores in a model's attributes. Before 2.0 they hold facts that the model itself lacks."""

import json
from typing import Any

import numpy as np

from jboost.model.exchange.writing import MISSING_ATTRIBUTE


class Attributes:
    def __init__(self, attributes: dict[str, str], is_estimator: bool | None) -> None:
        """`is_estimator` says whether to predict as an estimator or as a `Booster`. With None, the attributes decide."""
        self._attributes = attributes
        self._is_estimator = "scikit_learn" in attributes if is_estimator is None else is_estimator
        fields = json.loads(attributes.get("scikit_learn", "{}"))
        self._estimator_fields = {
            name: value for name, value in (fields | (fields.get("kwargs") or {})).items() if value is not None
        }

    @property
    def missing(self) -> float:
        default = self._attributes.get(MISSING_ATTRIBUTE, "nan")
        return float(self._estimator_fields.get("missing", default) if self._is_estimator else default)

    @property
    def _best_round_count(self) -> int | None:
        if "best_iteration" not in self._attributes:
            return None
        if (best_iteration := int(self._attributes["best_iteration"])) < 0:
            raise ValueError(f"its best_iteration is {best_iteration}")
        return best_iteration + 1

    @property
    def round_limit(self) -> int | None:
        """The number of rounds that `predict` uses, or None for all."""
        return self._best_round_count if self._is_estimator else None

    @property
    def num_parallel_tree(self) -> int:
        """For a model from before XGBoost 1.6, whose parameters lack it."""
        fields: dict[str, Any] = self._estimator_fields | self._attributes
        if "num_parallel_tree" in fields:
            return int(fields["num_parallel_tree"])
        if "best_ntree_limit" in fields and self._best_round_count:
            return max(int(fields["best_ntree_limit"]) // self._best_round_count, 1)
        return 1

    @property
    def class_labels(self) -> np.ndarray | None:
        """The labels of a classifier that encoded them itself, as it could before XGBoost 1.6."""
        if "_le" not in self._estimator_fields:
            return None
        labels = np.array(self._estimator_fields["_le"]["classes_"])
        if labels.ndim != 1 or labels.dtype == object:
            raise ValueError("its class labels are neither numbers nor strings")
        return labels
