"""An answer counts by when it was given, and a question that cannot matter is not offered."""

from contextlib import nullcontext
from datetime import date
from decimal import Decimal

import pytest
from msgspec import Raw
from pydantic import BaseModel, field_validator

from quoral import (
    Context,
    InputError,
    PauseClosedError,
    Question,
    QuorumNotReachedError,
    Workflow,
    action,
    arbiter,
    hours,
    minutes,
    seconds,
    start,
    to,
)
from quoral.journal.events import JoinDecided, PauseAnswered, PauseClosed, PauseOpened
from quoral.stores.contract import Message
from tests.support.sites import states

MINUTE = minutes(1)
ann, bob, cy = signers = [Question(name, input=str, output=int) for name in ("ann", "bob", "cy")]


@arbiter
async def takes_that_long(answer: int, context: Context) -> bool:
    await context.clock.sleep(seconds(answer))
    return True


@action
async def think(answer: int, context: Context) -> float:
    await context.clock.sleep(seconds(answer))
    return answer


def quorum(*branches, check=None, output=int, **join):
    launch = start(str).parallel(*branches)
    launch = launch.accepted_by(check) if check else launch
    return Workflow("flow", launch.join_quorum(deadline=hours(1), **join).finish(list[output]))


async def answer_then_leave(site, flow, *answers, after=MINUTE):
    async with site.app() as app:
        pauses = (await app.execute(flow, "refund", id="x")).pauses
        await site.clock.advance(after)
        for position, answer in answers:
            await app.answer(pauses[position].id, answer)
            await site.clock.advance(seconds(0.1))
        await site.clock.advance(hours(2))
        return await app.execute(flow, "refund", id="x")


async def test_answers_count_in_the_order_given_however_long_their_arbiters_take(site):
    flow = quorum(*signers, check=takes_that_long, min=2)
    result = await answer_then_leave(site, flow, (2, 30), (0, 1), after=hours(1) - seconds(1))
    assert (result.output, states(result)) == ([30, 1], ["counted", "cancelled", "counted"])


async def test_an_arbiter_that_hangs_holds_the_launch_only_for_its_grace(site):
    flow = quorum(ann, bob, check=takes_that_long, min=1, grace=seconds(10), losers="finish")
    with pytest.raises(QuorumNotReachedError, match="deadline"):
        await answer_then_leave(site, flow, (0, 10**6), after=hours(1) - seconds(1))
    assert site.elapsed < 3 * 3600 + 30


@pytest.mark.parametrize("is_child", [False, True])
async def test_the_wait_for_a_worker_takes_no_time_from_the_steps_after_a_question(site, is_child):
    def branch(question):
        if is_child:
            return Workflow(f"ask-{question.name}", start(str).to(question).to(think).finish(float))
        return to(question).to(think)

    flow = quorum(branch(ann), branch(bob), output=float, min=1, max=2)
    result = await answer_then_leave(site, flow, (0, 58 * 60), (1, 60 * 60))
    assert (result.output, states(result)) == ([58 * 60], ["counted", "cancelled"])


async def test_an_accepted_answer_counts_although_the_owner_reads_it_after_the_deadline(site):
    flow = quorum(ann, site.step("hang", input=str, output=int, is_gated=True), min=1)
    async with site.app() as app:
        handle = await app.start(flow, "refund", id="x")
        await site.started["hang"].wait()
        await site.clock.idle()
        (pause,) = await app.pauses()
        app._host.dispatcher.runner._unwatch()  # Word of new mail is still on its way.
        answered = PauseAnswered(site.clock.time(), pause.path, id=pause.id, answer=Raw(b"7"))
        await app.store.post([Message("x", "answer", answered)])
        assert (await handle.result()).output == [7]


async def test_the_store_takes_no_answer_for_a_child_once_its_parent_has_stopped_listening(site):
    child = Workflow("child", start(str).to(ann).finish(int))
    async with site.app() as app:
        with pytest.raises(QuorumNotReachedError) as raised:
            await app.execute(quorum(child, site.step("hang", input=str, output=int, is_gated=True), min=1), "refund")
    (opened,) = [event for event in raised.value.result.children[0].events if type(event) is PauseOpened]
    closed, decided = [event for event in raised.value.result.events if type(event) in (PauseClosed, JoinDecided)]
    assert (closed.id, type(decided)) == (opened.id, JoinDecided)


async def test_a_question_is_not_offered_once_expiries_have_doomed_its_quorum(site):
    brief = [Question(name, input=str, output=int, expires=minutes(5)) for name in ("ann", "bob")]
    async with site.app() as app:
        *_, last = (await app.execute(quorum(*brief, cy, min=2), "refund")).pauses
        first, _, saved = (await app.execute(quorum(*brief, cy, min=2), "refund")).pauses
        await app.answer(first.id, 1)
        await site.clock.advance(minutes(6))
        assert [pause.id for pause in await app.pauses()] == [saved.id]
        with pytest.raises(PauseClosedError, match="no longer needs it"):
            await app.answer(last.id, 1)


@arbiter
def agrees(answer: bool) -> bool:
    return answer


@pytest.mark.parametrize(("check", "offered"), [(None, []), (agrees, ["cy"])])
async def test_a_question_is_not_offered_once_enough_answers_are_in(site, check, offered):
    flow = quorum(*(Question(each.name, input=str, output=bool) for each in signers), check=check, output=bool, min=2)
    async with site.app() as app:
        *first, last = (await app.execute(flow, "refund")).pauses
        for pause in first:
            await app.answer(pause.id, True)
        assert [pause.name for pause in await app.pauses()] == offered
        with nullcontext() if offered else pytest.raises(PauseClosedError):
            await app.answer(last.id, True)


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        if number % 2:
            raise ValueError("it must be even")
        return number


async def test_a_refused_answer_and_its_reason_come_with_the_question_again(site):
    flow = Workflow("flow", start(str).to(Question("pick", input=str, output=Even)).finish(Even))
    async with site.app() as app:
        (first,) = (await app.execute(flow, "any", id="x")).pauses
    async with site.app() as without_the_code:
        await without_the_code.answer(first.id, {"number": 3})
    async with site.app() as app:
        (again,) = (await app.execute(flow, "any", id="x")).pauses
        assert await app.pauses() == [again]
    assert (first.refusal, again.refused_answer) == (None, {"number": 3})
    assert "it must be even" in again.refusal


@pytest.mark.parametrize("expires", [None, minutes(30)])
async def test_a_refused_answer_hides_no_question_and_gives_nobody_more_time(site, expires):
    questions = [Question(name, input=str, output=Even, expires=expires) for name in ("ann", "bob")]
    flow = quorum(*questions, output=Even, min=1)
    async with site.app() as app:
        first, second = (await app.execute(flow, "any", id="x")).pauses
    async with site.app() as without_the_code:
        await without_the_code.answer(first.id, {"number": 3})
        assert [pause.id for pause in await without_the_code.pauses()] == [second.id]
    await site.clock.advance(expires or hours(2))
    async with site.app() as app:
        with pytest.raises(QuorumNotReachedError):
            await app.execute(flow, "any", id="x")


async def test_a_question_shows_several_inputs_as_a_tuple(site):
    approve = Question("approve", input=(str, Even), output=bool)
    path = start(str).to(site.step("draft", input=str, output=Even, does=lambda _: Even(number=2))).to(approve)
    async with site.app() as app:
        (pause,) = (await app.execute(Workflow("flow", path.finish(bool)), "order")).pauses
        assert pause.input == ("order", Even(number=2))
        assert (await (await app.resume(pause.id, True)).result()).output is True


@pytest.mark.parametrize(("kind", "answer"), [(int, 1), (float, 1.5)])
async def test_enough_numbers_close_the_other_questions(site, kind, answer):
    flow = quorum(*(Question(each.name, input=str, output=kind) for each in signers), output=kind, min=2)
    async with site.app() as app:
        *first, last = (await app.execute(flow, "refund")).pauses
        for pause in first:
            await app.answer(pause.id, answer)
        assert await app.pauses() == []
        with pytest.raises(PauseClosedError):
            await app.answer(last.id, answer)


@pytest.mark.parametrize(("kind", "good"), [(Decimal, "3.10"), (date, "2024-03-30")])
async def test_text_that_its_type_cannot_parse_is_refused_without_the_code(site, kind, good):
    flow = Workflow("flow", start(str).to(Question("ask", input=str, output=dict[str, kind])).finish(dict[str, kind]))
    async with site.app() as app:
        (pause,) = (await app.execute(flow, "any")).pauses
    async with site.app() as without_the_code:
        with pytest.raises(InputError, match="amount: 'drei'"):
            await without_the_code.answer(pause.id, {"amount": "drei"})
        await without_the_code.answer(pause.id, {"amount": good})


@arbiter
def any_number(answer: Even) -> bool:
    return True


@pytest.mark.parametrize("losers", ["cancel", "finish"])
@pytest.mark.parametrize("check", [None, any_number])
async def test_an_accepted_answer_that_the_join_did_not_need_is_kept_as_surplus(site, check, losers):
    branches = [Question(each.name, input=str, output=Even) for each in signers]
    flow = quorum(*branches, check=check, output=Even, min=2, losers=losers)
    result = await answer_then_leave(site, flow, *((at, Even(number=2 * at)) for at in (2, 1, 0)))
    assert [each.number for each in result.output] == [4, 2]
    assert states(result) == ["surplus", "counted", "counted"]
    assert result.launches[0].branches[0].output == {"number": 0}
