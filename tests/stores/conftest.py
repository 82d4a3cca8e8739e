from datetime import timedelta

import pytest

from quoral.stores.address import store_at
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore
from tests.support.servers import Postgres, shared


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.fleet)])
def address(request, tmp_path):
    if request.param == "postgres":
        return shared(Postgres).fresh_address()
    return "memory" if request.param == "memory" else f"sqlite:///{tmp_path}/store/quoral.db"


@pytest.fixture
async def new_owner(address):
    """Opens one more owner of the same database."""
    memory, stores = MemoryDatabase(), []

    async def open_store(lease=timedelta(seconds=30)):
        stores.append(store := MemoryStore(memory) if address == "memory" else store_at(address, lease=lease))
        await store.open()
        return store

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture
async def store(new_owner):
    return await new_owner()


@pytest.fixture
async def other(new_owner):
    return await new_owner()
