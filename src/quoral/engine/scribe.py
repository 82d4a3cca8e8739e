"""Tells an app's logs when to write, with one callback for each turn of the event loop and one timer."""

import asyncio
from contextvars import copy_context
from typing import Protocol

NOTE_DELAY = 0.025


class Writable(Protocol):
    def write_facts(self) -> None: ...

    def write_idle_notes(self) -> bool:
        """Write the notes if nothing was written since the last call. Gives whether any are left."""


class Scribe:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.noted: dict[Writable, None] = {}
        self._due: list[Writable] = []
        self._timer: asyncio.TimerHandle | None = None
        self._context = copy_context()
        """The app's, so that no execution's context variables reach another."""

    def write_soon(self, log: Writable) -> None:
        if not self._due:
            self.loop.call_soon(self._write_due, context=self._context)
        self._due.append(log)

    def watch_notes(self, log: Writable) -> None:
        self.noted[log] = None
        if self._timer is None:
            self._timer = self.loop.call_later(NOTE_DELAY, self._tick, context=self._context)

    def _write_due(self) -> None:
        due, self._due = self._due, []
        for log in due:
            log.write_facts()

    def _tick(self) -> None:
        noted, self.noted, self._timer = self.noted, {}, None
        for log in noted:
            if log.write_idle_notes():
                self.watch_notes(log)
