"""Reads the arbiters of a launch into one list of checks for each branch."""

import re
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import MISSING, NONE, Need, classes_in, is_generic, names_of, variants_in
from quoral.analysis.binding import bind_function, slot_of
from quoral.analysis.branches import AnalysedBranch, Directory, name_of
from quoral.analysis.intake import FAILURES
from quoral.analysis.joins import require_answer
from quoral.analysis.scope import Place
from quoral.core.encoding.codec import type_name
from quoral.core.values import Reject, Veto, Vote
from quoral.flow import segments as s
from quoral.flow.agents import ModelArbiter
from quoral.flow.arbiters import Arbiter, FunctionArbiter, marked_methods
from quoral.flow.functions import underlying


def read_arbiters(
    survey: AnalysisPass,
    accepted_by: Sequence[s.AcceptedBy],
    branches: list[AnalysedBranch],
    directory: Directory,
    place: Place,
) -> None:
    for link in accepted_by:
        here = place.at(link.location)
        judged = [branch for branch in branches if require_answer(survey, branch, "an arbiter", here)]
        checks = [_read_arbiter(survey, given, judged, directory, here) for given in link.arbiters]
        for branch in judged:
            branch.checks += (tuple(found[branch] for found in checks if branch in found),)


def method_name(step_name: str) -> str:
    """The conventional name of the method that judges a step."""
    return f"from_{snake_case(step_name)}"


def snake_case(name: str) -> str:
    return re.sub(r"[^0-9a-z]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()).strip("_")


def _read_arbiter(
    survey: AnalysisPass, given: Any, branches: list[AnalysedBranch], directory: Directory, place: Place
) -> dict[AnalysedBranch, plan.Check]:
    judge = _instance(survey, given, place)
    if judge is None:
        return {}
    name = str(getattr(judge, "name", type(judge).__name__))
    survey.claim_name(place, "arbiter", name, type(judge) if isinstance(judge, Arbiter) else judge)
    if not name.lower().endswith("arbiter"):
        message = f"the name of the arbiter {name} does not say its kind"
        survey.report(place, "name.kind-suffix", message, "end it with arbiter", is_style=True)
    if isinstance(judge, FunctionArbiter):
        here = place.at(judge.location)
        return {one: _code_check(survey, name, judge.function, judge.local_names, one, here) for one in branches}
    methods = marked_methods(judge)
    if isinstance(judge, ModelArbiter):
        survey.model_steps[judge] = None
        if methods:
            message = f"{name} decides by a model, so its @on_answer methods would never run"
            survey.report(place, "arbiter.answer-method-on-model", message, "move them to a subclass of Arbiter")
        criteria = _assign(survey, name, "criterion", judge.criteria, branches, directory, place)
        return {branch: _model_check(survey, judge, text, branch, place) for branch, text in criteria.items()}
    entries = [(mark.step, (mark, method)) for mark, method in methods]
    checks = {}
    for branch, (mark, method) in _assign(
        survey, name, "@on_answer method", entries, branches, directory, place
    ).items():
        here = place.at(mark.location)
        names = _answer_names(branch, method) | mark.local_names
        checks[branch] = _code_check(survey, name, method, names, branch, here)
        if method.__name__ != (expected := method_name(name_of(survey, mark.step))):
            message = f"{name}.{method.__name__} judges {branch.name}"
            survey.report(here, "arbiter.method-name", message, f"name it {expected}", is_style=True)
    return checks


def _answer_names(branch: AnalysedBranch, method: Callable[..., Any]) -> dict[str, Any]:
    """An arbiter in a file of its own may import its answers' types for the type checker only, to avoid a cycle."""
    defined = getattr(underlying(method), "__globals__", {})
    return {
        one.__name__: one for variant in branch.answer for one in classes_in(variant) if one.__name__ not in defined
    }


def _instance(survey: AnalysisPass, given: Any, place: Place) -> Any:
    if isinstance(given, FunctionArbiter | ModelArbiter | Arbiter):
        return given
    message = f"{getattr(given, '__name__', None) or repr(given)} is not an arbiter"
    fix = "mark a function with @arbiter, subclass Arbiter, or use a ModelArbiter"
    if isinstance(given, type) and issubclass(given, Arbiter):
        try:
            if id(given) not in survey.known.instances:
                survey.known.instances[id(given)] = given()
            return survey.known.instances[id(given)]
        except TypeError as error:
            message, fix = f"{given.__name__} cannot be made without arguments ({error})", "pass an instance of it"
    survey.report(place, "arbiter.not-an-arbiter", message, fix)
    return None


def _assign(
    survey: AnalysisPass,
    arbiter: str,
    what: str,
    entries: Sequence[tuple[Any, Any]],
    branches: list[AnalysedBranch],
    directory: Directory,
    place: Place,
) -> dict[AnalysedBranch, Any]:
    """Give each branch its one criterion or method."""
    assigned: dict[AnalysedBranch, Any] = {}
    for target, entry in entries:
        if not (found := directory.every(target)):
            message = f"{arbiter} has a {what} for {name_of(survey, target)}, which this launch does not run"
            survey.report_binding(place, "arbiter.unknown-agent", message, "remove it, or add that step to the launch")
        for branch in found:
            if branch in assigned:
                message = f"{arbiter} has more than one {what} for {branch.name}"
                survey.report(place, "arbiter.duplicate-agent", message, "keep one")
            assigned[branch] = entry
    for branch in branches:
        if branch not in assigned:
            message = f"{arbiter} has no {what} for {branch.name}"
            survey.report(place, "arbiter.unhandled-agent", message, "add one, even if it accepts every answer")
    return {branch: assigned[branch] for branch in branches if branch in assigned}


def _code_check(
    survey: AnalysisPass,
    name: str,
    function: Callable[..., Any],
    names: Mapping[str, Any],
    branch: AnalysedBranch,
    place: Place,
) -> plan.Check:
    signature = survey.signature(place, function, names)
    if signature is None:
        return plan.Check(name, ())
    if signature.returns is MISSING or not all(map(_is_verdict, variants_in(signature.returns))):
        found = (
            "has no return annotation" if signature.returns is MISSING else f"returns {type_name(signature.returns)}"
        )
        survey.report(place, "arbiter.return-type", f"{name} {found}", "return bool, Reject or Veto")
    first = signature.parameters[0] if signature.parameters else None
    if first is None or first.need is None or not _takes(first.need, branch):
        found = f"takes {type_name(first.need.declared)}" if first and first.need else "has no annotated parameter"
        message = f"{name} {found} for the answer, but {branch.name} gives {names_of(branch.answer)}"
        survey.report(place, "arbiter.answer-type", message, f"annotate its first parameter {names_of(branch.answer)}")
        return plan.Check(name, ())
    is_keyword = first.declaration.kind is first.declaration.KEYWORD_ONLY
    slot = survey.slots.number(branch.answer_slot)
    answer = plan.Param(first.declaration.name if is_keyword else None, slot, first.need.form)
    taken = [replace(first.need, variants=frozenset({variant})) for variant in branch.answer - NONE]
    params, _ = bind_function(survey, branch.end, place, signature.parameters[1:], besides=taken)
    return plan.Check(name, (answer, *params), function=function)


def _is_verdict(variant: Any) -> bool:
    if get_origin(variant) is Literal:
        return all(isinstance(value, bool) for value in get_args(variant))
    return variant in (bool, Reject, Veto)


def _takes(need: Need, branch: AnalysedBranch) -> bool:
    if need.variants & {Any, object}:
        return True
    bases = [variant for variant in need.variants if isinstance(variant, type)]
    return all(
        need.is_optional
        if variant is NoneType
        else variant in need.variants or any(base in getattr(variant, "__mro__", ()) for base in bases)
        for variant in branch.answer
    )


def _model_check(
    survey: AnalysisPass, judge: ModelArbiter, criterion: str, branch: AnalysedBranch, place: Place
) -> plan.Check:
    """The branch's inputs are read from slots that the branch cannot write, since its answer may be of their type."""
    codec = survey.codec(place, f"the answer of {branch.name}", branch.annotation)
    params = [plan.Param(None, survey.slots.number(branch.answer_slot), codec=codec)]
    for need in branch.inputs:
        slot = slot_of(survey, need)
        if need.form == "context" or slot in survey.slots.errors or not branch.entry.fact(slot).producers:
            continue
        if not any(variant == FAILURES or is_generic(variant, Vote) for variant in slot.variants):
            slot = replace(slot, kept_at=place.launches)  # A join writes those two to their plain slots alone.
        codec = survey.codec(place, f"the input of {branch.name}", need.declared)
        params.append(plan.Param(None, survey.slots.number(slot), need.form, codec))
    return plan.Check(judge.name, tuple(params), arbiter=judge, criterion=criterion)
