from typing import Annotated, NewType

import pytest
from pydantic import BaseModel

from quoral import (
    Agent,
    Answer,
    Arbiter,
    ArbiterError,
    Context,
    From,
    InvalidOutputError,
    ModelArbiter,
    Reject,
    StepFailedError,
    UsageError,
    Vote,
    action,
    arbiter,
    hours,
    on_answer,
    router,
)
from quoral.testing import CallTool, ScriptedModel, run_arbiter, run_arbiter_sync, run_step, run_step_sync
from tests.support.flows import Doc, Note, Risk, Score, agent, step

skills, risks = agent("skills"), agent("risks", Risk)


class Tally(BaseModel):
    seen: list[str] = []


@action
def summarise(doc: Doc, scores: list[Score], risk: Risk | None, *, unit: str = "points") -> Note:
    return Note(note=f"{doc.text}: {sum(each.score for each in scores)} {unit}, risk {risk and risk.level}")


async def test_values_bind_by_type_in_any_order():
    assert (await run_step(summarise, [Score(score=2)], Doc())).output.note == "doc: 2 points, risk None"
    assert (await run_step(summarise, "stars", Risk(level=3), Doc(), [])).output.note == "doc: 0 stars, risk 3"


def test_a_test_need_not_be_async():
    assert run_step_sync(summarise, Doc(), [Score()]).output.note == "doc: 1 points, risk None"


async def test_the_blocking_form_says_what_to_use_inside_a_loop():
    with pytest.raises(UsageError, match="await run_step"):
        run_step_sync(summarise, Doc(), [])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((Doc(),), r"parameter scores of summarise requires list\[Score\], and got Doc"),
        ((Doc(), [Note()]), "parameter scores"),
        ((Doc(), Doc(), []), "2 values fit parameter doc"),
        ((Doc(), [], Note()), "nothing in summarise takes this Note"),
    ],
)
async def test_a_missing_ambiguous_or_spare_value_is_refused(values, message):
    with pytest.raises(UsageError, match=message):
        await run_step(summarise, *values)


async def test_parameters_that_a_value_cannot_tell_apart_go_by_name():
    Title = NewType("Title", str)

    @action
    async def compare(mine: Annotated[Score, From(skills)], other: Score | None, title: Title) -> str:
        return f"{title} {mine.score} {other.score}"

    with pytest.raises(UsageError, match="fits both parameter mine and parameter other"):
        await run_step(compare, Score(), "t")
    assert (await run_step(compare, Score(score=2), "t", arguments={"mine": Score()})).output == "t 1 2"
    with pytest.raises(UsageError, match="no parameter mien"):
        await run_step(summarise, Doc(), [], arguments={"mien": Score()})
    with pytest.raises(TypeError, match="arguments="):
        await run_step(compare, mine=Score())


async def test_provenance_is_added_or_dropped_as_a_parameter_asks():
    @action
    async def sources(one: Answer[Doc], many: list[Answer[Score]], bare: Risk, vote: Vote[Note]) -> list[str]:
        return [one.producer, *(each.producer for each in many), str(bare.level), vote.key]

    values = Doc(), [Answer(Score(), "skills"), Score()], Answer(Risk(), "risks"), Vote(Note(), "k", {}, 0, False)
    assert (await run_step(sources, *values)).output == ["start", "skills", "start", "1", "k"]


async def test_a_side_paths_step_takes_its_error():
    explain = step("explain", StepFailedError, gives=str, does=str)
    assert (await run_step(explain, StepFailedError("down"))).output == "down"


async def test_the_context_has_deps_state_place_notes_and_virtual_time():
    @action
    async def note(context: Context) -> None:
        await context.clock.sleep(hours(5))
        context.state.seen.append(f"{context.deps} {context.step.copy_number} {context.step.item_index}")
        context.meta(hour=context.clock.now().hour)

    state = Tally(seen=["earlier"])
    run = await run_step(note, deps="db", state=state, copy_number=2, item_index=0)
    assert (run.state.seen, run.notes, state.seen) == (["earlier", "db 2 0"], {"hour": 5}, ["earlier"])
    with pytest.raises(UsageError, match="state="):
        await run_step(note)


async def test_an_output_that_a_real_run_would_refuse_is_refused():
    with pytest.raises(InvalidOutputError, match="wrong"):
        await run_step(step("wrong", gives=Score, does=Note))


async def test_a_router_gives_its_route():
    @router
    def by_length(doc: Doc) -> str:
        return "long" if len(doc.text) > 3 else "short"

    assert (await run_step(by_length, Doc())).output == "short"


async def test_an_agent_runs_with_its_inputs_tools_state_and_deps():
    async def remember(fact: str, context: Context) -> str:
        """Keep a fact."""
        context.state.seen.append(f"{context.deps}: {fact}")
        context.meta(kept=1)
        return "kept"

    writer = Agent("writer", input=(Doc, list[Score], Risk | None), output=Note, tools=[remember])
    model = ScriptedModel({writer: [CallTool("remember", fact="x"), Note(note="done")]})
    run = await run_step(writer, [Score()], Doc(), model=model, deps="db", state=Tally(seen=["earlier"]))
    assert (run.output, run.state.seen, run.notes) == (Note(note="done"), ["earlier", "db: x"], {"kept": 1})
    assert model.requests[0].inputs == (Doc(), [Score()], None)


async def test_without_a_model_an_agent_calls_no_provider(monkeypatch):
    monkeypatch.setenv("QUORAL_MODEL", "nobody:nothing")
    with pytest.raises(StepFailedError, match="no reply for it"):
        await run_step(skills, Doc())


def test_an_arbiter_takes_the_answer_then_values_by_type():
    @arbiter
    def improves(answer: Score, before: Annotated[Score, From(skills)], context: Context) -> bool | Reject:
        return answer.score > before.score or Reject(f"copy {context.step.copy_number} is no better")

    assert run_arbiter_sync(improves, Score(score=2), Score(score=1)) is True
    assert run_arbiter_sync(improves, Score(), Score(), copy_number=3) == Reject("copy 3 is no better")
    with pytest.raises(UsageError, match="does not take a Note"):
        run_arbiter_sync(improves, Note(), Score())


async def test_an_arbiter_class_judges_by_the_step_that_answered():
    class Sane(Arbiter):
        @on_answer(skills)
        def from_skills(self, answer: Score) -> bool:
            return answer.score > 5

        @on_answer(risks)
        async def from_risks(self, answer: Risk) -> bool:
            return answer.level

    assert await run_arbiter(Sane, Score(), of=skills) is False
    with pytest.raises(ArbiterError, match="returned int"):
        await run_arbiter(Sane(), Risk(), of="risks")
    with pytest.raises(UsageError, match=r"judges skills, risks.*of="):
        await run_arbiter(Sane, Score())


async def test_a_model_arbiter_is_sent_the_criterion_the_answer_and_the_input():
    judge = ModelArbiter("judge", prompt="Be strict.", criteria={skills: "Has a score", risks: "Names a risk"})
    model = ScriptedModel({judge: [Reject("vague")]})
    assert await run_arbiter(judge, Risk(), Doc(), of=risks, model=model) == Reject("vague")
    (request,) = model.requests
    assert request.inputs == (Risk(), Doc())
    assert "Names a risk" in request.instructions


async def test_what_is_no_step_or_arbiter_is_refused():
    with pytest.raises(TypeError, match="takes an action"):
        await run_step(len)
    with pytest.raises(TypeError, match="takes an @arbiter"):
        await run_arbiter(summarise, Score())
