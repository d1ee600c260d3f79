import errno
import pickle

import hypothesis
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_trees, grid_data, run_python, squared
from hypothesis import strategies
from spread import SAMPLED, assert_same_model, case, on_one_device, table

import jboost
from jboost.data import summary
from jboost.data.table import Table


def in_batches(data, ends):
    return [
        {name: values[start:stop] for name, values in data.items()} for start, stop in zip([0, *ends], [*ends, None], strict=True)
    ]


@pytest.mark.parametrize("name", ["search", pytest.param("ranking", marks=pytest.mark.slow)])
def test_bins_on_disk_change_no_bit(name, tmp_path):
    loss, data, valid, settings = case(name)
    cuts = pickle.loads(pickle.dumps(jboost.Dataset(**data).cuts()))
    stream = jboost.Dataset.from_batches(in_batches(data, [1, 1, 700, 5000]), cache=tmp_path, cuts=cuts)
    model = jboost.train(loss, stream, eval_set=jboost.Dataset.from_batches(in_batches(valid, [400])), **settings)
    assert_same_model(model, on_one_device(name))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_an_accelerator_reads_the_bins_in_blocks(tmp_path, reference_kernels, monkeypatch):
    monkeypatch.setattr(jboost.kernels.blocks, "MAX_BLOCK_BYTES", 4096)
    X, y, *_ = table()
    with reference_kernels("gpu"):
        stream = jboost.Dataset.from_batches([(X, y)], cache=tmp_path)
        assert_same_trees(*(jboost.train(squared, data, **SAMPLED) for data in (stream, (X, y))))
        assert stream.binned().store.on_host.block_rows == 512


def test_parquet_files_are_read_like_their_frame(tmp_path):
    loss, data, valid, settings = case("search")
    frame = data["X"].assign(y=data["y"], w=data["sample_weight"]).set_index(np.arange(len(data["y"])) ** 2)
    frame[:2500].to_parquet(tmp_path / "0.parquet", row_group_size=1000)
    frame[2500:].to_parquet(tmp_path / "1.parquet")
    stream = jboost.Dataset.from_parquet(tmp_path, "y", sample_weight="w")
    model = jboost.train(loss, stream, eval_set=jboost.Dataset(**valid), **settings)
    assert_same_model(model, on_one_device("search"))
    more = (
        jboost.train(loss, one, eval_set=jboost.Dataset(**valid), init_model=model, **settings)
        for one in (stream, jboost.Dataset(**data))
    )
    assert_same_model(*more)
    np.testing.assert_array_equal(model.predict(stream.take(np.arange(0, 6000, 7)).table), model.predict(data["X"][::7]))
    with pytest.raises(ValueError, match="no column 'z'"):
        jboost.Dataset.from_parquet(tmp_path, "z")


def test_given_cuts_make_room_for_new_gaps():
    X, y = grid_data()
    data = jboost.Dataset(X, y, cuts=jboost.Dataset(np.nan_to_num(X), y).cuts())
    assert_same_trees(jboost.train(squared, data, n_estimators=3), jboost.train(squared, (X, y), n_estimators=3))
    reads = []
    stream = jboost.Dataset.from_batches(lambda: reads.append(1) or [(X, y)], cuts=jboost.Dataset(np.nan_to_num(X), y).cuts())
    assert_same_trees(*(jboost.train(squared, one, n_estimators=3) for one in (stream, data)))
    assert len(reads) == 2
    with pytest.raises(ValueError, match="cuts are for max_bin=256"):
        jboost.train(squared, data, max_bin=16)


def test_sources_that_cannot_be_trusted_are_refused():
    X, y = grid_data()
    halves = [(X[:500], y[:500]), (X[500:], y[500:])]
    with pytest.raises(TypeError, match="cannot be read twice"):
        jboost.Dataset.from_batches(iter(halves))
    with pytest.raises(ValueError, match="differ in their sample_weight"):
        jboost.Dataset.from_batches([halves[0], {"X": X, "y": y, "sample_weight": abs(y)}])
    with pytest.raises(TypeError, match="'a' of X has numbers in some rows and categories in others"):
        jboost.Dataset.from_batches([(pd.DataFrame({"a": [value]}), [0]) for value in (1.0, "one")])
    for change in (list.reverse, list.pop):
        data = jboost.Dataset.from_batches(source := list(halves))
        change(source)
        with pytest.raises(ValueError, match="same batches each time"):
            jboost.train(squared, data)


def test_a_full_disk_is_an_error_that_leaves_nothing(tmp_path):
    code = """
        import os, resource, sys, numpy as np, jboost
        X = np.random.default_rng(0).normal(size=(50_000, 8))
        expected = np.asarray(jboost.Dataset(X, X[:, 0]).binned().store.columns)
        data, limits = jboost.Dataset.from_batches([(X, X[:, 0])], cache=sys.argv[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            jboost.train("squared_error", data)
        except OSError as error:
            print(error, os.listdir(sys.argv[1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert np.abs(data.binned().store.columns - expected.astype(int)).max() <= 1
    """
    printed = run_python(code, tmp_path)
    assert printed.startswith(f"[Errno {errno.EFBIG}] Could not write the bins to {tmp_path}")
    assert printed.endswith("[]")


@hypothesis.given(strategies.integers(0, 1000), strategies.integers(1, 40), strategies.booleans(), strategies.booleans())
def test_the_sketch_keeps_its_error_bound(seed, n_batches, is_weighted, is_sorted):
    rng, n_rows, points = np.random.default_rng(seed), 300 * n_batches, 64
    values = np.where(rng.random(n_rows) < rng.random(), rng.integers(0, 3, n_rows), rng.standard_cauchy(n_rows))
    values, weights = (
        np.sort(values) if is_sorted else values,
        rng.exponential(size=n_rows) ** 3 if is_weighted else np.ones(n_rows),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "SKETCH_POINTS", points)
        merger = summary.Merger()
        for rows in np.split(np.arange(n_rows), n_batches):
            merger.add(summary.Summary.of(Table(values[rows, None]), weights[rows] if is_weighted else None, None))
        (sketch,) = merger.result().sketches
    order = np.argsort(values)
    true, found = (
        np.append(0, np.cumsum(masses))[np.searchsorted(ordered, values)]
        for ordered, masses in ((values[order], weights[order]), (sketch.values, sketch.weights))
    )
    assert len(sketch.values) <= points + 2
    assert np.abs(found - true).max() <= (2 + np.log2(n_batches) // 2) / points * weights.sum()
