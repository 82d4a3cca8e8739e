"""Writes to a store by hand, as the engine would."""

import asyncio
from decimal import Decimal

from msgspec import Raw

from quoral.core.money import Usage
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import CallEnded, ExecutionStarted, ExecutionStopped, Link, PauseOpened, StepFinished
from quoral.stores.contract import Child, Release, StoredFlow, Write

FLOW = StoredFlow("digest", b'{"nodes":[]}')


def started(workflow="w", at=1.0, **fields):
    return ExecutionStarted(at, workflow=workflow, flow=FLOW.digest, start=0, input=Raw(b'{"n":1}'), **fields)


def step(text="x", at=2.0):
    return StepFinished(at, "step", output=Raw(f'"{text}"'.encode()))


def stopped(status, at=3.0, **fields):
    return ExecutionStopped(at, status=ExecutionStatus(status), **fields)


def call(usd, tokens=10, outcome="answered", **usage):
    return CallEnded(2.0, "agent", key="key", outcome=outcome, usage=Usage(tokens, usd=usd and Decimal(usd), **usage))


def question(pause_id, **fields):
    return PauseOpened(
        2.0, "ask", id=pause_id, name="ask", input=Raw(b'"ok?"'), schema=Raw(b'{"type":"boolean"}'), **fields
    )


def child(child_id, *ancestors, is_queued=False, workflow="w"):
    links = tuple(Link(ancestor, "child", is_queued) for ancestor in ancestors)
    return Child(child_id, started(workflow, ancestors=links), FLOW)


async def append(store, write):
    done = asyncio.get_running_loop().create_future()
    store.append(write, done.set_result)
    if error := await done:
        raise error


async def eventually(check, seconds=20):
    """The first true value of an async `check`, for what another thread or process brings about."""
    pause = 0.005
    async with asyncio.timeout(seconds):
        while not (value := await check()):
            await asyncio.sleep(pause := min(pause * 1.5, 0.1))
    return value


class Pen:
    """One owner's hold on one execution, which keeps count of the position."""

    def __init__(self, store, execution_id, epoch=1, position=0, pools=None):
        self.store, self.id, self.epoch, self.position = store, execution_id, epoch, position
        self.pools = pools or (execution_id,)

    @classmethod
    async def create(cls, store, execution_id, *events, start=None, pools=None, **changes):
        pen = cls(store, execution_id, pools=pools)
        await pen.write(start or started(), *events, flow=FLOW, **changes)
        return pen

    @classmethod
    async def claim(cls, store, execution_id, **options):
        claim = await store.claim(execution_id, **options)
        return claim and cls(store, execution_id, claim.epoch, len(claim.events))

    async def write(self, *events, **changes):
        await append(self.store, Write(self.id, self.epoch, self.position, list(events), self.pools, **changes))
        self.position += len(events)

    async def stop(self, status, at=3.0, **release):
        await self.write(stopped(status, at), release=Release(**release))

    async def reserve(self, key, amount, *lines):
        return await self.store.reserve(self.id, self.epoch, key, amount, lines)
