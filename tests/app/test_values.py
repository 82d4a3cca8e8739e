"""Values pass every place in a workflow unchanged, on every store and across a restart."""

import asyncio
import html
import json
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID, uuid4

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from pydantic import AfterValidator, BaseModel, Field, SecretStr, computed_field, model_validator

from quoral import (
    Agent,
    App,
    Context,
    ExecutionConflictError,
    NotFinishedError,
    Question,
    QuoralError,
    Workflow,
    action,
    start,
)
from quoral.app.inputs import parse_input
from quoral.core.encoding.equality import is_same
from quoral.results.export import archive_json
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore
from quoral.testing import ScriptedModel
from tests.support.servers import Postgres, shared
from tests.support.values import Share, typed_values

Percent = Annotated[float, AfterValidator(lambda value: value / 100)]


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.fleet)])
def new_app(request, tmp_path):
    """Opens one more app on the same store."""
    if request.param == "memory":
        database = MemoryDatabase()
        return lambda: App(store=MemoryStore(database))
    address = shared(Postgres).fresh_address() if request.param == "postgres" else f"sqlite:///{tmp_path}/q.db"
    return lambda: App(store=address)


async def run(workflow, value, **options):
    async with App(store="memory", **options) as app:
        return await app.execute(workflow, value)


@settings(derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck))
@given(typed_values())
def test_a_generated_value_survives_a_restart(new_app, typed):
    kind, value = typed

    @dataclass
    class Parcel:
        item: kind

    @action
    def give(text: str, context: Context) -> Parcel:
        context.state["kept"] = value
        return Parcel(value)

    @action
    def take(parcel: Parcel, is_sure: bool) -> Parcel:
        return parcel

    sure = Question("sure", input=Parcel, output=bool)
    workflow = Workflow("w", start(str).to(give).to(sure).to(take).finish(Parcel), state=dict)

    async def main():
        async with new_app() as app:
            paused = await app.execute(workflow, "x")
        assert is_same(paused.pauses[0].input.item, value)
        async with new_app() as app:
            await app.answer(paused.pauses[0].id, True)
            return await app.execute(workflow, "x", id=paused.id)

    result = asyncio.run(main())
    assert is_same(result.output.item, value)
    assert is_same(result.state, {"kept": value})


@pytest.mark.parametrize("is_model", [False, True])
async def test_a_validator_runs_once_on_the_whole_way(new_app, is_model):
    seen = []

    def convert(value):
        seen.append(value)
        return value / 100

    class Model(BaseModel):
        value: float

        @model_validator(mode="after")
        def from_percent(self):
            self.value = convert(self.value)
            return self

    kind = Model if is_model else Annotated[float, AfterValidator(convert)]
    raw = (lambda number: {"value": number}) if is_model else float
    child = Workflow("child", start(kind).finish(kind))
    ask = Question("ask", input=list[kind], output=kind)
    workflow = Workflow("w", start(list[kind]).for_each(child).join().to(ask).finish(kind))
    async with new_app() as app:
        paused = await app.execute(workflow, parse_input(workflow, json.dumps([raw(80), raw(50)])))
        assert [getattr(each, "value", each) for each in paused.pauses[0].input] == [0.8, 0.5]
    async with new_app() as app:
        await app.answer(paused.pauses[0].id, raw(20))
        assert seen[:2] == [80, 50]
        result = await app.execute(workflow, [raw(80), raw(50)], id=paused.id)
    assert getattr(result.output, "value", result.output) == 0.2
    assert sorted(seen) == [20, 50, 50, 80, 80]


@pytest.mark.parametrize(("kind", "reply"), [(Share, {"value": 80}), (Percent, 80)])
async def test_agents_answers_are_converted_once_and_joined(kind, reply):
    agents = [Agent(name, input=str, output=kind) for name in "ab"]
    workflow = Workflow("w", start(str).parallel(*agents).join().finish(list[kind]))
    result = await run(workflow, "x", model=ScriptedModel(default=reply))
    assert [getattr(each, "value", each) for each in result.output] == [0.8, 0.8]


async def test_a_finish_validates_what_no_validator_of_its_own_has_seen():
    assert (await run(Workflow("w", start(float).finish(Percent)), 80)).output == 0.8


class Ticket(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    text: str
    score: float = float("nan")
    tags: list[str] = Field(default_factory=list)


@dataclass
class PlainTicket:
    text: str
    id: UUID = field(default_factory=uuid4)
    tags: list[str] = field(default_factory=list)


@pytest.mark.parametrize("kind", [Ticket, PlainTicket])
async def test_an_input_is_the_same_when_the_caller_gave_the_same_data(kind):
    workflow = Workflow("w", start(kind).finish(kind))
    async with App(store="memory") as app:
        first = await app.execute(workflow, {"text": "hi"}, id="a")
        for again in ({"text": "hi"}, parse_input(workflow, '{"text": "hi"}'), first.output):
            assert (await app.execute(workflow, again, id="a")).output.id == first.output.id
        for other in ({"text": "ho"}, {"text": "hi", "id": uuid4()}, {"text": "hi", "tags": ["x"]}):
            with pytest.raises(ExecutionConflictError, match="another input"):
                await app.execute(workflow, other, id="a")
        await app.execute(workflow, {"text": "hi", "id": uuid4()}, id="b")
        with pytest.raises(ExecutionConflictError, match="another input"):
            await app.execute(workflow, {"text": "hi"}, id="b")


async def test_models_that_differ_only_in_generated_fields_are_the_same_input():
    workflow = Workflow("w", start(list[Ticket]).finish(list[Ticket]))
    async with App(store="memory") as app:
        first, second = [await app.execute(workflow, [Ticket(text="hi")], id="a") for _ in range(2)]
    assert first.output[0].id == second.output[0].id


async def test_the_result_has_the_final_state_with_the_defaults_that_it_began_with(new_app):
    class Notes(BaseModel):
        id: UUID = Field(default_factory=uuid4)
        due: dict[str, Any] = {}

    @action
    def note(text: str, context: Context) -> UUID:
        context.state.due[text] = date(2027, 3, 1)
        return context.state.id

    workflow = Workflow("w", start(str).to(note).to(Question("ok", input=UUID, output=bool)).finish(UUID), state=Notes)
    async with new_app() as app:
        paused = await app.execute(workflow, "x")
        with pytest.raises(NotFinishedError, match="no final state"):
            _ = paused.state
        result = await (await app.resume(paused.pauses[0].id, True)).result()
    assert result.state == Notes(id=result.output, due={"x": date(2027, 3, 1)})
    async with new_app() as app:
        assert (await app.get(result.id)).state == {"id": str(result.output), "due": {"x": "2027-03-01"}}
    assert (await run(Workflow("w", start(str).finish(str)), "x")).state is None


async def test_users_get_their_own_json_and_exports_show_no_tags():
    class Line(BaseModel):
        unit_price: Percent = Field(alias="unitPrice")

        @computed_field
        def double(self) -> float:
            return self.unit_price * 2

    child = Workflow("child", start(Line).finish(Line))
    result = await run(Workflow("w", start(Line).to(child).finish(Line)), {"unitPrice": 50})
    assert json.loads(result.output_json) == {"unitPrice": 0.5, "double": 1.0}
    assert result.input == result.children[0].output == result.trace[0].output == {"unit_price": 0.5}
    assert "exact" not in msgspec.json.encode(archive_json(result)).decode() + str(result) + result._repr_html_()


def test_a_type_with_a_secret_is_refused_when_the_workflow_is_built():
    class Login(BaseModel):
        key: SecretStr

    with pytest.raises(QuoralError, match="its field key holds a SecretStr"):
        Workflow("w", start(Login).finish(Login))


FLOW = """
import asyncio, enum, dataclasses, sys
from pydantic import BaseModel
from quoral import App, Question, Workflow, action, start

class Animal(BaseModel):
    notes: dict

class Dog(Animal):
    pass

Size = enum.Enum("Size", "BIG")

@dataclasses.dataclass
class Collar:
    size: Size

@action
def fetch(text: str) -> list[Animal]:
    return [Dog(notes={1: Collar(Size.BIG)})]

flow = Workflow("w", start(str).to(fetch).to(Question("ok", input=str, output=bool)).finish(list[Animal]))

async def main():
    async with App(store="sqlite:///q.db") as app:
        result = await app.execute(flow, "x", id="a")
        if __name__ != "__main__":
            print((await (await app.resume(result.pauses[0].id, True)).result()).output == fetch("x"))

asyncio.run(main())
"""


def test_classes_are_found_by_a_process_that_imports_what_another_ran_as_a_script(tmp_path):
    (tmp_path / "kennel.py").write_text(FLOW)
    subprocess.run([sys.executable, "kennel.py"], cwd=tmp_path, check=True)
    assert subprocess.check_output([sys.executable, "-c", "import kennel"], cwd=tmp_path, text=True) == "True\n"


COMMAND_FLOW = """
from pydantic import BaseModel, Field, computed_field, field_validator
from quoral import Workflow, start

class Line(BaseModel):
    tax_rate: float = Field(alias="taxRate")

    @field_validator("tax_rate")
    @classmethod
    def from_percent(cls, rate):
        return rate / 100

    @computed_field
    def double(self) -> float:
        return self.tax_rate * 2

flow = Workflow("w", start(Line).finish(Line))
"""


def test_the_command_converts_an_input_once_and_prints_the_types_own_json(tmp_path):
    def quoral(*arguments):
        command = [Path(sys.executable).with_name("quoral"), *arguments]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL))

    (tmp_path / "flow.py").write_text(COMMAND_FLOW)
    assert quoral("run", "flow.py", "--input", '{"taxRate": 50}', "--id", "a") == {"taxRate": 0.5, "double": 1.0}
    assert quoral("run", "flow.py", "--id", "a") == {"taxRate": 0.5, "double": 1.0}
    assert quoral("runs", "show", "a", "--json")["output"] == {"tax_rate": 0.5}


async def test_models_in_the_state_remember_which_fields_were_set():
    class Patch(BaseModel):
        name: str = ""
        email: str = ""
        phone: str = ""
        city: str = ""

    class Changes(BaseModel):
        patches: dict[str, Any] = {}

    @action
    def begin(context: Context) -> None:
        context.state.patches["a"] = Patch(name="A")

    def setter(name):
        @action(name=name)
        def assign(context: Context) -> None:
            setattr(context.state.patches["a"], name, "")

        return assign

    @action
    def show(context: Context) -> dict:
        return context.state.patches["a"].model_dump(exclude_unset=True)

    flow = start(str).to(begin).parallel(setter("email"), setter("phone")).join().to(show).finish(dict)
    assert (await run(Workflow("w", flow, state=Changes), "x")).output == {"name": "A", "email": "", "phone": ""}


async def test_an_action_that_takes_and_returns_a_converted_value_does_not_convert_it_again():
    seen = []
    percent = Annotated[float, AfterValidator(lambda value: seen.append(value) or value / 100)]

    @action
    def keep(rate: percent) -> percent:
        return rate

    @action
    def halve(rate: percent) -> percent:
        return rate / 2

    assert (await run(Workflow("w", start(percent).to(keep).finish(percent)), 50)).output == 0.5
    assert seen == [50]
    assert (await run(Workflow("w", start(percent).to(keep).to(halve).finish(percent)), 50)).output == 0.25


async def test_a_conflict_over_a_generated_field_of_a_dataclass_says_what_to_pass():
    workflow = Workflow("w", start(PlainTicket).finish(PlainTicket))
    async with App(store="memory") as app:
        await app.execute(workflow, PlainTicket("hi"), id="a")
        with pytest.raises(ExecutionConflictError, match=r"only PlainTicket\.id differs.*Pass a dict"):
            await app.execute(workflow, PlainTicket("hi"), id="a")
        with pytest.raises(ExecutionConflictError, match="another input; use another id"):
            await app.execute(workflow, PlainTicket("ho"), id="a")


SIX = Ticket(text="", score=6)


async def computed(kind, validator, compute, given):
    """The output of an action that takes and returns values with one validator."""
    guarded = Annotated[kind, AfterValidator(validator)]

    @action
    def step(value: guarded) -> guarded:
        return compute(value)

    return (await run(Workflow("w", start(guarded).to(step).finish(guarded)), given)).output


@pytest.mark.parametrize(
    ("kind", "convert", "compute", "given", "expected"),
    [
        (float, lambda value: round(value / 100, 2), lambda value: value / 2, 80, 0.4),
        (int, lambda value: value // 100, lambda value: value + 1, 500, 6),
        (int, lambda value: value // 100, lambda value: value + 1, 0, 1),
        (int, lambda value: value // 100, lambda value: value - 5, 0, -5),
        (int, lambda value: -(-value // 100), lambda value: value + 1, 80, 2),
        (float, lambda value: min(round(value / 100, 2), 1.0), lambda value: value / 2, 80, 0.4),
        (list[int], lambda values: [each // 100 for each in values], lambda values: [values[0] + 1], [500], [6]),
        (list[float], lambda values: [each / 100 for each in values], lambda values: [*values, 0.2], [50], [0.5, 0.2]),
        (Ticket, lambda old: Ticket(id=old.id, text="", score=old.score // 100), lambda _: SIX, SIX, SIX),
    ],
)
async def test_a_computed_number_is_not_converted_twice(kind, convert, compute, given, expected):
    assert await computed(kind, convert, compute, given) == expected


@pytest.mark.parametrize(
    ("kind", "convert", "compute", "given"),
    [
        (str, html.escape, lambda value: value + "<script>", "a&b"),
        (str, html.escape, lambda value: value + "b", "&"),
        (tuple[int, str], lambda pair: (pair[0] // 100, html.escape(pair[1])), lambda _: (5, "<"), (500, "a")),
    ],
)
async def test_computed_text_is_neither_converted_twice_nor_left_raw(kind, convert, compute, given):
    with pytest.raises(QuoralError, match=r"step.*may convert twice.*declare the result without them"):
        await computed(kind, convert, compute, given)


@pytest.mark.parametrize(
    ("kind", "normalize", "compute", "given", "expected"),
    [
        (str, str.upper, lambda value: value + "b", "a", "AB"),
        (float, lambda value: min(value, 1.0), lambda value: value * 5, 0.5, 1.0),
        (float, lambda value: max(value, 0.0), lambda value: value - 1, 0, 0.0),
        (float, lambda value: round(value, 2), lambda value: value / 3, 1, 0.33),
        (list[int], sorted, lambda values: [*values, 1], [3, 2], [1, 2, 3]),
    ],
)
async def test_a_computed_result_is_normalized_again(kind, normalize, compute, given, expected):
    assert await computed(kind, normalize, compute, given) == expected


Escaped = Annotated[str, AfterValidator(str.strip), AfterValidator(html.escape)]


class Comment(BaseModel):
    raw: str
    safe: Escaped
    replies: list["Comment"] = []


async def test_parts_that_an_action_picks_from_its_arguments_are_not_converted_again():
    @action
    def gather(comment: Comment) -> list[Escaped]:
        return [comment.safe, comment.replies[0].safe]

    @action
    def keep(text: Escaped) -> Escaped:
        return text

    @action
    def longest(texts: list[Escaped]) -> Escaped | None:
        return max(texts, key=len)

    flow = start(Comment).to(gather).for_each(keep).join().to(longest).finish(Escaped | None)
    given = {"raw": "", "safe": "<", "replies": [{"raw": "", "safe": "a&b"}]}
    assert (await run(Workflow("w", flow), given)).output == "a&amp;b"


async def test_a_part_that_no_validator_has_seen_does_not_pass_for_one_that_it_has():
    @action
    def pick(comment: Comment) -> list[Escaped]:
        return [comment.safe, comment.raw]

    with pytest.raises(QuoralError, match="may leave it raw"):
        await run(Workflow("w", start(Comment).to(pick).finish(list[Escaped])), {"raw": "<b>", "safe": "a"})


async def test_a_zone_of_another_library_keeps_its_summer_time_or_is_refused():
    tz = pytest.importorskip("dateutil.tz")

    @action
    def next_day(moment: datetime) -> str:
        return (moment + timedelta(days=1)).isoformat()

    workflow = Workflow("w", start(datetime).to(next_day).finish(str))
    named, unnamed = tz.gettz("Europe/Berlin"), tz.tzstr("CET-1CEST,M3.5.0,M10.5.0/3")
    assert (await run(workflow, datetime(2024, 3, 30, 12, tzinfo=named))).output == "2024-03-31T12:00:00+02:00"
    with pytest.raises(QuoralError, match="use a ZoneInfo"):
        await run(workflow, datetime(2024, 3, 30, 12, tzinfo=unnamed))
