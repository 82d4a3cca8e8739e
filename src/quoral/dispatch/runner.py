"""The executions that this process owns: claims them from the store, delivers their messages, and releases them.

Every way of getting an execution ends in `_hold`, which keeps it in `live` until it stops. A claim runs as a task of
its own, so that a cancelled caller cannot leave an execution owned with nothing running it. If an execution's write
fails, it is abandoned in the store, where another owner can claim it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, Unpack

from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.error_records import describe_error
from quoral.core.errors import LeaseLostError, StoreError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.resting import RestingExecutions
from quoral.engine.environment import Environment
from quoral.engine.execution import Execution
from quoral.engine.fit.fit import flow_of
from quoral.engine.lifecycle import Ending
from quoral.engine.services import Services
from quoral.engine.tree.children import LocalChild
from quoral.engine.tree.routing import route
from quoral.engine.undo.leftovers import LEFTOVERS_KEY, failed_in_children
from quoral.journal.events import CancelRequested, Event, ExecutionStarted
from quoral.journal.index import is_queued
from quoral.journal.replay import ReplayState
from quoral.results.render.wording import plain
from quoral.stores.contract import Child, Claim, ExecutionExistsError, Message, Topic, Write
from quoral.stores.filters import ReadyFilters

RETRY_DELAY = 0.5
"""Real seconds between tries of a background task whose store call failed."""
SPARE_SLOTS = 4
"""A full worker still takes this many waiting parents, which may have to cancel the children that fill it."""
LAST_WRITE_SECONDS = 0.25
"""How often a stopping worker asks whether its last writes still have a server to go to."""

T = TypeVar("T")
_PlanOf = Callable[[str, str], Plan | None]
"""Takes a workflow's name and the digest of an execution's flow."""
logger = logging.getLogger("quoral")


class Runner:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.store = services.store
        self.live: dict[str, Execution] = {}
        self.is_closing = False
        self.on_ready: Callable[[list[str]], None] | None = None
        """Called with the ids that a commit has made ready, for a dispatcher that must pass them on."""
        self._claims: set[asyncio.Task[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._shapes: dict[str, bytes] = {}
        self.resting = RestingExecutions()
        self._has_mail = False
        self._mail_task: asyncio.Task[None] | None = None
        self._unwatch = self.store.watch(self._store_changed)

    async def close(self) -> None:
        """Interrupt every execution, and wait until each is on disk."""
        self.is_closing = True
        while self.live or self._claims:
            for execution in tuple(self.live.values()):
                execution.interrupt()
            await asyncio.wait([*self._claims, *endings_of(self.live.values())])
        self._unwatch()
        self.resting.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def wait_for_last_writes(self, work: Iterable["asyncio.Future[Any]"]) -> None:
        """Wait for a stopping worker's last writes, unless the store is down. Unwritten steps then run again."""
        pending = {*work, *self._claims}
        while pending:
            _, pending = await asyncio.wait(pending, timeout=LAST_WRITE_SECONDS)
            self.store.give_up_if_unreachable()

    def create(self, execution_id: str, started: ExecutionStarted, plan: Plan) -> Execution:
        """A new execution, which is stored once it is begun or enqueued."""
        return self._hold(execution_id, 1, started, [], plan)

    async def claim(self, execution_id: str, plan: Plan | None, mail: Sequence[Message] = ()) -> Execution | None:
        """Take an execution and run it, unless a live owner has it. `mail` follows what is in its inbox."""

        async def claims() -> list[Claim]:
            # After `close`, nothing would interrupt it or bring its mail.
            claim = None if self.is_closing else await self.store.claim(execution_id, known=self.resting)
            return [] if claim is None else [replace(claim, mail=[*claim.mail, *mail])]

        return next(iter(await self._take(claims, lambda *_: plan)), None)

    async def claim_ready(self, catalog: Catalog, limit: int, **filters: Unpack[ReadyFilters]) -> list[Execution]:
        """Take and run ready executions whose own flow is in `catalog`."""
        filters["flows"] = [plan.digest for plan in catalog.every()]
        now = self.services.clock.time()
        claims = partial(self.store.claim_ready, list(catalog), now=now, limit=limit, known=self.resting, **filters)
        return await self._take(claims, lambda workflow, flow: catalog.versions(workflow, flow)[0])

    async def cancel(self, execution_id: str, request: Message | None = None) -> bool:
        """Carry out a cancel request. False if another owner has the execution, and will carry it out."""
        if self._claims:  # One of them may be taking it, with the mail as it was before the request.
            await asyncio.wait(self._claims)
        while not self.is_closing:
            execution = self.live.get(execution_id)
            if execution is None:
                execution = await self.claim(execution_id, None)
                if execution is None:
                    return False
                await execution.lifecycle.wait()
                return execution.journal.failure is None  # It has not ended if a retry followed the request.
            if request is not None:
                execution.deliver(request)
            if (await execution.lifecycle.wait()).stop.status.has_ended:
                return True
        return False

    async def undo_leftovers(self, root_id: str, *, unless_cancelled: bool) -> None:
        """Make a root that has ended with leftovers `undoing`. Its inbox takes no cancel request, so this brings one.

        `unless_cancelled` is for one that had not been cancelled before, whose undos have then only just been tried.
        """
        changes = self.services.changes
        while not self.is_closing:
            version, summary = changes.version, await self.store.summary(root_id)
            if summary is None or (unless_cancelled and summary.status is ExecutionStatus.CANCELLED):
                return
            if not summary.status.has_ended:
                return
            events = await self.store.read(root_id)
            if not (ReplayState(events).has_leftovers or await failed_in_children(self.store, events)):
                return
            request = Message(root_id, LEFTOVERS_KEY, CancelRequested(self.services.clock.time()))
            if root_id not in self.live and (execution := await self.claim(root_id, None, [request])) is not None:
                await execution.lifecycle.wait()
                if execution.journal.failure is not None:
                    raise execution.journal.failure
                return
            await changes.wait(version)

    def adopt(self, child: Child, plan: Plan) -> LocalChild:
        execution = self._hold(child.id, 1, child.started, [child.started], plan)
        execution.begin()
        return LocalChild(execution.lifecycle, execution.interrupt)

    async def attach(self, execution_id: str, plan: Plan) -> LocalChild:
        changes = self.services.changes
        while not self.is_closing:
            version = changes.version
            execution = self.live.get(execution_id) or await self.claim(execution_id, plan)
            if execution is not None:
                return LocalChild(execution.lifecycle, execution.interrupt)
            await changes.wait(version)
        raise asyncio.CancelledError

    def sent(self, write: Write) -> Sequence["asyncio.Future[Any]"]:
        self.announce(write.messages, [child.id for child in write.children if is_queued(child.started)])
        cancels = [message for message in write.messages if isinstance(message.event, CancelRequested)]
        return [self.spawn(self._cancel_child(message)) for message in cancels]

    async def post(self, execution_id: str, started: ExecutionStarted, event: Event) -> None:
        """Put a caller's event in an execution's inbox."""
        messages = route(execution_id, started.ancestors, event, from_root=True)
        await self.store.post(messages)
        self.announce(messages)

    def announce(self, messages: Sequence[Message], created: Sequence[str] = ()) -> None:
        """Pass on what has just been stored, without waiting for the store to say so."""
        for message in messages:
            if message.to in self.live and isinstance(message.event, CancelRequested):
                self.live[message.to].deliver(message)
        if self.on_ready is not None:
            self.on_ready([*created, *(message.to for message in messages if message.wakes)])

    async def fetch_mail(self) -> None:
        holders = dict(self.live)
        for message in await self.store.mail():
            # Mail that was read before the execution was claimed again may have been journalled since.
            if message.to in holders:
                holders[message.to].deliver(message)

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run `work` in the background until it ends or the runner closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _take(self, claiming: Callable[[], Awaitable[list[Claim]]], plan_of: _PlanOf) -> list[Execution]:
        """Run what `claiming` takes. If the caller leaves meanwhile, it is interrupted rather than left held."""

        async def take() -> list[Execution]:
            taken = []
            for claim in await claiming():
                started = claim.events[0]
                assert isinstance(started, ExecutionStarted)
                flow = self.resting.flow_of(claim) or flow_of(claim.events)
                plan = plan_of(started.workflow, flow)
                shape = None if plan is None or plan.digest == flow else await self._read_shape(flow)
                rested = self.resting.take(claim, plan, self.services.clock.time())
                taken.append(self._hold(claim.execution_id, claim.epoch, started, claim.events, plan, rested))
                taken[-1].resume(claim.mail, shape)
            if taken:
                self._check_mail()
            return taken

        task = asyncio.create_task(take())
        self._claims.add(task)
        task.add_done_callback(self._claims.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_interrupt_taken)
            raise

    async def _read_shape(self, flow: str) -> bytes | None:
        """It must not raise, since the execution is claimed by now. Without a shape, it is released for a while."""
        if flow not in self._shapes:
            with suppress(StoreError):
                if (stored := await self.store.read_flow(flow)) is not None:
                    self._shapes[flow] = stored.shape
        return self._shapes.get(flow)

    def _hold(
        self,
        execution_id: str,
        epoch: int,
        started: ExecutionStarted,
        events: list[Event],
        plan: Plan | None,
        rested: Environment | None = None,
    ) -> Execution:
        if execution_id in self.live:
            self.live[execution_id].abort(LeaseLostError(f"execution {execution_id} was taken over"))
        execution = self.live[execution_id] = Execution(
            self.services,
            self,
            id=execution_id,
            epoch=epoch,
            started=started,
            events=events,
            plan=plan,
            on_end=self._ended,
            rested=rested,
        )
        return execution

    def _ended(self, execution: Execution) -> None:
        if self.live.get(execution.id) is execution:
            del self.live[execution.id]
        self.resting.keep(execution)
        error = execution.journal.failure
        if error is not None and not isinstance(error, LeaseLostError | ExecutionExistsError) and not self.is_closing:
            epochs = {execution.id: execution.journal.epoch} | dict.fromkeys(execution.uncommitted_children, 1)
            for execution_id, epoch in epochs.items():
                self.spawn(self._retry_store_call(partial(self.store.abandon, execution_id, epoch)))

    async def _cancel_child(self, request: Message) -> None:
        try:
            await self.cancel(request.to, request)
        except StoreError as error:  # The request is stored, so whoever takes the child next acts on it.
            logger.warning("could not cancel execution %s at once: %s", request.to, error)

    async def _retry_store_call(self, call: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            try:
                return await call()
            except StoreError as error:
                logger.debug("trying again after a store error: %s", error)
                await asyncio.sleep(RETRY_DELAY)

    def _store_changed(self, topic: Topic) -> None:
        self.services.changes.bump()
        if topic == "mail" and self.live:
            self._check_mail()

    def _check_mail(self) -> None:
        self._has_mail = True
        if self._mail_task is None or self._mail_task.done():
            self._mail_task = self.spawn(self._deliver_mail())

    async def _deliver_mail(self) -> None:
        while self._has_mail:
            self._has_mail = False
            await self._retry_store_call(self.fetch_mail)
        self._mail_task = None  # It holds the context variables of the caller that set it off.


def endings_of(executions: Iterable[Execution]) -> "list[asyncio.Future[Ending]]":
    return [execution.lifecycle.ending for execution in executions]


def log_ending(execution_id: str, ending: Ending, *, with_failures: bool) -> None:
    """`with_failures` is for a worker, which has no caller to raise them to."""
    status, record = ending.stop.status, ending.stop.error
    if status is ExecutionStatus.INTERRUPTED and (cause := record or ending.error) is not None:
        reason = describe_error(cause) if isinstance(cause, BaseException) else cause.message
        logger.warning("execution %s was interrupted: %s", execution_id, plain(reason))
    elif status is ExecutionStatus.FAILED and record is not None and with_failures:
        report = f"{record.message}\n{record.format_traceback()}".rstrip()
        logger.error("execution %s failed: %s", execution_id, plain(report))


def _interrupt_taken(task: "asyncio.Task[list[Execution]]") -> None:
    if not task.cancelled() and task.exception() is None:
        for execution in task.result():
            execution.interrupt()
