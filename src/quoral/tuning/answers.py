"""Recorded answers, and the units in which they can be measured."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.errors import InputError

Unit = Literal["usd", "tokens", "seconds", "calls"]
Warn = Callable[[str], None]

_SHARE_WITH_TOO_FEW = 0.1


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
    bias: str = ""
    """Why the questions are not a random sample, if they are known not to be."""
    source: str = ""
    """Its row or execution, for messages."""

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


def with_gaps_filled(questions: Sequence[RecordedQuestion], warn: Warn) -> list[RecordedQuestion]:
    """A missing price, count of tokens or duration becomes its step's mean, if every step has one."""
    steps = RecordedQuestion(tuple(sample for question in questions for sample in question.samples)).by_step()
    filled, has_cost = list(questions), False
    for unit in ("usd", "tokens", "seconds"):
        means = {step: _mean_amount(samples, unit) for step, samples in steps.items()}
        if not any(means.values()):
            continue
        is_cost = unit != "seconds" and not has_cost
        if unknown := [step for step, mean in means.items() if mean is None]:
            if is_cost:
                warn(f"Cost is not in {unit}, because no answer of {', '.join(map(repr, unknown))} has that figure.")
            continue
        has_cost = True
        gaps = [sample for samples in steps.values() for sample in samples if getattr(sample, unit) is None]
        if is_cost and (count := sum(sample.key is not None for sample in gaps)):
            warn(f"The cost in {unit} is missing from {count:,} of the answers. Each counts as its step's mean.")
        if gaps:
            filled = [replace(one, samples=tuple(_filled(s, unit, means) for s in one.samples)) for one in filled]
    return filled


def _mean_amount(samples: Sequence[Sample], unit: str) -> float | None:
    """Abstentions are left out, since a call that failed is free even if its model has no price."""
    answered = [getattr(sample, unit) for sample in samples if sample.key is not None]
    known = [amount for amount in answered if amount is not None]
    return fmean(known) if known else None if answered else 0.0


def _filled(sample: Sample, unit: str, means: Mapping[str, float | None]) -> Sample:
    return replace(sample, **{unit: means[sample.step]}) if getattr(sample, unit) is None else sample


def usable_copies(questions: Sequence[RecordedQuestion], warn: Warn) -> dict[str, int]:
    """How often each step may be listed: as often as nearly every question has an answer of it."""
    steps, copies = _answer_counts(questions), {}
    for step, recorded in steps.items():
        if 2 * len(recorded) < len(questions):
            warn(f"Left out {step!r}, which answered only {len(recorded):,} of {len(questions):,} questions.")
        else:
            copies[step] = recorded[int(len(recorded) * _SHARE_WITH_TOO_FEW / len(steps))]
    if not copies:
        raise InputError("no step answered half of the questions; give each step one name in every row")
    return copies


def complete_copies(questions: Sequence[RecordedQuestion], warn: Warn) -> dict[str, int]:
    """How often every question has an answer of each step. An error bound can neither skip nor guess the others."""
    copies, advice = {}, "Record the missing answers, or write null for each one that it could not give"
    for step, recorded in _answer_counts(questions).items():
        if len(recorded) < len(questions):
            warn(f"Left out {step!r}, which answered only {len(recorded):,} of {len(questions):,} questions. {advice}.")
            continue
        copies[step] = recorded[0]
        if recorded[0] < recorded[len(recorded) // 2]:
            warn(f"Some questions have only {recorded[0]:,} of the answers of {step or 'the step'}. {advice}.")
    if not copies:
        raise InputError(f"--max-error needs a step that answered every question. {advice}")
    return copies


def _answer_counts(questions: Sequence[RecordedQuestion]) -> dict[str, list[int]]:
    """For each step, how many answers it gave to each question that it answered, from the fewest."""
    counts = defaultdict(list)
    for question in questions:
        for step, count in Counter(sample.step for sample in question.samples).items():
            counts[step].append(count)
    return {step: sorted(recorded) for step, recorded in counts.items()}


def with_copies(questions: Sequence[RecordedQuestion], copies: Mapping[str, int], warn: Warn) -> list[RecordedQuestion]:
    """Every question, with the answers of these steps only. A missing one abstains: its question may be a hard one."""
    completed, lacking = [], Counter[str]()
    for question in questions:
        samples = [sample for sample in question.samples if sample.step in copies]
        missing = Counter(copies) - Counter(sample.step for sample in samples)
        lacking.update(missing.keys())
        completed.append(replace(question, samples=(*samples, *(Sample(None, step=s) for s in missing.elements()))))
    for step, count in lacking.items():
        warn(f"{step!r} lacks answers to {count:,} of {len(questions):,} questions. They count as abstentions.")
    return completed
