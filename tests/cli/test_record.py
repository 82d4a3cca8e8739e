import json
import re
from pathlib import Path

import pytest

from tests.cli.commands import quoral as quoral

FLOW = """
from pathlib import Path
from pydantic import BaseModel
from quoral import Agent, Question, QuorumNotReachedError, Workflow, action, seconds, start, to
from quoral.testing import Reply, ScriptedModel

class Ticket(BaseModel):
    number: int

class Label(BaseModel):
    why: str
    team: str

def reply(request):
    if Path("down").exists() and request.step.name == "small" and request.input.number % 5 == 0:
        return Reply(status=400)
    with Path("calls.txt").open("a") as calls:
        print(request.input.number, file=calls)
    is_wrong = request.step.name == "small" and request.input.number % 4 == 0
    label = Label(why=request.step.name, team="bug" if is_wrong else "billing")
    return Reply(label, input_tokens=10, output_tokens=TOKENS * (1 if request.step.name == "small" else 3))

@action
def send(label: Label) -> str:
    Path("sent.txt").touch()
    return label.team

small, large = (Agent(name, input=Ticket, output=Label) for name in ("small", "large"))
review = Question("review", input=Ticket, output=Label)
vote = start(Ticket).parallel(small, large.times(2)).join_vote(key=lambda label: label.team, lead=2)
triage = Workflow("triage", vote.on_join_error(QuorumNotReachedError, to(review)).to(send).finish(str))
plain = Workflow("plain", start(Ticket).to(small).finish(Label))
app_options = {"model": ScriptedModel(default=reply)}
"""
RECORD = "record", "jury.py:triage", "--each", "rows.csv"


def write(tokens=100, labelled=range(40)):
    Path("jury.py").write_text(f"TOKENS = {tokens}" + FLOW)
    Path("rows.csv").write_text("number,gold\n" + "".join(f"{n},{'billing' * (n in labelled)}\n" for n in range(40)))


def test_it_states_the_cost_and_spends_nothing_until_that_is_accepted(quoral):
    write()
    ran = quoral(*RECORD, "--sample", "10")
    assert ran.code == 2 and "10 rows takes about 30 calls" in ran.err and "~$" in ran.err
    assert quoral.calls() == []


def test_on_a_terminal_it_asks(quoral):
    write()
    terminal = quoral.on_terminal(*RECORD, "--sample", "2")
    terminal.expect("Go on?")
    assert quoral.calls() == []
    terminal.type("y\n")
    assert terminal.finish().code == 0 and len(quoral.calls()) == 6


def test_every_branch_runs_and_nothing_after_the_vote_and_tune_reads_it(quoral):
    write()
    ran = quoral(*RECORD, "--yes")
    assert (ran.code, len(quoral.calls())) == (0, 120) and not Path("sent.txt").exists()
    command = ran.err.rpartition("with: quoral ")[2].split()
    found = quoral(*command, "--json", "--draws", "1").json
    assert (found["questions"], found["cost_unit"], found["held_out"]["accuracy"]) == (40, "usd", 100)
    assert found["panel"]["branches"] == ["large"]
    assert "One call of large is as good" in quoral(*command, "--draws", "1").out


def test_labelled_rows_come_first_and_a_larger_sample_pays_only_for_the_new_rows(quoral):
    write(labelled=(7, 8, 9))
    quoral(*RECORD, "--yes", "--sample", "3")
    assert set(quoral.calls()) == {"7", "8", "9"}
    assert "2 rows takes about 6 calls" in quoral(*RECORD, "--yes", "--sample", "5").err
    assert quoral(*RECORD, "--sample", "5").code == 0 and len(quoral.calls()) == 15


def test_it_stops_when_the_first_rows_cost_more_than_it_said(quoral):
    write(tokens=3000)
    ran = quoral(*RECORD, "--yes")
    assert (ran.code, len(quoral.calls())) == (1, 9) and "cost more than was stated" in ran.err
    assert quoral(*RECORD, "--yes").code == 0 and len(quoral.calls()) == 120


def test_a_branch_that_a_budget_stopped_is_not_taken_for_an_abstention(quoral):
    write()
    ran = quoral(*RECORD, "--yes", "--sample", "5", "--max-calls", "10")
    assert ran.code == 1 and "3 of 5 rows recorded" in ran.err and "--retry" in ran.err
    assert quoral("tune", "--json", "--draws", "1").json["questions"] == 3
    assert quoral(*RECORD, "--yes", "--sample", "5", "--max-calls", "99", "--retry").err.count(", 5 calls") == 1
    assert quoral("tune", "--json", "--draws", "1").json["questions"] == 5


def test_answers_that_the_recordings_budget_cut_short_add_nothing_to_a_steps_cost(quoral):
    write(tokens=500)
    assert quoral(*RECORD, "--yes", "--sample", "6", "--max-tokens", "9000").code == 1
    assert quoral(*RECORD, "--yes", "--sample", "6", "--max-tokens", "900000", "--retry").code == 0
    assert len(quoral.calls()) > 18
    quoral(*RECORD, "--yes", "--sample", "6", "--id", "free")
    costs = [
        {
            score["name"]: score["cost"]
            for score in quoral("tune", "--json", "--draws", "1", "--batch", id).json["scores"]
        }
        for id in ("free", "triage-recording-rows.csv")
    ]
    assert costs[0] == pytest.approx(costs[1])


def test_failed_calls_are_reported_and_a_retry_makes_only_those(quoral):
    write()
    Path("down").touch()
    ran = quoral(*RECORD, "--yes")
    assert (ran.code, len(quoral.calls())) == (1, 112) and "small failed 8 times" in ran.err
    ran = quoral("tune", "--json", "--draws", "1")
    assert ran.json["questions"] == 40 and "small failed 8 times" in ran.err
    Path("down").unlink()
    assert quoral(*RECORD, "--yes").code == 1 and len(quoral.calls()) == 112
    ran = quoral(*RECORD, "--yes", "--retry")
    assert (ran.code, len(quoral.calls())) == (0, 120) and ", 8 calls in this run" in ran.err
    assert "failed" not in quoral("tune", "--draws", "1").err


def test_a_question_that_was_recorded_twice_counts_once(quoral):
    write()
    for id, size in [("one", "6"), ("two", "4")]:
        quoral(*RECORD, "--yes", "--sample", size, "--id", id)
    for labels in [(), ("--gold", "rows.csv")]:
        ran = quoral("tune", "--json", "--draws", "1", *labels)
        assert ran.json["questions"] == 6 and "Left out 4 of 10" in ran.err and "2 batches (one, two)" in ran.err
    assert "34 of 40 labels are for no vote" in ran.err


def test_votes_that_ran_every_branch_only_because_they_were_contested_bound_no_error(quoral):
    write()
    Path("jury.py").write_text(Path("jury.py").read_text().replace("lead=2", "agree=2"))
    quoral("run", "jury.py:triage", "--each", "rows.csv")
    ran = quoral("tune", "--gold", "rows.csv", "--max-error", "30%")
    assert ran.code == 2 and "only the contested votes ran every branch" in ran.err


def test_a_continued_batch_reports_only_what_it_spent_itself(quoral):
    write()
    run = "run", "jury.py:triage", "--each", "rows.csv"
    assert ", 80 calls" in quoral(*run).err
    for pause in quoral("pauses", "--json").json:
        quoral("answer", pause["id"], json.dumps({"why": "I read it", "team": "billing"}))
    ran = quoral(*run)
    assert "40 finished" in ran.err and "$" not in ran.err


def test_a_batch_that_spends_again_tells_this_run_from_all_its_runs(quoral):
    write()
    run, lines = ("run", "jury.py:triage", "--each", "rows.csv"), Path("rows.csv").read_text().splitlines(keepends=True)
    Path("rows.csv").write_text("".join(lines[:4]))
    assert ", 6 calls;" in quoral(*run).err
    Path("rows.csv").write_text("".join(lines[:6]))
    ran = quoral(*run)
    assert ", 4 calls in this run" in ran.err
    assert re.search(r"all runs of the batch, as a budget counts them: \$[\d.]+, 10 calls", ran.err)


def test_a_workflow_without_a_vote_is_refused(quoral):
    write()
    ran = quoral("record", "jury.py:plain", "--each", "rows.csv", "--yes")
    assert ran.code == 2 and "has no .join_vote" in ran.err


@pytest.fixture
def reviewed(quoral):
    write()
    quoral(*RECORD, "--yes")
    quoral("run", "jury.py:triage", "--each", "rows.csv")
    for pause in quoral("pauses", "--json").json:
        assert quoral("answer", pause["id"], json.dumps({"why": "I read it", "team": "billing"})).code == 0
    quoral("run", "jury.py:triage", "--each", "rows.csv")
    return lambda *options: quoral("tune", "--workflow", "triage-recording", "--draws", "1", *options)


def test_answers_of_people_label_the_same_inputs_but_contested_ones_bound_no_error(reviewed):
    ran = reviewed("--gold-from", "review", "--json")
    accuracy = {score["name"]: score["accuracy"] for score in ran.json["scores"]}
    assert (ran.json["questions"], accuracy["one call of small"], accuracy["one call of large"]) == (10, 0, 100)
    assert "People answered 10 of 40" in ran.err and ran.json["panel"] is None
    assert "needs labels for a random sample" in reviewed("--gold-from", "review", "--max-error", "0.3").err
    assert "people answered 'review'" in reviewed("--gold-from", "approve").err
