import asyncio
import json
import signal
import time
from collections import Counter

import pytest

from quoral.journal.events import StepFinished
from tests.fleet import program
from tests.support.writes import eventually

pytestmark = pytest.mark.fleet


async def output_of(fleet, execution_id, seconds=30):
    async with fleet.app() as app:

        async def has_ended():
            return (await app.store.summary(execution_id)).status.has_ended

        await eventually(has_ended, seconds)
        return (await app.get(execution_id)).output


async def upset(fleet):
    """One fault in each of the tree's last three quarters, at full speed. Gives the worker that was frozen."""

    async def worker_in_quarter(quarter):
        await fleet.noted("begun", quarter * program.QUARTER, seconds=240)
        fleet.open_gate(f"quarter {quarter}")
        return (await fleet.noted("begun", quarter * program.QUARTER + 30, seconds=240))["pid"]

    killed = await worker_in_quarter(1)
    assert {note["pid"] for note in fleet.notes("begun")} == set(fleet.processes)
    fleet.kill(killed)
    await fleet.add(1, FLEET_LEASE="4")
    fleet.freeze(frozen := await worker_in_quarter(2))
    await asyncio.sleep(6)  # Past the lease.
    fleet.thaw(frozen)
    killed = await worker_in_quarter(3)
    fleet.postgres.stop(signal.SIGQUIT)
    fleet.kill(killed)
    await asyncio.to_thread(fleet.postgres.start)
    fleet.open_gate("quarter 4")
    return frozen


@pytest.mark.timeout(900)
async def test_a_tree_gives_the_right_answer_through_kills_a_freeze_and_a_database_crash(fleet):
    await fleet.submit(program.squares, program.Span(first=0, size=512), "tree")
    await fleet.add(3, FLEET_LEASE="4")
    frozen = await upset(fleet)
    assert (await output_of(fleet, "tree", 240))["total"] == sum(n * n for n in range(512))

    async with fleet.app() as app:
        rows = await app.store.summaries(with_children=True, limit=1000)
        journals = await app.store.read_many([row.id for row in rows])
    assert Counter(row.status for row in rows) == {"finished": 1 + 8 + 64 + 512}
    finished = [(id_, e) for id_, events in journals.items() for e in events if isinstance(e, StepFinished)]
    assert len({(id_, event.path) for id_, event in finished}) == len(finished)
    outputs = [json.loads(bytes(event.output)) for _, event in finished]
    recorded, keys_recorded = {output["run"] for output in outputs if "run" in output}, set()
    for note in fleet.notes("begun"):
        # A thawed worker may go on into the step that it was about to start. It cannot record it.
        assert note["key"] not in keys_recorded or (note["pid"] == frozen and note["run"] not in recorded)
        if note["run"] in recorded:
            keys_recorded.add(note["key"])
    assert len(keys_recorded) == len(rows) + 1 + 8 + 64


async def test_a_killed_workers_step_continues_elsewhere_within_five_seconds(fleet):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(3)
    first = await fleet.noted("holding")
    fleet.kill(first["pid"])
    killed_at = time.time()
    second = await fleet.noted("holding", 2)
    assert second["at"] - killed_at < 5
    assert second["key"] == first["key"]
    fleet.open_gate("gate")
    assert await output_of(fleet, "a") == second["pid"] != first["pid"]


async def test_a_frozen_worker_is_taken_over_and_fenced_out(fleet):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(3, FLEET_LEASE="2")
    first = await fleet.noted("holding")
    fleet.freeze(first["pid"])
    second = await fleet.noted("holding", 2)
    fleet.open_gate(str(first["pid"]))  # The stale step returns first, so only the fence keeps its answer out.
    fleet.thaw(first["pid"])
    await fleet.noted("let go")
    await asyncio.sleep(1)  # Time for it to act on any task that reached it while it was frozen.
    fleet.open_gate("gate")
    assert await output_of(fleet, "a") == second["pid"] != first["pid"]


async def test_a_healthy_step_outlasts_its_lease_and_a_database_restart(fleet):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(3, FLEET_LEASE="2")
    first = await fleet.noted("holding")
    fleet.postgres.stop()
    await asyncio.sleep(2.5)
    await asyncio.to_thread(fleet.postgres.start)
    await asyncio.sleep(5)  # Long enough for any takeover.
    fleet.open_gate("gate")
    assert await output_of(fleet, "a") == first["pid"]
    assert fleet.notes("holding") == [first]


async def test_a_step_that_blocks_the_event_loop_is_not_taken_over(fleet):
    await fleet.submit(program.blocked, 6.0, "a")
    await fleet.add(2, FLEET_LEASE="2")
    pid = await output_of(fleet, "a")
    assert [note["pid"] for note in fleet.notes("blocking")] == [pid]


async def test_a_worker_that_is_told_to_stop_hands_its_work_over(fleet):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(2, "--grace", "1")
    first = await fleet.noted("holding")
    leaving = fleet.processes[first["pid"]]
    leaving.terminate()
    assert await asyncio.to_thread(leaving.wait, 30) == 0
    second = await fleet.noted("holding", 2)
    fleet.open_gate("gate")
    assert await output_of(fleet, "a") == second["pid"] != first["pid"]
    assert "Traceback" not in fleet.output()


@pytest.mark.parametrize("outage", ["stopped", "silent"])
async def test_a_worker_keeps_to_its_grace_while_the_database_is_away(fleet, outage):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(1, "--grace", "1")
    leaving = fleet.processes[(await fleet.noted("holding"))["pid"]]
    with fleet.postgres.away(is_silent=outage == "silent"):
        leaving.terminate()
        assert await asyncio.to_thread(leaving.wait, 10) == 0
    fleet.open_gate("gate")
    await fleet.add(1)
    assert await output_of(fleet, "a") != leaving.pid
    assert (len(fleet.notes("prepared")), "Traceback" in fleet.output()) == (1, False)


async def test_a_worker_logs_each_failure_with_its_traceback(fleet):
    await fleet.submit(program.dividing, 0, "a")
    await fleet.add(1)

    async def logged():
        return "execution a failed" in fleet.output()

    await eventually(logged)
    assert "return 1 / number" in fleet.output()


async def test_a_worker_full_of_hung_children_still_applies_their_parents_deadline(fleet):
    await fleet.submit(program.impatient, ["gate"] * 3, "a")
    await fleet.add(1, "--max-executions", "2")
    async with fleet.app() as app:
        [failed] = await eventually(lambda: app.store.summaries(status="failed"))
    assert "QuorumNotReachedError" in failed.error
