"""A form gives back the value that it shows."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Literal
from uuid import UUID

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, TypeAdapter, create_model
from pydantic_core import to_json

from quoral import InputError
from tests.studio.forms import filled, form_for
from tests.studio.samples import Level, Office, Remote


class Price(BaseModel):
    amount: Decimal
    notes: list[str] = Field(default_factory=lambda: ["unchecked"])


TEXT = st.text("a \n\r\0é0", max_size=4)
DECIMALS = st.decimals(allow_nan=False, allow_infinity=False)
OFFICES = st.builds(Office, city=TEXT, desk=st.none() | st.integers())
PRICES = st.builds(Price, amount=DECIMALS, notes=st.lists(TEXT, max_size=2))
VALUES = {
    bool: st.booleans(),
    int: st.integers(-(2**70), 2**70),
    float: st.floats(allow_nan=False, allow_infinity=False),
    Decimal: DECIMALS,
    str: TEXT,
    date: st.dates(),
    datetime: st.datetimes(),
    timedelta: st.timedeltas(timedelta(days=-9), timedelta(days=9)),
    UUID: st.uuids(),
    Level: st.sampled_from(Level),
    Literal[0, 1, "1"]: st.sampled_from([0, 1, "1"]),
    bool | int | str: st.booleans() | st.integers(0, 2) | TEXT,
    float | str: st.floats(0, 9) | TEXT,
    list[str]: st.lists(TEXT, max_size=3),
    list[Level]: st.lists(st.sampled_from(Level), max_size=3),
    dict[str, Decimal]: st.dictionaries(TEXT, DECIMALS, max_size=2),
    Price: PRICES,
    list[Price]: st.lists(PRICES, max_size=2),
    Office | Remote: OFFICES | st.builds(Remote, time_zone=TEXT),
}
TYPED_VALUES = st.one_of(
    st.tuples(st.just(kind), values) | st.tuples(st.just(kind | None), st.none() | values)
    for kind, values in VALUES.items()
)
quick = settings(max_examples=150, deadline=None, derandomize=True)


def read(model, form):
    """As JSON, which tells `1.0` from `1.00` and from `true`."""
    return to_json(TypeAdapter(model).validate_json(to_json(form.answer())))


@quick
@given(st.lists(st.tuples(TYPED_VALUES, st.booleans()), min_size=1, max_size=3))
def test_an_untouched_form_gives_the_defaults_also_by_way_of_json(fields):
    declared = {
        f"field_{at}": (kind, Field(default_factory=lambda value=value: value) if is_made else value)
        for at, ((kind, value), is_made) in enumerate(fields)
    }
    model = create_model("Answer", **declared)
    form = form_for(model, {})
    as_json = filled(form.switched(), {})
    for each in (form, as_json, filled(as_json.switched(), {})):
        assert read(model, each) == to_json(model())


@quick
@given(TYPED_VALUES)
def test_json_keeps_its_value_through_the_fields_or_stays_json(typed_value):
    model = create_model("Answer", field=(typed_value[0], ...))
    written = to_json(model(field=typed_value[1]))
    form = form_for(model, {"": written.decode()}, as_json=True)
    assert read(model, form) == written
    try:
        fields = filled(form.switched(), {})
    except InputError:
        assert typed_value[0] not in (bool, int, float, Decimal, date, datetime, timedelta, UUID, Level)
    else:
        assert read(model, fields) == read(model, filled(fields.switched(), {})) == written


def test_the_stars_that_stand_for_a_secret_never_become_the_answer():
    form = form_for(create_model("Answer", key=(SecretStr, SecretStr("hunter2"))), {})
    assert form.answer() == filled(form.switched(), {}).answer() == {}
