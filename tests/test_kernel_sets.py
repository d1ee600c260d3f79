"""The contract of `KernelSet`, for every implementation, against NumPy.

Sizes lie on both sides of the tile boundaries of the CUDA kernels, which run in the simulator where there is no GPU.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda_simulator import simulate_gpu
from helpers import grid_data, squared

import jboost
from jboost import kernels
from jboost.kernels import keys as ordered_keys
from jboost.kernels.backend import Backend
from jboost.kernels.cells import lay_out_cells
from jboost.kernels.cuda import kernels as cuda_kernels
from jboost.kernels.layout import BinRules, BinStore, KeyRules, Ranges, Summand, as_strips


@pytest.fixture(params=list(kernels.KERNEL_SETS))
def run_kernels(request):
    """Return a function that jits and calls `function(*args)` on one kernel set."""
    backend = Backend(request.param, 2)

    def run(function, *args):
        def call(*args):
            with backend.activate():
                return function(*args)

        with simulate_gpu(), jax.default_device(jax.devices("cpu" if backend.family == "cpu" else None)[0]):
            return jax.device_get(jax.jit(call)(*args))

    return run


def make_store(row_count, feature_count=6, max_bin=256):
    """A constant feature, a skewed one, a full one, one with missing values, a categorical one, and short ones."""
    rng = np.random.default_rng(row_count)
    value_counts = np.array([1, 2, max_bin, 65, 40, *[3] * (feature_count - 5)])
    has_missing = np.isin(np.arange(feature_count), (3, 4))
    layout = lay_out_cells(value_counts, has_missing, np.arange(feature_count) == 4)
    columns = rng.integers(0, (value_counts + has_missing)[:, None], (feature_count, row_count)).astype(layout.code_dtype)
    columns[1] = rng.random(row_count) < 0.02
    return BinStore(columns, np.asarray(as_strips(columns.T)), layout)


def make_ranges(sizes):
    ends = np.cumsum(sizes, dtype=np.int32)
    return Ranges(ends - np.int32(sizes), ends)


def make_bin_rules(store, node_count):
    rng = np.random.default_rng(node_count)
    features = (np.arange(node_count, dtype=np.int32) + 2) % 5
    bitsets = rng.integers(0, 2**32, (node_count, store.layout.category_words), np.uint32)
    bins = rng.integers(0, store.layout.n_values[features] + 1).astype(np.int32)
    return BinRules(features, bins, rng.random(node_count) < 0.5, bitsets)


def goes_left(store, rules, node, rows):
    feature = rules.feature[node]
    bins = store.columns[feature, rows].astype(int)
    if store.layout.is_categorical[feature]:
        return rules.categories[node, bins >> 5] >> (bins & 31) & 1 == 1
    return (bins < rules.bin[node]) | ((bins == store.layout.n_values[feature]) & rules.missing_left[node])


def sum_bins(store, integers, rows):
    sums = np.zeros((store.layout.n_cells, integers.shape[1]), np.int64)
    np.add.at(sums, store.columns.T[rows] + store.layout.offsets[:-1], integers[rows, None])
    return sums


def to_int64(words):
    return np.array(words, order="C").view(np.int64)[..., 0]


@pytest.mark.parametrize(
    ("node_sizes", "feature_count", "channel_count"),
    [([1023, 0, 1, 127, 128, 129, 9, 511, 512, 513, 1025], 6, 2), ([70, 0, 30], 33, 4), ([0] * 255 + [3, 0, 40], 32, 2)],
    ids=["row tiles", "two feature blocks", "over 256 nodes"],
)
def test_build_histograms_sums_each_range(run_kernels, node_sizes, feature_count, channel_count):
    rng = np.random.default_rng(0)
    row_count = sum(node_sizes)
    store = dataclasses.replace(make_store(row_count, feature_count), active=np.arange(feature_count) != 5)
    # Counters of 32 bits wrap around in both directions, and some values do not fit them at all.
    magnitudes = [0, 0.5, 1.5, 2.0**19 - 1, 2.0**19, 2.0**30, 2.0**31 - 128, 2.0**31, 2.0**38]
    values = (rng.choice(magnitudes, (row_count, channel_count)) * rng.choice([-1, 1, 1], (row_count, channel_count)) / 4).astype(
        "f4"
    )
    row_index = rng.permutation(row_count).astype(np.int32)
    ranges = make_ranges(node_sizes)
    is_skipped = (np.array(node_sizes) == 9) | ((np.array(node_sizes) == 0) & (np.arange(len(node_sizes)) > 1))
    slots = np.where(is_skipped, -1, np.cumsum(~is_skipped[::-1])[::-1] - 1).astype(np.int32)
    stale_pool = np.full((slots.max() + 2, store.layout.n_cells, channel_count, 2), 7, np.uint32)

    pool = run_kernels(kernels.histogram, stale_pool, slots, store, values, np.full(channel_count, 4, "f4"), row_index, ranges)

    is_active = np.flatnonzero(np.repeat(store.active, np.diff(store.layout.offsets)))
    for slot, start, stop in zip(slots[~is_skipped], *(ends[~is_skipped] for ends in ranges), strict=True):
        expected = sum_bins(store, np.rint(values * 4).astype(np.int64), row_index[start:stop])
        np.testing.assert_array_equal(to_int64(pool[slot])[is_active], expected[is_active])
    np.testing.assert_array_equal(pool[-1], stale_pool[-1])


@pytest.mark.parametrize("feature_count", [5, 12])  # which gives other tile sizes
def test_scan_splits_subtracts_and_accumulates(run_kernels, feature_count):
    store = make_store(300, feature_count)
    layout = store.layout
    integers = np.random.default_rng(0).integers(-(2**41), 2**41, (300, 2))
    no_missing_rows = np.flatnonzero(store.columns[3] != layout.n_values[3])
    histograms = np.stack([sum_bins(store, integers, rows) for rows in (np.arange(300), no_missing_rows, np.arange(0))])
    slots = np.array([0, -1, 1, 2], np.int32)

    pool, sums = run_kernels(kernels.scan, histograms[..., None].view(np.uint32), slots, np.int32([1, -1, -1, -1]), store)

    histograms[0] -= histograms[1]
    np.testing.assert_array_equal(to_int64(pool), histograms)
    for node, histogram in zip((0, 2, 3), histograms, strict=True):
        total = histogram[0]  # feature 0 has one bin
        expected = np.zeros((2, 2, len(layout.tile_runs) * layout.tile), np.float32)
        for feature, direction in np.argwhere((layout.run_starts >= 0) & ~layout.is_categorical[:, None]):
            running = np.cumsum(histogram[layout.offsets[feature] :][: layout.n_values[feature]][:: 1 - 2 * direction], axis=0)
            expected[..., layout.run_starts[feature, direction] :][..., : len(running)] = running.T, (total - running).T
        np.testing.assert_array_equal(sums.sides[node].reshape(expected.shape), expected)
        np.testing.assert_array_equal(to_int64(sums.totals[node]), total)
        np.testing.assert_array_equal(sums.levels[node, :, :40], histogram[layout.offsets[4] :][:40].T.astype(np.float32))
        assert not sums.levels[node, :, 40:].any()
    assert sums.has_missing[[0, 2, 3], 3].tolist() == [True, False, False]
    assert not sums.has_missing[[0, 2, 3], :3].any()


@pytest.mark.parametrize(
    ("node_sizes", "max_bin", "max_spans"),
    [
        ([2047, 0, 1, 2048, 31, 32, 33, 2049, 255, 256, 257], 256, 4096),
        ([4097, 4095, 20], 700, 3),
        ([90, 40], 70_000, 4096),
        ([1, 2] * 129, 256, 4096),
    ],
    ids=["row tiles", "two tiles in a span, two bytes in a bin", "four bytes in a bin", "over 256 nodes"],
)
def test_partition_rows_is_stable(run_kernels, monkeypatch, node_sizes, max_bin, max_spans):
    monkeypatch.setattr(cuda_kernels, "_MAX_SPANS", max_spans)
    row_count = sum(node_sizes) + 5
    store = make_store(row_count, max_bin=max_bin)
    rules = make_bin_rules(store, len(node_sizes))
    ranges = make_ranges(node_sizes)
    row_index = np.random.default_rng(0).permutation(row_count).astype(np.int32)

    new_index, middles = run_kernels(kernels.partition, row_index, ranges, store, rules)

    expected = row_index.copy()
    for node, (start, stop) in enumerate(zip(*ranges, strict=True)):
        is_left = goes_left(store, rules, node, row_index[start:stop])
        expected[start:stop] = row_index[start:stop][np.argsort(~is_left, kind="stable")]
        assert middles[node] == start + is_left.sum()
    np.testing.assert_array_equal(new_index, expected)


@pytest.mark.parametrize(("row_count", "max_bin"), [(1023, 256), (1025, 700), (300, 70_000)])
def test_assign_leaves_routes_rows_from_the_root(run_kernels, row_count, max_bin):
    store = make_store(row_count, max_bin=max_bin)
    left = np.array([1, 3, 5, 7, 9, 0, 0, 0, 0, 0, 0], np.int32)
    rules = make_bin_rules(store, len(left))
    row_index = np.arange(row_count, dtype=np.int32)
    no_ranges = make_ranges([0] * len(left))

    leaves = run_kernels(kernels.label_rows, row_index, no_ranges, left < 0, left, store, rules, np.int32(row_count - 3))

    expected = np.zeros(row_count, np.int32)
    for node in np.flatnonzero(left):
        rows = np.flatnonzero(expected[:-3] == node)
        expected[rows] = left[node] + ~goes_left(store, rules, node, rows)
    assert len(set(expected)) > 4
    np.testing.assert_array_equal(leaves, expected)


@pytest.mark.parametrize(("row_count", "widths"), [(2047, (1, 1)), (8193, (1, 1)), (513, (3, 3)), (257, (7, 1))])
def test_stack_gradients_pads_and_counts_exponents(run_kernels, row_count, widths):
    rng = np.random.default_rng(0)
    first, second = (rng.standard_cauchy((row_count, width)).astype(np.float32) ** 3 for width in widths)

    values, counts = run_kernels(kernels.join_channels, first, second)

    expected = np.pad(np.hstack([first, second]), ((0, 0), (0, 2 ** math.ceil(math.log2(sum(widths))) - sum(widths))))
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(
        counts, [np.bincount(column.view(np.int32) >> 23 & 255, minlength=256) for column in expected.T]
    )


def test_sum_segments_is_exact_in_fixed_point(run_kernels):
    rng = np.random.default_rng(0)
    summands = []
    # Rows, columns and segments. More summands than one launch takes, and one with more segments than shared memory holds.
    for row_count, width, segment_count in [
        (2047, 1, 1),
        (4097, 1, 128),
        (90, 33, 5),
        (700, 3, 2048),
        (50, 1, 4096),
        (50, 1, 4097),
    ]:
        values = (rng.standard_cauchy((row_count, width)) * 10.0 ** rng.integers(-20, 20, width)).astype(np.float32)
        summands.append(Summand(values, rng.integers(0, segment_count, row_count, np.int32), segment_count))
    summands[1].values[:2, 0] = np.inf, np.nan
    summands[2].values[:, 1] = 0
    summands[2].values[:, 2] = np.nextafter(np.float32(-2), 0)  # the sum that is nearest to the overflow limit

    for summand, sums in zip(summands, run_kernels(kernels.segment_sums, summands), strict=True):
        finite = np.where(np.isfinite(summand.values), summand.values, 0).astype(np.float64)
        count_bits = np.frexp((summand.values != 0).sum(axis=0))[1]
        scale = 2.0 ** np.minimum(62 - np.frexp(np.abs(finite).max(axis=0))[1] - count_bits, 125)
        integers = np.zeros(sums.shape, np.int64)
        np.add.at(integers, summand.segments, np.rint(finite * scale).astype(np.int64))
        expected = (integers.astype(np.float32) / scale).astype(np.float32)
        expected[summand.segments[~np.isfinite(summand.values).all(axis=1)]] = np.nan
        np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize(("row_count", "feature_count", "dtype", "by_feature"), [(257, 5, "f4", False), (255, 33, "f8", True)])
def test_bin_features_counts_the_cuts_at_or_below_a_value(run_kernels, row_count, feature_count, dtype, by_feature):
    rng = np.random.default_rng(0)
    cuts = np.sort(1 + rng.normal(size=(feature_count, 254)) * (1e-12 if dtype == "f8" else 1), axis=1).astype(dtype)
    X = np.take_along_axis(cuts.T, rng.integers(0, 254, (row_count, feature_count)), axis=0)
    X[::2] = np.nextafter(X[::2], -np.inf)
    X[:3, 0] = np.nan, np.inf, -np.inf
    expected = np.stack(
        [
            np.where(np.isnan(column), 255, np.searchsorted(edges, column, "right"))
            for column, edges in zip(X.T, cuts, strict=True)
        ]
    )
    bits = ordered_keys.float_bits(X)
    bits[:, 1, -1] = expected[1] = np.arange(row_count) % 255
    layout = lay_out_cells(np.full(feature_count, 255), np.ones(feature_count, bool), np.arange(feature_count) == 1)
    cut_keys = np.concatenate([ordered_keys.host_keys(cuts), np.tile(ordered_keys.ABOVE_INFINITY, (feature_count, 2, 1))], axis=1)

    def bin_features(bits, cut_keys, layout):
        cut_keys = ordered_keys.fit_thresholds(cut_keys, bits.shape[-1])
        return kernels.bin_keys(ordered_keys.to_keys(bits), cut_keys, layout, None, by_feature=by_feature)

    columns, feature_blocks = run_kernels(bin_features, bits.swapaxes(0, int(by_feature)), cut_keys, layout)

    np.testing.assert_array_equal(columns, expected)
    np.testing.assert_array_equal(np.hstack(feature_blocks)[:, :feature_count], expected.T)


def find_leaf(row_keys, rules, tree):
    node = 0
    while rules.left[tree, node]:
        key = row_keys[rules.feature[tree, node]].tolist()
        code = key[-1] ^ 2**31
        if key[-1] == 2**32 - 1 or (rules.is_categorical[tree, node] and code >= 64):
            is_left = rules.missing_left[tree, node]
        elif rules.is_categorical[tree, node]:
            is_left = rules.categories[rules.threshold[tree, node, 0], code >> 5] >> (code & 31) & 1
        else:
            is_left = key[::-1] < rules.threshold[tree, node, ::-1].tolist()
        node = rules.left[tree, node] + (not is_left)
    return node


@pytest.mark.parametrize(
    ("row_count", "feature_count", "key_words", "output_count", "leaf_size", "dtype"),
    [(257, 56, 1, 1, 1, "f4"), (255, 57, 1, 3, 1, "f4"), (40, 28, 2, 4, 2, "f8"), (40, 29, 2, 3, 3, "f4")],
)
def test_traversal_finds_and_adds_leaves(run_kernels, row_count, feature_count, key_words, output_count, leaf_size, dtype):
    rng = np.random.default_rng(0)
    shape = (18, 15)
    row_keys = (2**31 + rng.integers(0, 4, (row_count, feature_count, key_words))).astype(np.uint32)  # so that words tie
    row_keys[:, -1] = 2**31 + rng.integers(0, 70, (row_count, 1))
    row_keys[rng.random(row_keys.shape[:2]) < 0.1] = 2**32 - 1
    features = rng.choice([0, 1, feature_count - 2, feature_count - 1], shape).astype(np.int32)
    rules = KeyRules(
        feature=features,
        threshold=np.where(
            (features == feature_count - 1)[..., None],
            rng.integers(0, 9, (*shape, 1)),
            2**31 + rng.integers(0, 4, (*shape, key_words)),
        ).astype(np.uint32),
        missing_left=rng.random(shape) < 0.5,
        is_categorical=features == feature_count - 1,
        categories=rng.integers(0, 2**32, (9, 2), np.uint32),
        left=np.where((np.arange(15) < 7) & (rng.random(shape) < 0.85), 2 * np.arange(15) + 1, 0).astype(np.int32),
    )
    values = rng.normal(size=(*shape, leaf_size)).astype(dtype)
    scores = rng.normal(size=(row_count, output_count)).astype(dtype)

    def traverse(scores, row_keys, rules, values):
        return kernels.find_leaves(row_keys, rules), kernels.add_leaf_values(scores, row_keys, rules, values, np.int32(17))

    with jax.enable_x64(dtype == "f8"):
        leaves, new_scores = run_kernels(traverse, scores, row_keys, rules, values)

    expected_leaves = np.array([[find_leaf(row, rules, tree) for tree in range(18)] for row in row_keys])
    np.testing.assert_array_equal(leaves, expected_leaves)
    expected = scores.copy()
    for tree, first_output in zip(range(17), itertools.cycle(range(0, output_count, leaf_size))):
        expected[:, first_output : first_output + leaf_size] += values[tree, expected_leaves[:, tree]]
    np.testing.assert_array_equal(new_scores, expected)


def test_operands_of_other_dtypes_or_shapes_are_rejected():
    store = make_store(10)
    pool = np.zeros((1, store.layout.n_cells, 2, 2), np.uint32)
    operands = [
        pool,
        np.zeros(1, np.int32),
        store,
        np.ones((10, 2), "f4"),
        np.ones(2, "f4"),
        np.arange(10, dtype="i4"),
        make_ranges([10]),
    ]
    for index, operand, error, message in [
        (0, pool[:, 1:], ValueError, "needs pool of shape"),
        (1, np.zeros(2, np.int32), ValueError, r"needs starts of shape \(nodes\), not \(1,\)"),
        (2, dataclasses.replace(store, strips=store.strips[:, 1:]), ValueError, "needs feature_blocks of shape"),
        (3, np.ones((10, 2), "f2"), TypeError, "needs values of dtype float32, not float16"),
        (4, np.ones(4, "f4"), ValueError, "needs pool of shape|needs scale of shape"),
        (5, np.arange(9, dtype="i4"), ValueError, "needs row_index of shape"),
    ]:
        with pytest.raises(error, match=message):
            kernels.histogram(*operands[:index], operand, *operands[index + 1 :])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("row_count", [1, 5000])
def test_a_model_cast_to_half_precision_raises_before_any_kernel_runs(dtype, row_count):
    X, y = grid_data()
    model = jboost.train(squared, (X, y), n_estimators=3)
    cast_model = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, model)
    with pytest.raises(TypeError, match="needs scores of dtype float32 or float64"):
        cast_model.predict(np.resize(X, (row_count, 5)))
