"""Reads recorded answers, and gold answers, from JSON Lines files."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from quoral.cli.tune_replay import Question, Sample
from quoral.core.errors import InputError
from quoral.core.joins import JoinVote
from quoral.rules.keys import vote_key

T = TypeVar("T")

_BY_ANSWER = JoinVote()
_EXAMPLE = '{"answers": ["yes", "no", "yes"], "gold": "yes"}'


def read_questions(file: Path) -> list[Question]:
    questions = dict(_read(file, _question))
    if not questions:
        raise InputError(f"{file} is empty. It needs a line for each question, such as {_EXAMPLE}")
    unlabelled = [line for line, question in questions.items() if question.gold is None]
    if 0 < len(unlabelled) < len(questions):
        raise InputError(f"{file}, line {unlabelled[0]}: it has no gold answer. Give one on every line, or on none")
    return list(questions.values())


def read_gold(file: Path) -> dict[str, str]:
    """The right key for each execution id."""
    return dict(pair for _, pair in _read(file, _gold))


def comparable(key: object) -> str | None:
    """A key as text, so that 7 and "7" agree. A null or blank one abstains."""
    return (key.strip() or None) if isinstance(key, str) else vote_key(_BY_ANSWER, key)[1]


def _read(file: Path, parse: Callable[[dict[str, Any]], T]) -> Iterator[tuple[int, T]]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield number, _parse(line, parse, f"{file}, line {number}")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8") from None


def _parse(line: str, parse: Callable[[dict[str, Any]], T], where: str) -> T:
    try:
        row = json.loads(line)
        if not isinstance(row, dict):
            raise ValueError("each line must hold one JSON object")
        return parse(row)
    except json.JSONDecodeError as error:
        raise InputError(f"{where}: each line must hold one JSON object ({error.msg}, column {error.colno})") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None


def _question(row: dict[str, Any]) -> Question:
    answers = row.get("answers", row.get("all_answers"))
    if not isinstance(answers, list) or not answers:
        raise ValueError(f'it needs a list of "answers", as in {_EXAMPLE}')
    return Question(tuple(map(_sample, answers)), comparable(row.get("gold", row.get("gold_answer"))))


def _gold(row: dict[str, Any]) -> tuple[str, str]:
    gold = comparable(row.get("gold"))
    if not isinstance(row.get("id"), str) or gold is None:
        raise ValueError('it needs an execution id and its right key, as in {"id": "batch:0", "gold": "yes"}')
    return row["id"], gold


def _sample(answer: Any) -> Sample:
    if isinstance(answer, list):
        if len(answer) != 2:
            raise ValueError('a list must be [answer, tokens]. Write an answer that is a list as {"answer": [...]}')
        answer = {"answer": answer[0], "tokens": answer[1]}
    if not isinstance(answer, dict):
        return Sample(comparable(answer))
    if "answer" not in answer:
        raise ValueError(
            'an object among the answers needs "answer", beside the optional "usd", "tokens" and "seconds"'
        )
    usd, tokens, seconds = (_amount(name, answer.get(name)) for name in ("usd", "tokens", "seconds"))
    return Sample(comparable(answer["answer"]), usd, tokens, seconds)


def _amount(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number from 0 up, not {value!r:.40}")
    return float(value)
