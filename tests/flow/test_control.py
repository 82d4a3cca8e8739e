from enum import StrEnum
from itertools import count

import pytest

from quoral import (
    Choice,
    Context,
    Failure,
    InvalidOutputError,
    ModelRouter,
    QuorumNotReachedError,
    Retry,
    StepFailedError,
    StepTimeoutError,
    Vote,
    Workflow,
    case_of,
    finish,
    loop,
    optional,
    parallel,
    route,
    router,
    seconds,
    start,
    switch,
    to,
)
from quoral.testing import ScriptedModel
from tests.support.flows import Doc, Note, Probe, Risk, Score, after, bound, execute, fails, gives, step

begin = start(Doc)
score, risk, note = gives("score", Score()), gives("risk", Risk()), gives("note", Note())


def in_turn(name, *values, declared):
    remaining = iter(values)
    return step(name, gives=declared, does=lambda: next(remaining))


def picks(choice):
    @router
    def pick() -> str | Choice:
        return choice

    return pick


@pytest.mark.parametrize(("value", "name"), [(Doc(), "noted"), (Risk(), "Risk")])
async def test_the_type_of_the_input_picks_the_path_and_the_result_names_the_finish(value, name):
    result = await execute(begin.to(note).finish(Note, name="noted"), start(Risk).finish(Risk), input=value)
    assert result.finish == name


async def test_a_child_with_several_starts_takes_the_value_produced_just_before():
    child = Workflow("child", begin.to(score).finish(Score), start(Risk).to(note).finish(Note))
    assert await bound(begin.to(risk).to(child), Score | Note) == (Note(),)


@pytest.mark.parametrize(("value", "output"), [(Score(), Note()), (Risk(), Note(note="risky")), (None, Doc())])
async def test_a_switch_takes_one_case_and_those_that_do_not_finish_go_on(value, output):
    shared = to(step("pass_on", Note, gives=Note, does=lambda one: one)).finish(Note)
    path = begin.to(score).to(gives("decide", value, declared=Score | Risk | None))
    path = path.switch(
        case_of(Score).to(note).to(shared),
        case_of(Risk).to(gives("warn", Note(note="risky"))),
        case_of(None).finish(Doc),
    )
    assert (await execute(path.to(shared))).output == output


async def test_a_switch_goes_by_the_newest_value_when_paths_have_met():
    path = begin.to(score).route(picks("risk"), route("score").to(score), route("risk").to(risk))
    assert (await execute(path.switch(case_of(Score).finish(Score), case_of(Risk).finish(Risk)))).output == Risk()


async def test_a_code_router_may_return_an_enum():
    class Way(StrEnum):
        LEFT = "left"
        RIGHT = "right"

    @router
    def pick(doc: Doc) -> Way:
        return Way(doc.text)

    path = begin.route(pick, route(Way.LEFT).to(score), route("right").to(risk))
    assert await bound(path, Score | None, Risk | None, input=Doc(text="right")) == (None, Risk())


async def test_a_route_that_does_not_exist_is_a_clear_error():
    with pytest.raises(InvalidOutputError, match="'nowhere', and the routes are 'left'"):
        await execute(begin.route(picks("nowhere"), route("left")).finish(None))


review = route("review", when="It needs review").parallel(score, optional(risk, when="It is risky"), optional(note))


async def test_an_optional_branch_that_the_router_leaves_out_is_none():
    path = begin.to(note).route(picks(Choice("review", ["risk"])), review.join())
    assert await bound(path, Score, Risk | None, Note | None) == (Score(), Risk(), None)


async def test_a_model_router_reads_the_descriptions_and_picks_branches():
    pick = ModelRouter("pick", input=Doc)
    model = ScriptedModel({pick: Choice("review", ["note"])})
    path = begin.route(pick, route("skip", when="It is trivial").finish(None), review.join())
    assert await bound(path, Risk | None, Note | None, model=model) == (None, Note())
    sent = model.requests[0].instructions + model.requests[0].prompt
    assert all(text in sent for text in ("It needs review", "It is risky", "It is trivial"))


@pytest.mark.parametrize(("goal", "reached"), [(1, 1), (3, 3), (99, 5)])
async def test_a_loop_stops_when_until_holds_or_its_rounds_are_done(goal, reached):
    def is_done(number: int) -> bool:
        return number >= goal

    add = step("add", int | None, gives=int, does=lambda number: (number or 0) + 1)
    assert await bound(begin.loop(add, until=is_done, max_iterations=5), int) == (reached,)


async def test_each_round_of_a_loop_sees_only_its_own_answers():
    serial, probe = count(), Probe(list[int], Risk | None)
    number = step("number", gives=int, does=lambda: next(serial))
    sometimes = in_turn("sometimes", Risk(), None, None, declared=Risk | None)
    await execute(begin.loop(parallel(number.times(2), sometimes).join().to(probe.step), max_iterations=3).finish(None))
    assert probe.runs == [([0, 1], Risk()), ([2, 3], None), ([4, 5], None)]


async def test_a_loop_may_be_a_branch():
    double = step("double", int, gives=int, does=lambda number: number * 2)
    path = start(list[int]).for_each(to(double).loop(double, max_iterations=2)).join()
    assert await bound(path, list[int], input=[1, 2]) == ([8, 16],)


async def test_a_side_path_binds_the_error_and_its_cause_and_may_go_on():
    probe = Probe(StepFailedError | None, LookupError, OSError | None, name="side")
    path = begin.to(fails("broken", KeyError("k"))).on_error(OSError, finish(None))
    assert await bound(path.on_error(LookupError, to(probe.step).to(score)), Score) == (Score(),)
    ((wrapper, cause, other),) = probe.runs
    assert (wrapper.step, type(cause), other) == ("broken", KeyError, None)


async def test_a_side_path_for_several_errors_binds_their_union():
    probe = Probe(KeyError | OSError)
    await execute(begin.to(fails("broken", OSError())).on_error((KeyError, OSError), probe.step).finish(None))
    assert [type(error) for (error,) in probe.runs] == [OSError]


async def test_on_error_covers_only_the_step_before_it():
    with pytest.raises(StepFailedError, match="first"):
        await execute(begin.to(fails("first", KeyError())).to(score).on_error(KeyError, note).finish(None))


async def test_a_side_path_of_a_loop_begins_with_the_scope_before_the_loop():
    body = to(gives("newer", Score(score=9))).to(fails("broken", KeyError(), gives=Risk))
    path = begin.to(score).loop(body, max_iterations=2).on_error(KeyError, note)
    assert await bound(path, Score) == (Score(),)


async def test_a_side_path_of_a_join_binds_the_answers_that_did_finish():
    probe = Probe(list[Score], Risk | None, list[Failure])
    launch = begin.to(risk).parallel(score.times(4), fails("fifth", KeyError(), 1), gives("late", Risk(), 9))
    await execute(launch.join().on_join_error(KeyError, probe.step).finish(None))
    ((scores, late, failures),) = probe.runs
    assert (scores, late, [failure.step for failure in failures]) == ([Score()] * 4, None, ["fifth"])


async def test_a_failed_vote_leaves_no_older_vote_behind():
    probe, voter = Probe(Vote[int] | None), in_turn("voter", 1, 1, 1, 2, declared=int)
    body = parallel(voter.times(2)).join_vote().on_join_error(QuorumNotReachedError, note).to(probe.step)
    await execute(begin.loop(body, max_iterations=2).finish(None))
    assert [vote and vote.answer for (vote,) in probe.runs] == [1, None]


async def test_a_side_path_gives_the_answer_of_its_branch():
    recovering = to(fails("broken", KeyError())).on_error(KeyError, gives("fallback", Score(score=0)))
    silent = to(fails("silent", KeyError())).on_error(KeyError, step("log"))
    path = begin.to(gives("older", Score(score=9))).parallel(recovering, silent, score).join()
    assert await bound(path, list[Score]) == ([Score(score=0), Score()],)


async def test_a_step_that_runs_past_its_timeout_fails_at_that_moment():
    hung = after(3600, "hung", timeout=seconds(5))
    result = await execute(begin.to(hung).on_error(StepTimeoutError, finish(Doc, name="late")).finish(None))
    assert (result.finish, result.duration) == ("late", seconds(5))


async def test_a_retry_waits_longer_each_time_and_keeps_its_idempotency_key():
    attempts = []

    def flaky(context):
        attempts.append((context.step.attempt, context.idempotency_key))
        if context.step.attempt < 3:
            raise ConnectionError

    result = await execute(begin.to(step("flaky", Context, does=flaky, retry=Retry(attempts=3))).finish(None))
    assert [number for number, _ in attempts] == [1, 2, 3]
    assert (len({key for _, key in attempts}), result.duration) == (1, seconds(3))


async def test_a_retry_leaves_other_errors_alone():
    with pytest.raises(StepFailedError) as raised:
        await execute(begin.to(fails("broken", KeyError(), retry=Retry(on=ConnectionError))).finish(None))
    assert len(raised.value.result.trace) == 1


@pytest.mark.parametrize("wrap", [lambda path: path, lambda path: to(path).returns(Note).named("inner")])
async def test_a_handler_after_a_sub_path_covers_all_of_its_steps(wrap):
    steps = wrap(to(gives("risk", Risk())).to(fails("first", ValueError())).to(gives("last", Note())))
    path = start(Doc).to(steps).returns(Note).on_error(ValueError, gives("instead", Note(note="instead")))
    assert await bound(path, Note, Risk | None) == (Note(note="instead"), None)


async def test_a_handler_after_a_step_does_not_cover_the_step_before_that():
    path = start(Doc).to(fails("first", ValueError())).to(to(gives("last", Note()))).on_error(ValueError, finish(None))
    with pytest.raises(StepFailedError, match="first"):
        await execute(path.finish(None))


async def test_a_branch_can_begin_with_a_loop():
    add = step("add", int, gives=int, does=lambda number: number + 1)
    result = await execute(start(int).parallel(loop(add, max_iterations=3), add).join().finish(list[int]), input=1)
    assert result.output == [4, 2]


async def test_an_item_that_its_case_leaves_alone_is_not_lost_at_the_join():
    convert = step("convert", int, gives=Score, does=lambda number: Score(score=number))
    items = gives("items", [Score(score=5), 7, Score(score=9)], declared=list[Score | int])
    path = start(Doc).to(items).for_each(switch(case_of(Score), case_of(int).to(convert))).join()
    assert [one.score for one in (await execute(path.finish(list[Score]))).output] == [5, 7, 9]


@pytest.mark.parametrize(("value", "scores"), [(Score(score=5), [5, 2]), (7, [1, 2])])
async def test_a_listed_branch_answers_with_the_value_that_its_case_leaves_alone(value, scores):
    keep = switch(case_of(Score), case_of(int).to(gives("fallback", Score(score=1))))
    path = start(Doc).to(gives("first", value, declared=Score | int)).parallel(keep, gives("other", Score(score=2)))
    assert [one.score for one in (await execute(path.join().finish(list[Score]))).output] == scores
