import json

import pytest
from pydantic_ai import RequestUsage
from pydantic_ai.models.decision import ChoiceAnswer, DecisionModel, DecisionResponse, NoulAnswer

from quoral import (
    Choice,
    ModelArbiter,
    ModelRouter,
    Reject,
    ThisWorkflow,
    Workflow,
    action,
    optional,
    route,
    seconds,
    start,
)
from quoral.core.errors import ArbiterError
from quoral.testing import Reply, ScriptedModel
from tests.models.flows import SEVEN, Score, run, scorer
from tests.support.model_server import Say

a, b = scorer("a"), scorer("b")


def judged(model=None):
    judge = ModelArbiter("judge", prompt="Be strict.", criteria={a: "Is high", b: "Is low"}, model=model)
    return Workflow("w", start(str).parallel(a, b).accepted_by(judge).join_quorum(min=1, max=2).finish(list[Score]))


def fixed(name):
    def give(text: str) -> str:
        return name

    return action(give, name=name)


def routed(model=None):
    router = ModelRouter("triage", input=str, prompt="Sort tickets.", model=model)
    routes = [route(name, when=f"about {name}").to(fixed(name)).finish(str, name=name) for name in ("bills", "bugs")]
    return Workflow("w", start(str).route(router, *routes))


class Oracle(DecisionModel):
    """Says yes to "Is high" only, and picks the last of any choices."""

    model_name, system = "oracle", "test"

    def __init__(self):
        super().__init__()
        self.asked = []

    async def decide(self, request, model_settings):
        self.asked.append(request)
        answers = {name: self._answer(question) for name, question in request.questions.items()}
        return DecisionResponse(answers=answers, model_name="oracle", usage=RequestUsage(input_tokens=9))

    def _answer(self, question):
        if question.type == "noul":
            return NoulAnswer(noul=0.51 if question.instructions == "Is high" else 0.5)
        last = list(question.criteria)[-1]
        return ChoiceAnswer(choice=last, confidence=1, probabilities={key: key == last for key in question.criteria})


async def test_a_model_arbiter_sees_the_criterion_the_question_and_the_answer():
    def verdict(request):
        return True if "Is high" in request.instructions else Reject("too high")

    model = ScriptedModel({a: Score(score=8), b: Score(score=9), "judge": verdict})
    result = await run(judged(), model)
    assert result.output == [Score(score=8)]
    assert result.launches[0].branches[1].reason == "too high"
    assert json.loads(model.requests_of("judge")[0].prompt) == {"input": {"str": "cv"}, "answer": {"score": 8}}
    assert result.spend.by_account["arbiter:judge"].calls == 2


async def test_an_arbiter_without_a_verdict_fails_the_launch():
    with pytest.raises(ArbiterError):
        await run(judged(), ScriptedModel({"judge": Reply(text="perhaps")}, default=Score(score=1)))


async def test_a_chat_model_judges_over_every_wire(server, wire):
    def reply(seen):
        is_verdict = "Criterion" in seen.text
        return Say(json.dumps({"reason": "r", "accepted": "Is low" in seen.text}) if is_verdict else SEVEN)

    server.replies = reply
    result = await run(judged(), wire)
    assert [branch.verdict for branch in result.launches[0].branches] == ["rejected", "counted"]


async def test_a_decision_model_gets_one_question_and_counts_above_one_half(server):
    server.replies, oracle = Say(SEVEN), Oracle()
    result = await run(judged(oracle), f"any@{server.url}")
    assert [branch.verdict for branch in result.launches[0].branches] == ["counted", "rejected"]
    assert oracle.asked[0].state == {"instructions": "Be strict.", "input": {"str": "cv"}, "answer": {"score": 7}}
    assert result.spend.by_account["arbiter:judge"].input_tokens == 18


async def test_a_decision_model_can_route():
    assert (await run(routed(Oracle()), None)).finish == "bugs"


async def test_a_router_is_sent_back_when_it_invents_a_route():
    model = ScriptedModel({"triage": ["sales", "bugs"]})
    result = await run(routed(), model)
    assert result.finish == "bugs"
    assert "- bills: about bills" in model.requests[0].instructions
    assert result.spend.by_account["router:triage"].calls == 2


async def test_a_router_picks_optional_branches():
    launch = route("all").parallel(fixed("x"), optional(fixed("y"), when="why"), optional(fixed("z"), when="zed"))
    flow = start(str).route(ModelRouter("triage", input=str), launch.join().finish(list[str]))
    model = ScriptedModel({"triage": Reply(Choice("all", ["z"]), delay=seconds(1))})
    assert (await run(Workflow("w", flow), model)).output == ["x", "z"]


async def test_the_route_that_recurses_is_not_offered_at_max_depth():
    routes = route("split").to(ThisWorkflow).finish(str), route("stop").to(fixed("base")).finish(str)
    model = ScriptedModel({"triage": lambda request: request.schema["properties"]["route"]["enum"][0]})
    workflow = Workflow("w", start(str).route(ModelRouter("triage", input=str), *routes), max_depth=2)
    assert (await run(workflow, model)).output == "base"
