"""The history in the requests of an execution in a thread. Its journal leaves that out, since the thread holds it.

The messages are made again from the thread's exchanges. A request names them by digest, so only those that were
really sent can be shown.
"""

from msgspec import Raw, json

from quoral.core.encoding.ropes import Shared
from quoral.core.paths import branches_above, split_revision
from quoral.journal.events import NOTHING, ExecutionStarted, StepFinished
from quoral.models.agents.history import latest, messages_of
from quoral.models.agents.transcript import PromptRecord
from quoral.models.fingerprints import records_of
from quoral.results.history import Attempt, JournalHistory
from quoral.stores.contract import Store


async def history_records(
    store: Store, started: ExecutionStarted, history: JournalHistory, attempt: Attempt
) -> dict[str, Raw]:
    """By digest, the records of the messages that may have come before the prompt of `attempt`."""
    if started.thread is None or not attempt.requests:
        return {}
    thread = started.exchanges or await store.thread_before(history.execution_id)
    given = [] if started.history == NOTHING else [started.history]
    exchanges = [bytes(exchange) for exchange in (*given, *thread, *_added_before(history, attempt))]
    records: dict[str, Raw] = {}
    count = _exchanges_sent(history, attempt)
    for most in {None, count, count - len(given)}:
        for with_tools in (False, True):
            records |= records_of(messages_of(latest(exchanges, most), with_tools=with_tools))
    return records


def _exchanges_sent(history: JournalHistory, attempt: Attempt) -> int:
    """Only the first attempt at an agent's first answer records it."""
    path = split_revision(attempt.started.path)[0]
    attempts = (entry for entry in history.entries if isinstance(entry, Attempt) and entry.started.path == path)
    prompts = (bytes(part.data) for each in attempts for part in each.parts if part.kind == "prompt")
    return json.decode(next(prompts, b'{"text": ""}'), type=PromptRecord).history


def _added_before(history: JournalHistory, attempt: Attempt) -> list[Shared]:
    """What earlier steps added, except those in the branches beside it and the answers that it revises."""
    own = dict(branches_above(history.launches, attempt.started.path))
    agent, added = split_revision(attempt.started.path)[0], []
    for path, earlier in history.attempts.items():
        if isinstance(ended := earlier.ended, StepFinished) and ended.history != NOTHING:
            is_beside = any(own.get(launch, index) != index for launch, index in branches_above(history.launches, path))
            if earlier.position < attempt.position and not is_beside and split_revision(path)[0] != agent:
                added.append(ended.history)
    return added
