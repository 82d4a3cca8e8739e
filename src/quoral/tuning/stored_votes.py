"""Reads the votes of stored executions as recorded answers, and people's answers as their labels."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.encoding.stored import plain_value
from quoral.core.errors import BudgetExceededError, InputError, NotFoundError, UsageError
from quoral.core.joins import JoinVote
from quoral.core.paths import ROOT, StepPath, below, prefixes, split
from quoral.journal.events import CallStarted, RequestMade
from quoral.results.launches import Branch, Launch
from quoral.results.render.wording import count_of, one_line
from quoral.results.result import Result
from quoral.results.spend import Spend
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
    path: str = ""
    started_at: float = 0.0
    batch: str | None = None
    failures: tuple[tuple[str, str], ...] = ()
    """See `failures_in`."""
    bias: str = ""
    """See `RecordedQuestion.bias`."""

    def question(self, gold: str | None = None) -> RecordedQuestion:
        return RecordedQuestion(self.samples, gold, self.bias, self.execution_id)


class _VoteHistory:
    """One vote of one workflow, over all its executions."""

    def __init__(self) -> None:
        self.seen = 0
        self.complete: list[tuple[str, StoredVote]] = []
        """Each with its join, as it was written."""
        self.stopped_early = Counter[str]()
        """By join, the votes that were decided before every branch had run."""

    def add(self, result: Result, launch: Launch) -> None:
        self.seen += 1
        if ran_every_branch(launch):
            repeated, batch = _repeated_calls(result), result.batch_id
            samples = tuple(_sample(branch, repeated) for branch in launch.branches)
            vote = StoredVote(result.id, result.input, samples, launch.path, result.span[0], batch, failures_in(launch))
            self.complete.append((launch.rule, vote))
        elif launch.reason in ("enough", "unreachable", "deadline"):
            self.stopped_early[launch.rule] += 1


def failures_in(launch: Launch) -> tuple[tuple[str, str], ...]:
    """The step and the error's message of each branch that failed. An answer that was rejected is no failure."""
    failed = (branch for branch in launch.branches if not branch.rejected_by)
    return tuple((branch.name, branch.error_record.message) for branch in failed if branch.error_record)


def describe_failures(failures: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each step: how often it failed, and its first error."""
    messages = defaultdict(list)
    for step, message in failures:
        messages[step].append(message)
    return [f"{step} failed {count_of(len(own), 'time')} ({one_line(own[0], 200)})" for step, own in messages.items()]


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
    if early := vote.stopped_early.total():
        warn(
            f"Only {len(vote.complete):,} of {vote.seen:,} votes ran every branch. The others stopped early, so "
            f"these may be the contested ones, and the figures biased. {_HOW_TO_RECORD}."
        )
    if unfinished := vote.seen - len(vote.complete) - early:
        warn(f"Left out {unfinished:,} of {vote.seen:,} votes that did not finish. Run them again with --retry.")
    bias = f"only the contested votes ran every branch. {_HOW_TO_RECORD}"
    found = (replace(stored, bias=bias) if vote.stopped_early[rule] else stored for rule, stored in vote.complete)
    return sorted(found, key=lambda stored: stored.execution_id)  # Not in the order in which they happened to run.


def distinct_votes(votes: Sequence[StoredVote], warn: Warn) -> list[StoredVote]:
    """The newest vote on each input, since a repeat is no new evidence. `warn` is told what weakens those."""
    by_age = sorted(votes, key=lambda vote: (not vote.bias, vote.started_at))
    newest = {(vote.execution_id if vote.input is None else identity(vote.input), vote.path): vote for vote in by_age}
    kept = sorted(newest.values(), key=lambda vote: vote.execution_id)
    if len(kept) < len(votes):
        warn(f"Left out {len(votes) - len(kept):,} of {len(votes):,} votes, whose input a newer vote repeats.")
    if len(batches := sorted({vote.batch for vote in kept if vote.batch})) > 1:
        names = one_line(", ".join(batches), 100)
        warn(f"The votes are from {len(batches):,} batches ({names}). If their prompts or models differ, give --batch.")
    for line in describe_failures(failure for vote in kept for failure in vote.failures):
        warn(f"{line}. Those count as abstentions; if the fault has passed, run `quoral record` again with --retry.")
    return kept


def labelled_by_file(votes: Sequence[StoredVote], gold: GoldFile, warn: Warn) -> list[RecordedQuestion]:
    """The votes that have a label in the file. Raises `NotFoundError` if none has."""
    labels = gold.labels({vote.execution_id: vote.input for vote in votes})
    if not labels:
        raise NotFoundError(
            "no row of the --gold file has the id or the input of an execution whose vote ran every branch, "
            f"such as {votes[0].execution_id!r}"
        )
    kept = distinct_votes([vote for vote in votes if vote.execution_id in labels], warn)
    executions = len({vote.execution_id for vote in kept})
    if executions < len(gold):
        warn(f"{len(gold) - executions:,} of {len(gold):,} labels are for no vote that was read and ran every branch.")
    if executions < len(kept):
        kept = [replace(vote, bias="an execution has this vote several times, under one label") for vote in kept]
    return [vote.question(labels[vote.execution_id]) for vote in kept]


async def labelled_by_people(
    votes: Sequence[StoredVote], store: Store, question: str, limit: int, warn: Warn
) -> list[RecordedQuestion]:
    """The votes whose input got an answer to `question`, in any of the `limit` newest executions; the newest counts.

    Raises `NotFoundError` if none did.
    """
    votes = distinct_votes(votes, warn)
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
        bias = (
            f"people answered only {len(pairs):,} of {len(votes):,} votes, which may be the contested ones. "
            "Have them answer all of a recording, or give labels for a random sample with --gold"
        )
        pairs = [(replace(vote, bias=bias), answer) for vote, answer in pairs]
    field = matching_field([(answer, {sample.key for sample in vote.samples}) for vote, answer in pairs])
    keys = [key_of(answer.get(field) if field and isinstance(answer, dict) else answer) for _, answer in pairs]
    return [vote.question(key) for (vote, _), key in zip(pairs, keys, strict=True) if key]


def _answers_of_people(result: Result) -> Iterator[tuple[str, Any]]:
    for pause in reversed(result.view.replay.pauses.values()):
        if pause.answered is not None and (pause.closed is None or pause.closed.reason != "invalid"):
            yield pause.opened.name, plain_value(pause.answered.answer)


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


def _sample(branch: Branch, repeated: Collection[tuple[str, str]]) -> Sample:
    key, (started, ended) = vote_key(_AS_RECORDED, branch.vote)[1], branch.span
    calls = branch.spend.by_call
    spend = Spend(
        [one for one in calls if one.outcome == "failed" or (one.execution_id, one.started.key) not in repeated]
    )
    if spend.reused_calls:  # It was free and instant, which a live call will not be.
        return Sample(key, step=branch.name)
    seconds = None if started is None or ended is None else ended - started
    return Sample(key, None if spend.usd is None else float(spend.usd), spend.tokens, seconds, branch.name)


def _repeated_calls(result: Result) -> set[tuple[str, str]]:
    """The execution and key of each call whose turn was asked for again, as when a budget cut it short."""
    repeated = set[tuple[str, str]]()
    for execution in result.tree:
        latest: dict[StepPath, tuple[StepPath, list[tuple[str, str]]]] = {}  # By step: its turn, and that turn's calls.
        for event in execution.shared_events:
            if isinstance(event, RequestMade):
                turn, calls = latest.get(step := split(event.path)[0], (None, []))
                repeated.update(calls if turn == event.path else ())
                latest[step] = event.path, []
            elif isinstance(event, CallStarted) and event.path in latest:
                latest[event.path][1].append((execution.id, event.key))
    return repeated
