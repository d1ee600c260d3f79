import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_python

from jboost import cache, executables
from jboost.loss.frozen import freeze

FIT = """
    import sys, jax, jax.numpy as jnp, numpy as np, jboost
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append("backend_compile" in name))
    before, (level, factor) = dict(jax.config.values), map(float, sys.argv[1:])
    @jboost.objective(link=lambda score: factor * score)
    def loss(pred, y):
        return (pred - y - level) ** 2
    X = np.arange(300.0)[:, None]
    model = jboost.train(loss, (X, 0 * X[:, 0]), n_estimators=2)
    n_compiled = sum(compiled)
    assert dict(jax.config.values) == before
    print(n_compiled, round(float(model.predict(X)[0]), 3))
"""


@pytest.mark.slow
def test_a_new_process_loads_what_an_earlier_one_compiled_and_nothing_stale(tmp_path):
    def fit(level, factor):
        n_compiled, prediction = run_python(FIT, level, factor, env=os.environ | {"JBOOST_CACHE_DIR": str(tmp_path)}).split()
        return int(n_compiled) > 0, float(prediction)

    assert [fit(1, 1), fit(1, 2), fit(3, 1)] == [(True, 1), (False, 2), (True, 3)]
    for path in tmp_path.glob("run_chunk*"):
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert fit(1, 1) == (True, 1)


def test_a_program_that_calls_lapack_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("JBOOST_CACHE_DIR", str(tmp_path))
    for name, function in (("inverse", jnp.linalg.inv), ("negative", jnp.negative)):
        executables.obtain(
            name,
            functools.partial(jax.jit(function).lower, np.eye(3, dtype=np.float32)),
            name,
            None,
            executables.Placement(None, is_committed=False),
        )
    assert [path.name.split("-")[0] for path in tmp_path.iterdir()] == ["negative"]


def test_old_entries_make_room_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("JBOOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    (mine := tmp_path / "my-data.bin").write_bytes(bytes(5000))
    entries = [cache.Entry("code", number) for number in range(3)]
    for age, entry in enumerate(entries):
        entry.write(bytes(1000))
        os.utime(max(Path(tmp_path).glob("code*"), key=os.path.getmtime), (age, age))
    assert [entry.read() for entry in entries] == [None, bytes(1000), bytes(1000)]
    assert mine.exists()


def test_functions_have_one_digest_only_if_they_and_their_derivatives_agree():
    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return function

    def with_slopes(slope):
        function = jax.custom_jvp(jnp.sin)
        function.defjvps(lambda tangent, *_: slope * tangent)
        return function

    def functions():
        for number in (1.0, 1.0000001):
            table = np.append(np.zeros(5000, np.float32), np.float32(number))
            yield lambda x, number=number: jax.nn.softplus(x) * number
            yield jax.jit(lambda x, table=table: jax.jit(lambda x: (x * jnp.asarray(table)).sum())(x))
            yield with_slope(number)
        yield from (with_slopes(1.0), with_slopes(2.0))
        yield from (lambda x: x**2, lambda x: x**3, lambda x: x - 2 * x, lambda x: 2 * x - x)

    def identity(function):
        frozen = freeze(function, np.float32(0), use=lambda frozen, x: jax.grad(frozen)(x))
        return frozen.program.digest, tuple(np.asarray(constant).tobytes() for constant in frozen.constants)

    first, second = (list(map(identity, functions())) for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)
