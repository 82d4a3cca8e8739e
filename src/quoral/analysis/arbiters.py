"""Reads the arbiters of a launch into one list of checks for each branch."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import call
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from msgspec.structs import replace

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import MISSING, NONE, Need, Parameter, classes_in, names_of, variants_in
from quoral.analysis.binding import bind_function, slot_of
from quoral.analysis.branches import AnalysedBranch, BranchIndex, is_outcome, name_of
from quoral.analysis.intake import FAILURES
from quoral.analysis.joins import require_answer
from quoral.analysis.scope import Place
from quoral.core.encoding.codec import type_name
from quoral.core.values import Reject, Veto
from quoral.flow.agents import ModelArbiter
from quoral.flow.arbiters import Arbiter, FunctionArbiter, marked_methods
from quoral.flow.functions import underlying
from quoral.flow.steps import Step


def method_name(step_name: str) -> str:
    """The conventional name of the method that judges a step."""
    return f"from_{snake_case(step_name)}"


def snake_case(name: str) -> str:
    return re.sub(r"[^0-9a-z]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()).strip("_")


class ArbiterReader:
    """Reads one `.accepted_by(...)` of a launch."""

    def __init__(self, pass_: AnalysisPass, branches: list[AnalysedBranch], index: BranchIndex, place: Place) -> None:
        self.pass_, self.index, self.place = pass_, index, place
        self.report = partial(pass_.report, place)
        self.branches = [branch for branch in branches if require_answer(pass_, branch, "an arbiter", place)]

    def add_checks(self, arbiters: Sequence[Any]) -> None:
        """Give each branch one more set of checks, of which any one may accept its answer."""
        checks = [self._read(given) for given in arbiters]
        for branch in self.branches:
            branch.checks += (tuple(found[branch] for found in checks if branch in found),)

    def _read(self, given: Any) -> dict[AnalysedBranch, plan.Check]:
        if (arbiter := self._instance(given)) is None:
            return {}
        name = str(getattr(arbiter, "name", type(arbiter).__name__))
        self.pass_.claim_name(self.place, "arbiter", name, arbiter if isinstance(arbiter, Step) else type(arbiter))
        if not name.lower().endswith("arbiter"):
            message = f"the name of the arbiter {name} does not say its kind"
            self.report("name.kind-suffix", message, "end it with arbiter", is_style=True)
        if isinstance(arbiter, FunctionArbiter):
            function, here = arbiter.function, self.place.at(arbiter.location)
            return {one: self._code_check(name, function, arbiter.local_names, one, here) for one in self.branches}
        methods = marked_methods(arbiter)
        if isinstance(arbiter, ModelArbiter):
            if methods:
                message = f"{name} decides by a model, so its @on_answer methods would never run"
                self.report("arbiter.answer-method-on-model", message, "move them to a subclass of Arbiter")
            criteria = self._assign(name, "criterion", arbiter.criteria)
            return {branch: self._model_check(arbiter, text, branch) for branch, text in criteria.items()}
        entries = [(mark.step, (mark, method)) for mark, method in methods]
        checks = {}
        for branch, (mark, method) in self._assign(name, "@on_answer method", entries).items():
            here = self.place.at(mark.location)
            names = _answer_names(branch, method) | mark.local_names
            checks[branch] = self._code_check(name, method, names, branch, here)
            if method.__name__ != (expected := method_name(name_of(self.pass_, mark.step))):
                message = f"{name}.{method.__name__} judges {branch.name}"
                self.pass_.report(here, "arbiter.method-name", message, f"name it {expected}", is_style=True)
        return checks

    def _instance(self, given: Any) -> Any:
        if isinstance(given, FunctionArbiter | ModelArbiter | Arbiter):
            return given
        message = f"{getattr(given, '__name__', None) or repr(given)} is not an arbiter"
        fix = "mark a function with @arbiter, subclass Arbiter, or use a ModelArbiter"
        if isinstance(given, type) and issubclass(given, Arbiter):
            try:
                return self.pass_.known.instance(given, call)
            except TypeError as error:
                message, fix = f"{given.__name__} cannot be made without arguments ({error})", "pass an instance of it"
        self.report("arbiter.not-an-arbiter", message, fix)
        return None

    def _assign(self, arbiter: str, what: str, entries: Sequence[tuple[Any, Any]]) -> dict[AnalysedBranch, Any]:
        """Give each branch its one criterion or method."""
        assigned: dict[AnalysedBranch, Any] = {}
        for target, entry in entries:
            if not (found := self.index.every(target)):
                message = f"{arbiter} has a {what} for {name_of(self.pass_, target)}, which this launch does not run"
                self.pass_.report_binding(
                    self.place, "arbiter.unknown-agent", message, "remove it, or add that step to the launch"
                )
            for branch in found:
                if branch in assigned:
                    message = f"{arbiter} has more than one {what} for {branch.name}"
                    self.report("arbiter.duplicate-agent", message, "keep one")
                assigned[branch] = entry
        for branch in self.branches:
            if branch not in assigned:
                message = f"{arbiter} has no {what} for {branch.name}"
                self.report("arbiter.unhandled-agent", message, "add one, even if it accepts every answer")
        return {branch: assigned[branch] for branch in self.branches if branch in assigned}

    def _code_check(
        self, name: str, function: Callable[..., Any], names: Mapping[str, Any], branch: AnalysedBranch, here: Place
    ) -> plan.Check:
        signature = self.pass_.signature(here, function, names)
        if signature is None:
            return plan.Check(name, ())
        if (returns := signature.returns) is MISSING or not all(map(_is_verdict, variants_in(returns))):
            found = "has no return annotation" if returns is MISSING else f"returns {type_name(returns)}"
            self.pass_.report(here, "arbiter.return-type", f"{name} {found}", "return bool, Reject or Veto")
        params = bind_to_answer(self.pass_, name, signature.parameters, branch, here, code="arbiter.answer-type")
        return plan.Check(name, params, function=function)

    def _model_check(self, arbiter: ModelArbiter, criterion: str, branch: AnalysedBranch) -> plan.Check:
        """The branch's inputs come from slots that the branch cannot write, as its answer may be of their type."""
        codec = self.pass_.codec(self.place, f"the answer of {branch.name}", branch.annotation)
        params = [plan.Param(None, self.pass_.slots.number(branch.answer_slot), codec=codec)]
        for need in branch.inputs:
            slot = slot_of(self.pass_, need)
            if need.form == "context" or slot in self.pass_.slots.errors or not branch.entry.fact(slot).producers:
                continue
            if not any(variant == FAILURES or is_outcome(variant) for variant in slot.variants):
                slot = replace(slot, kept_at=self.place.launches)  # A join writes those to their plain slots alone.
            codec = self.pass_.codec(self.place, f"the input of {branch.name}", need.declared)
            params.append(plan.Param(None, self.pass_.slots.number(slot), need.form, codec))
        return plan.Check(arbiter.name, tuple(params), arbiter=arbiter, criterion=criterion)


def bind_to_answer(
    pass_: AnalysisPass, name: str, parameters: Sequence[Parameter], branch: AnalysedBranch, place: Place, *, code: str
) -> tuple[plan.Param, ...]:
    """The first parameter gets the branch's answer, and the others bind in the scope that it ends with."""
    first = parameters[0] if parameters else None
    if first is None or first.need is None or not takes_answer(first.need, branch):
        found = f"takes {type_name(first.need.declared)}" if first and first.need else "has no annotated parameter"
        message = f"{name} {found} for the answer, but {branch.name} gives {names_of(branch.answer)}"
        pass_.report(place, code, message, f"annotate its first parameter {names_of(branch.answer)}")
        return ()
    is_keyword = first.declaration.kind is first.declaration.KEYWORD_ONLY
    slot = pass_.slots.number(branch.answer_slot)
    answer = plan.Param(first.declaration.name if is_keyword else None, slot, first.need.form)
    taken = [replace(first.need, variants=frozenset({variant})) for variant in branch.answer - NONE]
    return (answer, *bind_function(pass_, branch.end, place, parameters[1:], besides=taken)[0])


def check_can_revise(pass_: AnalysisPass, branch: AnalysedBranch, place: Place) -> None:
    last = branch.nodes[-1] if branch.nodes else None
    if not isinstance(last, plan.StepNode) or last.kind != "agent":
        found = f"ends with {last.key}, which is no agent" if last else "has no step"
        fix = "end the branch with the agent and move later checks into an arbiter, or remove revisions="
    elif last.handlers:
        found, fix = "ends with an error handler, which may answer instead", "use .on_join_error(...) after the join"
    else:
        return
    message = f"revisions= sends an answer back to the last step of its branch, but {branch.name} {found}"
    pass_.report(place, "arbiter.cannot-revise", message, fix)


def _answer_names(branch: AnalysedBranch, method: Callable[..., Any]) -> dict[str, Any]:
    """An arbiter in a file of its own may import its answers' types for the type checker only, to avoid a cycle."""
    defined = getattr(underlying(method), "__globals__", {})
    return {
        one.__name__: one for variant in branch.answer for one in classes_in(variant) if one.__name__ not in defined
    }


def _is_verdict(variant: Any) -> bool:
    if get_origin(variant) is Literal:
        return all(isinstance(value, bool) for value in get_args(variant))
    return variant in (bool, Reject, Veto)


def takes_answer(need: Need, branch: AnalysedBranch) -> bool:
    if need.variants & {Any, object}:
        return True
    bases = [variant for variant in need.variants if isinstance(variant, type)]
    return all(
        need.is_optional
        if variant is NoneType
        else variant in need.variants or any(base in getattr(variant, "__mro__", ()) for base in bases)
        for variant in branch.answer
    )
