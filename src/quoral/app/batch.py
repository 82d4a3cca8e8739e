"""Runs one execution for each input of a lazy iterable, holding only those in flight."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from quoral.analysis.plan import Plan
from quoral.core.error_records import record_error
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


async def run_each(
    inputs: Iterable[Any] | AsyncIterable[Any],
    run_one: Callable[[str, Any], Coroutine[Any, Any, Result[Any]]],
    max_concurrency: int,
) -> AsyncGenerator[Result[Any], None]:
    """Yield each result as it ends. After an interrupted one, nothing new is started."""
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
            spawn(run_one(*row))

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


def refused_result(row_id: str, plan: Plan, error: Exception, now: float) -> Result[Any]:
    """The failed result of an input that could not start. Nothing is stored for it, so a corrected one can run."""
    started = ExecutionStarted(now, workflow=plan.name, flow=plan.digest, start=0, input=NOTHING)
    return Result(
        row_id, {row_id: [started, ExecutionStopped(now, status=ExecutionStatus.FAILED, error=record_error(error))]}
    )


async def _keyed(inputs: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[tuple[str, Any]]:
    index = 0
    async for item in inputs if isinstance(inputs, AsyncIterable) else _as_async(inputs):
        yield (item.key, item.value) if isinstance(item, Keyed) else (str(index), item)
        index += 1


async def _as_async(inputs: Iterable[Any]) -> AsyncIterator[Any]:
    for item in inputs:
        yield item
