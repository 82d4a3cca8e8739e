"""The join that takes the answer with the highest score.

An answer that reaches `enough` wins at once. Otherwise the best one wins when no branch is unfinished or at the
deadline, if `min` answers count; of tied answers, the one that is listed first. The launch fails as soon as neither can
happen. As needed, one branch runs at a time, since any one could reach `enough`; without `enough`, all are needed.
"""

import math
from decimal import Decimal
from numbers import Integral, Real

from quoral.core.joins import JoinBest
from quoral.rules.roster import BaseRule
from quoral.rules.rule import Decision, Reason


class BestRule(BaseRule):
    def __init__(self, join: JoinBest, width: int) -> None:
        super().__init__(width, is_as_needed=join.launch == "as_needed")
        self._enough = join.enough
        self._min = join.min
        self._scores: dict[int, float] = {}
        self._top = -math.inf
        self._judge()

    def bounds(self) -> tuple[int, None]:
        return self._min if self._enough is None else 1, None

    def expired(self) -> None:
        self._settle("deadline")

    def _count(self, index: int, key: str | None) -> None:
        assert key is not None
        self._scores[index] = int(key) if key.lstrip("-").isdecimal() else float(key)
        self._top = max(self._top, self._scores[index])

    def _judge(self) -> None:
        if self._enough is not None and self._top >= self._enough:
            self._pick("enough")
        elif self.counted + self._unfinished < self._min and not self._could_settle(self._unfinished):
            self._fail("unreachable")
        elif not self._unfinished:
            self._settle("exhausted")

    def _could_settle(self, load: int) -> bool:
        return self._enough is not None and load > 0

    def _settle(self, reason: Reason) -> None:
        if self.counted >= self._min:
            self._pick(reason)
        else:
            self._fail(reason)

    def _pick(self, reason: Reason) -> None:
        winner = min(index for index, score in self._scores.items() if score == self._top)
        self.decision = Decision(is_reached=True, reason=reason, answers=(winner,))


def checked_score(given: object) -> float:
    """What a scorer returned, as a score. Raises `TypeError` or `ValueError` if it could not be ranked."""
    if isinstance(given, bool) or not isinstance(given, Real | Decimal):
        raise TypeError(f"it returned {type(given).__name__}, not a number")
    if math.isnan(score := float(given)):
        raise ValueError("it returned NaN, which cannot be ranked")
    if isinstance(given, Integral) and int(given) != score:  # A float would round a time in nanoseconds.
        return int(given)
    return score
