import os
import signal
import sys
import time

import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import psutil
import pytest
from helpers import assert_same_trees
from spread import SAMPLED, assert_same_model, case, cauchy, on_one_device, table

import jboost
import jboost.dask

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client
        jboost.dask.release(client)


def as_frames(data, n_partitions):
    frame = dd.from_pandas(data["X"].assign(**{name: values for name, values in data.items() if name != "X"}), n_partitions)
    return {name: frame[list(data["X"]) if name == "X" else name] for name in data}


def test_frames_give_the_model_of_one_device_twice_over(client):
    loss, data, valid, settings = case("search")
    for n_partitions in (5, 2):
        model = jboost.dask.train(client, loss, as_frames(data, n_partitions), eval_set=as_frames(valid, 1), **settings)
        assert_same_model(model, on_one_device("search"))
    found = jboost.dask.predict(client, model, as_frames(valid, 3)["X"]).compute()
    assert found.index.equals(valid["X"].index)
    np.testing.assert_array_equal(found, model.predict(valid["X"]))


def test_arrays_with_other_chunks_and_errors_from_workers(client):
    X, y, classes, _ = table()
    X, settings = X[list("abcd")].to_numpy(), {"n_estimators": 3}
    spread = da.from_array(X, (1700, 3))
    with pytest.raises(ValueError, match="labels must be whole numbers"):
        jboost.dask.train(client, "softmax", (spread, da.from_array(np.where(np.arange(6000) == 5999, 0.5, classes))))
    with pytest.raises(TypeError, match="Dask frames or arrays"):
        jboost.dask.train(client, "softmax", (spread, classes))
    model = jboost.dask.train(client, "softmax", (spread, da.from_array(classes, 1000)), **settings)
    assert_same_trees(model, jboost.train("softmax", (X, classes), **settings))
    np.testing.assert_array_equal(jboost.dask.predict(client, model, spread), model.predict(X))
    offset = np.outer(y, [1, 0, -1])
    np.testing.assert_array_equal(
        jboost.dask.predict_raw(client, model, spread, offset=da.from_array(offset)), model.predict_raw(X, offset=offset)
    )


def test_a_killed_worker_is_an_error_and_the_run_resumes(client, tmp_path):
    X, y, *_ = table()
    data, path, killed = as_frames({"X": X, "y": y}, 4), tmp_path / "run", tmp_path / "killed"
    victim = max(client.run(os.getpid).items())[1]

    def kill(report):
        if report.round == 5:
            killed.touch()
            os.kill(victim, signal.SIGKILL)
            time.sleep(1)

    with pytest.raises(ConnectionError, match="Training lost"):
        jboost.dask.train(client, cauchy, data, callbacks=[jboost.Checkpoint(path, every=2), kill], **SAMPLED)
    assert time.time() - killed.stat().st_mtime < 60
    model = jboost.dask.train(client, cauchy, data, init_model=jboost.load(path), **SAMPLED | {"n_estimators": 4})
    assert_same_trees(model, jboost.train(cauchy, (X, y), **SAMPLED))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have one loopback address")
def test_training_processes_listen_only_on_the_worker_address():
    host = "127.0.0.2"  # a loopback address that the machine's host name does not resolve to
    X, y, *_ = table()
    options = {"n_workers": 2, "threads_per_worker": 1, "host": host, "dashboard_address": f"{host}:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        with client.as_current():
            jboost.dask.train(client, cauchy, as_frames({"X": X, "y": y}, 4), **SAMPLED)
        processes = [child for pid in client.run(os.getpid).values() for child in psutil.Process(pid).children()]
        listeners = [entry for process in processes for entry in process.net_connections() if entry.status == psutil.CONN_LISTEN]
        jboost.dask.release(client)
    assert len(listeners) >= 3  # the coordinator, and Gloo in each process
    assert {entry.laddr.ip.removeprefix("::ffff:") for entry in listeners} == {host}
