from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from quoral import InputError, Question, Workflow, start
from quoral.studio.form import Form
from tests.studio.forms import answer, filled, form_for, send
from tests.studio.pages import follow, links, words
from tests.studio.samples import Level, Offer, Office, Remote, confirm, numbers, offer, payment


class Tree(BaseModel):
    name: str
    left: "Tree | None" = None


class Defaults(BaseModel):
    note: str = "as before"
    level: Level = Level.SENIOR
    office: Office = Office(city="Oslo")
    other: Office | None = Office(city="Rome")
    count: int | None = 3
    is_on: bool = True
    tags: list[str] = ["a", "b"]


class Odd(BaseModel):
    items: int
    anything: Any = None


@pytest.mark.parametrize(
    ("annotation", "typed", "expected"),
    [
        (bool, {"": "No"}, False),
        (bool | None, {"": "None"}, None),
        (str, {"": " two\r\nlines"}, " two\nlines"),
        (str, {"": "12"}, "12"),
        (int, {"": " 12 "}, 12),
        (float, {"": "1e3"}, 1000.0),
        (date, {"": "2030-01-31"}, "2030-01-31"),
        (int | None, {"": ""}, None),
        (Level, {"": "junior"}, "junior"),
        (Literal[1, "1b", None], {"": "1"}, 1),
        (Literal["ok"], {"": "ok"}, "ok"),
        (int | str, {"": "Text", "Text": "7"}, "7"),
        (Decimal, {"": "12345678901234567890.10"}, "12345678901234567890.10"),
        (dict[str, list[Decimal]], {"": '{"a": [0.10]}'}, {"a": ["0.10"]}),
        (tuple[float, Decimal], {"": "[0.10, 0.10]"}, [0.1, "0.10"]),
        (list[str], {"": "a\r\n\r\nb\r\n"}, ["a", "b"]),
        (list[Level], {"": "junior+senior"}, ["junior", "senior"]),
        (list[Office], {"": '[{"city": "Oslo"}]'}, [{"city": "Oslo"}]),
        (dict[str, int], {"": '{"a": 1}'}, {"a": 1}),
        (Office | Remote, {"": "Remote", "Remote/Time Zone": "UTC"}, {"kind": "remote", "time_zone": "UTC"}),
        (Odd, {"Items": "1"}, {"items": 1}),
        (
            Tree,
            {"Name": "a", "Left": "Tree", "Left/Tree/Name": "b"},
            {"name": "a", "left": {"name": "b", "left": None}},
        ),
    ],
)
def test_what_is_typed_becomes_the_answers_type(annotation, typed, expected):
    given = answer(annotation, typed)
    assert (given, type(given)) == (expected, type(expected))


def test_an_untouched_form_gives_the_defaults_and_a_cleared_field_does_not():
    assert Defaults(**answer(Defaults, {})) == Defaults()
    cleared = Defaults(**answer(Defaults, {"Note": "", "Count": "", "Tags": ""}))
    assert (cleared.note, cleared.count, cleared.tags) == ("", None, [])


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (date, "0"),
        (datetime, "86400"),
        (list[date], "0"),
        (Decimal, "NaN"),
        (list[float], "[1e999]"),
        (Annotated[Decimal, Field(gt=0)], "0"),
        (bool, None),
        (str, " "),
        (int, "1.5"),
        (date, "tomorrow"),
        (float, "nan"),
        (dict, "{"),
        (list, "[" * 100_000),
    ],
)
def test_what_cannot_be_read_is_refused(annotation, text):
    with pytest.raises(InputError):
        answer(annotation, {"": text})


def test_a_decimal_that_was_asked_for_in_format_1_keeps_its_digits():
    digits = "12345678901234567890.10"
    form = Form({"anyOf": [{"type": "number"}, {"type": "string"}]})
    assert filled(form, {"": "A number", "A number": digits}).answer() == digits


class Made(BaseModel):
    names: list[str] = Field(default_factory=lambda: ["a"])
    levels: list[Level] = Field(default_factory=lambda: [Level.SENIOR])
    note: str | None = Field(default_factory=lambda: "n")


def test_a_default_that_only_the_code_knows_applies_unless_emptiness_is_asked_for():
    assert answer(Made, {}) == {}
    emptied = dict.fromkeys(("Names/empty", "Levels/empty", "Note/empty"))
    assert answer(Made, emptied) == {"names": [], "levels": [], "note": None}


def test_every_wrong_field_is_marked_at_once():
    form = form_for(Offer, {"Level": "junior", "Salary": "-1", "Starts On": "0", "Limits": '{"a": "x", "b": "y"}'})
    with pytest.raises(InputError):
        form.answer()
    marked = {part.key: form.errors[part.name] for part in form.root.parts if part.name in form.errors}
    assert list(marked) == ["is_approved", "salary", "place", "starts_on", "limits"]
    assert marked["limits"].count("is not of type") == 2


def test_an_unfinished_answer_survives_a_switch_to_json_and_back():
    form = form_for(Offer, {"Salary": "lots", "Place": "Office", "Place/Office/Desk": "4"}).switched().switched()
    salary, place = form.root.parts[2:4]
    office = place.parts[0]
    assert (form.text(salary), form.is_chosen(place, office), form.text(office.parts[1])) == ("lots", True, "4")


@pytest.mark.parametrize(("annotation", "text"), [(list[str], '["a\\nb"]'), (Office, '{"town": "x"}'), (Office, "{")])
def test_json_that_the_fields_would_change_stays_json(annotation, text):
    with pytest.raises(InputError):
        form_for(annotation, {"": text}, as_json=True).switched()


class Approved(BaseModel):
    note: str = ""


class Rejected(BaseModel):
    note: str = ""


async def test_the_chosen_member_is_the_answer_though_another_has_its_fields(client, run):
    verdict = Approved | Rejected
    flow = Workflow("judging", start(str).to(Question("judge", input=str, output=verdict)).finish(verdict))
    pause = (await run(flow, "Well?")).pauses[0]
    assert "judge : Rejected" in words(await send(client, pause, {"": "Rejected"}))
    assert (await send(client, pause, {"": "Approved"})).status_code == 409
    assert (await run(flow, "Well?")).output == Rejected()
    assert form_for(verdict, {"": "Rejected"}).switched().switched().member == "Rejected"


def test_a_nested_member_that_would_be_read_as_another_is_refused():
    class Review(BaseModel):
        verdict: Approved | Rejected

    with pytest.raises(InputError):
        answer(Review, {"Verdict": "Rejected"})


OFFER = {
    "Is Approved": "Yes",
    "Level": "senior",
    "Salary": "90",
    "Place": "Office",
    "Place/Office/City": "Oslo",
    "Perks": "gym",
}


async def test_an_answer_reaches_the_workflow_typed(client, run):
    pause = (await run(offer, "Hire?")).pauses[0]
    assert (await follow(client, await client.get("inbox"), "Answer")).url.params["id"] == pause.id
    page = words(await send(client, pause, OFFER))
    assert "Your answer is recorded." in page
    assert "a worker must be running" in page
    expected = Offer(is_approved=True, level=Level.SENIOR, salary=90, place=Office(city="Oslo"), perks=["gym"])
    assert (await run(offer, "Hire?")).output == expected
    assert "Nothing waits for an answer" in words(await client.get("inbox"))


@pytest.mark.parametrize(("salary", "message"), [("lots", "Enter a whole number."), ("-1", "-1 is less than")])
async def test_a_refused_answer_keeps_what_was_typed_and_the_pause_open(client, run, viewer, salary, message):
    pause = (await run(offer, "Hire?")).pauses[0]
    response = await send(client, pause, {**OFFER, "Salary": salary, "Comment": "</textarea>\nmy long thoughts"})
    assert (response.status_code, message in words(response)) == (422, True)
    assert f'value="{salary}"' in response.text
    assert "&lt;/textarea&gt;\nmy long thoughts</textarea>" in response.text
    assert response.text.count(" checked>") == 4
    assert len(await viewer.pauses()) == 1


async def test_a_question_asked_again_shows_the_refused_answer_and_why(client, run):
    def check(code: str) -> str:
        raise ValueError("no such <cost centre>")

    question = Question("centre", input=str, output=Annotated[str, AfterValidator(check)])
    flow = Workflow("booking", start(str).to(question).finish(str))
    await send(client, (await run(flow, "Which?")).pauses[0], {"": "CC-404"})
    page = words(await client.get("pause", params={"id": (await run(flow, "Which?")).pauses[0].id}))
    assert "no such <cost centre>" in page
    assert "CC-404" in page


async def test_the_first_answer_wins(client, run):
    pause = (await run(confirm, "Go?")).pauses[0]
    await send(client, pause, {"": "No"})
    second = await send(client, pause, {"": "Yes"})
    assert (second.status_code, "it has been answered" in words(second)) == (409, True)
    assert (await run(confirm, "Go?")).output is False


async def test_any_answer_can_be_written_as_json(client, run):
    pause = (await run(confirm, "Go?")).pauses[0]
    assert "false</textarea>" in (await send(client, pause, {"": "No"}, switch=1)).text
    await client.post("pause", params={"id": pause.id, "json": 1}, data={"answer": "true"})
    assert (await run(confirm, "Go?")).output is True


async def test_a_tool_call_can_be_denied_with_a_reason(client, run):
    pause = (await run(payment, "Pay")).pauses[0]
    await send(client, pause, {"": "Denial", "Denial/Reason": "Too much"})
    assert (await run(payment, "Pay")).status == "finished"
    assert "Too much" in words(await client.get("step?id=run&path=clerk"))


async def test_the_inbox_is_paged(client, run):
    ask = Question("ask", input=str, output=bool)
    await run(Workflow("many", start(int).to(numbers).for_each(ask).join().finish(list[bool])), 60)
    first = await follow(client, await client.get("execution?id=run"), "All of its pauses")
    second = await follow(client, first, "Newer")
    assert [page.text.count("<tr data-key") for page in (first, second)] == [50, 10]
    assert "Newer" not in links(second)
