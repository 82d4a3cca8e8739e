"""Answers the questions of a replay as people did, and lets time run out on those that nobody answered."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.app.host import OpenApp
from quoral.core.errors import PauseClosedError
from quoral.core.paths import StepPath
from quoral.dispatch.dispatcher import plans_below
from quoral.engine.execution import Execution
from quoral.journal.events import ExecutionStarted
from quoral.journal.replay import PauseRecord, ReplayState
from quoral.results.result import Result
from quoral.testing.playback import PATIENCE, Recording
from quoral.testing.recorded_order import RecordedOrder


class RecordedPeople:
    def __init__(self, host: OpenApp, recordings: Mapping[str, Recording], order: RecordedOrder) -> None:
        self._host, self._recordings, self._order = host, recordings, order
        self._asked: set[tuple[str, StepPath]] = set()
        self._answering: set[asyncio.Task[None]] = set()
        order.on_pause = self._take

    async def run(self, id: str, plan: Plan, started: ExecutionStarted) -> Result[Any]:
        """Run a new execution until it ends, or waits for an answer that the record lacks."""
        host, plans, clock = self._host, plans_below(plan), self._host.services.clock
        first: Execution | None = host.dispatcher.begin(id, plan, started)
        try:
            while (result := (await host.follow(id, plan, plans, first)).result).status == "paused":
                first, wake_at = None, (await host.dispatcher.summary(id)).wake_at
                if wake_at is not None and (self._order.is_waiting_for_tool() or await self._has_unanswered(id)):
                    await self._wait(timedelta(seconds=wake_at - clock.time(), microseconds=1))
                elif self._answering:
                    await self._wait(PATIENCE)
                else:
                    break
            return result
        finally:
            for task in self._answering:
                task.cancel()
            await asyncio.gather(*self._answering, return_exceptions=True)

    async def _wait(self, longest: timedelta) -> None:
        """Until an answer has been given, or the time has passed."""
        timer = asyncio.create_task(self._host.services.clock.sleep(longest))
        try:
            done, _ = await asyncio.wait([timer, *self._answering], return_when=asyncio.FIRST_COMPLETED)
        finally:
            timer.cancel()
        self._answering -= done
        await asyncio.gather(*done)

    def _take(self, execution_id: str, source_id: str, path: StepPath) -> None:
        pause = self._recorded(source_id, path)
        if pause is not None and pause.answered is not None and (execution_id, path) not in self._asked:
            self._asked.add((execution_id, path))
            self._answering.add(asyncio.create_task(self._answer(execution_id, source_id, pause)))

    async def _answer(self, execution_id: str, source_id: str, recorded: PauseRecord) -> None:
        host, answered = self._host, recorded.answered
        assert answered is not None
        await host.services.clock.sleep(timedelta(seconds=answered.at - recorded.opened.at))
        async with self._order.place_of(source_id, answered.path):
            events = await host.store.read(execution_id)
            pause = ReplayState(events).pauses.get(answered.path)
            if pause is not None and pause.is_open and isinstance(events[0], ExecutionStarted):
                with suppress(PauseClosedError):
                    answer = replace(answered, at=host.services.clock.time(), id=pause.opened.id)
                    await host.runner.post(execution_id, events[0], answer)

    async def _has_unanswered(self, root_id: str) -> bool:
        """Whether one of the open pauses expired or was withdrawn in the record."""
        for row in await self._host.store.pauses(now=self._host.services.clock.time(), root_id=root_id):
            pause = self._recorded(await self._order.source_of(row.execution_id), row.path)
            if pause is not None and pause.closed is not None:
                return True
        return False

    def _recorded(self, source_id: str, path: StepPath) -> PauseRecord | None:
        recording = self._recordings.get(source_id)
        return None if recording is None else recording.replay.pauses.get(path)
