"""Turns `reuse=`, the id of an execution or a batch, into the one execution whose answers a run may take."""

import asyncio
from array import array
from collections.abc import Container
from typing import cast

from msgspec.structs import replace

from quoral.app.opening import RunRequest
from quoral.core.encoding.codec import CodecError
from quoral.core.errors import NotFoundError
from quoral.engine.source_reads import SourceReads
from quoral.engine.starts import pick_start
from quoral.journal.events import ExecutionStarted
from quoral.journal.requests import content_digest
from quoral.stores.contract import Store

NO_SOURCE = ""
"""For a run that was given `reuse=` and has nothing to take. It still needs no key until it calls a model."""
_PAGE = 100


class ReuseSources:
    """The executions under one `reuse=`. A row of a batch serves the run that has its input, or else its key."""

    def __init__(self, store: Store, id: str, *, is_batch: bool) -> None:
        self._store = store
        self._reads = SourceReads(store)
        self._id = id
        self._is_batch = is_batch
        self._taken = array("q")
        """A hash of the id of each row that was paired by its key, until `_by_input` is made."""
        self._by_input: dict[str, list[str]] | None = None
        self._indexing = asyncio.Lock()

    @classmethod
    async def find(cls, store: Store, request: RunRequest, *, is_batch: bool) -> "ReuseSources":
        """Raises `NotFoundError` for an unknown id, unless the run has begun: its source may be pruned by now."""
        id = request.reuse
        assert id is not None
        has_rows, is_execution = bool(await store.summaries(map_id=id, limit=1)), await store.summary(id) is not None
        if not has_rows and not is_execution:
            begun = await (store.summaries(map_id=request.id, limit=1) if is_batch else store.summary(request.id))
            if not begun:
                raise NotFoundError(f"cannot reuse {id!r}: no execution or batch has that id in {store.address}")
        return cls(store, id, is_batch=has_rows and (is_batch or not is_execution))

    async def of(self, request: RunRequest, key: str | None = None) -> str:
        """The id of the source for `request`. `key` is its key in its own batch."""
        if not self._is_batch:
            return self._id
        if (data := _stored_input(request)) is None:
            return NO_SOURCE
        twin = f"{self._id}:{key}"
        started = None if key is None else await self._start_of(twin)
        is_same = started is not None and bytes(started.input) == data
        if is_same and self._by_input is None:
            self._taken.append(hash(twin))
            return twin
        if rows := (await self._rows_by_input()).get(content_digest(data)):
            return rows.pop(rows.index(twin) if is_same and twin in rows else -1)
        return NO_SOURCE if started is None or is_same else twin

    def take_moved(self, request: RunRequest, among: Container[str]) -> str:
        """The id of a row in `among` that had this input, and that `of` has given to no other row."""
        if self._by_input is None or (data := _stored_input(request)) is None:  # With no index, no row has moved.
            return NO_SOURCE
        rows = self._by_input.get(content_digest(data), [])
        index = next((index for index in reversed(range(len(rows))) if rows[index] in among), None)
        return NO_SOURCE if index is None else rows.pop(index)

    async def _start_of(self, id: str) -> ExecutionStarted | None:
        events = await self._reads.read(id)
        return cast(ExecutionStarted, events[0]) if events else None

    async def _rows_by_input(self) -> dict[str, list[str]]:
        async with self._indexing:
            if self._by_input is None:
                self._by_input = await self._index()
        return self._by_input

    async def _index(self) -> dict[str, list[str]]:
        found: list[tuple[str, str]] = []
        before = None
        while page := await self._store.summaries(map_id=self._id, before=before, limit=_PAGE):
            starts = await asyncio.gather(*(self._start_of(row.id) for row in page))
            pairs = zip(page, starts, strict=True)
            found += ((content_digest(bytes(started.input)), row.id) for row, started in pairs if started is not None)
            before = page[-1].id
        taken, rows = set(self._taken), dict[str, list[str]]()
        for digest, id in found:
            if hash(id) not in taken:
                rows.setdefault(digest, []).append(id)
        return rows


def _stored_input(request: RunRequest) -> bytes | None:
    """`None` for an invalid input, whose error is raised when the execution starts."""
    try:
        return pick_start(request.plan, request.input)[2]
    except CodecError:
        return None


async def with_source(store: Store, request: RunRequest) -> RunRequest:
    """`request`, with the id of one execution as its `reuse`."""
    if request.reuse is None:
        return request
    sources = await ReuseSources.find(store, request, is_batch=False)
    return replace(request, reuse=await sources.of(request))
