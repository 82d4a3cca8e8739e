"""Forks and replays of the simulator's flows, which mix every feature."""

from contextlib import suppress
from datetime import timedelta
from random import Random

import pytest

from quoral import App, QuoralError
from quoral.journal import events as ev
from quoral.testing import CallTool, Reply, ScriptedModel, VirtualClock, replay
from tests.simulation.flows import random_workflow


class Work:
    """What a step gives, and how long it takes, follow from its place and its input."""

    def __init__(self):
        self.ran = []

    async def run(self, context, value, kind):
        rng = Random(f"{context.depth} {context.step.path} {value}")
        self.ran.append((context.execution_id, context.step.path))
        await context.clock.sleep(timedelta(seconds=rng.random() * rng.choice((0.01, 0.01, 1))))
        outputs = {
            "numbers": [rng.randrange(99) for _ in range(3)],
            "variant": rng.choice((float, str))(1),
            "route": rng.choice(("left", "right")),
            "flag": rng.random() < 0.4,
            "criticism": rng.random() < 0.7,
            "verdict": rng.random() < 0.9,
        }
        return outputs.get(kind, rng.randrange(4))


def reply(request):
    delay = timedelta(seconds=Random(request.step.path).random() / 50)
    if request.tools and not request.tool_results:
        return Reply(calls=[CallTool(name, input=request.input) for name in request.tools], delay=delay)
    return Reply(request.input + 1, delay=delay)


async def to_the_end(app, handle):
    with suppress(QuoralError):
        while (result := await handle.result()).pauses:
            pause = result.pauses[0]
            handle = await app.resume(pause.id, 1 if pause.schema.get("type") == "integer" else True)
    return await app.get(handle.id)


def outcome(result):
    return result.status, result.output if result.status == "finished" else result.error_record.name


def new_app(work):
    return App(store="memory", model=ScriptedModel(default=reply), deps=work, clock=VirtualClock(autojump=True))


@pytest.mark.parametrize("seed", [*range(25), 28, 67, 172, 203, 257, 258, 365, 461, 608, 1267])
async def test_a_replay_ends_as_the_record_did(seed, export):
    async with new_app(Work()) as app:
        old = await to_the_end(app, await app.start(random_workflow(seed), 1, id="old"))
        path = await export(app, "old")
    assert outcome(await replay(random_workflow(seed), path, deps=Work())) == outcome(old)


@pytest.mark.parametrize("seed", range(25))
async def test_a_fork_ends_and_repeats_only_the_actions_that_it_names(seed):
    flow, work = random_workflow(seed), Work()
    async with new_app(work) as app:
        source = await to_the_end(app, await app.start(flow, 1))
        for number in range(3):
            starts = [event for event in source.events if type(event) is ev.StepStarted]
            if not starts:
                break
            work.ran.clear()
            result = await to_the_end(
                app, await app.fork(flow, source.id, from_step=Random(number).choice(starts).path)
            )
            repeated = {each.path for each in starts if each.kind == "action" and (result.id, each.path) in work.ran}
            assert repeated <= set(result.origin.repeated_actions)
            assert result.status in ("finished", "failed") and str(result) and result.trace is not None
            assert (await app.get(source.id)).events == source.events
            source = result
