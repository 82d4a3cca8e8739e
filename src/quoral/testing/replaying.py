"""Runs a workflow on an exported execution."""

import asyncio
import os
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from quoral.analysis.plan import StepNode
from quoral.analysis.walk import all_nodes
from quoral.analysis.workflow import Workflow
from quoral.app.app import App, open_host
from quoral.app.exports import import_export, read_export
from quoral.app.host import OpenApp
from quoral.app.inputs import check_workflow
from quoral.app.opening import RunRequest, describe_start
from quoral.core.errors import InputError
from quoral.core.money import Usage
from quoral.core.paths import StepPath
from quoral.core.providers import Price
from quoral.dispatch.dispatcher import plans_below
from quoral.dispatch.fitting import stored_input
from quoral.engine.services import Services
from quoral.engine.writer import JournalWriter
from quoral.journal.events import ExecutionStarted
from quoral.models.exchange import Backend, ModelTurn, Progress, Request, RequestTemplate
from quoral.results.result import Result
from quoral.results.times import moment
from quoral.stores.memory.store import MemoryStore
from quoral.testing.offline import blocking
from quoral.testing.playback import Playback, Recording, ReplayError
from quoral.testing.recorded_order import RecordedOrder, ReplayClock
from quoral.testing.recorded_people import RecordedPeople
from quoral.testing.recorded_queue import move_deadlines

OutputT = TypeVar("OutputT")


class _NoModel(Backend):
    """Stands in for every model, so that none needs a key or a price."""

    model_id = provider = "replay"
    stands_for_any_model = is_scripted = True

    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price:
        return Price(input=0, output=0)

    def added_tokens(self, template: RequestTemplate) -> int:
        return 0

    async def send(self, request: Request, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        raise ReplayError(f"{request.step.name} cannot call a model in a replay")


async def replay(
    workflow: Workflow[Any, OutputT], export: str | os.PathLike[str], *, deps: Any = None
) -> Result[OutputT]:
    """Run a workflow on a recorded execution, with no store, key or model, and give its result, failed or not.

    The input, the answers of models and people, the results of tools and the order in which steps ended come from
    the record. Actions, code routers and code arbiters run. Time is virtual.

    Args:
        workflow: The code to run, which may have changed since.
        export: A JSON file from `quoral runs export`.
        deps: What steps get as `Context.deps`.

    Raises:
        ReplayError: A request or a question is not in the record. The message shows the difference.
        InputError: The file is damaged, is no export, or is of another workflow.
        UsageError: The file cannot be read.
        FlowChangedError: The workflow no longer takes the recorded input.
    """
    __tracebackhide__ = True
    check_workflow(workflow)
    record, plan = read_export(Path(export)), workflow.plan
    old, plans = record.journals[record.id][0], plans_below(plan)
    assert isinstance(old, ExecutionStarted)
    if old.workflow != plan.name:
        raise InputError(f"{export} is an export of {old.workflow}, not of {plan.name}")
    recordings = {id: Recording(id, events) for id, events in record.journals.items()}
    nodes = [node for each in plans.values() for node in all_nodes(each) if isinstance(node, StepNode)]
    store, clock = MemoryStore(), ReplayClock(moment(old.at))
    order = RecordedOrder(recordings, record.id, nodes, store, clock)
    refusal: asyncio.Future[ReplayError] = asyncio.get_running_loop().create_future()

    def fail(error: ReplayError) -> None:
        if not refusal.done():
            refusal.set_result(error)

    def playback(services: Services, journal: JournalWriter, source_id: str) -> Playback:
        return Playback(services, journal, source_id, recordings.get(source_id) or Recording("", ()), fail)

    async with App(store=store, model=_NoModel(), deps=deps, clock=clock, intercept=order) as app:
        host = open_host(app)
        assert host is not None
        host.services.playback, host.services.intercept_check = playback, order
        order.on_step = partial(_give_queue_time, host)
        await import_export(store, record)
        id, input = f"{record.id}-replay", await stored_input(store, record.id, plan, old)
        new = describe_start(host.services, RunRequest(plan, plans, input, id, True, None, (), False, reuse=record.id))
        terms = replace(new.terms, budgets=recordings[record.id].replay.terms.budgets)
        started = replace(new, terms=terms, tags=old.tags, history=old.history, exchanges=old.exchanges)
        run = asyncio.create_task(RecordedPeople(host, recordings, order).run(id, plan, started))
        ends: list[asyncio.Future[Any]] = [run, refusal]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            run.cancel()
            await asyncio.gather(run, return_exceptions=True)
    if refusal.done():
        raise refusal.result()
    return run.result()


def _give_queue_time(host: OpenApp, execution_id: str, recording: Recording, step: StepPath) -> None:
    if (execution := host.runner.live.get(execution_id)) is not None:
        move_deadlines(execution.journal, recording, step, host.services.clock.time())


replay_sync = blocking(replay)
