"""What a wide launch keeps alive, and what each of its branches is given."""

import asyncio
import gc
from dataclasses import dataclass
from datetime import timedelta

import pytest
from pydantic import BaseModel

from quoral import App, Retry, Workflow, action, start, to
from quoral.launch.driver import STARTS_PER_WAVE
from quoral.stores.memory.store import MemoryStore

WIDTH = 4 * STARTS_PER_WAVE


@action
async def numbers_below(count: int) -> list[int]:
    return list(range(count))


@action
async def total(numbers: list[int]) -> int:
    return sum(numbers)


each = start(int).to(numbers_below)


def tracked_objects() -> int:
    gc.collect()
    return len(gc.get_objects())


async def test_a_finished_branch_leaves_nothing_for_the_garbage_collector_to_walk():
    counts = []

    @action
    async def count(number: int) -> int:
        if number % STARTS_PER_WAVE == 0:
            counts.append(tracked_objects())
        return number

    async with App(store="memory") as app:
        await app.execute(Workflow("w", each.for_each(count).join_quorum(min=WIDTH).to(total).finish(int)), WIDTH)
    assert counts[-1] - counts[1] < STARTS_PER_WAVE / 4


async def test_a_running_branch_keeps_few_objects_alive():
    arrived, counts, everyone = [], [], asyncio.Event()

    async def wait(number: int) -> int:
        arrived.append(number)
        if len(arrived) in (STARTS_PER_WAVE, WIDTH):
            counts.append(tracked_objects())
        if len(arrived) == WIDTH:
            everyone.set()
        await everyone.wait()
        return number

    async with App(store="memory") as app:
        await app.execute(Workflow("w", each.for_each(action(wait)).join().to(total).finish(int)), WIDTH)
    assert (counts[1] - counts[0]) / (WIDTH - STARTS_PER_WAVE) < 13


class SlowStore(MemoryStore):
    """Each commit takes twenty iterations of the event loop."""

    most_tasks = 0

    def append(self, write, done, turns_left=20):
        self.most_tasks = max(self.most_tasks, len(asyncio.all_tasks()))
        if turns_left:
            asyncio.get_running_loop().call_soon(self.append, write, done, turns_left - 1)
        else:
            super().append(write, done)


@pytest.mark.parametrize("join", ["all", "vote"])
async def test_quick_branches_do_not_pile_up_behind_a_slow_write(join):
    @action
    async def same(number: int) -> int:
        return number

    store, launch, width = SlowStore(), each.for_each(same), 2 * WIDTH
    path = launch.join().to(total) if join == "all" else launch.join_vote(or_plurality=True)
    async with App(store=store) as app:
        result = await app.execute(Workflow("w", path.finish(int)), width)
    assert result.output == (sum(range(width)) if join == "all" else 0)
    assert store.most_tasks < 2 * STARTS_PER_WAVE + 10


@pytest.mark.parametrize("limit", [None, WIDTH - 1])
async def test_every_branch_that_has_a_slot_runs_if_losers_must_finish(limit):
    ran = []

    @action
    async def note(number: int) -> int:
        ran.append(number)
        return number

    launch = each.for_each(note, max_concurrency=limit).join_quorum(min=1, losers="finish")
    async with App(store=SlowStore()) as app:
        await app.execute(Workflow("w", launch.to(total).finish(int)), WIDTH)
    assert sorted(ran) == list(range(limit or WIDTH))


class Plain(BaseModel):
    words: list[str]


class Defaulted(BaseModel):
    words: list[str]
    note: str = "unset"


@dataclass
class Blob:
    words: list[str]
    data: bytes = b"\xff"


@pytest.mark.parametrize("kind", [Plain, Defaulted, Blob])
async def test_each_attempt_gets_its_item_as_the_list_had_it(kind):
    items, seen = [kind(words=['a], "b']), kind(words=["{é\n"])], []

    @action
    async def listed(_: int) -> list[kind]:
        return items

    @action(retry=Retry(attempts=2, backoff=timedelta(microseconds=1)))
    async def spoil(item: kind) -> str:
        seen.append((repr(item), getattr(item, "model_fields_set", None)))
        word = item.words.pop()
        if seen.count(seen[-1]) == 1:
            raise ValueError("once more")
        return word

    async with App(store="memory") as app:
        result = await app.execute(Workflow("w", start(int).to(listed).for_each(to(spoil)).join().finish(list[str])), 0)
    assert result.output == ['a], "b', "{é\n"]
    assert sorted(seen) == sorted((repr(item), getattr(item, "model_fields_set", None)) for item in items * 2)
