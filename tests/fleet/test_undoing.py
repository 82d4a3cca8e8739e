import pytest

from tests.fleet import program
from tests.support.writes import eventually

pytestmark = pytest.mark.fleet


async def test_a_worker_runs_the_undos_that_a_cancel_without_the_code_has_left(fleet):
    await fleet.submit(program.staying, "Ada", "a")
    await fleet.add(2)
    async with fleet.app() as app:
        await eventually(lambda: app.store.summaries(status="paused"))
        assert (await app.cancel("a")).status in ("undoing", "cancelled")
        await eventually(lambda: app.store.summaries(status="cancelled"))
        assert [each.status for each in (await app.get("a")).tree] == ["cancelled", "finished"]
    assert (len(fleet.notes("booked")), len(fleet.notes("released"))) == (1, 1)
