import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, NewType, NoReturn

import pytest
from pydantic import BaseModel, BeforeValidator, PlainSerializer

import quoral
from quoral import (
    START,
    Agent,
    Answer,
    Arbiter,
    DepthLimitExceededError,
    ExecutionCancelledError,
    Failure,
    From,
    ModelArbiter,
    ModelRouter,
    Question,
    Reducer,
    Reject,
    StepFailedError,
    ThisWorkflow,
    Vote,
    Workflow,
    action,
    any_of,
    arbiter,
    case_of,
    finish,
    group,
    on_answer,
    optional,
    parallel,
    route,
    router,
    start,
    to,
    tool,
)
from tests.support.flows import Doc, Note, Risk, Score, agent, problems, step

a, b, risk = agent("a"), agent("b"), agent("risk", Risk)
either, perhaps = agent("either", Score | Risk), agent("perhaps", Score | None)
rewrite, split = agent("rewrite", Doc), agent("split", list[Doc])
log, note = step("log", Doc), agent("note", Note)
child = Workflow("child", start(Doc).to(a).finish(Score))
two_starts = Workflow("two", start(Doc).finish(Doc), start(Score).finish(Score))
begin = start(Doc)
Title = NewType("Title", str)


class HighScore(Score):
    pass


high = agent("high", HighScore)


class Live:
    pass


class Holding(BaseModel, arbitrary_types_allowed=True):
    live: list[Live]


class Converting(BaseModel, arbitrary_types_allowed=True):
    live: Annotated[Live, BeforeValidator(lambda _: Live()), PlainSerializer(lambda _: "live")]


class Filled(BaseModel):
    count: int = 0


class Unfilled(BaseModel):
    count: int


class Way(StrEnum):
    LEFT = "left"
    RIGHT = "right"


def reads(*inputs):
    return to(step("reads", *inputs)).finish(None)


def judge(*inputs, gives=bool, name="judge"):
    return arbiter(step(name, *inputs, gives=gives).function, name=name)


def judged_by(judge, *branches):
    return begin.parallel(*branches or (a, b)).accepted_by(judge).join_quorum(min=1).finish(None)


def methods_for(*steps, base=Arbiter):
    def method(target):
        def check(self, answer: Score) -> bool:
            return True

        return on_answer(target)(check)

    return type("Methods", (base,), {f"method_{index}": method(target) for index, target in enumerate(steps)})


def criteria_for(*steps, kind=ModelArbiter):
    return kind("model", prompt="Judge.", criteria=dict.fromkeys(steps, "Is good"))


def routed(gives, *routes):
    return begin.route(router(step("pick", Doc, gives=gives).function), *routes).finish(None)


def labelled(output, *cases):
    return begin.to(agent("label", output)).switch(*map(case_of, cases)).finish(None)


def nested(depth):
    path = to(a)
    for _ in range(depth):
        path = parallel(path).join()
    return begin.to(path).finish(Score)


def doubled(times):
    path = to(rewrite)
    for _ in range(times):
        path = path.to(path)
    return begin.to(path).finish(Doc)


@action
def unannotated(doc) -> None: ...
@action
def no_return(doc: Doc): ...
@action
def defaulted(doc: Doc, limit=3, scale: float = 1.5) -> None: ...
@action
def optional_high(score: HighScore | None = None) -> None: ...
@action
def unresolved(doc: "Nowhere") -> None: ...  # noqa: F821
@action
def resolved(doc: "Doc") -> "None": ...


left, right = route("left"), route("right")
both, copies = begin.parallel(a, risk), begin.parallel(a.times(3))
items = begin.to(split)


# Each row is a code, a flow that has that problem and no other, and the nearest flow that is right.
def stock(reducer):
    class Stock(BaseModel):
        items: dict[str, Annotated[int, reducer] | None] = {}

    return Stock


def scored_by(scorer):
    return begin.parallel(a, b).join_best(score=scorer).finish(None)


def undone_by(parameter, *, as_tool=False, by_name=False):
    """A flow whose undo has one parameter of this type, which `by_name` names like the step's."""

    def rate(doc: Doc) -> Score:
        raise NotImplementedError

    def undo(given):
        raise NotImplementedError

    def undo_by_name(doc):
        raise NotImplementedError

    undo = undo_by_name if by_name else undo
    undo.__annotations__ = {"doc" if by_name else "given": parameter}
    rater = quoral.Agent("rater", input=Doc, output=Score, instructions="Rate.", tools=[tool(rate, undo=undo)])
    return begin.to(rater if as_tool else quoral.action(rate, undo=undo)).finish(None)


CASES = [
    (
        "arbiter.cannot-revise",
        begin.parallel(a, step("rate", Doc, gives=Score)).accepted_by(judge(Score), revisions=1).join().finish(None),
        begin.parallel(a, b).accepted_by(judge(Score), revisions=1).join().finish(None),
    ),
    ("scorer.return-type", scored_by(step("rate", Score, gives=str)), scored_by(step("rate", Score, gives=float))),
    ("scorer.answer-type", scored_by(step("rate", Risk, gives=int)), scored_by(step("rate", Score, gives=int))),
    ("undo.output-type", undone_by(Score), undone_by(Score | None)),
    ("undo.output-type", undone_by(Score, as_tool=True), undone_by(Score | None, as_tool=True)),
    ("undo.argument-type", undone_by(Note, as_tool=True, by_name=True), undone_by(Doc, as_tool=True, by_name=True)),
    ("undo.unknown-argument", undone_by(Note, as_tool=True), undone_by(Doc, as_tool=True)),
    ("input.missing-on-path", undone_by(Note), undone_by(Doc)),
    (
        "flow.cancellation-handler",
        begin.to(a).on_error(ExecutionCancelledError, step("clean", Doc, gives=Note)).finish(None),
        begin.to(quoral.Workflow("inner", begin.to(a).finish(None)))
        .on_error(ExecutionCancelledError, step("clean", Doc, gives=Note))
        .finish(None),
    ),
    ("graph.dead-end", begin.to(a), begin.to(a).finish(Score)),
    (
        "graph.dead-end",
        begin.to(either).switch(case_of(Score).finish(Score), case_of(Risk)),
        begin.to(either).switch(case_of(Score).finish(Score), case_of(Risk)).finish(Risk),
    ),
    ("graph.dead-end", both.join_quorum_groups(group(a)), both.join_quorum_groups(group(a).finish(Score))),
    ("graph.unreachable", begin.to(finish(Doc)).to(a), begin.to(finish(Doc))),
    ("graph.unreachable", routed(Literal["left"], left, right), routed(Way, left, right)),
    (
        "graph.missing-max-depth",
        begin.to(ThisWorkflow).finish(Doc),
        ([begin.to(ThisWorkflow).on_error(DepthLimitExceededError, log).finish(Doc)], {"max_depth": 2}),
    ),
    (
        "graph.missing-max-depth",
        begin.to(agent("deep", tools=[ThisWorkflow])).finish(Score),
        ([begin.to(agent("deep", tools=[ThisWorkflow])).finish(Score)], {"max_depth": 2}),
    ),
    (
        "flow.conflicting-placement",
        begin.to(child).parallel(child, placement="any_instance").join().finish(Score),
        begin.to(child, placement="any_instance").parallel(child, placement="any_instance").join().finish(Score),
    ),
    (
        "flow.conflicting-placement",
        begin.to(child).to(agent("boss", tools=[tool(child, placement="any_instance")])).finish(Score),
        begin.to(child).to(agent("boss", tools=[child])).finish(Score),
    ),
    (
        "flow.unused-placement",
        begin.parallel(a, placement="any_instance").join().finish(Score),
        begin.parallel(to(log).to(child), placement="any_instance").join().finish(Score),
    ),
    ("flow.path-too-deep", nested(17), nested(16)),
    ("flow.too-large", doubled(60), doubled(5)),
    (
        "flow.too-large",
        begin.parallel(a.times(10**9)).join_vote().finish(Score),
        items.for_each(a, max_items=10**9).join_vote().finish(Score),
    ),
    (
        "flow.duplicate-start",
        ([begin.finish(Doc), start(Doc | Risk).finish(None)], {}),
        ([begin.finish(Doc), start(Risk).finish(None)], {}),
    ),
    (
        "flow.finish-in-branch",
        begin.parallel(to(a).on_error(StepFailedError, finish(Doc))).join().finish(Score),
        begin.parallel(to(a).on_error(StepFailedError, b)).join().finish(Score),
    ),
    ("flow.finish-type", begin.finish(Answer[Doc]), begin.finish(Annotated[Doc, From(START)])),
    (
        "flow.misplaced-handler",
        begin.on_error(ValueError, log).finish(Doc),
        begin.to(a).on_error(ValueError, log).finish(Doc),
    ),
    (
        "flow.misplaced-handler",
        begin.to(a).on_join_error(ValueError, log).finish(Doc),
        both.join().on_join_error(ValueError, log).finish(Doc),
    ),
    ("flow.not-a-list", items.to(a).for_each(b).join().finish(None), items.to(log).for_each(b).join().finish(None)),
    (
        "flow.no-answer",
        begin.parallel(log, a).join_vote().finish(None),
        begin.parallel(to(b).to(log), a).join_vote().finish(Score),
    ),
    ("flow.no-answer", judged_by(judge(Score), parallel(a, risk).join()), judged_by(judge(Score), parallel(a).join())),
    (
        "flow.optional-without-router",
        routed(str, left.to(log).parallel(optional(a)).join()),
        routed(str, left.parallel(optional(a)).join()),
    ),
    ("flow.quorum-impossible", copies.join_quorum(min=4).finish(None), copies.join_quorum(min=3).finish(None)),
    (
        "flow.quorum-impossible",
        items.for_each(a, max_items=2).join_quorum(min=3).finish(None),
        items.for_each(a).join_quorum(min=3).finish(None),
    ),
    (
        "flow.quorum-impossible",
        both.join_quorum_groups(group(b).finish(Score)),
        both.join_quorum_groups(group(a).finish(Score)),
    ),
    (
        "flow.quorum-impossible",
        copies.join_quorum_groups(group(a, a.times(3)).finish(None)),
        copies.join_quorum_groups(group(a, a.times(2)).finish(None)),
    ),
    (
        "flow.quorum-return-not-optional",
        both.join_quorum(min=1).returns(Score).finish(None),
        both.join_quorum(min=1).returns(Score | None).finish(None),
    ),
    (
        "flow.quorum-return-not-optional",
        both.join_quorum(min=1, max=2).returns(Risk).finish(None),
        both.join_quorum(min=2).returns(Risk).returns(Score).finish(None),
    ),
    (
        "flow.returns-mismatch",
        begin.to(a).returns(Risk).finish(None),
        begin.returns(Doc).to(a).returns(Score).finish(None),
    ),
    (
        "flow.returns-mismatch",
        begin.to(either).returns(Risk).finish(None),
        begin.to(either).returns(Risk | Score).finish(None),
    ),
    (
        "flow.returns-mismatch",
        copies.join().returns(Score).finish(None),
        copies.join().returns(list[Score]).finish(None),
    ),
    (
        "flow.returns-mismatch",
        copies.join_quorum_groups(group(a).returns(Score).finish(None)),
        copies.join_quorum_groups(group(a).returns(list[Score]).finish(None)),
    ),
    (
        "flow.returns-mismatch",
        both.join_quorum_groups(group(a).returns(Risk).finish(None)),
        both.join_quorum_groups(group(a, risk).returns(Risk).finish(None)),
    ),
    ("input.missing-on-path", begin.to(reads(Score)), begin.to(reads(Score | None))),
    ("input.missing-on-path", begin.to(perhaps).to(reads(Score)), begin.to(perhaps).to(reads(Score | None))),
    ("input.missing-on-path", begin.to(a).to(either).finish(Score), begin.to(a).to(either).finish(Score | Risk)),
    ("input.missing-on-path", both.join_quorum(min=1).to(reads(Score)), both.join_quorum(min=2).to(reads(Score))),
    ("input.missing-on-path", both.join(failures="skip").to(reads(Score)), both.join().to(reads(Score))),
    (
        "input.missing-on-path",
        both.join().to(reads(list[Failure])),
        both.join(failures="skip").to(reads(list[Failure])),
    ),
    ("input.missing-on-path", start(str).to(reads(Title)), start(Title).to(reads(Title))),
    ("input.missing-on-path", copies.join().to(reads(Vote[Score])), copies.join_vote().to(reads(Vote[Score], Score))),
    (
        "input.missing-on-path",
        begin.parallel(to(a).to(risk)).join().finish(Score),
        begin.parallel(to(a).to(risk)).join().finish(Risk),
    ),
    (
        "input.missing-on-path",
        begin.to(a).on_error(ValueError, log).finish(Score),
        begin.to(a).on_error(ValueError, b).finish(Score),
    ),
    (
        "input.missing-on-path",
        begin.to(a).on_error(StepFailedError, reads(KeyError)).finish(Score),
        begin.to(a).on_error(KeyError, reads(LookupError)).finish(Score),
    ),
    (
        "input.missing-on-path",
        both.join().on_join_error(StepFailedError, reads(Score)).finish(Score),
        both.join().on_join_error(StepFailedError, reads(Score | None, list[Failure])).finish(Score),
    ),
    (
        "input.missing-on-path",
        begin.to(a).loop(to(step("uses", Score)).to(perhaps), max_iterations=2).finish(None),
        begin.to(a).loop(to(step("uses", Score)).to(perhaps), max_iterations=1).finish(None),
    ),
    (
        "input.ambiguous",
        begin.to(rewrite).to(reads(Doc, Doc)),
        begin.to(rewrite).to(reads(Doc, Annotated[Doc, From(START)])),
    ),
    (
        "input.ambiguous",
        begin.parallel(a, b).join().to(reads(Score | None)),
        begin.parallel(a, b).join().to(reads(Annotated[Score, From(b)])),
    ),
    ("input.ambiguous", copies.join_quorum(min=1, max=2).finish(Score), copies.join_quorum(min=1).finish(Score)),
    (
        "input.ambiguous",
        judged_by(judge(Doc, Doc), rewrite),
        judged_by(judge(Doc, Annotated[Doc, From(START)]), rewrite),
    ),
    (
        "input.ambiguous",
        begin.parallel(parallel(a, risk).join()).join().finish(Score | Risk),
        begin.parallel(parallel(a, risk).join_quorum(min=1)).join().finish(Score | Risk),
    ),
    ("input.ambiguous", both.join().to(two_starts).finish(None), begin.to(a).to(two_starts).finish(None)),
    (
        "input.stale",
        begin.parallel(rewrite.times(2)).join().to(reads(Doc)),
        begin.parallel(rewrite.times(2)).join().to(reads(Annotated[Doc, From(START)], list[Doc])),
    ),
    (
        "input.stale",
        begin.loop(parallel(rewrite.times(2)).join(), max_iterations=2).finish(None),
        begin.loop(parallel(rewrite.times(2)).join().to(step("m", list[Doc], gives=Doc)), max_iterations=2).finish(Doc),
    ),
    (
        "input.unknown-producer",
        begin.to(a).to(reads(Annotated[Score | None, From(b)])),
        begin.to(a).to(reads(Annotated[Score, From(a)] | None)),
    ),
    (
        "switch.no-value",
        both.join().switch(case_of(Score)).finish(None),
        both.join_quorum(min=1).switch(case_of(Score | Risk)).finish(None),
    ),
    (
        "switch.not-exhaustive",
        begin.to(perhaps).switch(case_of(Score)).finish(None),
        begin.to(perhaps).switch(case_of(Score).finish(Score), case_of(None)).finish(None),
    ),
    (
        "switch.unknown-case",
        begin.to(either).switch(case_of(Score), case_of(Risk), case_of(Note)).finish(None),
        begin.to(either).switch(case_of(Score), case_of(Risk)).finish(None),
    ),
    (
        "switch.duplicate-case",
        begin.to(either).switch(case_of(Score), case_of(Score | Risk)).finish(None),
        begin.to(either).switch(case_of(Score | Risk)).finish(None),
    ),
    ("router.return-type", routed(int, left), routed(str, left)),
    ("router.unknown-route", routed(Way, left), routed(Literal["left"], left)),
    (
        "loop.until-type",
        begin.loop(a, until=step("done", Score, gives=int), max_iterations=2).finish(Score),
        begin.loop(a, until=step("done", Score, gives=bool), max_iterations=2).finish(Score),
    ),
    (
        "vote.unreachable",
        copies.join_vote(agree=4).finish(Score),
        copies.join_vote(agree=4, weights={a: 2}).finish(Score),
    ),
    ("vote.unreachable", copies.join_vote(lead=4).finish(Score), copies.join_vote(lead=3).finish(Score)),
    (
        "vote.unreachable",
        copies.join_vote(confidence=0.95).finish(Score),
        copies.join_vote(confidence=0.93).finish(Score),
    ),
    (
        "vote.unknown-weight",
        copies.join_vote(weights={b: 2}).finish(Score),
        copies.join_vote(weights={"a": 2}).finish(Score),
    ),
    ("arbiter.not-an-arbiter", judged_by(lambda answer: True), judged_by(judge(Score))),
    (
        "arbiter.not-an-arbiter",
        judged_by(any_of(judge(Score), log)),
        judged_by(any_of(judge(Score), methods_for(a, b)())),
    ),
    ("arbiter.unhandled-agent", judged_by(methods_for(a)), judged_by(methods_for(a, b))),
    ("arbiter.unhandled-agent", judged_by(criteria_for(a)), judged_by(criteria_for(a), a, a)),
    ("arbiter.unknown-agent", judged_by(methods_for(a, b, risk)), judged_by(methods_for("a", "b"))),
    ("arbiter.unknown-agent", judged_by(criteria_for(a, b), a), judged_by(criteria_for(a, b), a, to(log).to(b))),
    ("arbiter.duplicate-agent", judged_by(methods_for(a, a), a), judged_by(methods_for(a), a.times(2))),
    (
        "arbiter.answer-method-on-model",
        judged_by(criteria_for(a, b, kind=methods_for(a, base=ModelArbiter))),
        judged_by(criteria_for(a, b, kind=methods_for(base=ModelArbiter))),
    ),
    ("arbiter.answer-type", judged_by(judge(Score), a, risk), judged_by(judge(Score | Risk), a, risk)),
    ("arbiter.answer-type", judged_by(judge(Score), perhaps), judged_by(judge(BaseModel | None), perhaps)),
    ("arbiter.answer-type", judged_by(judge()), judged_by(judge(Answer[Score], Doc))),
    ("arbiter.return-type", judged_by(judge(Score, gives=bool | None)), judged_by(judge(Score, gives=bool | Reject))),
    ("name.duplicate", begin.to(a).to(agent("a")).finish(None), begin.to(a).to(a).finish(None)),
    ("name.duplicate", routed(str, left, route("left")), routed(str, left, right)),
    (
        "name.duplicate",
        begin.to(either).switch(case_of(Score).finish(Score, name="x"), case_of(Risk).finish(Risk, name="x")),
        begin.to(either).switch(case_of(Score).finish(Doc, name="x"), case_of(Risk).finish(Doc, name="x")),
    ),
    ("type.missing-annotation", begin.to(unannotated).finish(None), begin.to(defaulted).finish(None)),
    ("type.missing-annotation", begin.to(no_return).finish(Score), begin.to(log).finish(None)),
    ("type.unresolved", begin.to(unresolved).finish(Score), begin.to(resolved).finish(None)),
    (
        "type.unstorable",
        begin.to(step("live", gives=Live)).finish(None),
        begin.to(step("raw", gives=bytes)).finish(None),
    ),
    ("type.unstorable", start(Holding).finish(None), start(Converting).finish(Converting)),
    (
        "type.unstorable",
        begin.to(Agent("a", input=Doc())).finish(None),
        begin.to(step("raises", gives=NoReturn)).finish(None),
    ),
    (
        "input.missing-on-path",
        begin.parallel(parallel(either, note).join(failures="skip")).join().finish(Score | Risk),
        begin.parallel(parallel(either, note).join()).join().finish(Score | Risk),
    ),
    (
        "switch.unknown-case",
        labelled(Literal["x", "y"], Literal["x"], Literal["y", "z"]),
        labelled(Literal["x"] | Literal["y"], Literal["x", "y"]),
    ),
    ("switch.unknown-case", labelled(bool, Literal[1], bool), labelled(bool, Literal[True], Literal[False])),
    ("switch.not-exhaustive", labelled(Way, Literal[Way.LEFT]), labelled(Way, Literal[Way.LEFT], Literal[Way.RIGHT])),
    (
        "switch.duplicate-case",
        labelled(Literal["x", "y"], Literal["x"], Literal["x", "y"]),
        labelled(Literal["x", "y"], Literal["x"], Literal["y"]),
    ),
    ("input.never-given", both.join().to(reads(list[Score] | None)), both.join().to(reads(list[Note] | None))),
    ("input.never-given", begin.to(high).to(reads(Score | None)), begin.to(high).to(reads(Risk | None))),
    ("input.never-given", begin.to(a).to(reads(HighScore | None)), begin.to(a).to(optional_high).finish(None)),
    ("input.never-given", copies.join().to(reads(Sequence[Score] | None)), start(str).to(reads(list[str] | None))),
    (
        "type.ambiguous-union",
        begin.to(agent("name", Title | str)).finish(None),
        begin.to(agent("name", Title | int | None)).finish(None),
    ),
    ("type.unstorable", start(Live).to(a).finish(None), start(dict[str, int]).finish(None)),
    (
        "type.unstorable",
        begin.to(Question("ask", input=Doc, output=type[int] | Live)).finish(None),
        begin.to(Question("ask", input=Doc, output=bool)).finish(bool),
    ),
    ("state.missing-default", ([begin.finish(Doc)], {"state": Unfilled}), ([begin.finish(Doc)], {"state": Filled})),
    (
        "state.unknown-contribution",
        ([begin.finish(Doc)], {"state": stock(Reducer(lambda left, right: max(left + right, 0)))}),
        ([begin.finish(Doc)], {"state": stock(Reducer(lambda left, right: max(left, right), associative=True))}),
    ),
]
REPORTED_BY_CHECK = {"type.result-kept", "name.kind-suffix", "arbiter.method-name", "model.unusable"}


def found_in(flow):
    paths, options = flow if isinstance(flow, tuple) else ([flow], {})
    return problems(*paths, **options)


@pytest.mark.parametrize(("code", "wrong", "right"), CASES, ids=[case[0] for case in CASES])
def test_a_wrong_flow_is_refused_and_its_near_miss_is_not(code, wrong, right):
    found = found_in(wrong)
    assert {one.code for one in found} == {code}
    assert all(one.file.endswith(("test_diagnostics.py", "flows.py")) and one.fix for one in found)
    assert found_in(right) == []


def test_every_code_has_a_test_and_an_entry_in_the_docs():
    package = Path(quoral.__file__).parent
    files = [*(package / "analysis").glob("*.py"), package / "cli" / "check.py"]
    pattern = r"(?:arbiter|flow|graph|input|loop|model|name|router|scorer|state|switch|type|undo|vote)\.[a-z-]+"
    raised = {code for file in files for code in re.findall(f'"({pattern})"', file.read_text())}
    page = (Path(__file__).parents[2] / "docs" / "diagnostics.md").read_text()
    assert raised == set(re.findall(rf"^\| `({pattern})`", page, re.MULTILINE))
    assert raised == {case[0] for case in CASES} | REPORTED_BY_CHECK


def test_all_problems_come_together_each_with_its_line_path_and_fix():
    first_line = quoral.flow.steps.caller_location().line
    found = problems(
        start(Doc)
        .parallel(a, risk)
        .accepted_by(methods_for(a))
        .join_quorum(min=1)
        .to(step("review", Score, gives=Note))
    )  # fmt: skip
    assert [(one.code, one.line - first_line, one.path) for one in found] == [
        ("arbiter.unhandled-agent", 4, "test/parallel"),
        ("input.missing-on-path", 6, "test/review"),
        ("graph.dead-end", 6, "test/review"),
    ]
    assert str(found[1]) == (
        f"{__file__}:{first_line + 6}: [input.missing-on-path] test/review: parameter p0 requires Score (from a), "
        "but the quorum may go on without it. Fix: write Score | None, or produce it on every path"
    )


def test_a_problem_in_a_shared_continuation_is_reported_once():
    shared = reads(Note)
    assert len(problems(begin.route(ModelRouter("pick", input=Doc), left.to(shared), right.to(shared)))) == 1


def test_conventions_do_not_stop_a_workflow_and_are_kept_for_the_style_check():
    class RangeArbiter(Arbiter):
        @on_answer(a)
        def from_a(self, answer: Score) -> bool:
            return True

    def notes(judge):
        return [found.code for found in Workflow("test", judged_by(judge, a)).analysis.style]

    assert notes(methods_for(a)) == ["name.kind-suffix", "arbiter.method-name"]
    assert notes(RangeArbiter) == []


def test_an_action_whose_validators_will_not_change_its_result_is_pointed_out():
    shouted = Annotated[str, BeforeValidator(str.upper)]

    @action
    def first(text: str) -> shouted:
        return text

    @action
    def second(text: shouted) -> shouted:
        return text + "a"

    (found,) = Workflow("w", start(str).to(first).to(second).finish(str)).analysis.style
    assert (found.code, found.message.split()[0]) == ("type.result-kept", "second")
