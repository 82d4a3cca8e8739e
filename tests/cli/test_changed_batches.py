"""`--reuse`, `--redo` and `--keep`."""

import json
from pathlib import Path

import pytest

from tests.cli.commands import quoral as quoral
from tests.cli.commands import wait_until
from tests.cli.test_sheets import put, save, sheet

JURY = """
from quoral import Agent, Question, Workflow, start
from quoral.testing import ScriptedModel

def reply(request):
    with open("calls.txt", "a") as file:
        print(request.name, file=file)
    return request.instructions

jurors = [Agent(f"juror{n}", input=str, instructions=text) for n, text in enumerate("ab" + THIRD)]
jury = Workflow("jury", start(str).parallel(*jurors).join().finish(list[str]))
ask = Question("go", input=str, output=bool)
gated = Workflow("gated", start(str).to(ask).parallel(*jurors).join().finish(list[str]))
app_options = {"model": ScriptedModel(default=reply)}
"""


@pytest.fixture(autouse=True)
def juries(quoral):
    put("old.py", JURY.replace("THIRD", "'c'"))
    put("new.py", JURY.replace("THIRD", "'d'"))
    put("in.csv", "text\nx\ny\n")


def paid():
    """The calls since the last look."""
    path = Path("calls.txt")
    count = len(path.read_text().split()) if path.exists() else 0
    path.unlink(missing_ok=True)
    return count


def each(quoral, file, *options, output="out.csv"):
    return quoral("run", f"{file}.py:jury", "--each", "in.csv", "--output", output, *options)


def rows(output):
    return (
        sheet(output)
        if output.endswith("csv")
        else [json.loads(line) for line in Path(output).read_text().splitlines()]
    )


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_changed_batch_stops_then_keeps_or_redoes_its_rows(quoral, output):
    each(quoral, "old", output=output)
    before, _ = Path(output).read_bytes(), paid()
    put("in.csv", "text\nx\ny\nz\n")
    refused = each(quoral, "new", output=output)
    assert (refused.code, paid(), Path(output).read_bytes()) == (2, 0, before)
    assert all(words in refused.err for words in ("2 rows", "the prompt of juror2", "--redo", "--keep"))
    assert (each(quoral, "new", "--keep", output=output).code, paid()) == (0, 3)
    old, same, new = (row["revision"] for row in rows(output))
    assert old == same != new
    redone = each(quoral, "new", "--redo", output=output)
    assert (redone.code, paid(), "4 calls reused" in redone.err) == (0, 2, True)
    assert [row["revision"] for row in rows(output)] == [new] * 3
    assert (each(quoral, "new", output=output).code, paid()) == (0, 0)


def test_redo_keeps_what_was_typed_beside_a_row(quoral):
    each(quoral, "old")
    save("out.csv", [{**row, "note": note} for row, note in zip(sheet(), ["mine", ""], strict=True)])
    assert each(quoral, "new", "--redo").code == 0
    assert Path("out.csv").read_text().count("mine") == 1
    assert len(sheet()) == 2


def test_pruned_rows_get_the_same_choice(quoral):
    each(quoral, "old")
    quoral("runs", "prune", "--older-than", "0s")
    refused, _ = each(quoral, "new"), paid()
    assert (refused.code, "2 rows" in refused.err, "--redo" in refused.err) == (2, True, True)
    assert (each(quoral, "new", "--keep").code, paid()) == (0, 0)
    assert (each(quoral, "new", "--redo").code, paid(), len(sheet())) == (0, 6, 2)


def test_a_new_batch_reuses_another(quoral):
    each(quoral, "old", "--id", "first")
    paid()
    assert (each(quoral, "new", "--id", "second", "--reuse", "first", output="second.csv").code, paid()) == (0, 2)
    missing = each(quoral, "new", "--id", "third", "--reuse", "typo", output="third.csv")
    assert (missing.code, "cannot reuse 'typo'" in missing.err, Path("third.csv").exists()) == (2, True, False)


def test_a_worker_in_another_process_goes_on_reusing(quoral):
    quoral("run", "old.py:jury", "--input", '"x"', "--id", "first")
    paid()
    assert quoral("run", "new.py:gated", "--input", '"x"', "--id", "second", "--reuse", "first").code == 3
    quoral("answer", quoral("pauses", "--json").json[0]["id"], "yes")
    quoral.spawn("worker", "new.py")
    wait_until(lambda: quoral("runs", "show", "second", "--json").json["status"] == "finished")
    assert (paid(), quoral("runs", "show", "second", "--json").json["spend"]["reused_calls"]) == (1, 2)


@pytest.mark.parametrize("options", [("--redo",), ("--each", "in.csv", "--redo", "--keep")])
def test_a_choice_that_makes_no_sense_is_refused(quoral, options):
    assert (quoral("run", "old.py:jury", *options).code, paid()) == (2, 0)


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize(("most_calls", "kept"), [("6", "2 rows"), ("7", "1 row")])
def test_a_redo_that_fails_leaves_the_earlier_result_in_the_output(quoral, output, most_calls, kept):
    each(quoral, "old", "--max-calls", most_calls, output=output)
    failed = each(quoral, "new", "--redo", output=output)
    assert (failed.code, f"keeps the earlier result of {kept}" in failed.err) == (1, True)
    assert [row["status"] for row in rows(output)] == ["finished"] * 2
    assert each(quoral, "new", "--redo", "--retry", "--max-calls", "8", output=output).code == 0
    assert (["d" in str(row["output"]) for row in rows(output)], paid()) == ([True] * 2, 8)


def test_the_successor_of_a_row_wins_after_a_redo_was_killed(quoral):
    each(quoral, "old", output="out.jsonl")
    before = Path("out.jsonl").read_text()
    each(quoral, "new", "--redo", output="out.jsonl")
    after = Path("out.jsonl").read_text()
    put("out.jsonl", before + after)
    assert each(quoral, "new", "--keep", output="out.jsonl").code == 0
    assert rows("out.jsonl") == [json.loads(line) for line in after.splitlines()]
