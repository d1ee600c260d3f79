"""Times a repeated CPU fit on 1 to all cores, beside XGBoost and LightGBM.

python benchmarks/threads.py [--rows 1000000] [--features 28] [--threads 1 2 4]
"""

import argparse
import os

os.environ["JAX_PLATFORMS"] = "cpu"

import datasets
import peers
from harness import THREADS, header, row, timed

LIBRARIES = ("jboost", "XGBoost", "LightGBM")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=28)
    parser.add_argument("--threads", type=int, nargs="+", default=[2**power for power in range(THREADS.bit_length())])
    options = parser.parse_args()
    X, y, *_ = datasets.synthetic(options.rows, options.features)
    header("Threads", *(f"{library}, s" for library in LIBRARIES), "Fastest baseline / jboost")
    for thread_count in options.threads:
        seconds = []
        for library in LIBRARIES:
            estimator = peers.estimator(library, X, y, n_estimators=1).set_params(n_jobs=thread_count).fit(X, y)  # compiles
            seconds.append(timed(lambda: estimator.set_params(n_estimators=100).fit(X, y))[0])
        row(thread_count, *(f"{duration:.2f}" for duration in seconds), f"{min(seconds[1:]) / seconds[0]:.2f}")


if __name__ == "__main__":
    main()
