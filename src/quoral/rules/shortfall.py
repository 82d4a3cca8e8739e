"""Says why a join was not reached. It gives counts only, since a vote's keys are users' data."""

from quoral.core.joins import Join, JoinBest, JoinGroups, JoinQuorum, JoinVote
from quoral.rules.rule import Decision

_CAUSES = {
    "deadline": "the deadline passed",
    "exhausted": "every branch has ended",
    "unreachable": "too few branches are left",
    "fault": "a branch failed the launch",
}


def explain_shortfall(join: Join, decision: Decision, width: int) -> str:
    """One sentence, without a capital or a full stop, for a launch of `width` branches."""
    counted = f"{len(decision.answers)} of {width} counted"
    cause = _CAUSES[decision.reason] if width else "there was nothing to launch"
    if isinstance(join, JoinQuorum):
        return f"the quorum needs {join.min} {'answer' if join.min == 1 else 'answers'}, but {cause} ({counted})"
    if isinstance(join, JoinBest):
        needs = f"{join.min} scored {'answer' if join.min == 1 else 'answers'}"
        otherwise = f", or a score of {join.enough:g}" if join.enough is not None and join.min > 1 else ""
        return f"choosing the best needs {needs}{otherwise}, but {cause} ({counted})"
    if isinstance(join, JoinGroups):
        return f"no group is complete, and {cause} ({counted})"
    if isinstance(join, JoinVote):
        standings = f"{counted}{_standings(decision)}"
        return f"the vote needs {describe_threshold(join)}, but {cause} ({standings}){_advice(join, decision)}"
    return f"the join needs every answer, but {cause} ({counted})"


def describe_threshold(join: JoinVote) -> str:
    if join.confidence is not None:
        return f"a confidence of {join.confidence}"
    if join.lead is not None:
        return f"a lead of {join.lead:g}"
    return "a majority of the launch" if join.agree is None else f"{join.agree:g} to agree"


def _standings(decision: Decision) -> str:
    top = [
        f"{role} has {weight:g}"
        for role, (_, weight) in zip(("the leader", "the runner-up"), decision.tally, strict=False)
    ]
    abstained = [f"{decision.abstained} abstained"] if decision.abstained else []
    return "".join(f", {part}" for part in top + abstained)


def _advice(join: JoinVote, decision: Decision) -> str:
    voters = len(decision.answers) - decision.abstained
    is_yes_or_no = all(key in ("true", "false") for key, _ in decision.tally)
    if decision.reason == "fault" or voters < 2 or len(decision.tally) < voters or is_yes_or_no:
        return ""
    if join.key is None:
        return "; no two answers are equal, so pass key= to vote on the part that should agree"
    return "; no two answers are equal in their keys, so check that key= gives only the part that should agree"
