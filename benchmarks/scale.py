"""Past one device and past memory.

python benchmarks/scale.py growth | dask | traffic | parquet FOLDER
"""

import sys
from pathlib import Path

import datasets
import numpy as np
from harness import THREADS, header, in_new_process, megabytes, reset_peak, row, timed

SHARED = {"learning_rate": 0.1, "reg_lambda": 1.0, "min_child_weight": 1.0, "max_depth": 6}
FOR_XGBOOST = SHARED | {"objective": "binary:logistic"}
ROUNDS = 20


def fit(data, n_estimators=ROUNDS, **settings):
    import jboost

    return jboost.train("logistic", data, n_estimators=n_estimators, progress=False, **SHARED, **settings)


def in_memory(n_rows):
    X, y, *_ = datasets.synthetic(n_rows, 28)
    fit((X[:1000], y[:1000]), 1)
    reset_peak()
    before = megabytes("VmRSS")
    fit((X, y), 1)
    return timed(lambda: fit((X, y)))[0], megabytes() - before


def growth():
    header("Rows", f"{ROUNDS} rounds, s", "Peak MB over the data")
    for n_rows in (1_000_000, 10_000_000):
        row(n_rows, *in_new_process(in_memory, n_rows))


def own_memory(function, *args):
    """Seconds, and the peak of the memory that is not the system's cache of files."""
    from concurrent.futures import ThreadPoolExecutor, wait

    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(timed, lambda: function(*args)), 0
        while not wait([running], 0.02).done:
            peak = max(peak, megabytes("RssAnon"))
    return running.result()[0], peak


def jboost_from(folder):
    import jboost

    fit(jboost.Dataset.from_parquet(folder / "rows", "y", cache=folder))


def jboost_after_reading(folder, millions):
    """The same rows from an array. Its first round leaves compiled code for both fits."""
    import pandas as pd

    X, y = np.empty((millions, 1_000_000, 28), np.float32), np.empty((millions, 1_000_000), np.float32)
    for number in range(millions):
        frame = pd.read_parquet(folder / "rows" / f"{number:03}.parquet")
        y[number], X[number] = frame.pop("y"), frame
    fit(data := (X.reshape(-1, 28), y.ravel()), 1)
    return own_memory(fit, data)


def xgboost_from(folder):
    import pyarrow.parquet
    import xgboost

    class Files(xgboost.DataIter):
        def reset(self):
            self.paths = sorted((folder / "rows").iterdir())

        def next(self, input_data):
            if not self.paths:
                return False
            table = pyarrow.parquet.read_table(self.paths.pop())
            input_data(data=table.drop_columns("y"), label=table["y"].to_numpy())
            return True

    files = Files(cache_prefix=str(folder / "xgboost"))
    files.reset()
    xgboost.train(FOR_XGBOOST | {"nthread": THREADS}, xgboost.ExtMemQuantileDMatrix(files), ROUNDS)


def parquet(folder, millions=50):
    import pyarrow.parquet

    folder, millions = Path(folder), int(millions)
    (folder / "rows").mkdir(exist_ok=True)
    for number in range(millions):
        if not (path := folder / "rows" / f"{number:03}.parquet").exists():
            X, y, *_ = datasets.synthetic(1_000_000, 28, seed=number)
            table = pyarrow.table({f"x{feature}": X[:, feature] for feature in range(28)} | {"y": y})
            pyarrow.parquet.write_table(table, path, use_dictionary=False, row_group_size=250_000)
    header(f"{millions}M x 28, {ROUNDS} rounds", "Seconds", "Peak MB, without the file cache")
    row("jboost, from an array", *in_new_process(jboost_after_reading, folder, millions))
    row("jboost", *in_new_process(own_memory, jboost_from, folder))
    row("XGBoost, external memory", *in_new_process(own_memory, xgboost_from, folder))


def dask():
    import dask.array
    import distributed
    import xgboost.dask

    import jboost

    header("Rows", "jboost, first fit", "jboost", "XGBoost", "Speed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        for n_rows in (1_000_000, 3_000_000):
            X, y = (
                dask.array.from_array(values, (n_rows // 8, *values.shape[1:])).persist()
                for values in datasets.synthetic(n_rows, 28)[:2]
            )
            distributed.wait([X, y])
            ours = [timed(lambda: jboost.dask.train(client, "logistic", (X, y), n_estimators=100, **SHARED))[0] for _ in range(2)]
            where = xgboost.collective.Config(tracker_host_ip="127.0.0.1")
            theirs = timed(
                lambda: xgboost.dask.train(
                    client, FOR_XGBOOST, xgboost.dask.DaskQuantileDMatrix(client, X, y), 100, coll_cfg=where
                )
            )[0]
            row(n_rows, *ours, theirs, f"{theirs / ours[1]:.2f}x")


def traffic():
    """Counts what each collective of a real fit is given, on two virtual devices."""
    import jax

    import jboost

    jax.config.update("jax_num_cpu_devices", 2)
    sizes = []

    def counted(collective):
        def call(values, *args, **options):
            jax.debug.callback(lambda: sizes.append(n_bytes))
            n_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(values))
            return collective(values, *args, **options)

        return call

    for name in ("psum", "pmax", "all_gather"):
        setattr(jax.lax, name, counted(getattr(jax.lax, name)))
    header("Depth", "Messages in a round", "Bytes in a round", "Of which histograms")
    for depth in (4, 6):
        data, totals = datasets.synthetic(100_000, 28, "regression")[:2], []
        for n_rounds in (1, 2):
            sizes.clear()
            jboost.train("squared_error", data, n_estimators=n_rounds, device=jax.devices(), **SHARED | {"max_depth": depth})
            jax.effects_barrier()
            totals.append(np.array([len(sizes), sum(sizes), sum(size for size in sizes if size > 50_000)]) // 2)
        row(depth, *(totals[1] - totals[0]))


if __name__ == "__main__":
    {part.__name__: part for part in (growth, dask, traffic, parquet)}[sys.argv[1]](*sys.argv[2:])
