"""Matches gold answers, which people type and spreadsheets turn into text, to the keys that were voted for."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from quoral.core.errors import InputError
from quoral.results.render.wording import one_line
from quoral.rules.keys import recorded_key
from quoral.tables.cells import YES_OR_NO
from quoral.tables.notations import parse_number
from quoral.tuning.answer_files import key_of
from quoral.tuning.answers import RecordedQuestion, Sample, Warn

_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])")


def match_labels(questions: Sequence[RecordedQuestion], warn: Warn) -> Sequence[RecordedQuestion]:
    """Each gold answer as the key that it means. Raises `InputError` if most match no answer."""
    if questions[0].gold is None:
        return questions
    said = Counter(sample.key for question in questions for sample in question.samples if sample.key is not None)
    by_spelling = defaultdict(list)
    for key in said:
        by_spelling[_folded(key)].append(key)
    matched = [replace(question, gold=_meant(question, said)) for question in questions]
    for at, question in enumerate(matched):  # It may spell an answer that only other questions got.
        if question.gold and question.gold not in said and len(keys := by_spelling[_folded(question.gold)]) == 1:
            matched[at] = replace(question, gold=keys[0])
    strays = unmatched(matched)
    unknown = [question.gold for question in strays]
    if 2 * len(unknown) > len(matched):
        raise InputError(
            f"{len(unknown):,} of {len(matched):,} gold answers never match the recorded ones: "
            f"the gold has {_some(unknown)}, and the answers have {_some(key for key, _ in said.most_common(3))}. "
            "Write each gold answer as the workflow, or its vote's key=, gives it"
        )
    if unknown:
        places = "; ".join(question.source for question in strays[:3]) + "; …" * (len(strays) > 3)
        warn(
            f"{len(unknown):,} of {len(matched):,} gold answers match no recorded answer at all: {_some(unknown)} "
            f"({places}). Every answer to those counts as wrong. Correct or remove any that are mistakes."
        )
    return matched


def unmatched(questions: Sequence[RecordedQuestion]) -> list[RecordedQuestion]:
    """The questions whose label is not an answer to any question."""
    said = {sample.key for question in questions for sample in question.samples}
    return [question for question in questions if question.gold is not None and question.gold not in said]


def matching_field(values: Iterable[tuple[Any, Collection[str | None]]]) -> str | None:
    """Of objects that each come with some keys, the field that most often spells one. `None` if the whole does best."""
    hits: Counter[str | None] = Counter({None: 0})
    for value, keys in values:
        samples = tuple(map(Sample, keys))
        for field, part in [(None, value), *(value.items() if isinstance(value, dict) else ())]:
            key = _meant(RecordedQuestion(samples, key_of(part)), Counter())
            hits[field] += key is not None and key in keys
    return hits.most_common(1)[0][0]


def _meant(question: RecordedQuestion, said: Counter[str]) -> str | None:
    """The gold itself, or else the one answer that it spells: "7" for 7, or "Yes" for "yes" if nobody said "Yes"."""
    gold, keys = question.gold, {sample.key for sample in question.samples if sample.key is not None}
    if gold is None or gold in keys:
        return gold
    found = [key for key in keys if key in _spelled(gold) or gold in _spelled(key)]
    if not found and gold not in said:
        found = [key for key in keys if _folded(key) == _folded(gold) or _spelled(key) & _spelled(gold)]
    return found[0] if len(found) == 1 else gold


@cache
def _spelled(key: str) -> frozenset[str]:
    """The keys that are not text, and that a key which is text may stand for."""
    text = json.loads(key)
    if not isinstance(text, str):
        return frozenset()
    if text.lower() in YES_OR_NO:
        return frozenset([json.dumps(YES_OR_NO[text.lower()])])
    spellings = [str(number) for number in parse_number(text).values()] or [text]
    try:
        return frozenset(found for found in map(recorded_key, spellings) if not found.startswith('"'))
    except (ValueError, RecursionError):
        return frozenset()


def _folded(key: str) -> str:
    return _BETWEEN_WORDS.sub(" ", json.dumps(json.loads(key), ensure_ascii=False).casefold())


def _some(keys: Iterable[str | None]) -> str:
    distinct = [key for key in dict.fromkeys(keys) if key is not None]
    return ", ".join(one_line(json.dumps(json.loads(key), ensure_ascii=False), 60) for key in distinct[:3])
