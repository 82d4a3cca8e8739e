"""A growing value is written a part at a time, and nobody can tell."""

import random
import weakref
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, field_validator
from typing_extensions import TypedDict

from quoral.core.encoding.codec import CodecError, codec_for
from quoral.core.encoding.growth import UNREAD, Growth
from quoral.core.encoding.ropes import Rope


class Message(BaseModel):
    text: str
    extra: Any = None
    tags: list[str] = []


class Checked(Message):
    @field_validator("text")
    @classmethod
    def shout(cls, text: str) -> str:
        return f"{text}!"


class Chat(BaseModel):
    first: Message = Message(text="first")
    messages: list[Message]
    notes: str = ""
    by_name: dict[str, Message] | None = None
    last: Message


@dataclass
class Log:
    rows: list[dict[str, Any]]
    count: int


class Graph(TypedDict):
    messages: list[Checked]


def text(number):
    return f'{number} "é"\n\0' * 30


def message(number, cls=Message):
    return cls(text=text(number), **({"tags": ["a"]} if number % 3 else {"extra": 1, "tags": []} if number % 2 else {}))


def grow_chat(chat, number):
    by_name = {**(chat.by_name or {}), **{f"{number}.{at}": message(number + at) for at in range(3)}}
    messages, notes = [*chat.messages, message(number)], chat.notes + text(number) * 3
    return Chat(messages=messages, notes=notes, by_name=by_name, last=message(number))


SHAPES = {
    "texts": (list[str], [], lambda old, number: [*old, text(number)]),
    "models": (list[Message], [], lambda old, number: [*old, message(number)]),
    "optional": (list[Message] | None, [], lambda old, number: [*old, message(number)]),
    "validated": (list[Checked], [], lambda old, number: [*old, message(number, Checked)]),
    "text": (str, "", lambda old, number: old + text(number) * 3),
    "dict": (dict[str, int], {}, lambda old, number: old | {f"${number}{text(at)}": at for at in range(3)}),
    "any": (dict[str, Any], {"é": []}, lambda old, number: {"n": number, "é": [*old["é"], {"text": text(number)}]}),
    "wrapped": (Chat, Chat(messages=[], last=message(0)), grow_chat),
    "dataclass": (Log, Log([], 0), lambda old, number: Log([*old.rows, {"text": text(number)}], number)),
    "typed dict": (Graph, {"messages": []}, lambda old, n: {"messages": [*old["messages"], message(n, Checked)]}),
}


class Line:
    """Passes a value from step to step as the engine does, and holds each round to the codec's own result."""

    def __init__(self, shape, rounds=0):
        annotation, value, self.grow = SHAPES[shape] if isinstance(shape, str) else shape
        self.codec = codec_for(annotation)
        self.variant, self.data, _ = self.codec.encode(value)
        self.growth, self.spare = Growth(self.codec, self.data), UNREAD
        for number in range(rounds):
            self.give(self.grow(self.take(), number))

    def take(self):
        spare, self.spare = self.spare, UNREAD
        value = self.growth.decode(self.data, self.variant) if spare is UNREAD else spare
        assert self.codec.encode(value)[1] == bytes(self.data)
        return value

    def give(self, value):
        self.variant, self.data, self.spare = self.growth.encode(value)
        assert (self.variant, bytes(self.data)) == self.codec.encode(value)[:2]


@pytest.mark.parametrize("shape", SHAPES)
def test_only_what_is_new_is_written_and_the_bytes_are_the_codecs(shape):
    line = Line(shape, 40)

    assert isinstance(line.data, Rope)
    assert sum(len(piece) for piece in line.data.pieces if isinstance(piece, bytes)) < len(line.data) / 10


CHANGES = [
    lambda items, at: setattr(items[at], "text", "changed"),
    lambda items, at: setattr(items[at], "extra", True),
    lambda items, at: setattr(items[at], "extra", None),
    lambda items, at: items[at].tags.append("more"),
    lambda items, at: items.pop(at),
    lambda items, at: items.reverse(),
    lambda items, at: items.append(items[at]),
    lambda items, at: items.append(Message(text="", extra=datetime(2027, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")))),
    *[lambda items, at: items.append(message(at))] * 8,
]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 7)), max_size=12))
def test_any_change_to_earlier_items_is_written(changes):
    line = Line("models", 20)
    for change, at in changes:
        items = line.take()
        change(items, at)
        line.give(items)
        del items


@pytest.mark.parametrize("part", [lambda items: items[3], lambda items: items[3].tags])
def test_what_a_step_keeps_is_never_given_to_another(part):
    line = Line("models", 25)
    kept = part(line.take())

    assert part(line.take()) is not kept


def test_a_change_by_a_reader_reaches_nobody():
    line = Line("wrapped", 30)
    line.take().messages[2].tags.append("mine")

    assert "mine" not in line.take().messages[2].tags


def test_a_limit_on_the_whole_list_still_holds():
    with pytest.raises(CodecError, match="at most 30"):
        Line((Annotated[list[str], Field(max_length=30)], [], SHAPES["texts"][2]), 31)


def test_a_wrong_new_item_is_reported_at_its_own_position():
    line = Line("texts", 30)

    with pytest.raises(CodecError, match="30: Input should be a valid string"):
        line.growth.encode([*line.take(), 5])


def test_a_rope_gives_its_bytes_after_any_edits_and_at_any_depth():
    rng = random.Random(1)
    rope = expected = rng.randbytes(3000)
    for number in range(3000):
        at, new = rng.choice([len(expected), rng.randrange(len(expected))]), rng.randbytes(rng.choice([1, 300]))
        resume = min(at + rng.choice([0, 1, 200]), len(expected))
        rope = Rope(rope, [(0, at), new, (resume, len(expected) - resume)])
        expected = expected[:at] + new + expected[resume:]
        if number % 1500 == 1499:
            assert bytes(rope) == expected


class Dated(BaseModel):
    items: list[date]


class Untyped(BaseModel):
    items: list[Any]


def test_another_variant_does_not_inherit_the_json_of_the_last():
    line = Line((Dated | Untyped, Dated(items=[]), lambda old, n: Dated(items=[*old.items, date(2027, 1, 1 + n)])), 25)
    line.give(Untyped(items=line.take().items))

    assert line.take().items[0] == date(2027, 1, 1)


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    text: str = ""


class Done(Open):
    pass


@dataclass
class Row:
    number: int


UNSEEN_BY_EQUALITY = {
    "buffer": (Any, lambda: b"x", lambda items: items.__setitem__(0, bytearray(items[0]))),
    "nested buffer": (Any, lambda: [b"x"], lambda items: items.__setitem__(0, [bytearray(b"x")])),
    "class": (Open, Open, lambda items: setattr(items[0], "__class__", Done)),
    "extra": (Open, lambda: Open(a=1), lambda items: setattr(items[0], "__pydantic_extra__", {"a": 2})),
    "given fields": (Open, Open, lambda items: object.__setattr__(items[0], "__pydantic_fields_set__", {"text"})),
}


@pytest.mark.parametrize("case", UNSEEN_BY_EQUALITY)
def test_a_change_that_keeps_an_items_members_is_written(case):
    kind, make, change = UNSEEN_BY_EQUALITY[case]
    line = Line((list[kind], [], lambda old, _: [*old, make()]), 25)
    items, before = line.take(), bytes(line.data)
    change(items)
    line.give(items)

    assert bytes(line.data) != before


def test_an_attribute_put_on_a_container_reaches_no_other_step():
    line = Line((list[Any], [], lambda old, _: [*old, Counter("ab")]), 25)
    line.take()[0].note = "mine"

    assert not hasattr(line.take()[0], "note")


def test_an_attribute_that_a_reader_renames_reaches_no_other_step():
    line = Line((list[Row], [], lambda old, number: [*old, Row(number)]), 25)
    attributes = vars(line.take()[0])
    attributes["renamed"] = attributes.pop("number")
    del attributes

    assert vars(line.take()[0]) == {"number": 0}


def test_a_weak_reference_reaches_no_other_step():
    line = Line("models", 25)
    reference = weakref.ref(line.take()[3])

    assert line.take()[3] is not reference()
