"""Checks the undo of an action or a tool, and settles where each of its arguments comes from."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import MISSING, NONE, Need, Parameter, Signature, names_of, variants_in
from quoral.analysis.binding import bind_function
from quoral.analysis.planned_undo import PlannedUndo, UndoParam, tool_undo_name
from quoral.analysis.scope import Place, Scope
from quoral.core.encoding.codec import Codec
from quoral.flow.agents import Agent
from quoral.flow.steps import Action
from quoral.flow.tools import Tool


def with_undos(pass_: AnalysisPass, node: plan.StepNode, scope: Scope, place: Place) -> plan.StepNode:
    """Register the undo of an action, or those of an agent's tools. `scope` is the one that the step begins with."""
    if isinstance(node.step, Action):
        return replace(node, undo_params=read_action_undo(pass_, node.step, scope, place))
    for tool in node.step.tools if isinstance(node.step, Agent) else ():
        read_tool_undo(pass_, node.name, tool, place)
    return node


def read_action_undo(
    pass_: AnalysisPass, step: Action[..., Any], scope: Scope, place: Place
) -> tuple[plan.Param, ...] | None:
    """The arguments to store for the undo, bound in the scope that the action begins with."""
    if step.undo is None:
        return None
    place = place.at(step.undo.location)
    own = pass_.signature(place, step.function, step.local_names)
    undo = pass_.signature(place, step.undo.function, step.undo.local_names)
    if own is None or undo is None:
        return None
    outputs = _outputs(pass_, place, step.name, own, undo)
    # By keyword throughout, which tells the name of each parameter that was bound.
    rest = {
        one.declaration.name: replace(one, declaration=one.declaration.replace(kind=one.declaration.KEYWORD_ONLY))
        for one in undo.parameters
        if one not in outputs
    }
    bound, needs = bind_function(pass_, scope, place, list(rest.values()))
    stored = tuple(
        replace(param, codec=pass_.codec(place, f"{need.label} of {step.undo.name}", need.declared))
        for param, need in zip(bound, needs, strict=True)
        if param.form != "context"
    )
    # Where an action is used twice, a parameter with a default may be bound in only one place.
    earlier = pass_.undos[step.name].params if step.name in pass_.undos else ()
    codecs = {param.name: param.codec for param in earlier} | {param.name or "": param.codec for param in stored}
    params = [_param(one, outputs, codecs.get(one.declaration.name)) for one in undo.parameters]
    pass_.undos[step.name] = _planned(pass_, place, step.undo, params, own)
    return stored


def read_tool_undo(pass_: AnalysisPass, agent: str, tool: Tool, place: Place) -> None:
    """A tool's arguments come from the model, so its undo takes them by name, or else by type."""
    if tool.undo is None:
        return
    place = place.at(tool.undo.location)
    own = pass_.signature(place, tool.target, tool.local_names)
    undo = pass_.signature(place, tool.undo.function, tool.undo.local_names)
    if own is None or undo is None:
        return
    outputs = _outputs(pass_, place, tool.name, own, undo)
    given = {one.declaration.name: one.need for one in own.parameters if one.need and one.need.form != "context"}
    unnamed = given.keys() - {one.declaration.name for one in undo.parameters}
    params = []
    for one in undo.parameters:
        name, need = one.declaration.name, one.need
        if one in outputs or (need is not None and need.form == "context"):
            params.append(_param(one, outputs, None))
            continue
        alike = [other for other in unnamed if need is not None and _is_alike(given[other], need)]
        if need is not None and name in given and _cannot_take(need, given[name]):
            passed = names_of(given[name].variants)
            message = f"parameter {name} of {tool.undo.name} cannot take the {passed} that the tool {tool.name} gets"
            pass_.report(place, "undo.argument-type", message, f"write {name}: {passed}")
        is_required = one.declaration.default is MISSING
        if source := name if name in given else alike[0] if len(alike) == 1 and is_required else None:
            codec = pass_.codec(place, f"parameter {source} of the tool {tool.name}", given[source].declared)
            params.append(replace(_param(one, outputs, codec), tool_argument=source))
        elif is_required:
            message = f"parameter {name} of {tool.undo.name} is not an argument of the tool {tool.name}, nor its result"
            fix = (
                f"name it like one of the tool's ({', '.join(given) or 'it has none'}), or take the result as T | None"
            )
            if own.returns is MISSING:
                fix += f" and annotate what {tool.name} returns"
            pass_.report(place, "undo.unknown-argument", message, fix)
    pass_.undos[tool_undo_name(agent, tool.name)] = _planned(pass_, place, tool.undo, params, own)


def _is_alike(argument: Need, need: Need) -> bool:
    """A `T | None` that is not named like a `T` argument asks for the result."""
    return argument.variants == need.variants and argument.is_optional == need.is_optional


def _cannot_take(need: Need, argument: Need) -> bool:
    """Only plain classes are compared, since a wrong refusal would leave no way to write the undo."""
    takes = need.variants | ({int} if float in need.variants else set())
    if Any in (both := takes | argument.variants) or not all(isinstance(each, type) for each in both):
        return False
    return not all(each in takes or not takes.isdisjoint(each.__mro__) for each in argument.variants - NONE)


def _outputs(pass_: AnalysisPass, place: Place, step: str, own: Signature, undo: Signature) -> list[Parameter]:
    """The parameters that take the step's output. One that is named and typed like the step's own is an input."""
    gives = frozenset() if own.returns is MISSING else variants_in(own.returns) - NONE
    inputs = {one.declaration.name: one.need.variants for one in own.parameters if one.need is not None}
    outputs = []
    for one in undo.parameters:
        name, need = one.declaration.name, one.need
        if need is None or need.form != "value" or need.producer is not None or inputs.get(name) == need.variants:
            continue
        if gives and need.variants == gives and need.is_optional:
            outputs.append(one)
        elif need.variants & gives:
            whole = names_of(gives | NONE)
            message = f"parameter {name} of the undo takes the output of {step}, which is None if the step was cut off"
            twins = [other for other, variants in inputs.items() if variants == need.variants]
            fix = f"write {name}: {whole}" + "".join(f", or name it {twin} to take the input" for twin in twins[:1])
            pass_.report(place, "undo.output-type", message, fix)
            outputs.append(one)
    return outputs


def _param(parameter: Parameter, outputs: Sequence[Parameter], codec: Codec | None) -> UndoParam:
    declared, need = parameter.declaration, parameter.need
    is_context = need is not None and need.form == "context"
    source: Any = "output" if parameter in outputs else "context" if is_context else "argument"
    return UndoParam(declared.name, source, codec, is_positional=declared.kind is declared.POSITIONAL_ONLY)


def _planned(
    pass_: AnalysisPass, place: Place, undo: Action[..., Any], params: Sequence[UndoParam], own: Signature
) -> PlannedUndo:
    takes_output = any(param.source == "output" for param in params)
    output = pass_.codec(place, f"the output that {undo.name} takes", own.returns) if takes_output else None
    return PlannedUndo(undo, tuple(params), output)
