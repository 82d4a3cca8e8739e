import asyncio
import threading

import pytest

from quoral import App, LimitError, Workflow, action, start
from quoral.engine import threads


@pytest.fixture
def race(monkeypatch):
    """A race whose plain function always loses, and returns only once the event is set."""
    monkeypatch.setattr(threads, "MAX_ABANDONED", 3)
    monkeypatch.setattr(threads, "_abandoned", threads._Abandoned())
    release = threading.Event()

    @action
    def stuck(text: str) -> str:
        release.wait()
        return text

    @action
    async def quick(text: str) -> str:
        await asyncio.sleep(0)
        return text

    yield Workflow("race", start(str).parallel(stuck, quick).join_quorum(min=1).finish(list[str])), release
    release.set()


@action
def plain(text: str) -> str:
    return text


alone = Workflow("alone", start(str).to(plain).finish(str))


def test_hung_losers_are_bounded_across_apps_and_the_error_names_them(race, monkeypatch):
    flow, _ = race
    for _ in range(6):
        assert App(store="memory").execute_sync(flow, "a").output == ["a"]
    monkeypatch.setattr(threads, "HUNG_SECONDS", 0)
    with pytest.raises(LimitError, match=r"plain cannot start: 3 cancelled calls .*\(3 of stuck\)"):
        App(store="memory").execute_sync(alone, "a")


def test_a_function_waits_for_slow_losers_and_then_runs(race):
    flow, release = race
    with App(store="memory") as app:
        for _ in range(3):
            app.execute_sync(flow, "a")
        handle = app.start_sync(alone, "a")
        assert app.get_sync(handle.id).status == "running"
        release.set()
        assert handle.result_sync().output == "a"
