"""Metrics against scikit-learn, XGBoost, and their definitions."""

import functools

import jax
import numpy as np
import pytest
import xgboost
from sklearn import metrics as sk

import jboost
from jboost.metrics.declaration import as_metrics

rng = np.random.default_rng(0)
WEIGHT = rng.uniform(0.1, 3, 500)
AMOUNTS = rng.lognormal(size=(2, 500))
BINARY = rng.integers(1, 40, 500) / 40, rng.integers(0, 2, 500)
CLASSES = rng.dirichlet(np.ones(4), 500), rng.integers(0, 4, 500)
GROUP = np.sort(rng.integers(0, 40, 500))


def measure(name, *args, **keywords):
    return float(jax.jit(as_metrics(name)[0].function)(*args, **keywords))


def one_against_rest(score):
    return lambda y, p, **weights: np.mean([score(y == k, p[:, k], **weights) for k in range(4)])


@pytest.mark.parametrize(
    ("name", "data", "reference"),
    [
        ("rmse", AMOUNTS, sk.root_mean_squared_error),
        ("rmsle", AMOUNTS, sk.root_mean_squared_log_error),
        ("mae", AMOUNTS, sk.mean_absolute_error),
        ("mape", AMOUNTS, sk.mean_absolute_percentage_error),
        ("poisson_deviance", (AMOUNTS[0], AMOUNTS[1].round()), sk.mean_poisson_deviance),
        ("gamma_deviance", AMOUNTS, sk.mean_gamma_deviance),
        ("tweedie_deviance@1.3", (AMOUNTS[0], AMOUNTS[1].round()), functools.partial(sk.mean_tweedie_deviance, power=1.3)),
        ("logloss", BINARY, sk.log_loss),
        ("error@0.71", BINARY, lambda y, p, **weights: sk.zero_one_loss(y, p > 0.71, **weights)),
        ("auc", BINARY, sk.roc_auc_score),
        ("aucpr", BINARY, sk.average_precision_score),
        ("mlogloss", CLASSES, sk.log_loss),
        ("merror", CLASSES, lambda y, p, **weights: sk.zero_one_loss(y, p.argmax(axis=1), **weights)),
        ("auc", CLASSES, one_against_rest(sk.roc_auc_score)),
        ("aucpr", CLASSES, one_against_rest(sk.average_precision_score)),
    ],
)
def test_against_scikit_learn(name, data, reference):
    assert measure(name, *data, WEIGHT) == pytest.approx(reference(data[1], data[0], sample_weight=WEIGHT), rel=1e-5)


def by_xgboost(name, raw, params=None, **labels):
    matrix = xgboost.DMatrix(np.zeros((500, 1)), base_margin=raw, **labels)
    settings, found = {"eval_metric": name, "eta": 0, "nthread": 1, **(params or {})}, {}
    xgboost.train(settings, matrix, 1, evals=[(matrix, "all")], evals_result=found, verbose_eval=False)
    return found["all"][name][0]


@pytest.mark.parametrize("name", ["ndcg", "ndcg@5", "map", "map@5", "pre@3", "mphe"])
def test_against_xgboost(name):
    y = CLASSES[1] if "ndcg" in name else BINARY[1]
    keywords = {} if name == "mphe" else {"group": GROUP}
    shuffled = rng.permutation(500)
    found = measure(
        name, *(values[shuffled] for values in (AMOUNTS[0], y, np.ones(500))), **{k: v[shuffled] for k, v in keywords.items()}
    )
    assert found == pytest.approx(by_xgboost(name, AMOUNTS[0], label=y, qid=GROUP), rel=1e-5)


def test_tied_predictions_share_their_places():
    groups = [number == GROUP for number in range(40)]
    scores = [sk.ndcg_score([2.0 ** CLASSES[1][rows] - 1], [BINARY[0][rows].round(1)], k=4) for rows in groups]
    found = measure("ndcg@4", BINARY[0].round(1), CLASSES[1], GROUP + 1.0, group=GROUP)
    assert found == pytest.approx(np.average(scores, weights=np.arange(40) + 1), rel=1e-5)


@pytest.mark.parametrize("distribution", ["normal", "logistic", "extreme"])
def test_interval_metrics_against_xgboost(distribution):
    lower = AMOUNTS[1].clip(0.5, 2) * (CLASSES[1] != 3)
    upper, prediction = np.choose(CLASSES[1], [lower, lower + 1, np.inf, 2]), AMOUNTS[0].clip(0.5, 2.5) + 0.01
    params = {"objective": "survival:aft", "aft_loss_distribution": distribution, "aft_loss_distribution_scale": 1.2}
    expected = functools.partial(
        by_xgboost, raw=np.log(prediction), params=params, label_lower_bound=lower, label_upper_bound=upper, weight=WEIGHT
    )
    found = jboost.metrics.aft_nloglik(prediction, (lower, upper), WEIGHT, distribution=distribution, scale=1.2)
    assert found == pytest.approx(expected("aft-nloglik"), rel=1e-5)
    assert measure("interval_accuracy", prediction, (lower, upper), WEIGHT) == pytest.approx(
        expected("interval-regression-accuracy"), rel=1e-5
    )


def test_concordance_counts_every_pair():
    (risk, event), time = BINARY, AMOUNTS[0].round(1)
    is_earlier = (time[:, None] < time) | ((time[:, None] == time) & (event == 0))
    pairs = np.outer(WEIGHT * event, WEIGHT) * is_earlier
    expected = (pairs * (np.sign(risk[:, None] - risk) + 1) / 2).sum() / pairs.sum()
    assert measure("concordance", risk, (time, event), WEIGHT) == pytest.approx(expected, rel=1e-5)
    assert measure("time_concordance", -risk, (time, np.where(event, time, np.inf)), WEIGHT) == pytest.approx(expected, rel=1e-5)
