"""The scikit-learn estimators."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError("jboost's estimators need scikit-learn. Install it with: pip install scikit-learn")

from jboost.estimators.classifier import JBoostClassifier
from jboost.estimators.ranker import JBoostRanker
from jboost.estimators.regressor import JBoostRegressor

__all__ = ["JBoostClassifier", "JBoostRanker", "JBoostRegressor"]
