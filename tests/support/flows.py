"""Small types and steps for tests of the flow language."""

import inspect

from pydantic import BaseModel

from quoral import Agent, App, Context, FlowError, Workflow, action, seconds
from quoral.testing import VirtualClock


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


def after(delay, name, *inputs, gives=None, does=lambda *values: None, **options):
    """Like `step`, but it first takes `delay` seconds on the app's clock."""

    async def slowly(context, *values):
        await context.clock.sleep(seconds(delay))
        return does(*values)

    return step(name, Context, *inputs, gives=gives, does=slowly, **options)


def gives(name, value, delay=0, *, declared=None):
    return after(delay, name, gives=declared or type(value), does=lambda: value)


def fails(name, error, delay=0, *, gives=Score, **options):
    def fail():
        raise error

    return after(delay, name, gives=gives, does=fail, **options)


class Probe:
    """A step that keeps the arguments of each of its runs."""

    def __init__(self, *inputs, name="probe"):
        self.runs = []
        self.step = step(name, *inputs, does=lambda *values: self.runs.append(values))


async def execute(*paths, input=None, model=None, observers=(), **options):
    """Run a workflow of these paths in memory and in virtual time."""
    async with App(store="memory", clock=VirtualClock(autojump=True), model=model, observers=observers) as app:
        return await app.execute(Workflow("test", *paths, **options), Doc() if input is None else input)


async def bound(path, *inputs, **options):
    """What a step after `path` receives for these annotations."""
    probe = Probe(*inputs)
    await execute(path.to(probe.step).finish(None), **options)
    (values,) = probe.runs
    return values
