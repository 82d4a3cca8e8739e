from datetime import UTC, datetime

import pytest

from quoral import App
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore
from quoral.testing import VirtualClock
from tests.stores.conftest import address as address


@pytest.fixture
def new_app(address):
    """Makes apps that share one store, as processes do."""
    memory = MemoryDatabase()
    return lambda **options: App(store=MemoryStore(memory) if address == "memory" else address, **options)


@pytest.fixture
def clock():
    """A minute before the end of a Sunday that ends a month."""
    return VirtualClock(start=datetime(2026, 5, 31, 23, 59, tzinfo=UTC))
