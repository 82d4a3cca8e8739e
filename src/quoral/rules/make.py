"""Picks the rule for a join."""

from collections.abc import Sequence

from quoral.core.joins import Join, JoinAll, JoinBest, JoinGroups, JoinQuorum, JoinVote
from quoral.rules.best import BestRule
from quoral.rules.counts import AllRule, QuorumRule
from quoral.rules.groups import GroupsRule
from quoral.rules.rule import Rule
from quoral.rules.votes import VoteRule


def make_rule(join: Join, names: Sequence[str]) -> Rule:
    """A new rule for one launch, given the name of the branch at each position."""
    if isinstance(join, JoinAll):
        return AllRule(join, len(names))
    if isinstance(join, JoinQuorum):
        return QuorumRule(join, len(names))
    if isinstance(join, JoinGroups):
        return GroupsRule(join, names)
    if isinstance(join, JoinBest):
        return BestRule(join, len(names))
    assert isinstance(join, JoinVote)
    return VoteRule(join, names)
