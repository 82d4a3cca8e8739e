"""A loop whose value, state or conversation grows takes memory and disk in proportion to what it has made."""

import gc
import random
import sys
import tracemalloc

import pytest
from msgspec import json
from pydantic import BaseModel, Field

from quoral import Agent, App, Context, Question, Workflow, action, start, to
from quoral.app.exports import export_json, import_export, read_export
from quoral.testing import CallTool, ScriptedModel

ROUNDS = 120
TEXT_BYTES = ROUNDS * 2000
"""Keeping each round whole would take sixty times as much."""


class Message(BaseModel):
    text: str
    role: str = "user"


class Chat(BaseModel):
    messages: list[Message] = []


class Secretive(Message):
    key: str = Field(default="", exclude=True)


def text(number):
    return random.Random(number).randbytes(1000).hex()


@action
async def append(chat: Chat) -> Chat:
    return Chat(messages=[*chat.messages, Message(text=text(len(chat.messages)))])


@action
async def prepend(chat: Chat) -> Chat:
    return Chat(messages=[Message(text=text(len(chat.messages))), *chat.messages])


@action
async def count(chat: Chat) -> int:
    return len(chat.messages)


def looped(step):
    path = start(Chat).loop(to(step), max_iterations=ROUNDS).to(count)
    return Workflow("chat", path.to(Question("go", input=int, output=bool)).finish(Chat))


async def peak_of(work):
    gc.collect()
    tracemalloc.start()
    try:
        return await work, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", [append, prepend])
async def test_a_growing_value_is_held_once_in_the_memory_store(step):
    async with App(store="memory") as app:
        result, peak = await peak_of(app.execute(looped(step), Chat()))

    assert peak < 15 * TEXT_BYTES
    assert len(result.trace[99].output["messages"]) == 100


async def test_recovery_views_forks_and_exports_hold_a_growing_value_once(tmp_path):
    flow, store, file = looped(append), f"sqlite:///{tmp_path}/runs.db", tmp_path / "run.json"
    async with App(store=store) as app:
        await app.answer((await app.execute(flow, Chat(), id="run")).pauses[0].id, True)

    async def recover_show_and_fork(app):
        result = await app.execute(flow, Chat(), id="run")
        assert "append" in [entry.name for entry in result.trace]
        assert (await (await app.fork(flow, "run", from_step="count")).result()).status == "paused"
        return result

    async with App(store=store) as app, App(store=f"sqlite:///{tmp_path}/other.db") as other:
        result, peak = await peak_of(recover_show_and_fork(app))
        file.write_bytes(json.encode(await export_json(app.store, "run")))
        assert await import_export(other.store, read_export(file))
        assert await other.store.read("run") == list(result.events)

    assert result.output == Chat(messages=[Message(text=text(number)) for number in range(ROUNDS)])
    assert peak < 25 * TEXT_BYTES
    assert max(each.stat().st_size for each in (file, *tmp_path.glob("*.db"))) < 7 * TEXT_BYTES


async def test_a_listener_that_catches_up_holds_one_round_at_a_time():
    async def lengths(handle):
        items = handle.events()
        return [len(item.data.output) async for item in items if item.type == "step_finished" and item.step == "append"]

    async with App(store="memory") as app:
        await (handle := await app.start(looped(append), Chat())).result()
        found, peak = await peak_of(lengths(handle))

    assert len(found) == ROUNDS
    assert found[-1] > TEXT_BYTES
    assert peak < 15 * TEXT_BYTES


async def test_an_export_hides_a_private_field_that_is_only_in_a_repeat():
    @action
    async def add(messages: list[Secretive | Message]) -> list[Secretive | Message]:
        new = Secretive(text="", key="hunter2") if len(messages) == 8 else Message(text=text(len(messages)))
        return [*messages, new]

    @action
    async def total(messages: list[Secretive | Message]) -> int:
        return len(messages)

    path = start(list[Secretive | Message]).loop(to(add), max_iterations=9).to(total)
    async with App(store="memory") as app:
        await app.execute(Workflow("w", path.finish(int)), [], id="run")
        document = await export_json(app.store, "run")

    assert document["omits_private"]
    assert "exact" not in document
    assert b"hunter2" not in json.encode(document)


async def test_an_agent_that_is_given_a_growing_value_keeps_its_prompts_once():
    reader = Agent("reader", input=Chat, output=bool)
    flow = Workflow("w", start(Chat).loop(to(append).to(reader), max_iterations=30).finish(Chat))
    async with App(store="memory", model=ScriptedModel({reader: True})) as app:
        result = await app.execute(flow, Chat(), id="run")
        size = len(json.encode(await export_json(app.store, "run")))

    assert text(29) in result.trace[-1].requests[0].messages[-1].text
    assert size < 30 * 2000 * 15


@action
def append_in_a_thread(chat: Chat) -> Chat:
    chat.messages.append(Message(text=text(0)))
    return chat


def is_never_done(chat: Chat) -> bool:
    return False


async def note(context: Context) -> str:
    """Note something."""
    context.state.messages.append(Message(text=text(0)))
    return "noted"


noter = Agent("noter", input=Chat, output=bool, tools=[note])


@pytest.mark.parametrize("body", [append_in_a_thread, noter])
async def test_old_messages_are_not_made_again_for_each_round(body):
    flow = Workflow("w", start(Chat).loop(body, until=is_never_done, max_iterations=60).finish(Chat), state=Chat)
    model = ScriptedModel({noter: lambda request: True if request.tool_results else CallTool("note")})
    made = []

    def count_models(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("_model_attributes", "mark_unset"):
            made.append(len(frame.f_locals.get("unset", [None])))

    async with App(store="memory", model=model) as app:
        sys.setprofile(count_models)
        try:
            assert (await app.execute(flow, Chat())).status == "finished"
        finally:
            sys.setprofile(None)

    assert 60 <= sum(made) < 60 * 60 / 4


async def test_each_turn_of_a_conversation_does_the_same_work():
    talker = Agent("talker", input=str, history=True)

    async def calls_for(turns):
        calls, model = [], ScriptedModel({talker: "word"})
        async with App(store="memory", model=model) as app:
            sys.setprofile(lambda *_: calls.append(None))
            try:
                await app.execute(Workflow("w", start(str).loop(to(talker), max_iterations=turns).finish(str)), "hi")
            finally:
                sys.setprofile(None)
        assert [len(request.messages) for request in model.requests] == list(range(1, 2 * turns, 2))
        return len(calls)

    assert await calls_for(150) < 10.5 * await calls_for(15)
