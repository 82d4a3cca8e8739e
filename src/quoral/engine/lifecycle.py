"""The phases of an execution while one process holds it. Only `Execution` moves it between them.

It is `LOADED` when it has been created or claimed, and `RUNNING` while the interpreter walks it. Whatever stops it (its
end, a pause, a cancellation, an interruption) makes it `CLOSING`: no new work starts, and calls and children are wound
up. It is `RELEASING` while the last write is in flight, and `RELEASED` after it. A failed write releases it at once.

One that must take its effects back before it ends is `UNDOING` first: no step starts, but it can still be interrupted.
"""

import asyncio
from collections.abc import Coroutine
from enum import IntEnum, auto
from typing import Any

from msgspec import Struct

from quoral.journal.events import Event, ExecutionStopped


class Phase(IntEnum):
    LOADED = auto()
    RUNNING = auto()
    UNDOING = auto()
    CLOSING = auto()
    RELEASING = auto()
    RELEASED = auto()


_NEXT_PHASES = {
    Phase.LOADED: (Phase.RUNNING, Phase.UNDOING, Phase.CLOSING, Phase.RELEASING, Phase.RELEASED),
    Phase.RUNNING: (Phase.UNDOING, Phase.CLOSING, Phase.RELEASED),
    Phase.UNDOING: (Phase.CLOSING, Phase.RELEASED),
    Phase.CLOSING: (Phase.RELEASING, Phase.RELEASED),
    Phase.RELEASING: (Phase.RELEASED,),
    Phase.RELEASED: (),
}


class Ending(Struct, frozen=True):
    """How a process let an execution go."""

    stop: ExecutionStopped
    events: list[Event]
    round: int
    error: BaseException | None = None
    """What failed the execution, as it was raised; for an interrupted one, what forced that."""
    wake_at: float | None = None
    """When it will be ready again without any message."""


class Lifecycle:
    __slots__ = ("_ended", "_ending", "_loop", "_waiters", "is_stopping", "phase", "task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.phase = Phase.LOADED
        self.is_stopping = False
        """Whether it is past `RUNNING`."""
        self.task: asyncio.Task[None] | None = None
        """What does the work of the phase."""
        self._loop = loop
        self._ended: Ending | None = None
        self._ending: asyncio.Future[Ending] | None = None
        self._waiters: list[asyncio.Future[Ending]] = []

    @property
    def ending(self) -> "asyncio.Future[Ending]":
        """One future for all who watch the execution and will not cancel it. It is done before any of `wait`."""
        if self._ending is None:
            self._ending = self.wait()
        return self._ending

    @property
    def has_let_go(self) -> bool:
        """Whether it is past all work, that of undos too."""
        return self.is_stopping and self.phase is not Phase.UNDOING

    def enter(self, phase: Phase, work: Coroutine[Any, Any, None] | None = None) -> None:
        if phase not in _NEXT_PHASES[self.phase]:
            raise RuntimeError(f"an execution cannot go from {self.phase.name} to {phase.name}")
        self.phase, self.is_stopping = phase, phase is not Phase.RUNNING
        if work is not None:
            self.task = self._loop.create_task(work)

    def end(self, ending: Ending) -> None:
        self.enter(Phase.RELEASED)
        self._ended = ending
        for waiter in self._waiters if self._ending is None else (self._ending, *self._waiters):
            if not waiter.done():
                waiter.set_result(ending)

    def forget_task(self) -> None:
        """Once it is released. Even a task that is done holds its context variables."""
        self.task = None

    def wait(self) -> "asyncio.Future[Ending]":
        """`ending` for one caller, who may be cancelled. It wakes one loop iteration sooner than through a shield."""
        waiter = self._loop.create_future()
        if self._ended is None:
            self._waiters.append(waiter)
        else:
            waiter.set_result(self._ended)
        return waiter
