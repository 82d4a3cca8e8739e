"""A pause: opened once, then answered, expired or withdrawn."""

from datetime import timedelta
from typing import Any

from msgspec import Raw, json

from quoral.core.codec import Codec, CodecError
from quoral.core.errors import QuestionExpiredError, StoreError
from quoral.core.runtime import Suspended
from quoral.engine.frame import Frame
from quoral.journal.events import PauseAnswered, PauseClosed, PauseOpened


async def ask(frame: Frame, path: str, name: str, question: bytes, answer: Codec, expires: timedelta | None) -> Any:
    """The answer to the pause at `path`. Raises `Suspended` until there is one."""
    session = frame.session
    pause = session.records.pauses.get(path)
    if pause is not None and pause.is_open and _has_expired(pause.opened, session.clock.time()):
        await _fetch_mail(frame)  # An answer given just in time may still be in the inbox.
        if pause.is_open:
            await session.log.reach(
                session.log.add(PauseClosed(session.clock.time(), path, pause.opened.id, "expired"))
            )
            await _fetch_mail(frame)  # The store takes no more answers now, but it may have taken one since.
    session.records.news.pop(path, None)
    if pause is not None and pause.answered is not None:
        try:
            return read_answer(pause.answered, answer)
        except CodecError:  # A process without the code could check only the schema. Ask again.
            session.log.add(PauseClosed(session.clock.time(), path, pause.opened.id, "invalid"))
    if pause is not None and pause.closed is not None and pause.closed.reason == "expired":
        raise QuestionExpiredError(f"nobody answered within {expires}")
    opened = (
        pause.opened if pause is not None and pause.is_open else _open(frame, path, name, question, answer, expires)
    )
    raise Suspended([path], opened.expires_at)


def read_answer(answered: PauseAnswered, codec: Codec) -> Any:
    data = bytes(answered.answer)
    return codec.parse(data) if answered.variant is None else codec.decode(data, answered.variant)


async def _fetch_mail(frame: Frame) -> None:
    try:
        await frame.session.owner.fetch_mail()
    except StoreError as error:
        raise frame.session.store_failed(error) from None
    frame.check_may_start()


def _has_expired(opened: PauseOpened, now: float) -> bool:
    return opened.expires_at is not None and now >= opened.expires_at


def _open(frame: Frame, path: str, name: str, question: bytes, answer: Codec, expires: timedelta | None) -> PauseOpened:
    frame.check_may_start()
    session = frame.session
    now = session.clock.time()
    expires_at = None if expires is None else now + expires.total_seconds()
    # In a tree, time in the queue can move a deadline, so only the owner can tell that it has passed.
    deadline = frame.deadline if session.slot is None else None
    closes_at = min((time for time in (expires_at, deadline) if time is not None), default=None)
    pause_id = f"pause-{session.digest(path, len(session.log.events))}"
    schema = Raw(json.encode(answer.schema))
    opened = PauseOpened(now, path, pause_id, name, Raw(question), schema, expires_at, closes_at)
    session.log.add(opened)
    return opened
