"""The one asyncio driver of a join rule: it owns the branches' tasks, the slots and the timers.

A branch is in one of four places. It *waits* for a slot; it *runs* in a task; it is *parked*, with no task,
after raising `Suspended`, and runs again from its start when what it waits for changes; or it has ended. A parked
branch keeps its slot only while a child of it works elsewhere. When no branch can move, the launch raises
`Suspended` itself.

The decision is recorded in the same step as the answer that made it. The losers are cancelled one iteration of
the event loop later, so an answer that arrives in the same instant is `surplus`, not lost.

A branch that misses its own deadline is cancelled, and the rule is not told. The rule hears of the deadline once no
branch has any time left, so every answer that was given in time is counted first.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from math import inf

from msgspec import Raw
from msgspec.structs import replace

from quoral.core.clock import Clock, Timer, resolve
from quoral.core.joins import Join
from quoral.core.paths import StepPath
from quoral.core.runtime import Suspended
from quoral.core.statuses import BranchStatus, BranchVerdict
from quoral.journal import events as ev
from quoral.launch.deadline import Deadline, SteadyClock
from quoral.launch.host import BranchOutcome, BranchRunner
from quoral.rules.keys import recorded_key
from quoral.rules.rule import Rule

STARTS_PER_WAVE = 256
"""A wide launch starts in waves, so that timers still fire and quick branches free their tasks early."""


class Driver:
    def __init__(
        self, host: BranchRunner, rule: Rule, join: Join, *, path: StepPath, clock: Clock, max_concurrency: int | None
    ) -> None:
        self.rule = rule
        self.is_closed = False
        """Whether the branches that are left have been cancelled."""
        self.keeps_losers = join.losers == "finish"
        self.is_decided = False
        self.cancelled: set[int] = set()
        """The branches that were cancelled one by one, for missing their own deadline."""
        self._host = host
        self._path = path
        self._clock = clock
        self._steady = SteadyClock(clock)
        self._grace = join.grace
        self._gives_verdicts = join.kind != "all"
        self._absorbs_failures = join.skips_failures
        self._hedge_after = join.hedge_after
        self._free_slots = inf if max_concurrency is None else max_concurrency
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._parked: dict[int, Suspended] = {}
        self._waiting: deque[int] = deque()
        """Branches that the rule has started before, and that need a slot again."""
        self._stop_watching: dict[int, Callable[[], None]] = {}
        self._wake_timers: dict[int, Timer] = {}
        self._hedges: dict[int, tuple[float, Timer]] = {}
        self._deadline: Deadline | None = None
        self._unheard: dict[int, None] = {}
        """Late branches with an open question, whose answer may be waiting in the inbox."""
        self._heard: set[int] = set()
        self._graces: dict[int, tuple[float, Timer]] = {}
        """When each late branch that may finish is cancelled after all."""
        self._next_wave: asyncio.Handle | None = None
        self._signal: asyncio.Future[None] | None = None
        self._crash: BaseException | None = None
        self._unfinished: dict[int, ev.BranchEvent] = {}
        self._hedge_times: dict[int, float] = {}

    @property
    def stops_branches(self) -> bool:
        """Whether a branch that is still going must not begin anything new."""
        return self.is_closed or (self.is_decided and not self.keeps_losers)

    def recover(self, history: Iterable[ev.BranchEvent], *, is_decided: bool) -> None:
        """Rebuild the rule from the recorded events. A recorded decision stands, so the rule is then left alone."""
        self.is_decided = is_decided
        for event in history:
            if isinstance(event, ev.BranchStarted):
                if event.index not in self._unfinished and not is_decided and self.rule.decision is None:
                    self.rule.started(event.index)
                    self._hedge_times[event.index] = event.at
                self._unfinished[event.index] = event
            elif isinstance(event, ev.BranchPaused):
                self._unfinished[event.index] = event
            elif isinstance(event, ev.BranchHedged) and not is_decided and self.rule.decision is None:
                del self._hedge_times[event.index]
                self.rule.overdue(event.index)
            elif isinstance(event, ev.BranchEnded):
                self._unfinished.pop(event.index, None)
                self._hedge_times.pop(event.index, None)
                if not is_decided and self.rule.decision is None:
                    key = event.key if event.key is ev.NOTHING else Raw(recorded_key(bytes(event.key)).encode())
                    self._feed(replace(event, key=key))
        self._free_slots -= sum(isinstance(event, ev.BranchStarted) for event in self._unfinished.values())

    async def run(self, deadline: float | None) -> None:
        """Drive the launch to its decision, or raise `Suspended`."""
        try:
            self._conclude()
            if deadline is not None and not self.is_decided:
                self._deadline = Deadline(
                    self._steady,
                    deadline,
                    deadline_of=self._host.deadline_of,
                    unfinished=self._all_unfinished,
                    on_late=self._stop_late,
                )
            if self._unfinished and not self.is_decided and self._take_up_answered():
                await asyncio.sleep(0)  # They may decide the launch before anything else is paid for.
            if self._deadline is not None:
                self._deadline.check()
            self.restart_unfinished()
            while not self.is_decided:
                if self._unheard:
                    await self._hear_out()
                elif not await self._progress():
                    raise self._suspension(self._deadline.next_time if self._deadline else inf)
        except BaseException:
            self.close()
            raise
        if not self.keeps_losers:
            self.close()

    def restart_unfinished(self) -> None:
        """Start what the records left unfinished, and whatever else the rule wants."""
        if self.stops_branches:
            return
        if self._hedge_after is not None and not self.is_decided:
            for index, started_at in self._hedge_times.items():
                self._arm_hedge(index, started_at + self._hedge_after)
        if self._unfinished:
            self._take_up_unfinished()
        self._fill()

    def _take_up_answered(self) -> bool:
        """Go on with the branches whose answer was given while no owner was looking, in the order of the answers."""
        answered = sorted((at, index) for index in self._unfinished if (at := self._host.given_at(index)) is not None)
        for _, index in answered:
            if self.is_decided or index not in self._unfinished:
                continue
            self._hedge_times.pop(index, None)
            if isinstance(self._unfinished.pop(index), ev.BranchPaused):
                self._waiting.append(index)
                self._start_waiting()
            else:
                self._spawn(index)
        return bool(answered)

    def _take_up_unfinished(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        paused = [event for event in unfinished.values() if isinstance(event, ev.BranchPaused)]
        for index, event in unfinished.items():
            if not isinstance(event, ev.BranchPaused):
                self._spawn(index)
        if not self.is_decided:
            for event in sorted(paused, key=lambda event: self._host.changed_at(event.waits)):
                self._park(event.index, Suspended(event.waits, event.wake_at))

    async def outwait_losers(self, until: float, leave: "asyncio.Future[None]") -> None:
        """Wait until no loser runs here or their time is up, unless `leave` is done first. They are left alone."""
        leave.add_done_callback(lambda _: self._notify())
        timer = self._steady.call_at(until, self._end_grace)
        try:
            while not leave.done() and await self._progress():
                pass
        finally:
            timer.cancel()

    async def finish_losers(self, until: float) -> None:
        """Wait for the losers that may finish, then cancel what is left. Raises `Suspended` for those elsewhere."""
        timer = self._steady.call_at(until, self._end_grace)
        try:
            while self._steady.time() < until and await self._progress():
                pass
            if self._parked and self._steady.time() < until:
                raise self._suspension(until)
            self._end_grace()
        finally:
            timer.cancel()
            self.close()

    def deadline_moved(self, index: int | None) -> None:
        """The deadline of a branch no longer stands still."""
        if self._deadline is not None:
            self._deadline.refresh(index)

    def close(self) -> None:
        """Cancel every branch that is left, without waiting for it."""
        self.is_closed = True
        self._stop_timers()
        for index in tuple(self._parked):
            self._unpark(index)
        for task in self._tasks.values():
            task.cancel()
            self._host.abandon(task)
        self._tasks = {}

    async def _progress(self) -> bool:
        """Wait for the decision or for a standstill. False if nothing can move."""
        if self._crash is None:
            if not self._tasks and self._next_wave is None:
                return False
            self._signal = self._loop.create_future()
            await self._signal
        if self._crash is not None:
            raise self._crash
        return True

    def _notify(self) -> None:
        if self._signal is not None:
            resolve(self._signal)

    def _suspension(self, latest: float) -> Suspended:
        wake_at = min([latest, *(time for time, _ in (*self._hedges.values(), *self._graces.values()))])
        return Suspended.together(list(self._parked.values()), None if wake_at == inf else wake_at)

    def _fill(self) -> None:
        if self.is_decided or self.is_closed or self._next_wave is not None:
            return
        if self._deadline is not None:
            self._deadline.check()
        for _ in range(STARTS_PER_WAVE):
            if self._free_slots <= 0 or self.is_decided:
                return
            if self._waiting:
                self._start_waiting()
                continue
            index = self.rule.wanted()
            if index is None or (self._deadline is not None and not self._deadline.has_time(None)):
                return
            is_hedge = self.rule.started(index)
            if self._hedge_after is not None:
                self._arm_hedge(index, self._clock.time() + self._hedge_after)
            self._start(index, is_hedge=is_hedge)
        self._next_wave = self._loop.call_soon(self._start_wave)

    def _start_waiting(self) -> None:
        if self._free_slots > 0:
            self._start(self._waiting.popleft(), is_hedge=False)

    def _start(self, index: int, *, is_hedge: bool) -> None:
        self._free_slots -= 1
        self._host.note(ev.BranchStarted(self._clock.time(), self._path, index, is_hedge))
        self._spawn(index)

    def _start_wave(self) -> None:
        self._next_wave = None
        self._fill()
        if not self._tasks:
            self._notify()

    def _spawn(self, index: int) -> None:
        self._host.prepare(index)
        self._tasks[index] = self._loop.create_task(self._run_branch(index), context=self._host.context())
        if self._deadline is not None and self._deadline.has_passed:
            if not self.rule.has_unstarted:
                self._deadline.forget(None)
            self._deadline.review([index])

    async def _run_branch(self, index: int) -> None:
        try:
            try:
                outcome = await self._host.run_branch(index)
            except Suspended as suspended:
                if not self.is_closed and index not in self.cancelled:
                    del self._tasks[index]
                    self._suspend(index, suspended)
            else:
                if not self.is_closed and index not in self.cancelled:
                    del self._tasks[index]
                    self._free_slots += 1
                    self._arrive(index, outcome)
            self._fill()
        except BaseException as error:
            self._tasks.pop(index, None)
            has_lost = self.is_decided and isinstance(error, asyncio.CancelledError)
            if not (self.is_closed or has_lost or index in self.cancelled):
                self._crash = error
                self._notify()
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
        if not self._tasks:
            self._notify()

    def _arrive(self, index: int, outcome: BranchOutcome) -> None:
        self._drop_timers(index)
        is_late = False
        if (deadline := self._deadline) is not None:
            is_late = not deadline.has_time(index)
            deadline.forget(index)
            self._unheard.pop(index, None)
            if is_late:
                deadline.check()
                self._expire_if_used_up()
        ended = self._judge(index, outcome, is_late or self.is_decided)
        self._host.ended(ended, outcome)
        if not self.is_decided:
            self._feed(ended)
            if self.rule.decision is not None:
                self._conclude()
            elif deadline is not None:
                self._expire_if_used_up()

    def _judge(self, index: int, outcome: BranchOutcome, is_late: bool) -> ev.BranchEnded:
        path, finished, at = self._path, BranchStatus.FINISHED, outcome.given_at or self._clock.time()
        if outcome.error is not None:
            is_absorbed = not outcome.is_fatal and (self._absorbs_failures or is_late)
            status = BranchStatus.SKIPPED if is_absorbed else BranchStatus.FAILED
            return ev.BranchEnded(at, path, index, status=status, error=outcome.record)
        if not self._gives_verdicts:
            return ev.BranchEnded(at, path, index, status=finished)
        if outcome.rejected_by:
            return ev.BranchEnded(
                at,
                path,
                index,
                status=finished,
                verdict=BranchVerdict.REJECTED,
                rejected_by=outcome.rejected_by,
                reason=outcome.reason,
                is_veto=outcome.is_veto,
            )
        key = ev.NOTHING if outcome.key is None else Raw(outcome.key.encode())
        if is_late:
            return ev.BranchEnded(at, path, index, status=finished, verdict=BranchVerdict.SURPLUS, key=key)
        return ev.BranchEnded(
            at, path, index, status=finished, verdict=BranchVerdict.COUNTED, sequence=self.rule.counted + 1, key=key
        )

    def _feed(self, ended: ev.BranchEnded) -> None:
        if ended.status is BranchStatus.FAILED or ended.is_veto:
            self.rule.faulted()
        elif ended.status is BranchStatus.SKIPPED or ended.rejected_by:
            self.rule.dropped(ended.index)
        elif ended.status is BranchStatus.FINISHED and ended.verdict is not BranchVerdict.SURPLUS:
            self.rule.accepted(ended.index, None if ended.key is ev.NOTHING else bytes(ended.key).decode())

    def _all_unfinished(self) -> list[int | None]:
        started = (*self._tasks, *self._parked, *self._waiting, *self._unfinished)
        return [*started, None] if self.rule.has_unstarted else [*started]

    def _stop_late(self, indexes: list[int | None]) -> None:
        late = []
        for index in indexes:
            if index is not None and index not in self._heard and self._host.is_asking(index):
                self._unheard[index] = None
                self._notify()
            elif index is not None:
                late.append(index)
        self._expire_if_used_up()
        if self.is_decided:
            return
        for index in late:
            until = self._host.deadline_of(index) + self._grace
            if self.keeps_losers and self._is_working(index) and until > self._steady.time():
                self._drop_timers(index)
                self._hedge_times.pop(index, None)
                self._graces[index] = until, self._steady.call_at(until, partial(self._cancel_now, index))
            else:
                self._cancel(index)
        if late and self._next_wave is None:
            self._next_wave = self._loop.call_soon(self._start_wave)

    async def _hear_out(self) -> None:
        assert self._deadline is not None
        deadline, indexes = self._deadline, list(self._unheard)
        await self._host.close_questions(indexes)
        self._heard.update(indexes)
        if not self.is_decided:
            unfinished = [index for index in indexes if index in self._unheard]
            self._unheard = {index: None for index in self._unheard if index not in self._heard}
            deadline.review(unfinished)

    def _is_working(self, index: int) -> bool:
        parked = self._parked.get(index)
        is_recovered = isinstance(self._unfinished.get(index), ev.BranchStarted)
        return index in self._tasks or is_recovered or (parked is not None and not parked.is_paused)

    def _cancel_now(self, index: int) -> None:
        self._cancel(index)
        self._fill()
        self._notify()

    def _cancel(self, index: int) -> None:
        self.cancelled.add(index)
        self._free_slots += self._is_working(index)
        self._drop_timers(index)
        self._hedge_times.pop(index, None)
        if index in self._tasks:
            task = self._tasks.pop(index)
            task.cancel()
            self._host.abandon(task)
        elif index in self._parked:
            self._unpark(index)
        elif self._unfinished.pop(index, None) is None:
            self._waiting.remove(index)
        self._give_up(index)

    def _expire_if_used_up(self) -> None:
        if self._deadline is not None and self._deadline.is_used_up and not self._unheard:
            self.rule.expired()
            self._conclude()

    def _conclude(self) -> None:
        if self.is_decided or self.rule.decision is None:
            return
        self.is_decided = True
        self._stop_timers()
        for index in [index for index, suspended in self._parked.items() if suspended.is_paused]:
            self._unpark(index)
        self._host.decided(self.rule.decision)
        self._notify()

    def _end_grace(self) -> None:
        if not self.is_closed:
            for index in (*self._tasks, *self._parked):
                self._give_up(index)
            self.close()
            self._notify()

    def _give_up(self, index: int) -> None:
        self._host.ended(
            ev.BranchEnded(self._clock.time(), self._path, index, status=BranchStatus.CANCELLED), BranchOutcome()
        )

    def _stop_timers(self) -> None:
        if self._deadline is not None:
            self._deadline.close()
        if self._next_wave is not None:
            self._next_wave.cancel()
        for index in (*self._hedges, *self._graces):
            self._drop_timers(index)
        self._deadline = self._next_wave = None

    def _drop_timers(self, index: int) -> None:
        for timers in (self._hedges, self._graces):
            if index in timers:
                timers.pop(index)[1].cancel()

    def _arm_hedge(self, index: int, when: float) -> None:
        if when <= self._clock.time():
            self._hedge(index)
        else:
            self._hedges[index] = when, self._clock.call_at(when, partial(self._hedge_now, index))

    def _hedge(self, index: int) -> None:
        self._host.note(ev.BranchHedged(self._clock.time(), self._path, index))
        self.rule.overdue(index)

    def _hedge_now(self, index: int) -> None:
        if self._hedges.pop(index, None) is not None:
            self._hedge(index)
            self._fill()

    def _suspend(self, index: int, suspended: Suspended) -> None:
        if self.stops_branches:
            return
        if self.is_decided and suspended.is_paused:
            self._give_up(index)
        elif self._host.changed_at(suspended.waits) < inf:
            self._spawn(index)
        else:
            if suspended.is_paused:
                self._free_slots += 1
                now = self._clock.time()
                self._host.note(
                    ev.BranchPaused(now, self._path, index, waits=suspended.waits, wake_at=suspended.wake_at)
                )
            self._park(index, suspended)
            if self._deadline is not None and index in self._parked:
                self._heard.discard(index)
                self._deadline.review([index])

    def _park(self, index: int, suspended: Suspended) -> None:
        is_due = suspended.wake_at is not None and suspended.wake_at <= self._clock.time()
        if is_due or self._host.changed_at(suspended.waits) < inf:
            self._requeue(index, suspended)
            return
        self._parked[index] = suspended
        wake = partial(self._wake, index)
        self._stop_watching[index] = self._host.watch(suspended.waits, wake)
        if suspended.wake_at is not None:
            self._wake_timers[index] = self._clock.call_at(suspended.wake_at, wake)

    def _unpark(self, index: int) -> Suspended:
        suspended = self._parked.pop(index)
        self._stop_watching.pop(index)()
        if index in self._wake_timers:
            self._wake_timers.pop(index).cancel()
        return suspended

    def _wake(self, index: int) -> None:
        if index in self._parked and not self.stops_branches:
            self._requeue(index, self._unpark(index))
            self._fill()

    def _requeue(self, index: int, suspended: Suspended) -> None:
        if suspended.is_paused:
            self._waiting.append(index)
        else:
            self._spawn(index)
