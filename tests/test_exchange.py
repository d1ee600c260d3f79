"""Models from XGBoost and to it predict the same."""

import json

import numpy as np
import pandas as pd
import pytest
import treelite
import xgboost
from helpers import assert_same_trees, grid_data, squared

import jboost
from jboost.model.exchange.thresholds import widened

pytestmark = pytest.mark.filterwarnings("ignore:.*booster=(dart|gblinear). is deprecated")  # in new versions

VERSION = tuple(map(int, xgboost.__version__.split(".")[:2]))
X, Y = grid_data()
X = X * np.float32(0.1)
CLASSES = np.digitize(Y, [0, 1.5])
TARGETS = np.column_stack([Y, -Y, Y**2])
SMALL = {"n_estimators": 5, "max_depth": 4, "learning_rate": 0.3}


def agree(first, second):
    np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-5)


def matrix(X, y=None, **options):
    return xgboost.DMatrix(X, y, enable_categorical=True, nthread=1, **options)


def boost(X=X, y=Y, rounds=5, *, data=None, **params):
    return xgboost.train({"nthread": 1} | params, matrix(X, y, **data or {}), rounds)


def load(path):
    return xgboost.Booster(model_file=path)


def served(path, X):
    """Treelite's predictions."""
    return np.squeeze(treelite.gtil.predict(treelite.frontend.load_xgboost_model(path), X, nthread=1))


def frame_data(texts=("oak", "ash", "elm", "fir", "yew", "box"), numbers=tuple(range(-60, 60, 3))):
    rng = np.random.default_rng(1)
    frame, y = pd.DataFrame(X[:, :3], columns=["a", "b", "größe"]), Y
    for name, levels in (("kind", texts), ("zone", numbers)):
        codes = rng.integers(-1, len(levels), len(Y))
        frame[name], y = pd.Categorical.from_codes(codes, levels), y + rng.normal(size=len(levels) + 1)[codes]
    return frame, y


def around(thresholds, dtype):
    """Rows whose features lie on thresholds, on the next float32s, halfway to those, and a step to either side of each."""
    on = np.unique(np.float32(thresholds))
    neighbours = [np.nextafter(on, np.float32(side)).astype(float) for side in (-np.inf, np.inf)]
    values = np.concatenate([on, *neighbours, *((on + one) / 2 for one in neighbours)]).astype(dtype)
    values = np.concatenate([values, np.nextafter(values, dtype(-np.inf)), np.nextafter(values, dtype(np.inf))])
    return np.random.default_rng(0).choice(values, X.shape)


@pytest.mark.parametrize(
    ("y", "params"),
    [
        (Y, {}),
        (Y, {"tree_method": "exact", "gamma": 3}),
        (Y, {"booster": "dart", "rate_drop": 0.5}),
        (Y, {"booster": "gblinear"}),
        (Y, {"objective": "reg:quantileerror", "quantile_alpha": 0.3}),
        (Y > 0, {"objective": "binary:logistic"}),
        (Y > 0, {"objective": "binary:logistic", "base_score": 0.99999}),
        (Y > 0, {"objective": "reg:logistic", "base_score": 1e-9}),
        (Y > 0, {"objective": "binary:logitraw"}),
        (Y > 0, {"objective": "binary:hinge"}),
        (Y > 0, {"objective": "rank:ndcg"}),
        (Y**2, {"objective": "count:poisson"}),
        (Y**2, {"objective": "reg:gamma"}),
        (Y**2, {"objective": "reg:tweedie"}),
        (Y, {"objective": "survival:cox"}),
        (CLASSES, {"objective": "multi:softprob", "num_class": 3}),
        (CLASSES, {"objective": "multi:softmax", "num_class": 3}),
        (CLASSES, {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.5}),
        (CLASSES, {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}),
        (CLASSES, {"objective": "multi:softprob", "num_class": 3, "booster": "dart", "rate_drop": 0.5}),
        (CLASSES, {"objective": "multi:softprob", "num_class": 3, "booster": "gblinear"}),
        (TARGETS, {}),
        (TARGETS, {"multi_strategy": "multi_output_tree", "num_parallel_tree": 2, "subsample": 0.5}),
        (TARGETS > 0.5, {"objective": "binary:logistic"}),
        (TARGETS**2, {"objective": "count:poisson"}),
    ],
    ids=lambda value: " ".join(map(str, value.values())) if isinstance(value, dict) else f"{value.ndim}d",
)
def test_there_and_back(y, params, tmp_path):
    booster, is_linear = boost(y=y, **params), params.get("booster") == "gblinear"
    model, expected = jboost.from_xgboost(booster), booster.predict(matrix(X))
    agree(model.predict(X), expected)
    if not is_linear:
        agree(model[:2].predict(X), booster.predict(matrix(X), iteration_range=(0, 2)))
    for path in (tmp_path / "model.json", tmp_path / "model.ubj"):
        booster.save_model(path)
        assert_same_trees(jboost.from_xgboost(path), model)
        model.to_xgboost(path)
        agree(load(path).predict(matrix(X)), expected)
        agree(load(path).predict(matrix(X), output_margin=True), booster.predict(matrix(X), output_margin=True))
        agree(jboost.from_xgboost(path).predict(X), expected)
        if not is_linear:
            agree(load(path)[:2].predict(matrix(X)), model[:2].predict(X))
            scores = served(path, X)
            agree(scores.argmax(axis=1) if scores.ndim > expected.ndim else scores, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_imported_thresholds_route_as_xgboost_does(dtype):
    booster = boost(X - np.float32(0.5))
    rows, model = around(booster.trees_to_dataframe().Split.dropna(), dtype), jboost.from_xgboost(booster)
    np.testing.assert_array_equal(model.apply(rows), booster.predict(matrix(rows), pred_leaf=True))
    agree(model.to_xgboost().predict(matrix(rows)), booster.predict(matrix(rows)))


def test_a_widened_threshold_is_the_least_that_rounds_to_it():
    limits = np.finfo(np.float32)
    sizes = np.float32([0, limits.smallest_subnormal, limits.tiny, 0.1, 1, 1 + limits.eps, 2**24, limits.max])
    thresholds = np.concatenate([sizes, -sizes, np.float32([np.inf])])
    with np.errstate(over="ignore"):
        assert (widened(thresholds).astype(np.float32) == thresholds).all()
        assert (np.nextafter(widened(thresholds), -np.inf).astype(np.float32) < thresholds).all()


def test_named_categories_from_xgboost():
    frame, y = frame_data()
    booster = boost(frame, y)
    model, expected = jboost.from_xgboost(booster), booster.predict(matrix(frame))
    agree(model.predict(frame.astype({"kind": object, "zone": float}).iloc[:, ::-1]), expected)
    with pytest.warns(UserWarning, match="Column 'kind' of X has no category that was seen"):
        predictions = model.predict(frame.assign(kind="new"))
    agree(predictions, booster.predict(matrix(frame.assign(kind=frame.kind.where(y > 99)))))
    agree(model.to_xgboost().predict(matrix(frame)), expected)


def test_plain_codes_from_xgboost():
    rng = np.random.default_rng(0)
    codes = np.column_stack([X[:, :4], np.where(rng.random(1000) < 0.1, np.nan, rng.integers(0, 8, 1000))])
    types = {"feature_types": ["q"] * 4 + ["c"]}
    booster = boost(codes, Y + 5 * ~(codes[:, 4] > 2), data=types)
    model = jboost.from_xgboost(booster)
    named = jboost.from_xgboost(booster, categories={4: "hgfedcba"})
    frame = pd.DataFrame(codes[:, :4]).assign(
        kind=pd.Categorical.from_codes(np.int8(np.nan_to_num(codes[:, 4], nan=-1)), [*"hgfedcba"])
    )
    agree(named.predict(frame), booster.inplace_predict(codes))
    codes[:100, 4] = np.arange(100)  # XGBoost sends unseen codes left, and not after the gaps
    agree(model.predict(codes), booster.inplace_predict(codes))
    agree(model.to_xgboost().inplace_predict(codes), booster.inplace_predict(codes))
    for categories, message in (({4: "ab"}, "at least"), ({4: "a" * 8}, "once"), ({0: "ab"}, "no categorical feature")):
        with pytest.raises(ValueError, match=message):
            jboost.from_xgboost(booster, categories=categories)


def test_categories_that_old_files_lack_or_garble():
    frame, y = frame_data(texts=("Bern", "Zürich", "Évian"))
    booster = boost(frame, y)
    document = json.loads(booster.save_raw("json")) | {"version": [3, 2, 0]}
    with pytest.raises(ValueError, match=r"'kind'.*outside ASCII.*categories="):
        jboost.from_xgboost(json.dumps(document).encode())
    model = jboost.from_xgboost(json.dumps(document).encode(), categories={"kind": frame.kind.cat.categories})
    agree(model.predict(frame), booster.predict(matrix(frame)))
    del document["learner"]["gradient_booster"]["model"]["cats"]
    with pytest.warns(UserWarning, match="'zone'.*read as codes"):
        jboost.from_xgboost(json.dumps(document | {"version": [2, 1, 0]}).encode(), categories={"kind": "abc"})


def test_an_estimator_brings_its_best_round_and_its_missing(tmp_path):
    rows, path = np.nan_to_num(X, nan=-1), tmp_path / "model.ubj"
    peer = xgboost.XGBClassifier(early_stopping_rounds=3, learning_rate=1, missing=-1, n_jobs=1)
    peer.fit(rows[:500], CLASSES[:500], eval_set=[(rows[500:], CLASSES[500:])], verbose=False).save_model(path)
    for model in (jboost.from_xgboost(peer), jboost.from_xgboost(path, missing=-1)):
        agree(model.predict(rows), peer.predict_proba(rows))
    assert jboost.from_xgboost(peer.get_booster()).n_estimators == model.n_estimators + 3
    with pytest.warns(UserWarning, match="missing=-1"):
        model.to_xgboost(path)
    agree(jboost.from_xgboost(path).predict(rows), peer.predict_proba(rows))
    peer = xgboost.XGBClassifier(missing=-1)
    peer.load_model(path)
    agree(peer.predict_proba(rows), model.predict(rows))


@pytest.mark.parametrize("params", [{}, {"tree_method": "exact", "gamma": 3}], ids=str)
def test_gains_and_covers_are_kept(params):
    booster = boost(**params)
    model = jboost.from_xgboost(booster)
    for peer in (booster, model.to_xgboost()):
        for kind in ("total_gain", "total_cover"):
            theirs = peer.get_score(importance_type=kind)
            np.testing.assert_allclose(model.feature_importance(kind), [theirs.get(f"f{i}", 0) for i in range(5)], rtol=1e-5)
    agree(*(one.predict(matrix(X), pred_contribs=True) for one in (booster, model.to_xgboost())))


def test_an_imported_model_is_a_whole_one(tmp_path):
    frame, y = frame_data()
    model = jboost.from_xgboost(boost(frame, y))
    model.save(tmp_path / "model.jboost")
    assert_same_trees(jboost.load(tmp_path / "model.jboost"), model)
    agree(model.predict_soft(frame, 1e-6), model.predict(frame))
    assert np.abs(model.predict_soft(frame, 0.5) - model.predict(frame)).max() > 0.01

    settings = {"rounds": 1, "tree_method": "exact", "lambda": 20}
    pruned = jboost.from_xgboost(boost(**settings)).prune(5)
    agree(pruned.predict(X), boost(**settings, gamma=5).predict(matrix(X)))
    agree(pruned.to_xgboost().predict(matrix(X)), pruned.predict(X))


def test_training_on_from_an_imported_model():
    settings = {"max_depth": 4, "learning_rate": 0.3, "reg_lambda": 1, "min_child_weight": 20}
    model = jboost.train(squared, (X, Y), init_model=jboost.from_xgboost(boost(**settings)), n_estimators=3, **settings)
    agree(model.predict(X), boost(rounds=8, **settings).predict(matrix(X)))
    agree(model.to_xgboost().predict(matrix(X)), model.predict(X))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "params"),
    [
        (CLASSES, {"objective": "multi:softprob", "num_class": 3}),
        (Y, {"booster": "dart", "rate_drop": 0.3}),
        (Y, {"booster": "gblinear"}),
    ],
    ids=["classes", "dart", "linear"],
)
def test_training_on_from_other_kinds(y, params):
    old = jboost.from_xgboost(boost(y=y, rounds=2, **params))
    model = jboost.train(data=(X, y), init_model=old, n_estimators=10, **jboost.from_xgboost_params(params))
    assert model.n_estimators == old.n_estimators + 10
    loss = jboost.metrics.mlogloss if y is CLASSES else jboost.metrics.rmse
    assert loss(model.predict(X), y) < loss(old.predict(X), y)


def test_several_quantiles():
    booster = boost(objective="reg:quantileerror", quantile_alpha=[0.49, 0.5, 0.51])
    model = jboost.from_xgboost(booster)
    agree(model.predict(X), booster.predict(matrix(X)))
    document = json.loads(booster.save_raw("json")) | {"version": [3, 4, 0]}
    model = jboost.from_xgboost(json.dumps(document).encode())
    assert (np.diff(model.predict_raw(X)) < 0).any()
    with pytest.warns(UserWarning, match="do not sort"):
        theirs = model.to_xgboost().predict(matrix(X))
    agree(theirs if VERSION >= (3, 4) else np.sort(theirs), model.predict(X))


@pytest.mark.parametrize("params", [{"lambda": 20}, {"alpha": 5}, {"objective": "reg:absoluteerror"}], ids=str)
def test_prune_of_a_file_raises_unless_its_leaves_are_default_newton_steps(params):
    settings = {"rounds": 1, "tree_method": "exact", "max_depth": 4}
    pruned = jboost.from_xgboost(boost(**settings).save_raw()).prune(5)
    agree(pruned.predict(X), boost(**settings, gamma=5).predict(matrix(X)))
    with pytest.raises(ValueError, match="refresh"):
        jboost.from_xgboost(boost(max_depth=4, **params).save_raw()).prune(1e6)


def test_prune_works_after_many_rounds_of_a_logistic_model():
    model = jboost.from_xgboost(boost(y=Y > 1, rounds=100, objective="binary:logistic").save_raw())
    assert model.prune(1).n_nodes < model.n_nodes
