"""The estimators under scikit-learn's checks, and inside its tools."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optuna
import pytest
import sklearn
from helpers import assert_same_trees
from matplotlib.figure import Figure
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import PartialDependenceDisplay
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from test_estimators import FEW, FRAME, QUERIES, THREE, TWO, X, Y

import jboost
from jboost import JBoostClassifier, JBoostRanker, JBoostRegressor


# Three checks weigh the rows of one query differently, which a loss over pairs refuses. So the ranker gets one over rows.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:All rows count as one query")
@parametrize_with_checks([JBoostRegressor(), JBoostClassifier(), JBoostRanker(objective="squared_error", **FEW)])
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_a_pipeline_is_searched_and_calibrated():
    labels = np.array(["no", "yes"])[TWO]
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), JBoostClassifier(**FEW))
    search = GridSearchCV(pipeline, {"jboostclassifier__n_estimators": [0, 5]}, cv=2, scoring="roc_auc").fit(FRAME, labels)
    assert search.best_params_ == {"jboostclassifier__n_estimators": 5}
    assert search.best_estimator_[-1].model_.feature_names == tuple("abcd")
    assert CalibratedClassifierCV(pipeline, cv=2).fit(FRAME, labels).score(FRAME, labels) > 0.95


def test_partial_dependence_is_drawn():
    estimator = JBoostRegressor(**FEW).fit(FRAME, Y)
    display = PartialDependenceDisplay.from_estimator(estimator, FRAME, ["a"], grid_resolution=5, ax=Figure().subplots())
    grid, curve = display.lines_[0, 0].get_data()
    np.testing.assert_allclose(curve, [estimator.predict(FRAME.assign(a=value)).mean() for value in grid])
    assert np.polyfit(grid, curve, 1)[0] == pytest.approx(2, abs=0.3)


def test_optuna_tunes_and_prunes():
    def score(trial):
        def prune(report):
            trial.report(report.metrics["train"]["loss"], report.round)
            if trial.should_prune():
                raise optuna.TrialPruned

        settings = FEW | {"learning_rate": trial.suggest_float("learning_rate", 0, 1)}
        return JBoostRegressor(callbacks=[prune], **settings).fit(X[:200], Y[:200]).score(X[200:], Y[200:])

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(upper=1, n_warmup_steps=15))
    for rate in (0.001, 0.1, 0.3):
        study.enqueue_trial({"learning_rate": rate})
    study.optimize(score, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE", "COMPLETE"]
    assert study.best_params == {"learning_rate": 0.3}


def test_fits_in_threads_equal_those_in_turn():
    def fit(rate):
        return JBoostClassifier(**FEW | {"learning_rate": rate}).fit(X, TWO).model_

    rates = [0.05, 0.1, 0.2, 0.4]
    with ThreadPoolExecutor(4) as pool:
        for model, rate in zip(list(pool.map(fit, rates)), rates, strict=True):
            assert_same_trees(model, fit(rate))


@pytest.mark.slow
def test_a_search_in_two_processes_takes_a_lambda_and_its_keyword():
    estimator = JBoostRegressor(objective=lambda pred, y, shift: (pred - y - shift) ** 2, **FEW)
    serial, parallel = (
        GridSearchCV(estimator, {"loss_params__shift": [-2.0, 0.0, 3.0]}, cv=2, n_jobs=n_jobs).fit(X, Y) for n_jobs in (1, 2)
    )
    np.testing.assert_array_equal(serial.cv_results_["mean_test_score"], parallel.cv_results_["mean_test_score"])
    assert parallel.best_params_ == {"loss_params__shift": 0.0}


@pytest.mark.slow
def test_metadata_is_routed_and_split_with_the_rows():
    def shifted(pred, y, *, a):
        return (pred + a - y) ** 2 / 2

    weights, offset, (rows, held_out) = np.arange(240) % 3, X[:, 2], next(KFold(2).split(X))
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = JBoostRegressor(objective=shifted, **FEW).set_fit_request(sample_weight=True, offset=True, extras=True)
        pipeline = make_pipeline(estimator.set_score_request(sample_weight=True, offset=True))
        metadata = {"sample_weight": weights, "offset": offset, "extras": FRAME[["a"]]}
        result = cross_validate(pipeline, X, Y, cv=[(rows, held_out)], params=metadata, return_estimator=True)
    data = jboost.Dataset(X, Y, sample_weight=weights, offset=offset, extras={"a": X[:, 0]})
    fitted = result["estimator"][0][-1]
    assert_same_trees(fitted.model_, jboost.train(shifted, data.take(rows), **FEW))
    assert result["test_score"][0] == fitted.score(X[held_out], Y[held_out], weights[held_out], offset=offset[held_out])


@pytest.mark.slow
def test_queries_are_routed_unasked():
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(JBoostRanker(**FEW), X, THREE, cv=GroupKFold(2), params={"qid": QUERIES, "groups": QUERIES})
    assert scores.min() > 0.97
