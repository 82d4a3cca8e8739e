"""Runs one execution for each input of a lazy iterable, holding only those in flight."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from quoral.app.host import OpenApp
from quoral.app.inputs import check_id
from quoral.app.opening import RunRequest, earlier_map_budget
from quoral.app.revisions import check_batch
from quoral.core.error_records import record_error
from quoral.core.errors import ExecutionConflictError, InputError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.runner import logger
from quoral.journal.events import NOTHING, ExecutionStarted, ExecutionStopped
from quoral.results.result import Result

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Keyed(Generic[T_co]):
    """An input of `app.map` that goes by `key` instead of by its position, so that a rerun may reorder the inputs."""

    key: str
    value: T_co


async def run_batch(
    host: OpenApp, batch: RunRequest, inputs: Iterable[Any] | AsyncIterable[Any], max_concurrency: int
) -> AsyncGenerator[Result[Any], None]:
    """Run `batch` for each input, and yield each result as it ends. After an interrupted one, nothing new starts."""
    if not batch.is_id_new:
        await check_batch(host.store, host.models, batch.id, batch.plan, batch.plans, retry=batch.retry)
    shared = batch.budget or await earlier_map_budget(host.store, batch.id, batch.default_budget)
    rows, running = _keyed(inputs), set[asyncio.Task[Any]]()
    done: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
    slots = asyncio.Semaphore(max_concurrency)

    def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        running.add(task)
        task.add_done_callback(done.put_nowait)
        return task

    async def feed() -> None:
        while await slots.acquire() and (row := await anext(rows, None)) is not None:
            row_id, value = f"{batch.id}:{row[0]}", row[1]
            request = replace(batch, id=row_id, input=value, is_id_new=False, budget=shared, map_id=batch.id)
            spawn(_run_row(host, request))

    feeder = spawn(feed())
    try:
        while running:
            task = await done.get()
            running.remove(task)
            if task is not feeder:
                result = task.result()
                if result.status is ExecutionStatus.INTERRUPTED and not feeder.cancelling() and feeder.cancel():
                    logger.warning("%s was interrupted, so the batch reads no more inputs", result.id)
                yield result
                slots.release()
        if not feeder.cancelled():
            feeder.result()  # An error from the inputs comes after the results of those that were read.
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _run_row(host: OpenApp, row: RunRequest) -> Result[Any]:
    """An input that cannot start gives a failed result. Nothing is stored for it, so a corrected one can run."""
    try:
        check_id(row.id, InputError)
        return (await host.run(row)).result
    except (InputError, ExecutionConflictError) as error:
        now = host.services.clock.time()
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
