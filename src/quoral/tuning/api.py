"""`quoral tune` and `quoral compare` as functions."""

import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from quoral.core.errors import UsageError
from quoral.stores.contract import Store
from quoral.tuning.answer_files import questions_of, read_questions
from quoral.tuning.answers import RecordedQuestion, Warn
from quoral.tuning.batches import BatchComparison, compare_batches
from quoral.tuning.gold import GoldFile
from quoral.tuning.report import Tuning
from quoral.tuning.stored_votes import distinct_votes, labelled_by_file, labelled_by_people, read_votes
from quoral.tuning.tuner import Goal, tune_questions


def tune(
    answers: str | PathLike[str] | Iterable[Mapping[str, Any] | RecordedQuestion],
    *,
    loss: float | None = None,
    max_cost: float | None = None,
    max_error: float | None = None,
    width: int | None = None,
    draws: int | None = None,
    seed: int = 0,
    warn: Warn = warnings.warn,
) -> Tuning:
    """Choose a vote's branches, weights and threshold from recorded answers. It calls no model, and blocks for seconds.

    Args:
        answers: A file of recorded answers, its rows as dicts, or what `recorded_answers` gave.
        loss: Recommend the cheapest panel within so many points of the best step's full vote. The default goal, at 0.5.
        max_cost: Recommend the most accurate panel at this mean cost: dollars if recorded, else tokens, else calls.
        max_error: Recommend the panel that decides the most while, with 90% confidence, at most this share of what it
            decides is wrong.
        width: The most branches in a panel.
        draws: How many random orders to replay for each question.
        seed: Seeds those orders, and which questions are held out.
        warn: Is told what was left out.

    Raises:
        UsageError: An option is out of range, or there are two goals.
        InputError: A row is bad, the labels match no answers, or no panel is as cheap as `max_cost`.
    """
    goal = Goal(loss=loss, max_cost=max_cost, max_error=max_error, width=width, draws=draws, seed=seed)
    questions = read_questions(Path(answers)) if isinstance(answers, str | PathLike) else questions_of(answers)
    return tune_questions(questions, goal, warn)


async def recorded_answers(
    store: Store,
    *,
    workflow: str | None = None,
    batch: str | None = None,
    launch: str | None = None,
    gold: str | PathLike[str] | None = None,
    gold_from: str | None = None,
    limit: int = 2000,
    warn: Warn = warnings.warn,
) -> list[RecordedQuestion]:
    """Read the stored votes that ran every branch, for `tune`. Of several on one input, the newest counts.

    Args:
        store: An open store, such as `app.store`.
        workflow: Read only this workflow's votes.
        batch: Read only this batch's votes.
        launch: Read only the vote at this path.
        gold: A table of right answers. Votes without one are left out.
        gold_from: The name of a `Question` whose answers are the right ones.
        limit: How many of the newest executions to read.
        warn: Is told what was left out.

    Raises:
        NotFoundError: No vote ran every branch, or none has a label.
        UsageError: Several votes fit, or there are two sources of labels.
        InputError: The table is bad.
    """
    if gold and gold_from:
        raise UsageError("--gold and --gold-from are two sources of labels; give one")
    labels = GoldFile(Path(gold), warn) if gold else None
    votes = await read_votes(store, workflow, batch, launch, limit, warn)
    if gold_from:
        return await labelled_by_people(votes, store, gold_from, limit, warn)
    if labels is not None:
        return labelled_by_file(votes, labels, warn)
    return [vote.question() for vote in distinct_votes(votes, warn)]


async def compare(
    store: Store,
    a: str,
    b: str,
    *,
    gold: str | PathLike[str] | None = None,
    field: str | None = None,
    warn: Warn = warnings.warn,
) -> BatchComparison:
    """Pair two batches by input, and compare their accuracy, cost, latency and answers.

    Args:
        store: An open store, such as `app.store`.
        a: The id of the batch to compare against.
        b: The id of the new batch.
        gold: A table of right answers. Without it there is no accuracy.
        field: The field of the output to compare. By default the one that the labels match, or the whole output.
        warn: Is told what was left out.

    Raises:
        NotFoundError: The store lacks one of the batches.
        InputError: They share no input, or the labels match no row or no output.
    """
    return await compare_batches(store, a, b, Path(gold) if gold else None, field, warn)
