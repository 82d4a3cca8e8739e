"""Journals the messages that reach an execution. One that no longer applies is dropped."""

from msgspec.structs import replace

from quoral.engine.session import Session
from quoral.journal import events as ev
from quoral.stores.contract import Message


def take_message(session: Session, message: Message, *, may_retry: bool) -> None:
    """`may_retry` is false once the interpreter runs: a retry cannot reset what is in use."""
    event, records = message.event, session.records
    if isinstance(event, ev.CancelRequested) and not records.has_ended:
        _take_cancel_request(session, message)
        return
    session.log.consume(message.key)
    if isinstance(event, ev.ExecutionContinued):
        is_retry = event.is_retry and may_retry and records.can_retry
        while is_retry and session.cancel_requests:
            session.log.consume(session.cancel_requests.pop())
        if is_retry or not records.has_ended:
            session.log.add(replace(event, is_retry=is_retry))
    elif records.has_ended:
        return
    elif isinstance(event, ev.PathEvent) and _applies(session, event):
        session.log.add(event)
        if event.path in session.watchers:
            session.watchers[event.path]()


def _take_cancel_request(session: Session, message: Message) -> None:
    """The request stays in the inbox until the execution ends: after a crash, nothing else would wake a child."""
    session.cancel_requests.append(message.key)
    if not session.records.is_cancel_requested:
        session.log.add(message.event)


def _applies(session: Session, event: ev.PathEvent) -> bool:
    if isinstance(event, ev.PauseAnswered):
        pause = session.records.pauses.get(event.path)
        return pause is not None and pause.takes_answer and pause.opened.id == event.id
    child = session.records.children.get(event.path)
    if isinstance(event, ev.ChildReported):
        return child is not None and child.accepts(event)
    if isinstance(event, ev.QueueEntered | ev.QueueLeft):
        return child is not None
    return child is not None and not child.is_cancelled
