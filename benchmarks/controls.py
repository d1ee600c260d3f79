"""Each control beside XGBoost with the same setting: the whole fit, on 100,000 x 28 with 30 rounds of depth 6.

python benchmarks/controls.py [NAME ...]
"""

import sys

import datasets
import numpy as np
import xgboost
from harness import header, row, timed, warm
from scipy import sparse

import jboost

ROUNDS = 30
CONTROLS = {
    "none": {},
    "subsample": {"subsample": 0.5},
    "gradient_based": {"subsample": 0.3, "sampling_method": "gradient_based"},
    "bootstrap": {"subsample": 0.7, "sampling_method": "bootstrap"},
    "colsample_bytree": {"colsample_bytree": 0.5},
    "colsample_bylevel and bynode": {"colsample_bylevel": 0.7, "colsample_bynode": 0.7},
    "monotone_constraints": {"monotone_constraints": (0,) * 3 + (1,) * 25},
    "interaction_constraints": {"interaction_constraints": str([[0, 1], list(range(2, 28))])},
    "dart": {"booster": "dart", "rate_drop": 0.1},
    "gblinear, shotgun": {"booster": "gblinear"},
    "gblinear, coord_descent": {"booster": "gblinear", "updater": "coord_descent"},
    "num_parallel_tree": {"num_parallel_tree": 3, "subsample": 0.5},
    "exact": {"tree_method": "exact"},
    "approx": {"tree_method": "approx"},
    "max_bin": {"max_bin": 1024},
    "lossguide": {"grow_policy": "lossguide", "max_leaves": 64, "max_depth": 0},
    "symmetric": {"grow_policy": "symmetric"},
    "sparse": {},
    "cv": {},
}
NEAREST = {
    "gradient_based": "sampling_method",
    "bootstrap": "sampling_method",
    "symmetric": "grow_policy",
}  # XGBoost's default stands in


def compare(name, X, y):
    settings = {"learning_rate": 0.1, "reg_lambda": 0 if "gblinear" in name else 1} | CONTROLS[name]
    theirs = {key: value for key, value in settings.items() if key != NEAREST.get(name)}
    n_rounds = 5 if name == "exact" else ROUNDS
    if name == "sparse":
        X = sparse.random_array((len(y), 2000), density=0.01, format="csr", dtype=np.float32, rng=0)
        X.data, y = np.ceil(X.data * 8), X @ np.linspace(-1, 1, 2000)
    ours, peer = (jboost.cv, xgboost.cv) if name == "cv" else (jboost.train, xgboost.train)
    folds = {"nfold": 5} if name == "cv" else {}
    seconds, _ = warm(lambda: ours("squared_error", (X, y), n_estimators=n_rounds, progress=False, **settings), 2)
    peer_seconds, _ = timed(lambda: peer(theirs, xgboost.DMatrix(X, y), n_rounds, **folds), 2)
    row(name, f"{seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.2f}x")


if __name__ == "__main__":
    header("Control", "jboost, s", "XGBoost, s", "Speed")
    for name in sys.argv[1:] or CONTROLS:
        compare(name, *datasets.synthetic(100_000, 28, "regression")[:2])
