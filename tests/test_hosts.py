"""Two processes under `jax.distributed`, on this machine."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from spread import SAMPLED, assert_same_model, cauchy, on_one_device, table

import jboost
from jboost.dask.trainer import free_address

pytestmark = pytest.mark.slow
PRELUDE = """
import sys, jax
address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
from jboost.dask.trainer import bind_collectives
bind_collectives("127.0.0.1")
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
import numpy as np, pytest, jboost
sys.path.insert(0, "tests")
from spread import *
def own(data, share):
    cut = int(share * len(data["y"]))
    cut = cut if "group" not in data else int(np.argmax(data["group"] == data["group"][cut]))
    return {name: values[cut:] if rank else values[:cut] for name, values in data.items()}
"""


def start(code, folder):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), free_address("127.0.0.1")]
    options = {"cwd": Path(__file__).parents[1], "stderr": subprocess.PIPE, "text": True}
    return [subprocess.Popen([*command, str(rank), str(folder)], **options) for rank in range(2)]


def run_both(code, folder):
    processes = start(code, folder)
    try:
        errors = [process.communicate(timeout=1200)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(errors)


def test_two_processes_change_no_bit(tmp_path):
    code = """
        for name, share in [("search", 0), ("classes", 0.7), ("ranking", 0.4), ("sparse", 0.2)]:
            loss, data, valid, settings = case(name)
            data = jboost.Dataset(**own(data, share), cuts=jboost.Dataset(**data).cuts())
            jboost.train(loss, data, eval_set=jboost.Dataset(**own(valid, share)), **settings).save(f"{folder}/{name}-{rank}")
    """
    run_both(code, tmp_path)
    for name in ("search", "classes", "ranking", "sparse"):
        expected = on_one_device(name)
        for rank in range(2):
            assert_same_model(jboost.load(tmp_path / f"{name}-{rank}"), expected)


def test_hosts_agree_on_features_and_share_errors(tmp_path):
    code = """
        X, y, *_ = table()
        data = own({"X": X, "y": y}, 0.5)
        X, y = data["X"][list(X)[:: 1 - 2 * rank]], data["y"]
        with pytest.raises(RuntimeError if rank == 0 else ValueError, match="y is NaN at row 0"):
            jboost.train(cauchy, (X, y * (np.nan if rank else 1)))
        with pytest.raises(ValueError, match="differ in their arguments"):
            jboost.train(cauchy, (X, y), max_depth=2 + rank)
        with pytest.raises(ValueError, match="group 7 has rows in several processes"):
            jboost.train(cauchy, jboost.Dataset(X, y, group=np.full(len(y), 7)))
        stop = [lambda report: report.round == 5] * rank
        jboost.train(cauchy, (X, y), callbacks=stop, **SAMPLED).save(f"{folder}/{rank}")
    """
    run_both(code, tmp_path)
    # There are so few distinct values that the sketches are exact.
    assert_same_model(jboost.load(tmp_path / "0"), jboost.train(cauchy, table()[:2], **SAMPLED | {"n_estimators": 5}))


def test_a_killed_process_is_an_error_and_the_run_resumes(tmp_path):
    code = """
        import os
        path, data = f"{folder}/run", jboost.Dataset(**own(dict(zip("Xy", table())), 0.5))
        if os.path.exists(path):
            saved = jboost.load(path)
            jboost.train(cauchy, data, init_model=saved, **SAMPLED | {"n_estimators": 4}).save(f"{folder}/end")
        else:
            die = [lambda report: report.round == 5 and os.kill(os.getpid(), 9)]
            with pytest.raises(ConnectionError, match="lost another process"):
                jboost.train(cauchy, data, callbacks=die if rank else jboost.Checkpoint(path, every=2), **SAMPLED)
            os._exit(3)  # at an orderly exit, JAX itself would wait for the dead process
    """
    survivor, victim = start(code, tmp_path)
    victim.communicate(timeout=300)
    try:
        error = survivor.communicate(timeout=60)[1]
    finally:
        survivor.kill()
    assert (victim.returncode, survivor.returncode) == (-signal.SIGKILL, 3), error
    assert jboost.load(tmp_path / "run").n_estimators == 4
    run_both(code, tmp_path)
    X, y, *_ = table()
    np.testing.assert_array_equal(jboost.load(tmp_path / "end").predict(X), jboost.train(cauchy, (X, y), **SAMPLED).predict(X))
