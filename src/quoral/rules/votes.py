"""Votes.

A vote is won when its leading key meets the threshold, and lost when it could not do so even with every
unfinished branch. With `or_plurality` it goes on instead, and takes the leader once no branch is unfinished
or at the deadline; of tied keys, the one whose first answer is listed first.

As needed, a branch starts only when the answers before it in the list cannot settle the vote, whatever the
running ones say. A loop that asks one branch at a time would therefore make that call too.
"""

from collections.abc import Sequence
from itertools import accumulate

from quoral.core.joins import JoinRecordedVote, JoinVote
from quoral.rules.roster import ENDED, RUNNING, WAITING, BaseRule
from quoral.rules.rule import Decision, Reason
from quoral.rules.thresholds import Scale


class VoteRule(BaseRule):
    def __init__(self, join: JoinVote, names: Sequence[str]) -> None:
        super().__init__(len(names), is_as_needed=join.launch == "as_needed")
        self._scale = Scale(join, names)
        self._loads[WAITING] = self._scale.total
        self._or_plurality = join.or_plurality
        self._fewest_for_plurality = len(names) if isinstance(join, JoinRecordedVote) else 0
        self._follows_list = self._is_as_needed and join.deadline is None and join.hedge_after is None
        self._tally: dict[str, int] = {}
        self._firsts: dict[str, int] = {}
        """Each key's first answer in listed order."""
        self._abstained = 0
        self._leader: str | None = None
        self._top = 0
        self._second = 0
        self._judge()

    def bounds(self) -> tuple[int, None]:
        unanimous = enumerate(accumulate(sorted(self._scale.weights, reverse=True)), 1)
        return next(
            (count for count, weight in unanimous if self._or_plurality or self._scale.is_met(weight, 0)), 1
        ), None

    def expired(self) -> None:
        self._settle("deadline")

    def _judge(self) -> None:
        # A heavy answer can overtake lighter ones listed before it, which the one-at-a-time loop hears first.
        dissent = self._loads[RUNNING] if self._follows_list else 0
        if self._scale.is_met(self._top, self._second + dissent):
            self._decide("enough", self._leader)
        elif not self._unfinished:
            self._settle("exhausted")
        elif not self._or_plurality and not self._could_settle(self._scale.total - self._loads[ENDED]):
            self._fail("unreachable")

    def _could_settle(self, load: int) -> bool:
        return self._scale.is_met(self._top + load, self._second)

    def _count(self, index: int, key: str | None) -> None:
        if key is None:
            self._abstained += 1
            return
        weight = self._tally[key] = self._tally.get(key, 0) + self._scale.weights[index]
        self._firsts[key] = min(index, self._firsts.get(key, index))
        if key == self._leader:
            self._top = weight
        elif weight > self._top:
            self._leader, self._top, self._second = key, weight, self._top
        elif weight > self._second:
            self._second = weight

    def _move(self, index: int, stage: int, weight: int = 1) -> None:
        super()._move(index, stage, self._scale.weights[index])

    def _settle(self, reason: Reason) -> None:
        """End a vote whose threshold was not met."""
        has_plurality = self._or_plurality and self._tally and self.counted >= self._fewest_for_plurality
        self._decide(reason, min(self._tally, key=self._standing) if has_plurality else None)

    def _fail(self, reason: Reason) -> None:
        self._decide(reason, None)

    def _decide(self, reason: Reason, winner: str | None) -> None:
        keys = sorted(self._tally, key=lambda key: (key != winner, self._standing(key)))
        self.decision = Decision(
            is_reached=winner is not None,
            reason=reason,
            answers=tuple(self._answers) if winner is None else (self._firsts[winner],),
            tally=tuple((key, self._tally[key] / self._scale.unit) for key in keys),
            abstained=self._abstained,
            is_plurality=winner is not None and reason != "enough",
        )

    def _standing(self, key: str) -> tuple[int, int]:
        return -self._tally[key], self._firsts[key]
