import asyncio
import signal
from datetime import timedelta

import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from quoral import ConfigurationError
from quoral.dispatch.temporal import worker as temporal_worker
from quoral.dispatch.temporal import workflow as temporal_workflow
from tests.fleet import program
from tests.support.servers import Temporal, free_port, shared
from tests.support.writes import eventually

pytestmark = pytest.mark.fleet


@pytest.fixture
def dispatcher():
    return "temporal"


@pytest.fixture
async def run_of(fleet):
    client = await Client.connect(fleet.temporal)
    return lambda execution_id: client.get_workflow_handle(f"{fleet.task_queue}/{execution_id}")


@pytest.fixture
async def app(fleet):
    """An app that is its own worker."""
    async with fleet.app(workflows=[program.delegating, program.timed]) as app:
        serving = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
        yield app
        stop.set()
        await serving


async def test_only_ids_cross_temporal(app, run_of):
    paused = await app.execute(program.delegating, "confidential " * 500_000, id="a")
    result = await (await app.resume(paused.pauses[0].id, True)).result()
    assert result.status == "finished"
    for row in await app.store.summaries(with_children=True):
        await run_of(row.id).result()
        history = b"".join(event.SerializeToString() for event in (await run_of(row.id).fetch_history()).events)
        assert row.id.encode() in history
        assert b"confidential" not in history
        assert len(history) < 50_000


async def test_a_wait_is_a_temporal_timer_and_holds_no_worker(app, run_of):
    await app.execute(program.delegating, "ship it?", id="a")

    async def is_asleep():
        return (await run_of("a").fetch_history()).events[-1].HasField("timer_started_event_attributes")

    await eventually(is_asleep)
    assert (await run_of("a").describe()).status is WorkflowExecutionStatus.RUNNING
    assert not any(row.is_held for row in await app.store.summaries(with_children=True))


async def test_cancelling_ends_the_tree_and_a_retry_starts_it_again(app):
    await app.execute(program.delegating, "ship it?", id="a")
    assert ((await app.cancel("a")).status, await app.pauses()) == ("cancelled", [])
    paused = await app.execute(program.delegating, "ship it?", id="a", retry=True)
    assert (await (await app.resume(paused.pauses[0].id, True)).result()).status == "finished"


async def test_an_execution_that_was_stored_but_never_signalled_is_started(fleet, run_of):
    await fleet.submit(program.held, "gate", "a", temporal=None)
    await fleet.add(2)
    holding = await fleet.noted("holding")
    fleet.open_gate("gate")
    await run_of("a").result()
    assert fleet.notes("holding") == [holding]


async def test_a_child_that_was_stored_but_never_signalled_is_started(app):
    app._host.dispatcher.runner.on_ready = None
    assert (await app.execute(program.delegating, "ship it?")).status == "paused"


async def test_an_id_may_be_longer_than_temporal_allows(app):
    async with asyncio.timeout(30):
        assert (await app.execute(program.delegating, "ship it?", id="🙂" * 256)).status == "paused"


async def test_a_running_execution_finishes_during_an_outage_of_temporal(fleet):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(1)
    holding = await fleet.noted("holding")
    server = shared(Temporal).process
    async with fleet.app() as app:
        server.send_signal(signal.SIGSTOP)
        try:
            fleet.open_gate("gate")
            await eventually(lambda: app.store.summaries(status="finished"))
        finally:
            server.send_signal(signal.SIGCONT)
    assert fleet.notes("holding") == [holding]


async def test_a_turn_that_temporal_gives_up_on_stays_with_its_live_worker(fleet, run_of, monkeypatch):
    monkeypatch.setattr(temporal_workflow, "HEARTBEAT_TIMEOUT", timedelta(seconds=1))
    monkeypatch.setattr(temporal_worker, "HEARTBEAT", timedelta(seconds=2.5))
    async with fleet.app(workflows=[program.held]) as app:
        serving = asyncio.create_task(app.serve(stop=(stop := asyncio.Event())))
        handle = await app.start(program.held, "gate", id="a")
        holding = await fleet.noted("holding")

        async def has_been_tried_again():
            events = (await run_of("a").fetch_history()).events
            return any(event.activity_task_started_event_attributes.attempt > 1 for event in events)

        await eventually(has_been_tried_again)
        await asyncio.sleep(3)  # The first turn's next heartbeat is refused, and the SDK cancels it.
        fleet.open_gate("gate")
        await handle.result()
        stop.set()
        await serving
    assert fleet.notes("holding") == [holding]


async def test_a_short_outage_of_temporal_reruns_nothing_and_a_short_turn_sends_no_heartbeat(fleet, run_of):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(2)
    holding = await fleet.noted("holding")
    shared(Temporal).process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(4)
    finally:
        shared(Temporal).process.send_signal(signal.SIGCONT)
    await asyncio.sleep(1)  # Time for it to act on its timers.
    [turn] = (await run_of("a").describe()).raw_description.pending_activities
    assert (turn.attempt, turn.HasField("last_heartbeat_time")) == (1, False)
    fleet.open_gate("gate")
    await run_of("a").result()
    assert fleet.notes("holding") == [holding]


async def test_a_worker_that_thaws_after_a_takeover_stops_the_stale_step(fleet):
    await fleet.submit(program.held, "gate", "a")
    await fleet.add(2, FLEET_LEASE="3")
    first = await fleet.noted("holding")
    fleet.freeze(first["pid"])
    await fleet.noted("holding", 2)
    fleet.thaw(first["pid"])
    assert (await fleet.noted("let go"))["pid"] == first["pid"]


async def test_work_goes_on_after_temporal_has_lost_everything(fleet):
    await fleet.submit(program.held, "gate", "running")
    await fleet.submit(program.asking, "ship it?", "paused")
    await fleet.add(1)
    await fleet.noted("holding")
    async with fleet.app() as app:
        [pause] = await eventually(app.pauses)
        await asyncio.to_thread(shared(Temporal).stop, signal.SIGKILL)
        await app.answer(pause.id, True)
        await asyncio.to_thread(shared(Temporal).start)
        fleet.open_gate("gate")

        async def both_finished():
            return len(await app.store.summaries(status="finished")) == 2

        await eventually(both_finished, 90)
    assert len(fleet.notes("prepared")) == 2


async def test_the_address_and_namespace_come_from_temporals_own_profile(fleet, tmp_path):
    profile = f'[profile.default]\naddress = "{fleet.temporal}"\nnamespace = "elsewhere"\n'
    (tmp_path / "temporal.toml").write_text(profile)
    with pytest.raises(ConfigurationError, match=rf"Temporal at {fleet.temporal}.*elsewhere"):
        await fleet.app(temporal=True).__aenter__()


async def test_an_api_key_turns_tls_on_and_stays_out_of_the_error(fleet, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", "key-of-this-test")
    with pytest.raises(ConfigurationError, match="cannot be used") as caught:
        await fleet.app().__aenter__()
    assert "key-of-this-test" not in str(caught.value)
    monkeypatch.setenv("TEMPORAL_TLS", "false")
    async with fleet.app() as app:
        assert await app.pauses() == []


@pytest.mark.parametrize("option", ["closed port", "not an address", 7233, True])
async def test_a_wrong_temporal_option_gives_one_clear_error(fleet, option):
    option = f"127.0.0.1:{free_port()}" if option == "closed port" else option
    with pytest.raises(ConfigurationError, match=r"[Tt]emporal"):
        await fleet.app(temporal=option).__aenter__()


async def test_a_refused_connection_is_named_in_plain_words(fleet):
    with pytest.raises(ConfigurationError, match=r"cannot be used: Connection refused$"):
        await fleet.app(temporal=f"127.0.0.1:{free_port()}").__aenter__()


@pytest.mark.parametrize("store", ["memory", "sqlite:///{}/runs.db"])
async def test_a_store_that_other_machines_cannot_reach_is_refused(fleet, store):
    with pytest.raises(ConfigurationError, match="Temporal needs a PostgreSQL store"):
        await fleet.app(store=store.format(fleet.folder)).__aenter__()


async def test_a_worker_says_so_when_its_task_queue_serves_another_store(app, fleet, caplog):
    await fleet.submit(program.asking, "ship it?", "stray", store=fleet.postgres.fresh_address())

    async def has_warned():
        return "two stores share this Temporal task queue" in caplog.text

    await eventually(has_warned)


async def test_the_next_in_a_thread_runs_once_the_one_ahead_has_ended(app):
    first = await app.execute(program.delegating, "one", id="a", thread="t")
    second = await app.start(program.delegating, "two", id="b", thread="t")

    async def has_looked():
        return len(await app.store.read("b")) > 3 and not (await app.store.summary("b")).is_held

    await eventually(has_looked)
    assert (await app.get("b")).status == "queued"
    await app.resume(first.pauses[0].id, True)
    assert (await second.result()).status == "paused"
