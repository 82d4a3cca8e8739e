"""The callbacks that watch a store's topics, and which topics a write touches."""

import asyncio
from collections.abc import Callable, Iterable

from quoral.journal.index import is_queued
from quoral.stores.contract import Message, Topic, Write

Topics = tuple[Topic, ...]
MAIL: Topics = ("mail",)
WORK: Topics = ("work",)
ALL_TOPICS: Topics = ("mail", "work")


def topics_of_mail(messages: Iterable[Message]) -> Topics:
    """A message that wakes may make its execution ready, which is work."""
    return ALL_TOPICS if any(message.wakes for message in messages) else MAIL


def topics_of(write: Write) -> Topics:
    is_work = (
        write.release is not None
        or bool(write.freed)
        or write.frees_stale_holds
        or (bool(write.children) and any(is_queued(child.started) for child in write.children))
    )
    if write.messages:
        return ALL_TOPICS if is_work else topics_of_mail(write.messages)
    return WORK if is_work else ()


class Watchers:
    """Calls back in the next iteration of the event loop, once for each topic however often it was raised."""

    def __init__(self) -> None:
        self._callbacks: dict[object, Callable[[Topic], None]] = {}
        self._raised: dict[Topic, None] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def add(self, callback: Callable[[Topic], None]) -> Callable[[], object]:
        loop, token = asyncio.get_running_loop(), object()
        if loop is not self._loop:
            self._loop, self._raised = loop, {}
        self._callbacks[token] = callback
        return lambda: self._callbacks.pop(token, None)

    def clear(self) -> None:
        self._callbacks.clear()

    def notify(self, topics: Topics) -> None:
        if not topics or not self._callbacks or self._loop is None:
            return
        if not self._raised:
            self._loop.call_soon(self._call_back)
        self._raised.update(dict.fromkeys(topics))

    def _call_back(self) -> None:
        topics, self._raised = self._raised, {}
        for topic in topics:
            for token in list(self._callbacks):
                if callback := self._callbacks.get(token):
                    callback(topic)
