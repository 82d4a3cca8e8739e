"""Runs one step: from its record if it has one, and otherwise for real, under its timeout and retry policy."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from msgspec import Raw

from quoral.analysis.plan import Param, StepNode
from quoral.core.clock import resolve
from quoral.core.encoding.codec import CodecError
from quoral.core.error_records import describe_error, record_error
from quoral.core.errors import InvalidOutputError, LimitError, QuoralError, StepFailedError, StepTimeoutError
from quoral.core.paths import StepPath
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input, Suspended
from quoral.engine import pauses
from quoral.engine.arguments import arguments_digest
from quoral.engine.context import StepContext
from quoral.engine.frame import Frame
from quoral.engine.scope import UNREAD, Scope, Value, encoded, returned
from quoral.engine.services import Services
from quoral.engine.undo.recording import Stored, record_output, run_effect
from quoral.engine.variants import name_in_union
from quoral.flow.steps import Question, Retry
from quoral.journal.events import NOTHING, StepFailed, StepFinished, StepStarted

Body = Callable[[StepNode, Frame, StepPath, StepContext], Awaitable[Any]]


async def run_step(node: StepNode, frame: Frame, path: StepPath, body: Body) -> Value:
    env = frame.env
    record = env.replay.steps.get(path)
    attempt = 1
    if record is not None:
        if isinstance(record, StepFinished):
            frame.needs = max(frame.needs, env.journal.added)
            return _adopt(node, frame, record, bytes(record.output), UNREAD)
        if record.retry_at is None:
            raise record.error.restore()
        attempt += env.replay.failed_attempts[path]
        await env.clock.sleep(timedelta(seconds=record.retry_at - env.clock.time()))
    is_work = node.kind not in ("question", "workflow")
    journal = env.journal
    is_plain = is_work and env.tree is None and node.step.timeout is None and env.services.intercept is None
    if is_work and env.replay.terms.budgets:
        body = partial(env.calls.stoppable.run, path, body)
        is_plain = is_plain and frame.deadline is None  # A wait for the budget stops the deadline.
    while True:
        frame.check_may_start()
        context = StepContext(frame, node.name, path, attempt)
        if is_work or not _is_underway(node, frame, path):
            journal.add_lazily(
                StepStarted(
                    env.clock.time(),
                    path,
                    step=node.name,
                    kind=node.kind,
                    inputs=_sources(node, frame),
                    attempt=attempt,
                    arguments=arguments_digest(node, frame),
                )
            )
        try:
            if is_plain:
                await frame.wait_until_ready()
                output = await body(node, frame, path, context)
            elif is_work:
                async with context.take_share():
                    await frame.wait_until_ready()
                    output = await _supervise(node, frame, path, context, body)
            else:
                output = await _supervise(node, frame, path, context, body)
            if frame.is_cut_off():
                raise asyncio.CancelledError
            if (overspent := env.calls.budget_error(path)) is not None:
                raise overspent
            return _finish(node, frame, path, context, output)
        except Suspended:
            context.write_notes()
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            if frame.is_cancellation(raised):
                raise asyncio.CancelledError from None
            context.write_notes()
            error = as_step_error(env.calls.budget_error(path) or raised, node.name, path)
        wait = backoff(node.step.retry, error, attempt)
        now = env.clock.time()
        if wait is None:
            env.withdraw(path)
        frame.needs = journal.add(
            StepFailed(now, path, error=record_error(error), retry_at=None if wait is None else now + wait)
        )
        if wait is None:
            raise error
        await env.clock.sleep(timedelta(seconds=wait))
        attempt += 1


def _sources(node: StepNode, frame: Frame) -> tuple[StepPath, ...]:
    sources: tuple[StepPath, ...] = ()
    for param in node.params:
        if param.slot in frame.scope:
            sources += (frame.scope[param.slot].path,)
    return sources


def bind(params: Sequence[Param], scope: Scope, context: StepContext) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for param in params:
        argument = context if param.form == "context" else _argument(param, scope)
        if param.name is None:
            args.append(argument)
        else:
            kwargs[param.name] = argument
    return args, kwargs


def model_inputs(params: Sequence[Param], scope: Scope) -> list[Input]:
    return [
        Input(param.codec, _argument(param, scope), scope[param.slot].producer if param.slot in scope else "")
        for param in params
        if param.codec is not None
    ]


def _argument(param: Param, scope: Scope) -> Any:
    held = scope.get(param.slot)
    if held is None:
        return None
    if param.form == "value":
        return held.take()
    return held.answer() if param.form == "answer" else held.answers()


def call_function(node: StepNode, frame: Frame, path: StepPath, context: StepContext) -> Awaitable[Any]:
    assert node.function is not None
    threads, (args, kwargs) = frame.env.services.threads, bind(node.params, frame.scope, context)
    if node.undo_params is None:
        return threads.call(node.function, args, kwargs)
    stored = {param.name or "": _stored(param, frame.scope) for param in node.undo_params}
    return run_effect(frame, path, node.name, stored, partial(threads.call, node.function, args, kwargs))


def _stored(param: Param, scope: Scope) -> Stored:
    assert param.codec is not None
    if param.form == "value":
        return encoded(scope.get(param.slot), param.codec)
    return param.codec.encode(param.codec.validated(_argument(param, scope)))[:2]


def call_agent(
    node: StepNode, frame: Frame, path: StepPath, context: StepContext, rejected: Sequence[RejectedAnswer] | None = None
) -> Awaitable[Any]:
    withheld = frozenset() if context.can_recurse else node.recursing
    inputs = model_inputs(node.params, frame.scope)
    return frame.env.services.models.answer(node.step, inputs, node.output.codec, withheld, context, rejected)


async def _ask(node: StepNode, frame: Frame, path: StepPath, context: StepContext) -> Any:
    question, values = node.step, [given.value for given in model_inputs(node.params, frame.scope)]
    assert isinstance(question, Question) and node.shown is not None
    shown = node.shown.encode(node.shown.validated(values[0] if len(values) == 1 else tuple(values)))[1]
    may_reuse = question.reusable or frame.env.services.playback is not None
    if may_reuse and (reused := await context.reused_answer(shown, node.output.codec)) is not None:
        return reused.value
    return await pauses.ask(frame, path, node.name, shown, node.output.codec, question.expires, node)


async def _run_child(node: StepNode, frame: Frame, path: StepPath, context: StepContext) -> Any:
    plan = context.plan_of(node.step)
    value = encoded(frame.scope.get(node.params[0].slot), plan.starts[node.child_start].output.codec)
    return (await context.start_child(plan, node.child_start, value, node.placement)).value


BODIES: dict[str, Body] = {
    "action": call_function,
    "until": call_function,
    "agent": call_agent,
    "question": _ask,
    "workflow": _run_child,
}


def _is_underway(node: StepNode, frame: Frame, path: StepPath) -> bool:
    """Whether the step is only looking again at the pause or child that it has already started."""
    if node.kind == "question":
        return path in frame.env.replay.pauses
    child = frame.env.replay.children.get(path) if node.kind == "workflow" else None
    return child is not None and not child.needs_retry


async def _supervise(node: StepNode, frame: Frame, path: StepPath, context: StepContext, body: Body) -> Any:
    """Run the body through the test kit's interceptor, and in a task of its own if it has a timeout."""
    services, timeout = frame.env.services, node.step.timeout

    async def run() -> Any:
        if services.intercept is None:
            return await body(node, frame, path, context)
        return await services.intercept(context, lambda: body(node, frame, path, context))

    return await (run() if timeout is None else run_with_timeout(run, timeout, services, context))


async def run_with_timeout(
    run: Callable[[], Awaitable[Any]], timeout: timedelta, services: Services, context: StepContext
) -> Any:
    """In a task of its own, which is abandoned when its time is up. Raises `StepTimeoutError` then."""

    async def guarded() -> tuple[Any, BaseException | None]:
        try:
            return await run(), None
        except (Exception, SystemExit, Suspended) as error:
            return None, error

    over = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(guarded())
    task.add_done_callback(lambda _: resolve(over))
    timer = services.clock.call_at(services.clock.time() + timeout.total_seconds(), lambda: resolve(over))
    try:
        await over
    finally:
        timer.cancel()
        if not task.done():
            context.is_abandoned = True
            task.cancel()
            services.abandon(task)
    if context.is_abandoned:
        raise StepTimeoutError(f"it ran past its timeout of {timeout.total_seconds():g} s")
    output, error = task.result()
    if error is not None:
        raise error
    return output


def _finish(node: StepNode, frame: Frame, path: StepPath, context: StepContext, output: Any) -> Value:
    if node.kind in ("question", "workflow"):
        output = node.output.codec.validated(output)
    try:
        if node.kind == "action":
            output = returned(output, node.output.codec, node.params, frame.scope)
        variant, data, copy = node.output.codec.encode(output)
        changes = None if frame.state is None else context.state_changes()
    except CodecError as error:
        raise InvalidOutputError(str(error)) from None
    context.write_notes()
    if node.undo_params is not None:
        record_output(frame, path, node.name, (variant, data))
    state = NOTHING if changes is None else Raw(changes)
    turns = NOTHING if context.turns is None else Raw(context.turns)
    now, name = frame.env.clock.time(), name_in_union(node.output.codec, variant)
    finished = StepFinished(now, path, output=Raw(data), variant=variant, state=state, history=turns, variant_name=name)
    frame.needs = frame.env.journal.add(finished)
    return _adopt(node, frame, finished, data, copy)


def _adopt(node: StepNode, frame: Frame, finished: StepFinished, data: bytes, spare: Any) -> Value:
    """Apply a finished step to its frame, in the same way live and on replay."""
    if finished.state is not NOTHING and frame.state is not None:
        frame.state = frame.state.apply(bytes(finished.state))
    if finished.history is not NOTHING:
        frame.history = frame.history, bytes(finished.history)
    codec = node.output.codec
    return Value(codec, finished.variant, data, spare, node.name, finished.path, frame.copy_number, frame.item_index)


def as_step_error(raised: BaseException, name: str, path: StepPath) -> QuoralError:
    if isinstance(raised, LimitError):
        return raised
    opening = f"{name} failed: "  # Said once, however many levels of a recursion the error has passed.
    message = opening + describe_error(raised).removeprefix(opening)
    if isinstance(raised, StepFailedError) and not raised.path:
        raised.args, raised.step, raised.path = (message,), name, path
        return raised
    error = StepFailedError(message, step=name, path=path)
    error.__cause__ = raised
    return error


def backoff(retry: Retry | None, error: QuoralError, attempt: int) -> float | None:
    """The seconds until the next attempt, if there is to be one."""
    if retry is None or attempt >= retry.attempts or isinstance(error, LimitError):
        return None
    record = record_error(error)
    if not any(record.find(kind) for kind in (retry.on if isinstance(retry.on, tuple) else (retry.on,))):
        return None
    return min(retry.backoff.total_seconds() * 2.0 ** min(attempt - 1, 64), retry.max_backoff.total_seconds())
