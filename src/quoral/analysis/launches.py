"""Reads a launch and its join.

Each distinct branch is read once, in a fork of the scope, however many copies it has. Arbiters and the join are checked
against the branches. Then `intake` puts the answers into the scope: after the join, in each group and on failure.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from quoral.analysis import joins, plan
from quoral.analysis.analysis_pass import AnalysisPass, Keys, RouteOptions
from quoral.analysis.annotations import MISSING, element_of, need_of
from quoral.analysis.arbiters import ArbiterReader, check_can_revise
from quoral.analysis.binding import bind, give, what_came_last
from quoral.analysis.branches import AnalysedBranch, BranchIndex, name_of
from quoral.analysis.intake import BranchOutputs, CountedAnswers, take_in
from quoral.analysis.layout import lay_out
from quoral.analysis.scope import Origin, Place, Scope
from quoral.analysis.scorers import read_scorer
from quoral.analysis.walk import walk
from quoral.core.encoding.codec import codec_for
from quoral.core.joins import GroupRule
from quoral.flow import segments as s


def read_launch(
    pass_: AnalysisPass,
    joined: s.Joined,
    key: str,
    scope: Scope,
    failed: Scope | None,
    place: Place,
    route: RouteOptions | None,
) -> plan.Node:
    """Leaves `scope` as it is after the join, and `failed` as the side paths find it."""
    fanout, entry = joined.fanout, scope.fork()
    launched_at = place.at(fanout.location)
    items = _read_items(pass_, fanout, entry, launched_at) if fanout.is_per_item else None
    branches, listed = _read_branches(pass_, fanout, entry, launched_at, route)
    index = BranchIndex(pass_, branches)
    if all(branch.answer for branch in branches):
        pass_.launches.append({branch.name: branch.annotation for branch in branches})
    _read_judging(pass_, joined, branches, index, place)
    join = joins.with_weights(pass_, joined, index, place)
    joins.check_join(pass_, join, branches, place)
    counting = joins.counting_of(join, branches)
    given = BranchOutputs(branches, [branch for branch, _ in listed], join.kind)
    revisions = tuple(link.revisions for link in joined.accepted_by)
    planned = tuple(_plan_branches(pass_, listed, revisions, needs_answers=counting.has_outcome))
    on_failure = CountedAnswers(name="the failed join", least=dict.fromkeys(branches, 0))
    partial = take_in(pass_, given, on_failure, failed, place) if failed else None
    groups = _read_groups(pass_, joined.groups, given, index, scope, place) if joined.groups else []
    if groups:
        join = replace(join, groups=tuple(rule for rule, _ in groups))
    return plan.LaunchNode(
        key=key,
        branches=planned,
        layout=lay_out(planned if sum(branch.count for branch in planned) <= joins.MAX_COPIES else ()),
        join=join,
        rule=joins.join_text(join),
        intake=None if groups else take_in(pass_, given, counting, scope, place),
        partial=partial,
        groups=tuple(path for _, path in groups),
        items=items,
        max_concurrency=fanout.max_concurrency,
    )


def _read_judging(
    pass_: AnalysisPass, joined: s.Joined, branches: list[AnalysedBranch], index: BranchIndex, place: Place
) -> None:
    """Give each branch its arbiters and its scorer."""
    for link in joined.accepted_by:
        ArbiterReader(pass_, branches, index, place.at(link.location)).add_checks(link.arbiters)
    revising = next((link for link in joined.accepted_by if link.revisions), None)
    for branch in branches:
        if revising is not None:
            check_can_revise(pass_, branch, place.at(revising.location))
        if joined.scorer is not None and joins.require_answer(pass_, branch, "a scorer", place):
            branch.scorer = read_scorer(pass_, joined.scorer, branch, place)


def _read_items(pass_: AnalysisPass, fanout: s.Fanout, scope: Scope, place: Place) -> plan.Items:
    sources = dict(_list_given_by(origin) for origin in scope.last)
    if len(sources) != 1 or MISSING in sources:
        message = f"for_each needs one list just before it, but {what_came_last(scope)}"
        pass_.report_binding(place, "flow.not-a-list", message, "put a step that returns list[T] before it")
        pass_.note_unknown_type()
        source, element = 0, None
    else:
        (annotation,) = sources.values()
        source = bind(pass_, scope, place, need_of("for_each", annotation)).slot
        element = list[element_of(annotation)] if fanout.batch_size else element_of(annotation)  # type: ignore[misc]
    codec = pass_.codec(place, "an item", element) or codec_for(None)
    steps = {
        step for origin in scope.last for one in sources.keys() & origin.offers for step in origin.offers[one].steps
    }
    # `From` names an item by the step that gave its list. A batch would hide that list, so it has no producer.
    producer = steps.pop() if len(steps) == 1 and not fanout.batch_size else None
    _, output = give(pass_, scope, place, codec, f"an item of {scope.last[0].name}", producer)
    return plan.Items(source=source, output=output, max_items=fanout.max_items, batch_size=fanout.batch_size)


def _list_given_by(origin: Origin) -> tuple[Any, Any]:
    """The variant and annotation of its answer if that is a list, or else of the only list among its values."""
    values = [variant for variant, offer in origin.offers.items() if offer.passes_out or offer.is_gathered]
    for candidates in (origin.answer, values):
        lists = [one for one in candidates if element_of(one) is not MISSING and origin.covers(frozenset({one}))]
        if len(lists) == 1:
            return lists[0], origin.offers[lists[0]].annotation
    return MISSING, MISSING


def _read_branches(
    pass_: AnalysisPass, fanout: s.Fanout, entry: Scope, place: Place, route: RouteOptions | None
) -> tuple[list[AnalysedBranch], list[tuple[AnalysedBranch, int]]]:
    """The distinct branches, and the launch as listed, with each run of copies counted."""
    branches: dict[tuple[int, bool], AnalysedBranch] = {}
    listed: list[tuple[AnalysedBranch, int]] = []
    names = Keys()
    inside = Place(place.path, place.location, place.launches + 1, fanout.placement or place.placement)
    for member in fanout.members:
        target = pass_.identify(member.target)
        identity = id(target), member.when is None
        if identity not in branches:
            name, scope = names.unique(name_of(pass_, target)), entry.fork()
            if member.when is not None:
                _add_optional(pass_, name, member.when, scope, inside, route)
            branches[identity] = AnalysedBranch(pass_, member, name, scope, inside)
        branch, count = branches[identity], member.copies or 1
        branch.add_copies(member, fanout)
        listed.append((branch, count + listed.pop()[1] if listed and listed[-1][0] is branch else count))
    nodes = (node for branch in branches.values() for node in walk(branch.nodes))
    if fanout.placement and not any(isinstance(node, plan.StepNode) and node.kind == "workflow" for node in nodes):
        message = "placement= says where child workflows run, and this launch has none"
        pass_.report(place, "flow.unused-placement", message, "remove it, or make the branch a Workflow")
    return list(branches.values()), listed


def _add_optional(
    pass_: AnalysisPass, name: str, when: str, scope: Scope, place: Place, route: RouteOptions | None
) -> None:
    if route is None:
        message = f"{name} is optional, but no router decides whether it runs"
        pass_.report(place, "flow.optional-without-router", message, "make this launch the first thing in a route")
        return
    choice = route.choice, name
    route.optional.append(plan.OptionalBranch(name, when, choice in pass_.known.recursing))
    if route.choice:
        scope.choices = frozenset({choice})


def _plan_branches(
    pass_: AnalysisPass, listed: list[tuple[AnalysedBranch, int]], revisions: tuple[int, ...], *, needs_answers: bool
) -> Iterator[plan.PlannedBranch]:
    copies: Counter[AnalysedBranch] = Counter()
    for branch, count in listed:
        has_answer = branch.answer and (needs_answers or branch.checks)
        yield plan.PlannedBranch(
            name=branch.name,
            nodes=branch.nodes,
            count=count,
            first_copy=copies[branch] + 1,
            is_optional=branch.is_optional,
            answer=pass_.slots.number(branch.answer_slot) if has_answer else None,
            checks=branch.checks,
            revisions=revisions if any(revisions) else (),
            scorer=branch.scorer,
        )
        copies[branch] += count


def _read_groups(
    pass_: AnalysisPass,
    chains: tuple[s.Chain, ...],
    given: BranchOutputs,
    index: BranchIndex,
    scope: Scope,
    place: Place,
) -> list[tuple[GroupRule, plan.GroupPath]]:
    groups, ends = [], []
    for number, chain in enumerate(chains, 1):
        head = chain.head
        assert isinstance(head, s.GroupHead)
        key, won = f"group-{number}", scope.fork()
        here = place.at(head.location, key)
        members = joins.group_members(pass_, head, index, here)
        name = f"group({', '.join(branch.name for branch in members)})"
        intake = take_in(pass_, given, CountedAnswers(name=name, least=members), won, here)
        if nodes := pass_.read_path(chain, won, here):
            ends.append(won)
        else:
            pass_.report(here, "graph.dead-end", f"{name} has no path of its own", "add .to(...) or .finish(...)")
        rule = GroupRule(tuple(branch.name for branch in members.elements()), head.priority)
        groups.append((rule, plan.GroupPath(key, intake, nodes)))
    scope.merge(ends)
    return groups
