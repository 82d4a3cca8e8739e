"""Runs one execution for each input of a lazy iterable, holding only those in flight."""

import asyncio
import reprlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Coroutine, Iterable, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from quoral.app.batch_changes import OnChange, changes_in
from quoral.app.batch_inputs import InputLog, LoggedInputs
from quoral.app.host import OpenApp
from quoral.app.inputs import check_id
from quoral.app.opening import RunRequest, describe_start, earlier_map_budgets
from quoral.app.reading import read_result
from quoral.app.redo import Cancel, Redo
from quoral.app.sources import NO_SOURCE, ReuseSources
from quoral.core.error_records import record_error
from quoral.core.errors import BudgetExceededError, ExecutionConflictError, FlowChangedError, InputError
from quoral.core.redaction import redact_json
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.runner import logger
from quoral.engine.starts import same_input
from quoral.journal.events import NOTHING, ExecutionStarted, ExecutionStopped
from quoral.results.result import Result

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Keyed(Generic[T_co]):
    """An input of `app.map` that goes by `key` instead of by its position, so that a rerun may reorder the inputs."""

    key: str
    value: T_co


async def run_batch(
    host: OpenApp,
    batch: RunRequest,
    inputs: Iterable[Any] | AsyncIterable[Any],
    max_concurrency: int,
    on_change: OnChange,
    cancel: Cancel,
) -> AsyncGenerator[Result[Any], None]:
    """Run `batch` for each input, and yield each result as it ends. After an interrupted one, nothing new starts."""
    size = len(inputs) if isinstance(inputs, Sized) else None
    log, clock = inputs.log if isinstance(inputs, LoggedInputs) else InputLog(size), host.services.clock
    runner = _RowRunner(host, batch, on_change, cancel, log)
    await runner.prepare()
    await log.save(host.store, batch.id, clock.time())
    earlier = await earlier_map_budgets(host.store, batch)
    rows, running = _keyed(inputs), set[asyncio.Task[Any]]()
    done: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
    slots = asyncio.Semaphore(max_concurrency)

    def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        running.add(task)
        task.add_done_callback(done.put_nowait)
        return task

    async def feed() -> None:
        count = 0
        while await slots.acquire() and (row := await anext(rows, None)) is not None:
            count += 1
            row_id, value = f"{batch.id}:{row[0]}", row[1]
            request = replace(batch, id=row_id, input=value, is_id_new=False, earlier_budgets=earlier, map_id=batch.id)
            spawn(runner.run(row[0], request))
        if not isinstance(inputs, LoggedInputs):
            log.size = count

    feeder = spawn(feed())
    try:
        while running:
            task = await done.get()
            running.remove(task)
            if task is not feeder:
                result = task.result()
                if result.status is ExecutionStatus.INTERRUPTED and not feeder.cancelling() and feeder.cancel():
                    logger.warning("%s was interrupted, so the batch reads no more inputs", result.id)
                await log.save(host.store, batch.id, clock.time())
                yield result
                slots.release()
        await log.save(host.store, batch.id, clock.time(), is_last=True)
        if not feeder.cancelled():
            feeder.result()  # An error from the inputs comes after the results of those that were read.
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


class _RowRunner:
    """Decides for each row whether it goes on or runs again, and whose answers it may take."""

    def __init__(self, host: OpenApp, batch: RunRequest, on_change: OnChange, cancel: Cancel, log: InputLog) -> None:
        self._host = host
        self._log = log
        self._batch = batch
        self._on_change = on_change
        self._cancel = cancel
        self._redo: Redo | None = None
        self._stale: dict[str, ExecutionStatus] = {}
        self._sources: ReuseSources | None = None

    async def prepare(self) -> None:
        """Raises `FlowChangedError` for a batch that has changed, and `NotFoundError` for an unknown `reuse`."""
        host, batch = self._host, self._batch
        if batch.reuse is not None:
            self._sources = await ReuseSources.find(host.store, batch, is_batch=True)
        if not batch.is_id_new:
            changes = await changes_in(host.store, host.models, batch.id, batch.plan, batch.plans, retry=batch.retry)
            changes.check(batch.id, self._on_change, retry=batch.retry)
            self._stale = changes.stale_rows
        if self._on_change == "redo":
            self._redo = Redo(host.services, batch.id, self._stale, self._cancel)

    async def run(self, key: str, row: RunRequest) -> Result[Any]:
        """An input that cannot start gives a failed result. It has no execution, so a corrected one can run."""
        try:
            check_id(row.id, InputError)
            if self._sources is not None or self._redo is not None:
                row = await self._with_sources(key, row)
            return (await self._host.run(row)).result
        except FlowChangedError as error:
            if (status := self._stale.get(row.id)) is None:
                raise
            if status is ExecutionStatus.FINISHED:
                return await self._kept(row)
            return self._refused(row, FlowChangedError(f"{error}. --redo runs the row again"))
        except (InputError, ExecutionConflictError, BudgetExceededError) as error:
            if isinstance(error, InputError):
                self._log.refuse(row.id, reprlib.repr(redact_json(row.input)), record_error(error).message)
            return self._refused(row, error)

    async def _with_sources(self, key: str, row: RunRequest) -> RunRequest:
        source = NO_SOURCE if self._sources is None else await self._sources.of(row, key)
        row = replace(row, reuse=source)
        if self._redo is None:
            return row
        return await self._redo.prepare(key, row, is_stale=self._stale.pop(row.id, None) is not None)

    async def _kept(self, row: RunRequest) -> Result[Any]:
        """The stored result of a row that finished under another `version`."""
        host = self._host
        stored = await host.store.read_start(row.id)
        if stored is None or not same_input(row.plan, stored, describe_start(host.services, row)):
            return self._refused(row, ExecutionConflictError(f"execution {row.id!r} was started with another input"))
        return await read_result(host.store, row.id, row.plans)

    def _refused(self, row: RunRequest, error: Exception) -> Result[Any]:
        now = self._host.services.clock.time()
        started = ExecutionStarted(now, workflow=row.plan.name, flow=row.plan.digest, start=0, input=NOTHING)
        stopped = ExecutionStopped(now, status=ExecutionStatus.FAILED, error=record_error(error))
        return Result(row.id, {row.id: [started, stopped]})


async def _keyed(inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[tuple[str, Any]]:
    index = 0
    async for item in inputs if isinstance(inputs, AsyncIterable) else _as_async(inputs):
        yield (item.key, item.value) if isinstance(item, Keyed) else (str(index), item)
        index += 1


async def _as_async(inputs: Iterable[Any]) -> AsyncIterator[Any]:
    for item in inputs:
        yield item
