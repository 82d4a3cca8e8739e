import asyncio
import json
import os
import secrets
from pathlib import Path

import pytest

from quoral import App
from quoral.testing import ScriptedModel
from tests.support.servers import Postgres, Temporal, shared
from tests.support.workers import Workers
from tests.support.writes import eventually


class Fleet(Workers):
    """Workers on a fresh store, and the notes that their steps leave."""

    def __init__(self, folder, temporal):
        self.postgres, self.temporal = shared(Postgres), temporal
        self.store = self.postgres.fresh_address()
        self.task_queue = f"queue-{secrets.token_hex(6)}"
        super().__init__(Path(__file__).with_name("program.py"), folder, store=self.store, temporal=temporal)

    def app(self, **options):
        return App(**{"store": self.store, "temporal": self.temporal, "model": ScriptedModel()} | options)

    async def submit(self, workflow, value, id, budget=None, **options):
        """Store an execution for the workers, as a caller does who leaves before its first step."""
        async with self.app(intercept=lambda *_: asyncio.Event().wait(), **options) as app:
            await app.start(workflow, value, id=id, budget=budget)

    def notes(self, what):
        lines = (self.folder / "notes").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"what": "{what}"' in line]

    async def noted(self, what, count=1, seconds=30):
        """The `count`th note of a kind that a worker left, once it is there."""

        async def beyond():
            return self.notes(what)[count - 1 :]

        return (await eventually(beyond, seconds))[0]

    def open_gate(self, name):
        (self.folder / name).touch()


@pytest.fixture(params=["leases", "temporal"])
def dispatcher(request):
    return request.param


@pytest.fixture
def fleet(dispatcher, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (tmp_path / "notes").touch()
    monkeypatch.setenv("FLEET_NOTES", str(tmp_path / "notes"))
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    with Fleet(tmp_path, shared(Temporal).address if dispatcher == "temporal" else None) as fleet:
        monkeypatch.setenv("TEMPORAL_TASK_QUEUE", fleet.task_queue)
        yield fleet
    print(fleet.output())
    assert fleet.postgres.password not in fleet.output()
