"""What a request's input reserves."""

import base64
import random
import string
import zlib

import pytest
from pydantic_ai.models import infer_model
from pydantic_ai.models.fallback import FallbackModel

from quoral import Budget, BudgetExceededError, File, StepFailedError
from quoral.models.metering.pdf import MAX_INFLATED_BYTES, most_pages
from quoral.models.metering.text_tokens import most_tokens
from tests.models.flows import SEVEN, Score, alone, fan_out, run, scorer
from tests.support.model_server import MODELS, Say

BASE64 = base64.b64encode(random.Random(1).randbytes(900)).decode()
RARE_CHINESE = "".join(map(chr, random.Random(1).choices(range(0x4E00, 0xA000), k=320)))


def pages(count):
    return b"<< /Type /Pages /Count %d >>\n" % count + b"<< /Type/Page /Parent 1 0 R >>\n" * count


def pdf(body):
    return b"%PDF-1.7\n" + body + b"%%EOF"


def packed(data):
    return b"9 0 obj << /Type /ObjStm /Filter /FlateDecode >>\nstream\n" + data + b"\nendstream endobj\n"


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (pages(3), 3),
        (packed(zlib.compress(pages(400))), 400),
        (b"<< /Type /Pages /Count 50 >> << /Type /Page >>", 50),
        (b"<< /Type /Outlines /Count 900 /First 4 0 R >>" + b" " * 300 + pages(2), 2),
        (packed(b"encrypted bytes") + pages(1), None),
        (packed(zlib.compress(pages(400))[:-20]), None),
    ],
    ids=["open", "compressed", "repeated", "bookmarks", "encrypted", "truncated"],
)
def test_the_pages_of_a_pdf_are_counted_or_known_to_be_hidden(body, count):
    assert most_pages(pdf(body)) == count


def test_a_pdf_is_not_inflated_without_limit():
    assert most_pages(pdf(packed(zlib.compress(bytes(MAX_INFLATED_BYTES + 9), 1)))) is None


async def test_a_pdf_reserves_by_its_pages(server):
    server.replies, workflow, budget = Say(SEVEN), alone(scorer(input=File), File), Budget(tokens=30_000)
    short, long = (File(pdf(packed(zlib.compress(pages(count)))), "application/pdf") for count in (2, 20))
    assert (await run(workflow, MODELS["anthropic"], short, budget=budget)).output == Score(score=7)
    with pytest.raises(BudgetExceededError, match=r"must reserve 16\d,\d+ tokens"):
        await run(workflow, MODELS["anthropic"], long, budget=budget)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "prompt",
    ["word " * 30_000, "The committee met on Monday and approved it. " * 3000, "会议通过了预算。" * 5000],
    ids=["words", "prose", "chinese"],
)
async def test_thirty_thousand_tokens_of_prompt_fit_in_a_hundred_thousand(server, wire, prompt):
    server.replies = Say(SEVEN, input_tokens=30_000)
    assert (await run(alone(scorer()), wire, prompt, budget=Budget(tokens=100_000))).spend.calls == 1


@pytest.mark.parametrize(
    "text", ["1234567890" * 50, "{[(<>)]}" * 50, "🙂" * 50, "1 2 3 " * 50, BASE64, RARE_CHINESE, "Հայաստան " * 50]
)
def test_text_that_may_take_a_token_for_each_byte_is_estimated_so(text):
    assert most_tokens(text.encode()) == len(text.encode())


@pytest.mark.parametrize("text", ["1 2 3 " * 2000, BASE64 * 10, RARE_CHINESE * 12], ids=["digits", "base64", "chinese"])
async def test_text_that_takes_a_token_for_each_byte_is_refused_unless_they_all_fit(server, text):
    size = len(text.encode())
    server.replies = Say(SEVEN, input_tokens=size)
    with pytest.raises(BudgetExceededError):
        await run(alone(scorer(output=str)), MODELS["chat"], text, budget=Budget(tokens=size - 1))
    assert not server.requests
    await run(alone(scorer(output=str)), MODELS["chat"], text, budget=Budget(tokens=size + 500))


async def test_the_estimate_rises_for_a_model_whose_prompts_take_more(server):
    server.replies = Say(SEVEN, input_tokens=10_000)
    with pytest.raises(BudgetExceededError) as caught:
        await run(fan_out(scorer(output=str)), MODELS["chat"], ["word " * 2000] * 6, budget=Budget(tokens=38_000))
    assert caught.value.result.spend.tokens == 3 * 10_010


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (MODELS["responses"], {"openai_native_tools": [{"type": "web_search"}], "extra_body": {"max_tool_calls": 1}}),
        (MODELS["responses"], {"openai_previous_response_id": "resp_1"}),
        (MODELS["chat"], {"extra_body": {"web_search_options": {}}}),
        (MODELS["anthropic"], {"extra_body": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}}),
        ("openai-chat:gpt-4o-search-preview", {}),
    ],
)
async def test_input_that_the_provider_adds_reserves_the_context_window(server, model, settings):
    with pytest.raises(BudgetExceededError, match="whole context window"):
        await run(alone(scorer(settings=settings)), model, budget=Budget(tokens=20_000))
    assert not server.requests


@pytest.mark.parametrize("budget", [None, Budget(tokens=50_000)])
async def test_reasoning_that_only_the_total_shows_is_counted(server, budget):
    server.replies = Say(SEVEN, reasoning_tokens=900)
    assert (await run(alone(scorer()), f"tiny@{server.url}", budget=budget)).spend.output_tokens == 910


@pytest.mark.parametrize("wrap", [infer_model, FallbackModel])
async def test_reasoning_that_only_the_total_shows_is_counted_on_a_model_object_too(server, wrap):
    server.replies = Say(SEVEN, reasoning_tokens=900)
    assert (await run(alone(scorer()), wrap(MODELS["chat"]))).spend.output_tokens == 910


@pytest.mark.parametrize("letters", [string.ascii_lowercase, "абвгдежзиклмнопрстуфхцчшщэюя"], ids=["latin", "russian"])
@pytest.mark.parametrize("tokens_per_byte", [0.5, 0.6, 0.65, 0.9, 1.2])
async def test_dense_text_does_not_pass_a_budget(server, letters, tokens_per_byte):
    dice = random.Random(1)
    prompt = " ".join("".join(dice.choices(letters, k=10)) for _ in range(2000))
    size = len(prompt.encode())
    server.replies, budget = Say(SEVEN, input_tokens=int(size * 0.66)), Budget(tokens=int(size * tokens_per_byte))
    if tokens_per_byte > 0.66:
        assert (await run(alone(scorer()), MODELS["chat"], prompt, budget=budget)).spend.tokens <= budget.tokens
    else:
        with pytest.raises(BudgetExceededError):
            await run(alone(scorer()), MODELS["chat"], prompt, budget=budget)
        assert not server.requests


async def test_each_use_of_a_built_in_tool_reserves_a_window_and_endless_uses_are_refused(server):
    server.replies, tools = Say(SEVEN), {"openai_native_tools": [{"type": "web_search"}]}
    with pytest.raises(StepFailedError, match="max_tool_calls"):
        await run(alone(scorer(settings=tools)), MODELS["responses"], budget=Budget(tokens=200_000))
    workflow = alone(scorer(settings={**tools, "extra_body": {"max_tool_calls": 3}}))
    with pytest.raises(BudgetExceededError, match="Each of 3 uses"):
        await run(workflow, MODELS["responses"], budget=Budget(tokens=500_000))
    assert not server.requests
    assert (await run(workflow, MODELS["responses"], budget=Budget(tokens=600_000))).output == Score(score=7)


async def test_an_image_for_claude_fits_a_few_cents_and_a_refusal_names_it(server):
    server.replies, workflow, image = Say(SEVEN), alone(scorer(input=File), File), File(b"\x89PNG", "image/png")
    assert (await run(workflow, MODELS["anthropic"], image, budget=Budget(usd="0.04"))).output == Score(score=7)
    with pytest.raises(BudgetExceededError, match="Each image"):
        await run(workflow, MODELS["anthropic"], image, budget=Budget(usd="0.004"))
