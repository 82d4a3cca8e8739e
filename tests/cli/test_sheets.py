"""Batches and reviews in spreadsheets, and batches that must not lose or mix work."""

import csv
import json
import os
from pathlib import Path

import pytest

from tests.cli.commands import quoral as quoral
from tests.cli.commands import wait_until

TO_SHEET = ("run", "flows.py:echo", "--each", "in.csv", "--output", "out.csv")
JURY = """
import asyncio
from decimal import Decimal
from pydantic import BaseModel, Field
from quoral import Context, Workflow, action, start

class Item(BaseModel):
    text: str = Field(alias="body")
    wait: float = 0

class Label(BaseModel):
    text: str
    score: Decimal

@action
async def judge(item: Item) -> Label:
    await asyncio.sleep(item.wait)
    return Label(text="=" + item.text, score=0.5)

flow = Workflow("jury", start(Item).parallel(judge.times(3)).join_vote(key=lambda label: label.text).finish(Label))
"""


def put(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def sheet(name="out.csv", **options):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


def save(name, rows):
    with open(name, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def outputs(name="out.jsonl"):
    return sorted(json.loads(line)["output"] for line in Path(name).read_text().splitlines())


def test_a_sheet_comes_back_with_its_columns_in_its_order_and_no_formula(quoral):
    put("jury.py", JURY)
    put("in.csv", "Status;Text;wait\n@new;slow;0,05\nold;007;\nold;x;soon\n")

    ran = quoral("run", "jury.py", *TO_SHEET[2:])

    rows = sheet(delimiter=";")
    assert " ".join(rows[0]) == "Status Text wait output_text score run_status cost tally revision execution_id error"
    assert [list(row.values())[:8] for row in rows] == [
        ["'@new", "slow", "0,05", "'=slow", "0,5", "finished", "0", '{"=slow":2}'],
        ["old", "007", "", "'=007", "0,5", "finished", "0", '{"=007":2}'],
        ["old", "x", "soon", "", "", "invalid", "", ""],
    ]
    assert ran.code == 1 and f"in.csv, row 4: {rows[2]['error']}" in ran.err and "'soon' is not a number" in ran.err


def test_a_rerun_keeps_a_column_that_a_person_added_and_pays_only_for_new_rows(quoral):
    put("in.csv", "text\na\nb\n")
    quoral(*TO_SHEET)
    save("out.csv", [{**row, "checked": "ok " + row["text"]} for row in sheet()])
    put("in.csv", "n,text\n1,c\n2,a\n")

    assert quoral(*TO_SHEET).code == 0
    assert [(row["n"], row["output"], row["checked"]) for row in sheet()] == [
        ("1", "C", ""),
        ("2", "A", "ok a"),
        ("", "B", "ok b"),
    ]
    assert sorted(quoral.calls()) == ["a", "b", "c"]


@pytest.mark.parametrize("cut", [1, 3, 40, 53])
def test_a_sheet_that_was_cut_short_is_completed(quoral, cut):
    put("in.csv", 'text\na\n"b\nc"\n')
    quoral(*TO_SHEET)
    whole = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(whole[:-cut])

    assert quoral(*TO_SHEET).code == 0 and Path("out.csv").read_bytes() == whole


def test_a_kill_leaves_the_finished_rows_and_no_other_file(quoral):
    put("data/in.csv", "text\na\n")
    command = ("run", "flows.py:echo", "--each", "data/in.csv", "--output", "data/out.csv")
    put("data/.out.csv.41.tmp", "")
    put("data/.out.csv.draft", "")
    quoral(*command)
    put("data/in.csv", "text\nhang\na\n")
    process = quoral.spawn(*command)
    wait_until(Path("hanging").exists)
    process.kill()
    process.wait()

    assert sorted(os.listdir("data")) == ["in.csv", "out.csv"]
    assert [row["output"] for row in sheet("data/out.csv")] == ["A"]


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_key_names_its_row_and_never_gets_the_result_of_another_input(quoral, is_pruned):
    put("in.csv", "id,text\n007,a\nx:8,b\n")
    quoral(*TO_SHEET, "--key", "ID")
    if is_pruned:
        quoral("runs", "prune", "--older-than", "0s")
    put("in.csv", "id,text\n007,a\nx:8,changed\n")

    ran = quoral(*TO_SHEET, "--key", "ID")

    rows = [(row["text"], row["output"], row["execution_id"]) for row in sheet()]
    assert rows == [("a", "A", "echo-in.csv:007"), ("changed", "", ""), *[("b", "B", "echo-in.csv:x:8")] * is_pruned]
    assert "row 3: its key has a result for another input" in ran.err and len(quoral.calls()) == 2


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.csv", "id,text\n1,a\n1,b\n", "row 3: row 2 has the value '1' too"),
        ("in.csv", "id,text\n1234567890123456,a\n1234567890123456,b\n", "has the value '1234567890123456' too"),
        ("in.csv", "id,text\n1.23457E+15,a\n", "'1.23457E+15' is a number"),
        ("in.csv", "id,text\n1,a\n,b\n", "row 3: its 'id' is empty"),
        ("in.csv", "n,text\n1,a\n", "has no column 'id'"),
        ("in.csv", "id,body\n" + "1,a\n" * 50, "has no column for 'text'"),
        ("in.jsonl", "id,text\n" + "1,a\n" * 50, "if it is a table with a header, name it .csv"),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_message_before_anything_runs(quoral, name, text, cause):
    put(name, text)

    ran = quoral("run", "flows.py:echo", "--each", name, "--key", "id", "--output", "out.csv")

    assert (ran.code, len(ran.err.splitlines())) == (2, 1) and cause in ran.err
    assert not quoral.calls() and not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("text", "expected"), [("a\nb\n", "AB"), ("", "AB"), ('{"text": "a"}\n{"text": b}\n{"text": "c"}\n', "ABC")]
)
def test_a_row_that_the_store_no_longer_has_is_never_dropped(quoral, text, expected):
    command = ("run", "flows.py:echo", "--each", "in.jsonl", "--output", "out.jsonl")
    put("in.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    quoral(*command)
    quoral("runs", "prune", "--older-than", "0s")
    put("in.jsonl", text)

    assert quoral(*command).code != 0 and outputs() == list(expected)
    put("in.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    assert quoral(*command).code == 0 and quoral.calls().count("b") == 1


@pytest.mark.parametrize("from_inside", [False, True])
def test_files_of_one_name_in_two_folders_have_a_budget_each(quoral, monkeypatch, tmp_path, from_inside):
    for month in ("jan", "feb"):
        put(f"{tmp_path}/{month}/in.csv", "text\nsame\n")
        monkeypatch.chdir(tmp_path / month if from_inside else tmp_path)
        source = "in.csv" if from_inside else f"{month}/in.csv"
        options = "--max-calls", "4", "--store", f"sqlite:///{tmp_path}/q.db"

        ran = quoral("run", f"{tmp_path}/flows.py:panel", "--each", source, *options)

        assert ran.code == 0 and f"batch panel-{month}/in.csv: 1 finished" in ran.err and "earlier run" not in ran.err


def test_a_batch_that_was_named_without_its_folder_goes_on_for_its_own_file_only(quoral):
    def put_lines(name, texts):
        put(name, "".join(json.dumps({"text": text}) + "\n" for text in texts))

    put_lines("jan/in.jsonl", "abc")
    quoral("run", "flows.py:echo", "--each", "jan/in.jsonl", "--id", "echo-in")
    put_lines("jan/in.jsonl", "abcd")
    put_lines("feb/in.jsonl", "axy")

    assert "batch echo-in: 4 finished" in quoral("run", "flows.py:echo", "--each", "jan/in.jsonl").err
    assert sorted(quoral.calls()) == list("abcd")
    assert "batch echo-feb/in: 3 finished" in quoral("run", "flows.py:echo", "--each", "feb/in.jsonl").err


def test_a_batch_with_another_version_is_refused_and_its_output_left_alone(quoral):
    put("in.csv", "text\na\n")
    quoral(*TO_SHEET)
    before = Path("out.csv").read_bytes()
    put("new.py", Path("flows.py").read_text().replace(".finish(str))", '.finish(str), version="2")'))
    put("in.csv", "text\nb\na\n")

    ran = quoral("run", "new.py:echo", *TO_SHEET[2:])

    assert (ran.code, len(ran.err.splitlines())) == (2, 1) and "version" in ran.err
    assert Path("out.csv").read_bytes() == before and quoral.calls() == ["a"]


def test_a_review_file_takes_many_answers_and_reports_each_refused_row(quoral):
    batch = ("run", "flows.py:approval", *TO_SHEET[2:], "--max-concurrency", "1")
    export = ("pauses", "--batch", "approval-in.csv", "--output", "review.csv")
    put("in.csv", "text\na\nbb\nccc\ndddd\neeeee\n")
    quoral("run", "flows.py:approval", "--input", '{"text": "other"}')
    assert f"quoral {' '.join(export)}" in quoral(*batch).err
    quoral(*export)
    rows = sheet("review.csv")
    assert [row["score"] for row in rows] == list("12345")
    assert list(rows[0])[3:] == ["score", "input_note", "accepts", "approved", "queue", "note"]
    rows[0].update(approved="Yes", queue="NOW", note="007")
    rows[1].update(approved="perhaps")
    rows[2].update(note="forgot")
    rows[4].update(approved="n")
    save("review.csv", [*rows, {**rows[4], "approved": "y"}, {**rows[0], "pause": "gone"}])
    assert "an answer that is not recorded" in quoral(*export).err

    ran = quoral("answer", "--each", "review.csv")

    assert ran.code == 1 and "2 answered, 4 refused, 1 left blank; without a worker, run the batch again" in ran.err
    for report in ("row 3: column 'approved'", "row 4: the answer does not fit", "row 7: pause", "row 8: no pause"):
        assert report in ran.err
    assert quoral(*batch).code == 3
    assert [(row["approved"], row["queue"], row["note"], row["status"]) for row in sheet()] == [
        ("true", "now", "007", "finished"),
        *[("", "", "", "paused")] * 3,
        ("false", "later", "", "finished"),
    ]


def test_a_question_that_is_asked_again_shows_the_refused_answer(quoral):
    put(
        "ask.py",
        "from typing import Annotated\nfrom pydantic import AfterValidator\nfrom quoral import *\n"
        "def even(n):\n    assert n % 2 == 0, 'must be even'\n    return n\n"
        "Even = Annotated[int, AfterValidator(even)]\n"
        "flow = Workflow('w', start(str).to(Question('pick', input=str, output=Even)).finish(int))\n",
    )
    run = ("run", "ask.py", "--input", '"which?"', "--id", "x")
    quoral(*run)
    quoral("pauses", "--output", "review.csv")
    save("review.csv", [{**row, "answer": "3"} for row in sheet("review.csv")])
    assert quoral("answer", "--each", "review.csv").code == 0
    quoral(*run)

    assert quoral("pauses", "--output", "review.csv").code == 0
    (row,) = sheet("review.csv")
    assert (row["input"], row["refused_answer"]) == ("which?", "3") and "must be even" in row["refusal"]
    assert "the answer 3 was refused" in quoral("pauses").out
    terminal = quoral.on_terminal(*run)
    terminal.expect("must be even")
    terminal.type("4\n")
    assert terminal.finish().json == 4


@pytest.mark.parametrize(
    ("ids", "advice"), [("a", "with: quoral run FILE --id a"), ("ab", "with each execution: quoral run FILE --id ID")]
)
def test_answers_to_executions_outside_a_batch_say_how_those_go_on(quoral, ids, advice):
    for id in ids:
        quoral("run", "flows.py:approval", "--input", '{"text": "x"}', "--id", id)
    quoral("pauses", "--output", "review.csv")
    save("review.csv", [{**row, "approved": "y"} for row in sheet("review.csv")])

    ran = quoral("answer", "--each", "review.csv")

    assert ran.code == 0 and advice in ran.err and "batch" not in ran.err


def test_a_list_of_pauses_that_is_cut_short_says_how_many_there_are(quoral):
    put("in.csv", "text\na\nb\nc\nd\n")
    quoral("run", "flows.py:approval", *TO_SHEET[2:])

    assert "the oldest 2 of 4; for all of them, add --limit 4" in quoral("pauses", "--limit", "2").err
    assert "--limit" not in quoral("pauses", "--limit", "4").err
