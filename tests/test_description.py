import json
import re
from xml.etree import ElementTree

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import ONE_SHOT, grid_data, squared

import jboost

SETTINGS = {"n_estimators": 3, "learning_rate": 0.5, "max_depth": 4, "min_child_weight": 1}
MATRIX, Y = grid_data()
FRAME = pd.DataFrame(MATRIX.astype(float) / 7, columns=[*"abcde"]).assign(
    c=np.array([*"mnopqrstuvwx", None])[np.nan_to_num(MATRIX[:, 2], nan=12).astype(int)]
)
ROWS = FRAME[:200].to_dict("records")


@pytest.fixture(scope="module")
def model():
    return jboost.train(squared, (FRAME, Y), **SETTINGS)


def follow_table(lines, row):
    line = lines[0]
    while line["feature"] >= 0:
        value = row[line["feature_name"]]
        if pd.isna(value):
            line = lines[line["missing"]]
        elif line["categories"]:
            line = lines[line["left" if value in json.loads(line["categories"]) else "right"]]
        else:
            line = lines[line["right" if value >= line["threshold"] else "left"]]
    return line


@pytest.mark.parametrize("is_pruned", [False, True])
def test_the_table_alone_predicts_as_the_model_does(model, is_pruned):
    model = model.prune(np.nanmedian(model.to_table()["gain"])) if is_pruned else model
    table = pd.DataFrame(model.to_table())
    assert len(table) == model.n_nodes and (table["categories"] != "").any()
    trees = [own.set_index("node", drop=False).to_dict("index") for _, own in table.groupby("tree")]
    ends = [[follow_table(lines, row) for lines in trees] for row in ROWS]
    np.testing.assert_array_equal([[end["node"] for end in own] for own in ends], model.apply(FRAME[:200]))
    sums = model.start[0] + np.sum([[end["value"] for end in own] for own in ends], axis=1)
    np.testing.assert_allclose(sums, model.predict(FRAME[:200]), atol=1e-5)
    for lines in trees:
        assert (lines[0]["depth"], lines[0]["cover"]) == (0, 1000)
        assert all(lines[line["right"]]["depth"] == line["depth"] + 1 for line in lines.values() if line["feature"] >= 0)
    np.testing.assert_allclose(table["gain"].sum(), model.feature_importance("total_gain").sum(), rtol=1e-5)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_every_frame_library_takes_the_table(model, frame):
    assert frame(model.to_table()).shape == (model.n_nodes, 13)
    assert frame(model[:0].to_table()).shape == (0, 13)


def test_the_text_read_as_a_program_finds_each_rows_leaf(model):
    code = model.to_text(-1).split("\n", 1)[1]
    code = re.sub(r"[-+]\S+  # node (\d+).*", r"return \1", code)
    code = re.sub(r"(\w) is not missing", r"not isna(\1)", re.sub(r"(\w) is missing", r"isna(\1)", code))
    names = {"isna": pd.isna}
    exec("def find(a, b, c, d, e):\n" + re.sub(r"if (\w)(.*) or missing", r"if isna(\1) or \1\2", code), names)
    np.testing.assert_array_equal([names["find"](**row) for row in ROWS], model.apply(FRAME[:200])[:, -1])
    assert model.to_text().startswith(f"3 trees with {model.n_nodes} nodes")
    assert model.to_text().endswith(model.to_text(2))


@pytest.mark.parametrize(
    ("low", "high", "rule"),
    [
        (20240131.0, 20240132.0, r"x\[0\] < 20240131\.5\b"),
        (np.float32(0), np.float32(0.1), r"x\[0\] < 0\.05\b"),
        (0.0, 1e300, r"x\[0\] < 5e\+299"),
        (1.0, np.nan, r"x\[0\] is (not )?missing:"),
    ],
)
def test_a_threshold_is_written_in_full(low, high, rule):
    X = np.where(np.arange(5) == 0, np.where(Y > 0, high, low)[:, None], MATRIX)
    assert re.search(rule, jboost.train(squared, (X, 1.0 * (Y > 0)), **ONE_SHOT).to_text(0))


@pytest.mark.parametrize(
    ("strategy", "columns", "title"),
    [("multi_output_tree", {"value_0", "value_1"}, "tree 1"), ("one_output_per_tree", {"output", "value"}, "tree 1, output 1")],
)
@pytest.mark.slow
def test_leaves_say_which_output_they_add_to(strategy, columns, title):
    model = jboost.train(squared, (MATRIX, np.stack([Y, 1000 * Y], axis=1)), multi_strategy=strategy, **SETTINGS)
    table = pd.DataFrame(model.to_table())
    assert {name for name in table if name.startswith(("value", "output"))} == columns
    sizes = table["value"].abs().groupby(table["output"]).max() if "output" in table else table.filter(like="value").abs().max()
    assert sizes.iloc[1] > 100 * sizes.iloc[0]
    assert model.to_text(1).splitlines()[0] == title


def test_the_summary_holds_users_text_as_text():
    name, held_out = '<b>$a$ & "b"</b>', "<i>held out"
    data = FRAME.rename(columns={"a": name}), Y
    model = jboost.train(squared, data, eval_set={held_out: data}, metrics="mae", **SETTINGS)
    page = ElementTree.fromstring(model._repr_html_())
    facts = {"".join(head.itertext()): "".join(cell.itertext()) for head, cell in page.iter("tr")}
    assert name in facts["Share of gain"]
    assert facts[held_out] == "loss {:.5g}, mae {:.5g}".format(*(model.history[held_out][key][-1] for key in ("loss", "mae")))
    assert facts["Size"] == f"3 rounds, 3 trees, {model.n_nodes} nodes, depth 4"
    assert not any(text.count("$") > 1 for text in page.itertext())


def test_an_empty_or_a_batched_model_has_a_summary(model):
    assert "0 rounds" in model[:0]._repr_html_()
    assert "batched" in jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)._repr_html_()


def test_errors_name_the_cause(model):
    with pytest.raises(ValueError, match="has 3 trees"):
        model.to_text(3)
    linear = jboost.train(squared, (MATRIX, Y), booster="gblinear", n_estimators=2)
    assert "linear model" in linear._repr_html_()
    for describe in (linear.to_table, linear.to_text):
        with pytest.raises(ValueError, match="coefficients"):
            describe()
