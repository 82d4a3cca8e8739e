"""When the top two keys of a vote are far enough apart.

Weights are counted in whole units, so that a sum is exact and does not depend on the order of answers.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache

from quoral.core.joins import JoinVote

_FINEST_WEIGHT = 10**9
_ROUNDING = 1e-9
"""Lets a confidence that is met exactly, such as 0.875 by two answers to none, pass in floating point."""


class Scale:
    """The weights of one launch and the test that its leader must pass."""

    def __init__(self, join: JoinVote, names: Sequence[str]) -> None:
        given = {name: _exact(weight) for name, weight in join.weights}
        self.unit = math.lcm(*(weight.denominator for weight in given.values()))
        """What a weight of 1 is counted as."""
        units = {name: int(weight * self.unit) for name, weight in given.items()}
        self.weights = [units.get(name, self.unit) for name in names]
        self.total = sum(self.weights)
        self.is_met = _test(join, self.unit, self.total)
        """Takes the weight of the leader and of the runner-up."""


def is_reachable(join: JoinVote, names: Sequence[str]) -> bool:
    """Whether a launch of these branches would meet the threshold if all of them agreed."""
    scale = Scale(join, names)
    return scale.is_met(scale.total, 0)


@lru_cache(maxsize=4096)
def is_confident(leader: float, runner_up: float, confidence: float) -> bool:
    """Whether the leader's true share of the top two is above one half with this probability.

    The doubt is the mass of Beta(leader + 1, runner_up + 1) below one half. It is a series whose terms shrink
    at a falling ratio, so each partial sum bounds it on both sides, and the loop ends once a bound decides.
    """
    if leader <= runner_up:
        return False
    allowed = (1 - confidence) * (1 + _ROUNDING)
    a, b = leader + 1, runner_up + 1
    term = math.exp(math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b) - (a + b) * math.log(2))
    doubt = 0.0
    while True:
        ratio = (a + b) / (2 * (a + 1))
        if doubt + term / (1 - ratio) <= allowed:
            return True
        doubt += term
        if doubt > allowed:
            return False
        term *= ratio
        a += 1


def _test(join: JoinVote, unit: int, total: int) -> Callable[[int, int], bool]:
    if (confidence := join.confidence) is not None:
        return lambda leader, runner_up: is_confident(leader / unit, runner_up / unit, confidence)
    if join.lead is not None:
        lead = math.ceil(_exact(join.lead) * unit)
        return lambda leader, runner_up: leader - runner_up >= lead
    agree = total // 2 + 1 if join.agree is None else math.ceil(_exact(join.agree) * unit)
    return lambda leader, runner_up: leader >= agree


@lru_cache(maxsize=1024)
def _exact(weight: float) -> Fraction:
    """The fraction that was meant: 1/10 for 0.1, and 1/3 for `1 / 3`."""
    return Fraction(weight).limit_denominator(_FINEST_WEIGHT) or Fraction(weight)
