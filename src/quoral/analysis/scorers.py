"""Reads the scorer of `.join_best` into one more step for each branch, which binds as an arbiter does."""

import inspect
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import MISSING, names_of, need_of, variants_in
from quoral.analysis.arbiters import bind_to_answer, takes_answer
from quoral.analysis.binding import bind, bind_function
from quoral.analysis.branches import AnalysedBranch
from quoral.analysis.scope import Place
from quoral.analysis.steps import step_node
from quoral.analysis.undos import with_undos
from quoral.core.encoding.codec import type_name
from quoral.core.paths import scorer_key
from quoral.flow.agents import Agent, PydanticAgent
from quoral.flow.steps import Action, CodeStep


def _refuse_bool(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("a score is a number, not true or false")
    return given


_NO_BOOL = BeforeValidator(_refuse_bool)
"""Pydantic would read a judge's `true` as 1."""


def read_scorer(pass_: AnalysisPass, given: Any, branch: AnalysedBranch, place: Place) -> plan.StepNode:
    scorer = pass_.identify(given)
    key = scorer_key(scorer.name)
    if isinstance(scorer, Action | Agent | PydanticAgent):  # Plain functions may share a name, as lambdas do.
        pass_.claim_name(place, "step", scorer.name, scorer)
    if isinstance(scorer, CodeStep):
        params = _bind_code(pass_, scorer, branch, place.at(scorer.location))
        node = step_node("action", key, scorer, params, float | int)
        return with_undos(pass_, node, branch.end, place)
    for child, placement in getattr(scorer, "children", ()):
        pass_.add_child(place, child, placement)
    is_number = _check_gives_number(pass_, scorer.name, scorer.output, place)
    params = _bind_agent(pass_, scorer, branch, place)
    node = step_node("agent", key, scorer, params, Annotated[scorer.output, _NO_BOOL] if is_number else float)
    return with_undos(pass_, node, branch.end, place)


def _bind_code(
    pass_: AnalysisPass, scorer: CodeStep[..., Any], branch: AnalysedBranch, place: Place
) -> tuple[plan.Param, ...]:
    """The answer needs no annotation, so that a lambda or a builtin such as `len` can score it."""
    answer = plan.Param(None, pass_.slots.number(branch.answer_slot))
    if not _has_signature(scorer.function):
        return (answer,)
    if (signature := pass_.signature(place, scorer.function, scorer.local_names)) is None:
        return ()
    if signature.returns is not MISSING:
        _check_gives_number(pass_, scorer.name, signature.returns, place)
    if signature.parameters and signature.parameters[0].need is None:
        return (answer, *bind_function(pass_, branch.end, place, signature.parameters[1:])[0])
    return bind_to_answer(pass_, scorer.name, signature.parameters, branch, place, code="scorer.answer-type")


def _bind_agent(
    pass_: AnalysisPass, scorer: Agent | PydanticAgent, branch: AnalysedBranch, place: Place
) -> tuple[plan.Param, ...]:
    """The first input that can take the answer gets it, and the others bind by type."""
    params, has_answer = [], False
    for number, declared in enumerate(scorer.inputs or [branch.annotation], 1):
        need = need_of(f"input {number} of {scorer.name}", declared)
        if (codec := pass_.codec(place, need.label, declared)) is None:
            return ()
        if has_answer or not takes_answer(need, branch):
            params.append(bind(pass_, branch.end, place, need, codec=codec))
        else:
            has_answer = True
            params.append(plan.Param(None, pass_.slots.number(branch.answer_slot), need.form, codec))
    if not has_answer:
        message = f"no input of {scorer.name} takes the answer of {branch.name}, which gives {names_of(branch.answer)}"
        pass_.report(place, "scorer.answer-type", message, f"add {names_of(branch.answer)} to its input=")
    return tuple(params)


def _check_gives_number(pass_: AnalysisPass, name: str, annotation: Any, place: Place) -> bool:
    if not (is_number := all(map(_is_number, variants_in(annotation)))):
        message = f"the scorer {name} gives {type_name(annotation)}, not a number"
        pass_.report(place, "scorer.return-type", message, "make it give a float or an int")
    return is_number


def _is_number(variant: Any) -> bool:
    if get_origin(variant) is Literal:
        return all(_is_number(type(value)) for value in get_args(variant))
    if hasattr(variant, "__supertype__"):
        return all(map(_is_number, variants_in(variant.__supertype__)))
    is_class = isinstance(variant, type) and variant is not bool
    return variant in (Any, object) or (is_class and issubclass(variant, Real | Decimal))


def _has_signature(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function)
    except ValueError:
        return False
    return True
