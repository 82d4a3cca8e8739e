"""Group commit. Jobs that arrive while one commit is in flight share the next.

Under load the jobs split into two even batches, so that the event loop prepares one while the other commits.
A batch that the database rejects is halved until the job at fault is alone, so that only that job fails.
"""

import asyncio
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from quoral.core.errors import StoreError
from quoral.stores.contract import Topic
from quoral.stores.sql.database import Committed, Database, RejectedError, Row
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.thread import Notify
from quoral.stores.watchers import Topics

MAX_BATCH_OPERATIONS = 1024
MIN_SPLIT_JOBS = 16


class Job(Struct):
    """Operations that commit together or not at all."""

    operations: list[Operation]
    topics: Topics
    done: Committed
    """Receives the rows that the operations with its ticket answered."""
    ticket: int = 0


class Committer:
    def __init__(self, database: Database, notify: Notify) -> None:
        self._database = database
        self._notify = notify
        self._waiting: deque[Job] = deque()
        self._halves: list[list[Job]] = []
        self._batch: list[Job] = []
        self._topics: Topics = ()
        self._drained = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        return bool(self._batch)

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        if not self._batch:
            self._commit_next()

    async def drain(self) -> None:
        if self._batch:
            self._drained.clear()
            await self._drained.wait()

    def _commit_next(self) -> None:
        if not (self._halves or self._waiting):
            self._batch = []
            self._drained.set()
            return
        self._batch = self._halves.pop() if self._halves else self._take_waiting()
        operations: list[Operation] = []
        topics: set[Topic] = set()
        for job in self._batch:
            operations += job.operations
            topics.update(job.topics)
        self._topics = tuple(sorted(topics))
        self._database.commit(operations, self._topics, self._committed)

    def _take_waiting(self) -> list[Job]:
        batch: list[Job] = []
        room, waiting = MAX_BATCH_OPERATIONS, self._waiting
        most = max((len(waiting) + len(self._batch)) // 2, MIN_SPLIT_JOBS)
        for _ in range(min(most, len(waiting))):
            if (room := room - len(waiting[0].operations)) < 0 and batch:
                break
            batch.append(waiting.popleft())
        return batch

    def _committed(self, outcome: Sequence[Row] | StoreError) -> None:
        batch, topics = self._batch, self._topics
        if isinstance(outcome, RejectedError) and len(batch) > 1:
            middle = len(batch) // 2
            self._halves += batch[middle:], batch[:middle]
            self._commit_next()
            return
        # With few waiting, the next commit is left until these callers have added their next jobs to it.
        is_backlog = len(self._waiting) >= MIN_SPLIT_JOBS
        if is_backlog:
            self._commit_next()
        if isinstance(outcome, StoreError):
            for job in batch:
                _finish(job, type(outcome)(str(outcome)))
        else:
            answers: dict[int, list[Row]] = {}
            for ticket, *row in outcome:
                answers.setdefault(ticket, []).append(row)
            for job in batch:
                _finish(job, answers.get(job.ticket, ()))
            self._notify(topics)
        if not is_backlog:
            self._commit_next()


def _finish(job: Job, outcome: Sequence[Row] | StoreError) -> None:
    try:
        job.done(outcome)
    except Exception as error:  # One caller's fault must not leave the rest of the batch waiting.
        asyncio.get_running_loop().call_exception_handler({"message": "a store callback failed", "exception": error})
