"""Reads recorded answers from any kind of table."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from quoral.core.errors import InputError
from quoral.core.joins import JoinVote
from quoral.core.json_schema import Schema
from quoral.rules.keys import vote_key
from quoral.tables.names import fold, listing
from quoral.tables.reading import read_table
from quoral.tables.sheet import Sheet
from quoral.tables.table import Row, Table
from quoral.tuning.answers import RecordedQuestion, Sample

T = TypeVar("T")

_BY_ANSWER = JoinVote()
_EXAMPLE = '{"answers": ["yes", "no", "yes"], "gold": "yes"}'
_ANSWER_COLUMN = re.compile(r"answer\d+")
_TEXT = {"type": "string"}
_QUESTION: Schema = {
    "type": "object",
    "properties": {"answers": {"anyOf": [{"type": "array"}, {"type": "object"}]}, "answer_1": _TEXT, "gold": _TEXT},
    "additionalProperties": True,
}
_SYNONYMS = {"all_answers": "answers", "gold_answer": "gold"}


def read_questions(file: Path) -> list[RecordedQuestion]:
    """The recorded answers in `file`, one question a row. Raises `InputError` for a bad row."""
    table = read_table(file, _QUESTION, synonyms=_SYNONYMS)
    parse: Callable[[dict[str, Any]], RecordedQuestion] = _question
    if (
        isinstance(table, Sheet)
        and table.columns
        and all(table.find(name) is None for name in ("answers", "all_answers"))
    ):
        parse = _from_columns(table)
    questions = {table.where(row.number): question for row, question in parsed_rows(table, parse)}
    return _checked(questions, str(file))


def questions_of(rows: Iterable[Mapping[str, Any] | RecordedQuestion]) -> list[RecordedQuestion]:
    """The same for rows that are already in memory."""
    questions = {}
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(row, Mapping | RecordedQuestion):
                raise ValueError(f"it must be a dict, such as {_EXAMPLE}")
            questions[f"row {number}"] = row if isinstance(row, RecordedQuestion) else _question(row)
        except (ValueError, OverflowError) as error:
            raise InputError(f"row {number}: {error}") from None
    return _checked(questions, "the list of answers")


def _checked(questions: Mapping[str, RecordedQuestion], source: str) -> list[RecordedQuestion]:
    """`questions` are by their place in the source."""
    if not questions:
        raise InputError(f"{source} is empty. It needs a row for each question, such as {_EXAMPLE}")
    unlabelled = [where for where, question in questions.items() if question.gold is None]
    if 0 < len(unlabelled) < len(questions):
        raise InputError(f"{unlabelled[0]}: it has no gold answer. Give one in every row, or in none")
    unnamed = [where for where, question in questions.items() if not question.samples[0].step]
    if 0 < len(unnamed) < len(questions):
        raise InputError(f"{unnamed[0]}: its answers are one list, but other rows have them by step")
    return [replace(question, source=question.source or where) for where, question in questions.items()]


def key_of(answer: object) -> str | None:
    """What an answer in a file votes for. A blank, like a null, records that none was given."""
    return vote_key(_BY_ANSWER, answer)[1]


def parsed_rows(table: Table, parse: Callable[[dict[str, Any]], T]) -> Iterator[tuple[Row, T]]:
    """Each row, with what `parse` makes of it. Its `ValueError` becomes an `InputError` that names the row."""
    for row in table.rows():
        try:
            if row.problem and isinstance(table, Sheet):
                raise ValueError(row.problem)
            if not isinstance(row.value, dict):
                raise ValueError(f"each {table.unit} must hold one JSON object" + (row.problem and f" ({row.problem})"))
            yield row, parse(row.value)
        except (ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"{table.where(row.number)}: {error}") from None


def _from_columns(table: Table) -> Callable[[dict[str, Any]], RecordedQuestion]:
    names = [name.strip() for name in table.columns if _ANSWER_COLUMN.fullmatch(fold(name))]
    if not names:
        raise InputError(
            f"{table.path} needs the columns answer_1, answer_2 and so on, or answers with a JSON list; "
            f"it has {listing(table.columns)}. To give labels for the votes in the store, use --gold"
        )
    names = ["answer_1" if fold(name) == "answer1" else name for name in names]
    return lambda row: _question({**row, "answers": [row.get(name) for name in names]})


def _question(row: Mapping[str, Any]) -> RecordedQuestion:
    answers = row.get("answers", row.get("all_answers"))
    by_step = answers if isinstance(answers, Mapping) else {"": answers if isinstance(answers, list | tuple) else []}
    for step, own in by_step.items():
        if not isinstance(own, list | tuple) or (by_step is answers and not (isinstance(step, str) and step)):
            raise ValueError(f'"answers" must go from the name of a step to a list, which it does not for {step!r:.40}')
    if not (samples := tuple(_sample(answer, step) for step, own in by_step.items() for answer in own)):
        raise ValueError(f'it needs a list of "answers", as in {_EXAMPLE}, or such a list for each step')
    return RecordedQuestion(samples, key_of(row.get("gold", row.get("gold_answer"))))


def _sample(answer: Any, step: str) -> Sample:
    if isinstance(answer, list | tuple):
        if len(answer) != 2:
            raise ValueError('a list must be [answer, tokens]. Write an answer that is a list as {"answer": [...]}')
        answer = {"answer": answer[0], "tokens": answer[1]}
    if not isinstance(answer, dict):
        return Sample(key_of(answer), step=step)
    if "answer" not in answer:
        raise ValueError(
            'an object among the answers needs "answer", beside the optional "usd", "tokens" and "seconds"'
        )
    usd, tokens, seconds = (_amount(name, answer.get(name)) for name in ("usd", "tokens", "seconds"))
    return Sample(key_of(answer["answer"]), usd, tokens, seconds, step)


def _amount(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value!r:.40}")
    return float(value)
