"""Priority groups.

A group is open until it is complete, or until too few copies of one of its members are left. A complete
group wins as soon as no open group has a strictly higher priority, or at the deadline. Among complete
groups the highest priority wins, then the first completed, then the first listed. No priority ranks last.

As needed, only the leading groups start their members: the open ones of the highest priority. When all of
them wait on overdue branches, each such branch starts the next listed branch that could still change the
winner, and another when that one ends.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from quoral.core.joins import GroupRule, JoinGroups
from quoral.rules.roster import OVERDUE, RUNNING, WAITING, BaseRule
from quoral.rules.rule import Decision, Reason


class _MemberCopies:
    """All the copies of one step."""

    def __init__(self) -> None:
        self.counted = 0
        self.loads = [0, 0, 0, 0]
        self.queue: deque[int] = deque()

    def at_best(self, stages: Iterable[int]) -> int:
        """How many would be counted if all the copies at these stages answered."""
        return self.counted + sum(self.loads[stage] for stage in stages)


class _RankedGroup:
    def __init__(self, position: int, rule: GroupRule, members: dict[str, _MemberCopies]) -> None:
        self.position = position
        self.rank = math.inf if rule.priority is None else rule.priority
        self.places = {members.get(name) or _MemberCopies(): count for name, count in Counter(rule.members).items()}

    def is_filled_by(self, *stages: int) -> bool:
        return all(member.at_best(stages) >= count for member, count in self.places.items())

    def lacks(self, *stages: int) -> list[_MemberCopies]:
        return [member for member, count in self.places.items() if member.at_best(stages) < count]


class GroupsRule(BaseRule):
    def __init__(self, join: JoinGroups, names: Sequence[str]) -> None:
        super().__init__(len(names), is_as_needed=join.launch == "as_needed")
        members = {name: _MemberCopies() for name in dict.fromkeys(names)}
        self._members = [members[name] for name in names]
        for index, member in enumerate(self._members):
            member.queue.append(index)
            member.loads[WAITING] += 1
        self._open = [_RankedGroup(position, rule, members) for position, rule in enumerate(join.groups)]
        """Those that can still complete and would then beat `_best`."""
        self._best: _RankedGroup | None = None
        self._covers: dict[int, int] = {}
        """For each hedge, the overdue branch that started it."""
        self._judge()

    def bounds(self) -> tuple[int, None]:
        return min((sum(group.places.values()) for group in self._open), default=0), None

    def wanted(self) -> int | None:
        if not self._is_as_needed or self.decision is not None:
            return super().wanted()
        leading = self._leading()
        index = self._first_lacking(leading)
        if index is None and self._owed and not any(group.is_filled_by(RUNNING) for group in leading):
            return self._first_lacking(self._open)
        return index

    def expired(self) -> None:
        self._decide("deadline", otherwise="deadline")

    def _judge(self) -> None:
        if complete := [group for group in self._open if group.is_filled_by()]:
            self._best = min(complete, key=_rank)
        self._open = [group for group in self._open if self._can_win(group)]
        if not self._open:
            self._decide("enough", otherwise="unreachable")

    def _can_win(self, group: _RankedGroup) -> bool:
        is_beaten = self._best is not None and self._best.rank <= group.rank
        return not is_beaten and group.is_filled_by(WAITING, RUNNING, OVERDUE)

    def _decide(self, reason: Reason, *, otherwise: Reason) -> None:
        if self._best is None:
            self._fail(otherwise)
            return
        answers = tuple(index for index in self._answers if self._members[index] in self._best.places)
        self.decision = Decision(is_reached=True, reason=reason, answers=answers, group=self._best.position)

    def _leading(self) -> list[_RankedGroup]:
        highest = min(map(_rank, self._open))
        return [group for group in self._open if group.rank == highest]

    def _first_lacking(self, groups: list[_RankedGroup]) -> int | None:
        lacking = (member for group in groups for member in group.lacks(RUNNING) if member.loads[WAITING])
        return min(map(self._next_copy, lacking), default=None)

    def _next_copy(self, member: _MemberCopies) -> int:
        while self._stages[member.queue[0]] != WAITING:
            member.queue.popleft()
        return member.queue[0]

    def _is_spare(self, index: int) -> bool:
        return not any(self._members[index] in group.lacks(RUNNING, OVERDUE) for group in self._leading())

    def _hedge(self, slow: int, index: int) -> None:
        self._covers[index] = slow

    def _count(self, index: int, key: str | None) -> None:
        self._members[index].counted += 1

    def _move(self, index: int, stage: int, weight: int = 1) -> None:
        loads = self._members[index].loads
        loads[self._stages[index]] -= 1
        loads[stage] += 1
        super()._move(index, stage)

    def _end(self, index: int) -> None:
        slow = self._covers.pop(index, None)
        if slow is not None and self._stages[slow] == OVERDUE:
            self._owed.add(slow)
        super()._end(index)


def _rank(group: _RankedGroup) -> float:
    return group.rank
