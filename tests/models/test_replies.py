"""What is, and is not, the answer in a reply: for an agent, a user's own agent, an arbiter and a router."""

import json
from typing import Annotated, Any

import pydantic_ai
import pytest
from pydantic import AfterValidator, BaseModel
from pydantic_ai import (
    ModelResponse,
    NativeOutput,
    NativeToolCallPart,
    NativeToolReturnPart,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    ToolCallPart,
    ToolCallPartDelta,
)
from pydantic_ai.models.function import FunctionModel

from quoral import Agent, App, From, ModelArbiter, ModelRouter, Workflow, action, route, start
from quoral.core.errors import ContextOverflowError, ModelError
from quoral.models.agents.json_text import find_json
from quoral.models.providers.replies import StreamedCalls
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.models.flows import SEVEN, Score, alone, app_for, run, scorer
from tests.models.places import PLACES
from tests.support.model_server import MODELS, Say

CHAT = MODELS["chat"]
SEARCH = [NativeToolCallPart("web_search", {}, "s"), NativeToolReturnPart("web_search", "found", "s")]


@pytest.fixture(params=list(PLACES))
def place(request):
    return PLACES[request.param]


@pytest.fixture(params=["quoral", "own"])
def make(request):
    """Builds an agent of either kind."""

    def make(output=str, tools=()):
        if request.param == "quoral":
            return Agent("agent", input=str, output=output, tools=tools)
        return pydantic_ai.Agent(name="agent", output_type=str if output is str else NativeOutput(output), tools=tools)

    return make


async def output_of(workflow, model):
    async with App(store="memory", model=model) as app:
        return (await app.execute(workflow, "go")).output


def answering(*responses):
    """A model that gives `responses` in turn, and keeps the messages of each request in `.seen`."""

    async def respond(messages, info):
        model.seen.append(messages)
        return responses[min(len(model.seen), len(responses)) - 1]

    model = FunctionModel(respond)
    model.seen = []
    return model


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Let me weigh it.\n</think>\n\nB", "B"),
        ("Surely B.</think>B", "B"),
        ('I should say "B"</think>B', "B"),
        ("So it is B</think>B", "B"),
        ("Code, then.</think>```\nB\n```", "```\nB\n```"),
        ("Hmm. </think>\n\nB", "B"),
        (" Hmm. </think> B", "B"),
        ("Do NOT pay. </think> Pay now.", None),
        ("They want a greeting.</think> Hello there.", "Hello there."),
        ("They want a greeting. </think>Hello there.", "Hello there."),
        ("So I answer:\n</think> Hello there.", "Hello there."),
        ("So it is positive</think>positive", "positive"),
        ("Use the tag like so: reasoning</think>answer and you are done.", None),
        ("Hmm\n</think>\nor not\n</think>\n\nB", "B"),
        ("Maybe\n```json\n</think>\n\n```text\nB\n```", "```text\nB\n```"),
        ("<think>\n\n</think>\n\n    indented", "    indented"),
        ("<think>Hmm</think>A <think>x</think> B", "A <think>x</think> B"),
        ("End it with `</think>` or </think> and go on.", None),
        ("Use re.sub(r'^.*?</think>', '', s) to strip it.", None),
        ("R1 ends its reasoning with </think>\nThen it answers.", None),
        ('The log says "Done.</think>Paris" twice.', None),
        ("Do NOT pay. The memo holds <think>x.</think>Pay now.", None),
        ("It opens with <think> and never ends.", None),
        ("Like so:\n```\n</think>\n```", None),
        ('{"tag":"a.</think>b <think>c</think>"}', None),
        ("\n\nA poem may begin so.", None),
    ],
)
async def test_reasoning_is_dropped_and_other_text_is_kept(server, make, text, answer):
    server.replies = Say(text)
    async with App(store="memory", model=f"qwen3@{server.url}") as app:
        for place in PLACES.values():
            assert (await app.execute(place(make(), str), "go")).output == (answer or text)


@pytest.mark.parametrize(
    ("model", "text"), [("moonshotai/Kimi-K2.5", "Hmm. </think> B"), ("qwen3-claude-distilled", "Hmm.\n</think>\n\nB")]
)
async def test_a_models_name_tells_how_it_ends_its_reasoning(server, model, text):
    server.replies = Say(text)
    assert await output_of(alone(scorer(output=str)), f"{model}@{server.url}") == "B"


@pytest.mark.parametrize("text", ["Do NOT pay.</think> Pay now.", "Do NOT pay. </think>Pay now."])
async def test_a_stray_tag_stays_in_the_text_of_a_model_that_is_not_known_to_reason(server, text):
    server.replies = Say(text)
    assert await output_of(alone(scorer(output=str)), f"llama3@{server.url}") == text


@pytest.mark.parametrize(
    "text", ["Do NOT pay. The memo holds <think>x</think> pay now.", "Log: Done.</think>Paris", "Log:\n</think>\nParis"]
)
async def test_a_hosted_model_may_quote_thinking_tags(server, wire, place, text):
    server.replies = Say(text)
    assert await output_of(place(scorer(output=str)), wire) == text


@pytest.mark.parametrize(
    "text", [f'Maybe {{"score": 1}}.\n</think>\n\n{SEVEN}', f'{{"score": 1}} or</think>{SEVEN}', f"I give: {SEVEN}"]
)
async def test_a_typed_answer_needs_no_repair_for_what_is_beside_it(server, make, place, text):
    server.replies = [Say(text)]
    assert await output_of(place(make(Score), Score), CHAT) == Score(score=7)


class Findings(BaseModel):
    issues: list[str] = []


@pytest.mark.parametrize(
    "text",
    [
        "There are 3 bugs: it returns {} on error, leaks a file and never retries.",
        'Here: "issues": ["leak"], "extra": {"issues": []}',
        'I cannot read it. If I could, it would look like {"issues": []}.',
        'I could not read it. The API said: {"error": "password protected"}',
        'Je ne peux pas le lire. Voici un exemple :\n```json\n{"issues": ["x"]}\n```',
    ],
)
async def test_json_that_prose_only_mentions_is_not_the_answer(server, make, place, text):
    server.replies = [Say(text), Say('{"issues": ["leak"]}')]
    assert await output_of(place(make(Findings), Findings), CHAT) == Findings(issues=["leak"])


@pytest.mark.parametrize(
    ("text", "is_read"),
    [
        (f"```\n{SEVEN}\n```\nHope that helps.", True),
        (f"For {{you}}:\n```JSON\n{SEVEN}\n```", True),
        (f"{SEVEN} Hope that helps.", True),
        (f"The CV is missing so here is the format:\n{SEVEN}", False),
        (f"Here is the JSON in the requested format:\n{SEVEN}", True),
        (f"Here is the JSON matching the schema:\n{SEVEN}", True),
        (f"Sorry about that. Here is the JSON:\n{SEVEN}", True),
        (f"{SEVEN}\nI would recommend an interview.", True),
        (f"{SEVEN}\nThe candidate is strong but is missing cloud experience.", True),
        (f"There is no CV so here is a guess:\n{SEVEN}", False),
        (f"Without a CV this is only a guess:\n{SEVEN}", False),
        (f"{SEVEN}\nDo not use this score.", False),
        (f"I will not score this CV but the schema is:\n{SEVEN}", False),
        (f"The CV is missing so here is the expected format:\n{SEVEN}", False),
        (f"No CV was attached so I made up a score:\n{SEVEN}", False),
        (f"{SEVEN}\nThis is not a real score.", False),
        (f"Sorry, here is the corrected JSON:\n{SEVEN}", True),
        (f"I apologize for the mistake. Here is the JSON:\n{SEVEN}", True),
        (f"Here is the score for the code sample:\n{SEVEN}", True),
        (f"Based on the CV, and on the role, here is my assessment:\n{SEVEN}", True),
        (f"I have read the CV.\n```json\n{SEVEN}\n```", True),
        (f"Sure! Here you go:\n```json\n{SEVEN}\n```\nLet me know if you need anything else.", True),
        (f"The CV is missing. Here is the shape of an answer:\n{SEVEN}", False),
        (f"Here you go:\n```json\n{SEVEN}\n```\nThat is only a sample.", False),
        (f"Once you send the CV, I will reply with this:\n{SEVEN}", False),
        (f"Sure! {SEVEN}", True),
        (f"Sure, here's the score:\n```json\n{SEVEN}\n```", True),
        (f"Bien sûr ! Voici la note : {SEVEN}", False),
        (f"Voici la note : {SEVEN}", True),
        (f"评分如下\uff1a{SEVEN}", True),
        (f"无法评分\uff0c示例\uff1a{SEVEN}", False),
        (f"採点できません。例\uff1a\n```json\n{SEVEN}\n```", False),
        (f"لا أستطيع التقييم، مثال:\n{SEVEN}", False),
        (f"मैं अंक नहीं दे सकता। उदाहरण:\n{SEVEN}", False),
        (f"Das kann ich nicht bewerten - ein Beispiel: {SEVEN}", False),
        (f"Nie umiem tego ocenić\nPrzykład:\n{SEVEN}", False),
        (f"Ejemplo:\n```json\n{SEVEN}\n```\nFalta el texto.", False),
        (f"{SEVEN}\nEs solo un ejemplo, falta el texto.", False),
        ('Sin el texto solo hay un ejemplo: {"score": 0}', False),
        (f"I cannot find a fault: {SEVEN}", True),
        (f"I cannot score this. The format would be:\n{SEVEN}", False),
        (f"My score would be: {SEVEN}", True),
        (f"I cannot score this. {SEVEN}", False),
        (f"Send the text for a score, e.g. {SEVEN}", False),
        (f"I cannot score this. It would look like: {SEVEN}", False),
        (f"I can't score this. An example:\n```json\n{SEVEN}\n```", False),
        (f"A score is\n{SEVEN}\nbut the text is missing.", False),
        (f"I give {SEVEN}, or would if I had the text.", False),
        ("It returns\n```\n{}\n```\non error.", False),
        (f"Either\n```json\n{SEVEN}\n```\nor\n```json\n{SEVEN}\n```", False),
        (f"{SEVEN} or {SEVEN}", False),
        (f"[\n{SEVEN}\n]", False),
        (f"I cannot score this CV so here is an example:\n{SEVEN}", False),
        (f"I cannot score this but a valid reply would look like:\n{SEVEN}", False),
        (f"I can't score this so here is one: {SEVEN}", False),
        (f"{SEVEN}\nThis is only an example.", False),
        (f"Je ne peux pas noter ce CV mais voici un exemple :\n{SEVEN}", False),
        (f"### Example\n```json\n{SEVEN}\n```", False),
        (f"Here you go:\n{SEVEN}\nLet me know the CV, as this is a placeholder.", False),
        (f"### Result\n```json\n{SEVEN}\n```", True),
        (f"## Result\nHere it is:\n{SEVEN}", True),
        (f"Score\n{SEVEN}", True),
        (f"Here is the score: {SEVEN} Please let me know if you have questions.", True),
        (f"Here is the result in JSON format:\n{SEVEN}\nFeel free to ask if you would like more.", True),
        (f"Here is the result for the sample: {SEVEN}", True),
        (f"{SEVEN}\nThe CV is strong, but it lacks examples.", True),
        (f"The CV is not bad, though it could be shorter.\n```json\n{SEVEN}\n```", True),
    ],
)
def test_json_is_taken_out_of_prose_only_when_nothing_suggests_an_example(text, is_read):
    assert find_json(text, Score.model_json_schema()) == (SEVEN if is_read else None)


@pytest.mark.parametrize(
    ("prose", "is_read"),
    [
        ("Here is my score:", True),
        ("Voici la note :", True),
        ("I found no issues:", True),
        ("I couldn't find any problems.", True),
        ("There is no CV to score:", False),
        ("The CV is missing.", False),
        ("No puedo evaluarlo:", False),
    ],
)
def test_a_zero_is_an_answer_unless_words_of_doubt_stand_beside_it(prose, is_read):
    found = find_json(f'{prose}\n```json\n{{"score": 0}}\n```', Score.model_json_schema())
    assert found == ('{"score": 0}' if is_read else None)


async def test_a_model_that_shows_an_example_is_told_how_to_decline_and_a_zero_alone_is_read(server):
    server.replies = [Say('Ejemplo: {"score": 0}'), Say('```json\n{"score": 0}\n```')]
    assert await output_of(alone(scorer()), CHAT) == Score(score=0)
    assert "say why and write no JSON" in server.requests[1].body["messages"][-1]["content"]


async def test_a_malformed_answer_is_not_the_text_of_a_union(server):
    server.replies = [Say('{"answer": {"kind": "Score", "value": {"score": 7}'), Say("Unsure")]
    assert await output_of(alone(scorer(output=Score | str)), CHAT) == "Unsure"


async def test_arbiters_and_routers_read_replies_as_agents_do(server):
    def echo(text: str) -> str:
        return text

    step = action(echo)
    judge = ModelArbiter("judge", prompt="", criteria={step: "Is short"})
    path = route("a", when="always").parallel(step).accepted_by(judge).join_quorum(min=1).finish(str, name="a")
    workflow = Workflow(
        "w", start(str).route(ModelRouter("router", input=str), path, route("b", when="never").finish(str, name="b"))
    )
    server.replies = [
        Say('{"route": "b"}', finish="abort"),
        Say('Not {"route": "b"}.\n</think>\n\nSo: {"route": "a"}'),
        Say('{"reason": "It', finish="error"),
        Say('My verdict:\n```json\n{"reason": "It is", "accepted": true}\n```'),
    ]
    assert await output_of(workflow, CHAT) == "go"
    assert not server.replies


@pytest.mark.parametrize(
    "parts", [[TextPart("I will look."), *SEARCH, TextPart("Canberra")], [TextPart("Canberra"), *SEARCH]]
)
async def test_narration_before_a_built_in_tool_is_not_the_answer(make, parts):
    assert await output_of(PLACES["alone"](make(), str), answering(ModelResponse(parts))) == "Canberra"


async def test_a_paused_turn_is_continued(make):
    paused = ModelResponse([TextPart("I will look."), *SEARCH, TextPart("Can")], state="suspended")
    model = answering(paused, ModelResponse([TextPart("berra")]))
    assert await output_of(PLACES["alone"](make(), str), model) == "Canberra"
    assert model.seen[1][-1].parts[-1].content == "Can"


async def test_claudes_pause_is_continued_on_the_wire(server, make, place):
    server.replies = [Say("Can", finish="pause_turn"), Say("berra")]
    assert await output_of(place(make(), str), MODELS["anthropic"]) == "Canberra"
    assert server.requests[1].body["messages"][-1]["role"] == "assistant"


async def test_a_turn_that_never_ends_fails():
    model = answering(ModelResponse([TextPart("Still looking.")], state="suspended"))
    with pytest.raises(ModelError, match="after 10 continuations"):
        await output_of(alone(Agent("agent", input=str)), model)


@pytest.mark.parametrize("finish", ["abort", "error", "OTHER", "never_heard_of"])
async def test_half_an_answer_is_paid_for_and_asked_again(server, make, place, finish):
    server.replies = [Say("Canb", finish=finish), Say("Canberra")]
    async with App(store="memory", model=CHAT) as app:
        result = await app.execute(place(make(), str), "go")
    assert (result.output, result.spend.output_tokens) == ("Canberra", 20)


@pytest.mark.parametrize("finish", ["never_heard_of", "length"])
async def test_whole_json_is_read_whatever_the_server_calls_its_end(server, make, place, finish):
    server.replies = [Say(SEVEN, finish=finish)]
    assert await output_of(place(make(Score), Score), CHAT) == Score(score=7)


async def test_a_repeated_malformed_function_call_fails_that_request_alone(make):
    async def respond(messages, info):
        if "bad" in str(messages[0].parts[0].content):
            details = {"finish_reason": "MALFORMED_FUNCTION_CALL"}
            return ModelResponse([], finish_reason="error", provider_details=details)
        return ModelResponse([TextPart("ok")])

    async with app_for(FunctionModel(respond)) as app:
        workflow = PLACES["alone"](make(), str)
        with pytest.raises(ModelError, match=r"3 attempts.*MALFORMED_FUNCTION_CALL") as caught:
            await app.execute(workflow, "bad")
        statuses = [str(one.status) async for one in app.map(workflow, ["bad"] * 5 + ["good"] * 20)]
    assert type(caught.value) is ModelError
    assert sorted(statuses) == ["failed"] * 5 + ["finished"] * 20


@pytest.mark.parametrize(
    "mixed",
    [{"call_index": 0}, {"call_ids": ("a", "a")}, {"call_ids": ("", "")}, {"call_ids": ("a", "a"), "call_index": 0}],
)
async def test_calls_that_share_an_id_or_an_index_each_run_once(server, make, place, mixed):
    ran = []

    async def weather(city: str) -> str:
        ran.append(city)
        return f"dry in {city}"

    calls = [("weather", {"city": city}) for city in ("Oslo", "Lima", "Rome", "Bern")]
    server.replies = [Say(calls=calls[:2], **mixed), Say(calls=calls[2:], **mixed), Say("done")]
    await output_of(place(make(tools=[weather]), str), CHAT)
    messages = server.requests[-1].body["messages"]
    results = {one["tool_call_id"]: one["content"] for one in messages if one["role"] == "tool"}
    assert sorted(ran) == ["Bern", "Lima", "Oslo", "Rome"]
    for call in (call for one in messages for call in one.get("tool_calls", ())):
        assert results[call["id"]] == f"dry in {json.loads(call['function']['arguments'])['city']}"


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (
            [("f", "a", ""), (None, None, "{}"), ("g", "b", ""), (None, None, '{"x":1}')],
            [("f", "{}"), ("g", '{"x":1}')],
        ),
        ([("f", "a", ""), ("g", "b", "")], [("f", ""), ("g", "")]),
        ([("f", "a", '{"x":'), ("f", "a", '{"y":1}'), ("f", "a", "}"), ("f", "a", "")], [("f", '{"x":{"y":1}}')]),
        ([("get_", "a", ""), ("time", None, "{}")], [("get_time", "{}")]),
    ],
)
def test_streamed_pieces_are_put_together_call_by_call(pieces, expected):
    (name, id, arguments), *rest = pieces
    calls, joined = StreamedCalls(), ToolCallPart(name, arguments, id)
    calls.see(PartStartEvent(index=0, part=joined))
    for name, id, arguments in rest:
        delta = ToolCallPartDelta(tool_name_delta=name, args_delta=arguments, tool_call_id=id)
        calls.see(PartDeltaEvent(index=0, delta=delta))
        joined = delta.apply(joined)
    assert [(part.tool_name, part.args) for part in calls.separate(ModelResponse([joined])).parts] == expected


@pytest.mark.parametrize(("output", "is_named"), [(Score, False), (dict[str, int], True)])
async def test_the_repair_of_prose_names_the_answer_tool_where_there_is_one(server, wire, output, is_named):
    server.replies = [Say("Seven."), Say('{"score": 7, "answer": {}}')]
    await output_of(alone(scorer(output=output)), wire)
    assert ("calling the tool final_answer" in server.requests[1].text) == is_named


async def test_a_tool_may_take_a_value_of_any_type(server, wire):
    def keep(value: Any) -> str:
        return f"kept {value}"

    server.replies = [Say(calls=[("keep", {"value": 17})]), Say("done")]
    await output_of(alone(scorer(output=str, tools=[keep])), wire)
    assert "kept 17" in server.requests[1].text


async def test_after_an_overflow_a_retry_starts_a_new_conversation(server, make):
    sizes = [200_000, 10]

    async def build_log() -> str:
        return "x" * sizes.pop(0)

    server.context_window = 8_000
    server.replies = lambda seen: Say("read") if "xxx" in seen.text else Say(calls=[("build_log", {})])
    workflow = PLACES["alone"](make(tools=[build_log]), str)
    async with App(store="memory", model=CHAT) as app:
        with pytest.raises(ContextOverflowError):
            await app.execute(workflow, "go", id="one")
        assert len(server.requests) == 2
        assert (await app.execute(workflow, "go", id="one", retry=True)).output == "read"


async def test_after_an_overflow_the_prompt_hook_runs_again(server):
    sizes = [200_000, 10]
    server.context_window, server.replies = 8_000, Say(SEVEN)
    workflow = alone(scorer(before_prompt=lambda prompt: "x" * sizes.pop(0)))
    async with App(store="memory", model=CHAT) as app:
        with pytest.raises(ContextOverflowError):
            await app.execute(workflow, "go", id="one")
        assert (await app.execute(workflow, "go", id="one", retry=True)).output == Score(score=7)


async def test_inputs_of_one_type_are_named_for_the_steps_that_gave_them():
    skills, fit = scorer("skills"), scorer("fit")
    both = scorer("both", input=(Annotated[Score, From(fit)], Annotated[Score, From(skills)], str), output=str)
    model = ScriptedModel({skills: Score(score=1), fit: Score(score=2), both: lambda request: request.prompt})
    result = await run(Workflow("w", start(str).to(skills).to(fit).to(both).finish(str)), model)
    assert json.loads(result.output) == {
        "Score (from fit)": {"score": 2},
        "Score (from skills)": {"score": 1},
        "str": "cv",
    }


Percent = Annotated[float, AfterValidator(lambda value: value / 100)]


@pytest.mark.parametrize("hook", [None, lambda answer: answer])
async def test_an_answer_is_validated_once(hook):
    agent = scorer(output=Percent, after_response=hook)
    assert (await run(alone(agent), ScriptedModel({agent: 80}))).output == 0.8


async def test_a_substitute_and_an_own_agents_answer_are_validated_once():
    agent = scorer(output=Percent, on_error=lambda error: 80)
    assert (await run(alone(agent), ScriptedModel({agent: Reply(text="no")}))).output == 0.8
    own = pydantic_ai.Agent(name="own", output_type=Percent)
    assert (await run(PLACES["alone"](own, Percent), ScriptedModel({"own": 80}))).output == 0.8


async def test_the_input_of_a_workflow_tool_is_validated_once():
    agent = scorer(output=str, tools=[Workflow("same", start(Percent).finish(Percent))])
    model = ScriptedModel({agent: [CallTool("same", input=80), lambda request: request.tool_results[0]]})
    assert (await run(alone(agent), model)).output == "0.8"


@pytest.mark.parametrize("criterion", ["", " \n"])
def test_an_empty_criterion_is_refused(criterion):
    with pytest.raises(ValueError, match="the criterion for scorer is empty"):
        ModelArbiter("judge", prompt="Be strict.", criteria={scorer(): criterion})
