import numpy as np
import pytest
from helpers import assert_same_trees, run_python, squared
from scipy import sparse

import jboost


def sparse_data():
    rng = np.random.default_rng(0)
    X = rng.choice([-1, 0, 1, 2.5, np.nan], (1000, 6), p=[0.02, 0.92, 0.02, 0.02, 0.02])
    X[:, 5] = 0
    return X, np.nan_to_num(X, nan=7) @ np.arange(6.0) + rng.normal(size=1000)


def with_stored_zeros_and_repeats(X):
    rows, columns = np.nonzero((X != 0) | (np.arange(len(X)) % 100 == 0)[:, None])
    return sparse.coo_matrix((np.tile(X[rows, columns] / 2, 2), (np.tile(rows, 2), np.tile(columns, 2))), X.shape)


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, with_stored_zeros_and_repeats])
def test_an_absent_entry_is_zero(convert):
    X, y = sparse_data()
    expected = jboost.train(squared, (X, y), n_estimators=10)
    model = jboost.train(squared, (convert(X), y), eval_set=(convert(X), y), n_estimators=10)
    assert jboost.Dataset(convert(X), y).binned().store.sparse is not None
    assert_same_trees(model, expected)
    np.testing.assert_array_equal(model.predict(convert(X)), expected.predict(X))
    np.testing.assert_allclose(model.history["valid"]["loss"], expected.history["train"]["loss"], rtol=1e-6)


@pytest.mark.parametrize("missing", [0, 2.5])
def test_another_value_can_be_missing(missing, tmp_path):
    X, y = sparse_data()
    expected = jboost.train(squared, (np.where(missing == X, np.nan, X), y), n_estimators=10)
    for given in (X, sparse.csr_matrix(X)):
        jboost.train(squared, (given, y), missing=missing, n_estimators=10).save(tmp_path / "model")
        assert_same_trees(model := jboost.load(tmp_path / "model"), expected)
        np.testing.assert_array_equal(model.predict(given), expected.predict(np.where(missing == X, np.nan, X)))


def test_the_xla_kernels_agree(reference_kernels):
    X, y = sparse_data()
    model = jboost.train(squared, (sparse.csr_matrix(X), y), n_estimators=10)
    with reference_kernels():
        assert_same_trees(jboost.train(squared, (sparse.csr_matrix(X), y), n_estimators=10), model)
        predictions = model.predict(sparse.csr_matrix(X))
    np.testing.assert_array_equal(predictions, model.predict(X))


@pytest.mark.slow
def test_memory_follows_the_entries():
    code = """
        import numpy as np, scipy.sparse, jboost
        X = scipy.sparse.random_array((200_000, 50_000), density=0.001, format="csr", dtype=np.float32, rng=0)
        model = jboost.train("squared_error", (X, X[:, [7]].toarray()), n_estimators=1, max_depth=3)
        model.predict(X)
        print(model.trees.feature[0, 0], next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
    """
    feature, kilobytes = map(int, run_python(code).split())
    assert feature == 7 and kilobytes * 1024 < 2e9
