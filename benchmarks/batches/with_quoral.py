"""Three typed agents for each row, for `quoral run --each`."""

from benchmarks.peers.common import INSTRUCTIONS, PANEL_WIDTH, Item, merge
from quoral import Agent, Workflow, action, start

agents = [Agent(f"echo{number}", input=Item, output=Item, instructions=INSTRUCTIONS) for number in range(PANEL_WIDTH)]


@action
async def combine(items: list[Item]) -> Item:
    return merge(items)


panel = Workflow("panel", start(Item).parallel(*agents).join().to(combine).finish(Item))
