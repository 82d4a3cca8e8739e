"""Puts a step's output into the scope, and binds parameters to what is there. An ambiguous binding is an error."""

from collections.abc import Sequence
from itertools import islice
from types import NoneType

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass, Binding
from quoral.analysis.annotations import MISSING, NONE, Need, Parameter, canonical, names_of, variants_in
from quoral.analysis.lookalikes import Lookalikes
from quoral.analysis.scope import UNKNOWN, Fact, Offer, Origin, Place, Producer, Scope
from quoral.analysis.slots import Slot
from quoral.core.encoding.codec import Codec, type_name
from quoral.flow.steps import Step

CONTEXT_SLOT = -1
_MOST_NAMED = 6
_BIND_METHOD = "leave the method undecorated, and write action(instance.method)"


def give(
    pass_: AnalysisPass,
    scope: Scope,
    place: Place,
    codec: Codec,
    name: str,
    step: Step | None,
    *,
    is_model: bool = False,
) -> tuple[int, plan.Output]:
    """Put a new value into the scope. Gives its site, and where the engine must write it."""
    site = pass_.site()
    parts = [variants_in(variant) for variant in codec.variants]
    answer = frozenset().union(*parts)
    if answer == NONE:
        return site, plan.Output(codec, ((),))
    steps = frozenset([step] if step else [])
    replaced = {slot for variant in answer for slot in pass_.slots.holding(variant, steps, place.launches)}
    for slot in replaced:
        gap = "" if answer <= slot.variants else f"{name} may give {names_of(answer - slot.variants)} instead"
        scope.learn(slot, Fact(frozenset({Producer(name)}), gap))
    pass_.note_writes(replaced, answer)
    touched = replaced.union(pass_.slots.watching(site))
    writes = [{slot for slot in touched if part <= slot.variants and slot.producer in (None, step)} for part in parts]
    offers = {
        variant: Offer(declared if canonical(declared) == variant else variant, steps, len(answer) == 1)
        for declared, part in zip(codec.variants, parts, strict=True)
        for variant in part
    }
    scope.last = (Origin(site, name, offers, answer, is_model=is_model),)
    cleared = touched - set.intersection(*writes)
    return site, plan.Output(codec, tuple(map(pass_.slots.numbers, writes)), pass_.slots.numbers(cleared))


def slot_of(pass_: AnalysisPass, need: Need) -> Slot:
    return Slot(need.variants, pass_.identify(need.producer))


def bind(
    pass_: AnalysisPass,
    scope: Scope,
    place: Place,
    need: Need,
    *,
    keyword: str | None = None,
    codec: Codec | None = None,
) -> plan.Param:
    """The slot that `need` reads. Reports it if that may be empty, or if it would be a guess."""
    if need.form == "context":
        return plan.Param(keyword, CONTEXT_SLOT, "context")
    slot = slot_of(pass_, need)
    fact = scope.fact(slot)
    if fact.ambiguity:
        _report_ambiguity(pass_, place, need, fact)
    elif fact.gap and not need.is_optional:
        _report_gap(pass_, scope, place, need, fact)
    elif fact.gap:
        pass_.optional_inputs.append((need, place))
    param = plan.Param(keyword, pass_.slots.number(slot), need.form, codec)
    pass_.bindings[id(param)] = param, Binding(need.label, type_name(need.declared), fact)
    return param


def bind_function(
    pass_: AnalysisPass, scope: Scope, place: Place, parameters: Sequence[Parameter], *, besides: Sequence[Need] = ()
) -> tuple[tuple[plan.Param, ...], list[Need]]:
    """Bind a function's parameters. One with a default keeps it if nothing on the path produces its type."""
    params: list[plan.Param] = []
    needs: list[Need] = []
    by_keyword = False
    for parameter in parameters:
        declaration, need = parameter.declaration, parameter.need
        is_fixed = by_keyword and declaration.kind is declaration.POSITIONAL_ONLY
        if declaration.default is not MISSING and (need is None or is_fixed or _is_absent(pass_, scope, need)):
            by_keyword = True
        elif need is None:
            message = f"parameter {declaration.name} has no annotation, and parameters bind by type"
            fix = _BIND_METHOD if declaration.name == "self" else f"write {declaration.name}: T"
            pass_.report(place, "type.missing-annotation", message, fix)
        else:
            by_keyword |= declaration.kind is declaration.KEYWORD_ONLY
            params.append(bind(pass_, scope, place, need, keyword=declaration.name if by_keyword else None))
            needs.append(need)
    check_distinct(pass_, place, [*besides, *needs])
    return tuple(params), needs


def check_distinct(pass_: AnalysisPass, place: Place, needs: Sequence[Need]) -> None:
    seen: dict[object, Need] = {}
    for need in needs:
        if need.form == "context" or need.producer is not None:
            continue
        if (first := seen.setdefault((need.variants, need.form), need)) is not need:
            name = names_of(need.variants)
            message = f"{first.label} and {need.label} both ask for {name}, so both would get the same value"
            pass_.report(place, "input.ambiguous", message, _say_which(name) + ", or give one a NewType")


def check_optional_inputs(pass_: AnalysisPass) -> None:
    """An optional input may be absent on one path, or on all, but not because it names the wrong step or type."""
    never = [(need, place) for need, place in pass_.optional_inputs if slot_of(pass_, need) not in pass_.written]
    lookalikes = Lookalikes(pass_.given if never else ())
    for need, place in never:
        name = names_of(need.variants)
        if producer := slot_of(pass_, need).producer:
            message = f"From({producer.name}) names a step that never gives {name} here"
            pass_.report_binding(place, "input.unknown-producer", message, "name the step that gives it")
        elif alike := lookalikes.of(need.variants):
            message = f"{need.label} would always be None: nothing gives {name}, and {type_name(alike)} binds apart"
            fix = f"ask for {type_name(alike)}, or give the parameter a default if it is meant to be absent"
            pass_.report_binding(place, "input.never-given", message, fix)


def what_came_last(scope: Scope) -> str:
    return " or ".join(f"{origin.name} gives {_values_of(origin)}" for origin in scope.last[:_MOST_NAMED])


def _values_of(origin: Origin) -> str:
    main = (variant for variant, offer in origin.offers.items() if offer.passes_out)
    names = [type_name(variant) for variant in islice(origin.answer or main, _MOST_NAMED + 1)]
    shown = sorted(names[:_MOST_NAMED], key=lambda name: (name == "None", name)) + ["..."] * (len(names) > _MOST_NAMED)
    return (" | " if origin.answer else ", ").join(shown) or "no value"


def _is_absent(pass_: AnalysisPass, scope: Scope, need: Need) -> bool:
    if need.form == "context":
        return False
    slot = slot_of(pass_, need)
    pass_.slots.number(slot)
    fact = scope.fact(slot)
    return not fact.producers and not fact.ambiguity


def _report_ambiguity(pass_: AnalysisPass, place: Place, need: Need, fact: Fact) -> None:
    assert fact.ambiguity
    name = names_of(need.variants)
    code = "input.stale" if fact.ambiguity.is_stale else "input.ambiguous"
    fix = f"ask for list[{name}]" + ("" if need.producer else f", or {_say_which(name)}")
    pass_.report_binding(place, code, f"{need.label} asks for one {name}, but {fact.ambiguity.reason}", fix)


def _report_gap(pass_: AnalysisPass, scope: Scope, place: Place, need: Need, fact: Fact) -> None:
    name = names_of(need.variants or [NoneType])
    source = f" from {pass_.identify(need.producer).name}" if need.producer is not None else ""
    if fact.producers:
        givers = ", ".join(sorted({producer.name for producer in fact.producers}))
        message = f"{need.label} requires {name} (from {givers}), but {fact.gap}"
        fix = f"write {name} | None, or produce it on every path"
    else:
        reason = "nothing before it on this path gives one" if fact.gap == UNKNOWN.gap else fact.gap
        message = f"{need.label} requires {name}{source}, but {reason}; just before, {what_came_last(scope)}"
        fix = f"add a step that gives {name}, or ask for a type that is in scope"
    pass_.report_binding(place, "input.missing-on-path", message, fix)


def _say_which(name: str) -> str:
    return f"say which with Annotated[{name}, From(step)] or Annotated[{name}, From(START)]"
