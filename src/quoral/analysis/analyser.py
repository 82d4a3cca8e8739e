"""From the paths of a workflow to its plan, or to all of its problems.

`analyse` repeats a pass (`analysis_pass`) until it finds nothing new. A pass reads each path (`sequences`) and hands
each segment to its reader (`steps`, `choices`, `launches`), which binds inputs and returns a node of the `plan`.
"""

from types import NoneType
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from pydantic import ValidationError

from quoral.analysis.analysis_pass import AnalysisPass, Binding, Findings
from quoral.analysis.annotations import names_of, union_of, variants_in
from quoral.analysis.binding import check_optional_inputs, give
from quoral.analysis.guards import guards_of
from quoral.analysis.plan import Definition, Param, Plan, PlannedFinish, Start
from quoral.analysis.planned_undo import undo_key
from quoral.analysis.reducers import REDUCER_ADVICE, reducer_problems
from quoral.analysis.scope import Place, Scope
from quoral.analysis.sequences import read_path
from quoral.analysis.shape import digest_of, prompt_version_of, shape_of
from quoral.core.encoding.codec import codec_for, explain
from quoral.core.errors import Diagnostic, FlowError
from quoral.core.paths import StepPath
from quoral.flow import segments as s
from quoral.flow.agents import Agent, ModelArbiter, ModelRouter, PydanticAgent
from quoral.flow.steps import START, Location, Question, ThisWorkflow

MAX_NESTING = 16
MAX_SIZE = 100_000
_MAX_PASSES = 10 * MAX_NESTING


class Analysis(Struct, frozen=True):
    plan: Plan
    style: tuple[Diagnostic, ...]
    """Departures from convention, which do not stop a workflow."""
    bindings: dict[int, tuple[Param, Binding]]
    """By the `id` of each parameter in the plan."""
    launches: list[dict[str, Any]]
    """The answer's type by branch name, of each launch that an arbiter could judge."""


def analyse(
    definition: Definition, paths: tuple[s.Chain, ...], location: Location, *, undo_on_failure: bool = False
) -> Analysis:
    """Raises `FlowError`."""
    heads = [chain.head for chain in paths if isinstance(chain.head, s.StartHead)]
    known = Findings([head.annotation for head in heads], definition.max_depth)
    top = Place(StepPath(definition.name), location)
    _check_size(AnalysisPass(known, read_path), paths, top)
    for _ in range(_MAX_PASSES):
        progress, pass_ = known.progress, AnalysisPass(known, read_path)
        pass_.claim_name(top, "workflow", definition.name, definition)
        _check_state(pass_, definition.state, top)
        starts = _read_starts(pass_, heads, paths, top)
        known.output = union_of([codec.annotation for _, codec in pass_.finishes.values()] or [NoneType])
        if progress != known.progress:
            known.loops = {}  # They were worked out from an incomplete set of slots.
        elif pass_.loops != known.loops:
            known.loops = pass_.loops
        elif pass_.diagnostics:
            raise FlowError(list(pass_.diagnostics.values()))
        else:
            style = tuple(pass_.style.values())
            checked = replace(_plan(pass_, definition, starts), undo_on_failure=undo_on_failure)
            return Analysis(checked, style, pass_.bindings, pass_.launches)
    raise RuntimeError(f"the analysis of {definition.name} did not settle")


def _check_size(pass_: AnalysisPass, paths: tuple[s.Chain, ...], place: Place) -> None:
    if (depth := max(chain.depth for chain in paths)) > MAX_NESTING:
        message = f"launches, switches, routes, loops and side paths nest {depth} deep, and the limit is {MAX_NESTING}"
        pass_.report(place, "flow.path-too-deep", message, "move an inner part into a child workflow")
    if sum(chain.size for chain in paths) > MAX_SIZE:
        message = f"with its sub-paths written out wherever they are used, the flow has over {MAX_SIZE:,} parts"
        pass_.report(place, "flow.too-large", message, "use .loop, for_each or a child workflow for what repeats")
    if pass_.diagnostics:
        raise FlowError(list(pass_.diagnostics.values()))


def _read_starts(pass_: AnalysisPass, heads: list[s.StartHead], paths: tuple[s.Chain, ...], top: Place) -> list[Start]:
    starts, any_unknown = [], False
    taken: set[Any] = set()
    for head, chain in zip(heads, paths, strict=True):
        place, variants = top.at(head.location), variants_in(head.annotation)
        if repeated := names_of(variants & taken):
            message = f"two paths start with {repeated}, and the input's type picks the path"
            pass_.report(place, "flow.duplicate-start", message, "give each start a class of its own")
        taken |= variants
        scope, codec = Scope(place), pass_.codec(place, "the input", head.annotation)
        pass_.has_unknown_type = codec is None
        _, output = give(pass_, scope, place, codec or codec_for(None), "start", START)
        starts.append(Start(output, pass_.read_path(chain, scope, place)))
        if not scope.has_finished:
            pass_.report(scope.place, "graph.dead-end", "the path ends here without finishing", "add .finish(T)")
        any_unknown |= pass_.has_unknown_type
    pass_.has_unknown_type = any_unknown
    check_optional_inputs(pass_)
    return starts


def _check_state(pass_: AnalysisPass, state: Any, place: Place) -> None:
    if state is None or not (codec := pass_.codec(place, "the state", state)):
        return
    for problem in reducer_problems(state):
        pass_.report(place, "state.unknown-contribution", problem, REDUCER_ADVICE)
    try:
        codec.encode(state())
    except (TypeError, ValueError) as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        message = f"every execution begins with {codec.name}(), which fails: {reason}"
        pass_.report(place, "state.missing-default", message, "give every field of the state a default")


def _plan(pass_: AnalysisPass, definition: Definition, starts: list[Start]) -> Plan:
    children = {child: child.plan for child in pass_.placements if child is not ThisWorkflow}
    steps = pass_.names.values()
    undos = {key: undo for child in children.values() for key, undo in child.undos.items()}
    for name, undo in pass_.undos.items():
        undos[undo_key(definition.name, name)] = replace(undo, state=definition.state)
    guarded = {guard for step in steps for guard in guards_of(definition.name, step)}
    checked = Plan(
        **asdict(definition),
        starts=tuple(starts),
        finishes=tuple(PlannedFinish(name, codec) for name, (_, codec) in pass_.finishes.items()),
        output=codec_for(pass_.known.output),
        children=children,
        model_steps=tuple(one for one in steps if isinstance(one, Agent | PydanticAgent | ModelArbiter | ModelRouter)),
        guarded_tools=tuple(sorted(guarded.union(*(child.guarded_tools for child in children.values())))),
        has_children=bool(pass_.placements),
        is_spread="any_instance" in pass_.placements.values() or any(child.is_spread for child in children.values()),
        can_wait=bool(pass_.placements) or any(map(_can_pause, steps)),
        undos=undos,
    )
    shape = shape_of(checked)
    return replace(checked, shape=shape, digest=digest_of(shape), prompt_version=prompt_version_of(checked))


def _can_pause(step: object) -> bool:
    return isinstance(step, Question | PydanticAgent) or (isinstance(step, Agent) and bool(step.tools))
