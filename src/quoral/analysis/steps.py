"""Reads one step: binds its inputs and puts its output into the scope."""

from collections.abc import Sequence
from types import GenericAlias, NoneType
from typing import Any, Never, NoReturn, cast

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import MISSING, NONE, Need, canonical, names_of, need_of, union_of
from quoral.analysis.binding import bind, bind_function, check_distinct, give, slot_of, what_came_last
from quoral.analysis.lookalikes import indistinct_variants
from quoral.analysis.scope import Place, Scope, answer_of
from quoral.analysis.undos import with_undos
from quoral.analysis.validators import KEPT_ADVICE, keeps_result
from quoral.core.encoding.codec import Codec, codec_for, type_name
from quoral.core.runtime import Placement
from quoral.flow.agents import Agent, PydanticAgent
from quoral.flow.steps import ChildStep, CodeStep, Question, Step, ThisWorkflow
from quoral.journal.events import StepKind


def read_step(
    pass_: AnalysisPass, step: Step, key: str, placement: Placement | None, scope: Scope, place: Place
) -> plan.StepNode:
    pass_.claim_name(place, "step", step.name, step)
    node = step_node("action", key, step, (), None)
    if isinstance(step, ChildStep):
        node, annotation = _read_child(pass_, node, placement or place.placement or "same_instance", scope, place)
    elif isinstance(step, Agent | PydanticAgent):
        for child, child_placement in getattr(step, "children", ()):
            pass_.add_child(place, child, child_placement)
        params = bind_inputs(pass_, scope, place, _agent_inputs(pass_, step, scope, place))
        node, annotation = replace(node, kind="agent", params=params), step.output
    elif isinstance(step, Question):
        params = bind_inputs(pass_, scope, place, step.inputs)
        types = tuple(param.codec.annotation for param in params if param.codec)
        shown = codec_for(types[0] if len(types) == 1 else GenericAlias(tuple, types))
        node = replace(node, kind="question", params=params, shown=shown)
        annotation = step.output
    elif isinstance(step, CodeStep):
        params, annotation = bind_code(pass_, scope, place, step)
        node = replace(node, params=params)
    else:
        raise TypeError(f"{step!r} is not an action, an agent, a question or a workflow")
    node = with_undos(pass_, node, scope, place)
    codec = _output_codec(pass_, place, node, annotation)
    site, output = give(pass_, scope, place, codec, step.name, step, is_model=node.kind == "agent")
    recursing = frozenset(
        index for index, variant in enumerate(codec.variants) if (site, canonical(variant)) in pass_.known.recursing
    )
    return replace(node, output=output, recursing=recursing if len(recursing) < len(codec.variants) else frozenset())


def step_node(kind: StepKind, key: str, step: Step, params: tuple[plan.Param, ...], returns: Any) -> plan.StepNode:
    """A node whose value no slot receives, as for a router or an `until`."""
    codec = codec_for(returns)
    output = plan.Output(codec, ((),) * len(codec.variants))
    function = step.function if isinstance(step, CodeStep) else None
    return plan.StepNode(key=key, kind=kind, name=step.name, step=step, params=params, output=output, function=function)


def bind_code(
    pass_: AnalysisPass, scope: Scope, place: Place, step: CodeStep[..., Any]
) -> tuple[tuple[plan.Param, ...], Any]:
    """A function's parameters, and its return annotation."""
    signature = pass_.signature(place.at(step.location), step.function, step.local_names)
    if signature is None:
        pass_.note_unknown_type()
        return (), NoneType
    params, needs = bind_function(pass_, scope, place, signature.parameters)
    pass_.step_needs.append(needs)
    if keeps_result(signature.returns, needs):
        message = f"{step.name} takes and returns values with the same validators, which cannot convert its result"
        pass_.report(place.at(step.location), "type.result-kept", message, KEPT_ADVICE, is_style=True)
    return params, NoneType if signature.returns in (NoReturn, Never) else signature.returns


def bind_inputs(pass_: AnalysisPass, scope: Scope, place: Place, inputs: Sequence[Any]) -> tuple[plan.Param, ...]:
    """The inputs of a model, a person or a child, all of which must be storable."""
    labels = ["its input"] if len(inputs) == 1 else [f"input {number}" for number in range(1, len(inputs) + 1)]
    storable = (pair for pair in zip(labels, inputs, strict=True) if pass_.codec(place, *pair))
    needs = [need_of(label, annotation) for label, annotation in storable]
    check_distinct(pass_, place, needs)
    pass_.step_needs.append(needs)
    return tuple(bind(pass_, scope, place, need, codec=codec_for(need.declared)) for need in needs)


def _output_codec(pass_: AnalysisPass, place: Place, node: plan.StepNode, annotation: Any) -> Codec:
    codec = None
    declared_at = place.at(node.step.location) if node.kind == "action" else place
    if annotation is MISSING:
        message = f"{node.name} has no return annotation, and later steps bind by type"
        pass_.report(declared_at, "type.missing-annotation", message, "write -> T, or -> None if it gives no value")
    else:
        needs_schema = node.kind in ("agent", "question")
        codec = pass_.codec(declared_at, f"the output of {node.name}", annotation, needs_schema=needs_schema)
    if codec and (indistinct := indistinct_variants(annotation)):
        message = f"{node.name} may give {names_of(indistinct)}, and a value does not show which of the two it is"
        pass_.report(declared_at, "type.ambiguous-union", message, "make each a class of its own")
    if codec is None:
        pass_.note_unknown_type()
    return codec or codec_for(None)


def _agent_inputs(pass_: AnalysisPass, agent: Agent | PydanticAgent, scope: Scope, place: Place) -> Sequence[Any]:
    if agent.inputs is not None:
        return agent.inputs
    if not (answer := answer_of(scope.last)):
        message = f"{agent.name} reads the one value produced just before it, but {what_came_last(scope)}"
        pass_.report_binding(place, "input.ambiguous", message, "write PydanticAgent(agent, input=T)")
    return [union_of(answer.values())] if answer else []


def _read_child(
    pass_: AnalysisPass, node: plan.StepNode, placement: Placement, scope: Scope, place: Place
) -> tuple[plan.StepNode, Any]:
    pass_.add_child(place, node.step, placement)
    if node.step is ThisWorkflow:
        pass_.known.recursing |= scope.choices
        starts, output = pass_.known.starts, pass_.known.output
    else:
        child: plan.Plan = cast(Any, node.step).plan
        starts, output = [start.output.codec.annotation for start in child.starts], child.output.annotation
    index = _pick_start(pass_, scope, place, [need_of("its input", start) for start in starts])
    params = bind_inputs(pass_, scope, place, [starts[index]])
    return replace(node, kind="workflow", params=params, placement=placement, child_start=index), output


def _pick_start(pass_: AnalysisPass, scope: Scope, place: Place, starts: list[Need]) -> int:
    """The start that takes the value produced just before, or else the only one whose input is in scope."""
    if len(starts) == 1:
        return 0
    slots = [slot_of(pass_, start) for start in starts]
    pass_.slots.numbers(slots)
    last = answer_of(scope.last).keys() - NONE
    fitting = [index for index, slot in enumerate(slots) if last & slot.variants]
    fitting = fitting or [index for index, slot in enumerate(slots) if not scope.fact(slot).gap]
    if len(fitting) > 1:
        names = " or ".join(type_name(starts[index].declared) for index in fitting)
        fix = f"put the step that gives its input just before it, or switch on {names_of(last) or 'the value'}"
        pass_.report_binding(place, "input.ambiguous", f"the child could start with {names}", fix)
    return fitting[0] if fitting else 0
