"""What a chat and a start have in common: their options, and the checks that keep customers apart.

A program that continues an id may leave its options out. A client may not, since another one can choose the same id.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from msgspec import Struct

from quoral.analysis.workflow import Workflow
from quoral.app.budget_terms import limits_of
from quoral.app.host import OpenApp
from quoral.core.checks import check_identifier
from quoral.core.errors import ConfigurationError, ExecutionConflictError, UsageError
from quoral.core.history import ChatMessage, encode_history
from quoral.core.money import Budget
from quoral.core.statuses import ExecutionStatus
from quoral.flow.agents import Agent
from quoral.journal.events import NOTHING
from quoral.server.errors import HttpError, invalid
from quoral.server.service import Service

T = TypeVar("T")
_CONFLICT = ExecutionConflictError.code
OWNER_TAGS = ("customer", "user", "safety_identifier")
"""A thread that has one of these takes no request with another value of it, or with none."""


class BehindPauseError(HttpError):
    def __init__(self, head: str) -> None:
        message = f"the thread waits for a person; GET /v1/executions/{head} lists the pauses"
        super().__init__(409, "thread_paused", message, param="thread")


class RequestedRun(Struct, frozen=True, kw_only=True):
    workflow: Workflow[Any, Any]
    input: Any
    budget: Budget | None
    history: list[ChatMessage]
    tags: dict[str, str]
    thread: str | None
    retry: bool

    def check(self, history_param: str) -> None:
        """Raises `HttpError` for what could not be honoured. `history_param` is the client's name for the history."""
        plan = self.workflow.plan
        if self.history and not any(isinstance(step, Agent) and step.history for step in plan.model_steps):
            message = (
                f"system and earlier messages cannot be honoured, since no agent of {plan.name} reads history; "
                'leave them out, or give an agent history="read"'
            )
            raise invalid(message, history_param, "unsupported_value")
        if self.thread is None:
            return
        try:
            check_identifier("a thread's id", self.thread, UsageError)
        except UsageError as error:
            raise invalid(str(error), "thread") from None
        if any(message.role != "system" for message in self.history):
            message = "a thread keeps its own conversation, so send only system messages and the new one with it"
            raise invalid(message, history_param, "unsupported_value")

    async def begin(self, host: OpenApp, call: Callable[..., Awaitable[T]], id: str | None, *, is_id_new: bool) -> T:
        """`call` is `App.execute` or `App.start`. Raises `HttpError` if the id or the thread is somebody else's."""
        used_id = None if is_id_new else id
        await self._check_repeat(host, used_id)
        await self._check_thread(host)
        try:
            return await call(
                self.workflow,
                self.input,
                id=id,
                budget=self.budget,
                history=self.history or None,
                tags=self.tags,
                thread=self.thread,
                retry=self.retry,
            )
        except ConfigurationError:  # The worker has checked the models for all but their prices.
            if self.budget is None or self.budget.usd is None:
                raise
            message = f"a model of {self.workflow.name} has no known price, so give the budget in tokens or calls"
            raise invalid(message, "budget", "unsupported_value") from None
        finally:
            await self._check_repeat(host, used_id)  # Another client may have taken the id meanwhile.

    async def _check_repeat(self, host: OpenApp, id: str | None) -> None:
        if id is None or (stored := await host.store.read_start(id)) is None:
            return
        keyed = limits_of(stored.terms, is_keyed=True)
        key = keyed.each[0].key if keyed.is_given else None
        keeps_key = self.retry and self.budget is not None and self.budget.key is None  # It raises the run's limit.
        history = b"null" if stored.history == NOTHING else bytes(stored.history)
        for what, is_same in (
            ("another history", history == encode_history(self.history)),
            ("another thread", stored.thread == self.thread),
            ("other tags", stored.tags == self.tags),
            ("another budget key", keeps_key or key == (self.budget and self.budget.key)),
        ):
            if not is_same:
                raise HttpError(409, _CONFLICT, f"execution {id!r} was started with {what}; use another id or key")

    async def _check_thread(self, host: OpenApp) -> None:
        for latest in [] if self.thread is None else await host.store.summaries(thread=self.thread, limit=1):
            for name in OWNER_TAGS:
                if latest.tags.get(name) not in (None, self.tags.get(name)):
                    message = f"the thread {self.thread!r} belongs to another {name}; use another thread"
                    raise HttpError(409, _CONFLICT, message, param="thread")


async def unless_behind_pause(service: Service, id: str, thread: str | None, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise `BehindPauseError`: a person may take days, and others need the room."""
    if thread is None:
        return await work

    async def watch() -> str | None:
        async with service.thread_locks.setdefault(thread, asyncio.Lock()):
            return await _pause_ahead(service.host, id, thread)

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done() and (head := watching.result()) is not None:
            raise BehindPauseError(head)
        return await working
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)


async def _pause_ahead(host: OpenApp, id: str, thread: str) -> str | None:
    """The id of the paused execution that `id` comes to wait for, or `None` once `id` is first in its thread."""
    store, changes = host.store, host.services.changes
    while True:
        version = changes.version
        if (head_id := await store.thread_head(thread)) == id:
            return None
        head = None if head_id is None else await store.summary(head_id)
        if head and head.status is ExecutionStatus.PAUSED and head.is_at_rest:
            own = await store.summary(id)
            is_queued = own is not None and own.status is ExecutionStatus.QUEUED and not own.is_held
            if is_queued and not head.is_due(host.services.clock.time()):
                return head.id
        await changes.wait(version)
