"""Finds the panels that no other beats on two measures at once, such as cost and accuracy.

The search grows short patterns of steps. A pattern is listed in rotation, or once with its last step repeated, as in a
cascade. It starts from each step alone and from the most accurate steps together. Each round takes the patterns that
have a panel on the frontier, and tries one more step at either end and a heavier vote for each member. Few rounds and
coarse weights are deliberate: a finer search fits the labels better and new questions worse.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, cycle, islice, repeat

import numpy as np
from msgspec import Struct

from quoral.tuning.panels import Panel
from quoral.tuning.simulation import Array, Lineup, Simulator, Sweep

Measures = Callable[[Sweep], tuple[Array, Array]]
"""Gives what should be low, and what should be high."""

_ROUNDS = 2
_PATTERNS_IN_A_ROUND = 120
_MOST_STEPS = 8
_WIDTH = 12
_HIGHEST_THRESHOLD = 12
_HEAVIER = (1.5, 2)


class Candidate(Struct, frozen=True):
    """A panel, with its two measures on the questions that were searched."""

    panel: Panel
    low: float
    high: float


class _Pattern(Struct, frozen=True):
    steps: tuple[str, ...]
    weights: tuple[tuple[str, float], ...] = ()
    is_cascade: bool = False
    width: int = _WIDTH

    def lineup(self, copies: Mapping[str, int], width: int) -> Lineup:
        rest = repeat(self.steps[-1]) if self.is_cascade else cycle(self.steps)
        used: Counter[str] = Counter()
        branches = []
        for step in islice(chain(self.steps, rest), self.width * len(self.steps)):
            used[step] += 1
            if used[step] <= copies[step]:
                branches.append(step)
        return Lineup(tuple(branches[: min(width, self.width)]), self.weights)

    def neighbours(self, steps: Sequence[str]) -> Iterator["_Pattern"]:
        for step in dict.fromkeys(self.steps) if len(set(self.steps)) > 1 else ():
            for weight in _HEAVIER:
                weights = tuple(sorted({**dict(self.weights), step: weight}.items()))
                yield _Pattern(self.steps, weights, self.is_cascade)
        for step in steps:
            yield _Pattern((*self.steps, step), self.weights)
            yield _Pattern((step, *self.steps), self.weights, self.is_cascade)
            yield _Pattern((*self.steps, step), self.weights, is_cascade=True)


def frontier(
    simulator: Simulator, measures: Measures, width: int, *, or_plurality: bool, rounds: int = _ROUNDS
) -> list[Candidate]:
    """The panels found, of at most `width` branches, that no other beats, in rising order of both measures."""
    copies = simulator.copies
    swept: dict[Lineup, tuple[_Pattern, Array]] = {}

    def explore(patterns: Iterator[_Pattern], most: int) -> list[tuple[Lineup, Array]]:
        most += len(swept)
        for pattern in patterns:
            if len(swept) < most and (lineup := pattern.lineup(copies, width)) not in swept:
                sweep = simulator.sweep(lineup, _HIGHEST_THRESHOLD)
                low, high = (measure[sweep.is_reachable] for measure in measures(sweep))
                swept[lineup] = pattern, _unbeaten(np.column_stack([low, high, np.argwhere(sweep.is_reachable)]))
        lineups = list(swept)
        rows = [np.insert(found, 5, number, axis=1) for number, (_, found) in enumerate(swept.values())]
        return [(lineups[int(row[5])], row) for row in _unbeaten(np.concatenate(rows))]

    ranked, price = simulator.ranked(), {step: simulator.price(step) for step in copies}
    cheapest = sorted(ranked, key=price.__getitem__)
    seeds = [_Pattern((step,), width=copies[step]) for step in ranked]
    for size in range(2, min(len(ranked), _MOST_STEPS) + 1):
        seeds.append(_Pattern(tuple(sorted(ranked[:size], key=price.__getitem__)), width=2 * _WIDTH))
    seeds.append(_Pattern(tuple(cheapest), width=sum(copies.values())))
    best = explore(iter(seeds), len(seeds))

    useful = list(dict.fromkeys(chain.from_iterable(zip(ranked, cheapest, strict=True))))[:_MOST_STEPS]
    for _ in range(rounds):
        parents = Counter(swept[lineup][0] for lineup, _ in best)
        families = [list(pattern.neighbours(useful)) for pattern, _ in parents.most_common()]
        in_turn = sorted((at, rank) for rank, family in enumerate(families) for at in range(len(family)))
        best = explore((families[rank][at] for at, rank in in_turn), _PATTERNS_IN_A_ROUND)
    return [
        Candidate(lineup.panel(int(kind), int(last) + 1, int(level), or_plurality=or_plurality), low, high)
        for lineup, (low, high, kind, last, level, _) in best
    ]


def _unbeaten(rows: Array) -> Array:
    """The rows whose second column is higher than in every row with a lower first. Of equals, the narrowest."""
    low, high = rows[:, 0].astype(np.float32), rows[:, 1].round(6)
    order = np.lexsort((rows[:, 3], -high, low))
    return np.asarray(rows[order[high[order] > np.maximum.accumulate(np.append(-np.inf, high[order]))[:-1]]])
