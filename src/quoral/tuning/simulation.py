"""The vote rule on arrays, fast enough to score many thousands of panels.

A vote that launches as needed has the winner of a loop that asks one branch at a time, and with `or_plurality` also
its calls. That loop reaches a branch exactly when the highest lead so far is below the threshold. So one pass over a
list of branches scores every threshold and every prefix of the list: what each branch adds, in cost and in accuracy,
is summed by the highest lead before it. For `agree` the leader's weight takes the place of its lead.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from quoral.tuning.answers import RecordedQuestion, Unit
from quoral.tuning.panels import Panel, Threshold

Array = NDArray[Any]

HALVES = 2
"""Weights and thresholds are multiples of one half, and are counted in halves so that sums are exact."""
KINDS: tuple[Threshold, ...] = ("lead", "agree")


class Lineup(Struct, frozen=True):
    """Branches and weights without a threshold."""

    branches: tuple[str, ...]
    weights: tuple[tuple[str, float], ...] = ()

    def panel(self, kind: int, width: int, level: int, *, or_plurality: bool) -> Panel:
        """The panel that is at `[kind, width - 1, level]` in this lineup's `Sweep`."""
        branches, threshold = self.branches[:width], (level + 1) / HALVES
        weights = {step: weight for step, weight in self.weights if step in branches}
        if len(set(branches)) == 1 or len({weights.get(step, 1) for step in branches}) == 1:
            threshold, weights = float(math.ceil(threshold / weights.get(branches[0], 1))), {}
        whole = int(threshold) if threshold.is_integer() else threshold
        return Panel(branches, (KINDS[kind], whole), tuple(weights.items()), or_plurality)


class Sweep(Struct, frozen=True):
    """Means over launches, by the kind of threshold, the last branch kept, and the threshold in halves less 1."""

    cost: Array
    """With `or_plurality`. A vote without it gives up once it is lost, so it costs at most this."""
    accuracy: Array
    """With `or_plurality`."""
    decided: Array
    """The share of launches that meet the threshold."""
    decided_right: Array
    is_reachable: Array


class Simulator:
    """Seeded launches on recorded answers. Every lineup sees the same ones, so differences have little noise."""

    def __init__(
        self,
        questions: Sequence[RecordedQuestion],
        credits: Sequence[Mapping[str, float]],
        copies: Mapping[str, int],
        unit: Unit,
        seed: int,
        launches: int = 3000,
    ) -> None:
        """`credits` says, for each question, how much of a right answer each key counts as."""
        draws = math.ceil(launches / len(questions)) if len(questions[0].samples) > len(copies) else 1
        self.copies = copies
        self.questions = len(questions)
        self._launches = np.arange(len(questions) * draws)
        chance = np.random.default_rng(abs(seed))
        drawn: dict[str, list[Array]] = {step: [] for step in copies}
        self._most_keys = 1
        for question, credit in zip(questions, credits, strict=True):
            numbers: dict[str | None, int] = {None: 0}
            for step, samples in question.by_step().items():
                rows = [
                    (numbers.setdefault(s.key, len(numbers)), s.amount(unit), credit.get(s.key or "", 0))
                    for s in samples
                ]
                order = chance.random((len(rows), draws)).argsort(axis=0)[: copies[step]]
                drawn[step].append(np.array(rows, np.float32).T[:, order])
            self._most_keys = max(self._most_keys, len(numbers))
        self._answers = {step: np.concatenate(parts, axis=2) for step, parts in drawn.items()}
        """For each step: key number, cost and credit, by copy and launch. Key 0 abstains."""

    def price(self, step: str) -> float:
        """The mean cost of one call."""
        return float(self._answers[step][1].mean(dtype=float))

    def ranked(self) -> list[str]:
        """The steps, the most accurate first, and of equals the cheapest."""
        return sorted(self.copies, key=lambda step: (-self._answers[step][2].mean(dtype=float), self.price(step)))

    def sweep(self, lineup: Lineup, highest: float) -> Sweep:
        """Score each prefix of `lineup` under each threshold up to `highest`."""
        cost, credit, peaks, weights = self._run(lineup)
        width, levels = len(weights), int(highest * HALVES)
        gain = np.diff(credit, axis=0, prepend=0)

        def below(cells: Array, values: Array | None) -> Array:
            """For each branch and threshold, the mean of `values` in the launches that are below the threshold."""
            sums = np.bincount(cells.ravel(), None if values is None else values.ravel(), width * (levels + 1))
            return np.asarray(sums.reshape(width, -1)[:, :-1].cumsum(axis=1) / len(self._launches))

        figures, rows = [], np.arange(width)[:, None] * (levels + 1)
        for peak in peaks:
            cells = np.minimum(peak, levels)
            before, after = cells[:-1] + rows, cells[1:] + rows
            accuracy = below(before, gain).cumsum(axis=0)
            figures.append(
                (below(before, cost).cumsum(axis=0), accuracy, 1 - below(after, None), accuracy - below(after, credit))
            )
        is_reachable = weights.cumsum()[:, None] > np.arange(levels)
        return Sweep(*np.stack(figures, axis=1), is_reachable=np.stack([is_reachable] * len(KINDS)))  # type: ignore[misc]

    def credit_by_question(self, panel: Panel) -> Array:
        """The mean credit that a panel with `or_plurality` gets on each question."""
        assert panel.threshold is not None
        kind, threshold = panel.threshold
        _, credit, peaks, _ = self._run(Lineup(panel.branches, panel.weights))
        last = (peaks[KINDS.index(kind)][1:-1] < threshold * HALVES).sum(axis=0)
        return np.asarray(credit[last, self._launches].reshape(self.questions, -1).mean(axis=1))

    def _run(self, lineup: Lineup) -> tuple[Array, Array, list[Array], Array]:
        """By branch and launch: the cost, the leader's credit, and the peak so far of each kind; then the weights.

        A key's standing is its weight in the high bits, and in the low bits how early its first answer is listed.
        The highest standing is therefore the leader, ties included. The peaks begin with a row for the start.
        """
        width, given = len(lineup.branches), dict(lineup.weights)
        weights = np.array([given.get(step, 1) * HALVES for step in lineup.branches], np.int32)
        bits = width.bit_length()
        low = (1 << bits) - 1
        kind = np.min_scalar_type(-((int(weights.sum()) + 1) << bits))
        cost, credit = np.empty((width, len(self._launches))), np.zeros((width + 1, len(self._launches)))
        best, second, lead = np.zeros((3, width + 1, len(self._launches)), kind)
        standings, starts = np.zeros(len(self._launches) * self._most_keys, kind), self._launches * self._most_keys
        used: Counter[str] = Counter()
        for at, step in enumerate(lineup.branches):
            key, cost[at], own_credit = self._answers[step][:, used[step]]
            used[step] += 1
            cells = starts + key.astype(np.intp)
            own = (np.maximum(standings[cells], low - at) + (int(weights[at]) << bits)) * (key > 0)
            standings[cells] = own
            is_rival = (own ^ best[at]) & low != 0
            np.maximum(second[at], np.minimum(own, best[at]) * is_rival, out=second[at + 1])
            np.maximum(best[at], own, out=best[at + 1])
            np.maximum(lead[at], (best[at + 1] >> bits) - (second[at + 1] >> bits), out=lead[at + 1])
            credit[at + 1] = credit[at] + (own_credit - credit[at]) * (own > best[at])
        return cost, credit[1:], [lead, best >> bits], weights
