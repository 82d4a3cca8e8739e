"""One line of control in an execution: its own path, or one branch."""

import asyncio
from collections.abc import Awaitable

from msgspec import Struct

from quoral.analysis.plan import Plan, PlannedBranch
from quoral.engine.environment import Environment
from quoral.engine.scope import Scope
from quoral.engine.state.state import State
from quoral.launch.driver import Driver

STEPS_BETWEEN_YIELDS = 128
"""Steps that never wait still yield to the event loop this often, so that deadlines and siblings go on."""

History = tuple["History", bytes] | None
"""The conversation as a linked list, newest last, so that a branch takes it without a copy."""


class Frame(Struct, eq=False):
    env: Environment
    plan: Plan
    scope: Scope
    state: State | None
    needs: int
    """The writer's count that must be on disk before this frame's next step starts."""
    history: History = None
    parent: "Frame | None" = None
    driver: Driver | None = None
    branch: PlannedBranch | None = None
    index: int = 0
    """Its position in the launch that `driver` drives."""
    copy_number: int = 1
    item_index: int | None = None
    may_cancel: bool = False
    deadline: float | None = None
    """The earliest deadline of the launches above it."""
    chosen: tuple[str, ...] = ()
    """The optional branches that the latest router asked for."""
    _has_run: bool = False

    def until_ready(self, now: float) -> Awaitable[None] | None:
        """What to await, if anything, before the next piece of work begins.

        What it depends on must be on disk, and this process must be sure to be the owner.
        """
        journal = self.env.journal
        if self.needs > journal.committed and (written := journal.written(self.needs)) is not None:
            return self._confirm_lease_after(written)
        if not self._has_run:
            self._has_run = True
        elif next(self.env.step_numbers) % STEPS_BETWEEN_YIELDS == 0:
            return self._confirm_lease_after(asyncio.sleep(0))
        return journal.confirm_lease(self.env.clock) if now > journal.trusted_until else None

    async def _confirm_lease_after(self, wait: Awaitable[None]) -> None:
        await wait
        if self.env.clock.time() > self.env.journal.trusted_until:
            await self.env.journal.confirm_lease(self.env.clock)

    def is_cancellation(self, raised: BaseException) -> bool:
        """Whether the engine stopped the frame, rather than the user's code failing or leaking a `CancelledError`."""
        if self.is_cut_off():
            return True
        if not isinstance(raised, asyncio.CancelledError):
            return False
        if (task := self.env.lifecycle.task) is not None and task.cancelling():
            return True  # The event loop is shutting down under an app that was never closed.
        try:
            self.check_may_start()
        except asyncio.CancelledError:
            return True
        return False

    def check_may_start(self) -> None:
        """Raise `CancelledError` if this frame has lost, even if its task has not been told yet."""
        frame = self
        while (driver := frame.driver) is not None:
            if driver.stops_branches or frame.index in driver.cancelled:
                raise asyncio.CancelledError
            if driver.is_decided or frame.parent is None:
                break
            frame = frame.parent
        if self.env.lifecycle.is_stopping:
            raise asyncio.CancelledError

    def is_cut_off(self) -> bool:
        """Whether it has been cancelled, so that whatever it still returns must be ignored."""
        frame = self
        while (driver := frame.driver) is not None:
            if driver.is_closed or frame.index in driver.cancelled:
                return True
            if (driver.is_decided and driver.keeps_losers) or frame.parent is None:
                break
            frame = frame.parent
        return self.env.lifecycle.is_stopping


def turns_since(history: History, base: History = None) -> list[bytes]:
    """What was added to `history` after `base`, oldest first."""
    turns = []
    while history is not None and history is not base:
        history, added = history
        turns.append(added)
    return turns[::-1]
