"""The payload and step bodies that every peer runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from pydantic import BaseModel

TEXT = "lorem ipsum dolor sit amet, " * 7 + "done"  # 200 bytes
CHAIN_STEPS = 100
PANEL_WIDTH = 3
PANEL_RUNS = 1000
PANEL_CONCURRENCY = 100
QUORUM_DELAYS_MS = (10, 20, 500)
QUORUM = 2
AGENT_CALLS = 100
BATCH_CONCURRENCY = 32
INSTRUCTIONS = "Give the item back with n set to 1."
MODEL = "gpt-5-mini"


class Item(BaseModel):
    n: int
    text: str


Run = Callable[[Item], Awaitable[Item]]


@dataclass(frozen=True)
class Case:
    peer: str
    workload: str
    store: str
    n: int = 0
    location: str = ""  # SQLite path or PostgreSQL address
    model_url: str = ""

    @property
    def is_streamed(self) -> bool:
        return self.workload in ("call-streamed", "call-paced")


@dataclass
class Probe:
    """What the step bodies note about a quorum."""

    answered_at: float = 0.0
    handovers: list[float] = field(default_factory=list)
    slowest_branch: list[str] = field(default_factory=list)


PROBE = Probe()


async def work(item: Item) -> Item:
    """The no-op step."""
    if PROBE.answered_at:
        PROBE.handovers.append(time.perf_counter() - PROBE.answered_at)
        PROBE.answered_at = 0.0
    return Item(n=item.n + 1, text=item.text)


async def nap(item: Item) -> Item:
    """A quorum branch: sleep item.n ms and log what became of the slowest one."""
    log = PROBE.slowest_branch if item.n == max(QUORUM_DELAYS_MS) else []
    try:
        await asyncio.sleep(item.n / 1000)
    except asyncio.CancelledError:
        log.append("cancelled")
        raise
    log.append("completed")
    if item.n == QUORUM_DELAYS_MS[QUORUM - 1]:
        PROBE.answered_at = time.perf_counter()
    return item


def split(item: Item, values: Iterable[int]) -> list[Item]:
    return [Item(n=n, text=item.text) for n in values]


def merge(items: list[Item]) -> Item:
    return Item(n=sum(item.n for item in items), text=items[0].text)


def repeated(call: Run) -> Run:
    """One sample of the `call` workloads: calls in a row, each with the same item."""

    async def run(item: Item) -> Item:
        return merge([await call(item) for _ in range(AGENT_CALLS)])

    return run
