"""Journals what a step asks of a model: as it is sent, or as a recorded answer is reused for it."""

from collections.abc import Container, Mapping

from msgspec import Raw, json
from msgspec.structs import replace

from quoral.core.money import NO_USAGE
from quoral.core.paths import StepPath
from quoral.core.runtime import RequestRecord
from quoral.engine.frame import Frame
from quoral.journal.answers import RecordedTurn
from quoral.journal.events import CallStarted, RequestMade
from quoral.journal.requests import MessageRecord, content_digest


def _request_event(frame: Frame, path: StepPath, request: RequestRecord) -> RequestMade:
    return RequestMade(
        frame.env.clock.time(),
        path,
        model=request.model,
        model_options=request.model_options,
        setup=request.setup,
        messages=request.messages,
        native=request.native,
        copy_number=frame.copy_number,
        item_index=frame.item_index,
    )


def record_sent(frame: Frame, path: StepPath, request: RequestRecord, framing: bytes, max_tokens: int | None) -> None:
    digest = content_digest(framing) if framing else ""
    event = replace(_request_event(frame, path, request), framing=digest, max_tokens=max_tokens)
    _add(frame, event, request, {digest: framing} if framing else {})


async def reuse_turn(
    frame: Frame, step: StepPath, path: StepPath, request: RequestRecord, account: str, *, is_racing: bool
) -> RecordedTurn | None:
    """The source's answer to `request`, if it has one. The caller records it at `path`, in the same write."""
    env, reuse = frame.env, frame.env.reuse
    assert reuse is not None
    wanted = _request_event(frame, path, request)
    if env.services.playback is not None:  # It shows how a request differs from the recorded one.
        records = (*request.history(), *request.contents.items())
        wanted = replace(wanted, contents={digest: Raw(data) for digest, data in records})
    found = await reuse.find_turn(wanted, step, is_racing=is_racing, deadline=frame.deadline)
    if found is None:
        reuse.order.note_model_call(step)
        await reuse.wait_if_lost(env.started.ancestors)
        return None
    frame.check_may_start()
    sent, key = found.request, env.calls.new_key()
    reuse.take_turn(path, found)
    _add(
        frame,
        replace(sent, at=wanted.at, path=path, copy_number=frame.copy_number, item_index=frame.item_index),
        request,
        reuse.contents_of(sent.framing, sent.model_options),
    )
    env.journal.add(CallStarted(env.clock.time(), step, key=key, account=account, model=sent.model, estimate=NO_USAGE))
    env.calls.end(key, "reused", NO_USAGE)
    return found


def _add(frame: Frame, event: RequestMade, request: RequestRecord, more: Mapping[str, bytes]) -> None:
    stored, history = frame.env.replay.contents, []
    for record in request.history():
        if record[0] in frame.env.histories.recorded:
            break
        history.append(record)
    if history:
        frame.env.histories.recorded.add(history[0][0])
    contents = {**dict(reversed(history)), **request.contents, **more}
    # Each execution of a thread would otherwise store the whole conversation again.
    left_out = () if frame.env.started.thread is None else _history_in(event, contents, stored)
    new = {digest: Raw(data) for digest, data in contents.items() if digest not in stored and digest not in left_out}
    frame.env.journal.add(replace(event, contents=new))


def _history_in(event: RequestMade, contents: Mapping[str, bytes], stored: Container[str]) -> set[str]:
    """The digests of the messages before the prompt, which is the last user message that asks for no repair."""
    history, digest, is_before_prompt = set[str](), event.messages, False
    while digest in contents:
        message = json.decode(contents[digest], type=MessageRecord)
        if digest in stored:  # What follows an earlier prompt of this execution is its own, as in a revision.
            history.clear()
        elif is_before_prompt:
            history.add(digest)
        is_before_prompt |= message.role == "user" and not message.is_repair
        digest = message.previous
    return set() if digest in stored else history
