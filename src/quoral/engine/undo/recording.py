"""Journals all that an undo needs before its step runs, so that the undo depends on no walk of the flow."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Raw

from quoral.analysis.planned_undo import PlannedUndo, tool_undo_name, undo_key
from quoral.core.encoding.codec import CodecError
from quoral.core.errors import InvalidOutputError
from quoral.core.paths import StepPath
from quoral.engine.frame import Frame
from quoral.journal import events as ev

Stored = tuple[int, bytes]
"""A value's variant and its JSON."""


async def run_effect(
    frame: Frame, path: StepPath, step: str, arguments: Mapping[str, Stored], call: Callable[[], Awaitable[Any]]
) -> Any:
    """Run one attempt at a step that has an undo. All its attempts are one effect, since they share a key."""
    env, key = frame.env, frame.env.key_of(path)
    assert env.undos is not None
    frame.check_may_start()
    is_first = key not in env.replay.effects.open
    if is_first:
        takes_context = any(param.source == "context" for param in _undo_of(frame, step).params)
        started = ev.EffectStarted(
            env.clock.time(),
            path,
            key,
            workflow=frame.plan.name,
            step=step,
            arguments={name: (variant, Raw(data)) for name, (variant, data) in arguments.items()},
            state=Raw(frame.state.as_patch()) if takes_context and frame.state is not None else ev.NOTHING,
            copy_number=frame.copy_number,
            item_index=frame.item_index,
        )
        env.journal.add(started)
    keep_late = partial(_record_late_output, frame, path, step, key)
    with env.undos.running(key, keep_late):
        try:
            await asyncio.sleep(0)  # Branches that start together share one write, so none has a head start.
            await env.journal.flush()
        except asyncio.CancelledError:
            if is_first:
                env.journal.add(ev.EffectDropped(env.clock.time(), path, key))
            raise
        output = await call()
        if frame.is_cut_off():
            keep_late(output)
        return output


def _record_late_output(frame: Frame, path: StepPath, step: str, key: str, output: object) -> None:
    """A step that was cut off may still run to its end. No step gets what it returned, but its undo needs it."""
    effect, codec = frame.env.replay.effects.open.get(key), _undo_of(frame, step).output
    if effect is not None and effect.finished is None and codec is not None:
        with suppress(CodecError):
            record_output(frame, path, step, codec.encode(output)[:2])


def record_output(frame: Frame, path: StepPath, step: str, output: Stored) -> None:
    """Keep what the step gave, if its undo takes that."""
    env, key = frame.env, frame.env.key_of(path)
    if _undo_of(frame, step).output is not None and key in env.replay.effects.open:
        env.journal.add(ev.EffectFinished(env.clock.time(), path, key, output=Raw(output[1]), variant=output[0]))


async def run_tool(
    frame: Frame,
    path: StepPath,
    agent: str,
    tool: str,
    arguments: Mapping[str, Any],
    call: Callable[[], Awaitable[Any]],
) -> Any:
    step = tool_undo_name(agent, tool)
    undo = _undo_of(frame, step)
    stored = {
        param.name: param.codec.encode(param.codec.validated(arguments[param.tool_argument]))[:2]
        for param in undo.params
        if param.codec is not None
    }
    output = await run_effect(frame, path, step, stored, call)
    if undo.output is not None:
        try:
            record_output(frame, path, step, undo.output.encode(output)[:2])
        except CodecError as error:
            raise InvalidOutputError(f"the result of the tool {tool!r} cannot be kept for its undo: {error}") from None
    return output


def _undo_of(frame: Frame, step: str) -> PlannedUndo:
    return frame.plan.undos[undo_key(frame.plan.name, step)]
