"""Ordinary values read back equal, and no code of the user's runs when they do."""

import json
import math
import re
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Flag, StrEnum
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    ImportString,
    Json,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from quoral import File
from quoral.analysis.storable import why_unstorable
from quoral.core.encoding.codec import Codec, CodecError, codec_for
from quoral.core.encoding.equality import is_same
from quoral.core.encoding.stored import plain_json, plain_value
from tests.support.values import Animal, Colour, Dog, Share, typed_values

T = TypeVar("T")
Percent = Annotated[float, AfterValidator(lambda value: value / 100)]


class Cached(BaseModel):
    name: str
    hidden: int = Field(0, exclude=True)
    _seen: list[date] = PrivateAttr(default_factory=list)


class Halved(BaseModel):
    value: float = Field(ge=1)

    @model_validator(mode="after")
    def halve(self):
        self.value /= 2
        return self


@dataclass
class Doubled:
    value: int
    total: int = field(init=False)

    def __post_init__(self):
        self.value *= 2
        self.total = self.extra = self.value + 1


class Frozen(BaseModel, frozen=True):
    share: Percent


class Access(Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    when: Any


class Box(BaseModel, Generic[T]):
    item: T


class Open(BaseModel, extra="allow", ser_json_inf_nan="constants"):
    score: float = 0


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents

    __hash__ = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Tree(BaseModel):
    kind: Literal["tree"] = "tree"
    share: Percent = 0
    below: list[Annotated["Tree | Cat", Field(discriminator="kind")]] = []


class Everything(BaseModel):
    """Each standard type beside a validator that converts, which rules out the type's own JSON."""

    share: Percent = Field(ge=0)
    price: Annotated[
        Money,
        PlainValidator(lambda value: value if isinstance(value, Money) else Money(value)),
        PlainSerializer(lambda money: money.cents),
    ]
    path: Path = Path("a/b")
    url: HttpUrl = Field(default_factory=lambda: HttpUrl("https://example.com/a"))
    file: File = File(b"\xff", "image/png")
    encoded: Base64Bytes
    inner: Json[list[int]]
    queue: deque[int]
    counts: Counter[str]
    groups: defaultdict[str, list[int]]
    ordered: OrderedDict[int, str]
    row: Sequence[int]
    point: Point
    pattern: re.Pattern[str]
    colour: Colour
    total: Decimal = 0
    note: str = None


def touched():
    value = Cached(name="a", hidden=3)
    value._seen.append(date(2027, 1, 1))
    return value


def everything():
    collections = {"queue": [1], "counts": {"a": 1}, "groups": {"a": [1]}, "ordered": {2: "b"}, "row": (1, 2)}
    texts = {"encoded": b"/w==", "inner": "[1]", "pattern": "a+", "colour": "red"}
    return Everything(share=80, price=5, point=(1, b"\xff"), **collections, **texts)


def read_back(annotation, value):
    """By a codec that has never seen the value, as after a restart."""
    variant, data, copy = codec_for(annotation).encode(value)
    json.loads(plain_json(data), parse_constant=pytest.fail)
    json.loads(codec_for(annotation).dump(copy), parse_constant=pytest.fail)
    again = Codec(annotation).decode(data, variant)
    assert is_same(again, copy)
    return again


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (float, math.nan),
        (float | None, -math.inf),
        (list[float] | None, [math.nan]),
        (Animal, Dog(name="Rex", tricks=3)),
        (Animal | str, Dog(name="Rex", tricks=3)),
        (list[Animal], [Animal(name="a"), Dog(name="b", tricks=1)]),
        (Cached, touched()),
        (Halved, Halved(value=1)),
        (list[Halved] | Halved | None, [Halved(value=4)]),
        (dict[str, Share], {"a": Share(value=80)}),
        (Doubled, Doubled(2)),
        (frozenset[Frozen], frozenset({Frozen(share=80)})),
        (Tree, Tree(share=5, below=[Tree(share=7), Cat()])),
        (Everything, everything()),
        (Open, Open(score=math.inf, **{"$": (1,), "when": date.min})),
        (RootModel[list[Percent]], RootModel[list[Percent]]([50])),
        (Box[Any], Box[Any](item={(1, "a"): {Decimal("1.10")}})),
        (dict, {1: "a", "1": "b", None: 0, Colour.RED: Access.READ | Access.WRITE, date.max: Point(1, b"")}),
        (dict, {"box": Box[int](item=1), "doubled": Doubled(1), "file": File(b"\xff", "a/b"), "all": everything()}),
        (Any, (ip_network("10.0.0.0/8"), Path("a"), 1j, bytearray(b"\xff"), re.compile("a", re.I), 10**40)),
        (Any, datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))),
    ],
)
def test_an_ordinary_value_reads_back_equal(annotation, value):
    before = repr(value)
    copy = read_back(annotation, value)
    assert is_same(copy, value)
    assert repr(copy) == repr(value) == before or annotation is Everything or annotation is dict
    assert getattr(copy, "extra", None) == getattr(value, "extra", None)


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(typed_values())
def test_a_generated_value_of_a_generated_type_reads_back_equal(typed):
    assert is_same(read_back(*typed), typed[1])


@pytest.mark.parametrize("annotation", [Percent, Percent | None, Percent | str])
def test_a_validator_outside_a_model_runs_once(annotation):
    codec = codec_for(annotation)
    assert read_back(annotation, 80) == 0.8
    assert read_back(annotation, codec.validated(codec.parse("80"))) == 0.8


def test_a_typed_dict_is_converted_once():
    class Row(TypedDict):
        share: Percent

    assert read_back(list[Row], [{"share": 80}]) == [{"share": 0.8}]
    assert read_back(Share | None, {"value": 80}).value == 0.8


def test_an_instance_with_a_field_of_the_wrong_type_is_refused():
    with pytest.raises(CodecError, match="name: Input should be a valid string"):
        codec_for(Cached).encode(Cached.model_construct(name=1))
    with pytest.raises(CodecError, match="name: Input should be a valid string"):
        codec_for(Animal).encode(Animal.model_construct(name=1))


@pytest.mark.parametrize("value", [date(2027, 1, 1), Dog(name="a", tricks=1), {1: (2,)}])
def test_a_dict_that_looks_like_a_stored_value_stays_a_dict(value):
    envelope = json.loads(codec_for(Any).encode(value)[1])
    for lookalike in (envelope, envelope["$exact"]):
        assert read_back(dict, lookalike) == lookalike
        assert read_back(dict, {**lookalike, 1: ()}) == {**lookalike, 1: ()}
        format_1 = codec_for(dict).whole.dump_json(lookalike)
        assert codec_for(dict).decode(format_1) == plain_value(format_1) == lookalike


@pytest.mark.parametrize("tag", ["model wave:Error", "dataclass subprocess:Popen", "enum wave:open", "eval"])
def test_a_record_imports_and_calls_nothing(tag, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    data = codec_for(Any).tree_json({"$": tag, "value": "1"})
    with pytest.raises(CodecError, match="cannot be read"):
        codec_for(Any).decode(data)
    assert "wave" not in sys.modules


def test_a_declared_class_may_be_renamed():
    class Portion(BaseModel):
        value: Percent

    assert codec_for(Portion).decode(codec_for(Share).encode(Share(value=80))[1]) == Portion(value=80)


def test_two_classes_of_one_name_are_never_mixed_up():
    first, second = (create_model("Row", __module__="rows", a=int) for _ in range(2))
    other = create_model("Row", __module__="rows", b=int)
    assert read_back(list, [first(a=1), other(b=1)]) == [first(a=1), other(b=1)]
    with pytest.raises(CodecError, match="two different classes named Row"):
        codec_for(list).encode([first(a=1), second(a=1)])


def test_numpy_scalars_become_numbers():
    numbers = {"count": np.int64(3), "mean": np.float32(0.5), "all": np.True_, np.int8(1): np.float64("inf")}
    assert repr(read_back(dict, numbers)) == "{'count': 3, 'mean': 0.5, 'all': True, 1: inf}"
    assert repr(read_back(int | float | bool, np.float32(2))) == "2.0"
    assert repr(read_back(list[int], np.arange(2))) == "[0, 1]"
    stats = make_dataclass("Stats", [("count", int), ("mean", float)])
    assert repr(read_back(stats, stats(np.int64(1), np.float64(2)))) == "Stats(count=1, mean=2.0)"
    assert repr(read_back(dict, {"mean": np.float64(0.5)})) == "{'mean': 0.5}"


def test_a_data_frame_never_becomes_its_column_names():
    frame = pd.DataFrame({"name": ["a", "b"], "at": pd.to_datetime(["2027-01-01", "2027-01-02"], utc=True)})
    for annotation in (list[str], set[str], list[str] | None, list, tuple[str, ...], list[Percent | str]):
        with pytest.raises(CodecError, match="got a DataFrame, which would become a list of its columns"):
            codec_for(annotation).encode(frame)
    with pytest.raises(CodecError, match="DataFrame at names"):
        codec_for(dict[str, list[str]]).encode({"names": frame})
    assert read_back(list[str], frame["name"]) == ["a", "b"]
    assert read_back(list[dict], frame.to_dict("records"))[0] == {"name": "a", "at": datetime(2027, 1, 1, tzinfo=UTC)}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (object(), "item.rows.1 has the type object, which has no stored form"),
        (np.arange(3), "item.rows.1 has the type ndarray"),
        (SecretStr("hunter2"), "item.rows.1 is a SecretStr, and a secret is never stored"),
        ({object(): 1}, "item.rows.1 has a key that has the type object"),
        ("\ud800", "item.rows.1 holds half of a surrogate pair"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(item, message):
    with pytest.raises(CodecError, match=message):
        codec_for(Box[Any]).encode(Box[Any](item={"rows": [0, item]}))


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(CodecError, match="contains itself"):
        codec_for(list).encode(loop)


def test_a_type_that_holds_a_secret_or_a_live_object_is_refused_ahead():
    class Login(BaseModel):
        key: SecretStr | None = None

    class Revealed(BaseModel):
        key: SecretStr

        @field_serializer("key")
        def reveal(self, key):
            return key.get_secret_value()

    class Holder(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        pair: tuple[int, Money]

    assert "field item.key holds a SecretStr" in why_unstorable(Box[list[Login]], needs_schema=False)
    assert "ImportString" in why_unstorable(list[ImportString], needs_schema=False)
    assert "SecretStr" in why_unstorable(SecretStr, needs_schema=False)
    assert "field pair holds an instance of Money" in why_unstorable(Holder, needs_schema=False)
    assert why_unstorable(Everything, needs_schema=False) is why_unstorable(Revealed, needs_schema=False) is None
    assert read_back(Revealed, Revealed(key="k")) == Revealed(key="k")


def test_users_get_their_types_own_json_and_readers_without_it_plain_json():
    class Status(StrEnum):
        OPEN = "open"

    class Scan(Cached):
        page_count: int = Field(alias="pageCount")
        image: bytes
        meta: dict

        @field_validator("page_count")
        @classmethod
        def count_the_cover(cls, count):
            return count + 1

        @computed_field
        def sheets(self) -> int:
            return self.page_count // 2

    scan = Scan(name="a", pageCount=3, image=b"\xff", meta={1: (date(2027, 1, 2), Status.OPEN)})
    shared = {"name": "a", "image": "_w==", "meta": {"1": ["2027-01-02", "open"]}}
    assert json.loads(codec_for(Scan).dump(scan)) == {**shared, "pageCount": 4, "sheets": 2}
    assert plain_value(codec_for(Scan).encode(scan)[1]) == {**shared, "page_count": 4}


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [
        (Patch, lambda patch: patch),
        (Patch | None, lambda patch: patch),
        (list[Patch], lambda patch: [Patch(email="e"), patch]),
        (dict[int, tuple[int, Patch]], lambda patch: {7: (1, patch)}),
        (Box[Patch], lambda patch: Box[Patch](item=patch)),
        (RootModel[list[Patch]], lambda patch: RootModel[list[Patch]]([patch])),
        (dict, lambda patch: {"a": patch}),
    ],
)
def test_a_model_remembers_which_fields_were_set(annotation, wrap):
    codec, value = codec_for(annotation), wrap(Patch(name="A"))
    _, data, first = codec.encode(value)
    for copy in (first, read_back(annotation, value), codec.recall(data)):
        assert codec.whole.dump_json(copy, exclude_unset=True) == codec.whole.dump_json(value, exclude_unset=True)
    assert plain_json(data) == codec.whole.dump_json(value)


NOON = datetime(2024, 3, 30, 12, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, NOON),
        (Box[datetime], Box[datetime](item=NOON)),
        (dict[datetime, int], {NOON: 1}),
        (set[datetime], {NOON}),
        (dict[str, int], Counter("aab")),
        (dict[str, int] | None, defaultdict(int, a=1)),
        (list[dict[str, int]], [OrderedDict(a=1)]),
        (dict, {"a": Counter("a"), "status": StrEnum("Status", "open").open}),
        (deque[int], deque([1], 3)),
        (Any, [pd.NaT, pd.NA, np.datetime64("2027-01-02"), np.datetime64("NaT"), np.timedelta64(3, "s")]),
        (list[dict], [{"at": pd.Timestamp(1, tz=NOON.tzinfo), "naive": pd.Timestamp(1), "took": pd.Timedelta(1)}]),
    ],
)
def test_what_equality_ignores_is_kept_too(annotation, value):
    _, data, first = codec_for(annotation).encode(value)
    assert repr(first) == repr(codec_for(annotation).decode(data)) == repr(value)


def test_a_missing_cell_is_null_in_json():
    rows = [{"at": pd.NaT, "count": pd.NA}]
    assert codec_for(list[dict]).dump(rows) == b'[{"at":null,"count":null}]'
    assert codec_for(dict).dump({"at": pd.NaT}) == b'{"at":null}'


def test_a_defaultdict_keeps_a_constant_factory():
    nested = defaultdict(lambda: defaultdict(lambda: [5]), a=defaultdict(list))
    copy = read_back(dict[str, dict], read_back(dict[str, dict], nested))
    copy["x"]["y"].append(6)
    assert (copy["a"]["y"], copy["x"]["y"], copy["x"]["z"]) == ([], [5, 6], [5])


@pytest.mark.parametrize(("base", "validator"), [(np.ndarray, BeforeValidator), (Any, PlainValidator)])
def test_an_array_is_stored_by_its_own_serializer_and_validator(base, validator):
    class Embedding(BaseModel, arbitrary_types_allowed=True):
        vector: Annotated[base, validator(np.asarray), PlainSerializer(lambda array: array.tolist())]

    assert why_unstorable(Embedding, needs_schema=False) is None
    for numbers in ([1.0, 2.0], [[1.0, math.nan]]):
        assert repr(read_back(Embedding, Embedding(vector=numbers)).vector) == repr(np.array(numbers))


class Plugin(BaseModel):
    entry: ImportString
    module: Annotated[Any, BeforeValidator(__import__)]


@pytest.mark.parametrize(
    "tree",
    [
        {"$": "json pydantic.types:ImportString", "value": "wave"},
        {"$": f"json {__name__}:Plugin", "value": {"entry": "wave", "module": "wave"}},
        {"$": f"model {__name__}:Plugin", "entry": {"$": "field", "value": "wave"}, "module": 1},
        {"$": f"model {__name__}:Plugin", "entry": 1, "module": {"$": "field", "value": "wave"}},
    ],
)
def test_a_record_cannot_make_a_loaded_class_import(tree, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    with pytest.raises(CodecError, match="never stored as its own JSON"):
        codec_for(Any).from_tree(tree)
    assert "wave" not in sys.modules
    assert "ImportString" in why_unstorable(Annotated[list[ImportString], PlainSerializer(list)], needs_schema=False)


def at_least_one(number):
    if number < 1:
        raise ValueError("too small")
    return number / 100


def test_the_validators_of_a_plain_dataclass_refuse_an_instance():
    row = make_dataclass("Row", [("share", Annotated[float, AfterValidator(at_least_one)])])
    codec = codec_for(list[row])
    with pytest.raises(CodecError, match="the Row at 1 is not valid: share: Value error, too small"):
        codec.encode([row(1), row(-1)])
    assert read_back(list[row], [row(50.0)]) == [row(50)]
    assert read_back(list[row], codec.validated(codec.parse('[{"share": 50}]'))) == [row(0.5)]


def test_a_result_derived_from_valid_values_is_checked_and_normalized_but_not_converted():
    assert read_back(Percent, codec_for(Percent).derived(0.5, [(codec_for(list[Percent]), [0.2, 0.5])])) == 0.5
    trimmed = Annotated[str, AfterValidator(str.strip)]
    assert read_back(trimmed, codec_for(trimmed).derived("a ")) == "a"
    with pytest.raises(CodecError, match="too small"):
        codec_for(Annotated[float, AfterValidator(at_least_one)]).derived(-1.0)


def test_a_data_frame_passes_only_a_validator_that_reads_it():
    frame = pd.DataFrame({"name": ["a", "b"]})
    with pytest.raises(CodecError, match="list of its columns"):
        codec_for(Annotated[list[str], BeforeValidator(lambda value: value)]).encode(frame)
    assert read_back(Annotated[list[str], BeforeValidator(lambda table: table["name"])], frame) == ["a", "b"]


def test_a_live_private_attribute_is_made_again():
    class Guarded(Cached):
        _lock: Any = PrivateAttr(default_factory=threading.Lock)

    value = Guarded(name="a")
    assert Codec(Guarded).decode(codec_for(Guarded).encode(value)[1])._lock.acquire(blocking=False)
    value._seen.append(object())
    with pytest.raises(CodecError, match=r"_seen\.0 has the type object"):
        codec_for(Guarded).encode(value)


def test_a_subclass_of_str_is_validated_once():
    seen = []

    class Tag(str):
        @classmethod
        def __get_pydantic_core_schema__(cls, source, handler):
            return handler(Annotated[str, AfterValidator(lambda text: seen.append(text) or cls(text))])

    assert (type(read_back(Tag, "a")), seen) == (Tag, ["a"])
