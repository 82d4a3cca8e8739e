"""One line of control in an execution: its own path, or one branch."""

import asyncio

from quoral.analysis.plan import Branch
from quoral.engine.scope import Scope
from quoral.engine.session import Session
from quoral.engine.state import State
from quoral.launch.driver import Driver

History = tuple["History", bytes] | None
"""The conversation as a linked list, newest last, so that a branch takes it without a copy."""


class Frame:
    __slots__ = (
        "branch",
        "chosen",
        "copy_number",
        "deadline",
        "driver",
        "has_run",
        "history",
        "index",
        "item_index",
        "may_cancel",
        "needs",
        "parent",
        "scope",
        "session",
        "state",
    )

    def __init__(self, session: Session, scope: Scope, state: State | None, needs: int) -> None:
        self.session = session
        self.scope = scope
        self.state = state
        self.needs = needs
        """How many facts must be on disk before this frame's next step starts."""
        self.has_run = False
        self.history: History = None
        self.parent: Frame | None = None
        self.driver: Driver | None = None
        self.branch: Branch | None = None
        self.index = 0
        """Its position in the launch that `driver` drives."""
        self.copy_number = 1
        self.item_index: int | None = None
        self.may_cancel = False
        self.deadline: float | None = None
        """The earliest deadline of the launches above it."""
        self.chosen: tuple[str, ...] = ()
        """The optional branches that the latest router asked for."""

    def check_may_start(self) -> None:
        """Raise `CancelledError` if this frame has lost, even if its task has not been told yet."""
        frame: Frame | None = self
        while frame is not None and (driver := frame.driver) is not None:
            if driver.stops_branches or frame.index in driver.cancelled:
                raise asyncio.CancelledError
            frame = None if driver.is_decided else frame.parent
        if self.session.is_stopping:
            raise asyncio.CancelledError

    def is_cut_off(self) -> bool:
        """Whether it has been cancelled, so that whatever it still returns must be ignored."""
        frame: Frame | None = self
        while frame is not None and (driver := frame.driver) is not None:
            if driver.is_closed or frame.index in driver.cancelled:
                return True
            frame = None if driver.is_decided and driver.keeps_losers else frame.parent
        return self.session.is_stopping


def turns_since(history: History, base: History = None) -> list[bytes]:
    """What was added to `history` after `base`, oldest first."""
    turns = []
    while history is not None and history is not base:
        history, added = history
        turns.append(added)
    return turns[::-1]
