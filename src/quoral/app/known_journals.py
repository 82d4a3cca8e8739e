"""Reads a journal that this process already holds, without decoding a second copy of its events."""

from quoral.journal.events import Event
from quoral.stores.contract import KnownJournals, Store


async def read_known(store: Store, known: KnownJournals, execution_id: str) -> list[Event] | None:
    """The whole journal as it stands, in a new list. `None` unless the store confirms the part that is known."""
    if not (events := list(known.get(execution_id, ()))):  # Its owner may add to it while the store is read.
        return None
    added = await store.read_since(execution_id, len(events), events[-1])
    return None if added is None else events + added
