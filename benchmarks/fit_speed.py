"""The whole fit from raw data, binning included: jboost on a user's loss, and the peers on their built-in one.

python benchmarks/fit_speed.py [WORK ...]
"""

import os
import sys

import datasets
import numpy as np
from harness import THREADS, header, in_new_process, log_loss, megabytes, reset_peak, row, timed

ROUNDS = 100
WORK = {  # data, depth, fits after the first
    "1M-6": (lambda: datasets.synthetic(1_000_000, 28), 6, 1),
    "1M-8": (lambda: datasets.synthetic(1_000_000, 28), 8, 1),
    "wide": (lambda: datasets.synthetic(100_000, 200), 6, 1),
    "flights": (datasets.flights, 6, 3),
    "small": (lambda: datasets.synthetic(10_000, 20), 6, 7),
    "10M": (lambda: datasets.synthetic(10_000_000, 28), 6, 0),
}
SHARED = {"learning_rate": 0.1, "reg_lambda": 1.0, "min_child_weight": 1.0}


def jboost_fitter(is_binary, depth):
    import jax

    import jboost

    @jboost.objective(link=jax.nn.sigmoid)
    def logistic(pred, y):
        return jax.nn.softplus(pred) - y * pred

    loss = logistic if is_binary else lambda pred, y: (pred - y) ** 2 / 2
    return lambda X, y: jboost.train(loss, (X, y), n_estimators=ROUNDS, max_depth=depth, progress=False, **SHARED).predict


def xla_fitter(is_binary, depth):
    os.environ["JBOOST_KERNELS"] = "xla"
    return jboost_fitter(is_binary, depth)


def xgboost_fitter(is_binary, depth):
    import xgboost

    settings = {
        "objective": "binary:logistic" if is_binary else "reg:squarederror",
        "max_depth": depth,
        "nthread": THREADS,
        **SHARED,
    }

    def fit(X, y):
        return xgboost.train(
            settings, xgboost.QuantileDMatrix(X, y, enable_categorical=True, nthread=THREADS), ROUNDS
        ).inplace_predict

    return fit


def lightgbm_fitter(is_binary, depth):
    import lightgbm

    settings = {
        "objective": "binary" if is_binary else "l2",
        "max_depth": depth,
        "num_leaves": 2**depth,
        "min_child_samples": 1,
        **SHARED,
    }
    return lambda X, y: (
        lightgbm.train({"num_threads": THREADS, "verbose": -1, **settings}, lightgbm.Dataset(X, y), ROUNDS).predict
    )


FITTERS = {"XGBoost": xgboost_fitter, "LightGBM": lightgbm_fitter, "jboost": jboost_fitter, "jboost, XLA kernels": xla_fitter}


def measure(work, library):
    load, depth, repeats = WORK[work]
    X, y, X_test, y_test = load()
    is_binary = len(np.unique(y)) == 2
    reset_peak()
    before = megabytes("VmRSS")
    fit = FITTERS[library](is_binary, depth)
    first, predict = timed(lambda: fit(X, y))
    memory = megabytes() - before
    seconds = min(first, timed(lambda: fit(X, y), 1 if "XLA" in library else repeats)[0]) if repeats else first
    return seconds, first, memory, log_loss(predict(X_test), y_test) if is_binary else np.mean((predict(X_test) - y_test) ** 2)


def main():
    libraries = os.environ["LIBRARIES"].split(";") if "LIBRARIES" in os.environ else FITTERS
    header(
        "Work",
        "Library",
        "Fit, s",
        "Against the faster peer",
        "First fit, s",
        "Peak MB over the data, imports included",
        "Test loss",
    )
    for work in sys.argv[1:] or WORK:
        results = {
            library: in_new_process(measure, work, library) for library in libraries if work != "10M" or "XLA" not in library
        }
        peer = min((result[0] for library, result in results.items() if "jboost" not in library), default=np.nan)
        for library, (seconds, first, memory, loss) in results.items():
            row(work, library, f"{seconds:.3f}", f"{peer / seconds:.2f}x", f"{first:.2f}", round(memory), loss)


if __name__ == "__main__":
    main()
