"""A fork that fails, or is cut short while it is stored, costs the next attempt nothing."""

import pytest

from quoral import Agent, App, StepFailedError, Workflow, action, start
from quoral.app import forking
from quoral.core.errors import StoreError
from quoral.stores.sql.operations import Create
from quoral.stores.sqlite.triggers import Triggers
from quoral.testing import ScriptedModel


def flow(*, fails=False):
    @action
    def gate(text: str) -> str:
        if fails:
            raise ValueError("a bug")
        return text

    child = Workflow("child", start(str).to(Agent("first", input=str)).to(Agent("second", input=str)).finish(str))
    return Workflow("flow", start(str).to(gate).to(child).to(Agent("last", input=str)).finish(str))


async def test_a_fork_of_a_failed_fork_reuses_the_original():
    async with App(store="memory", model=ScriptedModel(default="said")) as app:
        await app.execute(flow(), "x", id="old")
        with pytest.raises(StepFailedError):
            await (await app.fork(flow(fails=True), "old", from_step="gate", new_id="failed")).result()
        spend = (await (await app.fork(flow(), "failed", from_step="gate")).result()).spend
    assert (spend.calls, spend.reused_calls) == (0, 3)


async def test_a_fork_whose_root_is_not_stored_leaves_no_child(tmp_path, monkeypatch):
    apply = Triggers.apply

    def fail_at_the_root(self, operations):
        if any(type(each) is Create and each.id == "new" for each in operations):
            raise OSError("the disk is full")
        return apply(self, operations)

    async with App(store=f"sqlite:///{tmp_path}/store.db", model=ScriptedModel(default="said")) as app:
        await app.execute(flow(), "x", id="old")
        monkeypatch.setattr(Triggers, "apply", fail_at_the_root)
        with pytest.raises(StoreError, match="the disk is full"):
            await app.fork(flow(), "old", from_step="second", new_id="new")
        assert {each.root_id for each in await app.store.summaries(with_children=True)} == {"old"}


async def test_a_repeated_fork_adopts_the_children_that_a_crash_left(monkeypatch):
    write = forking.write_journals

    async def write_only_children(store, journals, flows):
        if store is not app.store:
            return await write(store, journals, flows)
        await write(store, {id: events for id, events in journals.items() if id != "new"}, flows)
        raise OSError

    async with App(store="memory", model=ScriptedModel(default="said")) as app:
        await app.execute(flow(), "x", id="old")
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(forking, "write_journals", write_only_children)
            await app.fork(flow(), "old", from_step="second", new_id="new")
        await (await app.fork(flow(), "old", from_step="second", new_id="new")).result()
        assert [each.status for each in await app.store.summaries(with_children=True)] == ["finished"] * 4
