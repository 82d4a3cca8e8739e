"""A workflow that revises and scores its answers, as a program for `Yard.spawn` to start and kill."""

import asyncio
import random
import sys
from pathlib import Path

from quoral import Agent, Context, Workflow, action, arbiter, start, tool
from quoral.testing import CallTool, ScriptedModel
from tests.crash.victim import app_in, work


async def draw(ctx: Context) -> str:
    return await work(ctx, str(random.random()))


async def put_back() -> None:
    await asyncio.sleep(0.001)


def draft(request):
    """Each run of the agent draws once, and answers with all that it has drawn in its conversation."""
    has_drawn = len(request.tool_results) > sum("was rejected" in repr(message) for message in request.messages)
    return "+".join(request.tool_results) if has_drawn else CallTool("draw")


@arbiter
async def has_three_draws(answer: str, ctx: Context) -> bool:
    return await work(ctx, answer.count("+") == 2)


async def rate(answer: str, ctx: Context) -> float:
    return await work(ctx, random.random())


@action
async def announce(answer: str, ctx: Context) -> str:
    return await work(ctx, answer)


drafter = Agent("drafter", input=int, output=str, tools=[tool(draw, undo=put_back)], model=ScriptedModel(default=draft))
contest = Workflow(
    "contest",
    start(int)
    .parallel(drafter.times(4))
    .accepted_by(has_three_draws, revisions=2)
    .join_best(score=rate, enough=0.9)
    .to(announce)
    .finish(str),
)


async def main(folder, _name, lease, *ids):
    async with app_in(Path(folder), float(lease)) as app:
        print("ready", flush=True)
        for id in ids:
            print((await app.execute(contest, int(id), id=id)).id, flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
