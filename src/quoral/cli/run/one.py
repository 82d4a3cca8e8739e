"""`quoral run` for one input."""

import asyncio
import sys
from collections.abc import Awaitable
from contextlib import nullcontext
from typing import Any

from msgspec import Raw

from quoral.app.app import App
from quoral.app.inputs import check_id, parse_input
from quoral.cli.asking import ask, hint
from quoral.cli.hosting import CommandJob, result_errors
from quoral.cli.output import FAILED, PAUSED, command_line, print_json, say
from quoral.cli.stores import store_option
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import message_of
from quoral.core.errors import BudgetExceededError, InputError, NotFoundError, PauseClosedError, QuoralError
from quoral.core.statuses import ExecutionStatus
from quoral.dispatch.fitting import stored_input
from quoral.results.export import result_json
from quoral.results.render.summary import decision_lines, headline
from quoral.results.render.wording import count_of
from quoral.results.result import Result

_MOST_PAUSES = 10


async def run_one(job: CommandJob, execution_id: str, text: str | None, *, as_json: bool) -> int:
    """Gives the exit code."""
    check_id(execution_id)
    value = None if text is None else parse_input(job.workflow, text)
    async with job.app() as app:
        if text is None:
            value = await _stored_input(job, app, execution_id)
        go_on = job.command(app, "--id", execution_id)
        try:
            execution = app.execute(
                job.workflow,
                value,
                id=execution_id,
                budget=job.budget,
                retry=job.retry,
                reuse=job.reuse,
                tags=job.tags,
                thread=job.thread,
            )
            result = await _watch(app, execution_id, execution)
            if sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty():
                result = await _answer_pauses(app, result)
        except asyncio.CancelledError:
            say("\ninterrupted" + (f"; continue with: {go_on}" if go_on else ""))
            raise
        _print_progress(result)
        with result_errors(None, go_on):
            if as_json:
                print_json(result_json(result), file=job.results)
            elif result.status is ExecutionStatus.FINISHED:
                print_json(Raw(result.output_json), file=job.results)
        return _conclude(job, result, go_on, store_option(app.store))


async def _stored_input(job: CommandJob, app: App, execution_id: str) -> Any:
    """The input that the execution was started with, or `None` for a workflow that takes that."""
    plan, started = job.workflow.plan, await app.store.read_start(execution_id)
    try:
        if started is None:
            return parse_input(job.workflow, "null")
        return await stored_input(app.store, execution_id, plan, started)
    except CodecError as error:
        raise InputError(str(error)) from None
    except InputError:
        if job.retry:
            raise NotFoundError(f"no execution has the id {execution_id!r} in {app.store.address}") from None
    codecs = [start.output.codec for start in plan.starts]
    takes = " or ".join(f"{codec.name} as {hint(codec.schema)}" for codec in codecs)
    raise InputError(f"{plan.name} needs an input ({takes}): give --input JSON or --input-file FILE, or pipe it in")


async def _watch(app: App, execution_id: str, execution: Awaitable[Result[Any]]) -> Result[Any]:
    """The result, also of an execution that failed, with a live view in the meantime."""
    view: Any = nullcontext()
    if sys.stderr.isatty():
        from quoral.cli.report import live_view

        view = live_view(lambda: app.get(execution_id))
    async with view:
        try:
            return await execution
        except QuoralError as error:
            if not isinstance(error.result, Result):
                raise
            return error.result


async def _answer_pauses(app: App, result: Result[Any]) -> Result[Any]:
    while result.status is ExecutionStatus.PAUSED and result.pauses:
        pause = result.pauses[0]
        try:
            handle = await app.resume(pause.id, await ask(pause))
        except EOFError:
            break
        except InputError as error:
            say(message_of(error))
            continue
        except PauseClosedError as error:
            say(message_of(error))
            handle = app.handle(result.id)
        result = await _watch(app, result.id, handle.result())
    return result


def _print_progress(result: Result[Any]) -> None:
    if sys.stderr.isatty():
        from quoral.cli.report import print_frame

        print_frame(result)
    else:
        say("\n".join([*decision_lines(result), headline(result)]))


def _conclude(job: CommandJob, result: Result[Any], go_on: str | None, store: str | None) -> int:
    if result.status is ExecutionStatus.FINISHED:
        return 0
    if result.status is ExecutionStatus.PAUSED:
        if go_on is None:
            say("it waits for an answer, but the memory store ends with this command; use a terminal or another store")
            return PAUSED
        for pause in result.pauses[:_MOST_PAUSES]:
            say(f"{pause.name} waits for an answer: {command_line('answer', pause.id, 'ANSWER', store=store)}")
        if len(result.pauses) > _MOST_PAUSES:
            say(f"and {count_of(len(result.pauses) - _MOST_PAUSES, 'more pause')}; see quoral pauses")
        say(f"then continue with: {go_on}")
        return PAUSED
    record = result.error_record
    if record is not None and (traceback := record.format_traceback()):
        say(traceback)
    say(f"error: {record.message if record else result.status}")
    if go_on is not None:
        exceeded = record and record.find(BudgetExceededError)
        more = f", with {job.larger_budget(exceeded)}" if exceeded else ""
        say(f"to keep what succeeded and run the rest again{more}: {go_on}{' --retry' * result.status.has_ended}")
    return FAILED
