"""An execution goes on under any flow in which all that it has recorded or begun means the same."""

from dataclasses import make_dataclass
from typing import Literal
from uuid import uuid4

import pydantic_ai
import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model, field_validator
from pydantic_ai import AbstractToolset, CombinedToolset, FunctionToolset
from typing_extensions import TypedDict

from quoral import (
    Agent,
    Context,
    FlowChangedError,
    PydanticAgent,
    Question,
    StepFailedError,
    Workflow,
    action,
    case_of,
    finish,
    route,
    router,
    start,
    to,
    tool,
)
from quoral.engine.fit.answers import takes_answers_of
from quoral.testing import CallTool, ScriptedModel
from tests.support.flows import step


def add(name, amount):
    return step(name, int, gives=int, does=lambda value: value + amount)


def model(name, **fields):
    return create_model(name, **fields)


def broken(value):
    raise ValueError("broken")


one, ten, hundred = add("one", 1), add("ten", 10), add("hundred", 100)
fails = step("fails", int, gives=int, does=broken)
total = step("total", list[int], gives=int, does=sum)
ask, ask_again = Question("ask", input=int, output=int), Question("ask_again", input=int, output=int)
split = step("split", int, gives=int | str, does=lambda value: value)
length = step("length", str, gives=int, does=len)


@router
async def pick(value: int) -> str:
    return "left"


def flow(path, gives=int, **options):
    return Workflow("flow", path.finish(gives), **options)


def child(path, **options):
    return Workflow("child", path.finish(int), **options)


async def go_on(site, old, new, *, input=0, answer=5, **options):
    """Pause under `old`, then answer every question under `new`."""
    async with site.app(**options) as app:
        result = await app.execute(old, input, id="x")
    assert result.status == "paused"
    async with site.app(workflows=[new], **options) as app:
        while result.pauses:
            result = await (await app.resume(result.pauses[0].id, answer)).result()
    return result


s = start(int)
FITS = {
    "a step after the pause": (s.to(one).to(ask), s.to(one).to(ask).to(ten), 15),
    "a step moved into a launch": (s.to(ask).to(ten), s.to(ask).parallel(ten, one).join().to(total), 21),
    "a step removed from a case that was not taken": (
        s.to(split).switch(case_of(int).to(ask), case_of(str).to(length).to(ten)),
        s.to(split).switch(case_of(int).to(ask), case_of(str).to(length)),
        5,
    ),
    "a step removed from a child that has finished": (
        s.to(child(s.to(ten).to(one))).to(ask),
        s.to(child(s.to(one))).to(ask),
        5,
    ),
    "a step used again after it": (s.to(one).to(ask), s.to(one).to(ask).to(one), 6),
    "a side path for a step that worked": (s.to(one).to(ask), s.to(one).on_error(ValueError, ten).to(ask), 5),
    "a step in a waiting branch": (
        s.parallel(one, to(ask)).join().to(total),
        s.parallel(one, to(ask).to(ten)).join().to(total),
        16,
    ),
    "a step later in the first round": (
        s.loop(to(ask), max_iterations=1),
        s.loop(to(ask).to(ten), max_iterations=2),
        15,
    ),
    "a case that was not taken": (
        s.to(split).switch(case_of(int).to(ask), case_of(str).to(length)),
        s.to(split).switch(case_of(int).to(ask).to(one), case_of(str).to(length).to(ten)),
        6,
    ),
    "a route that was not taken": (
        s.route(pick, route("left").to(one), route("right").to(ten)).to(ask),
        s.route(pick, route("left").to(one), route("other").to(hundred)).to(ask),
        5,
    ),
    "a step later in a side path": (
        s.to(fails).on_error(ValueError, to(ask)),
        s.to(fails).on_error(ValueError, to(ask).to(ten)),
        15,
    ),
    "a step later in a child": (s.to(child(s.to(ask))), s.to(child(s.to(ask).to(ten))).to(one), 16),
    "a child that has finished": (s.to(child(s.to(one))).to(ask), s.to(child(s.to(ten).to(one))).to(ask), 5),
    "a step later in a queued child": (
        s.to(child(s.to(ask)), placement="any_instance"),
        s.to(child(s.to(ask).to(ten)), placement="any_instance"),
        15,
    ),
}
MISMATCHES = {
    "ask_again is still to come at start/ask_again": (s.to(ask).to(ask_again).to(one), s.to(ask).to(one)),
    "one is still to come": (s.to(one).to(ask).to(one), s.to(one).to(ask)),
    "ten is still to come at start/loop": (
        s.loop(to(ask).to(ten), max_iterations=1),
        s.loop(to(ask), max_iterations=1),
    ),
    "ten is still to come at start/parallel": (
        s.parallel(one, to(ask).to(ten)).join().to(total),
        s.parallel(one, to(ask)).join().to(total),
    ),
    "ten is still to come at start/switch/int": (
        s.to(ask).to(split).switch(case_of(int).to(ten), case_of(str).to(length)),
        s.to(ask).to(split).switch(case_of(int), case_of(str).to(length).to(ten)),
    ),
    "ten is still to come at child workflow child": (
        s.to(ask).to(child(s.to(one).to(ten))),
        s.to(ask).to(child(s.to(one))),
    ),
    "ten is still to come at child workflow child/start": (s.to(child(s.to(ask).to(ten))), s.to(child(s.to(ask)))),
    "start/ten was added before ask": (s.to(one).to(ask), s.to(one).to(ten).to(ask)),
    "start/one#2 was added before ask": (s.to(one).to(ask), s.to(one).to(one).to(ask)),
    "start/one was removed": (s.to(one).to(ask), s.to(ask)),
    "start/ten moved before one": (s.to(one).to(ten).to(ask), s.to(ten).to(one).to(ask)),
    "kind changed from question to action": (s.to(ask), s.to(add("ask", 1))),
    "one/ten was added to a path that has already been run": (
        s.parallel(one, ask).join().to(total),
        s.parallel(to(one).to(ten), ask).join().to(total),
    ),
    "join changed": (s.parallel(one, ask).join().to(total), s.parallel(one, ask).join_quorum(min=2).to(total)),
    "branches changed": (s.parallel(one, ask).join().to(total), s.parallel(one, ask, ten).join().to(total)),
    "body/ten was added": (
        s.loop(to(one), max_iterations=2).to(ask),
        s.loop(to(one).to(ten), max_iterations=2).to(ask),
    ),
    "max_iterations changed from 2 to 3": (
        s.loop(to(one), max_iterations=2).to(ask),
        s.loop(to(one), max_iterations=3).to(ask),
    ),
    "int/ten was added": (
        s.to(split).switch(case_of(int).to(one), case_of(str).to(length)).to(ask),
        s.to(split).switch(case_of(int).to(one).to(ten), case_of(str).to(length)).to(ask),
    ),
    "int/hundred was added": (
        s.to(split).switch(case_of(int), case_of(str).to(length)).to(ask),
        s.to(split).switch(case_of(int).to(hundred), case_of(str).to(length)).to(ask),
    ),
    "left was removed": (
        s.route(pick, route("left").to(ask), route("right").to(ten)),
        s.route(pick, route("up").to(ask), route("right").to(ten)),
    ),
    "on_error/ten was added": (
        s.to(fails).on_error(ValueError, to(one)).to(ask),
        s.to(fails).on_error(ValueError, to(one).to(ten)).to(ask),
    ),
    "fails: errors handled changed": (
        s.loop(to(fails), max_iterations=1).on_error(ValueError, to(ask)),
        s.loop(to(fails).on_error(ValueError, one), max_iterations=1).on_error(ValueError, to(ask)),
    ),
    r"in its child .* start/ten was added before ask": (s.to(child(s.to(ask))), s.to(child(s.to(ten).to(ask)))),
    "child: version changed from 1 to 2": (s.to(child(s.to(ask))), s.to(child(s.to(ask), version="2"))),
    "ask has asked for an answer that str would not take": (
        s.to(ask),
        s.to(Question("ask", input=int, output=str)).to(length),
    ),
    "the output of one no longer fits": (
        s.to(step("one", int, gives=str, does=str)).to(length).to(ask),
        s.to(one).to(add("length", 0)).to(ask),
    ),
}


@pytest.mark.parametrize("change", FITS)
async def test_what_has_not_been_reached_may_change(site, change):
    old, new, output = FITS[change]
    assert (await go_on(site, flow(old), flow(new))).output == output


@pytest.mark.parametrize("reason", MISMATCHES)
async def test_a_change_to_what_was_begun_is_refused_and_the_old_flow_can_finish(site, reason):
    old, new = map(flow, MISMATCHES[reason])
    with pytest.raises(FlowChangedError, match=reason):
        await go_on(site, old, new)
    async with site.app(workflows=[old]) as app:
        with pytest.raises(FlowChangedError, match=reason):
            await app.execute(new, 0, id="x")
    async with site.app(workflows=[old, new]) as app:
        while pauses := await app.pauses():
            result = await (await app.resume(pauses[0].id, 5)).result()
        assert result.status == "finished"


async def test_a_coming_step_is_dropped_by_code_that_names_it(site):
    old, new = flow(s.to(ask).to(ten).to(ask_again)), flow(s.to(ask), removed_steps=["ten", "ask_again"])
    assert (await go_on(site, old, new)).output == 5
    with pytest.raises(TypeError, match="removed_steps takes a list of names"):
        flow(s, removed_steps="ten")


async def test_a_step_added_before_a_recorded_approval_is_never_skipped(site):
    async with site.app() as app:
        paused = await app.execute(flow(s.to(ask).to(ask_again)), 0, id="x")
        await (await app.resume(paused.pauses[0].id, 1)).result()
        with pytest.raises(FlowChangedError, match="ten was added before ask"):
            await app.execute(flow(s.to(ten).to(ask).to(ask_again)), 0, id="x")


async def test_a_failed_execution_is_retried_with_a_new_side_path(site):
    async with site.app() as app:
        with pytest.raises(StepFailedError):
            await app.execute(flow(s.to(one).to(fails)), 0, id="x")
        mended = flow(s.to(one).to(fails).on_error(ValueError, ten))
        assert (await app.execute(mended, 0, id="x", retry=True)).output == 11


def ordering(**more):
    order = model("Order", dollars=(int, ...), **more)
    approval = model("Approval", is_given=(bool, ...), **more)
    price = step("price", order, gives=order, does=lambda value: order(dollars=value.dollars * 2))
    settle = step("settle", order, approval, gives=str, does=lambda *values: " ".join(map(str, values)))
    return flow(start(order).to(price).to(Question("approve", input=order, output=approval)).to(settle), str)


async def test_a_type_may_gain_a_field_with_a_default(site):
    new = ordering(note=(str, "none"))
    result = await go_on(site, ordering(), new, input={"dollars": 2}, answer={"is_given": True, "note": "ok"})
    assert result.output == "dollars=4 note='none' is_given=True note='ok'"
    async with site.app() as app:
        assert (await app.execute(new, {"dollars": 2}, id="x")).output == result.output


async def test_a_type_may_not_gain_a_required_field(site):
    with pytest.raises(FlowChangedError, match=r"the input no longer fits .*note: Field required"):
        await go_on(site, ordering(), ordering(note=(str, ...)), input={"dollars": 2})


def holder(kind, field):
    if kind == "dataclass":
        return make_dataclass("Claim", [(field, bool, False)])
    if kind == "typed dict":
        return TypedDict("Claim", {field: bool}, total=False)
    checks = {"check": field_validator(field)(lambda value: value)} if kind == "validated" else None
    return create_model("Claim", __validators__=checks, **{field: (bool, False)})


@pytest.mark.parametrize("kind", ["model", "validated", "dataclass", "typed dict"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_stored_field_is_never_lost_to_a_rename(site, kind, is_nested):
    def claiming(field, *more):
        claim = holder(kind, field)
        whole = dict[int, list[claim]] if is_nested else claim
        make = step("make", int, gives=whole, does=lambda _: {1: [claim(hold=True)]} if is_nested else claim(hold=True))
        return flow(s.to(make).to(ask).to(*more) if more else s.to(make).to(ask))

    with pytest.raises(FlowChangedError, match="the stored field 'hold' would be lost"):
        await go_on(site, claiming("hold"), claiming("on_hold"))
    assert (await go_on(site, claiming("hold"), claiming("hold", ten))).output == 15


async def test_the_input_may_not_lose_a_field(site):
    with pytest.raises(FlowChangedError, match=r"the input no longer fits .*'note' would be lost"):
        await go_on(site, ordering(note=(str, "")), ordering(), input={"dollars": 2, "note": "hold"})


async def test_the_state_may_not_lose_a_field_that_was_written(site):
    def logging(field):
        note = step("note", int, Context, gives=int, does=lambda value, context: context.state.log.append("a") or value)
        return flow(s.to(note).to(ask), state=model("Notes", **{field: (list[str], [])}))

    with pytest.raises(FlowChangedError, match=r"the state no longer fits .*'log' would be lost"):
        await go_on(site, logging("log"), logging("entries"))


LOOKALIKES = {name: model(name, reason=(str, "")) for name in ("Abstain", "Approve", "Defer", "Reject")}


def deciding(*names, is_asked=False):
    """All the variants have the same fields, so only their names tell them apart."""
    union = LOOKALIKES[names[0]]
    for name in names[1:]:
        union |= LOOKALIKES[name]
    decide = step("decide", int, gives=union, does=lambda _: LOOKALIKES["Reject"]())
    tell = step("tell", union, gives=str, does=lambda value: type(value).__name__)
    first = Question("decide", input=int, output=union) if is_asked else decide
    return flow(s.to(first).to(ask).to(ask_again).to(tell), str)


async def test_a_value_keeps_its_variant_through_several_moves(site):
    versions = [
        deciding("Approve", "Reject"),
        deciding("Abstain", "Approve", "Defer", "Reject"),
        deciding("Defer", "Abstain", "Reject"),
    ]
    async with site.app() as app:
        result = await app.execute(versions[0], 0, id="x")
    for version in versions[1:]:
        async with site.app(workflows=[version]) as app:
            result = await (await app.resume(result.pauses[0].id, 5)).result()
    assert result.output == "Reject"


async def test_a_value_whose_variant_was_removed_does_not_become_its_lookalike(site):
    with pytest.raises(FlowChangedError, match="no longer has Reject"):
        await go_on(site, deciding("Abstain", "Approve", "Reject"), deciding("Abstain", "Approve"))


@pytest.mark.parametrize("answering", [0, 1])
async def test_an_answer_keeps_its_variant_whichever_version_took_it(site, answering):
    versions = [deciding("Approve", "Reject", is_asked=True), deciding("Abstain", "Approve", "Reject", is_asked=True)]
    async with site.app() as app:
        (pause,) = (await app.execute(versions[0], 0, id="x")).pauses
    async with site.app(workflows=[versions[answering]]) as app:
        await app.answer(pause.id, LOOKALIKES["Reject"]())
    async with site.app() as app:
        result = await app.execute(versions[1], 0, id="x")
        while result.pauses:
            result = await (await app.resume(result.pauses[0].id, 5)).result()
    assert result.output == "Reject"


async def test_starts_and_finishes_may_be_added_before_those_in_use(site):
    def nested(*paths):
        return Workflow("flow", *paths, s.to(Workflow("child", *paths, s.to(ask).finish(int))).finish(int))

    other = start(str).to(length).finish(int, name="counted")
    old, new = nested(), nested(other)
    assert (await go_on(site, old, new)).output == 5
    async with site.app(workflows=[old]) as app:
        assert (await app.get("x")).output == 5


async def test_a_finish_may_be_added_in_a_side_path(site):
    new = Workflow("flow", s.to(one).on_error(ValueError, finish(None, name="nothing")).to(ask).finish(int))
    result = await go_on(site, flow(s.to(one).to(ask)), new)
    assert (result.finish, result.output) == ("int", 5)


async def test_votes_still_agree_after_their_type_gains_a_field(site):
    def voting(**more):
        label = model("Label", text=(str, "spam"), **more)
        guess = step("guess", int, gives=label, does=lambda _: label())
        return flow(s.parallel(guess, Question("vote", input=int, output=label)).join_vote(agree=2), label)

    result = await go_on(site, voting(), voting(note=(str, "")), answer={"text": "spam"})
    assert result.output.model_dump() == {"text": "spam", "note": ""}


def noting(is_longer=False, **fields):
    def note(name):
        def write(value, context):
            context.state.log.append(name)
            return value

        return step(name, int, Context, gives=int, does=write)

    state = model("Notes", **{"log": (list[str], [])} | fields)
    path = s.to(note("a")).parallel(note("b"), to(ask).to(note("c"))).join().to(total)
    return flow(path.parallel(note("d"), note("e")).join().to(total) if is_longer else path, state=state)


async def test_the_state_may_gain_a_field(site):
    result = await go_on(site, noting(), noting(is_longer=True, count=(int, 7), seen=(list[int], [1])))
    assert result.state.model_dump() == {"log": ["a", "b", "c", "d", "e"], "count": 7, "seen": [1]}


async def test_a_state_that_was_recorded_whole_may_gain_a_field(site):
    generated = (str, Field(default_factory=lambda: uuid4().hex))
    new = noting(is_longer=True, id=generated, count=(int, 7), seen=(list[int], [1]))
    state = (await go_on(site, noting(id=generated), new)).state
    assert (state.log, state.count, state.seen) == (["a", "b", "c", "d", "e"], 7, [1])


async def test_a_state_that_no_longer_validates_is_refused(site):
    with pytest.raises(FlowChangedError, match="the state no longer fits"):
        await go_on(site, noting(), noting(log=(list[int], [])))


@pytest.mark.parametrize("is_child", [False, True])
async def test_an_agent_goes_on_from_a_tool_that_waits(site, is_child):
    async def pay(input: int) -> int:
        return input

    def calling(*more):
        inner = s.to(Question("ask", input=int, output=bool))
        for each in more:
            inner = inner.to(each)
        target = tool(Workflow("pay", inner.finish(int))) if is_child else tool(pay, needs_approval=True)
        path = s.to(Agent("clerk", input=int, output=int, tools=[target]))
        return flow(path.to(*more) if more else path)

    scripted = ScriptedModel(
        default=lambda request: int(request.tool_results[0]) if request.tool_results else CallTool("pay", input=3)
    )
    result = await go_on(site, calling(), calling(ten), answer=True, model=scripted)
    assert (result.output, len(scripted.requests)) == (23 if is_child else 13, 2)


@pytest.mark.parametrize("is_in_child", [False, True])
async def test_old_code_asks_for_an_approval_that_the_execution_began_with(site, is_in_child):
    paid = []

    def pay(input: int) -> int:
        paid.append(input)
        return input

    def release(needs_approval):
        clerk = Agent("clerk", input=int, output=int, tools=[tool(pay, needs_approval=needs_approval)])
        return flow(s.to(ask).to(Workflow("desk", start(int).to(clerk).finish(int)) if is_in_child else clerk))

    scripted = ScriptedModel(default=lambda request: 1 if request.tool_results else CallTool("pay", input=900))
    async with site.app(model=scripted) as app:
        (pause,) = (await app.execute(release(True), 0, id="x")).pauses
    async with site.app(model=scripted, workflows=[release(False)]) as app:
        result = await (await app.resume(pause.id, 1)).result()
    assert (result.status, paid) == ("paused", [])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (s.to(one).to(ask), s.to(ten).to(ask), "start/one was removed, and start/ten was added"),
        (s.to(ask).to(one), s.to(ask).to(ten), "one is still to come at start/one, and this code has ten instead"),
    ],
)
async def test_a_renamed_step_is_refused_under_both_of_its_names(site, old, new, named):
    with pytest.raises(FlowChangedError, match=named):
        await go_on(site, flow(old), flow(new))


class Listed(AbstractToolset):
    """Like a server, it names its tools only at run time."""

    id = None

    def __init__(self, function):
        self._inner = FunctionToolset([function])

    async def get_tools(self, ctx):
        return await self._inner.get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return await self._inner.call_tool(name, tool_args, ctx, tool)


def asking(toolset, is_guarded):
    return toolset.approval_required(lambda context, _, arguments: arguments["input"] > 50) if is_guarded else toolset


TOOLSETS = {
    "declared": lambda pay, is_guarded: FunctionToolset([pay], requires_approval=is_guarded).prefixed("bank"),
    "rule": lambda pay, is_guarded: asking(FunctionToolset([pay]), is_guarded).renamed({"bank_pay": "pay"}),
    "listed": lambda pay, is_guarded: CombinedToolset([asking(Listed(pay), is_guarded).prefixed("bank")]),
    "listed and renamed": lambda pay, is_guarded: asking(Listed(pay), is_guarded).renamed({"bank_pay": "pay"}),
}


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    ("kind", "is_rolled_back", "amount"), [*((kind, True, 900) for kind in TOOLSETS), ("listed", False, 5)]
)
async def test_old_code_asks_for_an_approval_that_a_toolset_began_with(site, is_own, kind, is_rolled_back, amount):
    paid = []

    async def pay(input: int) -> int:
        paid.append(input)
        return input

    def release(is_guarded):
        toolset = TOOLSETS[kind](pay, is_guarded)
        own = PydanticAgent(pydantic_ai.Agent(name="clerk", output_type=int, toolsets=[toolset]), input=int)
        return flow(s.to(ask).to(own if is_own else Agent("clerk", input=int, output=int, tools=[toolset])))

    scripted = ScriptedModel(default=lambda request: 1 if request.tool_results else CallTool("bank_pay", input=amount))
    async with site.app(model=scripted) as app:
        (pause,) = (await app.execute(release(True), 0, id="x")).pauses
    async with site.app(model=scripted, workflows=[release(not is_rolled_back)]) as app:
        result = await (await app.resume(pause.id, 1)).result()
        if is_rolled_back:
            assert (result.status, paid) == ("paused", [])
            result = await (await app.resume(result.pauses[0].id, True)).result()
    assert (result.status, paid) == ("finished", [amount])


class Tree(BaseModel):
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("asked", "now", "is_taken"),
    [
        (Literal["a"], Literal["a", "b"], True),
        (Literal["a", "b"], Literal["a"], False),
        (int, float | None, True),
        (int | None, int, False),
        (str, Literal["a"], False),
        (list[Tree], list[Tree] | None, True),
        (dict[str, int], dict[str, str], False),
        (model("A", x=(int, ...)), model("B", x=(int, ...), y=(int, 0)), True),
        (model("A", x=(int, ...)), model("A", x=(int, ...), y=(int, ...)), False),
        (model("A", x=(int, 0)), model("A", y=(int, 0)), False),
    ],
)
def test_a_question_may_only_widen_while_it_is_open(asked, now, is_taken):
    assert takes_answers_of(TypeAdapter(asked).json_schema(), TypeAdapter(now).json_schema()) is is_taken


async def test_a_generated_default_that_a_type_gains_is_the_same_for_every_reader(site):
    def tracking(**more):
        order, label = model("Order", **more), model("Label", **more)
        make = step("make", order, gives=label, does=lambda _: label())
        read = step("read", order, label, gives=str, does=lambda *values: f"{values}")
        compare = step("compare", order, label, str, gives=bool, does=lambda *values: f"{values[:2]}" == values[2])
        first, second = (Question(name, input=order, output=int) for name in ("first", "second"))
        return flow(start(order).to(make).to(first).to(read).to(second).to(compare), bool)

    new = tracking(id=(str, Field(default_factory=lambda: uuid4().hex)))
    assert (await go_on(site, tracking(), new, input={})).output is True


async def test_an_answer_is_not_taken_for_a_lookalike_by_a_version_that_lacks_its_variant(site):
    old = deciding("Approve", "Reject", is_asked=True)
    async with site.app() as app:
        (pause,) = (await app.execute(old, 0, id="x")).pauses
    async with site.app(workflows=[deciding("Approve", "Defer", "Reject", is_asked=True)]) as app:
        await app.answer(pause.id, LOOKALIKES["Defer"]())
    async with site.app() as app:
        (again,) = (await app.execute(old, 0, id="x")).pauses
    assert (again.name, again.id == pause.id) == ("decide", False)


async def test_an_own_pydantic_ai_agent_goes_on_from_an_approval(site):
    own = pydantic_ai.Agent(output_type=int)
    own.tool_plain(lambda: 3, name="pay", requires_approval=True)
    scripted = ScriptedModel(default=lambda request: 3 if request.tool_results else CallTool("pay"))
    path = s.to(PydanticAgent(own, name="clerk", input=int))
    result = await go_on(site, flow(path), flow(path.to(ten)), answer=True, model=scripted)
    assert (result.output, len(scripted.requests)) == (13, 2)


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("is_answered_first", [False, True])
@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_person_who_was_asked_decides_even_if_new_code_needs_no_approval(
    site, is_own, is_answered_first, is_approved
):
    paid = []

    async def pay() -> int:
        paid.append(900)
        return 900

    def paying(needs_approval):
        if not is_own:
            return flow(s.to(Agent("clerk", input=int, tools=[tool(pay, needs_approval=needs_approval)])), str)
        own = pydantic_ai.Agent()
        own.tool_plain(pay, requires_approval=needs_approval)
        return flow(s.to(PydanticAgent(own, name="clerk", input=int)), str)

    scripted = ScriptedModel(default=lambda request: (request.tool_results or [CallTool("pay")])[0])
    async with site.app(model=scripted) as app:
        (pause,) = (await app.execute(paying(True), 0, id="x")).pauses
        if not is_answered_first:
            assert (await app.execute(paying(False), 0, id="x")).pauses[0].id == pause.id
        await app.answer(pause.id, is_approved)
        result = await app.execute(paying(False), 0, id="x")
    assert (result.output, paid) == (("900", [900]) if is_approved else ("A person denied this call.", []))


async def test_an_effect_that_stands_must_keep_an_undo_that_can_read_it(site):
    released = []

    async def book(value: int) -> int:
        return value

    async def book_seat(seat: int) -> int:
        return seat

    async def release(value: int) -> None:
        released.append(value)

    async def release_other(seat: int) -> None:
        released.append(seat)

    def booking(undo, rest):
        target = action(book_seat if undo is release_other else book, name="book", undo=undo)
        return flow(s.to(target).to(ask).to(rest), undo_on_failure=True, removed_steps=["one"])

    async with site.app() as app:
        (pause,) = (await app.execute(booking(release, one), 4, id="x")).pauses
        await app.answer(pause.id, 5)
        for undo, reason in [(None, "has none now"), (release_other, "takes a seat that was not stored")]:
            with pytest.raises(FlowChangedError, match=reason):
                await app.execute(booking(undo, ten), 4, id="x")
        with pytest.raises(StepFailedError):
            await app.execute(booking(release, fails), 4, id="x")
    assert released == [4]
