"""Reads a launch and its join."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass, Keys, Offering
from quoral.analysis.annotations import MISSING, element_of, need_of
from quoral.analysis.arbiters import read_arbiters
from quoral.analysis.binding import bind, give, what_came_last
from quoral.analysis.branches import AnalysedBranch, Directory, name_of
from quoral.analysis.intake import Counting, take_in
from quoral.analysis.joins import MAX_COPIES, check_join, counting_of, group_members, join_text, with_weights
from quoral.analysis.layout import lay_out
from quoral.analysis.scope import Origin, Place, Scope
from quoral.analysis.walk import walk
from quoral.analysis.yields import Yield
from quoral.core.encoding.codec import codec_for
from quoral.core.joins import GroupRule, JoinGroups, JoinVote
from quoral.flow import segments as s


def read_launch(
    survey: AnalysisPass,
    joined: s.Joined,
    key: str,
    scope: Scope,
    failed: Scope | None,
    place: Place,
    offering: Offering | None,
) -> tuple[plan.LaunchNode, bool]:
    """Leaves `scope` as it is after the join, and `failed` as the side paths find it."""
    fanout, entry = joined.fanout, scope.fork()
    launched_at = place.at(fanout.location)
    items = _read_items(survey, fanout, entry, launched_at) if fanout.is_per_item else None
    branches, listed = _read_branches(survey, fanout, entry, launched_at, offering)
    if fanout.placement and not any(map(_is_child, (node for one in branches for node in walk(one.nodes)))):
        message = "placement= says where child workflows run, and this launch has none"
        survey.report(launched_at, "flow.unused-placement", message, "remove it, or make the branch a Workflow")
    directory = Directory(survey, branches)
    if all(branch.answer for branch in branches):
        survey.launches.append({branch.name: branch.annotation for branch in branches})
    read_arbiters(survey, joined.accepted_by, branches, directory, place)
    join = with_weights(survey, joined, directory, place)
    check_join(survey, join, branches, place)
    given = Yield(branches, [branch for branch, _ in listed], is_vote=isinstance(join, JoinVote))
    planned = _plan_branches(survey, listed, needs_answers=isinstance(join, JoinVote))
    node = plan.LaunchNode(
        key=key,
        branches=planned,
        layout=lay_out(planned if sum(branch.count for branch in planned) <= MAX_COPIES else ()),
        join=join,
        rule=join_text(join),
        intake=None,
        items=items,
        max_concurrency=fanout.max_concurrency,
    )
    if failed:
        partial = Counting(name="the failed join", least=dict.fromkeys(branches, 0))
        node = replace(node, partial=take_in(survey, given, partial, failed, place))
    if isinstance(join, JoinGroups):
        return _read_groups(survey, joined, node, given, directory, scope, place)
    return replace(node, intake=take_in(survey, given, counting_of(join, branches), scope, place)), True


def _is_child(node: plan.Node) -> bool:
    return isinstance(node, plan.StepNode) and node.kind == "workflow"


def _read_items(survey: AnalysisPass, fanout: s.Fanout, scope: Scope, place: Place) -> plan.Items:
    sources = dict(_list_given_by(origin) for origin in scope.last)
    if len(sources) != 1 or MISSING in sources:
        message = f"for_each needs one list just before it, but {what_came_last(scope)}"
        survey.report_binding(place, "flow.not-a-list", message, "put a step that returns list[T] before it")
        survey.is_blind = True
        source, element = 0, None
    else:
        (annotation,) = sources.values()
        source = bind(survey, scope, place, need_of("for_each", annotation)).slot
        element = list[element_of(annotation)] if fanout.batch_size else element_of(annotation)  # type: ignore[misc]
    codec = survey.codec(place, "an item", element) or codec_for(None)
    steps = {
        step for origin in scope.last for one in sources.keys() & origin.offers for step in origin.offers[one].steps
    }
    # `From` names an item by the step that gave its list. A batch would hide that list, so it has no producer.
    producer = steps.pop() if len(steps) == 1 and not fanout.batch_size else None
    _, output = give(survey, scope, place, codec, f"an item of {scope.last[0].name}", producer)
    return plan.Items(source=source, output=output, max_items=fanout.max_items, batch_size=fanout.batch_size)


def _list_given_by(origin: Origin) -> tuple[Any, Any]:
    """The variant and annotation of its answer if that is a list, or else of the only list among its values."""
    for candidates in (
        origin.answer,
        [v for v, offer in origin.offers.items() if offer.passes_out or offer.is_gathered],
    ):
        lists = [one for one in candidates if element_of(one) is not MISSING and origin.covers(frozenset({one}))]
        if len(lists) == 1:
            return lists[0], origin.offers[lists[0]].annotation
    return MISSING, MISSING


def _read_branches(
    survey: AnalysisPass, fanout: s.Fanout, entry: Scope, place: Place, offering: Offering | None
) -> tuple[list[AnalysedBranch], list[tuple[AnalysedBranch, int]]]:
    """The distinct branches, and the launch as listed, with each run of copies counted."""
    branches: dict[tuple[int, bool], AnalysedBranch] = {}
    listed: list[tuple[AnalysedBranch, int]] = []
    names = Keys()
    for member in fanout.members:
        target = survey.identify(member.target)
        identity = id(target), member.when is None
        if identity not in branches:
            branches[identity] = AnalysedBranch(target, names.unique(name_of(survey, target)))
            inside = Place(place.path, place.location, place.launches + 1, fanout.placement or place.placement)
            _read_branch(survey, branches[identity], member.when, entry, inside, offering)
        branch, count = branches[identity], member.copies or 1
        branch.copies = (branch.copies or 0) + count
        branch.is_repeated |= member.copies is not None or branch.copies > 1
        listed.append((branch, count + listed.pop()[1] if listed and listed[-1][0] is branch else count))
    if fanout.is_per_item:
        only = listed[0][0]
        only.is_per_item = only.is_repeated = True
        only.copies = fanout.max_items and -(-fanout.max_items // (fanout.batch_size or 1))
    return list(branches.values()), listed


def _read_branch(
    survey: AnalysisPass,
    branch: AnalysedBranch,
    when: str | None,
    entry: Scope,
    place: Place,
    offering: Offering | None,
) -> None:
    scope = entry.fork()
    branch.is_optional = when is not None
    if when is not None and offering is None:
        message = f"{branch.name} is optional, but no router decides whether it runs"
        survey.report(place, "flow.optional-without-router", message, "make this launch the first thing in a route")
    elif when is not None and offering is not None:
        choice = offering.choice, branch.name
        offering.optional.append(plan.OptionalBranch(branch.name, when, choice in survey.known.recursing))
        if offering.choice:
            scope.choices = frozenset({choice})
    branch.read(survey, scope, place)


def _plan_branches(
    survey: AnalysisPass, listed: list[tuple[AnalysedBranch, int]], *, needs_answers: bool
) -> tuple[plan.PlannedBranch, ...]:
    copies: Counter[AnalysedBranch] = Counter()
    planned = []
    for branch, count in listed:
        has_answer = branch.answer and (needs_answers or branch.checks)
        planned.append(
            plan.PlannedBranch(
                name=branch.name,
                nodes=branch.nodes,
                count=count,
                first_copy=copies[branch] + 1,
                is_optional=branch.is_optional,
                answer=survey.slots.number(branch.answer_slot) if has_answer else None,
                checks=branch.checks,
            )
        )
        copies[branch] += count
    return tuple(planned)


def _read_groups(
    survey: AnalysisPass,
    joined: s.Joined,
    node: plan.LaunchNode,
    given: Yield,
    directory: Directory,
    scope: Scope,
    place: Place,
) -> tuple[plan.LaunchNode, bool]:
    rules, paths, ends = [], [], []
    for number, chain in enumerate(joined.groups, 1):
        head = chain.head
        assert isinstance(head, s.GroupHead)
        key, won = f"group-{number}", scope.fork()
        here = place.at(head.location, key)
        members = group_members(survey, head, directory, here)
        name = f"group({', '.join(branch.name for branch in members)})"
        intake = take_in(survey, given, Counting(name=name, least=members), won, here)
        read = survey.read_path(chain, won, here)
        if not read.nodes:
            survey.report(here, "graph.dead-end", f"{name} has no path of its own", "add .to(...) or .finish(...)")
        rules.append(GroupRule(tuple(branch.name for branch in members.elements()), head.priority))
        paths.append(plan.GroupPath(key, intake, read.nodes))
        ends += [won] * (read.goes_on and bool(read.nodes))
    join = replace(node.join, groups=tuple(rules))
    return replace(node, join=join, rule=join_text(join), groups=tuple(paths)), scope.merge(ends)
