"""Picks the rule for a join."""

from collections.abc import Sequence
from itertools import accumulate

from quoral.core.joins import Join, JoinAll, JoinGroups, JoinQuorum
from quoral.rules.counts import AllRule, QuorumRule
from quoral.rules.groups import GroupsRule
from quoral.rules.rule import Rule
from quoral.rules.thresholds import Scale
from quoral.rules.votes import VoteRule


def make_rule(join: Join, names: Sequence[str]) -> Rule:
    """A new rule for one launch, given the name of the branch at each position."""
    if isinstance(join, JoinAll):
        return AllRule(len(names))
    if isinstance(join, JoinQuorum):
        return QuorumRule(join, len(names))
    if isinstance(join, JoinGroups):
        return GroupsRule(join, names)
    return VoteRule(join, names)


def answer_bounds(join: Join, names: Sequence[str]) -> tuple[int, int | None]:
    """The fewest counted answers that could meet `join`, and how many decide it whatever they say, if any do."""
    if isinstance(join, JoinAll):
        return 0 if join.skips_failures else len(names), None
    if isinstance(join, JoinQuorum):
        return join.min, join.max
    if isinstance(join, JoinGroups):
        return min(len(group.members) for group in join.groups), None
    if join.or_plurality:
        return 1, None
    scale = Scale(join, names)
    unanimous = accumulate(sorted(scale.weights, reverse=True))
    return next((count for count, weight in enumerate(unanimous, 1) if scale.is_met(weight, 0)), len(names)), None
