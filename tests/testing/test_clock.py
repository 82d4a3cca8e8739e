import asyncio
import threading
from datetime import UTC, datetime

import pytest

from quoral.core.durations import hours, seconds
from quoral.testing import clock as clock_module
from quoral.testing.clock import VirtualClock


async def tick(clock, every, times, log):
    start = clock.now()
    for _ in range(times):
        await clock.sleep(seconds(every))
        for _ in range(20):
            await asyncio.sleep(0)
        log.append((clock.now() - start).total_seconds())


async def test_advance_stops_at_each_timer_and_fires_those_that_it_sets_off():
    clock, log = VirtualClock(start=datetime(2030, 5, 1, tzinfo=UTC)), []
    task = asyncio.create_task(tick(clock, 0.1, 11, log))
    await clock.advance(seconds(1))
    assert log == [n / 10 for n in range(1, 11)]
    assert clock.now() == datetime(2030, 5, 1, 0, 0, 1, tzinfo=UTC)
    await clock.advance(hours(1))
    assert task.done()


@pytest.mark.parametrize("autojump", [False, True])
async def test_idle_settles_without_moving_time(autojump):
    clock, log = VirtualClock(autojump=autojump), []
    start = clock.time()
    tasks = [asyncio.create_task(tick(clock, every, 1, log)) for every in (0, 5)]
    await clock.idle()
    assert (log, clock.time()) == ([0], start)
    tasks[1].cancel()


async def test_timers_of_one_instant_fire_before_anything_that_they_wake():
    clock, log = VirtualClock(autojump=True), []
    start = clock.time()

    async def sleeper():
        await clock.sleep(seconds(0.1))
        await clock.sleep(seconds(0.2))
        log.append("woken")

    task = asyncio.create_task(sleeper())
    await clock.sleep(seconds(0.25))
    clock.call_at(start + 0.3, lambda: log.append(clock.time() >= start + 0.3))
    await task
    assert log == [True, "woken"]


async def test_a_cancelled_timer_neither_fires_nor_moves_time():
    clock, log = VirtualClock(autojump=True), []
    start = clock.time()
    clock.call_at(start + 1, lambda: same_instant.cancel())
    same_instant = clock.call_at(start + 1, lambda: log.append("fired"))
    clock.call_at(start + 9, lambda: log.append("fired")).cancel()
    await asyncio.sleep(0.01)
    await clock.idle()
    assert log == []
    assert clock.time() <= start + 1


async def test_autojump_waits_for_outside_work_without_spinning():
    clock, polls = VirtualClock(autojump=True), []
    loop = asyncio.get_running_loop()
    start, release = clock.time(), threading.Event()
    work = loop.run_in_executor(None, release.wait)

    def is_busy():
        polls.append((loop.time(), clock.time()))
        if len(polls) == 20:
            release.set()
        return not work.done()

    clock.defer_to(is_busy)
    await clock.sleep(hours(1))
    assert work.done()
    assert {virtual for _, virtual in polls} == {start}
    assert polls[19][0] - polls[0][0] > 0.015


async def test_advance_goes_on_without_outside_work_that_hangs(monkeypatch):
    monkeypatch.setattr(clock_module, "_MAX_BUSY_POLLS", 3)
    clock, log = VirtualClock(), []
    clock.defer_to(lambda: True)
    clock.call_at(clock.time() + 1, lambda: log.append("fired"))
    await clock.advance(seconds(1))
    assert log == ["fired"]


def test_one_clock_serves_event_loops_in_turn():
    clock, log = VirtualClock(autojump=True), []
    start = clock.time()

    async def run():
        await clock.sleep(seconds(10))
        clock.call_at(clock.time() + 1, lambda: log.append("left behind"))

    asyncio.run(run())
    asyncio.run(run())
    assert (clock.time() - start, log) == (20, [])


async def test_two_clocks_on_one_loop_do_not_wait_for_each_other():
    clocks = [VirtualClock(autojump=True), VirtualClock(autojump=True)]
    start = clocks[0].time()
    await asyncio.gather(clocks[0].sleep(seconds(1)), clocks[1].sleep(seconds(2)))
    assert [clock.time() - start for clock in clocks] == [1, 2]


async def test_a_bare_number_a_step_back_and_a_naive_start_are_refused():
    clock = VirtualClock()
    for call in (clock.advance, clock.sleep):
        with pytest.raises(TypeError, match="seconds"):
            await call(30)
    with pytest.raises(ValueError, match="cannot go back"):
        await clock.advance(seconds(-1))
    with pytest.raises(TypeError, match="time zone"):
        VirtualClock(start=datetime(2030, 1, 1))
