import json
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel

from quoral.core.encoding.codec import CodecError
from quoral.core.joins import JoinVote
from quoral.rules.keys import recorded_key, recorded_tally, tally_by_key, vote_key
from quoral.rules.make import make_rule
from quoral.rules.shortfall import explain_shortfall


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


def test_different_keys_stay_apart_and_none_abstains():
    keys = [0, "0", ("",), False, (), 0.5, (1, 2), (2, 1), "null", b"\xff"]
    assert len({text(key) for key in keys} - {None}) == len(keys)
    assert vote_key(JoinVote(key=lambda answer: None), "anything") == (None, None)
    assert vote_key(JoinVote(key=len), None) == (None, None)


@pytest.mark.parametrize("key", [object(), float("nan")])
def test_a_key_without_a_json_form_is_refused(key):
    with pytest.raises(CodecError, match="key="):
        text(key)


def test_keys_that_python_calls_equal_keep_their_own_weights():
    assert tally_by_key([("1", 2), ("true", 1)], {"1": 1, "true": True}) == {1: 2, "true": 1}


@pytest.mark.parametrize(
    ("one", "other"),
    [("A", "\n\nA \n"), ("caf\u00e9", "cafe\u0301"), (["A", {"é": "B"}], [" A", {"e\u0301": "B\u00a0"}])],
)
def test_outer_whitespace_and_unicode_form_do_not_split_a_vote(one, other):
    assert text(one) == text(other) == recorded_key(json.dumps(other))


def test_case_inner_whitespace_and_superscripts_are_part_of_what_was_said():
    assert len({text(key) for key in ["a b", "A b", "a  b", "x2", "x²"]}) == 5


def test_a_key_is_given_as_it_is_compared():
    assert [vote_key(JoinVote(), key)[0] for key in ("A\n", (" A", 1))] == ["A", ("A", 1)]


def test_a_tally_recorded_with_several_spellings_is_merged_behind_its_winner():
    assert recorded_tally([('"A\\n"', 2), ('"B"', 1), ('"A"', 1)]) == (('"A"', 3), ('"B"', 1))


@pytest.mark.parametrize(("keys", "is_advised"), [("abc", True), ("aab", False), (["a", None, None], False)])
def test_a_vote_in_which_no_two_answers_are_equal_suggests_a_key(keys, is_advised):
    join = JoinVote(agree=3, launch="all")
    rule = make_rule(join, [""] * 4)
    for index, key in enumerate([*keys, None]):
        if rule.decision is None:
            rule.started(index)
            rule.accepted(index, key)

    assert ("no two answers are equal, so pass key=" in explain_shortfall(join, rule.decision, 4)) == is_advised
