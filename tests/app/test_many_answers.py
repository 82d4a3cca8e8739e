"""An answer costs what it changes, and what a process keeps for that never overrules the store."""

import asyncio
import cProfile
import gc
import pstats
import weakref
from contextvars import ContextVar

import pytest

from quoral import (
    App,
    PauseClosedError,
    Question,
    QuorumNotReachedError,
    Workflow,
    action,
    arbiter,
    for_each,
    hours,
    minutes,
    parallel,
    start,
    to,
)
from quoral.engine import walk
from quoral.journal import cache
from quoral.stores.sql.reader import SqlReader
from quoral.testing import VirtualClock

WIDE = 30
"""Enough questions for a journal that is kept."""
each = start(list[int])
ask = Question("ask", input=int, output=int)
timed = Question("ask", input=int, output=int, expires=hours(1))
asking = Workflow("asking", start(int).to(ask).finish(int))
caller = ContextVar("caller", default=None)


@action
async def total(answers: list[int]) -> int:
    return sum(answers)


@action
async def nothing(items: list[int]) -> int:
    return 0


async def same(answer: int) -> int:
    return answer


def summing(joined, name="sum"):
    return Workflow(name, joined.to(total).finish(int))


FLOWS = {
    "questions": lambda _: summing(each.for_each(ask).join()),
    "expiring": lambda _: summing(each.for_each(timed).join()),
    "quorum": lambda size: summing(each.for_each(ask).join_quorum(min=size - 1, deadline=hours(1))),
    "children": lambda _: summing(each.for_each(asking).join()),
    "queued children": lambda _: summing(each.for_each(asking, placement="any_instance").join()),
    "quorum of children": lambda size: summing(each.for_each(asking).join_quorum(min=size - 1)),
    "in a branch": lambda _: summing(each.parallel(for_each(timed).join().to(total), nothing).join()),
    "in a child": lambda _: Workflow("outer", each.to(summing(each.for_each(ask).join())).finish(int)),
}


@pytest.fixture(params=["memory", "sqlite"])
def address(request, tmp_path):
    return "memory" if request.param == "memory" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def shared(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


async def resume(app, pause, answer=1):
    return await (await app.resume(pause.id, answer)).result()


async def calls_to_answer(name, size, address, *, runs_on):
    flow, items, profile = FLOWS[name](size), list(range(size)), cProfile.Profile()
    async with App(store=address) as app:
        pauses = (await app.execute(flow, items, id=f"x{size}")).pauses[: size - ("quorum" in name)]
        with profile:
            for pause in pauses:
                await (resume(app, pause) if runs_on else app.answer(pause.id, 1))
            result = await app.execute(flow, items, id=f"x{size}")
    assert result.output == len(pauses)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("runs_on", [True, False])
@pytest.mark.parametrize("name", FLOWS)
async def test_the_work_of_answering_grows_with_the_number_of_answers(name, runs_on, shared):
    address = shared if "quorum" in name and not runs_on else "memory"  # Which counts open pauses one by one.
    few, many = [await calls_to_answer(name, size, address, runs_on=runs_on) for size in (WIDE, 4 * WIDE)]
    assert many < 4.8 * few


async def test_an_answer_decodes_only_the_events_that_it_adds(shared, monkeypatch):
    decoded, decode = [], SqlReader._decode
    async with App(store=shared) as app:
        pauses = (await app.execute(FLOWS["questions"](0), [0] * 200)).pauses
        for pause in pauses[:2]:
            await resume(app, pause)
        monkeypatch.setattr(SqlReader, "_decode", lambda *given: decoded.extend(events := decode(*given)) or events)
        await resume(app, pauses[2])
    assert 0 < len(decoded) < 60


async def test_a_process_reads_no_second_copy_of_a_journal_that_it_left_waiting(shared, monkeypatch):
    whole, read, read_many = [], SqlReader.read, SqlReader.read_many
    monkeypatch.setattr(SqlReader, "read", lambda store, id, after=0: whole.append(id) or read(store, id, after))
    monkeypatch.setattr(SqlReader, "read_many", lambda store, ids: whole.extend(ids) or read_many(store, ids))
    async with App(store=shared) as app:
        pauses = (await app.execute(FLOWS["questions"](0), [0] * WIDE)).pauses
        await app.answer(pauses[0].id, 1)
    assert len(pauses) == WIDE and not whole


async def test_an_answer_in_a_long_loop_does_not_replay_the_earlier_rounds(monkeypatch):
    flow = Workflow("chat", start(int).loop(to(ask), max_iterations=60).finish(int))
    walks = count_walks(monkeypatch)
    async with App(store="memory") as app:
        result = await app.execute(flow, 0)
        for number in range(60):
            result = await resume(app, result.pauses[0], number)
    assert result.output == 59 and len(walks) < 15


def count_walks(monkeypatch):
    walks, begin = [], walk.PathWalk.__init__
    monkeypatch.setattr(walk.PathWalk, "__init__", lambda self, path: walks.append(self) or begin(self, path))
    return walks


async def test_a_worker_goes_on_from_where_it_left_an_execution(shared, monkeypatch):
    flow, stop = FLOWS["questions"](WIDE), asyncio.Event()
    async with App(store=shared) as front, App(store=shared, workflows=[flow]) as worker:
        pauses = (await front.execute(flow, [0] * WIDE, id="x")).pauses
        walks, serving = count_walks(monkeypatch), asyncio.create_task(worker.serve(stop=stop))
        for pause in pauses:
            await worker.answer(pause.id, 1)
            result = await worker.handle("x").result()
        stop.set()
        await serving
    assert (result.output, len(walks)) == (WIDE, 1)


async def test_an_execution_that_is_kept_has_no_owner_task_or_timer():
    clock = VirtualClock(autojump=True)
    async with App(store="memory", clock=clock) as app:
        began, tasks = clock.time(), asyncio.all_tasks()
        await resume(app, (await app.execute(FLOWS["expiring"](WIDE), [0] * WIDE, id="x")).pauses[0])
        for _ in range(100):
            await asyncio.sleep(0)
        summary = await app.store.summary("x")
        assert (summary.is_held, summary.wake_at) == (False, began + 3600)
        assert (clock.time(), asyncio.all_tasks()) == (began, tasks)


@pytest.mark.parametrize("name", ["questions", "children", "in a branch", "in a child"])
async def test_two_processes_may_answer_in_turn(name, shared):
    flow = FLOWS[name](WIDE)
    async with App(store=shared, workflows=[flow]) as one, App(store=shared, workflows=[flow]) as other:
        pauses = (await one.execute(flow, [0] * WIDE)).pauses
        for number, pause in enumerate(pauses):
            result = await resume(one if number % 3 else other, pause, number)
            assert result.pauses == pauses[number + 1 :]
    assert result.output == sum(range(WIDE))


async def test_an_id_that_another_process_has_used_again_is_not_taken_for_the_one_that_was_kept(shared):
    flow = FLOWS["questions"](WIDE)
    async with App(store=shared) as one, App(store=shared) as other:
        await resume(one, (await one.execute(flow, [0] * WIDE, id="x")).pauses[0], 1000)
        await other.cancel("x")
        assert await other.store.prune(before=other.clock.time() + 1) == 1
        first, *rest = (await other.execute(flow, [0] * WIDE, id="x")).pauses
        await resume(other, first)
        for pause in rest:
            result = await resume(one, pause)
    assert result.output == WIDE


@pytest.mark.parametrize("name", ["questions", "children"])
async def test_a_result_stays_as_it_was_read(name, address):
    async with App(store=address) as app:
        pauses = (await app.execute(FLOWS[name](WIDE), [0] * WIDE)).pauses
        results = [await resume(app, pause) for pause in pauses]
    assert [len(result.pauses) for result in results] == list(reversed(range(WIDE)))
    assert all(result.events[-1].status == result.status for result in results)


async def test_questions_that_were_kept_expire_and_deadlines_pass(address):
    clock, items = VirtualClock(), [0] * WIDE
    expiring = summing(each.for_each(timed).join_quorum(min=3))
    limited = summing(each.for_each(ask).join_quorum(min=3, deadline=hours(1)), "limited")
    async with App(store=address, clock=clock) as app:
        for flow in (expiring, limited):
            pauses = (await app.execute(flow, items, id=flow.name)).pauses
            for pause in pauses[:2]:
                await clock.advance(minutes(25))
                await resume(app, pause)
            await clock.advance(minutes(10))
            with pytest.raises(QuorumNotReachedError) as raised:
                await app.execute(flow, items, id=flow.name)
            assert raised.value.counted == 2


async def test_a_deadline_that_was_kept_cuts_off_a_step_after_an_answer():
    clock = VirtualClock(autojump=True)

    @action
    async def slow(answer: int) -> int:
        await clock.sleep(hours(answer))
        return answer

    flow = summing(each.for_each(to(ask).to(slow)).join_quorum(min=2, deadline=hours(2)))
    async with App(store="memory", clock=clock) as app:
        began, pauses = clock.time(), (await app.execute(flow, [0] * WIDE)).pauses
        await resume(app, pauses[0], 1)
        with pytest.raises(QuorumNotReachedError):
            await resume(app, pauses[1], 5)
    assert clock.time() == began + 7200


async def test_a_kept_execution_can_be_cancelled_and_retried(address):
    flow, items = FLOWS["children"](WIDE), [0] * WIDE
    async with App(store=address) as app:
        await resume(app, (await app.execute(flow, items, id="x")).pauses[0], 100)
        assert ((await app.cancel("x")).status, await app.pauses()) == ("cancelled", [])
        for pause in (await app.execute(flow, items, id="x", retry=True)).pauses:
            result = await resume(app, pause)
    assert result.output == 100 + WIDE - 1


async def test_the_steps_after_an_answer_see_no_context_variable_of_the_first_caller():
    @action
    async def peek(answer: int) -> int:
        return int(caller.get() is not None)

    caller.set("first")
    async with App(store="memory") as app:
        for pause in (await app.execute(summing(each.for_each(to(ask).to(peek)).join()), [0] * WIDE)).pauses:
            result = await resume(app, pause)
    assert result.output == 0


@pytest.mark.parametrize(("limit", "value", "kept"), [("MAX_ENTRIES", 2, 2), ("MAX_BYTES", 1, 1)])
async def test_only_so_much_is_kept_and_the_rest_is_replayed(limit, value, kept, monkeypatch):
    monkeypatch.setattr(cache, limit, value)
    walks, flow = count_walks(monkeypatch), FLOWS["questions"](WIDE)
    async with App(store="memory") as app:
        first, *_ = [await app.execute(flow, [0] * WIDE) for _ in range(4)]
        assert sum(each.is_resting for each in walks) == kept
        for pause in first.pauses:
            result = await resume(app, pause)
    assert result.output == WIDE and not any(each.is_resting for each in walks)


def two_of(child, **options):
    return Workflow("two", each.for_each(child, **options).join_quorum(min=2).finish(list[int]))


@pytest.mark.parametrize("size", [3, WIDE])
@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
@pytest.mark.parametrize("child", [asking, Workflow("outer", start(int).to(asking).finish(int))], ids=["one", "two"])
async def test_a_question_in_a_child_is_closed_once_the_answers_given_meet_the_quorum(child, placement, size, address):
    flow, clock = two_of(child, placement=placement), VirtualClock()
    async with App(store=address, clock=clock) as app:
        first, second, third, *_ = (await app.execute(flow, [0] * size, id="x")).pauses
        await app.answer(third.id, 3)
        assert len(await app.pauses()) == size - 1
        await clock.advance(minutes(1))
        await app.answer(first.id, 1)
        assert await app.pauses() == (await app.get("x")).pauses == []
        with pytest.raises(PauseClosedError, match="no longer needs it"):
            await app.answer(second.id, 2)
        assert (await app.execute(flow, [0] * size, id="x")).output == [3, 1]


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_a_needless_answer_is_refused_while_the_parent_is_still_at_work(placement, address):
    async with App(store=address) as app:
        first, second, third = (await app.execute(two_of(asking, placement=placement), [0] * 3)).pauses
        await app.resume(first.id, 1)
        handle = await app.resume(second.id, 2)
        with pytest.raises(PauseClosedError, match="no longer need"):
            await app.resume(third.id, 3)
        assert sorted((await handle.result()).output) == [1, 2]


async def test_a_loser_on_another_worker_that_asks_after_its_branch_is_done_is_cancelled():
    clock = VirtualClock(autojump=True)

    @action
    async def quick(number: int) -> int:
        await clock.sleep(minutes(1))
        return number

    @action
    async def slow(number: int) -> int:
        await clock.sleep(minutes(2))
        return number

    late = Workflow("late", start(int).to(slow).to(ask).finish(int))
    race = parallel(quick, to(late, placement="any_instance")).join_quorum(min=1, losers="finish", grace=hours(1))
    other = Question("other", input=int, output=int)
    flow = Workflow("flow", start(int).parallel(race.to(total), other).join().finish(list[int]))
    async with App(store="memory", clock=clock) as app:
        result = await app.execute(flow, 1)
        assert [pause.name for pause in result.pauses] == [pause.name for pause in await app.pauses()] == ["other"]
        assert (await resume(app, result.pauses[0], 2)).output == [1, 2]


async def test_a_question_stays_open_while_the_children_that_were_answered_may_still_fail():
    @action
    async def check(answer: int) -> int:
        return 6 // answer

    flow = two_of(Workflow("checking", start(int).to(ask).to(check).finish(int)))
    async with App(store="memory") as app:
        for pause, answer in zip((await app.execute(flow, [0] * 3, id="x")).pauses, (0, 2, 3), strict=True):
            await app.answer(pause.id, answer)
        assert sorted((await app.execute(flow, [0] * 3, id="x")).output) == [2, 3]


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
@pytest.mark.parametrize("is_judged", [False, True])
@pytest.mark.parametrize("order", [(4, 2, 0), (1, 3, 2)])
async def test_children_count_in_the_order_of_their_answers(order, is_judged, placement, address):
    clock = VirtualClock(autojump=True)

    @arbiter
    async def ponders(answer: int) -> bool:
        await clock.sleep(minutes(answer + 1))
        return True

    launch = each.for_each(asking, placement=placement)
    launch = launch.accepted_by(ponders) if is_judged else launch
    flow = Workflow("three", launch.join_quorum(min=3).finish(list[int]))
    async with App(store=address, clock=clock) as app:
        pauses = (await app.execute(flow, [0] * 5, id="x")).pauses
        for index in order:
            await clock.advance(minutes(1))
            await app.answer(pauses[index].id, index)
        assert (await app.execute(flow, [0] * 5, id="x")).output == list(order)


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_answers_that_race_past_the_check_are_kept_as_surplus(is_nested, placement, address, monkeypatch):
    child = Workflow("outer", start(int).to(asking, placement=placement).finish(int)) if is_nested else asking
    flow, everyone = two_of(child, placement=placement), asyncio.Barrier(12)
    async with App(store=address) as app:
        pauses, post = (await app.execute(flow, [0] * 12, id="x")).pauses, app.store.post

        async def post_together(messages):
            await everyone.wait()
            await post(messages)

        monkeypatch.setattr(app.store, "post", post_together)
        await asyncio.gather(*(app.answer(pause.id, 1) for pause in pauses))
        monkeypatch.undo()
        branches = (await app.execute(flow, [0] * 12, id="x")).launches[0].branches
    assert sorted((each.state, each.output) for each in branches) == [("counted", 1)] * 2 + [("surplus", 1)] * 10


class JumpingClock(VirtualClock):
    """Its wall clock is `ahead` of the monotonic one."""

    ahead = 0

    def time(self):
        return super().time() + self.ahead

    def call_at(self, when, callback):
        return super().call_at(when - self.ahead, callback)


@pytest.mark.parametrize("jump", [8 * 3600, -120])
@pytest.mark.parametrize("deadline", [None, hours(20)])
async def test_losers_get_their_grace_although_the_wall_clock_jumped_during_the_pause(deadline, jump):
    clock = JumpingClock(autojump=True)

    @action
    async def slow(answer: int) -> int:
        await clock.sleep(hours(answer))
        return answer

    launch = each.for_each(to(ask).to(slow)).join_quorum(min=1, losers="finish", grace=minutes(1), deadline=deadline)
    flow, items = summing(launch), [0] * WIDE
    async with App(store="memory", clock=clock) as app:
        first, second, *_ = (await app.execute(flow, items, id="x")).pauses
        clock.ahead = jump
        began = clock.time()
        await app.answer(first.id, 100)
        await app.answer(second.id, 0)
        await app.execute(flow, items, id="x")
    assert clock.time() - began == 60


async def test_a_deadline_goes_by_the_wall_clock_that_was_set_back_during_the_pause():
    clock = JumpingClock()
    flow = summing(each.for_each(to(ask).to(action(same))).join_quorum(min=1, deadline=hours(1)))
    async with App(store="memory", clock=clock) as app:
        pauses = (await app.execute(flow, [0] * WIDE)).pauses
        clock.ahead = -7200
        await clock.advance(hours(2))
        assert (await resume(app, pauses[0], 7)).output == 7


@pytest.mark.parametrize("name", ["questions", "children", "in a child"])
async def test_an_id_that_is_used_again_while_the_clock_stands_still_is_another_execution(name, shared):
    flow, clock = FLOWS[name](WIDE), VirtualClock()
    async with App(store=shared, clock=clock) as one, App(store=shared, clock=clock) as other:
        await one.execute(flow, [1] * WIDE, id="x")
        await one.get("x")
        await other.cancel("x")
        await other.store.prune(before=clock.time() + 1)
        first, *_ = (await other.execute(flow, [2] * WIDE, id="x")).pauses
        assert {pause.input for pause in (await one.handle("x").result()).pauses} == {2}
        assert {pause.input for pause in (await resume(one, first)).pauses} == {2}


@pytest.mark.parametrize("name", [*FLOWS, "undo"])
async def test_an_execution_that_is_kept_holds_no_context_variable_of_its_callers(name):
    class Request:
        pass

    async def release(answer: int) -> None:
        pass

    booking = each.for_each(to(ask).to(action(undo=release)(same))).join()
    flow, requests = summing(booking) if name == "undo" else FLOWS[name](WIDE), weakref.WeakSet()

    async def execute():
        caller.set(request := Request())
        requests.add(request)
        return (await app.execute(flow, [0] * WIDE, id="x")).pauses

    async with App(store="memory") as app:
        for _ in range(2):
            pauses = await asyncio.create_task(execute())
            for _ in range(200):  # The event loop drops its cancelled timers only once it has many.
                asyncio.get_running_loop().call_later(1, print).cancel()
            await asyncio.sleep(0)
            gc.collect()
            assert not requests
            await app.answer(pauses[0].id, 1)


async def test_children_with_a_step_after_their_question_count_as_they_finish(address):
    clock = VirtualClock(autojump=True)

    @action
    async def slow(answer: int) -> int:
        await clock.sleep(minutes(answer))
        return answer

    flow = two_of(Workflow("working", start(int).to(ask).to(slow).finish(int)))
    async with App(store=address, clock=clock) as app:
        for pause, answer in zip((await app.execute(flow, [0] * 3, id="x")).pauses, (3, 2, 1), strict=True):
            await clock.advance(minutes(1))
            await app.answer(pause.id, answer)
        assert (await app.execute(flow, [0] * 3, id="x")).output == [1, 2]
