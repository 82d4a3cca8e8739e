"""`quoral check --store`, and files that have several versions of a workflow."""

from pathlib import Path

import pytest

from tests.cli.commands import quoral as quoral

STORE = "sqlite:///.quoral/quoral.db"
STEPS = """
from quoral import Question, Workflow, action, start

ask = Question("ask", input=int, output=int)

@action
def double(value: int) -> int:
    return value * 2
"""
OLD = 'old = Workflow("flow", start(int).to(ask).finish(int))\n'
AFTER = 'after = Workflow("flow", start(int).to(ask).to(double).finish(int))\n'
BEFORE = 'before = Workflow("flow", start(int).to(double).to(ask).finish(int))\n'


@pytest.fixture
def paused(quoral):
    for name, flows in {"old": OLD, "after": AFTER, "before": BEFORE, "both": OLD + BEFORE}.items():
        Path(f"{name}.py").write_text(STEPS + flows)
    for id in ("a", "b"):
        quoral("run", "old.py", "--id", id, "-i", "1")


@pytest.mark.parametrize("file", ["old.py", "after.py", "both.py", "both.py:flow"])
def test_code_that_fits_every_unfinished_execution_passes(quoral, paused, file):
    ran = quoral("check", file, "--store", STORE)
    assert (ran.code, "fits 2 of 2 unfinished executions" in ran.out) == (0, True)


def test_each_stranded_execution_is_listed_with_its_reason(quoral, paused):
    quoral("runs", "cancel", "b")
    ran = quoral("check", "before.py", "--store", STORE)
    assert ran.code == 1 and "stranded: a (flow, paused): start/double was added before ask\n" in ran.out
    report = quoral("check", "both.py:before", "--store", STORE, "--json").json
    assert (report["ok"], [each["id"] for each in report["stranded"]]) == (False, ["a"])


def test_executions_of_other_workflows_are_named_and_not_judged(quoral, paused):
    ran = quoral("check", "flows.py", "--store", STORE)
    assert ran.code == 0 and "not checked: 2 executions of flow" in ran.out


def test_a_store_that_does_not_exist_is_an_error_and_is_not_created(quoral):
    ran = quoral("check", "flows.py", "--store", "sqlite:///typo.db")
    assert ran.code != 0 and "there is no store" in ran.err and not Path("typo.db").exists()


def test_a_new_execution_goes_to_the_last_version(quoral, paused):
    quoral("run", "both.py", "--id", "c", "-i", "4")
    assert [pause["input"] for pause in quoral("pauses", "--json").json] == [1, 1, 8]


def test_a_run_continues_by_its_id_alone_under_code_that_fits(quoral, paused):
    quoral("answer", quoral("pauses", "--json").json[0]["id"], "4")
    assert "double was added before ask" in quoral("run", "before.py", "--id", "a").err
    assert quoral("run", "after.py", "--id", "a").json == 8
