import subprocess
import sys

import pytest

from quoral import Agent, Question, Workflow, hours, start
from tests.support.flows import Doc, Score

PROJECT = """
import asyncio
import pytest
from quoral import Agent, Workflow, seconds, start

a, b = Agent("a", input=str), Agent("b", input=str)
flow = Workflow("flow", start(str).parallel(a, b).join_quorum(min=1, max=2, deadline=seconds(3600)).finish(list[str]))

def test_ordered(quoral_app):
    assert quoral_app({a: "A", b: "B"}, order=[b, a]).execute_sync(flow, "hi").output == ["B", "A"]

def test_hanging(quoral_app):
    assert quoral_app({a: "A"}, hanging=[b]).execute_sync(flow, "hi").duration == seconds(3600)

def test_allowed(quoral_app, quoral_script):
    quoral_app(model=quoral_script({a: ["A", "spare"], b: "B"}, allow_unused=True)).execute_sync(flow, "hi")

def test_unscripted(quoral_app):
    assert quoral_app({a: "A"}).execute_sync(flow, "hi").output == ["A"]

def test_unused(quoral_app):
    quoral_app({a: ["A", "spare"], b: "B"}).execute_sync(flow, "hi")

def test_out_of_order(quoral_app):
    quoral_app({a: "A", b: "B"}, order=[a, "c"]).execute_sync(flow, "hi")

def test_explained(quoral_app):
    assert quoral_app({b: "B"}).execute_sync(flow, "hi").output == ["A", "B"]
"""

ASYNC_TEST = """
@pytest.mark.asyncio
async def test_async_unused(quoral_app):
    async with quoral_app({a: "A", b: "B", "ghost": "boo"}) as app:
        await app.execute(flow, "hi")
"""


def run_pytest(folder, source, *options):
    (folder / "test_project.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-pno:hypothesispytest", "-pno:langsmith_plugin", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize("has_async_plugin", [False, True])
def test_scripts_and_orders_fail_the_tests_that_break_them(tmp_path, has_async_plugin):
    if has_async_plugin:
        report = run_pytest(tmp_path, PROJECT + ASYNC_TEST)
        assert "ghost never called the model" in report
    else:
        report = run_pytest(tmp_path, PROJECT, "-p", "no:asyncio", "-p", "no:anyio")
    assert report.splitlines()[-1].startswith(f"{4 + has_async_plugin} failed, 3 passed in")
    assert "ScriptError: b called the model, but the script has no reply for it" in report
    assert "ScriptError: a called the model, but the script has no reply for it" in report
    assert "1 of the replies for a went unused" in report
    assert "c is in the order, but never ran" in report
    assert not (tmp_path / ".quoral").exists()


def test_a_project_that_uses_no_fixture_loads_nothing_else(tmp_path):
    source = """
import sys

def test_nothing_is_loaded():
    loaded = {name for name in sys.modules if name.startswith(("quoral", "pydantic", "msgspec"))}
    assert loaded == {"quoral", "quoral.testing", "quoral.testing.plugin"}
"""
    assert run_pytest(tmp_path, source).splitlines()[-1].startswith("1 passed in")


async def test_a_tests_apps_share_a_store_and_a_clock(quoral_app, quoral_clock):
    flow = Workflow("flow", start(Doc).to(Question("rate", input=Doc, output=Score, expires=hours(1))).finish(Score))
    async with quoral_app() as app:
        await app.execute(flow, Doc())
    async with quoral_app() as restarted:
        assert len(await restarted.pauses()) == 1
        await quoral_clock.advance(hours(1))
        assert await restarted.pauses() == []


def test_every_branch_of_a_quorum_makes_its_call_before_the_first_answer_decides(quoral_app, quoral_script):
    agents = [Agent(name, input=str) for name in "abc"]
    flow = Workflow("flow", start(str).parallel(*agents).join_quorum(min=2).finish(list[str]))
    model = quoral_script({agent: agent.name for agent in agents})

    assert quoral_app(model=model).execute_sync(flow, "hi").output == ["a", "b"]
    assert [request.name for request in model.requests] == ["a", "b", "c"]
