"""Addresses messages inside a tree.

A child goes on only when its parent tells it to, so that the parent's `max_concurrency` and deadlines hold.
A message for a child therefore comes with a `ChildWoken` for the ancestors above it, and it is the topmost
of these that a worker takes.
"""

from collections.abc import Sequence
from uuid import uuid4

from quoral.journal.events import CancelRequested, ChildWoken, Event, Link
from quoral.journal.index import stands_alone
from quoral.stores.contract import Message


def route(to: str, ancestors: Sequence[Link], event: Event, *, from_root: bool) -> list[Message]:
    """The messages that bring `event` to the execution `to`, which has these `ancestors`.

    An event from outside may find it paused, and comes `from_root`. One from a running descendant cannot.
    """
    key = uuid4().hex
    messages = []
    while True:
        is_top = not ancestors if from_root else stands_alone(ancestors)
        messages.append(Message(to, key, event, wakes=is_top or isinstance(event, CancelRequested)))
        if is_top:
            return messages
        *ancestors, parent = ancestors
        to, event = parent.execution_id, ChildWoken(event.at, parent.path)
