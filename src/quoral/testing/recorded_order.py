"""Makes the steps and the arbiters' checks of a replay end in the order in which the recorded ones did.

Each step runs at once, and its result is held until no running step comes before it. Virtual time stands still while an
action works, and moves only when everything waits, which is how a deadline cuts off the same steps again.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial
from heapq import heappop, heappush
from typing import Any

from quoral.analysis.plan import StepNode
from quoral.core.clock import resolve
from quoral.core.errors import StepTimeoutError
from quoral.core.paths import StepPath, below, branches_above, split
from quoral.core.runtime import StepRuntime, Suspended
from quoral.journal import events as ev
from quoral.stores.contract import Store
from quoral.testing.clock import VirtualClock
from quoral.testing.order import finish_after
from quoral.testing.playback import PATIENCE, Recording

_TICK = timedelta(microseconds=1)
_WAKE_MARGIN = 1e-4
"""Seconds. Each step of a replay ends a tick late, and one that wakes must not overtake those that came before."""
_action: ContextVar[object | None] = ContextVar("replayed action", default=None)


class ReplayClock(VirtualClock):
    """It waits for actions, even on real timers and sockets, unless they sleep on this clock."""

    def __init__(self, start: datetime) -> None:
        super().__init__(autojump=True, start=start)
        self._sleeps: dict[object, int] = {}
        """For each running action, how many of its tasks sleep here."""
        self.defer_to(lambda: not all(self._sleeps.values()))

    @contextmanager
    def waiting_for_action(self) -> Iterator[None]:
        token = _action.set(action := object())
        self._sleeps[action] = 0
        try:
            yield
        finally:
            del self._sleeps[action]
            _action.reset(token)

    async def sleep(self, duration: timedelta) -> None:
        self._count_sleep(1)
        try:
            await super().sleep(duration)
        finally:
            self._count_sleep(-1)

    def _count_sleep(self, change: int) -> None:
        if (action := _action.get()) in self._sleeps:
            self._sleeps[action] += change


class RecordedOrder:
    """An interceptor."""

    def __init__(
        self,
        recordings: Mapping[str, Recording],
        root_id: str,
        steps: Collection[StepNode],
        store: Store,
        clock: ReplayClock,
    ) -> None:
        self._recordings, self._store, self._clock = recordings, store, clock
        self._actions = {node.name for node in steps if node.kind == "action"}
        self._wakes: dict[tuple[str, StepPath], float] = {}
        """When each step that has paused for a tool goes on."""
        self._ranks: dict[tuple[str, StepPath], int] = {}
        """They are even. The odd one before a question's is its answer's."""
        self._unjudged: set[tuple[str, StepPath]] = set()
        """The steps that had answered, in branches that were cut off before their arbiters were done."""
        self._running: set[int] = set()
        self._lowest: list[int] = []
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self.on_pause: Callable[[str, str, StepPath], None] = lambda *_: None
        """Told the execution, its source and the step, when a step has to wait."""
        self.on_step: Callable[[str, Recording, StepPath], None] = lambda *_: None
        """Told the execution, its record and the step, when a step begins."""
        self._rank(root_id)

    async def __call__(self, runtime: StepRuntime, call: Callable[[], Awaitable[Any]]) -> Any:
        source_id, path = await self.source_of(runtime.execution_id), StepPath(runtime.step.path)
        recording, rank = self._recordings.get(source_id), self._ranks.get((source_id, path))
        if recording is not None:
            self.on_step(runtime.execution_id, recording, path)
        end = recording and recording.replay.steps.get(path)
        has_timed_out = type(end) is ev.StepFailed and end.error.find(StepTimeoutError) is not None
        is_action, clock = runtime.step.name in self._actions, self._clock

        async def run() -> Any:
            try:
                with clock.waiting_for_action() if is_action and not has_timed_out else nullcontext():
                    return await call()
            except Suspended:
                self.on_pause(runtime.execution_id, source_id, path)
                raise

        if recording is not None and (recording.was_cut_off(path) or (source_id, path) in self._unjudged):
            if is_action and (source_id, path) not in self._unjudged:
                # An action that was cut off may block in real time, so it is not run while the cut-off can still come.
                await clock.sleep(PATIENCE / 2)
                return await run()
            return await finish_after(run, lambda: clock.sleep(PATIENCE / 2))
        if recording is None or rank is None or has_timed_out:
            return await run()

        began = clock.time()
        if (tool_wait := recording.tool_wait(path)) is not None:
            began = await self._pause_for_tool(runtime.execution_id, path, *tool_wait)

        async def wait() -> None:
            check = recording.replay.checks.get(path)
            duration = recording.duration(path) if check is None else timedelta(seconds=check.at - check.started_at)
            await clock.sleep(duration - timedelta(seconds=clock.time() - began))
            await self._wait_for(rank)

        with self._holding(rank):
            return await finish_after(run, wait)

    def is_waiting_for_tool(self) -> bool:
        return any(wake_at + _WAKE_MARGIN > self._clock.time() for wake_at in self._wakes.values())

    async def _pause_for_tool(
        self, execution_id: str, path: StepPath, pauses_after: float, wakes_after: float
    ) -> float:
        """Pause as the recorded step did, which let other branches take its place. Gives the time when it went on."""
        if (execution_id, path) not in self._wakes:
            wake_at = self._clock.time() + wakes_after
            await self._clock.sleep(timedelta(seconds=pauses_after))
            self._wakes[execution_id, path] = wake_at
        if (wake_at := self._wakes[execution_id, path]) + _WAKE_MARGIN > self._clock.time():
            raise Suspended((), wake_at + _WAKE_MARGIN)
        return wake_at

    async def source_of(self, execution_id: str) -> str:
        """The id of the recorded execution that this one follows. It is empty if there is none."""
        started = await self._store.read_start(execution_id)
        return (started and started.terms.reuse) or ""

    @asynccontextmanager
    async def place_of(self, source_id: str, path: StepPath) -> AsyncIterator[None]:
        """Enters when the recorded step is the next to end, or at once if it never ended."""
        if (rank := self._ranks.get((source_id, path))) is None:
            await self._clock.sleep(_TICK)
            yield
            return
        with self._holding(rank - 1):
            await self._wait_for(rank - 1)
            yield
            await self._clock.sleep(_TICK)

    @contextmanager
    def _holding(self, rank: int) -> Iterator[None]:
        self._running.add(rank)
        heappush(self._lowest, rank)
        try:
            yield
        finally:
            self._running.discard(rank)
            self._waiting.pop(rank, None)
            while self._lowest and self._lowest[0] not in self._running:
                heappop(self._lowest)
            if self._lowest and self._lowest[0] in self._waiting:
                resolve(self._waiting[self._lowest[0]])

    async def _wait_for(self, rank: int) -> None:
        """The tick ends once all is idle, so that what the step before set off has begun."""
        give_up_at = self._clock.time() + PATIENCE.total_seconds() / 4
        while self._clock.time() < give_up_at:
            if self._lowest[0] == rank:
                await self._clock.sleep(_TICK)
                if self._lowest[0] == rank:
                    return
            woken = self._waiting[rank] = asyncio.get_running_loop().create_future()
            timer = self._clock.call_at(give_up_at, partial(resolve, woken))
            try:
                await woken
            finally:
                timer.cancel()

    def _rank(self, root_id: str) -> None:
        """A branch's last step or check is ranked by the branch's end, the order in which they counted."""
        ends: dict[tuple[str, StepPath], tuple[float, int]] = {}
        latest: dict[tuple[str, StepPath], StepPath] = {}
        for position, (id, event) in enumerate(self._in_order(root_id)):
            launches = self._recordings[id].replay.launches
            if isinstance(event, ev.StepStarted | ev.StepFinished | ev.StepFailed | ev.ArbiterChecked):
                branches = [below(each.started.path, index) for each, index in branches_above(launches, event.path)]
                for outer in branches[1:]:
                    latest.pop((id, outer), None)
                latest.update(((id, own), event.path) for own in branches[:1])
                if type(event) is not ev.StepStarted:
                    ends[id, event.path] = event.at, position
            elif type(event) is ev.BranchEnded and event.status != "cancelled":
                last = latest.pop((id, below(event.path, event.index)), None)
                if last is not None and (id, last) in ends:
                    ends[id, last] = event.at, position
        self._ranks = {step: 2 * rank for rank, step in enumerate(sorted(ends, key=ends.__getitem__))}
        for (id, branch), last in latest.items():
            launch = self._recordings[id].replay.launches[split(branch)[0]]
            if (id, last) in ends and launch.decided is not None:
                self._unjudged.add((id, last))

    def _in_order(self, root_id: str) -> Iterator[tuple[str, ev.Event]]:
        """Every event of the tree. Those of a child come where it was started."""
        pending, seen = [(root_id, iter(self._recordings[root_id].events))], {root_id}
        while pending:
            id, events = pending[-1]
            if (event := next(events, None)) is None:
                pending.pop()
                continue
            yield id, event
            if type(event) is ev.ChildStarted and event.child_id not in seen:
                seen.add(event.child_id)
                pending.append((event.child_id, iter(self._recordings[event.child_id].events)))
