"""Recorded answers, and the units in which they can be measured."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.errors import InputError

Unit = Literal["usd", "tokens", "seconds", "calls"]
Warn = Callable[[str], None]

_SHARE_LEFT_OUT = 0.1


class Sample(Struct, frozen=True):
    """One branch's recorded answer. Without a key it abstained, failed or was rejected."""

    key: str | None
    usd: float | None = None
    tokens: float | None = None
    seconds: float | None = None
    step: str = ""
    """Empty in a file that gives one list of answers."""

    def amount(self, unit: Unit | None) -> float:
        return 1.0 if unit is None or unit == "calls" else float(getattr(self, unit))


class RecordedQuestion(Struct, frozen=True):
    """The answers to one question, and the right key if it is known."""

    samples: tuple[Sample, ...]
    gold: str | None = None
    is_representative: bool = True
    """False if it got its label because its vote was contested."""

    def by_step(self) -> dict[str, list[Sample]]:
        steps = defaultdict(list)
        for sample in self.samples:
            steps[sample.step].append(sample)
        return steps


def first_recorded(questions: Sequence[RecordedQuestion], *units: Unit) -> Unit | None:
    """The first unit that every sample has, and that is not zero throughout."""
    for unit in units:
        amounts = [getattr(sample, unit) for question in questions for sample in question.samples]
        if None not in amounts and any(amounts):
            return unit
    return None


def usable_copies(questions: Sequence[RecordedQuestion], warn: Warn) -> dict[str, int]:
    """How often each step may be listed: as often as nearly every question has an answer of it."""
    counts = [Counter(sample.step for sample in question.samples) for question in questions]
    steps = list(dict.fromkeys(step for count in counts for step in count))
    copies = {}
    for step in steps:
        recorded = sorted(count[step] for count in counts if step in count)
        if 2 * len(recorded) < len(questions):
            warn(f"Left out {step!r}, which answered only {len(recorded):,} of {len(questions):,} questions.")
        else:
            copies[step] = recorded[int(len(recorded) * _SHARE_LEFT_OUT / len(steps))]
    if not copies:
        raise InputError("no step answered half of the questions; give each step one name in every row")
    return copies


def with_enough(questions: Sequence[RecordedQuestion], copies: Mapping[str, int]) -> list[RecordedQuestion]:
    """The questions that have so many answers of each step, without the answers of other steps."""
    return [
        replace(question, samples=tuple(sample for sample in question.samples if sample.step in copies))
        for question in questions
        if Counter(sample.step for sample in question.samples) >= Counter(copies)
    ]
