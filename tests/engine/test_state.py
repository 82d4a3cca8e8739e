import copy
import json
import operator
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator, model_validator

from quoral.core.encoding.codec import CodecError, codec_for
from quoral.core.encoding.stored import plain_value, to_envelope
from quoral.core.errors import StateConflictError
from quoral.core.reducer import Reducer
from quoral.engine.state.state import State
from tests.support.values import Animal, Colour, Dog, Share


class Task(BaseModel):
    title: str
    is_done: bool = False


class Review(BaseModel):
    verdict: str = "open"
    findings: dict[str, str] = {}
    by_number: dict[int, str] = {}
    notes: list[str] = []
    tags: set[str] = set()
    tasks: list[Task] = [Task(title="a"), Task(title="b")]
    best: Task | None = None
    count: Annotated[int, Reducer(operator.add)] = 10


class CheckedReview(Review):
    model_config = ConfigDict(validate_assignment=True)


@dataclass
class PlainReview:
    verdict: str = "open"
    findings: dict[str, str] = field(default_factory=dict)
    by_number: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tags: set[str] = field(default_factory=set)
    tasks: list[Task] = field(default_factory=lambda: [Task(title="a"), Task(title="b")])
    best: Task | None = None
    count: Annotated[int, Reducer(operator.add)] = 10


@dataclass(slots=True)
class SlottedReview(PlainReview):
    pass


@pytest.fixture(params=[Review, CheckedReview, PlainReview, SlottedReview])
def review(request):
    return State.initial(request.param)


def after(state, *steps):
    for step in steps:
        draft = state.open()
        step(draft.value)
        patch = draft.changes()
        state = state if patch is None else state.apply(patch)
    return state


def joined(state, *steps):
    return state.merge([(f"b{at}", after(state.fork(), step)) for at, step in enumerate(steps)])


def read(state):
    return state.open().value


def put(name, value):
    return lambda state: setattr(state, name, value)


def add(name, amount):
    return lambda state: setattr(state, name, operator.iadd(getattr(state, name), amount))


def test_reading_writes_nothing(review):
    draft = after(review, put("tags", {str(n) for n in range(50)})).open()
    copy.copy(draft.value).verdict = "a copy's"
    copy.copy(draft.value.findings)["x"] = "a copy's"
    copy.deepcopy(draft.value).notes.append("a copy's")
    assert draft.changes() is None


def test_a_draft_changes_neither_its_state_nor_another_draft(review):
    first, second = review.open(), review.open()
    first.value.tasks[0].is_done = True
    review.apply(first.changes())
    assert not second.value.tasks[0].is_done
    assert not read(review).tasks[0].is_done


@pytest.mark.parametrize("cls", [Review, PlainReview, SlottedReview, dict])
def test_a_draft_passes_for_the_declared_type(cls):
    value = read(State.initial(cls))
    assert isinstance(value, cls)
    assert value == cls() and cls() == value
    assert repr(value) == repr(cls())
    assert codec_for(cls | None).encode(value)[2] == cls()


def test_dataclass_helpers_work_on_a_draft():
    value = read(State.initial(PlainReview))
    assert asdict(value) == asdict(PlainReview())
    assert replace(value, verdict="x") == PlainReview(verdict="x")


def test_keys_appends_and_items_merge_in_listed_order(review):
    def branch(name, position):
        def step(state):
            state.findings[name] = "ok"
            state.by_number[position] = name
            state.notes.append(name)
            state.tags.update({name, "shared"})
            state.tasks[position].title = name

        return step

    merged = read(joined(after(review, add("notes", ["before"])), branch("z", 1), branch("a", 0)))
    assert list(merged.findings) == ["z", "a"]
    assert merged.by_number == {1: "z", 0: "a"}
    assert merged.notes == ["before", "z", "a"]
    assert merged.tags == {"z", "a", "shared"}
    assert [task.title for task in merged.tasks] == ["a", "z"]


def test_a_branchs_keys_merge_in_the_order_of_its_steps(review):
    def branch(*keys):
        return keys[0], after(review.fork(), *(lambda state, key=key: state.findings.update({key: ""}) for key in keys))

    assert list(read(review.merge([branch("a"), branch("b", "c")])).findings) == ["a", "b", "c"]


def test_adding_to_a_list_is_an_append(review):
    merged = joined(
        review, add("notes", ["a"]), lambda state: setattr(state, "notes", operator.add(state.notes, ["b"]))
    )
    assert read(merged).notes == ["a", "b"]


@pytest.mark.parametrize(
    ("first", "second", "leaf"),
    [
        (put("verdict", "yes"), put("verdict", "no"), "state.verdict"),
        (put("verdict", "yes"), put("verdict", "yes"), "state.verdict"),
        (put("verdict", "open"), put("verdict", "open"), "state.verdict"),
        (put("notes", ["a"]), put("notes", ["b"]), "state.notes"),
        (put("notes", []), add("notes", ["b"]), "state.notes"),
        (put("best", Task(title="a")), put("best", Task(title="b")), "state.best"),
        (put("findings", {"a b": "1"}), lambda state: state.findings.update({"a b": "1"}), "state.findings['a b']"),
        (put("findings", {}), lambda state: state.findings.update(a="1"), "state.findings"),
        (lambda state: state.tasks.pop(), lambda state: setattr(state.tasks[0], "title", "x"), "state.tasks"),
        (*[lambda state: setattr(state.tasks[1], "is_done", False)] * 2, "state.tasks[1].is_done"),
    ],
)
def test_two_writes_to_one_leaf_name_both_branches(review, first, second, leaf):
    with pytest.raises(StateConflictError) as caught:
        joined(review, first, put("count", 1), second)
    assert f"branches 'b0' and 'b2' both wrote {leaf}." in str(caught.value)


def test_a_payload_merges_containers_that_each_branch_creates():
    def branch(name):
        def step(payload):
            payload.setdefault("log", []).append(name)
            payload.setdefault("by", {}).setdefault("names", []).append(name)
            payload["scores"] = {name: 1}

        return step

    merged = read(joined(State.initial(dict), branch("a"), branch("b")))
    assert merged == {"log": ["a", "b"], "by": {"names": ["a", "b"]}, "scores": {"a": 1, "b": 1}}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda payload: payload.update(x=1), lambda payload: payload.update(x=1)),
        (lambda payload: payload.pop("x"), lambda payload: payload.update(x=1)),
        (lambda payload: payload.update(y=[]), lambda payload: payload.update(y={})),
        (lambda payload: payload.update(y=[1]), lambda payload: payload.update(y=[2])),
    ],
)
def test_a_payload_has_conflicts_too(first, second):
    with pytest.raises(StateConflictError):
        joined(after(State.initial(dict), lambda payload: payload.update(x=1)), first, second)


def test_a_branch_may_change_an_item_that_it_appended(review):
    def branch(name):
        append = add("tasks", [Task(title="new")])
        return name, after(review.fork(), append, lambda state: setattr(state.tasks[-1], "title", name))

    assert [task.title for task in read(review.merge([branch("x"), branch("y")])).tasks] == ["a", "b", "x", "y"]


def test_an_inner_join_keeps_its_writes_for_the_outer_one(review):
    inner = joined(review.fork(), put("verdict", "yes"), add("count", 1), add("count", 2), add("notes", ["inner"]))
    merged = read(review.merge([("x", after(review.fork(), add("count", 4), add("notes", ["x"]))), ("y", inner)]))
    assert (merged.verdict, merged.count, merged.notes) == ("yes", 17, ["x", "inner"])
    with pytest.raises(StateConflictError, match="'x' and 'y'"):
        review.merge([("x", after(review.fork(), put("verdict", "yes"))), ("y", inner)])


def test_a_write_before_the_launch_conflicts_with_nothing(review):
    before = after(review.fork(), put("verdict", "first"))
    assert read(joined(before, put("verdict", "second"), add("notes", ["a"]))).verdict == "second"


class Totals(BaseModel):
    calls: int
    cost: float


def add_totals(left, right):
    return Totals(calls=left.calls + right.calls, cost=left.cost + right.cost)


def extend(left, right):
    left.extend(right)
    return left


@pytest.mark.parametrize(
    ("kind", "function", "start", "written", "expected"),
    [
        (int, operator.add, 10, [11, 11, 11], 13),
        (int, operator.add, 0, [1, 2, 3], 6),
        (int, operator.add, 10, [7, 10, 11], 8),
        (int, operator.add, 10, [3], 3),
        (float, operator.add, 0.1, [0.1 + 0.2, 0.1 + 0.7], pytest.approx(1.0)),
        (Decimal, operator.add, Decimal("1.5"), [Decimal("1.6"), Decimal("1.7")], Decimal("1.8")),
        (int, operator.mul, 2, [6, 10], 30),
        (int, max, 10, [12, 15, 3], 15),
        (int, min, 10, [8, 20, 9], 8),
        (int | None, max, None, [2, 5], 5),
        (bool, operator.or_, False, [True, False], True),
        (str, operator.add, "a", ["ab", "ac"], "abc"),
        (str, lambda left, right: right, "a", ["ab", "ac"], "ac"),
        (list[int], extend, [], [[2], [3]], [2, 3]),
        (set[int], operator.or_, {1}, [{1, 2}, {1, 3}], {1, 2, 3}),
        (Counter[str], operator.add, Counter(a=5), [Counter(a=6), Counter(a=6, b=1)], Counter(a=7, b=1)),
        (int, lambda left, right: left + right, 10, [11, 0, 12], 3),
        (int, lambda left, right: max(left, right), 10, [13, 10, 11], 13),
        (float, operator.add, 1e6, [0.001, 1e6 + 1], pytest.approx(1.001)),
        (str, lambda left, right: (left + right)[-3:], "", ["ab", "cd"], "bcd"),
        (dict[str, int], operator.or_, {"a": 0, "b": 0}, [{"a": 1, "b": 0}, {"a": 0, "b": 2}], {"a": 1, "b": 2}),
        (dict[str, int], lambda left, right: right, {"a": 0}, [{"a": 1}, {"b": 2}], {"b": 2}),
        (list[int], lambda left, right: sorted({*left, *right}), [5], [[1, 5], [2, 5]], [1, 2, 5]),
        (timedelta, operator.add, timedelta(1), [timedelta(2), timedelta(3)], timedelta(4)),
        (Totals, add_totals, Totals(calls=0, cost=0), [Totals(calls=1, cost=1.5)] * 2, Totals(calls=2, cost=3)),
    ],
)
def test_a_reducer_counts_the_value_at_the_launch_once(kind, function, start, written, expected):
    class Reduced(BaseModel):
        value: Annotated[kind, Reducer(function, associative=True)] = start

    assert read(joined(State.initial(Reduced), *(put("value", value) for value in written))).value == expected


@pytest.mark.parametrize(
    ("kind", "function", "start", "written"),
    [
        (str, lambda left, right: f"{left}, {right}", "start", ["start, one", "start; two"]),
        (list[int], operator.add, [1], [[1, 2], [3]]),
        (list[int], operator.add, [1], [[3], [1, 2]]),
        (list[int], lambda left, right: (left + right)[-3:], [1, 2, 3], [[2, 3, 4], [2, 3, 5]]),
        (set[int], operator.or_, {1}, [{1, 2}, {3}]),
        (float, lambda left, right: (left + right) / 2, 1, [2, 4]),
        (int, operator.mul, 0, [2, 3]),
        (str, lambda left, right: (left + right)[-6:], "abcdef", ["bcdefX", "bcdefY"]),
        (int, lambda left, right: max(left + right, 0), 5, [15, 0]),
        (int, lambda left, right: max(left + right, 0), 0, [10, 0]),
    ],
)
def test_a_reducer_that_cannot_account_for_a_write_refuses(kind, function, start, written):
    class Reduced(BaseModel):
        value: Annotated[kind, Reducer(function)] = start

    with pytest.raises(
        StateConflictError, match=r"state\.value: (the function cannot lead from|what each branch contributed is not)"
    ):
        joined(State.initial(Reduced), *(put("value", value) for value in written))


def test_a_reducer_of_ones_own_may_say_what_a_branch_contributed():
    listing = Reducer(lambda left, right: f"{left}, {right}", contribution=lambda value, start: value[len(start) + 2 :])

    class Reduced(BaseModel):
        value: Annotated[str, listing] = "start"

    state, first = State.initial(Reduced), put("value", "start, one")
    assert read(joined(state, first, put("value", "start, two"))).value == "start, one, two"
    with pytest.raises(StateConflictError, match="cannot lead from"):
        joined(state, first, put("value", "other"))


def test_the_state_holds_any_storable_value_and_still_merges():
    class Rich(BaseModel):
        payload: dict = {}
        guests: list[Animal] = []
        shares: dict[Colour, Share] = {}
        _log: list[bytes] = PrivateAttr(default_factory=list)

    def branch(day, colour):
        def step(state):
            state.payload[date(2027, 1, day)] = (Decimal(day), float("inf"))
            state.payload.setdefault("$", set()).add(colour)
            state.payload.setdefault("counts", Counter())[day] += 1
            state.guests.append(Dog(name="Rex", tricks=day))
            state.shares[colour] = Share(value=80)
            state._log.append(bytes([255, day]))

        return step

    expected, steps = Rich(), [branch(1, Colour.RED), branch(2, Colour.GREEN)]
    for step in steps:
        step(expected)
    merged = read(joined(State.initial(Rich), *steps))
    assert merged == expected
    assert type(merged.payload["counts"]) is Counter


def test_the_states_validators_refuse_a_write_and_convert_nothing_twice():
    class Guarded(BaseModel):
        share: float = 0
        notes: list[str] = []

        @field_validator("share")
        @classmethod
        def from_percent(cls, value):
            return value / 100

        @model_validator(mode="after")
        def is_short(self):
            if len(self.notes) > 1:
                raise ValueError("too many notes")
            return self

    state = after(State.initial(Guarded), put("share", 0.8), add("notes", ["a"]))
    assert read(state).share == 0.8
    with pytest.raises(CodecError, match="too many notes"):
        after(state, add("notes", ["b"]))
    with pytest.raises(StateConflictError, match="too many notes"):
        joined(State.initial(Guarded), add("notes", ["a"]), add("notes", ["b"]))


def test_patches_of_format_1_merge_with_new_ones(review):
    edits = [
        ["set", ["by_number", "1"], "old"],
        ["set", ["findings", "$"], "old"],
        ["append", ["tags"], ["old"]],
        ["set", ["best"], {"title": "old", "is_done": True}],
        ["set", ["count"], 12],
    ]
    old = review.fork().apply(json.dumps(edits).encode())

    def step(state):
        state.by_number[2] = "new"
        state.tags.add("new")
        state.count += 1

    merged = read(review.merge([("old", old), ("new", after(review.fork(), step))]))
    assert (merged.by_number, merged.tags, merged.count) == ({1: "old", 2: "new"}, {"old", "new"}, 13)
    assert (merged.best, merged.findings) == (Task(title="old", is_done=True), {"$": "old"})
    with pytest.raises(StateConflictError, match="by_number"):
        review.merge([("old", old), ("new", after(review.fork(), lambda state: state.by_number.update({1: "x"})))])
    resumed = review.open(json.dumps(edits).encode())
    step(resumed.value)
    assert read(review.apply(resumed.changes())) == merged


def test_a_reducer_can_cover_the_values_of_a_dict():
    class Counts(BaseModel):
        seen: dict[str, Annotated[int, Reducer(operator.add)]] = {"old": 5}

    def count(state):
        for word in ("old", "new"):
            state.seen[word] = state.seen.get(word, 0) + 1

    assert read(joined(State.initial(Counts), count, count)).seen == {"old": 7, "new": 2}


def test_a_merge_that_breaks_the_type_fails_at_the_join():
    class Short(BaseModel):
        notes: list[str] = Field(default=[], max_length=1)
        ratio: Annotated[int, Reducer(lambda left, right: left // 0)] = 0

    with pytest.raises(StateConflictError, match="notes: List should have at most 1 item"):
        joined(State.initial(Short), add("notes", ["a"]), add("notes", ["b"]))
    with pytest.raises(StateConflictError, match=r"could not combine the writes to state\.ratio"):
        joined(State.initial(Short), put("ratio", 1), put("ratio", 2))


@pytest.mark.parametrize("cls", [Review, PlainReview])
def test_a_value_of_the_wrong_type_is_refused(cls):
    draft = State.initial(cls).open()
    draft.value.notes.append(object())
    with pytest.raises(CodecError):
        draft.changes()


def test_a_resumed_draft_keeps_the_earlier_writes(review):
    draft = review.open()
    draft.value.notes.append("a")
    assert draft.changes() == draft.changes()
    resumed = review.open(draft.changes())
    resumed.value.notes.append("b")
    assert read(review.apply(resumed.changes())).notes == ["a", "b"]


def test_a_patch_holds_only_the_change(review):
    large = after(review, put("notes", ["x"] * 1000), put("findings", dict.fromkeys(map(str, range(1000)), "x")))
    draft = large.open()
    draft.value.notes = [*draft.value.notes, "y"]
    draft.value.findings["7"] = "y"
    assert plain_value(draft.changes()) == [["set", ["findings", "7"], "y"], ["append", ["notes"], ["y"]]]


def test_ten_thousand_branches_merge():
    state = State.initial(Review)

    def branch(number):
        patch = [["set", ["findings", str(number)], "x"], ["append", ["notes"], [str(number)]], ["set", ["count"], 11]]
        return str(number), state.fork().apply(to_envelope(patch))

    merged = read(state.merge([branch(number) for number in range(10_000)]))
    assert merged.notes == list(merged.findings) == [str(number) for number in range(10_000)]
    assert merged.count == 10_010


KEYS = st.sampled_from("abc")
TREES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | st.just("x"),
    lambda trees: st.lists(trees, max_size=3) | st.dictionaries(KEYS, trees, max_size=3),
    max_leaves=6,
)


def mutate(data, container):
    members = list(container.values() if isinstance(container, dict) else container)
    inner = [member for member in members if isinstance(member, dict | list)]
    if inner and data.draw(st.booleans()):
        return mutate(data, inner[data.draw(st.integers(0, len(inner) - 1))])
    value, key = copy.deepcopy(data.draw(TREES)), data.draw(KEYS)
    if isinstance(container, dict):
        moves = [
            lambda: container.update({key: value}),
            lambda: container.pop(key, None),
            lambda: container.setdefault(key, value),
            lambda: container.update({key: container.pop("a", None)}),
        ]
    else:
        moves = [
            lambda: container.append(value),
            lambda: container.insert(0, value),
            lambda: container.__setitem__(slice(0, 1), [value]),
            lambda: container and container.pop(),
            container.reverse,
        ]
    return data.draw(st.sampled_from(moves))()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.dictionaries(KEYS, TREES), st.data())
def test_a_patch_rebuilds_exactly_what_the_step_left(start, data):
    state = after(State.initial(dict), lambda payload: payload.update(start))
    draft = state.open()
    for _ in range(data.draw(st.integers(1, 4))):
        mutate(data, draft.value)
    assert json.dumps(read(state.apply(draft.changes() or b"[]"))) == json.dumps(draft.value)


def test_a_model_that_validates_assignments_still_shows_its_writes():
    class Inner(BaseModel, validate_assignment=True):
        given: int
        other: int = 0

    class Outer(BaseModel, validate_assignment=True):
        inner: Inner = Inner(given=1)
        owner: str = ""

    def change(state):
        state.inner.other = 0
        state.owner = "me"

    state = joined(State.initial(Outer), change)
    assert read(state).inner.model_fields_set == {"given", "other"}
    with pytest.raises(StateConflictError, match=r"state\.owner"):
        joined(state, put("owner", "me"), put("owner", "me"))
