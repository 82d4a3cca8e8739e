import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from contextvars import ContextVar

import pytest

from quoral import Agent, App, ExecutionConflictError, Question, StepFailedError, Workflow, action, minutes, start
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.support.writes import eventually

DAY = minutes(24 * 60)
caller = ContextVar("caller", default="nobody")
reply = Agent("reply", input=str, history=True)
approve = Question("approve", input=str, output=bool, expires=DAY)


chat = Workflow("chat", start(str).to(reply).finish(str))
approved = Workflow("approved", start(str).to(reply).to(approve).finish(bool))


def model(**options):
    return ScriptedModel(default=lambda request: request.messages[-1].text.upper(), **options)


def heard(script):
    """The texts of the latest request."""
    return [message.text for message in script.requests[-1].messages]


async def is_queued(app, id):
    return (await app.get(id)).status == "queued"


async def test_a_thread_is_carried_across_restarts_and_kept_from_others(new_app):
    script = model()
    for text, thread in (("a", "one"), ("x", "two"), ("y", None), ("b", "one"), ("c", "one")):
        async with new_app(model=script) as app:
            await app.execute(chat, text, thread=thread)
    assert heard(script) == ["a", "A", "b", "B", "c"]


async def test_executions_run_in_the_order_in_which_they_were_started_on_any_process(new_app):
    gate, script = asyncio.Event(), ScriptedModel(default=lambda request: answer(request))

    async def answer(request):
        await gate.wait()
        return str(len(request.messages))

    async with new_app(model=script) as one, new_app(model=script) as two:
        handles = [await app.start(chat, text, thread="t") for app, text in zip([one, two] * 3, "abcdef", strict=True)]
        await eventually(lambda: is_queued(one, handles[-1].id))
        gate.set()

        assert [(await handle.result()).output for handle in handles] == ["1", "3", "5", "7", "9", "11"]
        assert heard(script)[::2] == list("abcdef")


async def test_a_failed_execution_adds_nothing_until_a_retry_finishes_it(new_app):
    script, failures = model(), [ValueError("once")]

    @action
    async def flaky(text: str) -> str:
        if failures:
            raise failures.pop()
        return text

    workflow = Workflow("flaky", start(str).to(reply).to(flaky).finish(str))
    async with new_app(model=script) as app:
        with pytest.raises(StepFailedError):
            await app.execute(workflow, "a", id="a", thread="t")
        await app.execute(chat, "b", thread="t")
        assert heard(script) == ["b"]
        for _ in range(2):
            await app.execute(workflow, "a", id="a", retry=True)
        await app.execute(chat, "c", thread="t")
        assert heard(script) == ["b", "B", "a", "A", "c"]


@pytest.mark.parametrize("ending", ["answer", "cancel"])
async def test_a_paused_execution_holds_its_thread_until_it_ends(new_app, ending):
    async with new_app(model=(script := model())) as app:
        first = await app.execute(approved, "a", thread="t")
        dropped, second = await app.start(chat, "x", thread="t"), await app.start(chat, "b", thread="t")
        await eventually(lambda: is_queued(app, second.id))
        await app.cancel(dropped.id)
        assert len(script.requests) == 1
        await (app.resume(first.pauses[0].id, True) if ending == "answer" else app.cancel(first.id))

        assert (await second.result()).output == "B"
        assert heard(script) == (["a", "A", "b"] if ending == "answer" else ["b"])


@pytest.mark.parametrize("address", ["memory"])
async def test_a_pause_that_expires_frees_the_thread_without_a_worker(new_app, clock):
    async with new_app(model=model(), clock=clock) as app:
        first = await app.execute(approved, "a", thread="t")
        second = await app.start(chat, "b", thread="t")
        await clock.advance(DAY + minutes(1))

        assert (await second.result()).output == "B"
        assert (await app.get(first.id)).status == "failed"


async def test_the_next_caller_finishes_what_was_interrupted_without_lending_its_context(new_app):
    callers = []

    def answer(request):
        callers.append(caller.get())
        return "ok"

    async with new_app(model=model(delay=DAY)) as app:
        await app.start(chat, "a", thread="t")
    caller.set("second")
    async with new_app(model=(script := ScriptedModel(default=answer))) as app:
        await app.execute(chat, "b", thread="t")
    assert (heard(script), callers) == (["a", "ok", "b"], ["nobody", "second"])


async def test_a_killed_process_does_not_block_its_thread(tmp_path):
    address = f"sqlite:///{tmp_path}/quoral.db"
    program = f"""
import os
from quoral import App
from quoral.testing import ScriptedModel
from tests.customers.test_conversations import chat
App(store={address!r}, model=ScriptedModel(default=lambda _: os._exit(9))).execute_sync(chat, "a", thread="t")"""
    assert (await asyncio.to_thread(subprocess.run, [sys.executable, "-c", program])).returncode == 9
    async with App(store=address, model=(script := model())) as app:
        await app.execute(chat, "b", thread="t")
    assert heard(script) == ["a", "A", "b"]


@pytest.mark.parametrize("address", ["memory"])
async def test_a_caller_that_cannot_run_the_head_says_what_it_waits_for(new_app, clock, caplog):
    async with new_app(model=model(delay=DAY), clock=clock) as app:
        await app.start(approved, "a", id="stuck", thread="t")
    async with new_app(model=model(), clock=clock) as app:
        second = await app.start(chat, "b", thread="t")
        await clock.advance(minutes(1))
        assert "waits for execution stuck" in caplog.text
        await app.cancel("stuck")
        assert (await second.result()).output == "B"


async def test_a_worker_takes_the_next_in_a_thread_whose_caller_has_left(new_app):
    async with new_app(model=model()) as app:
        first = await app.execute(approved, "a", thread="t")
        await app.start(chat, "b", id="b", thread="t")
        await eventually(lambda: is_queued(app, "b"))
    async with new_app(model=(script := model()), workflows=[chat, approved]) as app:
        serving = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
        await app.answer(first.pauses[0].id, True)
        await app.handle("b").result()
        stop.set()
        await serving
    assert heard(script) == ["a", "A", "b"]


async def test_pruning_keeps_a_thread_whole_until_its_last_execution_goes(new_app, clock):
    async with new_app(model=(script := model()), clock=clock) as app:
        for text in "ab":
            await clock.advance(DAY)
            await app.execute(chat, text, thread="t")
        assert await app.store.prune(before=clock.time()) == 1
        await app.execute(chat, "c", thread="t")
        assert heard(script) == ["a", "A", "b", "B", "c"]
        assert len(await app.store.summaries(thread="t")) == 2

        await app.store.prune(before=clock.time() + 1)
        assert await app.store.read_thread("t") == []


async def test_a_long_thread_takes_storage_in_proportion_to_its_text(tmp_path):
    def stored():
        with closing(sqlite3.connect(tmp_path / "quoral.db")) as database:
            sizes = "SELECT (SELECT sum(length(events)) FROM chunks) + (SELECT sum(length(data)) FROM exchanges)"
            return database.execute(sizes).fetchone()[0]

    sizes = []
    async with App(store=f"sqlite:///{tmp_path}/quoral.db", model=model()) as app:
        for number in range(40):
            await app.execute(chat, f"{number:02} " * 300, thread="t")
            sizes.append(stored())
    assert sizes[39] - sizes[29] < 1.1 * (sizes[10] - sizes[0])


@pytest.mark.parametrize(
    ("most", "texts"),
    [(0, ""), (1, "bB"), (3, "yYaAbB"), (None, "xXyYaAbB")],
)
async def test_an_agent_reads_its_latest_exchanges_and_every_system_message(new_app, most, texts):
    brief = Workflow("brief", start(str).to(Agent("brief", input=str, history="read", max_history=most)).finish(str))
    roles = ["system", "user", "assistant", "user", "assistant"]
    given = [{"role": role, "content": text} for role, text in zip(roles, "sxXyY", strict=True)]
    async with new_app(model=(script := model())) as app:
        for text in "ab":
            await app.execute(chat, text, thread="t")
        await app.execute(brief, "c", thread="t", history=given)
        assert heard(script) == ["s", *texts, "c"]
        assert len(await app.store.read_thread("t")) == 2


async def test_tool_calls_and_results_reach_the_agents_that_ask_for_them(new_app):
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"sun in {city}"

    agent = Agent("guide", input=str, tools=[weather], history=True, history_tools=True)
    guide = Workflow("guide", start(str).to(agent).finish(str))
    both = Reply(calls=[CallTool("weather", city="Rome"), CallTool("weather", city="Oslo")])
    script = ScriptedModel({agent: [both, "Fine", "Yes"], reply: "Bye"})
    async with new_app(model=script) as app:
        for text in ("Weather?", "Sure?"):
            await app.execute(guide, text, thread="t")
        _, turn, *results, answer, _ = script.requests[-1].messages
        await app.execute(chat, "Thanks", thread="t")

    assert [(call.id, call.name) for call in turn.calls] == [(result.id, "weather") for result in results]
    assert ([result.content for result in results], answer.text) == (["sun in Rome", "sun in Oslo"], "Fine")
    assert heard(script) == ["Weather?", "Fine", "Sure?", "Yes", "Thanks"]


@pytest.mark.parametrize("address", ["memory"])
async def test_an_execution_stays_in_its_thread(new_app):
    async with new_app(model=model()) as app:
        assert (await app.execute(chat, "a", id="a", thread="t")).thread == "t"
        with pytest.raises(ExecutionConflictError, match="not in the thread 'u'"):
            await app.execute(chat, "a", id="a", thread="u")


def test_history_options_need_history():
    with pytest.raises(ValueError, match="need history="):
        Agent("a", input=str, max_history=3)


async def test_a_fork_reads_what_the_original_read_and_leaves_the_thread_alone(new_app):
    changed = Workflow("chat", start(str).to(Agent("reply", input=str, history=True, instructions="New")).finish(str))
    async with new_app(model=(script := model())) as app:
        for text in "abc":
            await app.execute(chat, text, id=text, thread="t")
        await (await app.fork(changed, "b", from_step="reply")).result()

        assert heard(script) == ["a", "A", "b"]
        assert len(await app.store.read_thread("t")) == 3


async def test_a_listener_follows_an_execution_through_its_wait(new_app):
    async def last_status(handle):
        return [event.data.status async for event in handle.events() if event.type == "execution_stopped"][-1]

    async with new_app(model=model()) as app:
        first = await app.execute(approved, "a", thread="t")
        second = await app.start(chat, "b", thread="t")
        listening = asyncio.create_task(last_status(second))
        await eventually(lambda: is_queued(app, second.id))
        await app.resume(first.pauses[0].id, True)
        assert await listening == "finished"
