"""Models trained here predict the same in XGBoost and Treelite, or are refused."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars
import pytest
import scipy.sparse
from helpers import ONE_SHOT, STEP, run_python, squared, step_labels
from test_exchange import SMALL, X, Y, agree, around, boost, frame_data, load, matrix, served

import jboost
from jboost.model.slicing import truncate_rounds


@pytest.fixture(scope="module")
def trained():
    return jboost.train(squared, (X, Y), **SMALL)


def test_exported_thresholds_route_as_jboost_does(trained):
    rows = around(trained.thresholds[np.isfinite(trained.thresholds)], np.float32)
    agree(trained.to_xgboost().predict(matrix(rows)), trained.predict(rows))
    tenths = np.round(X.astype(np.float64), 1)  # some round down to a float32, and some up
    model = jboost.train(squared, (tenths, Y), **SMALL)
    agree(model.to_xgboost().predict(matrix(tenths)), model.predict(tenths))


@pytest.mark.slow
def test_a_split_of_gaps_from_all_values(tmp_path):
    model = jboost.train(squared, (np.where(np.isnan(X), X, 1), 10 * np.isnan(X[:, 0])), **ONE_SHOT)
    rows = np.repeat(np.float32([np.nan, -3e38, 1, np.finfo(np.float32).max, np.inf]), 5).reshape(5, 5)
    model.to_xgboost(path := tmp_path / "model.json")
    agree(load(path).inplace_predict(rows), [10, 0, 0, 0, 0])
    json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("suffix", [".json", ".ubj"])
@pytest.mark.slow
def test_categories_to_xgboost(suffix, tmp_path):
    frame, y = frame_data(texts=("oak", "ash", "élan", "Zürich", "yew", "box"), numbers=range(0, 120, 3))
    model, path = jboost.train(squared, (frame, y), **SMALL), tmp_path / f"model{suffix}"
    model.to_xgboost(path)
    agree(jboost.from_xgboost(path).predict(frame), model.predict(frame))

    # Text is coded by its place among the levels, and small whole numbers by themselves. 1 and 500 are unseen.
    frame["zone"] = np.where(np.arange(1000) < 50, [1, 500] * 500, frame.zone.astype(float))
    places = {level: code for code, level in enumerate(model.blueprint.schema.levels[3])}
    codes = frame.assign(kind=frame.kind.map(places).astype(float)).to_numpy(np.float32)
    agree(load(path).inplace_predict(codes), model.predict(frame))
    model.to_xgboost(path, codes=True)
    agree(served(path, codes), model.predict(frame))

    model = jboost.train(squared, (frame.astype({"zone": np.float32}), y), **SMALL)
    model.to_xgboost(path)
    other_order = polars.from_pandas(frame.astype({"kind": object})).cast({"kind": polars.Enum(list(places)[::-1])})
    agree(load(path).predict(matrix(other_order)), model.predict(frame))


def test_sparse_input(trained):
    rows = scipy.sparse.csr_matrix(np.nan_to_num(X) * (np.random.default_rng(0).random(X.shape) < 0.12))
    booster = boost(rows, Y + 3 * (rows[:, 0].toarray()[:, 0] > 0.5))
    imported = jboost.from_xgboost(booster)
    for some in (rows, scipy.sparse.csr_matrix(np.nan_to_num(X) * (X > 0))):
        agree(imported.predict(some), booster.predict(matrix(some)))
    with pytest.raises(ValueError, match="missing=0"):
        jboost.train(squared, (rows, X[:, 0] > 0), init_model=imported)
    with pytest.raises(ValueError, match="trained on a sparse matrix"):
        jboost.train(squared, (rows, X[:, 0] > 0), n_estimators=0).to_xgboost()
    model = jboost.from_xgboost(booster, missing=0)
    agree(model.predict(rows), booster.predict(matrix(rows)))
    agree(model.to_xgboost(sparse=True).predict(matrix(rows)), booster.predict(matrix(rows)))
    agree(trained.to_xgboost(sparse=True).predict(matrix(rows)), trained.predict(rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("softmax", {"multi_strategy": "multi_output_tree", "num_parallel_tree": 2, "subsample": 0.5}),
        ("softmax", {"multi_strategy": "one_output_per_tree", "booster": "dart", "rate_drop": 0.5}),
        ("poisson", {"grow_policy": "symmetric"}),
    ],
    ids=str,
)
def test_models_trained_here(loss, settings, tmp_path):
    frame, y = frame_data(texts=(0, 1, 2, 5), numbers=range(40))
    model = jboost.train(loss, (frame, np.digitize(y, [0, 1.5])), **SMALL, **settings)
    model.to_xgboost(path := tmp_path / "model.json")
    agree(load(path).predict(matrix(frame)), model.predict(frame))
    # XGBoost keeps the last weights of DART's trees, where `model[:2]` restores those of round 2.
    agree(load(path).predict(matrix(frame), iteration_range=(0, 2)), truncate_rounds(model, 2).predict(frame))
    model.to_xgboost(path, codes=True)
    agree(served(path, frame.astype(float).to_numpy()), model.predict(frame))


def test_an_offset_is_a_base_margin():
    offset = np.linspace(0, 3, 1000, dtype=np.float32)
    model = jboost.train(squared, jboost.Dataset(X, Y, offset=offset), **SMALL)
    agree(model.to_xgboost().predict(matrix(X, base_margin=offset)), model.predict(X, offset=offset))


def test_no_rounds(trained):
    agree(trained[:0].to_xgboost().predict(matrix(X)), trained[:0].predict(X))
    for params in ({}, {"objective": "binary:logistic", "base_score": 0.2}, {"objective": "binary:logistic"}):
        booster = boost(y=Y > 0, rounds=0, **params)
        agree(jboost.from_xgboost(booster).predict(X), booster.predict(matrix(X)))


@pytest.mark.parametrize(("link", "name"), [("softplus", "'softplus'"), (jnp.square, "a function of your own")])
def test_a_link_that_xgboost_lacks(link, name):
    model = jboost.train(jboost.objective(squared, link=link), (X, Y), **SMALL)
    with pytest.raises(ValueError, match=f"{name}.*raw=True"):
        model.to_xgboost()
    agree(model.to_xgboost(raw=True).predict(matrix(X)), model.predict_raw(X))


@pytest.mark.parametrize("ends", [(20240131, 20240132), (0, 1e-50), (1, 1 + 2e-16), (1e40, 1e41)], ids=str)
@pytest.mark.slow
def test_values_that_float32_confuses(ends):
    model = jboost.train(squared, (pd.DataFrame({"day": np.where(STEP[:, 0], *ends[::-1])}), step_labels(0, 10)), **ONE_SHOT)
    with pytest.raises(ValueError, match=r"'day'.*float32 cannot tell apart"):
        model.to_xgboost()
    assert model.to_xgboost(round_thresholds=True).num_boosted_rounds() == 1


@pytest.mark.slow
def test_other_refusals(trained):
    with pytest.raises(ValueError, match="Subtract a constant"):
        jboost.train(squared, (STEP, step_labels(1e9, 1e9 + 1)), **ONE_SHOT).to_xgboost()
    with pytest.raises(ValueError, match=r"'kind'.*neither all text nor all whole"):
        jboost.train(squared, frame_data(texts=(0.5, 1.5, 2.5)), **SMALL).to_xgboost()
    with pytest.raises(ValueError, match=r"\.json or \.ubj"):
        trained.to_xgboost("model.bin")
    with pytest.raises(ValueError, match="not finite"):
        trained.replace(leaves=trained.leaves + np.inf).to_xgboost()


@pytest.mark.slow
def test_files_need_no_xgboost(tmp_path):
    boost().save_model(tmp_path / "in.ubj")
    code = """
        import sys
        sys.modules["xgboost"] = None
        import jboost
        model = jboost.from_xgboost(sys.argv[1] + "/in.ubj")
        model.to_xgboost(sys.argv[1] + "/out.ubj")
        try:
            model.to_xgboost()
        except ImportError as error:
            print(error)
    """
    assert "pass a path" in run_python(code, tmp_path)
    agree(load(tmp_path / "out.ubj").predict(matrix(X)), boost().predict(matrix(X)))


@pytest.mark.parametrize("goes_left", [False, True])
def test_a_split_that_sends_every_category_after_the_gaps(goes_left):
    frame, y = frame_data()
    model = jboost.from_xgboost(boost(frame, y))
    trees = model.trees._replace(
        categories=np.full_like(model.trees.categories, 0xFFFFFFFF * goes_left), missing_left=(model.trees.left > 0) & goes_left
    )
    model = dataclasses.replace(model, trees=trees)
    agree(model.to_xgboost().predict(matrix(frame)), model.predict(frame))
    agree(jboost.from_xgboost(model.to_xgboost()).predict(frame), model.predict(frame))
