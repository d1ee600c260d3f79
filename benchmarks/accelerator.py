"""Checks jboost on an NVIDIA GPU, with no network: the engine's tests, `compute-sanitizer`, then timings beside the baselines.

python benchmarks/accelerator.py [--stage tests sanitizer timings] [--workload NAME ...] [--profile]
python benchmarks/accelerator.py --stage timings --device cpu --scale 0.0005   # a trial of the command itself

XGBoost (with CuPy) and Falcata are timed if they are installed.
"""

import argparse
import collections
import importlib.util
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several processes share the GPU

import datasets
import numpy as np
from harness import THREADS, header, in_new_process, log_loss, row, timed

ROOT = Path(__file__).parents[1]
ENGINE_TESTS = ["kernel_sets", "cuda", "kernels", "grower", "accelerators", "any_loss", "sparse"]
SHORT_ROUNDS = 10
LONG_ROUNDS = 100
CLASS_COUNT = 20
PREDICTED_ROWS = 1_000_000
SANITIZED_FIT = """
import numpy as np, pandas as pd, jboost
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(20_000, 35))).mask(rng.random((20_000, 35)) < 0.1)
X["kind"] = rng.integers(0, 50, 20_000).astype(str)
model = jboost.train("logistic", (X, X[0] > X[1]), n_estimators=2, subsample=0.8, progress=False)
model.predict(X), model.apply(X)
"""


class Workload(NamedTuple):
    row_count: int
    feature_count: int
    depth: int
    loss: str = "logistic"
    is_mixed: bool = False  # a DataFrame with categories and missing values


WORKLOADS = {
    "10.5M x 28, depth 6": Workload(10_500_000, 28, 6),
    "10.5M x 28, depth 10": Workload(10_500_000, 28, 10),
    "1M x 28": Workload(1_000_000, 28, 6),
    "1M x 500": Workload(1_000_000, 500, 6),
    "1M x 28, 20 classes": Workload(1_000_000, 28, 6, "softmax"),
    "1M x 28, pinball": Workload(1_000_000, 28, 6, "pinball"),
    "2M x 40 DataFrame, depth 8": Workload(2_000_000, 40, 8, is_mixed=True),
    "50k x 28": Workload(50_000, 28, 6),
}


def get_data_path(workload, options):
    return Path(options.data_directory) / f"{workload.row_count}x{workload.feature_count}.npz"


def save_data(workload, options):
    row_count = max(int(workload.row_count * options.scale), 100)
    np.savez(get_data_path(workload, options), *datasets.synthetic(row_count, workload.feature_count, "regression"))


def to_mixed_frame(X):
    import pandas as pd

    frame = pd.DataFrame(X).add_prefix("x")
    for column in frame.columns[3:7]:  # 40 categories, whose order says nothing
        frame[column] = pd.Categorical((8 * frame[column]).clip(-20, 19).astype(int) * 7 % 40, range(40))
    return frame.assign(**{column: frame[column].mask(frame["x39"] > 1) for column in frame.columns[7:20]})


def load_data(workload, options):
    with np.load(get_data_path(workload, options)) as arrays:
        X, y, X_test, y_test = arrays.values()
    if workload.loss != "pinball":
        class_count = CLASS_COUNT if workload.loss == "softmax" else 2
        boundaries = np.quantile(y_test, np.arange(1, class_count) / class_count)
        y, y_test = (np.searchsorted(boundaries, labels).astype(np.float32) for labels in (y, y_test))
    return (to_mixed_frame(X), y, to_mixed_frame(X_test), y_test) if workload.is_mixed else (X, y, X_test, y_test)


def pinball(pred, y):
    import jax.numpy as jnp

    return jnp.maximum(0.9 * (y - pred), 0.1 * (pred - y))


class Library:
    def fit(self, X, y):
        return self.train(self.make_dataset(X, y), LONG_ROUNDS)


class Jboost(Library):
    def __init__(self, workload, options):
        import jax

        import jboost

        self.loss = pinball if workload.loss == "pinball" else workload.loss
        self.params = {"max_depth": workload.depth, "learning_rate": 0.1, "reg_lambda": 1.0, "device": options.device}
        self.make_dataset = jboost.Dataset
        self.to_device = jax.device_put

    def train(self, data, round_count):
        import jboost

        return jboost.train(self.loss, data, n_estimators=round_count, progress=False, **self.params)

    def fit(self, X, y):
        return self.train((X, y), LONG_ROUNDS)

    def predict(self, model, X):
        return np.asarray(model.predict(X))


class XGBoost(Library):
    def __init__(self, workload, options):
        self.is_on_gpu = options.device == "gpu"
        self.params = {
            "logistic": {"objective": "binary:logistic"},
            "softmax": {"objective": "multi:softprob", "num_class": CLASS_COUNT},
            "pinball": {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        }[workload.loss]
        self.params |= {"max_depth": workload.depth, "learning_rate": 0.1, "device": "cuda" if self.is_on_gpu else "cpu"}
        self.params["verbosity"] = 0

    def to_device(self, X):
        return importlib.import_module("cupy").asarray(X) if self.is_on_gpu and isinstance(X, np.ndarray) else X

    def make_dataset(self, X, y):
        """Its fastest way from a host array is to copy that to the GPU first."""
        import xgboost

        return xgboost.QuantileDMatrix(self.to_device(X), y, enable_categorical=True)

    def train(self, data, round_count):
        import xgboost

        return xgboost.train(self.params, data, round_count)

    def predict(self, model, X):
        predictions = model.inplace_predict(self.to_device(X))
        return predictions if isinstance(predictions, np.ndarray) else predictions.get()


class Falcata(Library):
    """Its fastest mode, which rounds gradients stochastically to a few bits. It predicts on a GPU only through cuML."""

    to_device = None

    def __init__(self, workload, _options):
        self.params = {
            "logistic": {"objective": "binary"},
            "softmax": {"objective": "multiclass", "num_class": CLASS_COUNT},
            "pinball": {"objective": "quantile", "alpha": 0.9},
        }[workload.loss]
        self.params |= {"max_depth": workload.depth, "num_leaves": 2**workload.depth, "min_data_in_leaf": 1, "lambda_l2": 1.0}
        self.params |= {"device_type": "cuda", "quant_mode": "stochastic", "cuda_precision": "fp32", "verbose": -1}

    def make_dataset(self, X, y):
        import falcata

        return falcata.Dataset(X, y, params=self.params).construct()

    def train(self, data, round_count):
        import falcata

        return falcata.train(self.params, data, round_count, keep_training_booster=True)

    def predict(self, model, X):
        return model.predict(X)


LIBRARIES = {"jboost": Jboost, "XGBoost": XGBoost, "Falcata": Falcata}


def print_profile(function, round_count):
    """Print the device time and the launches of each kernel, for one round."""
    import jax

    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            function()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    microseconds = collections.Counter()
    launches = collections.Counter()
    streams = [
        line for plane in profile.planes if plane.name.startswith("/device:GPU") for line in plane.lines if "Stream" in line.name
    ]
    for event in (event for stream in streams for event in stream.events):
        microseconds[event.name] += event.duration_ns / 1000 / round_count
        launches[event.name] += 1 / round_count
    print(f"The GPU is busy for {microseconds.total():.0f} us a round, in {launches.total():.0f} launches")
    for name, duration in microseconds.most_common(24):
        print(f"{duration:8.1f} us {launches[name]:6.1f}x {name[:60]}", flush=True)


def compute_test_loss(loss, predictions, y):
    return np.maximum(0.9 * (y - predictions), 0.1 * (predictions - y)).mean() if loss == "pinball" else log_loss(predictions, y)


def time_workload(library_name, workload_name, options):
    """Return ms a round; seconds for a whole fit from host data; ms to predict from device and host data; and the test loss."""
    workload = WORKLOADS[workload_name]
    library = LIBRARIES[library_name](workload, options)
    X, y, X_test, y_test = load_data(workload, options)
    repeats = 1 if workload.loss == "softmax" else 2
    data = library.make_dataset(X, y)
    library.train(data, 1)
    short_seconds, long_seconds = (timed(lambda: library.train(data, count), repeats)[0] for count in (SHORT_ROUNDS, LONG_ROUNDS))
    if options.profile and library_name == "jboost":
        print_profile(lambda: library.train(data, LONG_ROUNDS), LONG_ROUNDS)
    whole_seconds, model = timed(lambda: library.fit(X, y), repeats)
    test_loss = compute_test_loss(workload.loss, library.predict(model, X_test), y_test)
    host_batch = X[:PREDICTED_ROWS] if library.to_device else None
    device_batch = None if host_batch is None or workload.is_mixed else library.to_device(host_batch)
    prediction_ms = [
        "" if batch is None else f"{1000 * timed(lambda: library.predict(model, batch), 3)[0]:.1f}"
        for batch in (device_batch, host_batch)
    ]
    round_ms = 1000 * (long_seconds - short_seconds) / (LONG_ROUNDS - SHORT_ROUNDS)
    return f"{round_ms:.2f}", f"{whole_seconds:.3f}", *prediction_ms, test_loss


def time_library(library_name, options):
    for workload_name in options.workload:
        row(workload_name, library_name, *time_workload(library_name, workload_name, options))


def fill_cache(workload_name, options):
    """Compile one workload's training, so that all of them compile side by side."""
    workload = WORKLOADS[workload_name]
    library = Jboost(workload, options)
    library.train(library.make_dataset(*load_data(workload, options)[:2]), 1)


def run_timings(options):
    workloads = {get_data_path(WORKLOADS[name], options): WORKLOADS[name] for name in options.workload}
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda workload: save_data(workload, options), workloads.values()))
        list(pool.map(lambda name: in_new_process(fill_cache, name, options), options.workload))
    header("Workload", "Library", "Round, ms", "Fit from host, s", "Predict on device, ms", "Predict from host, ms", "Test loss")
    for library_name in options.library:
        if importlib.util.find_spec(library_name.lower()):
            in_new_process(time_library, library_name, options)
    return 0


def run_tests(_options):
    paths = [f"tests/test_{name}.py" for name in ENGINE_TESTS]
    command = [sys.executable, "-m", "pytest", "--quiet", f"--numprocesses={THREADS}", "--dist=worksteal", *paths]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"JAX_PLATFORMS": "cuda,cpu"}, check=False).returncode


def run_sanitizer(_options):
    from jboost.kernels.cuda.launch import KERNEL_MODULES

    def run_tool(tool):
        command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        command += [f"--kernel-name=kne={name}" for name in KERNEL_MODULES]
        # XLA's allocator would hide an overrun inside its own large allocations, and CUDA graphs would hide the launches.
        environment = {
            "JBOOST_KERNELS": "cuda",
            "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
            "XLA_FLAGS": "--xla_gpu_enable_command_buffer=",
        }
        return subprocess.run(
            [*command, sys.executable, "-c", SANITIZED_FIT], cwd=ROOT, env=os.environ | environment, check=False
        ).returncode

    with ThreadPoolExecutor() as pool:
        return max(map(abs, pool.map(run_tool, ("memcheck", "racecheck", "synccheck"))))


def main():
    stages = {"tests": run_tests, "sanitizer": run_sanitizer, "timings": run_timings}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", nargs="+", choices=stages, default=list(stages))
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the number of rows")
    parser.add_argument("--profile", action="store_true", help="print the device time of jboost's kernels")
    options = parser.parse_args()
    exit_codes = []
    with tempfile.TemporaryDirectory() as options.data_directory:
        for name in options.stage:
            seconds, exit_code = timed(lambda: stages[name](options))
            print(f"\n{name}: {'failed' if exit_code else 'done'} after {seconds:.0f} s", flush=True)
            exit_codes.append(exit_code)
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
