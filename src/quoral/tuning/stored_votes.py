"""Reads the votes of stored executions as recorded answers."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from functools import reduce

from quoral.core.errors import NotFoundError, UsageError
from quoral.core.joins import JoinVote
from quoral.core.paths import ROOT, StepPath, below, prefixes, split
from quoral.journal.events import ChildStarted, Event
from quoral.results.launches import Branch, Launch
from quoral.results.result import Result
from quoral.rules.keys import vote_key
from quoral.stores.contract import Store
from quoral.tuning.replay import RecordedQuestion, Sample

_PAGE = 200
_AS_RECORDED = JoinVote(key=lambda key: key)
_HOW_TO_RECORD = 'Record some with .join_vote(launch="all", losers="finish"), or give a file of answers'


class _VoteHistory:
    """One vote of one workflow, over all its executions."""

    def __init__(self) -> None:
        self.seen = 0
        self.complete: list[tuple[str, tuple[Sample, ...]]] = []
        """The execution id and the answers of each launch that ran every branch."""

    def add(self, execution_id: str, launch: Launch) -> None:
        self.seen += 1
        if launch.branches and all(branch.status in ("finished", "skipped") for branch in launch.branches):
            self.complete.append((execution_id, tuple(map(_sample, launch.branches))))


async def read_votes(
    store: Store,
    workflow: str | None,
    path: str | None,
    gold: Mapping[str, str] | None,
    limit: int,
    warn: Callable[[str], None],
) -> list[RecordedQuestion]:
    """The votes that ran every branch, among the `limit` newest executions. `warn` is told what was left out."""
    votes: defaultdict[tuple[str, str], _VoteHistory] = defaultdict(_VoteHistory)
    async for result in _results(store, workflow, limit):
        for launch in result.launches:
            if launch.join == "vote" and path in (None, launch.path, _pattern(launch.path)):
                votes[result.workflow, _pattern(launch.path)].add(result.id, launch)
    vote = _only(votes)
    if len(vote.complete) < vote.seen:
        warn(
            f"Only {len(vote.complete):,} of {vote.seen:,} votes ran every branch. If the others stopped early, "
            f"these are the contested ones, and the figures are biased. {_HOW_TO_RECORD}."
        )
    if gold is None:
        return [RecordedQuestion(samples) for _, samples in vote.complete]
    labels = _by_execution(gold, {id for id, _ in vote.complete})
    questions = [RecordedQuestion(samples, labels[id]) for id, samples in vote.complete if id in labels]
    if not questions:
        raise NotFoundError(
            "no id in the --gold file is that of an execution whose vote ran every branch, "
            f"such as {vote.complete[0][0]!r}"
        )
    if len(labels) < len(gold):
        warn(f"{len(gold) - len(labels):,} of {len(gold):,} labels are for no vote that was read and ran every branch.")
    return questions


def _by_execution(gold: Mapping[str, str], ids: set[str]) -> dict[str, str]:
    """A label names an execution by its id, or by its key in a batch."""
    by_key = defaultdict(list)
    for id in sorted(ids):
        by_key[id.partition(":")[2]].append(id)
    labels = {}
    for name, label in gold.items():
        found = [name] if name in ids else by_key.get(name, [])
        if len(found) > 1:
            raise UsageError(
                f"the id {name!r} in the --gold file may mean {found[0]!r} or {found[1]!r}; give it in full"
            )
        labels.update(dict.fromkeys(found, label))
    return labels


async def _results(store: Store, workflow: str | None, limit: int) -> AsyncIterator[Result]:
    before = None
    while limit > 0:
        page = await store.summaries(workflow=workflow, with_children=True, before=before, limit=min(limit, _PAGE))
        if not page:
            return
        journals = await _with_descendants(store, [row.id for row in page])
        for row in page:
            if row.id in journals:
                yield Result(row.id, journals)
        before, limit = page[-1].id, limit - len(page)


async def _with_descendants(store: Store, ids: list[str]) -> dict[str, list[Event]]:
    journals: dict[str, list[Event]] = {}
    while ids:
        found = await store.read_many(ids)
        journals |= found
        started = {event.child_id for events in found.values() for event in events if isinstance(event, ChildStarted)}
        ids = list(started - journals.keys())
    return journals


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
