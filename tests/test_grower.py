"""The grower against a naive one in NumPy."""

import heapq
import itertools

import jax
import numpy as np
import pytest
from helpers import ONE_SHOT, assert_same_trees, grid_data, squared
from hypothesis import given
from hypothesis import strategies as st

import jboost
from jboost.tree import grower


def naive_predictions(
    X, y, w, *, max_depth, max_leaves, grow_policy, reg_lambda, reg_alpha, gamma, min_child_weight, max_delta_step
):
    def weight_and_score(rows):
        G, H = -(w * y)[rows].sum(), w[rows].sum()
        weight = -np.sign(G) * max(abs(G) - reg_alpha, 0) / (H + reg_lambda)
        weight = np.clip(weight, -max_delta_step, max_delta_step) if max_delta_step else weight
        return weight, -(2 * G * weight + (H + reg_lambda) * weight**2 + 2 * reg_alpha * abs(weight))

    def best_split(rows):
        best = (1e-9, None)
        for column, missing_left in itertools.product(X[rows].T, (False, True)):
            for threshold in [*np.unique(column[column == column]), np.inf]:
                goes_left = np.where(np.isnan(column), missing_left, column < threshold)
                sides = rows[goes_left], rows[~goes_left]
                if all(len(side) and w[side].sum() >= min_child_weight for side in sides):
                    gain = sum(weight_and_score(side)[1] for side in sides) - weight_and_score(rows)[1]
                    best = (gain, sides) if gain > best[0] and gain >= gamma else best
        return best

    predictions, waiting, numbers = np.zeros(len(y)), [], itertools.count()

    def add_leaf(rows, depth):
        predictions[rows] = weight_and_score(rows)[0]
        gain, sides = best_split(rows)
        if sides and depth < (max_depth or np.inf):
            heapq.heappush(waiting, (-gain if grow_policy == "lossguide" else depth, next(numbers), depth, sides))

    add_leaf(np.arange(len(y)), 0)
    for _ in range((max_leaves or len(y)) - 1):
        if waiting:
            *_, depth, sides = heapq.heappop(waiting)
            for side in sides:
                add_leaf(side, depth + 1)
    return predictions


@given(
    seed=st.integers(0, 10**6),
    n_rows=st.integers(150, 256),
    shape=st.sampled_from([(1, 0), (3, 0), (6, 0), (0, 0), (0, 7), (3, 6), (6, 20)]),
    grow_policy=st.sampled_from(["depthwise", "lossguide"]),
    reg_lambda=st.sampled_from([0, 1, 20]),
    reg_alpha=st.sampled_from([0, 0.5]),
    gamma=st.sampled_from([0, 0.7]),
    min_child_weight=st.sampled_from([0, 3, 15]),
    max_delta_step=st.sampled_from([0, 0, 2.5]),
)
def test_trees_are_those_of_a_naive_grower(seed, n_rows, shape, **settings):
    X, y = grid_data(seed, n_rows)
    w = np.random.default_rng(seed).uniform(0.5, 2, n_rows).astype(np.float32)
    settings |= {"max_depth": shape[0], "max_leaves": shape[1]}
    model = jboost.train(
        squared, jboost.Dataset(X, y, sample_weight=w), n_estimators=1, learning_rate=1, base_score=0, **settings
    )
    np.testing.assert_allclose(model.predict(X), naive_predictions(X, y.astype(float), w.astype(float), **settings), atol=1e-4)


@pytest.mark.parametrize("settings", [{"max_depth": 6}, {"max_depth": 0, "max_leaves": 40, "grow_policy": "lossguide"}])
def test_the_size_of_the_pool_changes_no_tree(settings, monkeypatch):
    data = grid_data()
    expected = jboost.train(squared, data, n_estimators=3, **settings)
    monkeypatch.setattr(grower, "POOL_BYTES", 1)
    # Another limit on categories changes nothing here, but is compiled anew.
    assert_same_trees(jboost.train(squared, data, n_estimators=3, max_cat_threshold=63, **settings), expected)


def test_xla_never_copies_the_pool():
    data = jboost.Dataset(*grid_data())
    first = jboost.init(squared, data)
    text = jax.jit(jboost.step).lower(first, data).compile().as_text()
    _, n_slots = grower._batch_and_pool_size(first.plan.growth, data.binned().store, 2)
    made = [line for line in text.splitlines() if f"= u32[{n_slots},{data.binned().store.layout.n_cells},2,2]" in line]
    assert made and not [line for line in made if " copy(" in line]


def test_a_categorical_split_is_the_best_of_all_partitions():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 9, 1000)  # the last one is missing
    y, X = rng.normal(size=9)[codes] + rng.normal(size=1000), np.array([*"abcdefgh", None])[codes, None]
    sides = [(members >> codes) & 1 for members in range(1, 256)]
    best = min(((np.bincount(side, y) / np.bincount(side))[side] for side in sides), key=lambda fitted: squared(fitted, y).sum())
    np.testing.assert_allclose(jboost.train(squared, (X, y), **ONE_SHOT).predict(X), best, atol=1e-5)
