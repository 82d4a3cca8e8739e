"""Replays recorded answers through the vote rule, to compare thresholds without calling a model.

Every candidate sees the same draws, so the differences between them are less noisy than their levels. A draw
shuffles the copies of each step among that step's places in the list.
"""

import heapq
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Literal

from msgspec import Struct

from quoral.core.joins import JoinVote
from quoral.rules.make import make_rule
from quoral.rules.thresholds import is_reachable

Unit = Literal["usd", "tokens", "seconds", "calls"]
Threshold = Literal["agree", "lead", "confidence"]

_THRESHOLDS: dict[Threshold, tuple[float, ...]] = {
    "agree": (1, 2, 3, 5),
    "lead": (2, 3, 4, 5, 7),
    "confidence": (0.9, 0.95, 0.99),
}
_ANSWERS_TO_REPLAY = 200_000
_MOST_DRAWS = 200


class Sample(Struct, frozen=True):
    """One branch's recorded answer. Without a key it abstained, failed or was rejected."""

    key: str | None
    usd: float | None = None
    tokens: float | None = None
    seconds: float | None = None
    step: str = ""


class RecordedQuestion(Struct, frozen=True):
    """The answers to one question, and the right key if it is known."""

    samples: tuple[Sample, ...]
    gold: str | None = None


class Score(Struct, frozen=True, kw_only=True):
    """One rule's means for a question."""

    rule: str
    """The options of `.join_vote` that set its threshold."""
    calls: float
    cost: float
    latency: float | None
    accuracy: float
    """In percent; agreement with the full vote, when there are no gold answers."""
    loss: float
    """Points of accuracy below the full vote."""
    margin: float | None
    """Half the width of the loss's 95% interval, over questions."""


class Comparison(Struct, frozen=True, kw_only=True):
    """The scores of all candidate rules on the same questions."""

    questions: int
    width: int
    draws: int
    has_gold: bool
    cost_unit: Unit
    latency_unit: Unit | None
    scores: tuple[Score, ...]
    """The full vote first."""

    @property
    def measure(self) -> str:
        return "accuracy" if self.has_gold else "agreement"

    def label(self, score: Score) -> str:
        return f"full vote of {self.width}" if score is self.scores[0] else score.rule or "majority"

    def recommend(self, tolerated_loss: float) -> Score:
        """The cheapest rule within the loss. The full vote always is."""
        within = [score for score in self.scores if round(score.loss, 9) <= tolerated_loss]
        return min(within, key=lambda score: (score.cost, score.loss))


class _ReplayedCall(Struct, frozen=True):
    step: str
    key: str | None
    cost: float
    time: float


class _Outcome(Struct, frozen=True):
    winner: str | None
    calls: int
    cost: float
    latency: float


class _Totals:
    def __init__(self, questions: int) -> None:
        self.calls = self.cost = self.latency = 0.0
        self.right = [0] * questions

    def add(self, question: int, outcome: _Outcome, *, expected: str | None) -> None:
        self.calls += outcome.calls
        self.cost += outcome.cost
        self.latency += outcome.latency
        self.right[question] += outcome.winner == expected


def join_line(score: Score) -> str:
    """The code that uses the rule of `score`."""
    return f".join_vote({score.rule}{', ' if score.rule else ''}or_plurality=True)"


def compare(
    questions: Sequence[RecordedQuestion], *, width: int, draws: int | None = None, seed: int = 0
) -> Comparison:
    """Score every candidate on launches of `width` branches. Each question must have that many samples."""
    draws = draws or min(_MOST_DRAWS, math.ceil(_ANSWERS_TO_REPLAY / (len(questions) * width)))
    cost_unit = _first_recorded(questions, "usd", "tokens") or "calls"
    latency_unit = _first_recorded(questions, "seconds", "tokens")
    joins = dict(_candidates(width))
    totals = {rule: _Totals(len(questions)) for rule in joins}
    chance = random.Random(seed)
    for number, question in enumerate(questions):
        calls = [
            _ReplayedCall(s.step, s.key, _amount(s, cost_unit), _amount(s, latency_unit)) for s in question.samples
        ]
        for _ in range(draws):
            drawn = _draw(calls, width, chance.shuffle)
            outcomes = [_replay(join, drawn) for join in joins.values()]
            expected = outcomes[0].winner if question.gold is None else question.gold
            for total, outcome in zip(totals.values(), outcomes, strict=True):
                total.add(number, outcome, expected=expected)
    full = next(iter(totals.values()))
    return Comparison(
        questions=len(questions),
        width=width,
        draws=draws,
        has_gold=questions[0].gold is not None,
        cost_unit=cost_unit,
        latency_unit=latency_unit,
        scores=tuple(_score(rule, total, full, draws, latency_unit is not None) for rule, total in totals.items()),
    )


def _candidates(width: int) -> Iterator[tuple[str, JoinVote]]:
    """The full vote, the majority, and each threshold that the launch can reach."""
    options: list[dict[Threshold, float]] = [{"agree": width}, {}]
    options += [{name: value} for name, values in _THRESHOLDS.items() for value in values]
    for option in options:
        join = JoinVote(
            launch="as_needed",
            or_plurality=True,
            agree=option.get("agree"),
            lead=option.get("lead"),
            confidence=option.get("confidence"),
        )
        if is_reachable(join, [""] * width):
            yield "".join(f"{name}={value}" for name, value in option.items()), join


def _first_recorded(questions: Sequence[RecordedQuestion], *units: Unit) -> Unit | None:
    """The first unit that every sample has, and that is not zero throughout."""
    for unit in units:
        amounts = [getattr(sample, unit) for question in questions for sample in question.samples]
        if None not in amounts and any(amounts):
            return unit
    return None


def _amount(sample: Sample, unit: Unit | None) -> float:
    return 1.0 if unit in (None, "calls") else float(getattr(sample, str(unit)))


def _draw(
    calls: list[_ReplayedCall], width: int, shuffle: Callable[[list[_ReplayedCall]], None]
) -> list[_ReplayedCall]:
    copies = defaultdict(list)
    for call in calls:
        copies[call.step].append(call)
    for same_step in copies.values():
        shuffle(same_step)
    return [copies[call.step].pop() for call in calls[:width]]


def _replay(join: JoinVote, calls: list[_ReplayedCall]) -> _Outcome:
    rule = make_rule(join, [call.step for call in calls])
    running: list[tuple[float, int]] = []
    now, started, cost = 0.0, 0, 0.0
    while rule.decision is None:
        while (index := rule.wanted()) is not None:
            rule.started(index)
            heapq.heappush(running, (now + calls[index].time, index))
            started += 1
            cost += calls[index].cost
        now, index = heapq.heappop(running)
        rule.accepted(index, calls[index].key)
    return _Outcome(rule.decision.tally[0][0] if rule.decision.is_reached else None, started, cost, now)


def _score(rule: str, total: _Totals, full: _Totals, draws: int, has_latency: bool) -> Score:
    launches = len(total.right) * draws
    losses = [100 * (best - right) / draws for best, right in zip(full.right, total.right, strict=True)]
    return Score(
        rule=rule,
        calls=total.calls / launches,
        cost=total.cost / launches,
        latency=total.latency / launches if has_latency else None,
        accuracy=100 * sum(total.right) / launches,
        loss=fmean(losses),
        margin=1.96 * stdev(losses) / math.sqrt(len(losses)) if len(losses) > 1 else None,
    )
