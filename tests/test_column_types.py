"""A model records the type of each column, matches equal values, and keeps integers exact."""

import dataclasses
import datetime
import json
import re
import warnings
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import ONE_SHOT, squared
from matplotlib.figure import Figure

import jboost
from jboost.data.schema import Schema

LABELS = [1.0, 5.0, 9.0]
ROWS = np.arange(300) % 3
NAIVE = pd.Series(pd.date_range("2024-03-01", periods=3))
ZONED = NAIVE.dt.tz_localize("UTC")
DURATIONS = pd.Series([1, 2, 3]) * pd.Timedelta("1h")
LARGE = [2**60, 2**60 + 1, 2**60 + 2]


def make_frame(values):
    if isinstance(values, pl.Series):
        return pl.DataFrame({"key": values})
    return pa.table({"key": values}) if isinstance(values, pa.Array) else pd.DataFrame({"key": values})


def make_dataset(values):
    """Repeat three values, with a label for each."""
    return jboost.Dataset(make_frame(values), LABELS).take(ROWS)


def fit_three_groups(values):
    return jboost.train(squared, make_dataset(values), **ONE_SHOT | {"max_depth": 2})


def assert_predicts_labels(model, values):
    np.testing.assert_allclose(model.predict(make_frame(values))[:3], LABELS, atol=1e-5)


COLUMNS_BY_TYPE = {
    "numbers": [pd.Series([1, 2, 3]), pl.Series([1.0, 2, None]), pd.Series([1, 2, 3], dtype="category")],
    "naive timestamps": [NAIVE, NAIVE.dt.date, pl.Series(NAIVE).cast(pl.Date), pa.array(NAIVE), NAIVE.astype("category")],
    "with a time zone": [
        ZONED,
        ZONED.dt.tz_convert("Asia/Tokyo").dt.as_unit("s"),
        ZONED.dt.tz_convert("Asia/Tokyo").astype(object),
        ZONED.astype(pd.ArrowDtype(pa.timestamp("ns", "America/Lima"))),
        pl.Series(ZONED).dt.convert_time_zone("Asia/Tokyo"),
        pa.array(ZONED.dt.tz_convert("Asia/Tokyo")),
        ZONED.astype("category"),
    ],
    "durations": [DURATIONS, DURATIONS.astype(object), pl.Series(DURATIONS), pa.array(DURATIONS)],
    "times of day": [
        pd.Series([datetime.time(hour) for hour in (1, 2, 3)]),
        pl.Series([datetime.time(hour) for hour in (1, 2, 3)]),
    ],
}


@pytest.mark.parametrize("trained_type", COLUMNS_BY_TYPE)
def test_another_type_raises_an_error_that_names_both(trained_type, tmp_path):
    fit_three_groups(COLUMNS_BY_TYPE[trained_type][0]).save(tmp_path / "model.jboost")
    model = jboost.load(tmp_path / "model.jboost")
    for given_type, columns in COLUMNS_BY_TYPE.items():
        for column in columns:
            if given_type != trained_type:
                with pytest.raises(TypeError, match=f"'key'.* holds .*{given_type}.* held .*{trained_type}"):
                    model.predict(make_frame(column))
            elif given_type != "numbers":
                assert_predicts_labels(model, column)
    for missing in ([None], [np.nan], [pd.NaT], pd.Categorical([None], ["a"])):
        assert model.predict(make_frame(missing)) == model.predict([[None]])


def test_numeric_matrices_cannot_stand_for_timestamps():
    model = fit_three_groups(NAIVE)
    seconds = NAIVE.to_numpy("datetime64[s]").astype(float)[:, None]
    for X in (seconds, seconds[:1], seconds.tolist(), scipy.sparse.csr_array(seconds), jax.numpy.asarray(seconds)):
        with pytest.raises(TypeError, match=r"numbers.*held dates or naive timestamps"):
            model.predict(X)
    masked = np.ma.array(NAIVE.to_numpy("datetime64[ns]")[:, None], mask=[0, 0, 1])
    np.testing.assert_allclose(model.predict(masked)[:2], LABELS[:2], atol=1e-5)


def test_types_are_checked_in_eval_sets_streams_and_object_columns():
    with pytest.raises(TypeError, match=r"eval_set.*naive timestamps"):
        jboost.train(squared, make_dataset(ZONED), eval_set=(make_frame(NAIVE), LABELS), **ONE_SHOT)
    with pytest.raises(TypeError, match=r"'key'.*time zone in some rows and .*naive"):
        jboost.Dataset.from_batches([(make_frame(ZONED), LABELS), (make_frame(NAIVE), LABELS)])
    with pytest.raises(TypeError, match=r"'key'.* mixes"):
        make_dataset(pd.Series([NAIVE[0], ZONED[1], ZONED[2]], dtype=object)).cuts()


def test_leading_missing_values_do_not_make_an_object_column_categorical():
    column = pd.Series([None] * 297 + list(NAIVE.dt.date), dtype=object)
    schema = jboost.Dataset(make_frame(column), ROWS).cuts().schema
    assert (schema.levels, schema.types) == ((None,), ("timestamp",))


def test_a_schema_without_types_reads_as_format_version_1_did():
    def remove_types(model, **changes):
        schema = dataclasses.replace(model.blueprint.schema, types=None, **changes)
        return dataclasses.replace(model, blueprint=dataclasses.replace(model.blueprint, schema=schema))

    for column in (NAIVE, NAIVE.dt.as_unit("us").astype("int64")):
        assert_predicts_labels(remove_types(fit_three_groups(ZONED)), column)
    model = remove_types(fit_three_groups(list("abc")), levels=(("b'a'", "b'b'", "b'c'"),))
    assert_predicts_labels(model, [b"a", b"b", b"c"])
    model = remove_types(model, levels=(tuple(map(str, NAIVE)),))
    assert_predicts_labels(model, NAIVE.astype("category"))


LARGE_INTEGER_COLUMNS = {
    "int64": pd.Series(LARGE),
    "uint64": pd.Series(LARGE, dtype="uint64"),
    "nullable": pd.array([*LARGE, None], "Int64"),
    "arrow-backed": pd.array([*LARGE, None], "int64[pyarrow]"),
    "objects": pd.Series([*LARGE, None], dtype=object),
    "decimal objects": pd.Series([*map(Decimal, LARGE), None]),
    "categorical": pd.Categorical(LARGE),
    "decimal categorical": pd.Categorical(list(map(Decimal, LARGE))),
    "polars": pl.Series([*LARGE, None]),
    "polars int128": pl.Series([*LARGE, None], dtype=pl.Int128),
    "polars decimal": pl.Series([*LARGE, None]).cast(pl.Decimal(30, 2)),
    "arrow": pa.array([*LARGE, None]),
    "arrow decimal": pa.array([*LARGE, None], pa.decimal128(30)),
    "arrow dictionary": pa.array([*LARGE, None]).dictionary_encode(null_encoding="encode"),
}


@pytest.mark.parametrize("column", LARGE_INTEGER_COLUMNS.values(), ids=LARGE_INTEGER_COLUMNS)
def test_large_integers_stay_distinct(column):
    assert_predicts_labels(fit_three_groups(pd.Categorical(LARGE)), column)
    assert_predicts_labels(fit_three_groups(column[:3]), column)
    assert jboost.Dataset(np.zeros((3, 1)), LABELS, group=column[:3]).group.tolist() == [0, 1, 2]


def test_large_integers_in_a_matrix_stay_distinct():
    X = np.array(LARGE)[:, None]
    model = jboost.train(squared, (X[ROWS], np.take(LABELS, ROWS)), **ONE_SHOT | {"max_depth": 2})
    np.testing.assert_allclose(model.predict([[value] for value in LARGE]), LABELS, atol=1e-5)
    with pytest.raises(TypeError, match=f"float64 values, which cannot represent the category {LARGE[2]}"):
        model.predict(X.astype(float))


def test_large_integers_that_float64_separates_are_numeric():
    nanoseconds = pd.array([1_700_000_000_000_000_000 + 10**9 * step for step in range(3)], "Int64")
    model = fit_three_groups(nanoseconds)
    assert model.blueprint.schema.levels == (None,)
    assert_predicts_labels(model, pd.array([*(nanoseconds + 1), None], "Int64"))


@pytest.mark.parametrize("first_id", [10**18, 2**63 - 50, 10**30])
@pytest.mark.parametrize("convert", [list, lambda ids: pd.Series(ids, dtype=object), lambda ids: list(map(Decimal, ids))])
def test_large_group_ids_stay_distinct(first_id, convert):
    ids = convert([first_id + row // 3 for row in range(300)])
    X = np.zeros((300, 1))
    data = jboost.Dataset(X, ROWS, group=ids)
    batches = [{"X": X[rows], "y": ROWS[rows], "group": ids[rows]} for rows in (slice(100), slice(100, 200), slice(200, 300))]
    for dataset in (data, data.take(np.arange(300)), jboost.Dataset.from_batches(batches)):
        np.testing.assert_array_equal(dataset.group, np.arange(300) // 3)


TENTHS = np.array([0.1, 0.2, 0.3])
EQUAL_CATEGORIES = {
    "bytes": ([b"a", b"b", "é".encode()], ["a", "b", "é"]),
    "arrow binary": (pa.array([b"a", b"b", b"c"], pa.binary_view()), pl.Series(["a", "b", "c"])),
    "float widths": (pd.Categorical(TENTHS.astype(np.float32)), pd.Categorical(TENTHS)),
    "decimals": (pd.Categorical([Decimal("0.1"), Decimal("0.20"), Decimal(3)]), pd.Categorical([0.1, 0.2, 3])),
    "integers and floats": (pd.Categorical([1, 2, 3]), pd.Categorical([1.0, 2.0, 3.0])),
    "dates and datetimes": (pd.Categorical(NAIVE.dt.date), pd.Categorical(NAIVE.dt.as_unit("ns"))),
    "categorical and plain dates": (pa.array(NAIVE.dt.date).dictionary_encode(), NAIVE),
    "time zones": (pd.Categorical(ZONED), pd.Categorical(ZONED.dt.tz_convert("Asia/Tokyo"))),
    "duration units": (pd.Categorical(DURATIONS.dt.as_unit("s")), DURATIONS.dt.as_unit("ns")),
    "string_view": (pa.array(["a", "b", "c"], pa.string_view()), ["a", "b", "c"]),
    "dictionary of string_view": (
        pa.DictionaryArray.from_arrays(pa.array([0, 1, 2], pa.uint32()), pa.array(["a", "b", "c"], pa.string_view())),
        ["a", "b", "c"],
    ),
    "small int128": (pl.Series([1, 2, 3], dtype=pl.Int128), [1, 2, 3]),
}


@pytest.mark.parametrize("pair", EQUAL_CATEGORIES.values(), ids=EQUAL_CATEGORIES)
def test_equal_values_match(pair):
    for trained, given in (pair, pair[::-1]):
        model = fit_three_groups(trained)
        assert_predicts_labels(model, given)
        schema = model.blueprint.schema
        assert Schema.from_header(json.loads(json.dumps(schema.to_header()))) == schema


def test_a_polars_frame_exported_to_arrow_gives_the_same_predictions():
    frame = pl.DataFrame({"key": ["a", "b", "c", None]})
    model = fit_three_groups(list("abc"))
    table = pa.table(frame)
    for X in (table, table.to_pandas(types_mapper=pd.ArrowDtype), pa.table(frame.cast(pl.Categorical))):
        np.testing.assert_array_equal(model.predict(X), model.predict(frame))


@pytest.mark.parametrize("given", [["1.0", "2.0", "3.0"], ["2024-05-01"] * 3])
def test_a_batch_with_no_known_category_warns_once(given):
    model = fit_three_groups(["1", "2", "3"])
    with pytest.warns(UserWarning, match=f"'key'.*holds '{given[0]}'.*training had '1', '2', '3'") as caught:
        model.predict(make_frame(given))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        single = model.predict(make_frame(given[:1]))
        assert model.predict(make_frame([*given, "1"]))[0] == single


@pytest.mark.parametrize(
    ("column", "expected"),
    [(NAIVE, r"key < 2024-03-0[12] 1[12]:\d\d:\d\d"), (ZONED, r"key < 2024-03-0[12] .* UTC"), (DURATIONS, r"key < [12]:[23]\d:")],
)
def test_temporal_thresholds_are_written_in_their_type(column, expected):
    model = fit_three_groups(column)
    assert re.search(expected, model.to_text())
    axes = jboost.plot.tree(model, ax=Figure().subplots())
    assert any(re.search(expected, text.get_text().replace("\n", " ")) for text in axes.texts)


def test_partial_dependence_checks_the_type_of_the_grid():
    model = fit_three_groups(ZONED)
    result = model.partial_dependence(make_frame(ZONED), "key")
    np.testing.assert_allclose(model.partial_dependence(make_frame(ZONED), "key", grid=result.grid).average, LABELS, atol=1e-5)
    with pytest.raises(TypeError, match="holds numbers"):
        model.partial_dependence(make_frame(ZONED), "key", grid=[1, 2])
    model = fit_three_groups(pd.Categorical(NAIVE))
    for grid in (list(NAIVE.dt.date), model.partial_dependence(make_frame(NAIVE), "key").grid):
        np.testing.assert_allclose(model.partial_dependence(make_frame(NAIVE), "key", grid=grid).average, LABELS, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"types": ["date"]},
        {"types": []},
        {"levels": [3]},
        {"levels": [[[]]]},
        {"feature_names": ["a", "b"]},
        {"absent": 1},
        {"missing": "0"},
    ],
    ids=str,
)
def test_an_invalid_header_is_rejected(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        Schema.from_header(Schema(("a",), (None,)).to_header() | changes)
