"""Stores for the commands that work on stored executions. None of them leaves a new database behind."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from quoral.core.errors import NotFoundError
from quoral.stores.address import DEFAULT_ADDRESS, store_at
from quoral.stores.contract import Store

_SQLITE = "sqlite:///"
_LEASE = timedelta(seconds=30)


async def locate_store(address: str | None, *, or_empty: bool = False) -> Store:
    """The store, not yet open. With `or_empty`, a folder in which nothing has run yet has an empty one."""
    store = store_at(address, lease=_LEASE)
    if await store.exists():
        return store
    if address is not None or os.environ.get("QUORAL_STORE"):
        raise NotFoundError(f"there is no store at {store.address}")
    if or_empty:
        return store_at("memory", lease=_LEASE)
    raise NotFoundError(f"nothing has run in this folder: there is no {DEFAULT_ADDRESS.removeprefix(_SQLITE)}")


@asynccontextmanager
async def existing_store(address: str | None, *, or_empty: bool = False) -> AsyncIterator[Store]:
    store = await locate_store(address, or_empty=or_empty)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


def store_option(store: Store) -> str | None:
    """What `--store` must say for another command in this shell to find `store`."""
    return None if store.address == store_at(None, lease=_LEASE).address else store.address
