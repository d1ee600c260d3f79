"""A classifier's labels among a model's metadata. They are stored as bytes, so that the model stays a pytree of numbers."""

import io
from typing import Any

import numpy as np


def encode_class_labels(labels: np.ndarray, *, is_multilabel: bool) -> dict[str, np.ndarray]:
    """Return the entries to add to `Model.carry`."""
    file = io.BytesIO()
    np.save(file, labels.astype(str) if labels.dtype == object else labels)
    return {"classes": np.frombuffer(file.getvalue(), np.uint8), "is_multilabel": np.asarray(is_multilabel)}


def decode_class_labels(carry: dict[str, Any]) -> tuple[np.ndarray, bool]:
    """Return the labels, and whether a row can have several."""
    labels = np.load(io.BytesIO(np.asarray(carry["classes"]).tobytes()))
    return labels.astype(object) if labels.dtype.kind == "U" else labels, bool(carry["is_multilabel"])
