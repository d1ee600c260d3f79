import json
import re
from pathlib import Path

import matplotlib.pyplot
import numpy as np
import pytest
from helpers import assert_same_trees
from sklearn.metrics import roc_auc_score

import jboost
from jboost import objectives
from jboost.boosting.params import FIELDS

ROOT = Path(__file__).parents[1]


def compute_rmse(predictions, labels):
    return np.sqrt(np.mean((np.asarray(predictions) - np.asarray(labels)) ** 2))


def check_readme(model, X, y, **_):
    assert compute_rmse(model.predict(X), y) < 0.3 * y.std()


def check_training(model, saved, result, X, y, **_):
    assert (saved.n_estimators, model.n_estimators) == (20, 100)
    assert_same_trees(model, jboost.train("squared_error", (X, y), n_estimators=100))
    assert 0.4 < result.history["valid"]["loss"][-1] < 0.7  # the noise alone gives 0.5, and a constant 1.6


def check_losses(model, ranker, X, **_):
    assert compute_rmse(model.predict(X), X[:, 0]) < 0.6  # a constant gives 1
    assert np.corrcoef(ranker.predict(X), X[:, 0])[0, 1] > 0.5


def check_differentiable(in_leaves, in_rate, validation_loss, model, **_):
    assert float(in_leaves.sum()) == pytest.approx(20 * 1000)  # each row reaches one leaf of each tree
    assert in_rate < 0 < validation_loss(0.1, np.ones(800)) - validation_loss(0.12, np.ones(800))
    lower, upper = model.loss_params["cuts"]
    assert upper - lower > 2  # they start 2 apart, and the noise is narrower than a logistic's


def check_tour(model, X_test, y_test, **_):
    predictions = model.predict(X_test)
    assert np.mean(np.abs(predictions / y_test - 1)) < 0.15
    assert 0.2 < np.mean(predictions > y_test) < 0.45  # the loss penalizes high prices three times as much
    assert json.loads(Path("houses.json").read_text())["learner"]["feature_names"] == list(X_test)


def check_explaining(model, values, result, X, **_):
    np.testing.assert_allclose(values.sum(axis=1), model.predict_raw(X[:100]), atol=1e-4)
    bern, graz, lyon = result.average
    assert (graz - bern, lyon - bern) == pytest.approx((0.5, 0), abs=0.15)
    assert Path("model.png").read_bytes().startswith(b"\x89PNG")


def check_xgboost(model, booster, X, y, **_):
    baseline_error = compute_rmse(booster.inplace_predict(X), y)
    assert compute_rmse(model.predict(X), y) == pytest.approx(baseline_error, rel=0.1)


def check_scale(model, X, y, **_):
    in_memory = jboost.train("squared_error", (X, y), n_estimators=20)
    assert compute_rmse(model.predict(X), y) == pytest.approx(compute_rmse(in_memory.predict(X), y), rel=0.2)


def check_scikit_learn(classifier, search, X, band, price, **_):
    assert classifier.best_score == pytest.approx(roc_auc_score(band[800:], classifier.predict_proba(X[800:])[:, 1]), abs=1e-5)
    assert classifier.best_score > 0.75
    assert compute_rmse(search.predict(X), price) < 1.2  # the noise alone gives 1, and a constant 1.8


CHECKS = {
    "README.md": check_readme,
    "docs/training.md": check_training,
    "docs/losses.md": check_losses,
    "docs/differentiable.md": check_differentiable,
    "docs/tour.md": check_tour,
    "docs/explaining.md": check_explaining,
    "docs/xgboost.md": check_xgboost,
    "docs/scale.md": check_scale,
    "docs/scikit-learn.md": check_scikit_learn,
}


@pytest.mark.parametrize("page", CHECKS)
@pytest.mark.slow
def test_code_on_a_page_gives_the_expected_results(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    variables = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)), variables)
    matplotlib.pyplot.close("all")
    CHECKS[page](**variables)


def test_the_page_of_parameters_is_current():
    text = (ROOT / "docs/parameters.md").read_text()
    lines = [f"| `{name}` | `{field.default!r}` | {field.metadata['doc']}" for name, field in FIELDS.items()]
    assert [line for line in lines if line not in text] == []
    assert [name for name in objectives.XGBOOST_NAMES if f"`{name}`" not in text] == []
