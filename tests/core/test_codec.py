from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NewType

import pytest
from pydantic import BaseModel, Field, JsonValue, SecretStr
from typing_extensions import TypedDict

from quoral.core.encoding import codec
from quoral.core.encoding.codec import CodecError, codec_for, type_name


class Yes(BaseModel):
    note: str = ""


class No(BaseModel):
    note: str = ""


class Loud(Yes):
    volume: int = 11


class Aliased(BaseModel):
    first_name: str = Field(alias="firstName")


class Keyed(BaseModel):
    key: SecretStr


class Loose(BaseModel):
    anything: Any


class Short(TypedDict):
    a: int


class Tall(TypedDict):
    a: int
    b: int


def round_trip(annotation, value):
    variant, data, _ = codec_for(annotation).encode(value)
    return codec_for(annotation).decode(data, variant)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Yes | No, No()),
        (Yes | No, Yes()),
        (int | bool | str | None, True),
        (int | bool | str | None, None),
        (list[int] | list[str], ["1"]),
        (JsonValue, {"a": [1, None, {"b": "c"}]}),
        (Short | Tall, {"a": 1, "b": 2}),
        (bytes, b"\xff\x00"),
        (Decimal, Decimal("0.10")),
        (datetime, datetime(2030, 1, 2, tzinfo=UTC)),
        (tuple[int, frozenset[str]], (1, frozenset("ab"))),
        (Aliased, Aliased(firstName="Zoë")),
        (NewType("Title", str), "x"),
    ],
)
def test_a_value_reads_back_equal_and_of_its_own_type(annotation, value):
    copy = round_trip(annotation, value)
    assert (copy, type(copy)) == (value, type(value))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Loose, Loose(anything=object())),
        (str, "\ud800"),
    ],
)
def test_a_value_that_would_come_back_different_is_refused(annotation, value):
    with pytest.raises(CodecError):
        codec_for(annotation).encode(value)


def test_a_secret_is_refused_without_being_quoted():
    with pytest.raises(CodecError, match="secret") as caught:
        codec_for(Keyed).encode(Keyed(key="hunter2-hunter2"))
    assert "hunter2" not in str(caught.value)


def test_a_variant_keeps_its_index_however_the_union_is_spelled():
    assert codec.Codec(Yes | No).encode(No())[0] == codec.Codec(No | Yes).encode(No())[0]


def test_a_value_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(codec, "MAX_VALUE_BYTES", 10)
    with pytest.raises(CodecError, match="the limit is 10"):
        codec_for(str).encode("x" * 20)


def test_outside_json_names_the_field_that_is_wrong():
    with pytest.raises(CodecError, match="expected Aliased: firstName: Field required"):
        codec_for(Aliased).parse("{}")


def test_types_are_named_as_they_are_written():
    assert type_name(Annotated[list[Yes | None], 1]) == "list[Yes | None]"
    assert type_name(Literal["a"]) == "Literal['a']"


def test_a_literal_wins_over_the_wider_type_beside_it():
    union = codec_for(Literal["done"] | str)
    assert [union.variants[union.encode(text)[0]] for text in ("done", "other")] == [Literal["done"], str]


def test_a_dict_becomes_the_variant_that_it_fills_best():
    assert type(round_trip(Aliased | Loud, {"note": "x", "volume": 3})) is Loud
