"""Finds the questions whose answer nothing reads, so that the flow goes on in the same way after a "no".

It is a liveness analysis: walking each path backwards, it keeps the slots that some later node reads before anything
overwrites them.
"""

from collections.abc import Iterable, Sequence
from types import NoneType

from quoral.analysis import plan
from quoral.analysis.joins import functions_in
from quoral.analysis.walk import walk
from quoral.core.errors import Diagnostic
from quoral.core.paths import StepPath, below

_Slots = frozenset[int]


def unread_questions(checked: plan.Plan) -> list[Diagnostic]:
    """A warning for each question of `checked` whose answer changes nothing."""
    liveness, found = _Liveness(), {}
    for start in checked.starts:
        questions = [node for node in walk(start.nodes) if isinstance(node, plan.StepNode) and node.kind == "question"]
        if questions:
            liveness.before(start.nodes, frozenset())
        for node in questions:
            if id(node) not in liveness.read and node.output.codec.variants != (NoneType,):
                found[node.name] = Diagnostic(
                    code="question.unread",
                    message=f"nothing reads the answer of {node.name}, so the flow goes on whatever it is",
                    fix=f"switch on it, or give a later step a parameter of type {node.output.codec.name}",
                    path=below(StepPath(checked.name), node.key),
                    file=node.step.location.file,
                    line=node.step.location.line,
                )
    return list(found.values())


class _Liveness:
    def __init__(self) -> None:
        self.read: set[int] = set()
        """The `id` of each step whose output is read."""

    def before(self, nodes: Sequence[plan.Node], live: _Slots) -> _Slots:
        """The slots that are read from the start of `nodes` on, given those that are read after them."""
        for node in reversed(nodes):
            on_error = _union(self.before(handler.nodes, live) for handler in node.handlers)
            live = self._before_node(node, live, on_error) | on_error
        return live

    def _before_node(self, node: plan.Node, live: _Slots, on_error: _Slots) -> _Slots:
        match node:
            case plan.StepNode():
                written = _union(node.output.writes)
                if written & live:
                    self.read.add(id(node))
                return live - written | _slots_of(node.params)
            case plan.SwitchNode():
                return _union(self.before(case.nodes, live).union(case.slots) for case in node.cases)
            case plan.RouteNode():
                return _union(self.before(route.nodes, live) for route in node.routes) | _slots_of(node.router.params)
            case plan.LoopNode():
                body = (*node.body, node.until) if node.until else node.body
                return self.before(body, live | self.before(body, live))
            case plan.LaunchNode():
                return self._before_launch(node, live, on_error)
        assert isinstance(node, plan.FinishNode)
        return frozenset({node.slot})

    def _before_launch(self, node: plan.LaunchNode, live: _Slots, on_error: _Slots) -> _Slots:
        exits = [(node.intake, live), (node.partial, on_error)]
        exits += [(group.intake, self.before(group.nodes, live)) for group in node.groups]
        is_answer_read = bool(functions_in(node.join)) or (node.intake is not None and node.intake.vote in live)
        needed = _union(after for _, after in exits).union([node.items.source] if node.items else ())
        for position, branch in enumerate(node.branches):
            at_end = _union(_slots_of(check.params) for either in branch.checks for check in either).union(
                give.source
                for intake, after in exits
                for give in (intake.gives[position] if intake else ())
                if not after.isdisjoint((*give.singles, *give.lists, *give.extends))
            )
            needed |= self.before(
                branch.nodes, at_end | {branch.answer} if is_answer_read and branch.answer is not None else at_end
            )
        return needed


def _slots_of(params: Iterable[plan.Param]) -> _Slots:
    return frozenset(param.slot for param in params)


def _union(sets: Iterable[Iterable[int]]) -> _Slots:
    return frozenset().union(*sets)
