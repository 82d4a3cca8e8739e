"""The test of fit: whether all that an execution has recorded or begun means the same under another flow.

The new plan is walked beside the stored shape, along the paths that the journal mentions. In each sequence, the nodes
up to the last one that was begun must be the same ones, in the same order. A sequence that the execution has *passed*,
such as an earlier round of a loop or a branch that has answered, must be the same to its end: a step added there would
be skipped, or run after what follows it. All else has not been reached, and is free to change, except
that a step which may still come is dropped only by code that names it (see `omissions`).

It does no I/O, and looks at one journal. Each child is tested on its own, against the plan in `Fit.children`.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count, takewhile, zip_longest
from typing import Any

from msgspec import Struct, json

from quoral.analysis import plan as p
from quoral.analysis.changes import describe_change
from quoral.analysis.layout import lay_out
from quoral.analysis.shape import CHILD, Places, child_place, errors_handled, facts_of, start_place
from quoral.analysis.walk import sequences_in
from quoral.core.encoding.stored import plain_value
from quoral.core.errors import FlowChangedError
from quoral.core.joins import JoinVote
from quoral.core.paths import ROOT, StepPath, arbiter_below, below, beside, prefixes, revision_beside, split
from quoral.core.statuses import BranchStatus, ExecutionStatus
from quoral.engine.fit.omissions import check_omissions
from quoral.engine.fit.records import FlowMismatchError, Records
from quoral.engine.fit.undos import check_undos
from quoral.journal import events as ev
from quoral.journal.effects import beginnings
from quoral.journal.replay import LaunchRecord, ReplayState

_CHECKED_APART = ("branches", "arbiters", "revisions")


class Fit(Struct, frozen=True):
    problem: str | None = None
    """Set if the plan does not fit."""
    migration: ev.Migration | None = None
    """What to journal, in an `ExecutionContinued`, before the plan runs on these events, unless it is their own."""
    children: dict[str, p.Plan] = {}
    """By id, the children that may still run, and the plan that each must fit."""


def flow_of(events: Sequence[ev.Event]) -> str:
    """The digest of the flow that an execution runs under, as in `ReplayState.flow`."""
    for event in reversed(events) if ev.ExecutionContinued in map(type, events) else ():
        if type(event) is ev.ExecutionContinued and event.migration is not None:
            return event.migration.flow
    assert isinstance(events[0], ev.ExecutionStarted)
    return events[0].flow


def flow_changed_error(workflow: str, execution_id: str, problem: str) -> FlowChangedError:
    return FlowChangedError(
        f"{workflow} has changed since execution {execution_id!r} began: {problem}. "
        "Finish it with the earlier code, which can be listed beside the new, or fork or cancel it"
    )


def check_fit(plan: p.Plan, shape: bytes | None, events: Sequence[ev.Event], *, may_drop: bool = False) -> Fit:
    """Test `plan` on a journal, or on a part of one that has its start. `shape` is that of `flow_of(events)`.

    `may_drop` is for a fork, whose caller has chosen the flow that follows the kept part.
    """
    if flow_of(events) == plan.digest:
        return Fit()
    if shape is None:
        return Fit("the flow that it ran under could not be read")
    replay = ReplayState(events)
    try:
        check_undos(plan, shape, replay.effects.open.values())
        if replay.effects.ending is not None and not replay.has_ended:
            _require_same("workflow", "version", _read_shape(shape).places["workflow"]["version"], plan.version)
            return Fit()  # Only its undos are left, and they need no walk of the flow.
        walk = _Walk(plan, _read_shape(shape), events, replay)
        migration = walk.run()
        if not may_drop:
            check_omissions(plan, shape, frozenset(walk.ahead))
        return Fit(migration=migration, children=walk.children)
    except FlowMismatchError as mismatch:
        return Fit(str(mismatch))


def read_input(plan: p.Plan, shape: bytes, started: ev.ExecutionStarted) -> Any:
    """The input as `plan` types it, in a form that needs no validating. Raises `FlowMismatchError`."""
    records, data = Records(ReplayState([started])), bytes(started.input)
    codec = plan.starts[records.find_start(plan, _read_shape(shape).places)].output.codec
    return codec.validated(codec.decode(data, records.variants.get(ROOT, (started.variant,))[0]))


class _Shape(Struct, frozen=True):
    places: Places
    sequences: dict[StepPath, list[str]]
    """The keys of the nodes in each, in order."""


@lru_cache(maxsize=64)
def _read_shape(shape: bytes) -> _Shape:
    places, sequences = json.decode(shape), dict[StepPath, list[str]]()
    for place in places:
        above, key = split(place)
        sequences.setdefault(above, []).append(key)
    return _Shape(places, sequences)


class _At(Struct, frozen=True):
    """A node or a sequence, in the journal and in the stored shape."""

    path: StepPath
    place: StepPath
    is_passed: bool = False
    is_handled: bool = False
    """Whether a side path around it has taken an error, which a new side path inside would take first."""

    def inside(self, path: StepPath, key: str, *, is_passed: bool) -> "_At":
        return _At(path, below(self.place, key), is_passed, self.is_handled)


class _Walk:
    def __init__(self, plan: p.Plan, shape: _Shape, events: Sequence[ev.Event], replay: ReplayState) -> None:
        self.children: dict[str, p.Plan] = {}
        self.ahead: set[StepPath] = set()
        """The places of the stored shape that the execution may still reach, each with all that is inside it."""
        self._plan = plan
        self._places, self._sequences = shape.places, shape.sequences
        self._replay = replay
        self._records = Records(self._replay)
        paths = beginnings(events)
        self._begun = {prefix for path in paths for prefix in prefixes(path)}
        self._child_steps: dict[StepPath, p.StepNode] = {}

    def run(self) -> ev.Migration:
        plan, records, own = self._plan, self._records, self._places["workflow"]
        _require_same("workflow", "version", own["version"], plan.version)
        start = records.find_start(plan, self._places)
        self._sequence(plan.starts[start].nodes, _At(ROOT, start_place(self._replay.start)))
        records.check_state(plan.state, own["state"])
        self._check_children()
        return ev.Migration(plan.digest, start, variants=records.variants, values=records.values, keys=records.keys)

    def _sequence(self, nodes: Sequence[p.Node], at: _At) -> None:
        keys = self._sequences.get(at.place, [])
        last = max((index for index, key in enumerate(keys) if self._is_begun(at, key)), default=-1)
        fixed = max(len(keys), len(nodes)) if at.is_passed else last + 1
        now = [node.key for node in nodes]
        for index, (old, new) in enumerate(zip_longest(keys[:fixed], now[:fixed])):
            if old != new:
                raise FlowMismatchError(_describe_order(at.place, keys, now, index))
        self.ahead.update(below(at.place, key) for key in keys[fixed:])
        for index, node in enumerate(nodes[:fixed]):
            following = self._places[below(at.place, keys[index + 1])] if index + 1 < len(keys) else {}
            here = at.inside(below(at.path, node.key), node.key, is_passed=at.is_passed or index < last)
            self._node(node, here, following.get("cases", ()))

    def _is_begun(self, at: _At, key: str) -> bool:
        return below(at.path, key) in self._begun

    def _node(self, node: p.Node, at: _At, next_cases: Sequence[str]) -> None:
        facts, is_handled = self._places[at.place], at.path in self._replay.handled
        _require_same(at.place, "kind", _kind_of(facts), _kind_of(facts_of(self._plan, node)))
        before, now = facts.get("errors handled", []), errors_handled(node)
        if at.is_handled and (is_handled or not at.is_passed):
            _require_same(at.place, "errors handled", before, now)
        elif is_handled:
            _require_same(at.place, "errors handled", before, now[: len(before)])
        if not (at.is_passed or is_handled):
            self._look_ahead(at, facts)
        own = _At(at.path, at.place, is_handled=True) if is_handled else at
        if type(node) is p.StepNode:
            self._step(node, own, next_cases)
        elif type(node) is p.SwitchNode:
            self._switch(node, own)
        elif type(node) is p.RouteNode:
            self._route(node, own)
        elif type(node) is p.LoopNode:
            self._loop(node, own)
        elif type(node) is p.LaunchNode:
            self._launch(node, own, at)
        if is_handled:
            handlers = node.handlers[: len(before)]
            taken = [each for each in handlers if beside(at.path, each.key) in self._begun]
            for each in taken or [each for each in handlers if self._may_leave_no_record(below(at.place, each.key))]:
                self._sequence(each.nodes, at.inside(beside(at.path, each.key), each.key, is_passed=at.is_passed))
            for key in self._side_keys(at) - {each.key for each in handlers}:
                raise FlowMismatchError(_describe_removal(at.place, key))

    def _look_ahead(self, at: _At, facts: dict[str, Any]) -> None:
        """All of a node that is under way may still come, but for the cases and routes that were not taken."""
        choices = facts.get("cases") or facts.get("routes") or ()
        if any(self._is_begun(at, key) for key in choices):
            inner = (place for place in self._sequences if split(place)[0] == at.place)
            self.ahead.update(place for place in inner if split(place)[1] not in choices)
        else:
            self.ahead.add(at.place)

    def _side_keys(self, at: _At) -> set[str]:
        """The side paths of a node that were begun."""
        keys = {split(place)[1] for place in self._sequences if split(place)[0] == at.place}
        return {key for key in keys if beside(at.path, key) in self._begun}

    def _may_leave_no_record(self, place: StepPath) -> bool:
        """Whether an execution can go through a sequence of the stored shape without beginning a step."""
        for key in self._sequences.get(place, []):
            facts = self._places[below(place, key)]
            inner = facts.get("cases", ["body"] * ("max_iterations" in facts))
            if not any(self._may_leave_no_record(below(below(place, key), each)) for each in inner):
                return False
        return True

    def _step(self, node: p.StepNode, at: _At, next_cases: Sequence[str]) -> None:
        facts = self._places[at.place]
        if node.kind == "question":
            _require_same(at.place, "inputs", len(facts.get("inputs", ())), sum(bool(one.codec) for one in node.params))
        for number in count():
            if (path := revision_beside(at.path, number)) not in self._begun:
                break
            self._records.check_step(node, path, facts, next_cases)
        if node.kind == "workflow":
            self._child_steps[at.path] = node

    def _switch(self, node: p.SwitchNode, at: _At) -> None:
        before, cases = self._places[at.place]["cases"], dict(sequences_in(node))
        taken = [key for key in before if self._is_begun(at, key)]
        for key in taken or [key for key in before if self._may_leave_no_record(below(at.place, key))]:
            if key not in cases:
                raise FlowMismatchError(_describe_removal(at.place, key, sorted(cases.keys() - before)))
            self._sequence(cases[key], at.inside(below(at.path, key), key, is_passed=at.is_passed))

    def _route(self, node: p.RouteNode, at: _At) -> None:
        if type(chosen := self._replay.steps.get(at.path)) is ev.StepFinished:
            name, *optional = plain_value(chosen.output)
            route = next((route for route in node.routes if route.name == name), None)
            if route is None:
                added = [each.name for each in node.routes if each.name not in self._places[at.place]["routes"]]
                raise FlowMismatchError(_describe_removal(at.place, name, added))
            for gone in {*optional} - {branch.name for branch in route.optional}:
                raise FlowMismatchError(f"the optional branch {gone} of {below(at.place, name)} was removed")
            self._sequence(route.nodes, at.inside(below(at.path, name), name, is_passed=at.is_passed))

    def _loop(self, node: p.LoopNode, at: _At) -> None:
        rounds, before = 0, self._places[at.place]["max_iterations"]
        while below(at.path, rounds + 1) in self._begun:
            rounds += 1
        until = node.until and self._replay.steps.get(below(below(at.path, rounds), node.until.key))
        is_satisfied = type(until) is ev.StepFinished and plain_value(until.output) is True
        if node.max_iterations < rounds or (at.is_passed and not is_satisfied):
            _require_same(at.place, "max_iterations", before, node.max_iterations)
        body = dict(sequences_in(node))["body"]
        for number in range(1, max(rounds, 1) + 1):
            self._sequence(body, at.inside(below(at.path, number), "body", is_passed=at.is_passed or number < rounds))

    def _launch(self, node: p.LaunchNode, at: _At, outer: _At) -> None:
        """`outer` is for the groups' paths, which the launch's own side paths do not cover."""
        if (launch := self._replay.launches.get(at.path)) is None:
            return
        before, now = self._places[at.place], facts_of(self._plan, node)
        for fact in (before.keys() | now.keys()) - {"after", "errors handled", *_CHECKED_APART}:
            _require_same(at.place, fact, before.get(fact), now.get(fact))
        if [*map(_listing_of, before["branches"])] != [*map(_listing_of, now["branches"])]:
            _require_same(at.place, "branches", before["branches"], now["branches"])
        inner, chosen = dict(sequences_in(node)), {name for name, _ in launch.started.branches}
        kinds = lay_out(node.branches, chosen).kinds if node.items is None else None
        ended = {event.index: event for event in launch.history if type(event) is ev.BranchEnded}
        for index in range(sum(copies for _, copies in launch.started.branches)):
            path, kind, end = below(at.path, index), 0 if kinds is None else kinds[index], ended.get(index)
            if path not in self._begun:
                continue
            is_judged = arbiter_below(path, 0) in self._begun or (
                end is not None and end.status is BranchStatus.FINISHED
            )
            for fact in _CHECKED_APART[1:] if is_judged else ():
                _require_same(at.place, fact, before.get(fact), now.get(fact))
            name, retyped = before["branches"][kind].rpartition(" x")[0], self._records.retyped
            self._sequence(inner[node.branches[kind].name], at.inside(path, name, is_passed=is_judged))
            if end is not None and end.key != ev.NOTHING and self._records.retyped > retyped:
                self._recount(node, launch, node.branches[kind], index)
        if launch.decided is not None and launch.decided.group is not None:
            group = node.groups[launch.decided.group]
            self._sequence(group.nodes, outer.inside(beside(at.path, group.key), group.key, is_passed=outer.is_passed))

    def _recount(self, node: p.LaunchNode, launch: LaunchRecord, branch: p.PlannedBranch, index: int) -> None:
        if not isinstance(node.join, JoinVote) or (launch.decided is not None and launch.decided.is_reached):
            return
        path, last = launch.started.path, branch.nodes[-1]
        answered_at = below(below(path, index), last.key)
        if type(last) is p.StepNode and answered_at not in self._replay.handled:
            given = takewhile(self._begun.__contains__, (revision_beside(answered_at, number) for number in count()))
            *_, answered_at = given
            self._records.recount(node.join, path, index, last, answered_at)
        elif node.join.key is None:
            raise FlowMismatchError(f"{path} has counted a vote of {branch.name}, in which a type has changed")

    def _check_children(self) -> None:
        plan, replay = self._plan, self._replay
        by_name = {plan.name: plan} | {child.name: child for child in plan.children.values()}
        over = replay.handled | {
            path for path, each in replay.launches.items() if each.decided and each.decided.is_reached
        }
        for path, child in replay.children.items():
            name, node = child.started.workflow, self._child_steps.get(path)
            own = by_name.get(name) if node is None else plan.children.get(node.step, plan)
            is_over = (child.is_cancelled or child.has_ended) and not over.isdisjoint(prefixes(path))
            is_finished = child.report is not None and child.report.status is ExecutionStatus.FINISHED
            is_read = any(type(replay.steps.get(each)) is ev.StepFinished for each in prefixes(path))
            if own is None and (is_read or is_over):
                continue
            if own is None or own.name != name:
                raise FlowMismatchError(f"{path} has started {name}, which is no longer its child")
            if (place := child_place(name)) in self._places and own is not plan:
                _require_same(place, "version", self._places[place]["version"], own.version)
            if is_finished and child.report is not None and not is_read:
                self._records.check_report(own, path, child.report, self._finish_type(name, child.report))
            elif not (is_finished or is_over):
                self.children[child.started.child_id] = own

    def _finish_type(self, child: str, stop: ev.ExecutionStopped) -> str | None:
        def is_own(place: str) -> bool:
            if child == self._plan.name:
                return not place.startswith(CHILD)
            return child_place(child) in prefixes(StepPath(place))

        finishes = (facts for place, facts in self._places.items() if "name" in facts and is_own(place))
        return next((facts["output"] for facts in finishes if facts["name"] == stop.finish), None)


def _kind_of(facts: dict[str, Any]) -> str:
    compounds = {"cases": "switch", "routes": "router", "max_iterations": "loop", "join": "launch"}
    kind: str = facts.get("kind") or next((compounds[fact] for fact in compounds if fact in facts), "finish")
    return kind


def _listing_of(branch: str) -> str:
    """A sub-path goes by its last step, which may change. Only a router's record holds a branch's name."""
    return branch if branch.endswith("(optional)") else branch.rpartition(" x")[2]


def _require_same(place: str, fact: str, before: Any, now: Any) -> None:
    if (before or None) != (now or None):
        raise FlowMismatchError(describe_change(place, fact, before, now))


def _describe_removal(place: StepPath, key: str, added: Sequence[str] = ()) -> str:
    """A key that was renamed looks like one removed and another added, so both are named."""
    return ", and ".join([f"{below(place, key)} was removed", *(f"{below(place, new)} was added" for new in added)])


def _describe_order(place: StepPath, before: list[str], now: list[str], index: int) -> str:
    if index < len(before) and before[index] not in now:
        return _describe_removal(place, before[index], [key for key in now[index : index + 1] if key not in before])
    if now[index] in before:
        return f"{below(place, now[index])} moved before {before[index]}"
    where = f"before {before[index]}" if index < len(before) else "to a path that has already been run"
    return f"{below(place, now[index])} was added {where}"
