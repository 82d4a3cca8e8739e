"""A memory store that is slow, fails, and loses its process, whenever the run's faults say so."""

import asyncio
from contextvars import Context

from quoral import StoreError, seconds
from quoral.stores.memory.database import MemoryDatabase
from quoral.stores.memory.store import MemoryStore

LEASE = seconds(3)


class Database(MemoryDatabase):
    def notify(self, topics):
        Context().run(super().notify, topics)  # News still spreads if its sender dies.


def _remote(name):
    """A call that takes time each way, and may fail on its way there."""

    async def call(self, *args, **options):
        await self._travel()
        if self._faults.fails_call():
            raise StoreError(f"a staged failure of {name}")
        answer = await getattr(MemoryStore, name)(self, *args, **options)
        await self._travel()
        return answer

    return call


class FaultyStore(MemoryStore):
    def __init__(self, process):
        super().__init__(process.world.database, lease=LEASE)
        self._process = process
        self._world = process.world
        self._faults = process.world.faults

    def watch(self, callback):
        loop, context = self._world.loop, self._process.context
        return super().watch(lambda topic: loop.call_soon(callback, topic, context=context.copy()))

    def append(self, write, done):
        if delay := self._faults.latency():
            self._world.loop.call_later(delay, self._land, write, done, context=Context())
        else:
            self._land(write, done)

    def _land(self, write, done):
        if self._process.is_dead:
            return
        is_before, fault = self._faults.at_commit()
        errors = []
        if fault is None or not is_before:
            super().append(write, errors.append)
            if errors == [None]:
                self._world.committed(write)
        if fault == "crash":
            self._process.crash()
            return
        if fault == "error":
            errors = [StoreError("a staged failure of a commit")]
        if fault == "freeze":
            self._process.freeze()
        loop, context = self._world.loop, self._process.context.copy()
        if self._faults.is_instant and fault is None and not self._process.is_frozen:
            done(*errors)
        else:
            loop.call_later(self._faults.latency(), done, *errors, context=context)

    async def _travel(self):
        if delay := self._faults.latency():
            await asyncio.sleep(delay)
        if self._process.is_dead:
            await self._world.loop.create_future()

    abandon = _remote("abandon")
    claim = _remote("claim")
    claim_ready = _remote("claim_ready")
    mail = _remote("mail")
    next_wake = _remote("next_wake")
    pause = _remote("pause")
    post = _remote("post")
    read = _remote("read")
    read_many = _remote("read_many")
    read_start = _remote("read_start")
    reserve = _remote("reserve")
    summary = _remote("summary")
