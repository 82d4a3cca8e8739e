"""Steps that note when they run."""

import asyncio

from pydantic import BaseModel

from quoral import Agent, Question, Workflow, action, start

writer = Agent("writer", input=int)
ask = Question("ask", input=int, output=int)


class Notes(BaseModel):
    texts: list[str] = []


class Steps:
    def __init__(self):
        self.ran = []
        self.is_broken = False
        self.a, self.b, self.c, self.shaky = map(self._adding_one, ("a", "b", "c", "shaky"))

        @action
        async def total(values: list[int]) -> int:
            self.ran.append("total")
            return sum(values)

        @action
        async def stuck(value: int) -> int:
            self.ran.append("stuck")
            await asyncio.Event().wait()
            return value

        self.total, self.stuck = total, stuck

    def _adding_one(self, name):
        @action(name=name)
        async def add_one(value: int) -> int:
            self.ran.append(name)
            if name == "shaky" and self.is_broken:
                raise ValueError("broken")
            return value + 1

        return add_one


def exchanges_seen(instructions):
    agent = Agent("chat", instructions=instructions, input=str, history=True)
    return Workflow("chat", start(str).to(agent).finish(str))
