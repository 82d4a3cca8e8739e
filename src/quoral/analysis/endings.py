"""Reads finishes, and checks what `.returns` promises."""

from types import NoneType

from quoral.analysis import plan
from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.annotations import NONE, canonical, names_of, need_of, variants_in
from quoral.analysis.binding import bind, what_came_last
from quoral.analysis.scope import Place, Scope
from quoral.core.encoding.codec import codec_for, type_name
from quoral.flow import segments as s


def read_finish(survey: AnalysisPass, finish: s.Finish, key: str, scope: Scope, place: Place) -> plan.FinishNode:
    need = need_of("the finish", finish.annotation)
    name = finish.name or type_name(need.declared)
    codec = survey.codec(place, "the finish", need.declared) or codec_for(None)
    if place.launches:
        fix = "end the branch with the step that gives its answer, and finish after the join"
        survey.report(place, "flow.finish-in-branch", "a branch cannot finish the workflow", fix)
        return plan.FinishNode(key=key, index=0, slot=0)
    if need.form != "value":
        message = f"a finish takes the type of a value, not {type_name(need.declared)}"
        survey.report(place, "flow.finish-type", message, "add a step that turns it into a type of your own")
    index, first = survey.finishes.setdefault(name, (len(survey.finishes), codec))
    if canonical(first.annotation) != canonical(codec.annotation):
        message = f"two finishes are named {name!r}, one of {first.name} and one of {codec.name}"
        survey.report(place, "name.duplicate", message, "give each its own name=")
    return plan.FinishNode(key=key, index=index, slot=bind(survey, scope, place, need).slot)


def check_returns(survey: AnalysisPass, promise: s.Returns, scope: Scope, place: Place) -> None:
    promised = variants_in(promise.annotation)
    wanted, name = promised - NONE, names_of(promised)
    offered = {variant for origin in scope.last for variant in origin.offers}
    unsure = [] if NoneType in promised else [origin for origin in scope.last if not origin.covers(wanted)]
    if wanted <= offered and not unsure:
        return
    left_out = {
        step.name
        for origin in unsure
        if origin.is_join and wanted <= origin.offers.keys()
        for variant in wanted
        for step in origin.offers[variant].steps
    }
    if left_out:
        message = f"the join may go on without the {name} of {', '.join(sorted(left_out))}"
        fix = f"write .returns({name} | None), or make the join wait for every branch"
        survey.report_binding(place, "flow.quorum-return-not-optional", message, fix)
    else:
        message = f".returns({name}) is promised, but {what_came_last(scope)}"
        survey.report_binding(place, "flow.returns-mismatch", message, "promise what it gives, or change the step")
