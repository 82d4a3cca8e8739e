"""Decides, for one run of a workflow, which step of its launches finishes next and which one fails."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

from quoral.analysis.plan import Plan, StepNode
from quoral.analysis.walk import all_nodes
from quoral.core.errors import ModelError
from quoral.core.paths import ROOT, StepPath, below, natural_order, prefixes, split, step_name
from quoral.core.runtime import StepRuntime
from quoral.dispatch.dispatcher import plans_below
from quoral.stores.contract import Store
from quoral.testing.clock import VirtualClock
from quoral.testing.order import finish_after

_FAILURE = "the schedule makes it fail"


def steps_to_order(root: Plan) -> dict[tuple[str, str], StepNode]:
    """The actions and agents of a whole tree, by workflow and name. Children and launches end when these do."""
    return {
        (plan.name, node.name): node
        for plan in plans_below(root).values()
        for node in all_nodes(plan)
        if isinstance(node, StepNode) and node.kind in ("action", "agent")
    }


class _RunningStep:
    def __init__(self) -> None:
        self.may_finish = asyncio.Event()
        self.has_finished = asyncio.Event()


@dataclass
class Scheduler:
    """`intercept` holds back each step's result, and `run` releases them one at a time, whenever all is idle."""

    _steps: dict[tuple[str, str], StepNode]
    _store: Store
    _clock: VirtualClock
    _pick: Callable[[Sequence[str]], str]
    _fail: str | None

    def __post_init__(self) -> None:
        self.order: list[str] = []
        """What was picked so far."""
        self.paths: dict[str, None] = {}
        """Every step that started in a branch."""
        self._running: dict[str, _RunningStep] = {}
        self._has_running = asyncio.Event()

    async def run(self) -> None:
        key = cache(natural_order)
        while await self._has_running.wait():
            await self._clock.idle()
            if not self._running:
                self._has_running.clear()
                continue
            self.order.append(self._pick(sorted(self._running, key=key)))
            running = self._running[self.order[-1]]
            running.may_finish.set()
            await running.has_finished.wait()

    async def intercept(self, runtime: StepRuntime, call: Callable[[], Awaitable[Any]]) -> Any:
        step, started = runtime.step, await self._store.read_start(runtime.execution_id)
        if started is None:  # Only a question or a child begins before its execution is stored.
            return await call()
        node = self._steps.get((started.workflow, step.name))
        # Unlike a child's id, this is the same in every run.
        path = reduce(below, [*(link.path for link in started.ancestors), step.path], ROOT)
        if node is None or not _is_in_branch(path):
            return await call()
        self.paths[path] = None
        label, running = path if step.attempt == 1 else f"{path}@{step.attempt}", _RunningStep()

        async def fail() -> None:
            raise ModelError(_FAILURE) if node.kind == "agent" else RuntimeError(_FAILURE)

        async def wait() -> None:
            self._enter(label, running)
            await running.may_finish.wait()

        # An agent whose tools are workflows cannot finish before their steps, so it is no choice until they have.
        if not getattr(node.step, "children", ()):
            self._enter(label, running)
        try:
            return await finish_after(fail if path == self._fail else call, wait)
        finally:
            self._running.pop(label, None)
            running.has_finished.set()

    def _enter(self, label: str, running: _RunningStep) -> None:
        self._running[label] = running
        self._has_running.set()


def _is_in_branch(path: StepPath) -> bool:
    places = map(split, prefixes(split(path)[0]))
    return any(key.isdigit() and step_name(above) in ("parallel", "for_each") for above, key in places)
