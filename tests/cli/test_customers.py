"""Tags, keyed budgets and threads on the command, and `spend`."""

import json
from pathlib import Path

import pytest

from quoral import Budget
from quoral.cli.hosting import hosted_app
from quoral.cli.loading import load_workflow
from tests.cli.commands import quoral as quoral

FLOW = """
from quoral import Agent, Price, Workflow, start
from quoral.testing import Reply, ScriptedModel

reply = Agent("reply", input=str, history=True, settings={"max_tokens": 100})
chat = Workflow("chat", start(str).to(reply).finish(str))
script = ScriptedModel(
    default=lambda request: Reply(str(len(request.messages)), output_tokens=100), price=Price(input=0, output=1000)
)
app_options = {"model": script}
"""


@pytest.fixture
def chat(quoral):
    Path("chat.py").write_text(FLOW)
    return lambda *options: quoral("run", "chat.py", *([] if "--each" in options else ["-i", '"hi"']), *options)


def test_runs_and_pauses_are_listed_by_tag(quoral):
    for id in ("acme", "initech"):
        quoral("run", "flows.py:approval", "--id", id, "-i", json.dumps({"text": id}), "--tag", f"customer={id}")
    [run] = quoral("runs", "list", "--tag", "customer=acme", "--json").json
    [pause] = quoral("pauses", "--tag", "customer=initech", "--json").json

    assert (run["id"], run["tags"], pause["execution_id"]) == ("acme", {"customer": "acme"}, "initech")


def test_spend_is_totalled_by_tag_and_period(quoral, chat):
    Path("rows.jsonl").write_text('"a"\n"b"\n')
    chat("--each", "rows.jsonl", "--tag", "customer=acme")
    chat("--tag", "customer=initech")
    quoral("runs", "prune", "--older-than", "0s")
    totals = quoral("spend", "--tag", "customer", "--json").json
    table = quoral("spend", "--tag", "customer=initech", "--per", "month").out.splitlines()

    assert [(row["value"], row["calls"], float(row["usd"])) for row in totals] == [
        ("acme", 2, 0.2),
        ("initech", 1, 0.1),
    ]
    assert table[0].split() == ["CUSTOMER", "MONTH", "CALLS", "TOKENS", "COST"]
    assert [(line.split()[0], line.split()[1][-3:]) for line in table[1:]] == [("initech", "-01")]
    assert quoral("spend", "--tag", "customer", "--until", "2020-01-01", "--json").json == []


def test_a_thread_and_a_keyed_budget_hold_from_one_command_to_the_next(quoral, chat):
    runs = [chat("--thread", "t", "--max-calls", "2", "--budget-key", "acme") for _ in range(3)]

    assert [run.json for run in runs[:2]] == ["1", "3"]
    assert runs[2].code == 1
    assert "was not started" in runs[2].err
    assert len(quoral("runs", "list", "--thread", "t", "--json").json) == 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["runs", "list", "--tag", "acme"], "NAME=VALUE"),
        (["pauses", "--tag", "a=1", "--tag", "a=2"], "given twice"),
        (["spend", "--tag", "a", "--since", "monday"], "--since takes a date"),
        (["run", "flows.py:echo", "--budget-key", "acme"], "needs a limit"),
        (["run", "flows.py:echo", "--max-calls", "1", "--budget-per", "day"], "needs --budget-key"),
        (["run", "flows.py:echo", "--each", "rows.csv", "--thread", "t"], "--thread"),
    ],
)
def test_misuse_is_named(quoral, arguments, said):
    ran = quoral(*arguments)
    assert (ran.code, said in ran.err) == (2, True)


def test_a_keyed_budget_leaves_the_workflows_limit_in_force_and_outlasts_a_retry_that_raises_it(quoral, chat):
    steps = '.to(reply).to(Agent("b", input=str)).to(Agent("c", input=str)).finish(str), budget=Budget(calls=1))'
    Path("chat.py").write_text("from quoral import Budget" + FLOW.replace(".to(reply).finish(str))", steps))
    first = chat("--id", "r", "--max-calls", "2", "--budget-key", "acme", "--tag", "customer=acme")
    retried = chat("--id", "r", "--retry", "--max-calls", "50")

    assert (first.code, "'acme'" in first.err) == (1, False)
    assert (retried.code, "The budget of 'acme'" in retried.err) == (1, True)
    assert "leave out --budget-key" in first.err and "give it with --budget-key 'acme'" in retried.err
    assert [row["calls"] for row in quoral("spend", "--tag", "customer", "--json").json] == [2]


@pytest.mark.parametrize(("key", "applied"), [("acme", {None: 50, "acme": 1}), (None, {None: 50})])
async def test_a_workers_budget_options_take_the_place_only_of_the_files_plain_budget(tmp_path, key, applied):
    file = tmp_path / f"defaults_{key}.py"
    file.write_text(f"from quoral import Budget{FLOW}app_options['budget'] = Budget(calls=1, key={key!r})")
    workflow = load_workflow(str(file))
    async with hosted_app([str(file)], [workflow], store="memory", budget=Budget(calls=50)) as app:
        started = await app.store.read_start((await app.execute(workflow, "hi")).id)

    assert {each.key: each.limit.calls for each in started.terms.budgets} == applied
