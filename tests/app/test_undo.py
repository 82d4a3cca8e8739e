"""What is undone, with what arguments, in what order, and what a retry does afterwards."""

import asyncio
import threading
from typing import Annotated

import pydantic_ai
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from quoral import (
    START,
    Agent,
    Answer,
    App,
    Context,
    ExecutionCancelledError,
    FlowChangedError,
    FlowError,
    From,
    PydanticAgent,
    Question,
    QuorumNotReachedError,
    Retry,
    StepFailedError,
    Workflow,
    action,
    arbiter,
    parallel,
    router,
    seconds,
    start,
    to,
    tool,
)
from quoral.app.spans import Spans
from quoral.results.export import archive_json
from quoral.results.render.timeline import lay_out
from quoral.results.stream import Labeller
from quoral.testing import CallTool, Reply, ScriptedModel, VirtualClock


class Booking(BaseModel):
    name: str


class Desk:
    """Makes steps that book, and notes what is booked and released."""

    def __init__(self):
        self.clock = VirtualClock(autojump=True)
        self.booked, self.released, self.keys = [], [], []

    def step(self, name, takes=0, *, fails=0, undo_takes=0, undo_fails=0, **options):
        left = {"step": fails, "undo": undo_fails}

        async def work(kind, duration, context):
            self.keys.append(context.idempotency_key)
            await self.clock.sleep(seconds(duration))
            left[kind] -= 1
            if left[kind] >= 0:
                raise ConnectionError(f"{name} is down")

        async def release(guest: str, booking: Booking | None, context: Context) -> None:
            await work("undo", undo_takes, context)
            self.released.append((name, booking and booking.name))

        async def book(guest: str, context: Context) -> Booking:
            self.booked.append(name)
            await work("step", takes, context)
            return Booking(name=name)

        return action(book, name=name, undo=release, **options)

    @property
    def undone(self):
        return [name for name, _ in self.released]

    def app(self, store="memory", **options):
        return App(store=store, clock=self.clock, **options)

    async def run(self, path, **options):
        async with self.app() as app:
            return await app.execute(Workflow("stay", path, **options), "Ada")


@pytest.fixture
def desk():
    return Desk()


begin = start(str)
ask = Question("ask", input=str, output=bool)


def first_of(*branches, **options):
    return begin.parallel(*branches).join_quorum(min=1, **options)


def child_of(name, *steps, **options):
    path = begin
    for step in steps:
        path = path.to(step)
    return Workflow(name, path.finish(Booking), **options)


async def test_losers_are_undone_newest_first_with_their_output_if_they_gave_one(desk):
    long = to(desk.step("a", 1)).to(desk.step("b", 9))
    result = await desk.run(first_of(long, desk.step("c", 9), desk.step("wins", 2)).finish(list[Booking]))
    assert result.output == [Booking(name="wins")]
    assert desk.released == [("b", None), ("c", None), ("a", "a")]
    assert len(set(desk.keys)) == len(desk.keys)


async def test_rejected_surplus_and_failed_branches_are_undone(desk):
    @arbiter
    def is_nice(answer: Booking) -> bool:
        return answer.name != "rejected"

    steps = desk.step("rejected", 1), desk.step("failed", 1, fails=1), desk.step("wins", 2), desk.step("surplus", 5)
    joined = begin.parallel(*steps).accepted_by(is_nice).join_quorum(min=1, losers="finish")
    await desk.run(joined.finish(list[Booking]))
    assert sorted(desk.released, key=str) == [("failed", None), ("rejected", "rejected"), ("surplus", "surplus")]


async def test_a_vote_keeps_only_the_branch_whose_answer_goes_on(desk):
    steps = desk.step("no", 1), desk.step("yes-1", 2), desk.step("yes-2", 3)
    result = await desk.run(begin.parallel(*steps).join_vote(key=lambda one: one.name[:2], agree=2).finish(Booking))
    assert (result.output.name, desk.undone) == ("yes-1", ["yes-2", "no"])


async def test_the_winner_of_a_launch_inside_a_loser_is_undone(desk):
    nested = parallel(desk.step("inner-wins", 1), desk.step("inner-loses", 9)).join_quorum(min=1)
    inner = to(nested).to(desk.step("slow", 9))
    await desk.run(first_of(inner, desk.step("wins", 3)).finish(list[Booking]))
    assert desk.undone == ["inner-loses", "slow", "inner-wins"]


@pytest.mark.parametrize("reads", [True, False])
async def test_a_failed_join_keeps_only_the_answers_that_its_side_path_reads(desk, reads):
    async def settle(bookings: list[Booking]) -> int:
        return len(bookings)

    async def give_up(guest: str) -> int:
        return 0

    async def count(bookings: list[Booking]) -> int:
        return len(bookings)

    joined = begin.parallel(desk.step("a", 1), desk.step("b", 2, fails=1)).join_quorum(min=2)
    side = to(action(settle if reads else give_up)).finish(int)
    await desk.run(joined.on_join_error(QuorumNotReachedError, side).to(action(count)).finish(int))
    assert desk.undone == (["b"] if reads else ["b", "a"])


@pytest.mark.parametrize("placement", ["same_instance", "any_instance"])
async def test_finished_and_running_children_of_a_loser_are_undone_in_one_order(desk, placement):
    done = child_of("done", desk.step("a", 1), child_of("deep", desk.step("b", 1)))
    loser = to(done, placement=placement).to(desk.step("c", 1)).to(child_of("busy", desk.step("d", 60)))
    result = await desk.run(first_of(loser, desk.step("wins", 30)).finish(list[Booking]))
    assert desk.released == [("d", None), ("c", "c"), ("b", "b"), ("a", "a")]
    assert [each.status for each in result.tree] == ["finished", "finished", "cancelled", "finished"]


async def test_the_path_does_not_wait_for_undos_but_the_execution_does(desk):
    joined = first_of(desk.step("wins", 1), desk.step("loses", 9, undo_takes=20))
    result = await desk.run(joined.to(desk.step("next", 1)).finish(Booking))
    following = next(entry for entry in result.trace if entry.name == "next")
    assert (following.ended_at - result.started_at, result.duration) == (seconds(2), seconds(21))


@pytest.mark.parametrize("is_child", [False, True])
async def test_an_undo_waits_for_a_plain_function_that_still_runs(is_child):
    log, began, may_return = [], threading.Event(), threading.Event()

    def slow(guest: str) -> Booking:
        began.set()
        may_return.wait(10)
        log.append("booked")
        return Booking(name="slow")

    def quick(guest: str) -> Booking:
        began.wait(10)
        return Booking(name="quick")

    async def go_on(bookings: list[Booking]) -> int:
        asyncio.get_running_loop().call_later(0.05, may_return.set)
        return 1

    loser = action(slow, undo=lambda: log.append("released"))
    joined = first_of(child_of("child", loser) if is_child else loser, action(quick))
    async with App(store="memory") as app:
        await app.execute(Workflow("stay", joined.to(action(go_on)).finish(int)), "Ada")
    assert log == ["booked", "released"]


async def test_an_undo_is_retried_and_one_that_keeps_failing_is_reported_and_stops_nothing(desk):
    losers = desk.step("fine", 9), desk.step("flaky", 9, undo_fails=2), desk.step("broken", 9, undo_fails=99)
    result = await desk.run(first_of(desk.step("wins", 1), *losers).finish(list[Booking]))
    assert (result.status, desk.undone) == ("finished", ["flaky", "fine"])
    (error,) = result.undo_errors
    assert (error.path, type(error.__cause__)) == ("parallel/3/broken", ConnectionError)
    assert "not undone: parallel/3/broken: release failed: ConnectionError: broken is down" in str(result)
    assert archive_json(result)["undo_errors"][0]["path"] == "parallel/3/broken"


async def test_an_undo_that_is_an_action_has_its_own_timeout_and_policy(desk):
    @action(timeout=seconds(5), retry=Retry(attempts=2))
    async def hang() -> None:
        await asyncio.Event().wait()

    loser = action(desk.step("loses", 9), undo=hang)
    result = await desk.run(first_of(desk.step("wins", 1), loser).finish(list[Booking]))
    assert (result.duration, "timeout" in str(result.undo_errors[0])) == (seconds(12), True)


async def test_an_undo_binds_inputs_output_and_state_as_they_were_for_its_step(desk):
    class Notes(BaseModel):
        count: int = 0

    seen = []

    @action
    async def shout(text: str, context: Context) -> str:
        context.state.count = 7
        return text.upper()

    def undo(
        first: Annotated[str, From(START)], /, text: Answer[str], output: str | None, context: Context, other: float = 2
    ) -> None:
        seen.append((first, text.value, output, context.state.count, other))

    @action(undo=undo)
    async def twice(text: str, context: Context) -> str:
        context.state.count = 8
        return text * 2

    with pytest.raises(StepFailedError):
        path = begin.to(shout).to(twice).to(desk.step("last", fails=1)).finish(Booking)
        await desk.run(path, state=Notes, undo_on_failure=True)
    assert seen == [("Ada", "ADA", "ADAADA", 7, 2)]


async def test_each_tool_call_of_a_losing_agent_is_undone_with_its_arguments_and_result(desk):
    released = []

    async def reserve(room: int, nights: int = 2) -> Booking:
        await desk.clock.sleep(seconds(room))
        return Booking(name=f"room {room}")

    async def release(nights: int, room: int, booking: Booking | None) -> None:
        released.append((room, nights, booking))

    agent = Agent("clerk", input=str, output=Booking, instructions="Book.", tools=[tool(reserve, undo=release)])
    model = ScriptedModel({}, default=lambda _: Reply(calls=[CallTool("reserve", room=1), CallTool("reserve", room=9)]))
    async with desk.app(model=model) as app:
        await app.execute(Workflow("stay", first_of(agent, desk.step("wins", 5)).finish(list[Booking])), "Ada")
    assert released == [(9, 2, None), (1, 2, Booking(name="room 1"))]


@pytest.mark.parametrize("undo_on_failure", [False, True])
async def test_a_failure_undoes_only_when_asked_and_a_retry_runs_what_was_undone_under_new_keys(desk, undo_on_failure):
    seen = []

    @action
    async def before(guest: str) -> int:
        seen.append("before")
        return 1

    @action
    async def after(booking: Booking) -> float:
        seen.append("after")
        return 1.0

    path = begin.to(before).to(desk.step("a")).to(after).to(child_of("child", desk.step("b")))
    flow = Workflow("stay", path.to(desk.step("c", fails=1)).finish(Booking), undo_on_failure=undo_on_failure)
    async with desk.app() as app:
        with pytest.raises(StepFailedError) as failure:
            await app.execute(flow, "Ada", id="x")
        assert failure.value.result.status == "failed"
        result = await app.execute(flow, "Ada", id="x", retry=True)
    assert result.status == "finished"
    if undo_on_failure:
        assert (desk.undone, desk.booked, seen) == (list("cba"), list("abcabc"), ["before", "after", "after"])
        assert len(set(desk.keys)) == 9
    else:
        assert (desk.undone, desk.booked, seen) == ([], list("abcc"), ["before", "after"])


async def test_a_retry_leaves_the_undone_losers_of_a_join_that_stands(desk):
    joined = first_of(desk.step("wins", 1), desk.step("loses", 9), child_of("child", desk.step("inside", 9)))
    flow = Workflow("stay", joined.to(desk.step("last", fails=1)).finish(Booking))
    async with desk.app() as app:
        with pytest.raises(StepFailedError):
            await app.execute(flow, "Ada", id="x")
        await app.execute(flow, "Ada", id="x", retry=True)
    assert (desk.booked, desk.undone) == (["wins", "loses", "inside", "last", "last"], ["inside", "loses"])


@pytest.mark.parametrize("is_paused", [False, True])
async def test_cancel_returns_when_everything_is_undone(desk, is_paused):
    path = begin.to(child_of("child", desk.step("a"))).to(desk.step("b"))
    flow = Workflow("stay", path.to(ask if is_paused else desk.step("c", 60)).finish(Booking))
    async with desk.app() as app:
        await app.start(flow, "Ada", id="x")
        await desk.clock.sleep(seconds(1))
        assert (await app.cancel("x")).status == "cancelled"
        assert desk.undone == ["c", "b", "a"][is_paused:]


@pytest.mark.parametrize("by_worker", [False, True])
async def test_a_cancel_without_the_code_leaves_the_undos_and_says_so(desk, tmp_path, by_worker):
    store = f"sqlite:///{tmp_path}/quoral.db"
    flow = Workflow("stay", begin.to(child_of("child", desk.step("a"))).to(desk.step("b")).to(ask).finish(Booking))
    async with desk.app(store) as app:
        await app.execute(flow, "Ada", id="x")
    async with desk.app(store) as app:
        for _ in range(2):
            result = await app.cancel("x")
            assert (result.status, (await app.store.summary("x")).status, result.pauses) == ("undoing", "undoing", [])
    assert desk.undone == []
    async with desk.app(store, workflows=[flow]) as app:
        if by_worker:
            stop = asyncio.Event()
            serving = asyncio.create_task(app.serve(stop=stop))
            while not (await app.get("x")).status.has_ended:
                await desk.clock.sleep(seconds(1))
            stop.set()
            await serving
        with pytest.raises(ExecutionCancelledError):
            await app.execute(flow, "Ada", id="x")
    assert desk.undone == ["b", "a"]


async def test_undos_show_in_the_trace_the_timeline_and_the_spans(desk):
    result = await desk.run(first_of(desk.step("wins", 1), desk.step("loses", 9, undo_fails=1)).finish(list[Booking]))
    undos = [(entry.name, entry.path, entry.status) for entry in result.trace if entry.kind == "undo"]
    assert undos == [("release", "parallel/1/loses", status) for status in ("failed", "finished")]
    row = lay_out(result).rows[-1]
    assert (row.label, row.start, row.detail) == ("undo release", 2, "of loses at parallel/1/loses; attempt 2")
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    spans, labeller = Spans(provider, include_content=False), Labeller(result.id)
    for event in result.events:
        spans.record(labeller.read(event))
    ended = [span.attributes["quoral.status"] for span in exporter.get_finished_spans() if span.name == "undo release"]
    assert ended == ["failed", "finished"]


async def test_code_that_has_lost_an_undo_does_not_take_an_execution_that_needs_it(desk):
    step = desk.step("a")
    old, new = (
        Workflow("stay", begin.to(each).to(ask).finish(Booking)) for each in (step, action(step.function, name="a"))
    )
    async with desk.app() as app:
        await app.execute(old, "Ada", id="x")
        with pytest.raises(FlowChangedError, match="had an undo when it ran"):
            await app.execute(new, "Ada", id="x")


async def test_a_retry_while_undos_are_left_runs_them_first(desk, tmp_path):
    store = f"sqlite:///{tmp_path}/quoral.db"
    flow = Workflow("stay", begin.to(desk.step("a")).to(ask).finish(Booking))
    async with desk.app(store) as app:
        await app.execute(flow, "Ada", id="x")
    async with desk.app(store) as app:
        assert (await app.cancel("x")).status == "undoing"
        assert (await app.execute(flow, "Ada", id="x", retry=True)).status == "paused"
    assert (desk.booked, desk.undone, desk.keys[1]) == (["a", "a"], ["a"], f"{desk.keys[0]}-undo")


def test_an_undo_that_cannot_apply_is_refused(desk):
    with pytest.raises(TypeError, match="undo takes a function"):
        action(print, undo="release")
    with pytest.raises(ValueError, match="undo applies to a function"):
        tool(child_of("child", desk.step("a")), undo=print)


async def test_a_cancel_waits_for_the_plain_function_of_an_interrupted_execution():
    log, began, may_return, loop = [], asyncio.Event(), threading.Event(), asyncio.get_running_loop()

    def slow(guest: str) -> None:
        loop.call_soon_threadsafe(began.set)
        may_return.wait(10)
        log.append("booked")

    flow = Workflow("stay", begin.to(action(slow, undo=lambda: log.append("released"))).finish(str))
    async with App(store="memory") as app:
        caller = asyncio.create_task(app.execute(flow, "Ada", id="x"))
        await began.wait()
        caller.cancel()
        await asyncio.wait([caller])
        loop.call_later(0.05, may_return.set)
        assert (await app.cancel("x")).status == "cancelled"
    assert log == ["booked", "released"]


async def test_an_answer_moves_the_path_on_while_an_undo_runs(desk):
    joined = first_of(desk.step("wins", 1), desk.step("loses", 9, undo_takes=50))
    flow = Workflow("stay", joined.to(ask).to(desk.step("next")).finish(Booking))
    async with desk.app() as app:
        handle = await app.start(flow, "Ada")
        await desk.clock.sleep(seconds(5))
        await app.answer((await app.pauses())[0].id, True)
        await desk.clock.sleep(seconds(5))
        assert (desk.booked[-1], desk.undone) == ("next", [])
        assert (await handle.result()).status == "finished"
    assert desk.undone == ["loses"]


async def test_join_best_undoes_every_candidate_but_the_best(desk):
    joined = begin.parallel(desk.step("a", 1), desk.step("longest", 2), desk.step("cc", 3))
    await desk.run(joined.join_best(score=lambda booking: len(booking.name)).finish(Booking))
    assert desk.released == [("cc", "cc"), ("a", "a")]


async def test_an_undo_gets_what_a_plain_function_returned_after_it_lost():
    seen, began, may_return = [], threading.Event(), threading.Event()

    def release(booking: Booking | None) -> None:
        seen.append(booking)

    def slow(guest: str) -> Booking:
        began.set()
        may_return.wait(10)
        return Booking(name="slow")

    def quick(guest: str) -> Booking:
        began.wait(10)
        return Booking(name="quick")

    def go_on(bookings: list[Booking]) -> int:
        may_return.set()
        return 1

    joined = first_of(action(slow, undo=release), action(quick))
    async with App(store="memory") as app:
        await app.execute(Workflow("stay", joined.to(action(go_on)).finish(int)), "Ada")
    assert seen == [Booking(name="slow")]


async def test_the_undo_of_an_until_runs(desk):
    def is_done(booking: Booking) -> bool:
        return True

    until = action(is_done, undo=lambda: desk.released.append(("until", None)))
    path = begin.loop(desk.step("a"), until=until, max_iterations=2).to(desk.step("b", fails=1))
    with pytest.raises(StepFailedError):
        await desk.run(path.finish(Booking), undo_on_failure=True)
    assert desk.undone == ["b", "until", "a"]


def test_an_undo_that_would_never_run_is_refused():
    def hold(room: int) -> bool:
        return True

    async def generate():
        yield

    held = action(hold, undo=print)
    for use in (
        arbiter,
        router,
        lambda hook: Agent("clerk", input=str, output=str, before_prompt=hook),
        lambda own: PydanticAgent(pydantic_ai.Agent(tools=[own])),
    ):
        with pytest.raises(TypeError, match=r"hold has an undo, which .* would never run"):
            use(held)
    with pytest.raises(TypeError, match="is a generator"):
        action(hold, undo=generate)


def test_an_undo_that_may_mean_the_result_is_never_given_the_input():
    def hold(truck: str) -> str:
        return "ref"

    def unannotated(truck: str):
        return "ref"

    def required(truck: str, ref: str) -> None: ...
    def optional(truck: str, ref: str | None) -> None: ...
    def alone(ref: str) -> None: ...

    tools = tool(hold, undo=required), tool(unannotated, undo=optional), tool(hold, undo=alone)
    for step in (action(hold, undo=alone), *(Agent("clerk", input=str, output=str, tools=[one]) for one in tools)):
        with pytest.raises(FlowError, match="parameter ref of"):
            Workflow("stay", begin.to(step).finish(str))
