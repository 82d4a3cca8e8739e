"""`quoral serve` as a process."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import openai
import pytest

from quoral import App
from tests.support.model_server import Say

SHOP = Path(__file__).with_name("shop.py")


@asynccontextmanager
async def command(model, folder):
    """Gives the process, and a client with the address and the token that it printed."""
    words = ["serve", SHOP, "--port", "0", "--store", f"sqlite:///{folder}/q.db", "--model", f"small@{model.url}"]
    environment = {name: value for name, value in os.environ.items() if name != "QUORAL_API_TOKEN"}
    program = Path(sys.executable).with_name("quoral")
    process = await asyncio.create_subprocess_exec(program, *words, stdout=PIPE, stderr=PIPE, env=environment)
    try:
        url = (await process.stdout.readline()).decode().strip()
        assert url.startswith("http://127.0.0.1:"), await process.stderr.read()
        token = (await process.stderr.readline()).decode().strip().rpartition("=")[2]
        async with openai.AsyncOpenAI(base_url=url, api_key=token, max_retries=0) as sdk:
            yield process, sdk
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_a_killed_server_finishes_the_request_after_a_restart_and_repeats_no_recorded_call(model, tmp_path):
    model.replies = [Say("draft"), Say(hangs=True), Say("final")]
    messages = [{"role": "user", "content": "x"}]
    request = {"model": "relay", "messages": messages, "extra_headers": {"Idempotency-Key": "k"}}
    async with command(model, tmp_path) as (process, sdk):
        asking = asyncio.create_task(sdk.chat.completions.create(**request))
        await model.has_seen(2)
        process.kill()
        await process.wait()
        with pytest.raises(openai.APIConnectionError):
            await asking

    async with command(model, tmp_path) as (process, sdk):
        await model.has_seen(3)  # Nobody has asked again yet.
        reply = await sdk.chat.completions.create(**request)
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0

    assert reply.choices[0].message.content == "final"
    assert [seen.body["messages"][-1]["content"] for seen in model.requests] == ["x", "draft", "draft"]


async def test_a_chat_that_was_queued_when_its_server_was_killed_is_not_run(model, tmp_path):
    model.replies = [Say(hangs=True), Say("fresh"), Say("final")]

    def ask(sdk, text):
        messages = [{"role": "user", "content": text}]
        return asyncio.create_task(sdk.chat.completions.create(model="relay", messages=messages, extra_body=thread))

    thread = {"thread": "t"}
    async with command(model, tmp_path) as (process, sdk), App(store=f"sqlite:///{tmp_path}/q.db") as reader:
        asking = [ask(sdk, "first")]
        await model.has_seen(1)
        asking.append(ask(sdk, "queued"))
        while not any(each.status == "queued" for each in await reader.store.summaries()):
            await asyncio.sleep(0.01)
        process.kill()
        await asyncio.gather(*asking, return_exceptions=True)

    async with command(model, tmp_path) as (_, sdk):
        assert (await ask(sdk, "again")).choices[0].message.content == "final"
    assert [seen.body["messages"][-1]["content"] for seen in model.requests] == ["first", "again", "fresh"]


async def test_a_listener_in_this_process_gets_the_text_so_far_from_the_servers(model, tmp_path):
    model.replies = Say(text := "one two three four five six seven eight", cut="stall")
    async with command(model, tmp_path) as (_, sdk), App(store=f"sqlite:///{tmp_path}/q.db") as app:
        await sdk.post("/workflows/talk/executions", body={"input": "x", "id": "t"}, cast_to=object)
        await model.has_seen(1)
        async with aclosing(app.handle("t").events()) as events:
            token = await anext(event.data async for event in events if event.type == "token")

    assert token.offset == 0 and token.text and text.startswith(token.text)
