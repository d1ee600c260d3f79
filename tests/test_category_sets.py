"""Models with many categories store their category sets sparsely, and behave like dense ones."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_same_trees, run_python, squared

import jboost
from jboost.tree.arrays import has_category
from jboost.tree.category_sets import CategorySets


def make_data(seed=0, first_id=0):
    rng = np.random.default_rng(seed)
    ids = first_id + rng.permutation(np.arange(6000) % 2972)
    X = pd.DataFrame(
        {"id": [f"id{value:05}" for value in ids], "kind": rng.choice(list("abcde"), 6000), "size": rng.random(6000)}
    )
    y = 5 * (ids % 100 == 0) + (X["kind"] == "b") + X["size"] + rng.normal(0, 0.1, 6000)
    X.loc[:200, "id"] = None
    return X, y.to_numpy()


X, Y = make_data()
NEW_X, NEW_Y = make_data(1, first_id=500)


@pytest.fixture(scope="module")
def model():
    return jboost.train(squared, (X, Y), n_estimators=20, max_depth=3, max_cat_threshold=8)


def densify(model):
    return dataclasses.replace(model, trees=model.trees._replace(categories=np.asarray(model.trees.categories)))


@pytest.mark.parametrize("word_count", [1, 5, 2048])
def test_category_sets_decode_to_original_bitsets(word_count):
    rng = np.random.default_rng(0)
    mask = rng.random((4, 7)) < 0.6
    bitsets = rng.choice(np.array([0, 0, 2**32 - 1, 2**31, 1, 0x0F0F1234], np.uint32), (4, 7, word_count)) * mask[..., None]
    sets = CategorySets.from_bitsets(bitsets[mask], mask)
    np.testing.assert_array_equal(sets, bitsets)
    for index in ((2, 3), (1, 2, 0), mask, slice(1, 3), np.nonzero(mask)):
        np.testing.assert_array_equal(sets[index], bitsets[index])
    compact = has_category(np.asarray(sets.compacted), 32 * sets.compacted.word_count)
    np.testing.assert_array_equal(compact[..., sets.compact_codes[:-1]], has_category(bitsets, 32 * word_count))


@pytest.mark.parametrize(
    "compute",
    [
        lambda model: model.predict(NEW_X),
        lambda model: model.apply(NEW_X[:50]),
        lambda model: model.predict_soft(NEW_X[:50]),
        lambda model: model.shap_values(NEW_X[:50]),
        lambda model: model.partial_dependence(NEW_X[:50], "kind").individual,
        lambda model: model[:7].prune(20).predict(NEW_X),
        lambda model: jboost.refresh(model, squared, (NEW_X, NEW_Y), leaves=True).predict(X),
        lambda model: jax.jit(lambda traced: traced.predict(NEW_X[:50]))(model),
    ],
    ids=["predict", "apply", "soft", "shap", "dependence", "prune", "refresh", "jit"],
)
def test_sparse_sets_give_results_of_dense_bitsets(model, compute):
    assert_close(compute(model), compute(densify(model)), rtol=0)


def test_description_reads_sparse_sets(model):
    assert model.to_text(5) == densify(model).to_text(5)


def test_memory_and_pickle_follow_categories_that_splits_use(model, tmp_path):
    assert (model.feature_importance("count") > 0).all()
    assert model.history["train"]["loss"][-1] == pytest.approx(squared(model.predict(X), Y).mean(), rel=1e-5)
    assert model.trees.categories.nbytes < np.asarray(model.trees.categories).nbytes / 20
    assert model.trees.categories.compacted.word_count <= 8
    model.save(tmp_path / "model")
    assert_same_trees(jboost.load(tmp_path / "model"), model)
    for source in (model, densify(model)):
        content = pickle.dumps(source)
        assert len(content) < 2 * (tmp_path / "model").stat().st_size
        assert_same_trees(pickle.loads(content), model)


def test_continued_fit_on_other_categories_keeps_old_trees(model, monkeypatch):
    monkeypatch.setattr("jboost.model.merging._BATCH_WORDS", 5000)
    reordered = NEW_X[["size", "id", "kind"]]
    continued = jboost.train(squared, (reordered, NEW_Y), init_model=model, n_estimators=10, max_depth=3, max_cat_threshold=8)
    np.testing.assert_array_equal(continued[:20].predict(NEW_X), model.predict(NEW_X))
    assert continued.history["train"]["loss"][-1] == pytest.approx(squared(continued.predict(NEW_X), NEW_Y).mean(), rel=1e-5)


@pytest.mark.slow
def test_fit_and_prediction_with_id_column_stay_under_600_mb():
    code = """
        import numpy as np, pandas as pd, jboost
        rng = np.random.default_rng(0)
        X = pd.DataFrame({"id": [f"u{row}" for row in range(60_000)], "a": rng.normal(size=60_000), "b": rng.normal(size=60_000)})
        model = jboost.train("squared_error", (X, np.sin(2 * X.a) + X.a * X.b + rng.normal(size=60_000)), progress=False)
        model.predict(X)
        print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    """
    run_python(code)  # fills the cache on disk, so that the compilers' memory is not measured
    assert int(run_python(code)) < 600 * 1024
