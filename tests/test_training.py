"""The driver: stopping, history, continuing, compiling, interrupting."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import STEP, assert_same_trees, grid_data, run_python, squared, step_labels

import jboost
from jboost.boosting import driver

TRAIN, VALID = (STEP, step_labels(-10, 10)), (STEP, step_labels(-4.0951, 4.0951))


@pytest.mark.parametrize(("patience", "n_estimators"), [(3, 1000), (100, 20)])
@pytest.mark.parametrize("chunk_seconds", [0, 100])
def test_early_stopping_returns_the_best_round(patience, n_estimators, chunk_seconds, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "_CHUNK_SECONDS", chunk_seconds)
    model = jboost.train(squared, TRAIN, eval_set=VALID, early_stopping_rounds=patience, n_estimators=n_estimators, reg_lambda=0)
    model.save(tmp_path / "model")
    for one in (model, jboost.load(tmp_path / "model")):
        assert one.n_estimators == len(one.history["valid"]["loss"]) == 5
        np.testing.assert_allclose(one.predict(STEP), VALID[1], rtol=1e-5)


def test_a_metric_declares_its_direction():
    def mape(prediction, y, weight):
        return -jnp.abs(prediction - y).mean()

    settings = {"eval_set": {"first": TRAIN, "last": VALID}, "early_stopping_rounds": 3, "reg_lambda": 0}
    model = jboost.train(squared, TRAIN, metrics=["rmse", jboost.metric(mape, higher_is_better=True)], **settings)
    assert model.n_estimators == 5
    assert {name: list(figures) for name, figures in model.history.items()} == {
        "train": ["loss"],
        "first": ["loss", "mape", "rmse"],
        "last": ["loss", "mape", "rmse"],
    }
    with pytest.raises(ValueError, match="higher is better"):
        jboost.train(squared, TRAIN, metrics=mape, **settings)


def test_history_is_what_the_cut_models_score():
    (X, y), (X_valid, y_valid) = grid_data(), grid_data(1, 300)
    weights = np.arange(300) % 3
    model = jboost.train(
        squared, (X, y), eval_set=jboost.Dataset(X_valid, y_valid, sample_weight=weights), metrics="mae", n_estimators=150
    )
    for k in (1, 129, 150):
        assert model.history["train"]["loss"][k - 1] == pytest.approx(squared(model[:k].predict(X), y).mean(), rel=1e-5)
        errors = model[:k].predict(X_valid) - y_valid
        assert model.history["valid"]["loss"][k - 1] == pytest.approx(np.average(errors**2 / 2, weights=weights), rel=1e-5)
        assert model.history["valid"]["mae"][k - 1] == pytest.approx(np.average(abs(errors), weights=weights), rel=1e-5)


def test_init_and_step_give_the_model_that_train_gives():
    data = jboost.Dataset(*grid_data())
    state = jboost.init(squared, data, jboost.Params(n_estimators=4))
    for _ in range(4):
        state, info = jboost.step(state, data)
    model = jboost.train(squared, data, n_estimators=4)
    assert_same_trees(state.model, model)
    assert info.loss == model.history["train"]["loss"][-1]
    np.testing.assert_array_equal(state.scores, model.predict(grid_data()[0]))
    with pytest.raises(ValueError, match="room for 4 rounds"):
        jboost.step(state, data)


def test_continued_training_gives_the_same_trees(tmp_path):
    data = grid_data()
    jboost.train(squared, data, n_estimators=10).save(tmp_path / "half")
    resumed = jboost.train(squared, data, n_estimators=10, init_model=jboost.load(tmp_path / "half"))
    whole = jboost.train(squared, data, n_estimators=20)
    assert_same_trees(resumed, whole)
    np.testing.assert_array_equal(resumed.history["train"]["loss"], whole.history["train"]["loss"])


def test_continuing_on_other_categories_and_another_column_order():
    def frame(levels):
        return pd.DataFrame({"kind": np.repeat(levels, 100), "x": np.tile([0.0, 1], 50 * len(levels))})

    old = jboost.train(squared, (frame(["b", "c"]), np.repeat([1.0, 2], 100)), learning_rate=0.5)
    new_frame, y = frame(["a", "b"]), np.repeat([7.0, 3], 100) + np.tile([0, 1], 100)
    model = jboost.train(squared, (new_frame[["x", "kind"]], y), learning_rate=0.5, init_model=old)
    np.testing.assert_allclose(model.predict(new_frame), y, atol=1e-4)
    np.testing.assert_array_equal(model[:100].predict(frame(["a", "b", "c"])), old.predict(frame(["a", "b", "c"])))


def test_threads_and_kernels_change_no_bit(reference_kernels):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 4)).astype(np.float32)
    y = 1.0 * (X[:, 0] * X[:, 1] + rng.normal(size=40_000) > 0)
    X[rng.random(X.shape) < 0.05] = np.nan
    frame = pd.DataFrame(X).assign(copy=X[:, 0], kind=(X[:, 1] * 9).round().astype(str))
    model = jboost.train("logistic", (frame, y), n_estimators=8, n_jobs=2)
    assert {0, 5} <= set(model.trees.feature[model.trees.left > 0]) <= {0, 1, 2, 3, 5}
    assert_same_trees(jboost.train("logistic", (frame, y), n_estimators=8, n_jobs=1), model)
    predictions = model.predict(frame)
    with reference_kernels():
        assert_same_trees(jboost.train("logistic", (frame, y), n_estimators=8), model)
        np.testing.assert_array_equal(model.predict(frame), predictions)


@pytest.mark.slow
def test_deep_trees_need_little_memory():
    code = """
        import numpy as np, jboost
        X = np.random.default_rng(0).normal(size=(1000, 50))
        model = jboost.train("squared_error", (X, X[:, 0] * X[:, 1]), max_depth=20, n_estimators=5, reg_lambda=0)
        print(model.trees.left.shape[1], next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    """
    n_nodes, kilobytes = map(int, run_python(code).split())
    assert n_nodes > 500 and kilobytes < 1 << 20


def test_later_fits_and_predictions_compile_little(compilations):
    X, y = grid_data()
    jboost.train(lambda pred, y: (pred - y) ** 2 * 0.75, (X, y))
    compilations.clear()
    for i in range(20):
        settings = {
            "learning_rate": 0.02 * (i + 1),
            "reg_lambda": i,
            "reg_alpha": i / 9,
            "gamma": i / 7,
            "random_state": i,
            "n_estimators": 9 * i,
        }
        model = jboost.train(lambda pred, y: (pred - y) ** 2 * 0.75, (X, y), **settings)
    assert not compilations
    for n_rows in range(1, 501):
        model.predict(X[:n_rows])
    assert len(compilations) <= 10


def test_import_starts_nothing_and_x64_changes_little():
    code = """
        import jax, numpy as np
        before = dict(jax.config.values)
        import jboost
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        X = np.random.default_rng(0).normal(size=(500, 3))
        narrow = jboost.train("squared_error", (X, np.sin(X[:, 0]) + X[:, 1]), n_estimators=30).predict(X)
        assert before == {name: jax.config.values[name] for name in before}
        jax.config.update("jax_enable_x64", True)
        print(abs(narrow - jboost.train("squared_error", (X, np.sin(X[:, 0]) + X[:, 1]), n_estimators=30).predict(X)).max())
    """
    assert float(run_python(code)) < 1e-5


def test_ctrl_c_keeps_the_finished_rounds():
    data = grid_data()
    expected = jboost.train(squared, data, n_estimators=5)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits an ignored one
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as stop:
        jboost.train(squared, data, n_estimators=10_000_000, progress=False)
    np.testing.assert_array_equal(stop.value.model[:5].predict(data[0]), expected.predict(data[0]))
    assert_same_trees(jboost.train(squared, data, n_estimators=5), expected)


def test_fits_from_several_threads():
    def fit(rate):
        return jboost.train(squared, grid_data(), learning_rate=rate, n_estimators=30)

    with ThreadPoolExecutor(4) as pool:
        for rate, model in zip((0.1, 0.2, 0.3, 0.4), list(pool.map(fit, (0.1, 0.2, 0.3, 0.4))), strict=True):
            assert_same_trees(model, fit(rate))


def test_progress_bar(capsys):
    jboost.train(squared, TRAIN, progress=False)
    assert not capsys.readouterr().err
    jboost.train(squared, TRAIN, progress=True)
    assert "500/500" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_row_has_one_prediction_in_batches_of_any_size(dtype):
    """Large batches and single rows each take their own way through the trees."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5))
    y, X = np.sin(9 * X[:, 0]) + X[:, 1] * X[:, 2], np.where(rng.random(X.shape) < 0.05, np.nan, X)
    model = jboost.train(squared, (X, y), n_estimators=30, max_depth=9, max_bin=1024, reg_lambda=0)
    rows = np.concatenate([X, rng.choice([*np.ravel(model.thresholds), *[np.inf, -np.inf] * 500], X.shape)]).astype(dtype)
    expected = np.concatenate([model.predict(part) for part in np.split(rows, 30)])
    np.testing.assert_array_equal(model.predict(rows), expected)
    np.testing.assert_array_equal([model.predict(row[None])[0] for row in rows[::20]], expected[::20])
    (head_start,) = (value for key, value in vars(model)["_prepared"].items() if key[0] == "head start")
    assert np.count_nonzero(head_start.columns[:, 0] == 0) > 1


def test_a_lone_row_goes_down_more_trees_than_there_are_lanes():
    X, y = grid_data()
    model = jboost.train(squared, (X, np.stack([y, -y, y * y], axis=1)), n_estimators=100, multi_strategy="one_output_per_tree")
    np.testing.assert_array_equal([model.predict(row[None])[0] for row in X[:20]], model.predict(X[:20]))


@pytest.mark.parametrize("settings", [{}, {"colsample_bytree": 0.2}])
def test_features_that_share_a_byte_give_the_reference_trees(settings, reference_kernels):
    rng = np.random.default_rng(0)
    X = rng.integers(0, rng.integers(1, 6, 43), (21_000, 43)).astype(np.float32)
    data = jboost.Dataset(X, X @ rng.normal(size=43))
    model = jboost.train(squared, data, n_estimators=3, **settings)
    assert data.binned().store.bundles is not None
    with reference_kernels():
        assert_same_trees(model, jboost.train(squared, data, n_estimators=3, **settings))


def test_a_default_fit_learns_signal_and_not_noise():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(2000, 5)).astype(np.float32), rng.normal(size=2000)

    def error(y, **settings):
        return np.mean((jboost.train(squared, (X[:1000], y[:1000]), **settings).predict(X[1000:]) - y[1000:]) ** 2)

    assert error(noise) < 1.1 < error(noise, n_estimators=500)
    parity = np.sign(X[:, 0] * X[:, 1])  # neither feature gains anything alone
    assert error(parity) < 0.1


def test_a_default_fit_resumes_from_a_checkpoint(tmp_path):
    whole = jboost.train(
        squared, grid_data(), callbacks=[jboost.Checkpoint(tmp_path / "run", every=7), lambda report: report.round == 12]
    )
    assert_same_trees(jboost.train(squared, grid_data(), init_model=jboost.load(tmp_path / "run"), n_estimators=5), whole)


def test_categories_go_one_way_in_batches_of_any_size():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({f"c{count}": pd.Categorical(rng.integers(0, count, 4000)) for count in (3, 32, 900)}).assign(
        x=rng.random(4000)
    )
    y, X = np.sin(X.astype(float) ** 2).sum(axis=1), X.mask(rng.random(X.shape) < 0.05)
    model = jboost.train(squared, (X[:2000], y[:2000]), n_estimators=20, max_depth=9, reg_lambda=0)  # some levels stay unseen
    np.testing.assert_array_equal(
        model.predict(X), np.concatenate([model.predict(X[at : at + 200]) for at in range(0, 4000, 200)])
    )
    (head_start,) = (value for key, value in vars(model)["_prepared"].items() if key[0] == "head start")
    assert set(np.asarray(head_start.columns)[np.asarray(head_start.columns[:, 2]) > 0, 0]) == {0, 1, 2}
