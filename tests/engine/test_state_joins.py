import operator
from typing import Annotated

import pytest
from pydantic import BaseModel

from quoral import (
    App,
    Context,
    InvalidOutputError,
    Reducer,
    Retry,
    StateConflictError,
    Workflow,
    action,
    parallel,
    seconds,
    start,
    to,
)
from quoral.testing import VirtualClock


class Notes(BaseModel):
    verdict: str = ""
    log: list[str] = []
    seen: dict[str, int] = {}
    count: Annotated[int, Reducer(operator.add)] = 10


def writer(name, duration=1, *, verdict=None, fails=False):
    async def write(ctx: Context) -> str:
        await ctx.clock.sleep(seconds(duration))
        ctx.state.seen[name] = len(ctx.state.log)
        ctx.state.log.append(name)
        ctx.state.count += 1
        if verdict is not None:
            ctx.state.verdict = verdict
        if fails:
            raise RuntimeError("after writing")
        return name

    return action(write, name=name)


@action
def read(ctx: Context) -> Notes:
    return ctx.state


def keeping_notes(path):
    return Workflow("notes", path.to(read).finish(Notes), state=Notes)


async def notes_after(path):
    async with App(store="memory", clock=VirtualClock(autojump=True)) as app:
        return (await app.execute(keeping_notes(path), 0)).output


async def test_branches_read_the_state_of_the_launch_and_merge_in_listed_order():
    notes = await notes_after(
        start(int).to(writer("first")).parallel(writer("a", 3), writer("b", 2), writer("c")).join()
    )
    assert notes == Notes(log=["first", "a", "b", "c"], seen={"first": 0, "a": 1, "b": 1, "c": 1}, count=14)


async def test_nested_launches_merge_depth_first():
    inner = parallel(writer("b", 5), writer("c")).join().to(writer("d"))
    notes = await notes_after(start(int).parallel(writer("a", 9), inner).join())
    assert (notes.log, notes.seen["d"], notes.count) == (["a", "b", "c", "d"], 2, 14)


async def test_only_the_answers_that_enter_the_scope_change_the_state():
    branches = writer("a", 2), writer("slow", 9), writer("broken", 0.5, fails=True), writer("b", 1)
    notes = await notes_after(start(int).parallel(*branches).join_quorum(min=2))
    assert (notes.log, notes.count) == (["a", "b"], 12)


async def test_a_failed_join_leaves_the_state_as_it_was():
    launch = start(int).parallel(writer("a"), writer("broken", 2, fails=True)).join()
    notes = await notes_after(launch.on_join_error(RuntimeError, to(read).finish(Notes, name="failed")))
    assert notes == Notes()


async def test_two_equal_writes_fail_the_join_and_name_both_branches():
    with pytest.raises(StateConflictError, match=r"'a' and 'b' both wrote state\.verdict"):
        await notes_after(start(int).parallel(writer("a", 2, verdict="ok"), writer("b", verdict="ok")).join())


async def test_a_conflict_tells_copies_apart():
    with pytest.raises(StateConflictError) as caught:
        await notes_after(start(int).parallel(writer("a").times(2)).join())
    assert len(set(caught.value.branches)) == 2


async def test_a_failed_attempt_leaves_no_writes():
    @action(retry=Retry(attempts=2))
    async def flaky(ctx: Context) -> str:
        ctx.state.log.append(f"attempt {ctx.step.attempt}")
        if ctx.step.attempt == 1:
            raise RuntimeError("once")
        return "done"

    assert (await notes_after(start(int).to(flaky))).log == ["attempt 2"]


async def test_a_write_of_the_wrong_type_fails_its_step():
    @action
    async def careless(ctx: Context) -> str:
        ctx.state.count = "many"
        return "done"

    with pytest.raises(InvalidOutputError, match="count"):
        await notes_after(start(int).to(careless))


async def test_an_interrupted_execution_keeps_each_write_once(tmp_path):
    workflow = keeping_notes(start(int).to(writer("first")).parallel(writer("a", 9), writer("b")).join())
    clock, store = VirtualClock(autojump=True), f"sqlite:///{tmp_path}/quoral.db"
    async with App(store=store, clock=clock) as app:
        await app.start(workflow, 0, id="notes")
        await clock.sleep(seconds(5))
    async with App(store=store, clock=clock) as app:
        notes = (await app.execute(workflow, 0, id="notes")).output
    assert (notes.log, notes.count) == (["first", "a", "b"], 13)
