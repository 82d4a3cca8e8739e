"""Fixtures for pytest. Every test run in an environment loads this, so it imports Quoral only when one is used.

The fixtures are plain and open nothing, so they serve async and other tests alike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from quoral import App
    from quoral.testing import ScriptedModel, VirtualClock

_CHECKS = pytest.StashKey[list[Callable[[], None]]]()


@pytest.fixture
def quoral_clock() -> VirtualClock:
    """The clock of this test's apps. It jumps to the next timer whenever everything is waiting."""
    from quoral.testing import VirtualClock

    return VirtualClock(autojump=True)


@pytest.fixture
def quoral_script(request: pytest.FixtureRequest) -> Callable[..., ScriptedModel]:
    """Makes a `ScriptedModel`. The test fails on an unscripted call, and on an unused reply unless `allow_unused`."""
    from quoral.testing.script import YieldingModel

    def make(*args: Any, allow_unused: bool = False, **options: Any) -> ScriptedModel:
        model = YieldingModel(*args, **options)
        request.node.stash.setdefault(_CHECKS, []).append(partial(model.verify, allow_unused=allow_unused))
        return model

    return make


@pytest.fixture
def quoral_app(
    request: pytest.FixtureRequest, quoral_clock: VirtualClock, quoral_script: Callable[..., ScriptedModel]
) -> Callable[..., App]:
    """Makes an `App` with a script, a finishing order and the virtual clock. A test's apps share a memory store."""
    from quoral import App
    from quoral.stores.memory.database import MemoryDatabase
    from quoral.stores.memory.store import MemoryStore
    from quoral.testing import InOrder

    database = MemoryDatabase(quoral_clock)

    def make(script: Any = None, *, order: Iterable[Any] = (), hanging: Iterable[Any] = (), **options: Any) -> App:
        if script is not None and "model" in options:
            raise TypeError("quoral_app takes a script or a model, not both")
        options = {"store": MemoryStore(database), "clock": quoral_clock, **options}
        options["model"] = options.get("model") or quoral_script(script)
        if not order and not hanging:
            return App(**options)
        in_order = InOrder(*order, hanging=hanging, clock=options["clock"])
        request.node.stash.setdefault(_CHECKS, []).append(in_order.verify)
        return App(intercept=in_order, **options)

    return make


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs once the test's body has passed, so that a problem fails the test rather than its teardown."""
    if problems := _problems(item):
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """If the body failed, a problem that a quorum absorbed may be why."""
    if call.excinfo is not None:
        for problem in _problems(item):
            call.excinfo.value.add_note(problem)


def _problems(item: pytest.Item) -> list[str]:
    problems = []
    checks = item.stash.get(_CHECKS, [])
    while checks:
        try:
            checks.pop(0)()
        except AssertionError as error:
            problems.append(f"{type(error).__name__}: {error}")
    return problems
