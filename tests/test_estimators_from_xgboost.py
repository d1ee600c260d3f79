"""Scripts for XGBoost's estimators run, or are told what to change."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from helpers import assert_same_trees
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score
from test_estimators import FEW, FRAME, QUERIES, THREE, TWO, X, Y

from jboost import Checkpoint, JBoostClassifier, JBoostRanker, JBoostRegressor

NOISY = np.where(np.arange(240) % 4 == 0, 1 - TWO, TWO)


def test_a_classifier_script_with_early_stopping(capsys, tmp_path):
    weights = np.arange(240) % 3 + 1
    model = JBoostClassifier(
        objective="binary:logistic",
        n_estimators=200,
        learning_rate=0.1,
        max_depth=3,
        eval_metric=["auc", "logloss"],
        early_stopping_rounds=5,
        use_label_encoder=False,
        enable_categorical=True,
        tree_method="hist",
        missing=np.nan,
        verbosity=0,
        n_jobs=-1,
        random_state=None,
    )
    model.fit(FRAME, TWO, eval_set=[(FRAME, TWO), (FRAME, NOISY)], sample_weight_eval_set=[None, weights], verbose=4)
    results, chances = model.evals_result(), model.predict_proba(FRAME, iteration_range=(0, model.best_iteration + 1))
    assert list(results) == ["validation_0", "validation_1"]
    assert 0 < model.best_iteration == np.argmin(results["validation_1"]["logloss"]) < 100
    assert model.best_score == pytest.approx(log_loss(NOISY, chances, sample_weight=weights), rel=1e-5)
    assert results["validation_0"]["auc"][-1] == pytest.approx(roc_auc_score(TWO, chances[:, 1]))
    assert results["validation_0"]["logloss"][1] == pytest.approx(
        log_loss(TWO, model.predict_proba(FRAME, iteration_range=(0, 2)))
    )
    np.testing.assert_allclose(1 / (1 + np.exp(-model.predict(FRAME, output_margin=True))), chances[:, 1], rtol=1e-5)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("[7]")
    assert f"validation_1-logloss:{results['validation_1']['logloss'][3]:.5f}" in lines[0]

    model.save_model(tmp_path / "model.jboost")
    loaded = JBoostClassifier().load_model(tmp_path / "model.jboost")
    assert (loaded.best_iteration, loaded.best_score, loaded.evals_result()) == (model.best_iteration, model.best_score, results)
    model.set_params(early_stopping_rounds=None, **FEW).fit(FRAME, TWO)
    assert not any(hasattr(model, name) for name in ("best_iteration", "best_score", "evals_result_"))


@pytest.mark.slow
def test_a_regressor_script_with_categories_and_no_metric(capsys):
    frame = FRAME.assign(town=pd.Categorical.from_codes(THREE, ["Bern", "Graz", "Lyon"]))
    model = JBoostRegressor(objective="reg:squarederror", enable_categorical=True, random_state=np.random.RandomState(0), **FEW)
    model.fit(frame, Y, eval_set=[(frame, Y)], verbose=False)
    rmse = np.sqrt(np.mean((model.predict(frame) - Y) ** 2))
    assert model.evals_result()["validation_0"]["rmse"][-1] == pytest.approx(rmse, rel=1e-4)
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_ranker_script():
    model = JBoostRanker(objective="rank:ndcg", early_stopping_rounds=3, **FEW)
    model.fit(X, THREE, qid=QUERIES, eval_set=[(X, NOISY)], eval_qid=[QUERIES])
    assert model.best_score == max(model.evals_result()["validation_0"]["ndcg@32"])
    assert model.best_score == pytest.approx(model.score(X, NOISY, qid=QUERIES))


@pytest.mark.parametrize(("importance_type", "kind"), [(None, "gain"), ("weight", "count"), ("total_cover", "total_cover")])
def test_importances_are_shares(importance_type, kind):
    model = JBoostRegressor(importance_type=importance_type, **FEW).fit(X, Y)
    sizes = model.model_.feature_importance(kind)
    np.testing.assert_allclose(model.feature_importances_, sizes / sizes.sum())
    assert not hasattr(model, "coef_")
    assert not hasattr(model, "intercept_")


@pytest.mark.slow
def test_a_linear_model_has_coefficients():
    model = JBoostRegressor(booster="gblinear", n_estimators=20, learning_rate=0.5).fit(X, Y)
    np.testing.assert_allclose(X @ model.coef_ + model.intercept_, model.predict(X), atol=1e-4)
    assert model.feature_importances_.argmax() == 0


def test_training_continues_from_an_estimator_a_model_or_a_file(tmp_path):
    labels, half = np.array(["no", "yes"])[NOISY], FEW | {"n_estimators": 10}
    whole, first = JBoostClassifier(**FEW).fit(X, labels), JBoostClassifier(**half).fit(X, labels)
    JBoostClassifier(callbacks=Checkpoint(tmp_path / "checkpoint", every=10), **half).fit(X, labels)
    first.save_model(tmp_path / "first")
    for earlier in (first, first.model_, tmp_path / "first", tmp_path / "checkpoint"):
        continued = JBoostClassifier(**half).fit(X, labels, xgb_model=earlier)
        assert_same_trees(continued.model_, whole.model_)
        assert continued.classes_.tolist() == ["no", "yes"]
    assert JBoostClassifier(**half).fit(X, ["yes"] * 240, init_model=first).classes_.tolist() == ["no", "yes"]
    with pytest.raises(ValueError, match="Use the model's classes"):
        JBoostClassifier(**half).fit(X, TWO, init_model=first)
    with pytest.raises(ValueError, match=r"Name the file \*.jboost"):
        first.save_model(tmp_path / "first.json")


@pytest.mark.parametrize("labels", [NOISY, THREE])
def test_boosters_and_files_go_to_xgboost_and_back(labels, tmp_path):
    ours, theirs = JBoostClassifier(**FEW).fit(X, labels), xgboost.XGBClassifier(n_jobs=1)
    ours.save_model(tmp_path / "model.json")
    theirs.load_model(tmp_path / "model.json")
    np.testing.assert_allclose(theirs.predict_proba(X), ours.predict_proba(X), atol=1e-5)
    assert sum(ours.get_booster().get_score(importance_type="weight").values()) > 0
    theirs = xgboost.XGBClassifier(n_jobs=1, **FEW).fit(X, labels)
    theirs.save_model(tmp_path / "model.ubj")
    np.testing.assert_allclose(ours.load_model(tmp_path / "model.ubj").predict_proba(X), theirs.predict_proba(X), atol=1e-5)


def test_training_continues_from_a_booster():
    theirs = xgboost.XGBRegressor(n_jobs=1, **FEW).fit(X, Y)
    ours = JBoostRegressor(**FEW).fit(X, Y, xgb_model=theirs.get_booster())
    np.testing.assert_allclose(ours.predict(X, iteration_range=(0, 20)), theirs.predict(X), atol=1e-5)
    assert ours.score(X, Y) > theirs.score(X, Y)


def derivatives(y_true, y_pred):
    return y_pred - y_true, np.ones_like(y_true)


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({"eta": 0.1}, {}, "It is called 'learning_rate'"),
        ({"seed": 1}, {}, "It is called 'random_state'"),
        ({"max_dept": 1}, {}, "Did you mean 'max_depth'"),
        ({"metrics": "auc"}, {}, "It is called 'eval_metric'"),
        ({"num_class": 3}, {}, "counted from y"),
        ({"quantile_alpha": 0.9}, {}, r"loss_params=\{'alpha'"),
        ({"tree_method": "gpu_hist"}, {}, "device='gpu'"),
        ({"objective": "reg:linear"}, {}, "Pass 'reg:squarederror'"),
        ({"objective": derivatives}, {}, "Return the loss itself"),
        ({"objective": lambda a, b: (np.exp(b) - a, np.exp(b))}, {}, "Return the loss itself"),
        ({"eval_metric": mean_absolute_error}, {}, r"function of \(prediction, y, weight\)"),
        ({"callbacks": [xgboost.callback.EarlyStopping(rounds=2)]}, {}, "Use early_stopping_rounds="),
        ({"early_stopping_rounds": 5}, {}, "Pass eval_set="),
        ({}, {"early_stopping_rounds": 5}, "Pass it to the constructor"),
        ({}, {"eval_metric": "auc"}, "Pass it to the constructor"),
        ({}, {"base_margin": Y}, "Pass offset= to fit and to predict"),
        ({}, {"base_margin_eval_set": [Y]}, "Pass offset_eval_set="),
    ],
)
@pytest.mark.parametrize("kind", [JBoostRegressor, JBoostClassifier])
def test_an_error_names_the_change(kind, settings, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(**settings).fit(X, TWO, **keywords)


def test_an_error_names_the_change_after_fit():
    model = JBoostRegressor(**FEW).fit(X, Y)
    with pytest.raises(TypeError, match="iteration_range"):
        model.predict(X, ntree_limit=3)
    for rounds in [(2, 5), (0, 21)]:
        with pytest.raises(ValueError, match=r"Pass \(0, k\) with k up to 20"):
            model.predict(X, iteration_range=rounds)
    with pytest.raises(AttributeError, match="best_iteration"):
        _ = model.best_ntree_limit
    with pytest.raises(ValueError, match="It is called 'reg_alpha'"):
        model.set_params(alpha=1)
