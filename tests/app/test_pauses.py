import asyncio
import gc

import pytest
from pydantic import BaseModel, field_validator

from quoral import (
    Agent,
    InputError,
    NotFinishedError,
    NotFoundError,
    PauseClosedError,
    Question,
    QuestionExpiredError,
    QuorumNotReachedError,
    Result,
    Workflow,
    arbiter,
    group,
    hours,
    minutes,
    seconds,
    start,
    to,
)
from quoral.engine.execution import Execution
from quoral.engine.frame import Frame
from quoral.testing import Reply, ScriptedModel
from tests.support.flows import Doc, Note, Risk, Score
from tests.support.sites import states

rate = Question("rate", input=Doc, output=Score)
rating = Workflow("rating", start(Doc).to(rate).finish(Score))
ann, bob, cy = (Question(name, input=Doc, output=Score) for name in ("ann", "bob", "cy"))


@arbiter
async def is_positive(answer: Score) -> bool:
    return answer.score > 0


async def answer(app, pause, value):
    return await (await app.resume(pause.id, value)).result()


async def test_a_question_pauses_and_its_answer_goes_on_in_another_app(site):
    flow = Workflow("flow", start(Doc).to(site.step("before", output=Note)).to(rate).finish(Score))
    async with site.app() as app:
        paused = await app.execute(flow, Doc(text="cv"))
    assert paused.status == "paused"
    with pytest.raises(NotFinishedError):
        _ = paused.output
    async with site.app(workflows=[flow]) as app:
        (pause,) = await app.pauses()
        assert (pause.id, pause.name, pause.input) == (paused.pauses[0].id, "rate", Doc(text="cv"))
        assert (await answer(app, pause, Score(score=7))).output == Score(score=7)
        assert await app.pauses() == []
    assert site.runs == {"before": 1}


async def test_executing_a_paused_id_again_asks_nothing_new(site):
    async with site.app() as app:
        first, second = [await app.execute(rating, Doc(), id="x") for _ in range(2)]
        assert [pause.id for pause in await app.pauses()] == [first.pauses[0].id] == [second.pauses[0].id]


async def test_the_first_of_many_answers_wins(site):
    async with site.app() as one, site.app(workflows=[rating]) as other:
        (pause,) = (await one.execute(rating, Doc(), id="x")).pauses
        tries = [app.resume(pause.id, Score(score=score)) for score, app in enumerate([one, other] * 3)]
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        (won,) = [score for score, outcome in enumerate(outcomes) if not isinstance(outcome, PauseClosedError)]
        assert (await outcomes[won].result()).output == Score(score=won)


async def test_a_bad_answer_is_refused_and_leaves_the_pause_open(site):
    async with site.app() as app, site.app() as without_code:
        (pause,) = (await app.execute(rating, Doc())).pauses
        for client in (app, without_code):
            with pytest.raises(InputError, match="score"):
                await client.resume(pause.id, {"score": "high"})
        with pytest.raises(NotFoundError):
            await app.resume("pause-unknown", Score())
        assert (await answer(app, pause, {"score": 3})).output == Score(score=3)


async def test_a_process_without_the_code_can_answer(site):
    async with site.app() as app:
        await app.execute(rating, Doc(text="cv"), id="x")
    async with site.app() as without_code:
        (pause,) = await without_code.pauses()
        assert pause.input == {"text": "cv"}
        await without_code.answer(pause.id, {"score": 4})
        assert await without_code.pauses() == []
    async with site.app() as app:
        assert (await app.execute(rating, Doc(text="cv"), id="x")).output == Score(score=4)


async def test_an_answer_that_only_the_code_can_refuse_is_asked_for_again(site):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def _is_even(cls, number):
            assert number % 2 == 0
            return number

    flow = Workflow("flow", start(Doc).to(Question("even", input=Doc, output=Even)).finish(Even))
    async with site.app() as app, site.app() as without_code:
        (first,) = (await app.execute(flow, Doc(), id="x")).pauses
        await without_code.answer(first.id, {"number": 1})
        (second,) = (await app.execute(flow, Doc(), id="x")).pauses
        assert second.id != first.id
        assert (await answer(app, second, Even(number=2))).output == Even(number=2)


async def test_a_late_answer_is_refused_and_the_expiry_takes_its_side_path(site):
    timed = Question("timed", input=Doc, output=Score, expires=hours(1))
    fallback = to(site.step("fallback", output=Note)).finish(Note)
    flow = Workflow("flow", start(Doc).to(timed).on_error(QuestionExpiredError, fallback).finish(Score))
    async with site.app() as app:
        (pause,) = (await app.execute(flow, Doc(), id="x")).pauses
        assert pause.expires_at == site.clock.now() + hours(1)
        await site.clock.advance(hours(1))
        assert await app.pauses() == []
        with pytest.raises(PauseClosedError):
            await app.resume(pause.id, Score())
        assert (await app.handle("x").result()).output == Note()


async def test_an_answer_given_in_time_counts_although_nobody_ran_it_until_later(site):
    timed = Question("timed", input=Doc, output=Score, expires=minutes(5))
    flow = Workflow("flow", start(Doc).parallel(timed, bob).join_quorum(min=1, deadline=minutes(5)).finish(Score))
    async with site.app() as app:
        pause, _ = (await app.execute(flow, Doc(), id="x")).pauses
        await app.answer(pause.id, Score(score=9))
        await site.clock.advance(hours(1))
        assert (await app.execute(flow, Doc(), id="x")).output == Score(score=9)


async def test_a_question_expires_while_its_sibling_still_runs(site):
    timed = Question("timed", input=Doc, output=Score, expires=seconds(5))
    flow = Workflow("flow", start(Doc).parallel(timed, site.step("slow", takes=60)).join().finish(list[Score]))
    async with site.app() as app:
        with pytest.raises(QuestionExpiredError):
            await app.execute(flow, Doc())
    assert (site.elapsed, site.cancelled) == (5, ["slow"])


async def test_one_branch_is_answered_while_its_sibling_still_runs(site):
    asked = to(rate).to(site.step("after", Score, Note))
    flow = Workflow(
        "flow", start(Doc).parallel(asked, site.step("slow", output=Risk, is_gated=True)).join().finish(Note)
    )
    async with site.app() as app, site.app() as other:
        handle = await app.start(flow, Doc())
        await site.clock.idle()
        await other.answer((await other.pauses())[0].id, Score())
        await site.started["after"].wait()
        site.gates["slow"].set()
        assert (await handle.result()).output == Note()
    assert site.runs == {"slow": 1, "after": 1}


async def test_one_refusal_among_three_needed_withdraws_the_other_questions(site):
    launch = start(Doc).parallel(ann, bob, cy).accepted_by(is_positive)
    flow = Workflow("flow", launch.join_quorum(min=3).finish(list[Score]))
    async with site.app() as app:
        pauses = (await app.execute(flow, Doc())).pauses
        assert [pause.name for pause in pauses] == ["ann", "bob", "cy"]
        with pytest.raises(QuorumNotReachedError) as caught:
            await answer(app, pauses[1], Score(score=0))
        assert states(caught.value.result) == ["cancelled", "rejected", "cancelled"]
        assert await app.pauses() == []
        with pytest.raises(PauseClosedError, match="withdrawn"):
            await app.resume(pauses[0].id, Score())


@pytest.mark.parametrize("is_judged", [False, True])
async def test_answers_that_arrive_while_nobody_runs_count_in_the_order_given(site, is_judged):
    launch = start(Doc).parallel(ann, bob, cy)
    launch = launch.accepted_by(is_positive) if is_judged else launch
    flow = Workflow("flow", launch.join_quorum(min=2, deadline=hours(1)).finish(list[Score]))
    async with site.app() as app:
        pauses = (await app.execute(flow, Doc(), id="x")).pauses
        for index in (2, 1, 0):
            await site.clock.advance(minutes(1))
            await app.answer(pauses[index].id, Score(score=index + 1))
        assert (await app.execute(flow, Doc(), id="x")).output == [Score(score=3), Score(score=2)]


async def test_an_answer_after_the_quorums_deadline_is_refused(site):
    launch = start(Doc).parallel(site.step("quick"), ann)
    flow = Workflow("flow", launch.join_quorum(min=1, max=2, deadline=hours(1)).finish(list[Score]))
    async with site.app() as app:
        (pause,) = (await app.execute(flow, Doc(), id="x")).pauses
        await site.clock.advance(hours(1))
        with pytest.raises(PauseClosedError):
            await app.resume(pause.id, Score(score=5))
        result = await app.handle("x").result()
    assert (result.output, states(result)) == ([Score()], ["counted", "cancelled"])


async def test_a_faster_branch_withdraws_the_question_that_lost(site):
    flow = Workflow("flow", start(Doc).parallel(ann, site.step("quick", takes=1)).join_quorum(min=1).finish(Score))
    async with site.app() as app:
        result = await app.execute(flow, Doc())
        assert (states(result), result.pauses, await app.pauses()) == (["cancelled", "counted"], [], [])


async def test_paused_branches_hold_no_slot_and_are_listed_in_item_order(site):
    flow = Workflow("flow", start(list[Doc]).for_each(rate, max_concurrency=1).join().finish(list[Score]))
    async with site.app() as app:
        pauses = (await app.execute(flow, [Doc(text=str(n)) for n in range(12)])).pauses
        assert [pause.input.text for pause in pauses] == [str(n) for n in range(12)]
        for pause in reversed(pauses):
            result = await answer(app, pause, Score(score=int(pause.input.text)))
    assert [each.score for each in result.output] == list(range(12))


async def test_each_round_of_a_loop_asks_its_own_question(site):
    def is_enough(score: Score) -> bool:
        return score.score == 3

    flow = Workflow("flow", start(Doc).loop(to(rate), until=is_enough, max_iterations=5).finish(Score))
    async with site.app() as app:
        result, ids = await app.execute(flow, Doc()), []
        while result.pauses:
            ids.append(result.pauses[0].id)
            result = await answer(app, result.pauses[0], Score(score=len(ids)))
    assert (result.output, len(set(ids))) == (Score(score=3), 3)


async def test_people_can_vote_and_are_asked_only_as_needed(site):
    flow = Workflow("flow", start(Doc).parallel(ann, bob, cy).join_vote(key=lambda each: each.score).finish(Score))
    async with site.app() as app:
        first, second = (await app.execute(flow, Doc())).pauses
        await answer(app, first, Score(score=1))
        (third,) = (await answer(app, second, Score(score=2))).pauses
        assert (third.name, (await answer(app, third, Score(score=2))).output) == ("cy", Score(score=2))


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_child_that_pays_and_pauses_is_charged_once(site, placement):
    draft = Agent("draft", input=Doc, output=Note)
    child = Workflow("child", start(Doc).to(draft).to(rate).finish(Score))
    flow = Workflow("flow", start(Doc).to(child, placement=placement).finish(Score))
    model = ScriptedModel({draft: [Reply(Note(), input_tokens=40, output_tokens=10)]})
    async with site.app(model=model) as app:
        (pause,) = (await app.execute(flow, Doc())).pauses
    async with site.app(model=model, workflows=[flow]) as app:
        result = await answer(app, pause, Score(score=2))
    assert (result.output, result.spend.calls, result.spend.tokens) == (Score(score=2), 1, 50)


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_deadline_in_the_parent_refuses_a_late_answer_in_the_child(site, placement):
    launch = start(Doc).parallel(rating, site.step("quick"), placement=placement)
    flow = Workflow("flow", launch.join_quorum(min=1, max=2, deadline=hours(1)).finish(list[Score]))
    async with site.app() as app:
        (pause,) = (await app.execute(flow, Doc(), id="x")).pauses
        await site.clock.advance(hours(2))
        assert await app.pauses() == []
        with pytest.raises(PauseClosedError):
            await app.resume(pause.id, Score(score=5))
        result = await app.handle("x").result()
    assert (result.output, result.children[0].status) == ([Score()], "cancelled")


@pytest.mark.parametrize("placement", [None, "same_instance", "any_instance"])
async def test_answers_to_all_the_pauses_of_a_tree_at_once_all_arrive(site, placement):
    launch = start(list[Doc]).for_each(rating if placement else rate, placement=placement)
    flow = Workflow("flow", launch.join().finish(list[Score]), max_concurrent_executions=2)
    async with site.app() as one, site.app(workflows=[flow]) as other:
        pauses = (await one.execute(flow, [Doc()] * 8, id="x")).pauses
        answers = (answer((one, other)[n % 2], pause, Score(score=n)) for n, pause in enumerate(pauses))
        await asyncio.gather(*answers)
        assert [each.score for each in (await one.get("x")).output] == list(range(8))


async def test_a_quorum_absorbs_an_expiry_and_asks_the_next_person(site):
    timed = Question("timed", input=Doc, output=Score, expires=hours(1))
    flow = Workflow("flow", start(Doc).parallel(timed, bob).join_quorum(min=1, launch="as_needed").finish(Score))
    async with site.app() as app:
        assert [pause.name for pause in (await app.execute(flow, Doc(), id="x")).pauses] == ["timed"]
        await site.clock.advance(hours(1))
        (pause,) = (await app.execute(flow, Doc(), id="x")).pauses
        assert states(await answer(app, pause, Score())) == ["skipped", "counted"]


async def test_a_hedge_asks_the_next_person_when_the_first_is_slow(site):
    launch = start(Doc).parallel(ann, bob).join_quorum(min=1, launch="as_needed", hedge_after=hours(1))
    flow = Workflow("flow", launch.finish(Score))
    async with site.app() as app:
        assert len((await app.execute(flow, Doc(), id="x")).pauses) == 1
        await site.clock.advance(hours(1))
        assert [pause.name for pause in (await app.execute(flow, Doc(), id="x")).pauses] == ["ann", "bob"]


async def test_a_complete_group_waits_for_a_person_in_a_higher_one_until_the_deadline(site):
    quick = site.step("quick", output=Note)
    groups = group(ann).priority(1).finish(Score), group(quick).priority(2).finish(Note)
    flow = Workflow("flow", start(Doc).parallel(ann, quick).join_quorum_groups(*groups, deadline=hours(1)))
    async with site.app() as app:
        answered, ignored = [await app.execute(flow, Doc()) for _ in range(2)]
        assert (await answer(app, answered.pauses[0], Score())).output == Score()
        await site.clock.advance(hours(1))
        assert (await app.execute(flow, Doc(), id=ignored.id)).output == Note()


async def test_a_paused_execution_holds_no_task_and_no_memory(site):
    flow = Workflow("flow", start(Doc).parallel(rating, ann).join().finish(Doc))

    def alive():
        """The app's token relay wakes in real time whenever a shared store polls, and is no execution's task."""
        gc.collect()
        tasks = [task for task in asyncio.all_tasks() if task.get_name() != "quoral token relay"]
        objects = [each for each in gc.get_objects() if type(each) in (Execution, Frame, Result)]
        return {id(each): each for each in (*tasks, *objects)}

    async with site.app() as app:
        before = alive()
        for _ in range(21):
            assert (await (await app.start(flow, Doc())).result()).status == "paused"
        await site.clock.idle()
        assert [each for key, each in alive().items() if key not in before] == []
        assert len(await app.pauses()) == 42


async def test_an_answer_that_the_store_accepts_while_the_expiry_is_being_journalled_counts(site):
    timed = Question("timed", input=Doc, output=Score, expires=hours(1))
    flow = Workflow("flow", start(Doc).to(timed).finish(Score))
    async with site.app() as owner, site.app() as client:
        (pause,) = (await owner.execute(flow, Doc(), id="x")).pauses
        is_sent, may_arrive = asyncio.Event(), asyncio.Event()
        post, mail = client.store.post, owner.store.mail

        async def slow_post(messages):
            is_sent.set()
            await may_arrive.wait()
            await post(messages)

        async def mail_then_answer():
            if answering.done():
                return await mail()
            may_arrive.set()
            await answering
            return []

        client.store.post, owner.store.mail = slow_post, mail_then_answer
        answering = asyncio.create_task(client.answer(pause.id, Score()))
        await is_sent.wait()
        await site.clock.sleep(hours(1))
        assert (await owner.execute(flow, Doc(), id="x")).output == Score()
