"""Reads the votes of stored executions as recorded answers, and people's answers as their labels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from msgspec import Struct

from quoral.core.encoding.stored import plain_value
from quoral.core.errors import BudgetExceededError, InputError, NotFoundError, UsageError
from quoral.core.joins import JoinVote
from quoral.core.paths import ROOT, StepPath, below, prefixes, split
from quoral.results.launches import Branch, Launch
from quoral.results.result import Result
from quoral.rules.keys import vote_key
from quoral.stores.contract import Store
from quoral.tuning.answer_files import key_of
from quoral.tuning.answers import RecordedQuestion, Sample, Warn
from quoral.tuning.executions import identity, stored_results
from quoral.tuning.gold import GoldFile
from quoral.tuning.labels import matching_field

_AS_RECORDED = JoinVote(key=lambda key: key)
_HOW_TO_RECORD = "Record some with `quoral record FILE --each ROWS`, or give a file of answers"


class StoredVote(Struct, frozen=True):
    """A launch that ran every branch."""

    execution_id: str
    input: Any
    samples: tuple[Sample, ...]


class _VoteHistory:
    """One vote of one workflow, over all its executions."""

    def __init__(self) -> None:
        self.seen = 0
        self.complete: list[StoredVote] = []

    def add(self, result: Result, launch: Launch) -> None:
        self.seen += 1
        if ran_every_branch(launch):
            self.complete.append(StoredVote(result.id, result.input, tuple(map(_sample, launch.branches))))


def ran_every_branch(launch: Launch) -> bool:
    """A branch that failed did run, and abstains. One that a budget stopped says nothing about its model."""
    errors = (branch.error_record for branch in launch.branches)
    statuses = {branch.status for branch in launch.branches}
    return (
        bool(statuses)
        and statuses <= {"finished", "skipped"}
        and not any(error and error.find(BudgetExceededError) for error in errors)
    )


async def read_votes(
    store: Store, workflow: str | None, batch: str | None, path: str | None, limit: int, warn: Warn
) -> list[StoredVote]:
    """The votes that ran every branch, among the `limit` newest executions. `warn` is told what was left out."""
    votes: defaultdict[tuple[str, str], _VoteHistory] = defaultdict(_VoteHistory)
    async for result in stored_results(store, workflow=workflow, batch=batch, with_children=True, limit=limit):
        for launch in result.launches:
            if launch.join == "vote" and path in (None, launch.path, _pattern(launch.path)):
                votes[result.workflow, _pattern(launch.path)].add(result, launch)
    vote = _only(votes)
    if len(vote.complete) < vote.seen:
        warn(
            f"Only {len(vote.complete):,} of {vote.seen:,} votes ran every branch. If the others stopped early, "
            f"these are the contested ones, and the figures are biased. {_HOW_TO_RECORD}."
        )
    return sorted(
        vote.complete, key=lambda stored: stored.execution_id
    )  # Not in the order in which they happened to run.


def labelled_by_file(votes: Sequence[StoredVote], gold: GoldFile, warn: Warn) -> list[RecordedQuestion]:
    """The votes that have a label in the file. Raises `NotFoundError` if none has."""
    labels = gold.labels({vote.execution_id: vote.input for vote in votes})
    if not labels:
        raise NotFoundError(
            "no row of the --gold file has the id or the input of an execution whose vote ran every branch, "
            f"such as {votes[0].execution_id!r}"
        )
    if len(labels) < len(gold):
        warn(f"{len(gold) - len(labels):,} of {len(gold):,} labels are for no vote that was read and ran every branch.")
    return [RecordedQuestion(vote.samples, labels[vote.execution_id]) for vote in votes if vote.execution_id in labels]


async def labelled_by_people(
    votes: Sequence[StoredVote], store: Store, question: str, limit: int, warn: Warn
) -> list[RecordedQuestion]:
    """The votes whose input got an answer to `question`, in any of the `limit` newest executions; the newest counts.

    Raises `NotFoundError` if none did.
    """
    answers: dict[str, Any] = {}
    names = set()
    async for result in stored_results(store, with_children=True, limit=limit):
        for name, answer in _answers_of_people(result):
            names.add(name)
            if name == question and answer is not None:
                answers.setdefault(identity(result.input), answer)
    pairs = [(vote, answers[key]) for vote in votes if (key := identity(vote.input)) in answers]
    if not pairs:
        others = f"; people answered {', '.join(map(repr, sorted(names)))}" if names - {question} else ""
        raise NotFoundError(
            f"nobody answered a Question {question!r} about the input of a recorded vote{others}. "
            "An answer counts once its execution has gone on"
        )
    if len({vote.execution_id for vote, _ in pairs}) < len(pairs):
        raise InputError("an execution has this vote several times, so an answer to a Question cannot be its label")
    if len(pairs) < len(votes):
        warn(f"People answered {len(pairs):,} of {len(votes):,} votes. The figures hold for questions like those.")
    is_fair = sum(map(_is_unanimous, votes)) < 3 or any(_is_unanimous(vote) for vote, _ in pairs)
    field = matching_field([(answer, {sample.key for sample in vote.samples}) for vote, answer in pairs])
    keys = [key_of(answer.get(field) if field and isinstance(answer, dict) else answer) for _, answer in pairs]
    return [RecordedQuestion(vote.samples, key, is_fair) for (vote, _), key in zip(pairs, keys, strict=True) if key]


def _answers_of_people(result: Result) -> Iterator[tuple[str, Any]]:
    for pause in reversed(result.view.replay.pauses.values()):
        if pause.answered is not None and (pause.closed is None or pause.closed.reason != "invalid"):
            yield pause.opened.name, plain_value(pause.answered.answer)


def _is_unanimous(vote: StoredVote) -> bool:
    return len({sample.key for sample in vote.samples}) == 1


def _only(votes: Mapping[tuple[str, str], _VoteHistory]) -> _VoteHistory:
    usable = {where: vote for where, vote in votes.items() if vote.complete}
    if not usable:
        found = f"none of the {sum(vote.seen for vote in votes.values()):,} votes found" if votes else "no vote"
        raise NotFoundError(f"{found} in the store ran every branch. {_HOW_TO_RECORD}")
    if len(usable) > 1:
        choices = "".join(f"\n  --workflow {workflow!r} --launch {path!r}" for workflow, path in sorted(usable))
        raise UsageError(f"the store has several votes. Choose one:{choices}")
    return next(iter(usable.values()))


def _pattern(path: str) -> str:
    """The same for a vote in each item of a `for_each`, and in each round of a loop."""
    keys = [split(prefix)[1] for prefix in prefixes(StepPath(path)) if prefix]
    return reduce(below, ("*" if key.isdigit() else key for key in reversed(keys)), ROOT)


def _sample(branch: Branch) -> Sample:
    spend, (started, ended) = branch.spend, branch.span
    seconds = None if started is None or ended is None else ended - started
    usd = None if spend.usd is None else float(spend.usd)
    return Sample(vote_key(_AS_RECORDED, branch.vote)[1], usd, spend.tokens, seconds, branch.name)
