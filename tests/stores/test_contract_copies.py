"""Whole journals are created together, and a claimer that still has a journal does not get it again."""

import pytest

from quoral.stores.contract import ExecutionExistsError, Release, Write
from tests.support.writes import FLOW, Pen, started, step, stopped


def whole(id):
    return Write(id, 1, 0, [started(), step(id)], (id,), FLOW, release=Release())


async def test_executions_are_created_all_or_none(store, other):
    await store.create_all([whole("a"), whole("b")])
    with pytest.raises(ExecutionExistsError):
        await store.create_all([whole("c"), whole("b"), whole("d")])
    assert await other.read_many("abcd") == {id: whole(id).events for id in "ab"}
    assert await other.read_flow(FLOW.digest) == FLOW
    assert not (await other.summary("b")).is_held


@pytest.mark.parametrize("is_ready", [False, True])
async def test_a_known_journal_is_given_back_only_while_it_is_whole(store, other, is_ready):
    async def claim(events):
        if is_ready:
            [taken] = await store.claim_ready(["w"], now=0, limit=1, known={"a": events})
        else:
            taken = await store.claim("a", known={"a": events})
        await Pen(store, "a", taken.epoch, len(taken.events)).write(release=Release(is_ready=True))
        return taken.events

    events = [started(), step(), stopped("paused")]
    await Pen.create(store, "a", *events[1:], start=events[0], release=Release(is_ready=True))
    assert await claim(events) is events
    assert await claim([*events[:2], stopped("paused", at=9.0)]) == events
    assert await claim([*events, step()]) == events
    await (await Pen.claim(other, "a")).write(step("more"), release=Release(is_ready=True))
    assert await claim(events) == [*events, step("more")]
