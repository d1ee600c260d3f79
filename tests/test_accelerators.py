"""The GPU and TPU paths. They run on JAX's default device, so without a card they are forced onto the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import grid_data, run_python, squared

import jboost

HAS_CARD = jax.default_backend() == "gpu"


def mixed_data():
    X, y = grid_data()
    return pd.DataFrame(X).assign(kind=(np.arange(1000) % 300).astype(str), constant=1.0), y + (np.arange(1000) % 3)


@pytest.mark.parametrize("family", ["gpu", "tpu"])
@pytest.mark.slow
def test_a_whole_fit_gives_the_cpus_predictions(family, reference_kernels):
    (X, y), settings = mixed_data(), {"n_estimators": 4, "subsample": 0.7, "colsample_bytree": 0.7}
    expected = jboost.train(squared, (X, y), device="cpu", **settings).predict(X)
    with reference_kernels(family):
        # A real card rounds its divisions in another way.
        np.testing.assert_allclose(jboost.train(squared, (X, y), **settings).predict(X), expected, rtol=0, atol=1e-4 * HAS_CARD)


def test_an_array_is_binned_and_predicted_on_its_device(reference_kernels):
    X, y = grid_data()
    expected = jboost.Dataset(X, y).binned()
    with reference_kernels("gpu"):
        jax.tree.map(np.testing.assert_array_equal, jboost.Dataset(jnp.asarray(X), y).binned(), expected)
    model, X = jboost.train(squared, (X, y), n_estimators=3), jnp.asarray(X)
    model.predict(X)
    with jax.transfer_guard("disallow"):
        assert model.predict(X).devices() == X.devices()


@pytest.mark.parametrize("as_input", [np.asarray, pd.DataFrame], ids=["array", "DataFrame"])
def test_host_blocks_are_binned_into_device_memory(as_input, reference_kernels, monkeypatch):
    X, y = grid_data(n_rows=4500)
    expected = jboost.Dataset(as_input(X), y).binned().store
    monkeypatch.setattr("jboost.data.table._BLOCK_VALUES", 2000)  # blocks of 2,048 rows, of which the last passes the padding
    with reference_kernels("gpu"):
        actual = jboost.Dataset(as_input(X), y).binned().store
    assert actual.n_rows % 2048
    np.testing.assert_array_equal(actual.columns, expected.columns)
    np.testing.assert_array_equal(actual.strips[..., :5], expected.strips[..., :5])


def test_an_absent_device_is_an_error():
    with pytest.raises(ValueError, match=r"device is 'cpu:7', but JAX has only"):
        jboost.train(squared, grid_data(), device="cpu:7")
    with pytest.raises(ValueError, match="Pass 'cpu', 'gpu', 'tpu'"):
        jboost.train(squared, grid_data(), device="npu")


def test_a_fit_stays_on_the_device_that_it_is_given():
    code = """
        import jax, numpy as np, pytest, jboost
        X, seen = np.random.default_rng(0).normal(size=(100, 2)), set()
        def look(report):
            seen.update(*(leaf.devices() for leaf in jax.tree.leaves((report._fit._inputs, report._fit._now.progress))))
        model = jboost.train("squared_error", (X, X[:, 0]), device=jax.devices()[1], n_estimators=2, callbacks=look)
        assert seen == {jax.devices()[1]} == model.predict(jax.device_put(X, jax.devices()[1])).devices()
        for absent in ("gpu", "tpu"):
            with pytest.raises(ValueError, match=f"device is '{absent}', but JAX has only"):
                jboost.train("squared_error", (X, X[:, 0]), device=absent)
    """
    run_python(code, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"})


def test_nothing_crosses_to_the_host_inside_a_chunk(monkeypatch):
    """A CPU's memory is the host's, so the guard cannot see a callback there. The program's text can."""
    run_chunk, texts = jboost.boosting.fit._run_chunk, []

    def guarded(*args, **fixed):
        texts.append(run_chunk.outermost.lower(*args, **fixed).as_text())
        with jax.transfer_guard("disallow"):
            return jax.block_until_ready(run_chunk(*args, **fixed))

    monkeypatch.setattr(jboost.boosting.fit, "_run_chunk", guarded)
    X, y = grid_data()
    jboost.train("logistic", (X, y > 0), eval_set=(X, y > 0), metrics="auc", subsample=0.5, n_estimators=3)
    assert texts and not re.search("callback|outfeed|stablehlo.send", texts[0])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_and_prediction_lower(platform):
    data = jboost.Dataset(*mixed_data())
    state = jboost.init(squared, data, jboost.Params(subsample=0.5))
    leaves, structure = jax.tree.flatten((state, data))
    step = jax.jit(lambda *leaves: jax.tree.leaves(jboost.step(*structure.unflatten(leaves))))
    model, X = jboost.train(squared, grid_data(), n_estimators=3), jnp.zeros((7, 5))
    for function, args in ((step, leaves), (jax.jit(model.predict), [X])):
        text = jax.export.export(function, platforms=[platform])(*args).mlir_module()
        assert "custom_call @jboost" not in text
        signatures = re.findall(r" : ([^:]*) loc\(", text)  # attributes, such as paddings, are int64 on any platform
        assert any("i64>" in signature for signature in signatures) == (platform == "cuda" and function is step)


def test_the_tpu_histogram_has_no_scatter():
    store, values, zero = jboost.Dataset(*mixed_data()).binned().store, jnp.ones((1024, 2)), jnp.zeros(1, jnp.int32)
    pool, ranges = jnp.zeros((1, store.layout.n_cells, 2, 2), jnp.uint32), jboost.kernels.layout.Ranges(zero, zero)
    text = (
        jax.jit(jboost.kernels.KERNEL_SETS["tpu"].build_histograms)
        .lower(pool, zero, store, values, values[0], jnp.arange(1024), ranges)
        .as_text()
    )
    assert "dot_general" in text and "scatter" not in text


@pytest.mark.skipif(HAS_CARD, reason="on a card, the command itself runs these tests")
@pytest.mark.slow
def test_the_benchmark_command_runs_at_a_small_size():
    arguments = ["--device", "cpu", "--scale", "0.0001", "--workload", "10.5M x 28, depth 6", "--stage", "timings"]
    command = [sys.executable, Path(__file__).parents[1] / "benchmarks" / "accelerator.py", *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"jboost \| -?\d+\.\d+ \|", printed) and "| XGBoost |" in printed
