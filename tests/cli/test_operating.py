"""`runs`, `pauses`, `answer` and `worker`."""

import json
from pathlib import Path

import pytest

from quoral.app.app import DEFAULT_GRACE
from quoral.cli.asking import interpret
from tests.cli.commands import PATIENCE, wait_until
from tests.cli.commands import quoral as quoral


def run(quoral, workflow, id, text="hello"):
    return quoral("run", f"flows.py:{workflow}", "--id", id, "-i", json.dumps({"text": text}))


def statuses(quoral, *options):
    return {run["id"]: run["status"] for run in quoral("runs", "list", "--json", *options).json}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["runs", "list"], 0),
        (["runs", "prune", "--older-than", "1d"], 0),
        (["pauses"], 0),
        (["runs", "list", "--store", "sqlite:///typo.db"], 2),
        *((["runs", command, "x"], 2) for command in ("show", "cancel", "retry", "export")),
        (["answer", "x", "y"], 2),
    ],
)
def test_no_command_but_run_and_worker_creates_a_store(quoral, arguments, code):
    assert quoral(*arguments).code == code
    assert [path.name for path in Path().iterdir()] == ["flows.py"]


def test_runs_are_listed_newest_first_with_filters_and_pages(quoral):
    run(quoral, "echo", "one")
    run(quoral, "echo", "two", "bad")
    run(quoral, "approval", "three")
    table = quoral("runs", "list", "--limit", "2")

    assert list(statuses(quoral).items()) == [("three", "paused"), ("two", "failed"), ("one", "finished")]
    assert list(statuses(quoral, "--workflow", "echo", "--status", "failed")) == ["two"]
    assert [line.split()[0] for line in table.out.splitlines()] == ["ID", "three", "two"]
    assert "\x1b" not in table.out and "--before two" in table.err
    assert list(statuses(quoral, "--before", "two")) == ["one"]


def test_show_and_export_give_the_timeline_and_the_record(quoral):
    run(quoral, "panel", "p")
    lines = quoral("runs", "show", "p").out.splitlines()
    branches = quoral("runs", "show", "p", "--json").json["launches"][0]["branches"]
    quoral("runs", "export", "p", "-o", "p.html")
    page = Path("p.html").read_text(encoding="utf-8")

    assert any("wild" in line and "━" in line and "│" in line and "rejected" in line for line in lines)
    assert [branch["verdict"] for branch in branches] == ["rejected", "counted", "counted", None]
    assert quoral("runs", "export", "p").json["journals"]["p"][0]["input"] == {"text": "hello"}
    assert page.startswith("<!doctype html>") and "&lt;script&gt;" in page and "<script" not in page
    assert "add --force" in quoral("runs", "export", "p", "-o", "p.html").err


def test_a_pause_is_listed_checked_answered_once_and_continued(quoral):
    paused = run(quoral, "approval", "a")
    (pause,) = quoral("pauses", "--json").json
    assert paused.code == 3 and f"quoral answer {pause['id']}" in paused.err
    assert pause["input"]["score"] == 5 and pause["id"] in quoral("pauses", "a").out

    wrong = quoral("answer", pause["id"], '{"approved": "perhaps"}')
    right = quoral("answer", pause["id"], "--json", stdin=b'{"approved": true}')
    late = quoral("answer", pause["id"], '{"approved": false}')

    assert (wrong.code, right.json["state"], late.code) == (2, "answered", 2)
    assert quoral("run", "flows.py:approval", "--id", "a").json["approved"] is True
    assert quoral.calls() == ["draft"]


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("Yes", {"type": "boolean"}, True),
        ("no", {"type": "string"}, "no"),
        ("42", {"type": "string"}, "42"),
        ('"a"', {"type": "string"}, "a"),
        ("42", {"type": "integer"}, 42),
        ("null", {"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ("n", {"anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/D"}], "$defs": {"D": {"type": "object"}}}, False),
    ],
)
def test_typed_text_means_what_the_answers_type_suggests(text, schema, value):
    assert interpret(text, schema) == value


def test_cancel_withdraws_a_pending_retry(quoral):
    run(quoral, "approval", "a")
    quoral("runs", "cancel", "a")
    quoral("runs", "retry", "a")

    assert quoral("runs", "cancel", "a", "--json").json == {"id": "a", "status": "cancelled", "had_ended": False}
    assert quoral("runs", "cancel", "a", "--json").json["had_ended"]


def test_cancel_withdraws_the_pauses(quoral):
    run(quoral, "approval", "a")

    assert quoral("runs", "cancel", "a", "--json").json == {"id": "a", "status": "cancelled", "had_ended": False}
    assert quoral("pauses", "--json").json == []


def test_a_requested_retry_is_taken_up_by_run_when_there_is_no_worker(quoral):
    run(quoral, "echo", "a", "bad")
    Path("fixed").touch()

    assert "quoral run FILE --id a" in quoral("runs", "retry", "a").err
    assert quoral("run", "flows.py:echo", "--id", "a").json == "BAD"


def test_prune_never_removes_unfinished_work(quoral):
    run(quoral, "echo", "done")
    run(quoral, "approval", "open")

    assert quoral("runs", "prune", "--older-than", "1h", "--json").json["pruned"] == 0
    assert quoral("runs", "prune", "--older-than", "0s", "--dry-run").out == "would delete 1 execution\n"
    assert quoral("runs", "prune", "--older-than", "30").code == 2
    assert len(statuses(quoral)) == 2
    assert quoral("runs", "prune", "--older-than", "0s", "--json").json["pruned"] == 1
    assert statuses(quoral) == {"open": "paused"}


def test_a_worker_takes_answers_and_retries_and_stops_cleanly(quoral):
    run(quoral, "echo", "failed", "bad")
    run(quoral, "approval", "asked")
    Path("fixed").touch()
    worker = quoral.spawn("worker", "flows.py")

    assert quoral("runs", "retry", "failed", "--json").json["is_requested"]
    quoral("answer", quoral("pauses", "--json").json[0]["id"], '{"approved": true}')
    wait_until(lambda: set(statuses(quoral).values()) == {"finished"})
    worker.terminate()

    assert worker.wait(PATIENCE) == 0
    assert f"has {DEFAULT_GRACE.total_seconds():g} s to end" in worker.stderr.read()


def test_a_stopping_worker_hands_on_what_outlasts_its_grace(quoral):
    crashed = quoral.spawn("run", "flows.py:echo", "--id", "long", "-i", '{"text": "hang"}')
    wait_until(Path("hanging").exists)
    crashed.kill()
    worker = quoral.spawn("worker", "flows.py:echo", "--grace", "0")
    wait_until(lambda: len(quoral.calls()) == 2)
    worker.terminate()

    assert worker.wait(PATIENCE) == 0
    assert statuses(quoral) == {"long": "interrupted"}


@pytest.mark.parametrize("command", [("runs", "list"), ("runs",), ("pauses",), ("worker",), ("tune",)])
def test_an_address_in_the_wrong_place_is_refused_without_its_password(quoral, command):
    ran = quoral(*command, "postgresql://ada:hunter2@127.0.0.1/db")

    assert ran.code == 2 and "ada" in ran.err
    assert "hunter2" not in ran.out + ran.err
