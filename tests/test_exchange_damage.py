"""A damaged file of XGBoost's gets a clear error."""

import json

import numpy as np
import pytest
from test_exchange import TARGETS, boost, frame_data

import jboost

TREE = ("gradient_booster", "model", "trees", 0)
BOOSTER = boost(*frame_data(), rounds=2, max_depth=3)


def edited(booster, place, value):
    document = json.loads(booster.save_raw("json"))
    part = document["learner"]
    for key in place[:-1]:
        part = part[key]
    part[place[-1]] = value
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((*TREE, "left_children", 0), 9999, "child index"),
        ((*TREE, "left_children", 1), 0, "child index"),
        ((*TREE, "left_children", 1), 1.5, "damaged"),
        ((*TREE, "split_indices", 0), 5, "feature index"),
        ((*TREE, "split_indices", 0), 2**32, "feature index"),
        ((*TREE, "split_conditions", -1), 1e39, "not finite"),
        ((*TREE, "sum_hessian"), [1.0], "'sum_hessian' does not fit"),
        ((*TREE, "tree_param", "num_nodes"), "4000000000", "does not fit"),
        ((*TREE, "tree_param", "size_leaf_vector"), "3", "mixes trees"),
        ((*TREE, "categories", 0), -1, "sets of categories"),
        ((*TREE, "categories", 0), 10**9, "more than the 65,535"),
        ((*TREE, "categories_sizes", 0), 10**12, "sets of categories"),
        (("gradient_booster", "model", "tree_info", 0), 7, "different numbers of trees"),
        (("gradient_booster", "model", "trees"), [], "counts of trees"),
        (("gradient_booster",), {}, "it lacks 'name'"),
        (("learner_model_param", "num_feature"), "4000000000", "4000000000 features"),
        (("learner_model_param", "num_feature"), "30000000", "30000000 features"),
        (("learner_model_param", "num_class"), "30000000", "30000000 outputs"),
        (("attributes",), {"scikit_learn": "{}", "best_iteration": "-2"}, "best_iteration"),
        (("learner_model_param", "base_score"), "[1,2]", "damaged"),
        (("feature_names",), ["a"], "damaged"),
        (("objective", "name"), "reg:novel", "'reg:novel' has a link"),
    ],
    ids=str,
)
def test_a_wrong_entry(place, value, message):
    with pytest.raises(ValueError, match=message):
        jboost.from_xgboost(edited(BOOSTER, place, value))


def test_wide_model_loads_if_its_splits_use_the_width():
    booster = boost(rounds=1, max_depth=1)
    document = json.loads(edited(booster, (*TREE, "split_indices", 0), 1_000_000))
    document["learner"]["learner_model_param"]["num_feature"] = "1100000"
    assert jboost.from_xgboost(json.dumps(document).encode()).n_features == 1_100_000


def test_trees_of_very_unequal_sizes_are_rejected_before_padding():
    trees = [
        {"tree_param": {"num_nodes": size, "size_leaf_vector": 1}, "left_children": [-1] * size} for size in [20_000] + [1] * 2000
    ]
    with pytest.raises(ValueError, match="pad every tree"):
        jboost.from_xgboost(edited(BOOSTER, TREE[:-1], trees))


def test_vector_leaves():
    booster = boost(y=TARGETS, multi_strategy="multi_output_tree")
    with pytest.raises(ValueError, match="leaf index"):
        jboost.from_xgboost(edited(booster, (*TREE, "right_children", -1), 999))
    with pytest.raises(ValueError, match="'reg:expectileerror' with several levels"):
        jboost.from_xgboost(edited(booster, ("objective", "name"), "reg:expectileerror"))


@pytest.mark.parametrize("content", [b"", b"\0\0\0", b"{}", b'{"a":' * 100_000, b"{i\1a" + b"[" * 100_000], ids=len)
def test_a_file_of_another_kind(content, tmp_path):
    (path := tmp_path / "model.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.json is damaged, or is not an XGBoost model"):
        jboost.from_xgboost(path)


def test_an_object_of_another_kind():
    with pytest.raises(TypeError, match="got a dict"):
        jboost.from_xgboost({})


@pytest.mark.parametrize("kind", ["json", "ubj"])
def test_cut_and_scrambled_bytes(kind):
    content, rng, messages = BOOSTER.save_raw(kind), np.random.default_rng(0), []
    for size in range(0, len(content), 37):
        with pytest.raises(ValueError, match="is damaged"):
            jboost.from_xgboost(content[:size])
    for place in rng.integers(0, len(content), 500):
        try:
            jboost.from_xgboost(content[:place] + rng.bytes(1) + content[place + 1 :])
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all(message.endswith(".") for message in messages)  # ours, and not NumPy's
