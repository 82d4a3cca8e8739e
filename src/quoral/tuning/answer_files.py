"""Reads recorded answers, and gold answers, from any kind of table."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from quoral.core.errors import InputError
from quoral.core.joins import JoinVote
from quoral.core.json_schema import Schema
from quoral.rules.keys import vote_key
from quoral.tables.names import fold, listing
from quoral.tables.reading import read_table
from quoral.tables.sheet import Sheet
from quoral.tables.table import Table
from quoral.tables.writing import unguarded
from quoral.tuning.replay import RecordedQuestion, Sample

T = TypeVar("T")

_BY_ANSWER = JoinVote()
_EXAMPLE = '{"answers": ["yes", "no", "yes"], "gold": "yes"}'
_ANSWER_COLUMN = re.compile(r"answer\d+")
_TEXT = {"type": "string"}
_QUESTION: Schema = {
    "type": "object",
    "properties": {"answers": {"type": "array"}, "answer_1": _TEXT, "gold": _TEXT},
    "additionalProperties": True,
}
_GOLD: Schema = {"type": "object", "properties": {"execution_id": _TEXT, "id": _TEXT, "gold": _TEXT}}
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
    questions = dict(_read(table, parse))
    if not questions:
        raise InputError(f"{file} is empty. It needs a row for each question, such as {_EXAMPLE}")
    unlabelled = [number for number, question in questions.items() if question.gold is None]
    if 0 < len(unlabelled) < len(questions):
        raise InputError(f"{table.where(unlabelled[0])}: it has no gold answer. Give one in every row, or in none")
    return list(questions.values())


def read_gold(file: Path, warn: Callable[[str], None]) -> dict[str, str]:
    """The right key for each id. A row of a sheet whose `gold` is empty is not labelled yet."""
    table = read_table(file, _GOLD, synonyms=_SYNONYMS)
    if isinstance(table, Sheet) and table.find("gold_answer") is None:
        table.position("gold")
    labels: dict[str, str] = {}
    for number, (id, gold) in _read(table, lambda row: _gold(row, is_sheet=isinstance(table, Sheet))):
        if gold is not None and id is None:
            warn(f"{table.where(number)} is left out: it has a gold answer, but no execution id.")
        elif gold is not None and id is not None and labels.setdefault(id, gold) != gold:
            raise InputError(f"{table.where(number)}: an earlier row gives {id!r} another gold answer")
    return labels


def key_of(answer: object) -> str | None:
    """What an answer in a file votes for. A blank, like a null, records that none was given."""
    return vote_key(_BY_ANSWER, answer)[1]


def _read(table: Table, parse: Callable[[dict[str, Any]], T]) -> Iterator[tuple[int, T]]:
    for row in table.rows():
        try:
            if row.problem and isinstance(table, Sheet):
                raise ValueError(row.problem)
            if not isinstance(row.value, dict):
                raise ValueError(f"each {table.unit} must hold one JSON object" + (row.problem and f" ({row.problem})"))
            yield row.number, parse(row.value)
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


def _question(row: dict[str, Any]) -> RecordedQuestion:
    answers = row.get("answers", row.get("all_answers"))
    if not isinstance(answers, list) or not answers:
        raise ValueError(f'it needs a list of "answers", as in {_EXAMPLE}')
    return RecordedQuestion(tuple(map(_sample, answers)), key_of(row.get("gold", row.get("gold_answer"))))


def _gold(row: dict[str, Any], *, is_sheet: bool) -> tuple[str | None, str | None]:
    id, gold = row.get("execution_id", row.get("id")), key_of(row.get("gold"))
    if is_sheet and (id is None or gold is None):
        return id, gold
    if type(id) not in (str, int) or gold is None:
        raise ValueError('it needs an execution id and its right key, as in {"id": "batch:0", "gold": "yes"}')
    return unguarded(str(id)), gold


def _sample(answer: Any) -> Sample:
    if isinstance(answer, list):
        if len(answer) != 2:
            raise ValueError('a list must be [answer, tokens]. Write an answer that is a list as {"answer": [...]}')
        answer = {"answer": answer[0], "tokens": answer[1]}
    if not isinstance(answer, dict):
        return Sample(key_of(answer))
    if "answer" not in answer:
        raise ValueError(
            'an object among the answers needs "answer", beside the optional "usd", "tokens" and "seconds"'
        )
    usd, tokens, seconds = (_amount(name, answer.get(name)) for name in ("usd", "tokens", "seconds"))
    return Sample(key_of(answer["answer"]), usd, tokens, seconds)


def _amount(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value!r:.40}")
    return float(value)
