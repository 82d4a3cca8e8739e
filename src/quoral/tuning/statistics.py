"""Intervals and the binomial test."""

import math
from collections.abc import Sequence

_Z_95 = 1.96


def share_interval(share: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval, in percent, for a share of `count` questions."""
    if not count:
        return 0.0, 100.0
    pull = _Z_95**2 / count
    reach = math.sqrt(pull * max(0, share * (1 - share)) + pull**2 / 4)
    return 100 * max(0, share + pull / 2 - reach) / (1 + pull), 100 * min(1, (share + pull / 2 + reach) / (1 + pull))


def paired_margin(differences: Sequence[float]) -> float:
    """Half the width, in points, of the 95% interval of a mean of differences between -1 and 1.

    Half a question is added to each of the four cells (Agresti and Min), so that few questions never look certain.
    """
    count = len(differences) + 2
    squares = 1 + sum(difference**2 for difference in differences) - sum(differences) ** 2 / count
    return 100 * _Z_95 * math.sqrt(squares) / count


def paired_interval(gains: Sequence[int]) -> tuple[float, float]:
    """The 95% interval, in points, of a mean of gains that are each -1, 0 or 1.

    It is Agresti and Min's, widened to hold the mean itself, and to hold 0 unless the exact sign test rejects that.
    """
    centre, margin = 100 * sum(gains) / (len(gains) + 2), paired_margin(gains)
    ends = [centre - margin, centre + margin, 100 * sum(gains) / len(gains)]
    up, down = gains.count(1), gains.count(-1)
    if 2 * binomial_tail(min(up, down), up + down, 0.5) > 0.05:
        ends.append(0.0)
    return max(-100.0, min(ends)), min(100.0, max(ends))


def binomial_tail(most: int, trials: int, rate: float) -> float:
    """The probability of at most `most` events in `trials`."""
    ways = math.lgamma(trials + 1)
    return sum(
        math.exp(
            ways
            - math.lgamma(k + 1)
            - math.lgamma(trials - k + 1)
            + k * math.log(rate)
            + (trials - k) * math.log1p(-rate)
        )
        for k in range(most + 1)
    )
