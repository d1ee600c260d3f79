"""Writes small models with an old XGBoost, and its predictions for them. Run it with each of 1.3.0, 1.3.1, 1.5.2 and 1.7.6."""

import json
from pathlib import Path

import numpy as np
import xgboost

DIRECTORY = Path(__file__).parent
rng = np.random.default_rng(0)
X = rng.integers(0, 4, (200, 2)).astype(float)
y = X[:, 0] - X[:, 1] + rng.normal(size=200)
GRID = np.array([[first, second] for first in range(4) for second in range(4)], float)
STUMPS = {"max_depth": 1, "learning_rate": 1, "n_jobs": 1}


def save_case(name, model, predictions):
    """The predictions for GRID are stored under a key of their own, which XGBoost and jboost ignore."""
    path = DIRECTORY / f"{name}-{xgboost.__version__[:5]}.json"
    model.save_model(str(path))
    document = json.loads(path.read_text())
    document["expected"] = predictions.tolist()
    path.write_text(json.dumps(document, separators=(",", ":")) + "\n")


if xgboost.__version__.startswith("1.3."):
    booster = xgboost.train({"objective": "binary:logitraw", "base_score": 0.3, "max_depth": 1}, xgboost.DMatrix(X, y > 0), 1)
    save_case("logitraw", booster, booster.predict(xgboost.DMatrix(GRID)))
else:
    estimator = xgboost.XGBRegressor(n_estimators=2, missing=0, **STUMPS).fit(X, -abs(X[:, 0] - 1) * 3 + y)
    save_case("missing", estimator, estimator.predict(GRID))

if xgboost.__version__ in ("1.3.1", "1.5.2"):
    estimator = xgboost.XGBRegressor(n_estimators=30, num_parallel_tree=3, **STUMPS)
    estimator.fit(X[:150], y[:150], eval_set=[(X[150:], X[150:, 0] - 1.5)], early_stopping_rounds=1, verbose=False)
    save_case("early_stopped", estimator, estimator.predict(GRID))

if xgboost.__version__ == "1.5.2":
    estimator = xgboost.XGBRFRegressor(n_estimators=3, **STUMPS).fit(X, y)
    save_case("random_forest", estimator, estimator.predict(GRID))
    estimator = xgboost.XGBClassifier(n_estimators=1, **STUMPS).fit(X, np.where(y > 0, "yes", "no"))
    save_case("labels", estimator, estimator.predict(GRID))
