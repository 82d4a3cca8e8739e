"""Whose fault a failed request is: its own, the provider's for now, or the account's."""

import gzip
import json
from contextlib import suppress

import pytest
from pydantic_ai.models.fallback import FallbackModel

from quoral import ModelError, ProviderAccessError, ProviderLimits, ProviderUnreachableError, minutes, seconds
from quoral.core.errors import ContextOverflowError
from quoral.models.providers import bodies
from quoral.testing import Reply, ScriptedModel
from tests.models.flows import SEVEN, Score, alone, app_for, run, scorer
from tests.support.model_server import MODELS, Say
from tests.support.model_server_wires import WIRES

CHAT = MODELS["chat"]
STREAMED = scorer(output=str, timeout=minutes(30))
TOO_LARGE = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 90000."


@pytest.mark.parametrize(
    ("status", "words", "error", "attempts"),
    [
        (429, TOO_LARGE, ContextOverflowError, 1),
        (429, "Rate limit reached: Limit 6000, Used 0, Requested 7000.", ContextOverflowError, 1),
        (413, "Payload too big", ContextOverflowError, 1),
        (400, "This model's maximum context length is 8192 tokens.", ContextOverflowError, 1),
        (400, "request (9000 tokens) exceeds the available context size (2048 tokens)", ContextOverflowError, 1),
        (500, "the input length exceeds the context length", ContextOverflowError, 1),
        (400, "The prompt is longer than the maximum model length of 4096.", ContextOverflowError, 1),
        (500, "error parsing tool call: raw='{'", ModelError, 3),
        (500, "The model produced invalid content.", ModelError, 3),
        (404, "No endpoints found that support image input", ModelError, 1),
        (400, "Unknown parameter", ModelError, 1),
        (400, f"1 validation error: {'field ' * 12}'input': 'My app says invalid API key'", ModelError, 1),
        (401, "Who are you?", ProviderAccessError, 1),
        (402, "Pay first", ProviderAccessError, 1),
        (403, "This project has no access to the model", ProviderAccessError, 1),
        (404, "No such model", ProviderAccessError, 1),
        (400, "Incorrect API key provided", ProviderAccessError, 1),
        (400, "maker/m is not a valid model ID", ProviderAccessError, 1),
        (429, "Budget has been exceeded! Current cost: 11, Max budget: 10", ProviderAccessError, 1),
        (429, "Rate limit reached: Limit 30000, Used 29000, Requested 2000.", ProviderUnreachableError, 15),
        (500, "Something broke", ProviderUnreachableError, 6),
        (529, "Overloaded", ProviderUnreachableError, 6),
    ],
)
async def test_an_error_is_retried_only_if_that_can_help_and_says_whose_fault_it_is(
    server, status, words, error, attempts
):
    server.replies = Say(words, status=status)
    with pytest.raises(ModelError) as caught:
        await run(alone(scorer()), CHAT)
    assert (type(caught.value), len(server.requests)) == (error, attempts)
    assert words in str(caught.value)


@pytest.mark.parametrize("status", [401, 402, 403, 404])
async def test_a_bad_key_no_credit_or_an_unknown_model_bars_every_wire(server, wire, status):
    server.replies = Say("no", status=status)
    with pytest.raises(ProviderAccessError):
        await run(alone(scorer()), wire)
    assert len(server.requests) == 1


async def test_a_403_for_flagged_input_fails_that_request_alone(server):
    body = {"error": {"code": 403, "message": "Flagged", "metadata": {"reasons": ["x"], "flagged_input": "cv"}}}
    server.replies = Say(status=403, raw=json.dumps(body).encode())
    with pytest.raises(ModelError) as caught:
        await run(alone(scorer()), CHAT)
    assert type(caught.value) is ModelError


async def statuses(model, rows, **options):
    found = []
    async with app_for(model) as app:
        with suppress(ProviderUnreachableError):
            async for result in app.map(alone(scorer()), rows, **options):
                found.append(result.status)
    return sorted(found)


@pytest.mark.parametrize(
    "bad",
    [Say(TOO_LARGE, status=429), Say("too big", status=413), Say("error parsing tool call", status=500)],
    ids=["429", "413", "malformed"],
)
async def test_a_fault_of_one_row_fails_that_row_alone(server, wire, bad):
    server.replies = lambda seen: bad if "the bad row" in seen.text else Say(SEVEN)
    assert await statuses(wire, ["the bad row", *"abc"], max_concurrency=1) == ["failed"] + ["finished"] * 3


@pytest.mark.parametrize("status", [429, 500])
async def test_a_row_that_alone_keeps_getting_an_unexplained_error_fails_alone(status):
    def reply(request):
        return Reply(status=status) if request.inputs == ("bad",) else Reply(Score(score=1), delay=seconds(1))

    found = await statuses(ScriptedModel(default=reply), ["bad", *map(str, range(20))], max_concurrency=2)
    assert found == ["failed"] + ["finished"] * 20


@pytest.mark.parametrize("status", [429, 500])
async def test_an_answer_to_an_earlier_call_does_not_hide_an_outage(status):
    def reply(request):
        return Reply(Score(score=1), delay=seconds(1)) if request.inputs == ("0",) else Reply(status=status)

    assert "failed" not in await statuses(ScriptedModel(default=reply), map(str, range(20)), max_concurrency=2)


@pytest.mark.parametrize("at_once", [1, 8])
@pytest.mark.parametrize(
    ("status", "words"),
    [
        (403, "Against our guidelines"),
        (400, "Bad value: invalid api key"),
        (404, "?"),
        (429, "?"),
        (500, "?"),
        (502, "?"),
    ],
)
async def test_no_error_of_some_rows_stops_a_batch_while_the_model_answers(server, status, words, at_once):
    server.replies = lambda seen: Say(words, status=status) if "the bad row" in seen.text else Say(SEVEN)
    rows = ["the bad row", *"abc", "the bad row", *"de"]
    assert await statuses(CHAT, rows, max_concurrency=at_once) == ["failed"] * 2 + ["finished"] * 5


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 502])
async def test_an_error_of_every_request_stops_a_batch_and_fails_no_row(server, status):
    server.replies = lambda seen: Say(SEVEN) if len(server.requests) < 3 else Say("no", status=status)
    assert await statuses(CHAT, "abcdefgh", max_concurrency=1) == ["finished", "finished", "interrupted"]


async def test_rows_that_are_billed_and_fail_one_after_another_stop_a_batch(server):
    server.replies = lambda seen: Say("OK") if "Say OK" in seen.text else Say(SEVEN, cut="abrupt")
    assert await statuses(CHAT, "abcdefgh", max_concurrency=1) == ["failed", "failed", "interrupted"]


async def test_a_prompt_that_the_server_cut_short_in_silence_is_an_overflow(server):
    server.replies = Say(SEVEN, input_tokens=2048)
    assert (await run(alone(scorer()), f"tiny@{server.url}", "word " * 1900)).output == Score(score=7)
    with pytest.raises(ContextOverflowError, match="read only 2,048 tokens") as caught:
        await run(alone(scorer()), f"tiny@{server.url}", "word " * 5000)
    assert caught.value.result.spend.input_tokens == 2048
    with pytest.raises(ContextOverflowError, match="read only 2,048 tokens"):
        await run(alone(scorer()), f"tiny@{server.url}", "请给这篇文章评分" * 1000)


async def test_a_fallback_with_a_bad_key_does_not_bar_a_model_that_is_only_busy(server):
    server.replies = [Say("busy", status=529), Say("bad key", status=401), Say(SEVEN)]
    assert (await run(alone(scorer()), FallbackModel(MODELS["anthropic"], CHAT))).output == Score(score=7)


async def test_an_overload_inside_a_stream_before_any_output_is_free_and_retried_as_a_529_is(server, wire):
    server.replies = [*[Say(stream_error=529)] * 5, Say("done")]
    result = await run(alone(STREAMED), wire)
    assert (result.output, result.spend.tokens, result.spend.is_estimated) == ("done", 30, False)


async def test_an_overload_after_output_is_charged_and_retried_less(server, wire):
    server.replies = Say("some words " * 9, stream_error=529)
    with pytest.raises(ProviderUnreachableError, match="3 attempts") as caught:
        await run(alone(STREAMED), wire)
    assert caught.value.result.spend.usd > 0


async def test_a_rate_limit_inside_a_stream_pauses_the_queue_and_uses_no_attempt(server, wire):
    server.replies = [Say(stream_error=429), Say("done")]
    limits = dict.fromkeys(["openai", "anthropic"], ProviderLimits(attempts=1))
    assert (await run(alone(STREAMED), wire, limits=limits)).output == "done"


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 2**20)
    monkeypatch.setattr(bodies, "MAX_STREAM_BYTES", 2**21)


@pytest.mark.parametrize(
    ("agent", "say", "limit"),
    [
        (scorer(), Say(SEVEN, cut="endless"), "1,048,576"),
        (STREAMED, Say("words " * 9, cut="endless"), "1,048,576"),
        (STREAMED, Say("words " * 9, cut="endless", filler=b": %s\n\n" % (b"x" * 2**16)), "2,097,152"),
    ],
    ids=["body", "event", "stream"],
)
async def test_a_response_without_end_is_read_no_further_than_the_limit(server, wire, small_limits, agent, say, limit):
    server.replies = say
    with pytest.raises(ModelError, match=f"passed {limit} bytes") as caught:
        await run(alone(agent), wire)
    [seen] = server.requests
    await seen.closed.wait()
    assert type(caught.value) is ModelError


async def test_an_error_page_without_end_is_not_read_either(server, wire, small_limits):
    server.replies = Say("down", status=400, cut="endless")
    with pytest.raises(ModelError, match=r"passed 1,048,576 bytes|HTTP 400"):
        await run(alone(scorer()), wire)
    await server.requests[0].closed.wait()


async def test_a_compressed_response_is_read_and_limited_by_its_whole_size(server, small_limits):
    def compressed(text):
        body = json.dumps(WIRES["chat"].whole(Say(text), "m")).encode()
        return Say(raw=gzip.compress(body), headers={"content-encoding": "gzip"})

    server.replies = [compressed(SEVEN), compressed(" " * 2**21)]
    assert (await run(alone(scorer()), CHAT)).output == Score(score=7)
    with pytest.raises(ModelError, match="passed 1,048,576 bytes"):
        await run(alone(scorer()), CHAT)
