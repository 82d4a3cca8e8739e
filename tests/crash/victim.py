"""Workflows for processes that get killed, and the program that runs them: `victim.py FOLDER WORKFLOW LEASE ID...`.

Each run of a step first appends a line to `runs.log` with one system call, so a kill cannot hide that it began.
"""

import asyncio
import os
import random
import sys
from pathlib import Path

from quoral import App, Context, Workflow, action, arbiter, seconds, start, to

ITEMS = 4


def note(ctx, value):
    with (ctx.deps / "runs.log").open("ab", buffering=0) as log:
        log.write(f"{os.getpid()} {ctx.execution_id} {ctx.step.path} {ctx.idempotency_key} {value}\n".encode())
    return value


async def work(ctx, value):
    note(ctx, value)
    await asyncio.sleep(random.random() / 100)
    return value


@action
async def count_up(base: int, ctx: Context) -> list[int]:
    return await work(ctx, [base + offset for offset in range(ITEMS)])


@action
async def square(number: int, ctx: Context) -> int:
    return await work(ctx, number * number)


@action
def double(number: int, ctx: Context) -> int:
    return note(ctx, 2 * number)


@action
async def add(numbers: list[int], ctx: Context) -> int:
    return await work(ctx, sum(numbers))


@action
async def sign(total: int, ctx: Context) -> str:
    """No two runs give the same answer, so the output tells which runs were counted."""
    return await work(ctx, f"{total}/{ctx.step.copy_number}/{os.getpid()}")


@arbiter
async def is_not_first(answer: str, ctx: Context) -> bool:
    return await work(ctx, ctx.step.copy_number > 1)


@action
async def publish(signatures: list[str], ctx: Context) -> str:
    return await work(ctx, ",".join(signatures))


@action
async def held_up(number: int, ctx: Context) -> int:
    """Waits for the file `go`."""
    note(ctx, number)
    while not (ctx.deps / "go").exists():
        await asyncio.sleep(0.01)
    return os.getpid()


async def release(number: int, ctx: Context) -> None:
    await work(ctx, "released")


@action(undo=release)
async def book(number: int, ctx: Context) -> str:
    await work(ctx, "booked")
    return ctx.idempotency_key


booker = Workflow("booker", start(int).to(book).finish(str))
bookings = Workflow(
    "bookings",
    start(int)
    .parallel(book.times(3), to(booker, placement="any_instance").times(2))
    .join_quorum(min=2)
    .finish(list[str]),
)
squarer = Workflow("squarer", start(int).to(square).finish(int))
doubler = Workflow("doubler", start(int).to(double).finish(int))
mixed = Workflow(
    "mixed",
    start(int)
    .to(count_up)
    .for_each(to(squarer).to(doubler, placement="any_instance"), max_concurrency=2)
    .join()
    .to(add)
    .parallel(sign.times(5))
    .accepted_by(is_not_first)
    .join_quorum(min=2)
    .to(publish)
    .finish(str),
    max_concurrent_executions=2,
)
half_done = Workflow("half_done", start(int).parallel(square, held_up).join().to(add).finish(int))


def app_in(folder, lease=30):
    return App(store=f"sqlite:///{folder}/quoral.db", deps=folder, lease=seconds(lease))


async def main(folder, name, lease, *ids):
    async with app_in(Path(folder), float(lease)) as app:
        print("ready", flush=True)
        for id in ids:
            print(id, (await app.execute(globals()[name], int(id), id=id)).output, flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
