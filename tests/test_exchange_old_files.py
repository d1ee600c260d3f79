"""Files that old versions of XGBoost wrote, with the predictions of those versions. See xgboost_files/generate.py."""

import json
from pathlib import Path

import numpy as np
import pytest
import xgboost

import jboost

DIRECTORY = Path(__file__).parent / "xgboost_files"
GRID = np.array([[first, second] for first in range(4) for second in range(4)], float)


def read_expected(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())["expected"]


@pytest.mark.parametrize(
    ("name", "round_count"),
    [
        ("early_stopped-1.3.1", 2),
        ("early_stopped-1.5.2", 2),
        ("random_forest-1.5.2", 1),
        ("missing-1.5.2", 2),
        ("missing-1.7.6", 2),
        ("logitraw-1.3.0", 1),
        ("logitraw-1.3.1", 1),
    ],
)
def test_old_file_gives_the_predictions_of_its_version(name, round_count):
    model = jboost.from_xgboost(DIRECTORY / f"{name}.json")
    np.testing.assert_allclose(model.predict(GRID), read_expected(name), atol=1e-5)
    assert model.n_estimators == round_count


def test_missing_argument_overrides_the_file():
    model = jboost.from_xgboost(DIRECTORY / "missing-1.7.6.json", missing=np.nan)
    assert not np.allclose(model.predict(GRID), read_expected("missing-1.7.6"))
    np.testing.assert_allclose(model.predict(np.where(GRID == 0, np.nan, GRID)), read_expected("missing-1.7.6"), atol=1e-5)


def test_old_classifier_file_keeps_its_labels():
    classifier = jboost.JBoostClassifier().load_model(DIRECTORY / "labels-1.5.2.json")
    assert classifier.predict(GRID).tolist() == read_expected("labels-1.5.2")


@pytest.mark.parametrize("raw_format", ["json", "ubj"])
@pytest.mark.parametrize("name", ["model", "model.bin", "model.JSON"])
def test_load_model_recognizes_xgboost_files_by_content(name, raw_format, tmp_path):
    baseline = xgboost.XGBRegressor(n_estimators=2, missing=0, n_jobs=1).fit(GRID, (GRID[:, 0] - 1) ** 2)
    (tmp_path / name).write_bytes(baseline.get_booster().save_raw(raw_format))
    estimator = jboost.JBoostRegressor(missing=0).load_model(tmp_path / name)
    np.testing.assert_allclose(estimator.predict(GRID), baseline.predict(GRID), atol=1e-5)


def test_load_model_recognizes_a_jboost_file_named_json(tmp_path):
    jboost.from_xgboost(DIRECTORY / "missing-1.7.6.json").save(tmp_path / "model.json")
    estimator = jboost.JBoostRegressor().load_model(tmp_path / "model.json")
    np.testing.assert_allclose(estimator.predict(GRID), read_expected("missing-1.7.6"), atol=1e-5)


def test_legacy_binary_format_is_named_in_the_error(tmp_path):
    (tmp_path / "model.bin").write_bytes(b"binf\x9a\x99\x99>\x02" + bytes(200))
    with pytest.raises(ValueError, match="legacy binary format"):
        jboost.JBoostRegressor().load_model(tmp_path / "model.bin")
