"""The workflow that records a vote's answers."""

from typing import Any

from msgspec.structs import replace

from quoral.analysis.workflow import Workflow
from quoral.core.errors import UsageError
from quoral.core.joins import JoinRecordedVote, JoinVote
from quoral.flow.builders import Path
from quoral.flow.segments import Chain, Joined

_ANY_WIDTH = 10**9


def recording_of(workflow: Workflow[Any, Any]) -> Workflow[Any, Any]:
    """`workflow` up to its first vote, in which every branch runs to its end. Nothing after the vote runs.

    Raises `UsageError` unless a vote is on one of its main paths.
    """
    paths = [Path[Any, Any](chain).finish(None) for chain in map(_up_to_vote, workflow.chains) if chain]
    if not paths:
        raise UsageError(
            f"{workflow.name} has no .join_vote(...) on its main path. If the vote is inside a branch, a loop or a "
            "child, put it in a Workflow of its own and name that one"
        )
    plan = workflow.plan
    return Workflow(
        f"{workflow.name}-recording",
        *paths,
        version=plan.version,
        state=plan.state,
        max_depth=plan.max_depth,
        max_concurrent_executions=plan.max_concurrent_executions,
    )


def _up_to_vote(chain: Chain) -> Chain | None:
    kept = Chain(chain.head)
    for segment in chain.segments():
        if isinstance(segment, Joined) and isinstance(segment.join, JoinVote):
            # Only a unanimous launch meets this threshold. So the vote waits for every branch.
            fanout = segment.fanout
            width = _ANY_WIDTH if fanout.is_per_item else sum(member.copies or 1 for member in fanout.members)
            join = JoinRecordedVote(key=segment.join.key, agree=width, or_plurality=True, launch="all")
            return kept.plus(replace(segment, join=join, weights=()))
        kept = kept.plus(segment)
    return None
