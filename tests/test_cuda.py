"""The CUDA kernel set as a whole: the shipped PTX, whole fits, lowering, the self-test and the cache on disk."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cuda_simulator import simulate_gpu
from helpers import assert_same_trees, grid_data, run_python, squared

import jboost
from jboost.boosting import settings
from jboost.kernels.backend import choose_family
from jboost.kernels.cuda import comparison, launch, self_test
from jboost.kernels.cuda.kernels import CudaKernels
from jboost.tree.grower import GrowthPlan

HAS_GPU = jax.default_backend() == "gpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="JAX has no GPU")


@pytest.mark.parametrize("name", launch.KERNEL_MODULES)
def test_shipped_ptx_is_generated_from_the_current_source(name):
    assert launch.read_ptx(name).splitlines()[0].endswith(launch.compute_source_digest()), "Run `make ptx`."


def test_no_integer_arithmetic_goes_through_float64():
    """Numba unifies int64 and uint64 to float64, which the simulator would not show."""
    assert [name for name in launch.KERNEL_MODULES if ".f64" in launch.read_ptx(name)] == ["add_leaf_values_float64"]


@pytest.mark.skipif(sys.platform != "linux", reason="the test extra installs ptxas only on Linux")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_ptxas_compiles_every_kernel_without_spills(architecture, tmp_path):
    packages = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
    ptxas = next((path for package in packages for path in Path(package).glob("*/bin/ptxas")), shutil.which("ptxas"))
    for name in launch.KERNEL_MODULES:
        command = [
            ptxas,
            "--verbose",
            f"--gpu-name={architecture}",
            "-o",
            tmp_path / "kernel",
            launch.PTX_DIRECTORY / f"{name}.ptx",
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, report


@pytest.fixture
def unroll_only_used_levels(monkeypatch):
    """Shallow trees otherwise share the program for depth 6, which takes a CPU minutes to compile."""
    monkeypatch.setattr(settings, "_FEWEST_NODES", 4)


def make_mixed_data(row_count):
    X, y = grid_data(n_rows=row_count)
    category = np.arange(row_count) % 70
    return pd.DataFrame(X[:, :2].astype(np.float64) / 10).assign(kind=category.astype(str)), y + category % 3


FITS = {
    "sampled": (squared, lambda y: y, {"subsample": 0.7, "colsample_bytree": 0.7, "monotone_constraints": [1, 0, 0]}),
    "vector leaves": ("softmax", lambda y: np.digitize(y, [0, 1, 2, 3, 4]), {}),
    "leaf-wise line search": ("quantile", lambda y: y, {"grow_policy": "lossguide", "max_leaves": 5}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FITS)
@pytest.mark.usefixtures("unroll_only_used_levels")
def test_a_whole_fit_is_bitwise_identical_to_the_xla_fit(case, reference_kernels):
    loss, make_labels, params = FITS[case]
    X, y = make_mixed_data(400_003 if HAS_GPU else 250)
    params |= {"n_estimators": 8, "max_depth": 7} if HAS_GPU else {"n_estimators": 1, "max_depth": 3}

    def fit(family):
        with reference_kernels(family), simulate_gpu():
            model = jboost.train(loss, (X, make_labels(y)), **params)
            return model, model.predict_raw(X), model.apply(X)

    actual, expected = fit("cuda"), fit("gpu")
    assert actual[0].n_nodes >= 7
    assert_same_trees(actual[0], expected[0])
    np.testing.assert_equal(actual[1:], expected[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 4, "monotone_constraints": [-1, 1, 0], "colsample_bynode": 0.7, "gamma": 0.1},
        {"max_depth": 3, "grow_policy": "symmetric"},
    ],
    ids=["constrained", "symmetric"],
)
@pytest.mark.usefixtures("unroll_only_used_levels")
def test_growing_by_level_gives_the_trees_of_the_batch_grower(params, reference_kernels, monkeypatch):
    data = make_mixed_data(1000)
    with reference_kernels("cuda" if HAS_GPU else "gpu"):
        actual = jboost.train(squared, data, n_estimators=5, **params)
        monkeypatch.setattr(settings, "GrowthPlan", lambda **fields: GrowthPlan(**fields | {"level_count": None}))
        expected = jboost.train(squared, data, n_estimators=5, **params)
    assert_same_trees(actual, expected)
    assert actual.n_nodes > 50


@pytest.mark.slow
def test_a_sharded_fit_gives_the_trees_of_one_device():
    """Always in the simulator, on two CPU devices."""
    code = """
        import os, sys
        sys.path.append("tests")
        import jax, jboost
        from cuda_simulator import simulate_gpu
        from helpers import assert_same_trees, grid_data, squared
        params = {"n_estimators": 1, "max_depth": 2, "grow_policy": "symmetric", "base_score": 0}
        expected = jboost.train(squared, grid_data(n_rows=300), **params)
        os.environ["JBOOST_KERNELS"] = "cuda"
        with simulate_gpu():
            assert_same_trees(jboost.train(squared, grid_data(n_rows=300), device=jax.devices(), **params), expected)
        print(expected.n_nodes)
    """
    assert run_python(code, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JBOOST_KERNELS": "gpu"}) == "7"


def test_a_step_and_a_prediction_lower_for_cuda_with_no_host_callback(monkeypatch):
    data = jboost.Dataset(*make_mixed_data(1000))
    data.binned()
    model = jboost.train(squared, grid_data(), n_estimators=3)
    monkeypatch.setenv("JBOOST_KERNELS", "cuda")
    # Traced, since `init` would otherwise run the kernels to find the initial score.
    step = jax.jit(lambda weight: jboost.step(jboost.init(squared, data.replace(sample_weight=weight), jboost.Params()), data)[1])
    for function, argument, kernel in (
        (step, jnp.ones(1000), "build_histograms"),
        (jax.jit(lambda model: model.predict(jnp.zeros((7, 5)))), model, "add_leaf_values"),
    ):
        text = function.trace(argument).lower(lowering_platforms=("cuda",)).as_text()
        assert f".entry {kernel}" in text
        assert set(re.findall(r'custom_call @"?([\w$.]+)', text)) <= {launch.PTX_CALL_TARGET, "AllocateBuffer", "mhlo.topk"}


@pytest.mark.slow
def test_the_comparison_finds_a_faulty_kernel_and_no_other(monkeypatch):
    partition_rows = CudaKernels.partition_rows

    def swap_two_rows(*args):
        row_index, middles = partition_rows(*args)
        return row_index.at[:2].set(row_index[1::-1]), middles

    monkeypatch.setattr(CudaKernels, "partition_rows", swap_two_rows)
    with simulate_gpu():
        assert comparison.find_mismatches(row_count=600) == ["partition_rows"]


@pytest.fixture
def choose_with_fake_comparison(monkeypatch, tmp_path):
    """Return a function that chooses the kernels of a mock GPU as a new process would, with `code` as the comparison."""
    monkeypatch.setenv("JBOOST_CACHE_DIR", str(tmp_path))
    attributes = {
        "platform": "gpu",
        "device_kind": "Mock GPU",
        "local_hardware_id": 0,
        "client": SimpleNamespace(platform_version="cuda 13"),
    }

    def choose(code):
        monkeypatch.setattr(self_test, "_COMMAND", (sys.executable, "-c", code))
        return choose_family(type("Device", (), attributes)())

    return choose


def test_a_passed_self_test_is_cached(choose_with_fake_comparison):
    assert choose_with_fake_comparison("print([])") == "cuda"
    assert choose_with_fake_comparison("raise SystemExit(1)") == "cuda"


def test_a_mismatch_falls_back_to_xla_and_is_cached(choose_with_fake_comparison):
    for code in ("print('[\"sum_segments\"]')", "print([])"):
        with pytest.warns(RuntimeWarning, match="sum_segments differed from XLA's results"):
            assert choose_with_fake_comparison(code) == "gpu"


def test_a_crashed_self_test_falls_back_to_xla_and_is_run_again(choose_with_fake_comparison):
    with pytest.warns(RuntimeWarning, match="ended with code -9: no such custom call"):
        assert choose_with_fake_comparison("import os; os.write(2, b'no such custom call'); os.kill(os.getpid(), 9)") == "gpu"
    assert choose_with_fake_comparison("print([])") == "cuda"


@needs_gpu
def test_the_cuda_kernels_are_the_default_also_under_jit():
    assert choose_family(jax.devices()[0]) == "cuda"
    model = jboost.train(squared, grid_data(), n_estimators=3)
    assert ".entry add_leaf_values" in jax.jit(model.predict).lower(jnp.zeros((7, 5))).as_text()


@pytest.mark.slow
def test_a_new_process_loads_the_gpu_programs_from_disk(tmp_path):
    code = """
        import jax, numpy as np, jboost
        names = []
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, _, fun_name=None, **__: event.endswith("backend_compile_duration") and names.append(fun_name)
        )
        X = np.random.default_rng(0).normal(size=(100, 2))
        model = jboost.train("squared_error", (X, X[:, 0]), n_estimators=2, max_depth=2, grow_policy="symmetric")
        print(sum("chunk" in name or "block" in name for name in names), model.predict(X).sum())
    """
    environment = os.environ | {"JBOOST_CACHE_DIR": str(tmp_path), "JBOOST_KERNELS": "cuda" if HAS_GPU else "gpu"}
    first, second = (run_python(code, env=environment).split() for _ in range(2))
    assert int(first[0]) > 0 and second == ["0", first[1]]
