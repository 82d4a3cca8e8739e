"""Finds a panel whose error rate is bounded, by learn-then-test.

A small part of the labelled questions puts panels in a sequence, from the one most likely to pass to the one that
decides the most. The other questions, which that search never saw, test the panels in that order, each with an exact
binomial test on one launch a question. Testing stops at the first failure. A panel with too high an error rate can only
be returned if the first such panel in the sequence passed. That happens with probability at most `DOUBT`, however many
panels were searched.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np

from quoral.tuning.panels import Panel
from quoral.tuning.replay import QuestionMeans
from quoral.tuning.search import frontier
from quoral.tuning.simulation import HALVES, Array, Simulator, Sweep
from quoral.tuning.statistics import binomial_tail

DOUBT = 0.1

_SEARCH_SHARE = 0.15
_FEWEST_FOR_SEARCH = 20
_LABELS_FOR_A_ROUND = 100
_PRIOR_LABELS = 60
_LABELS_FOR_A_BRANCH = 12
_WIDTHS = 4, 16
"""The widest panel to try with few labels, which can only tell the best few steps from the rest, and with many."""
_SMALLEST_GAIN = 0.02
_Z_OF_DOUBT, _Z_OF_POWER = 1.28, 0.84


def search_size(questions: int) -> int:
    """How many of the questions order the panels. Most go to the test, which needs them more."""
    return max(1, round(_SEARCH_SHARE * questions), min(_FEWEST_FOR_SEARCH, questions // 4))


def sequence(simulator: Simulator, max_error: float, width: int) -> list[Panel]:
    """The panels to test, in order. This only affects how much gets decided, never the guarantee."""
    labels = simulator.questions

    def measures(sweep: Sweep) -> tuple[Array, Array]:
        """Few labels cannot tell panels apart, so each error rate is pulled towards one that falls with the lead."""
        threshold = np.ceil(np.arange(1, sweep.decided.shape[2] + 1) / HALVES)
        listed = np.arange(1, sweep.decided.shape[1] + 1)[:, None]
        lead = np.stack(np.broadcast_arrays(threshold, np.maximum(1, 2 * threshold - listed)))
        wrong = labels * (sweep.decided - sweep.decided_right) + _PRIOR_LABELS * max_error * (0.5 + 0.5**lead)
        return wrong / (labels * sweep.decided + _PRIOR_LABELS), sweep.decided

    rounds = min(2, labels // _LABELS_FOR_A_ROUND)
    widest = int(np.clip(labels // _LABELS_FOR_A_BRANCH, *_WIDTHS))
    found = frontier(simulator, measures, min(width, widest), or_plurality=False, rounds=rounds)
    found = [candidate for candidate in found if candidate.high > 0] or found
    first = max(found, key=lambda candidate: (max_error - candidate.low) * math.sqrt(max(0, candidate.high)))
    steps = [first]
    for candidate in found:
        if candidate.high >= steps[-1].high + _SMALLEST_GAIN:
            steps.append(candidate)
    # A strict panel may decide every question of the small search sample, so lower thresholds are tested too.
    last = steps[-1].panel
    assert last.threshold is not None
    kind, threshold = last.threshold
    looser = [
        Panel(last.branches, (kind, less), last.weights, False) for less in range(math.ceil(threshold) - 1, 1, -1)
    ]
    alone = Panel((simulator.ranked()[0],), ("lead", 1), or_plurality=False)
    return list(dict.fromkeys([*(step.panel for step in steps), *looser, alone]))


def certified(rows: Iterable[Sequence[QuestionMeans]], max_error: float) -> int | None:
    """Of the rows that pass before one fails, the place of the cheapest that decides the most. Each has one draw."""

    def passes(row: Sequence[QuestionMeans]) -> bool:
        decided, wrong = _counts(row)
        return binomial_tail(wrong, decided, max_error) <= DOUBT

    merits = [(_counts(row)[0], -sum(means.cost for means in row)) for row in takewhile(passes, rows)]
    return merits.index(max(merits)) if merits else None


def more_labels(rows: Iterable[Sequence[QuestionMeans]], max_error: float, labels: int) -> int | None:
    """About how many more labels would let one of these panels pass four times in five, if it errs as it has."""
    needs = []
    for row in rows:
        decided, wrong = _counts(row)
        if decided and wrong < max_error * decided:
            # Smoothed, so that a sample without errors still gives a rate above zero.
            error = (wrong + 0.5) / (decided + 1 / max_error)
            spread = _Z_OF_DOUBT * math.sqrt(max_error * (1 - max_error)) + _Z_OF_POWER * math.sqrt(error * (1 - error))
            trials = max((spread / (max_error - error)) ** 2, fewest_trials(max_error))
            tested = math.ceil(trials * len(row) / decided)
            needs.append(tested + search_size(round(tested / (1 - _SEARCH_SHARE))))
    return int(float(f"{max(min(needs) - labels, labels / 4, 10):.2g}")) if needs else None


def fewest_trials(max_error: float) -> int:
    """How many decided questions the test needs if none is wrong."""
    return math.ceil(math.log(DOUBT) / math.log1p(-max_error))


def _counts(row: Sequence[QuestionMeans]) -> tuple[int, int]:
    decided = round(sum(means.decided for means in row))
    return decided, decided - round(sum(means.right for means in row))
