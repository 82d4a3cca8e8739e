"""Against real servers. A small model proves that requests and replies fit each other, not that answers are good.

`QUORAL_LIVE_GGUF=model.gguf make test-live` starts llama.cpp, Ollama and a LiteLLM proxy, one at a time.
`QUORAL_LIVE_MODEL=NAME@http://HOST:PORT/v1 pytest -m live` uses a server of your own instead.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from quoral import Agent, App, Budget, ProviderAccessError, Workflow, minutes, start
from quoral.core.errors import ContextOverflowError
from tests.models.flows import alone
from tests.support.live_servers import CONTEXT_TOKENS, NAME, SERVERS, LiteLLM

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]
PANEL = Path(__file__).parents[2] / "examples" / "panel.py"
CV = json.dumps({"cv": "Eight years of Python. Led a team of four."})
TRIES = 8
OWN_MODEL = os.environ.get("QUORAL_LIVE_MODEL")
STEADY = {"temperature": 0, "max_tokens": 200}
STREAMED_OR_NOT = pytest.mark.parametrize("timeout", [None, minutes(5)], ids=["whole", "streamed"])


class Review(BaseModel):
    mood: Literal["positive", "negative"]
    stars: Literal[1, 2, 3, 4, 5]


@pytest.fixture(scope="module", params=["own"] if OWN_MODEL else list(SERVERS))
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def model(kind):
    if OWN_MODEL:
        yield OWN_MODEL
        return
    weights = Path(os.environ.get("QUORAL_LIVE_GGUF", ""))
    if not weights.is_file():
        pytest.fail("set QUORAL_LIVE_GGUF to the GGUF file of a ChatML model, such as SmolLM2-135M-Instruct")
    with SERVERS[kind](weights.resolve()) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUORAL_MODEL_API_KEY", LiteLLM.key)
        yield f"{NAME}@{server.url}"


async def run(workflow, model, text, **options):
    async with App(store="memory", model=model) as app:
        return await app.execute(workflow, text, **options)


def reviewer(**options):
    return Agent("reviewer", input=str, output=Review, instructions="Rate the review.", settings=STEADY, **options)


@STREAMED_OR_NOT
async def test_a_typed_agent_answers_and_its_tokens_are_counted(model, timeout):
    result = await run(alone(reviewer(timeout=timeout)), model, "I loved this film.")
    assert isinstance(result.output, Review)
    assert result.spend.input_tokens > 0 and result.spend.output_tokens > 0 and not result.spend.is_estimated


@STREAMED_OR_NOT
async def test_a_tool_is_called_and_the_model_reads_its_result(model, timeout):
    asked = []

    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "It is snowing."

    agent = Agent("forecaster", input=str, tools=[weather], settings=STEADY, timeout=timeout)
    result = await run(alone(agent), model, "What is the weather in Oslo?")
    assert asked == ["Oslo"] and "snow" in result.output


async def test_a_vote_under_a_budget_reaches_its_majority(model):
    voter = Agent("voter", input=str, output=Review, instructions="Rate the review.", settings={"temperature": 0})
    vote = start(str).parallel(voter.times(3)).join_vote(key=lambda review: review.mood).finish(Review)
    result = await run(Workflow("vote", vote), model, "I loved this film.", budget=Budget(tokens=1_000_000))
    assert isinstance(result.output, Review)
    assert sum(branch.verdict == "counted" for branch in result.launches[0].branches) >= 2


@STREAMED_OR_NOT
async def test_a_prompt_longer_than_the_context_is_an_overflow(model, kind, timeout):
    if kind == "own":
        pytest.skip("the size of its context is not known")
    running = run(alone(reviewer(timeout=timeout)), model, "word " * 2 * CONTEXT_TOKENS)
    with pytest.raises(ContextOverflowError) as caught:
        await running
    # Ollama drops what does not fit, and answers.
    assert (caught.value.result.spend.tokens > 0) == (kind == "ollama")


async def test_an_unknown_model_is_told_from_a_bad_request(model, kind):
    if kind in ("llama.cpp", "own"):
        pytest.skip("llama.cpp answers to any name")
    with pytest.raises(ProviderAccessError, match="absent"):
        await run(alone(reviewer()), f"absent@{model.partition('@')[2]}", "Fine.")


async def test_the_panel_example_runs_unchanged_and_cuts_off_the_loser(model, kind, tmp_path):
    if kind not in ("llama.cpp", "own"):
        pytest.skip("it needs scores in range, which a small model gives only by chance, so one server is enough")
    store = f"sqlite:///{tmp_path}/q.db"
    command = [
        Path(sys.executable).with_name("quoral"),
        "run",
        PANEL,
        "--model",
        model,
        "--store",
        store,
        "--input",
        CV,
    ]
    # A small model may score out of range, and three answers may arrive together. Neither shows a cancelled call.
    for attempt in map(str, range(TRIES)):
        done = subprocess.run([*command, "--id", attempt], capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in done.stderr and "scripted" not in done.stderr
        async with App(store=store) as app:
            result = await app.get(attempt)
        losers = [branch for branch in result.launches[0].branches if branch.status == "cancelled"]
        if result.status == "finished" and losers and losers[0].spend.is_estimated:
            assert done.returncode == 0
            assert 1 <= json.loads(done.stdout)["mean"] <= 10
            assert result.spend.output_tokens > 0
            return
    pytest.fail(f"no run of {TRIES} reached its quorum with a call still open. The last said:\n{done.stderr}")
