import json
import os
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
from fixtures.make_fixture import PARAMS, make_data
from helpers import ENDS, ONE_SHOT, STEP, grid_data, run_python, squared, step_labels

import jboost
from jboost.model.file import _checksum
from jboost.tree.arrays import NODE_FIELDS

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def model():
    return jboost.train(squared, grid_data(), n_estimators=5)


def test_version_1_still_opens():
    expected = json.loads((FIXTURES / "version_1.json").read_text())
    model = jboost.load(FIXTURES / "version_1.jboost")
    np.testing.assert_allclose(model.predict(pd.DataFrame(expected["X"]), offset=0.5), expected["predictions"], rtol=1e-6)
    np.testing.assert_allclose(model.history["valid"]["rmse"], expected["rmse"])
    assert model.loss_params == {"power": 1.25}


@pytest.mark.parametrize("name", ["version_1_checkpoint", "version_2_checkpoint"])
def test_fixture_keeps_thresholds_and_predictions_when_saved_again(name, tmp_path):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    model = jboost.load(FIXTURES / f"{name}.jboost")
    model.save(tmp_path / "model")
    assert (model.feature_importance("count") > 0).all()
    for loaded in (model, jboost.load(tmp_path / "model")):
        assert loaded.trees.threshold[0].tolist() == expected["threshold_keys"]
        assert loaded.predict(make_data()[0][:40]).tolist() == expected["predictions"]


@pytest.mark.parametrize("name", ["version_1_checkpoint", "version_2_checkpoint"])
def test_fixture_checkpoint_resumes(name):
    X, y = data = make_data()
    checkpoint = jboost.load(FIXTURES / f"{name}.jboost")
    model = jboost.train("squared_error", data, eval_set=data, init_model=checkpoint, n_estimators=10, **PARAMS)
    losses = model.history["valid"]["loss"]
    np.testing.assert_array_equal(losses[:6], checkpoint.history["valid"]["loss"])
    assert losses[-1] < losses[:6].min()
    assert losses[-1] == pytest.approx(squared(model.predict(X), y).mean(), rel=1e-4)
    np.testing.assert_allclose(model[:6].predict(X), checkpoint.predict(X), rtol=1e-5)


def test_version_2_fixture_holds_column_types_and_dropout_log():
    X, y = make_data()
    model = jboost.load(FIXTURES / "version_2_checkpoint.jboost")
    with pytest.raises(TypeError, match="'time'"):
        model.predict(X.assign(time=X["time"].dt.tz_localize(None)))
    loss = squared(model[:3].predict(X), y).mean()
    assert loss == pytest.approx(model.history["train"]["loss"][2], rel=1e-5)
    with pytest.raises(ValueError, match=r"jboost\.refresh"):
        jboost.load(FIXTURES / "version_1_checkpoint.jboost")[:3]


def test_a_model_of_a_lambda_loads_in_a_new_process(tmp_path):
    model = jboost.train(jboost.objective(lambda pred, y: squared(pred, y), link=jnp.exp), (STEP, step_labels(0, 1)), **ONE_SHOT)
    model.save(tmp_path / "model")
    printed = run_python("import sys, jboost; print(jboost.load(sys.argv[1]).predict([[0], [1]]).tolist())", tmp_path / "model")
    assert json.loads(printed) == model.predict(ENDS).tolist() == pytest.approx([1, np.e])


def test_a_link_that_cannot_be_stored_is_asked_for(tmp_path):
    loss = jboost.objective(squared, link=lambda score, *, factor: factor * score)
    jboost.train(loss, (STEP, step_labels(1, 2)), loss_params={"factor": 3.0}, **ONE_SHOT).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"load\(path, objective="):
        jboost.load(tmp_path / "model").predict(ENDS)
    np.testing.assert_allclose(jboost.load(tmp_path / "model").predict_raw(ENDS), [1, 2])
    np.testing.assert_allclose(jboost.load(tmp_path / "model", objective=loss).predict(ENDS), [3, 6])


def test_pickle(model):
    X, _ = grid_data()
    np.testing.assert_array_equal(model.predict(X), pickle.loads(pickle.dumps(model)).predict(X))
    assert pickle.loads(pickle.dumps(jboost.objectives.huber)) is jboost.objectives.huber


def rewritten(change):
    def rewrite(path):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        arrays = safetensors.numpy.load(path.read_bytes())
        change(arrays := {name: array.copy() for name, array in arrays.items()}, metadata)
        path.write_bytes(safetensors.numpy.save(arrays, metadata))

    return rewrite


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (rewritten(lambda _, metadata: metadata.update(version="3")), "newer .* Upgrade"),
        (rewritten(lambda _, metadata: metadata.pop("format")), "no jboost header"),
        (rewritten(lambda arrays, _: np.put(arrays["left"], 0, 10**6)), "child index is out of range"),
        (rewritten(lambda arrays, _: np.put(arrays["left"], 1, 1)), "child index is out of range"),
        (rewritten(lambda arrays, _: np.put(arrays["feature"], 0, 5)), "feature index is out of range"),
        (rewritten(lambda arrays, _: np.put(arrays["value"], 9, 1.0)), "checksum"),
        (rewritten(lambda arrays, _: arrays.update(gain=arrays["gain"][1:])), "wrong shape"),
    ],
)
def test_a_bad_file_is_refused(model, damage, message, tmp_path):
    model.save(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        jboost.load(tmp_path / "model")


def rewrite_with_checksum(path, array_changes, header_changes):
    """Replace entries of a file, and give it the right checksum. An array's entry is a function of the old array."""

    def change(arrays, metadata):
        arrays.update({name: np.ascontiguousarray(replace(arrays.get(name))) for name, replace in array_changes.items()})
        metadata["model"] = json.dumps(json.loads(metadata["model"]) | header_changes)
        metadata["sha256"] = _checksum(metadata["model"], arrays)

    rewritten(change)(path)


@pytest.mark.parametrize(
    ("array_changes", "header_changes", "message"),
    [
        ({"start": lambda old: old.astype(np.float16)}, {}, "'start' has the unsupported type F16"),
        ({"start": lambda old: old.astype(np.int32)}, {}, "'start' has the type int32"),
        ({"value": lambda old: old.astype(jnp.bfloat16)}, {}, "'value' has the unsupported type BF16"),
        ({"left": lambda old: old.astype(np.int64)}, {}, "'left' has the wrong shape or type"),
        ({"threshold": lambda old: old.astype(np.uint16)}, {}, "'threshold' has the wrong shape or type"),
        ({"missing_left": lambda old: (7 * old.view(np.uint8)).view(bool)}, {}, "other than 0 and 1"),
        ({"scales": lambda old: old[1:]}, {}, "'scales' has the wrong shape"),
        ({"categories": lambda _: np.zeros((0, 2**28), np.uint32)}, {}, "implausible shape"),
        ({"categories": lambda _: np.zeros((0, 2**20), np.uint32)}, {}, "1048576 words do not fit"),
        ({"linear": lambda _: np.zeros((5, 0, 2**20), np.float32)}, {}, "'linear' has the wrong shape"),
        ({"unused": lambda _: np.zeros((0, 2**28), np.float32)}, {}, "implausible shape"),
        ({}, {"link": 0}, "link must be"),
        ({}, {"link": ""}, "link must be"),
        ({}, {"link": "ordered_classes"}, "lacks 'cuts'"),
        ({}, {"needs_offset": "no"}, "needs_offset must be"),
        ({}, {"offset_output": 1}, "offset_output must be"),
        ({}, {"trees_per_round": 1.0}, "trees_per_round must be"),
        ({}, {"levels": 5}, "levels must"),
        ({}, {"link_options": {"value": 3}}, "link_options must be"),
        ({}, {"loss_params": {"list": []}}, "loss_params must be"),
        ({}, {"history": {"dict": [["train", {"dict": [["loss", {"array": "start"}]]}]]}}, "history.* wrong shape"),
        ({}, {"carry": {"dict": [["noise", {"array": "start"}]]}}, "'noise' has the wrong shape"),
    ],
)
def test_load_rejects_invalid_entry_with_right_checksum(model, array_changes, header_changes, message, tmp_path):
    model.save(tmp_path / "model")
    rewrite_with_checksum(tmp_path / "model", {}, {})
    assert jboost.load(tmp_path / "model").n_estimators == 5
    rewrite_with_checksum(tmp_path / "model", array_changes, header_changes)
    with pytest.raises(ValueError, match=message):
        jboost.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("array_changes", "header_changes", "message"),
    [
        ({}, {"category_words": 2**28}, "words do not fit"),
        ({"category_boundaries": lambda old: old + 60_000}, {}, "code is out of range"),
        ({"category_boundaries": lambda old: old[::-1]}, {}, "not ascending"),
        ({"category_counts": lambda old: old + 2**30}, {}, "'category_boundaries' has the wrong shape"),
    ],
)
def test_load_rejects_invalid_sparse_category_sets(array_changes, header_changes, message, tmp_path):
    jboost.load(FIXTURES / "version_1_checkpoint.jboost").save(tmp_path / "model")
    rewrite_with_checksum(tmp_path / "model", array_changes, header_changes)
    with pytest.raises(ValueError, match=message):
        jboost.load(tmp_path / "model")


def test_file_without_trees_cannot_declare_large_rounds_or_trees(model, tmp_path):
    model[:0].save(tmp_path / "model")
    changes = dict.fromkeys(NODE_FIELDS, lambda old: np.zeros((0, 2**22, *old.shape[2:]), old.dtype))
    del changes["categories"]
    rewrite_with_checksum(tmp_path / "model", changes, {})
    assert jboost.load(tmp_path / "model").leaves.shape == (0, 1, 1)
    rewrite_with_checksum(tmp_path / "model", {}, {"trees_per_round": 2**28})
    with pytest.raises(ValueError, match="trees_per_round must be"):
        jboost.load(tmp_path / "model")


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_model_is_saved_as_float32(model, dtype, tmp_path):
    narrow = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, model)
    narrow.save(tmp_path / "model")
    loaded = jboost.load(tmp_path / "model")
    assert loaded.start.dtype == loaded.leaves.dtype == np.float32
    np.testing.assert_array_equal(loaded.leaves, narrow.leaves.astype(np.float32))


def test_a_crash_while_saving_leaves_the_old_file(model, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    model[:2].save(tmp_path / "model")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model")
    assert jboost.load(tmp_path / "model").n_estimators == 2
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
