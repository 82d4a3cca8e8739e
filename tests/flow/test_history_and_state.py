import operator
import re
from typing import Annotated

import pytest
from pydantic import BaseModel

from quoral import Agent, Context, File, ModelError, Reducer, StateConflictError, StepFailedError, seconds, start, to
from quoral.testing import Reply, ScriptedModel
from tests.support.flows import Doc, after, bound, execute, fails, gives, step

begin = start(Doc)


def talker(name, history=True, **options):
    return Agent(name, input=Doc, output=str, history=history, **options)


opener, first, second, third, closer = map(talker, ["opener", "first", "second", "third", "closer"])


def script(**replies):
    delays = {"opener": 1, "first": 3, "second": 2, "third": 1, "closer": 1}
    return ScriptedModel(
        {name: Reply(f"{name}-said", delay=seconds(delay)) for name, delay in delays.items()} | replies
    )


def heard_by(model, agent):
    return re.findall(r"(\w+)-said", repr(model.requests_of(agent)[-1].messages))


async def test_every_branch_reads_the_history_as_of_the_launch_even_after_a_sibling_has_answered():
    model = script()
    await execute(begin.to(opener).parallel(third, to(after(60, "wait")).to(first)).join().finish(None), model=model)
    assert heard_by(model, first) == heard_by(model, third) == ["opener"]


async def test_the_join_appends_turns_in_listed_order_whoever_answers_first():
    model = script()
    await execute(begin.parallel(first, second, third).join().to(closer).finish(str), model=model)
    assert heard_by(model, closer) == ["first", "second", "third"]


async def test_a_failed_join_appends_nothing():
    model = script(first=Reply(status=400, delay=seconds(3)))
    path = begin.to(opener).parallel(first, third).join().on_join_error(ModelError, closer)
    await execute(path.finish(None), model=model)
    assert heard_by(model, closer) == ["opener"]


async def test_under_a_quorum_only_counted_answers_reach_the_history():
    model = script()
    await execute(begin.parallel(first, second, third).join_quorum(min=2).to(closer).finish(str), model=model)
    assert heard_by(model, closer) == ["second", "third"]


async def test_a_branch_may_read_the_history_and_stay_out_of_it():
    model, reader, stranger = script(), talker("first", "read"), talker("second", False)
    await execute(begin.to(opener).parallel(reader, stranger).join().to(closer).finish(str), model=model)
    assert [heard_by(model, one) for one in (reader, stranger, closer)] == [["opener"], [], ["opener"]]


class Review(BaseModel):
    findings: dict[str, str] = {}
    log: list[str] = []
    owner: str = ""
    tokens: Annotated[int, Reducer(operator.add)] = 10


def writes(name, delay, change):
    return after(delay, name, Context, does=lambda context: change(context.state))


def reports(name, delay):
    def change(state):
        state.findings[name] = f"saw {len(state.log)}"
        state.log.append(name)
        state.tokens += delay

    return writes(name, delay, change)


async def state_after(path, **options):
    read = step("read", Context, gives=Review, does=lambda context: context.state)
    return (await execute(path.to(read).finish(Review), state=Review, **options)).output


async def test_branches_change_their_own_copies_and_the_join_merges_them_in_listed_order():
    state = await state_after(begin.parallel(reports("slow", 3), reports("quick", 1)).join())
    assert state == Review(findings={"slow": "saw 0", "quick": "saw 0"}, log=["slow", "quick"], tokens=14)


async def test_losers_and_failed_joins_leave_the_state_alone():
    launch = begin.parallel(to(reports("slow", 1)).to(after(9, "wait")), reports("quick", 2))
    assert (await state_after(launch.join_quorum(min=1))).log == ["quick"]
    launch = begin.parallel(reports("quick", 1), fails("broken", KeyError(), 2))
    assert await state_after(launch.join().on_join_error(StepFailedError, step("log"))) == Review()


async def test_two_writes_to_one_leaf_are_an_error_that_names_both_branches():
    claims = [writes(name, 1, lambda state: setattr(state, "owner", "same")) for name in ("left", "right")]
    with pytest.raises(StateConflictError, match=r"left.*right"):
        await state_after(begin.parallel(*claims).join())


async def test_hooks_change_the_prompt_collect_answers_and_stand_in_for_a_failure():
    def collect(answer: str, context: Context) -> None:
        context.state.findings[context.step.name] = answer

    def with_findings(prompt: str, context: Context) -> str:
        return f"{prompt} {context.state.findings}"

    def excuse(error: Exception, context: Context) -> str:
        context.meta(failed=type(error).__name__)
        return "no analysis"

    branches = talker("first", False, after_response=collect), talker("second", False, on_error=excuse)
    summary, model = talker("closer", False, before_prompt=with_findings), script(second=Reply(status=400))
    path = begin.parallel(*branches).join().to(summary)
    assert await bound(path, list[str], model=model, state=Review) == (["first-said", "no analysis"],)
    assert "{'first': 'first-said'}" in model.requests_of(summary)[0].prompt


async def test_files_are_inputs_and_joined_answers():
    photo, chart = File(b"\x89PNG\x00\xff", "image/png", "photo.png"), File(b"\xff\xd8", "image/jpeg", "chart.jpg")
    compare = Agent("compare", input=list[File], output=str)
    model = ScriptedModel({compare: "alike"})
    keep = step("keep", File, gives=File, does=lambda file: file)
    await execute(
        start(File).parallel(keep, gives("draw", chart)).join().to(compare).finish(str), input=photo, model=model
    )
    assert list(model.requests[0].files) == [photo, chart]
