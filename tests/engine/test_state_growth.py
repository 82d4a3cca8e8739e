"""A step costs what it touches, however long the state's lists and dicts have become."""

import heapq
import sys
import weakref
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, field_validator

from quoral.core.encoding.codec import CodecError
from quoral.core.errors import StateConflictError
from quoral.engine.state import kept as kept_module
from quoral.engine.state.kept import KeptMembers
from quoral.engine.state.state import State
from tests.engine.test_state import after, joined, put, read


class Message(BaseModel):
    text: str
    extra: Any = 1
    tags: list[str] = []


@dataclass
class Inner:
    messages: list[Message] = field(default_factory=list)


class Chat(BaseModel):
    numbers: list[int] = []
    messages: list[Message] = []
    by_name: dict[str, Message] = {}
    counts: dict[str, int] = {}
    inner: Inner = Inner()
    turn: int = 0


class CheckedChat(Chat):
    model_config = ConfigDict(validate_assignment=True)


def grow(chat, times=1):
    for _ in range(times):
        chat.turn += 1
        chat.numbers.append(chat.turn)
        chat.counts[str(chat.turn)] = 1
        chat.messages.append(Message(text="hi"))
        chat.by_name[f"${chat.turn}"] = Message(text="hi", tags=["a"])
        chat.inner.messages.append(Message(text="hi"))


def long_state(size=70, cls=Chat):
    return after(State.initial(cls), lambda chat: grow(chat, size), grow)


def calls_of(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def count(chat):
    chat.counts["5"] += 1


def rebuild(chat):
    chat.messages = [*chat.messages, Message(text="new")]
    chat.by_name = {**chat.by_name, str(len(chat.by_name)): Message(text="new")}


@pytest.mark.parametrize("step", [grow, rebuild, count, lambda chat: chat.messages[-1].text])
def test_a_step_that_adds_or_reads_does_the_same_work_on_ten_times_the_state(step):
    small, large = after(long_state(70), step), after(long_state(700), step)

    assert calls_of(lambda: after(large, step)) < 1.1 * calls_of(lambda: after(small, step))


def test_only_the_added_texts_and_numbers_are_checked_for_the_next_step(monkeypatch):
    state, sizes, is_own_value = long_state(700), [], kept_module._is_own_value
    monkeypatch.setattr(kept_module, "_is_own_value", lambda tree: sizes.append(len(tree)) or is_own_value(tree))

    assert read(after(state, grow, count, grow)).numbers == list(range(1, 704))
    assert set(sizes) == {1}


STEPS = [
    grow,
    grow,
    count,
    lambda chat: chat.counts.update({"7": chat.counts["7"], "$new": 1}),
    lambda chat: chat.counts.update({"7": chat.counts.pop("7")}),
    lambda chat: setattr(chat, "counts", chat.counts | {"7": 1, "new": 2}),
    lambda chat: None,
    lambda chat: setattr(chat.messages[1], "extra", True),
    lambda chat: setattr(chat.messages[1], "text", chat.messages[1].text),
    lambda chat: chat.messages[2].tags.append("b"),
    lambda chat: vars(chat.inner.messages[2]).update(text="behind its back"),
    lambda chat: chat.messages.pop(0),
    lambda chat: chat.messages.append(chat.messages[0]),
    lambda chat: chat.messages.reverse(),
    lambda chat: chat.numbers.__setitem__(3, chat.numbers[3]),
    lambda chat: heapq.heappush(chat.numbers, 0),
    lambda chat: chat.by_name.update({"$1": chat.by_name.pop("$1")}),
    lambda chat: chat.by_name["$2"].tags.clear(),
    lambda chat: setattr(chat, "numbers", [*chat.numbers, 5]),
    lambda chat: setattr(chat, "numbers", list(chat.numbers)),
    lambda chat: setattr(chat, "by_name", chat.by_name | {"other": Message(text="")}),
    lambda chat: setattr(chat, "inner", Inner(chat.inner.messages)),
]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from([Chat, CheckedChat]), st.lists(st.sampled_from(STEPS), min_size=3, max_size=6))
def test_each_patch_is_the_one_that_a_whole_copy_gives(cls, steps):
    state = long_state(64, cls).fork()
    for step in steps:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(KeptMembers, "read", lambda _, tree, size, codec=state.codec: (codec.from_tree(tree), []))
            whole = state.open()
        draft = state.open()
        step(draft.value)
        step(whole.value)
        changes = draft.changes()
        assert changes == whole.changes()
        state = state if changes is None else state.apply(changes)
        del draft


def test_what_a_step_keeps_or_leaves_unfinished_reaches_no_other_step():
    state = long_state()
    kept, tags = read(state).messages[0], read(state).inner.messages[0].tags
    read(state).by_name["$1"].text = "from a step that failed"

    later = state.open()
    kept.text = "late"
    tags.append("late")

    assert later.changes() is None
    assert later.value.by_name["$1"].text == "hi"


def test_branches_append_to_a_long_list_and_conflict_on_its_items():
    state = long_state()
    merged = joined(state, *[lambda chat, at=at: chat.messages.append(Message(text=str(at))) for at in range(2)])
    assert [message.text for message in read(merged).messages[-3:]] == ["hi", "0", "1"]

    with pytest.raises(StateConflictError, match=r"messages\[3\].text"):
        joined(state, *[lambda chat: setattr(chat.messages[3], "text", "hi")] * 2)


class Limited(BaseModel):
    short: list[int] = Field(default=[], max_length=300)
    numbers: list[int] = []
    total: int = 0

    @field_validator("total")
    @classmethod
    def is_the_count(cls, total, info):
        assert total == len(info.data["numbers"])
        return total


def test_limits_and_validators_see_the_whole_list():
    state = after(State.initial(Limited), put("short", [1] * 300), put("numbers", [1] * 300), put("total", 300))

    with pytest.raises(CodecError, match="at most 300"):
        after(state, lambda value: value.short.append(1))
    with pytest.raises(CodecError, match=r"numbers\.300"):
        after(state, lambda value: value.numbers.append("text"))


class Level(IntEnum):
    FIVE = 5


class Name(StrEnum):
    FIVE = "5"


def swap_in_enum(chat):
    chat.numbers.insert(4, Level(chat.numbers.pop(4)))


@pytest.mark.parametrize(
    ("step", "member"),
    [
        (lambda chat: chat.numbers.append(Level.FIVE), lambda chat: chat.numbers[-1]),
        (lambda chat: chat.counts.update(new=Level.FIVE), lambda chat: chat.counts["new"]),
        (lambda chat: chat.counts.update({"7": Level.FIVE}), lambda chat: chat.counts["7"]),
        (swap_in_enum, lambda chat: chat.numbers[4]),
    ],
)
def test_an_enum_in_a_long_member_reaches_the_next_step_as_itself(step, member):
    assert member(read(after(long_state(), step))) is Level.FIVE


def test_an_enum_as_a_key_overwrites_the_entry_that_it_equals():
    state = after(long_state(), lambda chat: chat.counts.update({Name.FIVE: 9}))

    assert [(type(key), count) for key, count in read(state).counts.items() if key == "5"] == [(str, 9)]


def test_a_weak_reference_into_the_state_reaches_no_other_step():
    state = long_state()
    reference = weakref.ref(read(state).messages[0])

    assert read(state).messages[0] is not reference()
