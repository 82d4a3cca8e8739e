import asyncio
import csv
import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from quoral import Agent, App, ModelError, Workflow, seconds, start
from quoral.testing import Reply, ScriptedModel, VirtualClock
from tests.cli.commands import quoral as quoral


class Label(BaseModel):
    why: str
    team: str


def run(id, numbers, *, wrong=(), failing=(), tokens=100, delay=1):
    agent = Agent("label", input=str, output=Label)

    def reply(request):
        number = int(request.input.removeprefix("=t"))
        label = Label(why=id, team="bug" if number in wrong else "billing")
        answer = ModelError("down") if number in failing else label
        return Reply(answer, input_tokens=tokens, output_tokens=0, delay=seconds(delay))

    async def batch():
        async with App(model=ScriptedModel({agent: reply}), clock=VirtualClock(autojump=True)) as app:
            workflow = Workflow("label", start(str).to(agent).finish(Label))
            return [result async for result in app.map(workflow, [f"=t{n}" for n in numbers], id=id)]

    asyncio.run(batch())


@pytest.fixture(autouse=True)
def batches(quoral):
    run("old", range(30), wrong=[0])
    run("new", reversed(range(31)), wrong=range(1, 10), failing=[10], tokens=300, delay=2)
    Path("gold.csv").write_text("text,gold\n" + "".join(f"=t{number},Billing\n" for number in range(30)))


def test_rows_are_paired_by_input_whatever_their_order(quoral):
    ran = quoral("compare", "old", "new", "--gold", "gold.csv", "--json")
    found = ran.json
    assert (found["paired"], found["fixed"], found["broken"], found["field"]) == (30, 1, 10, "team")
    assert found["interval"][0] < found["difference"] == pytest.approx(-30) and found["interval"][1] < 0
    assert (found["a"]["tokens"], found["a"]["usd"]) == (100, pytest.approx(0.0001))
    assert (found["b"]["median_seconds"], found["b"]["failed"]) == (pytest.approx(2), 1)
    assert [row["input"] for row in found["changed"]] == [f"=t{number}" for number in [*range(1, 11), 0]]
    assert "Left out 1 of 31 rows of new" in ran.err


@pytest.mark.parametrize("names", [{"id": "old:0"}, {"id": "new:30"}, {"id": 0}, {"input": "=t0"}])
def test_a_label_names_its_row_by_either_id_or_a_key_or_the_input(quoral, names):
    Path("gold.jsonl").write_text(json.dumps({**names, "gold": "billing"}))
    found = quoral("compare", "old", "new", "--gold", "gold.jsonl", "--json").json
    assert (found["labelled"], found["a"]["accuracy"], found["b"]["accuracy"]) == (1, 0, 100)


def test_ci_fails_on_a_regression_but_not_on_a_gain_or_on_noise(quoral):
    run("noise", range(30), wrong=[1, 2])
    ran = [
        quoral("compare", *pair, "--gold", "gold.csv", "--fail-on-regression")
        for pair in [("old", "new"), ("new", "old"), ("old", "noise")]
    ]
    assert [one.code for one in ran] == [1, 0, 0]
    assert all(words in one.out for one, words in zip(ran, ["B is worse", "B is better", "may be chance"], strict=True))


def test_labels_that_match_no_answer_are_reported(quoral):
    Path("gold.csv").write_text("text,gold\n=t1,n/a\n=t2,billing\n=t3,billing\n")
    assert "1 of 3 gold answers match no recorded answer" in quoral("compare", "old", "new", "--gold", "gold.csv").err


def test_without_labels_it_shows_what_changed(quoral):
    assert "30 rows changed" in quoral("compare", "old", "new").out
    assert "11 rows changed in team" in quoral("compare", "old", "new", "--field", "team").out


def test_the_changed_rows_open_in_a_spreadsheet_as_text(quoral):
    for _ in range(2):
        printed = quoral("compare", "old", "new", "--gold", "gold.csv", "--csv", "--output", "changes.csv").out
    assert printed == Path("changes.csv").read_text(encoding="utf-8-sig")
    first = next(csv.DictReader(printed.splitlines()))
    assert [first[name] for name in ("change", "input", "a", "b")] == ["broken", "'=t1", "billing", "bug"]


def test_misuse_is_refused_with_its_cause(quoral):
    run("other", [99])
    for arguments, cause in [
        (["nope"], "the latest are 'other'"),
        (["other"], "no execution on the same input"),
        (["new", "--fail-on-regression"], "needs --gold"),
        (["new", "--field", "tema"], "no output has a field 'tema'"),
        (["new", "--output", "gold.csv"], "not an earlier comparison"),
    ]:
        ran = quoral("compare", "old", *arguments)
        assert ran.code == 2 and cause in ran.err
