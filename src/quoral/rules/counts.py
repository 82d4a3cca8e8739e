"""The joins that count answers, whatever they say.

`.join()` is decided when no branch is unfinished, and lists its answers in listed order. A quorum lists
them in counting order, and is decided at the first of: `max` counted; counted plus unfinished below `min`;
none unfinished; the deadline.
"""

from quoral.core.joins import JoinAll, JoinQuorum
from quoral.rules.roster import BaseRule
from quoral.rules.rule import Decision, Reason


class AllRule(BaseRule):
    def __init__(self, join: JoinAll, width: int) -> None:
        super().__init__(width)
        self._fewest = 0 if join.skips_failures else width
        self._judge()

    def bounds(self) -> tuple[int, None]:
        return self._fewest, None

    def _judge(self) -> None:
        if not self._unfinished:
            self.decision = Decision(is_reached=True, reason="exhausted", answers=tuple(sorted(self._answers)))

    def _fail(self, reason: Reason) -> None:
        self._answers.sort()
        super()._fail(reason)


class QuorumRule(BaseRule):
    def __init__(self, join: JoinQuorum, width: int) -> None:
        super().__init__(width, is_as_needed=join.launch == "as_needed")
        self._min = join.min
        self._max = join.max
        self._judge()

    def bounds(self) -> tuple[int, int]:
        return self._min, self._max

    def expired(self) -> None:
        self._decide("deadline")

    def _judge(self) -> None:
        if self.counted >= self._max:
            self._decide("enough")
        elif self.counted + self._unfinished < self._min:
            self._decide("unreachable")
        elif not self._unfinished:
            self._decide("exhausted")

    def _could_settle(self, load: int) -> bool:
        return self.counted + load >= self._max

    def _decide(self, reason: Reason) -> None:
        self.decision = Decision(is_reached=self.counted >= self._min, reason=reason, answers=tuple(self._answers))
