"""What Quoral does to a provider's client, and for how long it keeps one."""

import asyncio
import gc
import subprocess
import sys
import weakref
from contextlib import AsyncExitStack

import pytest
from openai.resources.chat import AsyncCompletions
from pydantic_ai import ModelHTTPError, ModelRequest
from pydantic_ai.direct import model_request
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.openai import OpenAIChatModel

from quoral import App, ProviderLimits, ProviderUnreachableError, minutes
from quoral.models.providers import backends
from quoral.models.providers.bodies import limit_body
from quoral.models.providers.connect import _TAKES_CLIENT, connect
from tests.models.flows import SEVEN, alone, run, scorer
from tests.support.model_server import KEY, MODELS, Say

NOVA = "amazon.nova-pro-v1:0"


@pytest.mark.parametrize("timeout", [None, minutes(1)])
async def test_a_tracing_library_that_wraps_the_sdk_sees_every_call(server, monkeypatch, timeout):
    seen, create = [], AsyncCompletions.create

    async def traced(self, **fields):
        seen.append(fields["model"])
        return await create(self, **fields)

    monkeypatch.setattr(AsyncCompletions, "create", traced)
    server.replies = Say(SEVEN)
    for model in (MODELS["chat"], f"tiny@{server.url}"):
        await run(alone(scorer(timeout=timeout)), model)
    assert seen == ["gpt-4o-mini", "tiny"]


@pytest.mark.parametrize("provider", _TAKES_CLIENT)
async def test_a_provider_named_in_a_string_reads_through_the_size_limit(server, monkeypatch, provider):
    for name in ("ALIBABA", "AZURE_OPENAI", "VERCEL_AI_GATEWAY", provider.upper()):
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    for name in ("AZURE_OPENAI_ENDPOINT", "OLLAMA_BASE_URL", "VLLM_BASE_URL", "LITELLM_BASE_URL"):
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    backend = connect(f"{provider}:maker/model", {}, AsyncExitStack())
    assert limit_body in backend.model.client._client.event_hooks["response"]
    await backend.close()


@pytest.mark.parametrize("timeout", [None, minutes(1)])
async def test_reasoning_that_only_the_total_shows_is_counted_and_the_models_profile_is_kept(server, timeout):
    server.replies = Say(SEVEN, output_tokens=10, reasoning_tokens=500)
    for model in (MODELS["chat"], f"tiny@{server.url}"):
        assert (await run(alone(scorer(timeout=timeout)), model)).spend.output_tokens == 510
    assert "response_format" in server.requests[0].body


async def test_a_model_that_no_step_uses_any_more_is_closed_and_let_go(server):
    server.replies, models = Say(SEVEN), []
    kept = alone(scorer(model=OpenAIChatModel("gpt-4o-mini")))
    async with App(store="memory") as app:
        await app.execute(kept, "cv")
        for _ in range(4):
            model = OpenAIChatModel("gpt-4o-mini")
            models.append(weakref.ref(model))
            await app.execute(alone(scorer(model=model)), "cv")
        del model
        for _ in range(2):
            gc.collect()
            await app.execute(kept, "cv")
        gc.collect()
        assert [each() for each in models] == [None] * 4
        for seen in server.requests[1:5]:
            await seen.closed.wait()
        assert server.connections == 5 and not server.requests[0].closed.is_set()


async def test_steps_built_afresh_share_a_recent_names_connection(server, monkeypatch):
    monkeypatch.setattr(backends, "RECENT_NAMES", 2)
    server.replies = Say(SEVEN)
    async with App(store="memory") as app:
        for name in "ababcc":
            await app.execute(alone(scorer(model=f"{name}@{server.url}")), "cv")
            gc.collect()
        await server.requests[0].closed.wait()
        assert server.connections == 3


@pytest.fixture
def bedrock(server, monkeypatch, tmp_path):
    """Dummy credentials and a loopback endpoint, so that botocore looks nothing up."""
    variables = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{server.host}",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": f"http://{server.host}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "AWS_MAX_ATTEMPTS": "2",
    }
    for name in ("AWS_PROFILE", "AWS_BEARER_TOKEN_BEDROCK", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server.replies = Say("down", status=503)
    return server


@pytest.mark.parametrize("is_object", [False, True])
async def test_botocore_does_not_retry_behind_the_meters_back(bedrock, is_object):
    model = BedrockConverseModel(NOVA) if is_object else f"bedrock:{NOVA}"
    with pytest.raises(ProviderUnreachableError, match="2 attempts: HTTP 503"):
        await run(alone(scorer(output=str)), model, limits={"bedrock": ProviderLimits(attempts=2)})
    assert len(bedrock.requests) == 2
    if is_object:
        with pytest.raises(ModelHTTPError):
            await model_request(model, [ModelRequest.user_text_prompt("The client's own retry is back.")])
        assert len(bedrock.requests) == 4


FORKING = """
import os, sys
from quoral import Agent, App, Workflow, start

flow = Workflow("w", start(str).to(Agent("a", input=str, output=str, instructions="Say.")).finish(str))
app = App(store="memory", model=sys.argv[1]).__enter__()
app.execute_sync(flow, "before")
if not os.fork():
    sys.exit()
os.wait()
print(app.execute_sync(flow, "after").output)
"""


async def test_a_forked_child_that_exits_leaves_its_parents_connection_alone_and_neither_complains(server):
    server.replies = Say("heard")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, f"tiny@{server.url}"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, len(server.requests)) == ("heard\n", "", 2)
