import pytest

from quoral import (
    START,
    From,
    Workflow,
    action,
    any_of,
    arbiter,
    case_of,
    group,
    optional,
    route,
    router,
    seconds,
    start,
    to,
)
from tests.support.flows import Doc, Score, agent

a, b = agent("a"), agent("b")
begin = start(Doc)
launch = begin.parallel(a, b)
done = begin.finish(Doc)


@arbiter
def anything(answer: Score) -> bool:
    return True


@router
def pick(doc: Doc) -> str:
    return "x"


def plain(doc: Doc) -> Doc:
    return doc


MISTAKES = [
    (lambda: launch.accepted_by(anything).join(), TypeError, r"\.join\(\) cannot come here.*join_quorum"),
    (lambda: launch.join_quorum(2), TypeError, r"by name, as in \.join_quorum\(min=2\)"),
    (lambda: launch.join_quorum(min=1, deadline=30), TypeError, r"deadline takes a duration such as seconds\(30\)"),
    (lambda: launch.join_quorum(min=1, dedline=seconds(1)), TypeError, "no option dedline="),
    (lambda: launch.join_quorum(min=0), ValueError, "min must be at least 1"),
    (lambda: launch.join_quorum(min=None), TypeError, "min takes a whole number"),
    (lambda: launch.join_quorum(min=2, max=1), ValueError, "max must be at least 2"),
    (lambda: launch.join_quorum(min=1, launch="lazy"), ValueError, "'all' or 'as_needed'"),
    (lambda: launch.join_quorum(min=1, launch="all", hedge_after=seconds(1)), ValueError, "holds none back"),
    (lambda: launch.join_vote(deadline=seconds(1), hedge_after=seconds(1)), ValueError, "shorter than the deadline"),
    (lambda: launch.join_quorum(min=1, grace=seconds(1)), ValueError, 'needs losers="finish"'),
    (lambda: launch.join_vote(agree=2, lead=1), ValueError, "one rule, but got agree= and lead="),
    (lambda: launch.join_vote(confidence=95), ValueError, "above 0.5 and below 1"),
    (lambda: launch.join_vote(agree=float("nan")), ValueError, "above zero and finite"),
    (lambda: launch.join_vote(weights={a: 0}), ValueError, "a weight must be above zero"),
    (lambda: launch.join_vote(weights=[1, 2]), TypeError, "weights takes a dict"),
    (lambda: launch.join_vote(key="label"), TypeError, "key takes a function"),
    (lambda: launch.join(failures="ignore"), ValueError, "'fail' or 'skip'"),
    (lambda: launch.to(a), TypeError, "a launch needs a join first"),
    (lambda: Workflow("w", launch), TypeError, "a launch needs a join first"),
    (lambda: begin.parallel(launch), TypeError, "a launch needs a join first"),
    (lambda: begin.to(a).join(), TypeError, r"joins follow \.parallel"),
    (lambda: done.to(a), TypeError, r"nothing follows \.finish"),
    (lambda: launch.join_quorum_groups(group(a).to(b)).to(a), TypeError, r"only \.on_join_error"),
    (lambda: launch.join_quorum_groups(to(a)), TypeError, r"begins with group\(\.\.\.\)"),
    (lambda: group(a).to(b).priority(1), TypeError, r"\.priority\(n\) follows group"),
    (lambda: group(a).priority(1).priority(2), TypeError, "comes once"),
    (lambda: group(), ValueError, "at least one branch"),
    (lambda: group(optional(a)), TypeError, "a group needs every one of its members"),
    (lambda: begin.parallel(), ValueError, "at least one branch"),
    (lambda: begin.parallel([a, b]), TypeError, r"unpack it with \*"),
    (lambda: begin.parallel(a, max_concurrency=0), ValueError, "max_concurrency must be at least 1"),
    (lambda: begin.for_each(a, batch_size=1.5), TypeError, "batch_size takes a whole number"),
    (lambda: begin.for_each(a.times(2)), TypeError, r"go in \.parallel"),
    (lambda: begin.to(plain), TypeError, "mark a function with @action"),
    (lambda: begin.to(anything), TypeError, r"an arbiter goes in \.accepted_by"),
    (lambda: begin.to(pick), TypeError, r"a router goes in \.route"),
    (lambda: begin.to(START), TypeError, "takes a step or a sub-path"),
    (lambda: begin.to(done), TypeError, r"begins with to\(\.\.\.\)"),
    (lambda: begin.to(a, placement="any_instance"), TypeError, "where a child workflow runs"),
    (lambda: begin.parallel(a, placement="anywhere"), ValueError, "'same_instance' or 'any_instance'"),
    (lambda: begin.switch(route("x")), TypeError, r"begins with case_of\(T\)"),
    (lambda: begin.route(action(plain), route("x")), TypeError, "takes a @router function or a ModelRouter"),
    (lambda: begin.loop(a, max_iterations=None), TypeError, "every loop is bounded"),
    (lambda: begin.loop(a, until=True, max_iterations=1), TypeError, "until takes a function"),
    (lambda: begin.to(a).on_error(ValueError("x"), b), TypeError, "takes an exception class"),
    (lambda: begin.finish("done"), TypeError, "finish takes a type"),
    (lambda: start(Doc()), TypeError, "start takes a type"),
    (lambda: case_of(a), TypeError, "case_of takes a type"),
    (lambda: route("a/b"), ValueError, "without '/'"),
    (lambda: any_of(), ValueError, "at least one arbiter"),
    (lambda: From("a"), TypeError, "From takes a step or START"),
    (lambda: action("name"), TypeError, r"write @action\(name="),
    (lambda: Workflow("w"), TypeError, r"begins with start\(T\)"),
    (lambda: Workflow("w", to(a)), TypeError, r"begins with start\(T\)"),
    (lambda: Workflow(done), TypeError, "takes a name as its first argument"),
    (lambda: Workflow("w", done, version=2), TypeError, "version takes a string"),
    (lambda: Workflow("w", done, state=Doc()), TypeError, "state takes a class"),
    (lambda: Workflow("w", done, budget=1.0), TypeError, "budget takes a Budget"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=[row[2][:40] for row in MISTAKES])
def test_a_mistake_is_refused_at_once_in_plain_words(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_extending_a_path_leaves_it_unchanged():
    shared = begin.to(a)
    longer = Workflow("longer", shared.to(b).finish(Score))
    shorter = Workflow("shorter", shared.finish(Score))
    assert [node.key for node in longer.plan.starts[0].nodes] == ["a", "b", "finish"]
    assert [node.key for node in shorter.plan.starts[0].nodes] == ["a", "finish"]


def test_marked_functions_stay_callable():
    assert (action(plain)(Doc()), anything(Score()), pick(Doc())) == (Doc(), True, "x")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (launch.join_quorum(min=1, deadline=seconds(8)), ("all", None)),
        (launch.join_quorum(min=1, launch="as_needed", deadline=seconds(8)), ("as_needed", 4)),
        (launch.join_quorum(min=1, hedge_after=seconds(1)), ("as_needed", 1)),
        (launch.join_vote(), ("as_needed", None)),
        (launch.join_vote(deadline=seconds(8), hedge_after=seconds(1)), ("as_needed", 1)),
        (launch.join_vote(launch="all", deadline=seconds(8)), ("all", None)),
    ],
)
def test_an_as_needed_launch_hedges_at_half_its_deadline(path, expected):
    join = Workflow("w", path.finish(None)).plan.starts[0].nodes[0].join
    assert (join.launch, join.hedge_after) == expected
