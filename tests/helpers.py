"""Small data sets and losses that many tests share, so that they share compiled code too."""

import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np

import jboost

ONE_SHOT = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1, "reg_lambda": 0}
LONG = {"n_estimators": 200, "learning_rate": 0.1}
STEP = np.repeat([0.0, 1.0], 200)[:, None]
ENDS = np.array([[0.0], [1.0]])


def squared(pred, y):
    return (pred - y) ** 2 / 2


def step_labels(a, b):
    return np.concatenate([np.resize(a, 200), np.resize(b, 200)]).astype(float)


def fit_step(loss, a, b, **settings):
    return jboost.train(loss, (STEP, step_labels(a, b)), **settings).predict(ENDS)


def grid_data(seed=0, n_rows=1000, gaps=0.1):
    """Five features of twelve values each, some missing, and a noisy label."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 12, (n_rows, 5)).astype(np.float32)
    y = np.sin(X[:, 0]) + 0.3 * X[:, 1] * (X[:, 2] > 5) - 0.1 * X[:, 3] + rng.normal(0, 0.3, n_rows)
    X[rng.random(X.shape) < gaps] = np.nan
    return X, y.astype(np.float32)


def assert_same_trees(first, second):
    for name, a, b in zip(first.trees._fields, first.trees, second.trees, strict=True):
        np.testing.assert_array_equal(a, b, err_msg=name)
    np.testing.assert_array_equal(first.start, second.start)


def assert_close(first, second, **tolerances):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerances), first, second)


def run_python(code, *args, **options):
    """Run code in a new process, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=500, check=False, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
