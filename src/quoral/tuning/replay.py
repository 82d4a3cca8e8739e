"""Replays recorded answers through the engine's own vote rule. Every reported figure comes from here.

All panels see the same draws, so the differences between them are less noisy than their levels. A draw shuffles the
answers of each step.
"""

import heapq
import random
from collections.abc import Iterator, Sequence
from functools import cache, partial
from statistics import fmean

from msgspec import Struct

from quoral.tuning.answers import RecordedQuestion, Sample, Unit
from quoral.tuning.panels import Panel
from quoral.tuning.report import Role, Score
from quoral.tuning.statistics import paired_margin, share_interval
from quoral.tuning.transitions import Transitions

Draw = dict[str, list[Sample]]


class Replayed(Struct, frozen=True):
    """One launch."""

    winner: str | None
    calls: int
    cost: float
    latency: float


class QuestionMeans(Struct, frozen=True):
    """What a panel did on one question, as means over the draws."""

    calls: float
    cost: float
    latency: float
    decided: float
    right: float


class Replayer(Struct, frozen=True):
    """How launches are drawn and measured."""

    cost_unit: Unit
    latency_unit: Unit | None
    draws: int
    seed: int

    def draws_of(self, questions: Sequence[RecordedQuestion]) -> Iterator[list[Draw]]:
        """For each question, the orders in which its steps answer."""
        chance = random.Random(self.seed)
        for steps in (question.by_step() for question in questions):
            yield [{step: chance.sample(own, len(own)) for step, own in steps.items()} for _ in range(self.draws)]

    def run(self, questions: Sequence[RecordedQuestion], rows: Sequence[Sequence[Panel]]) -> list[list[QuestionMeans]]:
        """Each row names a panel for each question. Without a label, the first row's winner counts as right."""
        means: list[list[QuestionMeans]] = [[] for _ in rows]
        vote_of = cache(lambda panel: Transitions(panel.join, panel.branches))
        for question, draws, *panels in zip(questions, self.draws_of(questions), *rows, strict=True):
            launches = {panel: list(map(partial(self.launch, vote_of(panel)), draws)) for panel in set(panels)}
            expected = [question.gold or launch.winner for launch in launches[panels[0]]]
            for row, panel in zip(means, panels, strict=True):
                figures = (
                    (one.calls, one.cost, one.latency, one.winner is not None, one.winner == right)
                    for one, right in zip(launches[panel], expected, strict=True)
                )
                row.append(QuestionMeans(*map(fmean, zip(*figures, strict=True))))
        return means

    def launch(self, vote: Transitions, draw: Draw) -> Replayed:
        """A call that starts is charged in full, even if the vote ends before it does."""
        state, used = vote.begin(), dict.fromkeys(draw, 0)
        running: list[tuple[float, int, str | None]] = []
        numbers: dict[str, int] = {}
        now, cost = 0.0, 0.0
        while not state.is_decided:
            for index in state.starts:
                sample = draw[step := vote.branches[index]][used[step]]
                used[step] += 1
                heapq.heappush(running, (now + sample.amount(self.latency_unit), index, sample.key))
                cost += sample.amount(self.cost_unit)
            now, index, key = heapq.heappop(running)
            state = vote.after((index, None if key is None else numbers.setdefault(key, len(numbers))))
        return Replayed(None if state.winner is None else list(numbers)[state.winner], sum(used.values()), cost, now)

    def score(
        self, name: str, role: Role, panel: Panel, row: Sequence[QuestionMeans], reference: Sequence[QuestionMeans]
    ) -> Score:
        """The means of `row`, with its loss against `reference`."""
        decided = fmean(means.decided for means in row)
        counted = 1 if panel.or_plurality else decided
        accuracy = fmean(means.right for means in row) / (counted or 1)
        losses = [best.right - own.right for best, own in zip(reference, row, strict=True)]
        return Score(
            name=name,
            role=role,
            rule=panel.rule,
            panel=panel,
            calls=fmean(means.calls for means in row),
            cost=fmean(means.cost for means in row),
            latency=fmean(means.latency for means in row) if self.latency_unit else None,
            decided=100 * decided,
            accuracy=100 * accuracy,
            interval=share_interval(accuracy, counted * len(row)),
            loss=100 * (fmean(means.right for means in reference) - accuracy),
            margin=0.0 if row is reference else paired_margin(losses) if panel.or_plurality else None,
        )
