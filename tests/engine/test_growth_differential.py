"""On random edits, the shortcuts for growing values give what whole encoding and `deepcopy` give."""

import random
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date
from enum import Enum, IntEnum, StrEnum
from typing import Any

import pytest
from pydantic import BaseModel

from quoral.core.encoding.codec import codec_for
from quoral.core.encoding.equality import parts_of
from quoral.core.encoding.growth import UNREAD, Growth
from quoral.engine.state.kept import KeptMembers
from quoral.engine.state.state import State

SEEDS = range(12)
ROUNDS = 30


class Label(StrEnum):
    SPAM = "spam"


class Level(IntEnum):
    HIGH = 1


class Note(BaseModel):
    text: str
    extra: Any = None


class Scored(Note):
    score: int = 0


class Draft(BaseModel):
    notes: list[Scored]
    days: list[date]


class Final(BaseModel):
    notes: list[Note]
    days: list[Any]


@dataclass
class Shelf:
    notes: list[Note] = field(default_factory=list)


@dataclass
class Archive(Shelf):
    year: int = 2027


class Board(BaseModel):
    words: list[str] = []
    numbers: list[int] = []
    by_name: dict[str, str] = {}
    mixed: list[Note | date | Label | None] = []
    shelf: Shelf = Shelf()


def spelled(value):
    """All that a step can tell about a value, including what `==` overlooks."""
    if isinstance(value, Enum) or (parts := parts_of(value)) is None:
        return repr(value)
    kind = next((cls for cls in (list, dict) if isinstance(value, cls)), value.__class__)
    given = sorted(getattr(value, "model_fields_set", ()))
    return kind, given, [(repr(key), spelled(part)) for key, part in parts.items()]


def anything(rng):
    return rng.choice([1, True, 1.0, "spam", Label.SPAM, Level.HIGH, b"x", bytearray(b"x"), (1,), date(2027, 1, 1)])


def note(rng):
    return rng.choice([Note, Scored])(text="note", **rng.choice([{}, {}, {"extra": anything(rng)}]))


def edit_list(rng, items, make):
    at, draw = rng.randrange(len(items)), rng.random()
    if draw < 0.7:
        items.append(make())
    elif draw < 0.8:
        items[at] = make()
    elif draw < 0.9:
        items.pop(at)
        items.insert(at, make())
    elif isinstance(items[at], Note):
        items[at].extra = anything(rng)


def edit_value(rng, value):
    if rng.random() < 0.15:
        fits_draft = {type(each) for each in [*value.notes, *value.days]} == {Scored, date}
        return (Draft if fits_draft and type(value) is Final else Final)(notes=value.notes, days=value.days)
    is_draft = type(value) is Draft
    edit_list(rng, value.notes, lambda: Scored(text="new", score=rng.randrange(9)) if is_draft else note(rng))
    edit_list(rng, value.days, lambda: date(2027, 2, 1) if is_draft else anything(rng))
    return value


@pytest.mark.parametrize("seed", SEEDS)
def test_a_growing_value_reads_back_as_one_that_is_written_whole(seed):
    codec, shortcuts = codec_for(Draft | Final), 0
    first = Draft(notes=[Scored(text="note", score=at) for at in range(20)], days=[date(2027, 1, 1)] * 20)
    variant, data, spare = codec.encode(first)
    growth, copied = Growth(codec, data), deepcopy(first)
    for number in range(ROUNDS):
        given = growth.decode(data, variant) if spare is UNREAD else spare
        assert spelled(given) == spelled(copied)
        value, copied = (edit_value(random.Random(f"{seed} {number}"), each) for each in (given, deepcopy(copied)))
        variant, data, spare = growth.encode(value)
        shortcuts += spare is UNREAD

        whole_variant, whole, _ = codec.encode(copied)
        assert variant == whole_variant
        assert spelled(codec.decode(bytes(data), variant)) == spelled(codec.decode(whole, variant))
        copied = codec.decode(whole, variant)
        del given, value
    assert shortcuts


def edit_board(rng, board):
    word = rng.choice(["spam", "spam", "ham", Label.SPAM])
    match rng.randrange(7):
        case 0:
            edit_list(rng, board.words, lambda: word)
        case 1:
            edit_list(rng, board.numbers, lambda: rng.choice([1, 1, 2, Level.HIGH]))
        case 2:
            board.by_name[rng.choice(["3", Label.SPAM, f"new {len(board.by_name)}"])] = word
        case 3:
            edit_list(rng, board.mixed, lambda: rng.choice([note(rng), date(2027, 1, 1), Label.SPAM, None]))
        case 4:
            edit_list(rng, board.shelf.notes, lambda: note(rng))
        case 5:
            board.shelf = rng.choice([Shelf, Archive])(board.shelf.notes)
        case 6:
            board.words = [*board.words[:-1], word, "ham"]


def fill(board):
    board.words, board.numbers, board.mixed = ["spam"] * 20, [1] * 20, [None] * 20
    board.by_name = dict.fromkeys(["spam", *map(str, range(64))], "spam")
    board.shelf.notes = [Note(text="note") for _ in range(20)]


class NoneKept(KeptMembers):
    def read(self, tree, size):
        return self._codec.from_tree(tree), []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_long_state_reads_and_changes_as_one_that_is_copied_whole(seed):
    state = State.initial(Board)
    whole = State(state.codec, state._tree, None, NoneKept(state.codec))
    for number in range(ROUNDS):
        draft, whole_draft = state.open(), whole.open()
        assert spelled(deepcopy(draft.value)) == spelled(deepcopy(whole_draft.value))
        for each in draft, whole_draft:
            edit_board(random.Random(f"{seed} {number}"), each.value) if number else fill(each.value)
        patch = draft.changes()
        assert patch == whole_draft.changes()
        if patch is not None:
            state, whole = state.apply(patch), whole.apply(patch)
        del draft, each
