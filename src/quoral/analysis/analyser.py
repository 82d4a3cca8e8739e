"""From the paths of a workflow to its plan, or to all of its problems."""

from types import NoneType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from pydantic import ValidationError

from quoral.analysis.analysis_pass import AnalysisPass, Binding, Knowledge
from quoral.analysis.annotations import names_of, union_of, variants_in
from quoral.analysis.binding import check_awaited, give
from quoral.analysis.plan import Param, Plan, PlannedFinish, Start
from quoral.analysis.scope import Place, Scope
from quoral.analysis.sequences import read_path
from quoral.analysis.shape import digest_of, prompt_version_of, shape_of
from quoral.analysis.steps import child_plan
from quoral.core.encoding.codec import codec_for, explain
from quoral.core.errors import Diagnostic, FlowError
from quoral.core.money import Budget
from quoral.flow import segments as s
from quoral.flow.markers import START
from quoral.flow.steps import Location, ThisWorkflow

MAX_NESTING = 16
MAX_SIZE = 100_000
_MAX_READINGS = 10 * MAX_NESTING


class Definition(Struct, frozen=True, kw_only=True):
    name: str
    location: Location
    paths: tuple[s.Chain, ...]
    version: str
    max_depth: int | None
    max_concurrent_executions: int
    state: Any
    budget: Budget | None


class Analysis(Struct, frozen=True):
    plan: Plan
    style: tuple[Diagnostic, ...]
    """Departures from convention, which do not stop a workflow."""
    bindings: dict[int, tuple[Param, Binding]]
    """By the `id` of each parameter in the plan."""
    launches: list[dict[str, Any]]
    """The answer's type by branch name, of each launch that an arbiter could judge."""


def analyse(definition: Definition) -> Analysis:
    """Raises `FlowError`."""
    heads = [chain.head for chain in definition.paths if isinstance(chain.head, s.StartHead)]
    known = Knowledge([head.annotation for head in heads], definition.max_depth)
    _check_size(AnalysisPass(known, read_path), definition)
    for _ in range(_MAX_READINGS):
        progress, survey = known.progress, AnalysisPass(known, read_path)
        starts = _read_workflow(survey, definition, heads)
        known.output = union_of([codec.annotation for _, codec in survey.finishes.values()] or [NoneType])
        if progress != known.progress:
            known.loops = {}  # They were worked out from an incomplete set of slots.
        elif survey.loops != known.loops:
            known.loops = survey.loops
        elif survey.diagnostics:
            raise FlowError(list(survey.diagnostics.values()))
        else:
            style = tuple(survey.style.values())
            return Analysis(_plan(survey, definition, starts), style, survey.bindings, survey.launches)
    raise RuntimeError(f"the analysis of {definition.name} did not settle")


def _check_size(survey: AnalysisPass, definition: Definition) -> None:
    place = Place(definition.name, definition.location)
    if (depth := max(chain.depth for chain in definition.paths)) > MAX_NESTING:
        message = f"launches, switches, routes, loops and side paths nest {depth} deep, and the limit is {MAX_NESTING}"
        survey.report(place, "flow.path-too-deep", message, "move an inner part into a child workflow")
    if sum(chain.size for chain in definition.paths) > MAX_SIZE:
        message = f"with its sub-paths written out wherever they are used, the flow has over {MAX_SIZE:,} parts"
        survey.report(place, "flow.too-large", message, "use .loop, for_each or a child workflow for what repeats")
    if survey.diagnostics:
        raise FlowError(list(survey.diagnostics.values()))


def _read_workflow(survey: AnalysisPass, definition: Definition, heads: list[s.StartHead]) -> tuple[Start, ...]:
    top = Place(definition.name, definition.location)
    survey.claim_name(top, "workflow", definition.name, definition)
    if definition.state is not None:
        _check_state(survey, definition.state, top)
    starts, was_blind = [], False
    taken: set[Any] = set()
    for head, chain in zip(heads, definition.paths, strict=True):
        place, variants = top.at(head.location), variants_in(head.annotation)
        if repeated := names_of(variants & taken):
            message = f"two paths start with {repeated}, and the input's type picks the path"
            survey.report(place, "flow.duplicate-start", message, "give each start a class of its own")
        taken |= variants
        starts.append(_read_start(survey, head, chain, place))
        was_blind |= survey.is_blind
    survey.is_blind = was_blind
    check_awaited(survey)
    return tuple(starts)


def _read_start(survey: AnalysisPass, head: s.StartHead, chain: s.Chain, place: Place) -> Start:
    scope = Scope(place)
    codec = survey.codec(place, "the input", head.annotation)
    survey.is_blind = codec is None
    _, output = give(survey, scope, place, codec or codec_for(None), "start", START)
    read = survey.read_path(chain, scope, place)
    if read.goes_on:
        survey.report(scope.place, "graph.dead-end", "the path ends here without finishing", "add .finish(T)")
    return Start(output, read.nodes)


def _check_state(survey: AnalysisPass, state: Any, place: Place) -> None:
    if not (codec := survey.codec(place, "the state", state)):
        return
    try:
        codec.encode(state())
    except (TypeError, ValueError) as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        message = f"every execution begins with {codec.name}(), which fails: {reason}"
        survey.report(place, "state.missing-default", message, "give every field of the state a default")


def _plan(survey: AnalysisPass, definition: Definition, starts: tuple[Start, ...]) -> Plan:
    children = {child: child_plan(child) for child in survey.placements if child is not ThisWorkflow}
    checked = Plan(
        name=definition.name,
        version=definition.version,
        starts=starts,
        finishes=tuple(PlannedFinish(name, codec) for name, (_, codec) in survey.finishes.items()),
        output=codec_for(survey.known.output),
        state=definition.state,
        budget=definition.budget,
        max_depth=definition.max_depth,
        max_concurrent_executions=definition.max_concurrent_executions,
        children=children,
        model_steps=tuple(survey.model_steps),
        has_children=bool(survey.placements),
        is_spread="any_instance" in survey.placements.values() or any(child.is_spread for child in children.values()),
        can_wait=survey.can_wait,
        shape=b"",
        digest="",
        prompt_version="",
    )
    shape = shape_of(checked)
    return replace(checked, shape=shape, digest=digest_of(shape), prompt_version=prompt_version_of(checked))
