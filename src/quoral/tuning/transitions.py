"""Remembers what the vote rule did after each sequence of answers, since replayed launches repeat few of them.

The rule only compares keys, so they are numbered in the order in which they first come. Questions with other keys then
share a sequence.
"""

from collections.abc import Sequence

from msgspec import Struct

from quoral.core.joins import JoinVote
from quoral.rules.make import make_rule

MOST_REMEMBERED = 5_000

Answer = tuple[int, int | None]
"""A branch's position, and the number of its key. `None` abstains."""


class VoteState(Struct, gc=False):
    """A vote after some answers."""

    starts: list[int]
    """The branches that the last answer started."""
    is_decided: bool
    winner: int | None
    following: dict[Answer, "VoteState"] = {}


class Transitions:
    """Of one vote. It follows one launch at a time."""

    def __init__(self, join: JoinVote, branches: Sequence[str]) -> None:
        self.branches = branches
        self._join = join
        self._room = MOST_REMEMBERED
        self._first = self._state = self._rule_state = self._restart_rule()
        self._answers: list[Answer] = []

    def begin(self) -> VoteState:
        self._state, self._answers = self._first, []
        return self._first

    def after(self, answer: Answer) -> VoteState:
        state = self._state.following.get(answer)
        if state is None:
            if self._rule_state is not self._state:
                self._restart_rule()
                for earlier in self._answers:
                    self._feed_rule(earlier)
            state = self._rule_state = self._feed_rule(answer)
            if self._room:
                self._room -= 1
                self._state.following[answer] = state
        self._answers.append(answer)
        self._state = state
        return state

    def _restart_rule(self) -> VoteState:
        self._rule = make_rule(self._join, self.branches)
        return self._reaction()

    def _feed_rule(self, answer: Answer) -> VoteState:
        index, number = answer
        self._rule.accepted(index, None if number is None else str(number))
        return self._reaction()

    def _reaction(self) -> VoteState:
        rule, starts = self._rule, []
        if (decision := rule.decision) is not None:
            return VoteState([], True, int(decision.tally[0][0]) if decision.is_reached else None)
        while (index := rule.wanted()) is not None:
            rule.started(index)
            starts.append(index)
        return VoteState(starts, False, None)
