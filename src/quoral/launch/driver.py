"""The one asyncio driver of a join rule: it owns the branches' tasks, the slots and the timers.

A branch is in one of four places. It *waits* for a slot; it *runs* in a task; it is *parked*, with no task,
after raising `Suspended`, and runs again from its start when what it waits for changes; or it has ended. A parked
branch keeps its slot only while a child of it works elsewhere. When no branch can move, the launch rests if
its runner lets it, and otherwise raises `Suspended` itself.

The decision is recorded in the same step as the answer that made it. The losers are cancelled one iteration of
the event loop later, so an answer that arrives in the same instant is `surplus`, not lost.

A branch that misses its own deadline is cancelled, and the rule is not told. The rule hears of the deadline once no
branch has any time left, so every answer that was given in time is counted first.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from math import inf
from typing import Literal

from msgspec import Raw
from msgspec.structs import replace

from quoral.core.clock import Clock, resolve
from quoral.core.joins import Join
from quoral.core.paths import StepPath
from quoral.core.runtime import Suspended
from quoral.core.statuses import BranchStatus, BranchVerdict
from quoral.journal import events as ev
from quoral.launch.deadline import Deadline
from quoral.launch.runner import BranchOutcome, BranchRunner
from quoral.launch.timers import BranchTimers, SteadyClock
from quoral.rules.keys import recorded_key
from quoral.rules.rule import Rule

STARTS_PER_WAVE = 256
"""A wide launch starts in waves, so that timers still fire and quick branches free their tasks early.

One whose losers must all finish does not, since no branch starts after the decision.
"""
_FINISHED, _COUNTED, _SURPLUS = BranchStatus.FINISHED, BranchVerdict.COUNTED, BranchVerdict.SURPLUS


def _stored(score: float | None) -> float | Literal["inf", "-inf"] | None:
    return "inf" if score == inf else "-inf" if score == -inf else score


class Driver:
    __slots__ = (
        "_clock",
        "_closed_for_answers",
        "_context",
        "_crash",
        "_deadline",
        "_free_slots",
        "_gives_verdicts",
        "_graces",
        "_hedge_after",
        "_hedges",
        "_loop",
        "_next_wave",
        "_parked",
        "_parked_elsewhere",
        "_path",
        "_recovered",
        "_runner",
        "_signal",
        "_started_at",
        "_steady",
        "_stop_watching",
        "_tasks",
        "_to_close",
        "_waiting",
        "_wakes",
        "cancelled",
        "is_closed",
        "is_decided",
        "join",
        "keeps_losers",
        "rule",
        "stops_branches",
    )

    def __init__(
        self, runner: BranchRunner, rule: Rule, join: Join, *, path: StepPath, clock: Clock, max_concurrency: int | None
    ) -> None:
        self.rule = rule
        self.join = join
        self.is_closed = False
        """Whether the branches that are left have been cancelled."""
        self.keeps_losers = join.losers == "finish"
        self.is_decided = False
        self.stops_branches = False
        """Whether a branch that is still going must not begin anything new."""
        self.cancelled: dict[int, None] = {}
        """The branches that were cancelled one by one, for missing their own deadline."""
        self._runner = runner
        self._path = path
        self._clock = clock
        self._steady = SteadyClock(clock) if self.keeps_losers else clock
        """Times the deadline and the losers' grace."""
        self._context = copy_context()
        """Each branch gets the launch's context variables, never those of the sibling that freed its slot."""
        self._gives_verdicts = join.kind != "all"
        self._hedge_after = join.hedge_after
        self._free_slots = inf if max_concurrency is None else max_concurrency
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._parked: dict[int, Suspended] = {}
        self._parked_elsewhere = 0
        """How many of those wait for a child on another worker."""
        self._waiting: deque[int] = deque()
        """Branches that the rule has started before, and that need a slot again."""
        self._stop_watching: dict[int, Callable[[], None]] = {}
        self._wakes = BranchTimers()
        self._hedges = BranchTimers()
        self._deadline: Deadline | None = None
        self._to_close: dict[int, None] = {}
        """Late branches with an open question, whose answer may be waiting in the inbox."""
        self._closed_for_answers: dict[int, None] = {}
        self._graces = BranchTimers()
        """When each late branch that may finish is cancelled after all."""
        self._next_wave: asyncio.Handle | asyncio.Future[None] | None = None
        self._signal: asyncio.Future[None] | None = None
        self._crash: BaseException | None = None
        self._recovered: dict[int, ev.BranchEvent] = {}
        """The latest event of each branch that an earlier owner left unfinished, until it is started again."""
        self._started_at: dict[int, float] = {}
        """When each of those started, unless it has been hedged."""

    def recover(self, history: Iterable[ev.BranchEvent], *, is_decided: bool) -> None:
        """Rebuild the rule from the recorded events. A recorded decision stands, so the rule is then left alone."""
        if is_decided:
            self._mark_decided()
        for event in history:
            is_open = not is_decided and self.rule.decision is None
            if isinstance(event, ev.BranchEnded):
                self._recovered.pop(event.index, None)
                self._started_at.pop(event.index, None)
                if is_open:
                    key = event.key if event.key is ev.NOTHING else Raw(recorded_key(bytes(event.key)).encode())
                    self._feed(replace(event, key=key))
            elif not isinstance(event, ev.BranchHedged):
                if is_open and event.index not in self._recovered:
                    self.rule.started(event.index)
                    self._started_at[event.index] = event.at
                self._recovered[event.index] = event
            elif is_open:
                del self._started_at[event.index]
                self.rule.overdue(event.index)
        self._free_slots -= sum(isinstance(event, ev.BranchStarted) for event in self._recovered.values())

    async def run(self, deadline: float | None) -> None:
        """Drive the launch to its decision, or raise `Suspended`."""
        try:
            self._conclude()
            if deadline is not None and not self.is_decided:
                self._steady = SteadyClock(self._clock)
                self._deadline = Deadline(
                    self._steady,
                    deadline,
                    deadline_of=self._runner.deadline_of,
                    unfinished=self._unfinished,
                    on_late=self._stop_late,
                )
            if self._recovered and not self.is_decided and self._take_up_answered():
                await asyncio.sleep(0)  # They may decide the launch before anything else is paid for.
            if self._deadline is not None:
                self._deadline.check()
            self.restart_unfinished()
            while not self.is_decided:
                if self._to_close:
                    await self._close_questions()
                elif not await self._progress():
                    if not self._parked and self._deadline is not None:
                        # Nothing outside would wake it. A cancelled step may yet let a stopped deadline go on.
                        await self._next_signal()
                        continue
                    latest = self._deadline.next_time if self._deadline else inf
                    is_overdue = self._deadline is not None and self._deadline.has_passed
                    if is_overdue or not await self._runner.rest(latest, is_paused=not self._parked_elsewhere):
                        raise self._suspension(latest)
        except BaseException:
            self.close()
            raise
        if not self.keeps_losers:
            if self._gives_verdicts:
                for index in (*self._tasks, *self._waiting, *self._parked, *self._recovered):
                    self._keep_given_answer(index)
            self.close()

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Keep nothing of the caller. As after a replay, go on by the wall clock and in the next caller's context."""
        self._context = Context()
        yield
        self._context = copy_context()
        if isinstance(self._steady, SteadyClock):
            self._steady.reset()

    def _keep_given_answer(self, index: int) -> None:
        """An answer that was given, and that the decision did not need, is surplus although its branch runs no more."""
        if self._gives_verdicts and (at := self._runner.given_at(index)) is not None:
            ended = ev.BranchEnded(at, self._path, index, status=_FINISHED, verdict=_SURPLUS)
            self._runner.ended(ended, BranchOutcome())

    def restart_unfinished(self) -> None:
        """Start what the records left unfinished, and whatever else the rule wants."""
        if self.stops_branches:
            return
        if self._hedge_after is not None and not self.is_decided:
            for index, started_at in self._started_at.items():
                self._arm_hedge(index, started_at + self._hedge_after)
        if self._recovered:
            self._take_up_recovered()
        self._fill()

    def _take_up_answered(self) -> bool:
        """Go on with the branches whose answer was given while no owner was looking, in the order of the answers."""
        answered = sorted((at, index) for index in self._recovered if (at := self._runner.given_at(index)) is not None)
        for _, index in answered:
            if self.is_decided or index not in self._recovered:
                continue
            self._started_at.pop(index, None)
            if isinstance(self._recovered.pop(index), ev.BranchPaused):
                self._waiting.append(index)
                self._start_waiting()
            else:
                self._spawn(index)
        return bool(answered)

    def _take_up_recovered(self) -> None:
        unfinished, self._recovered = self._recovered, {}
        paused = [event for event in unfinished.values() if isinstance(event, ev.BranchPaused)]
        for index, event in unfinished.items():
            if not isinstance(event, ev.BranchPaused):
                self._spawn(index)
        if not self.is_decided:
            for event in sorted(paused, key=lambda event: self._runner.changed_at(event.waits)):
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
        self._graces.start(self._steady, None, until, self._end_grace)
        try:
            while self._steady.time() < until and await self._progress():
                pass
            if self._parked and self._steady.time() < until:
                raise self._suspension(until)
            self._end_grace()
        finally:
            self.close()

    def deadline_moved(self, index: int | None) -> None:
        """The deadline of a branch has stopped or goes on. A child's word of it may come after the branch was late."""
        if self._deadline is None:
            return
        if index in self._graces and not self.is_decided and self._deadline.has_time(index):
            self._graces.cancel(index)
            self._deadline.review([index])
        else:
            self._deadline.refresh(index)

    def close(self) -> None:
        """Cancel every branch that is left, without waiting for it."""
        self.is_closed = self.stops_branches = True
        self._stop_timers()
        for index in tuple(self._parked):
            self._unpark(index)
        for task in self._tasks.values():
            task.cancel()
            self._runner.abandon(task)
        self._tasks = {}
        self._notify()

    async def _progress(self) -> bool:
        """Wait for the decision or for a standstill. False if nothing can move."""
        if self._crash is None:
            if not self._tasks and self._next_wave is None:
                return False
            await self._next_signal()
        if self._crash is not None:
            raise self._crash
        return True

    def _next_signal(self) -> "asyncio.Future[None]":
        self._signal = self._loop.create_future()
        return self._signal

    def _notify(self) -> None:
        if self._signal is not None:
            resolve(self._signal)

    def _suspension(self, latest: float) -> Suspended:
        wake_at = min(latest, self._hedges.next_time, self._graces.next_time)
        return Suspended.together(list(self._parked.values()), None if wake_at == inf else wake_at)

    def _fill(self) -> None:
        if self.is_decided or self.is_closed or self._next_wave is not None:
            return
        if self._deadline is not None:
            self._deadline.check()
        started = 0
        while self._free_slots > 0 and not self.is_decided:
            if started == STARTS_PER_WAVE and not (self.keeps_losers and self.join.launch == "all"):
                self._next_wave = self._loop.call_soon(self._plan_wave)
                return
            started += 1
            if self._waiting:
                self._start_waiting()
                continue
            index = self.rule.wanted()
            if index is None or (self._deadline is not None and not self._deadline.has_time(None)):
                return
            is_hedge = self.rule.started(index)
            if self._hedge_after is not None:
                self._arm_hedge(index, self._clock.time() + self._hedge_after)
            self._start(index, is_hedge)

    def _start_waiting(self) -> None:
        if self._free_slots > 0:
            self._start(self._waiting.popleft())

    def _start(self, index: int, is_hedge: bool = False) -> None:
        self._free_slots -= 1
        self._runner.note(ev.BranchStarted(self._clock.time(), self._path, index, is_hedge))
        self._spawn(index)

    def _plan_wave(self) -> None:
        """It waits with the branches before it, so that the whole launch does not pile up behind a slow write."""
        self._next_wave = self._runner.obstacle()
        if self._next_wave is None:
            self._start_wave()
        else:
            self._next_wave.add_done_callback(self._start_wave)

    def _start_wave(self, _: object = None) -> None:
        self._next_wave = None
        self._fill()
        if not self._tasks:
            self._notify()

    def _spawn(self, index: int) -> None:
        self._runner.prepare(index)
        self._tasks[index] = self._loop.create_task(self._run_branch(index), context=self._context.copy())
        if self._deadline is not None and self._deadline.has_passed:
            if not self.rule.has_unstarted:
                self._deadline.forget(None)
            self._deadline.review([index])

    async def _run_branch(self, index: int) -> None:
        try:
            try:
                outcome = await self._runner.run_branch(index)
            except Suspended as suspended:
                if not self.is_closed and index not in self.cancelled:
                    del self._tasks[index]
                    self._suspend(index, suspended)
            else:
                if not self.is_closed and index not in self.cancelled:
                    del self._tasks[index]
                    self._free_slots += 1
                    self._arrive(index, outcome)
            if self._next_wave is None:
                self._fill()
        except BaseException as error:
            self._tasks.pop(index, None)
            has_lost = self.is_decided and isinstance(error, asyncio.CancelledError)
            is_over = self.is_closed or index in self.cancelled
            if has_lost and not is_over:
                self._keep_given_answer(index)
            elif not is_over:
                self._crash = error
                self._notify()
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
        if not self._tasks:
            self._notify()

    def _arrive(self, index: int, outcome: BranchOutcome) -> None:
        if self._hedges or self._graces or self._started_at:
            self._drop_timers(index)
        is_late = False
        if (deadline := self._deadline) is not None:
            is_late = not deadline.has_time(index)
            deadline.forget(index)
            self._to_close.pop(index, None)
            if is_late:
                deadline.check()
                self._expire_if_used_up()
        ended = self._judge(index, outcome, is_late or self.is_decided)
        if outcome.score is not None or outcome.revisions:
            ended = replace(ended, score=_stored(outcome.score), revisions=outcome.revisions)
        self._runner.ended(ended, outcome)
        if not self.is_decided:
            self._feed(ended)
            if self.rule.decision is not None:
                self._conclude()
            elif deadline is not None:
                self._expire_if_used_up()

    def _judge(self, index: int, outcome: BranchOutcome, is_late: bool) -> ev.BranchEnded:
        path, status, at = self._path, _FINISHED, outcome.given_at or self._clock.time()
        if outcome.error is not None:
            is_absorbed = not outcome.is_fatal and (self.join.skips_failures or is_late)
            status = BranchStatus.SKIPPED if is_absorbed else BranchStatus.FAILED
            if not outcome.rejected_by:
                return ev.BranchEnded(at, path, index, status=status, error=outcome.record)
        if outcome.rejected_by:
            return ev.BranchEnded(
                at,
                path,
                index,
                status=status,
                verdict=BranchVerdict.REJECTED,
                rejected_by=outcome.rejected_by,
                reason=outcome.reason,
                is_veto=outcome.is_veto,
                error=outcome.record,
            )
        if not self._gives_verdicts:
            return ev.BranchEnded(at, path, index, status=status)
        key = ev.NOTHING if outcome.key is None else Raw(outcome.key.encode())
        if is_late:
            return ev.BranchEnded(at, path, index, status=status, verdict=_SURPLUS, key=key)
        return ev.BranchEnded(at, path, index, status=status, verdict=_COUNTED, sequence=self.rule.counted + 1, key=key)

    def _feed(self, ended: ev.BranchEnded) -> None:
        if ended.status is _FINISHED and not ended.rejected_by and not ended.is_veto:
            if ended.verdict is not _SURPLUS:
                key = None if ended.key is ev.NOTHING else bytes(ended.key).decode()
                self.rule.accepted(ended.index, key if ended.score is None else str(ended.score))
        elif ended.status is BranchStatus.FAILED or ended.is_veto:
            self.rule.faulted()
        elif ended.status is BranchStatus.SKIPPED or ended.rejected_by:
            self.rule.dropped(ended.index)

    def _unfinished(self) -> list[int | None]:
        started = (*self._tasks, *self._parked, *self._waiting, *self._recovered)
        return [*started, None] if self.rule.has_unstarted else [*started]

    def _stop_late(self, indexes: list[int | None]) -> None:
        late = []
        for index in indexes:
            if index in self._to_close:
                continue  # It is reviewed once the answers that came in time have been read.
            if index is not None and index not in self._closed_for_answers and self._runner.is_asking(index):
                self._to_close[index] = None
                self._notify()
            elif index is not None:
                late.append(index)
        self._expire_if_used_up()
        if self.is_decided:
            return
        for index in late:
            until = self._runner.deadline_of(index) + self.join.grace
            if self.keeps_losers and self._is_working(index) and until > self._steady.time():
                self._drop_timers(index)
                self._graces.start(self._steady, index, until, partial(self._cancel_now, index))
            else:
                self._cancel(index)
        if late and self._next_wave is None:
            self._next_wave = self._loop.call_soon(self._start_wave)

    async def _close_questions(self) -> None:
        assert self._deadline is not None
        deadline, indexes = self._deadline, list(self._to_close)
        await self._runner.close_questions(indexes)
        self._closed_for_answers.update(dict.fromkeys(indexes))
        if not self.is_decided:
            unfinished = [index for index in indexes if index in self._to_close]
            self._to_close = {index: None for index in self._to_close if index not in self._closed_for_answers}
            deadline.review(unfinished)

    def _is_working(self, index: int) -> bool:
        parked = self._parked.get(index)
        is_recovered = isinstance(self._recovered.get(index), ev.BranchStarted)
        return index in self._tasks or is_recovered or (parked is not None and not parked.is_paused)

    def _cancel_now(self, index: int) -> None:
        self._cancel(index)
        self._expire_if_used_up()  # Its open question may have held that up.
        self._fill()
        self._notify()

    def _cancel(self, index: int) -> None:
        self.cancelled[index] = None
        self._to_close.pop(index, None)
        self._free_slots += self._is_working(index)
        self._drop_timers(index)
        if index in self._tasks:
            task = self._tasks.pop(index)
            task.cancel()
            self._runner.abandon(task)
        elif index in self._parked:
            self._unpark(index)
        elif self._recovered.pop(index, None) is None:
            self._waiting.remove(index)
        self._give_up(index)

    def _expire_if_used_up(self) -> None:
        """A branch that crashed is no longer among the unfinished, but its answer may have been given in time."""
        if self._deadline is not None and self._deadline.is_used_up and not self._to_close and self._crash is None:
            self.rule.expired()
            self._conclude()

    def _conclude(self) -> None:
        if self.is_decided or self.rule.decision is None:
            return
        self._mark_decided()
        self._stop_timers()
        for index in tuple(self._parked):
            if self._parked[index].is_paused:
                self._unpark(index)
        self._runner.decided(self.rule.decision)
        self._notify()

    def _mark_decided(self) -> None:
        self.is_decided = True
        self.stops_branches |= not self.keeps_losers

    def _end_grace(self) -> None:
        if not self.is_closed:
            for index in (*self._tasks, *self._parked):
                self._give_up(index)
            self.close()

    def _give_up(self, index: int) -> None:
        self._runner.ended(
            ev.BranchEnded(self._clock.time(), self._path, index, status=BranchStatus.CANCELLED), BranchOutcome()
        )

    def _stop_timers(self) -> None:
        if self._deadline is not None:
            self._deadline.close()
        if self._next_wave is not None:
            self._next_wave.cancel()
        if self._hedges or self._graces:
            self._hedges.cancel_all()
            self._graces.cancel_all()
        self._deadline = self._next_wave = None

    def _drop_timers(self, index: int) -> None:
        self._hedges.cancel(index)
        self._graces.cancel(index)
        self._started_at.pop(index, None)

    def _arm_hedge(self, index: int, when: float) -> None:
        if when <= self._clock.time():
            self._hedge(index)
        else:
            self._hedges.start(self._clock, index, when, partial(self._hedge_now, index))

    def _hedge(self, index: int) -> None:
        self._hedges.cancel(index)
        self._runner.note(ev.BranchHedged(self._clock.time(), self._path, index))
        self.rule.overdue(index)

    def _hedge_now(self, index: int) -> None:
        self._hedge(index)
        self._fill()

    def _suspend(self, index: int, suspended: Suspended) -> None:
        if self.stops_branches:
            return
        if self.is_decided and suspended.is_paused:
            self._give_up(index)
        elif self._runner.changed_at(suspended.waits) < inf:
            self._spawn(index)
        else:
            if suspended.is_paused:
                self._free_slots += 1
                now = self._clock.time()
                self._runner.note(
                    ev.BranchPaused(now, self._path, index, waits=suspended.waits, wake_at=suspended.wake_at)
                )
            self._park(index, suspended)
            if self._deadline is not None and index in self._parked:
                self._closed_for_answers.pop(index, None)
                self._deadline.review([index])

    def _park(self, index: int, suspended: Suspended) -> None:
        is_due = suspended.wake_at is not None and suspended.wake_at <= self._clock.time()
        if is_due or self._runner.changed_at(suspended.waits) < inf:
            self._requeue(index, suspended)
            return
        self._parked[index] = suspended.with_traceback(None)  # Which would keep the whole branch alive.
        self._parked_elsewhere += not suspended.is_paused
        wake = partial(self._wake, index)
        self._stop_watching[index] = self._runner.watch(suspended.waits, wake)
        self._wakes.start(self._clock, index, suspended.wake_at or inf, partial(self._wake_when_due, index))

    def _wake_when_due(self, index: int) -> None:
        """A question that expires while the deadline closes it must not fail before its answer is read."""
        if index not in self._to_close:
            self._wake(index)

    def _unpark(self, index: int) -> Suspended:
        suspended = self._parked.pop(index)
        self._parked_elsewhere -= not suspended.is_paused
        self._stop_watching.pop(index)()
        self._wakes.cancel(index)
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
