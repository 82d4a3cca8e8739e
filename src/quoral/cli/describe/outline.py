"""A workflow as a tree of plain records, from which `describe` prints each of its formats."""

from typing import Any, Literal

from msgspec import Struct

from quoral.analysis import plan
from quoral.analysis.calls import WorstCase, worst_case
from quoral.analysis.joins import group_text
from quoral.analysis.scope import Producer
from quoral.analysis.workflow import Workflow
from quoral.core.clock import Clock
from quoral.core.joins import JoinGroups
from quoral.core.paths import StepPath, step_name
from quoral.dispatch.dispatcher import plans_below
from quoral.flow.agents import ModelArbiter, ModelRouter
from quoral.flow.steps import Step
from quoral.models.service import Models

_USES = {ModelArbiter: "arbiters", ModelRouter: "routers"}


class DescribedInput(Struct):
    """A step's parameter, and the steps that may produce its value."""

    name: str
    type: str
    producers: list[Producer]
    is_optional: bool


class Part(Struct):
    """A path inside a node."""

    role: Literal["start", "branch", "group", "case", "route", "body", "handler"]
    label: str
    nodes: "list[Entry]"


class Entry(Struct, omit_defaults=True):
    """One node of the flow."""

    kind: str
    label: str
    inputs: list[DescribedInput] = []
    output: str | None = None
    accepted_by: list[list[str]] = []
    revisions: list[int] = []
    """One for each of `accepted_by`, if any has revisions."""
    join: str | None = None
    paths: list[Part] = []


class FlowOutline(Struct):
    """All that `describe` prints about a workflow."""

    name: str
    version: str
    prompt_version: str
    model_version: str
    starts: list[Part]
    models: dict[str, str | None]
    """By `agents.NAME`, `arbiters.NAME` or `routers.NAME`. `None` where the app's model is used and none is known."""
    worst_case: WorstCase


def outline_of(workflow: Workflow[Any, Any], model: str | None) -> FlowOutline:
    """The outline of `workflow`, in which agents that name no model use `model`."""
    checked, models, writer = workflow.plan, Models(model, clock=Clock()), _Writer(workflow)
    return FlowOutline(
        name=checked.name,
        version=checked.version,
        prompt_version=checked.prompt_version,
        model_version=models.version(checked.model_steps),
        starts=[writer.part("start", start.output.codec.name, start.nodes) for start in checked.starts],
        models={use: models.name_of(step) for use, step in model_uses(checked).items()},
        worst_case=worst_case(checked),
    )


def model_uses(checked: plan.Plan) -> dict[str, Step]:
    """Every step that calls a model, in this workflow and in those below it."""
    uses: dict[str, Step] = {}
    for current in plans_below(checked).values():
        for step in current.model_steps:
            kind = next((name for cls, name in _USES.items() if isinstance(step, cls)), "agents")
            uses[f"{'' if current is checked else f'{current.name}/'}{kind}.{step.name}"] = step
    return uses


def worst_case_text(worst: WorstCase) -> str:
    """The bound on model calls, in words."""
    if worst.answers is None:
        return "no bound on model calls; set max_items= on each for_each, or a Budget"
    if worst.calls == 0:
        return "no model calls"
    text = f"at most {worst.answers:,} model {'call' if worst.answers == 1 else 'calls'}"
    if worst.calls is None:
        return f"{text}, and no bound but a Budget once workflows are called as tools"
    return text if worst.calls == worst.answers else f"{text}, or {worst.calls:,} with tool turns, repairs and retries"


class _Writer:
    def __init__(self, workflow: Workflow[Any, Any]) -> None:
        self._bindings = workflow.analysis.bindings
        self._finishes = workflow.plan.finishes

    def part(self, role: Any, label: str, nodes: tuple[plan.Node, ...]) -> Part:
        return Part(role, label, list(map(self._entry, nodes)))

    def _entry(self, node: plan.Node) -> Entry:
        entry = self._without_handlers(node)
        for handler in node.handlers:
            errors = ", ".join(error.__name__ for error in handler.catches)
            entry.paths.append(self.part("handler", f"{step_name(StepPath(handler.key))}({errors})", handler.nodes))
        return entry

    def _without_handlers(self, node: plan.Node) -> Entry:
        if isinstance(node, plan.StepNode):
            placed = " (any_instance)" * (node.placement == "any_instance")
            return Entry(node.kind, node.name + placed, self._inputs(node), node.output.codec.name)
        if isinstance(node, plan.FinishNode):
            finish = self._finishes[node.index]
            return Entry("finish", finish.name, output=finish.codec.name)
        if isinstance(node, plan.SwitchNode):
            return Entry("switch", "", paths=[self.part("case", case.key, case.nodes) for case in node.cases])
        if isinstance(node, plan.RouteNode):
            routes = [self.part("route", route.name, route.nodes) for route in node.routes]
            return Entry("router", node.router.name, self._inputs(node.router), paths=routes)
        if isinstance(node, plan.LoopNode):
            label = _options(until=node.until and node.until.name, max_iterations=node.max_iterations)
            inputs = self._inputs(node.until) if node.until else []
            return Entry("loop", label, inputs, paths=[self.part("body", "", node.body)])
        assert isinstance(node, plan.LaunchNode)
        return self._launch(node)

    def _launch(self, node: plan.LaunchNode) -> Entry:
        items, paths = node.items, []
        for one in node.branches:
            name = one.name + f" x{one.count}" * (one.count > 1) + " (optional)" * one.is_optional
            paths.append(self.part("branch", name, one.nodes))
        if isinstance(node.join, JoinGroups):
            groups = zip(node.join.groups, node.groups, strict=True)
            paths += [self.part("group", group_text(group), path.nodes) for group, path in groups]
        label = _options(
            max_items=items and items.max_items,
            batch_size=items and items.batch_size,
            max_concurrency=node.max_concurrency,
        )
        arbiters = [[check.name for check in either] for either in node.branches[0].checks]
        kind, revisions = "for_each" if items else "parallel", list(node.branches[0].revisions)
        return Entry(kind, label, accepted_by=arbiters, revisions=revisions, join=node.rule, paths=paths)

    def _inputs(self, node: plan.StepNode) -> list[DescribedInput]:
        bindings = (self._bindings[id(param)][1] for param in node.params if param.form != "context")
        return [
            DescribedInput(
                binding.label.removeprefix("parameter ").removeprefix("its "),
                binding.type,
                sorted(binding.fact.producers, key=repr),
                bool(binding.fact.gap),
            )
            for binding in bindings
        ]


def _options(**options: object) -> str:
    return ", ".join(f"{option}={value}" for option, value in options.items() if value)
