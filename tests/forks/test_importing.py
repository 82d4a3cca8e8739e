"""An export loads whole, charges nothing, and is refused if it is damaged."""

import json
from math import inf
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from quoral import App, Budget, Context, ExecutionConflictError, InputError, Workflow, action, start
from quoral.app.exports import export_json, import_export, read_export
from quoral.cli.output import json_text
from quoral.testing import ScriptedModel, replay
from tests.cli.commands import quoral as quoral
from tests.forks.flows import ask, writer

child = Workflow("child", start(int).to(writer).to(ask).finish(int))
flow = Workflow("flow", start(int).to(child, placement="any_instance").finish(int))
CODE = """
from quoral import Workflow, action, start

@action
def first(value: int) -> int:
    return value + 1

@action
def divisor(value: int) -> int:
    return {}

@action
def divide(value: int) -> float:
    return 1 / value

child = Workflow("child", start(int).to(first).finish(int))
flow = Workflow("flow", start(int).to(child).to(divisor).to(divide).finish(float))
"""


async def test_an_import_reads_the_same_goes_on_and_charges_no_key_or_tag(address, export):
    budget = Budget(calls=1, key="acme")
    async with App(store="memory", model=ScriptedModel(default="text")) as app:
        old = await app.execute(flow, 1, id="old", tags={"customer": "acme"}, budget=budget, thread="chat")
        record = read_export(await export(app, "old"))
    async with App(store=address, model=ScriptedModel(default="text"), workflows=[flow]) as app:
        assert [await import_export(app.store, record) for _ in range(2)] == [True, False]
        loaded = await app.get("old")
        assert (loaded.status, loaded.spend.usd, loaded.tags) == ("paused", old.spend.usd, old.tags)
        assert (await app.store.summary("old")).spend.calls == 1
        assert await app.store.tag_spend("customer") == [] and await app.store.thread_head("chat") is None
        assert await app.store.list_ready(None, now=inf, limit=9) == []
        assert (await app.execute(flow, 1, budget=budget)).spend.calls == 1
        assert (await (await app.resume(loaded.pauses[0].id, 5)).result()).output == 5


async def test_an_id_that_is_in_use_is_refused(export):
    async with App(store="memory", model=ScriptedModel(default="text")) as app:
        await app.execute(flow, 1, id="old")
        record = read_export(await export(app, "old"))
    async with App(store="memory", model=ScriptedModel(default="text")) as app:
        await app.execute(flow, 2, id="old")
        with pytest.raises(ExecutionConflictError, match="already has an execution 'old'"):
            await import_export(app.store, record)
        assert len(await app.store.summaries(with_children=True)) == 2


class Login(BaseModel):
    password: str = Field("", exclude=True)
    _token: str = ""


@action
async def log_in(login: Login, context: Context) -> int:
    context.state.password, context.state._token = "SECRET 2", "SECRET 3"
    return len(login.password)


async def test_private_and_excluded_fields_are_exported_only_on_request(export):
    logging_in = Workflow("logging_in", start(Login).to(log_in).finish(int), state=Login)
    async with App(store="memory") as app:
        await app.execute(logging_in, Login(password="SECRET 1"), id="old")
        path, whole = await export(app, "old"), await export_json(app.store, "old", with_private=True)
    assert "SECRET" not in path.read_text()
    with pytest.raises(InputError, match="export it again with --with-private"):
        read_export(path)
    path.write_text(json_text(whole))
    assert (await replay(logging_in, path)).output == 8


@pytest.fixture
def exported(quoral):
    Path("broken.py").write_text(CODE.format(0))
    Path("fixed.py").write_text(CODE.format("value"))
    assert quoral("run", "broken.py", "--id", "old", "-i", "1", "--store", "sqlite:///live.db").code == 1
    return quoral("runs", "export", "old", "--store", "sqlite:///live.db").json


def test_a_failure_from_another_store_is_forked_with_the_fix(quoral, exported):
    Path("old.json").write_text(json.dumps(exported, indent=3))
    assert quoral("runs", "import", "old.json", "--json").json == {"id": "old", "executions": 2, "is_new": True}
    planned = quoral("runs", "fork", "old", "fixed.py", "--from", "divisor", "--dry-run", "--json")
    assert planned.json["repeated_actions"] == ["divisor", "divide"]
    assert len(quoral("runs", "list", "--json").json) == 1
    ran = quoral("runs", "fork", "old", "fixed.py", "--from", "divisor", "--new-id", "new")
    assert (ran.code, ran.json, "actions that run again: divisor, divide\n" in ran.err) == (0, 0.5, True)
    assert quoral("runs", "fork", "old", "fixed.py", "--from", "divide").code == 1
    assert quoral("runs", "fork", "old", "fixed.py", "--from", "nothing").code == 2


def test_the_command_says_when_it_leaves_private_fields_out(quoral):
    Path("hiding.py").write_text(
        "from pydantic import BaseModel, Field\n"
        "from quoral import Workflow, start\n"
        "class Login(BaseModel):\n"
        "    password: str = Field('', exclude=True)\n"
        "flow = Workflow('flow', start(Login).finish(Login))\n"
    )
    assert quoral("run", "hiding.py", "--id", "old", "-i", '{"password": "SECRET"}').code == 0
    shared, whole = quoral("runs", "export", "old"), quoral("runs", "export", "old", "--with-private")
    assert "SECRET" not in json.dumps(shared.json) and "--with-private" in shared.err
    assert "SECRET" in json.dumps(whole.json) and not whole.err


def changed(document, **journals):
    return json.dumps({**document, "journals": {**document["journals"], **journals}})


def in_format_1(document, events):
    return json.dumps({"id": "old", "format": 1, "journals": {"old": events}})


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda whole: json.dumps(whole)[:-200], "is cut short"),
        (lambda whole: "<html>", "is not a JSON export"),
        (lambda whole: '{"id": "old"}', "is not a JSON export"),
        (lambda whole: "[" * 100_000, "is not a JSON export"),
        (lambda whole: json.dumps({**whole, "format": 99}), "in format 99"),
        (lambda whole: json.dumps({**whole, "checksum": ""}), "checksum"),
        (lambda whole: json.dumps(whole).replace('"output": 2', '"output": 3'), "checksum"),
        (lambda whole: changed(whole, old=whole["journals"]["old"][:-1]), "checksum"),
        (lambda whole: json.dumps({**whole, "input": 2}), "checksum"),
        (lambda whole: json.dumps({**whole, "format": 1, "checksum": ""}), "checksum"),
        (lambda whole: json.dumps(whole, sort_keys=True), "its keys were reordered"),
        (lambda whole: in_format_1(whole, whole["journals"]["old"]), "is missing"),
        (lambda whole: in_format_1(whole, [{"type": "other"}]), "damaged"),
    ],
)
def test_a_damaged_or_foreign_export_is_refused_by_name_and_stores_nothing(quoral, exported, damage, problem):
    Path("bad.json").write_text(damage(exported))
    ran = quoral("runs", "import", "bad.json")
    assert (ran.code, ran.err.startswith("error: bad.json is"), problem in ran.err) == (2, True, True)
    assert not Path(".quoral").exists()
