"""Generates types, and values of them."""

from dataclasses import make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from typing import Any
from uuid import UUID

from hypothesis import strategies as st
from pydantic import BaseModel, create_model, field_validator


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Animal(BaseModel):
    name: str


class Dog(Animal):
    tricks: int


class Share(BaseModel):
    value: float

    @field_validator("value")
    @classmethod
    def from_percent(cls, value):
        return value / 100


_TEXT = st.text(max_size=4) | st.sampled_from(["$", "$exact", "$1", "$unset", "value"])
_KEYS = {
    str: _TEXT,
    int: st.integers(),
    bool: st.booleans(),
    bytes: st.binary(max_size=4),
    date: st.dates(),
    datetime: st.datetimes(timezones=st.sampled_from([None, UTC])),
    time: st.times(),
    timedelta: st.timedeltas(),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False),
    UUID: st.uuids(),
    Colour: st.sampled_from(Colour),
}
_LEAVES = {
    **_KEYS,
    float: st.floats(),
    Animal: st.builds(Animal, name=_TEXT) | st.builds(Dog, name=_TEXT, tricks=st.integers()),
    Share: st.builds(Share, value=st.floats()),
}
_numbers = count()


def _record(make, first, second):
    cls = make(f"Record{next(_numbers)}", first[0], second[0])
    return cls, st.builds(cls, a=first[1], b=second[1])


def _model(name, a, b):
    return create_model(name, a=(a, ...), b=(b, ...))


def _dataclass(name, a, b):
    return make_dataclass(name, [("a", a), ("b", b)])


def _compounds(kinds):
    keys = st.sampled_from(list(_KEYS.items()))
    return st.one_of(
        kinds.map(lambda kind: (Any, kind[1])),
        kinds.map(lambda kind: (list[kind[0]], st.lists(kind[1], max_size=3))),
        kinds.map(lambda kind: (kind[0] | None, kind[1] | st.none())),
        keys.map(lambda key: (frozenset[key[0]], st.frozensets(key[1], max_size=3))),
        st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), kinds, kinds),
        st.builds(lambda a, b: (a[0] | b[0], a[1] | b[1]), kinds, kinds),
        st.builds(lambda a, b: (dict[a[0], b[0]], st.dictionaries(a[1], b[1], max_size=3)), keys, kinds),
        st.builds(_record, st.sampled_from([_model, _dataclass]), kinds, kinds),
    )


@st.composite
def typed_values(draw):
    """An annotation, and a value of it."""
    annotation, values = draw(st.recursive(st.sampled_from(list(_LEAVES.items())), _compounds, max_leaves=6))
    return annotation, draw(values)
