"""What every dispatcher does for the app."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from quoral.analysis.plan import Plan
from quoral.core.errors import NotFoundError
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.runner import Runner
from quoral.engine.execution import Execution
from quoral.engine.lifecycle import Ending
from quoral.journal.events import ExecutionStarted
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Summary


class Dispatcher(ABC):
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    async def open(self) -> None:  # noqa: B027
        """Connect to the service that assigns the work, if there is one."""

    async def close(self) -> None:
        await self.runner.close()

    @abstractmethod
    def begin(self, execution_id: str, plan: Plan, started: ExecutionStarted) -> Execution:
        """Create a root, and run it here or enqueue it. If the id is taken, its ending says so."""

    @abstractmethod
    def follow(self, root_id: str, plan: Plan, first: Execution | None = None) -> Awaitable[Ending | None]:
        """Have a root run until it has ended or only pauses remain. `first` is what `begin` gave.

        Gives its ending if this process drove it there; otherwise the store has it. Cancelling this call
        interrupts the work that it took on.
        """

    @abstractmethod
    async def serve(self, catalog: Catalog, *, max_executions: int, stop: asyncio.Event, grace: float) -> None:
        """Take ready executions that fit until `stop`; give running ones `grace` seconds, then interrupt them."""

    async def watch(self, execution_id: str) -> None:
        """Wait, without claiming it, until an execution has ended, is interrupted, or only pauses remain."""
        await self._wait_until(execution_id, _is_stopped)

    async def finish_cancelling(self, execution_id: str) -> None:
        """Act on the cancel request in an execution's inbox, or wait until its owner has. Then on its children's."""
        pending = [execution_id]
        while pending and not self.runner.is_closing:
            await self._wait_until(pending[-1], self._is_cancelled)
            children = ReplayState(await self.runner.store.read(pending.pop())).children.values()
            pending += [child.started.child_id for child in children if child.is_cancelled]

    async def _is_cancelled(self, summary: Summary) -> bool:
        is_over = summary.status.has_ended and summary.is_at_rest  # If it is not at rest, a retry is pending.
        return is_over or await self.runner.cancel(summary.id)

    async def _wait_until(self, execution_id: str, is_done: Callable[[Summary], Awaitable[bool]]) -> None:
        changes = self.runner.services.changes
        while not self.runner.is_closing:
            version = changes.version
            if await is_done(await self.summary(execution_id)):
                return
            await changes.wait(version)

    async def summary(self, execution_id: str) -> Summary:
        summary = await self.runner.store.summary(execution_id)
        if summary is None:
            raise NotFoundError(f"no execution has the id {execution_id!r} in {self.runner.store.address}")
        return summary


async def _is_stopped(summary: Summary) -> bool:
    return summary.is_interrupted or summary.is_at_rest


def plans_below(plan: Plan) -> dict[str, Plan]:
    """`plan` and every workflow that its tree can start, by name."""
    found, pending = {plan.name: plan}, [plan]
    while pending:
        for child in pending.pop().children.values():
            if child.name not in found:
                found[child.name] = child
                pending.append(child)
    return found
