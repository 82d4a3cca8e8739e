"""Runs one step: from its record if it has one, and otherwise for real, under its timeout and retry policy."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import repeat
from typing import Any

from msgspec import Raw

from quoral.analysis.plan import Param, StepNode
from quoral.core.clock import resolve
from quoral.core.encoding.codec import CodecError
from quoral.core.encoding.growth import UNREAD, Growth
from quoral.core.encoding.ropes import LARGE, Data
from quoral.core.error_records import describe_error, record_error
from quoral.core.errors import InvalidOutputError, LimitError, QuoralError, StepFailedError, StepTimeoutError
from quoral.core.paths import StepPath
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input, Suspended
from quoral.engine import pauses
from quoral.engine.arguments import arguments_digest
from quoral.engine.context import StepContext
from quoral.engine.frame import Frame
from quoral.engine.growing import growth_of
from quoral.engine.scope import Scope, Value, encoded, put, returned
from quoral.engine.services import Services
from quoral.engine.undo.recording import Stored, record_output, run_effect
from quoral.flow.steps import Question, Retry
from quoral.journal.events import NOTHING, StepFailed, StepFinished, StepStarted

Body = Callable[[StepNode, Frame, StepPath, StepContext], Awaitable[Any]]
_WAITING_KINDS = frozenset(("question", "workflow"))
"""These steps do no work themselves."""
_NO_CHANGES = NOTHING, NOTHING


async def run_step(node: StepNode, frame: Frame, path: StepPath, body: Body | None = None) -> Value:
    """Gives the step's value, which it also puts in the frame's scope. `body` replaces that of the step's kind."""
    env, attempt = frame.env, 1
    if path in env.replay.steps:
        record = env.replay.steps[path]
        if isinstance(record, StepFinished):
            frame.needs = max(frame.needs, env.journal.added)
            return _adopt(node, frame, record, record.output, UNREAD)
        if record.retry_at is None:
            raise record.error.restore()
        attempt += env.replay.failed_attempts[path]
        await env.clock.sleep(timedelta(seconds=record.retry_at - env.clock.time()))
    is_direct = body is None and node.is_direct and env.is_plain
    if frame.deadline is not None and _is_supervised(node, frame):
        is_direct = False
    while True:
        frame.check_may_start()
        context = None if is_direct else StepContext(frame, node.name, path, attempt)
        now = env.clock.time()
        if is_direct or node.kind not in _WAITING_KINDS or not _is_underway(node, frame, path):
            env.journal.add_lazily(
                StepStarted(
                    now,
                    path,
                    step=node.name,
                    kind=node.kind,
                    inputs=_sources(node.params, frame.scope),
                    attempt=attempt,
                    arguments="" if env.started.map_id is None else arguments_digest(node, frame),
                )
            )
        try:
            if context is not None and _is_supervised(node, frame):
                output = await _supervise(node, frame, path, context, _body_of(node, frame, path, body))
            else:
                if (waiting := frame.until_ready(now)) is not None:
                    await waiting
                if context is None:
                    output = await _call_directly(node, frame.scope)
                else:
                    output = await _body_of(node, frame, path, body)(node, frame, path, context)
            if frame.is_cut_off():
                raise asyncio.CancelledError
            if context is not None and (overspent := env.calls.budget_error(path)) is not None:
                raise overspent
            return _finish(node, frame, path, context, output)
        except Suspended:
            if context is not None:
                context.write_notes()
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            if frame.is_cancellation(raised):
                raise asyncio.CancelledError from None
            if context is not None:
                context.write_notes()
            error = as_step_error(env.calls.budget_error(path) or raised, node.name, path)
        wait = backoff(node.step.retry, error, attempt)
        now = env.clock.time()
        if wait is None:
            env.withdraw(path)
        frame.needs = env.journal.add(
            StepFailed(now, path, error=record_error(error), retry_at=None if wait is None else now + wait)
        )
        if wait is None:
            raise error
        await env.clock.sleep(timedelta(seconds=wait))
        attempt += 1


def _sources(params: Sequence[Param], scope: Scope) -> tuple[StepPath, ...]:
    if len(params) == 1 and (slot := params[0].slot) in scope:
        return (scope[slot].path,)
    sources: tuple[StepPath, ...] = ()
    for param in params:
        if param.slot in scope:
            sources += (scope[param.slot].path,)
    return sources


def _is_supervised(node: StepNode, frame: Frame) -> bool:
    env = frame.env
    return (
        env.tree is not None
        or node.step.timeout is not None
        or node.kind in _WAITING_KINDS
        or env.services.intercept is not None
        or (frame.deadline is not None and bool(env.replay.terms.budgets))  # A wait for a budget stops the deadline.
    )


def _body_of(node: StepNode, frame: Frame, path: StepPath, given: Body | None) -> Body:
    body, env = given or BODIES[node.kind], frame.env
    if env.replay.terms.budgets and node.kind not in _WAITING_KINDS:
        return partial(env.calls.stoppable.run, path, body)
    return body


def _call_directly(node: StepNode, scope: Scope) -> Awaitable[Any]:
    params = node.params
    if len(params) == 1 and (slot := params[0].slot) in scope:  # Most steps, and quicker than unpacking a list.
        return node.function(scope[slot].take())  # type: ignore[misc, no-any-return]
    return node.function(*map(_argument, params, repeat(scope)))  # type: ignore[misc, no-any-return]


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
    threads = frame.env.services.threads
    args, kwargs = bind(node.params, frame.scope, context)
    if node.undo_params is None:
        return threads.call(node.function, args, kwargs)
    stored = _stored_arguments(node.undo_params, frame.scope)
    return run_effect(frame, path, node.name, stored, partial(threads.call, node.function, args, kwargs))


def _stored_arguments(params: Sequence[Param], scope: Scope) -> dict[str, Stored]:
    return {param.name or "": _stored(param, scope) for param in params}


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
    child = frame.env.replay.children.get(path)
    return child is not None and not child.needs_retry


async def _supervise(node: StepNode, frame: Frame, path: StepPath, context: StepContext, body: Body) -> Any:
    """Run the body under the execution's permit, through the test kit's interceptor, and within its timeout."""
    services, timeout = frame.env.services, node.step.timeout
    run: Callable[[], Awaitable[Any]] = partial(body, node, frame, path, context)
    if services.intercept is not None:
        run = partial(services.intercept, context, run)
    if timeout is not None:
        run = partial(run_with_timeout, run, timeout, services, context)
    if node.kind in _WAITING_KINDS:
        return await run()
    async with context.take_share():
        if (waiting := frame.until_ready(services.clock.time())) is not None:
            await waiting
        return await run()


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
    timer = context.start_timeout(timeout, lambda: resolve(over))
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


def _finish(node: StepNode, frame: Frame, path: StepPath, context: StepContext | None, output: Any) -> Value:
    codec, env = node.output.codec, frame.env
    try:
        if codec.traits.validators:
            output = _marked(node, frame, output)
        growth = growth_of(codec, node.params, frame.scope) if env.journal.may_hold_large_values else None
        variant, data, copy = (growth or codec).encode(output)
        state, turns = _NO_CHANGES if context is None else _close_context(node, frame, path, context, variant, data)
    except CodecError as error:
        raise InvalidOutputError(str(error)) from None
    finished = StepFinished(
        env.clock.time(),
        path,
        output=Raw(data) if isinstance(data, bytes) else data,
        variant=variant,
        state=state,
        history=turns,
        variant_name=codec.names_in_union[variant],
    )
    is_small = context is None and len(data) < LARGE
    frame.needs = env.journal.add(finished, is_small)
    return _adopt(node, frame, finished, data, copy, growth)


def _marked(node: StepNode, frame: Frame, output: Any) -> Any:
    """`output` in a form for `encode` that keeps a validator from converting it twice."""
    if node.kind in _WAITING_KINDS:
        return node.output.codec.validated(output)
    return returned(output, node.output.codec, node.params, frame.scope) if node.kind == "action" else output


def _close_context(
    node: StepNode, frame: Frame, path: StepPath, context: StepContext, variant: int, data: Data
) -> tuple[Raw, Raw]:
    """Journal the step's notes and what its undo needs. Gives what it changed in the state and the conversation."""
    changes = None if frame.state is None else context.state_changes()
    context.write_notes()
    if node.undo_params is not None:
        record_output(frame, path, node.name, (variant, bytes(data)))
    return NOTHING if changes is None else Raw(changes), NOTHING if context.turns is None else Raw(context.turns)


def _adopt(
    node: StepNode, frame: Frame, finished: StepFinished, data: Data, spare: Any, growth: Growth | None = None
) -> Value:
    """Apply a finished step to its frame, in the same way live and on replay."""
    if frame.state is not None and finished.state is not NOTHING:
        frame.state = frame.state.apply(bytes(finished.state))
    if finished.history is not NOTHING:
        frame.history = frame.history, bytes(finished.history)
    value = Value(
        node.output.codec,
        finished.variant,
        data,
        spare,
        node.name,
        finished.path,
        frame.copy_number,
        frame.item_index,
        growth,
    )
    put(frame.scope, node.output, value)
    return value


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
