"""Checks a join against its launch, and writes it as text. The only module here that knows the kinds of join."""

from collections import Counter
from typing import Any

from msgspec.structs import asdict, replace

from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.branches import AnalysedBranch, BranchIndex, name_of
from quoral.analysis.intake import CountedAnswers
from quoral.analysis.scope import Place
from quoral.core.joins import GroupRule, Join, JoinBest, JoinKind, JoinQuorum, JoinVote
from quoral.flow import segments as s
from quoral.flow.functions import function_name
from quoral.rules.shortfall import describe_threshold
from quoral.rules.thresholds import is_reachable

MAX_COPIES = 1_000_000
_METHODS: dict[JoinKind, str] = {
    "all": "join",
    "quorum": "join_quorum",
    "groups": "join_quorum_groups",
    "vote": "join_vote",
    "best": "join_best",
}


def counting_of(join: Join, branches: list[AnalysedBranch]) -> CountedAnswers:
    """Which answers a join without groups passes on."""
    none_sure = dict.fromkeys(branches, 0)
    if join.kind == "vote":
        return CountedAnswers(name="the vote", least=none_sure, picks_one=True, has_outcome=True, is_vote=True)
    if join.kind == "best":
        return CountedAnswers(name="join_best", least=none_sure, picks_one=True, has_outcome=True)
    if isinstance(join, JoinQuorum):
        least = {branch: branch.copies or 0 for branch in branches} if join.min == _width(branches) else none_sure
        return CountedAnswers(name="the quorum", least=least, picks_one=join.max == 1)
    if join.skips_failures:
        return CountedAnswers(name="the join", least=none_sure)
    least = {one: 0 if one.is_optional or one.is_per_item else one.copies or 0 for one in branches}
    return CountedAnswers(name="the join", least=least, has_failures=False)


def functions_in(join: Join) -> list[str]:
    """The options that hold a user's function of an answer, such as a vote's `key`."""
    return [option for option, value in asdict(join).items() if callable(value)]


def with_weights(pass_: AnalysisPass, joined: s.Joined, index: BranchIndex, place: Place) -> Join:
    if not joined.weights:
        return joined.join
    weights = {}
    for given, weight in joined.weights:
        if branch := index.one(given):
            weights[branch.name] = weight
        else:
            message = f"there is a weight for {name_of(pass_, given)}, which is not one branch of this launch"
            pass_.report(
                place, "vote.unknown-weight", message, "key each weight by the step or sub-path that is listed"
            )
    return replace(joined.join, weights=tuple(weights.items()))


def check_join(pass_: AnalysisPass, join: Join, branches: list[AnalysedBranch], place: Place) -> None:
    width = _width(branches)
    if width is not None and width > MAX_COPIES:
        if not branches[0].is_per_item:
            message = f"the launch lists {width:,} branches, and the limit is {MAX_COPIES:,}"
            pass_.report(place, "flow.too-large", message, "use for_each over a list")
        width = None
    if isinstance(join, JoinQuorum | JoinBest) and width is not None and join.min > width:
        message = f"min={join.min}, but the launch has at most {width} {'branch' if width == 1 else 'branches'}"
        pass_.report(place, "flow.quorum-impossible", message, "lower min, or launch more branches")
    if not isinstance(join, JoinVote):
        return
    for branch in branches:
        require_answer(pass_, branch, "a vote", place)
    if width is not None and not is_reachable(join, [one.name for one in branches for _ in range(one.copies or 0)]):
        message = f"even if all {width} branches agreed, the vote would not have {describe_threshold(join)}"
        pass_.report(place, "vote.unreachable", message, "lower the threshold, or launch more branches")


def require_answer(pass_: AnalysisPass, branch: AnalysedBranch, purpose: str, place: Place) -> bool:
    if not branch.answer:
        message = f"{purpose} needs one answer from each branch, and {branch.name} gives none, or several values"
        pass_.report_binding(place, "flow.no-answer", message, "end the branch with a step that returns its answer")
    return bool(branch.answer)


def group_members(pass_: AnalysisPass, head: s.GroupHead, index: BranchIndex, place: Place) -> Counter[AnalysedBranch]:
    """How many copies of each branch a group needs."""
    members: Counter[AnalysedBranch] = Counter()
    for member in head.members:
        if branch := index.one(member.target):
            members[branch] += member.copies or 1
        else:
            message = f"the group lists {name_of(pass_, member.target)}, which is not one branch of this launch"
            pass_.report(place, "flow.quorum-impossible", message, "list the same step or sub-path in both")
            pass_.note_unknown_type()
    for branch, needed in members.items():
        if needed > (launched := min(branch.copies or MAX_COPIES, MAX_COPIES)):
            message = f"the group needs {needed} copies of {branch.name}, but the launch runs {launched}"
            pass_.report(place, "flow.quorum-impossible", message, f"launch {branch.name}.times({needed})")
            members[branch] = launched
    return members


def join_text(join: Join) -> str:
    """The join as a user would write it, without the options that have their defaults."""
    if join.kind == "all":
        return 'join(failures="skip")' if join.skips_failures else "join()"
    options = asdict(join)
    defaults = asdict(Join(launch="as_needed" if join.kind == "vote" else "all"))
    if options.get("max") == options.get("min"):
        options["max"] = None
    written = [*map(group_text, options.pop("groups", ()))]
    if isinstance(join, JoinBest):
        enough = None if join.enough is None else f"{join.enough}".removesuffix(".0")
        options = {"score": join.scorer, **options, "scorer": None, "enough": enough, "min": join.min > 1 and join.min}
    written += [f"{name}={_option_text(value)}" for name, value in options.items() if value and name not in defaults]
    written += [
        f'{name}="{value}"' if isinstance(value, str) else f"{name}=seconds({value:.12g})"
        for name, default in defaults.items()
        if (value := options[name]) != default
    ]
    return f"{_METHODS[join.kind]}({', '.join(written)})"


def group_text(group: GroupRule) -> str:
    members = (name if count == 1 else f"{name}.times({count})" for name, count in Counter(group.members).items())
    return f"group({', '.join(members)})" + (f".priority({group.priority})" if group.priority else "")


def _option_text(value: Any) -> str:
    """A tuple holds pairs of a branch's name and its value."""
    if isinstance(value, tuple):
        return "{" + ", ".join(f"{name}: {_option_text(own)}" for name, own in value) + "}"
    return function_name(value) if callable(value) else f"{value}"


def _width(branches: list[AnalysedBranch]) -> int | None:
    return sum(branch.copies or 0 for branch in branches) or None
