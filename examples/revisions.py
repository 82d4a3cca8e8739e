"""A critic sends a researcher's answer back. The researcher revises it without searching again."""

import asyncio

from quoral import Agent, App, Reject, Workflow, arbiter, start
from quoral.testing import CallTool, ScriptedModel


def search(query: str) -> str:
    """Look something up in the archive."""
    print(f"searching for {query}")
    return "[harbour log, p. 12] The lighthouse was first lit in 1871."


researcher = Agent("researcher", input=str, output=str, instructions="Answer from the archive.", tools=[search])


@arbiter
def citation_arbiter(answer: str) -> bool | Reject:
    return "[" in answer or Reject("name your source in square brackets")


research = Workflow(
    "research", start(str).parallel(researcher).accepted_by(citation_arbiter, revisions=2).join().finish(str)
)

script = ScriptedModel({researcher: [CallTool("search", query="lighthouse"), "1871", "1871 [harbour log, p. 12]"]})


async def main() -> None:
    async with App(model=script.unless_configured(), store="memory") as app:
        result = await app.execute(research, "When was the lighthouse first lit?")
    print(result.output)
    print(f"revisions: {result.launches[0].branches[0].revisions}, calls: {result.spend.calls}")


if __name__ == "__main__":
    asyncio.run(main())
