"""Stores for the commands that work on stored executions. None of them leaves a new database behind."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from quoral.core.errors import NotFoundError
from quoral.stores.address import DEFAULT_ADDRESS, store_at
from quoral.stores.contract import Store

if TYPE_CHECKING:
    from quoral.app.app import App

SQLITE = "sqlite:///"
NO_STORE_YET = "this folder (no store yet)"
_POLL_SECONDS = 0.25
_LEASE = timedelta(seconds=30)


async def _locate_store(address: str | None, *, or_empty: bool = False) -> Store:
    """The store, not yet open. With `or_empty`, a folder in which nothing has run yet has an empty one."""
    store = store_at(address, lease=_LEASE)
    if await store.exists():
        return store
    if address is not None or os.environ.get("QUORAL_STORE"):
        raise NotFoundError(f"there is no store at {store.address}")
    if or_empty:
        empty = store_at("memory", lease=_LEASE)
        empty.address = NO_STORE_YET
        return empty
    raise NotFoundError(f"nothing has run in this folder: there is no {DEFAULT_ADDRESS.removeprefix(SQLITE)}")


@asynccontextmanager
async def existing_store(address: str | None, *, or_empty: bool = False) -> AsyncIterator[Store]:
    """The open store. Raises `NotFoundError` if there is none, unless `or_empty` and no address was given."""
    store = await _locate_store(address, or_empty=or_empty)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def existing_app(address: str | None, *, or_empty: bool = False) -> AsyncIterator["App"]:
    """An open app, with no workflows, on the store that `existing_store` would give."""
    from quoral.app.app import App

    async with App(store=await _locate_store(address, or_empty=or_empty)) as app:
        yield app


async def wait_for_default_store() -> None:
    """Return once something has run in this folder."""
    store = store_at(None, lease=_LEASE)
    while not await store.exists():
        await asyncio.sleep(_POLL_SECONDS)


def store_option(store: Store) -> str | None:
    """What `--store` must say for another command in this shell to find `store`."""
    return None if store.address == store_at(None, lease=_LEASE).address else store.address
