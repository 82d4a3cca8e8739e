"""Answers that arbiters send back with `revisions=`."""

import pydantic_ai
import pytest

from quoral import (
    Agent,
    ArbiterError,
    Budget,
    BudgetExceededError,
    Failure,
    ModelArbiter,
    Question,
    Reject,
    StepFailedError,
    Veto,
    VetoError,
    Workflow,
    action,
    arbiter,
    group,
    start,
    to,
    tool,
)
from quoral.analysis.calls import worst_case
from quoral.journal.events import BranchEnded
from quoral.results.render.timeline import lay_out
from quoral.testing import CallTool, Reply, ScriptedModel
from tests.models.flows import Score, app_for, run, scorer
from tests.support.flows import problems, step
from tests.support.model_server import Say

writer = Agent("writer", input=str, output=str)


@arbiter
def critic(answer: str) -> bool | Reject | Veto:
    return Veto("never") if answer == "vile" else answer.startswith("good") or Reject(f"{answer} is weak")


@arbiter
def high(answer: Score) -> bool | Reject:
    return answer.score > 5 or Reject("aim-higher")


def revised(branch=writer, revisions=2, by=critic):
    return start(str).parallel(branch).accepted_by(by, revisions=revisions)


def flow(path, output=str):
    return Workflow("w", path.finish(output))


def texts(request):
    return [getattr(message, "content", None) or message.text.partition("\n")[0] for message in request.messages]


def researcher(kind, looked, **options):
    def look() -> str:
        looked.append(1)
        return "a-fact"

    if kind == "quoral":
        return Agent("writer", input=str, tools=[look], **{"output": str, **options})
    return pydantic_ai.Agent(name="writer", tools=[look], output_type=options.get("output", str))


@pytest.mark.parametrize("kind", ["quoral", "own"])
async def test_the_reason_is_the_next_message_of_the_agent_s_own_conversation(kind):
    looked, script = [], ScriptedModel({"writer": [CallTool("look"), "one", CallTool("look"), "two", "good"]})
    result = await run(flow(revised(researcher(kind, looked)).join()), script)
    rejected = "That answer was rejected: {} is weak".format
    assert texts(script.requests[-1]) == [
        *("cv", "", "a-fact", "one", rejected("one")),
        *("", "a-fact", "two", rejected("two")),
    ]
    (branch,) = result.launches[0].branches
    assert (result.output, branch.output, branch.revisions, len(looked)) == ("good", "good", 2, 2)
    assert result.spend.by_account["writer"].calls == branch.spend.calls == 5


@pytest.mark.parametrize("kind", ["quoral", "own"])
async def test_every_wire_accepts_a_revision(server, wire, kind):
    def answer(score):
        return Say(f'{{"score": {score}}}') if kind == "quoral" else Say(calls=[("final_result", {"score": score})])

    server.replies = [Say(calls=[("look", {})]), answer(1), answer(7)]
    result = await run(flow(revised(researcher(kind, [], output=Score), by=high).join(), Score), wire)
    assert result.output.score == 7
    assert "a-fact" in server.requests[-1].text and "aim-higher" in server.requests[-1].text


@pytest.mark.parametrize(
    "join",
    [
        lambda launch: launch.join(),
        lambda launch: launch.join_quorum(min=1),
        lambda launch: launch.join_vote(),
        lambda launch: launch.join_best(score=len),
        lambda launch: launch.join_quorum_groups(group(writer).finish(str)),
    ],
)
async def test_it_works_with_every_join(join):
    joined = join(revised())
    workflow = flow(joined) if isinstance(joined, type(start(str))) else Workflow("w", joined)
    result = await run(workflow, ScriptedModel({writer: ["one", "good"]}))
    assert result.output == "good"
    assert [event.revisions for event in result.events if isinstance(event, BranchEnded)] == [1]


async def test_only_the_last_rejection_ends_the_branch_and_under_join_it_is_a_failure():
    with pytest.raises(StepFailedError, match="critic rejected the last answer of writer: three is weak") as caught:
        await run(flow(revised().join()), ScriptedModel({writer: ["one", "two", "three"]}))
    (branch,) = caught.value.result.launches[0].branches
    assert (branch.status, branch.rejected_by, branch.revisions, branch.output) == ("failed", ("critic",), 2, "three")
    skipping = flow(revised(revisions=1).join(failures="skip"), list[Failure])
    (failure,) = (await run(skipping, ScriptedModel({writer: ["one", "two"]}))).output
    assert failure.step == "writer" and "two is weak" in failure.message


@pytest.mark.parametrize("failures", ["fail", "skip"])
async def test_a_veto_is_never_revised_and_reaches_no_side_path(failures):
    joined = revised(writer.times(1)).join(failures=failures)
    with pytest.raises(VetoError):
        await run(flow(joined, list[str]), ScriptedModel({writer: ["one", "vile"]}))
    covered = joined.on_join_error(VetoError, step("note"))
    assert (await run(flow(covered, list[str]), ScriptedModel({writer: ["vile"]}))).output == []


async def test_the_whole_chain_judges_each_answer_and_each_link_has_its_own_revisions():
    editor = ModelArbiter("editor", prompt="Edit.", criteria={writer: "It is clear."})
    script = ScriptedModel({writer: ["good 1", "two", "good 3"], editor: [Reject("unclear"), True]})
    chain = revised(revisions=1).accepted_by(editor, revisions=1)
    assert (await run(flow(chain.join()), script)).output == "good 3"
    assert [request.inputs for request in script.requests if request.name == "editor"] == [
        ("good 1", "cv"),
        ("good 3", "cv"),
    ]
    assert worst_case(flow(chain.join()).plan).answers == 6
    with pytest.raises(StepFailedError, match="editor rejected"):
        await run(flow(revised().accepted_by(editor).join()), ScriptedModel({writer: ["good"], editor: [False]}))


async def test_an_arbiter_that_raises_on_a_revision_fails_the_launch():
    @arbiter
    def fragile(answer: str) -> bool:
        return answer != "one" and bool(int(answer))

    with pytest.raises(ArbiterError, match="fragile"):
        await run(flow(revised(by=fragile).join(failures="skip"), str | None), ScriptedModel({writer: ["one", "two"]}))


async def test_only_the_last_step_revises_and_only_its_last_answer_enters_the_history():
    planner, author, reader = (Agent(name, input=str, output=str, history=True) for name in ("p", "a", "r"))
    script = ScriptedModel({planner: ["plan"], author: ["one", "good"], reader: ["read"]})
    workflow = flow(revised(to(planner).to(author)).join().to(reader))
    await run(workflow, script)
    assert texts(script.requests[2]) == ["cv", "plan", "plan", "one", "That answer was rejected: one is weak"]
    assert texts(script.requests[3]) == ["cv", "plan", "plan", "good", "good"]
    assert worst_case(workflow.plan).answers == 5


async def test_a_revision_keeps_repairs_and_the_rewritten_prompt_and_repeats_no_hook():
    calls = []
    agent = scorer(
        before_prompt=lambda prompt: calls.append("prompt") or prompt.upper(),
        after_response=lambda answer: calls.append(answer.score),
    )
    script = ScriptedModel({agent: [Reply(text="oops"), Score(score=1), Score(score=7)]})
    await run(flow(revised(agent, by=high).join(), Score), script)
    assert calls == ["prompt", 1, 7]
    assert texts(script.requests[-1])[:2] == ["CV", "oops"] and len(script.requests[-1].messages) == 5


async def test_an_answer_that_on_error_gave_is_revised_without_running_the_failed_tool_again():
    runs = []

    def broken() -> str:
        runs.append(1)
        raise OSError

    agent = Agent("writer", input=str, output=str, tools=[broken], on_error=lambda error: "stopgap")
    script = ScriptedModel({agent: [CallTool("broken"), "good"]})
    assert (await run(flow(revised(agent).join()), script)).output == "good"
    assert texts(script.requests[-1])[:2] == ["cv", "stopgap"] and runs == [1]


async def test_a_pause_inside_or_after_a_revision_repeats_nothing():
    agent = Agent("writer", input=str, output=str, tools=[tool(lambda: "sent", name="send", needs_approval=True)])
    script = ScriptedModel({agent: ["one", CallTool("send"), "good"]})
    async with app_for(script) as app:
        result = await app.execute(flow(revised(agent).join().to(Question("go", input=str, output=bool))), "cv")
        for _ in range(2):
            result = await (await app.resume(result.pauses[0].id, True)).result()
    assert (result.output, result.spend.calls) == ("good", 3)


async def test_a_budget_stops_revisions_and_a_retry_goes_on_from_the_records():
    validated, own = [], pydantic_ai.Agent(name="writer")
    own.output_validator(lambda answer: validated.append(answer) or answer)
    workflow, script = flow(revised(own).join()), ScriptedModel({"writer": ["one", "two", "good"]})
    async with app_for(script) as app:
        with pytest.raises(BudgetExceededError):
            await app.execute(workflow, "cv", id="one", budget=Budget(calls=2))
        result = await app.execute(workflow, "cv", id="one", budget=Budget(calls=3), retry=True)
    assert validated == ["one", "two", "good"] and result.launches[0].branches[0].revisions == 2


async def test_a_retry_judges_afresh_the_answers_of_an_agent_whose_tools_were_undone():
    @action
    async def send(text: str) -> str:
        if text == "good once":
            raise OSError("cannot send")
        return text

    undone = []
    book = tool(lambda: "booked", name="book", undo=lambda: undone.append(1))
    agent = Agent("writer", input=str, output=str, tools=[book])
    workflow = Workflow("w", revised(agent, revisions=1).join().to(send).finish(str), undo_on_failure=True)
    script = ScriptedModel({agent: [CallTool("book"), "one", "good once", CallTool("book"), "three", "good"]})
    async with app_for(script) as app:
        with pytest.raises(StepFailedError, match="cannot send"):
            await app.execute(workflow, "cv", id="one")
        assert (await app.execute(workflow, "cv", id="one", retry=True)).output == "good"
    assert undone == [1] and "three is weak" in script.requests[-1].prompt


async def test_the_trace_and_the_timeline_show_each_revision():
    result = await run(flow(revised().join_quorum(min=1)), ScriptedModel({writer: ["one", "good"]}))
    assert [(entry.name, entry.is_accepted, entry.verdict) for entry in result.trace[:4]] == [
        ("writer", None, None),
        ("critic", False, None),
        ("writer", None, "counted"),
        ("critic", True, None),
    ]
    assert [(row.state, row.detail) for _, row in lay_out(result).flatten()][1:] == [
        ("counted", "1 revision"),
        ("rejected", "by critic: one is weak"),
        ("counted", "revision 1"),
    ]


@pytest.mark.parametrize(
    "branch", [to(writer).to(step("trim", str, gives=str)), to(writer).on_error(OSError, step("x", gives=str))]
)
def test_a_branch_that_does_not_end_with_an_agent_is_refused(branch):
    assert [problem.code for problem in problems(revised(branch).join().finish(str))] == ["arbiter.cannot-revise"]


def test_revisions_are_part_of_the_shape_only_if_there_are_any():
    plain = flow(start(str).parallel(writer).accepted_by(critic).join_quorum(min=1)).plan.digest
    digests = [flow(revised(revisions=count).join_quorum(min=1)).plan.digest for count in range(3)]
    assert digests[0] == plain and len(set(digests)) == 3


@pytest.mark.parametrize("revisions", [-1, 1.5, True])
def test_revisions_is_a_count(revisions):
    with pytest.raises((TypeError, ValueError), match="revisions"):
        revised(revisions=revisions)
