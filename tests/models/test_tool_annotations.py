"""The annotations of tools and hooks are read as those of actions are, and only as far as they are needed."""

from __future__ import annotations

from fractions import Fraction
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel, PlainSerializer

from quoral import Context, Workflow, action, start
from quoral.core.errors import ConfigurationError
from quoral.testing import CallTool, ScriptedModel
from tests.models.flows import Score, alone, run, scorer

if TYPE_CHECKING:
    from sqlite3 import Connection, Row


async def result_of(target, name, **arguments):
    agent = scorer(output=str, tools=[target])
    model = ScriptedModel({agent: [CallTool(name, **arguments), lambda request: request.tool_results[0]]})
    return (await run(alone(agent), model, deps="db")).output


async def test_a_tool_may_mention_a_class_of_the_function_around_it():
    class Query(BaseModel):
        text: str

    def search(query: Query) -> str:
        return query.text

    agent = scorer(output=str, tools=[search])
    model = ScriptedModel({agent: [CallTool("search", query={"text": "a"}), lambda request: request.tool_results[0]]})
    assert (await run(alone(agent), model)).output == "a"
    assert await result_of(action(search), "search", query={"text": "b"}) == "b"


async def test_a_tool_needs_neither_its_return_type_nor_its_deps_nor_what_a_partial_fills():
    def search(db: Connection, text: str, ctx: Context[Connection] | None = None) -> Row:
        return f"{db} {text} {ctx.deps}"

    filled = partial(search, db="given")
    assert await result_of(filled, "search", text="a") == "given a db"

    @wraps(filled)
    def decorated(*args, **kwargs):
        return filled(*args, **kwargs)

    decorated.__name__ = "decorated"
    assert await result_of(decorated, "decorated", text="a") == "given a db"


async def test_neither_a_hook_nor_an_action_needs_the_type_of_its_deps():
    def rewrite(prompt: Row, ctx: Context[Connection]) -> Row:
        return f"{prompt} {ctx.deps}"

    def first(text: str, ctx: Context[Connection]) -> str:
        return ctx.deps

    agent = scorer(output=str, before_prompt=rewrite)
    workflow = Workflow("w", start(str).to(action(first)).to(agent).finish(str))
    assert (await run(workflow, ScriptedModel({agent: lambda request: request.prompt}), deps="db")).output == "db db"


async def test_an_argument_whose_type_cannot_be_read_is_named():
    def search(rows: list[Row]) -> str:
        return ""

    with pytest.raises(ConfigurationError, match=r"'rows' of the tool 'search' cannot be read.*TYPE_CHECKING"):
        await result_of(search, "search")


class Detailed(Score):
    why: str


def converted() -> Score:
    return {"score": "7", "private": 1}


def serialized() -> Annotated[Fraction, PlainSerializer(float)]:
    return Fraction(1, 4)


def subclassed() -> Score:
    return Detailed(score=7, why="good")


def mistaken() -> str:
    return [1]


def infinite() -> float:
    return float("inf")


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (converted, '{"score":7}'),
        (serialized, "0.25"),
        (subclassed, '{"score":7,"why":"good"}'),
        (mistaken, "[1]"),
        (infinite, "Infinity"),
    ],
)
async def test_a_result_is_written_as_its_declared_type(function, text):
    assert await result_of(function, function.__name__) == text
