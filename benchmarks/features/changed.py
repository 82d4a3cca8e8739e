"""The next release of two workflows: one has a new step, and the other a new prompt."""

from benchmarks.features import flows
from quoral import Agent, Workflow, action, start

editor = Agent("editor", input=str, output=str, instructions="Shorten it by half.")


@action
async def settle(is_approved: bool) -> str:
    return "settled"


refund = Workflow("refund", start(int).to(flows.same).to(flows.approve).to(settle).finish(str))
drafted = Workflow("drafted", start(int).to(flows.writer).to(editor).finish(str))
app_options = flows.app_options
