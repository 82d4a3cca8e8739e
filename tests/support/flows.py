"""Small types and steps for tests of the flow language."""

import inspect

from pydantic import BaseModel

from quoral import Agent, FlowError, Workflow, action


class Doc(BaseModel):
    text: str = "doc"


class Score(BaseModel):
    score: int = 1


class Risk(BaseModel):
    level: int = 1


class Note(BaseModel):
    note: str = "note"


def step(name, *inputs, gives=None, does=lambda *values: None, **options):
    """An async action with these parameter types and this return type."""

    async def function(*values):
        result = does(*values)
        return await result if inspect.isawaitable(result) else result

    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(f"p{index}", kind, annotation=one) for index, one in enumerate(inputs)]
    function.__signature__ = inspect.Signature(parameters, return_annotation=gives)
    return action(function, name=name, **options)


def agent(name, output=Score, **options):
    return Agent(name, input=Doc, output=output, **options)


def problems(*paths, **options):
    """The diagnostics of a workflow of these paths."""
    try:
        Workflow("test", *paths, **options)
    except FlowError as error:
        return list(error.diagnostics)
    return []
