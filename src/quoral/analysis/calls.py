"""The most model calls that one execution, with its children, can make."""

import math
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from quoral.analysis import plan
from quoral.flow.steps import ThisWorkflow

_IMPOSSIBLE = -1.0
_UNBOUNDED = 1e15
_DEEPEST_COUNTED = 1000


class WorstCase(Struct, frozen=True):
    """`None` means that nothing in the flow bounds it."""

    answers: int | None
    """If every model gives its answer in one call."""
    calls: int | None
    """With every tool turn, repair and step retry."""


class _Calls(Struct, frozen=True):
    """The most on a way through some nodes that goes on, and on one that stops in them."""

    going_on: float
    stopping: float = _IMPOSSIBLE

    @property
    def most(self) -> float:
        return max(self.going_on, self.stopping, 0)

    def then(self, after: "_Calls") -> "_Calls":
        return _Calls(_add(self.going_on, after.going_on), max(self.stopping, _add(self.going_on, after.stopping)))


def worst_case(checked: plan.Plan) -> WorstCase:
    counts = (_CallCounter(counts_extras).of_plan(checked) for counts_extras in (False, True))
    return WorstCase(*(int(count) if count < _UNBOUNDED else None for count in counts))


class _CallCounter:
    def __init__(self, counts_extras: bool) -> None:
        self._counts_extras = counts_extras
        self._children: dict[Any, float] = {}

    def of_plan(self, checked: plan.Plan) -> float:
        for step, child in checked.children.items():
            if step not in self._children:
                self._children[step] = self.of_plan(child)
        total = 0.0
        for depth in range(checked.max_depth or 1):
            below = self._children[ThisWorkflow] = total
            total = max(self._path(start.nodes).most for start in checked.starts)
            if total == below or depth == _DEEPEST_COUNTED:
                return total if total == below else math.inf
        return total

    def _path(self, nodes: Iterable[plan.Node]) -> _Calls:
        calls = _Calls(0)
        for node in nodes:
            own = self._node(node)
            sides = (_Calls(own.most).then(self._path(handler.nodes)) for handler in node.handlers)
            calls = calls.then(_either([own, *sides]))
        return calls

    def _node(self, node: plan.Node) -> _Calls:
        if isinstance(node, plan.StepNode):
            return _Calls(self._step(node))
        if isinstance(node, plan.SwitchNode):
            return _either([self._path(case.nodes) for case in node.cases])
        if isinstance(node, plan.RouteNode):
            return _Calls(self._step(node.router)).then(_either([self._path(route.nodes) for route in node.routes]))
        if isinstance(node, plan.LoopNode):
            body = self._path(node.body)
            return _Calls(_times(node.max_iterations - 1, max(body.going_on, 0))).then(body)
        if isinstance(node, plan.LaunchNode):
            groups = [self._path(group.nodes) for group in node.groups]
            return _Calls(self._launch(node)).then(_either(groups or [_Calls(0)]))
        return _Calls(_IMPOSSIBLE, 0)

    def _launch(self, node: plan.LaunchNode) -> float:
        items = 1.0
        if node.items:
            items = math.ceil(node.items.max_items / (node.items.batch_size or 1)) if node.items.max_items else math.inf
        total = 0.0
        for branch in node.branches:
            judges = (check.arbiter for either in branch.checks for check in either if check.arbiter)
            judging = sum(judge.max_calls if self._counts_extras else 1 for judge in judges)
            revising = _times(sum(branch.revisions), self._path(branch.nodes[-1:]).most + judging)
            total += branch.count * (self._path(branch.scored_nodes).most + judging + revising)
        return _times(items, total)

    def _step(self, node: plan.StepNode) -> float:
        step: Any = node.step
        if node.kind == "workflow":
            return self._children[step]
        if not hasattr(step, "max_calls"):
            return 0
        if not self._counts_extras:
            return 1
        if any(self._children[child] for child, _ in getattr(step, "children", ())):
            return math.inf  # One turn may call a workflow tool any number of times.
        return float(step.max_calls * (step.retry.attempts if step.retry else 1))


def _either(ways: list[_Calls]) -> _Calls:
    return _Calls(max(way.going_on for way in ways), max(way.stopping for way in ways))


def _add(first: float, second: float) -> float:
    return _IMPOSSIBLE if _IMPOSSIBLE in (first, second) else first + second


def _times(count: float, calls: float) -> float:
    return count * calls if count and calls else 0
