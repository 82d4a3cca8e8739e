"""Reads one step: binds its inputs and puts its output into the scope."""

from collections.abc import Sequence
from types import GenericAlias, NoneType
from typing import Any, Never, NoReturn

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import MISSING, NONE, Need, canonical, names_of, need_of, union_of
from quoral.analysis.binding import bind, bind_function, check_distinct, give, slot_of, what_came_last
from quoral.analysis.lookalikes import twins_in
from quoral.analysis.scope import Place, Scope, answer_of
from quoral.core.encoding.codec import Codec, codec_for, type_name
from quoral.core.runtime import Placement
from quoral.flow.agents import Agent, PydanticAgent
from quoral.flow.steps import ChildStep, CodeStep, Question, Step, ThisWorkflow


def read_step(
    survey: AnalysisPass, step: Step, key: str, placement: Placement | None, scope: Scope, place: Place
) -> plan.StepNode:
    survey.claim_name(place, "step", step.name, step)
    node = plan.StepNode(key=key, kind="action", name=step.name, step=step, params=(), output=unused_output(None))
    if isinstance(step, ChildStep):
        node, annotation = _read_child(survey, node, placement or place.placement or "same_instance", scope, place)
    elif isinstance(step, Agent | PydanticAgent):
        node, annotation = _read_agent(survey, node, step, scope, place), step.output
    elif isinstance(step, Question):
        survey.can_wait = True
        params = bind_inputs(survey, scope, place, step.inputs)
        types = tuple(param.codec.annotation for param in params if param.codec)
        shown = codec_for(types[0] if len(types) == 1 else GenericAlias(tuple, types))
        node = replace(node, kind="question", params=params, shown=shown)
        annotation = step.output
    elif isinstance(step, CodeStep):
        params, annotation = bind_code(survey, scope, place, step)
        node = replace(node, params=params, function=step.function)
    else:
        raise TypeError(f"{step!r} is not an action, an agent, a question or a workflow")
    codec = _output_codec(survey, place, node, annotation)
    site, output = give(survey, scope, place, codec, step.name, step, is_model=node.kind == "agent")
    recursing = frozenset(
        index for index, variant in enumerate(codec.variants) if (site, canonical(variant)) in survey.known.recursing
    )
    return replace(node, output=output, recursing=recursing if len(recursing) < len(codec.variants) else frozenset())


def unused_output(annotation: Any) -> plan.Output:
    """Of a step whose value no slot receives."""
    return plan.Output(codec_for(annotation), ((),))


def bind_code(
    survey: AnalysisPass, scope: Scope, place: Place, step: CodeStep[..., Any]
) -> tuple[tuple[plan.Param, ...], Any]:
    """A function's parameters, and its return annotation."""
    signature = survey.signature(place.at(step.location), step.function, step.local_names)
    if signature is None:
        survey.is_blind = True
        return (), NoneType
    params, needs = bind_function(survey, scope, place, signature.parameters)
    survey.first_needs.append(needs)
    return params, NoneType if signature.returns in (NoReturn, Never) else signature.returns


def bind_inputs(survey: AnalysisPass, scope: Scope, place: Place, inputs: Sequence[Any]) -> tuple[plan.Param, ...]:
    """The inputs of a model, a person or a child, all of which must be storable."""
    labels = ["its input"] if len(inputs) == 1 else [f"input {number}" for number in range(1, len(inputs) + 1)]
    storable = (pair for pair in zip(labels, inputs, strict=True) if survey.codec(place, *pair))
    needs = [need_of(label, annotation) for label, annotation in storable]
    check_distinct(survey, place, needs)
    survey.first_needs.append(needs)
    return tuple(bind(survey, scope, place, need, codec=codec_for(need.declared)) for need in needs)


def _output_codec(survey: AnalysisPass, place: Place, node: plan.StepNode, annotation: Any) -> Codec:
    codec = None
    declared_at = place.at(node.step.location) if node.kind == "action" else place
    if annotation is MISSING:
        message = f"{node.name} has no return annotation, and later steps bind by type"
        survey.report(declared_at, "type.missing-annotation", message, "write -> T, or -> None if it gives no value")
    else:
        needs_schema = node.kind in ("agent", "question")
        codec = survey.codec(declared_at, f"the output of {node.name}", annotation, needs_schema=needs_schema)
    if codec and (twins := twins_in(annotation)):
        message = f"{node.name} may give {names_of(twins)}, and a value does not show which of the two it is"
        survey.report(declared_at, "type.ambiguous-union", message, "make each a class of its own")
    survey.is_blind |= codec is None
    return codec or codec_for(None)


def _read_agent(
    survey: AnalysisPass, node: plan.StepNode, agent: Agent | PydanticAgent, scope: Scope, place: Place
) -> plan.StepNode:
    survey.model_steps[agent] = None
    survey.can_wait |= isinstance(agent, PydanticAgent) or bool(agent.tools)
    children: Any = getattr(agent, "children", ())
    for child, placement in children:
        _note_child(survey, child, placement, place)
    inputs = agent.inputs
    if inputs is None:
        answer = answer_of(scope.last)
        inputs = (union_of(answer.values()),) if answer else ()
        if not answer:
            message = f"{agent.name} reads the one value produced just before it, but {what_came_last(scope)}"
            survey.report_binding(place, "input.ambiguous", message, "write PydanticAgent(agent, input=T)")
    return replace(node, kind="agent", params=bind_inputs(survey, scope, place, inputs))


def _read_child(
    survey: AnalysisPass, node: plan.StepNode, placement: Placement, scope: Scope, place: Place
) -> tuple[plan.StepNode, Any]:
    _note_child(survey, node.step, placement, place)
    if node.step is ThisWorkflow:
        survey.known.recursing |= scope.choices
        starts, output = survey.known.starts, survey.known.output
    else:
        child = child_plan(node.step)
        starts, output = [start.output.codec.annotation for start in child.starts], child.output.annotation
    index = _pick_start(survey, scope, place, [need_of("its input", start) for start in starts])
    params = bind_inputs(survey, scope, place, [starts[index]])
    return replace(node, kind="workflow", params=params, placement=placement, child_start=index), output


def child_plan(workflow: Any) -> plan.Plan:
    found: plan.Plan = workflow.plan
    return found


def _note_child(survey: AnalysisPass, child: Step, placement: Placement, place: Place) -> None:
    survey.can_wait = True
    survey.claim_name(place, "workflow", child.name, child)
    if child is ThisWorkflow and survey.known.max_depth is None:
        message = "the workflow launches itself, and nothing bounds how deep"
        survey.report(place, "graph.missing-max-depth", message, "write Workflow(..., max_depth=3)")
    if (first := survey.placements.setdefault(child, placement)) != placement:
        message = f"{child.name} is placed on {placement!r} here, and on {first!r} elsewhere"
        survey.report(place, "flow.conflicting-placement", message, "give it the same placement= everywhere")


def _pick_start(survey: AnalysisPass, scope: Scope, place: Place, starts: list[Need]) -> int:
    """The start that takes the value produced just before, or else the only one whose input is in scope."""
    if len(starts) == 1:
        return 0
    slots = [slot_of(survey, start) for start in starts]
    survey.slots.numbers(slots)
    last = answer_of(scope.last).keys() - NONE
    fitting = [index for index, slot in enumerate(slots) if last & slot.variants]
    fitting = fitting or [index for index, slot in enumerate(slots) if not scope.fact(slot).gap]
    if len(fitting) > 1:
        names = " or ".join(type_name(starts[index].declared) for index in fitting)
        fix = f"put the step that gives its input just before it, or switch on {names_of(last) or 'the value'}"
        survey.report_binding(place, "input.ambiguous", f"the child could start with {names}", fix)
    return fitting[0] if fitting else 0
