"""What hosts send each other."""

import datetime
import decimal
import json
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from spread import table

import jboost
from jboost.messages import MessageCodec


class Interval(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70 + 1, 0.1, float("nan"), -float("inf"), "größe", b"\0\xff"],
        {"a": (1, [2, ()]), 3: {}},
        (decimal.Decimal("1.10"), datetime.date(2024, 1, 31), datetime.timedelta(-1, 2, 3), datetime.time(1, 2)),
        datetime.datetime(2024, 1, 31, 1, 2, 3, 4, datetime.UTC),
        [np.float32(0.1), np.str_("a"), np.datetime64(1, "ns"), np.dtype("uint8")],
        [
            np.zeros((0, 3)),
            np.arange(6).reshape(2, 3).T,
            np.array(["oak", "é"]),
            np.array([2**70, "a"], object),
            np.zeros(0, bool),
        ],
        {"y": Interval(np.zeros(2), np.ones(2))},
    ],
    ids=repr,
)
def test_round_trip_keeps_values_and_types(value):
    codec = MessageCodec()
    assert repr(codec.decode(codec.encode(value) + bytes(9))) == repr(value)


def test_feature_summary_is_decoded_by_another_process():
    summary = jboost.Dataset(*table(n_rows=200)[:2]).summary()
    decoded = MessageCodec().decode(MessageCodec().encode(summary))
    assert decoded.schema == summary.schema
    np.testing.assert_equal(decoded.cuts(16).edges, summary.cuts(16).edges)


@pytest.mark.parametrize(
    "node",
    [
        ["record", "collections", "Counter", ["dict", []]],
        ["record", "jboost.model.file", "load", ["dict", []]],
        ["pytree", "PyTreeDef(*)", [1]],
        ["array", [0], "|O", 0],
    ],
    ids=repr,
)
def test_decode_rejects_types_outside_the_protocol(node):
    header = json.dumps(node).encode()
    with pytest.raises(ValueError, match=r"unknown type|OBJECT array"):
        MessageCodec().decode(len(header).to_bytes(8, "little") + header)


def test_pickles_and_arbitrary_objects_are_rejected():
    with pytest.raises(ValueError, match=r"Expecting value|decode"):
        MessageCodec().decode(pickle.dumps({"rows": 1}))
    with pytest.raises(TypeError, match="cannot be sent"):
        MessageCodec().encode([object()])
