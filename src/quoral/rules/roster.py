"""The bookkeeping that all join rules share: where each branch stands, and which one to start next.

A branch goes from `WAITING` to `RUNNING` to `ENDED`, by way of `OVERDUE` if it is slow enough to hedge.
An as-needed launch starts the next listed branch while those that are `RUNNING` could not settle it even
if they all answered at best. An overdue branch may still answer, but nothing relies on it any more, and
it is owed one more start.
"""

from abc import abstractmethod

from quoral.rules.rule import Decision, Reason, Rule

WAITING, RUNNING, OVERDUE, ENDED = range(4)


class BaseRule(Rule):
    """A rule that says only when it is decided (`_judge`) and how much it needs in flight (`_could_settle`)."""

    def __init__(self, width: int, *, is_as_needed: bool = False) -> None:
        self.decision = None
        self.counted = 0
        self._is_as_needed = is_as_needed
        self._stages = bytearray(width)
        self._loads = [width, 0, 0, 0]
        """The weight of the branches at each stage."""
        self._unfinished = width
        self._cursor = 0
        self._answers: list[int] = []
        """In counting order."""
        self._owed: set[int] = set()
        """The overdue branches that have yet to start their hedge."""

    @property
    def has_unstarted(self) -> bool:
        return self._loads[WAITING] > 0

    def wanted(self) -> int | None:
        if self.decision is not None or self._cursor == len(self._stages):
            return None
        if self._is_as_needed and not self._owed and self._could_settle(self._loads[RUNNING]):
            return None
        if (index := self._stages.find(WAITING, self._cursor)) < 0:
            self._cursor = len(self._stages)
            return None
        self._cursor = index
        return index

    def started(self, index: int) -> bool:
        if self._stages[index] != WAITING:
            return False
        is_hedge = self._is_as_needed and self._loads[OVERDUE] > 0 and self._is_spare(index)
        if is_hedge and self._owed:
            self._hedge(self._owed.pop(), index)
        self._move(index, RUNNING)
        return is_hedge

    def accepted(self, index: int, key: str | None = None) -> None:
        self.counted += 1
        self._answers.append(index)
        self._count(index, key)
        self._end(index)

    def dropped(self, index: int) -> None:
        self._end(index)

    def overdue(self, index: int) -> None:
        if self._stages[index] == RUNNING:
            self._move(index, OVERDUE)
            self._owed.add(index)

    def expired(self) -> None:
        self._fail("deadline")

    def faulted(self) -> None:
        self._fail("fault")

    @abstractmethod
    def _judge(self) -> None:
        """Set `decision` if the outcome is fixed."""

    def _could_settle(self, load: int) -> bool:
        """Whether answers of this much weight could decide the launch."""
        return False

    def _is_spare(self, index: int) -> bool:
        """Whether the launch would not need this branch if the overdue ones could be relied on."""
        return self._could_settle(self._loads[RUNNING] + self._loads[OVERDUE])

    def _hedge(self, slow: int, index: int) -> None:
        """Branch `index` starts because `slow` is overdue."""

    def _count(self, index: int, key: str | None) -> None:
        """Note an answer beyond its place in the counting order."""

    def _move(self, index: int, stage: int, weight: int = 1) -> None:
        self._loads[self._stages[index]] -= weight
        self._loads[stage] += weight
        self._stages[index] = stage

    def _end(self, index: int) -> None:
        self._move(index, ENDED)
        self._unfinished -= 1
        if self._owed:
            self._owed.discard(index)
        self._judge()

    def _fail(self, reason: Reason) -> None:
        self.decision = Decision(is_reached=False, reason=reason, answers=tuple(self._answers))
