"""A rerun of a batch keeps what people typed, pays for nothing twice, and passes off no old result as new."""

import json
from pathlib import Path

import pytest

from tests.cli.commands import quoral as quoral
from tests.cli.commands import wait_until
from tests.cli.test_sheets import JURY, TO_SHEET, put, save, sheet

COSTS = """
from decimal import Decimal
from pydantic import BaseModel
from quoral import Question, Workflow, action, start

class Cost(BaseModel):
    text: str
    amount: Decimal = Decimal(0)
    n: float = 0

@action
def book(cost: Cost) -> str:
    with open("calls.txt", "a") as file:
        print(cost.text, file=file)
    return f"{cost.amount} {cost.n}"

flow = Workflow("costs", start(Cost).to(book).finish(str))
price = Workflow("price", start(Cost).to(Question("price", input=Cost, output=Decimal)).finish(Decimal))
name = Workflow("name", start(Cost).to(Question("name", input=Cost, output=str)).finish(str))
"""
BOOK = ("run", "costs.py:flow", *TO_SHEET[2:])
KEY = ("--key", "id")
PRUNE = ("runs", "prune", "--older-than", "0s")


@pytest.fixture(autouse=True)
def costs(quoral):
    put("costs.py", COSTS)


def column(name, **options):
    return [row[name] for row in sheet(**options)]


def type_in(name, *cells):
    save("out.csv", [{**row, name: cell} for row, cell in zip(sheet(), cells, strict=True)])


@pytest.mark.parametrize("key", [(), KEY])
@pytest.mark.parametrize("name", ["gold", "added", "output"])
def test_typed_cells_stay_on_finished_and_invalid_rows(quoral, name, key):
    put("in.csv", "id,text,n,gold\n1,a,1,\n2,b,x,\n")
    quoral(*BOOK, *key)
    type_in(name, "mine", "also")

    for _ in range(2):
        quoral(*BOOK, *key)
        assert column(name) == ["mine", "also"] and column("status") == ["finished", "invalid"]


@pytest.mark.parametrize(("key", "expected"), [(KEY, ["", "mine"]), ((), ["", "", "mine"])])
@pytest.mark.parametrize("name", ["gold", "added"])
def test_a_cell_typed_on_an_invalid_row_outlives_the_correction(quoral, name, key, expected):
    put("in.csv", "id,text,n,gold\n1,a,1,\n2,b,x,\n")
    quoral(*BOOK, *key)
    type_in(name, "", "mine")
    put("in.csv", "id,text,n,gold\n1,a,1,\n2,b,2,\n")

    assert quoral(*BOOK, *key).code == 0 and column(name) == expected


def test_a_typed_cell_that_the_input_replaces_is_reported(quoral):
    put("in.csv", "text,gold\na,x\n")
    quoral(*BOOK)
    type_in("gold", "mine")

    assert "replaced 1 cell of out.csv: 'mine'" in quoral(*BOOK).err and column("gold") == ["x"]


def test_a_kill_keeps_what_was_typed_on_an_unfinished_row(quoral):
    put("in.csv", "text\nfail\n")
    quoral(*TO_SHEET, "--max-concurrency", "1")
    save("out.csv", [{**sheet()[0], "status": "failed", "note": "mine"}])
    put("in.csv", "text\nhang\nfail\n")
    process = quoral.spawn(*TO_SHEET, "--max-concurrency", "1")
    wait_until(Path("hanging").exists)
    process.kill()
    process.wait()

    assert column("note") == ["mine"]


@pytest.mark.parametrize(("name", "kept"), [("output", 2), ("gold", 2), (None, 1)])
def test_a_row_whose_input_is_gone_leaves_only_if_the_store_gives_the_same(quoral, name, kept):
    put("in.csv", "text,gold\na,\nb,\n")
    quoral(*BOOK)
    if name:
        type_in(name, sheet()[0][name], "mine")
    put("in.csv", "text,gold\na,\n")

    assert quoral(*BOOK).code == 0 and len(sheet()) == kept


def test_a_finished_row_stays_if_the_store_has_only_a_failure(quoral):
    put("in.csv", "text\na\nb\n")
    quoral(*BOOK, "--store", "memory")
    put("broken.py", COSTS.replace('return f"', 'return 1 / 0 and f"'))
    quoral("run", "broken.py:flow", "--each", "in.csv")
    put("in.csv", "text\na\n")

    quoral(*BOOK)

    assert column("status") == ["finished", "finished"]


def test_a_short_last_row_with_a_line_end_was_not_cut_by_a_kill(quoral):
    put("in.csv", "text\na\nb\n")
    quoral(*BOOK, "--store", "memory")
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().removesuffix(b",\r\n") + b"\r\n")
    put("in.csv", "text\na\n")

    assert quoral(*BOOK, "--store", "memory").code == 0 and column("text") == ["a", "b"]


@pytest.mark.parametrize(("key", "is_pruned"), [((), False), (KEY, False), (KEY, True)])
def test_saving_again_without_trailing_zeros_runs_nothing(quoral, key, is_pruned):
    put("in.csv", "id;text;amount;n\n1;a;1,50;1,0\n2;b;4,0;2,50\n")
    quoral(*BOOK, *key)
    if is_pruned:
        quoral(*PRUNE)
    put("in.csv", "id;text;amount;n\n1;a;1,5;1\n2;b;4;2,5\n")

    assert quoral(*BOOK, *key).code == 0 and len(quoral.calls()) == len(sheet(delimiter=";")) == 2


@pytest.mark.parametrize(
    ("text", "mark", "is_pruned"),
    [("id;text;n\n1;a;1.234\n", "comma", False), ("id;text\n1;a\n", "point", False), ("id;text\n1;a\n", "point", True)],
)
def test_a_key_does_not_keep_its_result_when_its_cells_are_read_otherwise(quoral, text, mark, is_pruned):
    put("in.csv", "id;text;n\n1;a;1.234\n")
    quoral(*BOOK, *KEY, "--decimal", "point")
    if is_pruned:
        quoral(*PRUNE)
    put("in.csv", text)

    assert "its key has a result for another input" in quoral(*BOOK, *KEY, "--decimal", mark).err


@pytest.mark.parametrize(
    ("first", "id", "second", "cause"),
    [(KEY, "007", (), "ran with --key"), ((), "007", KEY, "ran without --key"), (KEY, "7", KEY, "'7' was '007'")],
)
def test_rows_are_not_paid_for_again_under_other_keys(quoral, first, id, second, cause):
    put("in.csv", "id,text\n007,a\n")
    quoral(*BOOK[:-2], *first)
    put("in.csv", f"id,text\n{id},a\n")

    ran = quoral(*BOOK[:-2], *second)

    assert ran.code == 2 and cause in ran.err and quoral.calls() == ["a"]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_pruned_rows_of_another_revision_are_refused_unless_retried(quoral, output):
    options = "--each", "in.csv", "--output", output
    put("in.csv", "text\na\n")
    put("new.py", COSTS.replace("finish(str))", 'finish(str), version="2")'))
    quoral("run", "costs.py:flow", *options)
    quoral(*PRUNE)
    assert "give a new --id and --output" in quoral("run", "costs.py:flow", *options).err

    ran = quoral("run", "new.py:flow", *options)

    assert ran.code == 2 and "has changed since" in ran.err
    assert quoral("run", "new.py:flow", *options, "--retry").code == 0 and quoral.calls() == ["a"]


def test_pruned_rows_of_an_unchanged_agent_are_kept_and_of_another_prompt_refused(quoral):
    source = (
        "from quoral import *\nfrom quoral.testing import ScriptedModel\n"
        "agent = Agent('say', input=str, output=str, instructions='Be brief.')\n"
        "flow = Workflow('w', start(str).to(agent).finish(str))\n"
        "app_options = {'model': ScriptedModel({agent: ['hi']})}\n"
    )
    put("old.py", source)
    put("new.py", source.replace("brief", "kind"))
    put("in.csv", "input\na\n")
    quoral("run", "old.py", *TO_SHEET[2:])
    quoral(*PRUNE)

    assert "1 row came from an earlier run" in quoral("run", "old.py", *TO_SHEET[2:]).err
    assert "has changed since" in quoral("run", "new.py", *TO_SHEET[2:]).err


def test_files_that_differ_in_their_extension_are_separate_batches(quoral):
    put("in.csv", "text\na\n")
    put("in.jsonl", '{"text": "a"}\n')

    assert [quoral(*BOOK[:3], name).rows[0]["id"].partition(":")[0] for name in ("in.csv", "in.jsonl")] == [
        "costs-in.csv",
        "costs-in",
    ]


def test_json_names_match_as_columns_do_and_a_nan_spoils_only_its_row(quoral):
    put("in.json", '[{"text": "a", "n": NaN},\n {"Text": "b", "N": 2, "Amount": "0.10"}]')

    ran = quoral(*BOOK[:3], "in.json")

    assert [row["output"] for row in ran.rows] == ["0.10 2.0"] and "item 1: a number is NaN" in ran.err


def test_messages_name_a_bad_decimal_cell_and_not_the_key_column(quoral):
    put("in.csv", "id,text,amount\n1,a,1\n2,b,drei\n")

    ran = quoral(*BOOK, *KEY)

    assert "row 3: column 'amount': 'drei' is not valid: Input should be a valid decimal\n" in ran.err
    assert "not read" not in ran.err


def test_json_lines_are_not_written_under_the_name_of_json(quoral):
    put("in.csv", "text\na\n")

    assert quoral(*BOOK[:-1], "out.json").code == 2 and not quoral.calls()


def test_a_review_follows_the_decimal_mark_and_refuses_text_for_a_decimal(quoral):
    export = ("pauses", "--batch", "price-in.csv", "--output", "review.csv", "--decimal", "comma")
    put("in.csv", "text;amount\na;1,5\nb;3,125\n")
    assert " ".join(export) in quoral("run", "costs.py:price", *TO_SHEET[2:], "--max-concurrency", "1").err
    quoral(*export)
    rows = sheet("review.csv", delimiter=";")
    assert [(row["amount"], row["accepts"]) for row in rows] == [("1,5", "number"), ("3,125", "number")]
    save("review.csv", [{**rows[0], "answer": "2,5"}, {**rows[1], "answer": "drei"}])

    ran = quoral("answer", "--each", "review.csv")

    assert "1 answered, 1 refused" in ran.err and "'drei' is not a number" in ran.err
    assert "1 of the refused rows had been answered before" in quoral("answer", "--each", "review.csv").err


def test_an_answer_loses_the_apostrophe_that_guards_a_formula(quoral):
    put("in.csv", "text\n=b\n")
    quoral("run", "costs.py:name", "--each", "in.csv")
    quoral("pauses", "--output", "review.csv")
    save("review.csv", [{**row, "answer": row["text"]} for row in sheet("review.csv")])
    quoral("answer", "--each", "review.csv")

    assert quoral("run", "costs.py:name", "--each", "in.csv").rows[0]["output"] == "=b"


def test_a_batch_that_stops_at_a_bad_key_says_that_a_rerun_alone_cannot_help(quoral):
    put(
        "down.py",
        "from quoral import *\n@action\ndef call(text: str) -> str:\n    raise ProviderUnreachableError('bad key')\n"
        "flow = Workflow('w', start(str).to(call).finish(str))\n",
    )
    put("in.csv", "input\na\n")

    assert "will stop there again until its cause is fixed" in quoral("run", "down.py", "--each", "in.csv").err


def test_the_tally_of_a_vote_on_models_is_json_only_once(quoral):
    put("jury.py", JURY.replace("key=lambda label: label.text", ""))
    put("in.csv", "text\na\n")
    quoral("run", "jury.py", *TO_SHEET[2:])

    assert json.loads(sheet()[0]["tally"]) == [[{"score": "0.5", "text": "=a"}, 2]]


@pytest.mark.parametrize(
    ("row", "key", "cause"),
    [("1.23457E+15,r,a", "id", "has rounded"), ("1234567890123456,r,a", "ref", "is gone"), ("7,r,a", "id", "is gone")],
)
def test_a_row_is_not_paid_for_again_under_another_key(quoral, row, key, cause):
    put("in.csv", "id,ref,text\n1234567890123456,r,a\n")
    quoral(*BOOK, *KEY)
    put("in.csv", f"id,ref,text\n{row}\n")

    ran = quoral(*BOOK, "--key", key)

    assert ran.code != 0 and cause in ran.err
    assert column("id") == ["1234567890123456"] and Path("calls.txt").read_text() == "a\n"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("2,a 3,c", [("2", "for2"), ("3", "for3"), ("1", "for1")]),
        ("2,a 1,a 3,c", [("2", "for2"), ("1", "for1"), ("3", "for3")]),
        ("0,a 1,a 2,a 3,c", [("0", ""), ("1", "for1"), ("2", "for2"), ("3", "for3")]),
    ],
)
def test_a_typed_cell_stays_with_its_row_among_equal_inputs(quoral, rows, expected):
    put("in.csv", "id,text\n1,a\n2,a\n3,c\n")
    quoral(*BOOK)
    type_in("note", "for1", "for2", "for3")
    put("in.csv", "\n".join(["id,text", *rows.split()]))

    for _ in range(2):
        assert quoral(*BOOK).code == 0
        assert list(zip(column("id"), column("note"), strict=True)) == expected
    assert len(Path("calls.txt").read_text().split()) == len(expected)


RACE = """
from quoral import Agent, Price, ProviderLimits, Workflow, seconds, start
from quoral.testing import Reply, ScriptedModel

script = {"quick": Reply("a", delay=seconds(0.05)), "slow": Reply("b", delay=seconds(60))}
model = ScriptedModel(script, price=Price(input=3, output=15))
app_options = {"model": model, "limits": {"scripted": ProviderLimits(bills_cancelled_calls=BILLS)}}
racers = [Agent(name, input=str, output=str, settings={"max_tokens": 4000}) for name in script]
flow = Workflow("race", start(str).parallel(*racers).join_quorum(min=1).finish(list[str]))
"""


@pytest.mark.parametrize("bills", [True, False])
def test_a_batch_ends_by_saying_what_the_budget_holds_for_calls_that_were_cut_off(quoral, bills):
    put("race.py", RACE.replace("BILLS", str(bills)))
    put("in.csv", "input\na\n")

    ran = quoral("run", "race.py:flow", "--each", "in.csv", "--max-usd", "5")

    assert ran.code == 0, ran.err
    assert ("the budget holds $0.06 more for calls that were cut off or lost in a crash" in ran.err) == bills
