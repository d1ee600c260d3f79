"""Each kernel against NumPy, and every version of it against the others, bit for bit."""

import functools
import math
import re
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jboost
from jboost import kernels
from jboost.kernels import keys
from jboost.kernels.backend import Backend
from jboost.kernels.cpu import abi, loader
from jboost.kernels.fixed_point import histogram_rounding, row_sum, segment_sums
from jboost.kernels.layout import BinRules, KeyRules, Ranges

BACKENDS = [Backend("xla", 1), Backend("cpu", 1), Backend("cpu", 3), Backend("gpu", 1), Backend("tpu", 1)]
if jax.default_backend() == "gpu":  # these inputs are too large for the simulator
    BACKENDS.append(Backend("cuda", 1))


def on_each(function, *args):
    """The result of `function`, which must have the same bits on every backend."""

    def run(backend, *args):
        with backend.activate():
            return function(*args)

    def run_on_device(backend):
        with jax.default_device(jax.devices(None if backend.family in ("gpu", "cuda") else "cpu")[0]):
            return jax.tree.map(np.asarray, jax.jit(functools.partial(run, backend))(*jax.device_get(args)))

    first, *others = map(run_on_device, BACKENDS)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)
    return first


@functools.cache
def mixed_store(n_rows, n_levels):
    rng = np.random.default_rng(n_rows)
    columns = {f"x{i}": rng.normal(size=n_rows).round(i % 4) for i in range(33)}
    columns |= {
        "constant": np.ones(n_rows),
        "skewed": 1.0 * (rng.random(n_rows) < 0.01),
        "level": rng.integers(0, n_levels, n_rows).astype(str),
    }
    frame = pd.DataFrame(columns).mask((rng.random((n_rows, 36)) < 0.1) & (np.arange(36) % 2 == 1))
    return jboost.Dataset(frame, np.zeros(n_rows)).binned().store


@pytest.mark.parametrize(("n_rows", "n_levels", "width"), [(40_000, 10, 1), (6000, 700, 3), (300, 10, 2)])
def test_histograms_and_scans_are_exact(n_rows, n_levels, width):
    store, rng = mixed_store(n_rows, n_levels), np.random.default_rng(0)
    gradients, hessians = rng.standard_cauchy((2, store.n_rows, width)).astype(np.float32)
    order = rng.permutation(store.n_rows).astype(np.int32)
    ranges = Ranges(np.array([0, 0, 7, 9], np.int32), np.array([n_rows, 7, 7, n_rows // 2], np.int32))
    slots, minus = np.array([2, 0, 1, 3], np.int32), np.array([0, -1, -1, -1], np.int32)
    n_cells = int(store.layout.offsets[-1])

    def run(store, gradients, hessians, order):
        rounding = histogram_rounding(gradients, hessians)
        pool = kernels.new_pool(rounding.values, 4, store.layout.n_cells)
        for part in (slice(0, 1), slice(1, 4)):
            own = Ranges(jnp.array(ranges.start[part]), jnp.array(ranges.stop[part]))
            pool = kernels.histogram(pool, jnp.array(slots[part]), store, rounding.values, rounding.scale, order, own)
        pool, sums = kernels.scan(pool, jnp.array(slots), jnp.array(minus), store)
        return rounding, pool[:, :n_cells], sums

    rounding, pool, sums = on_each(run, store, gradients, hessians, order)
    integers = np.rint(rounding.values * rounding.scale).astype(np.int64)
    cells = np.asarray(store.columns).T + np.asarray(store.layout.offsets[:-1])
    for node, rows in enumerate([order[7:n_rows], order[:7], order[:0], order[9 : n_rows // 2]]):
        expected = np.zeros((n_cells, integers.shape[1]), np.int64)
        np.add.at(expected, cells[rows], integers[rows, None])
        np.testing.assert_array_equal(pool[slots[node]].copy().view(np.int64)[..., 0], expected)
        is_gap = np.asarray(store.columns).T[rows] == np.asarray(store.layout.n_values)
        np.testing.assert_array_equal(sums.has_missing[node], is_gap.any(axis=0))
        running = np.cumsum(expected[: int(store.layout.n_values[0])], axis=0)
        sides = sums.sides[node].reshape(2, integers.shape[1], -1)[..., : len(running)]
        np.testing.assert_array_equal(sides, np.stack([running.T, (integers[rows].sum(axis=0) - running).T]).astype(np.float32))


def sums_by_cell(store, values, order, ranges):
    slots, n_cells = np.arange(len(ranges.start), dtype=np.int32), int(store.layout.offsets[-1])

    def run(store, values, order, slots, ranges):
        pool = kernels.new_pool(values, len(slots), store.layout.n_cells)
        return kernels.histogram(pool, slots, store, values, jnp.ones(values.shape[1]), order, ranges)[:, :n_cells]

    return on_each(run, store, values, order, slots, ranges).copy().view(np.int64)[..., 0]


def assert_sums_and_sides(store, codes):
    """Of a large node, a middling one, a small one and an empty one, whose rows have these codes."""
    rng, n_rows = np.random.default_rng(1), len(codes)
    values = np.rint(rng.standard_cauchy((store.n_rows, 2)) * 1e4).astype(np.float32)
    ends = np.array([0, n_rows - 3000, n_rows - 40, n_rows, n_rows], np.int32)
    nodes = [np.sort(rows) for rows in np.split(rng.permutation(n_rows), ends[1:-1])]
    order, ranges = np.concatenate([*nodes, np.arange(n_rows, store.n_rows)]).astype(np.int32), Ranges(ends[:-1], ends[1:])
    for rows, sums in zip(nodes, sums_by_cell(store, values, order, ranges), strict=True):
        expected = np.zeros_like(sums)
        np.add.at(expected, codes[rows] + np.asarray(store.layout.offsets[:-1]), values[rows, None].astype(np.int64))
        np.testing.assert_array_equal(sums, expected)
    rules = BinRules(np.arange(4, dtype=np.int32) % 2, np.ones(4, np.int32), np.zeros(4, bool), np.zeros((4, 0), np.uint32))
    new_order, _ = on_each(kernels.partition, order, ranges, store, rules)
    expected = [rows[np.argsort(codes[rows, node % 2] > 0, kind="stable")] for node, rows in enumerate(nodes)]
    np.testing.assert_array_equal(new_order[:n_rows], np.concatenate(expected))


@pytest.mark.parametrize("most", [200, 700])
def test_features_that_share_a_code_keep_their_own_sums(most):
    counts = [2] * 11 + [most, 1, 3, 5, 17, 16, 1] + [2, 3] * 20 + [100] * 22
    X = np.random.default_rng(0).integers(0, counts, (21_000, len(counts)))
    store = jboost.Dataset(X, X[:, 0]).binned(1024).store
    assert store.bundles is not None and len(store.strips) == 2
    assert_sums_and_sides(store, X)


@pytest.mark.parametrize(("n_rows", "n_values"), [(70_000, 4), (4000, 250)])
def test_sparse_bins_sum_and_split_as_dense_ones(n_rows, n_values):
    rng = np.random.default_rng(0)
    X = rng.integers(1, n_values, (n_rows, 40)) * (rng.random((n_rows, 40)) < np.append(0.9, np.full(39, 0.05)))
    store = jboost.Dataset(scipy.sparse.csr_array(X), X[:, 0]).binned().store
    assert store.sparse is not None
    assert_sums_and_sides(store, np.stack([np.unique(column, return_inverse=True)[1] for column in X.T], axis=1))


def test_sums_at_the_overflow_limit():
    store = mixed_store(40_000, 10)

    def run(store):
        values = jnp.tile(jnp.array([2.0**19 - 1, 1 - 2.0**19], jnp.float32), (store.n_rows, 1))
        rows, zero = jnp.arange(store.n_rows), jnp.zeros(1, jnp.int32)
        pool = kernels.histogram(
            kernels.new_pool(values, 1, store.layout.n_cells), zero, store, values, jnp.ones(2), rows, Ranges(zero, zero + 40_000)
        )
        return kernels.scan(pool, zero, zero - 1, store)[1].totals

    assert on_each(run, store).copy().view(np.int64).ravel().tolist() == [40_000 * (2**19 - 1), -40_000 * (2**19 - 1)]


def test_partition_is_stable():
    store, order = mixed_store(40_000, 10), np.arange(40_960, dtype=np.int32)
    ranges = Ranges(np.array([0, 36_000, 36_000], np.int32), np.array([36_000, 36_000, 40_000], np.int32))
    rules = BinRules(
        np.array([1, 0, 35], np.int32),
        np.array([30, 1, 1], np.int32),
        np.array([True, False, False]),
        np.full((3, 1), 0b1010, np.uint32),
    )
    new_order, middle = on_each(kernels.partition, order, ranges, store, rules)
    codes = np.asarray(store.columns)
    goes_left = np.where(order < 36_000, (codes[1] < 30) | (codes[1] == store.layout.n_values[1]), np.isin(codes[35], (1, 3)))
    for start, stop, end_of_left in zip(*ranges, middle, strict=True):
        np.testing.assert_array_equal(new_order[start:stop], start + np.argsort(~goes_left[start:stop], kind="stable"))
        assert end_of_left == start + goes_left[start:stop].sum()


@pytest.mark.parametrize(("dtype", "channels"), [(np.float32, 1), (np.float32, 5), (np.float64, 2)])
def test_segment_sums_are_accurate_and_free_of_order(dtype, channels):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(50_000, channels)) * 10.0 ** (5 * np.arange(channels) - 9)).astype(dtype)
    segments = rng.integers(0, 9, 50_000)
    values[np.argmax(segments == 8), 0] = np.inf
    shuffled = rng.permutation(50_000)
    with jax.enable_x64(dtype == np.float64):
        sums, again = on_each(
            lambda *pairs: [segment_sums(*pair, 10) for pair in pairs], (values, segments), (values[shuffled], segments[shuffled])
        )
    np.testing.assert_array_equal(sums, again)
    expected = np.array([[math.fsum(column) for column in values[segments == segment].T] for segment in range(10)])
    np.testing.assert_allclose(sums, np.where(np.isinf(expected), np.nan, expected), rtol=2e-7 if dtype == np.float32 else 1e-11)


def test_a_sum_has_the_derivative_of_a_plain_sum():
    np.testing.assert_array_equal(jax.grad(lambda x: row_sum(x**2))(jnp.arange(3.0)), [0, 2, 4])


@jax.jit
def compare_as_keys(values, wide_values, threshold):
    return [
        keys.is_below(keys.to_keys(bits), keys.fit_thresholds(threshold, bits.shape[-1]))[0] for bits in (values, wide_values)
    ]


@given(st.floats(width=32), st.floats(allow_nan=False), st.sampled_from([None, -np.inf, 0, np.inf]))
def test_keys_compare_as_floats_do(value, threshold, towards):
    if towards is not None and not math.isnan(value):
        threshold = np.nextafter(value, towards) if towards else value
    bits = [keys.float_bits(np.array([value], dtype)) for dtype in (np.float32, np.float64)]
    assert list(map(bool, compare_as_keys(*bits, keys.host_keys(np.array([threshold]))))) == [value < threshold] * 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_count_the_cuts_at_or_below_a_value(dtype, reference_kernels):
    X = np.random.default_rng(0).standard_cauchy((3000, 35)).astype(dtype)
    X[:5, 0] = [np.nan, np.inf, -np.inf, -0.0, 1e-42]
    binned = jboost.Dataset(X, X[:, 1]).binned()
    with reference_kernels():
        jax.tree.map(np.testing.assert_array_equal, jboost.Dataset(X, X[:, 1]).binned(), binned)
    for column, cuts, codes in zip(
        X.T, keys.host_values(np.asarray(binned.edges[:, 1:])), np.asarray(binned.store.columns), strict=True
    ):
        np.testing.assert_array_equal(codes[:3000], np.where(np.isnan(column), 255, np.searchsorted(cuts, column, "right")))


def test_any_arrays_can_be_walked_as_trees():
    rng = np.random.default_rng(0)

    def noise(*tail, low=-40, high=40, dtype=np.int32):
        return rng.integers(low, high, (50, 31, *tail)).astype(dtype)

    rules = KeyRules(
        noise() * 10**6,
        noise(1, high=2**32, dtype=np.uint32),
        noise() > 0,
        noise() > 20,
        noise(2, dtype=np.uint32)[0],
        noise(low=-3, high=36),
    )
    row_keys, values = rng.integers(0, 2**32, (700, 3, 1)).astype(np.uint32), noise(1, dtype=np.float32)

    def walk(row_keys, rules, values):
        return kernels.find_leaves(row_keys, rules), kernels.add_leaf_values(
            jnp.zeros((len(row_keys), 1)), row_keys, rules, values, jnp.int32(99)
        )

    leaves, scores = on_each(walk, row_keys, rules, values)
    assert leaves.min() == 0 and 20 < leaves.max() < 31
    np.testing.assert_array_equal(scores[:, 0], values[np.arange(50), leaves, 0].sum(axis=1))
    np.testing.assert_equal(on_each(walk, row_keys[:1], rules, values), (leaves[:1], scores[:1]))


@pytest.mark.skipif(not shutil.which("c++"), reason="reading the header takes a compiler")
def test_struct_offsets_are_those_of_the_installed_header(tmp_path):
    checks = [
        f"offsetof(XLA_FFI_{name.split('__')[0]}, {name.split('__')[1]}) == {offset}"
        for name, offset in vars(abi).items()
        if re.fullmatch(r"[A-Z]\w+__\w+", name)
    ]
    checks += [
        f"XLA_FFI_ExecutionStage_EXECUTE == {abi.EXECUTE_STAGE}",
        f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}",
        f"sizeof(XLA_FFI_ThreadPool_Schedule_Args) == {abi.SCHEDULE_ARGS_SIZE}",
        f"offsetof(XLA_FFI_Metadata_Extension, extension_base.type) == {abi.EXTENSION_TYPE}",
    ]
    lines = ['#include "xla/ffi/api/c_api.h"', *(f"static_assert({check});" for check in checks)]
    (tmp_path / "check.cc").write_text("\n".join(lines))
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", tmp_path / "check.cc"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert len(checks) > 20 and done.returncode == 0, done.stderr


def test_a_damaged_or_unwritable_cache_is_only_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("JBOOST_CACHE_DIR", str(tmp_path))
    code = loader._machine_code("bridge.do_nothing", ())
    (entry,) = Path(tmp_path).iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert len(loader._machine_code("bridge.do_nothing", ())) == len(code)
    monkeypatch.setenv("JBOOST_CACHE_DIR", str(entry / "below_a_file"))
    assert len(loader._machine_code("bridge.do_nothing", ())) == len(code)
