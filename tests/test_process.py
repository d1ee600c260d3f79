"""A process stays usable: after many losses, after a fork, under thread limits, and without the native kernels."""

import gc
import os

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from helpers import ENDS, ONE_SHOT, STEP, run_python, step_labels
from jax import lax

import jboost
from jboost.compiling import compiled
from jboost.kernels import threads
from jboost.kernels.backend import Backend
from jboost.loss.contract import _differentiate
from jboost.loss.frozen import freeze


@pytest.mark.parametrize(("family", "transform"), [("cpu", None), ("xla", None), ("cpu", jax.vmap)])
def test_least_recently_used_programs_are_released(family, transform, tmp_path, monkeypatch):
    monkeypatch.setenv("JBOOST_CACHE_DIR", str(tmp_path))
    client = jax.devices("cpu")[0].client
    backend = Backend(family, 1)
    values = jnp.ones((2, 3))

    @compiled(max_programs=2)
    def evaluate(loss, values, *, backend):
        return jax.vmap(loss)(values) if values.ndim == 2 else loss(values)

    def run_loss(constant):
        loss = freeze(lambda row: row * constant, values[0])
        function = (transform or (lambda function: function))(lambda values: evaluate(loss, values, backend=backend))
        np.testing.assert_array_equal(function(values), np.full((2, 3), constant))
        gc.collect()
        return len(client.live_executables())

    executable_counts = [run_loss(constant + 0.5) for constant in range(8)]
    assert executable_counts[-1] <= executable_counts[1]
    assert run_loss(0.5) <= executable_counts[1]


def test_losses_that_differ_only_in_tangent_solve_give_different_models():
    def fit_with_tangent_scale(scale):
        def loss(pred, y):
            root = lax.custom_root(lambda x: x - pred, pred, lambda _, guess: guess, lambda g, value: scale * value / g(1.0))
            return (root - y) ** 2 / 2

        settings = ONE_SHOT | {"base_score": 0.0, "learning_rate": 0.5}
        return jboost.train(loss, (STEP, step_labels(4, 8)), **settings).predict(ENDS)

    # The gradient is `scale * (pred - y)` and the Hessian is `scale**2`, so the Newton step is `y / scale`.
    np.testing.assert_allclose(fit_with_tangent_scale(1.0), [2, 4], rtol=1e-5)
    np.testing.assert_allclose(fit_with_tangent_scale(2.0), [1, 2], rtol=1e-5)


def test_digest_covers_custom_derivative_by_loss_parameter():
    def compute_digest(slope):
        identity = jax.custom_jvp(lambda shift: shift)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        arguments = np.zeros(1, np.float32), np.float32(0)
        return freeze(lambda pred, shift: (pred[0] - identity(shift)) ** 2, *arguments, use=_differentiate).program.digest

    assert compute_digest(1.0) == compute_digest(1.0) != compute_digest(2.0)


def test_fork_child_works_before_jax_starts_and_raises_afterwards():
    code = """
        import multiprocessing, numpy as np, jboost
        X = np.repeat([0.0, 1.0], 200)[:, None]

        def fit():
            return jboost.train("squared_error", (X, X[:, 0]), n_estimators=1, max_depth=1, learning_rate=1, reg_lambda=0)

        def evaluate(expression):
            try:
                return eval(expression)
            except RuntimeError as error:
                return str(error)

        def evaluate_in_child(expression):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(evaluate, (expression,)).get(timeout=300)

        np.testing.assert_allclose(evaluate_in_child("fit().predict(X)"), X[:, 0], atol=1e-6)
        model = fit()
        state = jboost.init("squared_error", (X, X[:, 0]))
        for expression in (
            "fit()",
            "model.predict(X)",
            "model.predict(X[:1])",
            "model.apply(X)",
            "model.shap_values(X)",
            "jboost.refresh(model, 'squared_error', (X, X[:, 0]))",
            "jboost.step(state, (X, X[:, 0]))",
        ):
            assert "'spawn'" in evaluate_in_child(expression), expression
        assert model.predict(X[-1:]) == evaluate_in_child("model.predict(X[-1:])")
        wide_X = np.tile(X, 300)  # XLA does not run the program for one such row on the calling thread
        wide_model = jboost.train("squared_error", (wide_X, X[:, 0]), n_estimators=0)
        wide_model.predict(wide_X[:1])
        assert "'spawn'" in evaluate_in_child("wide_model.predict(wide_X[:1])")
    """
    run_python(code)


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Simulates 16 cores, and returns a function that writes the cgroup files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_CGROUP_MEMBERSHIP", tmp_path / "membership")

    def write_files(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        threads._read_cgroup_quotas.cache_clear()

    yield write_files
    threads._read_cgroup_quotas.cache_clear()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"membership": "0::/", "cpu.max": "max 100000"}, 16),
        ({"membership": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"membership": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"membership": "0::/pod/job", "pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ({"membership": "2:cpu,cpuacct:/docker/id", "cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"membership": "2:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_thread_count_follows_cgroup_quota(write_cgroups, files, expected):
    write_cgroups(files)
    assert [Backend.choose(n_jobs).threads for n_jobs in (None, -1, 100)] == [expected] * 3


@pytest.mark.parametrize(
    ("variable", "n_jobs", "expected"),
    [
        ("1", None, 1),
        ("4", -1, 4),
        ("4", -2, 3),
        ("4,2", None, 4),
        ("1", 8, 8),
        ("64", None, 16),
        ("", None, 16),
        ("0", None, 16),
    ],
)
def test_default_thread_count_follows_omp_num_threads(write_cgroups, monkeypatch, variable, n_jobs, expected):
    write_cgroups({})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert Backend.choose(n_jobs).threads == expected


def test_joblib_workers_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    thread_counts = joblib.Parallel(n_jobs=2)(joblib.delayed(threads.resolve_thread_count)() for _ in range(2))
    assert thread_counts == [min(max(joblib.cpu_count() // 2, 1), threads.resolve_thread_count())] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
        ("from jboost.kernels.cpu import abi; abi.API_VERSION = (99, 0)", "version"),
    ],
)
def test_unusable_native_kernels_fall_back_to_xla_with_one_warning(setup, cause, tmp_path):
    code = f"""
        import os, warnings
        {setup}
        import jax, numpy as np, jboost
        X = np.repeat([0.0, 1.0], 200)[:, None]
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = jboost.train("squared_error", (X, 10 * X[:, 0]), n_estimators=1, max_depth=1, learning_rate=1, reg_lambda=0)
            for predictions in (model.predict(X), jax.jit(model.predict)(X)):
                np.testing.assert_allclose(predictions, 10 * X[:, 0], atol=1e-5)
        (warning,) = caught
        print(warning.message)
    """
    message = run_python(code, env=os.environ | {"JBOOST_CACHE_DIR": str(tmp_path), "JBOOST_KERNELS": ""})
    assert cause in message
    assert "XLA kernels" in message
