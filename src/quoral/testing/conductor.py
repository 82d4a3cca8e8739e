"""Decides, for one run of a workflow, which step of its launches finishes next and which one fails."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any

from quoral.analysis.plan import Plan, StepNode
from quoral.analysis.walk import all_nodes
from quoral.core.errors import ModelError
from quoral.core.paths import natural_order
from quoral.core.runtime import StepRuntime
from quoral.dispatch.dispatcher import plans_below
from quoral.stores.contract import Store
from quoral.testing.clock import VirtualClock
from quoral.testing.order import finish_after

_IN_BRANCH = re.compile(r"(^|/)(parallel|for_each)(#\d+)?/\d+/")
_FAILURE = "the schedule makes it fail"


def steps_to_order(root: Plan) -> dict[tuple[str, str], StepNode]:
    """The actions and agents of a whole tree, by workflow and name. Children and launches end when these do."""
    return {
        (plan.name, node.name): node
        for plan in plans_below(root).values()
        for node in all_nodes(plan)
        if isinstance(node, StepNode) and node.kind in ("action", "agent")
    }


class _Flight:
    def __init__(self) -> None:
        self.may_finish = asyncio.Event()
        self.has_finished = asyncio.Event()


class Conductor:
    """`intercept` holds each step's result, and `conduct` lets them go one at a time, whenever all is at rest."""

    def __init__(
        self,
        steps: dict[tuple[str, str], StepNode],
        store: Store,
        clock: VirtualClock,
        pick: Callable[[Sequence[str]], str],
        fail: str | None,
    ) -> None:
        self.order: list[str] = []
        """What was picked, in turn."""
        self.paths: dict[str, None] = {}
        """Every step that started in a branch."""
        self._steps = steps
        self._store = store
        self._clock = clock
        self._pick = pick
        self._fail = fail
        self._flights: dict[str, _Flight] = {}
        self._has_flights = asyncio.Event()

    async def conduct(self) -> None:
        key = cache(natural_order)
        while await self._has_flights.wait():
            await self._clock.idle()
            if not self._flights:
                self._has_flights.clear()
                continue
            self.order.append(self._pick(sorted(self._flights, key=key)))
            flight = self._flights[self.order[-1]]
            flight.may_finish.set()
            await flight.has_finished.wait()

    async def intercept(self, runtime: StepRuntime, call: Callable[[], Awaitable[Any]]) -> Any:
        step, started = runtime.step, await self._store.read_start(runtime.execution_id)
        if started is None:  # Only a question or a child begins before its execution is stored.
            return await call()
        node = self._steps.get((started.workflow, step.name))
        # Unlike a child's id, this is the same in every run.
        path = "/".join([*(link.path for link in started.ancestors), step.path])
        if node is None or not _IN_BRANCH.search(path):
            return await call()
        self.paths[path] = None
        label, flight = path if step.attempt == 1 else f"{path}@{step.attempt}", _Flight()

        async def fail() -> None:
            raise ModelError(_FAILURE) if node.kind == "agent" else RuntimeError(_FAILURE)

        async def wait() -> None:
            self._enter(label, flight)
            await flight.may_finish.wait()

        # An agent whose tools are workflows cannot finish before their steps, so it is no choice until they have.
        if not getattr(node.step, "children", ()):
            self._enter(label, flight)
        try:
            return await finish_after(fail if path == self._fail else call, wait)
        finally:
            self._flights.pop(label, None)
            flight.has_finished.set()

    def _enter(self, label: str, flight: _Flight) -> None:
        self._flights[label] = flight
        self._has_flights.set()
