"""What a write changes in its execution's thread, which is the same in every store.

A thread has a queue of the executions that have not ended, and a log of exchanges. An execution joins the queue when it
is created or retried, and only the first in the queue runs. It leaves when it ends, and if it finished, its exchanges
join the log in the same commit. Whenever one of the thread's executions is released, the first in the queue is made
ready if it is `queued`. So one that is released just after the one before it has ended is not forgotten.
"""

from msgspec import Raw, Struct
from msgspec.structs import replace

from quoral.journal.events import ExecutionStarted, ExecutionStopped
from quoral.journal.index import asks_for_retry
from quoral.stores.contract import Store, Write


class ThreadChange(Struct, frozen=True):
    thread: str
    joins: bool
    leaves: bool
    added: tuple[Raw, ...]


def thread_change(write: Write) -> ThreadChange | None:
    started = write.started
    if started is None or started.thread is None:
        return None
    joins, leaves, added = write.position == 0, False, tuple[Raw, ...]()
    for event in write.events:
        if asks_for_retry(event):
            joins, leaves = True, False
        elif type(event) is ExecutionStopped and event.status.has_ended:
            joins, leaves, added = False, True, event.history
    return ThreadChange(started.thread, joins, leaves, added) if joins or leaves or write.release else None


async def with_thread_inlined(store: Store, execution_id: str, started: ExecutionStarted) -> ExecutionStarted:
    """The start for a copy of an execution: it begins with the same history, and is in no thread."""
    if started.thread is None:
        return started
    return replace(started, thread=None, exchanges=tuple(await store.thread_before(execution_id)))
