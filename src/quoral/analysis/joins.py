"""Checks a join against its launch, and writes it back as text."""

from collections import Counter

from msgspec.structs import replace

from quoral.analysis.analysis_pass import AnalysisPass
from quoral.analysis.branches import AnalysedBranch, Directory, name_of
from quoral.analysis.intake import Counting
from quoral.analysis.scope import Place
from quoral.core.joins import GroupRule, Join, JoinAll, JoinGroups, JoinQuorum, JoinVote
from quoral.flow import segments as s
from quoral.flow.functions import function_name
from quoral.rules.shortfall import describe_threshold
from quoral.rules.thresholds import is_reachable

MAX_COPIES = 1_000_000


def counting_of(join: Join, branches: list[AnalysedBranch]) -> Counting:
    is_quorum, is_vote = isinstance(join, JoinQuorum), isinstance(join, JoinVote)
    is_plain = isinstance(join, JoinAll) and not join.skips_failures
    counts_all = is_plain or (isinstance(join, JoinQuorum) and join.min == _width(branches))
    least = {
        branch: 0 if not counts_all or (is_plain and (branch.is_optional or branch.is_per_item)) else branch.copies or 0
        for branch in branches
    }
    return Counting(
        name="the vote" if is_vote else "the quorum" if is_quorum else "the join",
        least=least,
        picks_one=is_vote or (isinstance(join, JoinQuorum) and join.max == 1),
        is_vote=is_vote,
        has_failures=not is_plain,
    )


def with_weights(survey: AnalysisPass, joined: s.Joined, directory: Directory, place: Place) -> Join:
    if not isinstance(joined.join, JoinVote):
        return joined.join
    weights = {}
    for given, weight in joined.weights:
        if branch := directory.one(given):
            weights[branch.name] = weight
        else:
            message = f"there is a weight for {name_of(survey, given)}, which is not one branch of this launch"
            survey.report(
                place, "vote.unknown-weight", message, "key each weight by the step or sub-path that is listed"
            )
    return replace(joined.join, weights=tuple(weights.items()))


def check_join(survey: AnalysisPass, join: Join, branches: list[AnalysedBranch], place: Place) -> None:
    width = _width(branches)
    if width is not None and width > MAX_COPIES:
        if not branches[0].is_per_item:
            message = f"the launch lists {width:,} branches, and the limit is {MAX_COPIES:,}"
            survey.report(place, "flow.too-large", message, "use for_each over a list")
        width = None
    if isinstance(join, JoinQuorum) and width is not None and join.min > width:
        message = f"min={join.min}, but the launch has at most {width} {'branch' if width == 1 else 'branches'}"
        survey.report(place, "flow.quorum-impossible", message, "lower min, or launch more branches")
    if not isinstance(join, JoinVote):
        return
    for branch in branches:
        require_answer(survey, branch, "a vote", place)
    if width is not None and not is_reachable(join, [one.name for one in branches for _ in range(one.copies or 0)]):
        message = f"even if all {width} branches agreed, the vote would not have {describe_threshold(join)}"
        survey.report(place, "vote.unreachable", message, "lower the threshold, or launch more branches")


def require_answer(survey: AnalysisPass, branch: AnalysedBranch, purpose: str, place: Place) -> bool:
    if not branch.answer:
        message = f"{purpose} needs one answer from each branch, and {branch.name} gives none, or several values"
        survey.report_binding(place, "flow.no-answer", message, "end the branch with a step that returns its answer")
    return bool(branch.answer)


def group_members(
    survey: AnalysisPass, head: s.GroupHead, directory: Directory, place: Place
) -> Counter[AnalysedBranch]:
    """How many copies of each branch a group needs."""
    members: Counter[AnalysedBranch] = Counter()
    for member in head.members:
        if branch := directory.one(member.target):
            members[branch] += member.copies or 1
        else:
            message = f"the group lists {name_of(survey, member.target)}, which is not one branch of this launch"
            survey.report(place, "flow.quorum-impossible", message, "list the same step or sub-path in both")
            survey.is_blind = True
    for branch, needed in members.items():
        if needed > (launched := min(branch.copies or MAX_COPIES, MAX_COPIES)):
            message = f"the group needs {needed} copies of {branch.name}, but the launch runs {launched}"
            survey.report(place, "flow.quorum-impossible", message, f"launch {branch.name}.times({needed})")
            members[branch] = launched
    return members


def join_text(join: Join) -> str:
    """The join as a user would write it, without the options that have their defaults."""
    if isinstance(join, JoinAll):
        return 'join(failures="skip")' if join.skips_failures else "join()"
    if isinstance(join, JoinQuorum):
        method, options = "join_quorum", [f"min={join.min}", *[f"max={join.max}"] * (join.max != join.min)]
    elif isinstance(join, JoinGroups):
        method, options = "join_quorum_groups", list(map(group_text, join.groups))
    else:
        method, options = "join_vote", _vote_options(join)
    return f"{method}({', '.join([*options, *_early_options(join)])})"


def group_text(group: GroupRule) -> str:
    members = (name if count == 1 else f"{name}.times({count})" for name, count in Counter(group.members).items())
    return f"group({', '.join(members)})" + (f".priority({group.priority})" if group.priority else "")


def _vote_options(join: JoinVote) -> list[str]:
    weights = ", ".join(f"{name}: {weight}" for name, weight in join.weights)
    options = {
        "key": join.key and function_name(join.key),
        "agree": join.agree,
        "lead": join.lead,
        "confidence": join.confidence,
        "weights": weights and f"{{{weights}}}",
        "or_plurality": join.or_plurality,
    }
    return [f"{option}={value}" for option, value in options.items() if value]


def _early_options(join: Join) -> list[str]:
    default = Join(launch="as_needed" if isinstance(join, JoinVote) else "all")
    return [
        f'{option}="{value}"' if isinstance(value, str) else f"{option}=seconds({value:.12g})"
        for option in default.__struct_fields__
        if (value := getattr(join, option)) != getattr(default, option)
    ]


def _width(branches: list[AnalysedBranch]) -> int | None:
    return sum(branch.copies or 0 for branch in branches) or None
