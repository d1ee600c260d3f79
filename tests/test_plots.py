import io
import itertools
import re
from xml.etree import ElementTree

import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import grid_data, squared
from matplotlib import pyplot
from matplotlib.dates import num2date
from matplotlib.figure import Figure

import jboost
from jboost import plot

SETTINGS = {"n_estimators": 6, "learning_rate": 0.5, "max_depth": 6, "min_child_weight": 1}
PRICE, HELD_OUT = r"price in $\oops$", "_held $out$"
LEVELS = [f"$a$ rather long name, number {level}, of a $kind$ of thing" for level in range(12)]
MATRIX, Y = grid_data()
FRAME = pd.DataFrame(
    {
        PRICE: MATRIX[:, 0],
        "day": pd.Timestamp("2024-01-01") + MATRIX[:, 1] * pd.Timedelta("1D"),
        "_kind": np.array([*LEVELS, None])[np.nan_to_num(MATRIX[:, 2], nan=12).astype(int)],
        "wait": MATRIX[:, 3] * pd.Timedelta("1h"),
        "W" * 200: MATRIX[:, 4],
    }
)


@pytest.fixture(scope="module")
def model():
    return jboost.train(squared, (FRAME, Y), eval_set={HELD_OUT: (FRAME, -Y)}, metrics="mae", **SETTINGS)


@pytest.fixture(autouse=True)
def no_windows():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def shown(ax):
    """The pieces of text in the rendered figure."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    return [(text.text or "").strip() for text in ElementTree.fromstring(svg.getvalue()).findall(".//{*}text")]


def lines_of(ax):
    return {line.get_label().strip(): line for line in ax.lines}


@pytest.mark.parametrize(
    ("draw", "text"),
    [
        (plot.learning_curves, HELD_OUT),
        (plot.importance, PRICE),
        (lambda model, ax: plot.tree(model, max_depth=3, ax=ax), PRICE),
        (lambda model, ax: plot.partial_dependence(model, FRAME, PRICE, ax=ax), PRICE),
        (lambda model, ax: plot.loss(squared, 0.0, ax=ax), "curvature"),
    ],
)
def test_a_plot_keeps_to_the_given_axes_and_shows_text_as_it_is(model, draw, text):
    ax = Figure().subplots()
    assert draw(model, ax=ax) is ax
    assert not pyplot.get_fignums()
    assert any(text in piece for piece in shown(ax))


def test_learning_curves_show_the_history(model):
    np.testing.assert_array_equal(
        plot.learning_curves(model).lines[0].get_xydata().T, [range(1, 7), model.history["train"]["loss"]]
    )
    np.testing.assert_array_equal(plot.learning_curves(model, "mae").lines[-1].get_ydata(), model.history[HELD_OUT]["mae"])


@pytest.mark.slow
def test_learning_curves_of_folds_have_bands_and_the_best_round():
    result = jboost.cv(squared, (FRAME, Y), folds=5, **SETTINGS)
    ax, valid = plot.learning_curves(result), result.history["valid"]
    assert lines_of(ax)[f"best round: {result.n_estimators}"].get_xdata()[0] == result.n_estimators
    band = ax.collections[-1].get_paths()[0].vertices
    np.testing.assert_allclose(np.ptp(band[band[:, 0] == 3, 1]), 2 * valid["loss_std"][2], rtol=1e-4)


def test_importance_puts_each_name_at_its_bar_and_the_largest_on_top(model):
    ax, gains = plot.importance(model, "total_gain", max_features=3), model.feature_importance("total_gain")
    top = np.argsort(-gains)[:3]
    assert [bar.get_width() for bar in ax.patches] == gains[top].tolist()
    assert [text for text in shown(ax) if text in FRAME] == FRAME.columns[top].tolist()
    assert ax.yaxis_inverted() and "top 3 of 5" in ax.get_xlabel()
    assert plot.importance(model[:0]).get_xlim() == (0, 1)


@pytest.mark.parametrize("size", [None, (5, 4)])
def test_a_whole_deep_tree_has_a_box_for_each_node_and_none_overlap(model, size):
    ax = plot.tree(model, 1, max_depth=0, ax=size and pyplot.subplots(figsize=size, dpi=400)[1])
    ax.figure.draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts if text.get_bbox_patch()]
    assert len(boxes) == (model.to_table()["tree"] == 1).sum() > 60
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(ax.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_yes_leads_to_the_left_child_and_a_cut_branch_can_be_opened(model):
    table = pd.DataFrame(model[:1].to_table()).set_index("node")
    ax = plot.tree(model, max_depth=1)
    from_top = [text.get_text() for text in sorted(ax.texts, key=lambda text: text.get_position()[1])]
    assert [text[:6] for text in from_top[:2] + from_top[3:]] == ["yes", "node 1", "no", "node 2"] and ax.yaxis_inverted()
    counts = [int(re.search(r"(\d+) leaves", text)[1]) for text in from_top[1::3]]
    assert sum(counts) == table["value"].count()
    leaves = [text for text in shown(plot.tree(model, node=2, max_depth=0)) if text.endswith("%)")]
    assert len(leaves) == counts[1]
    last = table["value"].last_valid_index()
    assert f"{table['value'][last]:+.3g}  ({table['cover'][last] / 1000:.1%})" in shown(plot.tree(model, node=last))


def test_partial_dependence_shows_the_mean_some_rows_and_the_gap(model):
    ax, result = plot.partial_dependence(model, FRAME, PRICE, ice=7), model.partial_dependence(FRAME, PRICE)
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [result.grid[:-1], result.average[:-1]])
    assert ax.lines[1].get_ydata()[0] == result.average[-1] and "when missing" in shown(ax)
    curves = ax.collections[0].get_segments()
    assert len(curves) == 7 and all((result.individual[:, :-1] == curve[:, 1]).all(axis=1).any() for curve in curves)
    assert not plot.partial_dependence(model, FRAME, PRICE, ice=0).collections


def test_categories_dates_and_durations_get_axes_of_their_own(model):
    names = [text for text in shown(plot.partial_dependence(model, FRAME, "_kind")) if text.startswith("$a$")]
    assert len(set(names)) == 12
    days = plot.partial_dependence(model, FRAME, "day").lines[0].get_xdata()
    assert str(num2date(days[-1]).date()) == "2024-01-12"
    ax = plot.partial_dependence(model, FRAME, "wait")
    assert (ax.get_xlabel(), ax.lines[0].get_xdata()[-1]) == ("wait (hours)", 11)


def test_each_number_of_a_prediction_gets_a_curve():
    loss = jboost.objective(squared, link=lambda score: {"_mid": score, "ends": score + jnp.array([-1, 1])})
    model = jboost.train(loss, (FRAME, Y), **SETTINGS)
    ax = plot.partial_dependence(model, FRAME, 0)
    assert {"_mid", "ends 0", "ends 1"} <= set(shown(ax))
    one = plot.partial_dependence(model, FRAME, 0, output="ends 1")
    np.testing.assert_allclose(one.lines[0].get_ydata(), lines_of(ax)["_mid"].get_ydata() + 1, atol=1e-6)


def test_a_loss_is_drawn_around_its_label_with_its_derivatives():
    ax = plot.loss(lambda pred, y, *, scale: jnp.log1p(((pred - y) / scale) ** 2), 1e9, loss_params={"scale": 1.0})
    error = lines_of(ax)["loss"].get_xdata() - 1e9
    expected = {
        "loss": np.log1p(error**2),
        "gradient": 2 * error / (1 + error**2),
        "curvature": (2 - 2 * error**2) / (1 + error**2) ** 2,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(lines_of(ax)[name].get_ydata(), values, atol=1e-9)
    shaded = np.concatenate([path.vertices[:, 0] for path in ax.collections[0].get_paths()]) - 1e9
    np.testing.assert_allclose([np.abs(shaded).min(), np.abs(shaded).max()], [1, 3], atol=0.03)


def test_a_loss_with_a_link_or_with_several_outputs():
    ax = plot.loss("poisson", 20)
    np.testing.assert_allclose(np.mean(ax.get_xlim()), np.log(20))
    assert not ax.collections
    score, gradient = lines_of(plot.loss("softmax", 0, at=[0, 0, 1], output=2))["gradient"].get_data()
    np.testing.assert_allclose(gradient, np.exp(score) / (2 + np.exp(score)))
    assert "not finite" in shown(plot.loss(lambda pred, y: pred - y * jnp.log(pred), 1.0))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda model: plot.learning_curves(model, "auc"), r"has \['loss', 'mae'\]"),
        (lambda model: plot.learning_curves(model[:0]), "no history"),
        (lambda model: plot.importance(model, "weight"), "'count'"),
        (lambda model: plot.tree(model, 6), "has 6 trees"),
        (lambda model: plot.tree(model, node=999), "no node 999"),
        (lambda model: plot.partial_dependence(model, FRAME, 0, output=1), "one of '0'"),
        (lambda model: plot.partial_dependence(model, FRAME, 0, ice=True), "count of rows"),
        (lambda model: plot.loss("cox", 1.0), "scope='batch'"),
        (lambda model: plot.loss(lambda y_true, y_pred: y_true * y_pred, 1.0), "prediction first"),
        (lambda model: plot.loss(squared, 1.0, output=1), "at="),
    ],
)
def test_an_error_names_the_cause_and_leaves_no_figure(model, draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(model)
    assert not pyplot.get_fignums()
