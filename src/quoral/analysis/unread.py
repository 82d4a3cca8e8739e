"""Finds the questions whose answer nothing reads, so that the flow goes on in the same way after a "no".

It is a liveness analysis: walking each path backwards, it keeps the slots that some later node reads before anything
overwrites them. A child that only hands a question's answer to its finish counts as a question in its parent.
"""

from collections.abc import Iterable, Sequence
from types import NoneType

from quoral.analysis import plan
from quoral.analysis.walk import all_nodes
from quoral.core.errors import Diagnostic
from quoral.core.paths import StepPath, below
from quoral.flow.steps import Step

_Slots = frozenset[int]


def unread_questions(checked: plan.Plan) -> list[Diagnostic]:
    """A warning for each question of `checked` whose answer changes nothing."""
    found = {
        node.name: Diagnostic(
            code="question.unread",
            message=f"nothing reads the answer of {node.name}, so the flow goes on whatever it is",
            fix=f"switch on it, or give a later step a parameter of type {node.output.codec.name}",
            path=below(StepPath(checked.name), node.key),
            file=node.step.location.file,
            line=node.step.location.line,
        )
        for node in _Liveness(counts_finishes=True).unread(checked, _questions(checked, {}))
    }
    return list(found.values())


def _questions(checked: plan.Plan, forwards: dict[Step, bool]) -> list[plan.StepNode]:
    """The steps that give a person's answer. `forwards` remembers which children do."""
    for step, child in checked.children.items():
        if step not in forwards:
            inner = _questions(child, forwards)
            unread_inside = _Liveness(counts_finishes=False).unread(child, inner)
            forwards[step] = len(unread_inside) > len(_Liveness(counts_finishes=True).unread(child, inner))
    steps = (node for node in all_nodes(checked) if isinstance(node, plan.StepNode))
    asking = (node for node in steps if node.kind == "question" or forwards.get(node.step))
    return [node for node in asking if node.output.codec.variants != (NoneType,)]


class _Liveness:
    def __init__(self, *, counts_finishes: bool) -> None:
        self._counts_finishes = counts_finishes
        self.read: set[int] = set()
        """The `id` of each step whose output is read."""

    def unread(self, checked: plan.Plan, candidates: list[plan.StepNode]) -> list[plan.StepNode]:
        for start in checked.starts if candidates else ():
            self.before(start.nodes, frozenset())
        return [node for node in candidates if id(node) not in self.read]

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
        return frozenset({node.slot} if self._counts_finishes else ())

    def _before_launch(self, node: plan.LaunchNode, live: _Slots, on_error: _Slots) -> _Slots:
        exits = [(node.intake, live), (node.partial, on_error)]
        exits += [(group.intake, self.before(group.nodes, live)) for group in node.groups]
        is_answer_read = node.intake is not None and node.intake.outcome in live
        needed = _union(after for _, after in exits).union([node.items.source] if node.items else ())
        for position, branch in enumerate(node.branches):
            at_end = _union(_slots_of(check.params) for either in branch.checks for check in either).union(
                give.source
                for intake, after in exits
                for give in (intake.gives[position] if intake else ())
                if not after.isdisjoint((*give.singles, *give.lists, *give.extends))
            )
            answer = [branch.answer] if is_answer_read and branch.answer is not None else []
            needed |= self.before(branch.scored_nodes, at_end.union(answer))
        return needed


def _slots_of(params: Iterable[plan.Param]) -> _Slots:
    return frozenset(param.slot for param in params)


def _union(sets: Iterable[Iterable[int]]) -> _Slots:
    return frozenset().union(*sets)
