"""Slices, pruned copies, refreshed copies and continued fits equal the models that they stand for."""

import dataclasses
import pickle

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_trees, grid_data, squared

import jboost
from jboost.tree.buffer import ArrayBuffer

X, Y = grid_data()
DART = {"booster": "dart", "rate_drop": 0.05, "sample_type": "weighted", "learning_rate": 0.3}


def compute_loss(model):
    return squared(model.predict(X), Y).mean()


def shifted(pred, y, *, shift):
    return (pred + shift - y) ** 2 / 2


SHIFTED = jboost.objective(shifted, link=lambda score, *, shift: score + shift)


def train_with_learned_shift(**params):
    loss_params = {"shift": jboost.Learnable(2.0, optax.adam(0.1))}
    return jboost.train(SHIFTED, (X, Y), loss_params=loss_params, base_score=0, **params)


def test_dart_slice_is_model_of_that_round(tmp_path):
    jboost.train(squared, (X, Y), n_estimators=128, **DART).save(tmp_path / "model")
    model = jboost.load(tmp_path / "model")
    for round_count in (1, 20, 127):
        sliced = model[:round_count]
        expected = jboost.train(squared, (X, Y), n_estimators=round_count, **DART)
        np.testing.assert_allclose(sliced.predict(X), expected.predict(X), atol=1e-5)
        assert compute_loss(sliced) == pytest.approx(sliced.history["train"]["loss"][-1], rel=1e-5)
    np.testing.assert_allclose(model[:60][:20].leaves, model[:20].leaves, rtol=1e-6)
    np.testing.assert_array_equal(model[:0].predict(X[:1]), model.start)


def test_slice_of_fit_continued_across_boosters_has_loss_of_its_history():
    model = jboost.train(squared, (X, Y), n_estimators=10)
    for params in (DART, DART, {}):
        model = jboost.train(squared, (X, Y), init_model=model, n_estimators=15, **params)
    for round_count in (5, 10, 17, 30, 45):
        assert compute_loss(model[:round_count]) == pytest.approx(model.history["train"]["loss"][round_count - 1], rel=1e-5)


def test_dart_slice_without_log_raises_until_refreshed():
    model = dataclasses.replace(jboost.train(squared, (X, Y), n_estimators=40, **DART), carry={})
    with pytest.raises(ValueError, match=r"DART's tree weights.*jboost\.refresh"):
        model[:20]
    sliced = jboost.refresh(model, squared, (X, Y))[:20]
    assert compute_loss(sliced) == pytest.approx(sliced.history["train"]["loss"][-1], rel=1e-5)


def test_slice_restores_learned_parameter_and_optimizer(tmp_path):
    model = train_with_learned_shift(n_estimators=12)
    model.save(tmp_path / "model")
    sliced = jboost.load(tmp_path / "model", objective=SHIFTED)[:5]
    expected = train_with_learned_shift(n_estimators=5)
    assert_close((sliced.loss_params, sliced.carry), (expected.loss_params, expected.carry), rtol=0)
    assert compute_loss(sliced) == pytest.approx(sliced.history["train"]["loss"][-1], rel=1e-5)
    assert model[:0].loss_params["shift"] == 2
    assert_same_trees(train_with_learned_shift(n_estimators=7, init_model=sliced), model)


def test_slice_restores_loss_parameter_that_continued_fit_changed():
    first = jboost.train(SHIFTED, (X, Y), loss_params={"shift": 1.0}, n_estimators=4)
    continued = jboost.train(SHIFTED, (X, Y), loss_params={"shift": 3.0}, init_model=first, n_estimators=4)
    assert [continued[:round_count].loss_params["shift"] for round_count in range(9)] == [1] * 5 + [3] * 4
    np.testing.assert_array_equal(continued[:4].predict(X), first.predict(X))


def test_replace_copies_numpy_arrays():
    model = jboost.train(squared, (X, Y), n_estimators=4)
    leaves = model.leaves.copy()
    thresholds = np.array(model.thresholds)
    replaced = model.replace(leaves=leaves, thresholds=thresholds)
    leaves[...] = 0
    thresholds[...] = 0
    np.testing.assert_array_equal(replaced.predict(X), model.predict(X))
    np.testing.assert_array_equal(replaced.thresholds, model.thresholds)


def test_slice_raises_if_learned_parameter_was_not_logged(monkeypatch):
    monkeypatch.setattr("jboost.boosting.results._MAX_LOGGED_VALUES", 0)
    with pytest.raises(ValueError, match=r"'shift' as of round 5.*jboost\.refresh"):
        train_with_learned_shift(n_estimators=12)[:5]


def test_refresh_with_gamma_prunes_and_refits_leaves():
    features = np.resize([0.0, 1.0, 2.0, 3.0], 400)[:, None]
    labels = np.resize([0.0, 1.0, 50.0, 53.0], 400) + np.random.default_rng(0).exponential(size=400)
    params = {"learning_rate": 1, "reg_lambda": 0}
    model = jboost.train("absolute_error", (features, labels), n_estimators=1, max_depth=3, **params)
    gamma = model.trees.gain[0, 0]
    refreshed = jboost.refresh(model, "absolute_error", (features, labels), leaves=True, gamma=gamma, **params)
    assert refreshed.n_nodes == 3
    for side in (slice(0, 2), slice(2, 4)):
        lower, upper = np.sort(labels.reshape(-1, 4)[:, side], axis=None)[[99, 100]]
        assert lower - 1e-3 <= refreshed.predict(features[side])[0] <= upper + 1e-3
    with pytest.raises(ValueError, match=r"jboost\.refresh\(.*gamma="):
        refreshed.prune(np.inf)


def test_prune_after_refresh_raises_only_for_other_data():
    model = jboost.train(squared, (X, Y), n_estimators=5, reg_lambda=1)
    same = jboost.refresh(model, squared, (X, Y), reg_lambda=1)
    np.testing.assert_allclose(same.prune(5).predict(X), model.prune(5).predict(X), atol=1e-5)
    with pytest.raises(ValueError, match=r"jboost\.refresh"):
        jboost.refresh(model, squared, grid_data(1), reg_lambda=1).prune(5)


@pytest.mark.parametrize(
    "derive",
    [
        lambda model, data: model[:3],
        lambda model, data: model.prune(1e-3),
        lambda model, data: model.replace(leaves=2 * model.leaves),
        lambda model, data: jboost.refresh(model, "logistic", data, leaves=True),
        lambda model, data: jboost.train("logistic", data, init_model=model, n_estimators=2),
        lambda model, data: pickle.loads(pickle.dumps(model)),
    ],
    ids=["slice", "prune", "replace", "refresh", "init_model", "pickle"],
)
def test_derived_model_keeps_class_labels(derive, tmp_path):
    is_positive = X[:, 1] > 5
    labels = np.where(is_positive, "yes", "no")
    classifier = jboost.JBoostClassifier(n_estimators=10, learning_rate=0.5).fit(X, labels)
    derive(classifier.model_, (X, is_positive)).save(tmp_path / "model.jboost")
    np.testing.assert_array_equal(jboost.JBoostClassifier().load_model(tmp_path / "model.jboost").predict(X), labels)


@pytest.mark.parametrize(
    ("first", "changes"),
    [
        ({}, {"n_estimators": 20}),
        ({}, {"booster": "gblinear"}),
        ({}, {"grow_policy": "symmetric"}),
        ({}, {"max_depth": 3}),
        ({"booster": "gblinear"}, {"booster": "gbtree"}),
        ({"n_estimators": 20}, {"n_estimators": None}),
        ({"n_estimators": 500}, {"max_depth": 3}),
        ({"prune_noise": True}, {"n_estimators": 20}),
    ],
    ids=str,
)
def test_params_replace_equals_constructor(first, changes):
    params = jboost.Params(**first)
    for source in (params, params.replace(), pickle.loads(pickle.dumps(params)), jax.tree.map(lambda leaf: leaf, params)):
        assert source.replace(**changes) == jboost.Params(**first | changes)


def test_continued_fit_with_prune_noise_equals_unbroken_fit(tmp_path):
    params = {"prune_noise": True, "learning_rate": 0.3}
    expected = jboost.train(squared, (X, Y), n_estimators=12, **params)
    jboost.train(squared, (X, Y), n_estimators=5, **params).save(tmp_path / "model")
    for first in (jboost.load(tmp_path / "model"), expected[:5]):
        assert_same_trees(jboost.train(squared, (X, Y), init_model=first, n_estimators=7, **params), expected)


def test_continued_fit_measures_noise_again_on_other_data():
    first = jboost.train(squared, (X, Y), n_estimators=5, prune_noise=True)
    continued = jboost.train(squared, (X, 100 * Y), init_model=first, n_estimators=1, prune_noise=True)
    assert continued.carry["noise"][0, 0] == pytest.approx(np.mean((first.predict(X) - 100 * Y) ** 2), rel=1e-4)


def test_report_models_share_arrays_and_equal_slices():
    first = jboost.train(squared, (X, Y), n_estimators=3)
    models = []
    final = jboost.train(
        squared, (X, Y), init_model=first, n_estimators=300, callbacks=lambda report: models.append(report.model)
    )
    # Joining the earlier rounds again would give each model arrays of its own.
    assert len({model.trees.left.ctypes.data for model in models}) < 20
    assert not models[0].leaves.flags.writeable
    assert final.leaves.flags.writeable
    for model in models[::60]:
        np.testing.assert_array_equal(model.predict(X), final[: model.n_estimators].predict(X))
        assert_close(model.history, final[: model.n_estimators].history, rtol=0)


def test_retained_dart_report_returns_model_of_its_round():
    reports = []
    jboost.train(squared, (X, Y), n_estimators=40, callbacks=reports.append, **DART)
    assert compute_loss(reports[19].model) == pytest.approx(reports[19].metrics["train"]["loss"], rel=1e-5)


def test_array_buffer_pads_and_keeps_earlier_views():
    buffer = ArrayBuffer(np.ones((1, 1), np.float32))
    view = buffer.get_prefix(1)
    buffer.append(np.full((2, 3), 0.1))
    buffer.append(np.full((1, 2), 3.0))
    assert buffer.get_prefix(4).tolist() == [[1, 0, 0], [0.1] * 3, [0.1] * 3, [3, 3, 0]]
    assert view.tolist() == [[1]]


def test_interrupted_survives_pickling():
    def interrupt(report):
        if report.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(jboost.Interrupted) as raised:
        jboost.train(squared, (X, Y), n_estimators=10, callbacks=interrupt)
    restored = pickle.loads(pickle.dumps(raised.value))
    assert str(restored) == str(raised.value)
    assert restored.model.n_estimators == 3
    assert_same_trees(restored.model, raised.value.model)
