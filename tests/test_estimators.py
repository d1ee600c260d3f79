"""The estimators on their own: their constructor, labels, losses and data."""

import dataclasses
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from helpers import assert_same_trees
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import ndcg_score

import jboost
from jboost import JBoostClassifier, JBoostRanker, JBoostRegressor
from jboost.boosting.params import FIELDS
from jboost.estimators import base

X = np.random.default_rng(0).normal(size=(240, 4))
Y = 2 * X[:, 0] + X[:, 1] ** 2
TWO, THREE = (X[:, 0] > 0).astype(int), np.digitize(X[:, 0], [-0.5, 0.5])
QUERIES = np.repeat(np.arange(24), 10)
FRAME = pd.DataFrame(X, columns=list("abcd"))
FEW = {"n_estimators": 20, "learning_rate": 0.3, "max_depth": 3}
ESTIMATORS = [JBoostRegressor, JBoostClassifier, JBoostRanker]


@pytest.fixture
def call_of_train(monkeypatch):
    """What an estimator's `fit` hands to `train`, which does not run."""

    class Called(Exception):
        pass

    def stop(loss, data, **keywords):
        raise Called({"loss": loss, "data": data, **keywords})

    def call(estimator, *args, **keywords):
        with monkeypatch.context() as patch, pytest.raises(Called) as called:
            patch.setattr(base, "train", stop)
            estimator.fit(*args, **keywords)
        return called.value.args[0]

    return call


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_constructor_has_every_hyperparameter_with_its_default(kind):
    parameters = inspect.signature(kind).parameters
    assert {name: parameters[name].default for name in FIELDS} == {name: field.default for name, field in FIELDS.items()}
    assert dataclasses.is_dataclass(kind)
    assert repr(kind(n_estimators=12345)) == f"{kind.__name__}(n_estimators=12345)"


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"max_depth": -1}, "max_depth is -1"), ({"importance_type": "gian"}, "importance_type"), ({"objective": "l3"}, "'l3'")],
)
def test_settings_are_checked_by_fit(setting, message):
    estimator = JBoostRegressor(**setting)
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, Y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_the_regressor_gives_the_model_of_train():
    weights = np.arange(240) % 3
    estimator = JBoostRegressor(**FEW).fit(X, Y, weights)
    model = jboost.train("squared_error", jboost.Dataset(X, Y, sample_weight=weights), **FEW)
    assert_same_trees(estimator.model_, model)
    np.testing.assert_array_equal(estimator.predict(X), model.predict(X))
    np.testing.assert_array_equal(estimator.apply(X), model.apply(X))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(X), model.predict(X))


def test_data_reaches_train_uncopied_and_only_changed_hyperparameters_do(call_of_train):
    call = call_of_train(pickle.loads(pickle.dumps(JBoostRegressor(n_estimators=12345))), X, Y)
    assert call["data"].table.matrix is X
    assert np.shares_memory(call["data"].y, Y)
    assert call.keys() & FIELDS.keys() == {"n_estimators"}


def test_nothing_outlives_a_refit_or_a_new_model():
    estimator = JBoostRegressor(**FEW).fit(FRAME, Y)
    assert estimator.feature_names_in_.tolist() == list("abcd")
    np.testing.assert_array_equal(estimator.predict(FRAME[list("dcba")]), estimator.predict(FRAME))
    assert estimator.feature_importances_.argmax() == 0
    estimator.fit(X, X[:, 3])
    assert not hasattr(estimator, "feature_names_in_")
    assert estimator.feature_importances_.argmax() == 3
    estimator.model_ = estimator.model_[:0]
    assert np.ptp(estimator.predict(X)) == 0
    assert estimator.feature_importances_.tolist() == [0, 0, 0, 0]


def test_loss_params_are_set_by_name_without_changing_the_given_dict():
    given = {"alpha": 0.1, "other": 1}
    estimator = JBoostRegressor(loss_params=given).set_params(loss_params__alpha=0.9)
    assert given["alpha"] == 0.1
    assert clone(estimator).loss_params == {"alpha": 0.9, "other": 1}
    assert estimator.get_params()["loss_params__alpha"] == 0.9
    assert estimator.set_params(loss_params__beta=2, loss_params=None).loss_params == {"beta": 2}


def test_a_generator_gives_the_seed(call_of_train):
    for make in (np.random.RandomState, np.random.default_rng):
        estimator = JBoostRegressor(random_state=make(1))
        first, second = (call_of_train(estimator, X, Y)["random_state"] for _ in range(2))
        assert second != first == call_of_train(JBoostRegressor(random_state=make(1)), X, Y)["random_state"]
    assert "random_state" not in call_of_train(JBoostRegressor(random_state=None), X, Y)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"])[TWO],
        pd.Series(np.array(["no", "yes"])[TWO]),
        pd.Series(pd.Categorical.from_codes(TWO, ["z", "a"])),
        pl.Series(np.array(["no", "yes"])[TWO]),
        TWO.astype(bool),
        2 * TWO - 1,
        (2.0 * TWO - 1).tolist(),
        (7 * TWO).astype(object),
        np.array([0, 2, 5])[THREE],
    ],
)
def test_the_classifier_returns_the_labels_that_it_was_given(labels, tmp_path):
    estimator = JBoostClassifier(**FEW).fit(X, labels)
    assert estimator.classes_.tolist() == sorted(set(labels))
    assert list(map(repr, estimator.predict(X).tolist())) == list(map(repr, np.asarray(labels).tolist()))
    np.testing.assert_array_equal(estimator.classes_[estimator.predict_proba(X).argmax(axis=1)], estimator.predict(X))
    estimator.model_.save(tmp_path / "model")
    assert JBoostClassifier().load_model(tmp_path / "model").predict(X).tolist() == np.asarray(labels).tolist()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.where(np.arange(240) == 7, np.nan, TWO), "y is NaN at row 7"),
        (["a", None] * 120, "gaps or mixes types"),
        (Y, "continuous"),
        (np.zeros(240), "1 class"),
        (np.stack([THREE, TWO], axis=1), "must hold 0 or 1"),
    ],
)
def test_what_are_not_classes_is_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        JBoostClassifier().fit(X, labels)


@pytest.mark.parametrize("dtype", [str, object])
def test_the_labels_of_an_eval_set_are_numbered_like_those_of_y(dtype, call_of_train):
    names = np.array(["a", "b", "c"], dtype)
    call = call_of_train(JBoostClassifier(), X, names[THREE], eval_set=(X[:2], names[[2, 1]]))
    assert call["eval_set"]["validation_0"].y.tolist() == [2, 1]
    for unknown in (["b", "d"], [0, 1]):
        with pytest.raises(ValueError, match=r"In eval_set 'validation_0': y is . at row .*Use the model's classes"):
            JBoostClassifier().fit(X, names[THREE], eval_set=[(X[:2], unknown)])


def by_index(pred, y):
    return -jax.nn.log_softmax(pred)[y]


@pytest.mark.parametrize(
    ("loss", "labels", "link", "n_outputs"),
    [
        (None, TWO, "sigmoid", 1),
        (None, THREE, "softmax", 3),
        ("binary:logistic", THREE, "softmax", 3),
        ("binary:logitraw", TWO, "sigmoid", 1),
        ("multi:softmax", TWO, "softmax", 2),
        (optax.sigmoid_binary_cross_entropy, TWO, "sigmoid", 1),
        (optax.softmax_cross_entropy_with_integer_labels, TWO, "softmax", 2),
        (by_index, TWO, "softmax", 2),
        (by_index, THREE, "softmax", 3),
        (jboost.objective(by_index, n_outputs=lambda y: y.max() + 1), THREE, "softmax", 3),
    ],
)
def test_a_loss_gets_its_outputs_and_a_link(loss, labels, link, n_outputs, call_of_train):
    call = call_of_train(JBoostClassifier(objective=loss), X, 10 * labels - 3)
    assert (call["loss"].link, call["n_outputs"]) == (link, n_outputs)
    np.testing.assert_array_equal(call["data"].y, labels)


@pytest.mark.parametrize(
    ("loss", "message"), [(optax.sigmoid_binary_cross_entropy, "y has 3 classes"), ("reg:squarederror", "not a loss for classes")]
)
def test_a_loss_that_does_not_suit_the_classes_is_refused(loss, message):
    with pytest.raises(ValueError, match=message):
        JBoostClassifier(objective=loss).fit(X, THREE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({"objective": lambda pred, y: jnp.logaddexp(0, pred) - y * pred}, TWO),
        ({"objective": by_index}, TWO),
        ({"objective": "ordinal", "loss_params": {"cuts": [-2.0, 2.0]}}, THREE),
    ],
)
def test_probabilities_scores_and_classes_agree(settings, labels):
    estimator = JBoostClassifier(**settings, **FEW).fit(X, labels + 5)
    chances, scores = estimator.predict_proba(X), estimator.decision_function(X)
    np.testing.assert_allclose(chances.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(chances.argmax(axis=1), labels)
    np.testing.assert_array_equal(scores > 0 if labels is TWO else scores.argmax(axis=1), labels)
    assert estimator.score(X, labels + 5) == 1


def test_a_model_that_gives_no_probability_for_each_class_is_refused():
    loss = jboost.objective(jboost.objectives.logistic.function, link=lambda score: jnp.stack([score] * 3))
    with pytest.raises(ValueError, match=r"There are 2 classes, but the model predicts shape \(3,\)"):
        JBoostClassifier(objective=loss, **FEW).fit(X, TWO)


@pytest.mark.slow
def test_offsets_and_extras_reach_the_loss_in_every_set():
    def shifted(pred, y, *, shift):
        return (pred + shift - y) ** 2 / 2

    offset, extras = X[:, 2], {"shift": X[:, 3]}
    estimator = JBoostRegressor(objective=shifted, **FEW).fit(
        X, Y, offset=offset, extras=pd.DataFrame(extras), eval_set=[(X, Y)], offset_eval_set=[offset], extras_eval_set=[extras]
    )
    errors = estimator.predict(X, offset=offset) + X[:, 3] - Y
    assert estimator.evals_result()["validation_0"]["loss"][-1] == pytest.approx(np.mean(errors**2) / 2, rel=1e-4)
    assert estimator.score(X, Y - X[:, 3], offset=offset) > 0.9
    with pytest.raises(ValueError, match="Pass offset="):
        estimator.predict(X)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sample_weight_eval_set": [Y]}, "an entry for each of the 0"),
        ({"eval_set": [(X, Y)], "offset_eval_set": Y}, "offset_eval_set must be a list"),
        ({"eval_set": jboost.Dataset(X, Y), "offset_eval_set": [Y]}, "Pass that to the Dataset"),
        ({"eval_set": [(X, Y, Y)]}, "a list of pairs"),
    ],
)
def test_what_would_not_reach_an_eval_set_is_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        JBoostRegressor().fit(X, Y, **keywords)


def test_every_way_to_give_queries_means_the_same(call_of_train):
    weights = np.arange(24) + 1.0
    for features, queries in [
        (FRAME, {"qid": QUERIES}),
        (FRAME, {"qid": np.char.add("q", (50 - QUERIES).astype(str))}),
        (FRAME, {"group": [10] * 24}),
        (FRAME.assign(qid=QUERIES), {}),
    ]:
        for_eval = {f"eval_{name}": [value] for name, value in queries.items()} | {"sample_weight_eval_set": [weights]}
        call = call_of_train(JBoostRanker(), features, THREE, weights, eval_set=[(features, THREE)], **queries, **for_eval)
        for data in (call["data"], call["eval_set"]["validation_0"]):
            np.testing.assert_array_equal(np.abs(data.group - data.group[0]), QUERIES)
            np.testing.assert_array_equal(data.sample_weight, weights[QUERIES])
            assert data.table.names == tuple("abcd")


def test_doubtful_queries_are_pointed_out(call_of_train):
    with pytest.warns(UserWarning, match="Pass qid"):
        call_of_train(JBoostRanker(), X, THREE)
    with pytest.raises(ValueError, match="Pass ids as qid"):
        JBoostRanker().fit(X, THREE, group=QUERIES)
    with pytest.raises(ValueError, match="nothing to order"):
        JBoostRanker().fit(X, THREE, qid=np.arange(240))
    with pytest.raises(ValueError, match="given twice"):
        JBoostRanker().fit(FRAME.assign(qid=QUERIES), THREE, qid=QUERIES)


@pytest.mark.slow
def test_the_ranker_learns_and_scores_by_query():
    estimator = JBoostRanker(**FEW).fit(FRAME.assign(qid=QUERIES), THREE)
    assert estimator.score(FRAME.assign(qid=QUERIES), THREE) > 0.99
    others = np.roll(THREE, 1)
    expected = ndcg_score(2 ** others.reshape(24, 10) - 1, estimator.predict(FRAME).reshape(24, 10), k=3)
    assert estimator.set_params(eval_metric="ndcg@3").score(FRAME, others, qid=QUERIES) == pytest.approx(expected, rel=1e-5)
    assert estimator.set_params(eval_metric="rmse").score(FRAME, others, qid=QUERIES) < 0
