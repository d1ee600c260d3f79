"""XGBoost's parameters, once converted, give XGBoost's model."""

import jax
import numpy as np
import pytest
import xgboost
from test_exchange import CLASSES, X, Y, boost, matrix, pytestmark  # noqa: F401

import jboost

convert = jboost.from_xgboost_params
SLOW = pytest.mark.slow
RNG = np.random.default_rng(0)
WEIGHTS, COUNTS = RNG.uniform(0.5, 2, len(Y)), RNG.poisson(np.exp(Y / 2))
PENALTIES = {"eta": 0.2, "lambda": 8, "min_split_loss": 0.5, "max_depth": 3, "min_child_weight": 10}


@pytest.mark.parametrize(
    ("y", "params"),
    [
        (Y, {}),
        (Y, PENALTIES | {"alpha": "2", "seed": 3, "verbosity": 0, "booster": "dart"}),
        pytest.param(Y, PENALTIES | {"monotone_constraints": "(0,1)"}, marks=SLOW),
        pytest.param(
            Y > 1, {"objective": "binary:logistic", "scale_pos_weight": 3, "base_score": 0.4, "max_depth": 3}, marks=SLOW
        ),
        pytest.param(Y > 2, {"objective": "binary:logistic", "scale_pos_weight": 0.5, "max_depth": 3}, marks=SLOW),
        pytest.param(Y > 2, {"objective": "binary:logitraw", "scale_pos_weight": 0.5, "max_depth": 3}, marks=SLOW),
        pytest.param(Y > 2, {"scale_pos_weight": 3}, marks=SLOW),
        pytest.param(CLASSES, PENALTIES | {"objective": "multi:softprob", "num_class": 3, "base_score": 0.5}, marks=SLOW),
        pytest.param(COUNTS, PENALTIES | {"objective": "count:poisson"}, marks=SLOW),
        pytest.param(COUNTS, PENALTIES | {"objective": "count:poisson", "max_delta_step": 0.2}, marks=SLOW),
        pytest.param(COUNTS, PENALTIES | {"objective": "reg:tweedie", "tweedie_variance_power": 1.2}, marks=SLOW),
        pytest.param(COUNTS + 1, PENALTIES | {"objective": "reg:gamma"}, marks=SLOW),
        pytest.param(Y, {"booster": "gblinear", "updater": "coord_descent", "lambda": 0.1}, marks=SLOW),
    ],
    ids=lambda value: " ".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_the_same_model(y, params):
    model = jboost.train(data=jboost.Dataset(X, 1.0 * y, sample_weight=WEIGHTS), n_estimators=5, **convert(params))
    peer = boost(y=y, data={"weight": WEIGHTS}, **params)
    np.testing.assert_allclose(model.predict(X), peer.predict(matrix(X)), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:`XGBRFRegressor` is deprecated")
def test_random_forest_is_one_round_of_parallel_trees():
    forest = xgboost.XGBRFRegressor(n_estimators=3, max_depth=3, subsample=1, colsample_bynode=1, n_jobs=1)
    assert convert(forest) == convert(forest.get_params())
    model = jboost.train(data=(X, Y), **convert(forest))
    assert (model.n_estimators, model.n_trees) == (1, 3)
    np.testing.assert_allclose(model.predict(X), forest.fit(X, Y).predict(X), rtol=1e-4, atol=1e-4)
    assert convert(xgboost.XGBRFRegressor())["num_parallel_tree"] == 100
    assert convert(xgboost.XGBRegressor(learning_rate=1.0, reg_lambda=1e-5).get_params())["n_estimators"] == 100
    with pytest.raises(ValueError, match="n_estimators is ambiguous"):
        convert(dict(sorted(forest.get_params().items())))


def test_newton_base_score_is_static_in_the_params_pytree():
    params = jboost.Params(base_score="newton")
    assert jax.jit(lambda params: params)(params).base_score == "newton"
    with pytest.raises(ValueError, match="base_score is 'mean'"):
        jboost.Params(base_score="mean")


def test_an_estimators_parameters():
    arguments = convert(
        xgboost.XGBClassifier(max_depth=3, early_stopping_rounds=5, eval_metric=["auc", "error@0.7"]).get_params()
    )
    assert arguments == convert({"objective": "binary:logistic", "max_depth": 3}) | {
        "n_estimators": 100,
        "early_stopping_rounds": 5,
        "metrics": ["auc", "error@0.7"],
    }


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"objective": "reg:quantileerror", "quantile_alpha": "[0.1, 0.9]"}, {"loss_params": {"alpha": [0.1, 0.9]}}),
        ({"objective": "survival:aft", "aft_loss_distribution": "extreme"}, {"loss_params": {"distribution": "extreme"}}),
        ({"objective": "rank:ndcg"}, {"metrics": ["ndcg@32"]}),
        ({"objective": "survival:cox", "eval_metric": "cox-nloglik"}, {"metrics": None}),
        ([("eval_metric", "mae"), ("eval_metric", "tweedie-nloglik@1.3")], {"metrics": ["mae", "tweedie_deviance@1.3"]}),
        (
            {"nthread": 0, "device": "cuda:1", "tree_method": "gpu_hist"},
            {"n_jobs": None, "device": "cuda:1", "tree_method": "hist"},
        ),
        ({"seed": -1}, {"random_state": 2**32 - 1}),
        ({"seed": 2**40 + 5}, {"random_state": 5}),
        ({"objective": "multi:softmax", "eval_metric": "mlogloss"}, {"metrics": None}),
        ({"objective": "multi:softmax", "eval_metric": ["mlogloss", "merror"]}, {"metrics": ["merror"]}),
        ({"rate_drop": 0.1, "one_drop": "true"}, {"booster": "dart", "one_drop": True}),
        ({"objective": "multi:softprob", "base_score": [0, 1]}, {"base_score": [1, np.e]}),
    ],
    ids=str,
)
def test_names_and_values(params, expected):
    assert {name: convert(params).get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("params", "ignored"),
    [
        ({"booster": "gblinear"}, {"max_depth": 3, "top_k": 2, "rate_drop": 0.5}),
        ({"booster": "dart", "tree_method": "exact"}, {"skip_drop": 0.5, "max_bin": 16}),
        ({}, {"sampling_method": "gradient_based", "feature_weights": [1, 2], "huber_slope": 2, "monotone_constraints": "()"}),
        ({"objective": "multi:softprob"}, {"scale_pos_weight": 2}),
    ],
    ids=str,
)
def test_what_xgboost_ignores_is_left_out(params, ignored):
    assert convert(params | ignored) == convert(params)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_deph": 3}, "Did you mean 'max_depth'"),
        ({"curvature": "newton"}, "nothing for the parameter 'curvature'"),
        ({"eta": 0.1, "learning_rate": 0.2}, "given twice"),
        ({"eta": -1, "objective": "multi:softprob"}, "learning_rate is -1"),
        ({"objective": "reg:squared"}, "no loss for the objective"),
        ({"objective": np.subtract}, "JAX function"),
        ({"eval_metric": np.subtract}, "JAX function"),
        ({"eval_metric": "ndcg-"}, "no metric named"),
        ({"objective": "multi:softmax", "eval_metric": ["merror", "mlogloss"]}, "multi:softprob"),
        ({"objective": "reg:gamma", "scale_pos_weight": 2}, "no scale_pos_weight"),
        ({"objective": "survival:cox", "eval_metric": ["mae", "cox-nloglik"]}, "ends in 'cox-nloglik'"),
        ({"process_type": "update"}, "jboost.refresh"),
        ({"updater": "prune"}, "model.prune"),
        ({"lambdarank_unbiased": True}, "lambdarank_unbiased=True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert(params)
