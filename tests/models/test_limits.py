import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from quoral import App, ProviderLimits, Workflow, hours, seconds, start
from quoral.core.errors import ProviderUnreachableError
from quoral.testing import Reply, ScriptedModel, VirtualClock
from tests.models.flows import SEVEN, Score, alone, app_for, fan_out, run, scorer
from tests.support.model_server import MODELS, Say

ONE = Score(score=1)


class Timed:
    """A scripted provider that notes when each request comes, in seconds from the start."""

    def __init__(self, reply):
        self.clock = VirtualClock(autojump=True)
        self.times = []
        self._reply, self._start = reply, self.clock.time()

    def __call__(self, request):
        self.times.append(self.clock.time() - self._start)
        return self._reply(len(self.times), self.times[-1])

    async def run(self, items, **limits):
        limits = {"scripted": ProviderLimits(**limits)}
        return await run(fan_out(scorer()), ScriptedModel(default=self), ["x"] * items, clock=self.clock, limits=limits)


async def test_six_branches_that_get_429_together_share_one_back_off():
    provider = Timed(lambda count, now: Reply(status=429, delay=seconds(1)) if 2 <= count <= 7 else Reply(ONE))
    result = await provider.run(7)
    assert len(result.output) == 7 and len(provider.times) == 13
    [resumed] = set(provider.times[7:])
    assert 1.125 <= resumed <= 1.25


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("asked", "waited"), [(seconds(7), 7), (hours(1), 120)])
async def test_retry_after_is_honoured_up_to_its_bound(status, asked, waited):
    provider = Timed(lambda count, now: Reply(status=status, retry_after=asked) if count == 1 else ONE)
    await provider.run(1)
    assert waited <= provider.times[1] <= waited + 0.125


async def test_a_429_slows_the_queue_which_then_recovers():
    provider = Timed(lambda count, now: Reply(ONE, status=429 if count <= 20 else None, delay=seconds(1)))
    await provider.run(400, max_concurrent_calls=20)
    rounds = list(Counter(round(time, 3) for time in provider.times).values())
    assert rounds[:2] == [20, 10] and 20 in rounds[2:]


async def test_ten_thousand_items_get_through_a_provider_that_takes_fifty_a_second():
    taken = Counter()

    def reply(count, now):
        taken[int(now)] += 1
        return Reply(ONE, status=429 if taken[int(now)] > 50 else None, delay=seconds(0.2))

    provider = Timed(reply)
    result = await provider.run(10_000)
    assert len(result.output) == 10_000
    assert result.duration < seconds(400)


async def test_endless_429s_fail_the_whole_queue_in_minutes():
    provider = Timed(lambda count, now: Reply(status=429))
    with pytest.raises(ProviderUnreachableError, match="still over its rate limit") as caught:
        await provider.run(500, max_concurrent_calls=4)
    assert timedelta(minutes=1) < caught.value.result.duration < timedelta(minutes=10)
    assert len(provider.times) < 30


async def test_requests_and_tokens_keep_to_their_rates():
    provider = Timed(lambda count, now: ONE)
    await provider.run(30, requests_per_minute=60)
    assert provider.times[-1] == pytest.approx(29, abs=1)
    provider = Timed(lambda count, now: Reply(ONE, input_tokens=500, output_tokens=500))
    await provider.run(10, tokens_per_minute=6000, max_concurrent_calls=1)
    assert provider.times[-1] == pytest.approx(90, abs=5)


async def test_a_limit_on_concurrent_calls_holds_across_apps_on_one_store(tmp_path):
    open_calls, peak = 0, 0

    async def reply(request):
        nonlocal open_calls, peak
        open_calls += 1
        peak = max(peak, open_calls)
        await asyncio.sleep(0.02)
        open_calls -= 1
        return ONE

    limits = {"scripted": ProviderLimits(max_concurrent_calls=3)}
    options = {"store": f"sqlite:///{tmp_path}/q.db", "model": ScriptedModel(default=reply), "limits": limits}
    async with App(**options) as first, App(**options) as second:
        await asyncio.gather(*(app.execute(fan_out(scorer()), ["x"] * 9) for app in (first, second)))
    assert 2 <= peak <= 3


async def test_with_no_settings_a_wide_fan_out_opens_at_most_a_hundred_sockets(server):
    async def reply(seen):
        await server.has_seen(100)
        return Say(SEVEN)

    server.replies = reply
    assert len((await run(fan_out(scorer()), MODELS["chat"], ["x"] * 300)).output) == 300
    assert server.peak == server.connections == 100


async def test_a_429_storm_loses_nothing_on_any_wire(server, wire):
    storm = Say("slow down", status=429, headers={"retry-after": "3"})
    server.replies = lambda seen: storm if len(server.requests) <= 30 else Say(SEVEN)
    result = await run(fan_out(scorer()), wire, ["x"] * 20)
    assert len(result.output) == 20 and len(server.requests) == 50
    assert result.duration >= seconds(3) and result.spend.tokens == 20 * 30


async def test_cancelled_waiters_leave_the_queue_whole():
    flow = start(str).parallel(scorer().times(9)).join_quorum(min=1).finish(list[Score])
    limits = {"scripted": ProviderLimits(max_concurrent_calls=2)}
    async with app_for(ScriptedModel(default=ONE, delay=seconds(1)), limits=limits) as app:
        for _ in range(3):
            await app.execute(Workflow("w", flow), "cv")
        assert (await app.execute(fan_out(scorer()), ["x"] * 2)).duration == seconds(1)


@pytest.mark.parametrize("store", ["memory", "sqlite"])
async def test_a_listener_on_a_new_handle_hears_the_first_call_of_a_lone_agent(server, store, tmp_path):
    server.replies = Say("all the words")
    async with App(store=store.replace("sqlite", f"sqlite:///{tmp_path}/q.db"), model=MODELS["chat"]) as app:
        handle = await app.start(alone(scorer(output=str)), "cv")
        pieces = [event.data.text async for event in handle.events() if event.type == "token"]
    assert pieces == ["all ", "the ", "word", "s"]


async def test_each_chunk_of_two_streaming_copies_names_its_branch_copy_and_attempt(server, wire):
    server.replies = [Say("lost words " * 9, cut="abrupt"), Say("all the words"), Say("all the words")]
    flow = start(str).parallel(scorer(output=str).times(2)).join_quorum(min=2).finish(list[str])
    async with app_for(wire) as app:
        handle = await app.start(Workflow("w", flow), "cv")
        texts = {}
        async for event in handle.events():
            if event.type == "token":
                label = event.branch.index, event.data.copy_number, event.data.attempt
                texts[label] = texts.get(label, "") + event.data.text
    [(index, copy, _)] = [label for label, text in texts.items() if text.startswith("lost words")]
    assert index == copy - 1
    assert texts[index, copy, 2] == texts[1 - index, 3 - copy, 1] == "all the words"


async def test_one_429_beside_a_slow_call_does_not_hold_the_retry_back():
    slow, quick = scorer("slow"), scorer("quick")
    flow = Workflow("w", start(str).parallel(slow, quick).join_quorum(min=1).finish(Score))
    script = {slow: Reply(ONE, delay=seconds(300)), quick: [Reply(status=429, delay=seconds(1)), ONE]}
    assert (await run(flow, ScriptedModel(script))).duration < seconds(3)


async def test_a_retry_that_turns_out_slow_does_not_hold_the_next_call_back():
    def reply(count, now):
        return Reply(status=429) if count == 1 else Reply(ONE, delay=seconds(300 if count == 2 else 1))

    provider = Timed(reply)
    await provider.run(3, max_concurrent_calls=2)
    assert provider.times[-1] < 5


async def test_a_provider_that_takes_one_slow_call_at_a_time_serves_them_all():
    free_at = 0

    def reply(count, now):
        nonlocal free_at
        if now < free_at:
            return Reply(status=429)
        free_at = now + 500
        return Reply(ONE, delay=seconds(500))

    provider = Timed(reply)
    assert len((await provider.run(4)).output) == 4
    assert len(provider.times) < 60


@pytest.mark.parametrize("status", [429, 503])
async def test_a_request_says_which_fault_it_is_waiting_out_until_it_ends(status):
    seen = []

    def reply(request):
        ledger = request_contexts[0]._env.calls
        seen.append((ledger.outage_below(request.step.path), ledger.outage_below("elsewhere")))
        return Reply(status=status) if len(seen) == 1 else ONE

    class Watched(ScriptedModel):
        async def send(self, request, cap, progress):
            request_contexts.append(request.context)
            return await super().send(request, cap, progress)

    request_contexts = []
    await run(alone(scorer()), Watched(default=reply))
    assert seen == [(None, None), (f"scripted: HTTP {status}", None)]
    assert request_contexts[0]._env.calls.outage_below("") is None
