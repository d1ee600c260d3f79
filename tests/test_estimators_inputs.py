"""Weights, feature names, pandas indexes and class labels at the estimators' boundary."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_trees
from sklearn.utils import shuffle
from test_estimators import FEW, FRAME, QUERIES, TWO, X, Y

import jboost
from jboost import JBoostClassifier, JBoostRanker, JBoostRegressor

LABELS = np.array(["no", "yes"], object)[TWO]


@pytest.mark.parametrize("estimator_type", [JBoostRegressor, JBoostClassifier])
@pytest.mark.parametrize("seed", range(3))
def test_integer_weights_give_the_bits_of_repeated_rows(estimator_type, seed):
    rng = np.random.default_rng(seed)
    features = rng.random((40, 4))
    labels = rng.integers(0, 3, 40) if estimator_type is JBoostClassifier else rng.normal(size=40)
    weights = rng.integers(0, 9, 40)
    weighted = estimator_type().fit(*shuffle(features, labels, weights, random_state=0))
    repeated = estimator_type().fit(features.repeat(weights, axis=0), labels.repeat(weights))
    np.testing.assert_array_equal(weighted.model_.predict_raw(features), repeated.model_.predict_raw(features))


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function", "apply"])
def test_feature_names_on_one_side_only_warn_once(method):
    from_frame = getattr(JBoostClassifier(**FEW).fit(FRAME, TWO), method)
    from_array = getattr(JBoostClassifier(**FEW).fit(X, TWO), method)
    with pytest.warns(UserWarning, match="X does not have valid feature names, but JBoostClassifier was fitted with") as caught:
        np.testing.assert_array_equal(from_frame(X), from_frame(FRAME))
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="X has feature names, but JBoostClassifier was fitted without feature names") as caught:
        np.testing.assert_array_equal(from_array(FRAME), from_array(X))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_default_column_labels_are_not_feature_names():
    unnamed = pd.DataFrame(X)
    expected = JBoostRegressor(**FEW).fit(X, Y).predict(unnamed)
    np.testing.assert_array_equal(JBoostRegressor(**FEW).fit(unnamed, Y).predict(X), expected)


def reverse_rows(values):
    """A Series with the right value under each index label, in the opposite order."""
    return pd.Series(values).iloc[::-1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: JBoostClassifier(**FEW).fit(FRAME, reverse_rows(LABELS)),
        lambda: JBoostRegressor(**FEW).fit(FRAME, Y, sample_weight=reverse_rows(1 + TWO)),
        lambda: JBoostRegressor(**FEW).fit(FRAME, Y, extras=FRAME[["a"]].iloc[::-1]),
        lambda: JBoostClassifier(**FEW).fit(FRAME, TWO, eval_set=[(FRAME, reverse_rows(TWO))]),
        lambda: JBoostRanker(**FEW).fit(FRAME, TWO, qid=reverse_rows(QUERIES)),
        lambda: JBoostRanker(**FEW).fit(FRAME, TWO, sample_weight=reverse_rows(1 + QUERIES), qid=QUERIES),
        lambda: JBoostRegressor(**FEW).fit(FRAME, Y).score(FRAME, reverse_rows(Y)),
        lambda: JBoostRegressor(**FEW).fit(FRAME, Y).predict(FRAME, offset=reverse_rows(Y)),
        lambda: JBoostClassifier(**FEW).fit(FRAME, TWO).score(FRAME, TWO, reverse_rows(1 + TWO)),
        lambda: (
            JBoostRanker(objective="squared_error", **FEW)
            .fit(FRAME, Y, qid=QUERIES)
            .score(FRAME, TWO, reverse_rows(1 + QUERIES), qid=QUERIES)
        ),
    ],
)
def test_same_index_labels_in_another_order_raise(call):
    with pytest.raises(ValueError, match=r"same index labels as X, in another order.*\.loc\[.*to_numpy"):
        call()


def test_unrelated_indexes_are_matched_by_position():
    labels = pd.Series(LABELS, index=np.arange(len(X))[::-1] + 1000)
    assert_same_trees(JBoostClassifier(**FEW).fit(FRAME, labels).model_, JBoostClassifier(**FEW).fit(FRAME, LABELS).model_)


@pytest.mark.parametrize(
    "derive",
    [
        lambda model: model[:5],
        lambda model: model.prune(0.1),
        lambda model: jboost.refresh(model, "logistic", (X, TWO)),
        lambda model: jboost.train("logistic", (X, TWO), init_model=model, **FEW),
    ],
    ids=["slice", "prune", "refresh", "init_model"],
)
def test_derived_model_keeps_string_labels(derive, tmp_path):
    model = derive(JBoostClassifier(**FEW).fit(X, LABELS).model_)
    model.save(tmp_path / "model")
    expected = np.where(model.predict(X) > 0.5, "yes", "no")
    np.testing.assert_array_equal(JBoostClassifier().load_model(tmp_path / "model").predict(X), expected)


def test_checkpoint_of_a_classifier_keeps_string_labels(tmp_path):
    checkpoint = jboost.Checkpoint(tmp_path / "model", every=10)
    classifier = JBoostClassifier(callbacks=[checkpoint], **FEW).fit(X, LABELS)
    np.testing.assert_array_equal(JBoostClassifier().load_model(tmp_path / "model").predict(X), classifier.predict(X))
