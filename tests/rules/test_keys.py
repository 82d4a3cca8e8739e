from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

from quoral.core.codec import CodecError
from quoral.core.joins import JoinVote
from quoral.rules.keys import tally_by_key, vote_key


class Labels(BaseModel):
    names: set[int]


@dataclass
class Point:
    x: float


def text(answer):
    return vote_key(JoinVote(), answer)[1]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 1.0),
        (Decimal("1.50"), Decimal("1.5")),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Labels(names=[0, 8]), Labels(names=[8, 0])),
        (Point(2), Point(2.0)),
    ],
)
def test_equal_keys_are_one_key(one, other):
    assert text(one) == text(other)


def test_different_keys_stay_apart_and_only_none_abstains():
    keys = [0, "0", "", False, (), 0.5, (1, 2), (2, 1), "null", b"\xff"]
    assert len({text(key) for key in keys} - {None}) == len(keys)
    assert vote_key(JoinVote(key=lambda answer: None), "anything") == (None, None)
    assert vote_key(JoinVote(key=len), None) == (None, None)


@pytest.mark.parametrize("key", [object(), float("nan")])
def test_a_key_without_a_json_form_is_refused(key):
    with pytest.raises(CodecError, match="key="):
        text(key)


def test_keys_that_python_calls_equal_keep_their_own_weights():
    assert tally_by_key([("1", 2), ("true", 1)], {"1": 1, "true": True}) == {1: 2, "true": 1}
