import asyncio
import contextlib
import threading

import pytest

from quoral import App, BranchStatus, Observer, StepFailedError, Workflow, action, seconds, start
from quoral.testing import VirtualClock
from tests.support.flows import Doc, Probe, Score, after, bound, execute, fails, gives, step

numbers = start(list[int])
text = step("text", int, gives=str, does=str)


@pytest.mark.parametrize("items", [[], [1, 2, 3]])
async def test_a_fan_out_joins_once_however_many_items_it_has(items):
    assert await bound(numbers.for_each(text).join(), list[str], input=items) == (list(map(str, items)),)


async def test_max_items_drops_the_excess_and_says_so():
    events = []

    class Watcher(Observer):
        async def on_launch_items_truncated(self, event):
            events.append(event)

    path = numbers.for_each(text, max_items=2).join().finish(list[str])
    result = await execute(path, input=[1, 2, 3, 4, 5], observers=[Watcher()])
    assert (result.output, result.launches[0].dropped_items, len(events)) == (["1", "2"], 3, 1)


async def test_a_batch_is_a_list_of_up_to_batch_size_items():
    total = step("total", list[int], gives=float, does=sum)
    path = numbers.for_each(total, batch_size=2).join()
    assert await bound(path, list[float], list[int], input=[1, 2, 3, 4, 5]) == ([3, 7, 5], [1, 2, 3, 4, 5])


async def test_one_fan_out_may_follow_another():
    path = numbers.for_each(text).join().for_each(step("length", str, gives=float, does=len)).join()
    assert await bound(path, list[float], input=[1, 22]) == ([1, 2],)


async def test_a_quorum_over_items_stops_launching_once_it_is_met():
    probe = Probe(int)
    path = numbers.for_each(probe.step, max_concurrency=1).join_quorum(min=2)
    result = await execute(path.finish(None), input=[1, 2, 3, 4])
    assert probe.runs == [(1,), (2,)]
    assert [branch.status for branch in result.launches[0].branches][2:] == [BranchStatus.CANCELLED] * 2


async def test_answers_that_finish_out_of_order_read_back_in_the_same_order(tmp_path):
    branches = [gives(f"s{delay}", delay, delay) for delay in (3, 1, 2)]
    workflow = Workflow("order", start(Doc).parallel(*branches).join_quorum(min=3).finish(list[int]))
    results = []
    for _ in range(2):
        async with App(store=f"sqlite:///{tmp_path}/runs.db", clock=VirtualClock(autojump=True)) as app:
            results.append(await app.execute(workflow, Doc(), id="once"))
    assert [result.output for result in results] == [[1, 2, 3]] * 2
    assert [[one.accepted_sequence for one in result.launches[0].branches] for result in results] == [[3, 1, 2]] * 2


async def test_after_one_of_five_fails_the_four_stay_readable_and_only_the_fifth_is_retried():
    runs = []

    def score(item):
        runs.append(item)
        if runs.count(5) == 1 and item == 5:
            raise ConnectionError
        return Score(score=item)

    workflow = Workflow(
        "five", numbers.for_each(after(1, "score", int, gives=Score, does=score)).join().finish(list[Score])
    )
    async with App(store="memory", clock=VirtualClock(autojump=True)) as app:
        with pytest.raises(StepFailedError) as raised:
            await app.execute(workflow, [1, 2, 3, 4, 5], id="five")
        assert [entry.output for entry in raised.value.result.trace if entry.output] == [
            {"score": n} for n in range(1, 5)
        ]
        result = await app.execute(workflow, [1, 2, 3, 4, 5], id="five", retry=True)
    assert (runs, len(result.output)) == ([1, 2, 3, 4, 5, 5], 5)


async def test_one_failure_cancels_the_other_branches_of_a_join():
    with pytest.raises(StepFailedError) as raised:
        await execute(start(Doc).parallel(gives("slow", 1, 3600), fails("broken", KeyError(), 1)).join().finish(None))
    result = raised.value.result
    assert ([one.status for one in result.launches[0].branches], result.duration) == (
        ["cancelled", "failed"],
        seconds(1),
    )


async def test_a_hundred_thousand_items_hold_about_a_hundred_tasks():
    running = most_running = most_tasks = 0

    @action
    async def work(item: int) -> int:
        nonlocal running, most_running, most_tasks
        running += 1
        most_running = max(most_running, running)
        if item % 1000 == 999:
            most_tasks = max(most_tasks, len(asyncio.all_tasks()))
        await asyncio.sleep(0)
        running -= 1
        return item

    items = list(range(100_000))
    async with App(store="memory") as app:
        result = await app.execute(
            Workflow("wide", numbers.for_each(work, max_concurrency=100).join().finish(list[int])), items
        )
    assert result.output == items
    assert 1 < most_running <= 100 and most_tasks < 120


@pytest.fixture
def released():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(params=["slow", "deaf", "blocking"])
def stuck(request, released):
    """A step that does not end until the test releases it."""

    async def slow(doc: Doc) -> int:
        await asyncio.Event().wait()

    async def deaf(doc: Doc) -> int:
        while not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)
        return 0

    def blocking(doc: Doc) -> int:
        released.wait()
        return 0

    return action({"slow": slow, "deaf": deaf, "blocking": blocking}[request.param])


@pytest.mark.parametrize("options", [{"min": 2}, {"min": 2, "max": 99, "deadline": seconds(0.5)}])
async def test_a_badly_behaved_step_holds_up_neither_its_siblings_nor_the_deadline_nor_the_join(
    stuck, released, options
):
    @action
    def plain(doc: Doc) -> int:
        return 1

    workflow = Workflow("stuck", start(Doc).parallel(stuck, plain.times(2)).join_quorum(**options).finish(list[int]))
    async with App(store="memory") as app:
        result = await app.execute(workflow, Doc())
        released.set()
    assert (result.output, result.launches[0].branches[0].status) == ([1, 1], "cancelled")
